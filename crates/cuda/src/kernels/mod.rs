//! The kernels. Masks, softmax and scheduling are written once, here; a chip's folder has what is its alone.
//!
//! To read them, start at `hopper/forward/consumer.rs` and `hopper/backward/consumer.rs`, which are the main loops. Score
//! options are in [`scoring`] and masks in [`visibility`]. To add a dtype, start at [`dtypes`].
//!
//! A *tile* is a CTA's unit of work, or a matrix in shared memory. A *block* is the keys, or in the backward pass the
//! queries, of one step of a main loop. In the code `k` is the kernel being printed; the tensors are `keys` and
//! `values`.

// A wildcard would let a new dtype pass for an old one.
#![warn(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

pub mod ampere;
pub(crate) mod append;
pub(crate) mod backward;
pub mod blackwell;
mod combine;
pub(crate) mod copy;
pub(crate) mod dispatch;
mod dtypes;
pub(crate) mod family;
mod features;
mod fetch;
mod fit;
pub(crate) mod forward;
pub mod hopper;
pub(crate) mod indexer;
mod indices;
mod integer;
mod mask;
pub(crate) mod merge;
mod partial;
mod parts;
mod persistent;
mod piece;
pub(crate) mod queue;
mod records;
mod samples;
mod scales;
pub(crate) mod schedule;
mod scoring;
mod select;
pub(crate) mod sequences;
pub(crate) mod softmax;
mod strided;
pub(crate) mod unfused;
pub(crate) mod visibility;

use std::fmt;

use backward::sparse::SparseBackward;
use backward::sparse::sums::RoundingKernel;
pub use backward::{CoarseKernel, QueryTiles};
use dispatch::{BackwardKernel, ForwardKernel};
use family::Family;
pub use features::Features;
use heedful_ptx::Module;
use heedful_ptx::instruction::Float;
pub use parts::PartsKernel;

/// Which kernel, specialised how. Lengths are arguments, never part of a variant, so a new length compiles nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variant {
    /// The forward pass.
    Forward(ForwardKernel),
    /// Quantises or transposes the inputs of a forward pass in 8 bits.
    Prepare(hopper::PrepareKernel),
    /// Makes one result of those of a forward pass with split-K.
    Combine(Float),
    /// Like `Combine`, where only the GPU knows how many parts each row has.
    CombineParts(PartsKernel),
    /// Writes each row's statistics for a backward pass, and clears the dQ accumulator.
    BackwardPreprocess(QueryTiles),
    /// Corrects those statistics in rows whose LSE is too coarse to rebuild P.
    CoarseRows(CoarseKernel),
    /// The backward pass.
    Backward(BackwardKernel),
    /// Rounds the gradient of the queries, and adds up those of keys and values where a group of heads was cut.
    BackwardPostprocess(QueryTiles),
    /// The backward pass for `indices`.
    SparseBackward(SparseBackward),
    /// Rounds the sums of dK or dV that it leaves.
    RoundGradient(RoundingKernel),
    /// Sums a gradient along the axes of a broadcast.
    Sum {
        /// Whether each result takes a CTA, rather than a thread.
        by_ctas: bool,
    },
    /// Finds what a mask or a bias hides.
    Summary {
        /// The size of its elements.
        element_bytes: u32,
    },
    /// Packs a call's masks into bits.
    PackMask(visibility::PackingKernel),
    /// Makes a block mask.
    BlockMask(visibility::BlockMaskKernel),
    /// Rounds the exact sums that are the deterministic gradient of a score tensor.
    RoundSums,
    /// Makes cumulative lengths safe to trust.
    TidyStarts,
    /// A copy between any two layouts.
    Copy,
    /// Stores new tokens in a cache.
    Append(append::AppendKernel),
    /// Merges results by their LSE.
    Merge(merge::MergeKernel),
    /// Ranks keys for the indexer.
    Indexer(indexer::IndexerKernel),
    /// Lists the best of those.
    TopK(indexer::TopKKernel),
    /// One operation of unfused attention.
    Unfused(unfused::UnfusedKernel),
}

impl Variant {
    /// Whose instructions it uses.
    pub fn family(&self) -> Family {
        match self {
            Self::Forward(ForwardKernel::Blackwell(_)) => Family::Blackwell,
            Self::Forward(
                ForwardKernel::Hopper(_)
                | ForwardKernel::Decode(_)
                | ForwardKernel::EightBit(_)
                | ForwardKernel::Latent(_),
            )
            | Self::Prepare(_)
            | Self::CombineParts(_)
            | Self::Backward(BackwardKernel::Hopper(_) | BackwardKernel::WideHopper(_)) => Family::Hopper,
            Self::Indexer(indexer) => indexer.family,
            Self::SparseBackward(sparse) => sparse.family(),
            Self::Forward(ForwardKernel::Ampere(_))
            | Self::Backward(BackwardKernel::Ampere(_) | BackwardKernel::WideAmpere(_))
            | Self::Combine(_)
            | Self::BackwardPreprocess(_)
            | Self::CoarseRows(_)
            | Self::BackwardPostprocess(_)
            | Self::RoundGradient(_)
            | Self::Sum { .. }
            | Self::Summary { .. }
            | Self::PackMask(_)
            | Self::BlockMask(_)
            | Self::RoundSums
            | Self::TidyStarts
            | Self::Copy
            | Self::Append(_)
            | Self::Merge(_)
            | Self::TopK(_)
            | Self::Unfused(_) => Family::Ampere,
        }
    }

    /// Prints the kernel.
    pub fn module(&self) -> Module {
        match self {
            Self::Forward(forward) => forward.module(),
            Self::Prepare(prepare) => prepare.module(),
            Self::Combine(dtype) => combine::module(*dtype),
            Self::CombineParts(parts) => parts.module(),
            Self::BackwardPreprocess(tiles) => backward::preprocess::module(*tiles),
            Self::CoarseRows(coarse) => coarse.module(),
            Self::Backward(backward) => backward.module(),
            Self::BackwardPostprocess(tiles) => backward::postprocess::module(*tiles),
            Self::SparseBackward(sparse) => sparse.module(),
            Self::RoundGradient(rounding) => rounding.module(),
            Self::Sum { by_ctas } => backward::sum::module(*by_ctas),
            Self::Summary { element_bytes } => visibility::summary::module(*element_bytes),
            Self::PackMask(packing) => packing.module(),
            Self::BlockMask(making) => making.module(),
            Self::RoundSums => backward::exact::module(),
            Self::TidyStarts => sequences::tidy::module(),
            Self::Copy => copy::module(),
            Self::Append(append) => append.module(),
            Self::Merge(merge) => merge.module(),
            Self::Indexer(indexer) => indexer.module(),
            Self::TopK(top_k) => top_k.module(),
            Self::Unfused(unfused) => unfused.module(),
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Forward(forward) => forward.fmt(f),
            Self::Prepare(prepare) => prepare.fmt(f),
            Self::Combine(dtype) => write!(f, "combine_{dtype}"),
            Self::CombineParts(parts) => parts.fmt(f),
            Self::BackwardPreprocess(tiles) => write!(f, "before_backward_{tiles}"),
            Self::CoarseRows(coarse) => coarse.fmt(f),
            Self::Backward(backward) => backward.fmt(f),
            Self::BackwardPostprocess(tiles) => write!(f, "after_backward_{tiles}"),
            Self::SparseBackward(sparse) => sparse.fmt(f),
            Self::RoundGradient(rounding) => rounding.fmt(f),
            Self::Sum { by_ctas } => f.write_str(if *by_ctas { "long_sums" } else { "short_sums" }),
            Self::Summary { element_bytes } => write!(f, "summary_{element_bytes}"),
            Self::PackMask(packing) => packing.fmt(f),
            Self::BlockMask(making) => making.fmt(f),
            Self::RoundSums => f.write_str("round_sums"),
            Self::TidyStarts => f.write_str("tidy_starts"),
            Self::Copy => f.write_str("copy"),
            Self::Append(append) => append.fmt(f),
            Self::Merge(merge) => merge.fmt(f),
            Self::Indexer(indexer) => indexer.fmt(f),
            Self::TopK(top_k) => top_k.fmt(f),
            Self::Unfused(unfused) => unfused.fmt(f),
        }
    }
}
