//! Index arithmetic that is written once and runs on either side: in a kernel, and on the host where tests see it.

use std::ops::{Add, BitAnd, Div, Mul, Rem, Shl, Shr, Sub};

use heedful_ptx::Val;

/// `i32` on the host, `Val<i32>` in a kernel.
pub(crate) trait Integer:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Rem<Output = Self>
    + BitAnd<Output = Self>
    + Shl<Output = Self>
    + Shr<Output = Self>
{
    /// A constant on the same side as `self`.
    fn constant(self, value: i32) -> Self;
    fn at_most(self, limit: Self) -> Self;
    fn at_least(self, limit: Self) -> Self;
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self;

    fn div_rem(self, divisor: Self) -> (Self, Self) {
        let quotient = self / divisor;
        (quotient, self - quotient * divisor)
    }
}

impl Integer for i32 {
    fn constant(self, value: i32) -> Self {
        value
    }

    fn at_most(self, limit: Self) -> Self {
        self.min(limit)
    }

    fn at_least(self, limit: Self) -> Self {
        self.max(limit)
    }

    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        if self < limit { then } else { otherwise }
    }
}

impl Integer for Val<'_, i32> {
    fn constant(self, value: i32) -> Self {
        self.kernel().value(value)
    }

    fn at_most(self, limit: Self) -> Self {
        self.min(limit)
    }

    fn at_least(self, limit: Self) -> Self {
        self.max(limit)
    }

    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        self.lt(limit).select(then, otherwise)
    }
}
