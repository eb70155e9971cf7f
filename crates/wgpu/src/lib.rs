//! Attention on Metal and Vulkan, through wgpu.
//!
//! A call becomes a [`Plan`]: steps that each run one [`Kernel`], cut into dispatches that the adapter can take. A
//! kernel is assembled from the files under `src/shaders` when a [`Gpu`] first needs it.
//!
//! This crate is an implementation detail of `heedful`, which re-exports its stable part.

// A wildcard would let a new dtype pass for an old one.
#![warn(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod adapters;
mod calls;
mod gpu;
mod instance;
mod kernel;
mod lowering;
mod matrices;
mod plan;
mod profile;
mod receipts;
mod shader;
mod staged;
mod view;

pub use adapters::{Adapter, adapters};
pub use gpu::Gpu;
pub use kernel::{Fp8Inputs, Kernel, KernelKind, Tiling, Variant};
pub use matrices::Matrices;
pub use plan::Plan;
pub use profile::Profile;
pub use shader::Shader;
pub use view::BufferView;
pub use wgpu;
