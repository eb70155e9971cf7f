//! Every kernel compiles cleanly: with `ptxas`, which needs no GPU, and with the driver where there is one.

use std::process::Command;

use heedful_cuda::hopper::Forward;
use heedful_cuda::{Gpu, StageKernel, Variant};
use libtest_mimic::{Arguments, Failed, Trial};

/// What a block may have on Hopper.
const SHARED_BYTES: u32 = 227 << 10;

fn main() {
    // SAFETY: there is no other thread yet. A kernel from the driver's cache would come with no log.
    unsafe { std::env::set_var("CUDA_CACHE_DISABLE", "1") };
    let ptxas = std::env::var_os("PTXAS").unwrap_or("ptxas".into());
    let no_ptxas = Command::new(&ptxas).arg("--version").output().is_err();
    if no_ptxas {
        println!("the ptxas tests are skipped: it is not on PATH, and the variable PTXAS does not name it");
    }
    let gpu = Gpu::open(0).inspect_err(|error| println!("the driver tests are skipped: {error}")).ok();

    let mut trials = Vec::new();
    let plain = StageKernel::all().map(Variant::Stage).chain([Variant::Copy]);
    for variant in Forward::all().map(Variant::HopperForward).chain(plain) {
        let (ptxas, gpu, no_gpu) = (ptxas.clone(), gpu.clone(), gpu.is_none());
        let assemble = move || {
            let module = variant.module();
            assert!(module.shared_bytes <= SHARED_BYTES, "it needs {} bytes of shared memory", module.shared_bytes);
            let folder = tempfile::tempdir()?;
            std::fs::write(folder.path().join("kernel.ptx"), module.text)?;
            let output =
                Command::new(ptxas).args(["-v", "-arch=sm_90a", "kernel.ptx"]).current_dir(&folder).output()?;
            judge(&String::from_utf8_lossy(&output.stderr))
        };
        let load = move || judge(&gpu.ok_or("there is no GPU")?.function(variant)?.log);
        trials.push(Trial::test(format!("ptxas::{variant}"), assemble).with_ignored_flag(no_ptxas));
        trials.push(Trial::test(format!("driver::{variant}"), load).with_ignored_flag(no_gpu));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

/// C7508 says that `setmaxnreg` was ignored; C7510 to C7519, that products were serialised or fenced.
fn judge(log: &str) -> Result<(), Failed> {
    let no_spills = log.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
    let complains = ["(C75", "warning", "error", "fatal"].iter().any(|word| log.contains(word));
    if no_spills && !complains { Ok(()) } else { Err(format!("the compiler said:\n{log}").into()) }
}
