//! The same numbers in other memory: other strides, overlapping, among NaN, or gigabytes apart.

use itertools::{Itertools, iproduct};

use super::coverage::MARK;
use crate::exam::{Exam, Seen, Step, Untestable};
use crate::expected::region;
use crate::memory::{Arrangement, Far, Filler, Pages};
use crate::patient::INPUTS;
use crate::words::list;
use crate::{AttentionCall, Feature, Kind, Tensor};

const NAN_BYTE: u8 = 0xff;

/// A call that is right as it stands.
fn control(exam: &mut Exam<'_>, call: AttentionCall) -> Result<AttentionCall, Untestable> {
    match exam.need(call)? {
        seen if seen.shares.worst() <= 2.0 => Ok(seen.call),
        _ => Err(exam.hidden()),
    }
}

pub(super) fn strides(exam: &mut Exam<'_>) -> Step {
    use Arrangement::*;
    exam.require(Feature::Strides)?;
    let probe = exam.ordinary(exam.fit(exam.sized(32, 64).stacked([2, 3, 3])));
    let dense = control(exam, probe)?;
    let mut failures = Vec::new();
    for (arrangement, input) in iproduct!([Transposed, Padded, Sliced, Fenced, Spaced, Broadcast], 0..3) {
        let mut call = dense.clone();
        if arrangement == Broadcast {
            if exam.patient.is_always_paged() {
                continue;
            }
            let tensor = &mut call.inputs_mut()[input];
            **tensor =
                Tensor::from_fn(tensor.shape(), |[_, position, head, channel]| tensor[[0, position, head, channel]]);
        }
        (call.memory.arrangements[input], call.memory.outside[input]) = (arrangement, Filler::Finite);
        let seen = exam.tentatively(|exam| exam.observe(call));
        failures.extend(seen.filter(Seen::is_far_off).map(|seen| (arrangement, INPUTS[input], seen)));
    }
    if let Some((_, _, seen)) = failures.first() {
        let groups = failures.iter().chunk_by(|(arrangement, ..)| *arrangement);
        let cases = groups.into_iter().map(|(arrangement, group)| {
            format!("{} is {}", group.map(|(_, input, _)| *input).join(" or "), arrangement.meaning())
        });
        let evidence = format!(
            "The output is right on dense tensors, and wrong on the same numbers where {}.",
            cases.collect_vec().join("; where ")
        );
        exam.find(Kind::StridesIgnored, &[], evidence, seen);
        exam.known.unusable.insert(Feature::Far, Kind::StridesIgnored);
    }
    Ok(())
}

pub(super) fn overlap(exam: &mut Exam<'_>) -> Step {
    exam.unless_found(&[Kind::WritesOutOfBounds, Kind::VTileTransposed, Kind::PFragmentPermuted])?;
    let call = exam.ordinary(exam.sized(64, 64));
    if call.q.shape() != call.v.shape()
        || call.q.shape() != call.k.shape()
        || exam.patient.is_always_paged()
        || exam.patient.habit.fp8.is_some()
    {
        return Err(Untestable("q and k cannot have one shape".into()));
    }
    let apart = control(exam, AttentionCall { q: call.k.clone(), v: call.k.clone(), ..call })?;
    let seen = exam.need(apart.with(|call| call.memory.shared = true))?;
    if seen.is_far_off() {
        let evidence = format!(
            "The output is wrong when q, k and v are one array, and right for three copies. {}",
            seen.describe()
        );
        exam.find(Kind::WritesOutOfBounds, &[Kind::StaleState], evidence, &seen);
    }
    Ok(())
}

/// A load past the end does no harm while it meets numbers and a weight of zero. NaN gets through that.
pub(super) fn surroundings(exam: &mut Exam<'_>) -> Step {
    use Arrangement::*;
    exam.require(Feature::Strides)?;
    let has_strides = !exam.found(Kind::StridesIgnored);
    let base = exam.base;
    let shapes = [
        base.lengths(5, 37),
        base.lengths(1, 261),
        base.lengths(70, 133).stacked([2, 2, 2]),
        base.lengths(16, 64).channels(40),
    ];
    for (shape, is_causal) in iproduct!(shapes.map(|shape| exam.fit(shape)), [false, true]) {
        let probe = exam.ordinary(shape).with(|call| call.options.causal = is_causal);
        if is_causal && !exam.can_use(Feature::Causal) || !exam.passes(probe.clone()) {
            continue;
        }
        for (arrangement, input) in
            iproduct!([Fenced, Sliced, Padded].into_iter().take(if has_strides { 3 } else { 1 }), [2, 1, 0])
        {
            let among = |filler| {
                probe
                    .clone()
                    .with(|call| (call.memory.arrangements[input], call.memory.outside[input]) = (arrangement, filler))
            };
            let poisoned = exam.tentatively(|exam| exam.observe(among(Filler::Nan)));
            if let Some(seen) = poisoned.filter(Seen::has_nan).filter(|_| exam.passes(among(Filler::Zero))) {
                let takes_nan = exam.passes(among(Filler::Finite));
                let numbers = if takes_nan { "Numbers there do no harm" } else { "So do numbers there" };
                let place = if arrangement == Padded { "after each row of" } else { "just outside" };
                let evidence =
                    format!("NaN {place} {} reaches the output. {numbers}. {}", INPUTS[input], seen.describe());
                exam.find(Kind::ReadsPastLength, &[], evidence, &seen);
                match takes_nan {
                    true => exam.known.confined.insert(Kind::ReadsPastLength),
                    false => exam.known.confined.remove(&Kind::ReadsPastLength),
                };
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Each axis of each input in turn spans over 2^32 elements, with a stride that fits 32 bits itself.
pub(super) fn far(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Far)?;
    let probe = exam.ordinary(exam.fit(exam.sized(16, 64).stacked([5, 5, 5])));
    let mut calls = iproduct!(0..3, 0..3).map(|(input, axis)| (probe.clone(), input, axis)).collect_vec();
    if exam.can_use(Feature::Pages) {
        let paged =
            probe.clone().with(|call| call.memory.pages = Some(Pages { size: exam.forms.page_size, shuffled: false }));
        calls.extend([1, 2].map(|input| (paged.clone(), input, 0)));
    }
    control(exam, probe)?;
    for (near, input, axis) in calls {
        let shape = near.shape();
        let pages = near.memory.pages.or(exam.patient.habit.pages);
        let sizes = match pages.filter(|_| input > 0) {
            Some(pages) => [shape.batch * shape.kv_len.div_ceil(pages.size), pages.size, shape.kv_heads],
            None => [shape.batch, if input == 0 { shape.q_len } else { shape.kv_len }, shape.heads],
        };
        if sizes[axis] < 5 {
            continue;
        }
        let spanning = |log: u32| {
            let stride = ((1u64 << log).div_ceil(sizes[axis] as u64 - 1) + 1).next_multiple_of(1 << 16);
            near.clone().with(|call| call.memory.far = Some(Far { input, axis, stride }))
        };
        let Some(seen) = exam.tentatively(|exam| exam.observe(spanning(32))).filter(Seen::is_far_off) else { continue };
        let Some(highest) = (22..32).rev().find(|&log| exam.passes(spanning(log))) else { continue };
        let axis = if pages.is_some() && input > 0 {
            ["pages", "slots", "heads"]
        } else {
            ["sequences", "positions", "heads"]
        }[axis];
        let evidence = format!(
            "The output is right while the {axis} of {} span 2^{highest} elements, and wrong once they span 2^{}.",
            INPUTS[input],
            highest + 1
        );
        exam.find(Kind::IndexOverflow, &[], evidence, &seen);
        break;
    }
    Ok(())
}

/// Memory that the kernel allocates has held zeros so far. Now it holds NaN, and then a large number.
pub(super) fn heap(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Heap)?;
    let base = exam.base;
    let shapes = [
        base.lengths(64, 256),
        base.lengths(37, 133).stacked([2, 4, 2]),
        base.lengths(1, 1030).stacked([2, 4, 2]),
        base.lengths(1, 20),
        base.lengths(200, 70),
        base.lengths(20, 37).channels(40),
    ];
    for (shape, variant) in iproduct!(shapes.map(|shape| exam.fit(shape)), 0..4) {
        let (mut probe, dout) = (exam.ordinary(shape), exam.noise(shape.out()));
        match variant {
            0 => {}
            1 if exam.can_use(Feature::Causal) => probe.options.causal = true,
            2 if exam.can_use(Feature::Backward) => probe.dout = Some(dout),
            3 if exam.can_use(Feature::Lengths) => {
                probe.kv_lengths = Some(
                    (1..=shape.batch)
                        .map(|part| exam.sized(1, shape.kv_len * part / 5 + 1).kv_len.min(shape.kv_len))
                        .collect(),
                );
            }
            _ => continue,
        }
        let over = |byte: u8| probe.clone().with(|call| call.memory.heap = byte);
        let failure = [NAN_BYTE, MARK].into_iter().find_map(|byte| exam.glance(over(byte)).filter(Seen::is_far_off));
        let Some(seen) = failure else { continue };
        // Several times each, so that a race does not pass for this.
        let mut is_wrong = |call: &AttentionCall| exam.glance(call.clone()).map(|seen| seen.is_far_off());
        if !(0..6).all(|_| is_wrong(&probe) == Some(false) && is_wrong(&seen.call) == Some(true)) {
            continue;
        }
        let marked = exam.glance(over(MARK)).map(|marked| marked.output.out);
        let mark = |value: f32| {
            [f32::from_bits(0x4747_4747), f32::from_bits(0x4747_0000), half::f16::from_bits(0x4747).to_f32()]
                .contains(&value)
        };
        let untouched =
            marked.iter().flat_map(Tensor::elements).filter(|&(_, value)| mark(value)).map(|(at, _)| at).collect_vec();
        if untouched.is_empty() {
            let fillers = [(NAN_BYTE, "NaN"), (MARK, "large numbers")].into_iter();
            let harmful = fillers
                .filter(|&(byte, _)| exam.glance(over(byte)).is_some_and(|seen| seen.is_far_off()))
                .map(|(_, name)| name);
            let evidence = format!(
                "The result is right when newly allocated memory holds zeros, and wrong when it holds {}. {}",
                list(harmful.collect_vec()),
                seen.describe()
            );
            exam.find(Kind::UninitialisedRead, &[], evidence, &seen);
        } else {
            let evidence = format!(
                "For {probe}, these hold whatever their memory held before: {}.",
                region(shape.out(), "query", untouched.into_iter())
            );
            exam.find(Kind::OutputUnwritten, &[Kind::UninitialisedRead, Kind::EmptyRowNan], evidence, &seen);
        }
        break;
    }
    Ok(())
}

/// Every call is watched for this, so here is only the place to say so.
pub(super) fn inputs_unchanged(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Watch)?;
    let probe = exam.ordinary(exam.fit(exam.sized(37, 133).stacked([2, 2, 2])));
    let arrangement = if exam.can_use(Feature::Strides) { Arrangement::Fenced } else { Arrangement::Dense };
    exam.glance(
        probe.with(|call| (call.memory.arrangements, call.memory.outside) = ([arrangement; 3], [Filler::Finite; 3])),
    );
    exam.fail_if_found(Kind::WritesOutOfBounds);
    Ok(())
}
