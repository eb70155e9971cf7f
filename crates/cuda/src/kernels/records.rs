//! Where the parts of FP8 cache records lie.

use heedful_core::{DeviceView, Layout, Record, Result, Tensor};
use heedful_ptx::instruction::Global;
use heedful_ptx::{Val, arguments};

use super::copy;
use super::strided::byte_strides;
use crate::plan::{PIECE_BYTES, PlanBuilder};

/// One of the parts of a token.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Fp8,
    Rope,
    Scales,
}

arguments! {
    pub(crate) struct Records => RecordsInKernel {
        first: Global,
        page_bytes: i64,
        /// For each [`Part`], where that of a page's first token lies, and the step to the next.
        parts: [[i64; 2]; 3],
    }
}

impl Records {
    pub(crate) fn new(record: Record, cache: &DeviceView) -> Self {
        let second_row = usize::from(cache.layout().shape()[1] > 1);
        let [first, second] = [0, second_row].map(|row| {
            let parts = record.parts(cache.layout(), row);
            [parts.fp8, parts.rope, parts.scales].map(|bytes| bytes as i64)
        });
        let parts = std::array::from_fn(|part| [first[part], second[part] - first[part]]);
        Self { first: Global(cache.address()), page_bytes: byte_strides(cache)[0], parts }
    }

    /// Whether every part of every token starts at a multiple of 8 bytes.
    pub(crate) fn are_aligned(&self) -> bool {
        let offsets = self.parts.into_iter().flatten().chain([self.first.0 as i64, self.page_bytes]);
        offsets.into_iter().all(|bytes| bytes % 8 == 0)
    }
}

/// Copies a cache into the workspace, where each page starts at a multiple of 16 bytes.
pub(crate) fn aligned_copy(builder: &mut PlanBuilder<'_>, cache: &DeviceView) -> Result<DeviceView> {
    let shape @ [pool, page_size, _, bytes] = cache.layout().shape();
    let page_bytes = (page_size * bytes).next_multiple_of(PIECE_BYTES);
    let layout = Layout::strided(cache.layout().dtype(), shape, [page_bytes, bytes, bytes, 1].map(|it| it as isize))?;
    let aligned = DeviceView::new(builder.reserve::<u8>(pool as u128 * page_bytes as u128)?, layout)?;
    builder.push(copy::step(builder.card, cache, &aligned));
    Ok(aligned)
}

impl<'k> RecordsInKernel<'k> {
    pub(crate) fn find(&self, part: Part, [page, row]: [Val<'k, i64>; 2]) -> Val<'k, Global> {
        let [offset, step] = self.parts[part as usize];
        self.first.offset(page * self.page_bytes + row * step + offset)
    }
}
