"""The doctor with its kernel on the emulator."""

import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import sample, slow

import heedful

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="programs are emulated only on Linux")

KERNELS = Path(__file__).with_name("emulated")
# No probe is left out for time, however busy the machine is.
AMPLE = math.inf


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def ptx(tmp_path_factory):
    nvcc, ptx = os.environ.get("NVCC") or shutil.which("nvcc"), tmp_path_factory.mktemp("ptx") / "staged.ptx"
    if nvcc is None:
        pytest.skip("there is no nvcc")
    subprocess.run([nvcc, "-ptx", "-lineinfo", "-arch=compute_80", KERNELS / "staged.cu", "-o", ptx], check=True)
    return ptx


@pytest.fixture
def staged(ptx, monkeypatch):
    monkeypatch.setenv("STAGED_PTX", str(ptx))
    return lambda name, budget=AMPLE: heedful.doctor(
        f"{KERNELS}/staged.py:{name}", arrays="numpy", emulate="sm_80", budget=budget
    )


def quoted(finding):
    """The source of each of its lines."""
    places = (line.rpartition(":") for line in finding.lines)
    return "".join(Path(file).read_text().splitlines()[int(line) - 1] for file, _, line in places)


def kinds(report):
    return [finding.kind for finding in report.findings]


def test_an_honest_kernel_is_correct(staged):
    report = staged("honest")
    assert report.verdict == "correct" and (report.checks[-1].name, report.checks[-1].status) == (
        "races and bad accesses",
        "passed",
    ), report


def test_a_wrong_result_and_the_race_behind_it_are_one_finding(staged):
    report = staged("no_barrier")
    [finding] = report.findings
    assert finding.kind == "race" and "In that call a read races with a write" in finding.evidence
    assert "keys[threadIdx.x][c] =" in quoted(finding) and "mine[c] * keys[j][c]" in quoted(finding)
    assert finding.emulator[0]["kernel"] == "attend"
    assert "mine[c] * keys[j][c]" in str(report) and "mine[c] * keys[j][c]" in report.html

    def replay(name):
        command = [sys.executable, "-m", "heedful", "doctor", finding.reproducer, "--emulate", "sm_80", "--json", "-"]
        kernel = ["--python", f"{KERNELS}/staged.py:{name}", "--arrays", "numpy"]
        return json.loads(subprocess.run([*command, *kernel], capture_output=True).stdout)["findings"]

    assert ([each["kind"] for each in replay("no_barrier")], replay("honest")) == (["race"], [])


FAULTS = [
    ("unmasked_tail", ["tail-keys-unmasked"], "= k[row(key, kv_len) + c]"),
    ("stray_store", ["writes-out-of-bounds"], "out[row(query, q_len) + c] ="),
    ("no_second_barrier", ["race"], "keys[threadIdx.x][c] ="),
    ("no_scale_nor_second_barrier", ["scale-wrong-default", "race"], "keys[threadIdx.x][c] ="),
    ("stuck", ["refusal-or-crash"], "bar.sync 1"),
]


@pytest.mark.parametrize(("name", "faults", "line"), sample(FAULTS, 2))
def test_each_fault_is_one_finding_at_its_line(staged, name, faults, line):
    report = staged(name)
    assert kinds(report) == faults and line in quoted(report.findings[-1]), report
    assert not any(finding.lines for finding in report.findings[:-1])


def test_a_kernel_with_no_time_for_its_checks_is_not_called_correct(staged):
    report = staged("honest", budget=0.2)
    assert report.verdict == "inconclusive" and "give --budget inf" in report.notes[-1], report


def test_a_function_that_launches_nothing_is_not_called_correct(tmp_path):
    (tmp_path / "host.py").write_text("def attention(q, k, v):\n    raise NotImplementedError\n")
    report = heedful.doctor(f"{tmp_path}/host.py:attention", arrays="numpy", dtype="f32", emulate="sm_90a")
    assert (report.verdict, report.checks[-1].detail) == ("inconclusive", "no kernel ran on the emulator")


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (abs, {"emulate": "sm_80"}, "process of its own"),
        ("a:b", {"emulate": "sm_70"}, "sm_90a"),
        ("a:b", {"budget": 5}, "required"),
        ("a:b", {"emulate": "sm_80", "budget": -math.inf}, "above 0, or inf"),
    ],
)
def test_bad_arguments_are_explained(kernel, options, message):
    with pytest.raises(ValueError, match=message):
        heedful.doctor(kernel, **options)


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
@slow
def test_an_autotuned_triton_kernel_that_reads_past_v_is_shown_its_line():
    report = heedful.doctor(f"{KERNELS}/tuned.py:unguarded", contract="sdpa", dtype="f16", emulate="sm_90a")
    assert kinds(report) == ["reads-past-length"] and "tl.load(v + theirs)" in quoted(report.findings[0]), report
    assert any("first configuration" in note for note in report.notes)
