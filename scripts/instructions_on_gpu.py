"""Runs single instructions on a GPU and on the emulator, with the same operands, and compares every bit.

    python scripts/instructions_on_gpu.py

It needs the `heedful` command. Approximate instructions are left out, and products get small integers, whose sums are
exact in any order. Any NaN equals any other.
"""

import itertools
import json
import random
import re
import subprocess
import sys
from collections.abc import Iterator

from emulator_on_gpu import Gpu, encode_one

THREADS = 1024
SPECIAL_FLOATS = ["0", "-0", "1", "-1", "0.5", "1.5", "2.5", "-2.5", "65504", "6e-8", "1e-40", "inf", "-inf", "nan"]
INFINITY = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0xFF << 23, "f64": 0x7FF << 52}

# In braces are alternatives. In angle brackets is the type of a register: results have a `=`, and `int` asks for
# small integers. `T` is the instruction's last type.
FORMS = """
{add,sub,mul.lo,mul.hi,min,max}.{s16,u16,s32,u32,s64,u64} <=T>, <T>, <T>
{mad.lo,mad.hi,sad}.{s32,u32,s64,u64} <=T>, <T>, <T>, <T>
{add,sub}.sat.s32 <=T>, <T>, <T>
mul.wide.{s32,u32} <=b64>, <T>, <T>
mad.wide.{s32,u32} <=b64>, <T>, <T>, <b64>
{mul24.lo,mul24.hi}.{s32,u32} <=T>, <T>, <T>
{div,rem}.{s32,u32,s64,u64} <=T>, <T>, {7,1000003}
{abs,neg}.{s16,s32,s64} <=T>, <T>
{and,or,xor}.{b16,b32,b64} <=T>, <T>, <T>
{not,cnot,brev}.{b32,b64} <=T>, <T>
{popc,clz}.{b32,b64} <=u32>, <T>
{bfind,bfind.shiftamt}.{s32,u32,s64,u64} <=u32>, <T>
{shl.b32,shl.b64,shr.s16,shr.s32,shr.u32,shr.s64,shr.u64} <=T>, <T>, <u32>
shf.{l,r}.{wrap,clamp}.b32 <=T>, <T>, <T>, <u32>
bfe.{s32,u32,s64,u64} <=T>, <T>, {0,5,30}, {0,7,40}
bfi.{b32,b64} <=T>, <T>, <T>, {0,30}, {0,7,40}
prmt.b32 <=T>, <T>, <T>, <T>
lop3.b32 <=T>, <T>, <T>, <T>, {0x96,0xE8,0x1B}
dp4a.{u32,s32}.{u32,s32} <=T>, <T>, <T>, <T>
{add,sub,mul}.{rn,rz,rm,rp}.{f32,ftz.f32,sat.f32,f64} <=T>, <T>, <T>
fma.{rn,rz,rm,rp}.{f32,ftz.f32,f64} <=T>, <T>, <T>, <T>
div.{rn,rz,rm,rp}.{f32,f64} <=T>, <T>, <T>
{sqrt,rcp}.{rn,rz,rm,rp}.{f32,f64} <=T>, <T>
{min,max}.{f32,NaN.f32,ftz.f32,f64,f16,f16x2,bf16,bf16x2,NaN.bf16x2} <=T>, <T>, <T>
{abs,neg}.{f32,f64,f16,f16x2,bf16,bf16x2} <=T>, <T>
copysign.{f32,f64} <=T>, <T>, <T>
{add,sub,mul}.rn.{f16,f16x2,bf16,bf16x2} <=T>, <T>, <T>
fma.{rn,rn.relu}.{f16,f16x2,bf16,bf16x2} <=T>, <T>, <T>, <T>
set.{eq,ne,lt,ge,ltu,neu,num,nan}.u32.{f32,f64} <=u32>, <T>, <T>
set.{lt,ge}.u32.{s32,u32,s64,u64} <=u32>, <T>, <T>
cvt.{rni,rzi,rmi,rpi}.s32.{f16,f32,f64} <=s32>, <T>
cvt.{rni,rzi}.u32.{f32,f64} <=u32>, <T>
cvt.{rni,rzi}.{s64,u64}.{f32,f64} <=b64>, <T>
cvt.{rni,rzi,rmi,rpi,sat}.f32.f32 <=T>, <T>
cvt.{rn,rz,rm,rp}.f32.{s32,u32,s64,u64,f64} <=f32>, <T>
cvt.{rn,rz,rm,rp}.f16.{f32,f64,s32} <=f16>, <T>
cvt.{rn,rz,rn.relu,rn.satfinite}.bf16.f32 <=bf16>, <T>
cvt.{rn,rz,rn.relu}.f16x2.f32 <=f16x2>, <T>, <T>
cvt.{rn,rz,rn.relu}.bf16x2.f32 <=bf16x2>, <T>, <T>
cvt.rn.satfinite.{e4m3x2,e5m2x2}.f32 <=b16>, <T>, <T>
cvt.rn.f16x2.{e4m3x2,e5m2x2} <=f16x2>, <b16>
cvt.{rna,rn,rz}.tf32.f32 <=f32>, <T>
cvt.f32.{f16,bf16} <=f32>, <T>
cvt.{,sat.}{s16,u16}.{s32,u32,s64} <=b16>, <T>
shfl.sync.{up,down,bfly,idx}.b32 <=T>, <T>, {1,5,17}, {0,31,0x181f}, -1
redux.sync.{add,min,max}.{s32,u32} <=T>, <T>, -1
redux.sync.{and,or,xor}.b32 <=T>, <T>, -1
match.any.sync.{b32,b64} <=u32>, <T>, -1
movmatrix.sync.aligned.m8n8.trans.b16 <=b32>, <b32>
mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 [4=f32], [4 int f16x2], [2 int f16x2], [4 int f32]
mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 [2=f16x2], [4 int f16x2], [2 int f16x2], [2 int f16x2]
mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 [4=f32], [4 int bf16x2], [2 int bf16x2], [4 int f32]
mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 [4=f32], [2 int bf16x2], [1 int bf16x2], [4 int f32]
mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 [4=f32], [4 int f32], [2 int f32], [4 int f32]
mma.sync.aligned.m16n8k32.row.col.s32.{s8,u8}.{s8,u8}.s32 [4=s32], [4 b32], [2 b32], [4 s32]
mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 [2=f64], [1 int f64], [1 int f64], [2 int f64]
"""


def instructions() -> Iterator[str]:
    for form in FORMS.strip().splitlines():
        pieces = [piece.split(",") if at % 2 else [piece] for at, piece in enumerate(re.split(r"[{}]", form))]
        for choice in itertools.product(*pieces):
            text = "".join(choice).replace("T>", "".join(choice).split()[0].rpartition(".")[2] + ">")
            yield re.sub(r"\[(\d) ?(.*?)\]", lambda m: "{" + ", ".join([f"<{m[2]}>"] * int(m[1])) + "}", text)


def parts(kind: str) -> tuple[str, int, int]:
    """A register's element type, the bits of one element, and how many it holds."""
    element, _, count = kind.lstrip("=").removeprefix("int ").partition("x")
    return element, int(element.lstrip("bfsu")), int(count or 1)


def operand(kind: str, draw: random.Random) -> bytes:
    element, bits, count = parts(kind)

    def word() -> str:
        if kind.startswith("int"):
            return str(draw.randint(-3, 3))
        edges = [0, 1, 31, 32, 2 ** (bits - 1) - 1, 2 ** (bits - 1), 2**bits - 1, draw.randrange(70)]
        usual = [*SPECIAL_FLOATS, *[str(draw.gauss(0, 9))] * 9] if element in INFINITY else list(map(hex, edges))
        return draw.choice(usual) if draw.random() < 0.6 else hex(draw.getrandbits(bits))

    return b"".join(encode_one(element, word()) for _ in range(count)).ljust(8, b"\0")


def run(gpu: Gpu, instruction: str) -> list[str]:
    """For each thread, its operands and results. A register has eight bytes of one buffer."""
    kinds, draw, numbers = re.findall(r"<(.*?)>", instruction), random.Random(instruction), itertools.count()
    before, after = "", ""
    for at, kind in enumerate(kinds):
        size, place = parts(kind)[1] * parts(kind)[2], f"[%row + {8 * at}]"
        before += f".reg .b{size} %x{at}; ld.global.b{size} %x{at}, {place};\n"
        after += f"st.global.b{size} {place}, %x{at};\n" * kind.startswith("=")
    ptx = f""".version 8.2\n.target sm_90a\n.address_size 64\n.entry one(.param .u64 rows) {{
        .reg .b32 %id; .reg .b64 %row; mov.u32 %id, %tid.x; ld.param.u64 %row, [rows];
        mad.wide.u32 %row, %id, {8 * len(kinds)}, %row;
        {before}{re.sub(r"<.*?>", lambda _: f"%x{next(numbers)}", instruction)};\n{after}}}"""
    rows = b"".join(operand(kind, draw) for _ in range(THREADS) for kind in kinds)
    address = gpu.upload(rows)
    gpu.run(ptx, {"block": [THREADS]}, [bytes(address)])
    rows = gpu.download(address, len(rows))

    def shown(kind: str, at: int) -> str:
        (element, bits, count), register = parts(kind), int.from_bytes(rows[at : at + 8], "little")
        values = [register >> bits * index & 2**bits - 1 for index in range(count)]
        return ":".join("nan" if x & 2 ** (bits - 1) - 1 > INFINITY.get(element, 2**64) else f"{x:x}" for x in values)

    starts = range(0, len(rows), 8 * len(kinds))
    return [" ".join(shown(kind, start + 8 * at) for at, kind in enumerate(kinds)) for start in starts]


def results(prefix: list[str], some: list[str]) -> dict[str, list[str]]:
    """What a child computes. One that fails is started again on the instructions after the one that failed."""
    found: dict[str, list[str]] = {}
    while left := [instruction for instruction in some if instruction not in found]:
        command = [*prefix, sys.executable, __file__, *left]
        child = subprocess.run(command, capture_output=True, text=True, check=False)
        lines = child.stdout.splitlines()
        found |= zip(left, map(json.loads, lines), strict=False)
        if len(lines) < len(left):
            errors = [line for line in child.stderr.splitlines() if "error" in line]
            found[left[len(lines)]] = [f"refused: {errors[:1]}"]
    return found


def main(given: list[str]) -> None:
    if given:
        gpu = Gpu()
        for instruction in given:
            print(json.dumps(run(gpu, instruction)), flush=True)
        return
    every = list(instructions())
    real, emulated, failed = results([], every), results(["heedful", "emulate", "--"], every), 0
    for instruction in every:
        pairs = zip(real[instruction], emulated[instruction], strict=False)
        if wrong := [pair for pair in pairs if pair[0] != pair[1] or pair[0].startswith("refused")]:
            failed += 1
            print(f"{instruction}: {len(wrong)} differ; GPU, emulator: {wrong[:3]}")
    print(f"{len(every) - failed} passed, {failed} failed")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main(sys.argv[1:])
