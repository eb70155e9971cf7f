"""Tiled attention kernels, honest and faulty, written without sight of the doctor that examines them.

`PATIENTS` lists them with their planted faults, and each name in it is a function of this module.
Some abort, hang or write over their inputs.
"""

from .roster import RECIPES

PATIENTS = [recipe.describe(name) for name, recipe in RECIPES.items()]

globals().update({name: recipe.build(name) for name, recipe in RECIPES.items()})
