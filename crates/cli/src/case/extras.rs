//! The tensors that files add to q, k and v: lengths, page tables, and what changes the scores.

use std::str::FromStr;

use heedful::{DType, Extra, Extras, Layout, View};

use super::{Names, Role, settings};
use crate::array::{Array, Axes, Elements, Table};
use crate::error::{Error, Expected};
use crate::files::{Float, Listed};

/// The metadata that lists ALiBi's slopes, as the doctor's reproducers do.
pub(crate) const ALIBI_KEY: &str = "alibi";

/// Where an extra comes from.
#[derive(Clone)]
pub(crate) enum Given<'a> {
    Tensor(Listed<'a>, Vec<usize>),
    /// Numbers in the metadata.
    Slopes(Vec<f32>),
    Lengths(Vec<i32>),
}

/// An extra in memory.
pub(super) enum Held {
    Floats(Array),
    Integers(Table<i32>),
    Booleans(Table<bool>),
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

/// `matrices` drops the last axis of a mask or a bias of shape `[q_len, kv_len, 1]`, as of the inputs.
pub(super) fn find(names: Names<'_>, matrices: bool) -> Result<Extras<Given<'_>>, Error> {
    let mut extras = Extras::new()
        .alibi_slopes(settings::stated(names.catalog, ALIBI_KEY)?.map(|Numbers(slopes)| Given::Slopes(slopes)))
        .kv_lengths(settings::stated(names.catalog, "kv_lengths")?.map(|Numbers(lengths)| Given::Lengths(lengths)));
    for (role, extra) in Role::EXTRAS {
        let is_score_term = matches!(extra, Extra::Bias | Extra::Mask);
        let found = match is_score_term {
            true if !is_stated(names, role) => None,
            true => Some(names.result(role)?.map_or_else(|| names.input(role), Ok)?),
            false => names.result(role)?,
        };
        let Some(tensor) = found else { continue };
        let stored = tensor.numbers()?;
        // As in PyTorch, a mask of floats is added, and a bias of booleans hides.
        let extra = match (is_score_term, stored.float.is_float()) {
            (true, true) => Extra::Bias,
            (true, false) => Extra::Mask,
            (false, _) => extra,
        };
        if is_score_term && extras.get(extra).is_some() {
            return Err(Error::Misfit(format!("the mask and the bias are both a {extra}; give one of each kind")));
        }
        let rank = stored.shape.len() - usize::from(is_score_term && matrices && matches!(stored.shape[..], [_, _, 1]));
        check_kind(extra, tensor, stored.float, rank)?;
        extras = extras.with(extra, Some(Given::Tensor(tensor, stored.shape[..rank].into())));
    }
    Ok(extras)
}

/// Whether a flag or the metadata asks for it. Models have many tensors that are merely named `mask` or `bias`.
pub(super) fn is_stated(names: Names<'_>, role: Role) -> bool {
    match names.assigned(role) {
        Some(name) => !name.is_empty(),
        None => names.catalog.files().any(|(_, metadata)| metadata.contains_key(&role.to_string())),
    }
}

fn check_kind(extra: Extra, tensor: Listed<'_>, float: Float, rank: usize) -> Result<(), Error> {
    let problem = match dtype(extra, float, DType::F32) {
        DType::I32 if !matches!(float, Float::I32 | Float::I64) => format!("is {float}, and must be i32 or i64"),
        DType::F32 if !float.is_float() => format!("is {float}, and must hold floats"),
        _ if rank > 4 => format!("has {rank} axes, and may have at most 4"),
        _ => return Ok(()),
    };
    Err(Error::Misfit(format!("{extra} ('{}') {problem}; if it is not meant, give --tensor {extra}=", tensor.name)))
}

/// What an extra that is stored as `float` is loaded as, beside inputs of `inputs`.
fn dtype(extra: Extra, float: Float, inputs: DType) -> DType {
    match extra {
        Extra::Mask => DType::Bool,
        Extra::Bias if float.dtype() == inputs => inputs,
        Extra::Bias | Extra::AlibiSlopes | Extra::Sinks => DType::F32,
        _ => DType::I32,
    }
}

impl Given<'_> {
    pub(crate) fn shape(&self) -> Vec<usize> {
        match self {
            Self::Tensor(_, shape) => shape.clone(),
            Self::Slopes(slopes) => vec![slopes.len()],
            Self::Lengths(lengths) => vec![lengths.len()],
        }
    }

    pub(super) fn layout(&self, extra: Extra, inputs: DType) -> heedful::Result<Layout> {
        let shape = self.shape();
        Layout::contiguous(self.dtype(extra, inputs), Axes::last(shape.len()).shape(&shape))
    }

    pub(super) fn footprint(&self, extra: Extra, inputs: DType) -> u128 {
        match self {
            Self::Tensor(tensor, _) => tensor.footprint(self.dtype(extra, inputs)),
            Self::Slopes(_) | Self::Lengths(_) => 0,
        }
    }

    /// The elements, and how to read their axes.
    pub(super) fn load(&self, extra: Extra, inputs: DType) -> Result<(Held, Axes), Error> {
        let (shape, strides) = (self.shape(), vec![1]);
        let axes = Axes::last(shape.len());
        let held = match (self, self.dtype(extra, inputs)) {
            (Self::Tensor(tensor, _), DType::I32) => Held::Integers(tensor.load_integers()?),
            (Self::Tensor(tensor, _), DType::Bool) => Held::Booleans(tensor.load_booleans()?),
            (Self::Tensor(tensor, _), dtype) => Held::Floats(tensor.load(dtype)?),
            (Self::Slopes(slopes), _) => {
                Held::Floats(Array { elements: Elements::F32(slopes.clone()), shape, strides, overflow: None })
            }
            (Self::Lengths(lengths), _) => Held::Integers(Table { values: lengths.clone(), shape, strides }),
        };
        Ok((held, axes))
    }

    fn dtype(&self, extra: Extra, inputs: DType) -> DType {
        let stored = if let Self::Tensor(tensor, _) = self { tensor.numbers().ok() } else { None };
        dtype(extra, stored.map_or(Float::F32, |stored| stored.float), inputs)
    }
}

impl Held {
    pub(super) fn view(&self, axes: Axes) -> heedful::Result<View<'_>> {
        match self {
            Self::Floats(array) => array.view(axes),
            Self::Integers(table) => table.view(axes),
            Self::Booleans(table) => table.view(axes),
        }
    }
}
