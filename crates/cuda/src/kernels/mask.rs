//! The causal mask and the sliding window, which hide the scores outside a band.

use std::ops::Range;

use heedful_ptx::Val;
use heedful_ptx::tile::{Accumulator, Element, PerRow, WARP_ROWS};

use super::sequences::Sequence;
use super::visibility::MaskBits;

/// The columns that are skipped together.
const RUN_COLUMNS: u32 = 32;

/// A bit for each of a thread's elements, by rank, that is set if it is visible. The assembler moves seven bits into
/// predicates with one instruction.
pub(crate) type Visible<'k> = PerRow<Vec<Val<'k, u32>>>;

/// What one warp's rows of a tile may see. With a [transposed](Sequence::transposed) sequence, its rows are keys.
pub(crate) struct Mask<'a, 'k> {
    sequence: Sequence<Val<'k, i32>>,
    /// The position of each of the warp's rows, which never falls.
    position: Box<dyn Fn(Val<'k, i32>) -> Val<'k, i32> + 'a>,
    seen_by_all: Range<Val<'k, i32>>,
    hides_overhang: bool,
}

impl<'a, 'k> Mask<'a, 'k> {
    /// Rows past the sequence's end see what the last one does.
    pub(crate) fn new(sequence: Sequence<Val<'k, i32>>, position: impl Fn(Val<'k, i32>) -> Val<'k, i32> + 'a) -> Self {
        let k = sequence.q_len.kernel();
        let [top, bottom] = [0, WARP_ROWS as i32 - 1].map(|row| sequence.keys(position(k.value(row))));
        Self { sequence, position: Box::new(position), seen_by_all: bottom.start..top.end, hides_overhang: false }
    }

    /// Rows past the sequence's end see nothing, for kernels that sum over rows.
    pub(crate) fn hiding_overhang(self) -> Self {
        let bottom = (self.position)(self.sequence.q_len.kernel().value(WARP_ROWS as i32 - 1));
        let end = bottom.lt(self.sequence.q_len).select(self.seen_by_all.end, 0);
        Self { seen_by_all: self.seen_by_all.start..end, hides_overhang: true, ..self }
    }

    /// Sets what the band or the `bits` hide in the block at `column` to `hidden`. A block in which neither can hide
    /// anything costs one branch.
    pub(crate) fn apply(
        &self,
        block: &mut Accumulator<'k>,
        column: Val<'k, i32>,
        bits: Option<MaskBits<'k>>,
        hidden: f32,
    ) {
        let (k, columns) = (column.kernel(), block.columns() as i32);
        let at_edge = self.is_at_edge(column, columns);
        match bits.map(|bits| bits.is_partial) {
            None => _ = k.if_(at_edge.uniform(), || hide(block, &self.words(column, columns), hidden)),
            Some(None) => hide(block, &self.visible(column, columns, bits), hidden),
            Some(Some(is_partial)) => {
                k.if_((is_partial | at_edge).uniform(), || hide(block, &self.visible(column, columns, bits), hidden));
            }
        }
    }

    /// What the band and the `bits` leave of a block of at most 128 `columns`.
    pub(crate) fn visible(&self, column: Val<'k, i32>, columns: i32, bits: Option<MaskBits<'k>>) -> Visible<'k> {
        let k = column.kernel();
        let words = [0, 1].map(|row| k.var(bits.map_or_else(|| k.value(u32::MAX), |bits| bits.word(row))));
        k.if_(self.is_at_edge(column, columns).uniform(), || {
            words.iter().zip(self.words(column, columns)).for_each(|(word, band)| word.set(word.get() & band[0]));
        });
        words.map(|word| vec![word.get()])
    }

    pub(crate) fn is_at_edge(&self, column: Val<'k, i32>, columns: i32) -> Val<'k, bool> {
        column.lt(self.seen_by_all.start) | (self.seen_by_all.end - column).lt(columns)
    }

    /// What the band leaves of so many `columns` from `column`.
    fn words(&self, column: Val<'k, i32>, columns: i32) -> Visible<'k> {
        let k = column.kernel();
        Accumulator::rows_of_thread(k).map(|row| {
            let position = (self.position)(row);
            let Range { start, mut end } = self.sequence.keys(position);
            if self.hides_overhang {
                end = position.lt(self.sequence.q_len).select(end, 0);
            }
            let [start, end] = [start, end].map(|edge| Accumulator::rank_of_column((edge - column).max(0)));
            let bits_from = |rank: Val<'k, i32>| k.value(u32::MAX) << rank.max(0);
            (0..columns / 4).step_by(32).map(|first| bits_from(start - first) & !bits_from(end - first)).collect()
        })
    }
}

/// Sets each element that is not `visible` to `hidden`.
pub(crate) fn hide<'k>(block: &mut Accumulator<'k>, visible: &Visible<'k>, hidden: f32) {
    block.update(|element, value| shows(visible, element).select(value, hidden));
}

pub(crate) fn shows<'k>(visible: &Visible<'k>, element: Element) -> Val<'k, bool> {
    (visible[element.row][element.rank / 32] & 1 << (element.rank % 32)).ne(0)
}

/// Runs `body` on each few of a block's `columns`, and tells it whether any of the warp's scores there is `visible`. Masks
/// such as a neighbourhood leave a warp only a few columns of each block.
pub(crate) fn for_each_run<'k>(visible: &Visible<'k>, columns: u32, mut body: impl FnMut(Range<u32>, bool)) {
    let any = (visible[0][0] | visible[1][0]).in_any_lane();
    for first in (0..columns).step_by(RUN_COLUMNS as usize) {
        let run = first..columns.min(first + RUN_COLUMNS);
        let shows_some = (any & ((1 << (RUN_COLUMNS / 4)) - 1) << (first / 4)).ne(0).uniform();
        any.kernel().if_(shows_some, || body(run.clone(), true)).otherwise(|| body(run, false));
    }
}
