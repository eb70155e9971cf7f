//! Why a call was refused.

use crate::{Finding, Kind, Severity, source_name};

/// The result of a call on the emulator.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A call that was refused. What goes wrong inside a kernel is a [`Finding`] instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No architecture has this name.
    #[error("`{0}` is not an architecture that can be emulated; use sm_80, sm_90a or sm_100a")]
    UnknownArch(String),
    /// The PTX is malformed, or uses what is not modelled. There is at least one finding.
    #[error("{}", summarise(.0))]
    Module(Vec<Finding>),
    /// The device's memory is used up.
    #[error("cannot allocate {requested} bytes, as only {available} are free; free some or ask for less")]
    OutOfMemory {
        /// The size that was asked for.
        requested: u64,
        /// What is left.
        available: u64,
    },
    /// The host touched bytes outside any live allocation.
    #[error(
        "the host {action} {bytes} bytes at {address:#x}, {place}; give a device pointer, and keep within its allocation"
    )]
    OutOfBounds {
        /// "reads" or "writes".
        action: &'static str,
        /// The first byte.
        address: u64,
        /// How many.
        bytes: u64,
        /// Where that is, in words.
        place: String,
    },
    /// What was freed is not the start of a live allocation.
    #[error("cannot free {address:#x}, {place}; pass an address that an allocation returned, once")]
    InvalidFree {
        /// What was passed.
        address: u64,
        /// Where that is, in words.
        place: String,
    },
    /// The driver would refuse this launch.
    #[error("cannot launch `{}`: {reason}", source_name(kernel))]
    InvalidLaunch {
        /// The kernel's name.
        kernel: String,
        /// What was given and what was expected.
        reason: String,
    },
    /// The driver would refuse to encode this tensor map.
    #[error("invalid tensor map: {0}")]
    InvalidTensorMap(String),
}

fn summarise(findings: &[Finding]) -> String {
    let placed = |finding: &Finding| match finding.sites.first() {
        Some(site) => format!("{}:{}:{}: {}", site.ptx.module, site.ptx.line, site.ptx.column, finding.message),
        None => finding.message.clone(),
    };
    findings.iter().map(placed).collect::<Vec<_>>().join("; ")
}

impl Error {
    /// The same as findings, for a report on the program that made the call.
    pub fn into_findings(self) -> Vec<Finding> {
        let message = self.to_string();
        let (kind, kernel) = match self {
            Self::Module(findings) => return findings,
            Self::OutOfBounds { .. } => (Kind::OutOfBounds, None),
            Self::OutOfMemory { .. } => (Kind::Unsupported, None),
            Self::InvalidLaunch { kernel, .. } => (Kind::InvalidCall, Some(kernel)),
            _ => (Kind::InvalidCall, None),
        };
        vec![Finding { kernel, ..Finding::new(kind, Severity::Error, message) }]
    }
}
