//! Which attention kernel a problem gets, and which ones tests take for all.

use heedful_core::{Attention, DType, DeviceView, Error, Gradients, Problem, Result};

use super::backward::NARROW_WIDTH;
use super::{blackwell, hopper};
use crate::{Backward, BackwardKernel, Card, Family, Features, Forward, ForwardKernel};

impl ForwardKernel {
    /// The fastest known for `problem` wherever its tensors lie, or why there is none.
    pub fn for_problem(card: &Card, problem: &Problem) -> Result<Self> {
        Self::with_features(card, problem, Features::of(problem))
    }

    /// The fastest known for a call.
    pub fn for_call(card: &Card, attention: &Attention<DeviceView>) -> Result<Self> {
        let general = || Self::with_features(card, attention.problem(), Features::of_call(attention));
        Forward::<hopper::LatentTiling>::if_suited(card, attention).map(Self::Latent).map_or_else(general, Ok)
    }

    fn with_features(card: &Card, problem: &Problem, features: Features) -> Result<Self> {
        let ampere = || Forward::for_problem(card, problem, features).map(Self::Ampere);
        if features.indices || features.record.is_some() {
            return ampere();
        }
        if card.family == Family::Hopper
            && let Some(kernel) = Forward::<hopper::EightBitTiling>::if_suited(card, problem, features)
        {
            return Ok(Self::EightBit(kernel));
        }
        if card.family == Family::Hopper
            && let Some(kernel) = Forward::<hopper::DecodeTiling>::if_suited(card, problem)
        {
            return Ok(Self::Decode(kernel));
        }
        match card.family {
            Family::Hopper if Family::Hopper.formats(problem.dtypes()).is_some() => {
                let kernel = Forward::<hopper::Tiling>::for_problem(card, problem, features)?;
                let kernel = kernel.multicasting_if_faster(card, problem);
                if kernel.exists() && kernel.runs_on(card) { Ok(Self::Hopper(kernel)) } else { ampere() }
            }
            Family::Blackwell => {
                Forward::<blackwell::Tiling>::if_suited(card, problem).map(Self::Blackwell).map_or_else(ampere, Ok)
            }
            Family::Ampere | Family::Hopper => ampere(),
        }
    }

    /// A family's fastest for many rows of `head_dim` and a positive scale. It serves every causal mask and window.
    pub fn new(family: Family, dtype: DType, head_dim: usize) -> Result<Self> {
        match family {
            Family::Ampere => Forward::new(dtype, head_dim).map(Self::Ampere),
            Family::Hopper => Forward::new(dtype, head_dim).map(Self::Hopper),
            Family::Blackwell => Forward::new(dtype, head_dim).map(Self::Blackwell),
        }
    }

    /// Every family's [samples](Forward::samples).
    pub fn samples() -> impl Iterator<Item = Self> {
        let blackwell = Forward::samples().filter(Forward::<blackwell::Tiling>::exists).map(Self::Blackwell);
        let decode = Forward::samples().filter(Forward::<hopper::DecodeTiling>::exists);
        let decode = decode
            .flat_map(|kernel| [Some(kernel), kernel.features.ragged.then(|| kernel.halved())])
            .flatten()
            .map(Self::Decode);
        let hopper = Forward::samples().filter(Forward::<hopper::Tiling>::exists);
        let hopper = hopper.flat_map(|kernel| [Some(kernel), kernel.multicasting()]).flatten().map(Self::Hopper);
        let hopper = hopper.chain(Forward::latent_samples().map(Self::Latent));
        let ampere = Forward::samples().chain(Forward::sparse_samples()).map(Self::Ampere);
        let hopper = hopper.chain(Forward::eight_bit_samples().map(Self::EightBit));
        ampere.chain(hopper).chain(decode).chain(blackwell)
    }
}

impl BackwardKernel {
    /// The fastest known for `problem` wherever its tensors lie, or why there is none. It gives them no gradients.
    pub fn for_problem(card: &Card, problem: &Problem) -> Result<Self> {
        Self::with_features(card, problem, Features::of(problem))
    }

    /// The fastest known for a call.
    pub fn for_call(card: &Card, attention: &Attention<DeviceView>, gradients: &Gradients<DeviceView>) -> Result<Self> {
        Self::with_features(card, attention.problem(), Features::of_backward(attention, gradients))
    }

    fn with_features(card: &Card, problem: &Problem, features: Features) -> Result<Self> {
        if features.indices {
            let reason = "the backward pass for indices has kernels of its own, which cannot be chosen".into();
            return Err(Error::Unsupported { device: card.device_name(), reason });
        }
        let has_wgmma = card.family == Family::Hopper && Family::Hopper.formats(problem.dtypes()).is_some();
        match (has_wgmma, problem.head_dim().max(problem.v_head_dim()) > NARROW_WIDTH as usize) {
            (true, false) => match Backward::for_problem(card, problem, features)? {
                // Such dK and dV do not fit in the registers.
                Backward { width: NARROW_WIDTH, .. } => {
                    Backward::for_problem(card, problem, features).map(Self::WideHopper)
                }
                narrow => Ok(Self::Hopper(narrow)),
            },
            (true, true) => Backward::for_problem(card, problem, features).map(Self::WideHopper),
            (false, false) => Backward::for_problem(card, problem, features).map(Self::Ampere),
            (false, true) => Backward::for_problem(card, problem, features).map(Self::WideAmpere),
        }
    }

    /// Every family's [samples](Backward::samples).
    pub fn samples() -> impl Iterator<Item = Self> {
        let wide = Backward::samples().map(Self::WideAmpere).chain(Backward::samples().map(Self::WideHopper));
        let hopper = Backward::samples().filter(|kernel| kernel.width < NARROW_WIDTH).map(Self::Hopper);
        Backward::samples().map(Self::Ampere).chain(hopper).chain(wide)
    }
}
