//! Says why an attention kernel is wrong, from its inputs and outputs alone.
//!
//! [`examine`] probes a live [`Kernel`], and [`diagnose`] explains one saved result. Both give a [`Report`].
//!
//! # Architecture
//! - A check makes tensors to a `ProbeShape`. With core's `Options` they are an [`AttentionCall`]. `expected` says what
//!   that should give, and `patient` lays it out as the kernel's [`Contract`] asks. [`wire`] carries it to another
//!   program.
//! - Pages, varlen, indices and FP8 are forms of a call, in its [`Memory`]. Only `patient` knows them: for the checks,
//!   the reference and the reproducers, every call is a dense batch with a mask.
//! - Each of the `checks` is a controlled experiment: two inputs that differ in one respect, of which one passes.
//!   It names a fault only from its signature, and measures the cause where it can.
//!   What none recognises goes to `checks::explanation`, which experiments on the very call that is wrong.
//! - `exam` remembers what the checks have found. A fault is then undone on the way in or out, allowed for, or steered
//!   clear of, so that later checks find other faults and not the same one again. It also takes each setting of a wrong call
//!   away in turn, to see which the fault needs.
//! - `saved` fits models of faults to a result. It also gets whatever failure no check recognises.
//! - `emulation` chooses the probes that an emulator has time for, and joins what that saw to the findings.
//!
//! Imports go one way: [`examine`] runs `checks`, which work on `exam`, which uses `saved` and `patient`.
//!
//! # Adding an option
//! A field of core's `Options` is in every call and [`Request`] already. Give it a [`Feature`], and a line each in
//! `AttentionCall::needs`, in the call's `Display` and in the wire's `line`. `AttentionCall::head` hands it to the
//! reference. Then give it a factor in `checks::crossing`, and a check if its faults have a signature.

#![forbid(unsafe_code)]

mod band;
mod call;
mod checks;
mod contract;
mod crop;
mod emulation;
mod error;
mod exam;
mod examine;
mod example;
mod expected;
mod feature;
mod formula;
mod fp8;
mod kernel;
mod kind;
mod memory;
mod order;
mod parallel;
mod patient;
mod replay;
mod report;
mod saved;
mod settings;
mod shape;
mod tensor;
pub mod wire;
mod words;

pub use call::{AttentionCall, Output};
pub use contract::Contract;
pub use emulation::{Incident, Trace};
pub use error::Error;
pub use examine::examine;
pub use example::Example;
pub use expected::reference;
pub use feature::Feature;
pub use fp8::Grain;
pub use kernel::{Answer, Buffer, Failure, Greeting, Kernel, Request, Strided};
pub use kind::Kind;
pub use memory::Memory;
pub use order::Order;
pub use replay::replay;
pub use report::{Finding, Report, Reproducer, Verdict};
pub use saved::{Product, Saved, Sequences, diagnose};
pub use settings::ExamSettings;
use shape::ProbeShape;
pub use shape::UserShape;
pub use tensor::Tensor;
