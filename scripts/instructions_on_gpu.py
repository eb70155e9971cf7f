"""Runs single instructions on a GPU and on the emulator, with the same operands, and compares every bit.

    python scripts/instructions_on_gpu.py

It needs the `heedful` command. Approximate instructions may differ by the error that the PTX specification allows
them. Products get small integers, whose sums are exact in any order. Any NaN equals any other.
"""

import itertools
import json
import math
import random
import re
import struct
import subprocess
import sys
from collections.abc import Iterator

from emulator_on_gpu import Gpu, encode_one, width

THREADS = 1024
REGISTER = r"<([=\w ]+)>"
SPECIAL_FLOATS = ["0", "-0", "1", "-1", "0.5", "1.5", "2.5", "-2.5", "65504", "6e-8", "1e-40", "inf", "-inf", "nan"]
INFINITY = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0xFF << 23, "f64": 0x7FF << 52}
# The bits of each format's fraction, and the exponent of its least normal number.
PRECISION = {"f16": (10, -14), "bf16": (7, -126), "f32": (23, -126), "f64": (52, -1022)}

# In braces are alternatives. In angle brackets is the type of a register: results have a `=`, and `int` asks for
# small integers. `T` is the instruction's last type, and `A` its second. `[N …]` is a vector of N registers.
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
{vadd,vsub,vavrg,vabsdiff,vmin,vmax}{2,4}.{u32.u32.u32,s32.s32.s32.sat,u32.u32.u32.add} <=b32>, <b32>, <b32>, <b32>
dp4a.{u32,s32}.{u32,s32} <=T>, <T>, <T>, <T>
{add,sub,mul}.{rn,rz,rm,rp}.{f32,ftz.f32,sat.f32,f64} <=T>, <T>, <T>
fma.{rn,rz,rm,rp}.{f32,ftz.f32,f64} <=T>, <T>, <T>, <T>
div.{rn,rz,rm,rp}.{f32,f64} <=T>, <T>, <T>
{sqrt,rcp}.{rn,rz,rm,rp}.{f32,f64} <=T>, <T>
div.{approx,full}.{f32,ftz.f32} <=T>, <T>, <T>
{rcp,sqrt,rsqrt,sin,cos,lg2,ex2}.approx.{f32,ftz.f32} <=T>, <T>
{rcp,rsqrt}.approx.ftz.f64 <=T>, <T>
ex2.approx.{f16,f16x2,ftz.bf16,ftz.bf16x2} <=T>, <T>
tanh.approx.{f32,f16,f16x2,bf16,bf16x2} <=T>, <T>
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
mma.sync.aligned.m16n8k32.row.col.f32.{e4m3,e5m2}.e4m3.f32 [4=f32], [4 int Ax4], [2 int e4m3x4], [4 int f32]
mma.sync.aligned.m16n8k32.row.col.f32.{e4m3,e5m2}.e5m2.f32 [4=f32], [4 int Ax4], [2 int e5m2x4], [4 int f32]
WGMMA.m64n16k16.f32.f16.f16 [8=f32], %swizzle{0,32,64,128}, %swizzle{0,32,64,128}, 0, 1, 1, {0,1}, {0,1}
WGMMA.m64n16k16.f32.bf16.bf16 [8=f32], [4 int bf16x2], %swizzle{0,32,64,128}, 0, {1,-1}, 1, {0,1}
WGMMA.m64n16k16.f16.f16.f16 [4=f16x2], %swizzle64, %swizzle128, 0, 1, {1,-1}, 0, 0
WGMMA.m64n16k8.f32.tf32.tf32 [8=f32], %swizzle{0,128}, %swizzle{32,64}, 0, 1, 1
WGMMA.m64n16k32.f32.{e4m3.e4m3,e5m2.e5m2} [8=f32], %swizzle{0,128}, %swizzle{32,64}, 0, 1, 1
WGMMA.m64n16k32.f32.{e4m3,e5m2}.{e4m3,e5m2} [8=f32], [4 int Ax4], %swizzle128, 0, 1, 1
WGMMA.m64n16k32.s32.{s8.s8,u8.u8} [8=s32], %swizzle{0,128}, %swizzle{32,64}, 0
""".replace("WGMMA", "wgmma.mma_async.sync.aligned")

# Fills a tile of shared memory for a `wgmma`, and describes it in each swizzle: its leading dimension has an offset of
# 2,048 bytes, and its stride dimension of 1,024.
AROUND_WGMMA = """
    .shared .align 1024 .b8 tile[16384]; .reg .b64 %tile, %swizzle0, %swizzle32, %swizzle64, %swizzle128;
    mov.u64 %tile, tile; shr.u64 %swizzle0, %tile, 4; or.b64 %swizzle0, %swizzle0, 0x4000800000;
    or.b64 %swizzle128, %swizzle0, 1 << 62; or.b64 %swizzle64, %swizzle0, 2 << 62;
    or.b64 %swizzle32, %swizzle0, 3 << 62;
    mad.wide.u32 %tile, %id, 16, %tile; st.shared.v2.b64 [%tile], {{<int {filling}>, <int {filling}>}};
    fence.proxy.async; bar.sync 0;
    wgmma.fence.sync.aligned; {product}; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0"""


def instructions() -> Iterator[str]:
    for form in FORMS.strip().splitlines():
        pieces = [piece.split(",") if at % 2 else [piece] for at, piece in enumerate(re.split(r"[{}]", form))]
        for choice in itertools.product(*pieces):
            text = "".join(choice)
            types = re.findall(r"\.((?:[bsuf]|bf|tf|e\dm)\d\w*)", text.split()[0])
            text = text.replace("T>", f"{types[-1]}>").replace("Ax", "".join(types[1:2]) + "x")
            yield re.sub(r"\[(\d) ?(.*?)\]", lambda m: "{" + ", ".join([f"<{m[2]}>"] * int(m[1])) + "}", text)


def parts(kind: str) -> tuple[str, int, int]:
    """A register's element type, the bits of one element, and how many it holds."""
    element, _, count = kind.lstrip("=").removeprefix("int ").partition("x")
    return element, 8 * width(element), int(count or 1)


def operand(kind: str, draw: random.Random) -> bytes:
    element, bits, count = parts(kind)

    def word() -> str:
        if kind.startswith("int"):
            return str(draw.randint(-3, 3))
        edges = [0, 1, 31, 32, 2 ** (bits - 1) - 1, 2 ** (bits - 1), 2**bits - 1, draw.randrange(70)]
        usual = [*SPECIAL_FLOATS, *[str(draw.gauss(0, 9))] * 9] if element in INFINITY else list(map(hex, edges))
        return draw.choice(usual) if draw.random() < 0.6 else hex(draw.getrandbits(bits))

    return b"".join(encode_one(element, word()) for _ in range(count)).ljust(8, b"\0")


def kernel(instruction: str) -> tuple[str, list[str]]:
    """Its PTX, and the kinds of the registers that it loads. Each has eight bytes of a thread's row of one buffer."""
    if instruction.startswith("wgmma"):
        element = instruction.split()[0].rpartition(".")[2].replace("tf32", "f32")
        instruction = AROUND_WGMMA.format(product=instruction, filling=f"{element}x{8 // width(element)}")
    kinds, numbers = re.findall(REGISTER, instruction), itertools.count()
    before, after = "", ""
    for at, kind in enumerate(kinds):
        size, place = parts(kind)[1] * parts(kind)[2], f"[%row + {8 * at}]"
        before += f".reg .b{size} %x{at}; ld.global.b{size} %x{at}, {place};\n"
        after += f"st.global.b{size} {place}, %x{at};\n" * kind.startswith("=")
    ptx = f""".version 8.4\n.target sm_90a\n.address_size 64\n.entry one(.param .u64 rows) .maxntid {THREADS} {{
        .reg .b32 %id; .reg .b64 %row; mov.u32 %id, %tid.x; ld.param.u64 %row, [rows];
        mad.wide.u32 %row, %id, {8 * len(kinds)}, %row;
        {before}{re.sub(REGISTER, lambda _: f"%x{next(numbers)}", instruction)};\n{after}}}"""
    return ptx, kinds


def run(gpu: Gpu, instruction: str) -> list[str]:
    """For each thread, its results and operands."""
    (ptx, kinds), draw = kernel(instruction), random.Random(instruction)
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


def number(element: str, shown: str) -> float:
    if shown == "nan":
        return math.nan
    bits = int(shown, 16) << (16 if element == "bf16" else 0)
    form = {"f16": "<e", "f64": "<d"}.get(element, "<f")
    return float(struct.unpack(form, bits.to_bytes(struct.calcsize(form), "little"))[0])


def allowed_error(name: str, element: str, last_operand: float, nearest: float) -> float:
    """How far an approximate instruction may be from the nearest result, which is the emulator's."""
    fraction, least = PRECISION[element]
    size, argument = abs(nearest), abs(last_operand)
    ulp = math.ldexp(1, max(math.frexp(size)[1] - 1 if size else least, least) - fraction)
    match name.split(".")[:2], element:
        case _, "f64":  # It works on the high word alone. No bound is stated, so this is two of that word's last place.
            return ulp * 2**33
        case ["div", "approx"], _ if 0 < argument < 2**-126:
            return math.inf
        case ["div" | "ex2", _], "f32":
            return 2 * ulp
        case ["rcp", _], _:
            return ulp
        case ["sin" | "cos", _], _:
            error = 2**-20.5 if argument <= 2 * math.pi else 2**-14.7 if argument <= 100 * math.pi else math.inf
        case ["lg2", _], _:
            error = 2**-22 * (1 if 0.5 < argument < 2 else size)
        case ["tanh", _], _:
            error = {"f32": 2**-11 * size, "f16": 2**-10.987, "bf16": 2**-8}[element]
        case ["ex2", _], _:
            error = {"f16": 2**-9.9, "bf16": 2**-7}[element] * size
        case [root, _], _:
            error = {"sqrt": 2**-23, "rsqrt": 2**-22.9}[root] * size
    # These are stated from the exact result, and no relative error can hold among subnormal numbers.
    return max(error + ulp / 2, math.ldexp(1, least - fraction))


def agree(instruction: str, real: str, emulated: str) -> bool:
    """Whether one thread's rows do."""
    name = instruction.split()[0]
    if real.startswith("refused") or emulated.startswith("refused"):
        return False
    if real == emulated or not re.search(r"\.(approx|full)\.", name):
        return real == emulated
    element = parts(name.rpartition(".")[2])[0]

    def is_close(found: float, nearest: float, last_operand: float) -> bool:
        error = allowed_error(name, element, last_operand, nearest if math.isfinite(nearest) else 0)
        return error == math.inf or str(found) == str(nearest) or abs(found - nearest) <= error

    registers = real.split()[0], emulated.split()[0], emulated.split()[-1]
    return all(map(is_close, *([number(element, half) for half in register.split(":")] for register in registers)))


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
        if wrong := [pair for pair in pairs if not agree(instruction, *pair)]:
            failed += 1
            print(f"{instruction}: {len(wrong)} differ; GPU, emulator: {wrong[:3]}")
    print(f"{len(every) - failed} passed, {failed} failed")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main(sys.argv[1:])
