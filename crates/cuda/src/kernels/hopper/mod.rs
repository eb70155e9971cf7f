//! The forward pass on Hopper: TMA loads, `wgmma` products, specialised warps and persistent blocks.

mod epilogue;
mod forward;
mod launch;
mod loader;
mod tiling;

pub use super::schedule::Order;
pub(crate) use launch::{Launch, Operands, Role};
pub use tiling::{Forward, Tiling};
