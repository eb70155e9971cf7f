//! Merging results over different keys by their log-sum-exp.

use heedful_core::{Merge, Output, View, ViewMut};

use crate::rows::{AnySource, AnyTarget, RowBuffer, RowIndex};
use crate::shared::Shared;
use crate::simd::{Simd, WithSimd};
use crate::threads::Threads;

/// The arguments of a call whose outputs have been checked.
pub(crate) struct Merging<'a> {
    pub merge: &'a Merge<'a, View<'a>>,
    pub out: ViewMut<'a>,
    pub lse: Option<&'a mut [f32]>,
    pub threads: Threads,
}

impl WithSimd for Merging<'_> {
    type Output = ();

    fn run<S: Simd>(self, simd: S) {
        let ([batches, q_len, heads, width], parts) = (self.merge.out_shape(), self.merge.parts());
        let (out, lse) = (AnyTarget::new(self.out), self.lse.map(Shared::new));
        // The sums of a row of any width, without a buffer of that width.
        let pieces = || (0..width).step_by(RowBuffer::WIDTH).map(|start| start..width.min(start + RowBuffer::WIDTH));
        self.threads.share(batches * q_len * heads, (parts.len() + 1) * (width + 1), &|rows| {
            let (mut sums, mut part) = (RowBuffer::new(), RowBuffer::new());
            for row in rows {
                let at @ [batch, query, head] = [row / heads / q_len, row / heads % q_len, row % heads];
                let merged = Row::new(parts, at, (batch * heads + head) * q_len + query);
                if let Some(lse) = &lse {
                    // SAFETY: each row goes to one thread.
                    unsafe { lse.part(merged.index, 1)[0] = merged.lse() };
                }
                for piece in pieces() {
                    let (sums, part) = (sums.vectors::<S>(piece.len()), part.vectors::<S>(piece.len()));
                    simd.enter(
                        #[inline(always)]
                        || {
                            sums.fill(simd.zero());
                            for (out, weight) in merged.weighted() {
                                AnySource::new(out).widen_part(simd, merged.at, piece.clone(), part);
                                for (sum, &part) in sums.iter_mut().zip(&*part) {
                                    *sum = simd.mul_add(part, simd.splat(weight), *sum);
                                }
                            }
                            // SAFETY: each row goes to one thread, and the output overlaps nothing.
                            unsafe { out.part(piece.clone()).narrow(simd, at, sums, 1.0) };
                        },
                    );
                }
            }
        });
    }
}

/// The softmax over one row's parts.
struct Row<'a> {
    parts: &'a [Output<View<'a>>],
    at: RowIndex,
    /// Its place in a log-sum-exp.
    index: usize,
    max: f32,
    sum: f32,
}

impl<'a> Row<'a> {
    fn new(parts: &'a [Output<View<'a>>], at: RowIndex, index: usize) -> Self {
        let row = Self { parts, at, index, max: 0.0, sum: 1.0 };
        let row = Self { max: row.logits().map(|(_, lse)| lse).fold(f32::NEG_INFINITY, f32::max), ..row };
        Self { sum: row.weighted().map(|(_, weight)| weight).sum(), ..row }
    }

    /// The parts that saw a key. The others' outputs may hold anything.
    fn logits(&self) -> impl Iterator<Item = (&'a View<'a>, f32)> {
        let all = self.parts.iter().map(|part| (&part.out, part.lse.get([0, 0, 0, self.index])));
        all.filter(|&(_, lse)| lse != f32::NEG_INFINITY)
    }

    fn weighted(&self) -> impl Iterator<Item = (&'a View<'a>, f32)> {
        self.logits().map(|(out, lse)| (out, (f64::from(lse) - f64::from(self.max)).exp() as f32 / self.sum))
    }

    fn lse(&self) -> f32 {
        self.max + self.sum.ln()
    }
}
