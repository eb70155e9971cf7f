//! One wrong row's weights beside the right ones: first with equal products, and then with the call's own.

use itertools::Itertools;

use super::{Cause, may_be_split};
use crate::Kind::*;
use crate::exam::{Exam, Seen};
use crate::memory::Filler;
use crate::words::{factor, is_about, number, span};
use crate::{AttentionCall, Feature};

/// Smaller weights lose their digits in f16.
const LIGHTEST: f64 = 2e-5;
/// No kernel's tile or split has fewer keys.
const SHORTEST_PIECE: usize = 8;

struct Reading {
    given: Vec<f64>,
    exact: Vec<f64>,
    /// The keys whose weights can be read.
    keys: Vec<usize>,
    /// By how much two logarithms of weights may differ for rounding.
    noise: f64,
}

impl Reading {
    fn new(exam: &mut Exam<'_>, call: &AttentionCall, [batch, query, head]: [usize; 3]) -> Option<Self> {
        let given = exam.read_weights(call, 0)?.row([batch, head, query]).iter().copied().map(f64::from).collect_vec();
        let exact = exam.known.as_understood(call).head((batch, head), &[query]).forward().weights.row(0).to_vec();
        let heaviest = exact.iter().copied().fold(0.0, f64::max);
        let (least, noise) = if exam.is_quantised(call) { (heaviest / 32.0, 0.15) } else { (0.0, 0.03) };
        let keys = exact.iter().positions(|&weight| weight > LIGHTEST.max(least)).collect_vec();
        let is_legible = !keys.is_empty() && given.iter().all(|&weight| weight.is_finite() && weight >= 0.0);
        is_legible.then_some(Self { given, exact, keys, noise })
    }

    /// The logarithm of each weight over the right one, for those that there are.
    fn errors(&self) -> Vec<f64> {
        self.keys.iter().map(|&key| (self.given[key] / self.exact[key]).ln()).filter(|it| it.is_finite()).collect()
    }

    fn spread(&self) -> f64 {
        self.errors().into_iter().minmax().into_option().map_or(0.0, |(low, high)| high - low)
    }

    /// What all weights are multiplied by together.
    fn gain(&self) -> f64 {
        self.given.iter().sum::<f64>() / self.exact.iter().sum::<f64>()
    }

    fn is_off(&self) -> bool {
        self.gain().ln().abs() > self.noise / 2.0
    }

    /// Into how many runs of keys the weights fall, if they are right within each.
    fn pieces(&self) -> Option<usize> {
        let errors = self.errors();
        let runs = errors.chunk_by(|a, b| (a - b).abs() < self.noise).collect_vec();
        let is_flat = runs.iter().all(|run| run.iter().all(|error| (error - run[0]).abs() < 2.0 * self.noise));
        let is_long = (runs.len() - 1) * SHORTEST_PIECE <= errors.len();
        let is_scattered = runs.len() > 8 && runs.iter().filter(|run| run.len() == 1).count() > runs.len() / 2;
        (is_flat && runs.len() > 1 && is_long && !is_scattered).then_some(runs.len())
    }

    /// Whether the weights are in the right proportions up to a large power of two, and from there on are not.
    fn departs_at_a_power_of_two(&self) -> bool {
        let error = |key: &&usize| (self.given[**key] / self.exact[**key]).ln();
        let first = self.keys.iter().find(|key| (error(key) - error(&&self.keys[0])).abs() > self.noise);
        first.is_some_and(|&key| key >= 512 && key - (1 << key.ilog2()) < SHORTEST_PIECE)
    }

    /// Whether the error only ever grows, or only ever shrinks, along the keys.
    fn is_monotonic(&self) -> bool {
        let steps = self.errors().into_iter().tuple_windows().map(|(a, b)| b - a).collect_vec();
        [1.0, -1.0].iter().any(|sign| steps.iter().all(|step| sign * step > -self.noise))
    }

    /// What the scores are multiplied by, if that accounts for the weights.
    fn slope(&self) -> Option<f64> {
        let legible = self.keys.iter().filter(|&&key| self.given[key] > LIGHTEST);
        let points = legible.map(|&key| [self.exact[key].ln(), self.given[key].ln()]).collect_vec();
        let mean = |term: &dyn Fn(&[f64; 2]) -> f64| points.iter().map(term).sum::<f64>() / points.len() as f64;
        let (x, y) = (mean(&|it| it[0]), mean(&|it| it[1]));
        let slope = mean(&|it| (it[0] - x) * (it[1] - y)) / mean(&|it| (it[0] - x).powi(2));
        let residue = mean(&|it| (it[1] - y - slope * (it[0] - x)).powi(2)).sqrt();
        (points.len() >= 6 && residue < self.noise / 2.0 && slope.abs() > 1e-3 && !is_about(slope, 1.0))
            .then_some(slope)
    }

    /// Whether the right weights are all there, in another order.
    fn is_permuted(&self) -> bool {
        let [given, exact] = [&self.given, &self.exact].map(|all| all.iter().sorted_by(|a, b| b.total_cmp(a)));
        self.keys.len() >= 6 && given.zip(exact).take(self.keys.len()).all(|(a, b)| (a / b).ln().abs() < self.noise)
    }
}

pub(super) fn cause(exam: &mut Exam<'_>, seen: &Seen, row @ [batch, query, head]: [usize; 3]) -> Option<Cause> {
    let call = seen.call.clone().with(|call| call.memory.outside = [Filler::Zero; 3]);
    let level = Reading::new(exam, &call.levelled(call.v.clone()), row)?;
    let (scores, cause) = match of_equal_products(&call, &level, batch) {
        Some(cause) => ("With every q·k zero", cause),
        None if level.spread() > level.noise && call.bias.is_some() => {
            ("With every q·k zero", Cause::new(MaskMisread, &[], "has another bias than it was given"))
        }
        None if level.spread() > level.noise => return None,
        None => {
            let own = Reading::new(exam, &call, row)?;
            ("Its weights are right with every q·k zero. With these", of_the_scores(exam, &call, &own)?)
        }
    };
    let said = format!("{scores}, query {query} of head {head} of sequence {batch} {}.", cause.said);
    Some(Cause { said, ..cause }.or(IndexOverflow, level.departs_at_a_power_of_two()))
}

/// Which keys are taken, and how often.
fn of_equal_products(call: &AttentionCall, weights: &Reading, batch: usize) -> Option<Cause> {
    let (all, length, gain) = (weights.given.len(), call.kv_length(batch), weights.gain());
    let extra = (0..all).filter(|&key| weights.exact[key] == 0.0 && weights.given[key] > 1e-6).collect_vec();
    let missing = weights.keys.iter().copied().filter(|&key| weights.given[key] == 0.0).collect_vec();
    let (said, sum) = (|keys: &[usize]| span("key", keys, all), number(gain));
    Some(match (&extra[..], &missing[..], weights.pieces()) {
        ([first, ..], [], _) if *first >= length => {
            Cause::new(TailKeysUnmasked, &[], format!("weighs {} too, beyond its {length}", said(&extra)))
        }
        ([_, ..], [], _) => Cause::new(MaskDropped, &[], format!("weighs the hidden {} too", said(&extra)))
            .or(WindowOffByOne, call.is_banded() && extra.len() == 1),
        ([_, ..], ..) => Cause::new(MaskMisread, &[], format!("weighs {}, and not {}", said(&extra), said(&missing))),
        (.., None) if weights.spread() > 2.0 && weights.is_monotonic() && weights.is_off() => {
            let said =
                format!("has weights that fade from key to key and sum to {sum}, as when each step divides them");
            Cause::new(NormaliserWrong, &[NoRescale], said)
        }
        (_, [_, ..], _) => Cause::new(TileRangeShort, &[], format!("gives no weight to {}", said(&missing)))
            .or(WindowOffByOne, call.is_banded() && missing.len() == 1),
        (.., Some(pieces)) => {
            let said =
                format!("has weights that are right only within each of {pieces} runs of keys, and sum to {sum}");
            // A last tile that is moved back, or clamped, takes some keys twice.
            let is_normalised = !weights.is_off();
            let cause = Cause::new(SplitMergeWrong, &[], said).or(TailKeysUnmasked, is_normalised && pieces <= 3);
            cause.or(NoRescale, !is_normalised).or(NormaliserWrong, !is_normalised)
        }
        _ if weights.spread() < weights.noise && weights.is_off() => {
            let padded = length as f64 / gain;
            let is_padded = gain < 1.0 && (padded - 16.0 * (padded / 16.0).round()).abs() < 0.002 * padded + 0.25;
            let cause = Cause::new(NormaliserWrong, &[], format!("has the right weights times {sum}"));
            // A sum in 16 bits stops growing.
            let cause = cause.or(AccumulatorLowPrecision, gain > 1.0 && length >= 2048);
            let cause = cause.or(TailKeysUnmasked, is_padded).or(ScalesMisapplied, call.memory.fp8.is_some());
            // Equal weights that are subnormal in e4m3 are all rounded alike.
            let cause = cause.or(WeightsUnderflow, call.memory.fp8.is_some() && weights.keys.len() > 64);
            cause.or(MaskDropped, gain < 1.0 && weights.keys.len() < length)
        }
        _ => return None,
    })
}

/// How the scores become weights.
fn of_the_scores(exam: &mut Exam<'_>, call: &AttentionCall, weights: &Reading) -> Option<Cause> {
    let sum = number(weights.gain());
    if weights.keys.iter().any(|&key| weights.given[key] == 0.0) && !weights.is_permuted() {
        let (lost, kept): (Vec<usize>, Vec<usize>) = weights.keys.iter().partition(|&&key| weights.given[key] == 0.0);
        let heaviest = lost.iter().map(|&key| weights.exact[key]).fold(0.0, f64::max);
        let said = format!("loses all its weights up to {}", number(heaviest));
        let is_by_size = !kept.is_empty() && kept.iter().all(|&key| weights.exact[key] >= heaviest);
        if is_by_size && weights.slope().is_none() {
            return Some(Cause::new(WeightsUnderflow, &[], said));
        }
    }
    if weights.spread() < weights.noise {
        let said = format!("has the right weights times {sum}, as when its sum and its output have different maxima");
        return weights.is_off().then(|| Cause::new(NormaliserWrong, &[NoRescale], said));
    }
    if let Some(slope) = weights.slope() {
        let told = call.clone().with(|it| it.options.scale = Some(call.scale()));
        let is_default = call.options.scale.is_none() && exam.patient.takes(Feature::Scale) && exam.passes(told);
        let said = format!("has scores that are {} times the right ones", factor(slope, &[]));
        let cause = Cause::new(if is_default { ScaleWrongDefault } else { ScaleFactor }, &[], said);
        return Some(cause.or(ScalesMisapplied, call.memory.fp8.is_some()));
    }
    if let Some(pieces) = weights.pieces() {
        let said = format!("has weights that are right only within each of {pieces} runs of keys, and sum to {sum}");
        // A running maximum only rises, so what is not rescaled is ever less too heavy.
        let is_unrescaled = weights.is_monotonic() && !may_be_split(call);
        let [kind, other] = if is_unrescaled { [NoRescale, SplitMergeWrong] } else { [SplitMergeWrong, NoRescale] };
        return Some(Cause::new(kind, &[other], said));
    }
    weights
        .is_permuted()
        .then(|| Cause::new(PFragmentPermuted, &[StridesIgnored], "has the right weights on other keys"))
}
