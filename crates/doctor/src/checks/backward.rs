//! Gradients, wherever the forward pass is right.

use itertools::{Itertools, iproduct};

use super::explanation;
use crate::exam::{Exam, Seen, Step};
use crate::expected::{GRADIENT_NAMES, LENIENT};
use crate::words::{factor, list, number};
use crate::{AttentionCall, Feature, Kind, ProbeShape, Tensor};

fn probe(exam: &mut Exam<'_>, shape: ProbeShape) -> AttentionCall {
    let dout = exam.noise(exam.fit(shape).out());
    exam.ordinary(exam.fit(shape)).with(|call| call.dout = Some(dout))
}

/// The call, if its output is right and a gradient is not.
fn failure(exam: &mut Exam<'_>, call: AttentionCall) -> Option<Seen> {
    exam.observe(call).filter(|seen| seen.shares.out <= 2.0 && seen.shares.gradients.iter().any(|&share| share > 2.0))
}

fn culprits(seen: &Seen) -> String {
    list(seen.shares.gradients.iter().zip(GRADIENT_NAMES).filter(|(share, _)| **share > 2.0).map(|(_, name)| name))
}

pub(super) fn gradients(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Backward)?;
    let outcome = check(exam);
    if exam.has_just_failed() || outcome.is_err() {
        exam.patient.features.remove(&Feature::Backward);
    }
    outcome
}

fn check(exam: &mut Exam<'_>) -> Step {
    // Whole tiles of every common size, where the first length is not.
    let first = probe(exam, exam.base);
    let first = exam.tentatively(|exam| exam.need(first))?;
    let mut whole = exam.base;
    if first.shares.worst() > 2.0 {
        whole = exam.base.lengths(if exam.base.q_len > 1 { 768 } else { 1 }, 768);
        let call = probe(exam, whole);
        if let Some(seen) = failure(exam, call) {
            return report_factor(exam, &seen);
        }
    } else if exam.unless_spoilt().is_ok() && (0..3).any(|input| is_scaled(&first, input)) {
        return report_factor(exam, &first);
    }

    let stacks = [[2, 3, 3], [1, 6, 2], [2, 4, 1]];
    for shape in stacks.map(|stack| whole.stacked(stack)) {
        let call = probe(exam, shape);
        let Some(seen) = failure(exam, call) else { continue };
        if shape.heads == shape.kv_heads {
            explanation::explain(exam, &seen);
        } else {
            let also_fits = if seen.shares.gradients[0] > 2.0 { vec![Kind::GqaHeadMap] } else { vec![] };
            let evidence = format!(
                "For {}, {} wrong, though right with a KV head for each query head.{}",
                seen.call,
                are(&seen),
                routes(exam, &seen).unwrap_or_default()
            );
            report(exam, Kind::BwdHeadReduction, &also_fits, evidence, &seen);
        }
        break;
    }

    // Padding keys score 0, which is e^120 times the weight of a real key when those score −120.
    let lengths = [(64, 64), (192, 192), (37, 133), (130, 70), (200, 200), (1, 300), (128, 128), (256, 256)];
    let shifts = if exam.unless_found(&[Kind::NoMaxSubtraction, Kind::MaxInitFinite, Kind::ScoreLowPrecision]).is_err()
    {
        &[0.0][..]
    } else {
        &[0.0, -120.0, 120.0]
    };
    for &shift in shifts {
        let lowered = |exam: &mut Exam<'_>, shape: ProbeShape| {
            let call = probe(exam, shape);
            let call = if shift == 0.0 { call } else { exam.shifted(call, shift, |_| true) };
            failure(exam, call)
        };
        let (failed, passed): (Vec<_>, Vec<_>) = lengths
            .iter()
            .map(|&(q_len, kv_len)| lowered(exam, whole.lengths(q_len, kv_len)).ok_or(exam.sized(q_len, kv_len).kv_len))
            .partition_result();
        let Some(seen) = failed.first() else { continue };
        if passed.is_empty() && lowered(exam, whole.lengths(768, 768)).is_some() {
            explanation::explain(exam, seen);
            return Ok(());
        }
        let scores = if shift == 0.0 { String::new() } else { format!(" when every score is near {}", number(shift)) };
        let keys = list(failed.iter().map(|seen| seen.call.shape().kv_len));
        let evidence = format!(
            "{} wrong at {keys} keys{scores}, but not at {}. {}",
            are(seen),
            list(passed.iter().chain(passed.is_empty().then_some(&768))),
            seen.describe()
        );
        report(exam, Kind::BwdTailUnmasked, &[], evidence, seen);
        return Ok(());
    }
    with_options(exam, whole);
    if !exam.has_just_failed() && exam.unless_spoilt().is_ok() && !exam.patient.is_latent() {
        large_products(exam, whole);
    }
    Ok(())
}

/// Under loss scaling, one product of dout and V can pass f16's largest number while every gradient fits in it.
fn large_products(exam: &mut Exam<'_>, whole: ProbeShape) {
    let plain = probe(exam, whole.lengths(whole.q_len.min(64), 256));
    // Where V's signs alternate the output is zero, so that only dP is large.
    let [alternating, constant] = [-1.0, 1.0].map(|sign| {
        plain.clone().with(|call| {
            call.q.update(|_, _| 0.0);
            call.v.update(|[_, key, _, c], value| if c == 0 { 512.0 * [1.0, sign][key % 2] } else { value });
            call.dout.iter_mut().for_each(|dout| dout.update(|at, value| if at[3] == 0 { 256.0 } else { value }));
        })
    });
    let cases = [
        (alternating, Kind::ScoreLowPrecision, "dP, the products of dout and V, is"),
        (constant, Kind::BwdDeltaWrong, "dP is right, but the products in delta, the sum of dout · out, are"),
    ];
    for (call, kind, what) in cases {
        if let Some(seen) = failure(exam, call).filter(|seen| seen.shares.worst().is_infinite()) {
            let evidence = format!("{} With a dout of 256 and values of 512, {what} held in f16.", seen.describe());
            return exam.find(kind, &[Kind::AccumulatorLowPrecision], evidence, &seen);
        }
    }
}

/// Reports the fault that the settings point to, with whatever the gradients themselves show.
fn report(exam: &mut Exam<'_>, kind: Kind, also_fits: &[Kind], evidence: String, seen: &Seen) {
    let cause = explanation::cause(exam, seen);
    exam.find(kind, also_fits, evidence, seen);
    cause.into_iter().for_each(|cause| cause.corroborate(exam));
}

fn are(seen: &Seen) -> String {
    let culprits = culprits(seen);
    format!("{culprits} {}", if culprits.len() > 2 { "are" } else { "is" })
}

/// What a gradient is a multiple of the right one by, if it is one.
pub(super) fn ratio(seen: &Seen, input: usize) -> Option<f64> {
    let (given, exact) = (&seen.output.gradients.as_ref()?[input], &seen.expected.output.gradients.as_ref()?[input]);
    multiple(given, exact)
}

/// What `given` is a multiple of `exact` by, if it is one.
pub(super) fn multiple(given: &Tensor, exact: &Tensor) -> Option<f64> {
    let dot = |a: &Tensor, b: &Tensor| a.values().iter().zip(b.values()).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    let is_parallel = dot(given, exact).powi(2) > 0.999 * dot(given, given) * dot(exact, exact);
    is_parallel.then(|| dot(given, exact) / dot(exact, exact))
}

/// The RMS of a gradient's error over its own. It is infinite if either has NaN.
pub(super) fn relative_error(given: &Tensor, exact: &Tensor) -> f32 {
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>();
    let error = squares(&mut given.values().iter().zip(exact.values()).map(|(given, exact)| given - exact));
    let error = (error / squares(&mut exact.values().iter().copied()).max(1e-12)).sqrt();
    if error.is_nan() { f32::INFINITY } else { error }
}

/// A factor shows in a whole gradient long before any element is beyond what it is allowed.
fn is_scaled(seen: &Seen, input: usize) -> bool {
    ratio(seen, input).is_some_and(|ratio| (ratio - 1.0).abs() > 2.5 * LENIENT)
}

/// For gradients that are wrong on the plainest call.
fn report_factor(exam: &mut Exam<'_>, seen: &Seen) -> Step {
    // A forward pass that is off, and has been allowed for, takes its gradients with it.
    exam.unless_spoilt()?;
    exam.unless_found(&[Kind::LseBase, Kind::LseWrong])?;
    let scale = exam.known.scale(&seen.call);
    let names = [(scale, "the scale"), (1.0 / scale, "1/scale")];
    let factors = (0..3).filter(|&input| seen.shares.gradients[input] > 2.0 || is_scaled(seen, input)).map(|input| {
        Some(format!("{} is {} times what it should be", GRADIENT_NAMES[input], factor(ratio(seen, input)?, &names)))
    });
    match factors.collect::<Option<Vec<_>>>() {
        Some(factors) => exam.find(Kind::BwdScale, &[], format!("For {}, {}.", seen.call, list(factors)), seen),
        None => explanation::explain(exam, seen),
    }
    Ok(())
}

/// How many of V's channels the backward pass handles, if it is the others that make it wrong.
pub(super) fn channels_read(exam: &mut Exam<'_>, seen: &Seen) -> Option<usize> {
    let shape = seen.call.shape();
    let counts = [shape.head_dim, shape.v_head_dim.next_power_of_two() / 2].into_iter().unique();
    // At the base's width, fewer channels would only make any error smaller.
    counts
        .filter(|&count| count < shape.v_head_dim && shape.widths() != exam.base.widths())
        .collect_vec()
        .into_iter()
        .find(|&count| {
            let mut call = seen.call.clone();
            call.dout.iter_mut().for_each(|dout| dout.update(|at, value| if at[3] < count { value } else { 0.0 }));
            seen.is_far_off() && exam.glance(call).is_some_and(|seen| seen.is_right())
        })
}

/// Which KV heads get a gradient when one query head alone has one.
fn routes(exam: &mut Exam<'_>, seen: &Seen) -> Option<String> {
    let (shape, mut strays) = (seen.call.shape(), Vec::new());
    for head in 0..shape.heads {
        let mut call = seen.call.clone();
        call.dout.as_mut()?.update(|at, value| if at[2] == head { value } else { 0.0 });
        let [_, dk, dv] = exam.glance(call)?.output.gradients?;
        for (name, gradient) in [("dK", dk), ("dV", dv)] {
            let reached = gradient
                .elements()
                .filter(|(_, value)| *value != 0.0)
                .map(|(at, _)| at[2])
                .unique()
                .sorted()
                .collect_vec();
            if reached != [head / shape.group_size()] {
                strays.push(format!(
                    "head {head} reaches {} of {name}",
                    crate::words::span("KV head", &reached, usize::MAX)
                ));
            }
        }
    }
    (!strays.is_empty()).then(|| format!(" Alone, {}.", list(strays.iter().take(4))))
}

/// The backward pass has to apply each option again.
fn with_options(exam: &mut Exam<'_>, whole: ProbeShape) {
    let features = [Feature::Causal, Feature::Window, Feature::Mask, Feature::Scale, Feature::Softcap];
    for (feature, (q_len, kv_len)) in iproduct!(features, [(128, 128), (70, 133), (133, 70)]) {
        if !exam.can_use(feature) {
            continue;
        }
        let plain = probe(exam, whole.lengths(q_len, kv_len));
        let mut call = plain.clone();
        match feature {
            Feature::Causal => call.options.causal = true,
            Feature::Window => call.options.window = (Some(40), Some(5)),
            Feature::Mask => {
                call.mask = Some(Tensor::from_fn(call.shape().scores(), |[.., i, j]| f32::from((i + j) % 3 > 0)))
            }
            Feature::Scale => call.options.scale = Some(call.scale() / 2.0),
            _ => call.options.softcap = Some(1.5),
        }
        let Some(seen) = failure(exam, call) else { continue };
        let evidence = format!("The forward pass is right and the backward pass is not. {}", seen.describe());
        let also_fits = match feature {
            Feature::Scale => vec![Kind::BwdScale],
            Feature::Softcap => vec![Kind::CapWrong],
            _ => vec![],
        };
        let has_empty_rows = seen.expected.output.lse.iter().flat_map(Tensor::values).any(|lse| lse.is_infinite());
        let has_nan = seen.output.gradients.iter().flatten().flat_map(Tensor::values).any(|value| !value.is_finite());
        let kind = if has_empty_rows && has_nan { Kind::EmptyRowNan } else { Kind::BwdOptionsDiffer };
        report(exam, kind, &also_fits, evidence, &seen);
        return;
    }
}
