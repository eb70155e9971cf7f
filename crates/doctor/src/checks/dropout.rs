//! Dropout. Which weights it keeps is the kernel's choice, so the doctor reads that from the output, and holds the
//! gradients of the same call to it.

use std::collections::HashMap;

use heedful_core::dense::Matrix;
use itertools::{Itertools, iproduct};

use super::backward::{multiple, relative_error};
use super::bias::ignored;
use crate::exam::{Exam, Seen, Step, Symptom, Untestable};
use crate::expected::{GRADIENT_NAMES, sum_over_heads};
use crate::memory::Packing;
use crate::words::{factor, list, number};
use crate::{AttentionCall, Feature, Kind, ProbeShape, Tensor};

/// So many keys share a channel of V, as its bits.
const BITS: usize = 3;
/// Of a gradient's RMS. Another mask at a rate of 0.01 costs more.
const GRADIENT_ERROR: f32 = 0.08;

pub(super) fn replay(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Dropout)?;
    if exam.patient.is_latent() {
        return Err(Untestable("its K and V are one tensor".into()));
    }
    let rate = Some(exam.settings.options.dropout).filter(|rate| (0.01..=0.9).contains(rate)).unwrap_or(0.25);
    let most = BITS * exam.base.v_head_dim.min(64);
    let cases = [
        (most, most, None),
        (most * 3 / 4, most - 7, Some(Feature::Causal)),
        (most - 7, most - 7, Some(Feature::Varlen)),
        (4, most, Some(Feature::Lse)),
        (most / 2, most, Some(Feature::Window)),
        (most / 2, most - 7, Some(Feature::PackedKeys)),
    ];
    // Above a half, a threshold that is compared as a signed number goes wrong.
    let cases = cases.map(|case| (case, rate)).into_iter().chain([(cases[0], 0.75), (cases[0], 0.0625)]);
    for ((q_len, kv_len, option), rate) in cases {
        let shape = exam.fit(exam.sized(q_len, kv_len).stacked([2, 4, 2]));
        if shape.kv_len > BITS * shape.v_head_dim {
            continue;
        }
        let mut plain = probe(exam, shape);
        match option.filter(|&option| exam.can_use(option)) {
            Some(Feature::Causal) => plain.options.causal = true,
            Some(Feature::Varlen) => plain.memory.packing = Some(Packing::Even),
            Some(Feature::Lse) => plain.wants_lse = true,
            Some(Feature::Window) => plain.options.window = (Some(most / 3), Some(5)),
            Some(_) => {
                plain.memory.packing = Some(Packing::Even);
                plain.kv_lengths = Some([shape.kv_len * 5 / 8, shape.kv_len][..shape.batch].into());
            }
            None if q_len == most / 2 => continue,
            None => {}
        }
        let Some(control) = exam.observe(plain).filter(Seen::is_right) else { continue };
        let dropping = control.call.with(|call| call.options = call.options.dropout(rate, 7));
        let Some(seen) = exam.glance(dropping) else { continue };
        if seen.shares.out <= 1.0 {
            return ignored(exam, &seen, Feature::Dropout, "dropout");
        }
        let fault = judge(exam, &seen).err().or_else(|| Some((Kind::DropoutWrong, redraw(exam, &seen)?.into())));
        let of_lse = || (seen.shares.lse > 1.0).then(|| (Kind::LseWrong, "dropout changes the log-sum-exp".into()));
        if let Some((kind, what)) = fault.or_else(of_lse) {
            let also_fits = match kind {
                Kind::BwdScale => vec![Kind::DropoutNotReplayed, Kind::DropoutWrong],
                // Another mask gives other numbers, and NaN comes of memory that holds none.
                Kind::DropoutNotReplayed if seen.shares.worst().is_infinite() => {
                    vec![Kind::BwdTailUnmasked, Kind::UninitialisedRead]
                }
                Kind::DropoutNotReplayed => vec![Kind::BwdOptionsDiffer, Kind::DropoutWrong],
                Kind::LseWrong => vec![Kind::DropoutWrong],
                _ => vec![],
            };
            exam.find_as(kind, &also_fits, format!("For {}, {what}.", seen.call), Symptom::Elusive, &seen);
            return Ok(());
        }
    }
    repeats_in_a_large_call(exam, rate);
    if rate >= 0.1 && !exam.has_just_failed() && exam.can_use(Feature::Backward) {
        replays_on_long_sequences(exam, rate);
    }
    Ok(())
}

/// Where the kept weights are too many to read, the output still decides the gradients. With q zero, k equal to v, and
/// `dout` only in a channel where V is 1, dQ is a sum of two outputs, and `dVᵀ·V` is `doutᵀ·out`.
fn replays_on_long_sequences(exam: &mut Exam<'_>, rate: f64) {
    let cases =
        [(530, 530, 64, [1, 2, 2]), (70, 1100, 128, [2, 2, 1]), (600, 300, 32, [3, 1, 1]), (260, 260, 256, [1; 3])];
    for ((q_len, kv_len, width, stack), is_causal) in iproduct!(cases, [false, true]) {
        let shape = exam.fit(exam.base.lengths(q_len, kv_len).channels(width).stacked(stack));
        if shape.head_dim != shape.v_head_dim || is_causal && !exam.can_use(Feature::Causal) {
            continue;
        }
        let (values, mut dout) = (exam.noise(shape.v()), exam.noise(shape.out()));
        dout.update(|at, value| if at[3] == 0 { value } else { 0.0 });
        let mut plain = exam.uniform(shape, |at| if at[3] == 0 { 1.0 } else { values[at] });
        (plain.k, plain.dout, plain.options.causal) = (plain.v.clone(), Some(dout.clone()), is_causal);
        let Some(control) = exam.tentatively(|exam| exam.observe(plain)).filter(Seen::is_right) else { continue };
        let dropping = control.call.clone().with(|call| call.options = call.options.dropout(rate, 7));
        let Some(seen) = exam.glance(dropping) else { continue };
        let (out, Some([dq, _, dv])) = (&seen.output.out, &seen.output.gradients) else { continue };

        let (scale, group) = (exam.known.scale(&seen.call) as f32, shape.group_size());
        let due_dq = Tensor::from_fn(shape.q(), |at @ [b, i, h, _]| {
            scale * dout[[b, i, h, 0]] * (out[at] - out[[b, i, h, 0]] * control.expected.output.out[at])
        });
        let of_keys = Tensor::from_fn([shape.batch, 1, shape.kv_heads, shape.head_dim - 1], |[b, _, h, c]| {
            (0..shape.kv_len).map(|key| dv[[b, key, h, 0]] * seen.call.v[[b, key, h, c + 1]]).sum()
        });
        let of_queries = Tensor::from_fn(of_keys.shape(), |[b, _, kv_head, c]| {
            let rows = iproduct!(0..shape.q_len, kv_head * group..(kv_head + 1) * group);
            rows.map(|(i, h)| dout[[b, i, h, 0]] * out[[b, i, h, c + 1]]).sum()
        });
        let errors = [("dQ", relative_error(dq, &due_dq)), ("dV", relative_error(&of_keys, &of_queries))];
        if let Some((name, error)) = errors.into_iter().find(|&(_, error)| error > GRADIENT_ERROR) {
            let evidence = format!(
                "For {}, {name} is off by {} of its size from what the output implies. Without dropout it is right.",
                seen.call,
                number(error.into())
            );
            return exam.find_as(Kind::DropoutNotReplayed, &[Kind::DropoutWrong], evidence, Symptom::Elusive, &seen);
        }
    }
}

/// What is wrong with the next draws. A seed decides them, and with none each call must draw afresh.
fn redraw(exam: &mut Exam<'_>, seen: &Seen) -> Option<&'static str> {
    let (has_seed, may_be_held) = (exam.patient.takes(Feature::Seed), exam.patient.takes(Feature::HeldSeed));
    let mut is_same = |seed| {
        let out = exam.measure(seen.call.clone().with(|call| call.options.seed = seed))?;
        Some(seen.expected.distance(&crate::Output { out, lse: None, gradients: None }, &seen.output).out <= 1.0)
    };
    let seed = seen.call.options.seed;
    if has_seed && !is_same(seed)? {
        Some("one seed drops other weights each time")
    } else if has_seed {
        is_same(seed + 1)?.then_some("two seeds drop the same weights")
    } else {
        (!may_be_held && is_same(seed + 1)?).then_some("it takes no seed, and each call drops the same weights")
    }
}

/// A counter that wraps round repeats whole rows of the mask. With one V for all, those rows have the same output.
fn repeats_in_a_large_call(exam: &mut Exam<'_>, rate: f64) {
    let shape = exam.fit(exam.sized(512, 512).stacked([2, 5, 5]));
    let values = exam.noise([1, shape.kv_len, 1, shape.v_head_dim]);
    let call = exam.uniform(shape, |at| values.broadcast(at)).with(|call| call.options = call.options.dropout(rate, 7));
    let Some(out) = exam.measure(call.clone()).filter(|_| rate >= 0.1 && shape.kv_len >= 256 && !call.is_banded())
    else {
        return;
    };
    let mut first = HashMap::new();
    let twins = iproduct!(shape.all_heads(), 0..shape.q_len).find_map(|((batch, head), query)| {
        let bits = out.row([batch, query, head]).iter().map(|value| value.to_bits()).collect_vec();
        first.insert(bits, [batch, head, query]).map(|earlier| [earlier, [batch, head, query]])
    });
    if let Some((rows, seen)) = twins.and_then(|rows| Some((rows, exam.glance(call)?))) {
        let rows = rows.map(|[batch, head, query]| format!("query {query} of head {head} of sequence {batch}"));
        let evidence = format!("For {}, {} drop the same weights.", seen.call, list(rows));
        exam.find_as(Kind::DropoutWrong, &[Kind::IndexOverflow], evidence, Symptom::Elusive, &seen);
    }
}

/// q and k have no channel in common, so the scores are equal and yet each has a gradient.
fn probe(exam: &mut Exam<'_>, shape: ProbeShape) -> AttentionCall {
    let (mut call, dim) = (exam.ordinary(shape), shape.v_head_dim);
    call.q.update(|at, value| if at[3] % 2 == 0 { value } else { 0.0 });
    call.k.update(|at, value| if at[3] % 2 == 1 { value } else { 0.0 });
    call.v.update(|[_, key, _, channel], _| if key % dim == channel { (1 << (key / dim)) as f32 } else { 0.0 });
    call.dout = exam.can_use(Feature::Backward).then(|| exam.noise(shape.out()));
    // With a mean, delta is as large as dP, so that a mask on the wrong one of them shows.
    call.dout.iter_mut().for_each(|dout| dout.update(|_, value| value + 1.0));
    call
}

fn judge(exam: &Exam<'_>, seen: &Seen) -> Result<(), (Kind, String)> {
    let call = exam.known.as_understood(&seen.call);
    let kept = kept(&call, &seen.output.out).map_err(|what| (Kind::DropoutWrong, what))?;
    if let Some(what) = departure_from_chance(&kept, call.options.dropout) {
        return Err((Kind::DropoutWrong, what));
    }
    let Some(given) = &seen.output.gradients else { return Ok(()) };
    let exact = gradients(&call, &kept, 1.0);
    let errors = [0, 1, 2].map(|input| relative_error(&given[input], &exact[input]));
    let wrong = (0..3).filter(|&input| errors[input] > GRADIENT_ERROR).collect_vec();
    if wrong.is_empty() {
        return Ok(());
    }
    // A factor on dP alone leaves delta's part of dQ and dK as it is.
    let of_delta = gradients(&call, &kept, 0.0);
    let factors = wrong.iter().map(|&input| {
        let of_dp = |whole: &Tensor| Tensor::from_fn(whole.shape(), |at| whole[at] - of_delta[input][at]);
        let (name, ratio) = match multiple(&given[input], &exact[input]) {
            Some(ratio) => (GRADIENT_NAMES[input].into(), ratio),
            None => (
                format!("the dP in {}", GRADIENT_NAMES[input]),
                multiple(&of_dp(&given[input]), &of_dp(&exact[input]))?,
            ),
        };
        Some(format!("{name} is {} times what it should be", factor(ratio, &[(1.0 - call.options.dropout, "1 − p")])))
    });
    let offs =
        wrong.iter().map(|&input| format!("{} is off by {}", GRADIENT_NAMES[input], number(errors[input].into())));
    let (kind, how) = match factors.collect::<Option<Vec<_>>>() {
        Some(factors) => (Kind::BwdScale, list(factors)),
        None => (Kind::DropoutNotReplayed, format!("{} of its size", list(offs))),
    };
    Err((kind, format!("given the weights that the forward pass kept, {how}. Without dropout all are right")))
}

/// For each score, 1 if its weight was kept, 0 if it was dropped, and NaN if it is hidden.
fn kept(call: &AttentionCall, out: &Tensor) -> Result<Tensor, String> {
    let (shape, gain) = (call.shape(), 1.0 / (1.0 - call.options.dropout));
    let bands = (0..shape.batch).map(|batch| call.band(batch)).collect_vec();
    let visible = |batch: usize, query| bands[batch].keys(query);
    let bits = Tensor::from_fn(shape.out(), |at| out[at] * visible(at[0], at[1]).len() as f32 / gain as f32);
    let is_whole = |bits: &f32| (bits - bits.round()).abs() <= 0.025 * bits + 0.01;
    if !bits.values().iter().all(is_whole) {
        let least = bits.values().iter().copied().filter(|&bits| bits > 0.0).fold(f32::INFINITY, f32::min);
        return Err(match bits.values().iter().all(|bits| is_whole(&(bits / least))) {
            true => format!(
                "the weights that are kept grow by {}, where {} is due",
                number(f64::from(least) * gain),
                number(gain)
            ),
            false => format!(
                "the weights that are kept do not all grow by {}, as when the sum is taken after dropout",
                number(gain)
            ),
        });
    }
    Ok(Tensor::from_fn(shape.scores(), |[b, h, i, key]| match visible(b, i).contains(&key) {
        true => (bits[[b, i, h, key % shape.v_head_dim]].round() as usize >> (key / shape.v_head_dim) & 1) as f32,
        false => f32::NAN,
    }))
}

fn departure_from_chance(kept: &Tensor, rate: f64) -> Option<String> {
    let mean = |flags: &mut dyn Iterator<Item = f32>| {
        let (sum, count) =
            flags.filter(|flag| !flag.is_nan()).fold((0.0, 0.0), |(sum, n), it| (sum + f64::from(it), n + 1.0));
        (sum / count, count)
    };
    let (share, count) = mean(&mut kept.values().iter().copied());
    // FlashAttention rounds the rate to 8 bits.
    if (1.0 - share - rate).abs() > 5.0 * (rate * (1.0 - rate) / count).sqrt() + 1.0 / 256.0 {
        return Some(format!("{} of the weights are dropped", number(1.0 - share)));
    }
    let axes = ["sequences", "heads", "queries", "keys"].into_iter().enumerate();
    iproduct!(axes, [1, 2, 4, 8, 16, 32, 48, 64, 96, 128]).find_map(|((axis, name), step)| {
        let mut differences = kept.elements().filter(|(at, _)| at[axis] >= step).map(|(mut at, flag)| {
            at[axis] -= step;
            (flag - kept[at]).abs()
        });
        let ((differing, count), by_chance) = (mean(&mut differences), 2.0 * rate * (1.0 - rate));
        (count * by_chance > 200.0 && differing < 0.6 * by_chance)
            .then(|| format!("{name} that are {step} apart drop the same weights"))
    })
}

/// With dP times `of_dp`, and delta as it should be.
fn gradients(call: &AttentionCall, kept: &Tensor, of_dp: f64) -> [Tensor; 3] {
    sum_over_heads(call, |(batch, head), queries| {
        let (inputs, dout) = (call.head((batch, head), queries), call.dout.as_ref().expect("it has gradients"));
        let (weights, dout) = (inputs.forward().weights, dout.matrix(batch, head, queries));
        let gain = |i: usize, j| f64::from(kept[[batch, head, queries[i], j]].max(0.0)) / (1.0 - call.options.dropout);
        let each = |element: &dyn Fn(usize, usize) -> f64| Matrix::from_fn(queries.len(), weights.columns(), element);
        let (dropped, dp) = (each(&|i, j| weights[(i, j)] * gain(i, j)), dout.times(&inputs.v.transposed()));
        let delta = (0..queries.len()).map(|i| dropped.row(i).iter().zip(dp.row(i)).map(|(p, dp)| p * dp).sum());
        let delta: Vec<f64> = delta.collect();
        let ds = each(&|i, j| inputs.scale * (of_dp * dropped[(i, j)] * dp[(i, j)] - weights[(i, j)] * delta[i]));
        [ds.times(&inputs.k), ds.transposed().times(&inputs.q), dropped.transposed().times(&dout)]
    })
}
