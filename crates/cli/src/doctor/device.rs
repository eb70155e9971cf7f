//! One of Heedful's own devices, as a kernel for the doctor.

use heedful::{
    Attention, Backward, Device, Element, ErrorKind, Extras, Gradients, Output, Scalar, Tensor, View, ViewMut, bf16,
    f16,
};
use heedful_core::Float;
use heedful_doctor::{Answer, Contract, Error, Failure, Feature, Greeting, Kernel, Order, Request, Strided};

use crate::array::Axes;
use crate::dtype::float;
use crate::outputs::like_inputs;

/// Elements on each side of a result, which must stay as they are.
const GUARD: usize = 1024;

pub(super) struct Own {
    device: Device,
    /// Heedful takes either axis order, so it follows whichever contract it is held to.
    contract: Contract,
}

impl Own {
    pub(super) fn new(device: Device, contract: Contract) -> Self {
        Self { device, contract }
    }

    fn answer<T: Element>(&self, request: &Request) -> heedful::Result<Answer> {
        let is_packed = request.tensors.contains_key("q_offsets");
        let order = if is_packed { Order::Blhd } else { self.contract.order() };
        let [q, k, v, dout, bias] = ["q", "k", "v", "dout", "bias"].map(|name| Input::new(request, name, T::from_f32));
        let [lengths, pages, padding, q_offsets, k_offsets] = ["lengths", "pages", "padding", "q_offsets", "k_offsets"]
            .map(|name| Input::new(request, name, |it| it as i32));
        let mask = Input::new(request, "mask", |value| (value != 0.0) != self.contract.true_hides());
        let [slopes, sinks] = ["alibi", "sinks"].map(|name| Input::new(request, name, |value| value));

        let [q, k, v] = [&q, &k, &v].map(|input| input.tokens(order).map(|view| view.expect("every call has it")));
        let (q, k, v) = (q?, k?, v?);
        // Every call has lengths. Those that change nothing are left out, so that the plain kernels are examined too.
        let is_full = !is_packed
            && pages.values.is_empty()
            && lengths.values.iter().all(|&it| it as usize == k.layout().shape()[1]);
        let extras = Extras::new().bias(bias.view()?).mask(mask.view()?).alibi_slopes(slopes.view()?);
        let extras = extras.kv_lengths(lengths.view()?.filter(|_| !is_full)).page_table(pages.view()?);
        let extras = extras.sinks(sinks.view()?).left_padding(padding.view()?);
        let extras = extras.cu_seqlens_q(q_offsets.view()?).cu_seqlens_k(k_offsets.view()?);
        let attention = Attention::with_extras(q, k, v, request.options, extras)?;

        let (problem, mut answer) = (attention.problem(), Answer::default());
        let new = |shape| Guarded::<T>::new(shape, order, request.heap);
        let (mut out, mut lse) = (new(problem.out_shape()), vec![0.0; problem.rows()]);
        let dout = dout.tokens(order)?;
        self.device.forward(&attention, out.view_mut()?, (request.wants_lse || dout.is_some()).then_some(&mut lse))?;

        if let Some(dout) = dout {
            let backward = Backward::new(attention, Output { out: out.view()?, lse: View::vector(&lse) }, dout, None)?;
            let [mut dq, mut dk, mut dv] = like_inputs(problem).map(|(_, shape)| new(shape));
            self.device.backward(&backward, Gradients::new(dq.view_mut()?, dk.view_mut()?, dv.view_mut()?))?;
            [("dq", dq), ("dk", dk), ("dv", dv)].iter().for_each(|(name, result)| result.add_to(&mut answer, name));
        }
        out.add_to(&mut answer, "out");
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
        let options = [Causal, Window, Scale, Softcap, Alibi, BatchSlopes, Mask, Bias, Lse, Backward, Lengths, Pages];
        let more = [Sinks, Dropout, Seed, Anchor, Varlen, PackedKeys, LeftPadding, Strides, AllStrides, Heap, Watch];
        Ok(Greeting { features: options.into_iter().chain(more).collect(), ..Greeting::default() })
    }

    fn call(&mut self, request: &Request) -> Result<Answer, Failure> {
        let answer = float(request.buffers["q"].dtype).and_then(|float| match float {
            Float::F32 => self.answer::<f32>(request),
            Float::F16 => self.answer::<f16>(request),
            Float::BF16 => self.answer::<bf16>(request),
        });
        answer.map_err(|error| match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Unsupported => Failure::Refused(error.to_string()),
            _ => Failure::Failed(error.to_string()),
        })
    }
}

/// A tensor that a request may have, with its buffer converted to the type that it stands for.
struct Input<'a, T> {
    tensor: Option<&'a Strided>,
    values: Vec<T>,
}

impl<'a, T: Scalar> Input<'a, T> {
    fn new(request: &'a Request, name: &str, convert: impl Fn(f32) -> T) -> Self {
        let tensor = request.tensors.get(name);
        let values = tensor.map_or(&[][..], |tensor| &request.buffers[tensor.buffer].values);
        Self { tensor, values: values.iter().map(|&value| convert(value)).collect() }
    }

    fn view(&self) -> heedful::Result<Option<View<'_>>> {
        let Some(tensor) = self.tensor else { return Ok(None) };
        let axes = Axes::last(tensor.shape.len());
        View::strided(&self.values, axes.shape(&tensor.shape), axes.strides(&tensor.strides), tensor.offset).map(Some)
    }

    /// As `blhd`, for a tensor whose axes are in `order`.
    fn tokens(&self, order: Order) -> heedful::Result<Option<View<'_>>> {
        Ok(self.view()?.map(|view| if order == Order::Bhld { view.transposed() } else { view }))
    }
}

/// A result that is dense in the contract's order, amid memory that holds only the byte `heap`, as it does at first.
struct Guarded<T> {
    values: Vec<T>,
    shape: [usize; 4],
    strides: [isize; 4],
    heap: u8,
}

impl<T: Element> Guarded<T> {
    fn new(shape: [usize; 4], order: Order, heap: u8) -> Self {
        let [_, length, heads, width] = shape.map(usize::cast_signed);
        let (row, head) = if order == Order::Bhld { (width, length * width) } else { (heads * width, width) };
        let mut values = vec![T::zeroed(); shape.iter().product::<usize>() + 2 * GUARD];
        bytemuck::cast_slice_mut(&mut values).fill(heap);
        Self { values, shape, strides: [length * heads * width, row, head, 1], heap }
    }

    fn view(&self) -> heedful::Result<View<'_>> {
        View::strided(&self.values, self.shape, self.strides, GUARD)
    }

    fn view_mut(&mut self) -> heedful::Result<ViewMut<'_>> {
        ViewMut::strided(&mut self.values, self.shape, self.strides, GUARD)
    }

    fn add_to(&self, answer: &mut Answer, name: &str) {
        let (before, rest) = self.values.split_at(GUARD);
        let (result, after) = rest.split_at(rest.len() - GUARD);
        let is_intact = |guard: &[T]| bytemuck::cast_slice::<T, u8>(guard).iter().all(|&byte| byte == self.heap);
        if !is_intact(before) || !is_intact(after) {
            answer.changed = Some((name.into(), 0));
        }
        answer.results.insert(name.into(), result.iter().map(|value| value.to_f32()).collect());
    }
}
