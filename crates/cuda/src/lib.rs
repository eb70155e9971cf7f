//! Attention on NVIDIA GPUs.
//!
//! A call becomes a [`Plan`], which is plain data: the [`Variant`]s of kernels to launch, and their arguments. A
//! [`Gpu`] prints each variant as PTX when it is first needed and hands it to a [`Driver`] to compile and run, so
//! nothing of CUDA is needed to build this crate, and only the driver to use it.
//!
//! This crate is an implementation detail of `heedful`, which re-exports its stable part.

mod contexts;
pub mod driver;
mod gpu;
mod kernels;
mod plan;
mod resources;
mod staged;
mod survey;
mod unfused;
mod watch;

pub use driver::{Card, Driver, Share, Stream};
pub use gpu::{Gpu, Workspace};
pub use kernels::append::AppendKernel;
pub use kernels::backward::sparse::SparseBackward;
pub use kernels::backward::sparse::sums::RoundingKernel;
pub use kernels::backward::{Backward, GradientTiling, PatchTiling, WideTiling};
pub use kernels::dispatch::{BackwardKernel, ForwardKernel};
pub use kernels::family::Family;
pub use kernels::forward::{Forward, ForwardTiling};
pub use kernels::indexer::{IndexerKernel, TopKKernel};
pub use kernels::merge::MergeKernel;
pub use kernels::schedule::{Order, TileShape};
pub use kernels::unfused::UnfusedKernel;
pub use kernels::visibility::{BlockMaskKernel, PackingKernel};
pub use kernels::{CoarseKernel, Features, PartsKernel, QueryTiles, Variant, ampere, blackwell, hopper};
pub use plan::{Plan, Step};
pub use resources::{Buffer, Event, OwnedStream};
pub use staged::{Launcher, Staged};
pub use survey::{Survey, survey};
