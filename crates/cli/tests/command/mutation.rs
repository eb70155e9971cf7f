//! Damaged files are computed or refused, and never crash the command.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;

use crate::formats::FIXTURES;
use crate::sandbox::Sandbox;

/// For each fixture. `HEEDFUL_MUTANTS` asks for a longer search.
const MUTANTS: usize = 100;

fn mutate(bytes: &mut Vec<u8>, random: &mut Xoshiro256PlusPlus) {
    let at = random.random_range(0..bytes.len());
    let end = bytes.len().min(at + random.random_range(1..=8));
    match random.random_range(0..8) {
        0 => bytes.truncate(at),
        1 => bytes[at..end].fill(0xff),
        2 => bytes[at..end].fill(0),
        3 => drop(bytes.drain(at..end)),
        4 => bytes[at] = random.random(),
        5 => bytes[at] ^= 1 << random.random_range(0..8),
        // Sizes, offsets and strides: a digit in a text header, or the operand of a pickle's small integer.
        6 => {
            if let Some(digit) = bytes[at..].iter_mut().find(|byte| byte.is_ascii_digit()) {
                *digit = random.random_range(b'0'..=b'9');
            }
        }
        _ => {
            if let Some(operand) = bytes[at..].iter_mut().skip_while(|byte| **byte != b'K').nth(1) {
                *operand = random.random_range(0..10);
            }
        }
    }
}

#[test]
fn no_mutant_causes_a_panic_a_hang_or_an_abort() {
    let mutants = std::env::var("HEEDFUL_MUTANTS").map_or(MUTANTS, |count| count.parse().unwrap());
    FIXTURES.par_iter().enumerate().for_each(|(seed, files)| {
        let (sandbox, mut random) = (Sandbox::new(), Xoshiro256PlusPlus::seed_from_u64(seed as u64));
        let victim = files.split(' ').next().unwrap();
        let (original, mut refused) = (sandbox.read(victim), 0);
        for mutant in 0..mutants {
            let mut bytes = original.clone();
            mutate(&mut bytes, &mut random);
            sandbox.write(victim, bytes);
            let mut command = sandbox.command(&format!("run {files} --device cpu --threads 1"));
            let output = command.timeout(std::time::Duration::from_secs(120)).output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            match (output.status.code(), message.lines().count()) {
                (Some(0), 0) => {}
                (Some(2), 1) => refused += 1,
                _ => panic!("mutant {mutant} of {victim} ended with {}: {message}", output.status),
            }
        }
        assert!(refused > 0 && refused < mutants, "{refused} of {mutants} mutants of {victim} were refused");
    });
}
