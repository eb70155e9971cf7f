//! Asking the masks about each score, for a word of bits in each of a thread's rows.

use heedful_core::Block;
use heedful_core::expr::Scores;
use heedful_ptx::Val;
use heedful_ptx::tile::{Accumulator, Element, PerRow};

use super::cells::{BlockMaskInKernel, HIDES_SOME, SHOWS_SOME};
use crate::kernels::scoring::{Bindings, Lowering, RowCoords, ScoreCoords};

/// The columns that one turn of the loop asks about. That bounds its code and its registers, and they lie in one block.
pub(super) const COLUMNS_AT_ONCE: u32 = 32;

/// The boolean mask, the `mask_mod` and the block mask.
pub(super) struct Evaluator<'k> {
    pub bindings: Option<Bindings<'k>>,
    pub blocks: Option<BlockMaskInKernel<'k>>,
}

impl<'k> Evaluator<'k> {
    pub(super) fn scores(&self) -> Option<&'static Scores> {
        self.bindings.as_ref().map(|bindings| bindings.formula.scores())
    }

    pub(super) fn has_mask_mod(&self) -> bool {
        self.scores().is_some_and(|scores| scores.mask_mod.is_some())
    }

    /// A bit for each element, by its rank, that is set if it is visible. If there is a block mask, the block of
    /// `columns` starts at a multiple of their number.
    pub(super) fn words(&self, coords: ScoreCoords<'k>, columns: u32) -> PerRow<Val<'k, u32>> {
        assert!(columns.is_power_of_two() && columns <= 128, "a word cannot hold a row of {columns}");
        if columns <= COLUMNS_AT_ONCE {
            return self.bits(coords, columns);
        }
        let k = coords.span.index.kernel();
        let words = [k.var(0u32), k.var(0u32)];
        k.for_rolled(columns as i32, COLUMNS_AT_ONCE as i32, |column| {
            for (word, bits) in words.iter().zip(self.bits(coords.shifted(column), COLUMNS_AT_ONCE)) {
                word.set(word.get() | bits << (column >> 2));
            }
        });
        words.map(|word| word.get())
    }

    fn bits(&self, coords: ScoreCoords<'k>, columns: u32) -> PerRow<Val<'k, u32>> {
        let (k, all) = (coords.span.index.kernel(), (1u32 << (columns / 4)) - 1);
        let [mask, mask_mod] = self.bindings.as_ref().map_or([[k.value(all); 2]; 2], |bindings| {
            let (Scores { mask, mask_mod, .. }, mut lowering) =
                (bindings.formula.scores(), Lowering::new(bindings, coords, columns));
            lowering.start_loads(mask.iter().chain(mask_mod).copied(), None);
            [mask, mask_mod].map(|&node| {
                let Some(node) = node else { return [k.value(all); 2] };
                Element::all(columns).fold([k.value(0); 2], |mut bits, element| {
                    bits[element.row] = bits[element.row] | lowering.holds(node, element).select(1 << element.rank, 0);
                    bits
                })
            })
        });
        [0, 1].map(|row| {
            let Some(blocks) = self.blocks else { return mask[row] & mask_mod[row] };
            let RowCoords { head, query, key } = coords.rows[row];
            let state = blocks.state_of([coords.span.index, head, query.max(0), key.max(0)], self.has_mask_mod());
            mask[row] & by_state(state, mask_mod[row])
        })
    }
}

/// The bits of a cell or a block: `partial`, unless it is full or empty.
pub(super) fn by_state<'k>(state: Val<'k, u32>, partial: Val<'k, u32>) -> Val<'k, u32> {
    state.eq(Block::Partial as u32).select(partial, state.eq(Block::Full as u32).select::<u32>(u32::MAX, 0))
}

/// This thread's part in the state of a warp's words, of whose rows and columns only the first so many count.
pub(super) fn state_of_words<'k>(words: PerRow<Val<'k, u32>>, [rows, columns]: [Val<'k, i32>; 2]) -> Val<'k, u32> {
    let k = rows.kernel();
    let counted = !(k.value(u32::MAX) << Accumulator::rank_of_column(columns));
    words.into_iter().zip(Accumulator::rows_of_thread(k)).fold(k.value(0), |state, (word, row)| {
        let counted = row.lt(rows).select::<u32>(counted, 0);
        state | (word & counted).ne(0).select(SHOWS_SOME, 0) | (!word & counted).ne(0).select(HIDES_SOME, 0)
    })
}

/// The union of each lane's state.
pub(super) fn across_warp(state: Val<'_, u32>) -> Val<'_, u32> {
    let [shows, hides] = [SHOWS_SOME, HIDES_SOME].map(|bit| (state & bit).ne(0).in_any_lane().select::<u32>(bit, 0));
    shows | hides
}
