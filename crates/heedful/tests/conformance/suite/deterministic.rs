//! What the option `deterministic` promises.

use heedful::Options;
use itertools::iproduct;

use super::sequences::KINDS;
use super::{usual, with_every_option};
use crate::rig::{Bias, Case, Hidden, Keys, Mask, Pass, Role, Sequences, TestCall, Verdict, noise};
use crate::subjects::Subject;

tests!("deterministic":
    same_gradients_again, same_dbias_and_dsinks_again, a_result_ignores_the_batch, a_result_ignores_other_sequences,
    gradients_ignore_the_batch, gradients_ignore_other_sequences
);

fn cases(subject: &dyn Subject) -> impl Iterator<Item = Case> + Clone + use<> {
    usual(subject).map(|case| Case { threads: 7, ..case }.options(Options::new().deterministic(true)))
}

fn repeats(subject: &dyn Subject, case: Case) -> Verdict {
    let first = case.call().sampled().run(subject)?;
    let mut lends = [true, false, false].into_iter().take(if subject.limits().emulated { 1 } else { 3 });
    lends.try_for_each(|lends_workspace| {
        Case { lends_workspace, ..case }.call().run_unjudged(subject)?.same_bits(&first)
    })
}

/// Several tiles of keys add to each row of dq, and several heads to each of dk and dv.
fn same_gradients_again(subject: &dyn Subject) -> Verdict {
    cases(subject).try_for_each(|case| repeats(subject, case.lengths(130, 400).groups(1, 3).pass(Pass::Both)))
}

/// Here many sequences, heads and rows add to one element.
fn same_dbias_and_dsinks_again(subject: &dyn Subject) -> Verdict {
    let broadcasts = [[true, true, false, false], [true, false, true, false], [true; 4]];
    for (broadcast, case) in broadcasts.into_iter().zip(cases(subject).cycle()) {
        let case = with_every_option(Case { dlse: true, ..case }.lengths(70, 140).heads(3, 1, 2).backward());
        repeats(subject, case.bias(Bias { mask: Mask { broadcast, hidden: Hidden::Nothing }, ..Bias::NOISE }))?;
    }
    Ok(())
}

/// Every sequence holds the same tokens, as far as it reaches.
fn alike(case: Case) -> TestCall {
    let roles = Role::INPUTS.into_iter().chain((case.pass != Pass::Forward).then_some(Role::DOut));
    roles.fold(case.call(), |call, role| call.fill(role, |[_, at, head, c]| noise(case.seed, role, [0, at, head, c])))
}

/// Alone, a sequence leaves most of a device idle, which invites smaller tiles and more splits.
fn ignores_the_batch(subject: &dyn Subject, pass: Pass, shapes: [(usize, usize); 2]) -> Verdict {
    let batch = if subject.limits().emulated { 3 } else { 20 };
    for ((q_len, kv_len), case) in shapes.into_iter().zip(cases(subject)) {
        let case = case.lengths(q_len, kv_len).groups(1, 2).causal().pass(pass);
        let alone = alike(case).sampled().run(subject)?;
        alike(Case { batch, ..case }).run_unjudged(subject)?.same_sequence(batch - 1, &alone, 0)?;
    }
    Ok(())
}

/// Its neighbours move it within tiles, and change the lengths of the tensors and of the page table.
fn ignores_other_sequences(subject: &dyn Subject, pass: Pass, shapes: [(usize, usize); 2]) -> Verdict {
    for ((keys, own), case) in iproduct!(KINDS, shapes).zip(cases(subject).cycle()) {
        let among = |list: &[_]| case.groups(1, 2).causal().pass(pass).sequences(Sequences::new(keys, list).packed());
        let alone = alike(among(&[own])).sampled().run(subject)?;
        let longer = (1, if keys == Keys::Packed { 50 } else { own.1 + 700 });
        alike(among(&[(75, 37), own, longer])).run_unjudged(subject)?.same_sequence(1, &alone, 0)?;
    }
    Ok(())
}

fn a_result_ignores_the_batch(subject: &dyn Subject) -> Verdict {
    ignores_the_batch(subject, Pass::Forward, [(1, 2100), (100, 300)])
}

fn a_result_ignores_other_sequences(subject: &dyn Subject) -> Verdict {
    ignores_other_sequences(subject, Pass::Forward, [(1, 2100), (100, 300)])
}

fn gradients_ignore_the_batch(subject: &dyn Subject) -> Verdict {
    ignores_the_batch(subject, Pass::Both, [(100, 300), (2, 700)])
}

fn gradients_ignore_other_sequences(subject: &dyn Subject) -> Verdict {
    ignores_other_sequences(subject, Pass::Backward, [(100, 300), (2, 700)])
}
