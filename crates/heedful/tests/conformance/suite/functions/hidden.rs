//! What a function gives for a hidden key reaches nothing, and what it gives can hide one.

use heedful::expr::{Builder, Expr, Indices};
use heedful::{MaskMod, ScoreMod};

use super::super::probes::one_if;
use super::{affordable_pass, in_dtypes};
use crate::rig::{Bits, Blocks, Captured, Case, Hidden, Mask, Pass, Role, Verdict};
use crate::subjects::Subject;

tests!("functions":
    nan_outside_the_band, nan_in_empty_blocks, minus_infinity_hides, a_finite_mask_hides_nothing;
    full: nan_under_masks
);

const LENGTH: usize = 150;

/// It and its slopes are infinite one step above the diagonal, and NaN further up and in a tile's padding.
fn wild<'f>(f: &'f Builder, score: Expr<'f, f32>, at: Indices<'f>, step: i32) -> Expr<'f, f32> {
    let step = f.argument(step);
    let root = (at.query.floor_div(step) - at.key.floor_div(step) + 1).to_f32().sqrt();
    let room = (LENGTH as i32 - at.query.max(at.key)).to_f32().log2() * 0.1;
    (score + f.load::<f32>(0, &[at.key])) * (1.0 / root + room)
}

fn with_wild(case: Case, step: i32) -> Case {
    let function = ScoreMod::new(|f, score, at| wild(f, score, at, step));
    case.lengths(LENGTH, LENGTH).groups(1, 2).score_mod(function, &[Captured::noise(&[LENGTH])])
}

fn nan_outside_the_band(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| with_wild(case, 1).causal().pass(Pass::Both).run(subject).map(drop))
}

fn nan_in_empty_blocks(subject: &dyn Subject) -> Verdict {
    let bits = Bits::Of(|[.., row, column]| if column <= row { 0b01 } else { 0b10 });
    in_dtypes(subject, 0, |case| {
        let case = with_wild(case, 64).blocks(Blocks { bits, ..Blocks::MADE }, [64, 64]);
        case.pass(affordable_pass(subject)).run(subject).map(drop)
    })
}

fn nan_under_masks(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| {
        let case = with_wild(case, 1).pass(Pass::Both);
        case.mask_mod(MaskMod::new(|_, at| at.key.le(at.query)), &[]).run(subject)?;
        let call = case.mask(Mask::new(Hidden::Nothing)).call();
        call.fill(Role::Mask, |[.., query, key]| one_if(key <= query)).run(subject).map(drop)
    })
}

/// `low` is the score above the diagonal, for the first keys, and in every seventh row.
fn with_low_scores(case: Case, low: f32) -> Case {
    let function = ScoreMod::new(|f, score, at| {
        let is_low = at.key.gt(at.query) | at.key.lt(70) | at.query.modulo(7).eq(3);
        is_low.select(f.argument(low), wild(f, score, at, 1))
    });
    case.lengths(LENGTH, LENGTH).score_mod(function, &[Captured::noise(&[LENGTH])]).pass(Pass::Both)
}

fn minus_infinity_hides(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 1, |case| {
        with_low_scores(case, f32::NEG_INFINITY).run(subject)?;
        // Here the slope is infinite too.
        let function = ScoreMod::new(|f, score, at| {
            score + (f.load::<f32>(0, &[at.key]).abs() * (at.key + at.query).modulo(3).to_f32()).log2()
        });
        let case = case.lengths(40, 100).score_mod(function, &[Captured::noise(&[100])]);
        case.pass(affordable_pass(subject)).run(subject).map(drop)
    })
}

/// Where every score is that low, the row is a mean, and its LSE is too coarse to rebuild P from.
fn a_finite_mask_hides_nothing(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 1, |case| {
        [-1e9, f32::MIN].into_iter().try_for_each(|low| with_low_scores(case, low).run(subject).map(drop))
    })
}
