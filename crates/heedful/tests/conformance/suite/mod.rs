//! The tests. Each is a function of a [`Subject`], and knows nothing else about the device.

use crate::rig::Verdict;
use crate::subjects::Subject;

#[derive(Clone, Copy)]
pub(crate) struct Test {
    pub group: &'static str,
    pub name: &'static str,
    pub run: fn(&dyn Subject) -> Verdict,
    pub needs_full: bool,
}

/// Lists a module's tests as `TESTS`. One that is left out is dead code, which the compiler reports.
macro_rules! tests {
    ($group:literal: $($name:ident),+ $(; full: $($full:ident),+)? $(,)?) => {
        pub(super) const TESTS: &[super::Test] = &[
            $(super::Test { group: $group, name: stringify!($name), run: $name, needs_full: false },)+
            $($(super::Test { group: $group, name: stringify!($full), run: $full, needs_full: true },)+)?
        ];
    };
}

mod contract;
mod large;
mod random;
mod reported;
mod strategies;

pub(crate) fn tests() -> impl Iterator<Item = Test> {
    [reported::TESTS, random::TESTS, large::TESTS, contract::TESTS].into_iter().flatten().copied()
}

fn dtypes(subject: &dyn Subject) -> impl Iterator<Item = heedful::DType> + Clone + use<> {
    subject.limits().dtypes.iter().copied()
}
