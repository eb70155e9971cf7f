//! From what the checks found to a report.

use itertools::Itertools;

use super::draft::{Draft, root_of};
use super::{Exam, Known, Seen, Symptom};
use crate::report::{MOST_ALSO_FITS, Picture};
use crate::words::{count, list};
use crate::{Feature, Finding, Kind, Report, Verdict};

/// Pictures take a call for each slice of the keys.
const MOST_KEYS_PICTURED: usize = 1024;

impl Exam<'_> {
    /// The findings, each with its reproducer and picture, and the limits and notes.
    pub(crate) fn conclude(&mut self) -> Report {
        let arrays = self.patient.arrays.as_ref().map(|arrays| format!("{arrays}, ")).unwrap_or_default();
        let setting =
            format!("{arrays}{}, contract {}, {}", self.dtype, self.settings.contract, count(self.calls, "call"));
        let mut report = Report::new(self.patient.kernel.name(), setting);
        report.limits = self.limits.iter().map(|(message, call)| format!("{message} (first for {call})")).collect();
        let coverage = self.coverage();
        if coverage.unexercised.is_empty() && self.tally.doubts.is_empty() {
            report.clean_verdict = Verdict::Correct;
        }
        // A check that is made twice says the same again.
        report.notes = self.notes.drain(..).chain(self.tally.doubts.drain(..)).unique().collect();
        report.coverage = Some(coverage);

        let (drafts, all_known) = (std::mem::take(&mut self.drafts), self.known.clone());
        let kinds = drafts.iter().map(|draft| draft.kind).collect_vec();
        let mut consequences = Vec::new();
        for draft in &drafts {
            match root_of(draft, &drafts) {
                Some(cause) => consequences.push((cause, draft)),
                None => {
                    // No file holds a kernel's own random numbers, these gradients or these slopes.
                    let call = &draft.call;
                    let is_saved =
                        call.options.dropout == 0.0 && !call.memory.differentiates_terms && !call.has_batch_slopes();
                    let picture = is_saved.then(|| self.picture(draft)).flatten();
                    let reproducer = is_saved.then(|| self.shrink(draft, &all_known, &kinds));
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
            let probe = if self.patient.takes(Feature::Causal) { probe.causal() } else { probe };
            report.picture = self.glance(probe).and_then(|seen| self.draw(&seen));
        }
        if !self.adopted.is_empty() {
            report.notes.push(format!("Against the contract flash_attn, that would be {}.", list(&self.adopted)));
        }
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
