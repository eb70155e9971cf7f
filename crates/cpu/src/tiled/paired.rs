//! A panel's two products in bf16, where the processor has a [unit](crate::pairs) for that.
//!
//! Keys and values are the left operands, so S and O lie as they do in f32, and share its softmax.

use std::ops::Range;

use super::panel::{Block, Panel, Step, hide};
use crate::forward::ForwardParams;
use crate::pairs::{Claim, lines, pair_count, pair_lines, round_line, transpose_in_pairs};
use crate::plan::Task;
use crate::prefetch::fetch;
use crate::product::strip;
use crate::rows::{AnySource, Cache, with_cache};
use crate::simd::Simd;

/// The pitches of a block's keys, `[key][channel]`, and of its values, `[channel][key]`, in vectors of pairs.
pub(super) fn pitches<S: Simd>(head_dim: usize, key_block: usize) -> [usize; 2] {
    // A panel's keys start anywhere, so their last vector may end past the block's.
    [head_dim.div_ceil(2 * S::LANES), key_block.div_ceil(2 * S::LANES) + 1]
}

/// How many zeros come before a run of keys from `start` on, in V and in P. A unit rounds by its pairs and vectors of
/// keys, so under `deterministic` those lie at fixed places.
#[inline(always)]
fn lead<S: Simd>(start: usize, deterministic: bool) -> usize {
    if deterministic { start % (2 * S::LANES) } else { 0 }
}

#[inline(always)]
pub(super) fn pack<S: Simd>(
    params: &ForwardParams<'_, S>,
    task: &Task<'_>,
    keys: Range<usize>,
    block: &mut Block<'_, S>,
    staging: &mut [S::Vector],
) {
    let ForwardParams { simd, attention, k, v, .. } = *params;
    let mut places = task.head.places(attention, keys.clone());
    let mut of_k = places.clone();
    for to in block.k.chunks_exact_mut(block.k_pitch) {
        let Some(at) = of_k.next() else { break };
        if let Cache::Rows(AnySource::BF16(k)) = k {
            k.copy::<S>(at, bytemuck::cast_slice_mut(to));
        } else {
            // FP8 or records, of which bf16 holds every number.
            let row = &mut staging[..k.width().div_ceil(S::LANES)];
            k.widen(simd, at, row);
            round_line(simd, row, to);
        }
    }

    let lead = lead::<S>(keys.start, attention.problem().options().deterministic);
    let (vectors, columns) = (v.width().div_ceil(S::LANES), (lead + keys.len()).div_ceil(2 * S::LANES));
    let staging = &mut staging[..2 * S::LANES * vectors];
    for column in 0..columns {
        with_cache!(v, v => for key in 0..2 * S::LANES {
            match if column == 0 && key < lead { None } else { places.next() } {
                Some(at) => v.widen(simd, at, &mut staging[key..], 2 * S::LANES),
                None => (0..vectors).for_each(|vector| staging[vector * 2 * S::LANES + key] = simd.zero()),
            }
        });
        for (from, to) in staging.chunks_exact(2 * S::LANES).zip(block.v.chunks_exact_mut(S::LANES * block.v_pitch)) {
            transpose_in_pairs(
                simd,
                #[inline(always)]
                |key| from[key],
                &mut to[column..],
                block.v_pitch,
            );
        }
    }
    for channel in block.v.chunks_exact_mut(block.v_pitch) {
        channel[columns] = simd.zero();
    }
    block.keys = keys;
}

impl<S: Simd> Step<'_, '_, '_, S> {
    /// `S = Q·Kᵀ`, with -∞ where a key is hidden. Raises `row_max` to it.
    #[inline(always)]
    pub(super) fn multiply_qk_in_pairs<const N: usize>(
        &mut self,
        unit: &Claim,
        panel: &Panel<'_, S>,
        keys: &Range<usize>,
        row_max: &mut [S::Vector; N],
    ) {
        let (simd, block, band) = (self.simd, self.block, self.head.band());
        let q = &panel.q.as_chunks::<N>().0[..pair_count::<S>(self.head_dim)];
        let seen_by_all = band.keys(panel.queries.end - 1).start..band.keys(panel.queries.start).end;
        let scores = &mut self.scores.as_chunks_mut::<N>().0[..keys.len().next_multiple_of(S::LANES)];
        let k = lines::<S>(&block.k[(keys.start - block.keys.start) * block.k_pitch..], block.k_pitch, 0);
        unit.multiply::<S, N>(k, q, scores, false);
        if self.product_scale != 1.0 {
            for score in scores.as_flattened_mut() {
                *score = simd.mul(*score, simd.splat(self.product_scale));
            }
        }

        // Scores past the last key come from whatever the block held.
        scores[keys.len()..].fill([simd.splat(f32::NEG_INFINITY); N]);
        for (first, scores) in keys.clone().step_by(strip::<S>(N)).zip(scores.chunks_exact_mut(strip::<S>(N))) {
            self.prefetcher.share(usize::MAX).iter().for_each(|&entry| fetch(simd, entry));
            if first < seen_by_all.start || seen_by_all.end < first + scores.len() {
                for (key, scores) in (first..keys.end).zip(&mut *scores) {
                    hide(simd, band, panel, key, scores);
                }
            }
            for [a, b, c, d] in scores.as_chunks().0 {
                for index in 0..N {
                    let highest = simd.max(simd.max(a[index], b[index]), simd.max(c[index], d[index]));
                    row_max[index] = simd.max(row_max[index], highest);
                }
            }
        }
    }

    /// `O = rescale · O + P·V`. The panel's first keys have no `rescale`, and set O.
    #[inline(always)]
    pub(super) fn multiply_pv_in_pairs<const N: usize>(
        &mut self,
        unit: &Claim,
        panel: &mut Panel<'_, S>,
        keys: &Range<usize>,
        rescale: Option<&[S::Vector; N]>,
    ) {
        let (simd, block) = (self.simd, self.block);
        let (p, o) = (self.scores.as_chunks_mut::<N>().0, panel.o.as_chunks_mut::<N>().0);
        let [lead, block_lead] = [keys, &block.keys].map(|keys| lead::<S>(keys.start, self.fixed_block.is_some()));
        if lead > 0 {
            p.copy_within(..keys.len(), lead);
            p[..lead].fill([simd.zero(); N]);
        }
        pair_lines(simd, p, lead + keys.len());
        for o in o.chunks_exact_mut(strip::<S>(N)) {
            self.prefetcher.share(usize::MAX).iter().for_each(|&entry| fetch(simd, entry));
            if let Some(rescale) = rescale {
                for line in o {
                    for index in 0..N {
                        line[index] = simd.mul(line[index], rescale[index]);
                    }
                }
            }
        }
        let v = lines::<S>(block.v, block.v_pitch, block_lead + keys.start - block.keys.start - lead);
        unit.multiply::<S, N>(v, &p[..pair_count::<S>(lead + keys.len())], o, rescale.is_some());
    }
}
