//! A kernel on an emulator, which sees the races and bad accesses behind its results, and is too slow for every probe.

mod budget;
mod sightings;

use std::fmt;
use std::time::Duration;

pub(crate) use self::budget::{Budget, Probes, Ration};
pub(crate) use self::sightings::{Sightings, may_come_of_a_race};
use crate::Kind;
use crate::words::list;

/// What an emulator saw of one call.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// How many kernels ran.
    pub launches: usize,
    /// How long those took.
    pub time: Duration,
    /// The faults in them.
    pub incidents: Vec<Incident>,
    /// Sentences for the report. One that comes again is shown once.
    pub remarks: Vec<String>,
    /// Whether the call needs something that is not modelled, and so was refused.
    pub is_unsupported: bool,
}

/// A fault that an emulator has seen.
#[derive(Clone, Debug)]
pub struct Incident {
    /// The same wherever this fault comes again.
    pub id: usize,
    /// The nearest of the doctor's kinds.
    pub kind: Kind,
    /// What happened.
    pub message: String,
    /// Each `FILE:LINE` that has a part in it. A call of the host's has none.
    pub lines: Vec<String>,
    /// All of it as a compiler would print it, with no control characters but line ends.
    pub excerpt: String,
    /// All of it for programs.
    pub json: serde_json::Value,
}

impl fmt::Display for Incident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.message)?;
        if self.lines.is_empty() { Ok(()) } else { write!(f, ", at {}", list(&self.lines)) }
    }
}
