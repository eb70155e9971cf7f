//! The smallest kernel: one thread for each element.

use heedful_core::{DType, DeviceView, Tensor};
use heedful_ptx::{Kernel, arguments};

use super::StageKernel;
use super::stack::Stack;
use super::turns::Team;
use crate::{Card, Step};

arguments! {
    struct Scale => ScaleInKernel {
        input: Stack,
        factor: f32,
        out: Stack,
    }
}

pub(super) fn step(card: &Card, input: &DeviceView, factor: f32, out: &DeviceView) -> Step {
    StageKernel::Scale.step(card, out.layout().len(), &Scale { input: input.into(), factor, out: out.into() })
}

pub(super) fn kernel(k: &Kernel) {
    let ScaleInKernel { input, factor, out } = k.argument::<Scale>("scale");
    Team::Thread.for_each(k, out.shape, |index| out.store(index, input.load(DType::F32, index) * factor));
}
