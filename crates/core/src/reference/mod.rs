//! The textbook formulas in f64. They are written for plainness and share no code with any kernel.

mod append;
pub(crate) mod backward;
mod forward;
mod functions;
mod head;
mod indexer;
mod listed;
mod merge;
mod record;
mod softmax;

pub use append::append;
pub use backward::backward;
pub(crate) use forward::{Row, for_each_row};
pub use forward::{RowIndex, forward};
pub(crate) use functions::Modified;
pub use functions::block_mask;
pub(crate) use head::{Head, Score, visible_keys, widen};
pub use indexer::indexer;
pub(crate) use indexer::{Query, for_each_query};
pub use merge::merge;
pub(crate) use softmax::{Softmax, swallowed_by};
