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

    /// The bits of the nearest number, with ties to even. A NaN becomes the largest.
    pub(crate) fn nearest(self, value: f32) -> u64 {
        let sign = 1 << (self.bits() - 1);
        let is_past = |&bits: &u64| {
            let middle = (self.value(bits) + self.value(bits + 1)) / 2.0;
            value.is_nan() || value.abs() > middle || value.abs() == middle && bits % 2 == 1
        };
        (0..sign - 1).take_while(is_past).count() as u64
            | if value.is_sign_negative() && !value.is_nan() { sign } else { 0 }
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

/// The `ue8m0` next to the magnitude of `value`. What is too large becomes a NaN, unless it `stays_finite`.
pub(crate) fn to_power_of_two(value: f32, rounds_up: bool, stays_finite: bool) -> u64 {
    let below = u64::from(value.abs().to_bits() >> 23);
    let bits = below + u64::from(rounds_up && value.abs() > power_of_two(below));
    bits.min(if stays_finite && !value.is_nan() { 0xfe } else { 0xff })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_number_survives_a_round_trip_and_the_largest_are_those_of_the_standard() {
        for (narrow, least, largest) in
            [(Narrow::E2m1, 0.5, 6.0), (Narrow::E2m3, 0.125, 7.5), (Narrow::E3m2, 0.0625, 28.0)]
        {
            (0..1 << narrow.bits()).for_each(|bits| assert_eq!(narrow.nearest(narrow.value(bits)), bits));
            assert_eq!((narrow.value(1), narrow.value(narrow.nearest(f32::INFINITY))), (least, largest));
        }
        (0..256).for_each(|bits| assert_eq!(to_power_of_two(power_of_two(bits), true, true), bits));
    }
}
