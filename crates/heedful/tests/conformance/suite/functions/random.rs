//! Seeded random functions.
//!
//! No operation on floats makes a value or a slope much larger than its operands', and none cancels them, so the check
//! is conclusive. Integers may be anything, and wrap.

use heedful::expr::{Builder, Expr, Indices};
use heedful::{DType, MaskMod, ScoreMod};
use proptest::prelude::*;
use proptest::sample::select;

use super::super::property::holds;
use super::super::usual;
use super::is_thrifty;
use crate::rig::{Blocks, Captured, Case, Contents, Pass, Verdict};
use crate::subjects::Subject;

tests!("functions": random_expressions);

/// An operation, and three numbers that pick its operands.
type Step = [usize; 4];

/// The values so far, of each type.
struct Values<'f> {
    f: &'f Builder,
    bools: Vec<Expr<'f, bool>>,
    ints: Vec<Expr<'f, i32>>,
    floats: Vec<Expr<'f, f32>>,
}

/// Later values are likelier, so that expressions grow deep.
fn pick<T: Copy>(values: &[T], number: usize) -> T {
    values[values.len() - 1 - number / 2 % if number.is_multiple_of(2) { values.len() } else { values.len().min(3) }]
}

impl<'f> Values<'f> {
    fn of(f: &'f Builder, at: Indices<'f>, score: Option<Expr<'f, f32>>, steps: &[Step]) -> Self {
        let ints = vec![f.argument(-3), at.batch, at.head, f.load(0, &[at.key]), at.query, at.key, at.query - at.key];
        let floats = [f.argument(0.7), f.load(1, &[at.head, at.key])].into_iter().chain(score).collect();
        let mut values = Self { f, bools: vec![at.key.le(at.query)], ints, floats };
        for &[operation, a, b, c] in steps {
            // Only a score_mod gets more floats: a comparison of inexact ones could go either way.
            match operation % if score.is_some() { 6 } else { 3 } {
                0 | 1 => values.ints.push(values.int([operation / 6, a, b, c])),
                2 => values.bools.push(values.bool([operation / 6, a, b, c])),
                _ => values.floats.push(values.float([operation / 6, a, b, c])),
            }
        }
        values
    }

    fn int(&self, [operation, a, b, c]: Step) -> Expr<'f, i32> {
        let x = pick(&self.ints, a);
        let y = if c % 3 == 0 { self.f.constant(b as i32 % 41 - 8) } else { pick(&self.ints, b) };
        match operation % 16 {
            0 => x + y,
            1 => x - y,
            2 => x * y,
            3 => x.floor_div(y),
            4 => x.modulo(y),
            5 => x.min(y),
            6 => x.max(y),
            7 => x & y,
            8 => x | y,
            9 => x ^ y,
            10 => x << y,
            11 => x >> y,
            12 => -x.abs(),
            13 => self.f.load(0, &[x]),
            14 => ((x.to_f32() * 0.3).floor() + (y.to_f32() / 3.0).round_ties_even()).to_i32(),
            _ => pick(&self.bools, c).select(x, y),
        }
    }

    fn bool(&self, [operation, a, b, c]: Step) -> Expr<'f, bool> {
        let ([x, y], [p, q]) = ([a, b].map(|it| pick(&self.ints, it)), [b, c].map(|it| pick(&self.bools, it)));
        match operation % 8 {
            0 => x.lt(y),
            1 => x.le(y) | p,
            2 => x.modulo(3).eq(y.modulo(2)),
            3 => x.ne(y) & p,
            4 => (x & 1).eq(0) ^ p,
            5 => p.select(q, !q),
            6 => self.f.load::<f32>(1, &[x, y]).lt(0.3),
            _ => x.to_f32().abs().sqrt().le(y.to_f32()),
        }
    }

    fn float(&self, [operation, a, b, c]: Step) -> Expr<'f, f32> {
        let ([x, y], [i, j]) = ([a, b].map(|it| pick(&self.floats, it)), [b, c].map(|it| pick(&self.ints, it)));
        match operation % 15 {
            0 => x * 0.8 + y * 0.5,
            1 => x - y * 0.4,
            2 => x * y.tanh(),
            3 => x / (y * y + 1.0),
            4 => x.tanh().exp2(),
            5 => (x * x + 1.0).log2(),
            6 => (x * x + 1.0).sqrt(),
            7 => x.sin(),
            8 => (x + 0.5).cos(),
            9 => -(x - 0.3).abs(),
            10 => x.min(y * 0.5 + 0.3),
            11 => x.max(y * -0.5 - 0.3),
            12 => x + (i.modulo(5) - 2).to_f32() * 0.25,
            13 => x * 0.7 + self.f.load::<f32>(1, &[i, j]) * 0.7,
            _ => pick(&self.bools, c).select(x, y),
        }
    }
}

fn random_expressions(subject: &dyn Subject) -> Verdict {
    let steps = |count| proptest::collection::vec([0..1usize << 16, 0..1 << 16, 0..1 << 16, 0..1 << 16], count);
    let shapes = select(&[(70, 90), (3, 300), (130, 40)]);
    let cases = (select(usual(subject).collect::<Vec<_>>()), shapes, steps(8..40), steps(4..16), any::<[bool; 3]>());
    let write = |(case, (q_len, kv_len), of_score, of_mask, choices): (Case, _, Vec<Step>, Vec<Step>, [bool; 3])| {
        let score_mod = ScoreMod::new(|f, score, at| {
            let floats = Values::of(f, at, Some(score), &of_score).floats;
            floats.iter().rev().zip([0.7, 0.3, 0.15]).fold(score * 0.9, |sum, (&float, weight)| sum + float * weight)
        });
        let mask_mod = MaskMod::new(|f, at| {
            let Values { bools, ints, .. } = Values::of(f, at, None, &of_mask);
            bools[bools.len() - 1] | ints[ints.len() - 1].modulo(3).eq(0)
        });
        let tensors = [Captured::new(DType::I32, &[50], Contents::Between(-40, 90)), Captured::noise(&[3, 29])];
        let ([causal, deterministic, has_blocks], case) = (choices, case.lengths(q_len, kv_len).heads(2, 1, 2));
        let case = case.score_mod(score_mod, &tensors).mask_mod(mask_mod, &tensors).pass(Pass::Both);
        let case = case.with(|options| options.causal(causal).deterministic(deterministic));
        if has_blocks { case.blocks(Blocks::MADE, [64, 64]) } else { case }
    };
    holds(subject, if is_thrifty(subject) { 1 } else { 4 }, cases.prop_map(write))
}
