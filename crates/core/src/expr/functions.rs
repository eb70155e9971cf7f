//! The named operations of an [`Expr`]. Most that are not [nodes](Node) are written here from those, once for all devices.

#![expect(missing_docs, reason = "those with no comment mean what they do on Rust's numbers")]

use std::f32::consts::{LN_2, LOG2_E};

use super::{Binary, Comparison, Expr, Node, Number, Operand, Unary, Value};

impl<'f> Expr<'f, bool> {
    /// `then` where this holds, and `otherwise` elsewhere. The one not chosen has no effect, on gradients either.
    #[doc(alias("where"))]
    pub fn select<T: Value>(self, then: impl Operand<'f, T>, otherwise: impl Operand<'f, T>) -> Expr<'f, T> {
        let (then, otherwise) = (then.expr(self.builder), otherwise.expr(self.builder));
        self.builder.push(Node::Select(self.id, then.id, otherwise.id))
    }
}

impl<'f, T: Number> Expr<'f, T> {
    pub fn lt(self, other: impl Operand<'f, T>) -> Expr<'f, bool> {
        self.compare(Comparison::Lt, other)
    }

    pub fn le(self, other: impl Operand<'f, T>) -> Expr<'f, bool> {
        self.compare(Comparison::Le, other)
    }

    pub fn gt(self, other: impl Operand<'f, T>) -> Expr<'f, bool> {
        other.expr(self.builder).lt(self)
    }

    pub fn ge(self, other: impl Operand<'f, T>) -> Expr<'f, bool> {
        other.expr(self.builder).le(self)
    }

    pub fn eq(self, other: impl Operand<'f, T>) -> Expr<'f, bool> {
        self.compare(Comparison::Eq, other)
    }

    pub fn ne(self, other: impl Operand<'f, T>) -> Expr<'f, bool> {
        self.compare(Comparison::Ne, other)
    }

    pub fn min(self, other: impl Operand<'f, T>) -> Self {
        self.binary(Binary::Min, other)
    }

    pub fn max(self, other: impl Operand<'f, T>) -> Self {
        self.binary(Binary::Max, other)
    }

    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }
}

impl<'f> Expr<'f, i32> {
    /// Python's `//`, which rounds down. A divisor of 0 gives 0.
    pub fn floor_div(self, divisor: impl Operand<'f, i32>) -> Self {
        self.binary(Binary::FloorDiv, divisor)
    }

    /// Python's `%`, which has the divisor's sign. A divisor of 0 gives 0.
    pub fn modulo(self, divisor: impl Operand<'f, i32>) -> Self {
        self.binary(Binary::Mod, divisor)
    }

    pub fn to_f32(self) -> Expr<'f, f32> {
        self.unary(Unary::ToFloat)
    }
}

macro_rules! nodes {
    ($($method:ident: $op:ident,)*) => {$(
        pub fn $method(self) -> Self {
            self.unary(Unary::$op)
        }
    )*};
}

impl<'f> Expr<'f, f32> {
    nodes! {
        exp2: Exp2,
        log2: Log2,
        sqrt: Sqrt,
        tanh: Tanh,
        sin: Sin,
        cos: Cos,
        floor: Floor,
        round_ties_even: Round,
    }

    /// Like `as i32`.
    pub fn to_i32(self) -> Expr<'f, i32> {
        self.unary(Unary::ToInt)
    }

    pub fn ceil(self) -> Self {
        -(-self).floor()
    }

    pub fn trunc(self) -> Self {
        self.lt(0.0).select(self.ceil(), self.floor())
    }

    pub fn exp(self) -> Self {
        (self * LOG2_E).exp2()
    }

    pub fn ln(self) -> Self {
        self.log2() * LN_2
    }

    pub fn powi(self, exponent: i32) -> Self {
        let (mut power, mut square, mut left) = (self.builder.constant(1.0), self, exponent.unsigned_abs());
        while left > 0 {
            power = if left % 2 == 1 { power * square } else { power };
            (square, left) = (square * square, left / 2);
        }
        if exponent < 0 { 1.0 / power } else { power }
    }

    pub fn powf(self, exponent: impl Operand<'f, f32>) -> Self {
        let exponent = exponent.expr(self.builder);
        let magnitude = (exponent * self.abs().log2()).exp2();
        let half = exponent * 0.5;
        let of_negative = half.floor().eq(half).select(magnitude, -magnitude);
        let of_negative = exponent.floor().eq(exponent).select(of_negative, f32::NAN);
        // A first power is the only one with a slope at 0 that is neither 0 nor infinite.
        let of_zero = exponent.eq(1.0).select(self, exponent.gt(0.0).select(0.0, f32::INFINITY));
        exponent.eq(0.0).select(1.0, self.lt(0.0).select(of_negative, self.eq(0.0).select(of_zero, magnitude)))
    }

    /// `1 / (1 + e⁻ˣ)`.
    pub fn sigmoid(self) -> Self {
        let (is_negative, magnitude) = self.sign_and_magnitude();
        let small = (-magnitude).exp();
        is_negative.select(small, 1.0) / (1.0 + small)
    }

    /// The error function, to within 2 × 10⁻⁷, by formula 7.1.26 of Abramowitz and Stegun.
    pub fn erf(self) -> Self {
        const COEFFICIENTS: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
        let (is_negative, magnitude) = self.sign_and_magnitude();
        let t = 1.0 / (1.0 + 0.327_591_1 * magnitude);
        let series = COEFFICIENTS.into_iter().fold(self.builder.constant(0.0), |sum, term| (sum + term) * t);
        let erf = 1.0 - series * (-(self * self)).exp();
        is_negative.select(-erf, erf)
    }

    /// Unlike that of `abs`, the magnitude's slope at 0 is 1, as a smooth function of the two needs.
    fn sign_and_magnitude(self) -> (Expr<'f, bool>, Self) {
        let is_negative = self.lt(0.0);
        (is_negative, is_negative.select(-self, self))
    }
}
