//! Which tiling is fastest for each head width.

use heedful_core::DTypes;
use heedful_ptx::instruction::Float;
use heedful_ptx::tile::WARPGROUP_ROWS;

use crate::{Family, Features, GradientTiling};

pub(super) const CONSUMERS: u32 = 2;

/// The choices that change a kernel's speed and not what it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackwardTiling {
    /// Queries in a block.
    pub queries: u32,
    /// Steps whose queries are in shared memory at once, as far as there is room.
    pub stages: u32,
    /// The leading channels of K that stay in registers.
    pub cached_columns: u32,
    /// Whether dQ leaves through shared memory and a courier, and not straight from registers.
    pub couriers: bool,
}

impl GradientTiling for BackwardTiling {
    const FAMILY: Family = Family::Hopper;

    /// Measured on an H100 80GB HBM3. The smaller steps are the largest that do not spill.
    fn fastest(_: DTypes<Float>, width: u32, features: Features) -> Self {
        let only_drops = features == Features { dropout: true, ..Features::default() };
        let needs_registers = !features.are_light() && !only_drops || features.ragged && features.skip_blocks();
        let queries = match (width, needs_registers) {
            (..=64, false) if features.ragged && features.change_scores() => 64,
            (..=64, false) if features.change_scores() && !features.skip_blocks() => 96,
            (..=64, false) if features.scores.is_some_and(|it| it.options() > 1 || !it.bias_ignores_queries) => 64,
            (..=64, false) => 128,
            (..=64, true) | (..=128, false) => 64,
            (192, _) => 48,
            _ => 32,
        };
        let queries = if features.score_options() > 2 && needs_registers { queries / 2 } else { queries };
        let cached_columns = if width == 64 && features == Features::default() { width } else { 0 };
        let stages = if width == 192 { 2 } else { 3 };
        Self { queries, stages, cached_columns, couriers: false }
    }

    fn keys(&self) -> u32 {
        CONSUMERS * WARPGROUP_ROWS
    }

    fn queries(&self) -> u32 {
        self.queries
    }

    /// A kernel that skips blocks has no warp to spare. Short varlen sequences fill smaller blocks better.
    fn with_couriers(self, features: Features) -> Self {
        let queries = if features.ragged { self.queries.min(96) } else { self.queries };
        if features.skip_blocks() { self } else { Self { couriers: true, queries, cached_columns: 0, ..self } }
    }

    fn has_couriers(&self) -> bool {
        self.couriers
    }
}
