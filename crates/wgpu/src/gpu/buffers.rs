//! Creating buffers, within the adapter's limits.

use heedful_core::{DType, Error, Layout, Result};
use wgpu::{Buffer, BufferUsages};

use crate::{BufferView, Gpu};

/// A buffer that the host fills and the GPU copies from.
pub(crate) const UPLOAD: BufferUsages = BufferUsages::MAP_WRITE.union(BufferUsages::COPY_SRC);

impl Gpu {
    /// The most bytes that a tensor may span. The kernels' offsets have 32 bits.
    pub(crate) fn most_bytes(&self) -> u64 {
        self.limits().max_storage_buffer_binding_size.min(self.limits().max_buffer_size).min(u32::MAX.into())
    }

    pub(crate) fn check_bytes(&self, what: &str, bytes: u128) -> Result<()> {
        match self.most_bytes() {
            most if bytes <= most.into() => Ok(()),
            most => Err(self.unsupported(format!(
                "{what} spans {bytes} bytes, and it binds at most {most}; split the call, or use the CPU"
            ))),
        }
    }

    /// A dense tensor of zeros.
    #[doc(hidden)]
    pub fn zeros(&self, what: &'static str, dtype: DType, shape: [usize; 4]) -> Result<BufferView> {
        let layout = Layout::contiguous(dtype, shape)?;
        BufferView::new(&self.storage(what, layout.len() * dtype.size())?, 0, layout)
    }

    pub(crate) fn storage(&self, what: &'static str, bytes: usize) -> Result<Buffer> {
        if bytes == 0 {
            return self.placeholder();
        }
        self.check_bytes(what, bytes.next_multiple_of(4) as u128)?;
        self.buffer(what, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST, bytes, false)
    }

    /// What is bound for a tensor that is empty or not given, since Metal aborts on a binding of no bytes. It
    /// holds zeros, which a general kernel reads for a bias or slopes that the call lacks.
    pub(crate) fn placeholder(&self) -> Result<Buffer> {
        if let Some(buffer) = self.0.placeholder.get() {
            return Ok(buffer.clone());
        }
        let buffer = self.storage("a placeholder", size_of::<[f32; 4]>())?;
        Ok(self.0.placeholder.get_or_init(|| buffer).clone())
    }

    pub(crate) fn buffer(&self, what: &'static str, usage: BufferUsages, bytes: usize, mapped: bool) -> Result<Buffer> {
        let size = bytes.next_multiple_of(4) as u64;
        let descriptor = wgpu::BufferDescriptor { label: Some(what), size, usage, mapped_at_creation: mapped };
        self.checked(|device| device.create_buffer(&descriptor)).map_err(|error| {
            if matches!(error, Error::OutOfMemory { .. }) {
                Error::OutOfMemory { what, bytes: size.into() }
            } else {
                error
            }
        })
    }

    /// This is where a lost device shows. wgpu reports no error on one, but cannot map its buffers.
    pub(crate) fn filled_buffer(&self, what: &'static str, usage: BufferUsages, contents: &[u8]) -> Result<Buffer> {
        let buffer = self.buffer(what, usage, contents.len(), true)?;
        buffer.get_mapped_range_mut(..).map_err(|_| self.lost())?.slice(..contents.len()).copy_from_slice(contents);
        self.checked(|_| buffer.unmap())?;
        Ok(buffer)
    }
}
