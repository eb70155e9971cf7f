//! The work on one tile of keys, of which each warp has 16.

use heedful_ptx::Val;
use heedful_ptx::instruction::{Global, Shared, WARP_THREADS};
use heedful_ptx::tile::{Accumulator, Adder, FetchedTile, WARP_ROWS, panel_columns};

use super::scratch::{BLOCKS, Gradient, OwnScratch};
use super::stream::Operand::{Plain, Transposed};
use super::stream::{Product, Steps, Stream};
use crate::kernels::ampere::fetch_stats;
use crate::kernels::backward::{BackwardJob, BlockScores, QueryBlock};
use crate::kernels::fetch::Inputs;
use crate::kernels::sequences::KeyRun;
use crate::kernels::strided::RowsInKernel;

/// The channels of dQ in one step.
const DQ_COLUMNS: u32 = 64;

/// What stays the same for all of a CTA's tiles.
pub(super) struct Cta<'k> {
    pub inputs: Inputs<'k>,
    pub dout: RowsInKernel<'k>,
    pub stream: Stream<'k>,
    /// A block's dS, a row for each key.
    pub ds: FetchedTile<'k>,
    pub stats: Val<'k, Shared>,
    pub scratch: OwnScratch<'k>,
}

impl<'k> Cta<'k> {
    pub(super) fn run(&self, job: BackwardJob<'_, 'k>) {
        let (k, stats, tiles) = (job.key.kernel(), self.stats, job.params.tiles);
        let (first_row, waiting, has_sums) = (k.warp_index() * WARP_ROWS as i32, k.var(0), k.var(false));
        job.for_each_block(job.scan().as_deref(), |block| {
            k.if_(waiting.get().eq(BLOCKS).uniform(), || {
                self.multiply_out(job, waiting.get(), has_sums.get(), |gradient, column, sums| {
                    sums.store_raw(self.scratch.sums(gradient, column));
                });
                waiting.set(0);
                has_sums.set(true);
            });
            let [mut p, mut ds] = self.score(job, block, first_row);
            let keys = self.start_keys(job);
            let (mut scores, mask) =
                (BlockScores::new(job, block, first_row), job.mask(k.warp_index() * WARP_ROWS as i32));
            // P = exp(S − LSE), and dS = P ∘ (dP − delta)
            scores.recompute_p(&mut p, None, stats, &mask, None);
            scores.hide(&mut p, &mask);
            scores.compute_ds(&mut p, &mut ds, None, stats, || k.value(true));
            self.ds.write(first_row, &ds);
            self.scratch.note(waiting.get(), block);
            self.scratch.write(waiting.get(), Gradient::Keys, first_row, &ds);
            self.scratch.write(waiting.get(), Gradient::Values, first_row, &p);
            waiting.set(waiting.get() + 1);
            let accumulator = job.params.common.dq_accum.tile(tiles, block.record);
            match job.ticket(block, k.warp_index()) {
                Some(ticket) => ticket.in_turn(|| self.add_dq(job, &keys, accumulator)),
                None => self.add_dq(job, &keys, accumulator),
            }
        });
        self.multiply_out(job, waiting.get(), has_sums.get(), |gradient, column, sums| match gradient {
            Gradient::Keys => job.store_dk(first_row, column, sums),
            Gradient::Values => job.store_dv(first_row, column, sums),
        });
    }

    /// `Sᵀ = K·Qᵀ` and `dPᵀ = V·dOᵀ`. It also fetches the block's statistics.
    fn score(&self, job: BackwardJob<'_, 'k>, block: QueryBlock<'k>, first_row: Val<'k, i32>) -> [Accumulator<'k>; 2] {
        let (k, Self { inputs, .. }, BackwardJob { params, span, .. }) = (first_row.kernel(), self, job);
        let (dtype, keys, queries) = (params.tiles.dtypes.q, params.keys, params.tiles.queries);
        let (depth, zero) = (panel_columns(dtype), k.value(0));
        let shapes = [keys, queries, keys, queries].map(|rows| [rows, depth]);
        let [q_rows, dout] =
            [inputs.q, self.dout].map(|it| it.starting_at([span.batch, span.first_row + block.query, block.head]));
        let [k_rows, v_rows] = [inputs.k, inputs.v].map(|rows| self.panels_of(job, rows));
        let steps = self.stream.start(shapes, k.value((params.tiles.width / depth) as i32), |step, tiles| {
            let (column, count) = (step * depth as i32, span.sequence.q_len - block.query);
            k_rows(tiles[0], column);
            q_rows.after(dtype, column).fetch(tiles[1], [zero; 3], count);
            v_rows(tiles[2], column);
            dout.after(dtype, column).fetch(tiles[3], [zero; 3], count);
            k.if_(step.eq(0).uniform(), || fetch_stats(k, params, block, self.stats));
        });
        let [mut s, mut dp] = [(); 2].map(|()| Accumulator::zeros(k, queries));
        steps.for_each(|_, [keys, queries, values, douts]| {
            let product =
                |acc, left, right| Product { acc, left: Plain(left, first_row), right: Transposed(right, zero), depth };
            steps.multiply([product(&mut s, keys, queries), product(&mut dp, values, douts)]);
        });
        [s, dp]
    }

    /// Starts to fetch K again, for dQ.
    fn start_keys<'a>(&'a self, job: BackwardJob<'a, 'k>) -> Steps<'a, 'k, 1> {
        let (k, tiles, columns) = (job.key.kernel(), job.params.tiles, DQ_COLUMNS);
        let count = k.value(tiles.width.div_ceil(columns) as i32);
        let keys = self.panels_of(job, self.inputs.k);
        self.stream.start([[job.params.keys, columns]], count, move |step, [tile]| keys(tile, step * columns as i32))
    }

    /// What starts to fill a tile with the job's `rows`, of K or V, from a column on.
    fn panels_of(
        &self,
        job: BackwardJob<'_, 'k>,
        rows: RowsInKernel<'k>,
    ) -> impl Fn(FetchedTile<'k>, Val<'k, i32>) + use<'k> {
        let (inputs, dtype, kv_head, BackwardJob { span, key, .. }) =
            (self.inputs, job.params.tiles.dtypes.k, job.kv_head(), job);
        let run = KeyRun::unpaged(&span, key);
        let unpaged = rows.starting_at([run.batch, run.row, kv_head]);
        move |tile, column| {
            let k = column.kernel();
            let in_a_row = || unpaged.after(dtype, column).fetch(tile, [k.value(0); 3], run.keys);
            let Some(pages) = inputs.pages else { return in_a_row() };
            let in_pages = || inputs.fetch(rows.after(dtype, column), tile, &span, kv_head, key);
            k.if_(pages.is_given().uniform(), in_pages).otherwise(in_a_row);
        }
    }

    /// `dQ += dS·K`, into the block's `accumulator`.
    fn add_dq(&self, job: BackwardJob<'_, 'k>, keys: &Steps<'_, 'k, 1>, accumulator: Val<'k, Global>) {
        let (k, tiles) = (job.key.kernel(), job.params.tiles);
        let strips = tiles.queries / WARP_ROWS;
        let columns = DQ_COLUMNS * strips / (k.threads() / WARP_THREADS);
        let (strip, first_column) =
            (k.warp_index() & (strips as i32 - 1), (k.warp_index() >> strips.ilog2() as i32) * columns as i32);
        keys.for_each(|step, [tile]| {
            let (mut dq, left) = (Accumulator::zeros(k, columns), Transposed(self.ds, strip * WARP_ROWS as i32));
            keys.multiply([Product { acc: &mut dq, left, right: Plain(tile, first_column), depth: job.params.keys }]);
            let column = step * DQ_COLUMNS as i32 + first_column;
            let own = accumulator.offset(((strip * tiles.width as i32 + column) * Adder::bytes(1) as i32).widen());
            dq.add_atomically(own);
        });
    }

    /// `dK += dSᵀ·Q` and `dV += Pᵀ·dO` for the blocks that are `waiting`. It gives `finish` each slice of channels.
    fn multiply_out(
        &self,
        job: BackwardJob<'_, 'k>,
        waiting: Val<'k, i32>,
        has_sums: Val<'k, bool>,
        finish: impl Fn(Gradient, Val<'k, i32>, &mut Accumulator<'k>),
    ) {
        let (k, BackwardJob { params, span, .. }) = (waiting.kernel(), job);
        let (tiles, first_row) = (params.tiles, k.warp_index() * WARP_ROWS as i32);
        let depth = panel_columns(tiles.dtypes.q);
        let (per_block, widest) = ((tiles.queries / depth) as i32, 384 / tiles.dtypes.q.bytes() / 64 * 64);
        for (gradient, rows, width) in
            [(Gradient::Keys, self.inputs.q, tiles.width), (Gradient::Values, self.dout, tiles.v_width)]
        {
            let slice =
                (64..=widest).rev().step_by(64).find(|&it| width.is_multiple_of(it)).expect("widths are in panels");
            k.for_rolled(width as i32, slice as i32, |column| {
                let (shapes, rows) = ([[params.keys, depth], [depth, slice]], rows.after(tiles.dtypes.q, column));
                let steps = self.stream.start(shapes, waiting * per_block, |step, [scores, queries]| {
                    let (nth, panel) = (step >> per_block.ilog2() as i32, step & (per_block - 1));
                    let ([head, first], query) = (self.scratch.block(nth), panel * depth as i32);
                    self.scratch.fetch(scores, nth, gradient, query);
                    rows.fetch(
                        queries,
                        [span.batch, span.first_row + first + query, head],
                        span.sequence.q_len - first - query,
                    );
                });
                let mut sums = Accumulator::zeros(k, slice);
                k.if_(has_sums.uniform(), || sums.load_raw(self.scratch.sums(gradient, column)));
                steps.for_each(|_, [scores, queries]| {
                    let (left, right) = (Plain(scores, first_row), Plain(queries, k.value(0)));
                    steps.multiply([Product { acc: &mut sums, left, right, depth }]);
                });
                finish(gradient, column, &mut sums);
            });
        }
    }
}
