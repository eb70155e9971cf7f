//! Breaks each wait, arrival, fence and descriptor field of the Hopper and Blackwell kernels in turn, and expects the
//! emulator to notice. This tests its checks, and also that the kernels have no synchronisation that they do not need.
//!
//! By default a sample runs; `HEEDFUL_FULL=1` runs them all.

mod eight_bit;
mod gradients;
mod harmless;
mod indexer;
mod latent;
mod mutation;
mod pass;

use std::iter::successors;

use heedful_testing::{Sample, is_full};
use libtest_mimic::{Arguments, Trial};

use crate::eight_bit::EightBit;
use crate::gradients::Gradient;
use crate::indexer::Indexing;
use crate::latent::Latent;
use crate::mutation::mutants;
use crate::pass::{Outcome, Pass};

/// One in this many runs by default.
const SAMPLE: usize = 23;
/// Likewise, of the wide and the sparse backward kernels, whose calls are slow.
const SLOW_SAMPLE: usize = 83;

fn main() {
    let (arguments, sample) = (Arguments::from_args(), Sample::one_in(SAMPLE));
    let slow_sample = Sample::one_in(SLOW_SAMPLE);
    if !is_full() && !arguments.list {
        eprintln!("the mutants: {sample}");
        eprintln!("those of the wide and the sparse backward kernels: {slow_sample}");
    }
    let trials =
        [Pass::Forward, Pass::Backward, Pass::Decode, Pass::Blackwell, Pass::MaskedForward, Pass::MaskedBackward]
            .into_iter()
            .chain([Pass::Widening, Pass::WideningDecode, Pass::Paired, Pass::Multicast])
            .chain(EightBit::ALL.map(Pass::EightBit))
            .chain(Latent::ALL.map(Pass::Latent))
            .chain(Indexing::ALL.map(Pass::Indexer))
            .chain(Gradient::ALL.map(Pass::Gradient))
            .flat_map(|pass| trials(pass, if matches!(pass, Pass::Gradient(_)) { slow_sample } else { sample }))
            .collect();
    libtest_mimic::run(&arguments, trials).exit();
}

fn trials(pass: Pass, sample: Sample) -> Vec<Trial> {
    let ptx = pass.variant().module().text;
    let mut all = mutants(&ptx);
    // One function prints every product's descriptors, and Hopper's forward kernel has each step of it broken.
    all.retain(|mutant| pass == Pass::Forward || !mutant.is_descriptor || mutant.occurrence <= 2);
    // Only the lines of Rust that plainer kernels lack.
    for plain in successors(Some(pass), |pass| Some(pass.plain()).filter(|plain| plain != pass)).skip(1) {
        let plain = mutants(&plain.variant().module().text);
        all.retain(|mutant| !mutant.is_descriptor && plain.iter().all(|other| other.statement != mutant.statement));
    }

    let stale = harmless::unmatched(pass, &all);
    let mut trials = vec![
        Trial::test(format!("{pass:?}: every listed survivor exists"), move || {
            if stale.is_empty() { Ok(()) } else { Err(stale.join("\n").into()) }
        }),
        Trial::test(format!("{pass:?}: the kernel itself is clean"), move || match pass.run(None)? {
            Outcome::Right => Ok(()),
            Outcome::WrongNumbers => Err("its numbers are wrong".into()),
            Outcome::Finding(finding) => Err(finding.into()),
        }),
    ];
    for (index, mutant) in all.into_iter().enumerate() {
        let (name, image) = (format!("{pass:?}: {}", mutant.name), mutant.apply(&ptx));
        let judge = move || match (pass.run(Some(&image))?, harmless::rule(pass, &mutant)) {
            (Outcome::Right, Some(_)) | (Outcome::Finding(_), None) => Ok(()),
            (Outcome::WrongNumbers, None) if mutant.is_descriptor => Ok(()),
            (Outcome::Right, None) => Err("it survives, and is not listed as harmless".into()),
            (Outcome::WrongNumbers, _) => Err("its numbers are wrong, but there is no finding".into()),
            (Outcome::Finding(finding), Some(rule)) => {
                Err(format!("it is listed as harmless ({rule}), but {finding}").into())
            }
        };
        trials.push(Trial::test(name, judge).with_ignored_flag(!sample.has(index)));
    }
    trials
}
