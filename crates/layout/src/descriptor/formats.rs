//! The fields of each descriptor, from sections 9.7.15.5.1.2.2 and 9.7.16.4 of the PTX specification.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::field::{Code, Field, Names};
use crate::Error;
use crate::error::by_name;

/// Which descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Where `wgmma` finds a matrix in shared memory.
    Wgmma,
    /// Where `tcgen05` finds a matrix in shared memory.
    Tcgen05,
    /// The shape and types of a `tcgen05.mma`.
    Instruction(Kind),
}

/// The `.kind` of a `tcgen05.mma`, on which the meaning of its instruction descriptor depends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are the specification's names")]
pub enum Kind {
    F16,
    Tf32,
    F8f6f4,
    I8,
    Mxf8f6f4,
    Mxf4,
    Mxf4nvf4,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 7] =
        [Self::F16, Self::Tf32, Self::F8f6f4, Self::I8, Self::Mxf8f6f4, Self::Mxf4, Self::Mxf4nvf4];
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Kind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        by_name("the kind", &Self::ALL, name)
    }
}

const FLAG: Code = Code::Option(&[(0, "no"), (1, "yes")]);
const NEVER: Code = Code::Option(&[(0, "no")]);
const BYTES: Code = Code::Number { step: 16, range: 0..=0x3_fff0 };
const SMALL_FLOATS: Names = &[(0, "e4m3"), (1, "e5m2"), (3, "e2m3"), (4, "e3m2"), (5, "e2m1")];

fn field(bits: RangeInclusive<u32>, name: &'static str, code: Code, meaning: &'static str) -> Field {
    Field { name, bits, meaning, code }
}

fn up_to(most: u64) -> Code {
    Code::Number { step: 1, range: 0..=most }
}

impl Format {
    /// Its width.
    pub fn bits(self) -> u32 {
        if matches!(self, Self::Instruction(_)) { 32 } else { 64 }
    }

    /// Its fields, from the lowest bit. All other bits are 0.
    pub fn fields(self) -> Vec<Field> {
        let mut fields = match self {
            Self::Wgmma => shared_memory([field(
                62..=63,
                "swizzle",
                Code::Option(&[(0, "none"), (1, "128"), (2, "64"), (3, "32")]),
                "the swizzle, in bytes",
            )]),
            Self::Tcgen05 => shared_memory([
                field(46..=48, "fixed", Code::Choice(&[(1, "1")]), "a constant, which wgmma's descriptor lacks"),
                field(
                    52..=52,
                    "leading-mode",
                    Code::Option(&[(0, "offset"), (1, "address")]),
                    "what leading is; an address needs sm_103a",
                ),
                field(
                    61..=63,
                    "swizzle",
                    Code::Option(&[(0, "none"), (1, "128-atom32"), (2, "128"), (4, "64"), (6, "32")]),
                    "the swizzle, in bytes",
                ),
            ]),
            Self::Instruction(kind) => instruction(kind),
        };
        fields.sort_by_key(|field| *field.bits.start());
        fields
    }

    /// The rules between fields that are broken however the instruction is qualified. `value` reads a field.
    pub(super) fn broken_rules(self, value: impl Fn(&str) -> String) -> Vec<&'static str> {
        let is = |name, expected| value(name) == expected;
        let n = value("n").parse::<u32>().ok();
        let n_steps_by = |step| n.is_none_or(|n| n.is_multiple_of(step));
        let rules = match self {
            Self::Wgmma | Self::Tcgen05 => vec![
                (is("swizzle", "none") && !is("base-offset", "0"), "a base-offset needs a swizzle; make it 0"),
                (
                    is("leading-mode", "address") && !(is("swizzle", "128") && is("base-offset", "0")),
                    "leading-mode=address needs swizzle=128 and base-offset=0",
                ),
            ],
            Self::Instruction(kind) => {
                let is_8_bit = ["e4m3", "e5m2", "u8", "s8"].into_iter().any(|name| is("b", name));
                vec![
                    (is("d", "f16") && (is("a", "bf16") || is("b", "bf16")), "a bf16 operand needs d=f32"),
                    (is("m", "32") && n.is_some_and(|n| ![64, 128, 256].contains(&n)), "m=32 needs n=64, 128 or 256"),
                    (is("m", "256") && !n_steps_by(16), "m=256 needs n to be a multiple of 16"),
                    (
                        kind == Kind::I8 && is("m", "256") && !n_steps_by(32),
                        "in i8, m=256 needs n to be a multiple of 32",
                    ),
                    (
                        kind == Kind::I8 && n > Some(32) && !n_steps_by(16),
                        "in i8, an n above 32 must be a multiple of 16",
                    ),
                    (
                        is_8_bit && is("transpose-b", "yes") && !n_steps_by(16),
                        "a transposed 8-bit B needs n to be a multiple of 16",
                    ),
                    (is("k", "96") && is("sparse", "yes"), "k=96 needs sparse=no"),
                ]
            }
        };
        rules.into_iter().filter_map(|(broken, rule)| broken.then_some(rule)).collect()
    }
}

fn shared_memory(own: impl IntoIterator<Item = Field>) -> Vec<Field> {
    let common = [
        field(0..=13, "start", BYTES, "the matrix's address in shared memory"),
        field(16..=29, "leading", BYTES, "the leading dimension byte offset"),
        field(32..=45, "stride", BYTES, "the stride dimension byte offset"),
        field(49..=51, "base-offset", up_to(7), "bits 7 to 9 of the address at which the swizzle's pattern starts"),
    ];
    common.into_iter().chain(own).collect()
}

fn instruction(kind: Kind) -> Vec<Field> {
    let is_4_bit = matches!(kind, Kind::Mxf4 | Kind::Mxf4nvf4);
    let operand = Code::Choice(match kind {
        Kind::F16 => &[(0, "f16"), (1, "bf16")],
        Kind::Tf32 => &[(2, "tf32")],
        Kind::I8 => &[(0, "u8"), (1, "s8")],
        Kind::F8f6f4 | Kind::Mxf8f6f4 => SMALL_FLOATS,
        Kind::Mxf4 | Kind::Mxf4nvf4 => &[(1, "e2m1")],
    });
    let (negate, transpose) = (if kind == Kind::I8 { NEVER } else { FLAG }, if is_4_bit { NEVER } else { FLAG });
    let mut fields = vec![
        field(2..=2, "sparse", FLAG, "whether A is sparse"),
        field(7..=9, "a", operand.clone(), "the type of A"),
        field(10..=if is_4_bit { 11 } else { 12 }, "b", operand, "the type of B"),
        field(13..=13, "negate-a", negate.clone(), "whether A is negated"),
        field(14..=14, "negate-b", negate, "whether B is negated"),
        field(15..=15, "transpose-a", transpose.clone(), "whether A is M-major"),
        field(16..=16, "transpose-b", transpose, "whether B is N-major, as a row-major V is"),
        field(17..=22, "n", Code::Number { step: 8, range: 8..=256 }, "the columns of B and D"),
    ];
    fields.extend(match kind {
        Kind::F16 | Kind::F8f6f4 => unscaled(&[(0, "f16"), (1, "f32")], NEVER),
        Kind::Tf32 => unscaled(&[(1, "f32")], NEVER),
        Kind::I8 => unscaled(&[(2, "s32")], FLAG),
        Kind::Mxf8f6f4 => block_scaled(&[(1, "ue8m0")], up_to(3)),
        Kind::Mxf4 => block_scaled(&[(1, "ue8m0")], Code::Option(&[(0, "0"), (2, "2")])),
        Kind::Mxf4nvf4 => block_scaled(&[(0, "ue4m3"), (1, "ue8m0")], Code::Option(&[(0, "0"), (2, "2")])),
    });
    fields.extend(is_4_bit.then(|| field(31..=31, "k", Code::Option(&[(0, "64"), (1, "96")]), "the dense depth")));
    fields
}

fn unscaled(sums: Names, saturate: Code) -> Vec<Field> {
    let shifts = Code::Option(&[(0, "0"), (1, "8"), (2, "16"), (3, "32")]);
    vec![
        field(0..=1, "selector", up_to(3), "the sparsity selector"),
        field(3..=3, "saturate", saturate, "whether integer sums saturate"),
        field(4..=5, "d", Code::Choice(sums), "the type of the accumulator D"),
        field(24..=28, "m", Code::Choice(&[(2, "32"), (4, "64"), (8, "128"), (16, "256")]), "the rows of A and D"),
        field(30..=31, "max-shift", shifts, "how far .ws may shift B to reuse it"),
    ]
}

fn block_scaled(scales: Names, id: Code) -> Vec<Field> {
    vec![
        field(4..=5, "scale-b-id", id.clone(), "which of B's scale factors in a cell to use"),
        field(23..=23, "scale", Code::Choice(scales), "the type of the scale factors"),
        field(27..=28, "m", Code::Choice(&[(1, "128"), (2, "256")]), "the rows of A and D"),
        field(29..=30, "scale-a-id", id, "which of A's scale factors in a cell to use"),
    ]
}
