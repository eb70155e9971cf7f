//! Block masks: for each block of queries and keys, whether it is empty, partial or full.
//!
//! A block mask is an i32 tensor `[sequences, heads, blocks of queries, words]`, with two bits for each block of keys.
//! Unlike a list of indices, it serves both passes and every kernel's tiles as it is, and no entry can point outside
//! anything. A million tokens in blocks of 128 take 16 MiB.

use crate::expect::{Expect, apart};
use crate::expr::mods::Closure;
use crate::{DType, Error, Extra, Extras, Layout, MAX_LENGTH, MaskMod, Options, Result, Tensor, View};

/// The blocks of keys in one word of a block mask, the first in the lowest bits.
pub const BLOCKS_PER_WORD: usize = 16;

/// What a block mask says of one block. Its value is its two bits: the low one says that it shows some keys, and the high
/// one that it hides some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Block {
    /// Every key is hidden. The bits `0b00` mean this too.
    Empty = 0b10,
    /// The `mask_mod` decides, and with none every key is visible.
    Partial = 0b11,
    /// Every key is visible, and the `mask_mod` is not asked.
    Full = 0b01,
}

impl Block {
    /// That of the `nth` block of keys, from the word that holds it.
    #[inline]
    pub fn in_word(word: i32, nth: usize) -> Self {
        match word >> (2 * (nth % BLOCKS_PER_WORD)) & 0b11 {
            0b01 => Self::Full,
            0b11 => Self::Partial,
            _ => Self::Empty,
        }
    }

    /// The word of up to [`BLOCKS_PER_WORD`] blocks of keys.
    pub fn word(blocks: impl IntoIterator<Item = Self>) -> i32 {
        let placed = blocks.into_iter().zip(0..BLOCKS_PER_WORD).map(|(block, nth)| (block as u32) << (2 * nth));
        placed.sum::<u32>().cast_signed()
    }

    /// That of a sequence, a query head, a block of queries and one of keys. Indices outside the tensor are clamped.
    #[doc(hidden)]
    #[inline]
    pub fn at(block_mask: &View<'_>, [sequence, head, queries, keys]: [usize; 4]) -> Self {
        let (index, shape) = ([sequence, head, queries, keys / BLOCKS_PER_WORD], block_mask.layout().shape());
        let word = block_mask.get_exactly(std::array::from_fn(|axis| index[axis].min(shape[axis] - 1)));
        Self::in_word(word as i32, keys)
    }
}

/// The queries and the keys of one block. Each is a power of two, from 64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockSize {
    queries: u32,
    keys: u32,
}

impl Default for BlockSize {
    fn default() -> Self {
        Self { queries: 128, keys: 128 }
    }
}

impl BlockSize {
    /// Checks both sizes.
    pub fn new(queries: usize, keys: usize) -> Result<Self> {
        let checked = |size: usize| match size {
            64..MAX_LENGTH if size.is_power_of_two() => Ok(size as u32),
            _ => Err(Error::BlockSize(size)),
        };
        Ok(Self { queries: checked(queries)?, keys: checked(keys)? })
    }

    /// The queries of a block.
    #[inline]
    pub fn queries(self) -> usize {
        self.queries as usize
    }

    /// The keys of a block.
    #[inline]
    pub fn keys(self) -> usize {
        self.keys as usize
    }

    /// The last two axes of a block mask for these lengths.
    pub fn table(self, q_len: usize, kv_len: usize) -> [usize; 2] {
        [q_len.div_ceil(self.queries()).max(1), kv_len.div_ceil(self.keys()).div_ceil(BLOCKS_PER_WORD).max(1)]
    }

    /// Checks that a block mask has a block for each query and key of a sequence.
    pub(crate) fn check_covers(self, block_mask: &Layout, q_len: usize, kv_len: usize) -> Result<()> {
        let ([sequences, heads, rows, words], [least_rows, least_words]) =
            (block_mask.shape(), self.table(q_len, kv_len));
        let covering = [sequences, heads, rows.max(least_rows), words.max(least_words)];
        Expect(Extra::BlockMask.name(), block_mask).shape(&covering, "a block for each query and key").map(drop)
    }
}

/// The making of a block mask from a [`MaskMod`], validated.
///
/// A device marks a block empty or full exactly where the function hides or shows all its keys, as far as the lengths
/// reach. It never stores a value for each query and key.
#[doc(alias("create_block_mask"))]
#[derive(Clone, Copy, Debug)]
pub struct BlockMasking<T> {
    options: Options,
    tensors: Extras<T>,
    sizes: [usize; 4],
}

impl<T: Tensor> BlockMasking<T> {
    /// `sizes` is `[sequences, heads, q_len, kv_len]`; give 1 for the first two if the function ignores them. `tensors`
    /// has those that it loads from.
    pub fn new(mask_mod: MaskMod, tensors: Extras<T>, sizes: [usize; 4], block_size: BlockSize) -> Result<Self> {
        for (given, (axis, least)) in
            sizes.into_iter().zip([("batch size", 1), ("head count", 1), ("q_len", 0), ("kv_len", 0)])
        {
            if !(least..=MAX_LENGTH).contains(&given) {
                return Err(Error::Limit { tensor: Extra::BlockMask.name(), axis, given, least, most: MAX_LENGTH });
            }
        }
        mask_mod.0.check_given(Extra::MaskTensor, &tensors.map(|tensor| *tensor.layout()))?;
        for (extra, tensor) in tensors.iter() {
            let Extra::MaskTensor(nth) = extra else {
                return Err(Error::Needs {
                    given: extra.name(),
                    needed: "a call of attention; a block mask ignores it",
                });
            };
            Closure::check_tensor(Some(mask_mod.0), nth, Expect(extra.name(), tensor.layout()))?;
        }
        let masking = Self { options: Options::new().mask_mod(mask_mod).block_size(block_size), tensors, sizes };
        Layout::contiguous(DType::I32, masking.shape())?;
        Ok(masking)
    }

    /// That of the block mask, which is i32.
    pub fn shape(&self) -> [usize; 4] {
        let [sequences, heads, q_len, kv_len] = self.sizes;
        let [rows, words] = self.options.block_size.table(q_len, kv_len);
        [sequences, heads, rows, words]
    }

    /// `[sequences, heads, q_len, kv_len]`.
    pub fn sizes(&self) -> [usize; 4] {
        self.sizes
    }

    /// The function and the size of the blocks, for the calls that use the block mask.
    pub fn options(&self) -> Options {
        self.options
    }

    /// Those that the function loads from.
    pub fn tensors(&self) -> &Extras<T> {
        &self.tensors
    }

    /// The same, with its tensors in another place.
    #[doc(hidden)]
    pub fn try_map<U>(&self, convert: impl FnMut(Extra, &T) -> Result<U>) -> Result<BlockMasking<U>> {
        Ok(BlockMasking { options: self.options, tensors: self.tensors.try_map(convert)?, sizes: self.sizes })
    }

    /// Checks that the output fits and overlaps nothing. Every device does this before it writes.
    #[doc(hidden)]
    pub fn check_output(&self, out: &impl Tensor) -> Result<()> {
        let name = Extra::BlockMask.name();
        Expect(name, out.layout()).dtype(&[DType::I32])?.shape(&self.shape(), "that of `BlockMasking::shape`")?;
        let inputs = self.tensors.iter().map(|(extra, tensor)| (extra.name(), tensor.place()));
        apart([(name, out.place())].into_iter(), inputs)
    }
}
