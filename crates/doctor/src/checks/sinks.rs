//! Attention sinks. With a constant V, what the output falls short by is the sink's share.

use itertools::{Itertools, iproduct};

use super::bias::ignored;
use super::range::threshold;
use crate::exam::{Exam, Seen, Step};
use crate::words::{factor, is_about, list, number};
use crate::{AttentionCall, Feature, Kind, ProbeShape, Tensor};

/// Sinks that take about half the weight from ordinary scores. They are exact in bf16.
pub(super) fn typical(shape: ProbeShape) -> Vec<f32> {
    let level = (shape.kv_len.max(1) as f32).ln().round();
    (0..shape.heads).map(|head| level + [1.0, 2.0, 0.25, 1.5, -0.5][head % 5]).collect()
}

pub(super) fn share(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Sinks)?;
    // A sink far above every score overflows a sum that takes only the scores' maximum from it.
    for (lift, (q_len, kv_len)) in iproduct!([0.0, 96.0], [(16, 64), (1, 1100), (70, 530), (2, 4200)]) {
        let plain = exam.ordinary(exam.fit(exam.sized(q_len, kv_len).stacked([2, 4, 2])));
        let sinks = typical(plain.shape()).into_iter().map(|sink| if lift > 0.0 { sink.round() + lift } else { sink });
        let plain = plain.with(|call| call.wants_lse = exam.can_use(Feature::Lse));
        let call = AttentionCall { sinks: Some(sinks.collect()), ..plain.clone() };
        let Some(seen) = exam.observe(call).filter(|seen| !seen.is_right()) else { continue };
        let control = exam.observe(plain).filter(Seen::is_right).ok_or_else(|| exam.hidden())?;
        if control.expected.distance(&control.output, &seen.output).out < 0.01 {
            return ignored(exam, &seen, Feature::Sinks, "sink");
        }
        if lift == 0.0 || !report_overflow(exam, &seen) {
            report(exam, &seen);
        }
        let kind = if exam.has_just_found(Kind::SinkPerSplit) { Kind::SinkPerSplit } else { Kind::SinkWrong };
        exam.known.unusable.insert(Feature::Sinks, kind);
        break;
    }
    Ok(())
}

/// For a call with high sinks that is right with typical ones. False if nothing overflows.
fn report_overflow(exam: &mut Exam<'_>, seen: &Seen) -> bool {
    const HIGH: f64 = 128.0;
    let probe = |_: &Exam<'_>, sink: f64| {
        seen.call.clone().with(|call| {
            call.q.update(|_, _| 0.0);
            call.sinks = Some(vec![sink.round() as f32; call.shape().heads]);
        })
    };
    let Some(high) = exam.observe(probe(exam, HIGH)) else { return false };
    let has_lost_lse = high.output.lse.iter().flat_map(Tensor::values).any(|lse| !lse.is_finite());
    let (what, also_fits): (_, &[Kind]) = match (high.has_nan(), has_lost_lse) {
        (true, _) => ("the output is NaN", &[]),
        (false, true) => ("the output is right, but the log-sum-exp overflows", &[Kind::LseWrong]),
        (false, false) => return false,
    };
    let evidence = format!(
        "For {}, {what} once the sink is about {} above every score. With a sink near the scores all is right. Take \
         the sink into the maximum that is subtracted.",
        high.call,
        threshold(exam, [4.0, HIGH], probe)
    );
    exam.find(Kind::SinkWrong, also_fits, evidence, &high);
    true
}

/// For a call that is right without its sinks.
pub(super) fn report(exam: &mut Exam<'_>, seen: &Seen) {
    if seen.shares.out <= 1.0 {
        let due = if exam.patient.takes(Feature::LseWithoutSinks) { "leave out" } else { "count" };
        let evidence = format!("{} It should {due} the sinks.", seen.describe());
        return exam.find(Kind::SinkWrong, &[Kind::LseWrong], evidence, seen);
    }
    let level = seen.call.levelled(Tensor::filled(seen.call.shape().v(), 1.0));
    let Some(level) = exam.glance(level).filter(|level| !level.is_right() && !level.has_nan()) else {
        return exam.find(Kind::SinkWrong, &[], format!("{} Without sinks it is right.", seen.describe()), seen);
    };
    let errors = level.expected.error_map(&level.output.out);
    let [batch, query, _, channel] = errors.elements().max_by(|a, b| a.1.total_cmp(&b.1)).map_or([0; 4], |it| it.0);
    let odds = |out: &Tensor, head| 1.0 / f64::from(out[[batch, query, head, channel]]) - 1.0;
    let sinks = level.call.sinks.iter().flatten().map(|&sink| f64::from(sink)).take(4).collect_vec();
    let times = (0..sinks.len()).map(|head| odds(&level.output.out, head) / odds(&level.expected.output.out, head));
    let times = times.collect_vec();
    let call = &level.call;
    if times[0].round() > 1.0 && times.iter().all(|&each| is_about(each, times[0].round())) {
        let evidence = format!("For {call}, the sink is counted {} times in query {query}'s sum.", times[0].round());
        return exam.find(Kind::SinkPerSplit, &[Kind::SinkWrong], evidence, &level);
    }
    let taken = sinks.iter().zip(times).map(|(sink, times)| sink + times.ln()).collect_vec();
    let ratio = taken[0] / sinks[0];
    let how = match sinks.iter().zip(&taken).all(|(sink, taken)| is_about(taken / sink, ratio)) {
        true => format!(": a factor of {}", factor(ratio, &[(call.scale(), "the scale")])),
        false => String::new(),
    };
    let [sinks, taken] = [sinks, taken].map(|logits| list(logits.into_iter().map(number)));
    exam.find(Kind::SinkWrong, &[], format!("For {call}, sinks of {sinks} count as {taken}{how}."), &level);
}
