//! Every kernel compiles cleanly: with `ptxas`, which needs no GPU, and with the driver where there is one.

use std::process::Command;

use heedful_cuda::{
    AppendKernel, BackwardKernel, Family, ForwardKernel, Gpu, IndexerKernel, MergeKernel, PartsKernel, SparseBackward,
    TopKKernel, UnfusedKernel, Variant, ampere,
};
use heedful_ptx::Target;
use heedful_ptx::instruction::{Float, Half};
use heedful_testing::{Sample, is_full};
use itertools::Itertools;
use libtest_mimic::{Arguments, Failed, Trial};

/// What a CTA may have on Hopper and Blackwell.
const SHARED_BYTES: u32 = 227 << 10;

/// Ampere's attention kernels take all 255 registers, and the assembler then keeps a few addresses on the stack. At a
/// width of 128 that is 14% faster than the largest tiling with none. No other kernel may spill at all.
const AMPERE_STACK_BYTES: u32 = 64;

/// A prime, so that the sample meets every option.
const SAMPLE: usize = 7;
/// Likewise, for the many and slow kernels that [`is_rare`] names.
const RARE_SAMPLE: usize = 61;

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
    let (arguments, sample) = (Arguments::from_args(), Sample::one_in(SAMPLE));
    let rare_sample = Sample::one_in(RARE_SAMPLE);
    if !is_full() && !arguments.list {
        eprintln!("the kernels with options: {sample}");
        eprintln!("the general ones for indices, records, the indexer and wide gradients: {rare_sample}");
    }
    for (index, (variant, is_common)) in variants().enumerate() {
        let is_skipped = !is_common && !if is_rare(variant) { rare_sample } else { sample }.has(index);
        let gpu = gpu.clone().filter(|gpu| variant.family().runs_on(gpu.card().compute_capability));
        let (ptxas, no_gpu) = (ptxas.clone(), gpu.is_none());
        let assemble = move || {
            let module = variant.module();
            let room = if module.target == Target::Sm80 { ampere::SHARED_BYTES } else { SHARED_BYTES };
            assert!(module.shared_bytes <= room, "it needs {} bytes of shared memory", module.shared_bytes);
            let folder = tempfile::tempdir()?;
            std::fs::write(folder.path().join("kernel.ptx"), module.text)?;
            let output = Command::new(ptxas)
                .args(["-v", &format!("-arch={}", module.target), "kernel.ptx"])
                .current_dir(&folder)
                .output()?;
            judge(&String::from_utf8_lossy(&output.stderr), variant)
        };
        let load =
            move || judge(&gpu.ok_or("there is no GPU that has its instructions")?.function(variant)?.log, variant);
        trials.push(Trial::test(format!("ptxas::{variant}"), assemble).with_ignored_flag(no_ptxas || is_skipped));
        trials.push(Trial::test(format!("driver::{variant}"), load).with_ignored_flag(no_gpu || is_skipped));
    }
    libtest_mimic::run(&arguments, trials).exit();
}

/// Each kernel, and whether it has no options.
fn variants() -> impl Iterator<Item = (Variant, bool)> {
    let forward = ForwardKernel::samples().map(|kernel| (Variant::Forward(kernel), kernel.is_plain()));
    let preparations = ForwardKernel::samples().flat_map(|kernel| match kernel {
        ForwardKernel::EightBit(kernel) => kernel.preparations(),
        _ => Vec::new(),
    });
    let forward = forward.chain(preparations.map(|kernel| (Variant::Prepare(kernel), false)));
    let backward =
        BackwardKernel::samples().flat_map(|kernel| kernel.variants().map(move |variant| (variant, kernel.is_plain())));
    let floats = [Half::BF16.into(), Half::F16.into(), Float::Single];
    let small = [Variant::Copy, Variant::TidyStarts, Variant::RoundSums]
        .into_iter()
        .chain(floats.map(Variant::Combine))
        .chain(PartsKernel::all().map(Variant::CombineParts))
        .chain([false, true].map(|by_ctas| Variant::Sum { by_ctas }))
        .chain([1, 2, 4].map(|element_bytes| Variant::Summary { element_bytes }))
        .chain(Variant::mask_samples())
        .chain(AppendKernel::all().map(Variant::Append))
        .chain(TopKKernel::ALL.map(Variant::TopK))
        .chain(MergeKernel::all().map(Variant::Merge))
        .chain(UnfusedKernel::all().map(Variant::Unfused));
    forward
        .chain(backward)
        .chain(SparseBackward::samples())
        .chain(IndexerKernel::all().map(|kernel| (Variant::Indexer(kernel), false)))
        .chain(small.map(|variant| (variant, true)))
        .unique_by(|&(variant, _)| variant)
}

fn is_rare(variant: Variant) -> bool {
    match variant {
        Variant::Forward(ForwardKernel::Ampere(kernel)) => kernel.features.indices || kernel.features.record.is_some(),
        Variant::SparseBackward(_)
        | Variant::Indexer(_)
        | Variant::Backward(BackwardKernel::WideAmpere(_) | BackwardKernel::WideHopper(_)) => true,
        _ => false,
    }
}

/// C7508 says that `setmaxnreg` was ignored; C7510 to C7519, that products were serialised or fenced.
fn judge(log: &str, variant: Variant) -> Result<(), Failed> {
    let is_ampere =
        matches!(variant, Variant::Forward(ForwardKernel::Ampere(_)) | Variant::Backward(BackwardKernel::Ampere(_)));
    let is_ampere = is_ampere
        || matches!(variant, Variant::Backward(BackwardKernel::WideAmpere(_)))
        || matches!(variant, Variant::SparseBackward(_)) && variant.family() == Family::Ampere;
    let most = if is_ampere { AMPERE_STACK_BYTES } else { 0 };
    let stack =
        log.split_once(" bytes stack frame").and_then(|(before, _)| before.rsplit(' ').next()?.parse::<u32>().ok());
    let complains = ["(C75", "warning", "error", "fatal"].iter().any(|word| log.contains(word));
    if stack.is_some_and(|bytes| bytes <= most) && !complains {
        Ok(())
    } else {
        Err(format!("the compiler said:\n{log}").into())
    }
}
