//! Matrices in shared memory and in registers, and their products.

mod fragment;
mod layout;
mod product;
mod shared;

pub use fragment::{Accumulator, Element, Packed, PerRow, WARP_ROWS, WARPGROUP_ROWS};
pub use layout::{PANEL_COLUMNS, TileLayout};
pub use product::{InFlight, Left, Right};
pub use shared::SharedTile;
