//! The main loop.
//!
//! A step makes `S = Q·Kᵀ`, turns it into [weights](super::weights), makes their `P·V`, and adds that to the
//! [totals](super::totals). A warpgroup does one after another: `P·V` takes the registers of S, and the other warpgroups
//! fill its waits.

use std::collections::VecDeque;
use std::ops::Range;

use heedful_ptx::instruction::{WARPGROUP_WARPS, Warp};
use heedful_ptx::pipeline::{Lease, PingPong, Reader, Ring};
use heedful_ptx::tile::{Accumulator, PerRow, WARP_ROWS};
use heedful_ptx::{Kernel, Val};

use super::prepare::Quantised;
use super::totals::Totals;
use super::weights::{Factor, HIDDEN_INTEGER, LEAST_FACTOR, Weights};
use super::{Forward, ROWS_OF_ONES};
use crate::kernels::forward::{Epilogue, ForwardJob, KeyBlock, PendingOptions, Scorer};
use crate::kernels::hopper::writer::OutputWriter;
use crate::kernels::persistent::producer::Pipelines;
use crate::kernels::visibility::WindowQueue;

/// Where the factors come from that make scores exponents of 2.
#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "there is one for each kernel that is printed")]
pub(super) enum Source<'k> {
    /// With the softmax's own, which the tensors' scales multiply.
    Fp8 {
        factor: Val<'k, f32>,
    },
    Quantised(Quantised<'k>),
}

/// One warp of a consumer warpgroup: what stays the same for all its tiles.
pub(super) struct Consumer<'a, 'k> {
    k: &'k Kernel,
    kernel: &'a Forward,
    source: Source<'k>,
    queries: Reader<'k>,
    keys: Reader<'k>,
    values: Reader<'k>,
    ping_pong: PingPong<'k>,
    epilogue: Epilogue<'k>,
    writer: OutputWriter<'k>,
}

/// What stays the same for all the blocks of one tile.
struct TileState<'a, 'k> {
    job: ForwardJob<'a, 'k>,
    scorer: Scorer<'a, 'k>,
    q: Lease<'k>,
    opening_key: Val<'k, i32>,
}

/// A block whose S is done.
struct Scores<'a, 'k> {
    s: Accumulator<'k>,
    options: PendingOptions<'a, 'k>,
    may_hide: Val<'k, bool>,
    values: Lease<'k>,
}

impl<'a, 'k> Consumer<'a, 'k> {
    /// `values` is the ring of Vᵀ.
    pub(super) fn new(
        kernel: &'a Forward,
        source: Source<'k>,
        (pipelines, values): (Pipelines<'_, 'k>, Ring<'k>),
        writer: OutputWriter<'k>,
        warp: Warp<'k>,
    ) -> Self {
        let (k, tiling) = (warp.group.kernel(), kernel.tiling);
        let warp_in_tile = warp.group * WARPGROUP_WARPS as i32 + warp.in_group;
        Self {
            k,
            kernel,
            source,
            epilogue: Epilogue { first_row: warp_in_tile * WARP_ROWS as i32, first_column: k.value(0) },
            queries: pipelines.queries.dealt_reader(warp.group, tiling.consumers),
            keys: pipelines.keys.reader(),
            values: values.reader(),
            ping_pong: PingPong::new(k, warp.group, if tiling.ping_pong { tiling.consumers } else { 1 }),
            writer: writer.nth(warp_in_tile),
        }
    }

    pub(super) fn run(self, Pipelines { jobs, windows, .. }: Pipelines<'a, 'k>) {
        let (windows, first_row) = (windows.map(WindowQueue::receiver), self.epilogue.first_row);
        let totals = &mut Totals::new(self.k, self.kernel.v_width);
        jobs.follow(|job| {
            let blocks = job.blocks(windows.as_deref());
            let wait_for_tile = || {
                let scorer = Scorer::new(job, first_row);
                TileState { job, scorer, q: self.queries.next(), opening_key: blocks.opening_key }
            };
            let shifts = match self.source {
                Source::Fp8 { factor } => {
                    let factor = Factor::new(factor * job.scales().expect("FP8 tensors have scales").products);
                    let tile = &wait_for_tile();
                    blocks.for_each(|block| self.step_of_floats(tile, block, factor, totals));
                    None
                }
                Source::Quantised(inputs) => {
                    let (factors, tile) = (inputs.row_factors(&job, first_row), &wait_for_tile());
                    blocks.for_each(|block| self.step_of_integers(tile, block, (inputs, factors), totals));
                    Some(inputs.row_shifts(&job, first_row))
                }
            };
            let normalisers = self.epilogue.write_lse(&job, totals.finish(shifts));
            self.writer.write(self.epilogue, &job, &mut totals.o, normalisers);
        });
        self.ping_pong.finish();
        self.writer.finish();
    }

    fn step_of_floats(
        &self,
        tile: &TileState<'a, 'k>,
        block: KeyBlock<'k>,
        factor: Factor<'k>,
        totals: &mut Totals<'k>,
    ) {
        let (k, tiling) = (self.k, self.kernel.tiling);
        let (Scores { mut s, options, may_hide, values }, mut weights) =
            (self.scores(tile, block), Weights::unset(k, tiling));
        let invariant = self.kernel.features.invariant;
        k.block(|done| {
            // A whole warp decides which blocks need care, so in an invariant kernel all get it.
            if !invariant {
                k.block(|with_care| {
                    // With a tile's first block among these, short rows have no weight read off.
                    with_care.take_if((may_hide | factor.is_negative | block.key.eq(tile.opening_key)).uniform());
                    weights.of_moderate_floats(&s, factor, with_care);
                    done.take(k);
                });
            }
            k.if_(factor.is_negative.uniform(), || s.update(|_, score| -score));
            tile.scorer.hide(&mut s, options, f32::NEG_INFINITY);
            weights.of_any_floats(&s, factor, invariant);
        });
        self.add_values(tile, (&weights, values), None, totals);
    }

    /// Each row has a factor, which the scale of the block's K multiplies.
    fn step_of_integers(
        &self,
        tile: &TileState<'a, 'k>,
        block: KeyBlock<'k>,
        (inputs, factors): (Quantised<'k>, PerRow<Val<'k, f32>>),
        totals: &mut Totals<'k>,
    ) {
        let (k, scales) = (self.k, inputs.block_scales(&tile.job, block.key));
        let Scores { mut s, options, may_hide, values } = self.scores(tile, block);
        let ([k_scale, v_scale], mut weights) = (scales.unpack(), Weights::unset(k, self.kernel.tiling));
        let factors = factors.map(|factor| factor.mul_add(k_scale, LEAST_FACTOR));
        k.if_((!may_hide).uniform(), || weights.of_visible_integers(&s, factors)).otherwise(|| {
            tile.scorer.hide(&mut s, options, HIDDEN_INTEGER);
            weights.of_any_integers(&s, factors);
        });
        self.add_values(tile, (&weights, values), Some(v_scale), totals);
    }

    /// `S = Q·Kᵀ`. The tile's last releases Q.
    fn scores(&self, tile: &TileState<'a, 'k>, block: KeyBlock<'k>) -> Scores<'a, 'k> {
        let (k, options) = (self.k, tile.scorer.start(block.key, block.is_partial));
        let keys = self.keys.next().transposed();
        let (values, s) = if self.kernel.quantises() {
            let s = k.multiply_integers(tile.q.tile(), keys);
            (self.values.next(), s.wait_for_bits())
        } else {
            let s = k.multiply(tile.q.tile(), keys);
            (self.values.next(), s.wait())
        };
        tile.q.release_if(block.next.lt(tile.job.tile.first_key));
        Scores { s, may_hide: tile.scorer.may_hide(&options), options, values }
    }

    /// `O += P·V`, in parts that each start from zero. One is added while the next runs.
    fn add_values(
        &self,
        tile: &TileState<'a, 'k>,
        (weights, values): (&Weights<'k>, Lease<'k>),
        v_scale: Option<Val<'k, f32>>,
        totals: &mut Totals<'k>,
    ) {
        let (k, parts, at_once) = (self.k, self.parts(), self.kernel.tiling.parts_at_once as usize);
        let (units, never) = (weights.units(), tile.job.params.common.queue.tiles.lt(0));
        let start = |nth: usize, spent: Option<Accumulator<'k>>| {
            let (first, width) = (parts[nth].start, parts[nth].len() as u32);
            let channels = values.tile().rows(k.value(first as i32), width).transposed();
            let product = match spent.filter(|spent| spent.columns() == width) {
                Some(spent) => k.multiply_over((spent, never), &weights.p, channels),
                None => k.multiply(&weights.p, channels),
            };
            if nth + 1 == parts.len() {
                self.ping_pong.pass();
            }
            product
        };
        self.ping_pong.take();
        let mut running: VecDeque<_> = (0..at_once).map(|nth| start(nth, None)).collect();
        running[0].amend_if(totals.is_outgrown(units), |_| totals.rescale(units));
        let (gains, mut added) = (totals.gains(units), 0);
        for (nth, part) in parts.iter().enumerate() {
            let sums = running.pop_front().expect("it was started").wait();
            if nth + 1 == parts.len() {
                values.release_if(k.value(true));
            }
            totals.add(&sums, added..part.end, gains, v_scale);
            added = part.end;
            running.extend((nth + at_once < parts.len()).then(|| start(nth + at_once, Some(sums))));
        }
    }

    /// The rows of Vᵀ that each part takes. The last may repeat some, so that it is as wide as one before it.
    fn parts(&self) -> Vec<Range<u32>> {
        let (rows, mut end) = (self.kernel.v_width + ROWS_OF_ONES, 0);
        let next = |width: u32| {
            (end < rows).then(|| {
                end = rows.min(end + width);
                end - width..end
            })
        };
        self.kernel.tiling.parts.into_iter().cycle().map_while(next).collect()
    }
}
