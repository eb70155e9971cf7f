//! The floats of block-scaled formats: elements of 4 and 6 bits, and scales that are powers of two.

/// These have no infinity and no NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Narrow {
    E2m1,
    E2m3,
    E3m2,
}

impl Narrow {
    /// The widths of the exponent and of the fraction.
    fn fields(self) -> (usize, usize) {
        match self {
            Self::E2m1 => (2, 1),
            Self::E2m3 => (2, 3),
            Self::E3m2 => (3, 2),
        }
    }

    pub(crate) fn bits(self) -> usize {
        let (exponent, fraction) = self.fields();
        1 + exponent + fraction
    }

    /// Of the low bits of `bits`.
    pub(crate) fn value(self, bits: u64) -> f32 {
        let (exponent_bits, fraction_bits) = self.fields();
        let (exponent, fraction) =
            (bits >> fraction_bits & ((1 << exponent_bits) - 1), bits & ((1 << fraction_bits) - 1));
        let steps = if exponent == 0 { fraction } else { (fraction | 1 << fraction_bits) << (exponent - 1) };
        let magnitude = steps as f32 / (1u32 << ((1 << (exponent_bits - 1)) - 2 + fraction_bits)) as f32;
        if bits >> (self.bits() - 1) & 1 == 1 { -magnitude } else { magnitude }
    }
}

/// The value of a `ue8m0`.
pub(crate) fn power_of_two(bits: u64) -> f32 {
    match bits as u8 {
        0 => f32::MIN_POSITIVE / 2.0,
        u8::MAX => f32::NAN,
        exponent => f32::from_bits(u32::from(exponent) << 23),
    }
}
