//! The kernel for a few rows, whose time goes into fetching keys and values.
//!
//! It reads them once and in place, with channels along the lanes. A block of keys is read as four quarters side by
//! side, each in the order of its addresses: one key of each head, then the next key. Hardware prefetchers follow such
//! streams faster than a core can issue prefetches itself.

use std::ops::Range;

use heedful_core::{MAX_HEAD_DIM, Result};

use crate::forward::Call;
use crate::meter::{PAIRS_PER_ROW, Tally};
use crate::plan::{Task, intersect};
use crate::rows::Source;
use crate::scratch;
use crate::simd::{Simd, Stored, lanes, lanes_mut};
use crate::softmax::{NO_SCORE, Summary};

/// Keys that are read side by side.
const QUAD: usize = 4;

/// Stands in for the keys and values past the end of a block, in any dtype.
static ZEROS: [f32; MAX_HEAD_DIM] = [0.0; MAX_HEAD_DIM];

/// Runs tasks until none is left.
pub(crate) fn run<S: Simd, T: Stored>(call: &Call<'_, S, T>, tally: &mut Tally<'_, '_>) -> Result<()> {
    let Call { simd, plan, q, v, queue, .. } = *call;
    let rows = plan.heads_per_job * plan.rows;
    let [k_vectors, v_vectors, score_vectors] = [q.width(), v.width(), plan.key_block].map(|n| n.div_ceil(S::LANES));
    let staged = QUAD * k_vectors.max(v_vectors);
    let vectors = [rows * k_vectors, rows * v_vectors, rows * v_vectors, rows * score_vectors, rows, rows, staged];
    scratch::with_buffers(&scratch::TILES, vectors.map(|count| count * size_of::<S::Vector>()), |buffers| {
        let [q, out, block_out, scores, max, sum, staged] = buffers.map(scratch::Buffer::typed);
        let mut worker =
            Worker { call, k_vectors, v_vectors, score_vectors, q, out, block_out, scores, max, sum, staged };
        while let Some(task) = queue.take() {
            simd.enter(
                #[inline(always)]
                || worker.run(&task, tally),
            )?;
        }
        Ok(())
    })
}

/// Each buffer but `staged` has a part for each row of each head of a task.
struct Worker<'a, S: Simd, T> {
    call: &'a Call<'a, S, T>,
    k_vectors: usize,
    v_vectors: usize,
    score_vectors: usize,
    q: &'a mut [S::Vector],
    out: &'a mut [S::Vector],
    /// One block's share of `out`, summed apart so that rounding errors do not pile up over a long sequence.
    block_out: &'a mut [S::Vector],
    scores: &'a mut [S::Vector],
    /// The same in all lanes.
    max: &'a mut [S::Vector],
    /// Spread over the lanes.
    sum: &'a mut [S::Vector],
    /// Copies of keys or values that cannot be loaded in place.
    staged: &'a mut [S::Vector],
}

impl<S: Simd, T: Stored> Worker<'_, S, T> {
    #[inline(always)]
    fn run(&mut self, task: &Task, tally: &mut Tally<'_, '_>) -> Result<()> {
        let Call { simd, plan, softmax, q, k, v, ref output, .. } = *self.call;
        let rows = || task.kv_heads.clone().flat_map(|head| plan.locate(task.batch, head, 0..plan.rows)).enumerate();

        for (row, at) in rows() {
            let query = &mut self.q[row * self.k_vectors..][..self.k_vectors];
            q.widen(simd, at, query, 1);
            for channels in query {
                *channels = simd.mul(*channels, simd.splat(softmax.query_factor));
            }
        }
        self.max.fill(simd.splat(NO_SCORE));
        self.sum.fill(simd.zero());
        self.out.fill(simd.zero());

        for keys in plan.blocks(&task.keys) {
            let pass = Score { q: self.q, scores: lanes_mut(self.scores), pitch: self.score_vectors * S::LANES };
            sweep(simd, k, task, &keys, plan.rows, self.staged, pass);
            let mut pairs = 0;
            for (row, [_, query, _]) in rows() {
                let visible = intersect(&plan.band.keys(query), &keys);
                pairs += visible.len();
                self.weigh(row, keys.len(), visible.start - keys.start..visible.end - keys.start);
            }
            self.block_out.fill(simd.zero());
            let pass =
                AddValues { out: self.block_out, weights: lanes(self.scores), pitch: self.score_vectors * S::LANES };
            sweep(simd, v, task, &keys, plan.rows, self.staged, pass);
            for (out, &block_out) in self.out.iter_mut().zip(&*self.block_out) {
                *out = simd.add(*out, block_out);
            }
            tally.add(pairs)?;
        }

        for (row, at) in rows() {
            let summary = Summary { max: lanes(&self.max[row..])[0], sum: lanes(&self.sum[row..=row]).iter().sum() };
            // SAFETY: the queue gives each split of each row to one task.
            unsafe { output.write(simd, at, task.split, &self.out[row * self.v_vectors..][..self.v_vectors], summary) };
        }
        tally.add(task.kv_heads.len() * plan.rows * PAIRS_PER_ROW / plan.splits)
    }

    /// Turns a row's scores on a block of `keys` into weights, and moves its earlier sums to the new maximum.
    #[inline(always)]
    fn weigh(&mut self, row: usize, keys: usize, visible: Range<usize>) {
        let Call { simd, softmax, .. } = *self.call;
        let scores = &mut self.scores[row * self.score_vectors..][..keys.div_ceil(S::LANES)];
        lanes_mut(scores)[..visible.start].fill(f32::NEG_INFINITY);
        lanes_mut(scores)[visible.end..].fill(f32::NEG_INFINITY);

        let mut max = self.max[row];
        for &scores in &*scores {
            max = simd.max(max, scores);
        }
        let max = simd.splat(lanes(&[max]).iter().copied().fold(NO_SCORE, f32::max));
        let correction = softmax.correction(simd, self.max[row], max);

        let mut sum = simd.zero();
        for scores in scores {
            *scores = softmax.weight(simd, *scores, max);
            sum = simd.add(sum, *scores);
        }
        (self.max[row], self.sum[row]) = (max, simd.mul_add(self.sum[row], correction, sum));
        for out in &mut self.out[row * self.v_vectors..][..self.v_vectors] {
            *out = simd.mul(*out, correction);
        }
    }
}

/// Shows `pass` a block of keys or values, a quad of one head at a time, with each of that head's `rows`.
#[inline(always)]
fn sweep<S: Simd, T: Stored>(
    simd: S,
    source: Source<'_, T>,
    task: &Task,
    keys: &Range<usize>,
    rows: usize,
    staged: &mut [S::Vector],
    mut pass: impl Pass<S>,
) {
    let (batch, heads, keys) = (task.batch, task.kv_heads.clone(), keys.clone());
    let vectors = source.width().div_ceil(S::LANES);
    let quarter = keys.len().div_ceil(QUAD);
    simd.enter(
        #[inline(always)]
        move || {
            for first in 0..quarter {
                let columns: [_; QUAD] = std::array::from_fn(|key| first + key * quarter);
                for (index, head) in heads.clone().enumerate() {
                    let rows = index * rows..(index + 1) * rows;
                    if source.is_vectors::<S>() {
                        let mut quad = Quad::<T>::zeros(columns, vectors);
                        for key in 0..QUAD {
                            if columns[key] < keys.len() {
                                quad.keys[key] = source.vectors::<S>([batch, keys.start + columns[key], head]);
                            }
                        }
                        pass.apply_to_all(simd, quad, rows);
                    } else {
                        let mut quad = Quad::<f32>::zeros(columns, vectors);
                        for (key, copy) in staged.chunks_exact_mut(vectors).take(QUAD).enumerate() {
                            if columns[key] < keys.len() {
                                source.widen(simd, [batch, keys.start + columns[key], head], copy, 1);
                                quad.keys[key] = lanes(copy);
                            }
                        }
                        pass.apply_to_all(simd, quad, rows);
                    }
                }
            }
        },
    );
}

/// Four keys or values of one head.
#[derive(Clone, Copy)]
struct Quad<'a, T> {
    /// Each has at least `vectors` vectors of channels.
    keys: [&'a [T]; QUAD],
    vectors: usize,
    /// Their places in the block.
    columns: [usize; QUAD],
}

impl<T: Stored> Quad<'_, T> {
    #[inline(always)]
    fn zeros(columns: [usize; QUAD], vectors: usize) -> Self {
        Self { keys: [bytemuck::cast_slice(&ZEROS); QUAD], vectors, columns }
    }

    /// One vector of channels from each key.
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, vector: usize) -> [S::Vector; QUAD] {
        assert!(vector < self.vectors);
        let mut loaded = [simd.zero(); QUAD];
        for key in 0..QUAD {
            // SAFETY: each key has `self.vectors` vectors. Checking each would spill the loop's pointers.
            let channels = unsafe { self.keys[key].get_unchecked(vector * S::LANES..(vector + 1) * S::LANES) };
            loaded[key] = T::load(simd, channels);
        }
        loaded
    }
}

/// One of the two products.
trait Pass<S: Simd> {
    /// Multiplies a quad with `ROWS` rows from `first_row` on.
    fn apply<T: Stored, const ROWS: usize>(&mut self, simd: S, quad: Quad<'_, T>, first_row: usize);

    #[inline(always)]
    fn apply_to_all<T: Stored>(&mut self, simd: S, quad: Quad<'_, T>, mut rows: Range<usize>) {
        while S::REGISTERS >= 32 && rows.len() >= 4 {
            self.apply::<T, 4>(simd, quad, rows.start);
            rows.start += 4;
        }
        while rows.len() >= 2 {
            self.apply::<T, 2>(simd, quad, rows.start);
            rows.start += 2;
        }
        if !rows.is_empty() {
            self.apply::<T, 1>(simd, quad, rows.start);
        }
    }
}

struct Score<'a, V> {
    q: &'a [V],
    scores: &'a mut [f32],
    pitch: usize,
}

impl<S: Simd> Pass<S> for Score<'_, S::Vector> {
    #[inline(always)]
    fn apply<T: Stored, const ROWS: usize>(&mut self, simd: S, quad: Quad<'_, T>, first_row: usize) {
        let q: [_; ROWS] = std::array::from_fn(|row| &self.q[(first_row + row) * quad.vectors..][..quad.vectors]);
        let mut sums = [[simd.zero(); QUAD]; ROWS];
        for vector in 0..quad.vectors {
            let keys = quad.load(simd, vector);
            for row in 0..ROWS {
                for key in 0..QUAD {
                    sums[row][key] = simd.mul_add(q[row][vector], keys[key], sums[row][key]);
                }
            }
        }
        for (row, sums) in sums.into_iter().enumerate() {
            let (scores, sums) = (&mut self.scores[(first_row + row) * self.pitch..], simd.sum_each(sums));
            for key in 0..QUAD {
                scores[quad.columns[key]] = sums[key];
            }
        }
    }
}

struct AddValues<'a, V> {
    out: &'a mut [V],
    weights: &'a [f32],
    pitch: usize,
}

impl<S: Simd> Pass<S> for AddValues<'_, S::Vector> {
    #[inline(always)]
    fn apply<T: Stored, const ROWS: usize>(&mut self, simd: S, quad: Quad<'_, T>, first_row: usize) {
        let mut weights = [[simd.zero(); QUAD]; ROWS];
        for (row, weights) in weights.iter_mut().enumerate() {
            let scalars = &self.weights[(first_row + row) * self.pitch..];
            for key in 0..QUAD {
                weights[key] = simd.splat(scalars[quad.columns[key]]);
            }
        }
        let mut rest = &mut self.out[first_row * quad.vectors..];
        let out: [_; ROWS] = std::array::from_fn(|_| rest.split_off_mut(..quad.vectors).expect("each row has sums"));
        for vector in 0..quad.vectors {
            let values = quad.load(simd, vector);
            for row in 0..ROWS {
                let mut sum = out[row][vector];
                for key in 0..QUAD {
                    sum = simd.mul_add(weights[row][key], values[key], sum);
                }
                out[row][vector] = sum;
            }
        }
    }
}
