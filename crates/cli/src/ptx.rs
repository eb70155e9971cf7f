//! `heedful ptx`: a GPU kernel as the driver receives it.

use std::num::NonZeroUsize;

use clap::Args;
use heedful::{DType, Layout, Options, Problem};
use heedful_cuda::{Family, ForwardKernel, Variant};

use crate::console;
use crate::error::{Error, Status};

#[derive(Args, Debug)]
pub(crate) struct Ptx {
    /// Whose instructions it uses: ampere, hopper or blackwell [default: hopper, and for f32 ampere]
    #[arg(long, value_name = "FAMILY")]
    kernels: Option<Family>,

    /// f16 or bf16, or for ampere f32
    #[arg(long, default_value_t = DType::BF16)]
    dtype: DType,

    /// The width of a head, which is rounded up to that of a kernel
    #[arg(long, value_name = "N", default_value = "128")]
    head_dim: NonZeroUsize,
}

impl Ptx {
    pub(crate) fn execute(&self) -> Result<Status, Error> {
        // What no device takes is bad input, not a kernel that the GPU lacks.
        let head = Layout::contiguous(self.dtype, [1, 1, 1, self.head_dim.get()])?;
        Problem::new(&head, &head, &head, Options::new())?;
        let family = self.kernels.unwrap_or(if self.dtype == DType::F32 { Family::Ampere } else { Family::Hopper });
        let kernel = Variant::Forward(ForwardKernel::new(family, self.dtype, self.head_dim.get())?);
        console::print(kernel.module().text.trim_end())?;
        Ok(Status::Fine)
    }
}
