//! The conventions that a kernel is held to.

use std::fmt;
use std::str::FromStr;

use heedful_core::Anchor;

use crate::Order;

/// A library's conventions. In all of them a query that sees no key must give zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Contract {
    /// `flash_attn_func`.
    #[default]
    FlashAttn,
    /// `flash_attn_with_kvcache`.
    FlashAttnKvcache,
    /// FlashAttention-3's functions.
    FlashAttn3,
    /// FlashAttention-4's.
    FlashAttn4,
    /// FlashMLA's.
    FlashMla,
    /// PyTorch's `scaled_dot_product_attention`.
    Sdpa,
    /// `mlx.core.fast.scaled_dot_product_attention`.
    Mlx,
    /// `mps_flash_attn.flash_attention`.
    MpsFlashAttn,
    /// Whatever conventions the kernel turns out to have.
    Auto,
}

impl Contract {
    const ALL: [Self; 9] = {
        use Contract::*;
        [FlashAttn, FlashAttnKvcache, FlashAttn3, FlashAttn4, FlashMla, Sdpa, Mlx, MpsFlashAttn, Auto]
    };

    /// The name that `--contract` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::FlashAttn => "flash_attn",
            Self::FlashAttnKvcache => "flash_attn_kvcache",
            Self::FlashAttn3 => "flash_attn_3",
            Self::FlashAttn4 => "flash_attn_4",
            Self::FlashMla => "flash_mla",
            Self::Sdpa => "sdpa",
            Self::Mlx => "mlx",
            Self::MpsFlashAttn => "mps_flash_attn",
            Self::Auto => "auto",
        }
    }

    /// The order of the tensors' axes.
    pub fn order(self) -> Order {
        if matches!(self, Self::Sdpa | Self::Mlx | Self::MpsFlashAttn) { Order::Bhld } else { Order::Blhd }
    }

    /// Where queries stand among the keys.
    pub fn anchor(self) -> Anchor {
        if matches!(self, Self::Sdpa | Self::MpsFlashAttn) { Anchor::TopLeft } else { Anchor::BottomRight }
    }

    /// Whether true in a boolean mask hides the key.
    pub fn true_hides(self) -> bool {
        self == Self::MpsFlashAttn
    }

    /// Whether V's head_dim may differ from K's.
    pub(crate) fn allows_narrow_values(self) -> bool {
        matches!(self, Self::Sdpa | Self::Mlx | Self::FlashAttn3 | Self::FlashAttn4 | Self::FlashMla)
    }

    /// Whether the LSE of a query with no key has to be one that a merge gives no weight, or can tell from others.
    pub(crate) fn marks_empty_rows(self) -> bool {
        !matches!(self, Self::Sdpa | Self::Mlx | Self::MpsFlashAttn | Self::Auto)
    }

    /// Whether sinks have q's dtype, and FP8 scales are `[batch, kv_heads]`.
    pub(crate) fn is_after_flash_attn_2(self) -> bool {
        matches!(self, Self::FlashAttn3 | Self::FlashAttn4)
    }
}

impl fmt::Display for Contract {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Contract {
    type Err = heedful_core::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let spelt = name.to_lowercase().replace('-', "_");
        Self::ALL.into_iter().find(|contract| contract.name() == spelt).ok_or_else(|| Self::Err::UnknownName {
            what: "contract",
            given: name.into(),
            known: "flash_attn, flash_attn_kvcache, flash_attn_3, flash_attn_4, flash_mla, sdpa, mlx, mps_flash_attn or auto",
        })
    }
}
