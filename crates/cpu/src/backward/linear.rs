//! The parts of a backward pass that need no product, and are one pass over memory each.

use std::ops::Range;

use heedful_core::{Attention, Backward, Extra, Gradients, Result, Sequence, Tensor, View, ViewMut, try_filled};

use super::job::{queries_seeing, seen_keys};
use crate::head::lse_index;
use crate::rows::{AnySource, AnyTarget, RowBuffer, Target};
use crate::shared::Shared;
use crate::simd::Simd;
use crate::threads::Threads;

/// `dout·out − dlse` for each row: the weighted mean of the gradients of its weights.
pub(super) fn means<S: Simd>(simd: S, backward: &Backward<View<'_>>, threads: Threads) -> Result<Vec<f32>> {
    let problem = backward.attention().problem();
    let [_, q_len, heads, width] = problem.out_shape();
    let mut means = try_filled("a number for each row", 0.0, problem.rows())?;
    let (shared, [out, dout]) =
        (Shared::new(&mut means), [&backward.output().out, backward.dout()].map(AnySource::new));
    threads.share(problem.rows(), 2 * width, &|rows| {
        let [mut out_row, mut dout_row] = [const { RowBuffer::new() }; 2];
        let (out_row, dout_row) = (out_row.vectors::<S>(width), dout_row.vectors::<S>(width));
        simd.enter(
            #[inline(always)]
            || {
                for row in rows {
                    let at = [row / heads / q_len, row / heads % q_len, row % heads];
                    out.widen(simd, at, out_row);
                    dout.widen(simd, at, dout_row);
                    let mut sum = simd.zero();
                    for (&out, &dout) in out_row.iter().zip(&*dout_row) {
                        sum = simd.mul_add(out, dout, sum);
                    }
                    let index = lse_index(problem, at);
                    let dlse = backward.dlse().map_or(0.0, |dlse| dlse.get([0, 0, 0, index]));
                    // SAFETY: each row goes to one thread.
                    unsafe { shared.part(index, 1)[0] = simd.sum_each([sum; 4])[0] - dlse };
                }
            },
        );
    });
    Ok(means)
}

pub(super) fn write_dsinks(backward: &Backward<View<'_>>, means: &[f32], dsinks: ViewMut<'_>, threads: Threads) {
    let (attention, problem) = (backward.attention(), backward.attention().problem());
    let sinks = attention.extras().get(Extra::Sinks).expect("the gradient was checked to have an input");
    // Rows that belong to no sequence are padding, and may hold anything.
    let claimed = attention.extras().get(Extra::CuSeqlensQ).map(|starts| starts.integer(0, problem.sequences()));
    let (length, dsinks) = (claimed.map_or(problem.q_len(), |end| end as usize), Target::new(dsinks));
    threads.share(problem.heads(), 8 * problem.batch() * length, &|heads| {
        for head in heads {
            let sink = f64::from(sinks.get([0, 0, 0, head]));
            let term = |row: usize| {
                let index = lse_index(problem, [row / length, row % length, head]);
                let lse = f64::from(backward.output().lse.get([0, 0, 0, index]));
                let has_no_weight = sink == f64::NEG_INFINITY || lse == f64::NEG_INFINITY;
                if has_no_weight { 0.0 } else { (sink - lse).exp() * f64::from(means[index]) }
            };
            let total = (0..problem.batch() * length).fold(0.0, |total, row| total - term(row));
            // SAFETY: each head goes to one thread.
            unsafe { dsinks.set([0; 3], head, total as f32) };
        }
    });
}

/// Zeroes the rows of dq, and the slots of dk and dv, that no job writes, and all of dbias.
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
    if let Some(dbias) = &mut gradients.bias {
        clear_between(dbias, &mut std::iter::empty(), threads);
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
        threads.share((kept.start - start) * heads, width, &|rows| {
            for (position, head) in rows.map(|row| (start + row / heads, row % heads)) {
                // SAFETY: each row goes to one thread.
                unsafe { target.clear([position / length, position % length, head]) };
            }
        });
        start = kept.end;
    }
}
