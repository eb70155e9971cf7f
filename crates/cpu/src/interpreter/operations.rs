//! The loop of each step. Operations that [`Simd`] lacks are written for one lane, and the compiler makes vectors of them.

use std::slice;

use bytemuck::{Pod, Zeroable};
use heedful_core::expr::{Binary, Comparison, Unary};

use super::math;
use super::program::Lanewise;
use crate::simd::{Simd, lanewise};

/// A register or a tile. Its stride is 0 along a side where it does not vary.
#[derive(Clone, Copy)]
pub(super) struct Operand<S: Simd> {
    pub first: *mut S::Vector,
    pub per_row: usize,
    pub per_column: usize,
}

/// What one step reads and writes: `rows` rows of `columns` vectors.
pub(super) struct Operands<S: Simd, From> {
    pub simd: S,
    pub rows: usize,
    pub columns: usize,
    pub to: Operand<S>,
    pub from: From,
}

macro_rules! of_lanes {
    ($all:ident, |$($lane:ident),*| -> $type:ty { $body:expr }) => {{
        let simd = $all.simd;
        $all.map(
            #[inline(always)]
            move |[$($lane),*]| lanewise(simd, [$($lane),*], #[inline(always)] |[$($lane),*]: [$type; _]| $body),
        )
    }};
}

macro_rules! of_vectors {
    ($all:ident, |$($vector:ident),*| $body:expr) => {
        $all.map(#[inline(always)] move |[$($vector),*]| $body)
    };
}

impl<S: Simd, From: Fn(usize) -> Operand<S>> Operands<S, From> {
    /// # Safety
    /// Each operand must reach so many rows and columns, which nothing else uses meanwhile.
    #[inline(always)]
    pub(super) unsafe fn new(simd: S, [rows, columns]: [usize; 2], to: Operand<S>, from: From) -> Self {
        Self { simd, rows, columns, to, from }
    }

    #[inline(always)]
    pub(super) fn fill(&self, bits: u32) {
        self.each_row([bits], |bits, lanes| lanes[..S::LANES].fill(bits));
    }

    #[inline(always)]
    pub(super) fn fill_rows(&self, numbers: impl Iterator<Item = i32>) {
        self.each_row(numbers, |number, lanes| lanes[..S::LANES].fill(number));
    }

    #[inline(always)]
    pub(super) fn count_from(&self, first: i32) {
        self.each_row([first], |first, lanes| {
            for (index, vector) in lanes.chunks_exact_mut(S::LANES).enumerate() {
                for lane in 0..S::LANES {
                    // Where it does not vary along the keys, it is the first's in every lane.
                    vector[lane] = first.wrapping_add(((index * S::LANES + lane) * self.to.per_column) as i32);
                }
            }
        });
    }

    /// Shows `write` the lanes of each row of the result, with that row's item.
    #[inline(always)]
    pub(super) fn each_row<T, Lane: Pod>(&self, items: impl IntoIterator<Item = T>, write: impl Fn(T, &mut [Lane])) {
        self.simd.enter(
            #[inline(always)]
            || {
                for (row, item) in (0..self.rows).zip(items) {
                    // SAFETY: `new` was promised these rows and columns.
                    let to =
                        unsafe { slice::from_raw_parts_mut(self.to.first.add(row * self.to.per_row), self.columns) };
                    write(item, bytemuck::cast_slice_mut(to));
                }
            },
        );
    }

    #[inline(always)]
    pub(super) fn apply(&self, op: Lanewise) {
        let simd = self.simd;
        match op {
            Lanewise::Copy => of_vectors!(self, |a| a),
            Lanewise::Select => of_lanes!(self, |holds, a, b| -> i32 { holds & a | !holds & b }),
            Lanewise::FloatUnary(op) => self.float_unary(op),
            Lanewise::FloatBinary(op) => self.float_binary(op),
            Lanewise::FloatCompare(comparison) => self.compare::<f32>(comparison),
            Lanewise::IntUnary(op) => self.int_unary(op),
            Lanewise::IntBinary(op) => self.int_binary(op),
            Lanewise::IntCompare(comparison) => self.compare::<i32>(comparison),
            Lanewise::Distance => of_lanes!(self, |a, b| -> i32 { a.wrapping_sub(b).wrapping_abs() }),
            Lanewise::TanhOfProduct => of_vectors!(self, |a, b| math::tanh(simd, simd.mul(a, b))),
            Lanewise::ProductOrElse => of_vectors!(self, |a, b, c, d| simd.product_or(a, b, simd.mul(c, d))),
            Lanewise::ProductUnlessZero => of_vectors!(self, |a, b| simd.product_or(a, b, simd.zero())),
        }
    }

    #[inline(always)]
    fn float_unary(&self, op: Unary) {
        let simd = self.simd;
        match op {
            Unary::Neg => of_lanes!(self, |a| -> f32 { -a }),
            Unary::Abs => of_vectors!(self, |a| simd.abs(a)),
            Unary::Exp2 => of_vectors!(self, |a| math::exp2(simd, a)),
            Unary::Log2 => of_vectors!(self, |a| math::log2(simd, a)),
            Unary::Sqrt => of_lanes!(self, |a| -> f32 { a.sqrt() }),
            Unary::Tanh => of_vectors!(self, |a| math::tanh(simd, a)),
            Unary::Sin => of_vectors!(self, |a| math::sin(simd, a)),
            Unary::Cos => of_vectors!(self, |a| math::cos(simd, a)),
            Unary::Floor => of_lanes!(self, |a| -> f32 { a.floor() }),
            Unary::Round => of_vectors!(self, |a| math::round(simd, a)),
            Unary::ToInt => of_lanes!(self, |a| -> f32 { math::to_int(a) }),
            Unary::Not | Unary::ToFloat => unreachable!("{op:?} takes no float"),
        }
    }

    #[inline(always)]
    fn int_unary(&self, op: Unary) {
        match op {
            Unary::Not => of_lanes!(self, |a| -> i32 { !a }),
            Unary::Neg => of_lanes!(self, |a| -> i32 { a.wrapping_neg() }),
            Unary::Abs => of_lanes!(self, |a| -> i32 { a.wrapping_abs() }),
            Unary::ToFloat => of_lanes!(self, |a| -> i32 { a as f32 }),
            Unary::Exp2
            | Unary::Log2
            | Unary::Sqrt
            | Unary::Tanh
            | Unary::Sin
            | Unary::Cos
            | Unary::Floor
            | Unary::Round
            | Unary::ToInt => unreachable!("{op:?} takes only floats"),
        }
    }

    #[inline(always)]
    fn float_binary(&self, op: Binary) {
        let simd = self.simd;
        match op {
            Binary::Add => of_vectors!(self, |a, b| simd.add(a, b)),
            Binary::Sub => of_vectors!(self, |a, b| simd.sub(a, b)),
            Binary::Mul => of_vectors!(self, |a, b| simd.mul(a, b)),
            Binary::Div => of_vectors!(self, |a, b| simd.div(a, b)),
            Binary::Min => of_vectors!(self, |a, b| simd.min(a, b)),
            Binary::Max => of_vectors!(self, |a, b| simd.max(a, b)),
            Binary::FloorDiv | Binary::Mod | Binary::And | Binary::Or | Binary::Xor | Binary::Shl | Binary::Shr => {
                unreachable!("{op:?} takes no floats")
            }
        }
    }

    #[inline(always)]
    fn int_binary(&self, op: Binary) {
        macro_rules! as_defined {
            ($op:ident) => {
                of_lanes!(self, |a, b| -> i32 { Binary::$op.of_ints(a, b) })
            };
        }
        match op {
            Binary::Add => as_defined!(Add),
            Binary::Sub => as_defined!(Sub),
            Binary::Mul => as_defined!(Mul),
            Binary::Min => as_defined!(Min),
            Binary::Max => as_defined!(Max),
            Binary::And => as_defined!(And),
            Binary::Or => as_defined!(Or),
            Binary::Xor => as_defined!(Xor),
            Binary::Shl => as_defined!(Shl),
            Binary::Shr => as_defined!(Shr),
            Binary::FloorDiv => of_lanes!(self, |a, b| -> i32 { math::floor_div(a, b) }),
            Binary::Mod => of_lanes!(self, |a, b| -> i32 { math::modulo(a, b) }),
            Binary::Div => unreachable!("only floats are divided exactly"),
        }
    }

    #[inline(always)]
    fn compare<T: Pod + PartialOrd>(&self, comparison: Comparison) {
        match comparison {
            Comparison::Lt => of_lanes!(self, |a, b| -> T { -i32::from(a < b) }),
            Comparison::Le => of_lanes!(self, |a, b| -> T { -i32::from(a <= b) }),
            Comparison::Eq => of_lanes!(self, |a, b| -> T { -i32::from(a == b) }),
            Comparison::Ne => of_lanes!(self, |a, b| -> T { -i32::from(a != b) }),
        }
    }

    /// Writes a function of the first `N` operands.
    #[inline(always)]
    fn map<const N: usize>(&self, function: impl Fn([S::Vector; N]) -> S::Vector) {
        let (to, from): (_, [_; N]) = (self.to, std::array::from_fn(&self.from));
        let is_flat = from.iter().chain([&to]).all(|it| it.per_row == it.per_column * self.columns);
        let (rows, columns) = if is_flat { (1, self.rows * self.columns) } else { (self.rows, self.columns) };
        // The longer side gets the inner loop.
        let sides = |[of_rows, of_columns]: [usize; 2]| {
            if rows > columns { [of_columns, of_rows] } else { [of_rows, of_columns] }
        };
        let walk = |it: Operand<S>| (it.first, sides([it.per_row, it.per_column]));
        let ([outer, inner], mut to, mut from) = (sides([rows, columns]), walk(to), from.map(walk));
        self.simd.enter(
            #[inline(always)]
            move || {
                for _ in 0..outer {
                    for index in 0..inner {
                        let mut vectors = [S::Vector::zeroed(); N];
                        for (vector, (first, [_, stride])) in vectors.iter_mut().zip(from) {
                            // SAFETY: `new` was promised these rows and columns.
                            *vector = unsafe { *first.wrapping_add(index.wrapping_mul(stride)) };
                        }
                        // SAFETY: likewise.
                        unsafe { *to.0.wrapping_add(index.wrapping_mul(to.1[1])) = function(vectors) };
                    }
                    for (first, [stride, _]) in from.iter_mut().chain([&mut to]) {
                        *first = first.wrapping_add(*stride);
                    }
                }
            },
        );
    }
}
