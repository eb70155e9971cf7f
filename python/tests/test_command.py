"""The `heedful` command, as the wheel installs it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from importlib import metadata

import numpy as np
import pytest
from textbook import SAMPLE, run_command

import heedful


def test_the_script_the_module_and_the_package_agree_on_the_version():
    script = shutil.which("heedful", path=sysconfig.get_path("scripts")) or shutil.which("heedful")
    if script is None:
        pytest.skip("the package was not installed with its script")
    printed = subprocess.run([script, "--version"], capture_output=True, text=True, check=True).stdout
    assert printed == run_command("--version").stdout == f"heedful {metadata.version('heedful')}\n"
    assert heedful.__version__ == metadata.version("heedful")


def test_the_sample_runs_from_anywhere(tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    finished = run_command("run", "--sample", "--device", device, "--json", "-")
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout)
    assert report["device"]["name"].startswith(device)
    assert report["check"]["passed"]
    assert report["stored"]["check"]["passed"]


def test_bad_input_gets_status_2_and_no_traceback(tmp_path):
    finished = run_command("run", tmp_path / "absent.npz")
    assert finished.returncode == 2
    assert "absent.npz" in finished.stderr
    assert len(finished.stderr.splitlines()) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' file names are Unicode")
def test_a_file_name_need_not_be_unicode(tmp_path):
    path = shutil.copy(SAMPLE, tmp_path / os.fsdecode(b"\xff.safetensors"))
    assert run_command("run", path, "--device", "cpu").returncode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGINT to send")
def test_ctrl_c_kills_it(tmp_path):
    long = np.zeros((1, 2**20, 1, 1), np.float16)
    np.savez(tmp_path / "long.npz", q=long, k=long, v=long)
    command = [sys.executable, "-m", "heedful", "run", "long.npz", "--layout", "blhd", "--device", "reference"]
    # A shell makes its background jobs ignore the signal, and their children inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, inherited)
    try:
        assert process.stdout.readline()
        process.send_signal(signal.SIGINT)
        _, complaints = process.communicate(timeout=30)
    finally:
        process.kill()
    assert (process.returncode, complaints) == (-signal.SIGINT, "")
