//! Finding out what to pass: arrays, dtype, axis order, and a shape that the kernel is at ease with.

use heedful_core::{DType, Options};
use itertools::{Itertools, iproduct};

use super::{forms, lists};
use crate::exam::{Axis, Exam, Seen, Step, Symptom, Untestable};
use crate::memory::Listing;
use crate::{Contract, Feature, Greeting, Kind, Memory, ProbeShape};

const DTYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];
/// The commonest first. The long ones let a permutation of whole tiles show.
const SHAPES: [ProbeShape; 10] = [
    ProbeShape::one_head(256, 256, 64),
    ProbeShape::one_head(256, 256, 128),
    ProbeShape::one_head(256, 256, 32),
    ProbeShape::one_head(128, 128, 128),
    ProbeShape::one_head(64, 64, 64),
    ProbeShape::one_head(64, 64, 32),
    ProbeShape::one_head(1, 256, 64),
    ProbeShape::one_head(1, 256, 128),
    ProbeShape::one_head(256, 256, 256),
    ProbeShape::one_head(16, 16, 16),
];
/// The widths of K and V that a kernel may be built for alone.
const LONE_WIDTHS: [[usize; 2]; 7] = [[576, 512], [512, 512], [192, 128], [96, 64], [192, 192], [96, 96], [80, 80]];
pub(super) const TILES: [usize; 9] = [8, 16, 32, 48, 64, 96, 128, 192, 256];

/// Tries one thing after another until the kernel answers.
pub(crate) fn make_contact(exam: &mut Exam<'_>, greeting: &Greeting) -> Step {
    let dtypes = exam.settings.dtype.map_or(DTYPES.into(), |dtype| vec![dtype]);
    let orders = [exam.patient.order, exam.patient.order.other()];
    exam.patient.features.clone_from(&greeting.features);
    let (habits, own) = (forms::habits(exam), built_in(exam));
    let shapes = first_shapes(exam, habits.first().copied().unwrap_or_default());
    for (order, shape, &habit, way, &dtype) in iproduct!(orders, shapes, &habits, greeting.ways(), &dtypes) {
        (exam.patient.arrays, exam.patient.features) = way;
        (exam.patient.order, exam.patient.habit, exam.dtype, exam.base) = (order, habit, dtype, shape);
        exam.build_in(own);
        if exam.tentatively(|exam| exam.measure(exam.constant(shape, 1.0))).is_some() {
            forms::settle_habit(exam, &habits);
            exam.forget_failures();
            return Ok(());
        }
        // A deadlock on any shape is no sign of the wrong arguments.
        if exam.sightings.persistence() > 2 {
            break;
        }
    }
    (exam.patient.arrays, exam.dtype) = (None, dtypes[0]);
    Err(exam.obstacle())
}

/// The user's options that the kernel has no parameter for.
fn built_in(exam: &Exam<'_>) -> Options {
    let (given, lacks) = (exam.settings.options, |feature| !exam.patient.takes(feature));
    let (left, right) = if lacks(Feature::Window) { given.window } else { (None, None) };
    let banded = Options::new().causal(given.causal && lacks(Feature::Causal)).window(left, right);
    banded
        .scale(given.scale.filter(|_| lacks(Feature::Scale)))
        .softcap(given.softcap.filter(|_| lacks(Feature::Softcap)))
}

fn first_shapes(exam: &Exam<'_>, habit: Memory) -> Vec<ProbeShape> {
    let lone =
        iproduct!([128, 1], LONE_WIDTHS).map(|(q_len, widths)| ProbeShape::one_head(q_len, 128, 0).with_widths(widths));
    let mut shapes = SHAPES.into_iter().chain(lone).collect_vec();
    // Where V is a part of K, a mistake in its width shows only if they differ.
    let first = match exam.settings.contract {
        Contract::FlashMla => Some(ProbeShape::one_head(128, 128, 0).with_widths(LONE_WIDTHS[0])),
        _ => exam.patient.takes(Feature::ValueWidth).then(|| SHAPES[0].with_widths([96, 64])),
    };
    shapes.splice(..0, first);
    // The user's widths come first, at the doctor's lengths and then at the user's.
    let given = exam.settings.shapes.iter().map(|sizes| sizes.or(shapes[0])).collect_vec();
    let own = iproduct!(&given, [(256, 256), (1, 256)]).map(|(it, (q, kv))| it.stacked([1, 1, 1]).lengths(q, kv));
    let shapes = own.chain(given.iter().map(|it| it.stacked([1, 1, 1]))).chain(shapes).chain(given.clone());
    let most = habit.listing.map_or(usize::MAX, Listing::most_queries);
    shapes.map(|shape| shape.queries(shape.q_len.min(most))).unique().collect()
}

/// With equal scores every query has the same result, unless the kernel takes the positions for heads of one key each.
pub(super) fn axis_order(exam: &mut Exam<'_>) -> Step {
    let declared = exam.settings.contract.order();
    let tag = |position: usize| (position % 4 * 2) as f32 - 3.0;
    let probe = exam.uniform(exam.base, |[_, position, ..]| tag(position));
    let seen = exam.glance(probe.clone()).ok_or_else(|| exam.obstacle())?;
    let follows_tag = |&(at, value): &([usize; 4], f32)| value * tag(at[1]) > 0.0;
    let share_following =
        seen.output.out.elements().filter(follows_tag).count() as f64 / seen.output.out.values().len() as f64;
    if exam.base.q_len > 1 && share_following > 0.95 {
        exam.patient.order = exam.patient.order.other();
    }
    let taken = exam.patient.order;
    // Packed tensors have their tokens first under any contract.
    if taken != declared && exam.patient.habit.packing.is_none() {
        let evidence = format!("The kernel takes {}, where the contract has {}.", taken.axes(), declared.axes());
        exam.patient.order = declared;
        let small = exam.ordinary(exam.base.lengths(4, 4).stacked([1, 2, 2]));
        let witness = exam.tentatively(|exam| exam.glance(small)).unwrap_or(seen);
        exam.patient.order = taken;
        exam.find_as(Kind::AxisOrder, &[], evidence, Symptom::Elusive, &witness);
    }
    Ok(())
}

/// Settles the base shape, and learns which other shapes are worth trying.
pub(super) fn shapes_taken(exam: &mut Exam<'_>) -> Step {
    let first = exam.base;
    let takes = |exam: &mut Exam<'_>, shape: ProbeShape| exam.measure(exam.constant(shape, 1.0)).is_some();
    if first.q_len > 1 {
        let unequal = [first.queries(first.q_len / 2), first.keys(2 * first.kv_len)];
        exam.known.square_only = !unequal.into_iter().any(|shape| exam.tentatively(|exam| takes(exam, shape)));
    }
    let whole_tiles = [first.kv_len, 192, 384, 768].into_iter().map(|keys| first.lengths(keys.min(first.q_len), keys));
    let candidates = whole_tiles.map(|shape| exam.fit(shape)).collect_vec();
    exam.base = candidates.into_iter().find(|&shape| has_whole_tiles(exam, shape)).unwrap_or(first);

    let base = exam.base;
    exam.known.square_only = exam.known.square_only || has_one_length(exam);
    let mut tries = |shape: ProbeShape| exam.tentatively(|exam| takes(exam, shape));
    let (has_gqa, has_batches) = (tries(base.stacked([1, 4, 2])), tries(base.stacked([2, base.heads, base.kv_heads])));
    let mqa_only = !has_gqa && tries(base.stacked([1, 4, 1]));
    (exam.known.no_gqa, exam.known.mqa_only) = (!has_gqa && !mqa_only, mqa_only);
    exam.known.one_sequence_only = !has_batches;
    // A kernel that has not thought of a narrower V reads beyond it, which only host arrays are sure to survive.
    exam.known.no_narrow_values = !(exam.settings.contract.allows_narrow_values()
        || matches!(exam.patient.arrays.as_deref(), Some("numpy" | "torch"))
        || exam
            .settings
            .shapes
            .iter()
            .map(|sizes| sizes.or(base))
            .chain([base])
            .any(|it| it.head_dim != it.v_head_dim));
    if let Some(listing) = exam.patient.habit.listing {
        exam.known.keep_within(None, Axis::Queries, listing.most_queries());
    }
    if base.q_len == 1 {
        let most = [16, 8, 4, 2].into_iter().find(|&q_len| exam.tentatively(|exam| takes(exam, base.queries(q_len))));
        exam.known.keep_within(None, Axis::Queries, most.unwrap_or(1));
    }
    for axis in [Axis::Keys, Axis::Queries] {
        let resized = |size| if exam.known.square_only { base.lengths(size, size) } else { axis.set(base, size) };
        let (size, ragged) = (axis.of(base), resized(axis.of(base) * 2 / 5 + 1));
        let odd_multiples = TILES.map(|tile| (tile, resized(if tile <= size / 4 { 3 * tile } else { tile })));
        if size > 1 && exam.known.admits(ragged) && !takes(exam, ragged) {
            let found =
                odd_multiples.into_iter().find(|&(tile, shape)| size.is_multiple_of(tile) && takes(exam, shape));
            exam.known.keep_to(Some(Kind::RefusalOrCrash), axis, found.map_or(size, |(tile, _)| tile));
        }
    }
    // Most probes have 16 queries, which a kernel with tall tiles may refuse.
    let lengths = [16, 32, 64, 128].into_iter().filter(|&length| length < base.q_len).chain([base.q_len]);
    let shortest = lengths.map(|length| exam.sized(length, length)).collect_vec();
    if let Some(index @ 1..) = shortest.iter().position(|&shape| takes(exam, shape) || exam.has_crashed()) {
        exam.known.keep_above(None, Axis::Queries, shortest[index].q_len);
        if exam.known.square_only {
            exam.known.keep_above(None, Axis::Keys, shortest[index].kv_len);
        }
    }
    if !exam.has_built_in_band()
        && !exam.patient.takes(Feature::Causal)
        && !exam.settings.is_never_causal
        && is_causal(exam)
    {
        exam.build_in(exam.plain_options().causal(true));
        exam.notes.push("It is always causal, and was examined as that. --no-causal makes that a fault.".into());
    }
    exam.known.prefers_squares = exam.has_built_in_band() && base.q_len == base.kv_len;
    forms::settle_options(exam);
    note_other_dtypes(exam);
    Ok(())
}

/// Each dtype has kernels of its own, and a reader may take the verdict to be about them all.
fn note_other_dtypes(exam: &mut Exam<'_>) {
    let others = DTYPES.into_iter().skip_while(|&dtype| dtype != exam.dtype).skip(1).join(" or ");
    if exam.settings.dtype.is_none() && !others.is_empty() {
        exam.notes.push(format!("Only {} was examined. If it takes {others} too, give each with --dtype.", exam.dtype));
    }
}

/// Reports a kernel that has one length for queries and keys, and does not refuse two. Only equal ones are tried then.
fn has_one_length(exam: &mut Exam<'_>) -> bool {
    let (base, half) = (exam.base, exam.base.kv_len / 2);
    let stepped = |exam: &mut Exam<'_>, shape| {
        let call = exam.uniform(shape, |[_, key, ..]| [1.0, 2.0, 6.0][(2 * key / half).min(2)]);
        exam.tentatively(|exam| exam.glance(call))
    };
    let has_first_half = |seen: &Seen| seen.output.out.values().iter().all(|value| (value - 1.5).abs() < 0.02);
    let seen = (base.q_len == base.kv_len).then(|| stepped(exam, base.queries(half))).flatten().filter(has_first_half);
    let Some(seen) = seen.filter(|_| stepped(exam, base).is_some_and(|square| square.is_right())) else { return false };
    let evidence = format!(
        "For {}, only the first {half} keys get weight: it takes the queries' length for that of the keys. Only equal \
         lengths were tried further.",
        seen.call
    );
    exam.find_as(Kind::TileRangeShort, &[], evidence, Symptom::Elusive, &seen);
    true
}

/// Whether the last keys get weight from the last query, and none from an early one that does get a result.
fn is_causal(exam: &mut Exam<'_>) -> bool {
    let shape = exam.fit(exam.base.queries(exam.base.q_len.max(16)));
    let mut weights = |keys: usize| {
        let call = exam.uniform(shape, |[_, key, ..]| f32::from(key + keys >= shape.kv_len));
        let out = exam.measure(lists::shuffled(exam, call))?;
        Some([shape.q_len / 4, shape.q_len - 1].map(|query| out.row([0, query, 0]).iter().sum::<f32>()))
    };
    let (of_last, of_all) = (weights((shape.q_len / 2).max(1)), weights(shape.kv_len));
    of_last.zip(of_all).is_some_and(|([early, late], [whole, _])| early == 0.0 && late > 0.0 && whole > 0.0)
}

/// Whether no padding joins the keys and the last of them count. Summed over channels, that is so in any layout.
fn has_whole_tiles(exam: &mut Exam<'_>, shape: ProbeShape) -> bool {
    let last = shape.kv_len / 4;
    let mut weight_of = |keys: usize| {
        let out = exam.measure(exam.uniform(shape, |[_, key, ..]| f32::from(key >= shape.kv_len - keys)))?;
        let rows = out.values().chunks(shape.v_head_dim).map(|row| row.iter().sum::<f32>());
        Some(rows.fold(0.0, f32::max) / shape.v_head_dim as f32 * shape.kv_len as f32 / keys as f32)
    };
    [shape.kv_len, last].into_iter().all(|keys| weight_of(keys).is_some_and(|weight| (weight - 1.0).abs() < 0.015))
}

/// The smallest tile at whose multiples `works` holds, to which later checks then keep.
pub(super) fn keep_to_tiles(
    exam: &mut Exam<'_>,
    kind: Kind,
    axis: Axis,
    mut works: impl FnMut(&mut Exam<'_>, usize) -> bool,
) -> Result<usize, Untestable> {
    let step = exam.known.multiple(axis);
    let mut tiles = TILES.into_iter().chain([384, 512, 768]).filter(|tile| tile.is_multiple_of(step));
    let tile = tiles
        .find(|&tile| [1, 3, 2].into_iter().all(|tiles| works(exam, tiles * tile)))
        .ok_or_else(|| exam.hidden())?;
    exam.known.keep_to(Some(kind), axis, tile);
    Ok(tile)
}
