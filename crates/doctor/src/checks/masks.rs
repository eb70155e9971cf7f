//! Causal masks, windows and dense masks. Scores are equal, so the keys that get weight are the mask as applied.

use itertools::{Itertools, iproduct};

use super::support;
use crate::exam::{Exam, Step};
use crate::{AttentionCall, Feature, Kind, ProbeShape, Tensor};

/// Reading the weights out takes many calls, and a fault soon repeats itself.
const MOST_READINGS: usize = 10;

/// Equal lengths first, where the anchor does not matter; then fewer queries; then more, of which some see nothing.
const LENGTHS: [(usize, usize); 12] = [
    (256, 256),
    (64, 256),
    (100, 300),
    (37, 37),
    (40, 530),
    (130, 200),
    (320, 320),
    (1, 200),
    (3, 133),
    (1, 1030),
    (192, 64),
    (300, 70),
];

type Window = (Option<usize>, Option<usize>);

/// Reports on each call that is wrong under its mask and right without.
pub(super) fn try_all(exam: &mut Exam<'_>, calls: impl IntoIterator<Item = AttentionCall>) -> Step {
    let (mut readings, mut is_hidden) = (0, false);
    for call in calls {
        // On other shapes, a fault that is not understood may pass for one that is.
        if exam.has_just_found(Kind::Unexplained)
            || exam.has_just_found(Kind::MaskMisread)
            || exam.known.unusable.get(&Feature::Causal) == Some(&Kind::MaskPolarity)
        {
            break;
        }
        let Some(seen) = exam.observe(call).filter(|seen| seen.shares.out > 2.0 && readings < MOST_READINGS) else {
            continue;
        };
        let unmasked = AttentionCall {
            options: seen.call.options.causal(false).window(None, None),
            mask: None,
            bias: None,
            ..seen.call.clone()
        };
        // A mask that is built in cannot be taken away.
        let is_bare = exam.has_built_in_band() && !seen.call.has_extras();
        match if is_bare { exam.unless_spoilt().is_ok() } else { exam.passes(unmasked) } {
            true => readings += usize::from(support::report(exam, &seen)),
            false => is_hidden = true,
        }
    }
    if is_hidden { Err(exam.hidden()) } else { Ok(()) }
}

pub(super) fn causal(exam: &mut Exam<'_>) -> Step {
    exam.known.prefers_squares = false;
    if !exam.has_built_in_band() {
        exam.require(Feature::Causal)?;
    }
    let is_causal = exam.can_use(Feature::Causal);
    let shapes = LENGTHS.map(|(q_len, kv_len)| exam.sized(q_len, kv_len));
    let calls = shapes
        .into_iter()
        .unique()
        .map(|shape| exam.tallying(shape).with(|it| it.options.causal = is_causal))
        .collect_vec();
    let outcome = try_all(exam, calls);
    spoil(exam, &[Feature::Causal]);
    outcome
}

pub(super) fn window(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Window)?;
    let cases: [((usize, usize), Window, bool); 17] = [
        ((32, 32), (Some(5), Some(3)), false),
        ((32, 32), (Some(7), Some(0)), true),
        ((320, 320), (Some(7), Some(0)), false),
        ((320, 320), (Some(70), Some(40)), false),
        ((600, 600), (Some(20), None), true),
        ((200, 200), (None, Some(9)), false),
        ((200, 200), (Some(33), None), false),
        ((400, 600), (Some(20), None), false),
        ((400, 600), (None, Some(20)), false),
        ((64, 256), (Some(17), Some(5)), false),
        ((100, 530), (Some(130), Some(0)), true),
        ((1, 300), (Some(40), Some(0)), false),
        ((1, 1030), (Some(100), None), true),
        ((4, 600), (Some(300), Some(0)), true),
        ((64, 64), (Some(0), Some(0)), false),
        ((200, 70), (Some(9), Some(4)), false),
        ((200, 70), (Some(80), Some(75)), false),
    ];
    let has_causal = exam.can_use(Feature::Causal);
    let calls = cases.map(|((q_len, kv_len), (left, right), is_causal)| {
        let right = if is_causal && !has_causal { Some(0) } else { right };
        exam.tallying(exam.sized(q_len, kv_len))
            .with(|call| call.options = call.options.window(left, right).causal(is_causal && has_causal))
    });
    let outcome = try_all(exam, calls);
    spoil(exam, &[Feature::Window]);
    outcome?;
    if exam.can_use(Feature::Window) && !exam.has_just_failed() {
        exam.tentatively(widest_windows);
    }
    Ok(())
}

/// Callers write "no limit" as the largest int, which overflows once a position is added to it.
fn widest_windows(exam: &mut Exam<'_>) {
    const WIDEST: usize = i32::MAX as usize;
    let windows = [[WIDEST, WIDEST], [WIDEST, 0], [20, WIDEST]];
    for ((q_len, kv_len), sides) in iproduct!([(40, 100), (100, 40), (1, 300)], windows) {
        let shape = exam.sized(q_len, kv_len);
        let [widest, enough] = [WIDEST, shape.q_len + shape.kv_len].map(|most| {
            let [left, right] = sides.map(|side| Some(side.min(most)));
            exam.tallying(shape).with(|call| call.options.window = (left, right))
        });
        let Some(seen) = exam.observe(widest).filter(|seen| seen.shares.out > 2.0) else { continue };
        if exam.passes(enough) {
            let evidence = format!("{} It is right with a window that just covers the same keys.", seen.describe());
            return exam.find(Kind::IndexOverflow, &[Kind::MaskMisread, Kind::TileRangeShort], evidence, &seen);
        }
    }
}

pub(super) fn boolean(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Mask)?;
    let outcome = dense(exam, |call, flags| call.mask = Some(flags));
    spoil(exam, &[Feature::Mask]);
    outcome
}

/// Masks of each pattern and each way of broadcasting, which `attach` adds to a call.
pub(super) fn dense(exam: &mut Exam<'_>, attach: impl Fn(&mut AttentionCall, Tensor)) -> Step {
    // Each 8 keys have a visible one and a hidden one, so the opposite mask has no empty row either.
    let scattered =
        |[b, h, i, j]: [usize; 4]| j % 8 == i % 4 || j % 8 != 7 && (i * 7 + j * j / 3 + b * 5 + h * 3) % 3 == 0;
    let patterns: [&dyn Fn([usize; 4]) -> bool; 5] =
        [&scattered, &|[_, _, i, j]| j <= i, &|[_, _, i, j]| j >= 270 - i, &|[_, _, i, j]| j < 20 + i, &|at| {
            at[2] % 5 != 0 && scattered(at)
        }];
    let call = |exam: &Exam<'_>, shape: ProbeShape, kept: [bool; 3], pattern: &dyn Fn([usize; 4]) -> bool| {
        let sizes = std::array::from_fn(|axis| if axis == 3 || kept[axis] { shape.scores()[axis] } else { 1 });
        exam.tallying(shape).with(|call| attach(call, Tensor::from_fn(sizes, |at| f32::from(pattern(at)))))
    };
    let lengths = [
        (0, 64, 64),
        (0, 37, 133),
        (1, 128, 128),
        (1, 384, 384),
        (2, 64, 300),
        (3, 64, 300),
        (0, 1, 300),
        (2, 1, 600),
        (4, 64, 64),
    ];
    let mut calls = lengths
        .map(|(pattern, q_len, kv_len)| call(exam, exam.sized(q_len, kv_len), [true; 3], patterns[pattern]))
        .to_vec();
    let stacked = exam.fit(exam.sized(16, 64).stacked([2, 4, 2]));
    calls.insert(2, call(exam, stacked, [true; 3], &scattered));
    try_all(exam, calls)?;
    let broadcasts = [[false, false, true], [true, false, true], [false, true, true], [true, false, false]];
    let calls = broadcasts.map(|kept| call(exam, stacked, kept, &scattered));
    exam.tentatively(|exam| try_all(exam, calls))
}

/// Kernels choose among code paths by shape, and each path has to remember the mask.
pub(super) fn sweep(exam: &mut Exam<'_>) -> Step {
    let masks =
        [Feature::Causal, Feature::Window, Feature::Mask].into_iter().filter(|&mask| exam.can_use(mask)).collect_vec();
    let base = exam.base.lengths(48, 48);
    let mut shapes = [16, 32, 40, 80, 96, 128, 160, 192, 256].map(|dim| base.channels(dim)).to_vec();
    shapes.extend([[2, 1, 1], [1, 4, 4], [1, 4, 2], [2, 4, 1]].map(|stack| base.stacked(stack)));
    shapes.extend(
        [(2, 2), (8, 8), (16, 16), (2, 70), (8, 300), (16, 1100), (128, 128), (8, 2100), (1040, 1040)]
            .map(|(q, kv)| base.lengths(q, kv)),
    );
    shapes.push(base.lengths(1, 300).stacked([2, 4, 2]));

    let mut calls = Vec::new();
    for (shape, &mask) in iproduct!(shapes.into_iter().map(|shape| exam.fit(shape)).unique(), &masks) {
        // A window of over half the keys leaves the first tile in sight, and so steers clear of `masked-tile-nan`.
        let left = if exam.found(Kind::MaskedTileNan) { shape.kv_len } else { shape.kv_len / 3 };
        let flags =
            || Tensor::from_fn([1, 1, shape.q_len, shape.kv_len], |[.., i, j]| f32::from(j % 2 == i % 2 || j == 0));
        calls.push(exam.tallying(shape).with(|call| match mask {
            Feature::Causal => call.options.causal = true,
            Feature::Window => call.options.window = (Some(left), Some(1)),
            _ => call.mask = Some(flags()),
        }));
    }
    calls.retain(|call| call.shape().q_len < 1000 || call.options.causal);
    if masks.contains(&Feature::Causal) {
        let causal = exam.tallying(exam.fit(base)).causal();
        let flags = Tensor::from_fn(causal.shape().scores(), |[.., key]| f32::from(key % 3 != 1));
        calls.extend(exam.can_use(Feature::Scale).then(|| causal.clone().with(|call| call.options.scale = Some(0.25))));
        calls.extend(
            exam.can_use(Feature::Softcap).then(|| causal.clone().with(|call| call.options.softcap = Some(30.0))),
        );
        calls.extend(exam.can_use(Feature::Lse).then(|| causal.clone().with(|call| call.wants_lse = true)));
        calls.extend(masks.contains(&Feature::Mask).then(|| causal.with(|call| call.mask = Some(flags))));
    }
    if calls.is_empty() {
        return exam.require(Feature::Causal);
    }
    // Not every kernel takes a mask that broadcasts, or two options at once.
    let outcome = exam.tentatively(|exam| try_all(exam, calls));
    spoil(exam, &masks);
    outcome
}

/// Keeps later checks from using masks that a fault makes wrong on some shapes.
pub(super) fn spoil(exam: &mut Exam<'_>, features: &[Feature]) {
    let faults = [Kind::MaskDropped, Kind::TileRangeShort, Kind::MaskMisread, Kind::NormaliserWrong, Kind::Unexplained];
    if let Some(kind) = faults.into_iter().find(|&kind| exam.has_just_found(kind)) {
        exam.known.unusable.extend(features.iter().map(|&feature| (feature, kind)));
    }
}
