//! Index arithmetic that is written once and runs on either side: in a kernel, and on the host where tests see it.

use std::ops::{Add, BitAnd, Div, Mul, Rem, Shl, Shr, Sub};

use heedful_ptx::{Kernel, Val, arguments};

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

arguments! {
    /// A positive divisor as a multiplication and a shift, by the method of Granlund and Montgomery. A division takes
    /// some 25 instructions that wait for each other, even by a constant.
    pub(crate) struct Divisor => DivisorInKernel {
        pub value: i32,
        factor: u32,
        shift: i32,
    }
}

impl Divisor {
    /// From 1 to 2³¹.
    pub(crate) fn new(value: u32) -> Self {
        let shift = 31 + value.next_power_of_two().ilog2();
        Self { value: value.cast_signed(), factor: (1u64 << shift).div_ceil(value.into()) as u32, shift: shift as i32 }
    }

    pub(crate) fn constant(self, k: &Kernel) -> DivisorInKernel<'_> {
        DivisorInKernel { value: k.value(self.value), factor: k.value(self.factor), shift: k.value(self.shift) }
    }
}

impl<'k> DivisorInKernel<'k> {
    /// Of a number from 0 to 2³¹.
    pub(crate) fn quotient(&self, dividend: Val<'k, i32>) -> Val<'k, i32> {
        dividend.cast::<u32>().mul_wide(self.factor).unsigned_shr(self.shift).narrow()
    }

    pub(crate) fn div_rem(&self, dividend: Val<'k, i32>) -> (Val<'k, i32>, Val<'k, i32>) {
        let quotient = self.quotient(dividend);
        (quotient, dividend - quotient * self.value)
    }
}
