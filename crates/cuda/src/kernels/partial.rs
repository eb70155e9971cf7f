//! Split-K: a row's partial result over some of its keys, and how such results become the row's own.
//!
//! A partial result leaves its softmax unfinished, as O, `row_sum` and the `row_max` that they are relative to. Unlike
//! an LSE, that pair loses nothing when scores are huge.

use heedful_ptx::Val;
use heedful_ptx::instruction::{Float, Global, Space};

use super::softmax::{Finalized, SoftmaxParamsInKernel, SoftmaxStats};
use super::strided::store_quad;

/// Four adjacent channels of a row, over some of its keys.
#[derive(Clone, Copy)]
pub(crate) struct Partial<'k> {
    pub stats: SoftmaxStats<'k>,
    pub o: [Val<'k, f32>; 4],
}

/// Where a result that has all of its row's keys goes.
#[derive(Clone, Copy)]
pub(crate) struct Destination<'k> {
    /// The row's place in the LSE.
    pub number: Val<'k, i64>,
    /// Its head, if the kernel may have sinks.
    pub head: Option<Val<'k, i32>>,
    /// The start of its output.
    pub row: Val<'k, Global>,
    pub column: Val<'k, i32>,
    pub exists: Val<'k, bool>,
}

impl<'k> Partial<'k> {
    /// That whose [`SoftmaxStats`] and O lie there, or where it is not `wanted` that of no keys.
    pub(crate) fn load_if<S: Space>(wanted: Val<'k, bool>, stats: Val<'k, S>, o: Val<'k, S>) -> Self {
        Self { stats: SoftmaxStats::load_if(wanted, stats), o: o.load_vector_if(wanted).map(|word| word.cast()) }
    }

    pub(crate) fn join(partials: &[Self], softmax: &SoftmaxParamsInKernel<'k>) -> Self {
        let row_max =
            partials[1..].iter().fold(partials[0].stats.row_max, |row_max, partial| row_max.max(partial.stats.row_max));
        let mut joined = [row_max.kernel().value(0.0); 5];
        for partial in partials {
            let factor = softmax.scale.rescale_factor(partial.stats.row_max, row_max);
            joined.iter_mut().zip(&partial.into_array()[1..]).for_each(|(sum, term)| *sum = term.mul_add(factor, *sum));
        }
        let [row_sum, a, b, c, d] = joined;
        Self::from_array([row_max, row_sum, a, b, c, d])
    }

    /// Normalises and writes it. The row's first channels write its LSE too. Gives the normaliser.
    pub(crate) fn finish(self, softmax: &SoftmaxParamsInKernel<'k>, dtype: Float, to: Destination<'k>) -> Val<'k, f32> {
        let Destination { number, head, row, column, exists } = to;
        let Finalized { normaliser, lse, .. } = softmax.finalize(self.stats, head.map(|head| (head, exists)));
        store_quad(dtype, row, column, self.o.map(|o| o * normaliser * softmax.gain), exists);
        softmax.write_lse(number, exists & column.eq(0) & softmax.lse.is_given(), lse);
        normaliser * softmax.gain
    }

    pub(crate) fn into_array(self) -> [Val<'k, f32>; 6] {
        let [a, b, c, d] = self.o;
        [self.stats.row_max, self.stats.row_sum, a, b, c, d]
    }

    pub(crate) fn from_array([row_max, row_sum, o @ ..]: [Val<'k, f32>; 6]) -> Self {
        Self { stats: SoftmaxStats { row_max, row_sum }, o }
    }
}
