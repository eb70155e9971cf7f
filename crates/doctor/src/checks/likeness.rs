//! Whether a wrong result is the right one for slightly other options.

use heedful_core::dense::{Forward, Matrix};

use super::backward::relative_error;
use crate::band::opposite;
use crate::exam::{Exam, Seen};
use crate::expected::{MOST_WORK, sum_over_heads};
use crate::patient::INPUTS;
use crate::{AttentionCall, Kind};

/// The fault, and a sentence that says so. If the output is right, it is the gradients that are matched.
pub(super) fn of(exam: &Exam<'_>, seen: &Seen) -> Option<(Kind, String)> {
    let is_backward = seen.shares.out <= 1.0;
    others(&seen.call).into_iter().find_map(|(kind, how, call)| {
        let shares = exam.expected(&call).shares(&seen.output);
        let (fits, what) = match is_backward {
            true => (call.dout.is_some() && shares.gradients.iter().all(|&share| share <= 1.0), "gradients are"),
            false => (shares.out <= 1.0, "output is"),
        };
        if fits {
            return Some((kind, format!(" The {what} what the call gives {how}.")));
        }
        (is_backward && is_recomputed_as(exam, seen, &call))
            .then(|| (kind, format!(" The backward pass recomputes the weights {how}, from the forward pass's LSE.")))
    })
}

/// Whether each wrong gradient is that of `other`'s scores under the LSE and the output that were saved. Those weights
/// are no softmax, so no call has these gradients.
fn is_recomputed_as(exam: &Exam<'_>, seen: &Seen, other: &AttentionCall) -> bool {
    const ERROR: f32 = 0.04;
    let (Some(given), Some(dout)) = (&seen.output.gradients, &seen.call.dout) else { return false };
    let mut wrong = (0..3).filter(|&input| seen.shares.gradients[input] > 2.0).peekable();
    if wrong.peek().is_none() || seen.call.shape().work() > MOST_WORK / 16 {
        return false;
    }
    let [call, other] = [&seen.call, other].map(|call| exam.known.as_understood(call));
    let modelled = sum_over_heads(&call, |(batch, head), queries| {
        let (saved, inputs) = (call.head((batch, head), queries).forward(), other.head((batch, head), queries));
        let scores = inputs.scores(inputs.products());
        let weights = Matrix::from_fn(scores.rows(), scores.columns(), |query, key| match saved.lse[query] {
            f64::NEG_INFINITY => 0.0,
            lse => (scores[(query, key)] - lse).exp(),
        });
        inputs.backward(&Forward { scores, weights, ..saved }, &dout.matrix(batch, head, queries))
    });
    wrong.all(|input| relative_error(&given[input], &modelled[input]) < ERROR)
}

fn others(call: &AttentionCall) -> Vec<(Kind, String, AttentionCall)> {
    use Kind::*;
    let mut others = Vec::new();
    let mut add = |applies: bool, kind, how: &str, change: &dyn Fn(&mut AttentionCall)| {
        others.extend(applies.then(|| (kind, how.to_owned(), call.clone().with(change))));
    };
    let (options, is_listed) = (call.options, call.memory.listing.is_some());
    let (left, right) = options.window;
    add(options.causal, MaskDropped, "without its causal mask", &|it| it.options.causal = false);
    add(!options.causal, MaskUnasked, "with a causal mask", &|it| it.options.causal = true);
    add(left.or(right).is_some(), MaskDropped, "without its window", &|it| it.options.window = (None, None));
    add(left != right, MaskMisread, "with the window's sides exchanged", &|it| it.options.window = (right, left));
    for (step, how) in [(1, "with a window one key longer"), (-1, "with a window one key shorter")] {
        let moved = |side: Option<usize>| side.map(|keys| keys.saturating_add_signed(step));
        add(left.is_some(), WindowOffByOne, how, &|it| it.options.window = (moved(left), right));
        add(right.is_some(), WindowOffByOne, how, &|it| it.options.window = (left, moved(right)));
    }
    let anchor = opposite(options.anchor);
    let kind = if anchor == heedful_core::Anchor::TopLeft { CausalTopLeft } else { CausalBottomRight };
    add(call.is_banded() || call.alibi.is_some(), kind, &format!("anchored {anchor}"), &|it| {
        it.options.anchor = anchor
    });
    add(call.mask.is_some() && !is_listed, MaskDropped, "without its mask", &|it| it.mask = None);
    add(is_listed, IndicesMisread, "on all keys", &|it| it.mask = None);
    add(call.bias.is_some(), MaskDropped, "without its bias", &|it| it.bias = None);
    add(options.scale.is_some(), ScaleArgIgnored, "with the default scale", &|it| it.options.scale = None);
    add(options.softcap.is_some(), OptionIgnored, "without its soft cap", &|it| it.options.softcap = None);
    add(call.alibi.is_some(), OptionIgnored, "without ALiBi", &|it| it.alibi = None);
    add(call.sinks.is_some(), OptionIgnored, "without its sinks", &|it| it.sinks = None);
    for (input, fp8) in (0..3).filter_map(|input| Some((input, call.memory.fp8.filter(|it| it.varied[input])?))) {
        let group = if input == 0 { call.shape().group_size() } else { 1 };
        for (power, how) in [(-1, "left out"), (1, "applied twice"), (-2, "divided by")] {
            add(true, ScalesMisapplied, &format!("with the scale of {} {how}", INPUTS[input]), &|it| {
                it.inputs_mut()[input]
                    .update(|[b, l, h, _], value| value * fp8.scale(input, [b, l, h], group).powi(power));
            });
        }
    }
    others
}
