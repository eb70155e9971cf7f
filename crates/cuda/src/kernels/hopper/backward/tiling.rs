//! The kernel's variants, and which is fastest for each head width.

use std::fmt;

use heedful_core::{DType, Error, Problem, Result};
use heedful_ptx::instruction::Half;
use heedful_ptx::tile::WARPGROUP_ROWS;

use crate::kernels::features::half;
use crate::kernels::gradient::QueryTiles;
use crate::{Card, Features, Variant};

pub(super) const CONSUMERS: u32 = 2;

/// The widths that keys and values are rounded up to. The loads fill the rest with zeros.
const WIDTHS: [(u32, u32); 5] = [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)];

/// One specialisation of the backward kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Backward {
    /// The element type.
    pub dtype: Half,
    /// The widest keys that it takes.
    pub width: u32,
    /// The widest values.
    pub v_width: u32,
    /// Whether blocks add to dq in the order of their keys.
    pub ordered: bool,
    /// Its other options.
    pub features: Features,
    /// How it divides the work.
    pub tiling: BackwardTiling,
}

/// The choices that change a kernel's speed and not what it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackwardTiling {
    /// 1 if each consumer has 64 keys of its own. Else both have the same keys, and each half of their channels.
    pub slices: u32,
    /// Queries in a step.
    pub queries: u32,
    /// Steps whose queries are in shared memory at once.
    pub stages: u32,
}

impl BackwardTiling {
    /// Measured on an H100 80GB HBM3 by `examples/tune`, where 80 queries or a third stage gained nothing at a width of
    /// 128. The smaller steps are the largest that do not spill.
    fn fastest(width: u32, features: Features) -> Self {
        let needs_registers = features.score_options() > 0;
        let queries = match (width, needs_registers) {
            (..=64, false) if features.ragged => 96,
            (..=64, false) => 128,
            (..=64, true) | (..=128, false) => 64,
            _ => 32,
        };
        let queries = if features.score_options() > 2 { queries / 2 } else { queries };
        Self { slices: if width > 192 { 2 } else { 1 }, queries, stages: 2 }
    }

    /// Keys in a tile.
    pub(super) fn keys(&self) -> u32 {
        CONSUMERS / self.slices * WARPGROUP_ROWS
    }
}

impl Backward {
    /// The fastest known for `problem`, or why there is none.
    pub fn for_problem(card: &Card, problem: &Problem) -> Result<Self> {
        let (dtype, [.., (widest, _)]) = (half(|| card.device_name(), problem.dtype())?, WIDTHS);
        let fits = |&(width, v_width): &(u32, u32)| {
            problem.head_dim() <= width as usize && problem.v_head_dim() <= v_width as usize
        };
        let widths = WIDTHS.into_iter().find(fits).ok_or_else(|| {
            let given = problem.head_dim().max(problem.v_head_dim());
            let reason = format!("its backward pass takes a head_dim of at most {widest}, not {given}; use the CPU");
            Error::Unsupported { device: card.device_name(), reason }
        })?;
        Ok(Self { ordered: problem.options().deterministic, ..Self::with_widths(dtype, widths, Features::of(problem)) })
    }

    /// Every kernel with no option, and for each width those of [`Features::samples`].
    pub fn samples() -> impl Iterator<Item = Self> {
        WIDTHS.into_iter().flat_map(|widths| {
            let with_options =
                Features::samples(DType::BF16).map(|features| Self::with_widths(Half::BF16, widths, features));
            let [plain, ragged, .., all] = with_options;
            let ordered = [plain, ragged, all].map(|kernel| Self { ordered: true, ..kernel });
            with_options.into_iter().chain(ordered).chain([Self { dtype: Half::F16, ..plain }])
        })
    }

    /// It, with the kernels before and after it.
    pub fn variants(self) -> [Variant; 3] {
        let tiles = self.query_tiles();
        let after = QueryTiles { v_width: tiles.width, dropout: false, ..tiles };
        [Variant::BeforeBackward(tiles), Variant::HopperBackward(self), Variant::AfterBackward(after)]
    }

    pub(crate) fn query_tiles(&self) -> QueryTiles {
        let Self { dtype, width, v_width, features: Features { ragged, dropout, .. }, .. } = *self;
        QueryTiles { dtype, width, v_width, queries: self.tiling.queries, ragged, dropout }
    }

    fn with_widths(dtype: Half, widths: (u32, u32), features: Features) -> Self {
        // Gradients of 192 and 128 channels leave no registers for an option.
        let (width, v_width) = if widths.0 == 192 && features != Features::default() { (256, 256) } else { widths };
        Self { dtype, width, v_width, ordered: false, features, tiling: BackwardTiling::fastest(width, features) }
    }
}

impl fmt::Display for Backward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, width, v_width, features, tiling, .. } = self;
        write!(f, "hopper_backward_{dtype}_d{width}")?;
        if v_width != width {
            write!(f, "_v{v_width}")?;
        }
        write!(f, "_{}x{}{}{features}", tiling.keys(), tiling.queries, if self.ordered { "_ordered" } else { "" })
    }
}
