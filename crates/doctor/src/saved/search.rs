//! Fitting builds and faults to one saved stage.

use heedful_core::dense::Matrix;
use itertools::{Itertools, iproduct};

use super::fault::Fault;
use super::model::{Build, Prediction, Sample, Stage};
use super::{Saved, candidates};
use crate::expected::{LENIENT, region};
use crate::words::{list, number};
use crate::{Finding, Kind, parallel};

/// Queries go by whole fragments, within which a fault may move their weights.
const BLOCK: usize = 16;
/// The products that one try of one model may take.
const SAMPLE_COST: usize = 1 << 21;
/// How many of the best single faults are tried with every other.
const PAIRED: usize = 4;
/// A model must leave at most this share of the error that it is to explain.
const LEFT_OVER: f64 = 0.25;

/// How a block of queries compares with what is due.
struct Block {
    place: (usize, usize),
    queries: Vec<usize>,
    /// Each element's error over the size of its terms.
    errors: Matrix,
    /// What rounding the scores in f32 may add to that, for each query.
    slack: Vec<f64>,
    /// The sums of given², given · exact and exact².
    sums: [f64; 3],
}

pub(super) struct Search<'a> {
    pub stage: Stage,
    saved: &'a Saved,
    builds: Vec<Build>,
    blocks: Vec<Block>,
    /// The worst block and a few others, each with what was saved of it.
    samples: Vec<(Sample<'a>, Matrix)>,
}

pub(super) struct Fit {
    pub build: Build,
    pub findings: Vec<Finding>,
}

#[derive(Clone)]
struct Theory {
    build: Build,
    faults: Vec<Fault>,
    /// The RMS of the error that it leaves, over that of the values.
    misfit: f64,
}

/// Kernels turn 0/0 into NaN or into zero, as they guard against it or not.
fn error(given: f64, predicted: f64, is_exact: bool) -> f64 {
    match (given.is_finite(), predicted.is_finite()) {
        (true, true) => (given - predicted).abs(),
        (false, false) => 0.0,
        // A hidden score may be saved as any very low number.
        (true, false) if predicted == f64::NEG_INFINITY && given <= -1e4 || !is_exact && given == 0.0 => 0.0,
        _ => f64::INFINITY,
    }
}

fn relative_errors(given: &Matrix, Prediction { values, sizes }: &Prediction, is_exact: bool) -> Matrix {
    let floor = sizes.values().iter().copied().filter(|size| size.is_finite()).fold(1e-30, f64::max) / 1024.0;
    Matrix::from_fn(given.rows(), given.columns(), |row, column| {
        let at = (row, column);
        let size = sizes[at] + values[at].abs();
        error(given[at], values[at], is_exact) / if size.is_finite() { size + floor } else { 1.0 }
    })
}

impl<'a> Search<'a> {
    /// Compares all of `stage` with what is due. `None` if there is nothing to compare.
    pub(super) fn new(saved: &'a Saved, stage: Stage) -> Option<Self> {
        let (shape, mut builds) = (saved.call.shape(), Build::all(saved, stage));
        let queries = (0..shape.q_len).collect_vec();
        let compare_all = |build: Build| -> Option<Vec<Block>> {
            let spans = iproduct!(shape.all_heads(), queries.chunks(8 * BLOCK)).collect_vec();
            let blocks = parallel::map(&spans, |&(place, queries)| {
                compare(&Sample::new(saved, place, queries.into()), stage, build)
            });
            Some(blocks.into_iter().collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
        };
        // Scores may be saved at any step, and weights before they are divided. None of that is a fault.
        let first = Sample::new(saved, shape.all_heads().next()?, queries.iter().copied().take(4 * BLOCK).collect());
        let given = first.given(stage)?;
        let distance = |&build: &Build| misfit(&given, &first.predict(stage, build, &[], false).values);
        let rightful = builds.iter().copied().filter(|build| *build == builds[0] || build.departure(stage).is_none());
        let due = rightful.min_by(|a, b| distance(a).total_cmp(&distance(b)))?;
        builds.sort_by_key(|&build| build != due);

        let blocks = compare_all(due)?;
        let worst = blocks.iter().position_max_by(|a, b| a.total().total_cmp(&b.total()))?;
        let cost = BLOCK * shape.kv_len.max(1) * (shape.head_dim + shape.v_head_dim);
        let spread =
            [worst, blocks.len() - 1, 0, blocks.len() / 2, blocks.len() / 3, blocks.len() * 3 / 4].into_iter().unique();
        let samples = spread.take((SAMPLE_COST / cost).max(2)).map(|index| {
            let sample = Sample::new(saved, blocks[index].place, blocks[index].queries.clone());
            sample.given(stage).map(|given| (sample, given))
        });
        Some(Self { stage, saved, builds, samples: samples.collect::<Option<_>>()?, blocks })
    }

    /// The relative error that an honest kernel of this dtype may leave.
    pub(super) fn strict_unit(&self) -> f64 {
        2.0 * self.saved.call.dtype.roundoff()
            + (self.saved.call.shape().kv_len as f64 + 64.0) * f64::from(f32::EPSILON)
    }

    pub(super) fn is_within(&self, unit: f64) -> bool {
        self.blocks.iter().all(|block| block.wrong(unit).next().is_none())
    }

    /// Rounding touches every row about alike, and is as often up as down.
    pub(super) fn looks_like_rounding(&self) -> bool {
        let rows = self.blocks.iter().flat_map(|block| (0..block.errors.rows()).map(|row| rms(block.errors.row(row))));
        let rows = rows.sorted_by(f64::total_cmp).collect_vec();
        let [given, both, exact] = self.sums();
        let is_even = rows[rows.len() / 2] > rows[rows.len() - 1] / 30.0;
        self.is_within(self.strict_unit()) && (given - 2.0 * both + exact).max(0.0).sqrt() <= LENIENT * exact.sqrt()
            || is_even && (given - 2.0 * both + exact).sqrt() < LENIENT / 2.0 * exact.sqrt()
    }

    /// Where the stage is wrong, and its cosine with what is due.
    pub(super) fn describe(&self) -> (String, f64) {
        let shape = self.saved.call.shape();
        let mut units = [LENIENT, self.strict_unit(), 0.0].into_iter();
        let unit = units.find(|&unit| !self.is_within(unit)).unwrap_or(0.0);
        let wrong = self.blocks.iter().flat_map(|block| block.wrong(unit)).collect_vec();
        let columns = self.blocks[0].errors.columns();
        let place = region([shape.batch, shape.q_len, shape.heads, columns], "query", wrong.iter().copied());
        let place = if self.stage == Stage::Out { place } else { place.replace("channel", "key") };
        let [given, both, exact] = self.sums();
        let total = shape.batch * shape.heads * shape.q_len * columns;
        let nan =
            self.blocks.iter().flat_map(|block| block.errors.values()).filter(|error| error.is_infinite()).count();
        let nan = if nan > 0 { format!(", {nan} of them NaN or infinite") } else { String::new() };
        (
            format!("{} of the {total} elements of {} are wrong{nan} ({place})", wrong.len(), self.stage.name()),
            both / (given * exact).sqrt(),
        )
    }

    fn sums(&self) -> [f64; 3] {
        std::array::from_fn(|sum| self.blocks.iter().map(|block| block.sums[sum]).sum())
    }

    /// The simplest theory that reproduces the stage, if that is wrong and any does.
    pub(super) fn fit(&self) -> Option<Fit> {
        let due = self.theory(self.builds[0], vec![]);
        // A model of rounding would otherwise fit an honest kernel's noise, and one of a lost key a long sequence's.
        if due.misfit < self.saved.call.dtype.roundoff() + 1e-5 && self.is_within(self.strict_unit()) {
            return None;
        }
        let faults = candidates::of(&self.saved.call, self.stage);
        let suits = |build: Build, fault: &Fault| match build {
            Build::Softmax | Build::Masked => true,
            _ if matches!(fault, Fault::Fragment { tile: Some(_), .. }) => false,
            Build::Saved | Build::Ones | Build::Queries => {
                fault.is_of_layout()
                    && !matches!(fault, Fault::KTransposed(_) | Fault::Channels { of_scores: true, .. })
            }
            _ => {
                fault.is_of_layout()
                    || self.stage != Stage::Out && matches!(fault, Fault::Scale(_) | Fault::ScoresIn { .. })
            }
        };
        let with_each = |build: Build, fixed: &[Fault]| {
            let others = faults.iter().filter(|fault| {
                suits(build, fault) && fixed.iter().all(|f| f.kind(&self.saved.call) != fault.kind(&self.saved.call))
            });
            others.map(|&fault| (build, fixed.iter().copied().chain([fault]).collect_vec())).collect_vec()
        };

        let bare = self.try_all(self.builds[1..].iter().map(|&build| (build, vec![])).collect());
        let mut singles = self.try_all(self.builds.iter().flat_map(|&build| with_each(build, &[])).collect());
        singles.extend(self.fitted_scale());
        let simple = self.best(&due, &bare).or_else(|| self.best(&due, &singles));
        // A theory that leaves more than rounding may be hiding a second fault.
        if simple.as_ref().is_some_and(|(misfit, _)| *misfit < 3.0 * self.saved.call.dtype.roundoff() + 1e-4) {
            return simple.map(|(_, fit)| fit);
        }

        let leads = singles.iter().sorted_by(|a, b| a.misfit.total_cmp(&b.misfit));
        let leads = leads.unique_by(|theory| theory.faults[0].kind(&self.saved.call)).take(PAIRED);
        let mut pairs = leads.flat_map(|lead| with_each(lead.build, &lead.faults)).collect_vec();
        // The wrong V leaves nothing of the result, so with a second fault it is no lead.
        let transposed = faults.iter().filter(|fault| matches!(fault, Fault::VTransposed(_))).take(3);
        let misread = transposed.chain(faults.iter().filter(|fault| matches!(fault, Fault::Head(_))).take(2));
        pairs.extend(iproduct!(&self.builds, misread).flat_map(|(&build, &fault)| with_each(build, &[fault])));
        let double = self.best(&due, &self.try_all(pairs));
        match (simple, double) {
            (Some((simple, _)), Some((double, fit))) if double < LEFT_OVER * simple => Some(fit),
            (simple, double) => simple.or(double).map(|(_, fit)| fit),
        }
    }

    fn theory(&self, build: Build, faults: Vec<Fault>) -> Theory {
        let misfits = self
            .samples
            .iter()
            .map(|(sample, given)| misfit(given, &sample.predict(self.stage, build, &faults, false).values));
        Theory { build, misfit: rms(&misfits.collect_vec()), faults }
    }

    fn try_all(&self, theories: Vec<(Build, Vec<Fault>)>) -> Vec<Theory> {
        parallel::map(&theories, |(build, faults)| self.theory(*build, faults.clone()))
    }

    /// The scale that fits best, by a scan and then by thirds.
    fn fitted_scale(&self) -> Option<Theory> {
        let at = |log: f64| self.theory(self.builds[0], vec![Fault::Scale(self.saved.call.scale() * log.exp2())]);
        let scan = (-16..=16)
            .filter(|_| matches!(self.builds[0], Build::Softmax | Build::Masked | Build::Scaled))
            .map(|step| f64::from(step) / 2.0);
        let start = scan.map(|log| (log, at(log).misfit)).min_by(|a, b| a.1.total_cmp(&b.1))?.0;
        let (mut low, mut high) = (start - 0.5, start + 0.5);
        for _ in 0..30 {
            let third = (high - low) / 3.0;
            if at(low + third).misfit < at(high - third).misfit { high -= third } else { low += third }
        }
        // A scale that was merely rounded to 16 bits is no fault.
        (low.abs() > 0.01).then(|| at(low))
    }

    /// The best of `theories`, with those that fit as well, if it reproduces every sample.
    fn best(&self, due: &Theory, theories: &[Theory]) -> Option<(f64, Fit)> {
        let least = theories.iter().map(|theory| theory.misfit).min_by(f64::total_cmp)?;
        let fitting = theories
            .iter()
            .filter(|theory| theory.misfit <= 1.5 * least + 1e-6 && theory.misfit < LEFT_OVER * due.misfit);
        let fitting = fitting.filter(|theory| theory.misfit < LENIENT && self.reproduces(theory)).collect_vec();
        let (first, call) = (fitting.first()?, &self.saved.call);
        let kinds = first.faults.iter().map(|fault| fault.kind(call)).collect_vec();
        let findings = first.faults.iter().map(|fault| {
            let others = first.faults.iter().filter(|other| *other != fault);
            let rivals = fitting.iter().filter(|rival| {
                others.clone().all(|other| rival.faults.iter().any(|f| f.kind(call) == other.kind(call)))
            });
            let mut also_fits = rivals
                .flat_map(|rival| &rival.faults)
                .map(|fault| fault.kind(call))
                .unique()
                .filter(|kind| !kinds.contains(kind))
                .collect_vec();
            also_fits.extend(
                (fault.kind(call) == Kind::HeadDimTruncated
                    && matches!(fault, Fault::Channels { of_scores: false, .. }))
                .then_some(Kind::OutputUnwritten),
            );
            let evidence = format!(
                "A kernel that {} reproduces {} to within {}%; one without {} is off by {}%.",
                list([*fault].iter().chain(others).map(|fault| fault.describe(call))),
                self.stage.name(),
                number(100.0 * first.misfit),
                if kinds.len() > 1 { "these faults" } else { "this fault" },
                number(100.0 * self.theory(first.build, vec![]).misfit),
            );
            Finding { also_fits, ..Finding::new(fault.kind(call), evidence) }
        });
        Some((first.misfit, Fit { build: first.build, findings: findings.collect() }))
    }

    /// A theory that predicts NaN or zeros for everything says nothing of the result but that it is ruined.
    fn reproduces(&self, theory: &Theory) -> bool {
        let is_of_range =
            |fault: &Fault| matches!(fault, Fault::Softmax(_) | Fault::ScoresIn { .. } | Fault::HalfAccumulator { .. });
        self.samples.iter().all(|(sample, given)| {
            let prediction = sample.predict(self.stage, theory.build, &theory.faults, true);
            let is_void = prediction.values.values().iter().all(|value| !value.is_finite())
                && !theory.faults.iter().any(is_of_range);
            !is_void && relative_errors(given, &prediction, false).values().iter().all(|&error| error <= 2.0 * LENIENT)
        })
    }
}

fn rms(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len().max(1) as f64).sqrt()
}

/// The RMS error over the RMS value. An element that is finite on one side only counts as wholly wrong.
fn misfit(given: &Matrix, predicted: &Matrix) -> f64 {
    let pairs = || given.values().iter().zip(predicted.values());
    let size =
        rms(&pairs().filter(|(a, b)| a.is_finite() && b.is_finite()).map(|(a, b)| a.abs().max(b.abs())).collect_vec())
            .max(1e-30);
    rms(&pairs()
        .map(|(&a, &b)| error(a, b, false) / size)
        .map(|error| if error.is_finite() { error } else { 1.0 })
        .collect_vec())
}

fn compare(sample: &Sample<'_>, stage: Stage, build: Build) -> Option<Vec<Block>> {
    let (given, prediction) = (sample.given(stage)?, sample.predict(stage, build, &[], true));
    let mut errors = relative_errors(&given, &prediction, true);
    let is_empty = |row: usize| stage == Stage::Lse && prediction.values[(row, 0)].is_infinite();
    (0..errors.rows()).filter(|&row| is_empty(row)).for_each(|row| errors.row_mut(row).fill(0.0));
    let per_size = (sample.head.q.columns() as f64 + 8.0) * f64::from(f32::EPSILON);
    let slack = sample.score_sizes(&sample.head.forward());
    let block = |first: usize| {
        let rows = first..(first + BLOCK).min(sample.queries.len());
        let pairs = rows.clone().flat_map(|row| given.row(row).iter().zip(prediction.values.row(row)));
        let sums = pairs
            .filter(|(a, b)| a.is_finite() && b.is_finite())
            .fold([0.0; 3], |[x, y, z], (a, b)| [x + a * a, y + a * b, z + b * b]);
        Block {
            place: sample.place,
            queries: sample.queries[rows.clone()].into(),
            errors: Matrix::from_fn(rows.len(), errors.columns(), |row, column| errors[(first + row, column)]),
            slack: slack[rows].iter().map(|size| size * per_size).collect(),
            sums,
        }
    };
    Some((0..sample.queries.len()).step_by(BLOCK).map(block).collect())
}

impl Block {
    fn total(&self) -> f64 {
        self.errors.values().iter().map(|error| error.min(1.0)).sum()
    }

    fn wrong(&self, unit: f64) -> impl Iterator<Item = [usize; 4]> {
        let elements = iproduct!(0..self.errors.rows(), 0..self.errors.columns());
        elements
            .filter(move |&at| self.errors[at] > unit + self.slack[at.0])
            .map(|(row, column)| [self.place.0, self.queries[row], self.place.1, column])
    }
}
