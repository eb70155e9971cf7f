//! What a block mask says of a tile, which need not be one of its blocks.

use std::ops::Range;

use heedful_core::expr::Region;
use heedful_core::{Attention, BLOCKS_PER_WORD, Block, BlockSize, Extra, Sequence, Tensor, View};

/// The low bit of each block in a word.
const LOW_BITS: u32 = 0x5555_5555;

/// The blocks under a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cover {
    All(Block),
    Mixed,
}

#[derive(Clone, Copy)]
pub(crate) struct Table<'a> {
    words: &'a View<'a>,
    pub size: BlockSize,
}

impl<'a> Table<'a> {
    #[inline]
    pub(crate) fn of(attention: &'a Attention<View<'a>>) -> Option<Self> {
        let words = attention.extras().get(Extra::BlockMask)?;
        Some(Self { words, size: attention.problem().options().block_size })
    }

    pub(crate) fn differs_by_head(&self) -> bool {
        self.words.layout().shape()[1] > 1
    }

    /// The parts of `keys` in each block, as one query sees them.
    #[inline]
    pub(crate) fn runs(
        self,
        [sequence, head, query]: [usize; 3],
        keys: &Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Block)> {
        let (row, length) = (query >> self.size.queries().ilog2(), self.size.keys());
        blocks_of(keys, length).map(move |column| {
            let own = keys.start.max(column * length)..keys.end.min((column + 1) * length);
            (own, Block::at(self.words, [sequence, head, row, column]))
        })
    }

    pub(crate) fn cover(&self, region: &Region) -> Cover {
        let mut found = None;
        for (word, inside) in self.words(region) {
            let (shows, hides) = (word & inside, word >> 1 & inside);
            let own = match (shows, hides) {
                (0, _) => Block::Empty,
                (_, 0) if shows == inside => Block::Full,
                _ if shows & hides == inside => Block::Partial,
                _ => return Cover::Mixed,
            };
            if *found.get_or_insert(own) != own {
                return Cover::Mixed;
            }
        }
        Cover::All(found.expect("no region is empty"))
    }

    /// The blocks under a region that are not empty, and all of them. Those that a table shares count once.
    fn count(&self, region: &Region) -> [u64; 2] {
        self.words(region).fold([0; 2], |[shown, all], (word, inside)| {
            [shown + u64::from((word & inside).count_ones()), all + u64::from(inside.count_ones())]
        })
    }

    /// Where the `nth` of so many parts of a region's keys starts, if each is to have as many blocks that are not
    /// empty.
    pub(crate) fn edge(&self, region: &Region, nth: usize, parts: usize) -> usize {
        let (keys, length) = (&region.keys, self.size.keys());
        if nth == parts {
            return keys.end;
        }
        let wanted = self.count(region)[0] * nth as u64 / parts as u64;
        let mut columns = blocks_of(keys, length);
        while !columns.is_empty() {
            let middle = columns.start + columns.len() / 2;
            let [shown, _] = self.count(&Region { keys: keys.start..(middle + 1) * length, ..region.clone() });
            columns = if shown > wanted { columns.start..middle } else { middle + 1..columns.end };
        }
        if nth == 0 { keys.start } else { (columns.start * length).clamp(keys.start, keys.end) }
    }

    /// Each word under a region, with the low bits of the blocks that are.
    #[inline]
    fn words(&self, region: &Region) -> impl Iterator<Item = (u32, u32)> {
        let (view, layout) = (self.words, self.words.layout());
        let [sequences, heads, rows, words] = layout.shape();
        let clamped = |range: &Range<usize>, size: usize| range.start.min(size - 1)..range.end.min(size);
        let (sequence, heads) = (region.sequence.min(sequences - 1), clamped(&region.heads, heads));
        let rows = clamped(&blocks_of(&region.queries, self.size.queries()), rows);
        let columns = blocks_of(&region.keys, self.size.keys());
        heads.flat_map(move |head| rows.clone().map(move |row| (head, row))).flat_map(move |(head, row)| {
            let Range { start, end } = columns;
            blocks_of(&columns, BLOCKS_PER_WORD).map(move |nth| {
                let from = |column: usize| {
                    LOW_BITS.unbounded_shl(2 * column.saturating_sub(nth * BLOCKS_PER_WORD).min(BLOCKS_PER_WORD) as u32)
                };
                let offset = layout.offset([sequence, head, row, nth.min(words - 1)]);
                // SAFETY: each index was clamped, and the view was validated to hold i32.
                (unsafe { *view.as_ptr().cast::<u32>().offset(offset) }, from(start) & !from(end))
            })
        })
    }
}

/// The blocks that a range touches, which is not empty. Their length is a power of two.
#[inline]
fn blocks_of(range: &Range<usize>, length: usize) -> Range<usize> {
    range.start >> length.ilog2()..((range.end - 1) >> length.ilog2()) + 1
}

/// About how many pairs of one query head are in the band and in no empty block, for each of `count` sequences that
/// have the sizes of the `first`.
pub(crate) fn shown_pairs(attention: &Attention<View<'_>>, first: &Sequence, count: usize) -> u64 {
    let (q_len, band) = (first.rows.len(), first.band);
    let pairs = band.pairs(q_len);
    let Some(table) = Table::of(attention).filter(|_| pairs > 0) else { return pairs };
    let (heads, keys) = (0..attention.problem().heads(), band.keys(0).start..band.keys(q_len - 1).end);
    let (mut shown, mut all) = (0, 0);
    for sequence in first.index..first.index + count.min(table.words.layout().shape()[0]) {
        let own = table.count(&Region { sequence, heads: heads.clone(), queries: 0..q_len, keys: keys.clone() });
        (shown, all) = (shown + own[0], all + own[1]);
    }
    pairs.min((shown as f64 / all as f64 * q_len as f64 * keys.len() as f64) as u64)
}
