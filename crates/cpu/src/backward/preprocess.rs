//! Delta, and the other parts of a backward pass that need no product and are one pass over memory each.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use heedful_core::{Attention, Backward, Extra, Gradients, Result, Sequence, Tensor, View, ViewMut, try_filled};

use super::job::{queries_seeing, seen_keys};
use crate::head::lse_index;
use crate::rows::{AnySource, AnyTarget, RowBuffer, Target};
use crate::shared::Shared;
use crate::simd::Simd;
use crate::threads::Threads;

/// What a row brings to the products. For scaled scores, `P = exp(S − base + offset) · normaliser`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RowStats {
    /// The maximum of a [coarse](super::coarse) row, before the scale where the softmax applies that. Else zero.
    pub base: f32,
    /// Minus the LSE, unless the row is coarse. It is -∞ in a row that has no weights.
    pub offset: f32,
    /// 1, unless the row is coarse. As a logarithm in `offset`, it would be rounded as the LSE is.
    pub normaliser: f32,
    /// `dO·O − dLSE`.
    pub delta: f32,
    pub sink_p: f32,
}

/// Each row, as its LSE gives it.
pub(super) fn rows<S: Simd>(simd: S, backward: &Backward<View<'_>>, threads: Threads) -> Result<Vec<RowStats>> {
    let (problem, sinks) = (backward.attention().problem(), backward.attention().extras().get(Extra::Sinks));
    let [_, q_len, heads, width] = problem.out_shape();
    let mut all = try_filled("a few numbers for each row", RowStats::zeroed(), problem.rows())?;
    let (shared, [out, dout]) = (Shared::new(&mut all), [&backward.output().out, backward.dout()].map(AnySource::new));
    // Rows are taken in the order in which they lie.
    let [_, per_query, per_head, _] = backward.dout().layout().strides();
    let by_head = per_head.unsigned_abs() > per_query.unsigned_abs();
    let [outer, inner] = if by_head { [heads, q_len] } else { [q_len, heads] };
    threads.share(problem.rows(), 2 * width, &|rows| {
        let [mut out_row, mut dout_row] = [const { RowBuffer::new() }; 2];
        let (out_row, dout_row) = (out_row.vectors::<S>(width), dout_row.vectors::<S>(width));
        simd.enter(
            #[inline(always)]
            || {
                let mut next = [rows.start / inner / outer, rows.start / inner % outer, rows.start % inner];
                for _ in rows {
                    let [batch, slow, fast] = next;
                    next = match (slow + 1 == outer, fast + 1 == inner) {
                        (_, false) => [batch, slow, fast + 1],
                        (false, true) => [batch, slow + 1, 0],
                        (true, true) => [batch + 1, 0, 0],
                    };
                    let at = if by_head { [batch, fast, slow] } else { [batch, slow, fast] };
                    out.widen(simd, at, out_row);
                    dout.widen(simd, at, dout_row);
                    let mut sum = simd.zero();
                    for (&out, &dout) in out_row.iter().zip(&*dout_row) {
                        sum = simd.mul_add(out, dout, sum);
                    }
                    let index = lse_index(problem, at);
                    let dlse = backward.dlse().map_or(0.0, |dlse| dlse.get([0, 0, 0, index]));
                    let lse: f32 = backward.output().lse.get([0, 0, 0, index]);
                    let sink = sinks.map(|sinks| sinks.get([0, 0, 0, at[2]])).filter(|&sink| sink != f32::NEG_INFINITY);
                    let sink_p = sink.map_or(0.0, |sink| (sink - lse).exp());
                    // A row that saw no key is padding, and the rest of it may hold anything.
                    let blank = RowStats { offset: lse, normaliser: 1.0, ..RowStats::zeroed() };
                    let own = match lse {
                        f32::NEG_INFINITY => blank,
                        _ => RowStats { offset: -lse, delta: simd.sum_each([sum; 4])[0] - dlse, sink_p, ..blank },
                    };
                    // SAFETY: each row goes to one thread.
                    unsafe { shared.part(index, 1)[0] = own };
                }
            },
        );
    });
    Ok(all)
}

pub(super) fn write_dsinks(attention: &Attention<View<'_>>, rows: &[RowStats], dsinks: ViewMut<'_>, threads: Threads) {
    let problem = attention.problem();
    // Rows that belong to no sequence are padding, and may hold anything.
    let claimed = attention.extras().get(Extra::CuSeqlensQ).map(|starts| starts.integer(0, problem.sequences()));
    let (length, dsinks) = (claimed.map_or(problem.q_len(), |end| end as usize), Target::new(dsinks));
    threads.share(problem.heads(), 8 * problem.batch() * length, &|heads| {
        for head in heads {
            let term = |row: usize| {
                let RowStats { sink_p, delta, .. } = rows[lse_index(problem, [row / length, row % length, head])];
                if sink_p == 0.0 { 0.0 } else { f64::from(sink_p) * f64::from(delta) }
            };
            let total = (0..problem.batch() * length).fold(0.0, |total, row| total - term(row));
            // SAFETY: each head goes to one thread.
            unsafe { dsinks.set([0; 3], head, total as f32) };
        }
    });
}

/// Zeroes the rows of dq, and the slots of dk and dv, that no job writes, and the gradients of the bias and score
/// tensors.
pub(super) fn clear_unreached(
    attention: &Attention<View<'_>>,
    gradients: &mut Gradients<ViewMut<'_>>,
    threads: Threads,
) {
    let problem = attention.problem();
    let sequences = || attention.sequences().take(if problem.rows() == 0 { 0 } else { problem.sequences() });
    let shifted = |range: Range<usize>, by: usize| range.start + by..range.end + by;
    let rows = |it: Sequence| shifted(queries_seeing(&it, &seen_keys(&it)), it.batch * problem.q_len() + it.rows.start);
    let slots = |it: Sequence| shifted(seen_keys(&it), it.kv_batch * problem.kv_len() + it.slots.start);

    clear_between(&mut gradients.q, &mut sequences().map(rows), threads);
    clear_between(&mut gradients.k, &mut sequences().map(slots), threads);
    clear_between(&mut gradients.v, &mut sequences().map(slots), threads);
    for gradient in gradients.score_tensors.iter_mut().flatten().chain(&mut gradients.bias) {
        clear_between(gradient, &mut std::iter::empty(), threads);
    }
}

/// Zeroes all but the rising ranges that are `kept`, which count along the first two axes together.
fn clear_between(tensor: &mut ViewMut<'_>, kept: &mut dyn Iterator<Item = Range<usize>>, threads: Threads) {
    let layout = *tensor.layout();
    if layout.is_empty() {
        return;
    }
    let [batches, length, heads, width] = layout.shape();
    // SAFETY: it is the same view, which stays borrowed.
    let target =
        AnyTarget::new(unsafe { ViewMut::from_raw_parts(tensor.as_mut_ptr(), layout) }.expect("it is aligned"));
    let mut start = 0;
    for kept in kept.chain(std::iter::once(batches * length..batches * length)) {
        if kept.start > start {
            threads.share((kept.start - start) * heads, width, &|rows| {
                for (position, head) in rows.map(|row| (start + row / heads, row % heads)) {
                    // SAFETY: each row goes to one thread.
                    unsafe { target.clear([position / length, position % length, head]) };
                }
            });
        }
        start = kept.end;
    }
}
