//! Loads any text, and briefly runs what loads. Neither may panic, hang or take much memory.

#![no_main]

use std::num::NonZero;

use heedful_emu::{Arch, Device, Finding, Launch, Result};

fn findings(ptx: &str) -> Result<Vec<Finding>> {
    let mut device = Device::new(if ptx.contains("sm_100a") { Arch::Sm100a } else { Arch::Sm90a });
    (device.options.threads, device.options.patience) = (NonZero::<usize>::MIN, 1 << 10);
    let Some(kernel) = device.load("fuzz.ptx", ptx)?.kernels().last() else { return Ok(Vec::new()) };
    let pointer = device.memory.allocate(4096, "buffer")?.to_le_bytes();
    let parameters = pointer.into_iter().cycle().take(kernel.parameter_bytes()).collect();
    let launch = Launch { shared_bytes: 1024, ..Launch::new([1; 3], [128, 1, 1], parameters) };
    Ok(device.launch(&kernel, &launch)?.findings)
}

libfuzzer_sys::fuzz_target!(|ptx: &str| {
    for finding in findings(ptx).unwrap_or_else(|error| error.into_findings()) {
        finding.render(false);
    }
});
