//! Which tiling is fastest for each head width.

use heedful_core::DTypes;
use heedful_ptx::instruction::Float;
use heedful_ptx::tile::WARPGROUP_ROWS;

use crate::{Family, Features, GradientTiling};

pub(super) const CONSUMERS: u32 = 2;

/// The choices that change a kernel's speed and not what it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackwardTiling {
    /// 1 if each consumer has 64 keys of its own. Else both have the same keys, and each half of their channels.
    pub slices: u32,
    /// Queries in a block.
    pub queries: u32,
    /// Steps whose queries are in shared memory at once.
    pub stages: u32,
}

impl GradientTiling for BackwardTiling {
    const FAMILY: Family = Family::Hopper;

    /// Measured on an H100 80GB HBM3 by `examples/tune`, where 80 queries or a third stage gained nothing at a width of
    /// 128. The smaller steps are the largest that do not spill.
    fn fastest(_: DTypes<Float>, width: u32, features: Features) -> Self {
        let needs_registers = !features.are_light() || features.ragged && features.skip_blocks();
        let queries = match (width, needs_registers) {
            (..=64, false) if features.ragged && features.change_scores() => 64,
            (..=64, false) if features.change_scores() && !features.skip_blocks() => 96,
            (..=64, false) if features.scores.is_some_and(|it| it.options() > 1 || !it.bias_ignores_queries) => 64,
            (..=64, false) if features.ragged => 96,
            (..=64, false) => 128,
            (..=64, true) | (..=128, false) => 64,
            _ => 32,
        };
        let queries = if features.score_options() > 2 && needs_registers { queries / 2 } else { queries };
        Self { slices: if width > 192 { 2 } else { 1 }, queries, stages: 2 }
    }

    fn keys(&self) -> u32 {
        CONSUMERS / self.slices * WARPGROUP_ROWS
    }

    fn queries(&self) -> u32 {
        self.queries
    }
}
