//! What a file may ask for beyond [`Options`](heedful::Options): a mask, a bias, a soft cap, ALiBi and cache lengths.
//! Only the doctor's reference computes these.

use std::str::FromStr;

use heedful::{DType, Tensor as _, View};
use heedful_doctor::{Call, Tensor};

use super::settings::{self, FORMAT_KEY, FORMAT_VERSION};
use super::{Case, Inputs, Names, Role};
use crate::array::Axes;
use crate::error::{Error, Expected};
use crate::files::{Listed, Metadata};

const SCORE_ROLES: [Role; 2] = [Role::Mask, Role::Bias];

pub(crate) struct Extras<'a> {
    names: Names<'a>,
    softcap: Option<f64>,
    alibi: Option<Vec<f32>>,
    kv_lengths: Option<Vec<usize>>,
}

/// Numbers with commas between.
struct Numbers<T>(Vec<T>);

impl<T: FromStr> FromStr for Numbers<T> {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let numbers = text.split_terminator(',').map(|number| number.trim().parse().ok()).collect::<Option<_>>();
        numbers.map(Self).ok_or(Expected("numbers with commas between"))
    }
}

impl<'a> Extras<'a> {
    pub(super) fn find(names: Names<'a>) -> Result<Self, Error> {
        Ok(Self {
            names,
            softcap: settings::stated::<f64>(names.catalog, "softcap")?.filter(|&cap| cap > 0.0),
            alibi: settings::stated(names.catalog, "alibi")?.map(|Numbers(slopes)| slopes),
            kv_lengths: settings::stated(names.catalog, "kv_lengths")?.map(|Numbers(lengths)| lengths),
        })
    }

    /// Whether a flag or the metadata asks for any. A tensor that is merely named `mask` or `bias` does not.
    pub(crate) fn are_stated(&self) -> bool {
        self.softcap.is_some()
            || self.alibi.is_some()
            || self.kv_lengths.is_some()
            || SCORE_ROLES.iter().any(|&role| self.states(role))
    }

    fn states(&self, role: Role) -> bool {
        self.names.assigned(role).is_some()
            || self.names.catalog.files().any(|(_, metadata)| metadata.contains_key(&role.to_string()))
    }

    /// What a file must say of `call` for these to be found again.
    pub(crate) fn metadata(call: &Call) -> Metadata {
        fn joined<T: ToString>(numbers: &[T]) -> String {
            numbers.iter().map(T::to_string).collect::<Vec<_>>().join(",")
        }
        let entries = [
            (FORMAT_KEY, Some(FORMAT_VERSION.into())),
            ("softcap", call.softcap.map(|cap| cap.to_string())),
            ("alibi", call.alibi.as_deref().map(joined)),
            ("kv_lengths", call.kv_lengths.as_deref().map(joined)),
            ("mask", call.mask.as_ref().map(|_| "mask".into())),
            ("bias", call.bias.as_ref().map(|_| "bias".into())),
        ];
        entries.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
    }
}

impl Case<'_> {
    /// The whole call. `trusts_names` also takes a mask or a bias that nothing but its name and its shape speaks for.
    pub(crate) fn call(&self, inputs: &Inputs, trusts_names: bool) -> Result<Call, Error> {
        let (attention, extras) = (inputs.attention(&self.reading)?, &self.extras);
        let problem = attention.problem();
        let mut call =
            Call::new(problem.dtype(), [attention.q(), attention.k(), attention.v()].map(copy), problem.options());
        let shape = call.shape();
        for role in SCORE_ROLES.into_iter().filter(|&role| trusts_names || extras.states(role)) {
            let find = || -> Result<_, Error> {
                let Some(listed) = extras.names.result(role)? else { return Ok(None) };
                Ok(Some((listed, like_scores(role, listed, shape.scores(), true)?)))
            };
            let found = if extras.states(role) { find()? } else { find().unwrap_or(None) };
            match found {
                // As in PyTorch, a mask of floats is added.
                Some((listed, tensor)) if listed.floats().is_ok() => call.bias = Some(tensor),
                Some((_, tensor)) => call.mask = Some(tensor),
                None if extras.states(role) => drop(extras.names.input(role)?),
                None => {}
            }
        }
        let misfit = |key, given: usize, what, due| {
            Error::Misfit(format!("the metadata's {key} has {given} numbers, where there are {due} {what}"))
        };
        match (&extras.alibi, &extras.kv_lengths) {
            (Some(slopes), _) if slopes.len() != shape.heads => {
                return Err(misfit("alibi", slopes.len(), "heads", shape.heads));
            }
            (_, Some(lengths)) if lengths.len() != shape.batch => {
                return Err(misfit("kv_lengths", lengths.len(), "sequences", shape.batch));
            }
            (_, Some(lengths)) if lengths.iter().any(|&length| length > shape.kv_len) => {
                return Err(Error::Misfit(format!(
                    "the metadata's kv_lengths {lengths:?} exceed the {} keys of k",
                    shape.kv_len
                )));
            }
            _ => {}
        }
        (call.softcap, call.alibi, call.kv_lengths) = (extras.softcap, extras.alibi.clone(), extras.kv_lengths.clone());
        Ok(call)
    }
}

fn copy(view: &View<'_>) -> Tensor {
    Tensor::from_fn(view.layout().shape(), |at| view.get(at))
}

/// A file's tensor, with its axes read as `axes` says.
pub(crate) fn dense(tensor: Listed<'_>, axes: Axes) -> Result<Tensor, Error> {
    let rank = tensor.numbers()?.shape.len();
    let axes = Axes(axes.0.map(|axis| axis.filter(|&axis| axis < rank)));
    Ok(copy(&tensor.load(DType::F32)?.view(axes)?))
}

/// A tensor of the scores' shape, `[batch, heads, q_len, kv_len]`, less any leading axes. If it `broadcasts`, any of
/// its axes may have size 1.
pub(crate) fn like_scores(role: Role, tensor: Listed<'_>, due: [usize; 4], broadcasts: bool) -> Result<Tensor, Error> {
    let shape = &tensor.numbers()?.shape;
    let ranks = [shape.len(), shape.len().saturating_sub(usize::from(matches!(shape[..], [_, _, 1])))];
    let readings = ranks
        .into_iter()
        .filter(|rank| (2..=4).contains(rank))
        .map(|rank| Axes([0, 1, 2, 3].map(|axis: usize| (axis + rank).checked_sub(4))));
    let fits =
        |axes: &Axes| axes.shape(shape).into_iter().zip(due).all(|(size, due)| size == due || broadcasts && size == 1);
    match readings.into_iter().find(fits) {
        Some(axes) => dense(tensor, axes),
        None => Err(Error::Misfit(format!(
            "{role} ('{}') has shape {shape:?}, where [batch, heads, q_len, kv_len] is {due:?}",
            tensor.name
        ))),
    }
}
