//! Which tiling is fastest for each head width.
//!
//! Measured on an H100 80GB HBM3 by `examples/tune`. Those for f32 and for options are the largest that fit in
//! registers.

use heedful_core::DTypes;
use heedful_ptx::instruction::Float::{Fp8, Half, Single};
use heedful_ptx::instruction::{Float, WARP_THREADS};
use heedful_ptx::tile::WARP_ROWS;

use crate::{Family, Features, Forward, ForwardTiling, GradientTiling, TileShape};

/// Threads that a multiprocessor's registers hold, if each has as many as it may.
const RESIDENT_THREADS: u32 = 256;

/// The choices that change a forward kernel's speed and not what it computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Warps that have rows of their own.
    pub warps: u32,
    /// Strips of 16 rows that each has. They share every load of a key and a value.
    pub strips: u32,
    /// Warps that have the same rows, and each a slice of the values' channels.
    pub slices: u32,
    /// Keys in a block.
    pub keys: u32,
}

impl Tiling {
    pub(super) fn threads(&self) -> u32 {
        self.warps * self.slices * WARP_THREADS
    }
}

impl ForwardTiling for Tiling {
    const FAMILY: Family = Family::Ampere;
    const FEW_ROWS: u32 = 2 * WARP_ROWS;

    #[rustfmt::skip]
    fn fastest(kernel: &Forward<Self>, few_rows: bool) -> Self {
        let four = Self { warps: 4, strips: 1, slices: 1, keys: 64 };
        // Under `indices` it is the group, and no length, that makes rows few.
        if few_rows && kernel.features.invariant && !kernel.features.indices {
            return Self { strips: 1, ..Self::fastest(kernel, false) };
        }
        match (kernel.dtypes.out, kernel.v_width, few_rows, kernel.features.score_options()) {
            (Fp8(_), ..) => unreachable!("no result is FP8"),
            (Half(_), 257..,  _,     _) => Self { warps: 2, slices: 2, keys: 16, ..four },
            (Half(_), _,      true,  _) => Self { warps: 1, keys: 32, ..four },
            (Half(_), ..=128, false, 0) if !kernel.features.indices => Self { strips: 2, ..four },
            (Half(_), ..=128, false, _) |
            (Half(_), _,      false, 0) => four,
            (Half(_), _,      false, _) => Self { keys: 32, ..four },

            (Single,  257..,  _,     _) => Self { warps: 1, slices: 4, keys: 16, ..four },
            (Single,  _,      true,  _) => Self { warps: 1, keys: 16, ..four },
            (Single,  ..=64,  false, 0) => four,
            (Single,  _,      false, _) => Self { keys: if kernel.width <= 128 { 32 } else { 16 }, ..four },
        }
    }

    fn shape(&self) -> TileShape {
        let resident = (RESIDENT_THREADS / self.threads()).max(1);
        TileShape { rows: self.warps * self.strips * WARP_ROWS, keys: self.keys, resident, one_head: false }
    }
}

/// The choices that change a backward kernel's speed and not what it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackwardTiling {
    /// Warps that have keys of their own.
    pub warps: u32,
    /// Strips of 16 keys that each has.
    pub strips: u32,
    /// Warps that have the same keys, and each a slice of their channels.
    pub slices: u32,
    /// Queries in a step.
    pub queries: u32,
}

impl BackwardTiling {
    pub(super) fn threads(&self) -> u32 {
        self.warps * self.slices * WARP_THREADS
    }
}

impl GradientTiling for BackwardTiling {
    const FAMILY: Family = Family::Ampere;

    #[rustfmt::skip]
    fn fastest(dtypes: DTypes<Float>, width: u32, features: Features) -> Self {
        let four = Self { warps: 4, strips: 1, slices: 1, queries: 32 };
        match (dtypes.q, width, features.score_options()) {
            (Fp8(_), ..) => unreachable!("there is no gradient through FP8"),
            (Half(_), ..=64,  0) => Self { strips: 2, ..four },
            (Half(_), ..=128, 0) => Self { queries: 64, ..four },
            (Half(_), ..=128, _) |
            (Single,  ..=64,  0) => four,
            (Half(_), _,      _) => Self { warps: 2, slices: 2, ..four },
            (Single,  ..=64,  _) => Self { queries: 16, ..four },
            (Single,  ..=128, _) => Self { warps: 2, slices: 2, ..four },
            (Single,  _,      _) => Self { warps: 1, slices: 4, queries: 16, ..four },
        }
    }

    fn keys(&self) -> u32 {
        self.warps * self.strips * WARP_ROWS
    }

    fn queries(&self) -> u32 {
        self.queries
    }
}
