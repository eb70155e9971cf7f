//! Breaks each wait, arrival, fence and descriptor field of the Hopper kernel in turn, and expects the emulator to
//! notice. This tests the emulator's checks, and also that the kernel has no synchronisation that it does not need.
//!
//! By default a fixed sample runs; `HEEDFUL_FULL=1` runs them all.

mod harmless;
mod mutation;

use heedful_core::check::check;
use heedful_core::{Attention, DType, Options, Progress, View, ViewMut, bf16};
use heedful_cuda::hopper::Forward;
use heedful_cuda::{Gpu, Staged, Variant};
use libtest_mimic::{Arguments, Failed, Trial};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::mutation::mutants;

/// Two panels wide, with queries both in registers and in a ring, and the output staged: it has every part.
const HEAD_DIM: usize = 128;

/// One in this many runs by default.
const SAMPLE: usize = 13;

enum Outcome {
    Right,
    WrongNumbers,
    Finding(String),
}

fn main() {
    let variant = Variant::HopperForward(Forward::new(DType::BF16, HEAD_DIM).unwrap());
    let ptx = variant.module().text;
    let all = mutants(&ptx);
    let full = std::env::var_os("HEEDFUL_FULL").is_some();
    if !full {
        println!("all but one mutant in {SAMPLE} are skipped: set HEEDFUL_FULL=1 to run them");
    }

    let stale = harmless::unmatched(&all);
    let mut trials = vec![
        Trial::test("every listed survivor exists", move || {
            if stale.is_empty() { Ok(()) } else { Err(stale.join("\n").into()) }
        }),
        Trial::test("the kernel itself is clean", move || match run(variant, None)? {
            Outcome::Right => Ok(()),
            Outcome::WrongNumbers => Err("its numbers are wrong".into()),
            Outcome::Finding(finding) => Err(finding.into()),
        }),
    ];
    for (index, mutant) in all.into_iter().enumerate() {
        let (name, image) = (mutant.name.clone(), mutant.apply(&ptx));
        let judge = move || match (run(variant, Some(&image))?, harmless::rule(&mutant)) {
            (Outcome::Right, Some(_)) | (Outcome::Finding(_), None) => Ok(()),
            (Outcome::WrongNumbers, None) if mutant.is_descriptor => Ok(()),
            (Outcome::Right, None) => Err("it survives, and is not listed as harmless".into()),
            (Outcome::WrongNumbers, _) => Err("its numbers are wrong, but there is no finding".into()),
            (Outcome::Finding(finding), Some(rule)) => {
                Err(format!("it is listed as harmless ({rule}), but {finding}").into())
            }
        };
        trials.push(Trial::test(name, judge).with_ignored_flag(!full && index % SAMPLE != 0));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

/// Every ring goes round, as each of the emulator's blocks takes five tiles: first of up to three blocks of keys, then
/// of one.
fn run(variant: Variant, image: Option<&[u8]>) -> Result<Outcome, Failed> {
    match run_on([1, 384, 5, HEAD_DIM], variant, image)? {
        Outcome::Right => run_on([1, 128, 15, HEAD_DIM], variant, image),
        exposed => Ok(exposed),
    }
}

fn run_on(shape: [usize; 4], variant: Variant, image: Option<&[u8]>) -> Result<Outcome, Failed> {
    let mut random = SmallRng::seed_from_u64(1);
    let mut tensor = |spread: f32| {
        let normal = |_| bf16::from_f32(spread * random.sample::<f32, _>(rand_distr::StandardNormal));
        (0..shape.iter().product()).map(normal).collect::<Vec<_>>()
    };
    // Scores spread so widely that later blocks move the softmax's base.
    let (q, k, v) = (tensor(4.0), tensor(1.0), tensor(1.0));
    let attention = Attention::new(
        View::new(&q, shape)?,
        View::new(&k, shape)?,
        View::new(&v, shape)?,
        Options::new().causal(true),
    )?;

    let gpu = Gpu::emulated("sm_90a")?;
    // SAFETY: the image ends in NUL, and the emulator runs any PTX safely.
    unsafe { gpu.function_from(variant, image) }?;
    let mut staged = Staged::new(&gpu, &attention)?;
    if let Err(finding) = staged.run(1) {
        return Ok(Outcome::Finding(finding.to_string()));
    }
    let mut out = vec![bf16::ZERO; q.len()];
    staged.read(ViewMut::new(&mut out, shape)?, None)?;
    let passed = check(&attention, View::new(&out, shape)?, None, Progress::NONE)?.passed();
    Ok(if passed { Outcome::Right } else { Outcome::WrongNumbers })
}
