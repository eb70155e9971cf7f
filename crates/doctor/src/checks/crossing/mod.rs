//! Coverage by construction: every pair of the options, shapes and layouts that the kernel takes is in some call.
//!
//! A trial is a set of `level`s. `array` chooses the trials, `trial` makes a call of each, and `blame` cuts one that
//! fails down to the levels that matter.

mod array;
mod blame;
mod draw;
mod level;
mod paths;
mod random;
mod terms;
mod trial;

use itertools::{Itertools, iproduct};

use self::array::Array;
use self::level::Level;
pub(super) use self::paths::paths;
pub(super) use self::random::at_random;
pub(super) use self::terms::term_gradients;
pub(super) use self::trial::top_k;
use crate::Feature;
use crate::exam::{Exam, Seen, Step, Untestable};
use crate::memory::Arrangement;

/// The multiplications of `q·k` in a trial, unless the pair that it is made for needs more.
const MOST_WORK: usize = 12 << 20;
/// Far more than any kernel's settings have needed. It ends the search among refusals that follow no rule.
const MOST_TRIALS: usize = 1000;

const BACKWARD: Level = Level::Backward(Arrangement::Dense);

enum Outcome {
    Right,
    Wrong(Box<Seen>),
    Unanswered,
}

/// In multiplications. Making and passing a key costs about as much as some queries do.
fn cost(exam: &Exam<'_>, levels: &[Level]) -> usize {
    let shape = trial::shape(exam, levels);
    shape.queries(shape.q_len + 8).work()
}

/// The arithmetic of lengths is the same at any width, and this one is cheap.
fn narrow(exam: &Exam<'_>) -> Option<Level> {
    let is_taken = exam.tally.widths.contains(&[32; 2]) && exam.fit(exam.base.channels(32)).head_dim == 32;
    is_taken.then_some(Level::Widths([32; 2]))
}

fn attempt(exam: &mut Exam<'_>, levels: &[Level]) -> Outcome {
    let call = (!trial::clash(levels)).then(|| trial::call(exam, levels));
    match call.and_then(|call| exam.tentatively(|exam| exam.observe(call))) {
        None => Outcome::Unanswered,
        Some(seen) if is_wrong(levels, &seen) => Outcome::Wrong(seen.into()),
        Some(_) => Outcome::Right,
    }
}

/// Far from zero, the rounding of a gradient's terms has no useful bound, but it must still be a number.
fn is_wrong(levels: &[Level], seen: &Seen) -> bool {
    match levels.iter().any(|level| matches!(level, Level::Shift(_) | Level::Cliff(..) | Level::NegativeSinks)) {
        true => seen.shares.out.max(seen.shares.lse) > 1.0 || seen.shares.worst().is_infinite(),
        false => seen.is_wrong_beyond_doubt(),
    }
}

fn failure(exam: &mut Exam<'_>, levels: &[Level]) -> Option<Seen> {
    if let Outcome::Wrong(seen) = attempt(exam, levels) { Some(*seen) } else { None }
}

/// Whether the kernel answers. A wrong answer is reported, and ends the check.
fn run(exam: &mut Exam<'_>, levels: &[Level]) -> Result<bool, Untestable> {
    let outcome = attempt(exam, levels);
    let is_answered = !matches!(outcome, Outcome::Unanswered);
    if let Outcome::Wrong(seen) = outcome {
        blame::report(exam, levels.into(), *seen);
    }
    if exam.has_just_failed() || exam.has_crashed() {
        Err(exam.hidden())
    } else {
        exam.unless_spoilt().map(|()| is_answered)
    }
}

/// Lets an error count as a crash, unless the kernel need not have thought of one of the levels.
fn insist(exam: &mut Exam<'_>, levels: &[Level]) {
    if !levels.iter().any(|level| level.is_optional()) && !trial::clash(levels) {
        let call = trial::call(exam, levels);
        exam.measure(call);
    }
}

pub(super) fn varlen(exam: &mut Exam<'_>) -> Step {
    alone(exam, |level| matches!(level, Level::Packed(_)))
}

pub(super) fn indices(exam: &mut Exam<'_>) -> Step {
    alone(exam, |level| matches!(level, Level::Indices(_)))
}

pub(super) fn scales(exam: &mut Exam<'_>) -> Step {
    alone(exam, |level| matches!(level, Level::Fp8(..) | Level::Records))
}

pub(super) fn cache_forms(exam: &mut Exam<'_>) -> Step {
    alone(exam, |level| matches!(level, Level::LeftPadding | Level::Entries | Level::Append(_)))
}

/// Tries each level that `is_meant` in prefill and in decode, with no other option.
fn alone(exam: &mut Exam<'_>, is_meant: fn(&Level) -> bool) -> Step {
    let offered = Level::offered(exam);
    let meant = offered.iter().copied().filter(is_meant).collect_vec();
    if meant.is_empty() {
        return Err(Untestable("the kernel has no such option, or takes it in no known form".into()));
    }
    exam.unless_spoilt()?;
    let lengths = offered.iter().filter(|level| matches!(level, Level::Lengths(_))).take(2);
    let stacks = offered.iter().filter(|level| matches!(level, Level::Stack(_))).take(2);
    for (level, &lengths, &stack) in iproduct!(meant, lengths, stacks) {
        if !run(exam, &[lengths, stack, level])? && run(exam, &[lengths, stack])? {
            insist(exam, &[lengths, stack, level]);
        }
    }
    Ok(())
}

/// A loop's bounds are wrong by a tile only where a mask's edge, at a tile's first or last row, meets a tile's edge.
pub(super) fn edges(exam: &mut Exam<'_>) -> Step {
    /// A multiple of the usual tiles and splits.
    const EDGE: usize = 256;
    exam.require(Feature::Causal).or_else(|_| exam.require(Feature::Window))?;
    exam.unless_spoilt()?;
    // Each case is a group's size, the queries, and the one of them that stands at the edge.
    let mut cases = vec![(1, 130, 0), (1, 130, 127), (1, 1, 0), (1, 6, 3), (4, 2, 1), (1, 16, 15)];
    // Where a group's heads share a tile of rows, this query is in two.
    cases.extend(iproduct!([7, 3], [64, 128]).map(|(group, rows)| (group, rows / group + 5, rows / group)));
    for ((group, q_len, query), position) in iproduct!(cases, [EDGE - 1, EDGE, EDGE + 1]) {
        let masks = [(Feature::Causal, Level::Causal, 0), (Feature::Window, Level::Window(Some(70), Some(0)), 70)];
        for (_, mask, left) in masks.into_iter().filter(|&(feature, ..)| exam.can_use(feature)).collect_vec() {
            let shape = exam.fit(exam.base.lengths(q_len, position + left + q_len - query).stacked([1, group, 1]));
            let stack = Level::Stack([shape.batch, shape.heads, shape.kv_heads]);
            run(exam, &[Level::Lengths([shape.q_len, shape.kv_len]), stack, mask, Level::Edges])?;
            if exam.known.square_only {
                return Ok(());
            }
        }
    }
    Ok(())
}

pub(super) fn pairs(exam: &mut Exam<'_>) -> Step {
    exam.unless_spoilt()?;
    let mut taken = Vec::new();
    for level in Level::offered(exam) {
        if run(exam, &[level])? {
            taken.push(level);
        }
    }
    // On one shape and in both orders, for a plan that is kept from the last call.
    for &level in taken.iter().rev().filter(|level| !level.is_size()) {
        run(exam, &[level])?;
    }
    cross(exam, &taken)?;
    extremes(exam, &taken)
}

/// Settings that cost too much to be crossed, or would hide the others' faults, each with one option at a time.
fn extremes(exam: &mut Exam<'_>, taken: &[Level]) -> Step {
    let by_head_or_sequence = taken.iter().copied().filter(|level| {
        use Level::*;
        matches!(level, Causal | Alibi(_) | Sinks | Lse | Backward(_) | KeyLengths | Packed(_) | Fp8(..) | Knob(..))
            || matches!(level, Indices(_) | Pages(_) | Mask(_) | Bias(_))
    });
    let options = by_head_or_sequence.unique_by(|level| level.factor()).map(Some).chain([None]).collect_vec();
    let stacks = [[1, 136, 1], [2, 56, 8], [2, 64, 1], [130, 1, 1]].map(|stack| exam.sized(3, 32).stacked(stack));
    let decode = [[1, 48, 1], [2, 40, 10]].map(|stack| exam.sized(1, 270).stacked(stack));
    for (shape, option) in iproduct!(stacks.into_iter().chain(decode), options) {
        let shape = exam.fit(shape);
        let stack = Level::Stack([shape.batch, shape.heads, shape.kv_heads]);
        if shape.work() <= MOST_WORK {
            run(exam, &[Level::Lengths([shape.q_len, shape.kv_len]), stack].into_iter().chain(option).collect_vec())?;
        }
    }
    // On a few keys, one more or less is a large error.
    let tiny = [(1, 13), (5, 5), (11, 3)].map(|(q_len, kv_len)| exam.sized(q_len, kv_len));
    for (&level, shape) in iproduct!(taken.iter().filter(|level| !level.is_size()), tiny.into_iter().unique()) {
        let stack = exam.fit(shape.stacked([2, 4, 2]));
        let stack = Level::Stack([stack.batch, stack.heads, stack.kv_heads]);
        run(exam, &[Level::Lengths([shape.q_len, shape.kv_len]), stack, level])?;
    }
    // A path of its own has a maximum of its own.
    let (long, ragged) = (exam.sized(2, 700), exam.sized(50, 37));
    for (&level, shift) in iproduct!(taken.iter().filter(|level| !level.is_size()), [120.0, -120.0]) {
        if !matches!(level, Level::Backward(_) | Level::Layout(..) | Level::Tables(_) | Level::Poison | Level::Heap) {
            run(exam, &[Level::Lengths([long.q_len, long.kv_len]), level, Level::Shift(shift)])?;
            // Padding scores 0, and a row with no keys has some stand-in for its LSE.
            if taken.contains(&BACKWARD) {
                run(exam, &[Level::Lengths([ragged.q_len, ragged.kv_len]), level, BACKWARD, Level::Shift(shift)])?;
            }
        }
    }
    // Each width has kernels of its own.
    let options = [Level::Causal, BACKWARD].into_iter().filter(|it| taken.contains(it));
    let (options, short) = (options.collect_vec(), exam.sized(20, 70));
    for widths in exam.tally.widths.clone().into_iter().filter(|_| !options.is_empty()) {
        run(exam, &[&options[..], &[Level::Lengths([short.q_len, short.kv_len]), Level::Widths(widths)]].concat())?;
    }
    Ok(())
}

fn cross(exam: &mut Exam<'_>, taken: &[Level]) -> Step {
    // Each option may also be off, which is a level like any other.
    let (mut levels, mut factors) = (Vec::new(), Vec::new());
    for factor in Level::by_factor(taken) {
        let first = levels.len();
        levels.extend(factor.into_iter().map(Some));
        levels.extend(levels[first].is_some_and(|level| !level.is_size()).then_some(None));
        factors.push((first..levels.len()).collect());
    }
    let chosen = |row: &[usize]| row.iter().filter_map(|&index| levels[index]).collect_vec();
    let mut array = Array::new(factors);
    let counted = |array: &Array| array.open().filter(|pair| chosen(pair).len() == 2).count();
    let all = counted(&array);

    for pair in array.open().collect_vec() {
        let both = chosen(&pair);
        if both.len() == 2 && !both.iter().any(|level| level.is_size()) && !can_be_passed(exam, &both) {
            array.forbid(pair.into());
        }
    }
    let (mut covered, mut left_out) = (0, 0);
    for _ in 0..MOST_TRIALS {
        let is_affordable =
            |row: &[usize]| cost(exam, &chosen(row)) <= MOST_WORK.max(2 * cost(exam, &chosen(&row[..2])));
        let Some(mut row) = array.next_row(is_affordable) else {
            let coverage = &mut exam.tally.coverage;
            // On an emulator, a second round may have had less time than the first.
            if left_out == 0 || covered >= coverage.pairs {
                (coverage.settings, coverage.pairs, coverage.pairs_refused) =
                    (taken.len(), covered, all - covered - left_out);
            }
            return Ok(());
        };
        let (omissions, is_answered) = (exam.probes().left_out, run(exam, &chosen(&row))?);
        if is_answered || exam.probes().left_out > omissions {
            let before = counted(&array);
            array.cover(&row);
            *if is_answered { &mut covered } else { &mut left_out } += before - counted(&array);
            continue;
        }
        row.retain(|&index| levels[index].is_some());
        for index in row.clone() {
            let fewer = row.iter().copied().filter(|&other| other != index).collect_vec();
            if !fewer.is_empty() && !answers(exam, &chosen(&fewer)) {
                row = fewer;
            }
        }
        insist(exam, &chosen(&row));
        array.forbid(row);
    }
    exam.tally.doubts.push("It refuses calls by no rule that could be found, so not every pair was tried.".into());
    Err(Untestable("its refusals follow no rule".into()))
}

fn can_be_passed(exam: &mut Exam<'_>, levels: &[Level]) -> bool {
    !trial::clash(levels) && {
        let call = trial::call(exam, levels);
        exam.patient.obstacle(&exam.conform(call)).is_none()
    }
}

fn answers(exam: &mut Exam<'_>, levels: &[Level]) -> bool {
    !trial::clash(levels) && {
        let call = trial::call(exam, levels);
        exam.tentatively(|exam| exam.measure(call)).is_some()
    }
}

/// Each shape that the user has given, with all the options given, in each pass.
pub(super) fn of_the_user(exam: &mut Exam<'_>) -> Step {
    let given = exam.settings.options;
    let options = [
        (given.causal.then_some(Level::Causal), Feature::Causal),
        (given.window.0.or(given.window.1).map(|_| Level::Window(given.window.0, given.window.1)), Feature::Window),
        (given.scale.map(Level::Scale), Feature::Scale),
        (given.softcap.map(Level::Cap), Feature::Softcap),
    ];
    let options =
        options.into_iter().filter(|&(_, feature)| exam.patient.takes(feature)).filter_map(|it| it.0).collect_vec();
    let mut shapes = exam.settings.shapes.iter().map(|sizes| sizes.or(exam.base)).collect_vec();
    if shapes.is_empty() && options.is_empty() {
        return Err(Untestable("none were given".into()));
    }
    exam.unless_spoilt()?;
    shapes.extend(shapes.is_empty().then_some(exam.base));
    for shape in shapes {
        exam.known.allow(shape);
        let stack = Level::Stack([shape.batch, shape.heads, shape.kv_heads]);
        let mut levels =
            [&[Level::Lengths([shape.q_len, shape.kv_len]), stack, Level::Widths(shape.widths())], &options[..]]
                .concat();
        if !run(exam, &levels)? {
            insist(exam, &levels);
            exam.tally.doubts.push(format!("It gave no result for {shape}, with the options that you gave."));
            continue;
        }
        exam.tally.widths.insert(shape.widths());
        let more = Level::offered(exam).into_iter().filter(|level| !level.is_size() && !level.is_optional());
        // Each other option alone costs too much on a large shape.
        for level in
            more.filter(|level| matches!(level, Level::Backward(_)) || shape.work() < 16 * MOST_WORK).collect_vec()
        {
            if levels.iter().all(|other| other.factor() != level.factor()) {
                levels.push(level);
                run(exam, &levels)?;
                levels.pop();
            }
        }
    }
    Ok(())
}
