//! The warp that draws items of work, tells the consumers their tasks, and loads the operands.
//!
//! The items of a call are numbered in one list: a patch's scores, its gradients, the next patch's scores, and so on.
//! CTAs wait for each other only before the gradients. Those are long tasks, whose ends the next scores even out.

use heedful_ptx::instruction::WARP_THREADS;
use heedful_ptx::pipeline::{ParcelEnd, Tally, Writer};
use heedful_ptx::tile::Adder;
use heedful_ptx::{Kernel, Val, Var};

use super::launch::Operands;
use super::patches::{Extent, Patch, Turn};
use super::task::{Gradient, Score, Sum, Task};
use super::{BLOCK, CONSUMER_WARPS, CONSUMERS, Pipelines, SQUARE};
use crate::kernels::backward::BackwardParams;
use crate::kernels::integer::Integer;
use crate::kernels::persistent::maps::{Bound, HeadMapInKernel};
use crate::kernels::sequences::Span;
use crate::kernels::visibility::{ScoreRegion, WINDOW, Window};

const BLOCK_LOG2: i32 = BLOCK.ilog2() as i32;
const LINE_BYTES: u32 = 128;

pub(super) struct Producer<'a, 'b, 'k> {
    k: &'k Kernel,
    params: &'a BackwardParams<'k>,
    operands: &'a Operands<'k>,
    stages: Writer<'k>,
    stats: ParcelEnd<'k>,
    announce: &'b dyn Fn(Task<'a, 'k>),
    /// The number of the item that this CTA holds, and of the first that is still to be served.
    drawn: Var<'k, i64>,
    served: Var<'k, i64>,
    /// The items that it has taken since it last reported.
    taken: Var<'k, i32>,
}

impl<'a, 'k> Producer<'a, '_, 'k> {
    pub(super) fn run(
        k: &'k Kernel,
        params: &'a BackwardParams<'k>,
        operands: &'a Operands<'k>,
        pipelines: Pipelines<'a, 'k>,
    ) {
        pipelines.tasks.lead_with(k.value(true), |announce| {
            let producer = Producer {
                k,
                params,
                operands,
                stages: pipelines.operands.writer(),
                stats: pipelines.stats.end(),
                announce,
                drawn: k.var(Tally(operands.own.tally).draw()),
                served: k.var(0i64),
                taken: k.var(0),
            };
            operands.own.patches.for_each(&params.batch, |patch| {
                producer.serve_scores(patch);
                producer.wait_for_all();
                Gradient::ALL.into_iter().for_each(|gradient| producer.serve_sums(patch, gradient));
            });
        });
    }

    /// Runs `body` on those of the next items that this CTA draws. They have these `axes`, of which the last is fastest.
    fn serve(&self, axes: [Val<'k, i32>; 4], body: impl FnOnce([Val<'k, i32>; 4])) {
        let (first, [units, members, rows, columns]) = (self.served.get(), axes);
        let end = first + (units * members * rows * columns).widen();
        self.k.while_(
            || self.drawn.get().lt(end).uniform(),
            || {
                let (rest, column) = (self.drawn.get() - first).narrow().div_rem(columns);
                let (rest, row) = rest.div_rem(rows);
                let (unit, member) = rest.div_rem(members);
                body([unit, member, row, column]);
                self.taken.set(self.taken.get() + 1);
                // Drawn as late as the loads allow, so that it goes to the CTA that will be free first.
                self.drawn.set(Tally(self.operands.own.tally).draw());
            },
        );
        self.served.set(end);
    }

    /// Waits until the whole grid has finished the items that have been served.
    fn wait_for_all(&self) {
        self.k.if_(self.taken.get().gt(0).uniform(), || (self.announce)(Task::report(self.params, self.taken.get())));
        self.taken.set(0);
        Tally(self.operands.own.tally).wait_for(self.served.get() * i64::from(CONSUMER_WARPS));
    }

    /// The sequence, the KV head and the first head that a patch has of one of its units.
    fn unit(&self, patch: &Patch<'k>, unit: Val<'k, i32>) -> (Span<'k>, Val<'k, i32>, Val<'k, i32>) {
        let patches = &self.operands.own.patches;
        let (sequence, kv_head) = patches.unit(patch.units.first + unit);
        (self.params.batch.nth_or_unclaimed(sequence), kv_head, kv_head * patches.group_size + patch.members.first)
    }

    /// The blocks that have scores, of which each lane names one as `[block, tile]`, if it `is_wanted`.
    fn look(&self, span: Span<'k>, head: Val<'k, i32>, at: [Val<'k, i32>; 2], is_wanted: Val<'k, bool>) -> Window<'k> {
        let (k, sequence, window) = (self.k, span.sequence, Window::new(self.k));
        let lengths = [sequence.q_len, sequence.kv_len];
        let last = lengths.map(|length| (length - 1) >> BLOCK_LOG2);
        let [queries, keys] = [0, 1].map(|side| {
            let first = at[side].min(last[side]) << BLOCK_LOG2;
            first..first + (lengths[side] - first).min(BLOCK as i32)
        });
        let is_in_band =
            sequence.keys(queries.start).start.lt(keys.end) & keys.start.lt(sequence.keys(queries.end - 1).end);
        let exists = is_wanted & at[0].le(last[0]) & at[1].le(last[1]) & is_in_band;
        window.shown.set(exists.in_which_lanes());
        if self.params.visibility.skips() {
            let region = ScoreRegion { span, heads: head..head + 1, queries, keys };
            k.if_(window.shows_some().uniform(), || window.gather(exists, self.params.visibility.look(&region)));
        }
        window
    }

    fn serve_scores(&self, patch: &Patch<'k>) {
        let (k, each) = (self.k, self.operands.own.tiles_per_item);
        let axes = [patch.units.count, patch.members.count, patch.blocks.count, (patch.reach + each - 1) / each];
        self.serve(axes, |[unit, member, block, item]| {
            let ((span, kv_head, first_head), rank) = (self.unit(patch, unit), Window::rank_of_lane(k));
            let (head, own_block) = (first_head + member, patch.blocks.first + block);
            let query = own_block << BLOCK_LOG2;
            let first_tile = (span.sequence.keys(query).start >> BLOCK_LOG2).max(patch.tiles.first) + item * each;
            let is_wanted = rank.lt(each) & (first_tile + rank).lt(patch.tiles.end());
            let window = self.look(span, head, [own_block, first_tile + rank], is_wanted);
            k.while_(
                || window.shows_some().uniform(),
                || {
                    let (rank, is_partial) = window.take();
                    let (tile, queries) = (first_tile + rank, (span.sequence.q_len - query).min(BLOCK as i32));
                    let slot = patch.slot([unit, member, block, tile - patch.tiles.first]);
                    Extent { first: query, count: queries }.for_each_part(
                        k.value(self.params.tiles.queries as i32),
                        |part| {
                            let (key, query) = (tile << BLOCK_LOG2, part.first);
                            self.load_score(span, Score { kv_head, head, key, query, slot, is_partial });
                        },
                    );
                },
            );
        });
    }

    fn load_score(&self, span: Span<'k>, score @ Score { kv_head, head, key, query, .. }: Score<'k>) {
        let (k, params, Operands { own, cache }) = (self.k, self.params, self.operands);
        (self.announce)(Task::score(params, span, score));
        let halves = |rows: u32| (0..rows as i32).step_by(SQUARE as usize);
        let load = |gradient, left, right: &HeadMapInKernel<'k>| {
            let keys = Vec::from_iter(halves(BLOCK).map(|half| cache.panels(left, span, kv_head, key + half, SQUARE)));
            let queries =
                Vec::from_iter(halves(params.tiles.queries).map(|half| self.corner(right, span, head, query + half)));
            k.for_(k.value(0)..self.operands.depth(params, gradient) * SQUARE as i32, SQUARE as i32, |column| {
                let stage = self.stages.next().in_panels(BLOCK + params.tiles.queries);
                (0..).zip(&keys).for_each(|(panel, load)| load(stage.part(panel, SQUARE), column));
                for (panel, corner) in (CONSUMERS..).zip(&queries) {
                    stage.part(panel, SQUARE).load(column, right.map, corner);
                }
            });
        };
        load(Gradient::Keys, &own.k, &own.q);
        // By now the consumers are done with those of the task before.
        let (dq_accum, size) = (params.common.dq_accum, params.tiles.queries);
        let record = dq_accum.record(span.batch, head, params.batch.first_tile(&span, size) + query / size as i32);
        self.stats.load(dq_accum.stats(params.tiles, record));
        load(Gradient::Values, &own.v, &own.dout);
    }

    /// Where a square of Q or dO starts.
    fn corner(
        &self,
        of: &HeadMapInKernel<'k>,
        span: Span<'k>,
        head: Val<'k, i32>,
        query: Val<'k, i32>,
    ) -> [Val<'k, i32>; 3] {
        let bound = Bound { rows: self.k.value(SQUARE as i32), wanted: span.sequence.q_len - query };
        of.corner([span.batch, span.first_row + query, head], self.params.batch.is_ragged().then_some(bound))
    }

    fn serve_sums(&self, patch: &Patch<'k>, gradient: Gradient) {
        let (k, params, own) = (self.k, self.params, &self.operands.own);
        let (slice, is_of_queries) = (gradient.slice(params.tiles) as i32, gradient == Gradient::Queries);
        let slices = (self.operands.gradient(params, gradient).columns + (slice - 1)) / slice;
        let (members, rows) =
            if is_of_queries { (patch.members.count, patch.blocks) } else { (k.value(1), patch.tiles) };
        self.serve([patch.units.count, members, rows.count, slices], |[unit, member, rank, nth_slice]| {
            let (span, kv_head, first_head) = self.unit(patch, unit);
            // Under a causal mask the last queries, and the first keys, have most to do.
            let row = if is_of_queries { rows.count - 1 - rank } else { rank };
            let line = Line { gradient, span, kv_head, first_head, unit, member, row };
            let (head, length, Turn { is_first, is_last }, place) = if is_of_queries {
                let (block, head) = (rows.first + row, unit * own.patches.group_size + patch.members.first + member);
                (
                    first_head + member,
                    span.sequence.q_len,
                    patch.turn_of_queries(block),
                    head * patch.all_blocks + block,
                )
            } else {
                (kv_head, span.sequence.kv_len, patch.turn_of_keys, unit * rows.count + row)
            };
            let steps = k.var(0);
            self.for_each_window(patch, line, |_, _, window, are_whole| {
                steps
                    .set(steps.get() + window.shown.get().count_ones() + (window.shown.get() & are_whole).count_ones());
            });
            let sum = Sum {
                head,
                row: (rows.first + row) << BLOCK_LOG2,
                column: nth_slice * slice,
                steps: steps.get(),
                from: is_first.select(-1, place),
                to: is_last.select(-1, place),
            };
            k.if_((sum.row.lt(length) & (sum.steps.gt(0) | is_first | is_last)).uniform(), || {
                (self.announce)(Task::sum(params, span, gradient, sum));
                k.if_((!is_first).uniform(), || self.prefetch_sums(gradient, sum));
                self.load_terms(patch, line, sum.column);
            });
        });
    }

    /// The consumers need them first, and can start no product while they wait.
    fn prefetch_sums(&self, gradient: Gradient, sum: Sum<'k>) {
        let (k, tiles) = (self.k, self.params.tiles);
        let own = self.operands.sums(tiles, gradient, sum, sum.from).offset((k.lane() * LINE_BYTES as i32).widen());
        let bytes = CONSUMER_WARPS * Adder::bytes(gradient.slice(tiles));
        k.for_rolled(bytes as i32, (WARP_THREADS * LINE_BYTES) as i32, |at| {
            own.offset(at.widen()).prefetch_if(k.value(true))
        });
    }

    /// Runs `body` on each window of a line's blocks: with its member and its first block or tile, within the patch, and with
    /// a bit for each that has more than one square of them.
    fn for_each_window(
        &self,
        patch: &Patch<'k>,
        Line { gradient, span, first_head, member, row, .. }: Line<'k>,
        body: impl FnOnce(Val<'k, i32>, Val<'k, i32>, &Window<'k>, Val<'k, u32>),
    ) {
        let (k, is_of_queries) = (self.k, gradient == Gradient::Queries);
        let (members, along, length) = match is_of_queries {
            true => (member..member + 1, patch.tiles, span.sequence.kv_len),
            false => (member..patch.members.count, patch.blocks, span.sequence.q_len),
        };
        k.for_(members, 1, |member| {
            along.for_each_part(k.value(WINDOW), |part| {
                let rank = Window::rank_of_lane(k);
                let own = part.first + rank;
                let at = if is_of_queries { [patch.blocks.first + row, own] } else { [own, patch.tiles.first + row] };
                let window = self.look(span, first_head + member, at, rank.lt(part.count));
                body(member, part.first - along.first, &window, has_second_square(length, own).in_which_lanes());
            });
        });
    }

    /// Loads the steps of a sum: for each square of keys or queries, the scores and the slice from `column` on.
    fn load_terms(&self, patch: &Patch<'k>, line: Line<'k>, column: Val<'k, i32>) {
        let (k, Operands { own, cache }, Line { gradient, span, unit, row, .. }) = (self.k, self.operands, line);
        let (slice, zero) = (gradient.slice(self.params.tiles), k.value(0));
        self.for_each_window(patch, line, |member, first, window, are_whole| {
            let load_block = || {
                let rank = window.take().0;
                let [block, tile] =
                    if gradient == Gradient::Queries { [row, first + rank] } else { [first + rank, row] };
                let matrix = gradient.factor().of(patch.slot([unit, member, block, tile]));
                let (block, tile) = (patch.blocks.first + block, patch.tiles.first + tile);
                k.for_(zero..(are_whole << rank).cast::<i32>().lt(0).select(2, 1), 1, |half| {
                    let (stage, down) = (self.stages.next().in_panels(BLOCK + slice), half * SQUARE as i32);
                    let squares = if gradient == Gradient::Queries {
                        let keys = cache.panels(&own.k, span, line.kv_head, (tile << BLOCK_LOG2) + down, SQUARE);
                        keys(stage.part(CONSUMERS, slice), column);
                        // Nobody has written the scores of queries that do not exist, so others stand in.
                        [[down, zero], [down, has_second_square(span.sequence.q_len, block).select(1, 0)]]
                    } else {
                        let from = if gradient == Gradient::Keys { &own.q } else { &own.dout };
                        let corner = self.corner(from, span, line.first_head + member, (block << BLOCK_LOG2) + down);
                        stage.part(CONSUMERS, slice).load(column, from.map, &corner);
                        [[zero, half], [k.value(SQUARE as i32), half]]
                    };
                    for (panel, [key, half]) in (0..).zip(squares) {
                        stage.part(panel, SQUARE).load(
                            zero,
                            own.scores.map,
                            &own.scores.corner([matrix, key, half], None),
                        );
                    }
                });
            };
            k.while_(|| window.shows_some().uniform(), load_block);
        });
    }
}

/// The blocks of a patch that one sum takes: those of a tile of keys in all members, or those of a block of queries in one.
#[derive(Clone, Copy)]
struct Line<'k> {
    gradient: Gradient,
    span: Span<'k>,
    kv_head: Val<'k, i32>,
    first_head: Val<'k, i32>,
    /// These are counted within the patch.
    unit: Val<'k, i32>,
    member: Val<'k, i32>,
    row: Val<'k, i32>,
}

fn has_second_square<'k>(length: Val<'k, i32>, block: Val<'k, i32>) -> Val<'k, bool> {
    (length - (block << BLOCK_LOG2)).gt(SQUARE as i32)
}
