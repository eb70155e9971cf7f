//! What a device promises besides the right numbers.

use std::thread;

use heedful::{DType, Error, ErrorKind, Layout, Options};
use itertools::{Itertools, iproduct};

use super::dtypes;
use crate::rig::{Axis, Case, Placement, Role, TestCall, Verdict};
use crate::subjects::{Limits, Subject};

tests!("contract":
    same_bits_again, calls_from_two_threads, calls_at_once, nan_reaches_what_sees_it, nan_stays_in_its_head,
    wrong_output_is_refused, overlapping_output_is_refused, limits_are_exact
);

/// One call with many tiles, and one whose keys are worth splitting.
fn prefill_and_decode(dtype: DType) -> [Case; 2] {
    let prefill = Case::new(dtype, 520, 520).heads(1, 2, 3).options(Options::new().causal(true));
    [prefill, Case { threads: 7, ..Case::new(dtype, 2, 6000) }.heads(1, 1, 4)]
}

fn same_bits_again(subject: &dyn Subject) -> Verdict {
    for case in dtypes(subject).flat_map(prefill_and_decode) {
        let first = case.call().sampled().run(subject)?;
        for lends_workspace in [false, true, false] {
            Case { lends_workspace, ..case }.call().run_unjudged(subject)?.same_bits(&first)?;
        }
    }
    Ok(())
}

fn calls_from_two_threads(subject: &dyn Subject) -> Verdict {
    let repeat = |seed: u64| -> Verdict {
        for case in prefill_and_decode(DType::BF16).map(|case| Case { seed: case.seed ^ seed, ..case }) {
            let first = case.call().sampled().run(subject)?;
            (0..4).try_for_each(|_| case.call().run_unjudged(subject)?.same_bits(&first))?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| repeat(1));
        repeat(0).and(other.join().expect("the second thread panicked"))
    })
}

/// Calls that share a kernel must share no counter or workspace. On a GPU, each queue is a stream. Every repeat has
/// memory of its own, or the earlier ones would fill in the tiles that it skips.
fn calls_at_once(subject: &dyn Subject) -> Verdict {
    const REPEATS: usize = 4;
    let many_tiles = Case::new(DType::BF16, 200, 200).heads(5, 16, 1).width(16).options(Options::new().causal(true));
    for case in prefill_and_decode(DType::BF16).into_iter().chain([many_tiles]) {
        let cases = [case, Case { seed: case.seed ^ 1, kv_len: case.kv_len + 50, ..case }];
        let alone = cases.iter().map(|case| case.call().sampled().run(subject)).collect::<Verdict<Vec<_>>>()?;
        let together =
            TestCall::run_together(cases.map(|case| [case; REPEATS].map(Case::call).into()).into(), subject)?;
        together.iter().enumerate().try_for_each(|(nth, outcome)| outcome.same_bits(&alone[nth / REPEATS]))?;
    }
    Ok(())
}

/// With no mask, the reference says exactly which elements are NaN.
fn nan_reaches_what_sees_it(subject: &dyn Subject) -> Verdict {
    let cases = iproduct!([(1, 1), (20, 140), (2, 1500)], Role::INPUTS, [false, true]).zip(dtypes(subject).cycle());
    for (((q_len, kv_len), role, last), dtype) in cases {
        let case = Case::new(dtype, q_len, kv_len).heads(2, 2, 2);
        let position = if last { case.shape(role)[1] - 1 } else { 0 };
        case.call().set(role, [1, position, 0, 5], f32::NAN).run(subject)?;
    }
    Ok(())
}

/// Under a mask, a NaN may also reach rows of its own sequence and KV head from which it is hidden.
fn nan_stays_in_its_head(subject: &dyn Subject) -> Verdict {
    let placements = [Placement::Dense, Placement::HeadsFirst, Placement::Offset(1)];
    for (placement, (q_len, width), dtype) in iproduct!(placements, [(70, 64), (3, 40)], dtypes(subject)) {
        let case = Case::new(dtype, q_len, 70).width(width).heads(3, 3, 2).options(Options::new().causal(true));
        let case = case.place(&Role::PLAIN, placement);
        let clean = case.call().sampled().run(subject)?;
        // In memory, the first and last rows and channels of a head border on other heads and sequences.
        for (role, (key, channel)) in iproduct!([Role::K, Role::V], [(0, 0), (69, width - 1)]) {
            let outcome = case.call().set(role, [1, key, 1, channel], f32::NAN).run_unjudged(subject)?;
            let claim = format!("the NaN in {role:?}[1, {key}, 1, {channel}] where it is seen, and in no other head");
            outcome.each_row(&claim, |at @ [batch, query, head]| match (batch, head / case.group) {
                (1, 1) => query + case.kv_len - q_len < key || outcome.row(at)[channel].is_nan(),
                _ => outcome.same_row(&clean, at),
            })?;
        }
    }
    Ok(())
}

fn small() -> Case {
    Case::new(DType::BF16, 8, 8).heads(2, 2, 1)
}

fn wrong_output_is_refused(subject: &dyn Subject) -> Verdict {
    let with_output = |dtype, shape| -> Verdict<TestCall> {
        let mut call = small().call();
        call.job.tensors[Role::Out].layout = Layout::contiguous(dtype, shape)?;
        Ok(call)
    };
    for shape in [[1, 8, 2, 64], [2, 7, 2, 64], [2, 8, 1, 64], [2, 8, 2, 56], [2, 2, 8, 64], [0, 8, 2, 64]] {
        with_output(DType::BF16, shape)?.run_refused(subject, |error| matches!(error, Error::OutputShape { .. }))?;
    }
    with_output(DType::F16, [2, 8, 2, 64])?.run_refused(subject, |error| matches!(error, Error::DTypeMismatch { .. }))
}

fn overlapping_output_is_refused(subject: &dyn Subject) -> Verdict {
    for role in Role::INPUTS {
        // All of the input, and only its last element.
        for elements_in in [0, small().shape(role).iter().product::<usize>() - 1] {
            let mut call = small().call();
            call.job.tensors[Role::Out].first = call.job.tensors[role].first + 2 * elements_in;
            call.run_refused(subject, |error| matches!(error, Error::Overlap { output: "out", .. }))?;
        }
    }
    for axis in Axis::ALL {
        let call = small().place(&[Role::Out], Placement::Broadcast(axis)).call();
        call.run_refused(subject, |error| matches!(error, Error::SelfOverlap { .. }))?;
    }
    Ok(())
}

/// The widest heads run. What is valid but beyond the device is refused as unsupported, and never computed some other way.
fn limits_are_exact(subject: &dyn Subject) -> Verdict {
    let limits = subject.limits();
    let edges = |most: usize| [most, most + 1, Limits::ALL.head_dim, Limits::ALL.head_dim + 1];
    let widths = edges(limits.head_dim).into_iter().zip(edges(limits.v_head_dim));
    let widths = widths.flat_map(|(of_k, of_v)| [(of_k, of_v), (of_k, 64), (64, of_v)]).unique();
    for (&dtype, (head_dim, v_head_dim)) in iproduct!(Limits::ALL.dtypes, widths) {
        let call = Case { dtype, head_dim, v_head_dim, ..small() }.call();
        match head_dim.max(v_head_dim) {
            width if width > Limits::ALL.head_dim => {
                call.run_refused(subject, |error| matches!(error, Error::Limit { .. }))?;
            }
            _ if head_dim > limits.head_dim || v_head_dim > limits.v_head_dim || !limits.takes(dtype) => {
                call.run_refused(subject, |error| error.kind() == ErrorKind::Unsupported)?;
            }
            _ => drop(call.run(subject)?),
        }
    }
    Ok(())
}
