"""Correct tiled kernels, cut into steps that a variation or a fault can replace."""
