//! Whether a kernel that a caller chose can run a problem.
//!
//! A kernel's parameters follow from its options, and a launch's arguments from the problem's. So it may differ from
//! the one that its family would choose only in its tiling.

use heedful_core::{Attention, DeviceView, Error, Gradients, Problem, Result};

use super::dispatch::in_family;
use super::hopper::{DecodeTiling, LatentTiling};
use crate::{
    Backward, BackwardKernel, Card, Features, Forward, ForwardKernel, ForwardTiling, GradientTiling, Order, Variant,
};

impl ForwardKernel {
    pub(crate) fn check_fits(self, card: &Card, attention: &Attention<DeviceView>, order: Order) -> Result<()> {
        fn is_own<T: ForwardTiling>(kernel: Forward<T>, card: &Card, problem: &Problem, features: Features) -> bool {
            Forward::<T>::for_problem(card, problem, features)
                .is_ok_and(|own| own == Forward { tiling: own.tiling, ..kernel })
        }
        let problem = attention.problem();
        let choices = [Features::of_call(attention), Features::of(problem)];
        let is_own = choices.into_iter().any(|features| {
            if let Self::EightBit(kernel) = self {
                return Forward::if_able(problem, features)
                    .is_some_and(|own| own == Forward { tiling: own.tiling, ..kernel });
            }
            if let Self::Latent(kernel) = self {
                return Forward::<LatentTiling>::if_suited(card, attention).is_some_and(|own| kernel.can_replace(own));
            }
            in_family!(forward self, kernel => is_own(kernel, card, problem, features))
        });
        let may_split = in_family!(forward self, kernel => kernel.may_split());
        let (is_suited, largest_cluster) = match self {
            Self::Ampere(_) | Self::EightBit(_) | Self::Latent(_) => (true, 1),
            Self::Hopper(kernel) => (kernel.exists() && kernel.runs_on(card), 1),
            Self::Decode(_) => {
                (Forward::<DecodeTiling>::if_suited(card, problem).is_some(), DecodeTiling::largest_cluster(card))
            }
            Self::Blackwell(kernel) => (kernel.exists(), 1),
        };
        check(card, Variant::Forward(self), is_own && is_suited)?;
        let limit = |axis, given, most| match given {
            1.. if given <= most => Ok(()),
            _ => Err(Error::Limit { tensor: "the order", axis, given, least: 1, most }),
        };
        limit("splits", order.splits, if may_split { i32::MAX as usize } else { 1 })?;
        limit("cluster", order.cluster, largest_cluster)
    }
}

impl BackwardKernel {
    pub(crate) fn check_fits(
        self,
        card: &Card,
        attention: &Attention<DeviceView>,
        gradients: &Gradients<DeviceView>,
    ) -> Result<()> {
        fn is_own<T: GradientTiling>(kernel: Backward<T>, card: &Card, problem: &Problem, features: Features) -> bool {
            Backward::<T>::for_problem(card, problem, features)
                .is_ok_and(|own| own == Backward { tiling: own.tiling, ..kernel })
        }
        let (problem, fastest) = (attention.problem(), Features::of_backward(attention, gradients));
        let choices = [fastest, Features { learns: fastest.learns, ..Features::of(problem) }];
        let is_own =
            in_family!(backward self, kernel => choices.into_iter().any(|it| is_own(kernel, card, problem, it)));
        check(card, Variant::Backward(self), is_own)
    }
}

fn check(card: &Card, variant: Variant, takes_problem: bool) -> Result<()> {
    let reason = match () {
        () if !variant.family().runs_on(card.compute_capability) => "is for another chip",
        () if !takes_problem => "is for another dtype, width or set of options; change only a kernel's tiling",
        () => return Ok(()),
    };
    Err(Error::Unsupported { device: card.device_name(), reason: format!("{variant} {reason}") })
}
