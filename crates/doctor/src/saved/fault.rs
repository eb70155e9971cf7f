//! The faults that the model of a kernel can have, each with its parameters.

use heedful_core::{Anchor, DType};

use super::swizzle::Mismatch;
use crate::words::{factor, list, number};
use crate::{AttentionCall, Kind, formula};

/// How the partial results of splits are weighted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Merge {
    Mean,
    Total,
    BySum,
    ByMax,
    InBase2,
}

/// What goes wrong in the online softmax.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Softmax {
    NoMax,
    MaxInit(f64),
    TileMax {
        tile: usize,
    },
    MaskedTile {
        tile: usize,
    },
    NoRescale {
        tile: usize,
        of_output: bool,
        of_sum: bool,
    },
    Split {
        size: usize,
        merge: Merge,
    },
    Tail {
        tile: usize,
    },
    /// The last key is loaded again in place of the padding.
    TailRepeats {
        tile: usize,
    },
    EmptyNan,
    /// The exponentials are cast to FP8 with no scale, each under the maximum of the tiles so far.
    Underflow {
        format: Fp8Format,
        tile: usize,
        is_reversed: bool,
        is_sum_cast: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fp8Format {
    E4m3,
    E5m2,
}

impl Fp8Format {
    /// The bits of its mantissa, and the exponent of its least normal number.
    pub(super) fn widths(self) -> (i32, i32) {
        match self {
            Self::E4m3 => (3, -6),
            Self::E5m2 => (2, -14),
        }
    }
}

/// What becomes of the sink's logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sink {
    Dropped,
    /// It is in the sum of each of so many splits.
    InSplits(usize),
    /// It is in the sum of each split of so many keys that the query sees any of.
    InSplitsOf(usize),
    Factor(f64),
}

/// A map within each 16 × 16 fragment of the weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fragment {
    /// Bit `n` of the source's key is bit `order[n]` of the key.
    KeyBits([u8; 4]),
    Flip {
        query: usize,
        key: usize,
    },
    Trade {
        query_bit: u8,
        key_bit: u8,
    },
    Transposed(usize),
}

impl Fragment {
    pub(super) fn source(self, query: usize, key: usize) -> (usize, usize) {
        match self {
            Self::KeyBits(order) => (query, (0..4).fold(key & !15, |sum, bit| sum | (key >> order[bit] & 1) << bit)),
            Self::Flip { query: rows, key: keys } => (query ^ rows, key ^ keys),
            Self::Trade { query_bit, key_bit } => {
                let differs = (query >> query_bit ^ key >> key_bit) & 1;
                (query ^ differs << query_bit, key ^ differs << key_bit)
            }
            Self::Transposed(n) => (query / n * n + key % n, key / n * n + query % n),
        }
    }
}

/// What the other half of a 32-bit word holds, where weights are stored one to a word and read two to a word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Unpacked {
    /// The weight is an f32, whose low half is read as a number too.
    F32,
    InHighHalf,
    InLowHalf,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Transpose {
    Blocks(usize),
    /// The whole matrix is read with its strides exchanged.
    Strides,
    /// It was transposed, and is read with the strides that it had before.
    Memory,
}

/// A matrix that passes through shared memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operand {
    Q,
    K,
    V,
    Weights,
    Out,
}

impl Operand {
    fn name(self) -> &'static str {
        ["Q", "K", "V", "its weights", "its staged output"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum HeadMap {
    Modulo,
    ByKvHeads,
    First,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    Head(HeadMap),
    /// Every sequence reads the first one's V, and perhaps its K.
    FirstSequence {
        of_keys: bool,
    },
    KTransposed(Transpose),
    /// One loader may serve several operands.
    Swizzled(&'static [Operand], Mismatch),
    Channels {
        kept: usize,
        of_scores: bool,
        of_output: bool,
    },
    Scale(f64),
    ScoresIn {
        dtype: DType,
        is_scaled: bool,
    },
    SoftcapIgnored,
    /// A hidden key scores minus the cap, unless the loop over tiles of so many queries and keys skips it.
    CapAfterMask {
        tiles: Option<[usize; 2]>,
    },
    Sink(Sink),
    BiasFactor(f64),
    OtherAnchor,
    Slack([i64; 2]),
    Inverted,
    Dropped {
        causal: bool,
        window: bool,
        dense: bool,
    },
    /// Tiles on the diagonal are not masked.
    WholeTiles {
        tile: usize,
    },
    Unasked(Anchor),
    Sentinel(f64),
    /// The last tile is left out where it is not whole, or always.
    LastTile {
        tile: usize,
        always: bool,
    },
    /// A causal loop ends where it would with equal lengths.
    ShortRange {
        q_tile: usize,
        tile: usize,
    },
    Softmax(Softmax),
    /// With a `tile`, the weights move before they are normalised, as in an online softmax over tiles of that size.
    Fragment {
        map: Fragment,
        tile: Option<usize>,
    },
    Unpacked(Unpacked),
    VTransposed(Transpose),
    HalfAccumulator {
        tile: usize,
    },
    LseFactor(f64),
}

impl Fault {
    pub(super) fn kind(self, call: &AttentionCall) -> Kind {
        match self {
            Self::Head(_) => Kind::GqaHeadMap,
            Self::KTransposed(_) => Kind::KTileTransposed,
            Self::Swizzled(..) => Kind::OperandSwizzled,
            Self::Channels { .. } => Kind::HeadDimTruncated,
            Self::Scale(used) if is_default(used, call) => Kind::ScaleArgIgnored,
            Self::Scale(_) if is_default(call.scale(), call) => Kind::ScaleWrongDefault,
            Self::Scale(_) => Kind::ScaleFactor,
            Self::ScoresIn { .. } => Kind::ScoreLowPrecision,
            Self::SoftcapIgnored | Self::Sink(Sink::Dropped) => Kind::OptionIgnored,
            Self::CapAfterMask { .. } => Kind::CapAfterMask,
            Self::Sink(Sink::InSplits(_) | Sink::InSplitsOf(_)) => Kind::SinkPerSplit,
            Self::Softmax(Softmax::Underflow { .. }) => Kind::WeightsUnderflow,
            Self::BiasFactor(_) | Self::Sink(Sink::Factor(_)) => Kind::BiasScaled,
            Self::OtherAnchor if call.options.anchor == Anchor::TopLeft => Kind::CausalBottomRight,
            Self::OtherAnchor => Kind::CausalTopLeft,
            Self::Slack(_) => Kind::WindowOffByOne,
            Self::Inverted => Kind::MaskPolarity,
            Self::Dropped { .. } | Self::WholeTiles { .. } => Kind::MaskDropped,
            Self::FirstSequence { .. } => Kind::BatchMisread,
            Self::Unasked(_) => Kind::MaskUnasked,
            Self::Sentinel(..=-1e30) | Self::Softmax(Softmax::EmptyNan) => Kind::EmptyRowNan,
            Self::Sentinel(_) => Kind::MaskFiniteSentinel,
            Self::LastTile { .. } | Self::ShortRange { .. } => Kind::TileRangeShort,
            Self::Softmax(Softmax::NoMax) => Kind::NoMaxSubtraction,
            Self::Softmax(Softmax::MaxInit(_)) => Kind::MaxInitFinite,
            Self::Softmax(Softmax::TileMax { .. }) => Kind::MaxNotRunning,
            Self::Softmax(Softmax::MaskedTile { .. }) => Kind::MaskedTileNan,
            Self::Softmax(Softmax::NoRescale { .. }) => Kind::NoRescale,
            Self::Softmax(Softmax::Split { .. }) => Kind::SplitMergeWrong,
            Self::Softmax(Softmax::Tail { .. } | Softmax::TailRepeats { .. }) => Kind::TailKeysUnmasked,
            Self::Fragment { .. } | Self::Unpacked(_) => Kind::PFragmentPermuted,
            Self::VTransposed(_) => Kind::VTileTransposed,
            Self::HalfAccumulator { .. } => Kind::AccumulatorLowPrecision,
            Self::LseFactor(_) => Kind::LseBase,
        }
    }

    /// Whether it is tried as a second fault. There are too many swizzles to try all.
    pub(super) fn is_paired(self, call: &AttentionCall) -> bool {
        match self {
            Self::Swizzled(_, how) => how.is_local() && [2, call.dtype.size()].contains(&(how.bytes() as usize)),
            _ => true,
        }
    }

    /// A sentence for a swizzle that fits another operand as well, as one of the channels alone fits both Q and K.
    pub(super) fn twin<'a>(self, mut fitting: impl Iterator<Item = &'a Self>) -> String {
        let Self::Swizzled([own], how) = self else { return String::new() };
        let twin = fitting.find_map(|fault| match fault {
            Self::Swizzled([other], alike) if other != own && *alike == how => Some(other.name()),
            _ => None,
        });
        twin.map(|name| format!(" So does one that reads {name} in that way.")).unwrap_or_default()
    }

    /// A sentence to end the evidence with, where the file may be at fault and not the kernel.
    pub(super) fn advice(self) -> String {
        match self {
            Self::Unasked(anchor) => format!(" If the call was causal, say --causal --anchor {anchor}."),
            _ => String::new(),
        }
    }

    /// What a kernel with this fault does, to follow "a kernel that".
    pub(super) fn describe(self, call: &AttentionCall) -> String {
        let shape = call.shape();
        let blocks = |name: &str, how: Transpose| match how {
            Transpose::Blocks(n) => format!("reads {name} transposed in {n} × {n} blocks"),
            Transpose::Strides => format!("reads {name} transposed, with its strides exchanged,"),
            Transpose::Memory => format!("reads a transposed {name} as if it were not"),
        };
        match self {
            Self::Head(map) => {
                format!("gives query head h the KV head {}", ["h % kv_heads", "h / kv_heads", "0"][map as usize])
            }
            Self::FirstSequence { of_keys } => {
                format!("reads the first sequence's {} for all", if of_keys { "K and V" } else { "V" })
            }
            Self::WholeTiles { tile } => format!("does not mask within the tiles of {tile} keys on the diagonal"),
            Self::Swizzled(operands, how) => {
                format!("reads {} {}", list(operands.iter().map(|operand| operand.name())), how.describe())
            }
            Self::KTransposed(n) => blocks("K", n),
            Self::VTransposed(n) => blocks("V", n),
            Self::Channels { kept, of_scores, of_output } => {
                let part = if !of_output {
                    " of q and k"
                } else if !of_scores {
                    " of the output"
                } else {
                    ""
                };
                format!("handles only the first {kept} channels{part}")
            }
            Self::Scale(used) => {
                let names = [(1.0, "no scale"), (1.0 / shape.head_dim as f64, "1/head_dim")];
                format!(
                    "scales by {} where {} is due, a factor of {}",
                    factor(used, &names),
                    number(call.scale()),
                    factor(used / call.scale(), &[])
                )
            }
            Self::ScoresIn { dtype, is_scaled } => {
                format!("rounds scores to {dtype} {} the scale", if is_scaled { "after" } else { "before" })
            }
            Self::SoftcapIgnored => "applies no soft cap".into(),
            Self::CapAfterMask { tiles: None } => "applies the soft cap after the mask and the bias".into(),
            Self::CapAfterMask { tiles: Some([queries, keys]) } => {
                format!("applies the soft cap after the mask, in tiles of {queries} × {keys},")
            }
            Self::Sink(Sink::Dropped) => "leaves out the sinks".into(),
            Self::Sink(Sink::InSplits(splits)) => format!("counts the sink in each of {splits} splits"),
            Self::Sink(Sink::InSplitsOf(size)) => format!("counts the sink in each split of {size} keys"),
            Self::Sink(Sink::Factor(by)) => {
                format!("multiplies the sinks by {}", factor(by, &[(call.scale(), "the scale")]))
            }
            Self::BiasFactor(by) => format!("multiplies the bias by {}", factor(by, &[(call.scale(), "the scale")])),
            Self::OtherAnchor => format!("does not anchor its mask {}, but in the other corner", call.options.anchor),
            Self::Slack(slack) => format!("sees {}", crate::words::slack(slack)),
            Self::Inverted => "reads the boolean mask the other way round".into(),
            Self::Dropped { causal, window, .. } => format!(
                "ignores the {}",
                if causal {
                    "causal mask"
                } else if window {
                    "window"
                } else {
                    "mask"
                }
            ),
            Self::Unasked(anchor) => {
                format!("applies a causal mask, anchored {anchor},")
            }
            Self::Sentinel(..=-1e30) => "gives a query that sees no key the mean of V".into(),
            Self::Sentinel(score) => format!("hides keys with a score of about {}", number(score)),
            Self::LastTile { tile, .. } => format!("leaves out the last tile of {tile} keys"),
            Self::ShortRange { q_tile, tile } => {
                format!("ends its loop, in tiles of {q_tile} × {tile}, as if the lengths were equal")
            }
            Self::Softmax(fault) => fault.describe(),
            Self::Fragment { map, .. } => {
                let part = |take: fn((usize, usize)) -> usize| {
                    formula::of_two([("i", 256), ("j", 256)], |i, j| take(map.source(i, j))).unwrap_or_default()
                };
                format!("multiplies by P[{}, {}] in place of P[i, j]", part(|at| at.0), part(|at| at.1))
            }
            Self::Unpacked(how) => format!(
                "stores its weights one to a 32-bit word ({}), and reads them two to a word",
                ["as f32", "in the high half", "in the low half"][how as usize]
            ),
            Self::HalfAccumulator { .. } => "sums its output in f16".into(),
            Self::LseFactor(by) => format!("multiplies the log-sum-exp by {}", factor(by, &[])),
        }
    }
}

impl Softmax {
    fn describe(self) -> String {
        match self {
            Self::NoMax => "takes exp of the scores as they are".into(),
            Self::MaxInit(start) => format!("starts its maximum at a finite number, such as {}", number(start)),
            Self::TileMax { tile } => format!("takes each tile of {tile} keys' own maximum"),
            Self::MaskedTile { tile } => format!("computes −∞ − (−∞) where the first {tile} keys are all hidden"),
            Self::NoRescale { tile, of_output, of_sum } => {
                let stale = if !of_sum {
                    "its output"
                } else if !of_output {
                    "its sum"
                } else {
                    "its output or its sum"
                };
                format!("does not rescale {stale} when the maximum rises, in tiles of {tile} keys")
            }
            Self::Split { size, merge } => {
                let how =
                    ["as a plain mean", "as a plain sum", "by their sums alone", "by their maxima alone", "by 2^lse"]
                        [merge as usize];
                format!("merges splits of {size} keys {how}")
            }
            Self::Tail { tile } => format!("pads the keys with zeros to a multiple of {tile}, and does not mask those"),
            Self::TailRepeats { tile } => format!("repeats the last key up to a multiple of {tile}"),
            Self::EmptyNan => "divides by zero where a query sees no key".into(),
            Self::Underflow { format, .. } => {
                let (bits, least) = format.widths();
                let name = format!("{format:?}").to_lowercase();
                format!(
                    "casts its weights to FP8 ({name}) with no scale, and so loses all under 2^{} of the largest,",
                    least - bits - 1
                )
            }
        }
    }
}

fn is_default(scale: f64, call: &AttentionCall) -> bool {
    (scale / call.shape().default_scale() - 1.0).abs() < 1e-3
}
