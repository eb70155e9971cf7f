//! Which tiling is fastest for each head width.

use heedful_ptx::instruction::WARPGROUP_WARPS;
use heedful_ptx::tile::WARPGROUP_ROWS;

use crate::kernels::persistent::producer::RingSizes;
use crate::{Family, Forward, ForwardTiling, TileShape};

/// The choices that change an 8-bit kernel's speed, and how it rounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct EightBitTiling {
    /// Warpgroups that compute, each on 64 rows.
    pub consumers: u32,
    /// Keys in a block.
    pub keys: u32,
    /// Blocks of K in shared memory at once, and as many of Vᵀ.
    pub stages: u32,
    /// Blocks of V that wait to be transposed. With none, an earlier kernel does that.
    pub untransposed_stages: u32,
    /// Tiles of queries.
    pub query_stages: u32,
    /// Whether the output goes through shared memory and TMA, rather than straight from registers.
    pub staged_output: bool,
    /// `P·V` is made in parts, whose numbers of channels take turns.
    pub parts: [u32; 2],
    /// How many of those run at once.
    pub parts_at_once: u32,
    /// Whether the consumers take turns to start them.
    pub ping_pong: bool,
    /// Of every 8 weights, how many are read off their exponents, with no exponential.
    pub read_off: u32,
    /// How many more are corrected by a polynomial after that. The others take an exponential.
    pub corrected: u32,
}

impl ForwardTiling for EightBitTiling {
    const FAMILY: Family = Family::Hopper;
    const PURPOSE: &str = "8bit";
    const FEW_ROWS: u32 = WARPGROUP_ROWS;
    const WIDTHS: &[(u32, u32)] = &[(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)];

    fn fastest(kernel: &Forward<Self>, _: bool) -> Self {
        Self::for_length(kernel, false)
    }

    fn shape(&self) -> TileShape {
        TileShape { rows: self.consumers * WARPGROUP_ROWS, keys: self.keys, resident: 1, one_head: false }
    }
}

impl EightBitTiling {
    /// Measured on an H100 80GB HBM3. The kernel is bound by the instructions that it issues, so it wants large blocks or
    /// many warps. From FP8 it reads off only so many weights that its error stays below FlashAttention-3's.
    #[rustfmt::skip]
    pub(super) fn for_length(kernel: &Forward<Self>, is_long: bool) -> Self {
        let two = Self {
            consumers: 2, keys: 128, stages: 2, untransposed_stages: 0, query_stages: 1, staged_output: true,
            parts: [kernel.v_width + super::ROWS_OF_ONES; 2], parts_at_once: 1, ping_pong: false, read_off: 8, corrected: 0,
        };
        let fp8 = Self { untransposed_stages: 2, read_off: 2, ..two };
        let in_parts = |tiling| Self { parts: [72, 64], parts_at_once: 2, ..tiling };
        let large = Self { keys: 256, stages: 3, staged_output: false, ..two };
        match (kernel.width, kernel.quantises()) {
            (..=128, true) if kernel.features.masks.is_some() => Self { stages: 3, query_stages: 2, ping_pong: true, ..two },
            (..=64,  true)             => Self { consumers: 3, keys: 192, query_stages: 2, ..two },
            (..=128, true)             => large,
            (_,      true)             => Self { staged_output: false, ..in_parts(two) },

            (..=64,  false) if kernel.features.invariant => Self { consumers: 3, ..fp8 },
            (..=64,  false)            => Self { consumers: 4, read_off: 3, ..fp8 },
            (..=96,  false)            => Self { consumers: 3, read_off: 3, ..fp8 },
            (..=128, false) if is_long => Self { read_off: 1, corrected: 4, ..large },
            (..=128, false)            => Self { consumers: 3, query_stages: 2, corrected: 1, ..in_parts(fp8) },
            (..=192, false)            => Self { consumers: 3, staged_output: false, ..in_parts(fp8) },
            (_,      false) if is_long => Self { keys: 160, query_stages: 2, staged_output: false, parts: [56, 48], read_off: 2, ..in_parts(two) },
            (_,      false)            => Self { staged_output: false, ..in_parts(fp8) },
        }
    }

    /// Whether the kernel transposes V itself.
    pub(super) fn transposes(&self) -> bool {
        self.untransposed_stages > 0
    }

    /// Each 64 rows of a tile are a stage, and are dealt in turn.
    pub(super) fn rings(&self) -> RingSizes {
        RingSizes {
            row_parts: 1,
            query_rows: WARPGROUP_ROWS,
            query_stages: self.query_stages * self.consumers,
            query_readers: WARPGROUP_WARPS,
            keys: self.keys,
            stages: self.stages,
            readers: self.consumers * WARPGROUP_WARPS,
            job_readers: self.consumers * WARPGROUP_WARPS,
        }
    }
}
