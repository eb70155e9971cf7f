//! Recording what a check has found.

use itertools::Itertools;

use super::controls::{self, Suspects};
use super::draft::Draft;
use super::{Exam, Part, Seen, Symptom};
use crate::kind::Reach;
use crate::words::list;
use crate::{AttentionCall, Contract, Failure, Kind, Reproducer};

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
                let (needs, is_at_large) = (None, false);
                self.drafts.push(Draft {
                    kind,
                    symptom,
                    call,
                    known,
                    literal,
                    also_fits,
                    evidence,
                    needs,
                    is_at_large,
                });
            }
        }
    }

    /// Where every call has one form, no control tells a misreading of it from another fault that moves or loses keys.
    fn fault_of_the_habit(&self, kind: Kind) -> Option<Kind> {
        use Kind::*;
        let (habit, moves_keys) = (
            self.patient.habit,
            [TileRangeShort, TailKeysUnmasked, StridesIgnored, OutputUnwritten, GqaHeadMap, BatchMisread, Unexplained],
        );
        let of_form = habit.listing.map(|_| IndicesMisread).or(habit.packing.map(|_| VarlenMisread));
        of_form.filter(|_| moves_keys.contains(&kind))
    }

    /// Gives the current check's first finding look-alikes: `strong` ones before its own, and `weak` ones after. If they
    /// `prevail`, or it is unexplained, the first of them takes its place.
    pub(crate) fn suspect(&mut self, strong: &[Kind], weak: &[Kind], prevail: bool, remark: &str) {
        let first =
            self.current.kinds.first().and_then(|&kind| self.drafts.iter().position(|draft| draft.kind == kind));
        if let Some(index) = first {
            self.add_suspects(index, Suspects { strong: strong.into(), weak: weak.into(), prevail }, remark);
        }
    }

    fn add_suspects(&mut self, index: usize, Suspects { strong, weak, prevail }: Suspects, remark: &str) {
        let old = self.drafts[index].kind;
        let is_new = |kind: &Kind| *kind == old || self.drafts.iter().all(|draft| draft.kind != *kind);
        let [mut kinds, weak] = [strong, weak].map(|kinds| kinds.into_iter().filter(is_new).collect_vec());
        if old != Kind::Unexplained || kinds.is_empty() && weak.is_empty() {
            kinds.insert(usize::from(prevail).min(kinds.len()), old);
        } else if kinds.is_empty() {
            kinds.clone_from(&weak);
        }
        let draft = &mut self.drafts[index];
        draft.kind = kinds[0];
        draft.also_fits = itertools::chain!(&kinds, &draft.also_fits, &weak).copied().unique().skip(1).collect();
        draft.evidence = format!("{} {remark}", draft.evidence).trim_end().into();
        self.current.kinds.iter_mut().filter(|kind| **kind == old).for_each(|kind| *kind = kinds[0]);
    }

    /// Finds out what a new finding's call needs to go wrong, and adds the causes that this points to.
    pub(super) fn weigh_settings(&mut self, index: usize) {
        let Draft { kind, symptom, ref call, ref known, .. } = self.drafts[index];
        let (call, memory) = (call.clone(), call.memory);
        let is_of_layout = memory.arrangements != [Default::default(); 3] || memory.shared || memory.far.is_some();
        let is_plain = !kind.has_own_control() && !is_of_layout && call.shape().work() > 0;
        if !is_plain || !matches!(symptom, Symptom::Wrong | Symptom::Crash) || self.is_unsteady() {
            return;
        }
        let is_at_large = *known == self.known;
        let all_known = std::mem::replace(&mut self.known, known.clone());
        let seen = (symptom == Symptom::Wrong).then(|| self.tentatively(|exam| exam.glance(call.clone()))).flatten();
        let is_shown = symptom == Symptom::Crash || seen.as_ref().is_some_and(Seen::is_wrong_beyond_doubt);
        let needs = is_shown.then(|| self.needs(&call, seen.as_ref()));
        self.known = all_known;
        let Some(needs) = needs else { return };

        let is_backward = seen.is_some_and(|seen| matches!(seen.culprit(), Part::Gradient(_)));
        let suspects = controls::suspects(kind, &call, &needs, is_backward);
        let is_said = needs.is_empty() || suspects.strong.is_empty() && kind != Kind::Unexplained;
        let remark = format!("It is right with each of: {}.", list(needs.iter().map(|setting| setting.absence())));
        // What an earlier fault may have brought about is put down to that.
        if kind != Kind::Unexplained || self.drafts[..index].iter().all(|other| other.kind.reach() == Reach::Itself) {
            self.add_suspects(index, suspects, if is_said { "" } else { &remark });
        }
        (self.drafts[index].needs, self.drafts[index].is_at_large) = (Some(needs), is_at_large);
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
