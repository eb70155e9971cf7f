//! Moving keys into a block, and rows between the tensors and a panel, which has them along the lanes.

use std::ops::Range;

use super::panel::{Block, Panel};
use crate::forward::ForwardParams;
use crate::pairs::pair_lines;
use crate::plan::Task;
use crate::product::{MAX_STRIP, with_width};
use crate::simd::{MAX_LANES, Simd, lanes, lanes_mut};
use crate::softmax::SoftmaxState;

#[inline(always)]
pub(super) fn pack<S: Simd>(
    params: &ForwardParams<'_, S>,
    task: &Task<'_>,
    keys: Range<usize>,
    block: &mut Block<'_, S>,
) {
    let ForwardParams { simd, attention, k, v, .. } = *params;
    let places = task.head.places(attention, keys.clone());
    places.clone().widen(simd, k, block.k, [block.k_pitch, 1]);
    // A strip may run past the last key. Its scores there are ignored, but stale subnormals would make it slow.
    block.k[keys.len() * block.k_pitch..][..MAX_STRIP * block.k_pitch].fill(simd.zero());
    places.widen(simd, v, block.v, [1, block.v_pitch]);
    block.keys = keys;
}

/// Loads a panel's queries. Lanes past its last row get zeros, and their results are never read.
#[inline(always)]
pub(super) fn load_queries<S: Simd>(
    params: &ForwardParams<'_, S>,
    task: &Task<'_>,
    panel: &mut Panel<'_, S>,
    staging: &mut [S::Vector],
) {
    let ForwardParams { simd, scoring, q, .. } = *params;
    let factor = if params.unit.is_some() { scoring.query_factor } else { params.query_factor(&task.head) };
    let (width, vectors) = (panel.width, q.width().div_ceil(S::LANES));
    let mut rows = task.head.locate(panel.rows.clone());
    for column in 0..width {
        for (lane, position) in lanes_mut(&mut panel.positions[column..=column]).iter_mut().enumerate() {
            if let Some(at) = rows.next() {
                *position = (task.head.query_at(at) - panel.queries.start) as i32 as f32;
                q.widen_every(simd, at, &mut staging[lane..], S::LANES);
            } else {
                *position = 0.0;
                (0..vectors).for_each(|vector| staging[vector * S::LANES + lane] = simd.zero());
            }
        }
        for (from, to) in staging.chunks_exact(S::LANES).zip(panel.q.chunks_exact_mut(S::LANES * width)) {
            let mut square = [simd.zero(); MAX_LANES];
            for lane in 0..S::LANES {
                square[lane] = simd.mul(from[lane], simd.splat(factor));
            }
            simd.transpose(&mut square);
            for lane in 0..S::LANES {
                to[lane * width + column] = square[lane];
            }
        }
    }
    if params.unit.is_some() {
        with_width!(S, width, N => pair_lines(simd, panel.q.as_chunks_mut::<N>().0, q.width()), 1 2);
    }
}

/// Hands a finished panel's rows to the output.
#[inline(always)]
pub(super) fn write_rows<S: Simd>(
    params: &ForwardParams<'_, S>,
    task: &Task<'_>,
    panel: &Panel<'_, S>,
    staging: &mut [S::Vector],
) {
    let ForwardParams { simd, v, ref output, .. } = *params;
    let (width, vectors) = (panel.width, v.width().div_ceil(S::LANES));
    let mut rows = task.head.locate(panel.rows.clone());
    for column in 0..width {
        for (vector, from) in panel.o.chunks_exact(S::LANES * width).enumerate() {
            let mut square = [simd.zero(); MAX_LANES];
            for lane in 0..S::LANES {
                square[lane] = from[lane * width + column];
            }
            simd.transpose(&mut square);
            for lane in 0..S::LANES {
                staging[lane * vectors + vector] = square[lane];
            }
        }
        let (row_max, row_sum) = (lanes(&panel.row_max[column..=column]), lanes(&panel.row_sum[column..=column]));
        for (lane, at) in (0..S::LANES).zip(&mut rows) {
            let state = SoftmaxState { row_max: row_max[lane], row_sum: row_sum[lane] };
            // SAFETY: the queue gives each split of each row to one task.
            unsafe { output.write(simd, task, at, &staging[lane * vectors..][..vectors], state) };
        }
    }
}
