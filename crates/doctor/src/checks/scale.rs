//! The factor on `q·k`, read from the ratio of two weights.

use itertools::Itertools;

use crate::exam::{Exam, Seen, Step};
use crate::words::{factor, is_about, number};
use crate::{AttentionCall, Feature, Kind, ProbeShape};

/// A difference of scores that is large beside rounding, and leaves both weights normal in f16.
const GAP: f64 = 4.0;

/// Keys score in turn 0 and less, through `channel`: the same in every tile, and two-valued in any order.
fn two_levels(exam: &Exam<'_>, shape: ProbeShape, scale: Option<f64>, channel: usize, gap: f64) -> AttentionCall {
    let read = keys_read(shape);
    let mut call = exam.uniform(shape, |[_, key, _, c]| f32::from(key == c && key < read));
    call.options.scale = call.options.scale.or(scale);
    exam.rescored(call, channel, |key| -gap * (key % 2) as f64)
}

fn keys_read(shape: ProbeShape) -> usize {
    shape.v_head_dim.min(shape.kv_len).min(32)
}

/// The natural logarithm of the largest weight over the smallest.
fn gap_seen(seen: &Seen) -> f64 {
    let (shape, exact) = (seen.call.shape(), &seen.expected.output.out);
    let is_visible = |at: [usize; 4]| !seen.call.is_banded() || exact[at] != 0.0 && at[1] == shape.q_len - 1;
    let read = seen.output.out.elements().filter(|&(at, _)| at[3] < keys_read(shape) && is_visible(at));
    // An element that was never stored has been filled in with the exact value, and says nothing.
    let is_filled_in = |at: [usize; 4], value: f32| !seen.is_right() && value == exact[at];
    let weights = read.filter(|&(at, value)| !is_filled_in(at, value)).map(|(_, value)| f64::from(value));
    let (low, high) = weights.minmax().into_option().unwrap_or_default();
    (high / low).ln()
}

/// The scale that the kernel applies through one channel over the one that it is believed to, if that is one number.
pub(super) fn measure(
    exam: &mut Exam<'_>,
    shape: ProbeShape,
    scale: Option<f64>,
    channel: usize,
) -> Option<(f64, Seen)> {
    // A cap or a window that is built in spoils the measurement, and 8 bits blur it.
    let plain = exam.conform(exam.constant(shape, 0.0));
    let is_blurred = plain.has_extras() || plain.is_banded() || exam.is_quantised(&plain);
    let mut read = |gap: f64| {
        let seen = exam.observe(two_levels(exam, shape, scale, channel, gap))?;
        let product = f64::from(seen.call.q[[0, 0, 0, channel]] * seen.call.k[[0, 1, 0, channel]]);
        Some((gap_seen(&seen) / (product * exam.known.scale(&seen.call)).abs(), seen))
    };
    let (mut gap, (mut ratio, first)) = (GAP, read(GAP)?);
    if is_about(ratio, 1.0) || is_blurred && first.is_right() {
        return Some((1.0, first));
    }
    for _ in 0..3 {
        match ratio * gap {
            seen if seen < GAP / 8.0 => gap *= 8.0,
            seen if seen <= 2.0 * GAP => break,
            _ => gap /= 8.0,
        }
        ratio = read(gap)?.0;
    }
    let halved = read(gap / 2.0)?.0;
    match ratio {
        _ if ratio < 1e-4 => Some((0.0, first)),
        // A mask or a bias that was not asked for adds the same to both gaps, and leaves their difference right.
        _ if is_about(2.0 * ratio - halved, 1.0) => None,
        _ => ((ratio - halved).abs() < 0.04 * ratio).then_some((ratio, first)),
    }
}

pub(super) fn default(exam: &mut Exam<'_>) -> Step {
    check_default(exam, exam.sized(16, exam.base.kv_len));
    if exam.unless_spoilt().is_ok() {
        in_the_last_tile(exam, exam.sized(16, exam.base.kv_len));
    }
    match exam.patient.takes(Feature::NeedsScale) && !exam.found(Kind::ScaleFactor) {
        true => Err(crate::exam::Untestable("the kernel has no default scale".into())),
        false => Ok(()),
    }
}

/// A scale that is changed in place, inside the loop over the keys, is right in the first tile alone.
fn in_the_last_tile(exam: &mut Exam<'_>, shape: ProbeShape) {
    let (first, mut seen) = (shape.kv_len - keys_read(shape), Vec::new());
    for gap in [GAP / 8.0, GAP / 4.0] {
        let mut call = two_levels(exam, shape, None, 0, gap);
        if exam.patient.is_latent() || call.is_banded() || exam.is_quantised(&exam.conform(call.clone())) {
            return;
        }
        call.v.update(|[_, key, _, channel], _| f32::from(key == first + channel));
        seen.extend(exam.observe(call).filter(|seen| !seen.is_right()).map(|seen| (gap_seen(&seen) / gap, seen)));
    }
    if let [(ratio, _), (again, seen)] = &seen[..]
        && is_about(*ratio, *again)
        && (ratio - 1.0).abs() > 0.1
        && *ratio > 0.0
    {
        let evidence =
            format!("For {shape}, the first scores are right, and the last are {} times that.", factor(*ratio, &[]));
        exam.find(Kind::ScaleFactor, &[], evidence, seen);
        exam.give_up("its scale changes from key to key");
    }
}

/// Reports a wrong default scale at this head_dim, and allows for it from then on.
pub(super) fn check_default(exam: &mut Exam<'_>, shape: ProbeShape) {
    let Some((ratio, seen)) = measure(exam, shape, None, 0).filter(|(ratio, _)| *ratio > 0.0) else { return };
    if ratio != 1.0 {
        let right = seen.call.scale();
        let given = exam.can_use(Feature::Scale).then(|| measure(exam, shape, Some(right), 0)).flatten();
        // An argument that is ignored seems to be off by the same factor, but only at this value.
        let doubled = given.as_ref().and_then(|_| measure(exam, shape, Some(2.0 * right), 0));
        let is_general = doubled.is_some_and(|(doubled, _)| doubled != 1.0 && !is_about(2.0 * doubled, ratio));
        let (dim, used) = (shape.head_dim as f64, ratio * right);
        let padded =
            [8, 16, 32, 64, 128, 256].map(|n| shape.head_dim.next_multiple_of(n)).map(|n| (n, format!("1/√{n}")));
        let mut known = vec![(1.0, "no scale"), (1.0 / dim, "1/head_dim"), (dim.sqrt(), "√head_dim")];
        known.extend(
            padded.iter().chain(&[(64, "1/√64".into())]).map(|(n, _)| (1.0 / (*n as f64).sqrt(), "another head_dim's")),
        );
        let measured = format!(
            "At head_dim {}, scores are scaled by {} where {} is due",
            dim,
            factor(used, &known),
            number(right)
        );
        if is_general {
            let evidence = format!("{measured}: a factor of {}. A scale that is given is off too.", factor(ratio, &[]));
            exam.find(Kind::ScaleFactor, &[Kind::ScaleWrongDefault], evidence, &seen);
            exam.known.unusable.insert(Feature::Scale, Kind::ScaleFactor);
        } else if !exam.found(Kind::ScaleFactor) {
            exam.find(Kind::ScaleWrongDefault, &[], format!("{measured}."), &seen);
        }
        exam.known.scale_factors.entry(exam.base.head_dim).or_insert(1.0);
    }
    if !exam.known.scale_factors.is_empty() {
        *exam.known.scale_factors.entry(shape.head_dim).or_insert(1.0) *= ratio;
    }
}

pub(super) fn argument(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Scale)?;
    for shape in [exam.sized(16, exam.base.kv_len), exam.sized(1, exam.base.kv_len)] {
        let mut used = Vec::new();
        for scale in [0.5, 0.03125] {
            used.extend(measure(exam, shape, Some(scale), 0).map(|(ratio, seen)| (scale, ratio * scale, seen)));
        }
        let [(first, first_used, _), (second, second_used, _)] = &used[..] else { continue };
        let Some((_, _, seen)) = used.iter().find(|(given, used, _)| given != used) else { continue };
        // Weights that cannot be read at the default scale either are another fault's.
        if *first_used == 0.0 && measure(exam, shape, None, 0).is_none_or(|(ratio, _)| ratio == 0.0) {
            return Err(exam.hidden());
        }
        let scales = [*first, *first_used, *second, *second_used].map(number);
        let evidence =
            format!("Given {}, it scales by {}; given {}, by {}.", scales[0], scales[1], scales[2], scales[3]);
        let kind = if is_about(*first_used, *second_used) { Kind::ScaleArgIgnored } else { Kind::ScaleFactor };
        // Only a new process tells a scale that is ignored from one that was cached.
        let also_fits = if exam.patient.kernel.restart() { vec![] } else { vec![Kind::StaleState] };
        exam.find(kind, &also_fits, evidence, seen);
        exam.known.unusable.insert(Feature::Scale, kind);
        break;
    }
    Ok(())
}

/// Kernels that scale after they mask, or after they take the maximum, rely on the scale's sign.
pub(super) fn non_positive(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Scale)?;
    let is_causal = [false, true].into_iter().filter(|&is_causal| !is_causal || exam.can_use(Feature::Causal));
    for is_causal in is_causal.collect_vec() {
        let call = exam.ordinary(exam.sized(128, 128)).with(|call| call.options.causal = is_causal);
        let right = exam.known.scale(&call);
        let scaled = |scale: f64| call.clone().with(|call| call.options.scale = Some(scale));
        if !exam.passes(scaled(right)) {
            continue;
        }
        for scale in [-right, 0.0] {
            if let Some(seen) = exam.observe(scaled(scale)).filter(Seen::is_far_off) {
                // A finite sentinel that is scaled with the scores hides nothing once its sign is lost.
                if is_causal && !seen.has_nan() {
                    exam.unless_found(&[Kind::MaskFiniteSentinel])?;
                }
                let default = crate::reference(&scaled(right));
                let is_ignored = seen.expected.distance(&seen.output, &default).out < 4.0;
                let also_fits = if is_ignored { vec![Kind::ScaleArgIgnored] } else { vec![] };
                let evidence = format!("{} With a positive scale it is right.", seen.describe());
                exam.find(Kind::ScaleNonPositive, &also_fits, evidence, &seen);
            }
        }
    }
    Ok(())
}
