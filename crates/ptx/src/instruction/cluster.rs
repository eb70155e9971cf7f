//! Clusters: CTAs that run at the same time, and reach each other's shared memory.

use super::{List, Mbarrier, Scalar, Shared, Val};
use crate::kernel::{Kernel, emit};

impl Kernel {
    /// The index of this CTA's cluster in the grid.
    #[track_caller]
    pub fn cluster(&self) -> Val<'_, i32> {
        self.compute("mov.u32", "%clusterid.x")
    }

    /// This CTA's index in its cluster.
    #[track_caller]
    pub fn rank_in_cluster(&self) -> Val<'_, i32> {
        self.compute("mov.u32", "%cluster_ctarank")
    }

    /// The number of CTAs in a cluster.
    #[track_caller]
    pub fn ctas_in_cluster(&self) -> Val<'_, i32> {
        self.compute("mov.u32", "%cluster_nctarank")
    }

    /// Tells the cluster that this thread has started, and shows it any mbarriers that the thread has made.
    #[track_caller]
    pub(crate) fn greet_cluster(&self) {
        emit!(self, "fence.mbarrier_init.release.cluster");
        emit!(self, "barrier.cluster.arrive.relaxed.aligned");
    }

    /// Waits until all the cluster's threads have [greeted](Self::greet_cluster) it.
    #[track_caller]
    pub(crate) fn await_cluster(&self) {
        emit!(self, "barrier.cluster.wait.aligned");
    }

    /// Waits until the cluster's CTAs have all started, and made their mbarriers. All threads call it.
    #[track_caller]
    pub fn meet_cluster(&self) {
        self.greet_cluster();
        self.await_cluster();
    }
}

/// An address in the shared memory of any CTA of the cluster.
#[derive(Clone, Copy)]
pub(crate) struct Remote<'k>(Val<'k, Shared>);

/// An [`Mbarrier`] there, at which only that CTA may wait.
#[derive(Clone, Copy)]
pub(crate) struct RemoteBarrier<'k>(Val<'k, Shared>);

impl<'k> Val<'k, Shared> {
    /// The same place in the CTA of `rank`.
    #[track_caller]
    pub(crate) fn in_cta(self, rank: Val<'k, i32>) -> Remote<'k> {
        Remote(self.binary("mapa.shared::cluster.u32", rank))
    }
}

impl<'k> Mbarrier<'k> {
    /// The same barrier in the CTA of `rank`.
    #[track_caller]
    pub(crate) fn in_cta(self, rank: Val<'k, i32>) -> RemoteBarrier<'k> {
        RemoteBarrier(self.0.in_cta(rank).0)
    }
}

impl<'k> Remote<'k> {
    #[track_caller]
    pub(crate) fn offset(self, bytes: i32) -> Self {
        Self(self.0.offset(bytes))
    }

    /// Starts to write two or four values. The same CTA's `done` counts the bytes.
    #[track_caller]
    pub(crate) fn send_vector<T: Scalar, const N: usize>(self, values: [Val<'k, T>; N], done: RemoteBarrier<'k>) {
        let (to, done, element) = (self.0, done.0, T::TYPE);
        emit!(
            to.kernel(),
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v{N}.{element} [{to}], {}, [{done}]",
            List(&values)
        );
    }
}

impl<'k> RemoteBarrier<'k> {
    /// Arrives, in the threads where `condition` holds.
    #[track_caller]
    pub(crate) fn arrive_if(self, condition: Val<'k, bool>) {
        emit!(self.0.kernel(), "@{condition} mbarrier.arrive.shared::cluster.b64 _, [{}]", self.0);
    }
}
