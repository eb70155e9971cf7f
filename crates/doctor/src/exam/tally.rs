//! What the calls so far have exercised.

use std::collections::BTreeSet;

use super::Exam;
use crate::report::Coverage;
use crate::{AttentionCall, Feature, Greeting, Output};

pub(crate) struct Tally {
    pub coverage: Coverage,
    /// Why a kernel with no finding is not known to be correct, beside its parameters.
    pub doubts: Vec<String>,
    /// The widths at which it was right.
    pub widths: BTreeSet<[usize; 2]>,
    exercised: BTreeSet<String>,
    refused: BTreeSet<String>,
    /// Whether the kernel itself offers gradients, and not only its kind of array.
    has_backward: bool,
}

impl Tally {
    pub(super) fn new(greeting: &Greeting) -> Self {
        let coverage =
            Coverage { unexercised: greeting.unused.clone(), fixed: greeting.settled.clone(), ..Coverage::default() };
        let (doubts, widths, exercised, refused) = Default::default();
        Self {
            coverage,
            doubts,
            widths,
            exercised,
            refused,
            has_backward: greeting.features.contains(&Feature::Backward),
        }
    }

    pub(super) fn forget_calls(&mut self) {
        self.exercised.clear();
        self.refused.clear();
    }
}

impl Exam<'_> {
    /// The kernel's parameters that `call` sets.
    fn parameters(&self, call: &AttentionCall, counts: fn(&Feature) -> bool) -> Vec<String> {
        let features = call.needs().chain((call.options.anchor != self.anchor).then_some(Feature::Anchor));
        let knobs = self.patient.knobs.iter().zip(call.memory.knobs).filter(|(_, chosen)| *chosen > 0);
        features.filter(counts).map(|it| it.word().into()).chain(knobs.map(|((name, _), _)| name.clone())).collect()
    }

    pub(super) fn note_answer(&mut self, call: &AttentionCall, output: &Output) {
        let counts: fn(&Feature) -> bool = if output.lse.is_some() { |_| true } else { |it| *it != Feature::Lse };
        self.tally.exercised.extend(self.parameters(call, counts));
        let shape = call.shape();
        let sizes = [shape.batch, shape.heads, shape.q_len, shape.kv_len];
        self.tally.coverage.largest.iter_mut().zip(sizes).for_each(|(largest, size)| *largest = size.max(*largest));
    }

    pub(super) fn note_refusal(&mut self, call: &AttentionCall) {
        self.tally.refused.extend(self.parameters(call, |feature| !feature.is_guessed()));
    }

    pub(super) fn coverage(&self) -> Coverage {
        let mut coverage = self.tally.coverage.clone();
        let features = self.patient.features.iter().filter(|it| it.is_parameter()).chain([&Feature::Backward]);
        let knobs = self.patient.knobs.iter().map(|(name, _)| name.as_str());
        for name in features.map(|feature| feature.word()).chain(knobs) {
            let list = match name {
                _ if self.tally.exercised.contains(name) => &mut coverage.exercised,
                "lse" if self.patient.assumed.contains(&Feature::Lse) => continue,
                _ if self.tally.refused.contains(name) => &mut coverage.refused,
                "backward" if !self.tally.has_backward => continue,
                _ => &mut coverage.unexercised,
            };
            list.push(name.into());
        }
        coverage.widths = self.tally.widths.iter().copied().collect();
        coverage
    }
}
