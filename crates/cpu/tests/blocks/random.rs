//! Random masks, of the operations that every device rounds alike.

use heedful_core::expr::{Builder, Expr, Indices};
use heedful_core::{Extras, MaskMod, View};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

const INTEGERS: [i32; 16] = [0, 1, -1, 2, 3, 5, -7, 16, 31, 32, 64, 100, -128, 1 << 24, i32::MAX, i32::MIN];
const FLOATS: [f32; 8] = [0.0, 0.1, -0.5, 3.0, 70.5, 3e38, f32::INFINITY, f32::NAN];

/// A function, and what it may load from.
pub(crate) struct Random {
    pub function: MaskMod,
    documents: Vec<i32>,
    chosen: Vec<bool>,
    levels: Vec<f32>,
    reads: [bool; 3],
}

impl Random {
    pub(crate) fn new(seed: u64) -> Self {
        let (mut rng, mut reads) = (SmallRng::seed_from_u64(seed), [false; 3]);
        let mut documents: Vec<_> = (0..300).map(|_| rng.random_range(-2..6)).collect();
        documents[..250].sort_unstable();
        let chosen = (0..5 * 40).map(|at| at % 40 > 20 || rng.random_bool(0.1)).collect();
        let levels = (0..50).map(|at| if at < 8 { FLOATS[at] } else { at as f32 * 0.7 }).collect();
        let function = MaskMod::new(|f, at| Writer { f, at, rng, reads: &mut reads }.bool(4)).unwrap();
        Self { function, documents, chosen, levels, reads }
    }

    pub(crate) fn tensors(&self) -> Extras<View<'_>> {
        let all =
            [View::vector(&self.documents), View::matrix(&self.chosen, [5, 40]).unwrap(), View::vector(&self.levels)];
        let read = (0..).zip(all).filter(|&(nth, _)| self.reads[usize::from(nth)]);
        read.fold(Extras::new(), |extras, (nth, tensor)| extras.mask_tensor(nth, tensor))
    }
}

struct Writer<'f, 'a> {
    f: &'f Builder,
    at: Indices<'f>,
    rng: SmallRng,
    reads: &'a mut [bool; 3],
}

impl<'f> Writer<'f, '_> {
    fn bool(&mut self, depth: usize) -> Expr<'f, bool> {
        let less = depth.saturating_sub(1);
        match self.rng.random_range(0..if depth == 0 { 4 } else { 13 }) {
            0 => self.int(less).lt(self.int(less)),
            1 => self.int(less).le(self.int(less)),
            2 => self.int(less).eq(self.int(less)),
            3 => self.int(less).ne(self.int(less)),
            4 => self.float(less).lt(self.float(less)),
            5 => self.float(less).le(self.float(less)),
            6 => self.float(less).eq(self.float(less)),
            7 => self.float(less).ne(self.float(less)),
            8 => self.bool(less) & self.bool(less),
            9 => self.bool(less) | self.bool(less),
            10 => self.bool(less) ^ self.bool(less),
            11 => !self.bool(less),
            _ => self.load(1, 2, less),
        }
    }

    fn int(&mut self, depth: usize) -> Expr<'f, i32> {
        let less = depth.saturating_sub(1);
        let (a, constant) = (self.at, self.f.constant(*INTEGERS.choose(&mut self.rng).unwrap()));
        if depth == 0 {
            let leaves =
                [a.query, a.key, a.query, a.key, a.query - a.key, a.key + constant, constant, a.head - a.batch];
            return *leaves.choose(&mut self.rng).unwrap();
        }
        let a = self.int(less);
        let b = if self.rng.random() { constant } else { self.int(less) };
        match self.rng.random_range(0..18) {
            0 => a + b,
            1 => a - b,
            2 => a * b,
            3 => a.floor_div(b),
            4 => a.modulo(b),
            5 => a.min(b),
            6 => a.max(b),
            7 => a & b,
            8 => a | b,
            9 => a ^ b,
            10 => a << b,
            11 => a >> b,
            12 => -a,
            13 => a.abs(),
            14 => self.bool(less).select(a, b),
            15 => self.float(less).to_i32(),
            16 => self.load(0, 1, less),
            _ => a,
        }
    }

    fn float(&mut self, depth: usize) -> Expr<'f, f32> {
        let Some(less) = depth.checked_sub(1) else { return self.int(0).to_f32() };
        let a = self.float(less);
        let b =
            if self.rng.random() { self.f.constant(*FLOATS.choose(&mut self.rng).unwrap()) } else { self.float(less) };
        match self.rng.random_range(0..14) {
            0 => a + b,
            1 => a - b,
            2 => a * b,
            3 => a / b,
            // With a NaN, these two may give either operand.
            4 => self.int(less).to_f32().min(self.int(less).to_f32()),
            5 => self.int(less).to_f32().max(20.5),
            6 => -a,
            7 => a.abs(),
            8 => a.sqrt(),
            9 => a.floor(),
            10 => a.round_ties_even(),
            11 => self.bool(less).select(a, b),
            12 => self.load(2, 1, less),
            _ => self.int(less).to_f32(),
        }
    }

    fn load<T: heedful_core::expr::Value>(&mut self, nth: usize, rank: usize, depth: usize) -> Expr<'f, T> {
        self.reads[nth] = true;
        let indices: Vec<_> = (0..rank).map(|_| self.int(depth)).collect();
        self.f.load(nth, &indices)
    }
}
