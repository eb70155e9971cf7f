//! Naming a wrong result by experiments on that very call, whatever code path it takes.
//!
//! The other checks each look for one fault, on shapes of their own. Whatever they do not recognise comes here.

mod gradients;
mod sources;
mod weights;

use itertools::Itertools;

pub(super) use self::sources::has_own_keys;
use super::{likeness, lse, values};
use crate::exam::{Exam, Part, Seen, Step};
use crate::expected::{MOST_WORK, region};
use crate::{AttentionCall, Kind, Saved, Tensor};

pub(super) struct Cause {
    pub kind: Kind,
    pub also_fits: Vec<Kind>,
    /// What shows it, in sentences.
    pub said: String,
}

impl Cause {
    pub(super) fn new(kind: Kind, also_fits: &[Kind], said: impl Into<String>) -> Self {
        Self { kind, also_fits: also_fits.into(), said: said.into() }
    }

    /// With one more look-alike, if it `is_so`.
    pub(super) fn or(mut self, other: Kind, is_so: bool) -> Self {
        self.also_fits.extend(is_so.then_some(other));
        self
    }

    pub(super) fn report(self, exam: &mut Exam<'_>, seen: &Seen) {
        exam.find(self.kind, &self.also_fits, format!("{} {}", seen.describe(), self.said), seen);
    }

    /// Adds it to what the current check has found from the settings alone. That gives way to what was seen of the rows.
    pub(super) fn corroborate(self, exam: &mut Exam<'_>) {
        use Kind::*;
        let prevails = matches!(self.kind, OutputUnwritten | HeadDimTruncated | TileRangeShort | BatchMisread);
        let is_of_gradients = exam.has_just_found(BwdOptionsDiffer) || exam.has_just_found(BwdTailUnmasked);
        // No sum over heads reaches dQ.
        let is_of_dq = exam.has_just_found(BwdHeadReduction) && matches!(self.kind, BwdDeltaWrong | LseWrong | LseBase);
        exam.suspect(
            &[&[self.kind], &self.also_fits[..]].concat(),
            &[],
            prevails && is_of_gradients || is_of_dq,
            &self.said,
        );
    }
}

/// Reports a wrong result that its check does not recognise.
pub(super) fn explain(exam: &mut Exam<'_>, seen: &Seen) {
    // Nearly any model fits a few keys, and none fits a kernel that changes its inputs as it reads them.
    let keys = seen.call.kv_length(seen.worst_row(Part::Out)[0]);
    let is_telling = keys >= 16 && seen.shares.out > 4.0 && !exam.found(Kind::WritesOutOfBounds);
    // Any model that loses all the weights fits an output that has only faded away.
    let size = |out: &Tensor| out.values().iter().map(|value| value * value).sum::<f32>();
    let has_faded = size(&seen.output.out) < 0.01 * size(&seen.expected.output.out);
    let is_first = is_telling && !has_faded && !exam.has_just_found(Kind::Unexplained);
    let saved = Saved::new(String::new(), exam.known.as_understood(&seen.call), Some(seen.output.clone()));
    let mut findings = if is_first { crate::saved::fit_models(&saved) } else { Vec::new() };
    // Beside another fault these only take up what is left over, and each has a check that does not guess.
    if findings.len() > 1 || exam.unless_spoilt().is_err() {
        findings.retain(|finding| !finding.kind.has_own_control());
    }
    // One call cannot tell a wrong default from a factor on any scale.
    let is_of_scale = |kind| matches!(kind, Kind::ScaleWrongDefault | Kind::ScaleFactor);
    for finding in findings.iter_mut().filter(|it| is_of_scale(it.kind) && seen.call.options.scale.is_none()) {
        let told = seen.call.clone().with(|call| call.options.scale = Some(seen.call.scale()));
        let is_default = exam.tentatively(|exam| exam.glance(told)).is_some_and(|told| told.is_right());
        finding.kind = if is_default { Kind::ScaleWrongDefault } else { Kind::ScaleFactor };
        finding.also_fits.retain(|&kind| !is_of_scale(kind));
        finding.also_fits.splice(..0, (!is_default).then_some(Kind::ScaleWrongDefault));
    }
    for finding in &findings {
        exam.find(finding.kind, &finding.also_fits, format!("For {}: {}", seen.call, finding.evidence), seen);
    }
    if findings.iter().any(|finding| matches!(finding.kind, Kind::NoSoftmax | Kind::MaskUnasked)) {
        exam.give_up("the kernel computes something else");
    }
    if findings.is_empty() {
        match cause(exam, seen) {
            Some(cause) => cause.report(exam, seen),
            None => exam.find(Kind::Unexplained, &[], seen.describe(), seen),
        }
    }
}

/// `None` too where a fault that is known could spoil the experiments.
pub(super) fn cause(exam: &mut Exam<'_>, seen: &Seen) -> Option<Cause> {
    if exam.unless_spoilt().is_err() || seen.call.shape().work() > MOST_WORK / 4 {
        return None;
    }
    exam.tentatively(|exam| match seen.culprit() {
        Part::Out => of_the_output(exam, seen),
        Part::Lse => Some(lse::cause(seen)),
        Part::Gradient(input) => gradients::cause(exam, seen, input),
    })
}

fn of_the_output(exam: &mut Exam<'_>, seen: &Seen) -> Option<Cause> {
    let row = seen.worst_row(Part::Out);
    if let Some(cause) = empty_rows(seen).or_else(|| likeness::of(exam, seen)) {
        return Some(cause);
    }
    if seen.output.out.row(row).iter().any(|value| !value.is_finite()) {
        return lost_in_hidden_keys(exam, seen, row);
    }
    let ones = exam.glance(seen.call.levelled(Tensor::filled(seen.call.shape().v(), 1.0)))?;
    values::misplaced_channels(exam, &seen.call, row)
        .map(|(cause, _)| cause)
        .or_else(|| blank(&ones, &[Part::Out]).map(|cause| unless_raw_scores(seen, row, cause)))
        .or_else(|| sources::of_the_output(exam, seen, row))
        .or_else(|| weights::cause(exam, seen, row))
        .or_else(|| sources::beyond_its_channels(exam, seen, row))
}

/// A `row` that is zero for scores of zero, and large for others, has the scores themselves for weights.
fn unless_raw_scores(seen: &Seen, row: [usize; 3], blank: Cause) -> Cause {
    let size = |out: &Tensor| out.row(row).iter().map(|value| value * value).sum::<f32>();
    match size(&seen.output.out) > 16.0 * size(&seen.expected.output.out) {
        true => {
            Cause::new(Kind::NoSoftmax, &[blank.kind], "Those rows are zero where every score is, whatever V holds.")
        }
        false => blank,
    }
}

/// The checks of scales and weights take all rows to be computed alike.
pub(super) fn own_queries(exam: &mut Exam<'_>) -> Step {
    let probe = exam.ordinary(exam.base);
    let seen = exam.need(probe)?;
    let is_open = seen.is_far_off() && exam.unless_spoilt().is_ok();
    if let Some(cause) = is_open.then(|| sources::overwritten(exam, &seen, seen.worst_row(Part::Out))).flatten() {
        cause.report(exam, &seen);
        exam.give_up("rows of its output are overwritten");
    }
    Ok(())
}

/// If the only wrong rows of the output are those that see no key.
pub(super) fn empty_rows(seen: &Seen) -> Option<Cause> {
    let wrong = seen.wrong_rows(Part::Out);
    let has_no_keys = wrong.iter().all(|&[batch, ..]| seen.call.kv_length(batch) == 0);
    (!wrong.is_empty() && wrong.iter().all(|&row| seen.expected.lse(row) == f32::NEG_INFINITY)).then(|| {
        let cause = Cause::new(Kind::EmptyRowNan, &[], "Those queries see no key.");
        cause.or(Kind::ZeroLength, has_no_keys).or(Kind::MaskedTileNan, true)
    })
}

/// For NaN in a row that sees keys, if it is the hidden ones that bring it about.
fn lost_in_hidden_keys(exam: &mut Exam<'_>, seen: &Seen, [batch, query, head]: [usize; 3]) -> Option<Cause> {
    let (call, options) = (&seen.call, seen.call.options.causal(false).window(None, None));
    let bias = exam.known.as_understood(call).score_bias((batch, head), &[query], [0, 0]);
    let hidden_first = bias.row(0).iter().position(|bias| bias.is_finite())?;
    let mut bare = AttentionCall { options, mask: None, bias: None, kv_lengths: None, ..call.clone() };
    bare.memory.chunk = None;
    exam.passes(bare).then(|| match hidden_first {
        0..8 if may_be_split(call) => {
            let said = "That query's last keys are hidden or absent, so that a split may have none. With all keys it is right.";
            Cause::new(Kind::SplitMergeWrong, &[Kind::MaskedTileNan], said)
        }
        _ => Cause::new(Kind::MaskedTileNan, &[], "Those queries see keys, and are right once none is hidden."),
    })
}

/// Whether a kernel would be likely to split this call's keys.
pub(super) fn may_be_split(call: &AttentionCall) -> bool {
    let shape = call.shape();
    shape.q_len <= crate::exam::FEW_QUERIES && shape.kv_len > 128 || call.memory.knobs.iter().any(|&knob| knob > 0)
}

/// If every wrong element of these `parts` is zero, as fresh memory is.
fn blank(seen: &Seen, parts: &[Part]) -> Option<Cause> {
    let wrong =
        |part: Part| seen.errors(part).elements().filter(|&(_, share)| share > 2.0).map(|it| it.0).collect_vec();
    let is_zero = |&part: &Part| part.of(&seen.output).is_some_and(|it| wrong(part).iter().all(|&at| it[at] == 0.0));
    let part = *parts.first().filter(|_| parts.iter().all(is_zero))?;
    let (wrong, given) = (wrong(part), part.of(&seen.output)?);
    let first_channel = wrong.iter().map(|at| at[3]).min()?;
    let place = region(given.shape(), part.row_name(), wrong.iter().copied());
    let control = if part == Part::Out { ", even where V is all ones" } else { "" };
    let said = format!("These hold zeros{control}: {place}.");
    let has_first_channels = wrong.iter().all(|&[b, l, h, _]| given.row([b, l, h]).iter().any(|&value| value != 0.0));
    Some(match first_channel > 0 && has_first_channels {
        true => Cause::new(Kind::HeadDimTruncated, &[Kind::OutputUnwritten], said),
        // A loop that never runs leaves zeros too.
        false => Cause::new(Kind::OutputUnwritten, &[], said).or(Kind::TileRangeShort, !has_first_channels),
    })
}
