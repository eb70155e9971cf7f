//! Offsets past 2^31 elements. Each call takes gigabytes, so tensors of one shape interleave within one far-flung
//! tensor, and only one call runs at a time.

use std::sync::{Mutex, MutexGuard, PoisonError};

use heedful::DType;
use itertools::iproduct;

use crate::rig::Role::{DBias, DK, DOut, DQ, DV, K, Out, Q, V};
use crate::rig::{AppendCase, Axis, Bias, Case, Hidden, Keys, Mask, MergeCase, Placement, Role, Sequences, Verdict};
use crate::subjects::Subject;

tests!("far": ; full: tokens, packed_tokens, index_overflow, bias_and_mask, gradients, dbias, append, merge);

fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn run(subject: &dyn Subject, case: Case, roles: &[Role], axis: Axis) -> Verdict {
    let _turn = turn();
    case.place(roles, Placement::Far(axis)).run(subject).map(drop)
}

fn square() -> Case {
    Case::new(DType::BF16, 130, 130).heads(3, 3, 1)
}

fn tokens(subject: &dyn Subject) -> Verdict {
    [(Axis::Batch, 64), (Axis::Length, 64), (Axis::Head, 64), (Axis::Length, 63)]
        .into_iter()
        .try_for_each(|(axis, width)| run(subject, square().width(width), &Role::PLAIN, axis))
}

fn packed_tokens(subject: &dyn Subject) -> Verdict {
    let case = square().sequences(Sequences::new(Keys::Packed, &[(130, 130), (70, 70), (1, 1)]));
    run(subject, case, &Role::PLAIN, Axis::Length)
}

/// As reported: a page in use that lies far into the pool. This seed leaves the first page unused.
fn index_overflow(subject: &dyn Subject) -> Verdict {
    for (size, queries) in iproduct!([16, 128], [1, 70]) {
        let case = Case { seed: 1, ..square() }.sequences(Sequences::new(Keys::Paged(size), &[(queries, 256)]));
        run(subject, case, &[K, V], Axis::Batch)?;
    }
    Ok(())
}

fn bias_and_mask(subject: &dyn Subject) -> Verdict {
    // The axes of a bias are batch, head, query and slot.
    for axis in [Axis::Batch, Axis::Head] {
        run(subject, square().bias(Bias { is_f32: false, ..Bias::NOISE }), &[Role::Bias], axis)?;
        run(subject, square().mask(Mask::new(Hidden::Scattered(0.5))), &[Role::Mask], axis)?;
    }
    Ok(())
}

fn gradients(subject: &dyn Subject) -> Verdict {
    [Axis::Batch, Axis::Length, Axis::Head]
        .into_iter()
        .try_for_each(|axis| run(subject, square().backward(), &[Q, K, V, Out, DOut, DQ, DK, DV], axis))
}

fn dbias(subject: &dyn Subject) -> Verdict {
    run(subject, square().bias(Bias::NOISE).backward(), &[Role::Bias, DBias], Axis::Length)
}

fn append(subject: &dyn Subject) -> Verdict {
    let (_turn, case) = (turn(), AppendCase::new(DType::BF16, &[(0, 64), (0, 64)]));
    let placements = [K, V].into_iter().fold(case.placements, |all, role| all.with(role, Placement::Far(Axis::Batch)));
    [Some(16), None]
        .into_iter()
        .try_for_each(|page_size| AppendCase { placements, page_size, ..case.clone() }.run(subject))
}

fn merge(subject: &dyn Subject) -> Verdict {
    let (_turn, case) = (turn(), MergeCase::new(DType::BF16, 2, [3, 5, 2, 64]));
    MergeCase { out: Placement::Far(Axis::Batch), ..case.clone() }.run(subject)?;
    MergeCase { parts: vec![Placement::Dense, Placement::Far(Axis::Length)], ..case }.run(subject)
}
