"""Runs the emulator's test files on a Hopper GPU, to show that hardware gives the values that they expect.

    python scripts/emulator_on_gpu.py [FILE...]

`crates/emu/tests/case/mod.rs` describes the format. A file with a planted error, with no expected value or for
Blackwell is left out. Each runs in a process of its own, since a fault spoils the context.
"""

import ctypes
import math
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FILES = Path(__file__).parents[1] / "crates/emu/tests/files"
MAX_DYNAMIC_SHARED_BYTES = 8
CLUSTER_DIMENSION = 4
MAP_TYPES = {"u16": 1, "u32": 2, "s32": 3, "f16": 6, "f32": 7, "bf16": 9}
# The bits of 0, 1, 2 and 3.
EIGHT_BIT_FLOATS = {"e4m3": (0, 0x38, 0x40, 0x44), "e5m2": (0, 0x3C, 0x40, 0x42)}
SECONDS = 30


class Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint * 16))


class Launch(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(Attribute)),
        ("count", ctypes.c_uint),
    )


def width(dtype: str) -> int:
    return 1 if dtype in EIGHT_BIT_FLOATS else int(dtype.lstrip("bfsu")) // 8


def encode_one(dtype: str, word: str) -> bytes:
    if dtype in EIGHT_BIT_FLOATS:
        return bytes([EIGHT_BIT_FLOATS[dtype][abs(int(word))] | (int(word) < 0) << 7])
    if word.startswith("0x") or "f" not in dtype:
        return (int(word, 16 if word.startswith("0x") else 10) % 2**64).to_bytes(8, "little")[: width(dtype)]
    if dtype == "bf16":
        bits = int.from_bytes(struct.pack("<f", float(word)), "little")
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to_bytes(2, "little")
    return struct.pack({"f16": "<e", "f32": "<f", "f64": "<d"}[dtype], float(word))


def encode(dtype: str, words: list[str]) -> bytes:
    values: list[str] = []
    for word in words:
        start, dots, end = word.partition("..")
        value, _, count = word.partition("*")
        values += map(str, range(int(start), int(end))) if dots else [value] * int(count or 1)
    return b"".join(encode_one(dtype, value) for value in values)


def settings(words: list[str]) -> dict[str, list[int]]:
    pairs = (word.split("=") for word in words if "=" in word)
    return {name: [int(number) for number in numbers.split(",")] for name, numbers in pairs}


class Gpu:
    def __init__(self) -> None:
        self.driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.driver, function)(*arguments):
            sys.exit(f"{function} gave CUDA error {status}")

    def upload(self, contents: bytes) -> ctypes.c_uint64:
        address, size = ctypes.c_uint64(), ctypes.c_size_t(len(contents))
        self.call("cuMemAlloc_v2", ctypes.byref(address), size)
        self.call("cuMemcpyHtoD_v2", address, contents, size)
        return address

    def download(self, address: ctypes.c_uint64, size: int) -> bytes:
        contents = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoH_v2", contents, address, ctypes.c_size_t(size))
        return contents.raw

    def tensor_map(self, address: ctypes.c_uint64, dtype: str, given: dict[str, list[int]]) -> bytes:
        sizes, room = given["sizes"], ctypes.create_string_buffer(256)
        start = -ctypes.addressof(room) % 128
        strides = [width(dtype) * math.prod(sizes[:axis]) for axis in range(1, len(sizes))]
        wide = [(ctypes.c_uint64 * 5)(*axes) for axes in (sizes, strides)]
        narrow = [(ctypes.c_uint32 * 5)(*axes) for axes in (given["box"], given.get("steps", [1] * 5))]
        head = (ctypes.byref(room, start), MAP_TYPES[dtype], len(sizes), address)
        self.call("cuTensorMapEncodeTiled", *head, *wide, *narrow, 0, given.get("swizzle", [0])[0], 0, 0)
        return room.raw[start : start + 128]

    def run(self, ptx: str, shape: dict[str, list[int]], arguments: list[bytes]) -> None:
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(module), ptx.encode())
        name = ptx.rpartition(".entry")[2].partition("(")[0].split()[0]
        self.call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        shared = shape.get("shared", [0])[0]
        self.call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_BYTES, shared)
        grid, block, cluster = ([*shape.get(key, []), 1, 1, 1][:3] for key in ("grid", "block", "cluster"))
        attribute = ctypes.pointer(Attribute(CLUSTER_DIMENSION, tuple(cluster)))
        launch = Launch((*grid, *block, shared), None, attribute, "cluster" in shape)
        pointers = (ctypes.c_char_p * len(arguments))(*arguments)
        self.call("cuLaunchKernelEx", ctypes.byref(launch), function, pointers, None)
        self.call("cuCtxSynchronize")


def check(ptx: str) -> None:
    gpu, shape, arguments, buffers, expectations = Gpu(), {}, [], {}, []
    for line in ptx.splitlines():
        match line.split():
            case ["//", "run:", *words]:
                shape = settings(words)
            case ["//", "scalar:", dtype, value]:
                arguments.append(encode(dtype, [value]))
            case ["//", "buffer:", name, dtype, count, *values]:
                address = gpu.upload(encode(dtype, values[1:]).ljust(int(count) * width(dtype), b"\0"))
                buffers[name] = (address, dtype)
                arguments.append(bytes(address))
            case ["//", "map:", name, dtype, *words]:
                arguments.append(gpu.tensor_map(buffers[name][0], dtype, settings(words)))
            case ["//", "expect:", name, "=", *values]:
                expectations.append((name, values))
    gpu.run(ptx, shape, arguments)

    wrong = []
    for name, values in expectations:
        address, dtype = buffers[name]
        expected, size = encode(dtype, values), width(dtype)
        found = gpu.download(address, len(expected))
        for at in range(0, len(expected), size):
            bits = [int.from_bytes(contents[at : at + size], "little") for contents in (found, expected)]
            if bits[0] != bits[1]:
                wrong.append(f"{name}[{at // size}] is {bits[0]:#x}, not {bits[1]:#x}")
    if wrong:
        sys.exit(f"{len(wrong)} differ: {'; '.join(wrong[:32])}")


def outcome(path: Path) -> str:
    ptx = path.read_text()
    if "//~ error" in ptx or "// expect:" not in ptx or "// run: sm_100a" in ptx:
        return "skipped"
    command = [sys.executable, __file__, "-"]
    try:
        child = subprocess.run(command, input=ptx, capture_output=True, text=True, timeout=SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return f"FAILED: it did not end in {SECONDS} s"
    return "passed" if child.returncode == 0 else f"FAILED: {child.stderr.strip()}"


def main(names: list[str]) -> None:
    if names == ["-"]:
        return check(sys.stdin.read())
    paths = [Path(name) for name in names] or sorted(FILES.glob("*/*.ptx"))
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(outcome, paths))
    for path, result in zip(paths, outcomes, strict=True):
        print(f"{path.parent.name}/{path.stem}: {result}")
    passed, skipped = outcomes.count("passed"), outcomes.count("skipped")
    print(f"{passed} passed, {len(paths) - passed - skipped} failed, {skipped} skipped")
    sys.exit(passed == 0 or passed + skipped < len(paths))


if __name__ == "__main__":
    main(sys.argv[1:])
