//! Which weights dropout keeps: a function of the seed and the weight's place alone, so that every device and the
//! backward pass agree, whatever their tiles.
//!
//! Each row draws two words from SplitMix64, and hashes its slots with them. The hash is cheap enough for an inner
//! loop, and asks nothing of how a kernel spreads weights over threads or lanes.

/// Dropout, as kernels need it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    /// The caller's seed.
    pub seed: u64,
    /// A weight whose hash is below this is dropped.
    pub threshold: u32,
    /// The factor on the weights that are kept.
    pub gain: f64,
}

impl Dropout {
    /// SplitMix64's step.
    pub const STEP: u64 = 0x9E37_79B9_7F4A_7C15;
    /// SplitMix64's mix: each round is `x = (x ^ x >> shift) · factor`.
    pub const ROW_ROUNDS: [(u32, u64); 3] = [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1)];
    /// The factors of [`hash`](Self::hash).
    pub const SLOT_FACTORS: [u32; 3] = [0x9E37_79B1, 0x85EB_CA6B, 0xC2B2_AE35];

    pub(crate) fn new(probability: f64, seed: u64) -> Self {
        let gain = if probability < 1.0 { 1.0 / (1.0 - probability) } else { 0.0 };
        Self { seed, threshold: (probability * 2f64.powi(32)).round() as u32, gain }
    }

    /// The words of the row whose log-sum-exp has this index.
    #[inline]
    pub fn row(&self, index: usize) -> [u32; 2] {
        let mix = |x: u64| Self::ROW_ROUNDS.iter().fold(x, |x, &(shift, factor)| (x ^ x >> shift).wrapping_mul(factor));
        // The seed is mixed first, so that neighbouring seeds do not give the same rows in another order.
        let words = mix(mix(self.seed).wrapping_add(Self::STEP.wrapping_mul(index as u64 + 1)));
        [words as u32, (words >> 32) as u32]
    }

    /// A uniform number for one weight.
    #[inline]
    pub fn hash(row: [u32; 2], slot: u32) -> u32 {
        let [first, second, third] = Self::SLOT_FACTORS;
        let x = slot.wrapping_mul(first).wrapping_add(row[0]);
        let x = (x ^ x >> 16 ^ row[1]).wrapping_mul(second);
        (x ^ x >> 13).wrapping_mul(third)
    }

    /// Whether one weight is kept.
    #[inline]
    pub fn keeps(&self, row: [u32; 2], slot: usize) -> bool {
        Self::hash(row, slot as u32) >= self.threshold
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIDE: usize = 1024;

    /// How many standard deviations the share of places where `holds` is true lies from `chance`.
    fn deviations(chance: f64, holds: impl Fn(usize, usize) -> bool) -> f64 {
        let places = (SIDE * SIDE) as f64;
        let count = (0..SIDE * SIDE).filter(|place| holds(place / SIDE, place % SIDE)).count() as f64;
        (count - chance * places).abs() / (places * chance * (1.0 - chance)).sqrt()
    }

    #[test]
    fn weights_are_dropped_at_the_rate_asked_for_and_independently() {
        for probability in [0.01, 0.1, 0.5] {
            let drops = |seed: u64, row: usize, slot: usize| {
                let dropout = Dropout::new(probability, seed);
                !dropout.keeps(dropout.row(row), slot)
            };
            assert!(deviations(probability, |row, slot| drops(0, row, slot)) < 4.0);
            let steps = [(1, 0, 0), (0, 1, 0), (0, 1, 1), (0, 8, 0)];
            for (seed, rows, slots) in steps.into_iter().chain((0..12).map(|power| (0, 0, 1 << power))) {
                let both = |row, slot| drops(0, row, slot) && drops(seed, row + rows, slot + slots);
                assert!(deviations(probability.powi(2), both) < 4.5, "{probability}, {seed}, {rows}, {slots}");
            }
        }
    }
}
