//! The kernel's variants, and which is fastest for each head width.

use std::fmt;

use heedful_core::{DType, Error, Extra, Problem, Result};
use heedful_ptx::instruction::{Half, WARPGROUP_WARPS};
use heedful_ptx::tile::WARPGROUP_ROWS;

use crate::kernels::features::half;
use crate::kernels::schedule::{Cut, Order, TileShape, most_keys};
use crate::{Card, Features};

/// The widths that keys and values are rounded up to. The loads fill the rest with zeros.
const WIDTHS: [(u32, u32); 10] =
    [(32, 32), (64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256), (512, 512), (576, 512)];

const WIDEST_VALUES: u32 = WIDTHS[WIDTHS.len() - 1].1;

/// With fewer keys than this, splitting them gains less than combining the splits costs.
const SPLITTABLE_KEYS: usize = 1024;

/// One specialisation of the forward kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Forward {
    /// The element type.
    pub dtype: Half,
    /// The widest keys that it takes.
    pub width: u32,
    /// The widest values.
    pub v_width: u32,
    /// Whether the scale is negative, and the scores are otherwise unchanged.
    pub negates: bool,
    /// Whether heads have sinks.
    pub sinks: bool,
    /// Its other options.
    pub features: Features,
    /// How it divides the work.
    pub tiling: Tiling,
}

/// The choices that change a kernel's speed and not what it computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Warpgroups that compute.
    pub consumers: u32,
    /// 1 if each has 64 rows of its own. Else all have the same rows, and each a slice of the values' channels.
    pub slices: u32,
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

impl Tiling {
    /// Measured on an H100 80GB HBM3 by `examples/tune`, over `bench/workloads.csv` and `bench/tuning.csv`. Narrow
    /// heads are bound by the exponentials and want many warps; wide ones are bound by the products and want registers.
    /// With few rows the kernel is bound by memory, and wants stages.
    #[rustfmt::skip]
    fn fastest(kernel: &Forward, few_rows: bool) -> Self {
        let two = Self { consumers: 2, slices: 1, keys: 64, stages: 2, query_stages: 1, cached_columns: 0, staged_output: true };
        let direct = Self { staged_output: false, ..two };
        let one = Self { consumers: 1, ..direct };
        let ragged = kernel.features.ragged;
        // Options take the registers that would hold queries, or else those of half the keys.
        let cached = |columns| if ragged || kernel.sinks { 0 } else { columns };
        match (kernel.width, few_rows, kernel.features.score_options()) {
            (257..,  _,     _)           => Self { slices: 2, keys: 32, ..direct },
            (193..,  _,     3..)         => Self { slices: 2, ..direct },

            (..=128, true,  0)           => Self { keys: 128, stages: 3, query_stages: 2, ..one },
            (..=128, true,  _)           => Self { stages: 6, query_stages: 2, ..one },
            (..=192, true,  _)           => Self { stages: 4, ..one },
            (_,      true,  0)           => Self { stages: 3, ..one },
            (_,      true,  _)           => Self { keys: 32, stages: 6, ..one },

            (..=64,  false, 0) if ragged => Self { consumers: 3, keys: 96, stages: 3, query_stages: 2, ..two },
            (..=64,  false, 0)           => Self { consumers: 4, stages: 4, query_stages: 2, ..two },
            (..=96,  false, 0) if ragged => Self { consumers: 3, ..two },
            (..=96,  false, 0)           => Self { consumers: 3, keys: 80, ..two },
            (..=128, false, 0)           => Self { keys: 128, query_stages: 2, cached_columns: cached(128), ..two },
            (..=128, false, _)           => Self { stages: 4, ..two },
            (..=192, false, 0)           => Self { keys: 80, cached_columns: cached(192), ..two },
            (_,      false, 0)           => Self { cached_columns: cached(64), ..direct },
            (_,      false, _)           => Self { keys: 32, stages: 4, ..direct },
        }
    }

    pub(crate) fn shape(&self) -> TileShape {
        TileShape { rows: self.row_groups() * WARPGROUP_ROWS, keys: self.keys }
    }

    pub(super) fn row_groups(&self) -> u32 {
        self.consumers / self.slices
    }

    pub(super) fn consumer_warps(&self) -> u32 {
        self.consumers * WARPGROUP_WARPS
    }
}

impl Forward {
    /// The fastest known for `problem`, or why there is none.
    pub fn for_problem(card: &Card, problem: &Problem) -> Result<Self> {
        let (features, dims) = (Features::of(problem), (problem.head_dim(), problem.v_head_dim()));
        let plain = Self::on(|| card.device_name(), problem.dtype(), dims)?;
        let negates = problem.scale() < 0.0 && !features.change_scores();
        let kernel = Self { negates, sinks: problem.has(Extra::Sinks), features, ..plain }.tiled(false);

        let shape = kernel.tiling.shape();
        let rows = problem.batch() * problem.q_len() * problem.group_size();
        let fit_one_group = rows <= problem.sequences() * WARPGROUP_ROWS as usize;
        let leave_chip_idle = most_keys(problem, shape) >= SPLITTABLE_KEYS
            && Cut::new(problem, shape).tiles(problem) <= card.multiprocessors as usize / 4;
        Ok(kernel.tiled((fit_one_group || leave_chip_idle) && !problem.options().deterministic))
    }

    /// The fastest known for many rows of `head_dim` and a positive scale. It serves every causal mask and window.
    pub fn new(dtype: DType, head_dim: usize) -> Result<Self> {
        Self::on(|| "cuda".into(), dtype, (head_dim, head_dim.min(WIDEST_VALUES as usize)))
    }

    /// The best known order of its work on `problem`.
    pub fn order(&self, card: &Card, problem: &Problem) -> Order {
        Order::new(card, problem, self.tiling.shape(), self.may_split())
    }

    /// For each width and for few rows and many, the kernels with no option and those of [`Features::samples`].
    pub fn samples() -> impl Iterator<Item = Self> {
        let kernels = WIDTHS.into_iter().flat_map(|widths| {
            let plain = Self::plain(Half::BF16, widths);
            let others = [
                Self { dtype: Half::F16, ..plain },
                Self { negates: true, ..plain },
                Self { dtype: Half::F16, negates: true, ..plain },
                Self { sinks: true, ..plain },
            ];
            others.into_iter().chain(Features::samples(DType::BF16).map(|features| Self {
                sinks: features.ragged,
                features,
                ..plain
            }))
        });
        kernels.flat_map(|kernel| [false, true].map(|few_rows| kernel.tiled(few_rows)))
    }

    /// Whether it can take a share of each row's keys.
    pub(super) fn may_split(&self) -> bool {
        self.tiling.row_groups() == 1
    }

    fn tiled(self, few_rows: bool) -> Self {
        Self { tiling: Tiling::fastest(&self, few_rows), ..self }
    }

    fn on(device: impl Fn() -> String, dtype: DType, (head_dim, v_head_dim): (usize, usize)) -> Result<Self> {
        let dtype = half(&device, dtype)?;
        let fits = |&(width, v_width): &(u32, u32)| head_dim <= width as usize && v_head_dim <= v_width as usize;
        let widths = WIDTHS.into_iter().find(fits).ok_or_else(|| Error::Unsupported {
            device: device(),
            reason: format!(
                "its kernels take values of at most {WIDEST_VALUES} channels, not {v_head_dim}; use the CPU"
            ),
        })?;
        Ok(Self::plain(dtype, widths))
    }

    fn plain(dtype: Half, (width, v_width): (u32, u32)) -> Self {
        let (features, tiling) = Default::default();
        Self { dtype, width, v_width, negates: false, sinks: false, features, tiling }.tiled(false)
    }
}

impl fmt::Display for Forward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { dtype, width, v_width, features, .. }, TileShape { rows, keys }) = (self, self.tiling.shape());
        write!(f, "hopper_forward_{dtype}_d{width}")?;
        if v_width != width {
            write!(f, "_v{v_width}")?;
        }
        let flag = |is_set, name| if is_set { name } else { "" };
        write!(f, "_{rows}x{keys}{}{}{features}", flag(self.negates, "_negated"), flag(self.sinks, "_sinks"))
    }
}
