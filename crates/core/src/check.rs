//! Judging a result against the reference, element by element.

use std::fmt;

pub use crate::reference::RowIndex;
use crate::reference::backward::{Gradient, Wanted, for_each_element};
use crate::reference::{Row, for_each_row};
use crate::tolerance::Tolerance;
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
        for (channel, (&expected, tolerance)) in row.out.iter().zip(tolerance.out).enumerate() {
            let given = out.get([at.batch, at.query, at.head, channel]).into();
            report.out.add(Comparison { row: at, channel: Some(channel), given, expected, tolerance }, note);
        }
        if let Some(lse) = lse {
            // Rounded first, since a log-sum-exp may be finite in f64 and not in f32.
            let (given, expected) = (lse[at.lse_index(problem)].into(), (row.lse as f32).into());
            report.lse.add(Comparison { row: at, channel: None, given, expected, tolerance: tolerance.lse }, note);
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

/// Compares gradients with the reference's, which it derives from the same `out` and log-sum-exp: check those apart.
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
    let wanted = Wanted { bias: gradients.bias.is_some(), sinks: gradients.sinks.is_some(), position: &wanted };
    let tensors = [Some(gradients.q), Some(gradients.k), Some(gradients.v), gradients.bias, gradients.sinks];
    let mut tallies = [Tally::default(); 5];
    for_each_element(backward, wanted, progress, |gradient, index, element| {
        let tensor = tensors[gradient as usize].expect("only what is wanted is computed");
        let row = match (gradient, index) {
            (Gradient::Q | Gradient::K | Gradient::V, [batch, query, head, _]) => RowIndex { batch, head, query },
            (Gradient::Bias | Gradient::Sinks, [batch, head, query, _]) => RowIndex { batch, head, query },
        };
        // A gradient may be finite in f64 and not in its dtype.
        let stored = tensor.layout().dtype().round(element.value);
        let (given, expected) = (tensor.get(index).into(), if stored.is_finite() { element.value } else { stored });
        let comparison = Comparison { row, channel: Some(index[3]), given, expected, tolerance: element.error };
        tallies[gradient as usize].add(comparison, |_| ());
    })?;
    let [q, k, v, bias, sinks] = tallies;
    Ok(GradientReport { q, k, v, bias, sinks })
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
}

impl GradientReport {
    /// Whether every element is within its tolerance.
    pub fn passed(&self) -> bool {
        [self.q, self.k, self.v, self.bias, self.sinks].iter().all(|tally| tally.failed == 0)
    }
}

impl fmt::Display for GradientReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dq: {}; dk: {}; dv: {}", self.q, self.k, self.v)?;
        let optional = [("dbias", self.bias), ("dsinks", self.sinks)];
        optional
            .iter()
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
    /// Whether every element is within its tolerance.
    pub fn passed(&self) -> bool {
        self.out.failed == 0 && self.lse.failed == 0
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

/// The comparisons of one tensor, summed up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// How many elements were compared.
    pub compared: u64,
    /// How many were outside their tolerance.
    pub failed: u64,
    /// How many were NaN or infinite on both sides, where agreement says little.
    pub non_finite: u64,
    /// The first of those that used the largest share of their tolerance.
    pub worst: Option<Comparison>,
    squared_error: f64,
}

impl Tally {
    /// The root of the mean squared error.
    pub fn rms_error(&self) -> f64 {
        (self.squared_error / self.compared.max(1) as f64).sqrt()
    }

    pub(crate) fn add(&mut self, comparison: Comparison, note_failure: impl Fn(Comparison)) {
        let failed = comparison.share() > 1.0;
        if failed {
            note_failure(comparison);
        }
        self.merge(Self {
            compared: 1,
            failed: failed.into(),
            non_finite: (!comparison.given.is_finite() && !comparison.expected.is_finite()).into(),
            worst: Some(comparison),
            squared_error: comparison.error().powi(2),
        });
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.compared += other.compared;
        self.failed += other.failed;
        self.non_finite += other.non_finite;
        self.squared_error += other.squared_error;
        if other.worst.map(Comparison::share) > self.worst.map(Comparison::share) {
            self.worst = other.worst;
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.worst {
            None => write!(f, "no elements"),
            Some(worst) if self.failed == 0 => {
                write!(
                    f,
                    "all {} elements within tolerance (at most {:.0}% of it)",
                    self.compared,
                    100.0 * worst.share()
                )
            }
            Some(worst) => write!(f, "{} of {} elements outside tolerance, worst {worst}", self.failed, self.compared),
        }?;
        match self.non_finite {
            0 => Ok(()),
            count => write!(f, ", with {count} NaN or infinite on both sides"),
        }
    }
}

/// One element beside the reference's.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// Its row.
    pub row: RowIndex,
    /// Its channel; the log-sum-exp has none.
    pub channel: Option<usize>,
    /// The value that was checked.
    pub given: f64,
    /// The reference's value.
    pub expected: f64,
    /// The largest difference that rounding explains.
    pub tolerance: f64,
}

impl Comparison {
    /// The error over the tolerance: above 1 is a failure. A NaN or an infinity on one side only is infinitely wrong.
    pub fn share(self) -> f64 {
        match self.error() {
            0.0 => 0.0,
            error if error.is_finite() && !self.tolerance.is_nan() => error / self.tolerance,
            _ => f64::INFINITY,
        }
    }

    fn error(self) -> f64 {
        let same = self.given == self.expected || self.given.is_nan() && self.expected.is_nan();
        if same { 0.0 } else { (self.given - self.expected).abs() }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RowIndex { batch, head, query } = self.row;
        write!(f, "at batch {batch}, head {head}, query {query}")?;
        if let Some(channel) = self.channel {
            write!(f, ", channel {channel}")?;
        }
        write!(
            f,
            ": {:?} where the reference has {:?} ± {:.1e}",
            self.given as f32, self.expected as f32, self.tolerance
        )
    }
}
