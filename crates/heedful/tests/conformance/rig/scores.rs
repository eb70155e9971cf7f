//! The tensors that change scores, as plain data.

use heedful::{DType, bf16, f16};

use super::data::hash;
use super::{Role, noise};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Scores {
    pub bias: Option<Bias>,
    pub mask: Option<Mask>,
    pub slopes: Option<Slopes>,
    /// The number that the sinks lie around.
    pub sinks: Option<f32>,
    /// What the seed tensor holds.
    pub seed: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mask {
    /// Which of `[batch, heads, q_len, slots]` have size 1.
    pub broadcast: [bool; 4],
    pub hidden: Hidden,
}

/// Noise, apart from the keys that `mask` hides.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Bias {
    pub mask: Mask,
    /// Or else of q's dtype.
    pub is_f32: bool,
    /// Whether those get the lowest finite number, as in transformers, or −∞.
    pub stays_finite: bool,
}

/// Which keys are hidden.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hidden {
    Nothing,
    /// This share of them, at random.
    Scattered(f32),
    /// About half of the squares with this side, which a kernel may skip.
    Squares(usize),
    /// All but one key in each square with this side, which a kernel must not skip.
    AllButOne(usize),
    /// Every third row, and the first keys of the others.
    RowsAndFirst(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Slopes {
    ByHead,
    BySequenceAndHead,
}

impl Mask {
    pub(crate) const fn new(hidden: Hidden) -> Self {
        Self { broadcast: [false; 4], hidden }
    }

    pub(super) fn shape(self, whole: [usize; 4]) -> [usize; 4] {
        std::array::from_fn(|axis| if self.broadcast[axis] { 1 } else { whole[axis] })
    }

    fn hides(self, seed: u64, role: Role, index @ [batch, head, query, slot]: [usize; 4]) -> bool {
        let of_square = |side: usize| hash(seed, role, [batch, head, query / side, slot / side]) as usize;
        match self.hidden {
            Hidden::Nothing => false,
            Hidden::Scattered(share) => ((hash(!seed, role, index) >> 48) as f32) < share * 65536.0,
            Hidden::Squares(side) => of_square(side).is_multiple_of(2),
            Hidden::AllButOne(side) => of_square(side) % (side * side) != query % side * side + slot % side,
            Hidden::RowsAndFirst(keys) => query % 3 == 1 || slot < keys,
        }
    }

    /// Any byte but 0 is true.
    pub(crate) fn value(self, seed: u64, index: [usize; 4]) -> f32 {
        if self.hides(seed, Role::Mask, index) { 0.0 } else { [1.0, 1.0, 2.0, 128.0, 255.0][(index[2] + index[3]) % 5] }
    }
}

impl Bias {
    pub(crate) const NOISE: Self = Self { mask: Mask::new(Hidden::Nothing), is_f32: true, stays_finite: false };

    pub(super) fn dtype(self, of_q: DType) -> DType {
        if self.is_f32 { DType::F32 } else { of_q }
    }

    pub(crate) fn value(self, of_q: DType, seed: u64, index: [usize; 4]) -> f32 {
        match self.dtype(of_q) {
            _ if !self.mask.hides(seed, Role::Bias, index) => 2.0 * noise(seed, Role::Bias, index),
            _ if !self.stays_finite => f32::NEG_INFINITY,
            DType::F16 => f16::MIN.to_f32(),
            DType::BF16 => bf16::MIN.to_f32(),
            _ => f32::MIN,
        }
    }
}

impl Slopes {
    /// From 1/2 down to 1/256, as in models, and now and then one that favours distant keys.
    pub(super) fn value(seed: u64, index: [usize; 4]) -> f32 {
        match hash(seed, Role::AlibiSlopes, index) % 16 {
            15 => -0.01,
            step => 0.5f32.powf(1.0 + step as f32 / 2.0),
        }
    }
}
