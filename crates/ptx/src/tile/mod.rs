//! Matrices in shared memory and in registers, and their products.

mod adder;
mod fetched;
mod fragment;
mod layout;
mod product;
mod shared;
mod warp_product;

pub use adder::{Adder, Ticket};
pub use fetched::{FetchedTile, Source};
pub use fragment::{Accumulator, Element, Packed, PerRow, WARP_ROWS, WARPGROUP_ROWS};
pub use layout::{PANEL_COLUMNS, TileLayout};
pub use product::{InFlight, Left, Right, Transposed};
pub use shared::SharedTile;
pub use warp_product::{Corner, Strips};
