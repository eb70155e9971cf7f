//! Moving rows and keys between the tensors and a tile's operands.

use std::ops::Range;

use heedful_core::Float;

use super::BackwardParams;
use super::tile::{Block, Matrix, Panel, groups};
use crate::head::{Head, lse_index};
use crate::plan::Kernel;
use crate::prefetch::fetch_now;
use crate::product::MAX_STRIP;
use crate::rows::RowIndex;
use crate::simd::{MAX_LANES, Simd};
use crate::softmax::P_SCALE;

/// With so few rows the time goes into cache misses on keys, and asking for a whole panel's at once nearly halves it.
/// With many, that costs a few percent. Measured on Zen 4.
const FEW_ROWS: usize = 16;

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
                    if self.is_bound_by_keys(head) {
                        fetch_now(simd, head.places(self.attention, panel.keys.clone()).map(|at| source.addresses(at)));
                    }
                    let staging = &mut staging[..width * S::LANES * vectors];
                    for (at, row) in
                        head.places(self.attention, panel.keys.clone()).zip(staging.chunks_exact_mut(vectors))
                    {
                        source.widen(simd, at, row);
                    }
                    staging[keys * vectors..].fill(simd.zero());
                    for group in groups::<S>(if is_key { vectors * S::LANES } else { 0 }) {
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
                }
            },
        );
        bytemuck::fill_zeroes(panel.dk);
        bytemuck::fill_zeroes(panel.dv);
    }

    /// Writes a panel's dk and dv.
    ///
    /// # Safety
    /// No other thread may be writing these keys of this head.
    pub(super) unsafe fn write_panel(&self, head: &Head, panel: &Panel<'_, S>, staging: &mut [S::Vector]) {
        let (simd, width) = (self.simd, panel.width);
        let sides = [(&self.dk, &*panel.dk, self.scale()), (&self.dv, &*panel.dv, self.scoring.gain / P_SCALE)];
        simd.enter(
            #[inline(always)]
            || {
                for (target, from, factor) in sides {
                    let (vectors, mut slots) = (from.len() / width / S::LANES, head.slots_of(&panel.keys));
                    if self.is_bound_by_keys(head) {
                        fetch_now(
                            simd,
                            slots.clone().map(|slot| target.addresses([head.sequence.kv_batch, slot, head.kv_head])),
                        );
                    }
                    for column in 0..width {
                        transpose_column(simd, from, [width, column], staging, vectors);
                        for (row, slot) in staging[..S::LANES * vectors].chunks_exact(vectors).zip(&mut slots) {
                            // SAFETY: the caller's promise, and the outputs were checked to overlap nothing.
                            unsafe { target.narrow(simd, [head.sequence.kv_batch, slot, head.kv_head], row, factor) };
                        }
                    }
                }
            },
        );
    }

    /// Writes one key's dk and dv, or zeros.
    ///
    /// # Safety
    /// No other thread may be writing this key.
    pub(super) unsafe fn write_key(&self, at: RowIndex, gradients: Option<[&[S::Vector]; 2]>) {
        let sides = [(&self.dk, self.scale()), (&self.dv, self.scoring.gain / P_SCALE)];
        for (side, (target, factor)) in sides.into_iter().enumerate() {
            self.simd.enter(
                #[inline(always)]
                // SAFETY: the caller's promise, and the outputs were checked to overlap nothing.
                || unsafe {
                    match gradients {
                        Some(rows) => target.narrow(self.simd, at, rows[side], factor),
                        None => target.clear(at),
                    }
                },
            );
        }
    }

    /// Whether the forward pass streams this head's keys, unless it is deterministic.
    fn has_few_rows(&self, head: &Head) -> bool {
        Kernel::for_rows(head.sequence.rows.len() * self.problem().group_size(), S::LANES) == Kernel::Streamed
    }

    /// Whether the forward pass may have summed S in another order. Only the backward pass may be deterministic.
    pub(super) fn is_reordered(&self, head: &Head) -> bool {
        self.has_pairs || self.problem().options().deterministic && self.has_few_rows(head)
    }

    /// Loads a block's rows, and clears its dq.
    pub(super) fn load_block(&self, head: &Head, rows: Range<usize>, block: &mut Block<'_, S>) {
        let simd = self.simd;
        for (at, stats) in head.locate(rows.clone()).zip(block.stats.iter_mut()) {
            *stats = self.rows[lse_index(self.problem(), at)];
        }
        block.sums_by_lane = self.has_few_rows(head)
            && !self.problem().options().deterministic
            && match self.problem().dtypes().p().float().expect("P is a float") {
                Float::F32 => true,
                // In 16 bits, the order of a sum only shows in coarse rows.
                Float::F16 | Float::BF16 => head.locate(rows.clone()).any(|at| self.is_coarse(at)),
            };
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
                    vectors[rows.len() * *pitch..][..MAX_STRIP * *pitch].fill(simd.zero());
                }
            },
        );
        bytemuck::fill_zeroes(&mut block.dq.vectors[..rows.len() * block.dq.pitch]);
        block.rows = rows;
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

    #[inline(always)]
    fn is_bound_by_keys(&self, head: &Head) -> bool {
        !head.list().is_empty() || head.sequence.rows.len() * self.problem().group_size() <= FEW_ROWS
    }

    /// What the accumulated dQ and dK lack.
    fn scale(&self) -> f32 {
        (self.problem().scale() / f64::from(P_SCALE)) as f32
    }
}

/// Ordered one column of a panel's `[channel][width]` into a row for each of its keys, `pitch` vectors apart.
#[inline(always)]
pub(super) fn transpose_column<S: Simd>(
    simd: S,
    from: &[S::Vector],
    [width, column]: [usize; 2],
    to: &mut [S::Vector],
    pitch: usize,
) {
    for (vector, from) in from.chunks_exact(S::LANES * width).enumerate() {
        let mut square = [simd.zero(); MAX_LANES];
        for lane in 0..S::LANES {
            square[lane] = from[lane * width + column];
        }
        simd.transpose(&mut square);
        for lane in 0..S::LANES {
            to[lane * pitch + vector] = square[lane];
        }
    }
}
