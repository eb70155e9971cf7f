//! A boolean mask that is the same for all heads and queries, as padding is. One look at it decides most tiles.

use std::ops::Range;
use std::slice;

use heedful_core::{Block, Tensor, View};

#[derive(Clone, Copy)]
pub(super) struct KeyMask<'a>(&'a View<'a>);

impl<'a> KeyMask<'a> {
    pub(super) fn new(mask: &'a View<'a>) -> Option<Self> {
        let (shape, strides) = (mask.layout().shape(), mask.layout().strides());
        let is_shared = |axis: usize| shape[axis] == 1 || strides[axis] == 0;
        (is_shared(1) && is_shared(2) && shape[3] > 1 && strides[3] == 1).then_some(Self(mask))
    }

    /// What it says of some slots of a batch entry that has rows.
    pub(super) fn block(self, batch: usize, slots: Range<usize>) -> Block {
        let layout = self.0.layout();
        let [batches, .., columns] = layout.shape();
        assert!(!layout.is_empty() && slots.end <= columns);
        let offset = layout.offset([batch.min(batches - 1), 0, 0, slots.start]);
        // SAFETY: these are adjacent elements of the view. They are read as bytes, since a true may be any but 0.
        let bytes = unsafe { slice::from_raw_parts(self.0.as_ptr().offset(offset), slots.len()) };
        match bytes.iter().fold([u8::MAX, 0], |[least, most], &byte| [least.min(byte), most.max(byte)]) {
            [_, 0] => Block::Empty,
            [0, _] => Block::Partial,
            _ => Block::Full,
        }
    }
}
