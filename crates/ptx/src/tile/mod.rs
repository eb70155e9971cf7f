//! Matrices in shared memory and in registers, and their products.

mod adder;
mod fragment;
mod layout;
mod product;
mod shared;

pub use adder::{Adder, Ticket};
pub use fragment::{Accumulator, Element, Packed, PerRow, WARP_ROWS, WARPGROUP_ROWS};
pub use layout::{PANEL_COLUMNS, TileLayout};
pub use product::{InFlight, Left, Right, Transposed};
pub use shared::SharedTile;
