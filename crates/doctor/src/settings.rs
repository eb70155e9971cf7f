//! What the user has said of a live kernel.

use std::time::Duration;

use heedful_core::{Anchor, DType, Options};

use crate::{Contract, Grain, UserShape};

/// How to call the kernel, and what to hold it to.
#[derive(Clone, Debug, Default)]
pub struct ExamSettings {
    /// The conventions to hold it to.
    pub contract: Contract,
    /// What to pass. By default it is the first of f32, bf16 and f16 that the kernel takes.
    pub dtype: Option<DType>,
    /// For a kernel on an emulator: the time to keep within, by leaving out the costliest probes. The verdict is then
    /// at best inconclusive. [`Duration::MAX`] is no limit.
    pub budget: Option<Duration>,
    /// Whether every call has FP8 tensors.
    pub fp8: bool,
    /// What has an FP8 scale of its own. By default that is found out.
    pub fp8_scales: Option<Grain>,
    /// Shapes to try beside the doctor's own.
    pub shapes: Vec<UserShape>,
    /// Options to try likewise. One that the kernel has no parameter for is taken to be built into it.
    pub options: Options,
    /// Whether a causal mask that the kernel always applies is a fault.
    pub is_never_causal: bool,
    /// The anchor, if it is not the contract's.
    pub anchor: Option<Anchor>,
}
