//! The host's half of the kernel: its grid, its arguments and its tensor maps.

use heedful_core::{DeviceView, Error, Layout, Problem, Result, Tensor};
use heedful_ptx::instruction::Global;
use heedful_ptx::tile::{PANEL_COLUMNS, WARP_ROWS, WARPGROUP_ROWS};
use heedful_ptx::{TensorMap, arguments};

use super::{Forward, Order};
use crate::kernels::schedule::{Schedule, Sequence};
use crate::kernels::softmax::Scale;
use crate::{Card, Step, Variant};

/// TMA moves 16 bytes at a time, so addresses and strides are multiples of this many elements.
const ALIGNMENT: usize = 8;
const ELEMENT_BYTES: usize = 2;
const STRIDE_LIMIT: usize = (1 << 40) / ELEMENT_BYTES;

arguments! {
    pub(super) struct Call => CallInKernel {
        /// `[channel, head in group, query, KV head, batch]`, so that one box is a packed tile.
        pub q: TensorMap,
        pub k: Keys,
        pub v: Keys,
        pub out: Output,
        pub schedule: Schedule<i32>,
        pub sequence: Sequence<i32>,
        pub scale: Scale,
        /// How many tiles have been drawn after each block's first; null if tiles are dealt.
        pub counter: Global,
    }
}

arguments! {
    /// The keys, or the values.
    pub(super) struct Keys => KeysInKernel {
        /// `[channel, key, KV head, batch]`.
        pub map: TensorMap,
        /// The highest coordinates of the last two axes. A broadcast axis is mapped with size 1.
        pub last_head: i32,
        pub last_batch: i32,
    }
}

arguments! {
    pub(super) struct Output => OutputInKernel {
        /// Like that of the queries.
        pub map: TensorMap,
        pub first: Global,
        /// Along batch, query and head.
        pub byte_strides: [i64; 3],
        pub columns: i32,
        /// Null if it is not wanted.
        pub lse: Global,
    }
}

/// What the kernel does with a tensor, which decides the layouts that it can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Queries,
    /// Or values.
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

/// Tensors whose layouts the kernel can take.
pub(crate) struct Operands {
    pub q: DeviceView,
    pub k: DeviceView,
    pub v: DeviceView,
    pub out: DeviceView,
    pub lse: Option<u64>,
    /// A word that is zero, if the launch [counts its tiles](Launch::counts_tiles).
    pub counter: u64,
}

/// A launch of the kernel, but for where the tensors lie.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch {
    kernel: Forward,
    blocks: u32,
    counts_tiles: bool,
    schedule: Schedule<i32>,
    sequence: Sequence<i32>,
    scale: Scale,
}

impl Launch {
    /// `problem` must have rows and keys.
    pub(crate) fn new(card: &Card, problem: &Problem, kernel: Forward, order: Order) -> Result<Self> {
        let schedule =
            Schedule::new(problem, kernel.tiling.shape(), 1, order.tail_tiles).ok_or_else(|| Error::Unsupported {
                device: card.device_name(),
                reason: "the problem has more than 2^30 tiles; split the batch".into(),
            })?;
        let (tiles, blocks) = (schedule.tiles as u32, card.multiprocessors.min(schedule.tiles as u32));
        let (sequence, scale) = (Sequence::of(problem), Scale::new(problem.scale()));
        Ok(Self { kernel, blocks, counts_tiles: order.on_demand && tiles > blocks, schedule, sequence, scale })
    }

    pub(crate) fn counts_tiles(&self) -> bool {
        self.counts_tiles
    }

    pub(crate) fn step(&self, operands: &Operands) -> Step {
        let out = operands.out.layout();
        let call = Call {
            q: self.packed_map(&operands.q, WARPGROUP_ROWS),
            k: self.keys(&operands.k),
            v: self.keys(&operands.v),
            out: Output {
                map: self.packed_map(&operands.out, WARP_ROWS),
                first: Global(operands.out.address()),
                byte_strides: [0, 1, 2].map(|axis| Axis::of(out, axis).byte_stride as i64),
                columns: out.shape()[3] as i32,
                lse: Global(operands.lse.unwrap_or(0)),
            },
            schedule: self.schedule,
            sequence: self.sequence,
            scale: self.scale,
            counter: Global(if self.counts_tiles { operands.counter } else { 0 }),
        };
        Step::launch(Variant::HopperForward(self.kernel), self.blocks, &call)
    }

    /// A map whose boxes are `rows` packed rows.
    fn packed_map(&self, tensor: &DeviceView, rows: u32) -> TensorMap {
        let [batch, queries, heads] = [0, 1, 2].map(|axis| Axis::of(tensor.layout(), axis));
        let group_size = self.schedule.group_size as u64;
        let members = Axis::new(group_size, heads.byte_stride);
        let kv_heads = Axis::new(heads.size / group_size, heads.byte_stride * group_size);
        let pack = rows.min(1 << self.schedule.pack_log2);
        tensor_map(tensor, &[(members, pack), (queries, rows / pack), (kv_heads, 1), (batch, 1)])
    }

    fn keys(&self, tensor: &DeviceView) -> Keys {
        let [batch, keys, heads] = [0, 1, 2].map(|axis| Axis::of(tensor.layout(), axis));
        let map = tensor_map(tensor, &[(keys, self.kernel.tiling.keys), (heads, 1), (batch, 1)]);
        Keys { map, last_head: heads.size as i32 - 1, last_batch: batch.size as i32 - 1 }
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

/// A map whose first axis is the channels, followed by `axes`, each with its extent in a box.
fn tensor_map(tensor: &DeviceView, axes: &[(Axis, u32)]) -> TensorMap {
    let mut map = TensorMap {
        address: tensor.address(),
        rank: 1 + axes.len(),
        sizes: [1; 5],
        strides: [0; 4],
        box_sizes: [1; 5],
    };
    (map.sizes[0], map.box_sizes[0]) = (tensor.layout().shape()[3] as u64, PANEL_COLUMNS);
    for (index, &(axis, in_box)) in axes.iter().enumerate() {
        (map.sizes[index + 1], map.strides[index], map.box_sizes[index + 1]) = (axis.size, axis.byte_stride, in_box);
    }
    map
}
