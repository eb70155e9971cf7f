//! The kernel's variants, and which is fastest for each head width.

use std::fmt;

use heedful_core::{DType, Error, Problem, Result};
use heedful_ptx::instruction::{Half, WARP_THREADS, WARPGROUP_WARPS};
use heedful_ptx::tile::WARPGROUP_ROWS;

use crate::Card;
use crate::kernels::schedule::TileShape;

/// The widths that heads are rounded up to. The loads fill the rest with zeros.
const WIDTHS: [u32; 7] = [32, 64, 80, 96, 128, 192, 256];

/// One specialisation of the forward kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Forward {
    /// The element type.
    pub dtype: Half,
    /// The widest head that it takes.
    pub width: u32,
    /// Whether the scale is negative.
    pub negates: bool,
    /// How it divides the work.
    pub tiling: Tiling,
}

/// The choices that change a kernel's speed and not what it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Warpgroups that compute, with 64 rows each.
    pub consumers: u32,
    /// Keys in a block.
    pub keys: u32,
    /// Blocks of keys in shared memory at once, and as many of values.
    pub stages: u32,
    /// Tiles of queries in shared memory at once.
    pub query_stages: u32,
    /// Columns of the queries that are kept in registers.
    pub cached_columns: u32,
    /// Whether the output goes through shared memory and TMA, rather than straight from registers.
    pub staged_output: bool,
    /// Whether the consumers start their products in a fixed order.
    pub takes_turns: bool,
    /// Keys of a block whose weights are computed before the wait for the previous block's product with its values.
    pub early_keys: u32,
}

impl Forward {
    /// The fastest known for `problem`, or why there is none.
    pub fn for_problem(card: &Card, problem: &Problem) -> Result<Self> {
        let masked = problem.options().causal || problem.options().window != (None, None);
        let kernel = Self::new(problem.dtype(), problem.head_dim().max(problem.v_head_dim()), masked);
        let kernel = kernel.map_err(|error| match error {
            Error::Unsupported { reason, .. } => Error::Unsupported { device: card.device_name(), reason },
            other => other,
        })?;
        Ok(Self { negates: problem.scale() < 0.0, ..kernel })
    }

    /// The fastest known for heads of `head_dim`, with a causal mask or a window if `masked`, and a positive scale.
    pub fn new(dtype: DType, head_dim: usize, masked: bool) -> Result<Self> {
        let unsupported = |reason| Error::Unsupported { device: "cuda".into(), reason };
        let dtype = match dtype {
            DType::F16 => Half::F16,
            DType::BF16 => Half::BF16,
            other => {
                return Err(unsupported(format!(
                    "its kernels take f16 and bf16, not {other}; convert the tensors, or use the CPU"
                )));
            }
        };
        let width = WIDTHS.into_iter().find(|&width| head_dim <= width as usize).ok_or_else(|| {
            unsupported(format!(
                "its kernels take a head_dim of at most {}, not {head_dim}; use the CPU",
                WIDTHS[WIDTHS.len() - 1]
            ))
        })?;
        Ok(Self { dtype, width, negates: false, tiling: Tiling::best(width, masked) })
    }

    /// Every kernel that a plan can name.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for (width, dtype) in WIDTHS.into_iter().flat_map(|width| [(width, Half::BF16), (width, Half::F16)]) {
            for (negates, masked) in [(false, false), (false, true), (true, false), (true, true)] {
                all.push(Self { dtype, width, negates, tiling: Tiling::best(width, masked) });
            }
        }
        all.dedup();
        all
    }
}

impl fmt::Display for Forward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TileShape { rows, keys } = self.tiling.shape();
        write!(
            f,
            "hopper_forward_{}_d{}_{rows}x{keys}{}",
            self.dtype,
            self.width,
            if self.negates { "_negated" } else { "" }
        )
    }
}

impl Tiling {
    fn best(width: u32, _masked: bool) -> Self {
        let base = Self {
            consumers: 2,
            keys: 128,
            stages: 2,
            query_stages: 2,
            cached_columns: 0,
            staged_output: true,
            takes_turns: true,
            early_keys: 48,
        };
        match width {
            ..=64 => Self { consumers: 3, stages: 3, ..base },
            65..=128 => Self { cached_columns: width, ..base },
            129..=192 => Self { keys: 96, query_stages: 1, staged_output: false, ..base },
            _ => Self { keys: 64, query_stages: 1, staged_output: false, ..base },
        }
    }

    pub(crate) fn shape(&self) -> TileShape {
        TileShape { rows: self.consumers * WARPGROUP_ROWS, keys: self.keys }
    }

    pub(super) fn consumer_warps(&self) -> u32 {
        self.consumers * WARPGROUP_WARPS
    }

    pub(super) fn threads(&self) -> u32 {
        (self.consumer_warps() + WARPGROUP_WARPS) * WARP_THREADS
    }

    /// Registers for each thread of the producer, and of a consumer: all that the block has, in steps of 8.
    pub(super) fn registers(&self) -> (u32, u32) {
        const PRODUCER_AT_LEAST: u32 = 24;
        let per_lane = 65_536 / self.threads() / 8 * 8 * (self.consumers + 1);
        let consumer = (per_lane - PRODUCER_AT_LEAST) / self.consumers / 8 * 8;
        (per_lane - consumer * self.consumers, consumer)
    }
}
