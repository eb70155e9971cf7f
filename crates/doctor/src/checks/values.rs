//! Whether V is read as it lies.
//!
//! With equal scores, a V that varies only by channel comes out unchanged, and one that varies only by key comes out
//! the same in every channel. Neither depends on the softmax or on where its weights go.

use itertools::{Itertools, iproduct};

use super::explanation::Cause;
use crate::exam::{Axis, Exam, Permutation, Seen, Step, ValueMap};
use crate::expected::distance;
use crate::formula::{self, period};
use crate::{AttentionCall, Kind, ProbeShape, Tensor};

pub(super) fn layout(exam: &mut Exam<'_>) -> Step {
    check(exam, exam.base, true);
    Ok(())
}

/// Reports how V is misread at this shape, if it is. At the base shape the fault is undone from then on.
pub(super) fn check(exam: &mut Exam<'_>, shape: ProbeShape, is_base: bool) -> bool {
    let Some(symptom) = mixes_keys_and_channels(exam, shape) else { return moves_channels(exam, shape, is_base) };
    let probe = exam.ordinary(shape);
    let witness = exam.glance(probe).filter(Seen::is_far_off).unwrap_or(symptom);

    let outer = exam.known.values.take();
    let sizes = [2, 4, 8, 16, 32, 64, 128]
        .into_iter()
        .filter(|&n| shape.kv_len.is_multiple_of(n) && shape.v_head_dim.is_multiple_of(n));
    let transposed = sizes.map(|n| ValueMap::new([n, n], |key, channel| [channel, key])).find(|map| {
        exam.known.values = Some(map.clone());
        mixes_keys_and_channels(exam, shape).is_none()
    });
    exam.known.values = None;
    let map = transposed.clone().or_else(|| read_map(exam, shape));
    exam.known.values = outer;

    let formulas = map.as_ref().and_then(|map| {
        let formula = |part: usize| {
            formula::of_two([("j", shape.kv_len), ("c", shape.v_head_dim)], |j, c| map.source(j, c)[part])
        };
        Some(format!(": in place of V[j, c] it takes V[{}, {}]", formula(0)?, formula(1)?))
    });
    let how = match (&transposed, &map) {
        (Some(ValueMap { block: [n, _], .. }), _) => format!("V is read transposed in {n} × {n} blocks"),
        (_, Some(ValueMap { block: [keys, channels], .. })) => {
            format!("Keys and channels of V trade places within blocks of {keys} keys and {channels} channels")
        }
        _ => "A V that varies only by key gives an output that varies by channel".into(),
    };
    let evidence = format!("{how}{}. Measured on {shape}.", formulas.unwrap_or_default());
    exam.find(Kind::VTileTransposed, &[], evidence, &witness);
    match map {
        Some(map) if is_base => {
            exam.known.keep_to_blocks(Kind::VTileTransposed, Axis::Keys, map.block[0], shape.kv_len);
            exam.known.keep_to(Some(Kind::VTileTransposed), Axis::Channels, map.block[1]);
            if transposed.is_none() && map.block[1] == shape.v_head_dim {
                exam.known.keep_within(Some(Kind::VTileTransposed), Axis::Channels, map.block[1]);
            }
            exam.known.values = Some(map);
        }
        _ => exam.known.needs_equal_scores |= is_base,
    }
    true
}

/// A call that shows it, if some bit of the key's index turns up in the channel's.
fn mixes_keys_and_channels(exam: &mut Exam<'_>, shape: ProbeShape) -> Option<Seen> {
    // Each bit of the index adds a share of its own, so that any one shows.
    let tag =
        |key: usize| (0..7).map(|bit| (key >> bit & 1) as f32 * [1.0, 1.25, 1.5, 1.75, 2.0, 2.25, 2.5][bit]).sum();
    let seen = exam.observe(exam.uniform(shape, |[_, key, ..]| tag(key)))?;
    let varies = |row: &[f32]| {
        let (low, high) = row.iter().copied().filter(|&value| value != 0.0).minmax().into_option().unwrap_or_default();
        high - low > 0.08 * high.abs()
    };
    let is_mixed = seen.output.out.values().chunks(shape.v_head_dim).any(varies) && !seen.is_right();
    // Where elements that are never stored have been filled in, the filling may differ from the rest.
    (is_mixed && (!exam.known.leaves_gaps || seen.is_far_off())).then_some(seen)
}

/// Each query picks out one key, and V holds first its key's number and then its channel's.
fn read_map(exam: &mut Exam<'_>, shape: ProbeShape) -> Option<ValueMap> {
    const GAP: f64 = 12.0;
    let (keys, channels) = (shape.kv_len, shape.v_head_dim);
    let bits = keys.next_power_of_two().ilog2() as usize;
    if shape.q_len < keys || keys > 256 || channels > 256 || shape.head_dim <= bits {
        return None;
    }
    let sign = |index: usize, bit: usize| (index >> bit & 1) as f32 * 2.0 - 1.0;
    let blank = exam.constant(shape, 0.0);
    let gain = (GAP / 2.0 / blank.scale()).log2().ceil().exp2() as f32;
    let q = Tensor::from_fn(
        shape.q(),
        |[_, i, _, c]| if c < bits { gain * sign(i, c) } else { gain * f32::from(c == bits) },
    );
    let k = Tensor::from_fn(
        shape.k(),
        |[_, j, _, c]| if c < bits { sign(j, c) } else { -(bits as f32) * f32::from(c == bits) },
    );
    let mut tags = |axis: usize| {
        let v = Tensor::from_fn(shape.v(), |at| at[axis] as f32);
        exam.measure(AttentionCall { q: q.clone(), k: k.clone(), v, ..blank.clone() })
    };
    let tags = [tags(1)?, tags(3)?];
    let source = |key: usize, channel: usize| [0, 1].map(|part| tags[part][[0, key, 0, channel]].round() as usize);
    let sources = iproduct!(0..keys, 0..channels).map(|(key, channel)| source(key, channel));
    if !sources.sorted().eq(iproduct!(0..keys, 0..channels).map(<[usize; 2]>::from)) {
        return None;
    }
    let repeats = |block: [usize; 2]| {
        let map = ValueMap::new(block, source);
        iproduct!(0..keys, 0..channels).all(|(key, channel)| map.source(key, channel) == source(key, channel))
    };
    let divisors = |size: usize| (1..=size).filter(move |&n| size.is_multiple_of(n));
    let block_keys = divisors(keys).find(|&n| repeats([n, channels]))?;
    let block_channels = divisors(channels).find(|&n| repeats([block_keys, n]))?;
    Some(ValueMap::new([block_keys, block_channels], source))
}

fn moves_channels(exam: &mut Exam<'_>, shape: ProbeShape, is_base: bool) -> bool {
    let channels = shape.v_head_dim;
    let Some(seen) = exam.observe(exam.uniform(shape, |[.., channel]| (channel % 256 + 1) as f32)) else {
        return false;
    };
    let table = seen.output.out.row([0, 0, 0]).iter().map(|tag| (tag.round() as usize).wrapping_sub(1)).collect_vec();
    let Some(permutation) = Permutation::new(&table).filter(|_| period(channels, |c| table[c]) > 1) else {
        return false;
    };
    let evidence =
        format!("Channel c of the output holds channel {}. Measured on {shape}.", formula::of_one("c", &table));
    exam.find(Kind::OutputPermuted, &[Kind::VTileTransposed], evidence, &seen);
    if is_base {
        exam.known.keep_to_blocks(Kind::OutputPermuted, Axis::Channels, permutation.period(), channels);
        exam.known.channels = Some(permutation);
    }
    true
}

/// If a row of this call's output holds runs of channels that belong elsewhere in it, though others be lost. V is
/// made the same for every key, so that the weights play no part.
pub(super) fn misplaced_channels(exam: &mut Exam<'_>, call: &AttentionCall, row: [usize; 3]) -> Option<(Cause, Seen)> {
    /// No tile is narrower, and so many random numbers do not agree by chance.
    const RUN: usize = 8;
    let tags = exam.noise([1, 1, 1, call.shape().v_head_dim]);
    let seen = exam.glance(call.levelled(Tensor::from_fn(call.v.shape(), |at| tags.broadcast(at))))?;
    let [given, exact] =
        [&seen.output, &seen.expected.output].map(|it| it.out.row(row).chunks_exact(RUN).collect_vec());
    let holds = |to: usize, from: usize| distance(given[to], exact[from]) < 0.1 * distance(exact[from], &[0.0; RUN]);
    let (to, from) = iproduct!(0..given.len(), 0..exact.len()).find(|&(to, from)| !holds(to, to) && holds(to, from))?;
    let length = RUN * (0..given.len() - to.max(from)).take_while(|run| holds(to + run, from + run)).count();
    let [to, from] = [to, from].map(|run| format!("{} to {}", RUN * run, RUN * run + length - 1));
    let said = format!("With a V that varies only by channel, channels {to} of the output hold channels {from}.");
    Some((Cause::new(Kind::OutputPermuted, &[Kind::OutputUnwritten, Kind::StridesIgnored], said), seen))
}
