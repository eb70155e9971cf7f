//! Attention on Hopper: TMA loads, `wgmma` products, specialised warps and persistent blocks.

mod backward;
mod block;
mod forward;
mod maps;
mod pages;

pub use backward::BackwardTiling;
pub use forward::Tiling;
