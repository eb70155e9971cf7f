//! From some levels to a call on random numbers that has them all.

use itertools::Itertools;

use super::level::{Level, Lists};
use crate::band::opposite;
use crate::checks::sinks;
use crate::exam::{Axis, Exam};
use crate::fp8::{Fp8, Storage};
use crate::memory::{Arrangement, Filler, ListAxes, Listing, Packing, Tie};
use crate::patient::RECORDS;
use crate::{AttentionCall, Feature, Memory, ProbeShape, Tensor};

/// Sizes that no level sets are those of one small head.
pub(super) fn shape(exam: &Exam<'_>, levels: &[Level]) -> ProbeShape {
    let mut shape = levels.iter().fold(exam.sized(64, 64), |shape, level| match *level {
        Level::Lengths([q_len, kv_len]) => shape.lengths(q_len, kv_len),
        Level::Stack(stack) => shape.stacked(stack),
        Level::Widths(widths) | Level::Qv(widths) => shape.with_widths(widths),
        _ => shape,
    });
    let is_listed = levels.iter().any(|level| matches!(level, Level::Indices(_) | Level::Records));
    if let Some(listing) = exam.forms.listed.and_then(|form| form.listing).filter(|it| is_listed && it.heads > 0) {
        shape.q_len = shape.q_len.min(listing.most_queries());
    }
    // With no lengths, keys fill their pages.
    let pages = levels.iter().find_map(|level| if let Level::Pages(pages) = level { Some(*pages) } else { None });
    if let Some(pages) = pages.or(exam.patient.habit.pages).filter(|_| !exam.patient.takes(Feature::Lengths)) {
        shape.kv_len = shape.kv_len.next_multiple_of(pages.size);
    }
    shape
}

/// Whether these levels have no agreed meaning together, beyond what the forms of a call rule out.
pub(super) fn clash(levels: &[Level]) -> bool {
    use Level::*;
    let has = |test: fn(&Level) -> bool| levels.iter().any(test);
    // A kernel may load some slot in place of −1, or leave an unused slot's gradient as it was.
    has(|it| *it == Poison) && has(|it| matches!(it, Indices(_) | Records))
        || has(|it| *it == Packed(Packing::Roomy)) && has(|it| matches!(it, Backward(_)))
        // Under a causal mask, FlashAttention adds a constant to each row of ALiBi.
        || has(|it| matches!(it, Alibi(_))) && levels.contains(&Causal) && levels.contains(&Lse)
        // One tensor cannot have two scales, nor two layouts.
        || has(|it| matches!(it, Tied | Qv(_))) && has(|it| matches!(it, Fp8(..) | OtherFp8))
        || levels.contains(&Tied) && has(|it| matches!(it, Qv(_) | Layout(2, _)))
}

/// Trials of one shape have the same numbers, so that taking a level away changes nothing else.
pub(super) fn call(exam: &mut Exam<'_>, levels: &[Level]) -> AttentionCall {
    exam.reseed(0);
    let mut call = exam.ordinary(shape(exam, levels));
    // These depend on what the others have set.
    let turn = |level: &&Level| match level {
        Level::TheseLengths(_) | Level::Blocks | Level::OtherFp8 => 1,
        Level::Chunks | Level::Append(_) => 2,
        Level::Shift(_) | Level::Cliff(..) | Level::NegativeSinks | Level::Tally | Level::Ends => 3,
        _ => 0,
    };
    levels.iter().sorted_by_key(turn).for_each(|&level| apply(exam, &mut call, level));
    if levels.contains(&Level::Poison) {
        let lengths: Vec<_> = (0..call.shape().batch).map(|batch| call.kv_length(batch)).collect();
        for tensor in [&mut call.k, &mut call.v] {
            tensor.update(|[batch, key, ..], value| if key < lengths[batch] { value } else { f32::NAN });
        }
    }
    call.memory.outside = [if levels.contains(&Level::Poison) { Filler::Nan } else { Filler::Finite }; 3];
    if (call.memory.tie.is_some() || exam.patient.is_latent()) && call.shape().v_head_dim <= call.shape().head_dim {
        call.tie();
    }
    call
}

fn apply(exam: &mut Exam<'_>, call: &mut AttentionCall, level: Level) {
    let shape = call.shape();
    let sizes = |varies: [bool; 3]| {
        std::array::from_fn(|axis| if varies.get(axis) == Some(&false) { 1 } else { shape.scores()[axis] })
    };
    exam.reseed(1 + u64::from(matches!(level, Level::Mask(_))) + 2 * u64::from(matches!(level, Level::Bias(_))));
    match level {
        Level::Lengths(_) | Level::Stack(_) | Level::Widths(_) | Level::Poison => {}
        Level::Qv(_) => call.memory.tie = Some(Tie::Split),
        Level::Tied => call.memory.tie = Some(Tie::View),
        Level::Causal => call.options.causal = true,
        Level::OtherAnchor => call.options.anchor = opposite(exam.anchor),
        Level::Window(left, right) => call.options.window = (left, right),
        Level::LongWindow => call.options.window = (Some(shape.kv_len / 3), None),
        Level::Scale(scale) => call.options.scale = Some(scale),
        Level::OtherScale => call.options.scale = Some(0.75 * shape.default_scale()),
        Level::UnitScale => {
            let factor = shape.default_scale().log2().floor().exp2() as f32;
            call.q.update(|_, value| factor * value);
            call.options.scale = Some(1.0);
        }
        Level::Cap(cap) => call.options.softcap = Some(cap),
        Level::Alibi(is_steep) => {
            let steepest = if is_steep { 0.25 } else { 8.0 / shape.kv_len.max(shape.q_len).next_power_of_two() as f32 };
            call.alibi =
                Some((0..shape.heads).map(|head| steepest * [1.0, 0.25, 0.625, 0.125, 1.5][head % 5]).collect());
        }
        Level::Sinks => call.sinks = Some(sinks::typical(shape)),
        Level::NegativeSinks => {
            let highest = call.sinks.iter().flatten().copied().fold(1.0, f32::max);
            call.sinks.iter_mut().flatten().for_each(|sink| *sink -= highest);
            *call = exam.shifted(call.clone(), f64::from(-highest), |_| true);
        }
        Level::Mask(varies) => {
            // Whole tiles are hidden from some rows, and scattered keys from all.
            let is_in_run = |[b, h, i, j]: [usize; 4]| (b + h + i / 32) % 3 == 1 && j < shape.kv_len / 2;
            let mut flags = exam.noise(sizes(varies));
            flags.update(|at, value| f32::from(value > -0.5 && !is_in_run(at)));
            call.mask = Some(flags);
        }
        Level::Blocks => {
            let is_dense = call.memory.listing.is_none();
            let terms =
                [(call.mask.as_mut().filter(|_| is_dense), [1.0, 0.0]), (call.bias.as_mut(), [0.0, f32::NEG_INFINITY])];
            for (term, [shown, hidden]) in terms.into_iter().filter_map(|(term, values)| Some((term?, values))) {
                term.update(|[b, h, i, j], value| [shown, value, hidden, shown][(b + h + i / 128 + 3 * (j / 128)) % 4]);
            }
        }
        Level::Bias(varies) => call.bias = Some(exam.noise(sizes(varies))),
        Level::Chunks => {
            let size = shape.kv_len / 3 + 1;
            (call.mask, call.memory.chunk) = (Some(call.chunks(size)), Some(size));
        }
        Level::Indices(lists) => list(exam, call, lists),
        Level::Records => {
            list(exam, call, Lists::Ragged);
            call.memory.fp8 = Some(RECORDS);
        }
        Level::Lse => call.wants_lse = true,
        Level::Backward(arrangement) => {
            let is_constant = arrangement == Arrangement::Expanded;
            call.dout = Some(if is_constant { Tensor::filled(shape.out(), 0.5) } else { exam.noise(shape.out()) });
            call.memory.dout = arrangement;
        }
        Level::KeyLengths => call.kv_lengths = Some(unequal_lengths(exam, shape)),
        Level::TheseLengths(lengths) => {
            let multiple = exam.known.multiple(Axis::Keys);
            let pairs = call.kv_lengths.iter_mut().flatten().zip(lengths.into_iter().cycle());
            pairs.for_each(|(length, drawn)| *length = drawn.next_multiple_of(multiple).min(shape.kv_len));
        }
        Level::Pages(pages) => call.memory.pages = Some(pages),
        Level::Packed(packing) => {
            call.memory.packing = Some(packing);
            let has_lengths = exam.patient.takes(Feature::PackedKeys) || exam.can_use(Feature::Lengths);
            if packing != Packing::Even && has_lengths {
                let mut lengths = unequal_lengths(exam, shape);
                lengths.iter_mut().skip(2).take(usize::from(packing == Packing::Gappy)).for_each(|length| *length = 0);
                call.kv_lengths = Some(lengths);
            }
        }
        Level::LeftPadding => call.memory.left_padded = true,
        Level::Entries => call.memory.indexed = true,
        Level::Append(append) => {
            call.memory.append = Some(append);
            call.kv_lengths.iter_mut().flatten().for_each(|it| *it = shape.q_len.max(*it).min(shape.kv_len));
        }
        Level::Fp8(varied, is_even) => call.memory.fp8 = exam.forms.fp8.map(|fp8| Fp8 { varied, is_even, ..fp8 }),
        Level::OtherFp8 => {
            let other = |fp8: Fp8| Fp8 { storage: if fp8.stores(0) { Storage::Cache } else { Storage::All }, ..fp8 };
            call.memory.fp8 = call.memory.fp8.or(exam.forms.fp8).map(other);
        }
        Level::Tally => show(exam, call, |batch, key| Some((key + batch) % shape.v_head_dim)),
        Level::LargeValues => call.v.update(|_, value| 4096.0 * value.abs()),
        Level::Edges => show(exam, call, |_, key| {
            ((key + 4) % 64 < 8).then_some(((key + 4) / 64 * 8 + (key + 4) % 64) % shape.v_head_dim)
        }),
        Level::Ends => {
            let ends = |batch| (call.band(batch).keys(shape.q_len - 1).start, call.kv_length(batch));
            let (ends, quarter): (Vec<_>, _) = ((0..shape.batch).map(ends).collect(), shape.v_head_dim / 4);
            show(exam, call, |batch, key| {
                let (start, length) = ends[batch];
                Some(match (length.saturating_sub(key), (key + quarter / 2).checked_sub(start)) {
                    (from_end, _) if from_end < quarter => from_end,
                    (_, Some(from_start)) if from_start < quarter => quarter + from_start,
                    _ => 2 * quarter + key * 2 * quarter / length.max(1),
                })
            });
        }
        Level::Layout(input, arrangement) => call.memory.arrangements[input] = arrangement,
        Level::Tables(arrangement) => call.memory.tables = arrangement,
        Level::Heap => call.memory.heap = 0xff,
        Level::Knob(knob, value) => call.memory.knobs[knob] = value,
        Level::Shift(shift) => *call = exam.shifted(call.clone(), shift, |_| true),
        Level::Cliff(height, eighth) => {
            *call = exam.shifted(call.clone(), height, |key| key * 8 / shape.kv_len == eighth);
        }
    }
}

/// Makes the scores equal, and adds the weight of each sequence's keys to the `channel` of the output that each has.
fn show(exam: &Exam<'_>, call: &mut AttentionCall, channel: impl Fn(usize, usize) -> Option<usize>) {
    call.memory.tie = call.memory.or(exam.patient.habit).tie;
    *call =
        call.levelled(Tensor::from_fn(call.v.shape(), |[batch, key, _, c]| f32::from(channel(batch, key) == Some(c))));
}

/// The longest is not the first, and some end on the edge of a tile or beside one.
fn unequal_lengths(exam: &Exam<'_>, shape: ProbeShape) -> Vec<usize> {
    let (all, multiple) = (shape.kv_len, exam.known.multiple(Axis::Keys));
    let lengths = [all * 5 / 8 + 1, all, (all / 5).next_multiple_of(16), all / 2 + 1, 1, all - 1, all / 2, all * 4 / 5];
    (0..shape.batch).map(|batch| lengths[batch % lengths.len()].max(1).next_multiple_of(multiple).min(all)).collect()
}

fn list(exam: &Exam<'_>, call: &mut AttentionCall, lists: Lists) {
    let form = exam.forms.listed.unwrap_or_default();
    let mut mask = top_k(call.shape(), form, !matches!(lists, Lists::Rising | Lists::Shuffled));
    if lists == Lists::Scattered {
        mask.update(|[.., query, _], flag| if query % 16 == 3 { 0.0 } else { flag });
    }
    let (shuffled, scattered, counted) = (lists != Lists::Rising, lists == Lists::Scattered, lists == Lists::Counted);
    let listing =
        form.listing.map(|listing| Listing { shuffled, scattered, counted, late: lists == Lists::Late, ..listing });
    (call.mask, call.memory) = (Some(mask), Memory { listing, ..call.memory }.or(form));
}

/// A mask that `form` can list: a third of the keys for each query, or if it `is_ragged` fewer for some.
pub(in crate::checks) fn top_k(shape: ProbeShape, form: Memory, is_ragged: bool) -> Tensor {
    /// A prime, so that its multiples reach every key of any usual length.
    const STEP: usize = 1009;
    let is_shared = form.listing.is_some_and(|listing| listing.axes == ListAxes::Shared);
    Tensor::from_fn(shape.scores(), |[batch, head, query, key]| {
        let row = query + 7 * batch + if is_shared { 0 } else { 3 * (head / shape.group_size()) };
        let keys = shape.kv_len.div_ceil(if is_ragged { 3 + 4 * ((row + 1) % 3) } else { 3 });
        f32::from((key * STEP + row * 37) % shape.kv_len < keys)
    })
}
