//! A case in the doctor's terms.

use heedful::{DType, Extra, Precision};
use heedful_doctor::{AttentionCall, Sequences, Tensor};

use crate::array::Axes;
use crate::case::Case;
use crate::error::Error;
use crate::files::Listed;
use crate::role::Role;

/// Loads the whole call, and where its sequences lie unless it is a dense batch.
pub(super) fn call(case: &Case<'_>) -> Result<(AttentionCall, Option<Sequences>), Error> {
    let inputs = case.load(0)?;
    let attention = inputs.attention(&case.reading)?;
    let (problem, options) = (attention.problem(), attention.problem().options());
    let lacks = |what: &str| Err(Error::NotFor { command: "doctor", what: what.into() });
    if options.dropout > 0.0 {
        return lacks("dropout");
    }
    if options.precision != Precision::Exact {
        return lacks("the precision 8bit");
    }
    if problem.record().is_some() {
        return lacks("FP8 cache records");
    }
    let tensors = [attention.q(), attention.k(), attention.v()].map(Tensor::of);
    let mut call = AttentionCall::new(problem.dtypes().out, tensors, options.dropout(0.0, 0).deterministic(false));

    let sequences = Sequences::of(&attention);
    for (extra, view) in attention.extras().iter() {
        match extra {
            Extra::Mask => call.mask = Some(Tensor::of(view)),
            Extra::Bias => call.bias = Some(Tensor::of(view)),
            Extra::Sinks => call.sinks = Some(Tensor::of(view).values().into()),
            Extra::CuSeqlensQ | Extra::CuSeqlensK | Extra::PageTable | Extra::LeftPadding | Extra::Seed => {}
            Extra::QScale | Extra::KScale | Extra::VScale => {}
            Extra::AlibiSlopes | Extra::KvLengths if sequences.is_some() => {}
            Extra::AlibiSlopes => call.alibi = Some(Tensor::of(view).values().into()),
            Extra::KvLengths => {
                call.kv_lengths = Some((0..problem.batch()).map(|batch| view.integer(0, batch) as usize).collect());
            }
            _ => return lacks(extra.name()),
        }
    }
    Ok((call, sequences))
}

/// A file's tensor, with its axes read as `axes` says.
pub(super) fn dense(tensor: Listed<'_>, axes: Axes) -> Result<Tensor, Error> {
    let rank = tensor.numbers()?.shape.len();
    let axes = Axes(axes.0.map(|axis| axis.filter(|&axis| axis < rank)));
    let dtype = tensor.floats().map_or(DType::F32, |stored| stored.dtype.computed_as());
    Ok(Tensor::of(&tensor.load(dtype)?.view(axes)?))
}

/// A tensor of the scores' shape, `[batch, heads, q_len, kv_len]`, less any leading axes.
pub(super) fn like_scores(role: Role, tensor: Listed<'_>, due: [usize; 4]) -> Result<Tensor, Error> {
    let shape = &tensor.numbers()?.shape;
    let ranks = [shape.len(), shape.len().saturating_sub(usize::from(matches!(shape[..], [_, _, 1])))];
    let readings = ranks.into_iter().filter(|rank| (2..=4).contains(rank)).map(Axes::last);
    let fits = |axes: &Axes| axes.shape(shape) == due;
    match readings.into_iter().find(fits) {
        Some(axes) => dense(tensor, axes),
        None => Err(Error::Misfit(format!(
            "{role} ('{}') has shape {shape:?}, where [batch, heads, q_len, kv_len] is {due:?}",
            tensor.name
        ))),
    }
}
