//! Whether a call's result depends on the calls before it, or on chance. Every wrong answer is tried for that anyway,
//! so these only make the sequences of calls that bring it out.

use itertools::iproduct;

use crate::exam::{Exam, Seen, Step, Symptom};
use crate::{AttentionCall, Feature, Kind, ProbeShape, Tensor};

const REPEATS: usize = 10;

/// Two calls on one shape that differ in this, in both orders, each order on a shape of its own. If the first of each
/// pair is right and the second wrong, the kernel kept something; no new process is needed to tell.
pub(super) fn call_order(exam: &mut Exam<'_>) -> Step {
    let differences = [("data", None), ("causal mask", Some(Feature::Causal)), ("scale", Some(Feature::Scale))];
    let mut unused = 3;
    for (what, feature) in
        differences.into_iter().filter(|(_, feature)| feature.is_none_or(|f| exam.patient.takes(f))).collect::<Vec<_>>()
    {
        let mut seconds = Vec::new();
        for is_reversed in [false, true] {
            let shape = exam.sized(16 * unused, 16 * unused);
            let mut pair = [exam.ordinary(shape), exam.ordinary(shape)];
            pair[1].options.causal = feature == Some(Feature::Causal);
            pair[1].options.scale = (feature == Some(Feature::Scale)).then(|| pair[0].scale() / 2.0);
            pair.rotate_left(usize::from(is_reversed));
            let [first, second] = pair.map(|call| exam.glance(call));
            let stays_wrong =
                |seen: &Seen| (0..3).all(|_| exam.glance(seen.call.clone()).is_some_and(|again| again.is_far_off()));
            seconds.extend(
                second
                    .filter(|second| second.is_far_off() && first.is_some_and(|first| first.is_right()))
                    .filter(stays_wrong),
            );
            unused += 2;
        }
        if let [seen, _] = &seconds[..] {
            let evidence = format!(
                "Of two calls on one shape that differ in their {what}, the first is right and the second wrong, whichever comes first."
            );
            exam.find_as(Kind::StaleState, &[], evidence, Symptom::Unsteady, seen);
            break;
        }
    }
    Ok(())
}

pub(super) fn repeats(exam: &mut Exam<'_>) -> Step {
    let base = exam.base;
    let shapes = [
        base.lengths(64, 256),
        base.lengths(1, 1024).stacked([2, 4, 2]),
        base.lengths(130, 300).stacked([1, 2, 2]),
        base.lengths(20, 37),
    ];
    let shapes = shapes.map(|shape| exam.fit(shape));
    for shape in shapes {
        let mut calls = [exam.ordinary(shape), exam.ordinary(shape)];
        calls[1].options.causal = exam.can_use(Feature::Causal) && !exam.known.needs_level_tiles;
        calls[1].dout = exam.can_use(Feature::Backward).then(|| exam.noise(shape.out()));
        let mut steady = [true; 2];
        for turn in (0..REPEATS).map(|turn| turn % 3 / 2) {
            steady[turn] = steady[turn] && exam.observe(calls[turn].clone()).is_some_and(|seen| seen.is_right());
        }
    }
    // Last, since NaN that is left in a kernel's scratch memory may never leave it.
    for (shape, before) in iproduct!([shapes[3], shapes[1]], [Some(shapes[2]), None]) {
        if exam.is_unsteady() {
            break;
        }
        let probe = exam.ordinary(shape);
        if exam.passes(probe.clone()) {
            let poisoned = with_nan(exam, before.unwrap_or(shape));
            exam.tentatively(|exam| exam.measure(poisoned));
            exam.observe(probe);
        }
    }
    [Kind::Race, Kind::StaleState].into_iter().for_each(|kind| exam.fail_if_found(kind));
    Ok(())
}

fn with_nan(exam: &mut Exam<'_>, shape: ProbeShape) -> AttentionCall {
    exam.ordinary(shape).with(|call| call.v = Tensor::filled(shape.v(), f32::NAN))
}
