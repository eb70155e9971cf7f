//! From the description of a call ([`Case`]) to its memory ([`Call`]) to a verified result ([`Outcome`]).

mod call;
mod case;
mod data;
mod memory;
mod outcome;
mod placement;
pub(crate) mod self_test;
pub(crate) mod watchdog;

use std::env;
use std::sync::LazyLock;

pub(crate) use call::Call;
pub(crate) use case::Case;
pub(crate) use data::{Data, noise};
pub(crate) use memory::Poison;
pub(crate) use outcome::Outcome;
pub(crate) use placement::{Axis, Placement, Role};

pub(crate) type Verdict<T = ()> = Result<T, libtest_mimic::Failed>;

pub(crate) struct Settings {
    pub full: bool,
    pub seed: u64,
}

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    full: env::var("HEEDFUL_FULL").is_ok_and(|value| value == "1"),
    seed: env::var("HEEDFUL_SEED").map_or(1, |seed| seed.parse().expect("HEEDFUL_SEED must be a whole number")),
});
