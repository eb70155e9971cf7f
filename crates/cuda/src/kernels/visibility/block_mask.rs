//! The kernel that makes a block mask. A CTA takes words in turn, and each of its warps one block of the word.

use std::fmt;

use heedful_core::expr::ScoresKey;
use heedful_core::{BLOCKS_PER_WORD, BlockMasking, DeviceView, Result, Tensor};
use heedful_ptx::instruction::WARP_THREADS;
use heedful_ptx::tile::WARP_ROWS;
use heedful_ptx::{Kernel, Module, Target, Val, arguments};

use super::cells::{BlockMask, HIDES_SOME, PARTIAL};
use super::evaluator::{COLUMNS_AT_ONCE, Evaluator, across_warp, state_of_words};
use crate::kernels::scoring::{Bindings, Formula, ScoreCoords};
use crate::kernels::sequences::{Batch, Sequence, Side};
use crate::kernels::strided::Table;
use crate::plan::PlanBuilder;
use crate::{Step, Variant};

const WARPS: u32 = BLOCKS_PER_WORD as u32;
const CTAS_PER_MULTIPROCESSOR: u32 = 4;

/// The kernel for one `mask_mod`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockMaskKernel(pub(crate) Formula);

arguments! {
    /// Cumulative lengths, or none.
    struct Starts => StartsInKernel {
        table: Table,
        sequences: i32,
    }
}

impl Starts {
    fn new(tensor: Option<&DeviceView>) -> Self {
        Self { table: Table::new(tensor), sequences: tensor.map_or(0, |it| it.layout().len().saturating_sub(1) as i32) }
    }
}

impl<'k> StartsInKernel<'k> {
    /// A bound on the length of a sequence, which is at most the `total`.
    fn longest(&self, total: Val<'k, i32>) -> Val<'k, i32> {
        let (k, is_given) = (total.kernel(), self.table.is_given());
        let longest = k.var(0);
        k.for_(k.lane().widen()..self.sequences.widen(), i64::from(WARP_THREADS), |sequence| {
            let [start, end] =
                [0, 1].map(|edge| self.table.entry_if::<i32>(sequence + edge, is_given, 0).min(total).max(0));
            longest.set(longest.get().max(end - sequence.eq(0).select::<i32>(0, start)));
        });
        let across = (0..WARP_THREADS.ilog2()).fold(longest.get(), |most, bit| most.max(most.of_lane_xor(1 << bit)));
        is_given.select(across, total)
    }
}

impl BlockMaskKernel {
    /// Adds the launch. `out` has the masking's shape. Given `cu_seqlens` for the queries or the keys, it writes only the
    /// words that the longest sequence reaches.
    pub(crate) fn plan(
        builder: &mut PlanBuilder<'_>,
        masking: &BlockMasking<DeviceView>,
        cu_seqlens: [Option<&DeviceView>; 2],
        out: &DeviceView,
    ) -> Result<()> {
        let (options, [.., q_len, kv_len]) = (masking.options(), masking.sizes());
        let dtypes = masking.tensors().map(|tensor| tensor.layout().dtype());
        let formula = Formula::new(ScoresKey::of_mods(None, options.mask_mod), &dtypes).expect("it has a function");
        let out = BlockMask::new(Some(out), options.block_size);
        let ctas = out.words().min((builder.card.multiprocessors * CTAS_PER_MULTIPROCESSOR) as usize);
        let launch = Step::launch(Variant::BlockMask(Self(formula)), ctas as u32, &out)
            .and(Some(Sequence::unbounded(q_len, kv_len)))
            .and(Some(cu_seqlens.map(Starts::new)))
            .and_all(Bindings::plan(builder, formula, &options, masking.tensors())?);
        builder.push(launch);
        Ok(())
    }

    pub(crate) fn module(self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm80, WARPS * WARP_THREADS);
        let (out, batch) = (k.argument::<BlockMask>("out"), Batch::declare(k, false));
        let (starts, whole) = (k.argument::<[Starts; 2]>("starts"), batch.span(&[k.value(0)]).sequence);
        let [q_len, kv_len] = [starts[0].longest(whole.q_len), starts[1].longest(whole.kv_len)];
        let evaluator = Evaluator { bindings: Some(Bindings::declare(k, "mask", self.0)), blocks: None };
        let (states, warp, [sequences, heads]) = (k.shared(4 * WARPS, 4), k.warp_index(), out.planes());
        let [rows, words] = [(q_len, out.shifts[0]), (kv_len, out.shifts[1] + WARPS.ilog2() as i32)]
            .map(|(length, shift)| (length - 1).max(0).widen().unsigned_shr(shift) + 1);
        k.for_(k.cta().widen()..sequences * heads * rows * words, k.ctas().widen(), |number| {
            let (line, matrix) = (number / words, number / words / rows);
            let index @ [sequence, head, row, word] =
                [matrix / heads, matrix % heads, line % rows, number % words].map(|index| index.narrow());
            let span = batch.span(&[sequence]);
            let (query, queries) = extent(row, out.shifts[0], q_len);
            let (key, keys) = extent(word * WARPS as i32 + warp, out.shifts[1], kv_len);

            let (state, column) = (k.var(0u32), k.var(0));
            k.while_(
                || (column.get().lt(keys) & state.get().ne(PARTIAL)).uniform(),
                || {
                    let (own, columns) = (k.var(state.get()), (keys - column.get()).min(COLUMNS_AT_ONCE as i32));
                    k.for_(k.value(0)..queries, WARP_ROWS as i32, |row| {
                        let coords = ScoreCoords::of_head(span, head, Side::Keys, [query + row, key + column.get()]);
                        let words = evaluator.words(coords, COLUMNS_AT_ONCE);
                        own.set(own.get() | state_of_words(words, [queries - row, columns]));
                    });
                    state.set(across_warp(own.get()));
                    column.set(column.get() + COLUMNS_AT_ONCE as i32);
                },
            );

            let state = state.get().eq(0).select::<u32>(HIDES_SOME, state.get());
            k.one_lane(|| states.offset(warp * 4).store(state << (warp * 2)));
            k.sync_cta();
            k.if_(k.thread().eq(0), || {
                let placed = (0..WARPS as i32).map(|warp| states.offset(4 * warp).load::<u32>());
                out.word(index).store(placed.fold(k.value(0u32), |word, state| word | state));
            });
            k.sync_cta();
        });
        k.finish()
    }
}

/// Where a block starts along an axis, and how much of it lies within the length.
fn extent<'k>(block: Val<'k, i32>, shift: Val<'k, i32>, length: Val<'k, i32>) -> (Val<'k, i32>, Val<'k, i32>) {
    let [start, end] = [block, block + 1].map(|block| (block.widen() << shift).min(length.widen()).narrow());
    (start, end - start)
}

impl fmt::Display for BlockMaskKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "block_mask{}", self.0)
    }
}
