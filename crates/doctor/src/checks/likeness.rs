//! Whether a wrong result is the right one for slightly other options.

use heedful_core::dense::{Forward, Matrix};
use itertools::iproduct;

use super::backward::relative_error;
use super::explanation::Cause;
use crate::band::opposite;
use crate::exam::{Exam, Seen};
use crate::expected::{MOST_WORK, sum_over_heads};
use crate::patient::INPUTS;
use crate::saved::wrong_scales;
use crate::words::number;
use crate::{AttentionCall, Kind};

/// If the output is right, it is the gradients that are matched.
pub(super) fn of(exam: &Exam<'_>, seen: &Seen) -> Option<Cause> {
    let is_backward = seen.shares.out <= 1.0;
    others(&seen.call).into_iter().find_map(|(kind, how, call)| {
        let shares = exam.expected(&call).shares(&seen.output);
        let (fits, what) = match is_backward {
            true => (call.dout.is_some() && shares.gradients.iter().all(|&share| share <= 1.0), "gradients are"),
            false => (shares.out <= 1.0, "output is"),
        };
        let said = match fits {
            true => format!("The {what} what the call gives {how}."),
            false if is_backward && is_recomputed_as(exam, seen, &call) => {
                format!("The backward pass recomputes the weights {how}, from the forward pass's LSE.")
            }
            false => return None,
        };
        // A length that is misread looks like a loop that ends early, or a tail with no mask.
        let lengths = || call.kv_lengths.iter().flatten().zip(seen.call.kv_lengths.iter().flatten());
        let (is_shorter, is_longer) = (lengths().any(|(a, b)| a < b), lengths().any(|(a, b)| a > b));
        let cause = Cause::new(kind, &[], said).or(Kind::TileRangeShort, is_shorter && !is_longer);
        let cause = cause.or(Kind::TailKeysUnmasked, is_longer && !is_shorter);
        // A factor that all the numbers share could be a scale's too.
        Some(cause.or(Kind::ScalesMisapplied, kind == Kind::Fp8Misread))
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
    for (fp8, (factor, how)) in iproduct!(call.memory.fp8, [(0.5, "halved"), (2.0, "doubled")]) {
        add(fp8.stores(1), Fp8Misread, &format!("with every FP8 number {how}, as by another exponent bias"), &|it| {
            let stored = it.inputs_mut().into_iter().enumerate().filter(|&(input, _)| fp8.stores(input));
            stored.for_each(|(_, tensor)| tensor.update(|_, value| factor * value));
        });
    }
    if let Some(lengths) = &call.kv_lengths {
        let (shape, kind) = (call.shape(), if call.memory.packing.is_some() { VarlenMisread } else { CacheMisread });
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let misreadings: [(&str, &dyn Fn(usize) -> usize); 7] = [
            ("with the longest length for all sequences", &|_| longest),
            ("with the first sequence's length for all", &|_| lengths[0]),
            ("with every slot in use", &|_| shape.kv_len),
            ("with one key more in each sequence", &|length| length + 1),
            ("with one key fewer in each sequence", &|length| length.saturating_sub(1)),
            ("with q_len added to each length", &|length| length + shape.q_len),
            ("with q_len taken from each length", &|length| length.saturating_sub(shape.q_len)),
        ];
        for (how, read) in misreadings {
            let read: Vec<_> = lengths.iter().map(|&length| read(length).min(shape.kv_len)).collect();
            add(read != *lengths, kind, how, &|it| it.kv_lengths = Some(read.clone()));
        }
    }
    let kind = if options.scale.is_some() { ScaleFactor } else { ScaleWrongDefault };
    // The models of a forward pass fit any scale.
    for scale in wrong_scales(call).filter(|_| call.dout.is_some()) {
        add(true, kind, &format!("with a scale of {}", number(scale)), &|it| it.options.scale = Some(scale));
    }
    others
}
