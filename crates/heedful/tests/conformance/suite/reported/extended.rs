//! Those that need lengths, pages, a bias, a mask or gradients. `index_overflow` is in the group `far`.

use heedful::DType;
use itertools::iproduct;

use crate::rig::Role::{DK, DOut, DQ, DV, K, Q, V};
use crate::rig::{Bias, Case, Data, Hidden, Keys, Lengths, Mask, Pass, Poison, Role, Sequences, Verdict, noise};
use crate::subjects::Subject;
use crate::suite::probes::{identity, one_if, uniform};
use crate::suite::usual;

tests!("reported":
    reads_past_kv_lengths, page_table_wrong, empty_row_nan_by_mask, bias_scaled, mask_dropped_from_bias,
    bwd_tail_unmasked, bwd_head_reduction, bwd_uninitialised_read, bwd_zero_length
);

fn reads_past_kv_lengths(subject: &dyn Subject) -> Verdict {
    let shapes = [(1, 32), (1, 1), (3, 129), (70, 200)];
    for (case, (queries, keys), poison) in iproduct!(usual(subject), shapes, [Poison::NaN, Poison::Huge]) {
        let list = [Lengths { queries, keys, padding: 0, spare: 96 }];
        Case { poison, ..case }.sequences(Sequences::new(Keys::Cached, &list)).run(subject)?;
    }
    Ok(())
}

/// The pages of the second sequence lie among those of the first.
fn page_table_wrong(subject: &dyn Subject) -> Verdict {
    let shapes = [(16, 16), (16, 15), (16, 17), (16, 200), (1, 5), (256, 256)];
    for (case, (size, keys)) in iproduct!(usual(subject), shapes) {
        let call = uniform(case.sequences(Sequences::new(Keys::Paged(size), &[(1, keys), (1, keys + size)])));
        let value = |[sequence, ..]: [usize; 4]| if sequence == 0 { 1.0 } else { 100.0 };
        call.fill(V, value).run(subject)?.expect(value)?;
    }
    Ok(())
}

fn empty_row_nan_by_mask(subject: &dyn Subject) -> Verdict {
    let reported = subject.limits().dtypes.contains(&DType::F32).then(|| Case::new(DType::F32, 2, 2).width(4));
    let others = iproduct!(usual(subject), [2, 150]).map(|(case, length)| case.lengths(length, length));
    for case in reported.into_iter().chain(others) {
        let by_mask = case.mask(Mask::new(Hidden::Nothing)).call().fill(Role::Mask, |[.., row, _]| one_if(row > 0));
        let by_bias = case.bias(Bias::NOISE).call().fill(Role::Bias, |[.., row, _]| one_if(row > 0).ln());
        for call in [by_mask, by_bias] {
            let outcome = call.fill(V, |_| 1.0).run(subject)?;
            outcome.expect(|[_, query, ..]| one_if(query > 0))?;
        }
    }
    Ok(())
}

fn bias_scaled(subject: &dyn Subject) -> Verdict {
    for (case, is_f32, q_len) in iproduct!(usual(subject), [true, false], [1, 70]) {
        let call = uniform(case.lengths(q_len, 2).bias(Bias { is_f32, ..Bias::NOISE }));
        let call = call.fill(Role::Bias, |[.., key]| -4.0 * key as f32).fill(V, |[_, key, ..]| key as f32);
        call.run(subject)?.expect(|_| 0.018)?;
    }
    Ok(())
}

fn mask_dropped_from_bias(subject: &dyn Subject) -> Verdict {
    for (case, is_f32, length) in iproduct!(usual(subject), [true, false], [64, 7]) {
        let call = uniform(case.lengths(length, length).bias(Bias { is_f32, ..Bias::NOISE })).fill(V, identity);
        let outcome = call.fill(Role::Bias, |[.., query, key]| one_if(key <= query).ln()).run(subject)?;
        outcome.expect(|[_, query, _, key]| one_if(key <= query) / (query + 1) as f32)?;
    }
    Ok(())
}

/// A padding key's score of zero, less a log-sum-exp of −120, overflows the exponential.
fn bwd_tail_unmasked(subject: &dyn Subject) -> Verdict {
    let all_true = Some(Mask::new(Hidden::Nothing));
    let shapes = [(64, all_true), (64, None), (192, None), (33, None), (129, None)];
    for (case, (length, mask)) in iproduct!(usual(subject), shapes) {
        let case = mask.into_iter().fold(case.lengths(length, length).backward(), Case::mask);
        let shifted = case.data(Data::Shifted(-120.0)).run(subject)?;
        let other_channels = |role| move |index: [usize; 4]| one_if(index[3] > 0) * noise(case.seed, role, index);
        let plain = case.call().fill(Q, other_channels(Q)).fill(K, other_channels(K)).run_unjudged(subject)?;
        for role in [DQ, DK, DV] {
            shifted.each(role, "the gradient of the unshifted input", |index, value| {
                value.is_finite() && (index[3] == 0 || (value - plain.get(role, index)).abs() < 0.03)
            })?;
        }
    }
    Ok(())
}

fn bwd_head_reduction(subject: &dyn Subject) -> Verdict {
    for (chosen, case) in (0..8).zip(usual(subject).cycle()) {
        let call = case.lengths(9, 20).groups(2, 4).backward().call();
        let outcome = call.fill(DOut, |index| one_if(index[2] == chosen) * noise(1, DOut, index)).run(subject)?;
        for role in [DK, DV] {
            outcome.each(role, "a gradient in exactly one KV head", |[batch, key, head, _], _| {
                (0..4).any(|c| outcome.get(role, [batch, key, head, c]) != 0.0) == (head == chosen / 4)
            })?;
        }
    }
    Ok(())
}

/// A lent workspace is full of NaN, and the first call leaves NaN in whatever memory the device keeps.
fn bwd_uninitialised_read(subject: &dyn Subject) -> Verdict {
    for (case, lends_workspace, pass) in iproduct!(usual(subject), [true, false], [Pass::Backward, Pass::Both]) {
        let sequences = Sequences::new(Keys::Packed, &[(3, 3), (70, 70)]);
        let case = Case { lends_workspace, ..case }.groups(1, 2).sequences(sequences).pass(pass);
        case.call().fill(Q, |_| f32::NAN).run_unjudged(subject)?;
        case.run(subject)?;
    }
    Ok(())
}

fn bwd_zero_length(subject: &dyn Subject) -> Verdict {
    for case in [Case::new(DType::BF16, 0, 0).width(256)].into_iter().chain(usual(subject)) {
        let outcome = case.sequences(Sequences::new(Keys::Packed, &[(0, 8), (8, 8)])).backward().run(subject)?;
        for role in [DK, DV] {
            outcome
                .each(role, "zeros for keys that have no query", |[_, slot, ..], value| slot >= 8 || value == 0.0)?;
        }
    }
    Ok(())
}
