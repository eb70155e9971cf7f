//! How the tensor cores are told where a matrix lies in shared memory.

use super::{Shared, Val};
use crate::Target;

/// A matrix with the 128-byte swizzle. It holds the descriptor's low word.
#[derive(Clone, Copy)]
pub(crate) struct Descriptor<'k>(Val<'k, u32>);

impl<'k> Descriptor<'k> {
    /// Groups of eight rows lie 1024 bytes apart, and bit 62 selects the swizzle.
    const HIGH_WORD: u32 = 1024 >> 4 | 1 << 30;

    /// Bit 46, which Blackwell wants and Hopper does not have.
    const VERSION_1: u32 = 1 << 14;

    /// `panel_bytes` is the step between groups of 64 columns, which only an MN-major operand uses.
    #[track_caller]
    pub(crate) fn new(start: Val<'k, Shared>, panel_bytes: u32) -> Self {
        Self((start.cast::<u32>() & 0x3_ffff) >> 4 | (panel_bytes >> 4) << 16)
    }

    /// The descriptor of the matrix that starts `bytes` further on.
    #[track_caller]
    pub(crate) fn at(self, bytes: u32) -> Val<'k, i64> {
        let (k, low) = (self.0.kernel(), self.0 + (bytes >> 4));
        let high = Self::HIGH_WORD | if k.target() == Target::Sm100a { Self::VERSION_1 } else { 0 };
        k.compute("mov.b64", format_args!("{{{low}, {high:#x}}}"))
    }
}
