//! Whose numbers a wrong row is made of: those of others are changed, and it should not move.

use super::{Cause, may_be_split};
use crate::Kind::*;
use crate::crop::Crop;
use crate::exam::{Exam, Part, Seen};
use crate::expected::distance;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Input {
    Queries,
    /// K and V together, since they may be one tensor.
    Keys,
    Dout,
}

/// Whether a row moves by a good part of its error once the elements that `is_changed` are.
pub(super) fn follows(
    exam: &mut Exam<'_>,
    seen: &Seen,
    (part, row): (Part, [usize; 3]),
    is_changed: impl Fn(Input, [usize; 4]) -> bool,
) -> Option<bool> {
    let (mut call, mut has_changed) = (seen.call.clone(), false);
    let tensors = [(Input::Queries, &mut call.q), (Input::Keys, &mut call.k), (Input::Keys, &mut call.v)];
    for (input, tensor) in tensors.into_iter().chain(call.dout.iter_mut().map(|dout| (Input::Dout, dout))) {
        // Exact in any format, and not undone where both factors of a product have it.
        tensor.update(|at, value| if is_changed(input, at) { -2.0 * value } else { value });
        has_changed |= tensor.elements().any(|(at, _)| is_changed(input, at));
    }
    if !has_changed {
        return Some(false);
    }
    let (_, changed) = exam.exchange(&call)?;
    let [before, after, due] =
        [&seen.output, &changed, &seen.expected.output].map(|it| part.of(it).map(|it| it.row(row)));
    let error = distance(before?, due?);
    error.is_finite().then_some(distance(before?, after?) > error / 4.0)
}

pub(super) fn of_the_output(exam: &mut Exam<'_>, seen: &Seen, row @ [batch, query, head]: [usize; 3]) -> Option<Cause> {
    let (shape, place) = (seen.call.shape(), format!("Query {query} of head {head} of sequence {batch}"));
    let mut moves = |is_changed: &dyn Fn(Input, [usize; 4]) -> bool| follows(exam, seen, (Part::Out, row), is_changed);
    let by_own_query = moves(&|input, at| input == Input::Queries && at[..3] == row)?;
    let by_other_queries = moves(&|input, at| input == Input::Queries && at[..3] != row)?;
    let by_other_sequences = moves(&|input, at| input == Input::Keys && at[0] != batch)?;
    let by_other_heads = moves(&|input, at| input == Input::Keys && at[2] != head / shape.group_size())?;
    let is_last_channels = |at: [usize; 4]| at[..3] == row && at[3] + 8 >= shape.head_dim;
    let by_last_channels = moves(&|input, at| input == Input::Queries && is_last_channels(at))?;
    let is_split = by_other_queries && may_be_split(&seen.call);

    if by_other_queries && !by_own_query {
        let said = format!("{place} follows other rows of q, and not its own.");
        return Some(
            Cause::new(OutputPermuted, &[], said).or(BatchMisread, by_other_sequences).or(StridesIgnored, true),
        );
    }
    let errors = seen.errors(Part::Out);
    let right_channels = errors.row(row).iter().rev().take_while(|&&share| share <= 1.0).count();
    if by_other_queries && right_channels >= 16.max(shape.v_head_dim / 4) {
        let said = format!("{place} follows other rows of q, though its last {right_channels} channels are right.");
        return Some(Cause::new(OutputOverwritten, &[OutputPermuted, StridesIgnored], said));
    }
    if by_other_sequences {
        let is_added = has_own_keys(exam, seen, batch);
        let said = format!(
            "{place} follows other sequences' K or V, {}.",
            if is_added { "and its own" } else { "not its own" }
        );
        let cause = Cause::new(BatchMisread, &[], said).or(SplitMergeWrong, is_split);
        return Some(cause.or(TailKeysUnmasked, is_added && !by_other_queries));
    }
    let alone = Crop { batch: batch..batch + 1, queries: query..query + 1, ..Crop::of_head(shape, head) };
    if is_split && exam.passes(alone.of(&seen.call)) {
        let said = format!("{place} follows other rows of q too, as when splits are merged by another row's LSE.");
        return Some(Cause::new(SplitMergeWrong, &[StridesIgnored, LseWrong], said));
    }
    if by_other_heads {
        let [kind, other] =
            if shape.group_size() > 1 { [GqaHeadMap, StridesIgnored] } else { [StridesIgnored, GqaHeadMap] };
        let said = format!("{place} follows the K or V of another KV head than its own.");
        return Some(Cause::new(kind, &[other], said));
    }
    let is_dense = seen.call.q.row(row).iter().rev().take(8).filter(|&&value| value != 0.0).count() > 4;
    if by_own_query && is_dense && !by_last_channels {
        // They may also be too small to matter.
        let mut narrow = seen.call.clone();
        narrow.q.update(|at, value| if at[3] < 8 { value } else { 0.0 });
        let said = format!("{place} does not follow the last channels of q, and is right if q has only the first.");
        return exam.passes(narrow).then(|| Cause::new(HeadDimTruncated, &[], said));
    }
    overwritten(exam, seen, row)
}

/// A width that is padded to a power of two, and loaded with no mask, takes in the first channels of the next row.
pub(super) fn beyond_its_channels(exam: &mut Exam<'_>, seen: &Seen, row: [usize; 3]) -> Option<Cause> {
    let width = Some(seen.call.shape().head_dim).filter(|width| !width.is_power_of_two())?;
    let spare = width.next_power_of_two() - width;
    let mut moves = |is_first: bool| {
        let is_changed =
            |input, at: [usize; 4]| input == Input::Queries && at[..3] != row && (at[3] < spare) == is_first;
        follows(exam, seen, (Part::Out, row), is_changed)
    };
    let said = format!("Query {} follows other rows of q, but only their first {spare} channels.", row[1]);
    (moves(true)? && !moves(false)?).then(|| Cause::new(ReadsPastLength, &[StridesIgnored], said))
}

/// Whether the worst row of a sequence follows that sequence's K and V at all.
pub(in crate::checks) fn has_own_keys(exam: &mut Exam<'_>, seen: &Seen, batch: usize) -> bool {
    let row = seen.wrong_rows(Part::Out).into_iter().find(|row| row[0] == batch);
    let is_own = |input, at: [usize; 4]| input == Input::Keys && at[0] == batch;
    row.is_some_and(|row| follows(exam, seen, (Part::Out, row), is_own) != Some(false))
}

/// If a row holds what no query gave, and is right when it has no neighbours.
pub(super) fn overwritten(exam: &mut Exam<'_>, seen: &Seen, row @ [batch, query, head]: [usize; 3]) -> Option<Cause> {
    let has_scores = [&seen.call.q, &seen.call.k].iter().all(|input| input.values().iter().any(|&value| value != 0.0));
    let (shape, given) = (seen.call.shape(), seen.output.out.row(row));
    let size = given.iter().map(|value| value * value).sum::<f32>().sqrt();
    // A row that is left with one key, or none, follows no query either.
    let is_value = |key| distance(given, seen.call.v.row([batch, key, head / shape.group_size()])) < size / 32.0;
    let is_mixed = size != 0.0 && !(0..shape.kv_len).any(is_value);
    if !has_scores || !is_mixed || follows(exam, seen, (Part::Out, row), |input, _| input == Input::Queries)? {
        return None;
    }
    let whole = Crop::whole(shape);
    let is_partly_right =
        seen.wrong_rows(Part::Out).len() < whole.batch.len() * whole.heads.len() * whole.queries.len();
    let alone = Crop { queries: query..query + 1, ..whole }.of(&seen.call);
    let said =
        format!("Row {query} follows no query at all, as a tile's padding would not, and is right when it is alone.");
    (is_partly_right && exam.passes(alone))
        .then(|| Cause::new(OutputOverwritten, &[OutputPermuted, WritesOutOfBounds], said))
}
