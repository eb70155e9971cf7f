//! Moving rows between the tensors, which have channels along the lanes, and a panel, which has rows along them.

use super::panel::Panel;
use crate::forward::Call;
use crate::plan::Task;
use crate::simd::{MAX_LANES, Simd, Stored, lanes, lanes_mut};
use crate::softmax::Summary;

/// Loads a panel's queries. Lanes past its last row get zeros, and their results are never read.
#[inline(always)]
pub(super) fn load_queries<S: Simd, T: Stored>(
    call: &Call<'_, S, T>,
    task: &Task,
    panel: &mut Panel<'_, S>,
    staged: &mut [S::Vector],
) {
    let Call { simd, plan, softmax, q, .. } = *call;
    let (width, vectors) = (panel.width, q.width().div_ceil(S::LANES));
    let mut rows = plan.locate(task.batch, task.kv_heads.start, panel.rows.clone());
    for column in 0..width {
        for (lane, offset) in lanes_mut(&mut panel.offsets[column..=column]).iter_mut().enumerate() {
            if let Some(at @ [_, query, _]) = rows.next() {
                *offset = (query - panel.queries.start) as i32 as f32;
                q.widen(simd, at, &mut staged[lane..], S::LANES);
            } else {
                *offset = 0.0;
                (0..vectors).for_each(|vector| staged[vector * S::LANES + lane] = simd.zero());
            }
        }
        for (from, to) in staged.chunks_exact(S::LANES).zip(panel.q.chunks_exact_mut(S::LANES * width)) {
            let mut square = [simd.zero(); MAX_LANES];
            for lane in 0..S::LANES {
                square[lane] = simd.mul(from[lane], simd.splat(softmax.query_factor));
            }
            simd.transpose(&mut square);
            for lane in 0..S::LANES {
                to[lane * width + column] = square[lane];
            }
        }
    }
}

/// Hands a finished panel's rows to the output.
#[inline(always)]
pub(super) fn write_rows<S: Simd, T: Stored>(
    call: &Call<'_, S, T>,
    task: &Task,
    panel: &Panel<'_, S>,
    staged: &mut [S::Vector],
) {
    let Call { simd, plan, v, ref output, .. } = *call;
    let (width, vectors) = (panel.width, v.width().div_ceil(S::LANES));
    let mut rows = plan.locate(task.batch, task.kv_heads.start, panel.rows.clone());
    for column in 0..width {
        for (vector, from) in panel.out.chunks_exact(S::LANES * width).enumerate() {
            let mut square = [simd.zero(); MAX_LANES];
            for lane in 0..S::LANES {
                square[lane] = from[lane * width + column];
            }
            simd.transpose(&mut square);
            for lane in 0..S::LANES {
                staged[lane * vectors + vector] = square[lane];
            }
        }
        let (max, sum) = (lanes(&panel.max[column..=column]), lanes(&panel.sum[column..=column]));
        for (lane, at) in (0..S::LANES).zip(&mut rows) {
            let summary = Summary { max: max[lane], sum: sum[lane] };
            // SAFETY: the queue gives each split of each row to one task.
            unsafe { output.write(simd, at, task.split, &staged[lane * vectors..][..vectors], summary) };
        }
    }
}
