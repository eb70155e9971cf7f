//! The CPU, once for each instruction set.

use heedful::Device;
use heedful_cpu::{Cpu, Isa};

use super::{Candidate, Limits};

pub(super) fn candidates() -> Vec<Candidate> {
    let candidate = |isa: Isa| {
        let name = format!("cpu-{isa:?}").to_lowercase();
        Candidate::on_slices(&name, Cpu::new().with_isa(isa).map(Device::from), Limits::ALL)
    };
    Isa::ALL.into_iter().map(candidate).collect()
}
