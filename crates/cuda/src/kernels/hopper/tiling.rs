//! The kernel's variants, and which is fastest for each head width.

use std::fmt;

use heedful_core::{DType, Error, Problem, Result};
use heedful_ptx::instruction::{Half, WARP_THREADS, WARPGROUP_WARPS};
use heedful_ptx::tile::WARPGROUP_ROWS;

use crate::Card;
use crate::kernels::schedule::TileShape;

/// The widths that heads are rounded up to, each with its fastest tiling. The loads fill the rest with zeros.
///
/// Measured on an H100 80GB HBM3 by `examples/tune`, over `bench/workloads.csv` and `bench/tuning.csv`. Narrow heads
/// are bound by the exponentials and want many warps; wide ones are bound by the products and want registers.
#[rustfmt::skip]
const TILINGS: [(u32, Tiling); 7] = [
    (32,  Tiling { consumers: 4, keys: 64,  stages: 4, query_stages: 2, cached_columns: 0,   staged_output: true }),
    (64,  Tiling { consumers: 4, keys: 64,  stages: 4, query_stages: 2, cached_columns: 0,   staged_output: true }),
    (80,  Tiling { consumers: 3, keys: 80,  stages: 2, query_stages: 1, cached_columns: 0,   staged_output: true }),
    (96,  Tiling { consumers: 3, keys: 80,  stages: 2, query_stages: 1, cached_columns: 0,   staged_output: true }),
    (128, Tiling { consumers: 2, keys: 128, stages: 2, query_stages: 2, cached_columns: 128, staged_output: true }),
    (192, Tiling { consumers: 2, keys: 80,  stages: 2, query_stages: 1, cached_columns: 192, staged_output: true }),
    (256, Tiling { consumers: 2, keys: 64,  stages: 2, query_stages: 1, cached_columns: 64,  staged_output: false }),
];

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
}

impl Forward {
    /// The fastest known for `problem`, or why there is none.
    pub fn for_problem(card: &Card, problem: &Problem) -> Result<Self> {
        if !problem.is_plain() {
            let reason = "it has no kernel for these options".into();
            return Err(Error::Unsupported { device: card.device_name(), reason });
        }
        let head_dim = problem.head_dim().max(problem.v_head_dim());
        let kernel = Self::on(|| card.device_name(), problem.dtype(), head_dim)?;
        Ok(Self { negates: problem.scale() < 0.0, ..kernel })
    }

    /// The fastest known for heads of `head_dim` and a positive scale. One kernel serves every mask.
    pub fn new(dtype: DType, head_dim: usize) -> Result<Self> {
        Self::on(|| "cuda".into(), dtype, head_dim)
    }

    fn on(device: impl Fn() -> String, dtype: DType, head_dim: usize) -> Result<Self> {
        let unsupported = |reason| Error::Unsupported { device: device(), reason };
        let dtype = match dtype {
            DType::F16 => Half::F16,
            DType::BF16 => Half::BF16,
            other => {
                return Err(unsupported(format!(
                    "its kernels take f16 and bf16, not {other}; convert the tensors, or use the CPU"
                )));
            }
        };
        let [.., (widest, _)] = TILINGS;
        let (width, tiling) =
            (TILINGS.into_iter().find(|&(width, _)| head_dim <= width as usize)).ok_or_else(|| {
                unsupported(format!("its kernels take a head_dim of at most {widest}, not {head_dim}; use the CPU"))
            })?;
        Ok(Self { dtype, width, negates: false, tiling })
    }

    /// Every kernel that a plan can name.
    pub fn all() -> impl Iterator<Item = Self> {
        let kinds = [(Half::BF16, false), (Half::F16, false), (Half::BF16, true), (Half::F16, true)];
        kinds
            .into_iter()
            .flat_map(|(dtype, negates)| TILINGS.map(|(width, tiling)| Self { dtype, width, negates, tiling }))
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
