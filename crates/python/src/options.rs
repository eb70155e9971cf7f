//! The options of a call, which Python gives by name. `python/heedful/_options.py` declares the same ones.
//!
//! A new scalar is an arm of [`Settings::set`], and a new optional tensor is a row of [`EXTRAS`].

use std::borrow::Cow;
use std::num::NonZeroUsize;

use heedful::{BlockSize, Extra, Options};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::axes::Axes;
use crate::error::OrRaise;
use crate::library::Elements;
use crate::program::Program;
use crate::scalars::{self, flag, real, word};

/// What each optional tensor holds.
const EXTRAS: [(Extra, Elements); Extra::NAMED.len()] = [
    (Extra::CuSeqlensQ, Elements::Integers),
    (Extra::CuSeqlensK, Elements::Integers),
    (Extra::KvLengths, Elements::Integers),
    (Extra::LeftPadding, Elements::Integers),
    (Extra::PageTable, Elements::Integers),
    (Extra::Bias, Elements::Floats),
    (Extra::Mask, Elements::Booleans),
    (Extra::AlibiSlopes, Elements::Floats),
    (Extra::Sinks, Elements::Floats),
    (Extra::Seed, Elements::Integers),
    (Extra::BlockMask, Elements::Integers),
    (Extra::QScale, Elements::Floats),
    (Extra::KScale, Elements::Floats),
    (Extra::VScale, Elements::Floats),
    (Extra::Indices, Elements::Integers),
];

/// The optional tensor of this name.
pub(crate) fn extra(name: &str) -> PyResult<(Extra, Elements)> {
    let loaded = Extra::ALL[EXTRAS.len()..].iter().map(|&extra| (extra, Elements::Any));
    EXTRAS.iter().copied().chain(loaded).find(|(extra, _)| extra.name() == name).ok_or_else(|| unknown(name))
}

/// The options that are not tensors.
pub(crate) struct Settings {
    pub options: Options,
    pub axes: Axes,
    pub target: Target,
    /// A bit for each score tensor whose gradient the backward pass returns.
    pub score_gradients: u8,
}

/// Where the caller wants the work done.
pub(crate) struct Target {
    pub device: Cow<'static, str>,
    pub threads: Option<NonZeroUsize>,
}

impl Settings {
    /// Those that are left out have their defaults, so a call pays only for the ones that it gives.
    pub(crate) fn parse(given: &Bound<'_, PyDict>) -> PyResult<Self> {
        let target = Target { device: Cow::Borrowed("auto"), threads: None };
        let mut settings = Self { options: Options::new(), axes: Axes::Blhd, target, score_gradients: 0 };
        for (name, value) in given {
            settings.set(name.cast::<PyString>()?.to_str()?, &value, given)?;
        }
        Ok(settings)
    }

    fn set(&mut self, name: &str, value: &Bound<'_, PyAny>, given: &Bound<'_, PyDict>) -> PyResult<()> {
        let Self { options, axes, target, score_gradients } = self;
        let optional = Some(value).filter(|value| !value.is_none());
        let optional_real = || optional.map(|value| real(name, value, "a real number or None")).transpose();
        let optional_count = || optional.map(|value| scalars::count(name, value)).transpose();
        let program = |scalars: &str| {
            let scalars = given.get_item(scalars)?.map(|scalars| scalars.extract()).transpose()?;
            PyResult::Ok(Program { text: value.extract()?, scalars: scalars.unwrap_or_default() })
        };
        match name {
            "causal" => options.causal = flag(name, value)?,
            "window" => options.window = optional.map_or(Ok((None, None)), scalars::window)?,
            "scale" => options.scale = optional_real()?,
            "anchor" => options.anchor = word(name, value, "'bottom-right' or 'top-left'")?.parse().or_raise()?,
            "softcap" => options.softcap = optional_real()?,
            "dropout" => options.dropout = real(name, value, "a probability")?,
            "seed" => options.seed = optional.map_or(Ok(0), scalars::seed)?,
            "deterministic" => options.deterministic = flag(name, value)?,
            "precision" => options.precision = word(name, value, "'exact' or '8bit'")?.parse().or_raise()?,
            "layout" => *axes = Axes::parse(word(name, value, "'blhd' or 'bhld', or 'bhld->blhd'")?)?,
            "device" => target.device = optional.map_or(Ok(Cow::Borrowed("auto")), scalars::device)?,
            "threads" => target.threads = optional_count()?,
            "score_mod" => options.score_mod = Some(program("score_scalars")?.score_mod()?),
            "mask_mod" => options.mask_mod = Some(program("mask_scalars")?.mask_mod()?),
            "score_scalars" | "mask_scalars" => {}
            "index_block" => options.index_block = optional_count()?.map_or(1, usize::from).try_into().or_raise()?,
            "sm_margin" => options.sm_margin = scalars::number(name, value, "an int", "a count of 0 or more")?,
            "joins_gradients" => options.joins_gradients = flag(name, value)?,
            "lse_of_keys" => options.lse_of_keys = flag(name, value)?,
            "unrounded" => options.unrounded = flag(name, value)?,
            "block_size" => {
                let [queries, keys] = value.extract()?;
                options.block_size = BlockSize::new(queries, keys).or_raise()?;
            }
            "score_gradients" => *score_gradients = value.extract()?,
            _ => return Err(unknown(name)),
        }
        Ok(())
    }
}

fn unknown(name: &str) -> PyErr {
    PyTypeError::new_err(format!("heedful._native has no option named {name}"))
}

/// Checks the settings, and returns a copy that PyTorch's operators can take.
///
/// Their dispatcher converts flags and numbers itself, but no integer beyond 63 bits, and no `torch.device` to a string.
#[pyfunction]
#[pyo3(signature = (settings, /))]
pub(crate) fn plain_settings<'py>(settings: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyDict>> {
    let (Settings { options, target, .. }, py) = (Settings::parse(settings)?, settings.py());
    let side = |keys: Option<usize>| keys.and_then(|keys| i64::try_from(keys).ok());
    let plain = settings.copy()?;
    plain.set_item(intern!(py, "window"), (side(options.window.0), side(options.window.1)))?;
    plain.set_item(intern!(py, "seed"), options.seed.cast_signed())?;
    plain.set_item(intern!(py, "device"), target.device)?;
    Ok(plain)
}
