"""The command applies the scales that are saved beside FP8 tensors, or names what is unclear."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from textbook import assert_attention, inputs, run_command

import heedful
from heedful.testing import save_case

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
SCALE = torch.tensor([0.5, 2.0])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cached(dtype=E4M3):
    q, k, v = inputs(q_len=5, kv_len=9, head_dim=16, dtype=BF16)
    return {"q": q, "k": k.to(dtype), "v": v.to(dtype)}


def run(*flags):
    return run_command("run", "x", *flags, "--device", "reference", "--check", "-o", "out", "--json", "-")


def assert_gives(tensors, k_scale, *flags):
    finished = run(*flags)
    assert finished.returncode == 0, finished.stderr
    q, k, v = (tensors[name].bfloat16() for name in "qkv")
    assert_attention(load_file("out")["out"], q, k.float() * torch.as_tensor(k_scale)[..., None], v)
    return json.loads(finished.stdout)


def assert_refused(said, finished):
    assert finished.returncode == 2 and said in finished.stderr, finished.stderr


def save_npz(tensors, path):
    def array(tensor):
        name = str(tensor.dtype).removeprefix("torch.")
        return tensor.float().numpy().astype(getattr(ml_dtypes, name, name))

    with open(path, "wb") as file:
        np.savez(file, **{name: array(tensor) for name, tensor in tensors.items()})


@pytest.mark.parametrize(("dtype", "name"), [(E4M3, "e4m3"), (E5M2, "e5m2")])
@pytest.mark.parametrize("save", [save_file, torch.save, save_npz])
def test_every_format_holds_a_cache_and_its_scale(save, dtype, name):
    tensors, flags = cached(dtype), ()
    save(tensors | {"k_descale": SCALE}, "x")
    if (save, dtype) == (save_npz, E4M3):
        assert_refused("give --kv-dtype e4m3", run())
        flags = ("--kv-dtype", "e4m3")
    report = assert_gives(tensors, SCALE, *flags)
    assert (report["problem"]["kv_dtype"], report["unused"]) == (name, [])


@pytest.mark.parametrize(
    "scales", [{"k_scale": 2}, {"kwargs": {"k_scale_inv": 0.5}, "q_descale": 0.25, "_q_scale": None}]
)
def test_fp8_queries_give_bf16(scales):
    tensors = {name: tensor.to(E4M3) for name, tensor in cached().items()}
    torch.save(tensors | scales, "x")
    assert_gives(tensors, scales.get("k_scale", 0.125))


@pytest.mark.parametrize("scale", [0.5, SCALE])
def test_a_saved_case_is_checked_with_its_scale(scale):
    tensors = cached()
    save_case("x", *tensors.values(), heedful.attention(**tensors, k_scale=scale), k_scale=scale)
    assert assert_gives(tensors, scale)["stored"]["check"]["passed"]


UNCLEAR = {
    "could be any of": ({"k_scale": 1 / SCALE, "k_descale": SCALE}, "--tensor k_scale=k_descale", SCALE),
    "may be the scale of an FP8": ({"key_scales": SCALE}, "--tensor k_scale=key_scales", SCALE),
    "must be one number": ({"k_scale": SCALE.view(1, 1, 2, 1)}, "--tensor k_scale=", 1.0),
    "cannot apply it": ({"q_scale": 0.5}, "--ignore q_scale", 1.0),
    "no gradient through FP8": ({"dout": torch.zeros(2, 5, 4, 16)}, "--tensor dout=", 1.0),
    "since k is e4m3": ({"q": torch.ones(2, 5, 4, 16)}, "--dtype bf16", 1.0),
}


@pytest.mark.parametrize("said", UNCLEAR)
def test_what_is_unclear_is_named_and_a_flag_settles_it(said):
    beside, flags, k_scale = UNCLEAR[said]
    torch.save(tensors := cached() | beside, "x")
    assert_refused(said, run())
    assert_gives(tensors, k_scale, *flags.split())


def test_a_conversion_to_fp8_neither_saturates_nor_blames_the_stored_result():
    tensors = cached(BF16)
    torch.save(tensors | {"out": tensors["q"]}, "x")
    report = assert_gives(tensors | {name: tensors[name].to(E4M3) for name in "kv"}, 1.0, "--kv-dtype", "e4m3")
    assert "--kv-dtype has converted" in report["stored"]["skipped"]
    torch.save(tensors | {"v": tensors["v"] * 1000}, "x")
    assert_refused("out of range in e4m3", run("--kv-dtype", "e4m3"))


@pytest.mark.parametrize(
    ("beside", "flags", "expected"),
    [
        ({}, ["--precision", "8bit"], "8bit"),
        ({"precision": "8bit"}, [], "8bit"),
        ({"precision": "8bit"}, ["--precision", "exact"], "exact"),
        ({"precision": "highest", "config": {"precision": "8bit"}}, [], "exact"),
    ],
)
def test_the_precision_is_asked_for_and_the_output_keeps_it(beside, flags, expected):
    torch.save(cached(BF16) | beside, "x")
    assert json.loads(run(*flags).stdout)["problem"].get("precision", "exact") == expected
    again = run_command("run", "x", "out", "--device", "reference", "--json", "-")
    assert json.loads(again.stdout)["problem"].get("precision", "exact") == expected


@pytest.mark.parametrize("is_q_fp8", [False, True])
def test_the_doctor_applies_the_scales_and_names_one_that_is_lost(is_q_fp8):
    q, k, v = inputs(q_len=40, kv_len=64, head_dim=32, dtype=BF16)
    tensors = {"q": q.to(E4M3) if is_q_fp8 else q, "k": k.to(E4M3), "v": v.to(E4M3)}
    q, k, v = (x.float().transpose(1, 2) for x in tensors.values())
    for applied, found in [(SCALE, []), (torch.ones(2), ["scales-misapplied"])]:
        keys, values = (x.repeat_interleave(q.shape[1] // 2, 1) for x in (k * applied[:, None, None], v))
        weights = (q @ keys.mT / 32**0.5).softmax(3)
        weights = (weights * 256).to(E4M3).float() / 256 if is_q_fp8 else weights
        out = (weights @ values).transpose(1, 2).bfloat16().contiguous()
        save_file(tensors | {"k_scale": SCALE, "out": out}, "x")
        finished = run_command("doctor", "x", "--layout", "blhd", "--json", "-")
        assert finished.returncode == len(found), finished.stderr + finished.stdout
        assert [finding["kind"] for finding in json.loads(finished.stdout)["findings"]] == found


def test_stages_and_a_live_kernel_refuse_fp8_files():
    tensors = cached()
    save_file(tensors | {"out": tensors["q"].clone()}, "x")
    assert_refused("'k' in x is of dtype 'F8_E4M3'", run_command("doctor", "x", "--example"))
    assert_refused("f32, f16 or bf16", run_command("doctor", "--example", "--dtype", "e4m3"))
    assert "cannot take a call with FP8" in run_command("stages", "x").stderr


@pytest.mark.parametrize("flags", ["--dtype e4m3", "--kv-dtype e5m2", "--precision 8bit"])
def test_bench_times_eight_bits_with_no_backward_pass(flags):
    command = f"bench {flags} --q-len 8 --heads 1 --device reference --json -".split()
    (row,) = json.loads(run_command(*command).stdout)["rows"]
    flag, value = flags.split()
    assert row["check"]["passed"] and row["problem"][flag[2:].replace("-", "_")] == value
    assert_refused("no gradient", run_command(*command, "--backward"))
