//! The ways in which attention kernels go wrong.

use std::fmt;

macro_rules! kinds {
    ($($variant:ident $name:literal $meaning:literal,)*) => {
        /// A kind of fault. Its name is what reports and programs go by.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Kind {
            $(#[doc = $meaning] $variant,)*
        }

        impl Kind {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Its name, as in `no-rescale`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// What such a kernel does.
            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => $meaning,)*
                }
            }
        }
    };
}

kinds! {
    CausalTopLeft "causal-top-left" "masks are anchored at the first key, not the last",
    CausalBottomRight "causal-bottom-right" "masks are anchored at the last key, not the first",
    WindowOffByOne "window-off-by-one" "a mask's edge is one key out",
    LseBase "lse-base" "the log-sum-exp is not a natural logarithm",
    EmptyRowNan "empty-row-nan" "a query that sees no key does not give zeros",
    MaskPolarity "mask-polarity" "a mask is read the other way round",
    AxisOrder "axis-order" "the length and head axes are exchanged",

    ScaleWrongDefault "scale-wrong-default" "the default scale is not 1/√head_dim",
    ScaleArgIgnored "scale-arg-ignored" "the scale argument is ignored",
    ScaleFactor "scale-factor" "scores are off by a factor, whatever scale is given",
    ScaleNonPositive "scale-non-positive" "a scale that is zero or negative goes wrong",
    BiasScaled "bias-scaled" "the bias is scaled along with the scores",
    OptionIgnored "option-ignored" "an option is accepted and has no effect",
    CapAfterMask "cap-after-mask" "the soft cap is applied after a mask or a bias",
    CapWrong "cap-wrong" "the soft cap is not c · tanh(s / c) of the scaled score",
    AlibiWrong "alibi-wrong" "ALiBi has the wrong slopes or distances",
    SinkPerSplit "sink-per-split" "the sink is counted in each split or tile",
    SinkWrong "sink-wrong" "the sink does not take its share of the softmax",
    NoMaxSubtraction "no-max-subtraction" "scores are exponentiated without subtracting their maximum",
    MaxInitFinite "max-init-finite" "the running maximum starts at a finite number",
    MaxNotRunning "max-not-running" "the maximum is one tile's, not that of all keys so far",
    MaxShared "max-shared" "several queries share one maximum",
    MaxIncludesHidden "max-includes-hidden" "the maximum is taken before the mask",
    NoRescale "no-rescale" "earlier tiles are not corrected when the maximum rises",
    NormaliserWrong "normaliser-wrong" "the weights are divided by something other than their sum",
    NoSoftmax "no-softmax" "the weights are not a softmax",
    LseWrong "lse-wrong" "the log-sum-exp is wrong where the output is right",

    MaskFiniteSentinel "mask-finite-sentinel" "keys are hidden with a finite score",
    MaskedTileNan "masked-tile-nan" "a tile whose keys are all hidden gives NaN",
    MaskDropped "mask-dropped" "a mask is not applied",
    MaskMisread "mask-misread" "the mask of another head, sequence or query is applied",
    MaskUnasked "mask-unasked" "a mask is applied that was not asked for",
    TailKeysUnmasked "tail-keys-unmasked" "the padding after the last key takes part in the softmax",
    TileRangeShort "tile-range-short" "the loop over key tiles leaves some out",
    HeadDimTruncated "head-dim-truncated" "only the first channels are handled",
    OutputUnwritten "output-unwritten" "part of the output, or of a gradient, is never stored",
    OutputOverwritten "output-overwritten" "the store of a tile's padding overwrites its neighbour's results",
    ZeroLength "zero-length" "an empty sequence goes wrong",
    RefusalOrCrash "refusal-or-crash" "a valid call crashes, hangs or fails with no clear refusal",

    KTileTransposed "k-tile-transposed" "K is read transposed",
    VTileTransposed "v-tile-transposed" "V is read transposed",
    OperandSwizzled "operand-swizzled" "an operand is read with a swizzle that it was not stored with",
    PFragmentPermuted "p-fragment-permuted" "weights reach the second product in the wrong places",
    OutputPermuted "output-permuted" "right results are stored in the wrong places",
    GqaHeadMap "gqa-head-map" "query heads are paired with the wrong KV heads",
    BatchMisread "batch-misread" "a sequence is computed from another sequence's data",
    StridesIgnored "strides-ignored" "memory is read as if it had other strides",

    ScoreLowPrecision "score-low-precision" "scores are held in 16 bits",
    AccumulatorLowPrecision "accumulator-low-precision" "the output is summed in fewer bits than f32 has",
    WeightsUnderflow "weights-underflow" "light weights vanish, as in FP8 with no scale",
    WeightsSaturate "weights-saturate" "heavy weights are cut off at the largest FP8 number",
    ScalesMisapplied "scales-misapplied" "the scales of FP8 tensors are misapplied",
    Fp8Misread "fp8-misread" "FP8 bytes are decoded as other numbers",
    ReadsPastLength "reads-past-length" "memory outside the problem is read",
    UninitialisedRead "uninitialised-read" "memory is used before it is written",
    WritesOutOfBounds "writes-out-of-bounds" "memory other than the output is written",
    StaleState "stale-state" "one call affects another",
    IndexOverflow "index-overflow" "offsets overflow",
    Race "race" "accesses race, so that the same call can give different results",

    BwdTailUnmasked "bwd-tail-unmasked" "the backward pass takes in the padding after a sequence",
    BwdHeadReduction "bwd-head-reduction" "dK and dV are summed over the wrong query heads",
    BwdScale "bwd-scale" "a gradient is off by a factor",
    BwdDeltaWrong "bwd-delta-wrong" "the backward pass has the wrong sum of dout · out",
    BwdOptionsDiffer "bwd-options-differ" "the backward pass applies other options than the forward pass",
    DropoutWrong "dropout-wrong" "dropout has the wrong rate, gain or independence",
    DropoutNotReplayed "dropout-not-replayed" "the backward pass does not repeat the forward pass's dropout",
    SplitMergeWrong "split-merge-wrong" "partial results are merged with the wrong weights",
    PageTableWrong "page-table-wrong" "the wrong pages of the cache are read",
    CacheMisread "cache-misread" "a sequence's entry, length or first slot in the cache is mistaken",
    AppendWrong "append-wrong" "new keys are stored or rotated wrongly",
    VarlenMisread "varlen-misread" "packed sequences get the wrong offsets or lengths",
    IndicesMisread "indices-misread" "other keys are taken than the indices list",

    Unexplained "unexplained" "the result is wrong, and no known fault accounts for it",
}

/// Which other checks a fault can make fail.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// None: it leaves ordinary outputs right.
    Itself,
    /// Those after the one that finds it, which are the first to use what it spoils.
    Later,
    Anywhere,
}

impl Kind {
    /// The kind that has this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.name() == name)
    }

    /// Whether some libraries do this on purpose, so that it is a fault only against a contract.
    pub fn is_convention(self) -> bool {
        use Kind::*;
        matches!(
            self,
            CausalTopLeft | CausalBottomRight | WindowOffByOne | LseBase | EmptyRowNan | MaskPolarity | AxisOrder
        )
    }

    pub(crate) fn reach(self) -> Reach {
        use Kind::*;
        match self {
            LseBase | LseWrong | ZeroLength | RefusalOrCrash | ScaleNonPositive | Unexplained => Reach::Itself,
            BwdTailUnmasked | BwdHeadReduction | BwdScale | BwdDeltaWrong | BwdOptionsDiffer => Reach::Itself,
            DropoutWrong | DropoutNotReplayed => Reach::Itself,
            ScoreLowPrecision | AccumulatorLowPrecision | NoMaxSubtraction | MaxInitFinite | MaxNotRunning => {
                Reach::Anywhere
            }
            NoRescale | SplitMergeWrong | TailKeysUnmasked | TileRangeShort | HeadDimTruncated | OutputUnwritten => {
                Reach::Anywhere
            }
            Race | StaleState | UninitialisedRead | WritesOutOfBounds | ReadsPastLength | StridesIgnored => {
                Reach::Anywhere
            }
            IndexOverflow | PageTableWrong | NoSoftmax | WeightsUnderflow | WeightsSaturate | VarlenMisread => {
                Reach::Anywhere
            }
            NormaliserWrong | OutputOverwritten | BatchMisread | Fp8Misread => Reach::Anywhere,
            _ => Reach::Later,
        }
    }

    /// Whether it is shown by unusual numbers, memory or history, beside a control of the same sizes and options.
    /// Those then say nothing more of it.
    pub(crate) fn has_own_control(self) -> bool {
        use Kind::*;
        matches!(self, NoMaxSubtraction | MaxInitFinite | MaxNotRunning | MaxShared | MaxIncludesHidden)
            || matches!(self, MaskFiniteSentinel | ScaleNonPositive | ScoreLowPrecision | AccumulatorLowPrecision)
            || matches!(
                self,
                ReadsPastLength | UninitialisedRead | WritesOutOfBounds | IndexOverflow | StaleState | Race
            )
            || matches!(self, WeightsSaturate | AxisOrder | ZeroLength)
    }

    /// The kinds whose symptoms this fault brings with it, so that no probe can tell whether they are there too.
    pub(crate) fn consequences(self) -> &'static [Self] {
        use Kind::*;
        match self {
            NoMaxSubtraction => &[MaskFiniteSentinel, MaxNotRunning],
            MaxInitFinite => &[MaskFiniteSentinel, ScaleNonPositive],
            MaxShared => &[MaxIncludesHidden],
            MaxNotRunning | TileRangeShort => &[MaskedTileNan, EmptyRowNan, ZeroLength],
            SplitMergeWrong => &[MaskedTileNan, EmptyRowNan, ZeroLength, NoMaxSubtraction, MaxInitFinite, LseWrong],
            NoRescale => &[MaxNotRunning, LseWrong],
            MaskFiniteSentinel => &[EmptyRowNan],
            // A partial result of zeros counts as a key that scores 0.
            UninitialisedRead => &[StaleState, Race, MaskFiniteSentinel, MaxInitFinite],
            MaskedTileNan => &[EmptyRowNan, ZeroLength],
            EmptyRowNan | RefusalOrCrash => &[ZeroLength],
            TailKeysUnmasked => &[ReadsPastLength, ZeroLength],
            StridesIgnored => &[ReadsPastLength],
            PageTableWrong => &[ReadsPastLength, ZeroLength],
            OutputUnwritten | OutputOverwritten => &[UninitialisedRead, ZeroLength],
            BatchMisread | VarlenMisread | CacheMisread => &[ZeroLength, ReadsPastLength],
            _ => &[],
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
