//! Wrong gradients beside a right output.
//!
//! A row of a gradient is a sum of known terms, one for each key or query. Its error tells which were lost or altered.

use std::f64::consts::{LN_2, LOG2_E};

use heedful_core::dense::Matrix;
use itertools::{Itertools, iproduct};

use super::sources::{Input, follows};
use super::{Cause, blank};
use crate::Kind::*;
use crate::checks::{backward, likeness};
use crate::exam::{Exam, Part, Seen};
use crate::expected::{GRADIENT_NAMES, score_gradients};
use crate::words::{factor, list, span};
use crate::{AttentionCall, Tensor};

/// How many of the wrong rows a model has to fit. They are spread over the worst quarter.
const ROWS: usize = 6;
/// The share of a row's squared error that a model may leave.
const LEFT_OVER: f64 = 0.03;

/// `input` is the first whose gradient is wrong.
pub(super) fn cause(exam: &mut Exam<'_>, seen: &Seen, input: usize) -> Option<Cause> {
    let wrong = (input..3).filter(|&it| it == input || seen.shares.gradients[it] > 2.0).collect_vec();
    if let Some(channels) = backward::channels_read(exam, seen) {
        let said = format!("The gradients are right if dout is zero past its first {channels} channels.");
        return Some(Cause::new(HeadDimTruncated, &[], said));
    }
    let factors = wrong.iter().map(|&it| {
        Some(format!("{} is {} times what it should be", GRADIENT_NAMES[it], factor(backward::ratio(seen, it)?, &[])))
    });
    if let Some(factors) = factors.collect::<Option<Vec<_>>>() {
        return Some(Cause::new(BwdScale, &[], format!("{}.", list(factors))));
    }
    if let Some(cause) = blank(seen, &wrong.iter().copied().map(Part::Gradient).collect_vec()) {
        return Some(cause);
    }
    if let Some(like) = likeness::of(exam, seen) {
        let is_of_scale = matches!(like.kind, ScaleFactor | ScaleWrongDefault | ScaleArgIgnored);
        return Some(Cause::new(BwdOptionsDiffer, &[like.kind], like.said).or(BwdScale, is_of_scale));
    }
    if seen.shares.gradients.iter().any(|share| share.is_infinite()) {
        return lost_in_empty_rows(exam, seen);
    }
    let call = exam.known.as_understood(&seen.call);
    let row = (Part::Gradient(input), seen.worst_row(Part::Gradient(input)));
    let is_modelled = call.options.softcap.is_none();
    let of_rows = (input == 0 && is_modelled).then(|| of_rows_of_dq(exam, &call, seen)).flatten();
    of_rows
        .or_else(|| is_modelled.then(|| terms_lost(&call, seen, input)).flatten())
        .or_else(|| strays(exam, seen, row))
}

/// For NaN that goes once every query sees a key.
fn lost_in_empty_rows(exam: &mut Exam<'_>, seen: &Seen) -> Option<Cause> {
    let call = &seen.call;
    seen.expected.output.lse.iter().flat_map(Tensor::values).find(|&&lse| lse == f32::NEG_INFINITY)?;
    let has_no_keys = (0..call.shape().batch).any(|batch| call.kv_length(batch) == 0);
    let options = call.options.causal(false).window(None, None);
    let bare = AttentionCall { options, mask: None, bias: None, kv_lengths: None, ..call.clone() };
    let said = "Some queries see no key. With all keys in sight the gradients are right.";
    exam.passes(bare).then(|| Cause::new(EmptyRowNan, &[], said).or(ZeroLength, has_no_keys).or(MaskedTileNan, true))
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// A row of a gradient: its error, and the right one.
fn error_and_exact(seen: &Seen, input: usize, row: [usize; 3]) -> Option<[Vec<f64>; 2]> {
    let [given, exact] =
        [&seen.output, &seen.expected.output].map(|it| Part::Gradient(input).of(it).map(|it| it.row(row)));
    let exact = exact?.iter().copied().map(f64::from).collect_vec();
    Some([given?.iter().zip(&exact).map(|(&given, exact)| f64::from(given) - exact).collect(), exact])
}

/// What `error` is a multiple of `direction` by, if it is one.
fn along(error: &[f64], direction: &[f64]) -> Option<f64> {
    let (product, size) = (dot(error, direction), dot(direction, direction));
    (product * product > (1.0 - LEFT_OVER) * dot(error, error) * size).then(|| product / size)
}

/// The LSE and delta are one number for each query. An error in the first scales its row of dQ, and one in the second
/// moves that along `P·K`.
fn of_rows_of_dq(exam: &mut Exam<'_>, call: &AttentionCall, seen: &Seen) -> Option<Cause> {
    let (part, dout) = (Part::Gradient(0), call.dout.as_ref()?);
    let (mut of_lse, mut of_delta) = (Vec::new(), Vec::new());
    let rows = seen.wrong_rows(part);
    for &row @ [batch, query, head] in rows.iter().step_by(rows.len() / (4 * ROWS) + 1).take(ROWS) {
        let (inputs, [error, exact]) = (call.head((batch, head), &[query]), error_and_exact(seen, 0, row)?);
        let forward = inputs.forward();
        let delta = dot(dout.matrix(batch, head, &[query]).row(0), forward.out.row(0));
        let direction = forward.weights.times(&inputs.k);
        of_delta.push(along(&error, direction.row(0)).map(|step| 1.0 - step / inputs.scale / delta));
        of_lse
            .push(along(&error, &exact).filter(|&step| step > -0.999).map(|step| 1.0 - step.ln_1p() / forward.lse[0]));
    }
    // Each number that was used, over the right one.
    let (kind, name, times) = match [of_lse, of_delta].map(|all| all.into_iter().collect::<Option<Vec<_>>>()) {
        [Some(times), _] => (LseWrong, "LSE", times),
        [_, Some(times)] => (BwdDeltaWrong, "delta, the sum of dout · out,", times),
        _ => return None,
    };
    let (first, row) = (*times.first()?, rows[0]);
    let said = format!("The wrong rows of dQ are what another {name} gives");
    if times.len() > 2 && times.iter().all(|each| (each - first).abs() < if kind == LseWrong { 0.01 } else { 0.05 }) {
        let said = format!("{said}: {} times the right one.", factor((first * 1000.0).round() / 1000.0, &[]));
        let is_base = kind == LseWrong && [LN_2, LOG2_E].iter().any(|base| (first - base).abs() < 0.03);
        return Some(match is_base {
            true => Cause::new(LseBase, &[LseWrong, BwdOptionsDiffer], said),
            false => Cause::new(kind, &[], said).or(BwdScale, kind == BwdDeltaWrong),
        });
    }
    let is_misread = follows(exam, seen, (part, row), |input, at| input != Input::Keys && at[..3] != row)?;
    Some(match is_misread {
        true => Cause::new(kind, &[StridesIgnored], format!("{said}, and they follow other rows of q or dout.")),
        false => Cause::new(kind, &[], format!("{said}.")),
    })
}

/// If the worst row lacks just the terms of one run of keys, or of queries.
fn terms_lost(call: &AttentionCall, seen: &Seen, input: usize) -> Option<Cause> {
    let row @ [batch, position, head] = seen.worst_row(Part::Gradient(input));
    let (shape, dout, [error, _]) = (call.shape(), call.dout.as_ref()?, error_and_exact(seen, input, row)?);
    let (heads, queries, count) = match input {
        0 => (head..head + 1, vec![position], shape.kv_len),
        _ => (head * shape.group_size()..(head + 1) * shape.group_size(), (0..shape.q_len).collect(), shape.q_len),
    };
    // Row `n` is the sum of the first `n` terms.
    let mut sums = Matrix::zeros(count + 1, error.len());
    for head in heads {
        let (inputs, dout) = (call.head((batch, head), &queries), dout.matrix(batch, head, &queries));
        let (weights, ds) = score_gradients(&inputs, &dout);
        let mut sum = vec![0.0; error.len()];
        for term in 0..count {
            let (times, of) = match input {
                0 => (inputs.scale * ds[(0, term)], inputs.k.row(term)),
                1 => (inputs.scale * ds[(term, position)], inputs.q.row(term)),
                _ => (weights[(term, position)], dout.row(term)),
            };
            sum.iter_mut().zip(of).for_each(|(sum, value)| *sum += times * value);
            sums.row_mut(term + 1).iter_mut().zip(&sum).for_each(|(all, sum)| *all += sum);
        }
    }
    let left_over = |&(start, end): &(usize, usize)| {
        itertools::izip!(&error, sums.row(start), sums.row(end))
            .map(|(error, a, b)| (error + b - a).powi(2))
            .sum::<f64>()
    };
    let tiles = iproduct!((0..count).step_by(16), (0..count).step_by(16)).filter(|(start, end)| start < end);
    let runs = tiles.chain((0..count).flat_map(|edge| [(edge, count), (0, edge)]));
    let (least, (start, end)) = runs.map(|run| (left_over(&run), run)).min_by(|a, b| a.0.total_cmp(&b.0))?;
    (least < LEFT_OVER * dot(&error, &error)).then(|| {
        let lost = span(if input == 0 { "key" } else { "query" }, &(start..end).collect_vec(), count);
        let said = format!("Row {position} of {} lacks just the terms of {lost}.", GRADIENT_NAMES[input]);
        Cause::new(TileRangeShort, &[], said).or(BwdOptionsDiffer, call.is_banded())
    })
}

/// If a row follows the numbers of another sequence, or of another group of heads.
fn strays(exam: &mut Exam<'_>, seen: &Seen, row @ (part, [batch, _, head]): (Part, [usize; 3])) -> Option<Cause> {
    let group = seen.call.shape().group_size();
    let kv_head = if part == Part::Gradient(0) { head / group } else { head };
    if follows(exam, seen, row, |_, at| at[0] != batch)? {
        return Some(Cause::new(
            BatchMisread,
            &[],
            format!("Sequence {batch}'s follows the numbers of other sequences."),
        ));
    }
    let is_foreign = |input, at: [usize; 4]| at[2] / if input == Input::Keys { 1 } else { group } != kv_head;
    let kinds = match (group, part) {
        (1, _) => [StridesIgnored, BwdHeadReduction],
        (_, Part::Gradient(0)) => [GqaHeadMap, StridesIgnored],
        _ => [BwdHeadReduction, GqaHeadMap],
    };
    let said = format!("That of KV head {kv_head}'s group follows the numbers of other heads.");
    follows(exam, seen, row, is_foreign)?.then(|| Cause::new(kinds[0], &kinds[1..], said))
}
