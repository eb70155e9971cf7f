"""Kernel authors' packages under `heedful emulate`. scripts/test-authors installs them."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest
from conftest import slow
from emulation import PROGRAMS, edit, emulate, errors, names, needs

pytestmark = slow

FLASH_ATTENTION = PROGRAMS / "flash_attention_4.py"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def flash_attention(tmp_path, monkeypatch):
    """The sources of a copy of the package, which programs then import."""
    [folder] = importlib.util.find_spec("flash_attn").submodule_search_locations
    shutil.copytree(folder, tmp_path / "flash_attn", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path / "flash_attn" / "cute"


@needs("flash_attn")
@pytest.mark.parametrize("job", ["plain", "deterministic", "gqa", "window", "wide", "varlen", "paged"])
def test_flash_attention_4_on_hopper(job):
    status, _, printed = emulate(FLASH_ATTENTION, job)
    assert status == 0, printed


@needs("flash_attn")
@pytest.mark.parametrize("job", ["forward", "wide", "varlen", "splits", "paged", "mla"])
def test_flash_attention_4_on_blackwell(job):
    status, _, printed = emulate(FLASH_ATTENTION, job, arch="sm_100a")
    assert status == 0, printed


@needs("flash_attn")
@pytest.mark.parametrize("job", ["plain", "deterministic", "gqa", "window"])
def test_flash_attention_4_on_blackwell_is_right_and_is_warned_about_its_last_store(job):
    status, _, printed = emulate(FLASH_ATTENTION, job, arch="sm_100a")
    assert status == 0 and "can end while a bulk copy" in printed, printed


@needs("flash_attn")
def test_flash_attention_4_on_blackwell_is_not_warned_once_it_waits(flash_attention):
    edit(flash_attention / "flash_bwd_sm100.py", "const_expr(epi_stage < num_epi_stages - 1)", "const_expr(True)")
    status, _, printed = emulate(FLASH_ATTENTION, "plain", arch="sm_100a")
    assert status == 0 and "can end while a bulk copy" not in printed, printed


@needs("flash_attn")
@pytest.mark.parametrize(
    "arch, file, old, new, lines",
    [
        (
            "sm_90a",
            "flash_fwd_sm90.py",
            "warpgroup.wait_group(1)\n        pipeline_k.consumer_release(smem_pipe_read)",
            "warpgroup.wait_group(1)",
            ["pipeline_k.producer_acquire(", "pipeline_k.consumer_wait("],
        ),
        (
            "sm_100a",
            "flash_fwd_sm100.py",
            "pipeline_s_p_o.consumer_wait_w_index_phase(stage, s_p_o_consumer_count)",
            "pass",
            ["cute.copy(thr_tmem_load, tStS_t2r"],
        ),
    ],
    ids=["no release of K", "no wait for S"],
)
def test_a_broken_barrier_in_flash_attention_4_is_named(flash_attention, arch, file, old, new, lines):
    edit(flash_attention / file, old, new)
    status, report, printed = emulate(FLASH_ATTENTION, "forward", arch=arch)
    assert status == 1, printed
    assert any(names(error, lines) for error in errors(report)), printed


@needs("tilelang")
@pytest.mark.parametrize(
    "arch, backend",
    [("sm_80", "auto"), ("sm_90a", "auto"), ("sm_90a", "nvrtc"), ("sm_90a", "cython")],
)
def test_attention_in_tilelang(arch, backend):
    status, _, printed = emulate(PROGRAMS / "tilelang_attention.py", "--backend", backend, arch=arch)
    assert status == 0, printed


@needs("tilelang")
def test_what_tilelang_generated_is_quoted_from_its_cuda():
    """On Blackwell its `mma.sync` loop has no proxy fence before a stage is refilled, which is a warning."""
    status, report, printed = emulate(PROGRAMS / "tilelang_attention.py", arch="sm_100a")
    assert status == 0 and report["findings"], printed
    assert all(names(finding, ["tma_load(", "ldmatrix"]) for finding in report["findings"]), printed


@pytest.mark.parametrize(
    "program",
    [pytest.param("cupy_reverse.py", marks=needs("cupy")), pytest.param("numba_reverse.py", marks=needs("numba_cuda"))],
)
def test_a_kernel_is_right_with_its_barrier_and_races_without(tmp_path, program):
    status, report, printed = emulate(PROGRAMS / program)
    assert (status, report["findings"]) == (0, []), printed

    barrier = "__syncthreads();" if "cupy" in program else "cuda.syncthreads()"
    edit(broken := Path(shutil.copy(PROGRAMS / program, tmp_path)), barrier, "")
    _, report, printed = emulate(broken)
    [race] = [error for error in errors(report) if error["kind"] == "race"]
    assert names(race, ["tile[i] = x[i]", "y[i] = tile[63 - i]"]), printed


@pytest.mark.parametrize(
    "package", [pytest.param("fla", marks=needs("fla")), pytest.param("liger", marks=needs("liger_kernel"))]
)
def test_libraries_of_triton_kernels_give_right_numbers_and_no_error(package):
    status, _, printed = emulate(PROGRAMS / "fla_and_liger.py", package)
    assert status == 0, printed


@needs("ninja")
def test_pytorch_builds_an_extension_that_runs_on_its_tensors():
    [toolkit] = Path(importlib.util.find_spec("torch").origin).parents[1].glob("nvidia/cu*/bin/nvcc")
    home = {"CUDA_HOME": str(toolkit.parents[1])}
    status, report, printed = emulate(PROGRAMS / "torch_extension.py", "64", **home)
    assert (status, report["findings"]) == (0, []), printed

    _, report, printed = emulate(PROGRAMS / "torch_extension.py", "60", **home)
    [error] = errors(report)
    assert error["kind"] == "out-of-bounds" and names(error, ["y[threadIdx.x] += x[threadIdx.x]"]), printed
