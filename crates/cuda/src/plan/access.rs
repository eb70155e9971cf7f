//! Which layouts the attention kernels can take where they lie.

use heedful_core::{DeviceView, Layout, Result, Tensor};

/// Rows move in aligned pieces of this size.
pub(crate) const PIECE_BYTES: usize = 16;

const MAP_STRIDE_LIMIT_BYTES: usize = 1 << 40;

/// How a kernel reaches a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// TMA reads several heads of a GQA group at once.
    TmaGqa,
    /// TMA reads one head at a time.
    TmaHead,
    /// Threads read whole pieces.
    Threads,
    Output,
}

impl Access {
    /// Whether the kernel can take `tensor` where it lies.
    pub(crate) fn takes(self, tensor: &DeviceView) -> bool {
        matches!(self.stand_in(tensor), Ok(None))
    }

    /// The layout of a copy that the kernel can take, unless it can take `tensor` itself.
    pub(super) fn stand_in(self, tensor: &DeviceView) -> Result<Option<Layout>> {
        let (layout, size) = (tensor.layout(), tensor.layout().dtype().size());
        let ([batch, length, heads, channels], strides, piece) = (layout.shape(), layout.strides(), PIECE_BYTES / size);
        let axis_fits = |axis: usize| match usize::try_from(strides[axis]) {
            _ if layout.shape()[axis] == 1 => true,
            _ if self == Self::Threads => strides[axis].unsigned_abs().is_multiple_of(piece),
            Ok(0) => self == Self::TmaHead && axis != 1,
            Ok(stride) => stride.is_multiple_of(piece) && stride < MAP_STRIDE_LIMIT_BYTES / size,
            Err(_) => false,
        };
        // Only TMA's loads stop at a row's last element.
        let padded = channels.next_multiple_of(piece);
        let used = if matches!(self, Self::TmaGqa | Self::TmaHead) { channels } else { padded };
        let rows_fit = (channels == 1 || strides[3] == 1) && used == channels;
        if layout.is_empty() || rows_fit && (0..3).all(axis_fits) && tensor.address().is_multiple_of(PIECE_BYTES as u64)
        {
            return Ok(None);
        }
        let dense = Layout::contiguous(layout.dtype(), [batch, length, heads, padded])?;
        Layout::strided(layout.dtype(), [batch, length, heads, used], dense.strides()).map(Some)
    }
}
