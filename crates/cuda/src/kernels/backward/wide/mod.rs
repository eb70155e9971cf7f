//! The backward pass for heads wider than 256, and on Hopper for those of 256 too.
//!
//! Neither a tile's K and V nor their gradients fit a multiprocessor. So P and dS go through the workspace, and each of
//! the five products is a loop of its own over panels. None is computed twice.

mod ampere;
mod hopper;

pub use ampere::WideTiling;
pub use hopper::PatchTiling;

const WIDTHS: &[(u32, u32)] = &[(256, 256), (384, 384), (512, 512), (576, 512)];
