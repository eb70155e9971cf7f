//! The gradients of the bias and of score tensors: each score adds `dS · slope` to the element that it loaded.

use heedful_core::expr::{Partial, Varies};
use heedful_core::{DeviceView, Extra, Extras};
use heedful_ptx::instruction::WARP_THREADS;
use heedful_ptx::tile::{Accumulator, Element};
use heedful_ptx::{Argument, Arguments, Kernel, Val};

use super::bindings::{Captured, CapturedInKernel};
use super::{Formula, Lowering};
use crate::kernels::backward::exact;

/// Where a kernel adds, for each load that has a derivative. A pointer is null if that gradient is not wanted.
pub(crate) struct TensorGradients<'k> {
    sums: Vec<(Partial, CapturedInKernel<'k>)>,
    /// Whether those of score tensors are [exact sums](exact).
    ordered: bool,
}

impl<'k> TensorGradients<'k> {
    /// The arguments that [`declare`](Self::declare) takes. `sums` start as zeros.
    pub(crate) fn arguments(formula: Formula, sums: &Extras<DeviceView>) -> Vec<Argument> {
        let mut arguments = Vec::new();
        tensors(formula).into_iter().for_each(|tensor| Captured::new(sums.get(tensor)).encode(&mut arguments));
        arguments
    }

    pub(crate) fn declare(k: &'k Kernel, formula: Formula, ordered: bool) -> Self {
        let mut sums = Vec::new();
        for tensor in tensors(formula) {
            let (captured, partials) = (k.argument::<Captured>(&format!("d{tensor}")), &formula.scores().partials);
            sums.extend(partials.iter().filter(|it| it.tensor == tensor).map(|&partial| (partial, captured)));
        }
        Self { sums, ordered }
    }

    /// Adds a block's terms, where that is `wanted`. Its rows are keys. Only the scores that `count` have a term.
    pub(crate) fn add(
        &self,
        lowering: &Lowering<'_, 'k>,
        ds: &Accumulator<'k>,
        counts: impl Fn(Element) -> Val<'k, bool>,
        wanted: Val<'k, bool>,
    ) {
        let k = wanted.kernel();
        for (Partial { tensor, load, indices, slope }, sums) in &self.sums {
            k.if_((wanted & sums.first.is_given()).uniform(), || {
                let lowering = &mut lowering.clone();
                let (pattern, varies, classes) =
                    (lowering.pattern(*load), lowering.graph.varies(*load), lowering.classes(*load));
                // Atomics on one address take turns, so the terms that are known to meet are added up first.
                let lanes = [(Varies::QUERY, 0b00011), (Varies::KEY, 0b11100)];
                let lanes: u32 = lanes.into_iter().filter(|&(axis, _)| !varies.with(axis)).map(|(_, bits)| bits).sum();
                let leads = (k.lane() & lanes as i32).eq(0);
                for class in classes {
                    let members =
                        lowering.elements.clone().into_iter().filter(|&it| pattern.class(it) == pattern.class(class));
                    let terms =
                        members.map(|it| counts(it).select::<f32>(ds.get(it) * lowering.float(*slope, it), 0.0));
                    let own = terms.reduce(|sum, term| sum + term).expect("a class has a member");
                    let bits = (0..WARP_THREADS.ilog2()).map(|bit| 1 << bit).filter(|bit| lanes & bit != 0);
                    let sum = bits.fold(own, |sum, bit| sum + sum.of_lane_xor(bit));
                    let (adds, address) = (leads & !sum.eq(0.0), lowering.addresses(sums, *indices, &[class])[0]);
                    match self.ordered && *tensor != Extra::Bias {
                        true => exact::add_if(address, adds, sum),
                        false => address.add_atomically_if(adds, sum),
                    }
                }
            });
        }
    }
}

/// Those that have a derivative.
fn tensors(formula: Formula) -> Vec<Extra> {
    Extra::ALL.into_iter().filter(|&tensor| formula.scores().partials.iter().any(|it| it.tensor == tensor)).collect()
}
