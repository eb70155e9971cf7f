//! A copy between any two layouts, for tensors that an attention kernel cannot reach where they lie.

use heedful_core::{DeviceView, Tensor};
use heedful_ptx::instruction::{Global, WARP_THREADS};
use heedful_ptx::{Kernel, Module, Target, Val, arguments};

use crate::{Step, Variant};

const WARPS: u32 = 8;

/// As many as a multiprocessor holds at once.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 8;

arguments! {
    /// The source or the destination.
    pub(crate) struct Side => SideInKernel {
        first: Global,
        byte_strides: [i64; 4],
    }
}

arguments! {
    struct Copy => CopyInKernel {
        shape: [i64; 4],
        from: Side,
        to: Side,
    }
}

impl Side {
    /// One element, everywhere.
    pub(crate) fn broadcast(address: u64) -> Self {
        Self { first: Global(address), byte_strides: [0; 4] }
    }
}

impl From<&DeviceView> for Side {
    fn from(tensor: &DeviceView) -> Self {
        // The stride of an axis of size 1 may be anything, and is never used.
        let byte_strides =
            tensor.layout().strides().map(|stride| (stride as i64).wrapping_mul(size_of::<u16>() as i64));
        Self { first: Global(tensor.address()), byte_strides }
    }
}

impl<'k> SideInKernel<'k> {
    fn element(&self, index: [Val<'k, i64>; 4]) -> Val<'k, Global> {
        index.into_iter().zip(self.byte_strides).fold(self.first, |address, (at, stride)| address.offset(at * stride))
    }
}

/// Copies a tensor of `shape`, which is not empty.
pub(crate) fn step(multiprocessors: u32, shape: [usize; 4], from: Side, to: Side) -> Step {
    let rows: usize = shape[..3].iter().product();
    let blocks = rows.div_ceil(WARPS as usize).min((multiprocessors * BLOCKS_PER_MULTIPROCESSOR) as usize);
    Step::launch(Variant::Copy, blocks as u32, &Copy { shape: shape.map(|size| size as i64), from, to })
}

/// Each warp takes rows in turn, and its lanes take a row's channels.
pub(super) fn module() -> Module {
    let k = &Kernel::new("heedful_copy", Target::Sm90a, WARPS * WARP_THREADS);
    let CopyInKernel { shape: [batch, length, heads, channels], from, to } = k.argument::<Copy>("copy");
    let row = k.var((k.block() * WARPS as i32 + k.thread() / WARP_THREADS as i32).widen());
    k.while_(
        || row.get().lt(batch * length * heads),
        || {
            let (token, head) = (row.get() / heads, row.get() % heads);
            let (sequence, position) = (token / length, token % length);
            let channel = k.var(k.lane().widen());
            k.while_(
                || channel.get().lt(channels),
                || {
                    let index = [sequence, position, head, channel.get()];
                    to.element(index).store(from.element(index).load::<u16>());
                    channel.set(channel.get() + i64::from(WARP_THREADS));
                },
            );
            row.set(row.get() + (k.blocks() * WARPS as i32).widen());
        },
    );
    k.finish()
}
