//! The ground floor: one function for each PTX instruction that our kernels use.

mod arithmetic;
mod barrier;
mod cluster;
mod control;
mod descriptor;
mod fp8;
mod memory;
pub(crate) mod mma;
pub(crate) mod tcgen05;
mod threads;
mod tma;
mod value;
pub(crate) mod wgmma;

pub use arithmetic::{Float, Half, Number};
pub use barrier::Mbarrier;
pub use control::{Condition, Exit, If};
pub(crate) use descriptor::Descriptor;
pub use fp8::{Fp8, has_e4m3_nan, shift_e4m3};
pub use memory::{Global, Shared, Space};
pub use threads::{WARP_THREADS, WARPGROUP_WARPS, Warp};
pub use tma::TensorMapRef;
pub(crate) use value::List;
pub use value::{Operand, Scalar, Val, Var};
