//! Finding the maximum and the sum of [coarse](heedful_core::coarse) rows again, in a pass that repeats two products.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use heedful_core::coarse;
use heedful_core::{Extra, Result, try_filled};

use super::BackwardParams;
use super::job::Job;
use super::preprocess::RowStats;
use super::tile::Panel;
use super::worker::{self, Worker};
use crate::head::lse_index;
use crate::meter::{Meter, Tally};
use crate::plan::intersect;
use crate::prefetch::PrefetchQueue;
use crate::rows::RowIndex;
use crate::scratch::try_with_capacity;
use crate::simd::{Simd, lanes, lanes_mut};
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

/// Kahan's sum. Beside a dominant key, a plain one would lose the light keys, which are all that its dS consists of.
#[derive(Clone, Copy)]
struct Compensated<V> {
    sum: V,
    lost: V,
}

impl<V: Copy> Compensated<V> {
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
    let found = Mutex::new(try_with_capacity("the rows with large scores", count)?);
    let blocks = |job: Job| (0..job.blocks.count()).map(move |block| (job.clone(), block));
    let tasks = Mutex::new(params.plan.jobs_by_rows().flat_map(blocks));
    let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = |worker: &mut Worker<'_, S>, tally: &mut Tally<'_, '_>| {
        while let Some((job, block)) = next() {
            let places = || job.head.locate(job.blocks.get(block));
            if !places().any(|at| params.is_coarse(at)) {
                continue;
            }
            let (running, largest_key) = sum_block(worker, &job, block, tally)?;
            let queries = worker.block.q.vectors.chunks(worker.block.q.pitch);
            let mut found = found.lock().unwrap_or_else(PoisonError::into_inner);
            for ((at, running), q) in places().zip(running).zip(queries).filter(|&((at, _), _)| params.is_coarse(at)) {
                let query_size: f32 = lanes(q)[..params.problem().head_dim()].iter().map(|q| q.abs()).sum();
                let slack =
                    if params.is_reordered(&job.head) { REORDERING_ERROR * query_size * largest_key } else { 0.0 };
                found.push((lse_index(params.problem(), at), close(params, at, running, slack)));
            }
        }
        Ok(())
    };
    threads.run(params.plan.threads, &|| meter.watch(|tally| worker::with(params, |worker| work(worker, tally))));
    meter.status().map(|()| found.into_inner().unwrap_or_else(PoisonError::into_inner))
}

/// Takes a block's rows through all their keys. Also returns the largest magnitude in those, scaled, if it is needed.
fn sum_block<S: Simd>(
    worker: &mut Worker<'_, S>,
    job: &Job,
    block: usize,
    tally: &mut Tally<'_, '_>,
) -> Result<(Vec<LaneSoftmax<S::Vector>>, f32)> {
    let (params, rows, mut largest_key) = (worker.params, job.blocks.get(block), 0.0);
    let (simd, prefetcher) = (params.simd, &mut PrefetchQueue::new(&mut []).spread_over(1));
    let zero = Compensated { sum: simd.zero(), lost: simd.zero() };
    let blank = LaneSoftmax { max: simd.splat(NO_SCORE), sum: zero, p_dot_dp: zero };
    let mut running = try_filled("the sums of rows with large scores", blank, rows.len())?;
    params.load_block(&job.head, rows.clone(), &mut worker.block);
    for keys in job.chunks_seen_by(block).map(|chunk| job.chunks.get(chunk)) {
        if worker.last_shown(job, &keys, block..block + 1).is_none() {
            continue;
        }
        worker.load_chunk(job, &keys);
        for panel in Panel::all(params.problem(), keys.clone(), worker.panels) {
            let seeing = intersect(&job.rows_seeing(&panel.keys), &rows);
            if seeing.is_empty() || !worker.tile.score(&job.head, &worker.block, &seeing, &panel, prefetcher) {
                continue;
            }
            let own = &mut running[seeing.start - rows.start..seeing.end - rows.start];
            let tile = [&mut *worker.tile.p, &mut *worker.tile.ds];
            simd.enter(
                #[inline(always)]
                || add_panel(simd, params.scoring.softmax, own, tile, &panel.keys),
            );
            if params.is_reordered(&job.head) {
                largest_key = lanes(panel.k).iter().fold(largest_key, |most: f32, k| most.max(k.abs()));
            }
        }
        tally.add(job.pairs(&rows, &keys))?;
    }
    Ok((running, largest_key * params.scoring.product_factor))
}

#[inline(always)]
fn add_panel<S: Simd>(
    simd: S,
    softmax: Softmax,
    rows: &mut [LaneSoftmax<S::Vector>],
    [scores, dp]: [&mut [S::Vector]; 2],
    keys: &Range<usize>,
) {
    let width = keys.len().div_ceil(S::LANES);
    for (row, (scores, dp)) in rows.iter_mut().zip(scores.chunks_mut(width).zip(dp.chunks(width))) {
        lanes_mut(scores)[keys.len()..].fill(f32::NEG_INFINITY);
        let mut max = row.max;
        for &score in &*scores {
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

/// The given LSE may be above the row's own by `slack`, beside its rounding, and the row still be whole.
fn close<S: Simd>(
    params: &BackwardParams<'_, S>,
    at @ [.., head]: RowIndex,
    running: LaneSoftmax<S::Vector>,
    slack: f32,
) -> RowStats {
    let (simd, softmax, index) = (params.simd, params.scoring.softmax, lse_index(params.problem(), at));
    let max = lanes(&[running.max]).iter().copied().fold(NO_SCORE, f32::max);
    let rescale = [simd.enter(
        #[inline(always)]
        || softmax.rescale(simd, running.max, simd.splat(max)),
    )];
    let [sum, p_dot_dp]: [f64; 2] = [running.sum, running.p_dot_dp].map(|Compensated { sum, lost }| {
        let factors = lanes(&rescale).iter().cycle();
        lanes(&[sum, lost]).iter().zip(factors).map(|(&term, &factor)| f64::from(term) * f64::from(factor)).sum()
    });
    let sink =
        params.attention.extras().get(Extra::Sinks).map_or(f32::NEG_INFINITY, |sinks| sinks.get([0, 0, 0, head]));
    let (own, given) =
        (softmax.with_sink(SoftmaxState { row_max: max, row_sum: sum as f32 }, sink), params.rows[index]);
    let (lse, normaliser) = (-given.offset, if sum == 0.0 { 0.0 } else { f64::from(own.keys) / sum });

    let gap = f64::from(lse) - f64::from(own.lse as f32);
    let (log_share, delta) = if gap <= f64::from(coarse::slack(lse) + slack) {
        let dlse = params.backward.dlse().map_or(0.0, |dlse| dlse.get([0, 0, 0, index]));
        (0.0, (p_dot_dp * normaliser) as f32 * params.scoring.gain - dlse)
    } else {
        (own.lse - f64::from(lse), given.delta)
    };
    // A tiny factor stays in the exponent, where weights that it makes subnormal become zero.
    let factor = normaliser * f64::from(P_SCALE) * log_share.exp();
    let (offset, normaliser) = if factor < LEAST_NORMALISER { (factor.ln() as f32, 1.0) } else { (0.0, factor as f32) };
    RowStats { base: max, offset, normaliser, delta, sink_p: own.sink * log_share.exp() as f32 }
}
