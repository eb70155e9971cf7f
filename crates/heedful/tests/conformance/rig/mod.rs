//! From the description of a call ([`Case`]) to its memory ([`TestCall`]) to a verified result ([`Outcome`]). A device sees
//! only the [`Job`] within the call. An append, a merge and an indexer are each an [`Errand`] instead.

mod append;
mod call;
mod case;
mod data;
mod errand;
mod functions;
mod indexer;
mod inputs;
mod job;
mod lists;
mod memory;
mod merge;
mod outcome;
mod placement;
mod records;
mod role;
mod scales;
mod scores;
pub(crate) mod self_test;
mod sequences;
pub(crate) mod watchdog;
mod widened;

use std::env;
use std::sync::LazyLock;

pub(crate) use append::{Angles, AppendCase};
pub(crate) use call::TestCall;
pub(crate) use case::{Case, Pass};
pub(crate) use data::{Data, noise};
pub(crate) use errand::Errand;
pub(crate) use functions::{Bits, Blocks, Captured, Contents, Functions};
pub(crate) use indexer::IndexerCase;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) use job::view_parts;
pub(crate) use job::{Job, Operation};
pub(crate) use lists::{Entries, Lists};
pub(crate) use memory::{Poison, Region};
pub(crate) use merge::MergeCase;
pub(crate) use outcome::Outcome;
pub(crate) use placement::{Axis, Placement, Placements};
pub(crate) use role::Role;
pub(crate) use scales::{Factors, Scale};
pub(crate) use scores::{Bias, Hidden, Mask, Scores, Slopes};
pub(crate) use sequences::{Geometry, Keys, Lengths, Sequences};

pub(crate) type Verdict<T = ()> = Result<T, libtest_mimic::Failed>;

pub(crate) struct Settings {
    pub full: bool,
    pub seed: u64,
    /// Which of so many processes this is, that share each test's random cases.
    pub shard: (u32, u32),
}

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    full: heedful_testing::is_full(),
    seed: env::var("HEEDFUL_SEED").map_or(1, |seed| seed.parse().expect("HEEDFUL_SEED must be a whole number")),
    shard: env::var("HEEDFUL_SHARD").map_or((0, 1), |text| {
        let numbers = text.split_once('/').and_then(|(nth, count)| nth.parse().ok().zip(count.parse().ok()));
        numbers.filter(|(nth, count)| nth < count).expect("HEEDFUL_SHARD must be I/N, with I from 0 to N - 1")
    }),
});
