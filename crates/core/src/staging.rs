//! Staging: copying a call's host tensors to a GPU, and its results back.

use crate::transfer::{Packed, dense, unpack};
use crate::{
    Append, Appended, Attention, Backward, BlockMasking, Gradients, Indexer, Layout, Merge, Output, Result, Rotary,
    Tensor, View, ViewMut,
};

/// A handle to a GPU's memory. `name` is what an error calls a buffer.
pub trait DeviceMemory: Clone {
    /// An allocation, which is freed when it is dropped.
    type Buffer;
    /// A tensor in one.
    type View: Tensor + Clone;

    /// A buffer with any contents.
    fn allocate(&self, name: &'static str, bytes: usize) -> Result<Self::Buffer>;

    /// A buffer that holds `bytes`.
    fn copy_in(&self, name: &'static str, bytes: &[u8]) -> Result<Self::Buffer>;

    /// Reads as many bytes as the buffer was made for.
    fn copy_out(&self, buffer: &Self::Buffer, into: &mut [u8]) -> Result<()>;

    /// The tensor whose element `[0, 0, 0, 0]` starts at the byte `first`.
    fn view(buffer: &Self::Buffer, first: usize, layout: Layout) -> Result<Self::View>;
}

/// Copies of inputs, which stay on the GPU as long as this does.
#[derive(Debug)]
pub struct Uploads<M: DeviceMemory> {
    memory: M,
    buffers: Vec<M::Buffer>,
}

impl<M: DeviceMemory> Uploads<M> {
    /// None yet.
    pub fn new(memory: &M) -> Self {
        Self { memory: memory.clone(), buffers: Vec::new() }
    }

    /// Copies a tensor of any layout.
    pub fn add(&mut self, tensor: &View<'_>) -> Result<M::View> {
        self.add_named("an input", tensor)
    }

    /// Copies the inputs of a forward call.
    pub fn attention(&mut self, attention: &Attention<View<'_>>) -> Result<Attention<M::View>> {
        let (q, (k, first)) = (self.add_named("q", attention.q())?, self.place("k", attention.k())?);
        let v = match self.buffers.last().filter(|_| attention.values_are_in_keys()) {
            Some(keys) => {
                let given = attention.v().layout();
                M::view(keys, first, Layout::strided(given.dtype(), given.shape(), k.layout().strides())?)?
            }
            None => self.add_named("v", attention.v())?,
        };
        let extras = attention.extras().try_map(|extra, tensor| self.add_named(extra.name(), tensor))?;
        Attention::with_extras(q, k, v, attention.problem().options(), extras)
    }

    /// Copies those of a backward pass.
    pub fn backward(&mut self, backward: &Backward<View<'_>>) -> Result<Backward<M::View>> {
        Backward::new(
            self.attention(backward.attention())?,
            self.output(backward.output())?,
            self.add(backward.dout())?,
            self.add_if_given(backward.dlse())?,
        )
    }

    /// Copies those of a block mask's function.
    pub fn block_masking(&mut self, masking: &BlockMasking<View<'_>>) -> Result<BlockMasking<M::View>> {
        masking.try_map(|extra, tensor| self.add_named(extra.name(), tensor))
    }

    /// Copies those of an indexer.
    pub fn indexer(&mut self, indexer: &Indexer<View<'_>>) -> Result<Indexer<M::View>> {
        indexer.try_map(|name, tensor| self.add_named(name, tensor))
    }

    /// Copies those of an append.
    pub fn append(&mut self, append: &Append<View<'_>>) -> Result<Append<M::View>> {
        let Append { k, v, kv_lengths, cu_seqlens, page_table, rotary, q, k_scale, v_scale, is_mapped } = append;
        let (k, v) = (self.add(k)?, self.add_if_given(v.as_ref())?);
        let rotary = rotary.map(|Rotary { cos, sin, interleaved }| {
            Result::<_>::Ok(Rotary { cos: self.add(&cos)?, sin: self.add(&sin)?, interleaved })
        });
        Ok(Append {
            k,
            v,
            rotary: rotary.transpose()?,
            is_mapped: *is_mapped,
            kv_lengths: self.add(kv_lengths)?,
            cu_seqlens: self.add_if_given(cu_seqlens.as_ref())?,
            page_table: self.add_if_given(page_table.as_ref())?,
            q: self.add_if_given(q.as_ref())?,
            k_scale: self.add_if_given(k_scale.as_ref())?,
            v_scale: self.add_if_given(v_scale.as_ref())?,
        })
    }

    /// Copies the parts of a merge.
    pub fn parts(&mut self, merge: &Merge<'_, View<'_>>) -> Result<Vec<Output<M::View>>> {
        merge.parts().iter().map(|part| self.output(part)).collect()
    }

    fn output(&mut self, output: &Output<View<'_>>) -> Result<Output<M::View>> {
        Ok(Output { out: self.add(&output.out)?, lse: self.add(&output.lse)? })
    }

    fn add_if_given(&mut self, tensor: Option<&View<'_>>) -> Result<Option<M::View>> {
        tensor.map(|tensor| self.add(tensor)).transpose()
    }

    fn add_named(&mut self, name: &'static str, tensor: &View<'_>) -> Result<M::View> {
        self.place(name, tensor).map(|(view, _)| view)
    }

    /// Copies a tensor to a new last buffer, and also tells where in that its first element is.
    fn place(&mut self, name: &'static str, tensor: &View<'_>) -> Result<(M::View, usize)> {
        let Packed { bytes, first, layout } = Packed::new(tensor)?;
        let buffer = self.memory.copy_in(name, &bytes)?;
        let view = M::view(&buffer, first, layout)?;
        self.buffers.push(buffer);
        Ok((view, first))
    }
}

/// Outputs on the host, each with its [`StandIn`].
pub struct Downloads<'a, M: DeviceMemory> {
    memory: &'a M,
    outputs: Vec<(StandIn<M>, ViewMut<'a>)>,
}

impl<'a, M: DeviceMemory> Downloads<'a, M> {
    /// None yet.
    pub fn new(memory: &'a M) -> Self {
        Self { memory, outputs: Vec::new() }
    }

    /// Stands in for an output that is written in whole.
    pub fn add(&mut self, output: ViewMut<'a>) -> Result<M::View> {
        Ok(self.keep(StandIn::blank(self.memory, output.layout())?, output))
    }

    /// Stands in for the outputs of a forward call or a merge.
    pub fn result(&mut self, out: ViewMut<'a>, lse: Option<&'a mut [f32]>) -> Result<(M::View, Option<M::View>)> {
        Ok((self.add(out)?, self.add_if_given(lse.map(ViewMut::vector))?))
    }

    /// Stands in for those of a backward pass.
    pub fn gradients(&mut self, gradients: Gradients<ViewMut<'a>>) -> Result<Gradients<M::View>> {
        gradients.try_map(|gradient| self.add(gradient))
    }

    /// Stands in for those of an append. It writes only a part of the cache, so all of that is copied in first.
    pub fn appended(&mut self, outputs: Appended<ViewMut<'a>>) -> Result<Appended<M::View>> {
        let Appended { k_cache, v_cache, q, kv_lengths } = outputs;
        Ok(Appended {
            v_cache: v_cache.map(|cache| self.add_cache(cache)).transpose()?,
            k_cache: self.add_cache(k_cache)?,
            q: self.add_if_given(q)?,
            kv_lengths: self.add_if_given(kv_lengths)?,
        })
    }

    /// Copies each stand-in to its output.
    pub fn finish(self) -> Result<()> {
        self.outputs.into_iter().try_for_each(|(stand_in, mut output)| stand_in.download(self.memory, &mut output))
    }

    fn add_if_given(&mut self, output: Option<ViewMut<'a>>) -> Result<Option<M::View>> {
        output.map(|output| self.add(output)).transpose()
    }

    fn add_cache(&mut self, cache: ViewMut<'a>) -> Result<M::View> {
        let contents = cache.on_host().expect("a `ViewMut` is on the host");
        let buffer = self.memory.copy_in("a cache", &Packed::dense(&contents)?.bytes)?;
        Ok(self.keep(StandIn::holding(buffer, cache.layout())?, cache))
    }

    fn keep(&mut self, stand_in: StandIn<M>, output: ViewMut<'a>) -> M::View {
        let view = stand_in.view.clone();
        self.outputs.push((stand_in, output));
        view
    }
}

/// A dense tensor on the GPU that stands in for an output on the host.
#[derive(Debug)]
pub struct StandIn<M: DeviceMemory> {
    /// Where the kernels write.
    pub view: M::View,
    buffer: M::Buffer,
}

impl<M: DeviceMemory> StandIn<M> {
    /// One of this dtype and shape, with any contents.
    pub fn blank(memory: &M, like: &Layout) -> Result<Self> {
        Self::holding(memory.allocate("an output", like.len() * like.dtype().size())?, like)
    }

    /// Copies it to a tensor of its dtype and shape.
    pub fn download(&self, memory: &M, into: &mut ViewMut<'_>) -> Result<()> {
        unpack(into, |bytes| memory.copy_out(&self.buffer, bytes))
    }

    fn holding(buffer: M::Buffer, like: &Layout) -> Result<Self> {
        Ok(Self { view: M::view(&buffer, 0, dense(like)?)?, buffer })
    }
}
