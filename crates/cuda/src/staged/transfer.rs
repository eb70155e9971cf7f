//! Copying tensors of any layout to a GPU and back.

use heedful_core::{DeviceView, Layout, Result, Tensor, View, ViewMut, try_filled};

use crate::{Buffer, Gpu};

/// Calls a function whose type parameter is a plain type of the size of a layout's elements.
macro_rules! by_size {
    ($layout:expr, $function:ident($($argument:expr),*)) => {
        match $layout.dtype().size() {
            1 => $function::<u8>($($argument),*),
            2 => $function::<u16>($($argument),*),
            _ => $function::<u32>($($argument),*),
        }
    };
}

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

    /// Uploads a tensor as it lies if it has no gaps, and gathered if it has. A broadcast is never expanded.
    pub(crate) fn add(&mut self, tensor: &View<'_>) -> Result<DeviceView> {
        let (view, buffer) = by_size!(tensor.layout(), upload(&self.gpu, tensor))?;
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
        let buffer = by_size!(layout, upload_dense(self.gpu, &contents, layout))?;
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
        by_size!(into.layout(), download(&self.buffer, into))
    }

    fn holding(buffer: Buffer, like: &Layout) -> Result<Self> {
        Ok(Self { view: DeviceView::new(buffer.address(), dense(like)?)?, buffer })
    }
}

fn upload<T: bytemuck::Pod>(gpu: &Gpu, tensor: &View<'_>) -> Result<(DeviceView, Buffer)> {
    let (layout, span) = (*tensor.layout(), tensor.layout().span());
    if !layout.is_empty() && is_gapless(&layout) {
        // SAFETY: with no gaps, the span is exactly the view's elements.
        let elements =
            unsafe { std::slice::from_raw_parts(tensor.as_ptr().cast::<T>().offset(span.start), span.len()) };
        let buffer = gpu.upload(elements)?;
        let address = buffer.address() + (span.start.unsigned_abs() * size_of::<T>()) as u64;
        return Ok((DeviceView::new(address, layout)?, buffer));
    }
    let (dtype, shape, strides) = (layout.dtype(), layout.shape(), layout.strides());
    let distinct = std::array::from_fn(|axis| if strides[axis] == 0 { shape[axis].min(1) } else { shape[axis] });
    let distinct = Layout::strided(dtype, distinct, strides)?;
    let (buffer, gathered) = (upload_dense::<T>(gpu, tensor, distinct)?, dense(&distinct)?.strides());
    let strides = std::array::from_fn(|axis| if strides[axis] == 0 { 0 } else { gathered[axis] });
    Ok((DeviceView::new(buffer.address(), Layout::strided(dtype, shape, strides)?)?, buffer))
}

/// Uploads the elements of `part`, which has the strides of `tensor` and is no larger.
fn upload_dense<T: bytemuck::Pod>(gpu: &Gpu, tensor: &View<'_>, part: Layout) -> Result<Buffer> {
    let first = tensor.as_ptr().cast::<T>();
    if !part.is_empty() && part == dense(&part)? {
        // SAFETY: a dense view is exactly these elements.
        return gpu.upload(unsafe { std::slice::from_raw_parts(first, part.len()) });
    }
    let mut gathered = try_filled("a dense copy of an input", T::zeroed(), part.len())?;
    // SAFETY: each offset is that of an element of the view.
    gathered.iter_mut().zip(offsets(part)).for_each(|(bits, offset)| *bits = unsafe { first.offset(offset).read() });
    gpu.upload(&gathered)
}

fn download<T: bytemuck::Pod>(buffer: &Buffer, into: &mut ViewMut<'_>) -> Result<()> {
    let (layout, first) = (*into.layout(), into.as_mut_ptr().cast::<T>());
    if !layout.is_empty() && layout == dense(&layout)? {
        // SAFETY: a dense view is exactly these elements, and we hold it exclusively.
        return buffer.download(unsafe { std::slice::from_raw_parts_mut(first, layout.len()) });
    }
    let mut gathered = try_filled("a dense copy of an output", T::zeroed(), layout.len())?;
    buffer.download(&mut gathered)?;
    // SAFETY: each offset is that of an element of the view.
    offsets(layout).zip(gathered).for_each(|(offset, bits)| unsafe { first.offset(offset).write(bits) });
    Ok(())
}

fn dense(like: &Layout) -> Result<Layout> {
    Layout::contiguous(like.dtype(), like.shape())
}

fn is_gapless(layout: &Layout) -> bool {
    let mut axes: Vec<_> = layout.strides().map(isize::unsigned_abs).into_iter().zip(layout.shape()).collect();
    axes.sort_unstable();
    let extend = |covered: usize, (stride, size): (usize, usize)| {
        (size == 1 || stride <= covered).then(|| covered + stride * (size - 1))
    };
    axes.into_iter().try_fold(1, extend).is_some()
}

/// The offset of each element, last axis fastest.
fn offsets(layout: Layout) -> impl Iterator<Item = isize> {
    let [_, length, heads, dim] = layout.shape();
    (0..layout.len() / dim.max(1)).flat_map(move |row| {
        (0..dim).map(move |channel| layout.offset([row / heads / length, row / heads % length, row % heads, channel]))
    })
}
