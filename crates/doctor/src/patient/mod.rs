//! A kernel together with its conventions: turns an [`AttentionCall`] into memory, and the answer back into tensors.

mod answer;
mod cache;
mod forms;
mod indices;
mod latent;
mod packing;
mod request;

use std::collections::BTreeSet;

pub(crate) use self::forms::{PAGE_SIZES, RECORDS};
pub(crate) use self::packing::has_query;
use crate::memory::{MOST_KNOBS, Packing, Tie};
use crate::{AttentionCall, Contract, Failure, Feature, Greeting, Kernel, Memory, Order, Output};

pub(crate) const INPUTS: [&str; 3] = ["q", "k", "v"];
pub(crate) const GRADIENTS: [&str; 3] = ["dq", "dk", "dv"];

pub(crate) struct Patient<'a> {
    pub kernel: &'a mut dyn Kernel,
    pub features: BTreeSet<Feature>,
    pub assumed: BTreeSet<Feature>,
    pub knobs: Vec<(String, Vec<String>)>,
    pub arrays: Option<String>,
    pub order: Order,
    pub true_hides: bool,
    /// The forms that every call has, since the kernel takes no other.
    pub habit: Memory,
    contract: Contract,
    /// Whether its LSE has the heads last, as the last call that could tell showed.
    has_heads_last: bool,
    has_base_two_lse: bool,
}

/// What a call gave, and what else it did.
pub(crate) struct Response {
    pub output: Output,
    /// The gradient of the sinks or of the bias, where the kernel gave it.
    pub dterm: Option<Vec<f32>>,
    /// What it wrote that it should not have.
    pub trespass: Option<String>,
    pub overwrote: bool,
    /// Whether the output came in the other axis order.
    pub transposed: bool,
}

impl Response {
    pub(crate) fn new(output: Output) -> Self {
        Self { output, dterm: None, trespass: None, overwrote: false, transposed: false }
    }
}

impl<'a> Patient<'a> {
    pub(crate) fn new(kernel: &'a mut dyn Kernel, contract: Contract, greeting: &Greeting) -> Self {
        Self {
            kernel,
            features: BTreeSet::new(),
            assumed: greeting.assumed.clone(),
            knobs: greeting.knobs.iter().take(MOST_KNOBS).cloned().collect(),
            arrays: None,
            order: contract.order(),
            true_hides: contract.true_hides(),
            habit: Memory::default(),
            contract,
            has_heads_last: false,
            has_base_two_lse: false,
        }
    }

    pub(crate) fn takes(&self, feature: Feature) -> bool {
        self.allows(feature, self.habit)
    }

    /// Offsets of packed keys give their lengths too.
    fn allows(&self, feature: Feature, memory: Memory) -> bool {
        let has = |feature| self.features.contains(&feature);
        has(feature) || feature == Feature::Lengths && memory.packing.is_some() && has(Feature::PackedKeys)
    }

    /// Reads the LSE in base 2 from now on, if the contract has that and it was not read so already.
    pub(crate) fn allow_base_two_lse(&mut self) -> bool {
        let is_sparse_prefill =
            self.contract == Contract::FlashMla && self.takes(Feature::NeedsIndices) && !self.takes(Feature::Pages);
        is_sparse_prefill && !std::mem::replace(&mut self.has_base_two_lse, true)
    }

    pub(crate) fn is_always_paged(&self) -> bool {
        self.habit.pages.is_some()
    }

    pub(crate) fn is_latent(&self) -> bool {
        self.habit.tie.is_some()
    }

    /// Why `call` cannot be put to the kernel, if it cannot.
    pub(crate) fn obstacle(&self, call: &AttentionCall) -> Option<String> {
        let (memory, shape) = (call.memory, call.shape());
        if let Some(lacking) = call.needs().find(|&it| !self.allows(it, memory)) {
            return Some(lacking.absence());
        }
        let ends_in_page = memory.pages.is_some_and(|pages| !shape.kv_len.is_multiple_of(pages.size));
        let is_by_slot = call.bias.is_some() || call.needs().any(|it| it == Feature::Mask);
        let is_packed = memory.packing.is_some_and(|packing| packing != Packing::Alone);
        let is_inference = memory.is_cache() || memory.fp8.is_some() || memory.tie == Some(Tie::Split);
        let obstacles = [
            (
                ends_in_page && !self.allows(Feature::Lengths, memory),
                "it takes no lengths, so its keys must fill their pages",
            ),
            (is_by_slot && (is_packed || memory.left_padded), "a mask or a bias has no agreed form there"),
            (call.dout.is_some() && is_inference, "a cache or an FP8 tensor has no gradient"),
            (memory.far.is_some() && (memory.packing.is_some() || memory.tie.is_some()), "its tensors lack an axis"),
            (memory.chunk.is_some_and(|size| call.mask != Some(call.chunks(size))), "the mask is not one of chunks"),
        ];
        let own = obstacles.into_iter().find_map(|(stands, why)| stands.then_some(why));
        let of_forms = || cache::obstacle(call).or(latent::obstacle(call)).or(indices::obstacle(call));
        own.or_else(of_forms).or_else(|| self.packing_obstacle(call)).map(String::from)
    }

    /// `call` must have no [`obstacle`](Self::obstacle).
    pub(crate) fn call(&mut self, call: &AttentionCall) -> Result<Response, Failure> {
        if let Some(widened) = indices::with_more_heads(call) {
            return self.call(&widened).map(|it| Response { output: indices::first_heads(&it.output, call), ..it });
        }
        let request = self.request(call);
        let answer = self.kernel.call(&request)?;
        self.response(call, &request, answer)
    }

    /// The order of the axes of this call's tensors. Packed ones always have their tokens first.
    fn order_of(&self, call: &AttentionCall) -> Order {
        if call.memory.packing.is_some() { Order::Blhd } else { self.order }
    }
}
