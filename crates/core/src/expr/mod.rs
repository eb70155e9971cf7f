//! One small expression language, for scores and for masks.
//!
//! A user writes a [`ScoreMod`] or a [`MaskMod`] with the typed [`Builder`]. [`Scores`] joins those with the soft cap,
//! ALiBi, the bias and the mask into one [`Graph`], and adds its derivatives. A device lowers that graph, so it has code
//! for each [`Node`] and none for any option.
//!
//! Functions are interned: equal ones are the same pointer, by which devices find their compiled kernels. Scalars and
//! tensors stay outside the graph, so new values make no new function.

mod builder;
mod derivative;
pub(crate) mod evaluate;
mod functions;
mod graph;
mod interned;
mod interval;
pub(crate) mod mods;
mod node;
mod scores;

pub use builder::{Builder, Expr, Indices, Number, Operand, Value};
#[doc(hidden)]
pub use graph::{Graph, Varies};
#[doc(hidden)]
pub use interned::Interned;
#[doc(hidden)]
pub use interval::{Interval, MaskBounds, Region};
#[doc(hidden)]
pub use mods::Function;
pub use mods::{MAX_ARGUMENTS, MAX_TENSORS, MaskMod, ScoreMod};
#[doc(hidden)]
pub use node::{Argument, Binary, Comparison, Id, Input, Node, Type, Unary, resolve_index};
#[doc(hidden)]
pub use scores::{Partial, Scores, ScoresKey};
