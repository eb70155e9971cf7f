//! Scores and sums that are large. Adding one number to all of a query's scores changes nothing.

use heedful_core::DType;
use itertools::Itertools;

use crate::exam::{Exam, Seen, Step, Untestable};
use crate::words::number;
use crate::{AttentionCall, Feature, Kind, ProbeShape, Tensor};

const HUGE: f64 = (1 << 20) as f64;

/// Lengths that are whole tiles of every common size, for prefill and for decode.
fn shapes(exam: &Exam<'_>) -> Vec<ProbeShape> {
    [exam.sized(16, 768), exam.sized(1, 1536)].into_iter().unique().collect()
}

/// Two levels of scores, `gap` apart, and as many of each in every tile. V tells the two apart.
fn two_levels(exam: &Exam<'_>, shape: ProbeShape, gap: f64) -> AttentionCall {
    let gap = if exam.known.needs_equal_scores { 0.0 } else { gap };
    let call = exam.uniform(shape, |[_, key, _, channel]| f32::from(key % 2 == channel % 2));
    exam.rescored(call, 0, |key| -gap * (key % 2) as f64)
}

/// The shift between `harmless` and `harmful` from which on `probe` fails, to about a hundredth.
pub(super) fn threshold(
    exam: &mut Exam<'_>,
    [mut harmless, mut harmful]: [f64; 2],
    probe: impl Fn(&Exam<'_>, f64) -> AttentionCall,
) -> String {
    while (harmful / harmless).ln() > 0.02 {
        let middle = (harmless * harmful).sqrt().copysign(harmful);
        let fails = exam.glance(probe(exam, middle)).is_none_or(|seen| seen.is_ruined());
        *if fails { &mut harmful } else { &mut harmless } = middle;
    }
    number(harmful)
}

fn outcome(seen: &Seen) -> &'static str {
    match seen.output.out.values() {
        _ if seen.has_nan() => "NaN or infinite",
        values if values.iter().all(|value| value.abs() < 1e-3) => "zero",
        _ => "wrong",
    }
}

pub(super) fn shifts(exam: &mut Exam<'_>) -> Step {
    let mut was_controlled = false;
    for shape in shapes(exam) {
        // Beyond 2^12, f32 rounds unequal scores visibly.
        let probe = |exam: &Exam<'_>, shift: f64| {
            exam.shifted(two_levels(exam, shape, if shift.abs() < 200.0 { 4.0 } else { 0.0 }), shift, |_| true)
        };
        if !exam.passes(two_levels(exam, shape, 4.0)) {
            continue;
        }
        was_controlled = true;
        let mut first_failure = |shifts: &[f64]| {
            shifts.iter().find_map(|&shift| Some((shift, exam.observe(probe(exam, shift)).filter(Seen::is_ruined)?)))
        };
        // Scores in f16 overflow at 65504 before the scale, which the next check finds.
        let (up, down) = (first_failure(&[120.0, 960.0]), first_failure(&[-120.0, -960.0]));
        let holds_f16 = up.is_none() && first_failure(&[HUGE]).is_some();
        let down = down.or_else(|| (!holds_f16).then(|| first_failure(&[-16384.0, -65536.0, -HUGE])).flatten());

        if let Some((shift, seen)) = &up {
            let from = threshold(exam, [1.0, *shift], probe);
            let below = down.map(|(shift, low)| {
                format!(", and {} below about {}", outcome(&low), threshold(exam, [-1.0, shift], probe))
            });
            let evidence = format!(
                "For {shape}, the output is {} once the scores are above about {from}{}.",
                outcome(seen),
                below.unwrap_or_default()
            );
            let also_fits =
                if shape.q_len == 1 && shapes(exam).len() > 1 { vec![Kind::SplitMergeWrong] } else { vec![] };
            exam.find(Kind::NoMaxSubtraction, &also_fits, evidence, seen);
            break;
        } else if let Some((shift, seen)) = down {
            let from = threshold(exam, [-1.0, shift], probe);
            let evidence = format!(
                "For {shape}, the output is {} once all scores are below about {from}. Large ones do no harm.",
                outcome(&seen)
            );
            exam.find(Kind::MaxInitFinite, &[], evidence, &seen);
            break;
        }
    }
    if was_controlled { Ok(()) } else { Err(exam.hidden()) }
}

/// A small difference between two scores is lost in a large shift, by as much as the type that holds them lacks.
pub(super) fn score_precision(exam: &mut Exam<'_>) -> Step {
    const GAP: f64 = 0.7;
    exam.unless_found(&[Kind::NoMaxSubtraction])?;
    if exam.known.quantises_inputs {
        return Err(Untestable("the kernel quantises its inputs".into()));
    }
    for shape in shapes(exam) {
        let control = two_levels(exam, shape, GAP);
        if !exam.passes(control.clone()) {
            return Err(exam.hidden());
        }
        let mut shifts = (5..=12).map(|log| f64::from(1 << log) * 1.5);
        let failure = shifts.find_map(|shift| {
            Some((shift, exam.observe(exam.shifted(control.clone(), shift, |_| true)).filter(Seen::is_far_off)?))
        });
        let overflow = exam.observe(exam.shifted(two_levels(exam, shape, 0.0), HUGE, |_| true)).filter(Seen::has_nan);
        if let Some((shift, seen)) = failure {
            let [high, low] = [0, 1].map(|channel| f64::from(seen.output.out[[0, 0, 0, channel]]));
            let held = if overflow.is_some() {
                "f16: at a million they give NaN"
            } else if shift < 400.0 {
                "bf16"
            } else {
                "16 bits"
            };
            let evidence = format!(
                "For {shape}, two scores near {} that differ by {GAP} come out {} apart. That is the rounding of {held}.",
                number(shift),
                number((high / low).ln())
            );
            exam.find(Kind::ScoreLowPrecision, &[], evidence, &seen);
            break;
        } else if let Some(seen) = overflow {
            let evidence = format!("For {shape}, equal scores of a million give NaN, while those of 6000 are exact.");
            exam.find(Kind::ScoreLowPrecision, &[Kind::NoMaxSubtraction], evidence, &seen);
        }
    }
    // An f32 kernel may narrow its inputs, and then rounds them once whether it scales them first or not.
    if exam.dtype != DType::F32 && exam.unless_spoilt().is_ok() {
        scaled_operands(exam);
    }
    Ok(())
}

/// Even and odd keys reach one score through different factors, which part if q or k is scaled and then rounded. Under
/// 200, bf16 parts them as far as it would the scores themselves, and f16 by too little to count.
fn scaled_operands(exam: &mut Exam<'_>) {
    /// The factors in q, and those in k.
    const FACTORS: [[[f32; 2]; 2]; 4] = [
        [[33.0, 55.0], [35.0, 21.0]],
        [[39.0, 65.0], [25.0, 15.0]],
        [[35.0, 77.0], [33.0, 15.0]],
        [[17.0, 19.0], [57.0, 51.0]],
    ];
    // A scale that is a power of two rounds nothing.
    let scale = exam.can_use(Feature::Scale).then_some(0.09);
    let head_dim = if scale.is_some() { exam.base.head_dim } else { 128 };
    let shapes = [(16, 64), (1, 256)].map(|(q_len, kv_len)| exam.fit(exam.sized(q_len, kv_len).channels(head_dim)));
    for (shape, [of_q, of_k]) in shapes.into_iter().unique().cartesian_product(FACTORS) {
        let plain = two_levels(exam, shape, 0.0).with(|call| call.options.scale = call.options.scale.or(scale));
        if exam.is_quantised(&exam.conform(plain.clone())) {
            return;
        }
        let unit = f64::from(of_q[0] * of_k[0]) * exam.known.scale(&plain).abs();
        let gain = (200.0 / unit).log2().floor().exp2() as f32;
        let probe = |gain: f32| {
            plain.clone().with(|call| {
                call.q.update(|[.., channel], _| of_q.get(channel).map_or(0.0, |factor| factor * gain));
                call.k.update(|[_, key, _, channel], _| if channel == key % 2 { of_k[channel] } else { 0.0 });
            })
        };
        let Some(seen) = exam.observe(probe(gain)).filter(|seen| seen.is_far_off() && !seen.has_nan()) else {
            continue;
        };
        let score = unit * f64::from(gain);
        if exam.passes(probe(gain / 64.0)) && exam.passes(exam.shifted(plain.clone(), score, |_| true)) {
            let [even, odd] = [2, 3].map(|channel| f64::from(seen.output.out[[0, shape.q_len - 1, 0, channel]]));
            let evidence = format!(
                "For {}, two scores of {} that are products of different factors come out {} apart. That is the \
                 rounding of a q or k that is scaled in 16 bits: apply the scale to the scores, in f32.",
                seen.call,
                number(score),
                number((even / odd).ln().abs())
            );
            exam.find(Kind::ScoreLowPrecision, &[], evidence, &seen);
            exam.known.confined.insert(Kind::ScoreLowPrecision);
            return;
        }
    }
}

/// A few keys at one end score far above the rest, so that a maximum which forgets them overflows the correction.
pub(super) fn cliffs(exam: &mut Exam<'_>) -> Step {
    exam.unless_found(&[Kind::NoMaxSubtraction])?;
    for (shape, is_first) in shapes(exam).into_iter().cartesian_product([true, false]) {
        let is_high = |key: usize| if is_first { key < 16 } else { key >= shape.kv_len - 16 };
        let probe = |exam: &Exam<'_>, height: f64| exam.shifted(exam.tallying(shape), height, is_high);
        if !exam.passes(probe(exam, 6.0)) {
            continue;
        }
        let mut heights = [200.0, 960.0].into_iter();
        if let Some((height, seen)) =
            heights.find_map(|height| Some((height, exam.observe(probe(exam, height)).filter(Seen::is_ruined)?)))
        {
            let (from, end) = (threshold(exam, [6.0, height], probe), if is_first { "first" } else { "last" });
            let evidence = format!(
                "For {shape}, the output is {} once the {end} keys score about {from} above the others.",
                outcome(&seen)
            );
            let also_fits = match (is_first, shape.q_len) {
                (_, 1) if shapes(exam).len() > 1 => vec![Kind::SplitMergeWrong],
                (true, _) => vec![],
                (false, _) => vec![Kind::NoMaxSubtraction, Kind::NoRescale],
            };
            exam.find(Kind::MaxNotRunning, &also_fits, evidence, &seen);
            break;
        }
    }
    Ok(())
}

/// Some queries score far above the others, whose weights vanish under any maximum but their own.
pub(super) fn unequal_rows(exam: &mut Exam<'_>) -> Step {
    exam.unless_found(&[Kind::NoMaxSubtraction])?;
    let shape = exam.fit(exam.sized(16, 64).stacked([2, 4, 2]));
    let raised = |exam: &Exam<'_>, height: f64, is_high: &dyn Fn([usize; 4]) -> bool| {
        let call = exam.shifted(exam.tallying(shape), height, |_| true);
        call.with(|call| call.q.update(|at, value| value * f32::from(is_high(at))))
    };
    for (axis, others) in [(1, "queries"), (2, "heads"), (0, "sequences")] {
        let probe = |exam: &Exam<'_>, height: f64| raised(exam, height, &|at| at[axis] == 0);
        if !exam.passes(probe(exam, 4.0)) || !exam.passes(raised(exam, 960.0, &|_| true)) {
            return Err(exam.hidden());
        }
        if let Some(seen) = exam.observe(probe(exam, 960.0)).filter(Seen::is_ruined) {
            let from = threshold(exam, [4.0, 960.0], probe);
            let evidence = format!(
                "The other {others} go wrong once the first scores about {from} above them. {}",
                seen.describe()
            );
            exam.find(Kind::MaxShared, &[], evidence, &seen);
            break;
        }
    }
    Ok(())
}

/// Equal weights on a constant V: every term is exact, so only the sum can go wrong.
pub(super) fn load(exam: &mut Exam<'_>) -> Step {
    for q_len in [16, 1] {
        let probe = |exam: &Exam<'_>, keys: usize, size: f32| {
            exam.uniform(exam.sized(q_len, keys), |[.., channel]| size * (129 + channel * 37 % 127) as f32 / 128.0)
        };
        let longest = [12288, 4096, 1024].into_iter().find_map(|keys| exam.observe(probe(exam, keys, 1.0 / 64.0)));
        let Some(small) = longest else { continue };
        let shape = small.call.shape();
        let large = exam.observe(probe(exam, shape.kv_len, 8192.0));
        if let Some(large) = large.filter(|large| large.is_ruined() && !small.is_far_off()) {
            let how = outcome(&large);
            let evidence = format!(
                "For {shape}, a small constant V is kept, and one over 8000 comes out {how}, as a sum in f16 would."
            );
            exam.find(Kind::AccumulatorLowPrecision, &[], evidence, &large);
            break;
        }
        // An f32 kernel may narrow its inputs, but bf16 is chosen for its range.
        let huge = probe(exam, 64, 1048576.0);
        if exam.dtype == DType::BF16
            && !exam.is_quantised(&exam.conform(huge.clone()))
            && !small.is_far_off()
            && let Some(huge) = exam.observe(huge).filter(Seen::is_ruined)
        {
            let evidence = format!(
                "For {}, a constant V of over a million comes out {}, as when bf16 is converted to f16.",
                huge.call,
                outcome(&huge)
            );
            exam.find(Kind::AccumulatorLowPrecision, &[], evidence, &huge);
            break;
        }
        // A factor that is the same in every channel comes of the weights.
        let (low, high) = drift(&small);
        if low > 0.1 && high - low < 0.02 && !exam.has_findings() && exam.passes(probe(exam, 1024, 1.0)) {
            let evidence = format!(
                "For {shape}, a constant V comes out {:.0}% too large, as when the sum of the weights is held in 16 \
                 bits and stops growing. On 1024 keys it is right.",
                100.0 * low
            );
            exam.find(Kind::AccumulatorLowPrecision, &[Kind::NormaliserWrong, Kind::SplitMergeWrong], evidence, &small);
            break;
        }
        if high - low > 0.02 && !small.has_nan() && exam.passes(probe(exam, 64, 1.0)) {
            let longer = small.is_right().then(|| exam.observe(probe(exam, 4 * shape.kv_len, 1.0 / 64.0))).flatten();
            let seen = longer.unwrap_or(small);
            let (low, high) = drift(&seen);
            let percent = 100.0 * high.max(-low);
            let evidence = format!(
                "For {}, a constant V comes out up to {percent:.1}% off, as a sum in 16 bits would.",
                seen.call
            );
            exam.find(Kind::AccumulatorLowPrecision, &[], evidence, &seen);
            break;
        }
    }
    Ok(())
}

/// The least and the greatest relative error.
fn drift(seen: &Seen) -> (f32, f32) {
    let pairs = seen.output.out.values().iter().zip(seen.expected.output.out.values());
    pairs.map(|(given, exact)| given / exact - 1.0).minmax().into_option().unwrap_or_default()
}

/// A hidden key stays hidden however far the visible scores fall, and however high its own is.
pub(super) fn hidden_scores(exam: &mut Exam<'_>) -> Step {
    exam.unless_found(&[Kind::ScoreLowPrecision])?;
    let shape = exam.sized(64, 64);
    let (plain, half) = (exam.tallying(shape), shape.kv_len / 2 + 4);
    let flags = Tensor::from_fn([1, 1, shape.q_len, shape.kv_len], |[.., key]| f32::from(key < half));
    let decode = exam.tallying(exam.sized(1, 300));
    let masked = [
        exam.can_use(Feature::Causal).then(|| plain.clone().causal()),
        exam.can_use(Feature::Window).then(|| plain.clone().with(|call| call.options.window = (Some(20), Some(3)))),
        exam.can_use(Feature::Mask).then(|| plain.clone().with(|call| call.mask = Some(flags.clone()))),
        exam.can_use(Feature::Lengths).then(|| plain.clone().with(|call| call.kv_lengths = Some(vec![half]))),
        Some(exam.tallying(exam.sized(16, 100))),
        exam.can_use(Feature::Causal).then(|| exam.tallying(exam.sized(4, 300)).causal()),
        exam.can_use(Feature::Window).then(|| decode.clone().with(|call| call.options.window = (Some(20), Some(0)))),
        exam.can_use(Feature::Lengths).then(|| decode.clone().with(|call| call.kv_lengths = Some(vec![half]))),
        Some(decode),
    ];
    let loses_low_scores = exam.found(Kind::MaxInitFinite) || exam.found(Kind::NoMaxSubtraction);
    for call in masked.into_iter().flatten() {
        if !exam.passes(exam.shifted(call.clone(), -1.0, |_| true)) {
            continue;
        }
        let lowered = |exam: &Exam<'_>, shift: f64| exam.shifted(call.clone(), shift, |_| true);
        let Some(seen) = exam.observe(exam.shifted(call.clone(), -HUGE, |_| true)) else { continue };
        if leaks(&seen) || seen.is_ruined() && !loses_low_scores {
            let what =
                if leaks(&seen) { "hidden keys get weight" } else { "the padding or hidden keys take all the weight" };
            let from =
                if loses_low_scores { "a million".into() } else { threshold(exam, [-1.0, -2.0 * HUGE], lowered) };
            let evidence = format!("For {call}, {what} once the visible scores are below about {from}.");
            exam.find(Kind::MaskFiniteSentinel, &[], evidence, &seen);
            break;
        }
        if loses_low_scores
            || call.shape() != shape
            || exam.found(Kind::MaxNotRunning)
            || exam.known.needs_level_tiles
            || exam.known.needs_equal_scores
        {
            continue;
        }
        let raised = |exam: &Exam<'_>, shift: f64| exam.shifted(call.clone(), shift, |key| key >= half);
        let failure = [200.0, HUGE]
            .into_iter()
            .find_map(|shift| Some((shift, exam.observe(raised(exam, shift)).filter(Seen::is_ruined)?)));
        let is_masked = call.has_extras() || call.options.causal || call.options.window.0.is_some();
        if let Some((shift, seen)) = failure.filter(|_| is_masked) {
            let from = threshold(exam, [1.0, shift], raised);
            let evidence =
                format!("For {call}, the output is wrong once hidden keys score about {from} above the visible ones.");
            match leaks(&seen) || shift > 200.0 {
                true => exam.find(Kind::MaskFiniteSentinel, &[], evidence, &seen),
                false => exam.find(Kind::MaxIncludesHidden, &[Kind::MaskFiniteSentinel], evidence, &seen),
            }
            break;
        }
    }
    Ok(())
}

/// Whether a channel that only hidden keys feed is not zero.
fn leaks(seen: &Seen) -> bool {
    seen.output
        .out
        .values()
        .iter()
        .zip(seen.expected.output.out.values())
        .any(|(&given, &exact)| exact == 0.0 && given > 1e-3)
}
