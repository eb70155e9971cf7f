//! The loop of each step. Operations that [`Simd`] lacks are written for one lane, and the compiler makes vectors of
//! them.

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

impl<S: Simd> Operand<S> {
    #[inline(always)]
    pub(super) fn at(self, [row, column]: [usize; 2]) -> *mut S::Vector {
        self.first.wrapping_add(row * self.per_row + column * self.per_column)
    }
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
                    let to = unsafe { slice::from_raw_parts_mut(self.to.at([row, 0]), self.columns) };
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
            Lanewise::Select => of_lanes!(self, |holds, a, b| -> i32 { if holds < 0 { a } else { b } }),
            Lanewise::FloatUnary(op) => self.float_unary(op),
            Lanewise::FloatBinary(op) => self.float_binary(op),
            Lanewise::FloatCompare(comparison) => self.compare::<f32>(comparison),
            Lanewise::IntUnary(op) => self.int_unary(op),
            Lanewise::IntBinary(op) => self.int_binary(op),
            Lanewise::IntCompare(comparison) => self.compare::<i32>(comparison),
            Lanewise::Distance => of_lanes!(self, |a, b| -> i32 { a.wrapping_sub(b).wrapping_abs() }),
            Lanewise::ScaledDifference => of_vectors!(self, |a, b, c| simd.mul(difference(simd, a, b), c)),
            Lanewise::ScaledDistance => of_vectors!(self, |a, b, c| simd.mul(simd.abs(difference(simd, a, b)), c)),
            Lanewise::ScaledTanh => {
                let factors = self.factors();
                of_vectors!(self, |a| scaled_tanh(simd, a, factors)[0]);
            }
            Lanewise::ScaledTanhAndSlope => {
                let factors = self.factors();
                self.map_to(
                    [self.to, (self.from)(5)],
                    #[inline(always)]
                    move |[a]| scaled_tanh(simd, a, factors),
                );
            }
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

    /// The four operands after the first, which do not vary.
    #[inline(always)]
    fn factors(&self) -> [S::Vector; 4] {
        // SAFETY: every step has a row and a column.
        std::array::from_fn(|nth| unsafe { *(self.from)(nth + 1).first })
    }

    /// Writes a function of the first `N` operands.
    #[inline(always)]
    fn map<const N: usize>(&self, function: impl Fn([S::Vector; N]) -> S::Vector) {
        self.map_to(
            [self.to],
            #[inline(always)]
            move |vectors| [function(vectors)],
        );
    }

    #[inline(always)]
    fn map_to<const N: usize, const M: usize>(
        &self,
        to: [Operand<S>; M],
        function: impl Fn([S::Vector; N]) -> [S::Vector; M],
    ) {
        let from: [_; N] = std::array::from_fn(&self.from);
        let is_flat = from.iter().chain(&to).all(|it| it.per_row == it.per_column * self.columns);
        let (rows, columns) = if is_flat { (1, self.rows * self.columns) } else { (self.rows, self.columns) };
        // The longer side gets the inner loop.
        let sides = |[of_rows, of_columns]: [usize; 2]| {
            if rows > columns { [of_columns, of_rows] } else { [of_rows, of_columns] }
        };
        let [outer, inner] = sides([rows, columns]);
        let cursor = |it: Operand<S>| {
            let [far, near] = sides([it.per_row, it.per_column]).map(|vectors| vectors * size_of::<S::Vector>());
            Cursor { at: it.first, strides: [near, far.wrapping_sub(near * inner)] }
        };
        let cursors = (from.map(cursor), to.map(cursor));
        self.simd.enter(
            #[inline(always)]
            move || {
                let (mut from, mut to) = cursors;
                for _ in 0..outer {
                    for _ in 0..inner {
                        let mut vectors = [S::Vector::zeroed(); N];
                        for nth in 0..N {
                            // SAFETY: `new` was promised these rows and columns.
                            vectors[nth] = unsafe { *from[nth].advance(0) };
                        }
                        let results = function(vectors);
                        for nth in 0..M {
                            // SAFETY: likewise.
                            unsafe { *to[nth].advance(0) = results[nth] };
                        }
                    }
                    for nth in 0..N {
                        from[nth].advance(1);
                    }
                    for nth in 0..M {
                        to[nth].advance(1);
                    }
                }
            },
        );
    }
}

struct Cursor<V> {
    at: *mut V,
    /// In bytes: along the inner loop, and from its end to its next start.
    strides: [usize; 2],
}

impl<V> Cursor<V> {
    /// Returns where it was.
    #[inline(always)]
    fn advance(&mut self, stride: usize) -> *mut V {
        let next = self.at.wrapping_byte_add(self.strides[stride]);
        std::mem::replace(&mut self.at, next)
    }
}

#[inline(always)]
fn scaled_tanh<S: Simd>(simd: S, product: S::Vector, [factor, over, cap, both]: [S::Vector; 4]) -> [S::Vector; 2] {
    let x = simd.mul(product, factor);
    let tanh = math::tanh(simd, simd.mul(x, over));
    let slope = simd.mul(simd.sub(simd.splat(1.0), simd.mul(tanh, tanh)), both);
    [simd.product_or(tanh, cap, simd.mul(x, both)), slope]
}

/// Of integers, as a float.
#[inline(always)]
fn difference<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
    lanewise(simd, [a, b], |[a, b]: [i32; 2]| a.wrapping_sub(b) as f32)
}
