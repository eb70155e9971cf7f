//! Functions that people write, as the benchmark has them.

use heedful::{DType, MaskMod, ScoreMod};

use super::{affordable_pass, in_dtypes};
use crate::rig::{Blocks, Captured, Case, Contents, Pass, Verdict};
use crate::subjects::Subject;

tests!("functions": documents, prefix, neighbours, chosen_blocks, alibi, relative);

const LENGTH: usize = 260;

/// With a block mask where it has a `mask_mod`, and then with none.
fn check(subject: &dyn Subject, nth_dtype: usize, pass: Pass, write: fn(Case) -> Case) -> Verdict {
    in_dtypes(subject, nth_dtype, |case| {
        let case = write(case.lengths(LENGTH, LENGTH).groups(2, 1));
        if case.options.mask_mod.is_none() {
            return case.pass(pass).run(subject).map(drop);
        }
        case.blocks(Blocks::MADE.shared(), [128, 128]).pass(pass).call().sampled().run(subject)?;
        case.call().sampled().run(subject).map(drop)
    })
}

fn documents(subject: &dyn Subject) -> Verdict {
    check(subject, 0, Pass::Both, |case| {
        let document = Contents::Of(|[.., token]| [30, 31, 128].iter().filter(|&&end| end <= token).count() as f64);
        let same = MaskMod::new(|f, at| at.key.le(at.query) & f.load::<i32>(0, &[at.query]).eq(f.load(0, &[at.key])));
        case.mask_mod(same, &[Captured::new(DType::I32, &[LENGTH], document)])
    })
}

fn prefix(subject: &dyn Subject) -> Verdict {
    check(subject, 1, affordable_pass(subject), |case| {
        case.mask_mod(MaskMod::new(|f, at| at.key.le(at.query) | at.key.lt(f.argument(LENGTH as i32 / 3))), &[])
    })
}

fn neighbours(subject: &dyn Subject) -> Verdict {
    check(subject, 0, affordable_pass(subject), |case| {
        let near = MaskMod::new(|f, at| {
            let side = f.argument(17);
            let rows = at.query.floor_div(side) - at.key.floor_div(side);
            rows.abs().le(3) & (at.query.modulo(side) - at.key.modulo(side)).abs().le(6)
        });
        case.mask_mod(near, &[])
    })
}

fn chosen_blocks(subject: &dyn Subject) -> Verdict {
    check(subject, 1, affordable_pass(subject), |case| {
        let chosen = Contents::Of(|[.., row, column]| f64::from(row == column || (row, column) == (1, 0)));
        let is_chosen = MaskMod::new(|f, at| f.load(0, &[at.query.floor_div(128), at.key.floor_div(128)]));
        case.mask_mod(is_chosen, &[Captured::new(DType::Bool, &[3, 3], chosen)])
    })
}

fn alibi(subject: &dyn Subject) -> Verdict {
    check(subject, 2, affordable_pass(subject), |case| {
        let slopes = Captured::new(DType::F32, &[2], Contents::Listed(&[0.25, 0.004]));
        let alibi = ScoreMod::new(|f, score, at| score - f.load::<f32>(0, &[at.head]) * (at.query - at.key).to_f32());
        case.score_mod(alibi, &[slopes]).mask_mod(MaskMod::new(|_, at| at.key.le(at.query)), &[])
    })
}

fn relative(subject: &dyn Subject) -> Verdict {
    check(subject, 0, Pass::Both, |case| {
        let relative = ScoreMod::new(|f, score, at| {
            score + f.load::<f32>(0, &[at.head, at.query - at.key + f.argument(LENGTH as i32)])
        });
        case.lengths(140, 140).score_mod(relative, &[Captured::noise(&[2, 2 * LENGTH])])
    })
}
