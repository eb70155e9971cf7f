//! An attention kernel of any family, and what is asked of each alike.

use std::fmt;

use heedful_core::Problem;
use heedful_ptx::Module;

use super::backward::{Backward, GradientTiling, PatchTiling, WideTiling};
use super::forward::{Forward, ForwardTiling};
use super::schedule::Order;
use super::{QueryTiles, Variant, ampere, blackwell, hopper};
use crate::Card;

/// A forward kernel of any family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "they are the families")]
pub enum ForwardKernel {
    Ampere(Forward<ampere::Tiling>),
    Hopper(Forward<hopper::Tiling>),
    /// Hopper's, for the rows of one warp.
    Decode(Forward<hopper::DecodeTiling>),
    /// Hopper's, with 8-bit products.
    EightBit(Forward<hopper::EightBitTiling>),
    /// Hopper's, for wide keys that hold their values.
    Latent(Forward<hopper::LatentTiling>),
    Blackwell(Forward<blackwell::Tiling>),
}

/// A backward kernel of any family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "they are the families")]
pub enum BackwardKernel {
    Ampere(Backward<ampere::BackwardTiling>),
    Hopper(Backward<hopper::BackwardTiling>),
    /// For heads wider than 256.
    WideAmpere(Backward<WideTiling>),
    /// For those, and for heads of 256.
    WideHopper(Backward<PatchTiling>),
}

/// Evaluates `$body` with `$kernel` as its family's own type.
macro_rules! in_family {
    (forward $any:expr, $kernel:ident => $body:expr) => {
        match $any {
            $crate::ForwardKernel::Ampere($kernel) => $body,
            $crate::ForwardKernel::Hopper($kernel) => $body,
            $crate::ForwardKernel::Decode($kernel) => $body,
            $crate::ForwardKernel::EightBit($kernel) => $body,
            $crate::ForwardKernel::Latent($kernel) => $body,
            $crate::ForwardKernel::Blackwell($kernel) => $body,
        }
    };
    (backward $any:expr, $kernel:ident => $body:expr) => {
        match $any {
            $crate::BackwardKernel::Ampere($kernel) => $body,
            $crate::BackwardKernel::Hopper($kernel) => $body,
            $crate::BackwardKernel::WideAmpere($kernel) => $body,
            $crate::BackwardKernel::WideHopper($kernel) => $body,
        }
    };
}
pub(crate) use in_family;

impl ForwardKernel {
    /// The best known order of its work on `problem`.
    pub fn order(&self, card: &Card, problem: &Problem) -> Order {
        in_family!(forward self, kernel => kernel.tiling.order(card, problem))
    }

    /// Whether it is for bf16, and has no option.
    pub fn is_plain(&self) -> bool {
        in_family!(forward self, kernel => kernel.is_plain())
    }

    pub(super) fn module(&self) -> Module {
        in_family!(forward self, kernel => kernel.module())
    }
}

impl BackwardKernel {
    /// It, with the kernels before and after it.
    pub fn variants(self) -> impl Iterator<Item = Variant> {
        let (tiles, coarse) = (self.query_tiles(), in_family!(backward self, kernel => kernel.coarse_kernel()));
        [Variant::BackwardPreprocess(tiles), Variant::CoarseRows(coarse), Variant::Backward(self)]
            .into_iter()
            .chain((!self.writes_dq()).then(|| Variant::BackwardPostprocess(tiles.of_dq())))
    }

    pub(crate) fn writes_dq(&self) -> bool {
        self.query_tiles().dq_bytes() == 0
    }

    /// Whether it is for bf16, and has no option.
    pub fn is_plain(&self) -> bool {
        in_family!(backward self, kernel => kernel.is_plain())
    }

    /// In a tile.
    pub(crate) fn keys(&self) -> u32 {
        in_family!(backward self, kernel => kernel.tiling.keys())
    }

    pub(crate) fn query_tiles(&self) -> QueryTiles {
        in_family!(backward self, kernel => kernel.query_tiles())
    }

    pub(super) fn module(&self) -> Module {
        in_family!(backward self, kernel => kernel.module())
    }
}

impl fmt::Display for ForwardKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        in_family!(forward self, kernel => kernel.fmt(f))
    }
}

impl fmt::Display for BackwardKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        in_family!(backward self, kernel => kernel.fmt(f))
    }
}
