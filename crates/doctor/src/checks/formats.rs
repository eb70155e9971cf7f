//! Kernels that compute in 8 bits: finding that out, and the faults that it invites.

use itertools::{Itertools, iproduct};

use super::likeness;
use crate::exam::{Exam, Seen, Step, Symptom, Untestable};
use crate::expected::LIGHTEST_IN_FP8;
use crate::fp8::Fp8;
use crate::patient::INPUTS;
use crate::words::{is_about, list, number};
use crate::{AttentionCall, Kind, Tensor};

/// Keys that score about this far below the heaviest weigh 2⁻¹²: e4m3 loses that, unless it is scaled first.
const DEPTH: f64 = 8.3;

/// A constant V comes out as the number that the kernel reads its byte as.
pub(super) fn decoding(exam: &mut Exam<'_>) -> Step {
    /// With a sign and a mantissa, the largest, and a subnormal.
    const NUMBERS: [f32; 4] = [1.0, -1.75, 448.0, 1.0 / 256.0];
    let fp8 = exam.forms.fp8.filter(|fp8| fp8.stores(2)).ok_or_else(|| Untestable("it takes no FP8 tensors".into()))?;
    exam.unless_spoilt()?;
    let (shape, mut readings) = (exam.sized(16, exam.base.kv_len), Vec::new());
    for value in NUMBERS {
        let seen = exam.need(exam.constant(shape, value).with(|call| call.memory.fp8 = Some(fp8)))?;
        let read = seen.output.out.values()[0];
        let is_constant = seen.output.out.values().iter().all(|&other| is_about(other.into(), read.into()));
        readings.extend(is_constant.then_some((value, read, seen)));
    }
    let Some((_, _, wrong)) = readings.iter().find(|(.., seen)| !seen.is_right()) else { return Ok(()) };
    let (low, high) = readings.iter().map(|(value, read, _)| read / value).minmax().into_option().unwrap_or_default();
    if high - low > 0.1 * high.abs() {
        let read = readings.iter().map(|&(value, read, _)| format!("{value} as {}", number(read.into())));
        exam.find(
            Kind::Fp8Misread,
            &[],
            format!("For {}, a constant V in e4m3 is read: {}.", wrong.call, list(read)),
            wrong,
        );
    } else {
        // One factor on all could be the weights' too, unless the keys have it as well.
        let probe = exam.ordinary(shape).with(|call| call.memory.fp8 = Some(fp8));
        let seen = exam.need(probe)?;
        let Some(cause) = likeness::of(exam, &seen).filter(|cause| cause.kind == Kind::Fp8Misread) else {
            return Err(exam.hidden());
        };
        cause.report(exam, &seen);
    }
    exam.forms.fp8 = None;
    if exam.patient.habit.fp8.is_some() {
        exam.give_up("its FP8 numbers are misread");
    }
    Ok(())
}

/// Quantising is a choice and no fault, so the kernel is held to its formats from here on.
pub(super) fn find_out(exam: &mut Exam<'_>) -> Step {
    let mut narrow = (0..3).filter(|&input| is_quantised(exam, input)).map(|input| INPUTS[input]).collect_vec();
    exam.known.quantises_inputs = !narrow.is_empty();
    if has_coarse_weights(exam) {
        narrow.push("the weights");
        exam.known.lightest_weight = Some(LIGHTEST_IN_FP8);
    }
    if !narrow.is_empty() {
        exam.notes.push(format!("It rounds {} to about 8 bits, and is held to what e4m3 allows.", list(narrow)));
    }
    Ok(())
}

/// Whether the output ignores a change of 1/64 in the lesser numbers of an input, and follows one of a half.
fn is_quantised(exam: &mut Exam<'_>, input: usize) -> bool {
    if exam.patient.habit.fp8.is_some_and(|fp8| fp8.quantises(input)) || exam.patient.is_latent() && input == 2 {
        return false;
    }
    let mut call = exam.ordinary(exam.sized(32, 64));
    for tensor in call.inputs_mut() {
        tensor.update(|_, value| if value.abs() > 1.0 { 2.0f32 } else { 0.5 }.copysign(value));
    }
    let [Some(plain), Some(nudged), Some(pushed)] = [1.0, 1.0 + 1.0 / 64.0, 1.5].map(|factor| {
        let mut call = call.clone();
        call.inputs_mut()[input].update(|_, value| if value.abs() < 1.0 { value * factor } else { value });
        exam.measure(if exam.patient.is_latent() { call.with(AttentionCall::tie) } else { call })
    }) else {
        return false;
    };
    let moved =
        |other: &Tensor| plain.values().iter().zip(other.values()).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    moved(&nudged) < 0.2 * moved(&pushed) / 32.0
}

/// Whether eight weights that are each about 2% below the last come out in a few coarser steps.
fn has_coarse_weights(exam: &mut Exam<'_>) -> bool {
    let shape = exam.sized(16, 64);
    let call = exam.uniform(shape, |[_, key, _, channel]| f32::from(key % 8 == channel));
    let Some(out) =
        exam.measure(exam.stepped(call, 0.018, |key| key % 8)).filter(|_| shape.head_dim.min(shape.v_head_dim) >= 8)
    else {
        return false;
    };
    let steps = out.row([0, shape.q_len - 1, 0])[..8].iter().tuple_windows().map(|(high, low)| high / low - 1.0);
    let (flat, steep): (Vec<_>, Vec<_>) = steps.partition(|step| step.abs() < 0.002);
    flat.len() >= 3 && !steep.is_empty() && steep.iter().all(|step| (0.03..0.3).contains(step))
}

/// With FP8 tensors or without, whichever the kernel takes.
fn forms(exam: &Exam<'_>) -> Vec<Option<Fp8>> {
    [exam.patient.habit.fp8, exam.forms.fp8].into_iter().dedup().collect()
}

/// `call` with the keys that `is_light` about `depth` below the others.
fn lightened(exam: &Exam<'_>, call: AttentionCall, depth: f64, is_light: impl Fn(usize) -> bool) -> AttentionCall {
    let scale = exam.known.scale(&call).abs();
    let step = (1.5 / scale).log2().round().exp2() * scale;
    exam.stepped(call, step, |key| if is_light(key) { (depth / step).round() as usize } else { 0 })
}

/// One heavy key, as a model's first token is, before thousands that together weigh as much.
pub(super) fn light_weights(exam: &mut Exam<'_>) -> Step {
    for (fp8, q_len) in forms(exam).into_iter().cartesian_product([16, 1]) {
        let shape = exam.sized(q_len, 4096);
        let probe = |exam: &Exam<'_>, depth| {
            let call = exam.uniform(shape, |[_, key, _, channel]| f32::from((key > 0) == (channel % 2 == 1)));
            lightened(exam, call, depth, |key| key > 0).with(|call| call.memory.fp8 = fp8)
        };
        let Some(seen) = exam.observe(probe(exam, DEPTH)).filter(|seen| !seen.is_right()) else { continue };
        let [given, due] = [&seen.output.out, &seen.expected.output.out].map(|out| out[[0, shape.q_len - 1, 0, 1]]);
        // Keys that should not be there take from the heavy one too.
        let keeps_heavy = seen.output.out[[0, shape.q_len - 1, 0, 0]] > 0.9 * (1.0 - due);
        if given < 0.25 * due && keeps_heavy && exam.observe(probe(exam, 2.0)).is_some_and(|control| control.is_right())
        {
            let evidence = format!(
                "For {}, the keys that weigh about 2^-12 of the first get {} of the weight together, where {} is due. \
                 At 2^-3 they are right. In e4m3, weights need a factor such as 256 before they are rounded.",
                seen.call,
                number(given.into()),
                number(due.into())
            );
            exam.find(Kind::WeightsUnderflow, &[], evidence, &seen);
            exam.known.lightest_weight = Some(1.0 / 256.0);
            break;
        }
    }
    Ok(())
}

/// A maximum that is allowed to lag leaves weights above 1, for which the factor before the rounding must leave room.
pub(super) fn heavy_weights(exam: &mut Exam<'_>) -> Step {
    let shape = exam.sized(16, 768);
    let gaps = [1.0, 2.0, 2.7, 4.0, 5.4];
    for (fp8, is_rising, gap) in iproduct!(forms(exam), [true, false], gaps) {
        let probe = |exam: &Exam<'_>, gap: f64| {
            let is_low = |key: usize| (key < shape.kv_len / 2) == is_rising;
            exam.rescored(exam.constant(shape, 1.0), 0, |key| -gap * f64::from(is_low(key)))
                .with(|it| it.memory.fp8 = fp8)
        };
        if !exam.is_quantised(&exam.conform(probe(exam, gap))) {
            continue;
        }
        let total = |seen: &Seen| seen.output.out[[0, shape.q_len - 1, 0, 0]];
        let Some(seen) = exam.observe(probe(exam, gap)).filter(|seen| total(seen) < 0.8 && !seen.is_right()) else {
            continue;
        };
        if [0.0, 16.0].into_iter().all(|gap| exam.passes(probe(exam, gap))) {
            let evidence = format!(
                "For {}, the weights sum to {} when half the keys score about {gap} above the others. They sum to 1 \
                 for equal scores, and for a step of 16, which moves any maximum.",
                seen.call,
                number(total(&seen).into())
            );
            exam.find(Kind::WeightsSaturate, &[], evidence, &seen);
            exam.known.needs_level_tiles = true;
            return Ok(());
        }
    }
    match exam.known.lightest_weight.is_some() || exam.known.quantises_inputs || exam.forms.fp8.is_some() {
        true => Ok(()),
        false => Err(Untestable("the kernel's weights have over 8 bits".into())),
    }
}

/// Heavy keys fill the accumulator, and then each tile adds less than its 14th bit, which is all that an FP8 tensor
/// core keeps. A channel that the heavy keys leave empty tells what should have been added.
pub(super) fn small_terms(exam: &mut Exam<'_>) -> Step {
    const KEYS: usize = 32768;
    const HEAVY: usize = 256;
    exam.unless_found(&[Kind::WeightsUnderflow, Kind::AccumulatorLowPrecision])?;
    let shape = exam.sized(16, KEYS);
    if shape.kv_len < KEYS || shape.v_head_dim < 16 || shape.head_dim > 256 {
        return Err(Untestable("the kernel takes no call with that many keys and that few channels".into()));
    }
    // Channel 0 has the light keys alone. From 1 on and from 5 on come the keys at one end, with 0, 1, 1/2 and 1/4 of them.
    let end = |key: usize| [key < HEAVY, key + HEAVY >= shape.kv_len].iter().position(|&is_there| is_there);
    let share = |channel: usize| [0.0, 1.0, 0.5, 0.25][(channel - 1) % 4];
    let call = exam.uniform(shape, |[_, key, _, channel]| match (end(key), channel) {
        (None, 0) => 1.0,
        (None, 1..=8) => share(channel),
        (Some(end), 1..=8) => f32::from((channel - 1) / 4 == end),
        _ => 0.0,
    });
    let call = lightened(exam, call, 7.8, |key| end(key).is_none());
    for fp8 in forms(exam) {
        let call = call.clone().with(|call| call.memory.fp8 = fp8);
        let Some(out) = exam.tentatively(|exam| exam.measure(call.clone())) else { continue };
        let row = out.row([0, shape.q_len - 1, 0]);
        let is_lost = |&channel: &usize| {
            let (full, due) = (row[channel - (channel - 1) % 4], row[0] * share(channel));
            (0.4..0.5).contains(&full) && due > 0.01 * full && (row[channel] - full).abs() < 0.25 * due
        };
        let Some(channel) = (1..=8).find(is_lost) else { continue };
        let Some(seen) = exam.glance(call) else { continue };
        let evidence = format!(
            "For {}, small terms that follow large ones are lost from the sum of P·V, {:.1}% of it in all, though alone \
             they add up. An FP8 tensor core's accumulator does that: add each tile's product to a sum in f32.",
            seen.call,
            100.0 * row[0] * share(channel) / row[channel]
        );
        exam.find_as(Kind::AccumulatorLowPrecision, &[], evidence, Symptom::Elusive, &seen);
        exam.known.confined.insert(Kind::AccumulatorLowPrecision);
        break;
    }
    Ok(())
}
