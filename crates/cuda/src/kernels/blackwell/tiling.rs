//! Which calls the kernel takes, and how it spends shared memory.

use heedful_core::Problem;
use heedful_ptx::tile::TENSOR_ROWS;

use super::{CONSUMER_WARPS, CONSUMERS, KEYS};
use crate::kernels::persistent::producer::RingSizes;
use crate::{Card, Family, Features, Forward, ForwardTiling, TileShape};

/// The choices that change a kernel's speed and not what it computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Blocks of keys in shared memory at once, and as many of values.
    pub stages: u32,
    /// Half tiles of queries in shared memory at once.
    pub query_stages: u32,
}

impl ForwardTiling for Tiling {
    const FAMILY: Family = Family::Blackwell;
    /// A quarter of a tile. Such calls are left to Ampere's kernels, whose tiles are smaller.
    const FEW_ROWS: u32 = 64;
    const WIDTHS: &[(u32, u32)] = &[(64, 64), (128, 128)];

    /// Not measured: it is what fits.
    fn fastest(kernel: &Forward<Self>, _: bool) -> Self {
        if kernel.width <= 64 { Self { stages: 4, query_stages: 4 } } else { Self { stages: 2, query_stages: 3 } }
    }

    fn shape(&self) -> TileShape {
        TileShape { rows: CONSUMERS * TENSOR_ROWS, keys: KEYS, resident: 1, one_head: false }
    }
}

impl Tiling {
    /// Only the issuing warp reads tiles.
    pub(super) fn rings(&self) -> RingSizes {
        let Self { stages, query_stages } = *self;
        let job_readers = CONSUMERS * CONSUMER_WARPS + 1;
        RingSizes {
            row_parts: 1,
            query_rows: TENSOR_ROWS,
            query_stages,
            query_readers: 1,
            keys: KEYS,
            stages,
            readers: 1,
            job_readers,
        }
    }
}

impl Forward<Tiling> {
    /// The kernel for `problem`, if there is one and the problem has the rows to fill its tiles.
    pub(crate) fn if_suited(card: &Card, problem: &Problem) -> Option<Self> {
        Self::for_problem(card, problem, Features::of(problem))
            .ok()
            .filter(|kernel| kernel.exists() && !kernel.has_few_rows(card, problem))
    }

    /// Whether its options are among those that are written. It reads no cache, so it cannot be invariant.
    pub(crate) fn exists(&self) -> bool {
        self.features == Features::default()
    }
}
