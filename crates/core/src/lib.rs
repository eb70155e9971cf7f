//! What attention means in Heedful, for every device.
//!
//! Tensors and [`Options`] are validated once into an [`Attention`], whose [`Problem`] a device then trusts. The
//! [`reference`](mod@reference) computes the same thing plainly in f64, and [`check`] judges a result against it.
//!
//! This crate is an implementation detail of `heedful`, which re-exports its stable part. Members of those types
//! that only devices need are `#[doc(hidden)]`, and are not stable.

mod attention;
pub mod check;
pub mod dense;
mod dtype;
mod error;
mod layout;
mod options;
mod overlap;
mod problem;
mod progress;
pub mod reference;
mod search;
pub mod stages;
mod tolerance;
mod view;

pub use attention::Attention;
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result, try_filled};
pub use half::{bf16, f16};
pub use layout::Layout;
pub use options::{Anchor, Options};
pub use problem::{Band, MAX_HEAD_DIM, MAX_LENGTH, Problem};
pub use progress::Progress;
pub use search::{Extreme, Search};
pub use view::{DeviceView, Tensor, View, ViewMut};
