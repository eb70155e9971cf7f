//! Making a block mask, and reading one.

mod make;
mod table;

pub(crate) use self::make::Masking;
pub(crate) use self::table::{Cover, Table, shown_pairs};
