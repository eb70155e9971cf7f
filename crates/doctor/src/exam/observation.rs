//! Calling the kernel, and setting its answer beside the right one.

use super::{Exam, Seen, Symptom, Untestable};
use crate::expected::{Expected, MOST_WORK};
use crate::memory::Tie;
use crate::patient::Response;
use crate::saved::rounding_of_gradients;
use crate::{AttentionCall, Failure, Feature, Kind, Output, ProbeShape, Reproducer, Tensor};

/// A check gives up after so many crashes: each costs a new process, and they soon say nothing new.
const MOST_CRASHES_IN_A_CHECK: usize = 4;

const MOST_PASSED_OVER: usize = 16;

const ERROR_AS_NAN: &str = "On some numbers it gives an error that it does not on others, which counts as NaN";

impl Exam<'_> {
    /// Makes the call. A wrong answer is checked for being repeatable, and is reported here if it is not.
    pub(crate) fn observe(&mut self, call: AttentionCall) -> Option<Seen> {
        let previous = self.previous.clone();
        let seen = self.glance(call)?;
        // Honest kernels lose digits to enormous scores, and need not lose the same ones each time.
        let mut sums = seen.expected.output.lse.iter().flat_map(Tensor::values);
        let is_enormous = sums.any(|lse| lse.is_finite() && lse.abs() > 32768.0);
        let is_excused = is_enormous && !seen.is_ruined() && !self.is_unsteady();
        if seen.is_far_off()
            && seen.call.dout.is_none()
            && !is_enormous
            && !self.has_findings()
            && self.passed_over.len() < MOST_PASSED_OVER
        {
            self.passed_over.push(seen.call.clone());
        }
        // An emulator leaves nothing to chance.
        if seen.is_right() || is_excused || self.budget.is_some() { Some(seen) } else { self.steady(seen, previous) }
    }

    /// As [`observe`](Self::observe), for a call without which the check cannot go on.
    pub(crate) fn need(&mut self, call: AttentionCall) -> Result<Seen, Untestable> {
        self.observe(call).ok_or_else(|| self.obstacle())
    }

    /// Whether a control gives the right answer, or one near enough to set a fault off against.
    pub(crate) fn passes(&mut self, call: AttentionCall) -> bool {
        self.observe(call).is_some_and(|seen| seen.shares.worst() <= 2.0)
    }

    /// Makes the call once.
    pub(crate) fn glance(&mut self, call: AttentionCall) -> Option<Seen> {
        let call = self.conform(call);
        let (literal, mut output) = self.send(&call)?;
        let mut expected = self.expected(&call);
        if self.known.leaves_gaps {
            let mut gaps = self.gaps(call.shape())?.into_iter();
            output.out.update(|at, value| if gaps.next() == Some(true) { expected.output.out[at] } else { value });
        }
        let mut shares = expected.shares(&output);
        // Where one key has nearly all the weight, a gradient's terms cancel and their rounding does not.
        let is_doubtful = shares.out <= 1.0 && shares.worst() > 1.0 && call.shape().work() <= MOST_WORK;
        if let Some(dout) = call.dout.as_ref().filter(|_| is_doubtful) {
            expected.allow_gradients(&rounding_of_gradients(&self.known.as_understood(&call), &output.out, dout));
            shares = expected.shares(&output);
        }
        Some(Seen { shares, call, output, expected, literal }).inspect(|seen| self.note_result(seen))
    }

    /// What a call that [conforms](Self::conform) should give.
    pub(crate) fn expected(&self, call: &AttentionCall) -> Expected {
        let expected = Expected::of_probe(&self.known.as_understood(call), self.lightest_weight(call));
        expected.marking_empty_rows(self.settings.contract.marks_empty_rows())
    }

    /// The output of a call that serves to measure a fault already seen.
    pub(crate) fn measure(&mut self, call: AttentionCall) -> Option<Tensor> {
        match self.is_unsteady() || self.known.leaves_gaps {
            true => self.observe(call).map(|seen| seen.output.out),
            false => self.exchange(&call).map(|(_, output)| output.out),
        }
    }

    /// Runs `probe`, for which any error is a refusal: it tries something that a kernel need not have thought of.
    pub(crate) fn tentatively<T>(&mut self, probe: impl FnOnce(&mut Self) -> T) -> T {
        let was_tentative = std::mem::replace(&mut self.is_tentative, true);
        let result = probe(self);
        self.is_tentative = was_tentative;
        result
    }

    /// Whether the kernel takes `feature`, and no fault has spoilt it.
    pub(crate) fn can_use(&self, feature: Feature) -> bool {
        self.require(feature).is_ok()
    }

    pub(crate) fn require(&self, feature: Feature) -> Result<(), Untestable> {
        match self.known.unusable.get(&feature) {
            Some(kind) => Err(Untestable(format!("{kind} hides it"))),
            None if self.patient.takes(feature) || feature == Feature::Causal && self.built_in.causal => Ok(()),
            None => Err(Untestable(feature.absence())),
        }
    }

    /// Which elements of the output do not follow V: they are not what a constant V makes them, nor a share of that.
    pub(crate) fn gaps(&mut self, shape: ProbeShape) -> Option<Vec<bool>> {
        if !self.unwritten.contains_key(&shape) {
            // An output that is kept from call to call must not hold the right constant by chance.
            let constants = [1.0, -2.0].map(|sign| sign * (1.0 + (self.calls % 61) as f32 / 64.0));
            let [first, second] = constants.map(|value| self.exchange(&self.constant(shape, value)));
            let (first, second) = (first?.1.out, second?.1.out);
            let follows = |(first, second): (&f32, &f32)| {
                let [a, b, slope] =
                    [first / constants[0], second / constants[1], (first - second) / (constants[0] - constants[1])];
                // An output that is added to follows V too.
                [a, b, slope, (second - first) / constants[1]].iter().any(|share| (share - 1.0).abs() < 0.1)
                    || (a - b).abs() < 0.1 * a.abs()
            };
            self.unwritten
                .insert(shape, first.values().iter().zip(second.values()).map(|pair| !follows(pair)).collect());
        }
        self.unwritten.get(&shape).cloned()
    }

    /// What was sent and received, and the output with known faults undone.
    pub(crate) fn exchange(&mut self, call: &AttentionCall) -> Option<(Reproducer, Output)> {
        self.send(&self.conform(call.clone()))
    }

    fn send(&mut self, call: &AttentionCall) -> Option<(Reproducer, Output)> {
        if let Some(obstacle) = self.patient.obstacle(call) {
            self.current.obstacle.get_or_insert(obstacle);
            return None;
        }
        // With `qv`, the kernel sees other widths than the call has.
        let widths = if call.memory.tie == Some(Tie::Split) { self.base.widths() } else { call.shape().widths() };
        if self.stopped.is_some()
            || self.current.crashes.len() >= MOST_CRASHES_IN_A_CHECK
            || !self.known.admits(call.shape().with_widths(widths))
        {
            return None;
        }
        let mut sent = self.known.on_the_way_in(call);
        // Which queries a packed sequence keeps depends on the anchor that the kernel really has.
        sent.options.anchor = self.known.anchor.unwrap_or(call.options.anchor);
        let response = self.call_in_time(&sent)?;
        sent.options.anchor = call.options.anchor;
        let response = response.or_else(|failure| self.as_nan(&sent, failure));
        let response = response.map_err(|failure| self.note_failure(&sent, failure)).ok()?;
        self.current.answered += 1;
        self.note_answer(call, &response.output);
        (self.previous, self.dterm) = (Some(call.clone()), response.dterm);
        self.accepted.insert(sent.form());

        let output = self.known.on_the_way_out(&response.output);
        let literal = Reproducer { call: sent, output: Some(response.output) };
        self.current.has_trespassed |= response.trespass.is_some();
        let kind = if call.memory.append.is_some() { Kind::AppendWrong } else { Kind::WritesOutOfBounds };
        if let Some(trespass) = response.trespass.filter(|_| !self.found(Kind::WritesOutOfBounds) && !self.found(kind))
        {
            let evidence = format!("For {call}, the kernel {trespass}.");
            self.record(kind, &[], evidence, Symptom::Trespass, call, &literal);
        }
        if response.overwrote && !self.found(Kind::StaleState) {
            let evidence = format!("A call on {call} changes the output that the call before it returned.");
            self.record(Kind::StaleState, &[Kind::WritesOutOfBounds], evidence, Symptom::Elusive, call, &literal);
        }
        if response.transposed && !self.found(Kind::AxisOrder) {
            let (given, due) = (self.patient.order.other().axes(), self.patient.order.axes());
            let evidence = format!("The output comes as {given}, from inputs that are {due}.");
            self.record(Kind::AxisOrder, &[], evidence, Symptom::Elusive, call, &literal);
        }
        Some((literal, output))
    }

    /// An error for these numbers, from a kernel that takes others in the same call, is how it says NaN.
    fn as_nan(&mut self, call: &AttentionCall, failure: Failure) -> Result<Response, Failure> {
        let is_finite =
            [&call.q, &call.k, &call.v].iter().all(|input| input.values().iter().all(|value| value.is_finite()));
        let is_for_the_numbers =
            is_finite && call.mask.is_none() && call.bias.is_none() && self.accepted.contains(&call.form());
        let (true, Failure::Refused(message) | Failure::Failed(message)) = (is_for_the_numbers, &failure) else {
            return Err(failure);
        };
        if !self.notes.iter().any(|note| note.starts_with(ERROR_AS_NAN)) {
            self.notes.push(format!("{ERROR_AS_NAN}: {message}"));
        }
        let output = Output { out: Tensor::filled(call.shape().out(), f32::NAN), lse: None, gradients: None };
        Ok(Response::new(output))
    }

    fn note_failure(&mut self, call: &AttentionCall, failure: Failure) {
        self.current.obstacle.get_or_insert_with(|| failure.to_string());
        match failure {
            Failure::Stopped(reason) => self.stopped = Some(reason),
            Failure::Refused(message) => {
                self.note_refusal(call);
                self.note_limit(call, message);
            }
            Failure::Failed(message) if self.is_tentative => self.note_limit(call, message),
            crash => self.current.crashes.push((call.clone(), crash)),
        }
    }

    /// Messages that differ only in their numbers are one limit.
    fn note_limit(&mut self, call: &AttentionCall, message: String) {
        let wording = |text: &str| text.replace(|c: char| c.is_ascii_digit(), "");
        if !self.limits.iter().any(|(known, _)| wording(known) == wording(&message)) {
            self.limits.push((message, call.to_string()));
        }
    }
}
