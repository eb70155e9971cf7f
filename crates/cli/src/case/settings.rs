//! The options and the axis order, as flags and as metadata. Both spell a value in the same way.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use clap::Args;
use heedful::{Anchor, Options, Problem};

use super::Order;
use crate::error::{Error, Expected};
use crate::files::{Catalog, Metadata};

pub(crate) const FORMAT_KEY: &str = "heedful_format";
/// Rises when a reader that ignored a new key would compute the wrong thing.
pub(crate) const FORMAT_VERSION: &str = "1";

/// The flags that choose the options.
#[derive(Args, Clone, Debug, Default)]
pub(crate) struct OptionFlags {
    /// Hide the keys after each query's position
    #[arg(long, overrides_with = "no_causal")]
    causal: bool,

    /// Do not, whatever the metadata says
    #[arg(long)]
    no_causal: bool,

    /// See only L keys before and R after each query's position; -1 or nothing is no limit
    #[arg(long, value_name = "L,R", allow_hyphen_values = true)]
    window: Option<Window>,

    /// Where queries stand among the keys: bottom-right (the default), or top-left as in PyTorch
    #[arg(long, value_name = "CORNER")]
    pub anchor: Option<Anchor>,

    /// The factor on q·k [default: 1/√head_dim]
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    scale: Option<f64>,

    /// Turn each scaled score s into C·tanh(s/C); 0 is no cap
    #[arg(long, value_name = "C", allow_hyphen_values = true)]
    softcap: Option<f64>,

    /// Drop each weight with this probability
    #[arg(long, value_name = "P", allow_hyphen_values = true)]
    dropout: Option<f64>,

    /// Decides which weights are dropped [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// Make gradients repeat their bits, and no sequence depend on the others
    #[arg(long)]
    deterministic: bool,
}

impl OptionFlags {
    /// Each flag, and whether it was given.
    pub(super) fn given(&self) -> [(&'static str, bool); 9] {
        let Self { causal, no_causal, window, anchor, scale, softcap, dropout, seed, deterministic } = *self;
        [
            ("--causal", causal),
            ("--no-causal", no_causal),
            ("--window", window.is_some()),
            ("--anchor", anchor.is_some()),
            ("--scale", scale.is_some()),
            ("--softcap", softcap.is_some()),
            ("--dropout", dropout.is_some()),
            ("--seed", seed.is_some()),
            ("--deterministic", deterministic),
        ]
    }
}

/// How many keys a query sees on each side.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Window(pub Option<usize>, pub Option<usize>);

impl Window {
    pub(crate) fn of(options: Options) -> Self {
        Self(options.window.0, options.window.1)
    }
}

impl FromStr for Window {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let side = |text: &str| match text.trim() {
            "" | "-1" => Some(None),
            number => number.parse().ok().map(Some),
        };
        let window = text.split_once(',').and_then(|(left, right)| Some(Self(side(left)?, side(right)?)));
        window.ok_or(Expected("LEFT,RIGHT such as 127,0, with -1 or nothing for no limit"))
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = |side: Option<usize>| side.map_or(-1, |keys| keys as i128);
        write!(f, "{},{}", side(self.0), side(self.1))
    }
}

/// A boolean, in the spellings that Python's `str` and JSON give.
struct Switch(bool);

impl FromStr for Switch {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        match text {
            "true" | "True" | "1" => Ok(Self(true)),
            "false" | "False" | "0" => Ok(Self(false)),
            _ => Err(Expected("true or false")),
        }
    }
}

/// The options in force, and the keys of those that metadata supplied.
pub(super) fn options(flags: &OptionFlags, catalog: &Catalog) -> Result<(Options, Vec<&'static str>), Error> {
    for (path, metadata) in catalog.files() {
        if let Some(version) = metadata.get(FORMAT_KEY).filter(|&version| version != FORMAT_VERSION) {
            return Err(Error::NewerFormat { path: path.into(), version: version.clone() });
        }
    }
    let mut fallback = Fallback { catalog, used: Vec::new() };
    let causal = (flags.causal || flags.no_causal).then_some(Switch(flags.causal));
    let causal = fallback.or("causal", causal)?.is_some_and(|Switch(on)| on);
    let Window(left, right) = fallback.or("window", flags.window)?.unwrap_or_default();
    let anchor = fallback.or("anchor", flags.anchor)?.unwrap_or_default();
    let scale = fallback.or("scale", flags.scale)?;
    let softcap = fallback.or("softcap", flags.softcap)?.filter(|&cap| cap != 0.0);
    let (dropout, seed) = (fallback.or("dropout", flags.dropout)?, fallback.or("seed", flags.seed)?);
    let deterministic = fallback.or("deterministic", flags.deterministic.then_some(Switch(true)))?;
    let options = Options::new().causal(causal).window(left, right).anchor(anchor).scale(scale).softcap(softcap);
    let options = options.dropout(dropout.unwrap_or(0.0), seed.unwrap_or(0));
    Ok((options.deterministic(deterministic.is_some_and(|Switch(on)| on)), fallback.used))
}

/// What the last file to have `key` says.
pub(super) fn stated<T: Setting>(catalog: &Catalog, key: &'static str) -> Result<Option<T>, Error> {
    Fallback { catalog, used: Vec::new() }.or(key, None)
}

/// The axis order that the files state. They must agree, since each speaks for its own tensors.
pub(super) fn stated_order(catalog: &Catalog) -> Result<Option<Order>, Error> {
    let mut stated: Option<(&Path, Order)> = None;
    for (path, metadata) in catalog.files() {
        match (stated, parse(path, metadata, "layout")?) {
            (None, Some(order)) => stated = Some((path, order)),
            (Some((first, known)), Some(order)) if order != known => {
                return Err(Error::ConflictingOrders { first: first.into(), second: path.into() });
            }
            _ => {}
        }
    }
    Ok(stated.map(|(_, order)| order))
}

/// What a file must say for `problem` to be computed again, after `catalog`'s files.
pub(super) fn metadata(problem: &Problem, order: Order, catalog: &Catalog) -> Metadata {
    let options = problem.options();
    let entries = [
        (FORMAT_KEY, FORMAT_VERSION.into()),
        ("layout", order.name().into()),
        ("causal", options.causal.to_string()),
        ("window", Window::of(options).to_string()),
        ("anchor", options.anchor.to_string()),
        ("scale", format!("{:?}", problem.scale())),
    ];
    let rare = [
        ("softcap", options.softcap.is_some(), format!("{:?}", options.softcap.unwrap_or(0.0))),
        ("dropout", options.dropout > 0.0, format!("{:?}", options.dropout)),
        ("seed", options.dropout > 0.0, options.seed.to_string()),
        ("deterministic", options.deterministic, options.deterministic.to_string()),
    ];
    // One that a flag has turned off must override the input's metadata.
    let is_stated = |key: &str| catalog.files().any(|(_, metadata)| metadata.contains_key(key));
    let rare = rare.into_iter().filter(|(key, is_on, _)| *is_on || is_stated(key)).map(|(key, _, value)| (key, value));
    entries.into_iter().chain(rare).map(|(key, value)| (key.into(), value)).collect()
}

struct Fallback<'a> {
    catalog: &'a Catalog,
    used: Vec<&'static str>,
}

impl Fallback<'_> {
    /// The flag's value, or else that of the last file to have one.
    fn or<T: Setting>(&mut self, key: &'static str, flag: Option<T>) -> Result<Option<T>, Error> {
        match self.catalog.files().rfind(|(_, metadata)| metadata.contains_key(key)) {
            Some((path, metadata)) if flag.is_none() => {
                self.used.push(key);
                parse(path, metadata, key)
            }
            _ => Ok(flag),
        }
    }
}

pub(super) trait Setting: FromStr<Err: std::error::Error + Send + Sync + 'static> {}

impl<T: FromStr<Err: std::error::Error + Send + Sync + 'static>> Setting for T {}

fn parse<T: Setting>(path: &Path, metadata: &Metadata, key: &'static str) -> Result<Option<T>, Error> {
    let Some(value) = metadata.get(key) else { return Ok(None) };
    let invalid = |cause| Error::Metadata { path: path.into(), key, value: value.clone(), cause: Box::new(cause) };
    value.parse().map(Some).map_err(invalid)
}
