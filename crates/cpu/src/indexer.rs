//! DeepSeek's indexer. A task streams some keys past one query, whose heads lie along the lanes, and keeps the best.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use heedful_core::{Indexer, Progress, Result, Sequence, View, ViewMut, try_filled};

use crate::meter::{Meter, Tally};
use crate::prefetch::PrefetchQueue;
use crate::product::{Scalars, product, strip};
use crate::rows::{AnySource, RowBuffer};
use crate::scratch::{self, try_with_capacity};
use crate::simd::{Simd, WithSimd, lanes, lanes_mut};
use crate::threads::{MAX_THREADS, Threads};

/// The vectors of heads in one product.
const PANEL: usize = 2;

/// The keys that are widened at a time.
const BLOCK: usize = 32;

/// A thread is worth waking for so many multiply-adds.
const THREAD_WORK: f64 = 1e6;

/// The arguments of a call whose output has been checked.
pub(crate) struct Indexing<'a> {
    pub indexer: &'a Indexer<View<'a>>,
    pub out: ViewMut<'a>,
    pub progress: Progress<'a>,
    pub threads: Threads,
}

impl WithSimd for Indexing<'_> {
    type Output = Result<()>;

    fn run<S: Simd>(self, simd: S) -> Result<()> {
        let (indexer, problem) = (self.indexer, self.indexer.attention().problem());
        let ([batches, q_len, _, top], width) = (indexer.shape(), problem.head_dim());
        let mut sequences = try_with_capacity("the sequences", problem.sequences() + 1)?;
        sequences.extend(indexer.attention().sequences());
        let (rows, work_per_pair) = (batches * q_len, problem.heads() * width);
        let pairs: f64 = sequences.iter().map(|it| it.rows.len() as f64 * it.slots.len() as f64).sum();
        let count =
            ((pairs * work_per_pair as f64 / THREAD_WORK) as usize).clamp(1, self.threads.count().min(MAX_THREADS));
        // With fewer queries than threads, those share each one's keys, and the last to end writes the list.
        let parts = count.div_ceil(rows);
        let shared: Vec<_> = (0..if parts > 1 { rows } else { 0 }).map(|_| Mutex::new((0, Vec::new()))).collect();

        let (meter, out, taken) =
            (Meter::new(pairs, work_per_pair, self.progress), Mutex::new(self.out), AtomicUsize::new(0));
        let work = |scorer: &mut Scorer<'_, S>, tally: &mut Tally<'_, '_>| {
            let mut best =
                Best { top, floor: 0, keys: try_filled("the best keys", 0, problem.kv_len().min(2 * top) + BLOCK)? };
            while let task = taken.fetch_add(1, Relaxed)
                && task < rows * parts
            {
                let (row, part) = (task / parts, task % parts);
                let sequence = &sequences[sequences.partition_point(|it| it.batch * q_len + it.rows.end <= row)];
                let visible = indexer.visible(sequence, row % q_len - sequence.rows.start);
                scorer.select(
                    sequence,
                    row % q_len,
                    visible * part / parts..visible * (part + 1) / parts,
                    &mut best,
                    tally,
                )?;
                if let Some(shared) = shared.get(row) {
                    let (ended, keys) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
                    best.keys.append(keys);
                    best.trim();
                    *ended += 1;
                    if *ended < parts {
                        keys.extend(&best.keys);
                        continue;
                    }
                }
                let mut slots = best.sorted().map(|key| (sequence.slots.start + key) as f64);
                let mut out = out.lock().unwrap_or_else(PoisonError::into_inner);
                (0..top).for_each(|nth| out.set([sequence.batch, row % q_len, 0, nth], slots.next().unwrap_or(-1.0)));
            }
            Ok(())
        };
        let heads = problem.heads().next_multiple_of(PANEL * S::LANES);
        let sizes =
            [heads * width, heads, BLOCK * width.next_multiple_of(S::LANES)].map(|floats| floats * size_of::<f32>());
        self.threads.run(count, &|| {
            meter.watch(|tally| {
                scratch::with_buffers(&scratch::TILES, sizes, |[q, weights, keys]| {
                    work(
                        &mut Scorer { simd, indexer, q: q.typed(), weights: weights.typed(), keys: keys.typed() },
                        tally,
                    )
                })
            });
        });
        meter.status()
    }
}

/// The best keys so far, and some that may be. Each is its score's rank above its complement, so the larger wins.
struct Best {
    top: usize,
    /// No key below this can be among them.
    floor: u64,
    keys: Vec<u64>,
}

impl Best {
    #[inline]
    fn offer(&mut self, key: usize, score: f32) {
        let bits = (score + 0.0).to_bits();
        let rank =
            if score.is_finite() { bits ^ ((bits.cast_signed() >> 31).cast_unsigned() | 1 << 31) } else { u32::MAX };
        let entry = u64::from(rank) << 32 | u64::from(!(key as u32));
        if entry > self.floor {
            self.keys.push(entry);
        }
    }

    fn trim(&mut self) {
        if self.keys.len() > self.top {
            self.floor = *self.keys.select_nth_unstable_by(self.top, |a, b| b.cmp(a)).1;
            self.keys.truncate(self.top);
        }
    }

    fn sorted(&mut self) -> impl Iterator<Item = usize> {
        self.trim();
        self.keys.sort_unstable_by_key(|&entry| !(entry as u32));
        self.keys.iter().map(|&entry| !(entry as u32) as usize)
    }
}

struct Scorer<'a, S: Simd> {
    simd: S,
    indexer: &'a Indexer<View<'a>>,
    /// For each panel of heads, each channel.
    q: &'a mut [[S::Vector; PANEL]],
    weights: &'a mut [[S::Vector; PANEL]],
    keys: &'a mut [S::Vector],
}

impl<S: Simd> Scorer<'_, S> {
    /// Leaves the best of some `keys` in `best`.
    fn select(
        &mut self,
        sequence: &Sequence,
        row: usize,
        keys: Range<usize>,
        best: &mut Best,
        tally: &mut Tally<'_, '_>,
    ) -> Result<()> {
        let simd = self.simd;
        best.keys.clear();
        best.floor = 0;
        simd.enter(
            #[inline(always)]
            || self.load_query(sequence.batch, row),
        );
        for first in keys.clone().step_by(BLOCK) {
            let block = first..keys.end.min(first + BLOCK);
            let scores = simd.enter(
                #[inline(always)]
                || self.score(sequence, block.clone()),
            );
            block.zip(scores).for_each(|(key, score)| best.offer(key, score));
            if best.keys.len() >= 2 * best.top {
                best.trim();
            }
            tally.add(BLOCK)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn load_query(&mut self, batch: usize, row: usize) {
        let (simd, attention, mut buffer) = (self.simd, self.indexer.attention(), RowBuffer::new());
        let (q, width) = (AnySource::new(attention.q()), attention.problem().head_dim());
        let unscale = q.scale() * AnySource::new(attention.k()).scale();
        self.q.fill([simd.zero(); PANEL]);
        self.weights.fill([simd.zero(); PANEL]);
        for head in 0..attention.problem().heads() {
            let (panel, lane, channels) =
                (head / (PANEL * S::LANES), head % (PANEL * S::LANES), buffer.vectors::<S>(width));
            q.widen(simd, [batch, row, head], channels);
            for (to, channel) in self.q[panel * width..][..width].iter_mut().zip(lanes(channels)) {
                lanes_mut(to)[lane] = channel * unscale;
            }
            lanes_mut(&mut self.weights[panel])[lane] = self.indexer.weights().get([0, batch, row, head]);
        }
    }

    /// Twice the scores, since `x + |x|` is a ReLU that loses neither a NaN nor −∞.
    #[inline(always)]
    fn score(&mut self, sequence: &Sequence, block: Range<usize>) -> [f32; BLOCK] {
        let (simd, k) = (self.simd, AnySource::new(self.indexer.attention().k()));
        let (width, vectors) = (k.width(), k.width().div_ceil(S::LANES));
        let (mut scores, mut sums) = ([0.0; BLOCK], [simd.zero(); BLOCK]);
        for (nth, key) in block.clone().enumerate() {
            let ([entry, row], scale) = self.indexer.key(sequence, key);
            k.widen(simd, [entry, row, 0], &mut self.keys[nth * vectors..]);
            scores[nth] = scale;
        }
        let mut idle = PrefetchQueue::new(&mut []).spread_over(1);
        for (q, weights) in self.q.chunks(width).zip(&*self.weights) {
            for first in (0..block.len()).step_by(strip::<S>(PANEL)) {
                let keys =
                    Scalars { data: lanes(&self.keys[first * vectors..]), per_line: vectors * S::LANES, per_step: 1 };
                let products = product(simd, keys, q, &mut idle);
                for line in 0..strip::<S>(PANEL) {
                    for (&product, &weight) in products[line].iter().zip(weights) {
                        sums[first + line] =
                            simd.mul_add(simd.add(product, simd.abs(product)), weight, sums[first + line]);
                    }
                }
            }
        }
        for (scores, &sums) in scores.as_chunks_mut::<4>().0.iter_mut().zip(sums.as_chunks().0) {
            for (score, sum) in scores.iter_mut().zip(simd.sum_each(sums)) {
                *score *= sum;
            }
        }
        scores
    }
}
