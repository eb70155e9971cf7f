//! Each operation of the language, on awkward operands.
//!
//! One function holds many, and each head takes another, so a failure's head is the place in the list. With v the
//! identity, every score shows in the output.

use heedful::expr::{Builder, Expr, Indices, Value};
use heedful::{DType, MaskMod, ScoreMod};

use super::super::probes::{identity, uniform};
use super::{affordable_pass, in_dtypes};
use crate::rig::{Axis, Blocks, Captured, Contents, Pass, Placement, Role, Verdict};
use crate::subjects::Subject;

tests!("functions":
    integers, integers_by_constants, floats, floats_that_decide, awkward_floats, loads;
    full: composite_floats, every_tensor_and_argument, results_that_ignore_the_score
);

const INTEGERS: &[f64] = &[
    0.0,
    1.0,
    -1.0,
    2.0,
    -2.0,
    3.0,
    7.0,
    -7.0,
    8.0,
    -8.0,
    31.0,
    32.0,
    33.0,
    -32.0,
    64.0,
    256.0,
    1000.0,
    -1001.0,
    65536.0,
    16777217.0,
    -16777219.0,
    2147483647.0,
    -2147483647.0,
    -2147483648.0,
];

const FLOATS: &[f64] = &[
    0.0,
    -0.0,
    0.5,
    -0.5,
    1.5,
    2.5,
    -2.5,
    -1.0,
    0.49999997,
    -3.7,
    8388609.0,
    2147483520.0,
    2147483648.0,
    -2147483648.0,
    -3e9,
    3e38,
    1e-30,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
];

fn by_head<'f, T: Value>(at: Indices<'f>, list: &[Expr<'f, T>]) -> Expr<'f, T> {
    (1..).zip(&list[1..]).fold(list[0], |others, (head, &own)| at.head.eq(head).select(own, others))
}

/// A score that every bit of the integer changes, nearly always.
fn scattered(integer: Expr<'_, i32>) -> Expr<'_, f32> {
    (((integer ^ (integer >> 15)) * 0x6C8E_9CF5) >> 27).to_f32() * 0.125
}

/// The query's element of the first tensor, and the key's.
fn operands<'f, T: Value>(f: &'f Builder, at: Indices<'f>) -> [Expr<'f, T>; 2] {
    [at.query, at.key].map(|index| f.load(0, &[index]))
}

/// Each of `values` meets each, in each of `heads`.
fn on_every_pair(
    subject: &dyn Subject,
    heads: usize,
    (dtype, values): (DType, &'static [f64]),
    write: for<'f> fn(&'f Builder, Indices<'f>) -> Vec<Expr<'f, i32>>,
) -> Verdict {
    in_dtypes(subject, 0, |case| {
        let function = ScoreMod::new(|f, score, at| {
            let list = write(f, at);
            assert_eq!(list.len(), heads);
            score + scattered(by_head(at, &list))
        });
        let table = Captured::new(dtype, &[values.len()], Contents::Listed(values));
        let case = case.lengths(values.len(), values.len()).groups(1, heads).score_mod(function, &[table]);
        uniform(case).fill(Role::V, identity).run(subject).map(drop)
    })
}

/// Bools as the bits of an integer.
fn bits<'f>(bools: &[Expr<'f, bool>]) -> Expr<'f, i32> {
    bools.iter().map(|holds| holds.select(1, 0)).reduce(|bits, bit| bits * 2 + bit).expect("there is one")
}

fn integers(subject: &dyn Subject) -> Verdict {
    on_every_pair(subject, 16, (DType::I32, INTEGERS), |f, at| {
        let [a, b] = operands::<i32>(f, at);
        let (x, y) = (a.lt(2), b.ge(0));
        let arithmetic = [a + b, a - b, a * b, a.floor_div(b), a.modulo(b), a.min(b), a.max(b), -a + b.abs()];
        let comparisons = bits(&[a.lt(b), a.le(b), a.eq(b), a.ne(b)]);
        let logic = bits(&[x & y, x | y, x ^ y, !x, x.select(y, !y), x & f.argument(true), y | f.argument(false)]);
        [arithmetic, [a & b, a | b, a ^ b, a << b, a >> b, !a - b, comparisons, logic]].concat()
    })
}

/// A device may have shorter code where it knows an operand, or where all scores share it.
fn integers_by_constants(subject: &dyn Subject) -> Verdict {
    on_every_pair(subject, 20, (DType::I32, INTEGERS), |f, at| {
        let [a, b] = operands::<i32>(f, at);
        let constants = [8, 7, -8, -7, 0, -1, i32::MIN].map(|divisor| f.constant(divisor));
        let divisors = constants.into_iter().chain([7, -3, 0, 1, i32::MAX].map(|divisor| f.argument(divisor)));
        let divided = divisors.map(|divisor| (a + b).floor_div(divisor) * 31 + (a - b).modulo(divisor));
        let shifted = [5, 31, 32, -1].map(|count| ((a + b) << count) * 31 + ((a - b) >> count));
        let (distance, wrapped) = (at.query - at.key, at.key * 0x2000_0001);
        let of_indices = [distance.floor_div(4), distance.modulo(5), wrapped.floor_div(16), wrapped.modulo(3)];
        divided.chain(shifted).chain(of_indices).collect()
    })
}

fn awkward_floats(subject: &dyn Subject) -> Verdict {
    on_every_pair(subject, 5, (DType::F32, FLOATS), |f, at| {
        let [a, b] = operands::<f32>(f, at);
        let comparisons = bits(&[a.lt(b), a.le(b), a.eq(b), a.ne(b)]);
        vec![b.to_i32(), b.floor().to_i32(), b.round_ties_even().to_i32(), (-b.abs()).ceil().to_i32(), comparisons]
    })
}

/// One bit of these decides a key, so a fused product, a reciprocal or a rough root shows.
fn floats_that_decide(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| {
        let function = MaskMod::new(|f, at| {
            let (x, y) = (at.query.to_f32(), at.key.to_f32());
            let (root, large) = ((x * x + y * y).sqrt(), (at.key + at.query * 64 + (1 << 24)).to_f32());
            let [a, b] = [0, 1].map(|line| f.load::<f32>(0, &[f.constant(line), at.query, at.key]));
            let list = [
                root.floor().eq(root) | root.le(5.0),
                ((x * 64.0 + y).sqrt() * (x * 64.0 + y).sqrt()).le(x * 64.0 + y),
                ((x * y) / (y + 1.0) * (y + 1.0)).lt(x * y),
                ((x + y) / 7.0 * 7.0).eq(x + y) & ((x * y / f.argument(3.0)).floor().to_i32() & 1).eq(0),
                (x * 0.1 + y * 0.1).le((x + y) * 0.1),
                (y * 0.1 - x * 0.1).eq(0.0) | (x + 1e8 + y - 1e8).lt(x + y),
                (((x - y) * 0.5).round_ties_even().to_i32() & 2).eq(0),
                (large.to_i32() & 2).eq(0),
                (a / b * 2f32.powi(26)).to_i32().modulo(3).eq(0),
                (a.abs().sqrt() * 2f32.powi(26)).to_i32().modulo(3).eq(0),
            ];
            by_head(at, &list)
        });
        let case = case.lengths(50, 64).groups(1, 10).mask_mod(function, &[Captured::noise(&[2, 50, 64])]);
        uniform(case).fill(Role::V, identity).run(subject)?;
        case.blocks(Blocks::MADE, [64, 64]).call().run_masking(subject)
    })
}

/// Both passes, with the gradient of `x`. It is f32 where the subject has that, whose tolerance is the tightest.
fn of_scores(
    subject: &dyn Subject,
    heads: usize,
    write: for<'f> fn(Expr<'f, f32>, Expr<'f, f32>) -> Vec<Expr<'f, f32>>,
) -> Verdict {
    in_dtypes(subject, 2, |case| {
        let function = ScoreMod::new(|f, score, at| {
            let list = write(score, f.load(0, &[at.head, at.key]));
            assert_eq!(list.len(), heads);
            by_head(at, &list)
        });
        let case = case.lengths(12, 40).groups(1, heads).score_mod(function, &[Captured::noise(&[heads, 40])]);
        case.pass(affordable_pass(subject)).call().fill(Role::V, identity).run(subject).map(drop)
    })
}

fn floats(subject: &dyn Subject) -> Verdict {
    of_scores(subject, 14, |s, x| {
        vec![
            s * x - x,
            s / (x * x + 0.5) + x / (s * s + 1.0),
            (s * 0.4 - x * 0.2).exp2(),
            (s * s + x * x + 0.01).log2(),
            (s * s + x * x).sqrt(),
            (s + x).tanh() * 3.0,
            s + (x * 100.0).tanh(),
            (s * 0.01 + x * 0.01).tanh() * 100.0,
            (s * 2.0 + x).sin() * 2.0,
            s + (x * 20.0).cos(),
            -s + (s - x).abs(),
            s.min(x) - s.max(x * 0.5) * 0.5,
            s.lt(x).select(s * 0.5 + x * 0.5, s),
            s * x.floor() + (x * 3.0).round_ties_even() * 0.25 + x,
        ]
    })
}

fn composite_floats(subject: &dyn Subject) -> Verdict {
    of_scores(subject, 7, |s, x| {
        vec![
            (s * 0.3 + x * 0.1).exp(),
            (s * s + 1.0).ln() + x,
            (s + x).sigmoid() * 4.0,
            (s + x * 40.0).sigmoid() + s,
            (s - x).erf() * 2.0,
            (s * 0.4).powi(3) + (x * x + 1.0).powi(-2),
            (s * s + 0.5).powf(x.tanh()) * 0.5 + x.trunc(),
        ]
    })
}

/// Indices are negative, far outside and loaded. Elements at the edges get the gradients of all that is clamped.
fn loads(subject: &dyn Subject) -> Verdict {
    let score_mod = ScoreMod::new(|f, score, at| {
        let [by_query, by_key] = operands::<i32>(f, at);
        let list = [
            f.load::<f32>(1, &[by_key]),
            f.load(1, &[at.key - at.query]),
            f.load(1, &[at.key + i32::MAX - 10]) + f.load::<f32>(1, &[at.key + 3]),
            f.load(2, &[by_query, by_key]),
            f.load(3, &[at.batch, at.key - 2, at.query, at.key - 20]),
            f.load::<f32>(4, &[]) * score,
        ];
        score + by_head(at, &list)
    });
    let mask_mod = MaskMod::new(|f, at| f.load(1, &[f.load(0, &[at.query]), at.key - 12]));
    let (length, noise) = (INTEGERS.len(), |dtype, shape: &[usize]| Captured::new(dtype, shape, Contents::Noise));
    let indices = Captured::new(DType::I32, &[length], Contents::Listed(INTEGERS));
    let tables =
        [noise(DType::F32, &[9]), noise(DType::F16, &[5, 7]), noise(DType::BF16, &[2, 3, 1, 5]), Captured::noise(&[])];
    in_dtypes(subject, 0, |case| {
        let case = case.lengths(length, length).heads(2, 2, 3).pass(Pass::Both);
        let case = case.score_mod(score_mod.clone(), &[&[indices], &tables[..]].concat());
        let case =
            case.mask_mod(mask_mod.clone(), &[indices, Captured::new(DType::Bool, &[4, 9], Contents::Chance(0.8))]);
        let roles: Vec<_> = Role::of_functions().collect();
        let placements = [Placement::Offset(1), Placement::Reversed(Axis::Channel), Placement::LengthLast];
        placements.into_iter().try_for_each(|placement| case.place(&roles, placement).run(subject).map(drop))
    })
}

fn every_tensor_and_argument(subject: &dyn Subject) -> Verdict {
    let score_mod = ScoreMod::new(|f, score, at| {
        (0..8).fold(score, |score, nth| {
            score + f.load::<f32>(nth, &[at.key - f.argument(nth as i32)]) * f.argument(0.1 * (nth + 1) as f32)
        })
    });
    let mask_mod = MaskMod::new(|f, at| {
        let shows = |nth| f.load::<i32>(nth, &[at.key + at.query * f.argument(nth as i32)]).ne(f.argument(nth as i32));
        (0..8).fold(f.constant(true), |all, nth| all & shows(nth))
    });
    // Two are not asked for a gradient.
    let tables =
        std::array::from_fn::<_, 8, _>(|nth| Captured { is_trained: nth % 4 != 1, ..Captured::noise(&[50 + nth]) });
    in_dtypes(subject, 0, |case| {
        let case = case.lengths(40, 70).groups(1, 2).score_mod(score_mod.clone(), &tables).pass(Pass::Both);
        let numbers = [Captured::new(DType::I32, &[400], Contents::Between(0, 12)); 8];
        case.mask_mod(mask_mod.clone(), &numbers).run(subject).map(drop)
    })
}

/// The gradients of q and k are zeros, and so is that of a tensor that only decides, or that is loaded and dropped.
fn results_that_ignore_the_score(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| {
        let case = case.lengths(70, 90).pass(Pass::Both);
        let constant = case.score_mod(ScoreMod::new(|f, _, _| f.constant(1.5)), &[]);
        constant.mask_mod(MaskMod::new(|f, _| f.constant(true)), &[]).run(subject)?;
        case.score_mod(ScoreMod::new(|_, score, _| score), &[]).run(subject)?;
        case.mask_mod(MaskMod::new(|f, _| f.constant(false)), &[]).run(subject)?;
        let function = ScoreMod::new(|f, _, at| {
            f.load::<f32>(1, &[at.query]);
            f.load::<f32>(0, &[at.key]).lt(0.0).select(f.load::<f32>(2, &[at.key]), 2.0)
        });
        case.score_mod(function, &[Captured::noise(&[90]); 3]).run(subject).map(drop)
    })
}
