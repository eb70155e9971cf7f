//! Which tiling is fastest for each head width.

use heedful_core::Problem;
use heedful_ptx::instruction::WARPGROUP_WARPS;
use heedful_ptx::tile::WARPGROUP_ROWS;

use super::pairs::WIDEST_IN_ONE_CTA;
use crate::kernels::persistent::producer::RingSizes;
use crate::kernels::scoring::Formula;
use crate::kernels::visibility::Masks;
use crate::{Card, Family, Features, Forward, ForwardTiling, Order, TileShape};

/// The choices that change a kernel's speed and not what it computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Warpgroups that compute.
    pub consumers: u32,
    /// 1 if each has 64 rows of its own. Else all have the same rows, and each a slice of the values' channels.
    pub slices: u32,
    /// Whether two CTAs share a tile, each with half of the channels of Q, K, V and O.
    pub halves_channels: bool,
    /// Whether two CTAs share a tile, each with half of its rows, and load its keys and values for each other.
    pub multicasts: bool,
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
    /// Whether a step first tries to do without its block's maximum. That takes registers for a second P, and a kernel
    /// with dropout cannot.
    pub speculates: bool,
}

impl ForwardTiling for Tiling {
    const FAMILY: Family = Family::Hopper;
    const FEW_ROWS: u32 = WARPGROUP_ROWS;

    /// Measured on an H100 80GB HBM3 by `examples/tune`, over `bench/workloads.csv` and `bench/tuning.csv`. Narrow
    /// heads are bound by the exponentials and want many warps; wide ones are bound by the products and want registers.
    /// With few rows the kernel is bound by memory, and wants stages.
    #[rustfmt::skip]
    fn fastest(kernel: &Forward<Self>, few_rows: bool) -> Self {
        if kernel.features.invariant {
            return Self::invariant(kernel, few_rows);
        }
        if kernel.width > WIDEST_IN_ONE_CTA {
            return kernel.paired_tiling(few_rows);
        }
        if kernel.narrow_format().is_some() {
            return kernel.widening_tiling(few_rows);
        }
        let two = Self { consumers: 2, slices: 1, halves_channels: false, multicasts: false, keys: 64, stages: 2, query_stages: 1, cached_columns: 0, staged_output: true, speculates: false };
        let direct = Self { staged_output: false, ..two };
        let one = Self { consumers: 1, ..direct };
        let ragged = kernel.features.ragged;
        // Options take the registers that would hold queries, or else those of half the keys.
        let cached = |columns| if ragged || kernel.sinks { 0 } else { columns };
        let Features { blocks, tiled_bias, .. } = kernel.features;
        // A tile that spans several of a block mask's blocks must visit all that any of them shows.
        let few_rows = few_rows || !tiled_bias && blocks.is_some_and(|size| size.queries() == WARPGROUP_ROWS as usize);
        match (kernel.width, few_rows, kernel.features.score_options()) {
            (_,      false, 1..) if kernel.features.are_light() => Self::light(kernel, two),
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

    fn shape(&self) -> TileShape {
        let rows = self.rings().row_parts * self.row_groups() * WARPGROUP_ROWS;
        TileShape { rows, keys: self.keys, resident: 1, one_head: false }
    }

    fn suffix(&self) -> &'static str {
        if self.multicasts { "_multicast" } else { "" }
    }

    fn order(&self, card: &Card, problem: &Problem) -> Order {
        let clusters = Card { multiprocessors: (card.multiprocessors / self.ctas()).max(1), ..card.clone() };
        Order::new(&clusters, problem, self.shape(), self.shape().rows <= Self::FEW_ROWS)
    }
}

impl Tiling {
    /// Few rows or many, ragged or not, all get the blocks of many ragged rows. None speculates, since a whole warp
    /// decides whether an attempt holds.
    fn invariant(kernel: &Forward<Self>, few_rows: bool) -> Self {
        let fastest = |ragged, few_rows| {
            let features = Features { ragged, invariant: false, ..kernel.features };
            let tiling = Self::fastest(&Forward { features, ..*kernel }, few_rows);
            // Without its attempts, a soft cap on 128 keys spills registers.
            let halves = if tiling.speculates && tiling.keys == 128 && features.scores.is_some() { 2 } else { 1 };
            Self { speculates: false, keys: tiling.keys / halves, stages: tiling.stages * halves, ..tiling }
        };
        let (general, own) = (fastest(true, false), fastest(kernel.features.ragged, few_rows));
        if own.keys == general.keys {
            own
        } else if few_rows {
            Self { keys: general.keys, stages: own.stages * own.keys / general.keys, ..own }
        } else {
            general
        }
    }

    /// For many rows and [light](Features::are_light) options, on a CTA with `two` consumers.
    #[rustfmt::skip]
    fn light(kernel: &Forward<Self>, two: Self) -> Self {
        let features @ Features { ragged, scores, blocks, tiled_bias, .. } = kernel.features;
        let (speculative, loads) = (Self { speculates: true, ..two }, !tiled_bias && scores.is_some_and(Formula::loads_by_key));
        let four = Self { consumers: 4, stages: 4, query_stages: 2, ..two };
        let keys = if loads || blocks.is_some_and(|size| size.keys() < 128) { 64 } else { 128 };
        let is_lean = !ragged && !kernel.sinks && !matches!(features.masks, Some(Masks::Evaluated(_)));
        let shares = features.one_head || !loads;
        let cached_columns = if is_lean && scores.is_none() { kernel.width.min(64) } else { 0 };
        match (kernel.width, blocks) {
            (..=64,  None) if is_lean && scores.is_none()                   => four,
            (..=64,  None) if is_lean && tiled_bias && features.score_options() == 1 => Self { stages: 3, query_stages: 1, staged_output: false, ..four },
            (..=64,  None) if is_lean && shares && !features.skip_blocks()  => Self { consumers: 3, keys: 80, speculates: true, ..four },
            (..=64,  None)                                                  => Self { consumers: 3, stages: 3, speculates: is_lean, ..four },
            (..=128, _) if tiled_bias                                       => Self { keys, staged_output: false, ..speculative },
            (..=128, _)                                                     => Self { keys, stages: 256 / keys, query_stages: 2, cached_columns, ..speculative },
            (..=192, _)                                                     => speculative,
            _ if loads || !is_lean                                          => Self { keys: 32, stages: 4, staged_output: false, ..two },
            _                                                               => Self { staged_output: false, ..speculative },
        }
    }

    /// In a cluster.
    pub(super) fn ctas(&self) -> u32 {
        if self.halves_channels || self.multicasts { 2 } else { 1 }
    }

    pub(super) fn row_groups(&self) -> u32 {
        self.consumers / self.slices
    }

    pub(super) fn consumer_warps(&self) -> u32 {
        self.consumers * WARPGROUP_WARPS
    }

    /// Each 64 rows of a tile are a stage, and are dealt in turn.
    pub(super) fn rings(&self) -> RingSizes {
        RingSizes {
            row_parts: if self.multicasts { 2 } else { 1 },
            query_rows: WARPGROUP_ROWS,
            query_stages: self.query_stages * self.row_groups(),
            query_readers: self.slices * WARPGROUP_WARPS,
            keys: self.keys,
            stages: self.stages,
            readers: self.consumer_warps(),
            job_readers: self.consumer_warps(),
        }
    }
}

impl Forward<Tiling> {
    /// Whether an attempt leaves P in registers of its own. In a pair the last P is no longer needed by then.
    pub(super) fn has_spare_p(&self) -> bool {
        !(self.is_bound_by_scores() || self.tiling.halves_channels && self.features.score_options() == 0)
    }

    /// Whether the arithmetic of its scores sets its speed, so that each instruction saved counts. On an H100, the savings
    /// make the soft cap 3% faster at widths of 128 and 256. They are untimed with masks, loads and narrow heads.
    pub(super) fn is_bound_by_scores(&self) -> bool {
        let Features { scores, masks, .. } = self.features;
        self.tiling.speculates && self.width > 64 && masks.is_none() && scores.is_some_and(|it| !it.loads_by_key())
    }
}
