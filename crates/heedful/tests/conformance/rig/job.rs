//! What a device is given: an operation, and its tensors in one block of memory.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, slice};

use heedful::{
    Append, Appended, Attention, Backward, BlockMasking, Device, Extras, Gradients, Indexer, IndexerOptions, Merge,
    Options, Output, Result, Rotary, Tensor, View, ViewMut,
};
use itertools::Itertools;

use super::memory::{Memory, Region};
use super::{Role, Verdict, watchdog};
use crate::subjects::Subject;

#[derive(Clone, Debug)]
pub(crate) enum Operation {
    Forward(Options),
    Backward(Options),
    /// With `[sequences, heads, q_len, kv_len]`.
    BlockMask(Options, [usize; 4]),
    Append {
        interleaved: bool,
    },
    Merge(Vec<Output<Region>>),
    /// Its tensors are the job's.
    Indexer(Box<IndexerOptions<()>>),
}

pub(crate) struct Job {
    pub operation: Operation,
    pub memory: Memory,
    pub tensors: Tensors,
    /// For devices that have threads.
    pub threads: usize,
    /// For devices that take a workspace: whether the caller brings it.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "no other device takes one"))]
    pub lends_workspace: bool,
}

impl Job {
    /// Lends the tensors, where they lie, to a device that reads host memory.
    pub(crate) fn on_host(&mut self, device: &Device) -> Result<()> {
        let (base, tensors) = (self.memory.bytes_mut().as_mut_ptr(), &self.tensors);
        // SAFETY: every region lies within `self.memory`, which stays borrowed, and the log-sum-exp overlaps no other.
        unsafe {
            let view = |region: Region| View::from_raw_parts(base.wrapping_add(region.first), region.layout);
            let view_mut = |region: Region| ViewMut::from_raw_parts(base.wrapping_add(region.first), region.layout);
            let dense = |lse: Region| slice::from_raw_parts_mut(base.add(lse.first).cast(), lse.layout.len());
            let lse = || tensors.get(Role::Lse).map(dense);
            match &self.operation {
                Operation::Forward(options) => {
                    device.forward(&tensors.attention(*options, view)?, view_mut(tensors[Role::Out])?, lse())
                }
                Operation::Backward(options) => {
                    device.backward(&tensors.backward(*options, view)?, tensors.gradients(view_mut)?)
                }
                Operation::BlockMask(options, sizes) => {
                    device.block_mask(&tensors.masking(*options, *sizes, view)?, view_mut(tensors[Role::BlockMask])?)
                }
                Operation::Append { interleaved } => {
                    device.append(&tensors.append(*interleaved, view)?, tensors.appended(view_mut)?)
                }
                Operation::Indexer(options) => {
                    device.indexer(&tensors.indexer(options, view)?, view_mut(tensors[Role::Out])?)
                }
                Operation::Merge(parts) => {
                    device.merge(&Merge::new(&view_parts(parts, view)?)?, view_mut(tensors[Role::Out])?, lse())
                }
            }
        }
    }

    /// What the operation writes.
    pub(super) fn outputs(&self) -> Vec<(Role, Region)> {
        let roles: &[Role] = match self.operation {
            Operation::Forward(_) | Operation::Merge(_) => &[Role::Out, Role::Lse],
            Operation::Backward(_) => &[&Role::GRADIENTS[..], &Role::DSCORE_TENSORS].concat(),
            Operation::Indexer(_) => &[Role::Out],
            Operation::BlockMask(..) => &[Role::BlockMask],
            Operation::Append { .. } => &[Role::K, Role::V, Role::Out, Role::NewLengths],
        };
        roles.iter().filter_map(|&role| Some((role, self.tensors.get(role)?))).collect()
    }
}

/// The place of each tensor that a call has.
#[derive(Clone, Default)]
pub(crate) struct Tensors(pub BTreeMap<Role, Region>);

impl Tensors {
    pub(crate) fn get(&self, role: Role) -> Option<Region> {
        self.0.get(&role).copied()
    }

    pub(crate) fn attention<T: Tensor>(
        &self,
        options: Options,
        view: impl Fn(Region) -> Result<T>,
    ) -> Result<Attention<T>> {
        let mut extras = Extras::new();
        for (role, extra) in Role::extras() {
            extras = extras.with(extra, self.optional(role, &view)?);
        }
        Attention::with_extras(view(self[Role::Q])?, view(self[Role::K])?, view(self[Role::V])?, options, extras)
    }

    pub(crate) fn backward<T: Tensor>(
        &self,
        options: Options,
        view: impl Fn(Region) -> Result<T>,
    ) -> Result<Backward<T>> {
        let output = Output { out: view(self[Role::Out])?, lse: view(self[Role::Lse])? };
        let (dout, dlse) = (view(self[Role::DOut])?, self.optional(Role::DLse, &view)?);
        Backward::new(self.attention(options, view)?, output, dout, dlse)
    }

    pub(crate) fn gradients<T>(&self, view: impl Fn(Region) -> Result<T>) -> Result<Gradients<T>> {
        let mut gradients = Gradients::new(view(self[Role::DQ])?, view(self[Role::DK])?, view(self[Role::DV])?);
        for (nth, role) in (0..).zip(Role::DSCORE_TENSORS) {
            gradients = gradients.score_tensor(nth, self.optional(role, &view)?);
        }
        Ok(gradients.bias(self.optional(Role::DBias, &view)?).sinks(self.optional(Role::DSinks, &view)?))
    }

    pub(crate) fn masking<T: Tensor>(
        &self,
        options: Options,
        sizes: [usize; 4],
        view: impl Fn(Region) -> Result<T>,
    ) -> Result<BlockMasking<T>> {
        let mut tensors = Extras::new();
        for (role, extra) in Role::extras().filter(|(role, _)| Role::MASK_TENSORS.contains(role)) {
            tensors = tensors.with(extra, self.optional(role, &view)?);
        }
        BlockMasking::new(options.mask_mod.expect("a block mask is made of one"), tensors, sizes, options.block_size)
    }

    pub(crate) fn indexer<T: Tensor + Clone>(
        &self,
        given: &IndexerOptions<()>,
        view: impl Fn(Region) -> Result<T>,
    ) -> Result<Indexer<T>> {
        let options = IndexerOptions::top(given.top)
            .causal(given.causal)
            .anchor(given.anchor)
            .compress_ratio(given.compress_ratio);
        let mut options =
            options.k_scale(self.optional(Role::KScale, &view)?).q_start(self.optional(Role::QStart, &view)?);
        for (role, extra) in Role::extras().filter(|&(role, _)| role != Role::KScale) {
            options.sequences.set(extra, self.optional(role, &view)?);
        }
        Indexer::new(view(self[Role::Q])?, view(self[Role::K])?, view(self[Role::Weights])?, options)
    }

    pub(crate) fn append<T: Tensor>(&self, interleaved: bool, view: impl Fn(Region) -> Result<T>) -> Result<Append<T>> {
        let optional = |role| self.optional(role, &view);
        let angles = optional(Role::Cos)?.zip(optional(Role::Sin)?);
        let (k, v) = (view(self[Role::NewK])?, optional(Role::NewV)?);
        let append = match optional(Role::SlotMapping)? {
            Some(slots) => Append::mapped(k, v, slots),
            None => Append::new(k, v, view(self[Role::KvLengths])?),
        };
        Ok(append
            .cu_seqlens(optional(Role::CuSeqlensQ)?)
            .page_table(optional(Role::PageTable)?)
            .q(optional(Role::Q)?)
            .k_scale(optional(Role::KScale)?)
            .v_scale(optional(Role::VScale)?)
            .rotary(angles.map(|(cos, sin)| Rotary { cos, sin, interleaved })))
    }

    pub(crate) fn appended<T>(&self, view: impl Fn(Region) -> Result<T>) -> Result<Appended<T>> {
        let optional = |role| self.optional(role, &view);
        let caches = Appended::new(view(self[Role::K])?, optional(Role::V)?);
        Ok(caches.q(optional(Role::Out)?).kv_lengths(optional(Role::NewLengths)?))
    }

    fn optional<T>(&self, role: Role, view: impl Fn(Region) -> Result<T>) -> Result<Option<T>> {
        self.get(role).map(view).transpose()
    }
}

impl Index<Role> for Tensors {
    type Output = Region;

    fn index(&self, role: Role) -> &Region {
        self.0.get(&role).unwrap_or_else(|| panic!("the call has no {role:?}"))
    }
}

impl IndexMut<Role> for Tensors {
    fn index_mut(&mut self, role: Role) -> &mut Region {
        self.0.get_mut(&role).unwrap_or_else(|| panic!("the call has no {role:?}"))
    }
}

impl fmt::Display for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().format_with("; ", |(role, region), show| show(&format_args!("{role:?} {region}"))).fmt(f)
    }
}

pub(crate) fn view_parts<T>(parts: &[Output<Region>], view: impl Fn(Region) -> Result<T>) -> Result<Vec<Output<T>>> {
    parts.iter().map(|part| Ok(Output { out: view(part.out)?, lse: view(part.lse)? })).collect()
}

/// Makes a panic or a hang name the call that caused it.
pub(super) fn supervise<T>(what: &str, subject: &dyn Subject, work: impl FnOnce() -> T) -> Verdict<T> {
    watchdog::watch(what, subject.limits().patience, || catch_unwind(AssertUnwindSafe(work)))
        .map_err(|_| format!("the device panicked\n  in {what}").into())
}
