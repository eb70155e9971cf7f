//! Moving rows and keys between the tensors and a tile's operands.

use std::ops::Range;

use heedful_core::bf16;

use super::BackwardParams;
use super::operands::{Block, Matrix, Panel, groups};
use super::paired::pair_keys;
use crate::head::{Head, lse_index};
use crate::pairs::{pair_count, pair_lines};
use crate::prefetch::fetch_now;
use crate::product::{MAX_STRIP, with_width};
use crate::rows::{AnyTarget, Cache, with_typed};
use crate::simd::{MAX_LANES, Simd, lanes};
use crate::softmax::P_SCALE;

impl<S: Simd> BackwardParams<'_, S> {
    /// Loads a panel's keys and values, and clears its gradients. Lanes past its last key are never read back.
    pub(super) fn load_panel(&self, head: &Head, panel: &mut Panel<'_, S>, staging: &mut [S::Vector]) {
        let (simd, width, keys) = (self.simd, panel.width, panel.keys.len());
        let sides = [(self.k, &mut *panel.k, self.scoring.query_factor, true), (self.v, &mut *panel.v, 1.0, false)];
        simd.enter(
            #[inline(always)]
            || {
                for (source, to, factor, is_key) in sides {
                    let vectors = to.len() / width / S::LANES;
                    // Listed keys lie anywhere, and asking for a whole panel's at once lets their misses overlap.
                    if !head.list().is_empty() {
                        fetch_now(simd, head.places(self.attention, panel.keys.clone()).map(|at| source.addresses(at)));
                    }
                    let staging = &mut staging[..width * S::LANES * vectors];
                    let places = head.places(self.attention, panel.keys.clone());
                    places.widen(simd, Cache::Rows(source), staging, [vectors, 1]);
                    staging[keys * vectors..].fill(simd.zero());
                    if is_key && self.unit.is_some() {
                        pair_keys(simd, staging, vectors, panel.k_rows);
                    }
                    for group in groups::<S>(if is_key && self.unit.is_none() { vectors * S::LANES } else { 0 }) {
                        let to = panel.k_rows[group.start * keys..group.end * keys].chunks_exact_mut(group.len());
                        for (to, row) in to.zip(staging.chunks_exact(vectors)) {
                            for (to, &from) in to.iter_mut().zip(&row[group.start..]).take(S::PANEL_VECTORS) {
                                *to = from;
                            }
                        }
                    }
                    for (column, rows) in staging.chunks_exact(S::LANES * vectors).enumerate() {
                        for (vector, to) in to.chunks_exact_mut(S::LANES * width).enumerate() {
                            let mut square = [simd.zero(); MAX_LANES];
                            for lane in 0..S::LANES {
                                square[lane] = simd.mul(rows[lane * vectors + vector], simd.splat(factor));
                            }
                            simd.transpose(&mut square);
                            for lane in 0..S::LANES {
                                to[lane * width + column] = square[lane];
                            }
                        }
                    }
                    if self.unit.is_some() {
                        with_width!(S, width, N => pair_lines(simd, to.as_chunks_mut::<N>().0, source.width()), 1 2);
                    }
                }
            },
        );
        bytemuck::fill_zeroes(panel.dk);
        bytemuck::fill_zeroes(panel.dv);
    }

    /// The largest magnitude in a loaded panel's keys.
    pub(super) fn largest_key(&self, panel: &Panel<'_, S>) -> f32 {
        let most = |most: f32, key: f32| most.max(key.abs());
        match self.unit {
            Some(_) => {
                let pairs = &panel.k[..pair_count::<S>(self.problem().head_dim()) * panel.width];
                bytemuck::cast_slice::<_, bf16>(pairs).iter().map(|key| key.to_f32()).fold(0.0, most)
            }
            None => lanes(panel.k).iter().copied().fold(0.0, most),
        }
    }

    /// Writes a panel's dk and dv.
    ///
    /// # Safety
    /// No other thread may be writing these keys of this head.
    pub(super) unsafe fn write_panel(&self, head: &Head, panel: &Panel<'_, S>) {
        let (simd, keys) = (self.simd, panel.keys.len());
        let first = [head.sequence.kv_batch, head.slots_of(&panel.keys).start, head.kv_head];
        for ((target, factor), from) in self.key_targets().into_iter().zip([&*panel.dk, &*panel.dv]) {
            with_typed!(target, AnyTarget(target) => simd.enter(
                #[inline(always)]
                || {
                    let rows = target.patch(first, keys);
                    for column in 0..panel.width {
                        let own = column * S::LANES..keys.min((column + 1) * S::LANES);
                        for (vector, from) in from.chunks_exact(S::LANES * panel.width).enumerate() {
                            let square = transposed(simd, from, [panel.width, column]);
                            // SAFETY: the caller's promise, and the outputs were checked to overlap nothing.
                            unsafe { rows.narrow_column(simd, own.clone(), vector, square, factor) };
                        }
                    }
                },
            ));
        }
    }

    /// Writes the dk and dv of some slots from a row for each, which holds one and then the other, or else zeros.
    ///
    /// # Safety
    /// No other thread may be writing these keys of this head.
    pub(super) unsafe fn write_keys(&self, head: &Head, slots: Range<usize>, rows: &[S::Vector]) {
        let (simd, [k_vectors, v_vectors]) = (self.simd, self.gradient_vectors());
        let pitch = k_vectors + v_vectors;
        let places = slots.map(|slot| [head.sequence.kv_batch, slot, head.kv_head]);
        for ((target, factor), part) in self.key_targets().into_iter().zip([0..k_vectors, k_vectors..pitch]) {
            if rows.is_empty() {
                // SAFETY: the caller's promise, and the outputs were checked to overlap nothing.
                places.clone().for_each(|at| unsafe { target.clear(at) });
            }
            simd.enter(
                #[inline(always)]
                || {
                    with_typed!(
                        target,
                        AnyTarget(target) => for (at, row) in places.clone().zip(rows.chunks_exact(pitch)) {
                            // SAFETY: likewise.
                            unsafe { target.narrow(simd, at, &row[part.clone()], factor) };
                        }
                    );
                },
            );
        }
    }

    /// Loads a block's rows, and clears its dq.
    pub(super) fn load_block(&self, head: &Head, rows: Range<usize>, block: &mut Block<'_, S>) {
        let (simd, is_streamed) = (self.simd, self.is_streamed(head));
        for (at, stats) in head.locate(rows.clone()).zip(block.stats.iter_mut()) {
            *stats = self.rows[lse_index(self.problem(), at)];
        }
        simd.enter(
            #[inline(always)]
            || {
                for (source, Matrix { vectors, pitch }) in [(self.q, &mut block.q), (self.dout, &mut block.dout)] {
                    let to = vectors.chunks_exact_mut(*pitch).zip(&*block.stats);
                    for (at, (to, row)) in head.locate(rows.clone()).zip(to) {
                        // A row with no weights is padding, so nothing else of it is read.
                        if row.offset == f32::NEG_INFINITY { to.fill(simd.zero()) } else { source.widen(simd, at, to) }
                    }
                    // A strip may run past the last row. Its products are ignored, but stale subnormals are slow.
                    vectors[rows.len() * *pitch..][..if is_streamed { 0 } else { MAX_STRIP * *pitch }]
                        .fill(simd.zero());
                }
                if is_streamed {
                    let (count, factor) = (rows.len() * block.q.pitch, simd.splat(self.scoring.query_factor));
                    for (scaled, &channels) in block.scaled_q[..count].iter_mut().zip(&*block.q.vectors) {
                        *scaled = simd.mul(channels, factor);
                    }
                }
            },
        );
        bytemuck::fill_zeroes(&mut block.dq.vectors[..rows.len() * block.dq.pitch]);
        block.rows = rows;
        if self.unit.is_some() && !is_streamed {
            block.pair(self);
        }
    }

    /// Writes the whole dq of some rows.
    ///
    /// # Safety
    /// No other thread may be writing these rows.
    pub(super) unsafe fn write_dq(&self, head: &Head, rows: Range<usize>, dq: &[S::Vector]) {
        let (factor, vectors) = (self.scale(), self.problem().head_dim().div_ceil(S::LANES));
        self.simd.enter(
            #[inline(always)]
            || {
                for (at, row) in head.locate(rows).zip(dq.chunks_exact(vectors)) {
                    // SAFETY: the caller's promise, and the outputs were checked to overlap nothing.
                    unsafe { self.dq.narrow(self.simd, at, row, factor) };
                }
            },
        );
    }

    /// dk and dv, each with the factor that its sums lack.
    #[inline(always)]
    pub(super) fn key_targets(&self) -> [(&AnyTarget<'_>, f32); 2] {
        [(&self.dk, self.scale()), (&self.dv, self.scoring.gain / P_SCALE)]
    }

    /// What the accumulated dQ and dK lack.
    fn scale(&self) -> f32 {
        (self.problem().scale() / f64::from(P_SCALE)) as f32
    }
}

/// Turns one column of a panel's `[channel][width]` into a row for each of its keys, `pitch` vectors apart.
#[inline(always)]
pub(super) fn transpose_column<S: Simd>(
    simd: S,
    from: &[S::Vector],
    [width, column]: [usize; 2],
    to: &mut [S::Vector],
    pitch: usize,
) {
    for (vector, from) in from.chunks_exact(S::LANES * width).enumerate() {
        let square = transposed(simd, from, [width, column]);
        for lane in 0..S::LANES {
            to[lane * pitch + vector] = square[lane];
        }
    }
}

/// The first vector of channels of each key in that column.
#[inline(always)]
fn transposed<S: Simd>(simd: S, from: &[S::Vector], [width, column]: [usize; 2]) -> [S::Vector; MAX_LANES] {
    let mut square = [simd.zero(); MAX_LANES];
    for lane in 0..S::LANES {
        square[lane] = from[lane * width + column];
    }
    simd.transpose(&mut square);
    square
}
