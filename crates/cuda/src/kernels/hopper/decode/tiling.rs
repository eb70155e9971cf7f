//! Which calls the kernel takes, and how it spends shared memory.

use heedful_core::{Extra, Problem};
use heedful_ptx::tile::WARP_ROWS;

use super::{Decode, order};
use crate::kernels::schedule::GqaPacking;
use crate::kernels::scoring::Formula;
use crate::kernels::visibility::Masks;
use crate::{Card, Family, Features, ForwardTiling, Order, TileShape};

/// The choices that change a decoding kernel's speed and not what it computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DecodeTiling {
    /// Warps in a CTA.
    pub warps: u32,
    /// Keys in a block of them: at most 32.
    pub keys: u32,
    /// Blocks of keys and values that each warp has in shared memory at once.
    pub stages: u32,
}

impl ForwardTiling for DecodeTiling {
    const FAMILY: Family = Family::Hopper;
    const PURPOSE: &str = "decode";
    const SKIPS_BLOCKS: bool = false;
    const FEW_ROWS: u32 = WARP_ROWS;
    /// Channels that are not there are not read, so rounding up costs little. Each is a power of two.
    const WIDTHS: &[(u32, u32)] = &[(64, 64), (128, 128), (256, 256)];

    /// Measured on an H100 80GB HBM3 by `examples/tune`. A warp's steps are a chain that takes in about 20 GB/s, so
    /// it takes several to keep a multiprocessor's share of the memory busy.
    fn fastest(kernel: &Decode, _: bool) -> Self {
        match kernel.width {
            ..=64 => Self { warps: 8, keys: 32, stages: 2 },
            65..=128 => Self { warps: 8, keys: 16, stages: 2 },
            _ => Self { warps: 4, keys: 16, stages: 3 },
        }
    }

    fn shape(&self) -> TileShape {
        TileShape { rows: WARP_ROWS, keys: self.keys, resident: 1, one_head: false }
    }

    fn order(&self, card: &Card, problem: &Problem) -> Order {
        order::fastest(card, problem, self)
    }
}

impl Decode {
    /// The kernel for `problem`, if there is one and all the rows of a KV head fit in its tile.
    pub(crate) fn if_suited(card: &Card, problem: &Problem) -> Option<Self> {
        let may_fit = problem.q_len() * problem.group_size() <= WARP_ROWS as usize && !problem.has(Extra::CuSeqlensQ);
        if !may_fit || problem.options().deterministic {
            return None;
        }
        let fits = |kernel: &Self| {
            GqaPacking::new(problem, kernel.tiling.shape()).tiles(problem) == problem.sequences() * problem.kv_heads()
        };
        Self::for_problem(card, problem, Features::of(problem)).ok().filter(|kernel| kernel.exists() && fits(kernel))
    }

    /// Whether its options are among those that are written. It cannot skip the blocks that a tensor hides, but asks
    /// a `mask_mod` about every key.
    pub(crate) fn exists(&self) -> bool {
        let Features { dropout, scores, masks, blocks, .. } = self.features;
        let is_function = |masks| matches!(masks, Masks::Evaluated(Some(formula)) if formula.scores().mask.is_none());
        !dropout && blocks.is_none() && !scores.is_some_and(Formula::has_bias) && masks.is_none_or(is_function)
    }
}
