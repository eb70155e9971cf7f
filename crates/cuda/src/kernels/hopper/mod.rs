//! Attention on Hopper: TMA loads, `wgmma` products, specialised warps and persistent blocks.

mod backward;
mod forward;

pub use backward::BackwardTiling;
pub use forward::Tiling;
