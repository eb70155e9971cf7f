//! Attention on tensors that are already in wgpu's buffers, on Metal or Vulkan.
//!
//! Each call submits its work to the device's queue, and does not wait for it. The first use of a kernel compiles it.
//!
//! ```no_run
//! use heedful::wgpu::{BufferView, Gpu, api};
//! use heedful::{Attention, DType, Layout, Options};
//!
//! # fn attend(device: &api::Device, queue: &api::Queue, [q, k, v, out]: [&api::Buffer; 4]) -> heedful::Result<()> {
//! let gpu = Gpu::new(device, queue);
//! let layout = Layout::contiguous(DType::F16, [1, 4096, 16, 128])?;
//! let view = |buffer| BufferView::new(buffer, 0, layout);
//! let attention = Attention::new(view(q)?, view(k)?, view(v)?, Options::new().causal(true))?;
//! gpu.forward(&attention, &view(out)?, None)?;
//! # Ok(())
//! # }
//! ```

/// The version of wgpu whose devices and buffers this module takes.
#[doc(no_inline)]
pub use heedful_wgpu::wgpu as api;
pub use heedful_wgpu::{BufferView, Gpu};
