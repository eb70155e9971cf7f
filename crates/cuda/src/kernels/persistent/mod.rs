//! What the chips since Hopper share: blocks that stay on their multiprocessors, with warps that load tiles by TMA.

pub(crate) mod block;
pub(crate) mod inputs;
pub(crate) mod loader;
pub(crate) mod maps;
pub(crate) mod pages;
