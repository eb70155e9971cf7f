//! Finding out the shapes of indices and FP8 scales, and which axes the tensors have. No signature says.

use itertools::Itertools;

use crate::exam::Exam;
use crate::fp8::{Fp8, Grain, Storage};
use crate::{Feature, Memory};

/// Sequences, heads and KV heads. The first are so unlike that few wrong forms get through by broadcasting.
const STACKS: [[usize; 3]; 6] = [[2, 6, 3], [2, 3, 3], [2, 4, 1], [1, 6, 3], [1, 4, 1], [1, 1, 1]];

/// What every call may have to be like.
pub(super) fn habits(exam: &Exam<'_>) -> Vec<Memory> {
    let is_fp8 = exam.settings.fp8 || exam.patient.takes(Feature::NeedsScales);
    let mut habits = if is_fp8 { Vec::new() } else { exam.patient.habits(&[]) };
    // Scales may be optional, and FP8 not.
    if is_fp8 || exam.patient.scaled().contains(&true) {
        habits.extend(exam.patient.habits(&exam.patient.fp8_forms(exam.settings.fp8_scales)));
    }
    habits
}

/// The kernel has answered under one of `habits`, which may have been luck.
pub(super) fn settle_habit(exam: &mut Exam<'_>, habits: &[Memory]) {
    let first = exam.patient.habit;
    let rivals = habits
        .iter()
        .filter(|habit| habit.pages == first.pages && habit.fp8.is_some() == first.fp8.is_some())
        .copied()
        .collect_vec();
    if rivals.len() > 1 {
        exam.patient.habit = Memory { built_in: first.built_in, ..Memory::default() };
        exam.patient.habit = best(exam, &rivals).map_or(first, |best| best.or(exam.patient.habit));
    }
    let habit = exam.patient.habit;
    exam.forms.page_size = habit.pages.map_or(exam.forms.page_size, |pages| pages.size);
    exam.forms.listed = habit.listing.map(|listing| Memory { listing: Some(listing), ..Memory::default() });
    exam.forms.fp8 = habit.fp8;
}

/// Likewise for indices and scales that a call need not have.
pub(super) fn settle_options(exam: &mut Exam<'_>) {
    if exam.forms.listed.is_none() && exam.patient.takes(Feature::Indices) {
        exam.forms.listed = best(exam, &exam.patient.listings());
    }
    if exam.forms.fp8.is_none() && exam.patient.scaled().contains(&true) {
        let forms = exam.patient.fp8_forms(exam.settings.fp8_scales).into_iter();
        let forms = forms.map(|fp8| Memory { fp8: Some(fp8), ..Memory::default() }).collect_vec();
        exam.forms.fp8 = best(exam, &forms).and_then(|memory| memory.fp8);
    }
}

/// Of the forms that the kernel takes on the most heads, the first in which it is right, or else the first.
fn best(exam: &mut Exam<'_>, forms: &[Memory]) -> Option<Memory> {
    let (base, varied) = (exam.base, exam.patient.scaled());
    let small = exam.fit(base.lengths(if base.q_len == base.kv_len { 32 } else { base.q_len.min(16) }, 32));
    for shape in STACKS.map(|stack| small.stacked(stack)).into_iter().chain([base]) {
        let mut wrong = Vec::<Memory>::new();
        for &form in forms {
            let mut call = exam.ordinary(shape);
            let scaled = |fp8: Fp8| Fp8 { varied: [varied[0] && fp8.quantises(0), varied[1], varied[2]], ..fp8 };
            call.memory = Memory { fp8: form.fp8.map(scaled), ..form };
            if form.tie.is_some() {
                call.tie();
            }
            if form.listing.is_some() {
                call.mask = Some(super::crossing::top_k(shape, form, false));
            }
            match exam.tentatively(|exam| exam.glance(call)) {
                Some(seen) if seen.is_right() => {
                    let is_by_sequence = |form: &&Memory| form.fp8.is_some_and(|fp8| fp8.grain == Grain::Sequence);
                    let is_held = exam.patient.takes(Feature::Descales) && !is_by_sequence(&&form);
                    let due = wrong.iter().find(is_by_sequence).filter(|_| is_held).copied();
                    // A kernel that accepts real FP8 tensors is held to them, though it be right on their numbers.
                    let mut real = form;
                    real.fp8
                        .iter_mut()
                        .filter(|it| it.storage == Storage::Held)
                        .for_each(|it| it.storage = Storage::Cache);
                    let due = due.or(wrong.contains(&real).then_some(real));
                    if due.is_none() {
                        doubt_the_scales(exam, form, &wrong);
                    }
                    return due.or(Some(form));
                }
                Some(_) => wrong.push(form),
                None => {}
            }
        }
        if let Some(&first) = wrong.first() {
            return Some(first);
        }
    }
    None
}

/// A kernel that is right only with few scales may be meant for more, and be using the first for all.
fn doubt_the_scales(exam: &mut Exam<'_>, right: Memory, wrong: &[Memory]) {
    let grain = |form: &Memory| form.fp8.map(|fp8| fp8.grain);
    let Some(coarse @ (Grain::Head | Grain::Tensor)) = grain(&right) else { return };
    if let Some(fine) = wrong.iter().filter_map(grain).find(|&other| other != coarse) {
        exam.tally.doubts.push(format!(
            "It is right with an FP8 scale for each {}. It also accepts one for each {}, and is then wrong. Say which \
             it is meant for with --fp8-scales.",
            coarse.name(),
            fine.name()
        ));
    }
}
