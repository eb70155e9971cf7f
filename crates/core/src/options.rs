//! What a caller may choose about attention.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;

use crate::{BlockSize, Error, MAX_LENGTH, MaskMod, ScoreMod};

/// The choices that are not tensors. By default every query sees every key, and scores are scaled by `1/√head_dim`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// The factor on `q·k`; `None` is `1/√head_dim`. Zero and negative scales are legal.
    #[doc(alias("softmax_scale"))]
    pub scale: Option<f64>,
    /// Whether keys after a query's position are hidden.
    pub causal: bool,
    /// The sliding window: how many keys a query sees before and after its position, besides the key there. `None` is
    /// no limit.
    #[doc(alias("sliding window", "window_size"))]
    pub window: (Option<usize>, Option<usize>),
    /// Where queries stand among the keys.
    pub anchor: Anchor,
    /// The soft cap: the `c` that turns each scaled score `s` into `c · tanh(s / c)`.
    pub softcap: Option<f64>,
    /// A function that changes each score.
    pub score_mod: Option<ScoreMod>,
    /// A function that hides keys, besides those that the other options hide.
    pub mask_mod: Option<MaskMod>,
    /// That of the [block mask](crate::Extras::block_mask), which is 128 × 128 by default.
    pub block_size: BlockSize,
    /// The probability that a weight is dropped. The others grow by `1 / (1 − dropout)`.
    pub dropout: f64,
    /// Decides which weights are dropped. Give each call another, and its backward pass the same.
    pub seed: u64,
    /// Whether the backward pass gives the same bits each time, and a token's result has the same bits in any batch,
    /// in a whole prefill, in any chunk and in a step of decoding. It is slower.
    pub deterministic: bool,
    /// Whether the call may quantise its inputs.
    pub precision: Precision,
    /// The slots that each entry of [`indices`](crate::Extras::indices) stands for: one by default.
    pub index_block: IndexBlock,
    /// How many of an NVIDIA GPU's SMs the persistent kernels leave to other streams, in both passes. They keep at least
    /// one. Other devices have none to leave.
    pub sm_margin: usize,
    /// Whether the caller will add dV to the first channels of dK, as where v is a view of k. A device may then put that
    /// sum in dK, and zeros in dV.
    #[doc(hidden)]
    pub joins_gradients: bool,
    /// Whether the LSE is FlashMLA's, which leaves the sinks out and is `+∞` for no key. Only CUDA's forward pass has it.
    #[doc(hidden)]
    pub lse_of_keys: bool,
    /// Whether the forward pass leaves its output in f32, for a merge to round. It needs `indices`.
    #[doc(hidden)]
    pub unrounded: bool,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`scale`](field@Self::scale).
    #[must_use]
    pub fn scale(self, scale: impl Into<Option<f64>>) -> Self {
        Self { scale: scale.into(), ..self }
    }

    /// Sets [`causal`](field@Self::causal).
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Sets [`window`](field@Self::window).
    #[must_use]
    pub fn window(self, left: impl Into<Option<usize>>, right: impl Into<Option<usize>>) -> Self {
        Self { window: (left.into(), right.into()), ..self }
    }

    /// Sets [`anchor`](field@Self::anchor).
    #[must_use]
    pub fn anchor(self, anchor: Anchor) -> Self {
        Self { anchor, ..self }
    }

    /// Sets [`softcap`](field@Self::softcap).
    #[must_use]
    pub fn softcap(self, softcap: impl Into<Option<f64>>) -> Self {
        Self { softcap: softcap.into(), ..self }
    }

    /// Sets [`score_mod`](field@Self::score_mod).
    #[must_use]
    pub fn score_mod(self, score_mod: impl Into<Option<ScoreMod>>) -> Self {
        Self { score_mod: score_mod.into(), ..self }
    }

    /// Sets [`mask_mod`](field@Self::mask_mod).
    #[must_use]
    pub fn mask_mod(self, mask_mod: impl Into<Option<MaskMod>>) -> Self {
        Self { mask_mod: mask_mod.into(), ..self }
    }

    /// Sets [`block_size`](field@Self::block_size).
    #[must_use]
    pub fn block_size(self, block_size: BlockSize) -> Self {
        Self { block_size, ..self }
    }

    /// Sets [`dropout`](field@Self::dropout) and its [`seed`](Self::seed).
    #[must_use]
    pub fn dropout(self, dropout: f64, seed: u64) -> Self {
        Self { dropout, seed, ..self }
    }

    /// Sets [`deterministic`](field@Self::deterministic).
    #[must_use]
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// Sets [`sm_margin`](field@Self::sm_margin).
    #[must_use]
    pub fn sm_margin(self, sm_margin: usize) -> Self {
        Self { sm_margin, ..self }
    }

    /// Sets [`precision`](field@Self::precision).
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets [`index_block`](field@Self::index_block).
    #[must_use]
    pub fn index_block(self, index_block: IndexBlock) -> Self {
        Self { index_block, ..self }
    }
}

/// A number of slots, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IndexBlock(NonZeroUsize);

impl IndexBlock {
    /// That number.
    pub fn get(self) -> usize {
        self.0.get()
    }
}

impl Default for IndexBlock {
    fn default() -> Self {
        Self(NonZeroUsize::MIN)
    }
}

impl TryFrom<usize> for IndexBlock {
    type Error = Error;

    fn try_from(given: usize) -> Result<Self, Error> {
        let slots = NonZeroUsize::new(given).filter(|slots| slots.get() <= MAX_LENGTH);
        slots.map(Self).ok_or(Error::Limit { tensor: "indices", axis: "block size", given, least: 1, most: MAX_LENGTH })
    }
}

/// Whether a call with 16-bit inputs may quantise them, to multiply faster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// It never does.
    #[default]
    Exact,
    /// It may use 8 bits, with scales of its own. A device that has no such kernel computes exactly. There is no gradient.
    #[doc(alias("SageAttention", "INT8"))]
    EightBit,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Exact => "exact",
            Self::EightBit => "8bit",
        })
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "exact" => Ok(Self::Exact),
            "8bit" => Ok(Self::EightBit),
            _ => Err(Error::UnknownName { what: "precision", given: name.into(), known: "exact or 8bit" }),
        }
    }
}

/// Which corner of the score matrix the diagonal of a causal mask or a window passes through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Anchor {
    /// The last query stands at the last key, as in decoding and in FlashAttention.
    #[default]
    BottomRight,
    /// The first query stands at the first key, as in PyTorch's `scaled_dot_product_attention`.
    TopLeft,
}

impl fmt::Display for Anchor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::BottomRight => "bottom-right",
            Self::TopLeft => "top-left",
        })
    }
}

impl FromStr for Anchor {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "bottom-right" => Ok(Self::BottomRight),
            "top-left" => Ok(Self::TopLeft),
            _ => Err(Error::UnknownName { what: "anchor", given: name.into(), known: "bottom-right or top-left" }),
        }
    }
}
