//! The CPU, once for each instruction set.

use heedful::{DType, Device};
use heedful_cpu::{Cpu, Isa};

use super::{Candidate, Limits};

pub(super) fn candidates() -> Vec<Candidate> {
    let candidate = |isa: Isa| {
        let (name, cpu) = (format!("cpu-{isa:?}").to_lowercase(), Cpu::new().with_isa(isa).map(Device::from));
        let candidate = match isa {
            Isa::Amx | Isa::Avx512Bf16 => in_pairs(&name, cpu, Limits::ALL.full_draws),
            _ => Candidate::on_slices(&name, cpu, Limits::ALL),
        };
        // All share one interpreter of functions, and every processor but the oldest has one of these two.
        Candidate { samples_functions: !matches!(isa, Isa::Avx2 | Isa::Neon), ..candidate }
    };
    // Processors with AVX-512 mostly have the real thing, so the model is there for those with fewer lanes.
    let narrow = Cpu::new().with_isa(Isa::Avx2).unwrap_or_default();
    let modelled = Candidate {
        sample: 3,
        samples_functions: true,
        ..in_pairs("cpu-model", Ok(narrow.with_modelled_pairs().into()), 1)
    };
    Isa::ALL.into_iter().map(candidate).chain([modelled]).collect()
}

/// One whose only kernels of its own are the tiled ones, for bf16.
fn in_pairs(name: &str, cpu: heedful::Result<Device>, full_draws: u32) -> Candidate {
    let limits = Limits {
        dtypes: &[DType::BF16],
        borrowed_dtypes: &[DType::F16, DType::F32],
        full_draws,
        fp8: &[(DType::BF16, DType::E4M3), (DType::E4M3, DType::E4M3), (DType::BF16, DType::E5M2)],
        ..Limits::ALL
    };
    Candidate {
        runs: |test| !matches!(test.group, "append" | "quantise" | "merge" | "indexer" | "unfused" | "far"),
        ..Candidate::on_slices(name, cpu, limits)
    }
}
