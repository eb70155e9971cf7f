//! Which calls the kernel takes, and how it spends shared memory.

use heedful_core::{DTypes, Extra, Problem};
use heedful_ptx::instruction::{Float, Fp8, Half};
use heedful_ptx::tile::WARP_ROWS;

use super::{Decode, order};
use crate::kernels::scoring::Formula;
use crate::kernels::visibility::Masks;
use crate::{Card, Family, Features, ForwardTiling, Order, TileShape};

/// The choices that change a decoding kernel's speed and not what it computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DecodeTiling {
    /// Warps in a CTA.
    pub warps: u32,
    /// Strips of 16 rows in a tile. Each warp has them all.
    pub strips: u32,
    /// CTAs that a multiprocessor holds at once.
    pub resident: u32,
    /// Keys in a block of them: at most 32.
    pub keys: u32,
    /// Blocks of keys and values that each warp has in shared memory at once.
    pub stages: u32,
}

impl ForwardTiling for DecodeTiling {
    const FAMILY: Family = Family::Hopper;
    const PURPOSE: &str = "decode";
    const SKIPS_BLOCKS: bool = false;
    const FEW_ROWS: u32 = 2 * WARP_ROWS;
    /// Channels that are not there are not read, so rounding up costs little. Each is a power of two.
    const WIDTHS: &[(u32, u32)] = &[(64, 64), (128, 128), (256, 256)];

    /// Those that Ampere's kernels multiply in the same way.
    fn formats(dtypes: DTypes) -> Option<DTypes<Float>> {
        Family::Ampere.formats(dtypes).filter(|formats| formats.out != Float::Single)
    }

    /// Measured on an H100 80GB HBM3 by `examples/tune`. A warp's steps are a chain that takes in about 20 GB/s, so
    /// it takes several to keep a multiprocessor's share of the memory busy.
    fn fastest(kernel: &Decode, few_rows: bool) -> Self {
        let eight = Self { warps: 8, strips: if few_rows { 1 } else { 2 }, resident: 1, keys: 16, stages: 2 };
        // Of the kernels with 32 rows over FP8, only these have the registers for 32 keys, which are 8% faster.
        let is_lean = kernel.features.score_options() == 0
            && (kernel.dtypes.k, kernel.dtypes.out) == (Float::Fp8(Fp8::E4M3), Half::BF16.into());
        match kernel.width * kernel.dtypes.k.bytes() {
            ..=128 if !few_rows && kernel.width == 128 && !is_lean => Self { stages: 4, ..eight },
            ..=128 => Self { keys: 32, ..eight },
            129..=256 => eight,
            _ => Self { warps: 4, ..eight },
        }
    }

    fn shape(&self) -> TileShape {
        TileShape { rows: self.strips * WARP_ROWS, keys: self.keys, resident: self.resident, one_head: false }
    }

    fn order(&self, card: &Card, problem: &Problem) -> Order {
        order::fastest(card, problem, self)
    }
}

impl Decode {
    /// The kernel for `problem`, if there is one and all the rows of a KV head fit in its tile. Of varlen queries, which
    /// the host cannot count, those of a mean sequence must. A longer one takes several tiles.
    pub(crate) fn if_suited(card: &Card, problem: &Problem) -> Option<Self> {
        let (is_varlen, group_size) = (problem.has(Extra::CuSeqlensQ), problem.group_size());
        let queries = if is_varlen { problem.q_len().div_ceil(problem.sequences().max(1)) } else { problem.q_len() };
        let rows = queries.saturating_mul(group_size.next_power_of_two());
        if rows > DecodeTiling::FEW_ROWS as usize {
            return None;
        }
        let kernel = Self::for_problem(card, problem, Features::of(problem)).ok()?;
        let kernel = Some(kernel.tiled(rows <= WARP_ROWS as usize)).filter(Self::exists)?;
        Some(if order::suits_halves(card, problem, &kernel.tiling) { kernel.halved() } else { kernel })
    }

    /// With two CTAs of half the size on a multiprocessor, so that one's start and end hide behind the other's work.
    pub(crate) fn halved(self) -> Self {
        Self { tiling: DecodeTiling { warps: self.tiling.warps / 2, resident: 2, ..self.tiling }, ..self }
    }

    /// Whether its options are among those that are written, and O fits in registers. It cannot skip the blocks that a tensor hides, but asks
    /// a `mask_mod` about every key.
    pub(crate) fn exists(&self) -> bool {
        let Features { dropout, scores, masks, blocks, invariant, .. } = self.features;
        let is_function = |masks| matches!(masks, Masks::Evaluated(Some(formula)) if formula.scores().mask.is_none());
        let fits_registers = self.tiling.strips * self.v_width <= 256;
        fits_registers
            && !dropout
            && !invariant
            && blocks.is_none()
            && !scores.is_some_and(Formula::has_bias)
            && masks.is_none_or(is_function)
    }
}
