//! One block of memory that holds all tensors of a call, and poison wherever they are not.

use std::fmt;

use heedful::{DType, Element, Layout, bf16, f16};

/// What GPU allocators give, so that a tensor is aligned alike on every device.
pub(super) const ALIGNMENT: usize = 256;

const PAGE_WORDS: usize = 2048;

/// What fills the memory around the inputs, and the outputs before the call.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Poison {
    /// A signalling NaN. It survives a product with zero, and no arithmetic reproduces its bits.
    NaN,
    /// A huge finite number, which a maximum does not skip as it skips NaN.
    Huge,
}

impl Poison {
    fn word(self, dtype: DType) -> u16 {
        match (self, dtype) {
            (Self::NaN, DType::F16) => 0x7D55,
            (Self::NaN, _) => 0x7F95,
            (Self::Huge, _) => 0x7B7B,
        }
    }
}

/// A tensor within a [`Memory`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    /// The byte at which element `[0, 0, 0, 0]` starts.
    pub first: usize,
    pub layout: Layout,
}

impl Region {
    /// Visits each index, with the byte at which its element starts.
    pub(crate) fn for_each(&self, mut visit: impl FnMut([usize; 4], usize)) {
        let [batches, length, heads, width] = self.layout.shape();
        let step = self.layout.strides()[3].saturating_mul(self.layout.dtype().size() as isize);
        for row in 0..batches * length * heads {
            let (batch, position, head) = (row / heads / length, row / heads % length, row % heads);
            let start = self.byte([batch, position, head, 0]);
            for channel in 0..width {
                visit([batch, position, head, channel], start.wrapping_add_signed(channel as isize * step));
            }
        }
    }

    pub(super) fn byte(&self, index: [usize; 4]) -> usize {
        self.first.wrapping_add_signed(self.layout.offset(index) * self.layout.dtype().size() as isize)
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} strides {:?} at byte {}", self.layout.shape(), self.layout.strides(), self.first)
    }
}

pub(crate) struct Memory {
    storage: Vec<u16>,
    start: usize,
    poison: u16,
}

/// A copy of a [`Memory`], without the pages that hold only poison: they may run to gigabytes.
pub(super) struct Snapshot(Vec<Option<Vec<u16>>>);

impl Memory {
    pub(super) fn new(bytes: usize, poison: Poison, dtype: DType) -> Self {
        let poison = poison.word(dtype);
        let mut storage = vec![poison; (bytes + ALIGNMENT) / 2];
        let start = storage.as_ptr().align_offset(ALIGNMENT);
        storage.truncate(start + bytes / 2);
        Self { storage, start, poison }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self.words())
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.storage[self.start..])
    }

    fn words(&self) -> &[u16] {
        &self.storage[self.start..]
    }

    pub(super) fn write(&mut self, byte: usize, dtype: DType, value: f32) {
        let words = &mut self.storage[self.start + byte / 2..];
        match dtype {
            DType::F16 => words[0] = <f16 as Element>::from_f32(value).to_bits(),
            DType::BF16 => words[0] = <bf16 as Element>::from_f32(value).to_bits(),
            _ => words[..2].copy_from_slice(&bytemuck::cast::<f32, [u16; 2]>(value)),
        }
    }

    /// Puts the poison back into `region`, and returns the first index that still held it.
    pub(super) fn erase(&mut self, region: &Region) -> Option<[usize; 4]> {
        let (size, mut unwritten) = (region.layout.dtype().size() / 2, None);
        region.for_each(|index, byte| {
            let element = &mut self.storage[self.start + byte / 2..][..size];
            if element.iter().all(|&word| word == self.poison) {
                unwritten.get_or_insert(index);
            }
            element.fill(self.poison);
        });
        unwritten
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let blank = [self.poison; PAGE_WORDS];
        Snapshot(self.words().chunks(PAGE_WORDS).map(|page| (page != blank).then(|| page.to_vec())).collect())
    }

    /// The first byte that differs from `before`.
    pub(super) fn first_change(&self, before: &Snapshot) -> Option<usize> {
        let blank = [self.poison; PAGE_WORDS];
        let pages = self.words().chunks(PAGE_WORDS).zip(before.0.iter().map(|page| page.as_deref().unwrap_or(&blank)));
        let (page, (now, before)) = pages.enumerate().find(|(_, (now, before))| now != before)?;
        now.iter().zip(before).position(|(now, before)| now != before).map(|word| 2 * (page * PAGE_WORDS + word))
    }
}
