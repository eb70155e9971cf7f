//! Merging results over different keys by their log-sum-exp.

use heedful::{DType, Error};
use itertools::iproduct;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::property::for_all;
use super::strategies as any;
use crate::rig::{MergeCase, Operation, Placement, Role, Verdict};
use crate::subjects::{Limits, Subject};

tests!("merge":
    shapes, strides, many_parts, many_rows, extreme_levels, a_nan_is_kept, zero_length, overlapping_output_is_refused
);

fn cases() -> impl Strategy<Value = MergeCase> {
    let dtypes = (select(Limits::ALL.dtypes), select(Limits::ALL.dtypes));
    let width = prop_oneof![3 => select(&[64, 128, 8, 72, 512]), 1 => 1..40usize];
    let shape = (1..3usize, 1..9usize, 1..4usize, width);
    let levels = select(&[(3.0, 1.0), (0.0, 0.0), (200.0, 2.0), (-200.0, 2.0), (0.0, 60.0)]);
    let call = (any::<[bool; 2]>(), select(&[1, 3]), (0..1u64 << 32).no_shrink());
    (dtypes, prop_oneof![Just(2), 1..12usize], shape, levels, select(&[0, 3, 7]), call).prop_map(
        |((dtype, out_dtype), parts, shape, levels, empty, ([wants_lse, lends_workspace], threads, seed))| {
            let case = MergeCase::new(dtype, parts, shape.into());
            MergeCase { out_dtype, levels, empty, wants_lse, lends_workspace, threads, seed, ..case }
        },
    )
}

fn shapes(subject: &dyn Subject) -> Verdict {
    for_all(subject, 200, cases(), |case| case.run(subject))
}

fn strides(subject: &dyn Subject) -> Verdict {
    let placement = || prop_oneof![3 => any::aligned(), 1 => any::awkward()];
    for_all(subject, 200, (cases(), vec(placement(), 1..4), any::awkward(), placement()), |(case, parts, lses, out)| {
        MergeCase { parts, lses: lses.unshared(), out: out.unshared(), ..case }.run(subject)
    })
}

/// More than one launch takes.
fn many_parts(subject: &dyn Subject) -> Verdict {
    for (parts, lends_workspace) in [(8, false), (9, true), (16, false), (17, true), (100, false)] {
        let case = MergeCase::new(DType::BF16, parts, [1, 3, 2, 72]);
        MergeCase { levels: (1e4, 2.0), empty: 3, out_dtype: DType::F32, lends_workspace, ..case }.run(subject)?;
    }
    Ok(())
}

fn many_rows(subject: &dyn Subject) -> Verdict {
    MergeCase::new(DType::BF16, 2, [2, if subject.limits().emulated { 150 } else { 7000 }, 3, 64]).run(subject)
}

/// A row in which every key had the lowest bias is not empty, and in base 2 its log-sum-exp would be.
fn extreme_levels(subject: &dyn Subject) -> Verdict {
    for (levels, empty) in iproduct!([(f32::MIN, 0.0), (f32::MAX, 0.0), (0.0, 9e37)], [0, 4, 8]) {
        MergeCase { levels, empty, ..MergeCase::new(DType::F32, 3, [1, 9, 2, 8]) }.run(subject)?;
    }
    Ok(())
}

/// A maximum skips NaN.
fn a_nan_is_kept(subject: &dyn Subject) -> Verdict {
    for (count, nth, empty) in [(1, 0, 0), (2, 0, 0), (2, 1, 0), (2, 1, 8), (20, 3, 0)] {
        let mut errand = MergeCase { empty, ..MergeCase::new(DType::F32, count, [1, 2, 2, 8]) }.errand();
        let Operation::Merge(parts) = &errand.job.operation else { unreachable!() };
        errand.job.memory.fill(&parts[nth].out, |_| 1.0);
        errand.job.memory.fill(&parts[nth].lse, |[.., row]| if row == 1 { f32::NAN } else { 0.0 });
        errand.run(subject)?;
    }
    Ok(())
}

fn zero_length(subject: &dyn Subject) -> Verdict {
    for (axis, parts) in iproduct!(0..4, [2, 20]) {
        MergeCase::new(DType::F16, parts, std::array::from_fn(|at| if at == axis { 0 } else { 2 })).run(subject)?;
    }
    Ok(())
}

fn overlapping_output_is_refused(subject: &dyn Subject) -> Verdict {
    let mut errand = MergeCase { out: Placement::HeadsFirst, ..MergeCase::new(DType::F16, 2, [1, 2, 2, 8]) }.errand();
    let Operation::Merge(parts) = &errand.job.operation else { unreachable!() };
    errand.job.tensors[Role::Out].first = parts[1].out.first;
    errand.run_refused(subject, |error| matches!(error, Error::Overlap { .. }))
}
