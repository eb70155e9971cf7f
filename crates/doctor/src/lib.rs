//! Says why an attention kernel is wrong, from its inputs and outputs alone.
//!
//! [`examine`] probes a live [`Kernel`], and [`diagnose`] explains one saved result. Both give a [`Report`].
//!
//! # Architecture
//! - A [`Call`] is one invocation in the doctor's own terms. `expected` says what it should give, and `patient` lays it
//!   out in memory as the kernel's [`Contract`] asks. [`wire`] carries that to another program.
//! - Each of the `checks` is a controlled experiment: two inputs that differ in one respect, of which one passes.
//!   It names a fault only from its signature, and measures the cause where it can.
//! - `exam` remembers what the checks have found. A fault is then undone on the way in or out, allowed for, or steered
//!   clear of, so that later checks find other faults and not the same one again.
//! - `saved` fits models of faults to a result. It also gets whatever failure no check recognises.

#![forbid(unsafe_code)]

mod call;
mod checks;
mod contract;
mod crop;
mod exam;
mod example;
mod expected;
mod formula;
mod kernel;
mod kind;
mod memory;
mod parallel;
mod patient;
mod report;
mod saved;
mod tensor;
pub mod wire;
mod words;

pub use call::{Call, Output, Shape};
pub use contract::{Contract, Order};
pub use exam::{Plan, examine, replay};
pub use example::Example;
pub use expected::reference;
pub use kernel::{Answer, Buffer, Cell, Failure, Feature, Greeting, Kernel, Request, Strided};
pub use kind::Kind;
pub use memory::Memory;
pub use report::{Finding, Report, Reproducer, Verdict};
pub use saved::{Product, Saved, diagnose};
pub use tensor::Tensor;

/// Why there is no report.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel's program did not get as far as saying what it takes.
    #[error("cannot start {kernel}: {reason}")]
    Start {
        /// Its name.
        kernel: String,
        /// What happened instead.
        reason: String,
    },

    /// Something other than the kernel failed, or the user interrupted.
    #[error("the examination stopped: {0}")]
    Stopped(String),
}
