//! Calls on host tensors: copied to a GPU, computed there, and copied back.

mod memory;

use heedful_core::stages::{Kernels, Operation};
use heedful_core::staging::{Downloads, Uploads};
use heedful_core::{
    Append, Appended, Attention, Backward, BlockMasking, Gradients, Indexer, Merge, Progress, Result, Search, View,
    ViewMut, try_filled,
};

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
        let (mut inputs, mut outputs) = (Uploads::new(self), Downloads::new(self));
        let (out, lse) = outputs.result(out, lse)?;
        let ran = run(&Plan::forward(self, &inputs.attention(attention)?, &out, lse.as_ref())?)?;
        outputs.finish().map(|()| ran)
    }

    /// Likewise, for its gradients.
    pub fn backward_staged<T>(
        &self,
        backward: &Backward<View<'_>>,
        gradients: Gradients<ViewMut<'_>>,
        run: impl FnOnce(&Plan) -> Result<T>,
    ) -> Result<T> {
        backward.check_outputs(&gradients)?;
        let (mut inputs, mut outputs) = (Uploads::new(self), Downloads::new(self));
        let gradients = outputs.gradients(gradients)?;
        let ran = run(&Plan::backward(self, &inputs.backward(backward)?, &gradients)?)?;
        outputs.finish().map(|()| ran)
    }

    /// Makes a block mask on the host.
    pub fn block_mask_staged(
        &self,
        masking: &BlockMasking<View<'_>>,
        out: ViewMut<'_>,
        progress: Progress<'_>,
    ) -> Result<()> {
        masking.check_output(&out)?;
        let (mut inputs, mut outputs) = (Uploads::new(self), Downloads::new(self));
        Plan::block_mask(self, &inputs.block_masking(masking)?, &outputs.add(out)?)?.run(progress)?;
        outputs.finish()
    }

    /// Runs an indexer on host tensors.
    pub fn indexer_staged(&self, indexer: &Indexer<View<'_>>, out: ViewMut<'_>, progress: Progress<'_>) -> Result<()> {
        indexer.check_output(&out)?;
        let (mut inputs, mut outputs) = (Uploads::new(self), Downloads::new(self));
        Plan::indexer(self, &inputs.indexer(indexer)?, &outputs.add(out)?)?.run(progress)?;
        outputs.finish()
    }

    /// Appends to a cache on the host, all of which is copied in and out.
    pub fn append_staged(&self, append: &Append<View<'_>>, appended: Appended<ViewMut<'_>>) -> Result<()> {
        append.check_outputs(&appended)?;
        let (mut inputs, mut outputs) = (Uploads::new(self), Downloads::new(self));
        self.append(&inputs.append(append)?, &outputs.appended(appended)?)?;
        outputs.finish()
    }

    /// Merges host tensors.
    pub fn merge_staged(&self, merge: &Merge<'_, View<'_>>, out: ViewMut<'_>, lse: Option<&mut [f32]>) -> Result<()> {
        merge.check_outputs(&out, lse.as_deref())?;
        let (mut inputs, mut outputs) = (Uploads::new(self), Downloads::new(self));
        let (out, lse) = outputs.result(out, lse)?;
        self.merge(&Merge::new(&inputs.parts(merge)?)?, &out, lse.as_ref())?;
        outputs.finish()
    }
}

#[doc(hidden)]
impl Kernels for Gpu {
    fn compute(&self, operation: &Operation<View<'_>>, out: &mut [f32]) -> Result<()> {
        let (mut inputs, mut outputs) = (Uploads::new(self), Downloads::new(self));
        let out = outputs.add(ViewMut::new(out, operation.shape())?)?;
        Plan::unfused(self, &operation.try_map(|input| inputs.add(input))?, &out)?.submit()?;
        outputs.finish()
    }

    fn search(&self, search: &Search<View<'_>>, indices: &mut [i64]) -> Result<()> {
        search.check_indices(indices.as_ptr().addr() as u64, indices.len())?;
        let mut narrow = try_filled("the indices", 0i32, indices.len())?;
        let (mut inputs, mut outputs) = (Uploads::new(self), Downloads::new(self));
        let found = outputs.add(ViewMut::vector(&mut narrow))?;
        let search = Search::new(inputs.add(search.values())?, search.axis(), search.extreme())?;
        Plan::search(self, &search, &found)?.submit()?;
        outputs.finish()?;
        indices.iter_mut().zip(narrow).for_each(|(index, found)| *index = found.into());
        Ok(())
    }
}
