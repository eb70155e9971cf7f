//! Attention on Hopper: TMA loads, `wgmma` products, specialised warps and persistent blocks.

mod backward;
mod block;
mod forward;
mod maps;
mod pages;

pub(crate) use backward::Operands as BackwardOperands;
pub use backward::{Backward, BackwardTiling};
pub use forward::{Forward, Tiling};
pub(crate) use maps::Role;

pub use super::schedule::Order;
