//! One of Heedful's own devices, as a kernel for the doctor.

use heedful::{Attention, DType, Device, Element, ErrorKind, View, ViewMut, bf16, f16};
use heedful_doctor::{Answer, Cell, Contract, Error, Failure, Feature, Greeting, Kernel, Order, Request};

/// Elements on each side of the output, which must stay as they are.
const GUARD: usize = 1024;

pub(super) struct Own {
    device: Device,
    /// Heedful takes either axis order and either anchor, so it follows whichever contract it is held to.
    contract: Contract,
}

impl Own {
    pub(super) fn new(device: Device, contract: Contract) -> Self {
        Self { device, contract }
    }

    fn forward<T: Element>(&self, request: &Request) -> heedful::Result<Answer> {
        let narrow = |values: &[f32]| values.iter().copied().map(T::from_f32).collect::<Vec<_>>();
        let tensors = ["q", "k", "v"].map(|name| &request.tensors[name]);
        let buffers = tensors.map(|tensor| narrow(&request.buffers[tensor.buffer].values));
        let is_transposed = self.contract.order() == Order::Bhld;
        let [q, k, v] = [0, 1, 2].map(|input| {
            let tensor = tensors[input];
            let (shape, strides) = (
                std::array::from_fn(|axis| tensor.shape[axis]),
                std::array::from_fn(|axis| tensor.strides[axis].cast_signed()),
            );
            View::strided(&buffers[input], shape, strides, tensor.offset)
                .map(|view| if is_transposed { view.transposed() } else { view })
        });
        let attention = Attention::new(q?, k?, v?, request.options.anchor(self.contract.anchor()))?;

        let shape = std::array::from_fn(|axis| tensors[if axis < 3 { 0 } else { 2 }].shape[axis]);
        let len = shape.iter().product::<usize>();
        let (mut out, mut lse) = (vec![T::zeroed(); len + 2 * GUARD], vec![0.0; attention.problem().rows()]);
        bytemuck::cast_slice_mut(&mut out).fill(request.heap);
        let view = ViewMut::new(&mut out[GUARD..GUARD + len], shape)?;
        let view = if is_transposed { view.transposed() } else { view };
        self.device.forward(&attention, view, request.wants_lse.then_some(&mut lse))?;

        let is_intact = |guard: &[T]| bytemuck::cast_slice::<T, u8>(guard).iter().all(|&byte| byte == request.heap);
        let changed = (!is_intact(&out[..GUARD]) || !is_intact(&out[GUARD + len..])).then(|| ("out".into(), 0));
        let mut answer = Answer { changed, ..Answer::default() };
        answer.results.insert("out".into(), out[GUARD..GUARD + len].iter().map(|value| value.to_f32()).collect());
        answer.results.extend(request.wants_lse.then(|| ("lse".into(), lse)));
        Ok(answer)
    }
}

impl Kernel for Own {
    fn name(&self) -> String {
        self.device.to_string()
    }

    fn greet(&mut self) -> Result<Greeting, Error> {
        use Feature::*;
        Ok(Greeting { features: [Causal, Window, Scale, Lse, Strides, Heap, Watch].into(), ..Greeting::default() })
    }

    fn call(&mut self, request: &Request) -> Result<Answer, Failure> {
        let answer = match request.buffers["q"].cell {
            Cell::Float(DType::F16) => self.forward::<f16>(request),
            Cell::Float(DType::BF16) => self.forward::<bf16>(request),
            _ => self.forward::<f32>(request),
        };
        answer.map_err(|error| match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Unsupported => Failure::Refused(error.to_string()),
            _ => Failure::Failed(error.to_string()),
        })
    }
}
