//! What a tensor is to its call.

use heedful::Extra;
use heedful::expr::MAX_TENSORS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Q,
    K,
    V,
    Out,
    Lse,
    CuSeqlensQ,
    CuSeqlensK,
    KvLengths,
    LeftPadding,
    PageTable,
    Bias,
    Mask,
    AlibiSlopes,
    Sinks,
    Seed,
    DOut,
    DLse,
    DQ,
    DK,
    DV,
    DBias,
    DSinks,
    /// An append stores it in `K`. Its queries are `Q`, and go to `Out`.
    NewK,
    NewV,
    Cos,
    Sin,
    NewLengths,
    BlockMask,
    ScoreTensor0,
    ScoreTensor1,
    ScoreTensor2,
    ScoreTensor3,
    ScoreTensor4,
    ScoreTensor5,
    ScoreTensor6,
    ScoreTensor7,
    MaskTensor0,
    MaskTensor1,
    MaskTensor2,
    MaskTensor3,
    MaskTensor4,
    MaskTensor5,
    MaskTensor6,
    MaskTensor7,
    DScoreTensor0,
    DScoreTensor1,
    DScoreTensor2,
    DScoreTensor3,
    DScoreTensor4,
    DScoreTensor5,
    DScoreTensor6,
    DScoreTensor7,
    QScale,
    KScale,
    VScale,
    Indices,
    SlotMapping,
    Weights,
    QStart,
}

use Role::*;

impl Role {
    pub(crate) const INPUTS: [Self; 3] = [Q, K, V];
    /// Theirs, if they are FP8.
    pub(crate) const SCALES: [Self; 3] = [QScale, KScale, VScale];
    /// Those that every forward call has.
    pub(crate) const PLAIN: [Self; 4] = [Q, K, V, Out];
    /// In the order of [`Extra::ALL`].
    pub(crate) const EXTRAS: [Self; 10] =
        [CuSeqlensQ, CuSeqlensK, KvLengths, LeftPadding, PageTable, Bias, Mask, AlibiSlopes, Sinks, Seed];
    pub(crate) const GRADIENTS: [Self; 5] = [DQ, DK, DV, DBias, DSinks];
    /// Those of the backward pass alone.
    pub(crate) const BACKWARD: [Self; 7] = [DOut, DLse, DQ, DK, DV, DBias, DSinks];
    pub(crate) const SCORE_TENSORS: [Self; MAX_TENSORS] = [
        ScoreTensor0,
        ScoreTensor1,
        ScoreTensor2,
        ScoreTensor3,
        ScoreTensor4,
        ScoreTensor5,
        ScoreTensor6,
        ScoreTensor7,
    ];
    pub(crate) const MASK_TENSORS: [Self; MAX_TENSORS] =
        [MaskTensor0, MaskTensor1, MaskTensor2, MaskTensor3, MaskTensor4, MaskTensor5, MaskTensor6, MaskTensor7];
    pub(crate) const DSCORE_TENSORS: [Self; MAX_TENSORS] = [
        DScoreTensor0,
        DScoreTensor1,
        DScoreTensor2,
        DScoreTensor3,
        DScoreTensor4,
        DScoreTensor5,
        DScoreTensor6,
        DScoreTensor7,
    ];
    pub(super) const COUNT: usize = QStart as usize + 1;

    pub(crate) fn all() -> impl Iterator<Item = Self> + Clone {
        Self::PLAIN
            .into_iter()
            .chain([Lse])
            .chain(Self::EXTRAS)
            .chain(Self::BACKWARD)
            .chain([NewK, NewV, Cos, Sin, NewLengths])
            .chain(Self::of_functions())
            .chain(Self::SCALES)
            .chain([Indices, SlotMapping])
    }

    /// The block mask, the tensors that functions read, and their gradients.
    pub(crate) fn of_functions() -> impl Iterator<Item = Self> + Clone {
        [BlockMask].into_iter().chain(Self::SCORE_TENSORS).chain(Self::MASK_TENSORS).chain(Self::DSCORE_TENSORS)
    }

    pub(crate) fn is_of_functions(self) -> bool {
        (BlockMask..=DScoreTensor7).contains(&self)
    }

    pub(super) fn extras() -> impl Iterator<Item = (Self, Extra)> {
        let named = Self::EXTRAS.into_iter().chain([BlockMask]).chain(Self::SCALES).chain([Indices]);
        itertools::zip_eq(named.chain(Self::SCORE_TENSORS).chain(Self::MASK_TENSORS), Extra::ALL)
    }

    /// Whether it is `[batch, length, heads, width]`.
    pub(super) fn holds_tokens(self) -> bool {
        matches!(self, Q | K | V | Out | DOut | DQ | DK | DV | NewK | NewV)
    }

    /// Whether its elements may share an address, and the call still be what its case describes.
    pub(crate) fn may_be_broadcast(self) -> bool {
        matches!(self, Q | K | V | Bias | Mask | AlibiSlopes | Sinks | Seed | DOut | DLse | NewK | NewV | Cos | Sin)
            || (ScoreTensor0..=MaskTensor7).contains(&self)
            || Self::SCALES.contains(&self)
            || self == Indices
    }
}
