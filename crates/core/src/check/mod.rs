//! Judging a result against the reference, element by element.

mod indexer;
mod tally;

use std::fmt;

pub use self::indexer::{WrongList, check_indexer};
pub use self::tally::{Comparison, Tally};
use crate::expr::MAX_TENSORS;
use crate::extras::SCORE_TENSOR_GRADIENTS;
pub use crate::reference::RowIndex;
use crate::reference::backward::{Gradient, Purpose, Wanted, for_each_element};
use crate::reference::{Row, for_each_row};
use crate::tolerance::{Rounded, Tolerance};
use crate::{Attention, Backward, Gradients, Progress, Result, Tensor, View};

/// Compares `out`, and `lse` if given, with the reference.
pub fn check(
    attention: &Attention<View<'_>>,
    out: View<'_>,
    lse: Option<&[f32]>,
    progress: Progress<'_>,
) -> Result<Report> {
    check_queries(attention, out, lse, 0..attention.problem().q_len(), progress)
}

/// Like [`check`], for some query positions of every head, where the whole would take too long.
///
/// # Panics
/// If a position is not below `q_len`.
pub fn check_queries(
    attention: &Attention<View<'_>>,
    out: View<'_>,
    lse: Option<&[f32]>,
    queries: impl Iterator<Item = usize> + Clone,
    progress: Progress<'_>,
) -> Result<Report> {
    check_noting_failures(attention, out, lse, queries, progress, &|_| ())
}

/// Like [`check_queries`], and shows `note` each element that is outside its tolerance, in any order.
pub fn check_noting_failures(
    attention: &Attention<View<'_>>,
    out: View<'_>,
    lse: Option<&[f32]>,
    queries: impl Iterator<Item = usize> + Clone,
    progress: Progress<'_>,
    note: &(dyn Fn(Comparison) + Sync),
) -> Result<Report> {
    attention.check_shapes(out.layout(), lse.map(<[f32]>::len))?;
    let problem = attention.problem();
    let judge = |row: &Row<'_>| {
        let (at, tolerance) = (row.at, Tolerance::of(problem, row));
        let mut report = Report::default();
        for (channel, Rounded { value: expected, error: tolerance, size }) in tolerance.out.into_iter().enumerate() {
            let given = out.get([at.batch, at.query, at.head, channel]).into();
            report.out.add(Comparison { row: at, channel: Some(channel), given, expected, tolerance }, size, note);
        }
        if let Some(lse) = lse {
            // Rounded first, since a log-sum-exp may be finite in f64 and not in f32.
            let (given, expected) = (lse[at.lse_index(problem)].into(), (row.lse as f32).into());
            report.lse.add(Comparison { row: at, channel: None, given, expected, tolerance: tolerance.lse }, 1.0, note);
        }
        report
    };
    let mut report = Report::default();
    for_each_row(attention, queries, progress, judge, |_, row| {
        report.out.merge(row.out);
        report.lse.merge(row.lse);
    })?;
    Ok(report)
}

/// Compares gradients with the reference's.
///
/// Where the log-sum-exp is too large for f32 to give the weights back, those are the true gradients. Elsewhere they are
/// derived from the same `out` and log-sum-exp, which may be those of longer rows: [`check`] those apart.
pub fn check_gradients(
    backward: &Backward<View<'_>>,
    gradients: &Gradients<View<'_>>,
    progress: Progress<'_>,
) -> Result<GradientReport> {
    check_gradients_at(backward, gradients, |_| true, progress)
}

/// Like [`check_gradients`], for the rows of dq and the slots of dk and dv whose position is `wanted`.
pub fn check_gradients_at(
    backward: &Backward<View<'_>>,
    gradients: &Gradients<View<'_>>,
    wanted: impl Fn(usize) -> bool + Sync,
    progress: Progress<'_>,
) -> Result<GradientReport> {
    backward.check_shapes(gradients)?;
    let (wanted, mut report) = (Wanted::of(gradients, &wanted), GradientReport::default());
    for_each_element(backward, wanted, Purpose::Judging, progress, |gradient, index, element| {
        let [batch, second, third, _] = index;
        let by_position = RowIndex { batch, query: second, head: third };
        let by_head = RowIndex { batch, head: second, query: third };
        let (tensor, tally, row) = match gradient {
            Gradient::Q => (Some(gradients.q), &mut report.q, by_position),
            Gradient::K => (Some(gradients.k), &mut report.k, by_position),
            Gradient::V => (Some(gradients.v), &mut report.v, by_position),
            Gradient::Bias => (gradients.bias, &mut report.bias, by_head),
            Gradient::Sinks => (gradients.sinks, &mut report.sinks, by_head),
            Gradient::ScoreTensor(nth) => (gradients.score_tensors[nth], &mut report.score_tensors[nth], by_head),
        };
        let tensor = tensor.expect("only what is wanted is computed");
        // A gradient may be finite in f64 and not in its dtype.
        let stored = tensor.layout().dtype().round(element.value);
        let (given, expected) = (tensor.get(index).into(), if stored.is_finite() { element.value } else { stored });
        let comparison = Comparison { row, channel: Some(index[3]), given, expected, tolerance: element.error };
        tally.add(comparison, element.size, |_| ());
    })?;
    Ok(report)
}

/// How gradients compare with the reference's. In those of k and v, a [`RowIndex`] names a KV head and a slot.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are the fields of `Gradients`")]
pub struct GradientReport {
    pub q: Tally,
    pub k: Tally,
    pub v: Tally,
    pub bias: Tally,
    pub sinks: Tally,
    pub score_tensors: [Tally; MAX_TENSORS],
}

impl GradientReport {
    /// Whether every element is within its tolerance, and that [shows them to be right](Self::is_inconclusive).
    pub fn passed(&self) -> bool {
        self.tallies().all(|tally| tally.passed())
    }

    /// Whether no element is outside its tolerance, and yet a gradient is [far off](Tally::is_inconclusive).
    pub fn is_inconclusive(&self) -> bool {
        !self.passed() && self.tallies().all(|tally| tally.failed == 0)
    }

    fn tallies(&self) -> impl Iterator<Item = Tally> {
        [self.q, self.k, self.v, self.bias, self.sinks].into_iter().chain(self.score_tensors)
    }
}

impl fmt::Display for GradientReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dq: {}; dk: {}; dv: {}", self.q, self.k, self.v)?;
        let optional = [("dbias", self.bias), ("dsinks", self.sinks)];
        optional
            .into_iter()
            .chain(SCORE_TENSOR_GRADIENTS.into_iter().zip(self.score_tensors))
            .filter(|(_, tally)| tally.compared > 0)
            .try_for_each(|(name, tally)| write!(f, "; {name}: {tally}"))
    }
}

/// How a result compares with the reference.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The output's elements.
    pub out: Tally,
    /// The log-sum-exp's elements; empty if none was given.
    pub lse: Tally,
}

impl Report {
    /// Whether every element is within its tolerance, and that [shows them to be right](Self::is_inconclusive).
    pub fn passed(&self) -> bool {
        self.out.passed() && self.lse.passed()
    }

    /// Whether no element is outside its tolerance, and yet the result is [far off](Tally::is_inconclusive).
    pub fn is_inconclusive(&self) -> bool {
        !self.passed() && self.out.failed == 0 && self.lse.failed == 0
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "out: {}", self.out)?;
        if self.lse.compared > 0 {
            write!(f, "; lse: {}", self.lse)?;
        }
        Ok(())
    }
}
