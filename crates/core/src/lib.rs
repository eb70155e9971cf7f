//! What attention means in Heedful, for every device.
//!
//! Tensors and [`Options`] are validated once into an [`Attention`], whose [`Problem`] a device then trusts. The
//! [`reference`](mod@reference) computes the same thing plainly in f64, and [`check`] judges a result against it.
//!
//! This crate is an implementation detail of `heedful`, which re-exports its stable part. Members of those types
//! that only devices need are `#[doc(hidden)]`, and are not stable.

// A wildcard would let a new dtype pass for an old one.
#![warn(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod append;
mod attention;
mod backward;
mod blocks;
pub mod check;
pub mod coarse;
pub mod dense;
mod dropout;
mod dtype;
mod error;
mod expect;
pub mod expr;
mod extras;
mod indexer;
mod layout;
mod merge;
mod operands;
mod options;
mod overlap;
mod problem;
mod progress;
mod record;
pub mod reference;
mod search;
mod sequence;
pub mod stages;
pub mod staging;
mod tolerance;
pub mod transfer;
mod view;

pub use append::{Append, Appended, Rotary};
pub use attention::{Attention, Output};
pub use backward::{Backward, Gradients};
pub use blocks::{BLOCKS_PER_WORD, Block, BlockMasking, BlockSize};
pub use dropout::Dropout;
pub use dtype::{DType, Element, Scalar};
pub use error::{Error, ErrorKind, Result, try_filled};
pub use expr::{MaskMod, ScoreMod};
pub use extras::{Extra, Extras};
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use indexer::{Indexer, IndexerOptions};
pub use layout::Layout;
pub use merge::Merge;
pub use operands::{DTypes, Float, Fp8};
pub use options::{Anchor, IndexBlock, Options, Precision};
#[doc(hidden)]
pub use overlap::overlaps;
pub use problem::{Band, MAX_HEAD_DIM, MAX_LENGTH, Problem};
pub use progress::Progress;
pub use record::{Record, RecordParts};
pub use search::{Extreme, Search};
pub use sequence::Sequence;
#[doc(hidden)]
pub use view::sealed::Sealed;
pub use view::{DeviceView, Tensor, View, ViewMut};
