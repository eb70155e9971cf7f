//! The CPU, once for each instruction set.

use std::sync::Arc;

use heedful::{Progress, Result};
use heedful_cpu::{Cpu, Isa};

use super::{Candidate, Limits, Subject};
use crate::rig::Call;

pub(super) fn candidates() -> Vec<Candidate> {
    let candidate = |isa: Isa| {
        let name = format!("cpu-{isa:?}").to_lowercase();
        let subject = Cpu::new().with_isa(isa).map(|cpu| Arc::new(cpu) as _);
        Candidate { name, subject, runs: |_| true }
    };
    Isa::ALL.into_iter().map(candidate).collect()
}

impl Subject for Cpu {
    fn limits(&self) -> Limits {
        Limits::ALL
    }

    fn forward(&self, call: &mut Call) -> Result<()> {
        let cpu = self.clone().with_threads(call.case.threads.try_into().expect("a case has at least one thread"));
        call.on_host(|attention, out, lse| cpu.forward(attention, out, lse, Progress::NONE))
    }
}
