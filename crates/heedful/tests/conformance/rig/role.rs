//! What a tensor is to its call.

use heedful::Extra;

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
}

use Role::*;

impl Role {
    pub(crate) const INPUTS: [Self; 3] = [Q, K, V];
    /// Those that every forward call has.
    pub(crate) const PLAIN: [Self; 4] = [Q, K, V, Out];
    /// In the order of [`Extra::ALL`].
    pub(crate) const EXTRAS: [Self; 10] =
        [CuSeqlensQ, CuSeqlensK, KvLengths, LeftPadding, PageTable, Bias, Mask, AlibiSlopes, Sinks, Seed];
    pub(crate) const GRADIENTS: [Self; 5] = [DQ, DK, DV, DBias, DSinks];
    /// Those of the backward pass alone.
    pub(crate) const BACKWARD: [Self; 7] = [DOut, DLse, DQ, DK, DV, DBias, DSinks];
    pub(super) const COUNT: usize = NewLengths as usize + 1;

    pub(crate) fn all() -> impl Iterator<Item = Self> + Clone {
        Self::PLAIN
            .into_iter()
            .chain([Lse])
            .chain(Self::EXTRAS)
            .chain(Self::BACKWARD)
            .chain([NewK, NewV, Cos, Sin, NewLengths])
    }

    pub(super) fn extras() -> impl Iterator<Item = (Self, Extra)> {
        Self::EXTRAS.into_iter().zip(Extra::ALL)
    }

    /// Whether it is `[batch, length, heads, width]`, in the call's dtype.
    pub(super) fn holds_tokens(self) -> bool {
        matches!(self, Q | K | V | Out | DOut | DQ | DK | DV | NewK | NewV)
    }

    /// Whether its elements may share an address, and the call still be what its case describes.
    pub(crate) fn may_be_broadcast(self) -> bool {
        matches!(self, Q | K | V | Bias | Mask | AlibiSlopes | Sinks | Seed | DOut | DLse | NewK | NewV | Cos | Sin)
    }
}
