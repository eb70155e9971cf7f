"""Heedful as a guest in a Python process: imports, memory, threads, fork and Ctrl-C."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from textbook import assert_attention, inputs, run_python

import heedful

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Each endless call is 4e13 operations, which take any CPU seconds, in little memory.
PRELUDE = """
        import os, signal, threading
        import numpy as np
        import heedful

        def ones(length, heads=1):
            return np.broadcast_to(np.ones(64, np.float32), (1, length, heads, 64))

        def endless(**options):
            heedful.attention(ones(2**22, 4), ones(2**14), ones(2**14)[..., :1], **options)

        def endless_backward():
            q, k, lse = ones(2**18), ones(2**18), np.full((1, 1, 2**18), 20, np.float32)
            heedful.backward(q, k, k, q, lse, q, threads=2)
"""


def test_importing_brings_in_no_array_library():
    source = "import sys, heedful.compat.flash_attn; print({'torch', 'numpy'} & set(sys.modules))"
    assert run_python(source) == "set()"


def test_numpy_arrays_do_not_bring_in_pytorch():
    source = """
        import sys
        heedful.attention(ones(4), ones(4), ones(4))
        print("torch" in sys.modules)
    """
    assert run_python(PRELUDE + source) == "False"


@linux_only
def test_strided_tensors_are_not_copied():
    source = """
        import torch

        def peak():
            return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) * 1024

        q, cache = torch.ones(1, 1, 4, 64), torch.ones(1, 4, 2**17, 64).transpose(1, 2)
        heedful.attention(q, cache[:, :999], cache[:, :999])
        before = peak()
        heedful.attention(q, cache, cache)
        print((peak() - before) / cache.nbytes)
    """
    assert float(run_python(PRELUDE + source)) < 0.25


def test_calls_from_many_threads_at_once(device):
    cases = [inputs(q_len=100 + 20 * index, kv_len=200, device=device) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: [heedful.attention(*case) for _ in range(4)], cases))
    for case, outs in zip(cases, results, strict=True):
        assert_attention(outs[0], *case)
        assert all(torch.equal(out, outs[0]) for out in outs)


def test_training_steps_from_many_threads_at_once(device):
    def gradients(case):
        leaves = [tensor.detach().requires_grad_() for tensor in case]
        return torch.autograd.grad(heedful.attention(*leaves, deterministic=True).square().sum(), leaves)

    cases = [inputs(q_len=100 + 20 * index, kv_len=200, device=device, dtype=torch.bfloat16) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(gradients, cases))
    for case, given in zip(cases, results, strict=True):
        assert all(map(torch.equal, given, gradients(case)))


@pytest.mark.parametrize("threads", [1, 3, 2**40])
def test_any_thread_count_is_right(threads):
    q, k, v = inputs(q_len=200, kv_len=200)
    assert_attention(heedful.attention(q, k, v, threads=threads), q, k, v)


@linux_only
def test_the_thread_count_follows_pytorch_unless_it_is_given():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("there is one core")
    source = """
        import torch

        def threads_started(**options):
            before = len(os.listdir("/proc/self/task"))
            heedful.attention(x, x, x, **options).backward(x.detach())
            return len(os.listdir("/proc/self/task")) - before

        torch.set_num_threads(1)
        x = torch.ones(1, 512, 8, 64, requires_grad=True)
        # Autograd starts threads of its own on first use.
        x.sum().backward()
        print(threads_started(), threads_started(threads=2) > 0)
    """
    assert run_python(PRELUDE + source) == "0 True"


@linux_only
@pytest.mark.parametrize(("imports", "name"), [("torch, heedful", "cpu"), ("heedful, torch", "reference")])
def test_openmp_does_not_bind_our_threads_to_the_callers_core(imports, name):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("there is one core")
    source = f"""
        import os
        os.environ.update(OMP_PROC_BIND="CLOSE", OMP_PLACES="threads", OPENBLAS_NUM_THREADS="1")
        everywhere = os.sched_getaffinity(0)
        import {imports}
        import contextlib, signal, threading, numpy as np

        def is_free(thread):
            with contextlib.suppress(ProcessLookupError):
                return os.sched_getaffinity(int(thread)) == everywhere

        before = set(os.listdir("/proc/self/task"))
        x = np.broadcast_to(np.ones(64, np.float32), (1, 2**18, 1, 64))
        call = threading.Thread(target=lambda: heedful.attention(x, x, x[..., :1], device="{name}"), daemon=True)
        call.start()
        # The call is far too long to end meanwhile, and the alarm ends a wait in vain.
        signal.alarm(30)
        while sum(bool(is_free(thread)) for thread in set(os.listdir("/proc/self/task")) - before) < 2:
            call.join(0.01)
        print(len(os.sched_getaffinity(0)), flush=True)
        os._exit(0)
    """
    assert run_python(source) == "1"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_a_forked_child_computes_though_its_threads_are_gone(name):
    source = f"""
        x = np.random.default_rng(0).standard_normal((1, 512, 2, 64), np.float32)
        options = {{"device": "{name}", "threads": 2, "deterministic": True}}

        def attend():
            out, lse = heedful.attention(x, x, x, return_lse=True, **options)
            return out, heedful.backward(x, x, x, out, lse, x, **options).q

        expected = attend()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(0 if np.array_equal(attend(), expected) else 1)
        print(os.wait()[1])
    """
    assert run_python(PRELUDE + source) == "0"


@linux_only
def test_a_call_leaves_pytorch_working_in_a_forked_child():
    source = """
        import os, signal, numpy as np, torch, heedful
        torch.set_num_threads(2)
        x = torch.from_numpy(np.ones((1, 256, 8, 64), np.float32))
        for _ in range(2):
            heedful.attention(x, x, x)
            if os.fork() == 0:
                signal.alarm(60)
                os._exit(int(x.exp().sum() < 0))
            print(os.wait()[1])
    """
    assert run_python(source).split() == ["0", "0"]


@pytest.mark.parametrize("threads", [2, 3])
def test_every_thread_flushes_subnormal_numbers_while_the_caller_does(threads):
    source = f"""
        import torch, heedful
        torch.set_num_threads(2)
        q, k, v = torch.randn(3, 4, 256, 8, 64)
        v = v.abs() * 1e-39

        def has_numbers():
            return {{bool(heedful.attention(q, k, v, threads={threads}).view(torch.int32).any()) for _ in range(10)}}

        before = has_numbers()
        torch.set_flush_denormal(True)
        flushed = has_numbers()
        torch.set_flush_denormal(False)
        print(before, flushed, bool((v * 1.5).view(torch.int32).count_nonzero() > 0.99 * v.numel()))
    """
    assert run_python(source) == "{True} {False} True"


@pytest.mark.parametrize("options", ["", "threads=1", "device='reference'"])
def test_ctrl_c_ends_a_long_call_while_other_threads_run(options):
    source = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # The timer's thread needs the GIL, so the call must have released it.
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        out = np.zeros((1, 2**22, 4, 1), np.float32)
        try:
            endless(out=out, {options})
        except KeyboardInterrupt:
            print("finished" if out.all() else "stopped", heedful.attention(ones(1), ones(1), ones(1)).min())
    """
    assert run_python(PRELUDE + source) == "stopped 1.0"


def test_ctrl_c_ends_a_long_backward_pass():
    source = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        # A call that ran to its end would be interrupted too, but only after this has killed the process.
        signal.alarm(30)
        try:
            endless_backward()
        except KeyboardInterrupt:
            print("stopped")
    """
    assert run_python(PRELUDE + source) == "stopped"


@pytest.mark.parametrize(
    "call",
    ["heedful.attention(x, x, x, **emu)", "heedful.backward(x, x, x, x, lse, x, **emu)"],
    ids=["forward", "backward"],
)
def test_ctrl_c_ends_an_emulated_call(call):
    source = f"""
        x, lse = np.ones((1, 2**15, 1, 64), np.float16), np.full((1, 1, 2**15), 20, np.float32)
        emu = {{"device": "emu:sm_90a"}}
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
        signal.alarm(30)
        try:
            {call}
        except KeyboardInterrupt:
            print("stopped")
    """
    assert run_python(PRELUDE + source) == "stopped"


def test_python_exits_during_a_call_on_a_daemon_thread():
    source = """
        thread = threading.Thread(target=endless, daemon=True)
        thread.start()
        thread.join(0.3)
        print(thread.is_alive())
    """
    assert run_python(PRELUDE + source) == "True"
