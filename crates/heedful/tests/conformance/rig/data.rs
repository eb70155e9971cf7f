//! The values of the inputs.

use super::{Case, Role};

/// What the scores look like, at the default scale.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Data {
    /// Standard normal q, k and v.
    Normal,
    /// Scores that span about ±200, as in real models.
    Large,
    /// This constant is added to every score.
    Shifted(f32),
    /// Scores change by `step` after every `tile` keys: one way for most queries, and the other for every third.
    Steps { tile: usize, step: f32 },
}

impl Data {
    pub(super) fn value(self, case: &Case, role: Role, index: [usize; 4]) -> f32 {
        /// Leaves k room for tall staircases within the range of f16.
        const STEP_GAIN: f32 = 64.0;
        let [_, position, _, channel] = index;
        let unscale = || (case.head_dim as f32).sqrt();
        match (self, role, channel) {
            (Self::Large, Role::Q | Role::K, _) => 8.0 * noise(case.seed, role, index),
            (Self::Shifted(shift), Role::Q, 0) => (shift.abs() * unscale()).sqrt(),
            (Self::Shifted(shift), Role::K, 0) => (shift.abs() * unscale()).sqrt().copysign(shift),
            (Self::Steps { .. }, Role::Q, 0) if position % 3 == 2 => -STEP_GAIN,
            (Self::Steps { .. }, Role::Q, 0) => STEP_GAIN,
            (Self::Steps { tile, step }, Role::K, 0) => (position / tile) as f32 * step * unscale() / STEP_GAIN,
            _ => noise(case.seed, role, index),
        }
    }
}

/// Bits that depend only on the arguments, so that a case keeps its values as it is shrunk or laid out anew, and a
/// test can name any element.
pub(super) fn hash(seed: u64, role: Role, [batch, position, head, channel]: [usize; 4]) -> u64 {
    let mix = |state: u64, word: u64| {
        let product = u128::from(state ^ word ^ 0x243F_6A88_85A3_08D3) * 0x9E37_79B9_7F4A_7C15;
        product as u64 ^ (product >> 64) as u64
    };
    let row = mix(mix(mix(seed, 0), (batch as u64) << 32 | head as u64), (position as u64) << 8 | role as u64);
    mix(mix(row, channel as u64), 0)
}

/// A nearly normal number, from the [`hash`].
pub(crate) fn noise(seed: u64, role: Role, index: [usize; 4]) -> f32 {
    let bits = hash(seed, role, index);
    // The sum of four uniform numbers has mean 2 and variance 1/3.
    let sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    (sum as f32 / 65536.0 - 2.0) * 3f32.sqrt()
}
