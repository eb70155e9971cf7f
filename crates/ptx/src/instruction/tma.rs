//! The Tensor Memory Accelerator (TMA): boxes of a tensor, to and from shared memory. One thread starts each copy.

use super::{Global, List, Mbarrier, Shared, Val};
use crate::kernel::{Kernel, emit};

/// A [`TensorMap`](crate::TensorMap) that the kernel was given.
#[derive(Clone, Copy)]
pub struct TensorMapRef<'k> {
    address: Val<'k, i64>,
    /// How L2 is to treat what is loaded.
    policy: Option<Val<'k, i64>>,
    /// Whether a load fills the same place in both CTAs of a cluster.
    multicasts: bool,
    /// Where a tile's columns start in the tensor, unless at 0.
    pub(crate) first_column: Option<Val<'k, i32>>,
}

impl<'k> TensorMapRef<'k> {
    pub(crate) fn new(address: Val<'k, i64>) -> Self {
        Self { address, policy: None, multicasts: false, first_column: None }
    }

    /// The same for loads that fill both CTAs of a cluster, and count towards the same barrier in each.
    pub(crate) fn multicast(self) -> Self {
        Self { multicasts: true, ..self }
    }

    /// The same from its `column` on, which lies at a multiple of 16 bytes.
    #[must_use]
    #[track_caller]
    pub fn starting_at(self, column: Val<'k, i32>) -> Self {
        Self { first_column: Some(if let Some(first) = self.first_column { first + column } else { column }), ..self }
    }

    /// The same for data that is read once, which L2 then evicts before any other.
    #[must_use]
    #[track_caller]
    pub fn streamed(self) -> Self {
        Self {
            policy: Some(self.address.kernel().compute("createpolicy.fractional.L2::evict_first.b64", "1.0")),
            ..self
        }
    }

    /// Likewise, where the uniform `is_read_once` holds.
    #[must_use]
    #[track_caller]
    pub fn streamed_if(self, is_read_once: Val<'k, bool>) -> Self {
        let normal: Val<'k, i64> = self.address.kernel().compute("createpolicy.fractional.L2::evict_normal.b64", "1.0");
        Self { policy: self.streamed().policy.map(|streamed| is_read_once.select(streamed, normal)), ..self }
    }

    /// Fetches the map itself, ahead of its first use.
    #[track_caller]
    pub fn prefetch(self) {
        emit!(self.address.kernel(), "prefetch.tensormap [{}]", self.address);
    }

    /// Starts to bring the box at `corner` into L2.
    #[track_caller]
    pub(crate) fn prefetch_box(self, corner: &[Val<'k, i32>]) {
        let (map, rank, corner) = (self.address, corner.len(), List(corner));
        emit!(map.kernel(), "cp.async.bulk.prefetch.tensor.{rank}d.L2.global [{map}, {corner}]");
    }

    /// Starts to load the box at `corner`; its bytes count towards `done`.
    #[track_caller]
    pub(crate) fn load_box(self, corner: &[Val<'k, i32>], to: Val<'k, Shared>, done: Mbarrier<'k>) {
        let (map, rank, corner, done) = (self.address, corner.len(), List(corner), done.0);
        let (hint, policy) =
            self.policy.map_or(("", String::new()), |policy| (".L2::cache_hint", format!(", {policy}")));
        let (multicast, ctas) = if self.multicasts { (".multicast::cluster", ", 3") } else { ("", "") };
        emit!(
            map.kernel(),
            "cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes{multicast}{hint} \
             [{to}], [{map}, {corner}], [{done}]{ctas}{policy}"
        );
    }

    /// Starts to store the box at `corner`.
    #[track_caller]
    pub(crate) fn store_box(self, corner: &[Val<'k, i32>], from: Val<'k, Shared>) {
        let (map, rank, corner) = (self.address, corner.len(), List(corner));
        emit!(map.kernel(), "cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [{map}, {corner}], [{from}]");
    }
}

impl<'k> Val<'k, Global> {
    /// Starts to load `bytes`, which count towards `done`. They and both addresses are multiples of 16.
    #[track_caller]
    pub(crate) fn load_bulk(self, bytes: u32, to: Val<'k, Shared>, done: Mbarrier<'k>) {
        let done = done.0;
        emit!(
            to.kernel(),
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{to}], [{self}], {bytes}, [{done}]"
        );
    }

    /// Starts to store `bytes`.
    #[track_caller]
    pub(crate) fn store_bulk(self, bytes: u32, from: Val<'k, Shared>) {
        emit!(from.kernel(), "cp.async.bulk.global.shared::cta.bulk_group [{self}], [{from}], {bytes}");
    }

    /// [Signals](Self::signal) once this thread's committed stores have been written.
    #[track_caller]
    pub(crate) fn signal_after_stores(self) {
        self.kernel().wait_for_stores();
        self.kernel().fence_global_proxies();
        self.signal();
    }

    /// Starts to add `bytes` of floats to those here, each atomically.
    #[track_caller]
    pub(crate) fn add_bulk(self, bytes: u32, from: Val<'k, Shared>) {
        emit!(from.kernel(), "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [{self}], [{from}], {bytes}");
    }
}

impl Kernel {
    /// Closes a group of this thread's stores.
    #[track_caller]
    pub(crate) fn commit_stores(&self) {
        emit!(self, "cp.async.bulk.commit_group");
    }

    /// Waits until this thread's committed stores have been written.
    #[track_caller]
    pub(crate) fn wait_for_stores(&self) {
        emit!(self, "cp.async.bulk.wait_group 0");
    }

    /// Waits until this thread's committed stores have read their shared memory.
    #[track_caller]
    pub(crate) fn wait_until_stores_have_read(&self) {
        emit!(self, "cp.async.bulk.wait_group.read 0");
    }
}
