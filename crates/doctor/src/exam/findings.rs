//! Recording what a check has found.

use itertools::Itertools;

use super::draft::Draft;
use super::{Exam, Seen, Symptom};
use crate::crop::Crop;
use crate::memory::Pages;
use crate::patient::PAGE_SIZES;
use crate::{AttentionCall, Contract, Failure, Kind, Reproducer, Saved};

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
        call: &AttentionCall,
        literal: &Reproducer,
    ) {
        if self.settings.contract == Contract::Auto && kind.is_convention() && kind != Kind::EmptyRowNan {
            if !self.adopted.contains(&kind) {
                self.adopted.push(kind);
                self.notes.push(format!("Its convention: {evidence}"));
            }
            return;
        }
        if !self.current.kinds.contains(&kind) {
            self.current.kinds.push(kind);
        }
        match self.drafts.iter_mut().find(|draft| draft.kind == kind) {
            Some(draft) if symptom == Symptom::Unsteady => draft.symptom = symptom,
            Some(_) => {}
            None => {
                let (call, known, literal) = (call.clone(), self.known.clone(), literal.clone());
                let also_fits = also_fits.iter().copied().chain(self.fault_of_the_habit(kind)).unique().collect();
                self.drafts.push(Draft { kind, symptom, call, known, literal, also_fits, evidence });
            }
        }
    }

    /// Where every call has one form, no control tells a misreading of it from another fault that moves or loses keys.
    fn fault_of_the_habit(&self, kind: Kind) -> Option<Kind> {
        use Kind::*;
        let (habit, moves_keys) = (
            self.patient.habit,
            [TileRangeShort, TailKeysUnmasked, StridesIgnored, OutputUnwritten, GqaHeadMap, Unexplained],
        );
        let of_form = habit.listing.map(|_| IndicesMisread).or(habit.packing.map(|_| VarlenMisread));
        of_form.filter(|_| moves_keys.contains(&kind))
    }

    /// Makes `suspects` look-alikes of the current check's first finding. If they `prevail`, or it is unexplained, the
    /// first of them takes its place.
    pub(crate) fn suspect(&mut self, suspects: &[Kind], prevail: bool, remark: &str) {
        let Some(first) = self.current.kinds.first_mut() else { return };
        let is_new = |kind: &Kind| self.drafts.iter().all(|draft| draft.kind != *kind);
        let mut kinds = suspects.iter().copied().filter(is_new).collect_vec();
        let Some(draft) = self.drafts.iter_mut().find(|draft| draft.kind == *first) else { return };
        if draft.kind != Kind::Unexplained || kinds.is_empty() {
            kinds.insert(usize::from(prevail).min(kinds.len()), draft.kind);
        }
        (draft.kind, *first) = (kinds[0], kinds[0]);
        draft.also_fits = kinds.iter().chain(&draft.also_fits).copied().unique().skip(1).collect();
        draft.evidence = format!("{} {remark}", draft.evidence);
    }

    /// A kernel that is always packed meets several sequences in checks of other things. If each is right alone, it has
    /// taken one's offset or length for another's.
    pub(super) fn suspect_packing(&mut self) {
        use Kind::*;
        let first = self.current.kinds.first().and_then(|&kind| self.drafts.iter().find(|draft| draft.kind == kind));
        let Some(Draft { kind, call, symptom: Symptom::Wrong, .. }) = first else { return };
        let prevails = matches!(kind, MaskDropped | MaskMisread | TileRangeShort | TailKeysUnmasked | Unexplained);
        let may_be = prevails || matches!(kind, WindowOffByOne | AlibiWrong | LseWrong | BwdTailUnmasked);
        if !may_be || call.memory.packing.is_none() || call.shape().batch < 2 || self.found(VarlenMisread) {
            return;
        }
        let whole = Crop::whole(call.shape());
        let alone = whole.batch.clone().map(|b| Crop { batch: b..b + 1, ..whole.clone() }.of(call)).collect_vec();
        if alone.into_iter().all(|call| self.tentatively(|exam| exam.glance(call)).is_some_and(|seen| seen.is_right()))
        {
            self.suspect(&[VarlenMisread], prevails, "Each of these sequences is right when it is packed alone.");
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
        self.current.kinds.contains(&kind)
    }

    pub(crate) fn has_just_failed(&self) -> bool {
        !self.current.kinds.is_empty()
    }

    pub(crate) fn has_crashed(&self) -> bool {
        !self.current.crashes.is_empty()
    }

    /// Fails the current check for a fault that is its subject, though another check met it first.
    pub(crate) fn fail_if_found(&mut self, kind: Kind) {
        if self.found(kind) && !self.has_just_found(kind) {
            self.current.kinds.push(kind);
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
        if !findings.is_empty() {
            return;
        }
        match is_first.then(|| self.harmless_page_size(seen)).flatten() {
            Some(size) => {
                let evidence = format!("{} With pages of {size} it is right.", seen.describe());
                self.find(Kind::PageTableWrong, &[], evidence, seen);
            }
            None => self.find(Kind::Unexplained, &[], seen.describe(), seen),
        }
    }

    /// For a kernel that is always paged, this is the only control of its paging.
    fn harmless_page_size(&mut self, seen: &Seen) -> Option<usize> {
        let pages = seen.call.memory.pages?;
        PAGE_SIZES.into_iter().filter(|&size| size != pages.size).find(|&size| {
            let call = seen.call.clone().with(|call| call.memory.pages = Some(Pages { size, ..pages }));
            self.tentatively(|exam| exam.glance(call)).is_some_and(|seen| seen.is_right())
        })
    }

    /// `kinds` is what a crash means in this check, the likeliest first.
    pub(super) fn report_crashes(&mut self, kinds: &[Kind]) {
        let crashes = std::mem::take(&mut self.current.crashes);
        let Some(((call, failure), others)) = crashes.split_first() else { return };
        let mut evidence = format!("For {call}, {failure}");
        let others = others.iter().map(|(other, _)| other.to_string()).filter(|other| *other != call.to_string());
        if let others @ [_, ..] = others.unique().collect_vec().as_slice() {
            evidence += &format!(" (and likewise for {})", others.join("; "));
        }
        let symptom = if matches!(failure, Failure::Hung(_)) { Symptom::Elusive } else { Symptom::Crash };
        let literal = Reproducer { call: call.clone(), output: None };
        // A kernel that crashes on some shapes does so in whichever check meets them.
        let kinds = if self.found(Kind::RefusalOrCrash) { &[Kind::RefusalOrCrash] } else { kinds };
        self.record(kinds[0], &kinds[1..], evidence, symptom, call, &literal);
    }
}
