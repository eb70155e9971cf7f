//! The tests. Each is a function of a [`Subject`], and knows nothing else about the device.

use std::cell::Cell;
use std::{panic, thread};

use heedful::DType;

use crate::rig::{Bias, Case, Hidden, Mask, Slopes, Verdict};
use crate::subjects::Subject;

#[derive(Clone, Copy)]
pub(crate) struct Test {
    pub group: &'static str,
    pub name: &'static str,
    body: fn(&dyn Subject) -> Verdict,
    pub needs_full: bool,
}

/// Unoptimised, proptest's nested trees of values take more than the 2 MiB that a thread has by default.
const STACK_BYTES: usize = 16 << 20;

thread_local! {
    /// The group and the name of the test, which seed its random cases.
    static RUNNING: Cell<(&'static str, &'static str)> = const { Cell::new(("", "")) };
}

impl Test {
    pub(crate) fn run(&self, subject: &dyn Subject) -> Verdict {
        let run = || {
            RUNNING.set((self.group, self.name));
            (self.body)(subject)
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run)?;
            thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }
}

/// Lists a module's tests as `TESTS`. One that is left out is dead code, which the compiler reports.
macro_rules! tests {
    ($group:literal: $($name:ident),* $(; full: $($full:ident),+)?) => {
        pub(in crate::suite) const TESTS: &[crate::suite::Test] = &[
            $(crate::suite::Test { group: $group, name: stringify!($name), body: $name, needs_full: false },)*
            $($(crate::suite::Test { group: $group, name: stringify!($full), body: $full, needs_full: true },)+)?
        ];
    };
}

mod append;
mod backward;
mod contract;
mod decode;
mod deterministic;
mod eight_bit;
mod far;
mod fp8;
mod functions;
mod indexer;
mod invariance;
mod large;
mod large_scores;
mod merge;
mod precision;
mod probes;
mod property;
mod quantise;
mod random;
mod reported;
mod scores;
mod sequences;
mod sparse;
mod strategies;
mod tables;
mod wide;

pub(crate) fn tests() -> impl Iterator<Item = Test> {
    let groups = [
        reported::plain::TESTS,
        reported::extended::TESTS,
        random::TESTS,
        large::TESTS,
        contract::TESTS,
        sequences::TESTS,
        decode::TESTS,
        scores::TESTS,
        wide::TESTS,
        backward::TESTS,
        large_scores::TESTS,
        deterministic::TESTS,
        invariance::TESTS,
        tables::TESTS,
        append::TESTS,
        merge::TESTS,
        far::TESTS,
        functions::written::TESTS,
        functions::nodes::TESTS,
        functions::blocks::TESTS,
        functions::hidden::TESTS,
        functions::combined::TESTS,
        functions::random::TESTS,
        fp8::TESTS,
        quantise::TESTS,
        precision::TESTS,
        sparse::TESTS,
        indexer::TESTS,
        eight_bit::TESTS,
    ];
    groups.into_iter().flatten().copied()
}

fn dtypes(subject: &dyn Subject) -> impl Iterator<Item = DType> + Clone + use<> {
    subject.limits().dtypes.iter().copied()
}

/// An empty case for each dtype, each at a width of its own. A GPU compiles a kernel for each dtype, width and
/// combination of options, so the tests of options keep to these.
fn usual(subject: &dyn Subject) -> impl Iterator<Item = Case> + Clone + use<> {
    dtypes(subject).map(|dtype| Case::new(dtype, 0, 0).width(usual_width(dtype)))
}

fn usual_width(dtype: DType) -> usize {
    match dtype {
        DType::BF16 => 64,
        DType::F16 => 128,
        _ => 72,
    }
}

/// Soft cap, ALiBi, bias, mask, dropout and sinks at once, which is one more kernel.
fn with_every_option(case: Case) -> Case {
    let case = case.with(|options| options.softcap(4.0).dropout(0.2, case.seed)).alibi(Slopes::BySequenceAndHead);
    case.bias(Bias::NOISE).mask(Mask::new(Hidden::Scattered(0.2))).sinks(1.0)
}
