//! The products. Each consumer has 64 of a task's rows, which are keys except in dQ.

use heedful_ptx::instruction::{WARPGROUP_WARPS, Warp};
use heedful_ptx::pipeline::{ParcelEnd, Reader, Tally};
use heedful_ptx::tile::{Accumulator, Adder, SharedTile, WARP_ROWS};
use heedful_ptx::{Kernel, Val};

use super::launch::Operands;
use super::task::{Gradient, Matrix, Score, Sum};
use super::{BLOCK, CONSUMERS, Pipelines, SQUARE};
use crate::kernels::backward::{BackwardJob, BackwardParams, BlockScores, QueryBlock};
use crate::kernels::sequences::Span;
use crate::kernels::strided::Place;

/// One warp of a consumer warpgroup.
pub(super) struct Consumer<'a, 'k> {
    k: &'k Kernel,
    params: &'a BackwardParams<'k>,
    operands: &'a Operands<'k>,
    group: Val<'k, i32>,
    /// Among the warps of both consumers.
    warp: Val<'k, i32>,
    stages: Reader<'k>,
    stats: ParcelEnd<'k>,
    /// Through which its scores leave.
    staging: SharedTile<'k>,
}

impl<'a, 'k> Consumer<'a, 'k> {
    pub(super) fn run(
        params: &'a BackwardParams<'k>,
        operands: &'a Operands<'k>,
        pipelines: Pipelines<'a, 'k>,
        staging: SharedTile<'k>,
        Warp { group, in_group }: Warp<'k>,
    ) {
        let (k, warp) = (group.kernel(), group * WARPGROUP_WARPS as i32 + in_group);
        let (stages, stats) = (pipelines.operands.reader(), pipelines.stats.end());
        let consumer = Self { k, params, operands, group, warp, stages, stats, staging: staging.nth(warp) };
        pipelines.tasks.follow(|task| {
            // A task may start no product.
            k.converge();
            task.visit(
                |score| consumer.score(task.span, score),
                |gradient, sum| consumer.sum(task.span, gradient, sum),
                |items| Tally(operands.own.tally).report(items),
            );
        });
    }

    fn score(&self, span: Span<'k>, Score { kv_head, head, key, query, slot, is_partial }: Score<'k>) {
        let (k, params, queries) = (self.k, self.params, self.params.tiles.queries);
        let (job, first_row) = (BackwardJob::at(params, span, kv_head, key), self.warp * WARP_ROWS as i32);
        let is_partial = params.visibility.skips().then_some(is_partial);
        let block = QueryBlock { head, query, record: slot, is_plain: false, is_partial };
        let (mut scores, mask) = (BlockScores::new(job, block, first_row), job.mask(first_row));
        let product = |gradient| {
            let mut product = Accumulator::zeros(k, queries);
            k.multiply_stages(&mut product, &self.stages, self.operands.depth(params, gradient), |stage| {
                (
                    stage.columns(self.group, SQUARE).into(),
                    self.shared_operand(stage, queries).stacked().transposed().into(),
                )
            });
            product
        };
        let send = |matrix: Matrix, scores: &Accumulator<'k>| {
            let (to, part) = (self.operands.own.new_scores, (query & (BLOCK as i32 - 1)) >> queries.ilog2() as i32);
            self.staging.send(
                &scores.pack(params.tiles.dtypes.q),
                to.map,
                &to.corner([matrix.of(slot), first_row, part], None),
            );
        };
        // P = exp(K·Qᵀ − LSE)
        let (mut p, stats) = (product(Gradient::Keys), self.stats.open());
        scores.recompute_p(&mut p, None, stats.start, &mask, None);
        scores.hide(&mut p, &mask);
        // It then leaves while dP is computed, unless dropout is still to clear some of it.
        if params.dropout.is_none() {
            send(Matrix::P, &p);
        }
        // dS = P ∘ (V·dOᵀ − delta)
        let mut ds = product(Gradient::Values);
        scores.compute_ds(&mut p, &mut ds, None, stats.start, || k.value(true));
        if params.dropout.is_some() {
            send(Matrix::P, &p);
        }
        send(Matrix::Ds, &ds);
        stats.release();
    }

    /// `dV += Pᵀ·dO`, `dK += dSᵀ·Q` or `dQ += dS·K`.
    fn sum(&self, span: Span<'k>, gradient: Gradient, sum: Sum<'k>) {
        let (k, params, slice) = (self.k, self.params, gradient.slice(self.params.tiles));
        let own = (self.warp * Adder::bytes(slice) as i32).widen();
        let waiting = |place| self.operands.sums(params.tiles, gradient, sum, place).offset(own);
        let mut sums = Accumulator::zeros(k, slice);
        k.if_(sum.from.ge(0).uniform(), || sums.load_raw(waiting(sum.from)));
        k.multiply_stages(&mut sums, &self.stages, sum.steps, |stage| {
            let scores = stage.columns(self.group, SQUARE);
            let left = if gradient == Gradient::Queries { scores.transposed().into() } else { scores.into() };
            (left, self.shared_operand(stage, slice).into())
        });
        k.if_(sum.to.ge(0).uniform(), || sums.store_raw(waiting(sum.to))).otherwise(|| {
            let (batch, first, length) = match gradient {
                Gradient::Queries => (span.batch, span.first_row, span.sequence.q_len),
                Gradient::Keys | Gradient::Values => (span.kv_batch, span.first_slot, span.sequence.kv_len),
            };
            let places = Accumulator::rows_of_thread(k).map(|row| {
                let row = self.warp * WARP_ROWS as i32 + row;
                Place { exists: row.lt(length - sum.row), index: [batch, first + sum.row + row, sum.head] }
            });
            let gain = params.dropout.map(|dropout| dropout.gain);
            if let Some(factor) = if gradient == Gradient::Values { gain } else { Some(params.common.scale) } {
                sums.scale_rows([factor; 2]);
            }
            self.operands.gradient(params, gradient).store(params.tiles.dtypes.q, &sums, places, sum.column);
        });
    }

    fn shared_operand(&self, stage: SharedTile<'k>, columns: u32) -> SharedTile<'k> {
        stage.columns(self.k.value(CONSUMERS as i32), columns)
    }
}
