//! Barriers and fences.

use super::{Operand, Shared, Val};
use crate::kernel::{Kernel, emit};

/// A barrier in shared memory. A phase ends when all its arrivals, and all the bytes that they announced, are in.
#[derive(Clone, Copy)]
pub struct Mbarrier<'k>(pub(crate) Val<'k, Shared>);

impl<'k> Mbarrier<'k> {
    pub(crate) const BYTES: u32 = 8;

    #[track_caller]
    pub(crate) fn init(self, arrivals: u32) {
        emit!(self.0.kernel(), "mbarrier.init.shared::cta.b64 [{}], {arrivals}", self.0);
    }

    /// Arrives, in the threads where `condition` holds.
    #[track_caller]
    pub(crate) fn arrive_if(self, condition: Val<'k, bool>) {
        emit!(self.0.kernel(), "@{condition} mbarrier.arrive.shared::cta.b64 _, [{}]", self.0);
    }

    /// Keeps the phase from ending until what this thread has started to fetch has arrived. That is no arrival.
    #[track_caller]
    pub(crate) fn expect_fetches(self) {
        emit!(self.0.kernel(), "cp.async.mbarrier.arrive.shared::cta.b64 [{}]", self.0);
    }

    /// Arrives, and announces that copies will bring `bytes`.
    #[track_caller]
    pub(crate) fn arrive_expecting(self, bytes: impl Operand<u32>) {
        emit!(self.0.kernel(), "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {}", self.0, bytes.text());
    }

    /// Likewise, in the threads where `condition` holds.
    #[track_caller]
    pub(crate) fn arrive_expecting_if(self, condition: Val<'k, bool>, bytes: u32) {
        emit!(self.0.kernel(), "@{condition} mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {bytes}", self.0);
    }

    /// Waits for the end of the phase with this parity. A new barrier counts as just past an odd one.
    #[track_caller]
    pub(crate) fn wait(self, parity: Val<'k, i32>) {
        self.wait_in("", parity);
    }

    /// Whether that phase has ended.
    #[track_caller]
    pub(crate) fn has_ended(self, parity: Val<'k, i32>) -> Val<'k, bool> {
        self.0.kernel().compute("mbarrier.test_wait.parity.shared::cta.b64", format_args!("[{}], {parity}", self.0))
    }

    /// Like [`wait`](Self::wait), for a phase that other CTAs of the cluster have a part in.
    #[track_caller]
    pub(crate) fn wait_for_cluster(self, parity: Val<'k, i32>) {
        self.wait_in(".acquire.cluster", parity);
    }

    #[track_caller]
    fn wait_in(self, scope: &str, parity: Val<'k, i32>) {
        let kernel = self.0.kernel();
        let (again, ended) = (kernel.label(), kernel.register::<bool>());
        kernel.place(again);
        emit!(kernel, "mbarrier.try_wait.parity{scope}.shared::cta.b64 {ended}, [{}], {parity}", self.0);
        emit!(kernel, "@!{ended} bra {again}");
    }
}

impl Kernel {
    /// Waits for all threads of the CTA, and orders their memory accesses.
    #[track_caller]
    pub fn sync_cta(&self) {
        emit!(self, "bar.sync 0");
    }

    /// Like [`sync_cta`](Self::sync_cta), and tells whether `condition` holds in any of them.
    #[track_caller]
    pub fn sync_cta_any<'k>(&'k self, condition: Val<'k, bool>) -> Val<'k, bool> {
        self.compute("bar.red.or.pred", format_args!("0, {condition}"))
    }

    /// Makes new mbarriers visible to the whole CTA and to TMA. All threads call it.
    #[track_caller]
    pub fn publish_barriers(&self) {
        emit!(self, "fence.mbarrier_init.release.cluster");
        self.sync_cta();
    }

    /// Arrives at a named barrier, and waits until `threads` have.
    #[track_caller]
    pub(crate) fn sync_named(&self, barrier: Val<'_, i32>, threads: u32) {
        emit!(self, "bar.sync {barrier}, {threads}");
    }

    /// Arrives at a named barrier, and goes on.
    #[track_caller]
    pub(crate) fn arrive_named(&self, barrier: Val<'_, i32>, threads: u32) {
        emit!(self, "bar.arrive {barrier}, {threads}");
    }

    /// Orders this thread's accesses to shared memory before those that TMA or tensor cores make next.
    #[track_caller]
    pub fn fence_async_proxy(&self) {
        emit!(self, "fence.proxy.async.shared::cta");
    }

    /// Orders this thread's accesses to global memory with those of its copies.
    #[track_caller]
    pub(crate) fn fence_global_proxies(&self) {
        emit!(self, "fence.proxy.async.global");
    }
}
