//! From a call to the memory that the kernel sees.

use heedful_core::DType;

use super::packing::Rows;
use super::{INPUTS, Patient, cache, indices, latent};
use crate::fp8::{Fp8, Grain, Storage};
use crate::memory::{Append, Arrangement, ListAxes, Packing, Pages, Placement, Tie};
use crate::{AttentionCall, Buffer, Contract, Feature, Order, Request, Strided, Tensor};

/// A sink this low takes no weight, so it stands in for none.
const NO_SINK: f32 = -1e30;
const SCALES: [(&str, Feature); 3] =
    [("q_scale", Feature::QScale), ("k_scale", Feature::KScale), ("v_scale", Feature::VScale)];

/// A request as it is put together.
struct Builder<'a, 'k> {
    patient: &'a Patient<'k>,
    call: &'a AttentionCall,
    order: Order,
    queries: Option<Rows>,
    keys: Option<Rows>,
    request: Request,
}

impl Patient<'_> {
    pub(super) fn request(&self, call: &AttentionCall) -> Request {
        let (memory, order) = (call.memory, self.order_of(call));
        let axis = |axis: usize| if order == Order::Bhld { [0, 2, 1][axis] } else { axis };
        let request = Request {
            options: call.options.scale(call.options.scale.or(self.takes(Feature::NeedsScale).then(|| call.scale()))),
            wants_lse: call.wants_lse,
            heap: memory.heap,
            far: memory.far.map(|far| (INPUTS[far.input], axis(far.axis), far.stride)),
            arrays: self.arrays.clone(),
            ..Request::default()
        };
        let (queries, keys) = (Rows::of_queries(call), self.key_rows(call));
        let mut builder = Builder { patient: self, call, order, queries, keys, request };
        builder.add_inputs();
        builder.add_score_terms();
        builder.add_sequences();
        builder.add_settings();
        builder.request
    }
}

impl Builder<'_, '_> {
    fn add_inputs(&mut self) {
        let (call, memory, shape) = (self.call, self.call.memory, self.call.shape());
        let mut inputs = [&call.q, &call.k, &call.v].map(Tensor::clone);
        if memory.tie.is_some() {
            [inputs[0], inputs[1]] = latent::merge(call);
        }
        for (input, fp8) in (0..3).filter_map(|input| Some((input, memory.fp8.filter(|it| it.quantises(input))?))) {
            inputs[input] = fp8.quantise(input, &inputs[input], if input == 0 { shape.group_size() } else { 1 });
            self.add_scales(input, fp8, inputs[input].shape());
        }
        if memory.tie == Some(Tie::Split) {
            let part = |tensor: &Tensor, channels| {
                let [batch, length, heads, _] = tensor.shape();
                tensor.cropped([0..batch, 0..length, 0..heads, channels])
            };
            let (values, rest) = (0..shape.v_head_dim, shape.v_head_dim..shape.head_dim);
            self.add_input("qv", 0, part(&inputs[0], values.clone()));
            inputs = [part(&inputs[0], rest.clone()), part(&inputs[1], rest), part(&inputs[1], values)];
        }
        if let Some(append) = memory.append {
            self.add_newest(append, &mut inputs);
        }
        for (input, tensor) in inputs.into_iter().enumerate() {
            let alias = match memory.tie {
                _ if memory.shared && input > 0 => self.request.tensors["q"].clone(),
                Some(Tie::View | Tie::One | Tie::Headless) if input == 2 => {
                    let mut view = self.request.tensors["k"].clone();
                    view.shape.iter_mut().rev().take(1).for_each(|channels| *channels = shape.v_head_dim);
                    view
                }
                _ => {
                    self.add_input(INPUTS[input], input, tensor);
                    continue;
                }
            };
            self.request.tensors.insert(INPUTS[input], alias);
        }
        if let Some(dout) = &call.dout {
            let (dout, absent) = self.lay_out(0, dout.clone(), 0.0);
            self.add_strided("dout", call.dtype, &dout, memory.dout, 3.0, &absent);
        }
    }

    /// A tensor with a row for each query or key, in the kernel's form and order, and the axes that it is to lose.
    fn lay_out(&self, input: usize, mut rows: Tensor, outside: f32) -> (Tensor, Vec<usize>) {
        let (memory, mut absent) = (self.call.memory, Vec::new());
        if input > 0 {
            rows = cache::store(self.call, rows, outside);
        }
        let packed =
            if input == 0 { self.queries.as_ref() } else { self.keys.as_ref().filter(|_| memory.pages.is_none()) };
        if let Some(packed) = packed {
            rows = packed.pack(&rows);
            absent.push(0);
        }
        if input > 0 && memory.tie == Some(Tie::Headless) {
            absent.push(if self.order == Order::Blhd { 2 } else { 1 });
        }
        (if self.order == Order::Blhd { rows } else { rows.transposed() }, absent)
    }

    /// A tensor that lies in memory as q, k or v does.
    fn add_input(&mut self, name: &'static str, input: usize, rows: Tensor) {
        let (memory, outside) = (self.call.memory, self.call.memory.outside[input].value());
        let (tensor, absent) = self.lay_out(input, rows, outside);
        let buffer = self.add_strided(name, self.call.dtype, &tensor, memory.arrangements[input], outside, &absent);
        buffer.is_fp8 = memory.fp8.is_some_and(|fp8| fp8.stores(input));
    }

    fn add_scales(&mut self, input: usize, fp8: Fp8, [batch, length, heads, _]: [usize; 4]) {
        let ((name, feature), kv_heads) = (SCALES[input], self.call.shape().kv_heads);
        let (scales, absent) = match fp8.grain {
            _ if !self.patient.takes(feature) => return,
            Grain::Sequence => ([batch, 1, kv_heads, 1], vec![1]),
            Grain::Head => ([1, 1, kv_heads, 1], vec![0, 1]),
            Grain::Tensor => ([1; 4], vec![0, 1]),
            Grain::Token => ([batch, length, heads, 1], vec![]),
        };
        let scales = Tensor::from_fn(scales, |[b, l, h, _]| fp8.scale(input, [b, l, h], 1));
        let (scales, absent) =
            if fp8.grain == Grain::Token { self.lay_out(input, scales, 1.0) } else { (scales, absent) };
        self.add_strided(name, DType::F32, &scales, self.call.memory.tables, 3.0, &[absent, vec![3]].concat());
    }

    /// Takes the newest keys out of the cache, which must have them afterwards.
    fn add_newest(&mut self, append: Append, inputs: &mut [Tensor; 3]) {
        let call = self.call;
        for (input, after, name) in [(1, "k_after", "k_new"), (2, "v_after", "v_new")] {
            self.add_input(after, input, inputs[input].clone());
            let [cache, newest] = cache::split_off_newest(call, &inputs[input]);
            let newest = if input == 1 { cache::unrotated(call, &newest, 1) } else { newest };
            self.add_strided(name, call.dtype, &self.order.arrange(&newest), Arrangement::Dense, 0.0, &[]);
            inputs[input] = cache;
        }
        if append != Append::Plain {
            // FlashAttention gives all queries one position, unless a mask tells them apart.
            let step = usize::from(call.is_banded() || self.patient.takes(Feature::Anchor));
            inputs[0] = cache::unrotated(call, &inputs[0], step);
            let positions = cache::slots(call).next_multiple_of(256) + 256;
            for (part, name) in ["cos", "sin"].into_iter().enumerate() {
                let table =
                    Tensor::from_fn([1, 1, positions, cache::PAIRS], |[.., at, pair]| cache::angle(at, pair)[part]);
                self.add_strided(name, call.dtype, &table, Arrangement::Dense, 0.0, &[0, 1]);
            }
            self.say("interleaved", u8::from(append == Append::Interleaved));
        }
    }

    fn add_score_terms(&mut self) {
        let (call, memory, patient) = (self.call, self.call.memory, self.patient);
        if let Some(listing) = memory.listing {
            // FlashMLA lists slots of the pool, and reads no page table.
            let pages = memory.pages.filter(|_| patient.contract == Contract::FlashMla);
            let table = pages.map(|pages| (pages.size, pages.table(call.shape().batch, call.shape().kv_len)));
            let slot =
                |batch: usize, key| table.as_ref().map_or(key, |(size, it)| it[batch][key / size] * size + key % size);
            let (lists, counts) = indices::lists(call, listing, slot);
            let lists = if listing.axes == ListAxes::HeadsFirst { lists.transposed() } else { lists };
            let absent = [(memory.packing.is_some(), 0), (listing.axes == ListAxes::Shared, 2)];
            let absent: Vec<_> = absent.into_iter().filter_map(|(is_absent, axis)| is_absent.then_some(axis)).collect();
            self.add_strided("indices", DType::I32, &lists, memory.tables, 0.0, &absent);
            if listing.counted {
                self.add_integers("counts", counts);
            }
        } else if let Some(size) = memory.chunk {
            self.say("chunk", size);
        } else if let Some(mut flags) = call.mask.as_ref().map(|mask| self.over_all_slots(mask, 1.0)) {
            flags.update(|_, visible| f32::from((visible != 0.0) != patient.true_hides));
            self.add_strided("mask", DType::Bool, &flags, memory.tables, 1.0, &[]);
        }
        if let Some(bias) = &call.bias {
            self.add_strided("bias", call.dtype, &self.over_all_slots(bias, 0.0), memory.tables, 3.0, &[]);
        }
        if let Some(slopes) = &call.alibi {
            let (heads, absent) = (call.shape().heads, if call.has_batch_slopes() { &[0, 1][..] } else { &[0, 1, 2] });
            let slopes = Tensor::from_fn([1, 1, slopes.len() / heads, heads], |[.., b, h]| slopes[b * heads + h]);
            self.add_strided("alibi", DType::F32, &slopes, memory.tables, 3.0, absent);
        }
        let none = || patient.takes(Feature::NeedsSinks).then(|| vec![NO_SINK; call.shape().heads]);
        if let Some(sinks) = call.sinks.clone().or_else(none) {
            self.add_vector(
                "sinks",
                if patient.contract.is_after_flash_attn_2() { call.dtype } else { DType::F32 },
                sinks,
            );
        }
    }

    /// With no lengths, the table's own is the sequence's, so it cannot have the spare entry.
    fn table_columns(&self, pages: Pages) -> usize {
        cache::slots(self.call).div_ceil(pages.size)
            + usize::from(self.patient.allows(Feature::Lengths, self.call.memory))
    }

    /// A mask or a bias has a column for each slot of a sequence's pages.
    fn over_all_slots(&self, term: &Tensor, beyond: f32) -> Tensor {
        let [batch, heads, queries, keys] = term.shape();
        let slots = self.call.memory.pages.map_or(keys, |pages| self.table_columns(pages) * pages.size);
        Tensor::from_fn([batch, heads, queries, slots], |at| if at[3] < keys { term[at] } else { beyond })
    }

    /// Where each sequence lies.
    fn add_sequences(&mut self) {
        let (call, memory, patient) = (self.call, self.call.memory, self.patient);
        let each = |number: fn(&AttentionCall, usize) -> usize| (0..call.shape().batch).map(move |b| number(call, b));
        let is_tight = self.keys.is_some() && !matches!(memory.packing, Some(Packing::Roomy | Packing::Alone));
        if patient.features.contains(&Feature::Lengths) && (!is_tight || patient.takes(Feature::NeedsLengths)) {
            self.add_integers("lengths", each(cache::filled));
        }
        if memory.left_padded {
            self.add_integers("padding", each(cache::padding));
        }
        if memory.indexed {
            self.add_integers("entries", each(cache::entry));
        }
        if let Some(queries) = self.queries.take().filter(|_| memory.packing != Some(Packing::Alone)) {
            let keys = self.keys.take();
            let longest = keys.as_ref().map_or_else(|| each(cache::filled).max().unwrap_or(0), Rows::longest);
            // Under a CUDA graph these are only upper bounds.
            let spare = if memory.packing == Some(Packing::Mixed) && keys.is_some() { 70 } else { 0 };
            self.say("longest", format!("{},{}", queries.longest() + spare, longest + spare));
            self.add_integers("q_offsets", queries.offsets());
            keys.into_iter().for_each(|keys| self.add_integers("k_offsets", keys.offsets()));
        }
        if let Some(pages) = memory.pages {
            let (batch, slots, columns) = (call.shape().batch, cache::slots(call), self.table_columns(pages));
            let rows = pages.table(batch, slots);
            let table = Tensor::from_fn([1, 1, batch, columns], |[.., b, page]| rows[b][page] as f32);
            self.add_strided("pages", DType::I32, &table, memory.tables, 0.0, &[0, 1]);
        }
    }

    fn add_settings(&mut self) {
        let (call, patient) = (self.call, self.patient);
        if patient.takes(Feature::Anchor) {
            self.say("anchor", call.options.anchor);
        }
        if call.memory.fp8.is_some_and(|fp8| fp8.storage == Storage::Records) {
            self.say("records", 1);
        }
        if call.memory.differentiates_terms {
            self.say("dterm", if call.sinks.is_some() { "sinks" } else { "bias" });
        }
        for ((name, values), chosen) in patient.knobs.iter().zip(call.memory.knobs) {
            if let Some(value) = usize::from(chosen).checked_sub(1).and_then(|index| values.get(index)) {
                self.say(&format!("knob.{name}"), value);
            }
        }
    }

    fn say(&mut self, name: &str, value: impl ToString) {
        self.request.words.push((name.into(), value.to_string()));
    }

    fn add_integers(&mut self, name: &'static str, numbers: impl IntoIterator<Item = usize>) {
        self.add_vector(name, DType::I32, numbers.into_iter().map(|number| number as f32).collect());
    }

    fn add_vector(&mut self, name: &'static str, dtype: DType, values: Vec<f32>) {
        let vector = Tensor::from_fn([1, 1, 1, values.len()], |at| values[at[3]]);
        self.add_strided(name, dtype, &vector, Arrangement::Dense, 0.0, &[0, 1, 2]);
    }

    /// The `absent` axes, which have a size of 1, are left out.
    fn add_strided(
        &mut self,
        name: &'static str,
        dtype: DType,
        tensor: &Tensor,
        arrangement: Arrangement,
        outside: f32,
        absent: &[usize],
    ) -> &mut Buffer {
        let Placement { strides: strides @ [a, b, c, d], offset, len } = arrangement.place(tensor.shape(), self.order);
        let mut values = vec![outside; len];
        for (at, row) in tensor.rows() {
            let start = offset + at[0] * a + at[1] * b + at[2] * c;
            row.iter().enumerate().for_each(|(channel, &value)| values[start + channel * d] = value);
        }
        let kept = |sizes: [usize; 4]| (0..4).filter(|axis| !absent.contains(axis)).map(|axis| sizes[axis]).collect();
        let view = Strided { buffer: name, shape: kept(tensor.shape()), strides: kept(strides), offset };
        self.request.tensors.insert(name, view);
        self.request.buffers.entry(name).or_insert(Buffer { dtype, is_fp8: false, values })
    }
}
