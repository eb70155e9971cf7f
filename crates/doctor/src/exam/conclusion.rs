//! From what the checks found to a report.

use itertools::Itertools;

use super::{Exam, Known, Seen};
use crate::kind::Reach;
use crate::report::{CheckResult, MOST_ALSO_FITS, Picture, Status};
use crate::words::{count, list};
use crate::{Call, Contract, Finding, Kind, Report, Reproducer, Saved, Verdict};

/// Pictures take a call for each slice of the keys.
const MOST_KEYS_PICTURED: usize = 1024;

/// How a smaller call is known to show the same fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Symptom {
    Wrong,
    Trespass,
    Crash,
    /// It does not show each time.
    Unsteady,
    /// No single call shows it, or trying again costs too much.
    Elusive,
}

/// A finding, with all that it takes to shrink its call once every other fault is known.
pub(super) struct Draft {
    pub kind: Kind,
    pub symptom: Symptom,
    pub call: Call,
    /// What was known before it.
    pub known: Known,
    pub literal: Reproducer,
    also_fits: Vec<Kind>,
    evidence: String,
}

impl Exam<'_> {
    /// Reports a fault that makes `seen` wrong. Whatever undoes or avoids it goes into `known` afterwards.
    pub(crate) fn find(&mut self, kind: Kind, also_fits: &[Kind], evidence: String, seen: &Seen) {
        self.find_as(kind, also_fits, evidence, Symptom::Wrong, seen);
    }

    pub(crate) fn find_as(&mut self, kind: Kind, also_fits: &[Kind], evidence: String, symptom: Symptom, seen: &Seen) {
        self.record(kind, also_fits, evidence, symptom, &seen.call, &seen.literal);
    }

    pub(super) fn record(
        &mut self,
        kind: Kind,
        also_fits: &[Kind],
        evidence: String,
        symptom: Symptom,
        call: &Call,
        literal: &Reproducer,
    ) {
        if self.plan.contract == Contract::Auto && kind.is_convention() && kind != Kind::EmptyRowNan {
            if !self.adopted.contains(&kind) {
                self.adopted.push(kind);
                self.notes.push(format!("Its convention: {evidence}"));
            }
            return;
        }
        if !self.tally.kinds.contains(&kind) {
            self.tally.kinds.push(kind);
        }
        match self.drafts.iter_mut().find(|draft| draft.kind == kind) {
            Some(draft) if symptom == Symptom::Unsteady => draft.symptom = symptom,
            Some(_) => {}
            None => {
                let (call, known, literal) = (call.clone(), self.known.clone(), literal.clone());
                self.drafts.push(Draft { kind, symptom, call, known, literal, also_fits: also_fits.into(), evidence });
            }
        }
    }

    pub(crate) fn found(&self, kind: Kind) -> bool {
        self.adopted.contains(&kind) || self.drafts.iter().any(|draft| draft.kind == kind)
    }

    pub(crate) fn has_findings(&self) -> bool {
        !self.drafts.is_empty()
    }

    /// Whether the current check has met this fault.
    pub(crate) fn has_just_found(&self, kind: Kind) -> bool {
        self.tally.kinds.contains(&kind)
    }

    pub(crate) fn has_just_failed(&self) -> bool {
        !self.tally.kinds.is_empty()
    }

    pub(crate) fn has_crashed(&self) -> bool {
        !self.tally.crashes.is_empty()
    }

    /// Fails the current check for a fault that is its subject, though another check met it first.
    pub(crate) fn fail_if_found(&mut self, kind: Kind) {
        if self.found(kind) && !self.has_just_found(kind) {
            self.tally.kinds.push(kind);
        }
    }

    /// For a wrong result that its check does not recognise: tries every model of a fault on it.
    pub(crate) fn explain(&mut self, seen: &Seen) {
        // Nearly any model fits a few keys, and none fits a kernel that changes its inputs as it reads them.
        let is_telling =
            seen.call.shape().kv_len >= 16 && seen.shares.out > 4.0 && !self.found(Kind::WritesOutOfBounds);
        let is_first = is_telling && !self.has_just_found(Kind::Unexplained);
        let saved = Saved::new(String::new(), self.known.as_understood(&seen.call), Some(seen.output.clone()));
        let findings = if is_first { crate::saved::fit_models(&saved) } else { Vec::new() };
        for finding in &findings {
            self.find(finding.kind, &finding.also_fits, format!("For {}: {}", seen.call, finding.evidence), seen);
        }
        if findings.iter().any(|finding| matches!(finding.kind, Kind::NoSoftmax | Kind::MaskUnasked)) {
            self.give_up("the kernel computes something else");
        }
        if findings.is_empty() {
            self.find(Kind::Unexplained, &[], seen.describe(), seen);
        }
    }

    /// `kinds` is what a crash means in this check, the likeliest first.
    pub(super) fn report_crashes(&mut self, kinds: &[Kind]) {
        let crashes = std::mem::take(&mut self.tally.crashes);
        let Some(((call, failure), others)) = crashes.split_first() else { return };
        let mut evidence = format!("For {call}, {failure}");
        let others = others.iter().map(|(other, _)| other.to_string()).filter(|other| *other != call.to_string());
        if let others @ [_, ..] = others.unique().collect_vec().as_slice() {
            evidence += &format!(" (and likewise for {})", others.join("; "));
        }
        let symptom = if matches!(failure, crate::Failure::Hung(_)) { Symptom::Elusive } else { Symptom::Crash };
        let literal = Reproducer { call: call.clone(), output: None };
        // A kernel that crashes on some shapes does so in whichever check meets them.
        let kinds = if self.found(Kind::RefusalOrCrash) { &[Kind::RefusalOrCrash] } else { kinds };
        self.record(kinds[0], &kinds[1..], evidence, symptom, call, &literal);
    }

    pub(super) fn conclude(&mut self, checks: Vec<CheckResult>) -> Report {
        let arrays = self.patient.arrays.as_ref().map(|arrays| format!("{arrays}, ")).unwrap_or_default();
        let setting = format!("{arrays}{}, contract {}, {}", self.dtype, self.plan.contract, count(self.calls, "call"));
        let mut report = Report::new(self.patient.kernel.name(), setting);
        report.limits = self.limits.iter().map(|(message, call)| format!("{message} (first for {call})")).collect();
        report.notes = std::mem::take(&mut self.notes);

        let (drafts, all_known) = (std::mem::take(&mut self.drafts), self.known.clone());
        let kinds = drafts.iter().map(|draft| draft.kind).collect_vec();
        let mut consequences = Vec::new();
        for draft in &drafts {
            match root_of(draft, &drafts) {
                Some(cause) => consequences.push((cause, draft)),
                None => {
                    let picture = self.picture(draft);
                    let reproducer = Some(self.shrink(draft, &all_known, &kinds));
                    let (also_fits, evidence) = (draft.also_fits.clone(), draft.evidence.clone());
                    report.findings.push(Finding {
                        also_fits,
                        reproducer,
                        picture,
                        ..Finding::new(draft.kind, evidence)
                    });
                }
            }
        }
        for (cause, draft) in consequences {
            let index = report.findings.iter().position(|finding| finding.kind == cause).unwrap_or(0);
            report.findings[index].absorb(draft.kind, &draft.evidence);
        }
        for finding in &mut report.findings {
            finding.also_fits.truncate(MOST_ALSO_FITS);
        }

        if self.given_up.is_none() && report.findings.is_empty() {
            let probe = self.ordinary(self.sized(64, 64));
            let probe = if self.patient.takes(crate::Feature::Causal) { probe.causal() } else { probe };
            report.picture = self.glance(probe).and_then(|seen| self.draw(&seen));
        }
        let has_worked =
            checks.iter().any(|check| check.name == crate::checks::ORDINARY && check.status == Status::Passed);
        report.clean_verdict = if has_worked { Verdict::Correct } else { Verdict::Inconclusive };
        if !self.adopted.is_empty() {
            report.notes.push(format!("Against the contract flash_attn, that would be {}.", list(&self.adopted)));
        }
        report.checks = checks;
        report
    }

    /// The error and the weights of a finding's call, as the kernel gives them with nothing undone.
    fn picture(&mut self, draft: &Draft) -> Option<Picture> {
        let output = draft.literal.output.as_ref()?;
        self.known = Known::default();
        let is_readable = draft.symptom == Symptom::Wrong && draft.call.shape().kv_len <= MOST_KEYS_PICTURED;
        // Unturned, the identity reads the same through a V that is transposed in blocks.
        let roll = usize::from(draft.kind == Kind::VTileTransposed);
        let weights = is_readable.then(|| self.read_weights(&draft.literal.call, roll)).flatten();
        Picture::new(&draft.literal.call, &output.out, weights.as_ref())
    }

    fn draw(&mut self, seen: &Seen) -> Option<Picture> {
        let weights = self.read_weights(&seen.call, 0);
        Picture::new(&self.known.as_understood(&seen.call), &seen.output.out, weights.as_ref())
    }
}

/// Another finding that accounts for this one: it brings its symptoms with it, or was found first and looks the same.
/// What is unexplained is put down to a fault that can spoil any output, since no check steers clear of all its forms.
fn cause_of<'a>(draft: &Draft, drafts: &'a [Draft]) -> Option<&'a Draft> {
    let brings = |cause: &Draft, effect: &Draft| cause.kind.consequences().contains(&effect.kind);
    let mut earlier = drafts.iter().take_while(|other| other.kind != draft.kind);
    if draft.kind == Kind::Unexplained {
        let is_pervasive = |other: &&Draft| other.kind.reach() == Reach::Anywhere;
        return earlier.find(|other| other.kind.reach() != Reach::Itself).or_else(|| drafts.iter().find(is_pervasive));
    }
    let resembles = |other: &&Draft| other.also_fits.contains(&draft.kind) && !brings(draft, other);
    drafts.iter().find(|other| brings(other, draft)).or_else(|| earlier.find(resembles))
}

/// The finding at the end of the chain of causes, if that is another. A chain that comes round has none.
fn root_of(draft: &Draft, drafts: &[Draft]) -> Option<Kind> {
    let chain = std::iter::successors(cause_of(draft, drafts), |cause| cause_of(cause, drafts))
        .take(drafts.len())
        .collect_vec();
    chain.last().filter(|_| chain.len() < drafts.len()).map(|root| root.kind)
}
