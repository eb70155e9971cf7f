//! What is added to scores, or done to them: a bias, ALiBi and the soft cap.

use half::{bf16, f16};
use heedful_core::Float;
use itertools::iproduct;

use super::explanation;
use super::masks;
use crate::exam::{Exam, Seen, Step, Symptom, Untestable};
use crate::words::{factor, is_about, number};
use crate::{AttentionCall, Feature, Kind, Tensor};

pub(super) fn additive(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Bias)?;
    // A query that is alone in its tile may have its heads laid out as rows, as in decoding.
    let stacked =
        [(16, [2, 4, 2]), (129, [1, 4, 1])].map(|(q_len, axes)| exam.fit(exam.sized(q_len, 64).stacked(axes)));
    for shape in [exam.sized(16, 64), exam.sized(1, 256)].into_iter().chain(stacked) {
        let bias = Tensor::from_fn(shape.scores(), |[batch, head, query, key]| {
            // Its depth varies, or rows that are an even distance apart could stand for each other.
            -(2.0 + ((3 * head + query) % 5) as f32 / 2.0) * ((batch + head + query + key) % 2) as f32
        });
        let call = exam.tallying(shape).with(|call| call.bias = Some(bias));
        check(exam, call, Feature::Bias, "bias")?;
    }
    let outcome = masks::dense(exam, |call, mut flags| {
        flags.update(|_, visible| if visible == 0.0 { f32::NEG_INFINITY } else { 0.0 });
        call.bias = Some(flags);
    });
    masks::spoil(exam, &[Feature::Bias]);
    outcome?;
    // Many other faults turn this extreme into NaN too.
    if !exam.has_findings() {
        exam.tentatively(lowest_number);
    }
    Ok(())
}

/// Models hide keys with their dtype's lowest number, which overflows once it is multiplied by log₂ e.
fn lowest_number(exam: &mut Exam<'_>) {
    let lowest = match exam.dtype.float() {
        Some(Float::F16) => f16::MIN.to_f32(),
        Some(Float::BF16) => bf16::MIN.to_f32(),
        Some(Float::F32) | None => f32::MIN,
    };
    for (q_len, has_padding_rows) in [(16, false), (1, false), (16, true)] {
        let shape = exam.sized(q_len, 320);
        let is_hidden = |[.., i, j]: [usize; 4]| j < shape.kv_len * 7 / 8 - i % 8 || has_padding_rows && i % 4 == 0;
        let [finite, infinite] = [lowest, f32::NEG_INFINITY].map(|hiding| {
            let bias = Tensor::from_fn(shape.scores(), |at| if is_hidden(at) { hiding } else { 0.0 });
            exam.tallying(shape).with(|call| call.bias = Some(bias))
        });
        // Libraries give a row of nothing else either zeros or the mean of V.
        let is_wrong = |seen: &Seen| seen.has_nan() || !has_padding_rows && seen.is_far_off();
        let Some(seen) = exam.glance(finite).filter(is_wrong).and_then(|seen| exam.observe(seen.call)) else {
            continue;
        };
        if is_wrong(&seen) && exam.passes(infinite) {
            let evidence =
                format!("{} The bias hides keys with {lowest:e}, and with −∞ the output is right.", seen.describe());
            let kind = if seen.has_nan() { Kind::MaskedTileNan } else { Kind::MaskFiniteSentinel };
            return exam.find_as(kind, &[Kind::EmptyRowNan], evidence, Symptom::Elusive, &seen);
        }
    }
}

pub(super) fn alibi(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Alibi)?;
    exam.unless_found(&[Kind::NoRescale, Kind::SplitMergeWrong, Kind::PFragmentPermuted, Kind::OutputPermuted])?;
    let shape = exam.fit(exam.sized(64, 64).stacked([1, 4, 2]));
    let slopes = (0..shape.heads).map(|head| 4.0 / shape.kv_len.next_power_of_two() as f32 * (1.0 + head as f32 / 2.0));
    let call = exam.tallying(shape).with(|call| call.alibi = Some(slopes.collect()));
    check(exam, call, Feature::Alibi, "ALiBi")?;
    if exam.can_use(Feature::Alibi) && exam.can_use(Feature::BatchSlopes) {
        exam.tentatively(slopes_by_sequence);
    }
    Ok(())
}

/// FlashAttention takes slopes of `[batch, heads]` too. A kernel may refuse them, but not misread them.
fn slopes_by_sequence(exam: &mut Exam<'_>) {
    for q_len in [16, 1] {
        let shape = exam.fit(exam.sized(q_len, 64).stacked([3, 4, 2]));
        let slope = |index: usize| (1 + index * 5 % 13) as f32 / shape.kv_len.next_power_of_two() as f32;
        let [varied, shared] = [shape.batch, 1]
            .map(|rows| exam.tallying(shape).with(|it| it.alibi = Some((0..rows * shape.heads).map(slope).collect())));
        if let Some(seen) = exam.observe(varied).filter(Seen::is_far_off).filter(|_| exam.passes(shared)) {
            let evidence = format!("{} With one row of slopes for all sequences it is right.", seen.describe());
            return exam.find_as(Kind::AlibiWrong, &[], evidence, Symptom::Elusive, &seen);
        }
    }
}

/// With `q·k` zero, the logarithms of the weights are the bias as it was applied.
fn check(exam: &mut Exam<'_>, call: AttentionCall, feature: Feature, name: &str) -> Step {
    let seen = exam.need(call)?;
    if seen.is_right() {
        return Ok(());
    }
    if !exam.passes(AttentionCall { bias: None, alibi: None, ..seen.call.clone() }) {
        return Err(exam.hidden());
    }
    let weights = exam.read_weights(&seen.call, 0).ok_or_else(|| exam.obstacle())?;
    let bias = exam.known.as_understood(&seen.call).score_bias((0, 0), &[0], [0, 0]);
    let ratio =
        |key: usize| f64::from(weights[[0, 0, 0, key]] / weights[[0, 0, 0, 0]]).ln() / (bias[(0, key)] - bias[(0, 0)]);
    let (near, far) = (ratio(bias.columns() / 2 - 1), ratio(bias.columns() - 1));
    let scale = exam.known.scale(&seen.call);
    let kind = if far.abs() < 0.005 && feature == Feature::Alibi {
        return ignored(exam, &seen, feature, name);
    } else if far.abs() < 0.005 {
        exam.find(
            Kind::MaskDropped,
            &[Kind::OptionIgnored],
            format!("For {}, the bias has no effect.", seen.call),
            &seen,
        );
        Kind::MaskDropped
    } else if far > 0.0 && (near - far).abs() < 0.1 * far && !is_about(far, 1.0) {
        let names =
            [(scale, "the scale"), (scale * std::f64::consts::LOG2_E, "the scale · log₂ e"), (1.0 / scale, "1/scale")];
        exam.find(
            Kind::BiasScaled,
            &[],
            format!("For {}, the {name} is multiplied by {}.", seen.call, factor(far, &names)),
            &seen,
        );
        Kind::BiasScaled
    } else if feature == Feature::Bias && seen.call.shape().heads > 1 {
        exam.find(Kind::MaskMisread, &[Kind::StridesIgnored], seen.describe(), &seen);
        Kind::MaskMisread
    } else if feature == Feature::Alibi {
        exam.find(Kind::AlibiWrong, &[], format!("{} Without ALiBi it is right.", seen.describe()), &seen);
        Kind::AlibiWrong
    } else {
        explanation::explain(exam, &seen);
        Kind::Unexplained
    };
    exam.known.unusable.insert(feature, kind);
    Err(exam.hidden())
}

pub(super) fn softcap(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Softcap)?;
    let uncapped = exam.ordinary(exam.sized(16, 64));
    let seen = exam.need(uncapped.clone().with(|call| call.options.softcap = Some(1.5)))?;
    if seen.is_right() {
        if exam.unless_spoilt().is_ok() {
            saturated_cap(exam, &seen.call);
        }
        return Ok(());
    }
    let control = exam.observe(uncapped).filter(Seen::is_right).ok_or_else(|| exam.hidden())?;
    if control.expected.shares(&seen.output).worst() <= 1.0 {
        return ignored(exam, &seen, Feature::Softcap, "soft cap");
    }
    let kind = if caps_after_masking(exam, &seen) { Kind::CapAfterMask } else { report_cap(exam, &seen) };
    exam.known.unusable.insert(Feature::Softcap, kind);
    Ok(())
}

/// A tanh that is made of exponentials, or of a polynomial, fails far from zero.
fn saturated_cap(exam: &mut Exam<'_>, capped: &AttentionCall) {
    for (q_len, score) in iproduct!([16, 1], [3000.0, -3000.0]) {
        let plain = exam.tallying(exam.sized(q_len, 256)).with(|call| call.options = capped.options);
        let call = exam.shifted(plain.clone(), score, |key| key % 3 == 0);
        if let Some(seen) = exam.observe(call).filter(|seen| seen.is_far_off() && exam.passes(plain)) {
            let evidence = format!("{} Some scores are {} before the cap.", seen.describe(), number(score));
            exam.known.unusable.insert(Feature::Softcap, Kind::CapWrong);
            return exam.find(Kind::CapWrong, &[], evidence, &seen);
        }
    }
}

/// Reports it if the cap changes scores of 0, which it can only do once they have been masked or added to.
pub(super) fn caps_after_masking(exam: &mut Exam<'_>, seen: &Seen) -> bool {
    let level = seen.call.levelled(exam.tallying(seen.call.shape()).v);
    let Some(wrong) = exam.observe(level.clone()).filter(|seen| !seen.is_right()) else { return false };
    if !exam.passes(level.with(|call| call.options.softcap = None)) {
        return false;
    }
    let evidence = format!(
        "With every q·k zero, the cap should change nothing, yet the output is right only without it. So it meets \
         scores that are already masked, padded or biased, and turns −∞ into minus the cap. {}",
        wrong.describe()
    );
    exam.find(Kind::CapAfterMask, &[], evidence, &wrong);
    true
}

fn report_cap(exam: &mut Exam<'_>, seen: &Seen) -> Kind {
    let (shape, mut readings) = (seen.call.shape(), Vec::new());
    for score in [-1.0, -4.0] {
        let call = exam.uniform(shape, |[_, key, _, channel]| f32::from(key == channel));
        let call = exam.rescored(call, 0, |key| score * (key % 2) as f64).with(|call| call.options = seen.call.options);
        readings.extend(exam.glance(call).map(|seen| {
            let [given, due] = [&seen.output.out, &seen.expected.output.out].map(|out| {
                let row = out.row([0, shape.q_len - 1, 0]);
                number(f64::from(row[1] / row[0]).ln())
            });
            format!(" A score of {score} counts as {given}, where {due} is due.")
        }));
    }
    exam.find(Kind::CapWrong, &[], seen.describe() + &readings.concat(), seen);
    Kind::CapWrong
}

/// A function that swallows any keyword has not claimed to know this one.
pub(super) fn ignored(exam: &mut Exam<'_>, seen: &Seen, feature: Feature, name: &str) -> Step {
    exam.patient.features.remove(&feature);
    if exam.patient.assumed.contains(&feature) {
        return Err(Untestable(format!("the kernel takes any keyword, and the {name} has no effect")));
    }
    let kin = match feature {
        Feature::Sinks => Kind::SinkWrong,
        Feature::Dropout => Kind::DropoutWrong,
        Feature::Softcap => Kind::CapWrong,
        _ => Kind::AlibiWrong,
    };
    exam.find(Kind::OptionIgnored, &[kin], format!("For {}, the {name} has no effect.", seen.call), seen);
    Ok(())
}
