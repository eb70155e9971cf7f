//! Where finished rows go: to the output, or, when keys are split, to partial results that are merged afterwards.

use std::marker::PhantomData;
use std::ops::Range;
use std::{ptr, slice};

use heedful_core::ViewMut;

use crate::plan::Plan;
use crate::rows::{RowIndex, Target};
use crate::simd::{Simd, Stored, lanes, lanes_mut};
use crate::softmax::{NO_SCORE, Softmax, Summary};

pub(crate) struct Output<'a, S: Simd, T> {
    plan: &'a Plan,
    softmax: Softmax,
    out: Target<'a, T>,
    lse: Option<Shared<'a, f32>>,
    /// For each row and then each split, the weighted sums and one more vector that starts with their [`Summary`].
    partials: Shared<'a, S::Vector>,
}

impl<'a, S: Simd, T: Stored> Output<'a, S, T> {
    pub(crate) fn partial_bytes(plan: &Plan) -> usize {
        let partials = if plan.splits == 1 { 0 } else { plan.problem.rows() * plan.splits };
        partials * (Self::vectors(plan) + 1) * size_of::<S::Vector>()
    }

    #[inline(always)]
    fn vectors(plan: &Plan) -> usize {
        plan.problem.v_head_dim().div_ceil(S::LANES)
    }

    pub(crate) fn new(
        plan: &'a Plan,
        softmax: Softmax,
        out: ViewMut<'a>,
        lse: Option<&'a mut [f32]>,
        partials: &'a mut [S::Vector],
    ) -> Self {
        Self { plan, softmax, out: Target::new(out), lse: lse.map(Shared::new), partials: Shared::new(partials) }
    }

    /// The memory that [`write`](Self::write) will fill.
    #[inline(always)]
    pub(crate) fn addresses(&self, at: RowIndex) -> Range<usize> {
        if self.plan.splits == 1 { self.out.addresses(at) } else { 0..0 }
    }

    /// Takes a row's weighted sums over one split of the keys.
    ///
    /// # Safety
    /// No other thread may be writing this split of this row, or merging.
    #[inline(always)]
    pub(crate) unsafe fn write(&self, simd: S, at: RowIndex, split: usize, sums: &[S::Vector], summary: Summary) {
        if self.plan.splits == 1 {
            // SAFETY: with one split, the whole row is this thread's.
            return unsafe { self.finish(simd, at, sums, summary) };
        }
        let length = sums.len() + 1;
        // SAFETY: each split of each row has a place of its own.
        let partial = unsafe { self.partials.part((self.index(at) * self.plan.splits + split) * length, length) };
        let (partial_sums, partial_summary) = partial.split_at_mut(sums.len());
        partial_sums.copy_from_slice(sums);
        partial_summary[0] = simd.zero();
        lanes_mut(partial_summary)[..2].copy_from_slice(&[summary.max, summary.sum]);
    }

    /// Merges the splits, in order, of the row that is at `index` in the log-sum-exp.
    ///
    /// # Safety
    /// All writes must be over, and no other thread may be merging this row.
    #[inline(always)]
    pub(crate) unsafe fn merge(&self, simd: S, index: usize) {
        let (problem, vectors) = (&self.plan.problem, Self::vectors(self.plan));
        let length = self.plan.splits * (vectors + 1);
        // SAFETY: this row's partial results are this thread's.
        let partials = unsafe { self.partials.part(index * length, length) };
        let max = partials.chunks(vectors + 1).map(|partial| lanes(&partial[vectors..])[0]).fold(NO_SCORE, f32::max);

        // The first split's place collects the total. The sum of weights is corrected and added like any channel.
        let (total, others) = partials.split_at_mut(vectors + 1);
        let correction = self.softmax.correction(simd, simd.splat(lanes(&total[vectors..])[0]), simd.splat(max));
        for sum in total.iter_mut() {
            *sum = simd.mul(*sum, correction);
        }
        for partial in others.chunks(vectors + 1) {
            let correction = self.softmax.correction(simd, simd.splat(lanes(&partial[vectors..])[0]), simd.splat(max));
            for (sum, &part) in total.iter_mut().zip(partial) {
                *sum = simd.mul_add(part, correction, *sum);
            }
        }

        let (sequence, query) = (index / problem.q_len(), index % problem.q_len());
        let at = [sequence / problem.heads(), query, sequence % problem.heads()];
        // SAFETY: the row is this thread's.
        unsafe { self.finish(simd, at, &total[..vectors], Summary { max, sum: lanes(&total[vectors..])[1] }) };
    }

    /// # Safety
    /// No other thread may be finishing this row.
    #[inline(always)]
    unsafe fn finish(&self, simd: S, at: RowIndex, sums: &[S::Vector], summary: Summary) {
        let factor = if summary.sum == 0.0 { 0.0 } else { 1.0 / summary.sum };
        // SAFETY: the row is this thread's, and the outputs were checked to overlap nothing, themselves included.
        unsafe {
            self.out.narrow(simd, at, sums, factor);
            if let Some(lse) = &self.lse {
                lse.part(self.index(at), 1)[0] = self.softmax.lse(summary);
            }
        }
    }

    #[inline(always)]
    fn index(&self, [batch, query, head]: RowIndex) -> usize {
        (batch * self.plan.problem.heads() + head) * self.plan.problem.q_len() + query
    }
}

/// A slice whose parts belong to different threads.
struct Shared<'a, T>(*mut [T], PhantomData<&'a mut [T]>);

// SAFETY: the callers of `part` keep threads apart, and only plain numbers are shared.
unsafe impl<T: bytemuck::Pod> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    fn new(slice: &'a mut [T]) -> Self {
        Self(ptr::from_mut(slice), PhantomData)
    }

    /// # Safety
    /// Nothing else may use these elements while the result lives.
    #[inline(always)]
    unsafe fn part(&self, start: usize, length: usize) -> &'a mut [T] {
        assert!(start + length <= self.0.len());
        // SAFETY: the part is inside the borrowed slice, and the caller's alone.
        unsafe { slice::from_raw_parts_mut(self.0.cast::<T>().add(start), length) }
    }
}
