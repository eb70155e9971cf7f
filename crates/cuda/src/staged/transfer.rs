//! Copying tensors of any layout to a GPU and back.

use heedful_core::transfer::{Packed, dense, unpack};
use heedful_core::{DeviceView, Layout, Result, Tensor, View, ViewMut};

use crate::{Buffer, Gpu};

/// Copies of inputs, which stay on the GPU as long as this does.
#[derive(Debug)]
pub(crate) struct Uploads {
    gpu: Gpu,
    buffers: Vec<Buffer>,
}

impl Uploads {
    pub(crate) fn new(gpu: &Gpu) -> Self {
        Self { gpu: gpu.clone(), buffers: Vec::new() }
    }

    pub(crate) fn add(&mut self, tensor: &View<'_>) -> Result<DeviceView> {
        let Packed { bytes, first, layout } = Packed::new(tensor)?;
        let buffer = self.gpu.upload(&bytes)?;
        let view = DeviceView::new(buffer.address() + first as u64, layout)?;
        self.buffers.push(buffer);
        Ok(view)
    }

    pub(super) fn add_if_given(&mut self, tensor: Option<&View<'_>>) -> Result<Option<DeviceView>> {
        tensor.map(|tensor| self.add(tensor)).transpose()
    }
}

/// Outputs on the host, each with its stand-in.
pub(super) struct Downloads<'a, 'view> {
    gpu: &'a Gpu,
    pairs: Vec<(StandIn, &'a mut ViewMut<'view>)>,
}

impl<'a, 'view> Downloads<'a, 'view> {
    pub(super) fn new(gpu: &'a Gpu) -> Self {
        Self { gpu, pairs: Vec::new() }
    }

    /// For an output that is written in whole.
    pub(super) fn blank(&mut self, output: &'a mut ViewMut<'view>) -> Result<DeviceView> {
        Ok(self.pair(StandIn::blank(self.gpu, output.layout())?, output))
    }

    /// For one that is written in part.
    pub(super) fn copy_of(&mut self, output: &'a mut ViewMut<'view>) -> Result<DeviceView> {
        let (contents, layout) = (output.on_host().expect("a `ViewMut` is on the host"), *output.layout());
        let buffer = self.gpu.upload(&Packed::dense(&contents)?.bytes)?;
        Ok(self.pair(StandIn::holding(buffer, &layout)?, output))
    }

    /// Copies each stand-in to its output.
    pub(super) fn finish(self) -> Result<()> {
        self.pairs.into_iter().try_for_each(|(stand_in, output)| stand_in.download(output))
    }

    fn pair(&mut self, stand_in: StandIn, output: &'a mut ViewMut<'view>) -> DeviceView {
        let view = stand_in.view;
        self.pairs.push((stand_in, output));
        view
    }
}

/// A dense stand-in on the GPU for an output on the host.
#[derive(Debug)]
pub(super) struct StandIn {
    pub view: DeviceView,
    buffer: Buffer,
}

impl StandIn {
    pub(super) fn blank(gpu: &Gpu, like: &Layout) -> Result<Self> {
        Self::holding(gpu.alloc(like.len() * like.dtype().size())?, like)
    }

    /// `into` has our dtype and shape.
    pub(super) fn download(&self, into: &mut ViewMut<'_>) -> Result<()> {
        unpack(into, |bytes| self.buffer.download(bytes))
    }

    fn holding(buffer: Buffer, like: &Layout) -> Result<Self> {
        Ok(Self { view: DeviceView::new(buffer.address(), dense(like)?)?, buffer })
    }
}
