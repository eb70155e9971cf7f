"""What editors and type checkers see of the installed package agrees with what runs."""

import ast
import inspect
import re
from importlib.resources import files

import pytest
import torch
from textbook import inputs

import heedful
from heedful import _native, _options, distributed, testing
from heedful.compat import (
    flash_attn,
    flash_attn_interface,
    flash_mla,
    flex_attention,
    mps_flash_attn,
    sageattention,
    sdpa,
    vllm_flash_attn,
)
from heedful.compat.flash_attn import cute

MODULES = (heedful, testing, distributed, flash_attn, mps_flash_attn, sageattention, sdpa)
MODULES += (flash_attn_interface, cute, vllm_flash_attn, flash_mla)
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
PUBLIC |= {name: getattr(flex_attention, name) for name in ("flex_attention", "create_block_mask")}


def test_the_package_says_that_it_is_typed():
    assert (files(heedful) / "py.typed").is_file()


def test_the_stub_has_each_native_function_with_its_parameters():
    stub = ast.parse((files(heedful) / "_native.pyi").read_text())
    functions = [node for node in stub.body if isinstance(node, ast.FunctionDef)]
    stated = {each.name: [argument.arg for argument in each.args.posonlyargs + each.args.args] for each in functions}
    native = inspect.getmembers(_native, inspect.isbuiltin)
    assert stated == {name: list(inspect.signature(function).parameters) for name, function in native}


def test_the_signature_has_every_declared_option():
    # From the score_mod to the scales, all is made from the three keywords for functions.
    names = [option.name for option in _options.OPTIONS]
    del names[names.index("score_mod") : names.index("q_scale")]
    names.remove("joins_gradients")
    names.remove("unrounded")
    assert set(_options.Keywords.__annotations__) == {*names, *_options.FUNCTIONS}
    for function, own in ((heedful.attention, "append return_lse out"), (heedful.backward, "out lse dout dlse")):
        assert set(inspect.signature(function).parameters) == {*"qkv", *own.split(), *_options.Keywords.__annotations__}


def test_the_defaults_that_python_shows_are_those_that_rust_uses():
    q, k, v = inputs()
    parameters = inspect.signature(heedful.attention).parameters.values()
    shown = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    for given in ({}, {"causal": True}, {"dropout": 0.5, "seed": 1}):
        assert torch.equal(heedful.attention(q, k, v, **shown | given), heedful.attention(q, k, v, **given))


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_a_docstring(name):
    # A dataclass that has none is given its signature as one.
    assert PUBLIC[name].__doc__
    assert not PUBLIC[name].__doc__.startswith(f"{PUBLIC[name].__name__}(")


MAIN = ("attention", "merge", "flash_attn_func", "flash_attention", "scaled_dot_product_attention")
MAIN += ("block_mask", "indexer", "flex_attention", "create_block_mask")


@pytest.mark.parametrize("function", [each for each in PUBLIC.values() if each.__name__ in MAIN])
def test_the_main_functions_describe_each_argument(function):
    described = re.findall(r"^    ([a-z_]\w*|[A-Z_]+): ", inspect.getdoc(function), re.MULTILINE)
    assert described == list(inspect.signature(function).parameters)
