//! The `layout` option.

use heedful::{Error, Layout};
use pyo3::prelude::*;

use crate::error::OrRaise;

/// The order of the caller's axes.
#[derive(Clone, Copy)]
pub(crate) enum Axes {
    Blhd,
    Bhld,
    /// The inputs have heads before length, and the output has length before heads.
    BhldToBlhd,
    /// As `Bhld`, but new results have length before heads in memory. Only the drop-ins ask for it.
    BhldInBlhd,
}

impl Axes {
    /// The order in the output and in its gradient.
    pub(crate) fn of_output(self) -> Self {
        match self {
            Self::Blhd | Self::BhldToBlhd => Self::Blhd,
            Self::Bhld | Self::BhldInBlhd => self,
        }
    }

    pub(crate) fn parse(name: &str) -> PyResult<Self> {
        match name {
            "blhd" => Ok(Self::Blhd),
            "bhld" => Ok(Self::Bhld),
            "bhld->blhd" => Ok(Self::BhldToBlhd),
            "bhld in blhd" => Ok(Self::BhldInBlhd),
            _ => Err(Error::UnknownName { what: "layout", given: name.into(), known: "blhd or bhld, or bhld->blhd" })
                .or_raise(),
        }
    }

    /// The caller's array as the kernels see it.
    pub(crate) fn to_blhd(self, layout: Layout) -> Layout {
        match self {
            Self::Blhd => layout,
            Self::Bhld | Self::BhldToBlhd | Self::BhldInBlhd => layout.transposed(),
        }
    }

    /// A `blhd` shape as the caller sees it.
    pub(crate) fn arrange(self, [batch, length, heads, head_dim]: [usize; 4]) -> [usize; 4] {
        match self {
            Self::Blhd => [batch, length, heads, head_dim],
            Self::Bhld | Self::BhldToBlhd | Self::BhldInBlhd => [batch, heads, length, head_dim],
        }
    }
}
