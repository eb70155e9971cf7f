//! The log-sum-exp, which is the largest score plus the logarithm of a sum. Each part is measured alone.

use std::f64::consts::{LN_2, LOG2_E};

use itertools::Itertools;

use super::explanation::Cause;
use crate::exam::{Exam, Part, Seen, Step, Symptom, Untestable};
use crate::expected::region;
use crate::words::{factor, is_about, number};
use crate::{AttentionCall, Feature, Kind, Output, Tensor};

fn asking(call: AttentionCall) -> AttentionCall {
    call.with(|call| call.wants_lse = true)
}

pub(super) fn log_sum_exp(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Lse)?;
    for shape in [exam.sized(16, 256), exam.sized(1, 1024)] {
        let flat = exam.need(asking(exam.tallying(shape)))?;
        let raised = exam.need(asking(exam.patterned(shape, |_| 8.0)))?;
        let first =
            |seen: &Seen| Some([seen.output.lse.as_ref()?.values()[0], seen.expected.lse([0; 3])].map(f64::from));
        let (Some([sum, exact_sum]), Some([both, exact_both])) = (first(&flat), first(&raised)) else {
            exam.patient.features.remove(&Feature::Lse);
            if !exam.patient.assumed.contains(&Feature::Lse) {
                exam.tally.doubts.push("Asked for the LSE, it returns none of the right size.".into());
            }
            return Err(Untestable("the kernel returns no log-sum-exp".into()));
        };
        let Some(wrong) = [&flat, &raised].into_iter().find(|seen| seen.shares.lse > 1.0) else { continue };
        if wrong.shares.out > 2.0 {
            return Err(exam.hidden());
        }
        // On one number of keys, a constant that is added looks like a factor on the sum's logarithm.
        let fewer = exam.tentatively(|exam| exam.glance(asking(exam.tallying(exam.fit(shape.keys(32))))));
        let points = fewer.as_ref().and_then(first).map(|fewer| [[sum, exact_sum], [both, exact_both], fewer]);
        if let Some(said) = points.filter(|it| it[2][1] != exact_sum).and_then(|points| offset(&points)) {
            exam.find(Kind::LseWrong, &[], format!("For {shape}, the output is right. {said}"), wrong);
            exam.known.unusable.insert(Feature::Lse, Kind::LseWrong);
            return Ok(());
        }
        let factors = [sum / exact_sum, (both - sum) / (exact_both - exact_sum)];
        if factors.into_iter().all(|factor| is_about(factor, LOG2_E)) && exam.patient.allow_base_two_lse() {
            exam.notes.push("Its log-sum-exp is in base 2, as the contract allows of sparse prefill.".into());
            return log_sum_exp(exam);
        }
        let is_of_base =
            |factor: f64| [1.0, LN_2, LOG2_E, LN_2 * LN_2, LOG2_E * LOG2_E].iter().any(|&base| is_about(factor, base));
        let [of_sum, of_max] =
            factors.map(|measured| factor(measured, &[(1.0 / exam.known.scale(&flat.call), "1/scale")]));
        let evidence = match is_about(factors[0], factors[1]) {
            true => format!("For {shape}, the log-sum-exp is {of_sum} times the natural one."),
            false => format!(
                "For {shape}, the log-sum-exp has the maximum times {of_max}, and the sum's logarithm times {of_sum}."
            ),
        };
        let is_base = factors.into_iter().all(is_of_base) && !factors.into_iter().all(|factor| is_about(factor, 1.0));
        let kind = if is_base { Kind::LseBase } else { Kind::LseWrong };
        let is_partly = !is_base && factors.into_iter().any(|factor| is_of_base(factor) && !is_about(factor, 1.0));
        exam.find(kind, if is_partly { &[Kind::LseBase] } else { &[] }, evidence, wrong);
        exam.known.unusable.insert(Feature::Lse, kind);
        return Ok(());
    }

    for (q_len, kv_len, stack) in [(37, 133, [2, 4, 2]), (130, 130, [1, 3, 3]), (1, 600, [2, 2, 1])] {
        let call = exam.ordinary(exam.fit(exam.sized(q_len, kv_len).stacked(stack)));
        let call = asking(call.with(|call| call.options.causal = exam.can_use(Feature::Causal) && q_len == kv_len));
        // Rows that are undone in the output are not in the log-sum-exp.
        if let Some(seen) = exam
            .observe(call)
            .filter(|seen| seen.shares.out <= 1.0 && seen.shares.lse > 3.0 && exam.known.rows.is_none())
        {
            let kind = if exam.known.leaves_gaps { Kind::OutputUnwritten } else { Kind::LseWrong };
            exam.find(kind, &[], seen.describe(), &seen);
            exam.known.unusable.insert(Feature::Lse, kind);
        }
    }
    if exam.can_use(Feature::Causal) && !exam.has_just_failed() {
        let call = asking(exam.ordinary(exam.sized(330, 300)).causal());
        let seen = exam.observe(call).inspect(|seen| note_empty_rows(exam, seen));
        if let Some(seen) = seen.filter(is_lost_in_empty_rows) {
            report(exam, &seen);
        }
    }
    if !exam.has_findings() {
        precision(exam);
    }
    Ok(())
}

/// Twice the keys add ln 2 at any level of the scores. A merge by an LSE that has lost this takes the wrong weights.
fn precision(exam: &mut Exam<'_>) -> Option<()> {
    const SCORE: f64 = 1536.0;
    let [few, many] = [128, 256].map(|keys| {
        let call = exam.shifted(asking(exam.constant(exam.sized(16, keys), 1.0)), SCORE, |_| true);
        exam.observe(call).filter(Seen::is_right)
    });
    let (few, many) = (few?, many?);
    let last =
        |seen: &Seen, output: &Output| output.lse.as_ref().map(|lse| lse[[0, 0, seen.call.shape().q_len - 1, 0]]);
    let given = last(&many, &many.output)? - last(&few, &few.output)?;
    let due = last(&many, &many.expected.output)? - last(&few, &few.expected.output)?;
    ((given - due).abs() > 0.2).then(|| {
        let evidence = format!(
            "For {} and scores near {SCORE}, the log-sum-exp is {} above that of {} keys, where {} is due, as when it \
             is held in 16 bits.",
            many.call,
            number(given.into()),
            few.call.shape().kv_len,
            number(due.into())
        );
        exam.find_as(Kind::LseWrong, &[Kind::ScoreLowPrecision], evidence, Symptom::Elusive, &many);
    })
}

/// Says so if each given LSE is the exact one beside it plus one constant, and those differ enough to rule out a factor.
fn offset(pairs: &[[f64; 2]]) -> Option<String> {
    let (least, most) = pairs.iter().map(|[_, exact]| exact).minmax().into_option()?;
    let added = pairs[0][0] - pairs[0][1];
    (most - least > 0.5 && pairs.iter().all(|[given, exact]| (given - exact - added).abs() < 0.03)).then(|| {
        format!(
            "The log-sum-exp is off by {} whatever its size, as when the weights are multiplied by {} before their sum.",
            number(added),
            number(added.exp())
        )
    })
}

/// FlashAttention itself gives +∞ to a query that sees no key, so that is no fault.
pub(super) fn note_empty_rows(exam: &mut Exam<'_>, seen: &Seen) {
    const NOTE: &str = "A query that sees no key has a log-sum-exp of +∞, or a huge one. That is FlashAttention's \
                        convention, but it breaks a merge by LSE, as in split-K or ring attention: make it −∞ first.";
    let mut given = seen.output.lse.iter().flat_map(Tensor::elements);
    let is_positive = given.any(|([b, h, i, _], lse)| lse >= 1e4 && seen.expected.lse([b, i, h]) == f32::NEG_INFINITY);
    if is_positive && !exam.notes.iter().any(|note| note == NOTE) {
        exam.notes.push(NOTE.into());
    }
}

/// Whether the output is right, and the LSE is wrong for a query that sees no key.
pub(super) fn is_lost_in_empty_rows(seen: &Seen) -> bool {
    seen.culprit() == Part::Lse
        && seen.wrong_rows(Part::Lse).into_iter().any(|row| seen.expected.lse(row).is_infinite())
}

/// For a call whose output is right and whose LSE is not.
pub(super) fn report(exam: &mut Exam<'_>, seen: &Seen) {
    let cause = cause(seen);
    exam.known.unusable.insert(Feature::Lse, cause.kind);
    cause.report(exam, seen);
}

pub(super) fn cause(seen: &Seen) -> Cause {
    let given =
        |[batch, query, head]: [usize; 3]| seen.output.lse.as_ref().map_or(0.0, |lse| lse[[batch, head, query, 0]]);
    let wrong = seen.wrong_rows(Part::Lse);
    if let Some(&empty) = wrong.iter().find(|&&row| seen.expected.lse(row).is_infinite()) {
        let lse = number(given(empty).into());
        let said = format!(
            "A query that sees no key gives zeros, but its log-sum-exp is {lse}, which spoils any merge of it."
        );
        return Cause::new(Kind::LseWrong, &[Kind::EmptyRowNan, Kind::ZeroLength], said);
    }
    let pairs = wrong.iter().map(|&row| [given(row), seen.expected.lse(row)].map(f64::from)).collect_vec();
    if let Some(said) = offset(&pairs) {
        return Cause::new(Kind::LseWrong, &[], said);
    }
    let is_times = |&base: &f64| wrong.iter().all(|&row| is_about((given(row) / seen.expected.lse(row)).into(), base));
    if let Some(base) = [LOG2_E, LN_2].into_iter().find(is_times) {
        return Cause::new(Kind::LseBase, &[], format!("It is {} times the natural one.", factor(base, &[])));
    }
    let worst = wrong.first().copied().unwrap_or_default();
    let place = region(seen.errors(Part::Lse).shape(), "query", wrong.iter().map(|&[b, i, h]| [b, i, h, 0]));
    let [example, due] = [given(worst), seen.expected.lse(worst)].map(|lse| number(lse.into()));
    let cause = Cause::new(Kind::LseWrong, &[], format!("It is {example} for {due}, and wrong at: {place}."));
    cause.or(Kind::OutputUnwritten, wrong.iter().all(|&row| given(row) == 0.0))
}
