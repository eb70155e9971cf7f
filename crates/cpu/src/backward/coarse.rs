//! Finding the maximum and the sum of [coarse](heedful_core::coarse) rows again, in a pass that repeats two products.

use std::sync::{Mutex, PoisonError};

use bytemuck::Pod;
use heedful_core::coarse;
use heedful_core::{Extra, Result};

use super::BackwardParams;
use super::job::Job;
use super::operands::Operands;
use super::preprocess::RowStats;
use super::streamed::SUMMED_KEYS;
use super::tile::Tile;
use super::worker::{self, Worker};
use crate::head::lse_index;
use crate::list::Lists;
use crate::meter::{Meter, Tally};
use crate::rows::RowIndex;
use crate::scratch::try_with_capacity;
use crate::simd::{Simd, keep_lanes, lanes};
use crate::softmax::{NO_SCORE, P_SCALE, Softmax, SoftmaxState};
use crate::threads::Threads;

/// How far sums of the same products in two orders may differ, as a part of `Σ abs(q) · max abs(k)`.
const REORDERING_ERROR: f32 = 2.0 * f32::EPSILON;

const LEAST_NORMALISER: f64 = 1.0 / (1 << 20) as f64;

/// A row's softmax over the keys so far. Each lane has keys of its own.
#[derive(Clone, Copy)]
struct LaneSoftmax<V> {
    max: V,
    sum: Compensated<V>,
    /// The sum of P·dP.
    p_dot_dp: Compensated<V>,
}

impl<V: Copy> LaneSoftmax<V> {
    #[inline(always)]
    fn blank<S: Simd<Vector = V>>(simd: S) -> Self {
        let zero = Compensated { sum: simd.zero(), lost: simd.zero() };
        Self { max: simd.splat(NO_SCORE), sum: zero, p_dot_dp: zero }
    }
}

/// Kahan's sum. Beside a dominant key, a plain one would lose the light keys, which are all that its dS consists of.
#[derive(Clone, Copy)]
struct Compensated<V> {
    sum: V,
    lost: V,
}

impl<V: Pod> Compensated<V> {
    /// The sum of the lanes, each times its factor.
    #[inline(always)]
    fn total<S: Simd<Vector = V>>(self, factors: V) -> f64 {
        let ([sum, lost, factors], mut quarters) = ([[self.sum], [self.lost], [factors]], [0.0; 4]);
        for lane in 0..S::LANES {
            let whole = f64::from(lanes(&sum)[lane]) + f64::from(lanes(&lost)[lane]);
            quarters[lane % 4] += whole * f64::from(lanes(&factors)[lane]);
        }
        quarters.iter().sum()
    }

    #[inline(always)]
    fn rescale_and_add<S: Simd<Vector = V>>(self, simd: S, rescale: V, term: V) -> Self {
        let (before, term) = (simd.mul(self.sum, rescale), simd.mul_add(self.lost, rescale, term));
        let sum = simd.add(before, term);
        Self { sum, lost: simd.sub(term, simd.sub(sum, before)) }
    }
}

/// The new [`RowStats`] of each coarse row, of which there are `count`, with its place in the LSE.
pub(super) fn refine<S: Simd>(
    params: &BackwardParams<'_, S>,
    count: usize,
    threads: Threads,
    meter: &Meter<'_>,
) -> Result<Vec<(usize, RowStats)>> {
    if params.plan.first_jobs().all(|job| params.refines_in_passing(&job)) && Lists::of(params.attention).is_none() {
        return Ok(Vec::new());
    }
    let found = Mutex::new(try_with_capacity("the rows with large scores", count)?);
    let blocks = |job: Job| (0..job.blocks.count()).map(move |block| (job.clone(), block));
    let tasks = Mutex::new(params.plan.jobs_by_rows().filter(|job| !params.refines_in_passing(job)).flat_map(blocks));
    let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = |worker: &mut Worker<'_, S>, tally: &mut Tally<'_, '_>| {
        let mut running = try_with_capacity("the sums of rows with large scores", params.plan.block_rows)?;
        while let Some((job, block)) = next() {
            let places = || job.head.locate(job.blocks.get(block));
            if !places().any(|at| params.is_coarse(at)) {
                continue;
            }
            let largest_key = sum_block(worker, &job, block, &mut running, tally)?;
            let queries = worker.block.q.vectors.chunks(worker.block.q.pitch);
            let mut found = found.lock().unwrap_or_else(PoisonError::into_inner);
            for ((at, running), q) in
                places().zip(running.drain(..)).zip(queries).filter(|&((at, _), _)| params.is_coarse(at))
            {
                let query_size = || lanes(q)[..params.problem().head_dim()].iter().map(|q| q.abs()).sum::<f32>();
                let slack = if largest_key > 0.0 { REORDERING_ERROR * query_size() * largest_key } else { 0.0 };
                found.push((lse_index(params.problem(), at), close(params, at, running, slack)));
            }
        }
        Ok(())
    };
    threads.run(params.plan.threads, &|| meter.watch(|tally| worker::with(params, |worker| work(worker, tally))));
    meter.status().map(|()| found.into_inner().unwrap_or_else(PoisonError::into_inner))
}

/// Likewise for the rows of a tile that has just scored all their keys.
pub(super) fn refine_in_passing<S: Simd>(tile: &mut Tile<'_, S>, operands: &mut Operands<'_, '_, '_, S>) {
    let (first, Operands { params, head, block, rows, panel, .. }) = (operands.first(), operands);
    let (places, width) = (head.locate(rows.clone()).zip(&mut block.stats[first..]), panel.width);
    for (row, (at, stats)) in places.enumerate().filter(|&(_, (at, _))| params.is_coarse(at)) {
        let [scores, dp] = [&mut *tile.p, &mut *tile.ds].map(|all| &mut all[row * width..][..width]);
        let running = params.simd.enter(
            #[inline(always)]
            || {
                let mut running = [LaneSoftmax::blank(params.simd)];
                add_panel(params.simd, params.scoring.softmax, &mut running, [scores, dp], panel.keys.len());
                running[0]
            },
        );
        *stats = close(params, at, running, 0.0);
    }
}

/// Takes a block's rows through all their keys. Returns the largest magnitude in those, scaled, if it is needed.
fn sum_block<S: Simd>(
    worker: &mut Worker<'_, S>,
    job: &Job,
    block: usize,
    running: &mut Vec<LaneSoftmax<S::Vector>>,
    tally: &mut Tally<'_, '_>,
) -> Result<f32> {
    let (params, rows, mut largest_key) = (worker.params, job.blocks.get(block), 0.0);
    let simd = params.simd;
    running.resize(rows.len(), LaneSoftmax::blank(simd));
    params.load_block(&job.head, rows.clone(), &mut worker.block);
    for keys in job.chunks_seen_by(block).map(|chunk| job.chunks.get(chunk)) {
        if worker.last_shown(job, &keys, block..block + 1).is_none() {
            continue;
        }
        worker.load_chunk(job, &keys);
        worker.for_tiles(&job.head, &keys, 0..0, |tile, operands| {
            let (own, panel) = (&mut running[operands.first()..][..operands.rows.len()], &operands.panel);
            simd.enter(
                #[inline(always)]
                || add_panel(simd, params.scoring.softmax, own, [tile.p, tile.ds], panel.keys.len()),
            );
            if !own.is_empty() && params.is_reordered(&job.head) {
                largest_key = params.largest_key(panel).max(largest_key);
            }
        });
        tally.add(job.pairs(&rows, &keys))?;
    }
    Ok(largest_key * params.scoring.product_factor)
}

#[inline(always)]
fn add_panel<S: Simd>(
    simd: S,
    softmax: Softmax,
    rows: &mut [LaneSoftmax<S::Vector>],
    [scores, dp]: [&mut [S::Vector]; 2],
    keys: usize,
) {
    let (width, part) = (keys.div_ceil(S::LANES), SUMMED_KEYS / S::LANES);
    for (index, row) in rows.iter_mut().enumerate() {
        let (scores, dp) = (&mut scores[index * width..][..width], &dp[index * width..][..width]);
        keep_lanes(simd, scores, 0..keys, f32::NEG_INFINITY);
        for (scores, dp) in scores.chunks(part).zip(dp.chunks(part)) {
            let mut max = row.max;
            for &score in scores {
                max = simd.max(max, score);
            }
            let rescale = softmax.rescale(simd, row.max, max);
            let (mut sum, mut p_dot_dp) = (simd.zero(), simd.zero());
            for (&score, &dp) in scores.iter().zip(dp) {
                let p = softmax.probability(simd, score, max);
                (sum, p_dot_dp) = (simd.add(sum, p), simd.mul_add(p, dp, p_dot_dp));
            }
            let sum = row.sum.rescale_and_add(simd, rescale, sum);
            *row = LaneSoftmax { max, sum, p_dot_dp: row.p_dot_dp.rescale_and_add(simd, rescale, p_dot_dp) };
        }
    }
}

/// The given LSE may be above the row's own by `slack`, beside its rounding, and the row still be whole.
fn close<S: Simd>(
    params: &BackwardParams<'_, S>,
    at @ [.., head]: RowIndex,
    running: LaneSoftmax<S::Vector>,
    slack: f32,
) -> RowStats {
    let (simd, softmax, index) = (params.simd, params.scoring.softmax, lse_index(params.problem(), at));
    let (max, [sum, p_dot_dp]) = simd.enter(
        #[inline(always)]
        || {
            let max = simd.largest(running.max).max(NO_SCORE);
            let rescale = softmax.rescale(simd, running.max, simd.splat(max));
            (max, [running.sum.total::<S>(rescale), running.p_dot_dp.total::<S>(rescale)])
        },
    );
    let sink =
        params.attention.extras().get(Extra::Sinks).map_or(f32::NEG_INFINITY, |sinks| sinks.get([0, 0, 0, head]));
    let (own, given) =
        (softmax.with_sink(SoftmaxState { row_max: max, row_sum: sum as f32 }, sink), params.rows[index]);
    let (lse, normaliser) = (-given.offset, if sum == 0.0 { 0.0 } else { f64::from(own.keys) / sum });

    let gap = f64::from(lse) - f64::from(own.lse as f32);
    let (share, delta) = if gap <= f64::from(coarse::slack(lse) + slack) {
        let dlse = params.backward.dlse().map_or(0.0, |dlse| dlse.get([0, 0, 0, index]));
        (1.0, (p_dot_dp * normaliser) as f32 * params.scoring.gain - dlse)
    } else {
        ((own.lse - f64::from(lse)).exp(), given.delta)
    };
    // A tiny factor stays in the exponent, where weights that it makes subnormal become zero.
    let factor = normaliser * f64::from(P_SCALE) * share;
    let (offset, normaliser) = if factor < LEAST_NORMALISER { (factor.ln() as f32, 1.0) } else { (0.0, factor as f32) };
    RowStats { base: max, offset, normaliser, delta, sink_p: own.sink * share as f32 }
}
