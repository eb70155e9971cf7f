//! Tensors as the copy engine sees them.
//!
//! TMA fills with zeros only what lies outside a whole tensor, but the rows after a short sequence's last may hold NaN.
//! So a *bounded* map has an axis of rows that is just one box long: a box that starts `count` from its end has that
//! many rows inside the tensor. Two more axes, the low and the high part of an offset in bytes, slide those rows to
//! any place. The offset is negative near the tensor's start, and then wraps round the address space. The map cannot
//! start before the tensor instead: an H100 touches a map's first address whenever it fills a row with zeros.

use heedful_core::{DeviceView, Layout, Result, Tensor};
use heedful_ptx::tile::PANEL_COLUMNS;
use heedful_ptx::{TensorMap, Val, arguments};

/// TMA moves 16 bytes at a time, so addresses and strides are multiples of this many elements.
const ALIGNMENT: usize = 8;
const ELEMENT_BYTES: usize = 2;
const STRIDE_LIMIT: usize = (1 << 40) / ELEMENT_BYTES;

/// The low part of an offset counts steps of 16 bytes, and the high part what is left of 64 bits.
const STEP_LOG2: i32 = 4;
const PART_LOG2: i32 = 30;

/// What a kernel does with a tensor, which decides the layouts that it can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// It reads packed heads.
    Queries,
    /// It reads [one head at a time](HeadMap).
    Keys,
    Output,
}

impl Role {
    /// The layout of a copy that the kernel can take, unless it can take `tensor` itself.
    pub(crate) fn stand_in(self, tensor: &DeviceView) -> Result<Option<Layout>> {
        let layout = tensor.layout();
        let ([batch, length, heads, channels], strides) = (layout.shape(), layout.strides());
        let axis_fits = |axis: usize| match usize::try_from(strides[axis]) {
            _ if layout.shape()[axis] == 1 => true,
            Ok(0) => self == Self::Keys && axis != 1,
            Ok(stride) => stride.is_multiple_of(ALIGNMENT) && stride < STRIDE_LIMIT,
            Err(_) => false,
        };
        // Loads stop at a row's last element, but stores write whole pieces.
        let padded = channels.next_multiple_of(ALIGNMENT);
        let used = if self == Self::Output { padded } else { channels };
        let rows_fit = (channels == 1 || strides[3] == 1) && used == channels;
        if rows_fit && (0..3).all(axis_fits) && tensor.address().is_multiple_of((ALIGNMENT * ELEMENT_BYTES) as u64) {
            return Ok(None);
        }
        let dense = Layout::contiguous(layout.dtype(), [batch, length, heads, padded])?;
        Layout::strided(layout.dtype(), [batch, length, heads, used], dense.strides()).map(Some)
    }
}

arguments! {
    /// A map whose boxes are rows of one head: `[channel, row, head, batch]`, or if bounded `[channel, row, offset…]`.
    pub(super) struct HeadMap => HeadMapInKernel {
        pub map: TensorMap,
        /// The highest coordinates of the last two axes. A broadcast axis is mapped with size 1.
        last_head: i32,
        last_batch: i32,
        slide: Slide,
    }
}

impl HeadMap {
    pub(super) fn new(tensor: &DeviceView, rows: u32, bounded: bool) -> Self {
        let axes @ [batch, _, heads] = [0, 1, 2].map(|axis| Axis::of(tensor.layout(), axis));
        let (map, slide) = tensor_map(tensor, None, axes, rows, bounded);
        Self { map, last_head: heads.size as i32 - 1, last_batch: batch.size as i32 - 1, slide }
    }
}

impl<'k> HeadMapInKernel<'k> {
    /// The corner of the box at `[batch, row, head]`.
    pub(super) fn corner(&self, [batch, row, head]: [Val<'k, i32>; 3], bound: Option<Bound<'k>>) -> [Val<'k, i32>; 3] {
        let (batch, head) = (batch.min(self.last_batch), head.min(self.last_head));
        bound.map_or([row, head, batch], |bound| self.slide.corner([batch, row, head], bound))
    }
}

arguments! {
    /// A map whose boxes are packed rows. It is like a [`HeadMap`] of KV heads, with their query heads as a second axis.
    pub(super) struct PackedMap => PackedMapInKernel {
        pub map: TensorMap,
        pub slide: Slide,
    }
}

impl PackedMap {
    /// A box has `rows`, which run over `pack` heads first.
    pub(super) fn new(tensor: &DeviceView, group_size: u64, pack: u32, rows: u32, bounded: bool) -> Self {
        let [batch, length, heads] = [0, 1, 2].map(|axis| Axis::of(tensor.layout(), axis));
        let members = (Axis::new(group_size, heads.byte_stride), pack.min(rows));
        let kv_heads = Axis::new(heads.size / group_size, heads.byte_stride * group_size);
        let (map, slide) = tensor_map(tensor, Some(members), [batch, length, kv_heads], rows.div_ceil(pack), bounded);
        Self { map, slide }
    }
}

arguments! {
    /// The strides of a bounded map's batch, rows and heads.
    pub(super) struct Slide => SlideInKernel {
        byte_strides: [i64; 3],
    }
}

/// In a bounded map whose boxes have `rows`, how many of a box's are wanted. Any number will do.
#[derive(Clone, Copy)]
pub(super) struct Bound<'k> {
    pub rows: Val<'k, i32>,
    pub wanted: Val<'k, i32>,
}

impl<'k> SlideInKernel<'k> {
    /// The last three coordinates of the box at `[batch, row, head]`.
    pub(super) fn corner(&self, [batch, row, head]: [Val<'k, i32>; 3], bound: Bound<'k>) -> [Val<'k, i32>; 3] {
        let unwanted = bound.rows - bound.wanted.min(bound.rows).max(0);
        let [per_batch, per_row, per_head] = self.byte_strides;
        let offset = batch.widen() * per_batch + (row - unwanted).widen() * per_row + head.widen() * per_head;
        let low = offset.unsigned_shr(STEP_LOG2).narrow() & ((1 << PART_LOG2) - 1);
        [unwanted, low, offset.unsigned_shr(STEP_LOG2 + PART_LOG2).narrow()]
    }
}

#[derive(Clone, Copy)]
struct Axis {
    size: u64,
    byte_stride: u64,
}

impl Axis {
    /// An axis along which nothing moves becomes one of size 1, with a stride that the driver accepts.
    fn new(size: u64, byte_stride: u64) -> Self {
        if size == 1 || byte_stride == 0 {
            Self { size: 1, byte_stride: (ALIGNMENT * ELEMENT_BYTES) as u64 }
        } else {
            Self { size, byte_stride }
        }
    }

    fn of(layout: &Layout, axis: usize) -> Self {
        Self::new(layout.shape()[axis] as u64, (layout.strides()[axis] as u64).wrapping_mul(ELEMENT_BYTES as u64))
    }
}

/// A map of the channels, `members` with their extent in a box, and `[batch, length, heads]` with `rows` in a box.
fn tensor_map(
    tensor: &DeviceView,
    members: Option<(Axis, u32)>,
    [batch, length, heads]: [Axis; 3],
    rows: u32,
    bounded: bool,
) -> (TensorMap, Slide) {
    let part = |stride_log2: i32| Axis { size: 1 << PART_LOG2, byte_stride: 1 << stride_log2 };
    let outer = if bounded {
        [Axis { size: rows.into(), ..length }, part(STEP_LOG2), part(STEP_LOG2 + PART_LOG2)]
    } else {
        [length, heads, batch]
    };
    let mut map = TensorMap { address: tensor.address(), rank: 1, sizes: [1; 5], strides: [0; 4], box_sizes: [1; 5] };
    (map.sizes[0], map.box_sizes[0]) = (tensor.layout().shape()[3] as u64, PANEL_COLUMNS);
    for (axis, in_box) in members.into_iter().chain(outer.into_iter().zip([rows, 1, 1])) {
        (map.sizes[map.rank], map.strides[map.rank - 1], map.box_sizes[map.rank]) =
            (axis.size, axis.byte_stride, in_box);
        map.rank += 1;
    }
    (map, Slide { byte_strides: [batch, length, heads].map(|axis| axis.byte_stride as i64) })
}
