//! The kernels. Masks, softmax and scheduling are written once, here; a chip's folder has what is its alone.

pub(crate) mod copy;
pub mod hopper;
mod integer;
mod mask;
pub(crate) mod schedule;
mod softmax;
pub(crate) mod stages;

use std::fmt;

use heedful_ptx::Module;

/// Which kernel, specialised how. Lengths are arguments, never part of a variant, so a new length compiles nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variant {
    /// The forward pass on Hopper.
    HopperForward(hopper::Forward),
    /// A copy between any two layouts of 16-bit or 32-bit elements.
    Copy,
    /// A stage of unfused attention.
    Stage(stages::StageKernel),
}

impl Variant {
    /// Prints the kernel.
    pub fn module(&self) -> Module {
        match self {
            Self::HopperForward(forward) => forward.module(),
            Self::Copy => copy::module(),
            Self::Stage(stage) => stage.module(),
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::HopperForward(forward) => forward.fmt(f),
            Self::Copy => f.write_str("copy"),
            Self::Stage(stage) => stage.fmt(f),
        }
    }
}
