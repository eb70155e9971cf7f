//! Calls on host tensors: copied to a GPU, computed there, and copied back.

mod journey;

use heedful_core::stages::{Kernels, Operation};
use heedful_core::{
    Append, Appended, Attention, Backward, Gradients, Merge, Result, Rotary, Search, View, ViewMut, try_filled,
};

use self::journey::Journey;
use crate::{Gpu, Plan};

#[doc(hidden)]
impl Gpu {
    /// Computes attention. `run` runs its plan, as often as it likes but at least once.
    pub fn forward_staged<T>(
        &self,
        attention: &Attention<View<'_>>,
        out: ViewMut<'_>,
        lse: Option<&mut [f32]>,
        run: impl FnOnce(&Plan) -> Result<T>,
    ) -> Result<T> {
        attention.check_outputs(&out, lse.as_deref())?;
        let mut journey = Journey::new(self);
        let (out, lse) = (journey.output(out)?, journey.output_if_given(lse.map(ViewMut::vector))?);
        let ran = run(&Plan::forward(self, &journey.attention(attention)?, &out, lse.as_ref())?)?;
        journey.finish().map(|()| ran)
    }

    /// Likewise, for its gradients.
    pub fn backward_staged<T>(
        &self,
        backward: &Backward<View<'_>>,
        gradients: Gradients<ViewMut<'_>>,
        run: impl FnOnce(&Plan) -> Result<T>,
    ) -> Result<T> {
        backward.check_outputs(&gradients)?;
        let mut journey = Journey::new(self);
        let gradients = gradients.try_map(|gradient| journey.output(gradient))?;
        let backward = Backward::new(
            journey.attention(backward.attention())?,
            journey.result(backward.output())?,
            journey.input(backward.dout())?,
            journey.input_if_given(backward.dlse())?,
        )?;
        let ran = run(&Plan::backward(self, &backward, &gradients)?)?;
        journey.finish().map(|()| ran)
    }

    /// Appends to a cache on the host, all of which makes the journey.
    pub fn append_staged(&self, append: &Append<View<'_>>, outputs: Appended<ViewMut<'_>>) -> Result<()> {
        append.check_outputs(&outputs)?;
        let mut journey = Journey::new(self);
        let rotary = |Rotary { cos, sin, interleaved }| {
            Result::<_>::Ok(Rotary { cos: journey.input(&cos)?, sin: journey.input(&sin)?, interleaved })
        };
        let (k, v) = (journey.input(&append.k)?, journey.input_if_given(append.v.as_ref())?);
        let append = Append::new(k, v, journey.input(&append.kv_lengths)?)
            .cu_seqlens(journey.input_if_given(append.cu_seqlens.as_ref())?)
            .page_table(journey.input_if_given(append.page_table.as_ref())?)
            .q(journey.input_if_given(append.q.as_ref())?)
            .rotary(append.rotary.map(rotary).transpose()?);

        let Appended { k_cache, v_cache, q, kv_lengths, .. } = outputs;
        let v_cache = v_cache.map(|cache| journey.updated(cache)).transpose()?;
        let outputs = Appended::new(journey.updated(k_cache)?, v_cache)
            .q(journey.output_if_given(q)?)
            .kv_lengths(journey.output_if_given(kv_lengths)?);
        self.append(&append, &outputs)?;
        journey.finish()
    }

    /// Merges host tensors.
    pub fn merge_staged(&self, merge: &Merge<'_, View<'_>>, out: ViewMut<'_>, lse: Option<&mut [f32]>) -> Result<()> {
        merge.check_outputs(&out, lse.as_deref())?;
        let mut journey = Journey::new(self);
        let (out, lse) = (journey.output(out)?, journey.output_if_given(lse.map(ViewMut::vector))?);
        let parts = merge.parts().iter().map(|part| journey.result(part)).collect::<Result<Vec<_>>>()?;
        self.merge(&Merge::new(&parts)?, &out, lse.as_ref())?;
        journey.finish()
    }
}

#[doc(hidden)]
impl Kernels for Gpu {
    fn compute(&self, operation: &Operation<View<'_>>, out: &mut [f32]) -> Result<()> {
        let mut journey = Journey::new(self);
        let out = journey.output(ViewMut::new(out, operation.shape())?)?;
        Plan::stage(self, &operation.try_map(|input| journey.input(input))?, &out)?.submit()?;
        journey.finish()
    }

    fn search(&self, search: &Search<View<'_>>, indices: &mut [i64]) -> Result<()> {
        search.check_indices(indices.as_ptr().addr() as u64, indices.len())?;
        let mut narrow = try_filled("the indices", 0i32, indices.len())?;
        let mut journey = Journey::new(self);
        let found = journey.output(ViewMut::vector(&mut narrow))?;
        let search = Search::new(journey.input(search.values())?, search.axis(), search.extreme())?;
        Plan::search(self, &search, &found)?.submit()?;
        journey.finish()?;
        indices.iter_mut().zip(narrow).for_each(|(index, found)| *index = found.into());
        Ok(())
    }
}
