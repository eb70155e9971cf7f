//! Shared memory that the CTAs of a cluster fill for each other, once.

use crate::instruction::{Mbarrier, Scalar, Shared};
use crate::{Kernel, Val};

/// Each CTA has one. Every thread of the cluster calls [`open`](Self::open), and later [`connect`](Self::connect).
#[derive(Clone, Copy)]
pub struct Inbox<'k> {
    start: Val<'k, Shared>,
    full: Mbarrier<'k>,
}

impl<'k> Inbox<'k> {
    /// Reserves one.
    #[track_caller]
    pub fn reserve(k: &'k Kernel, bytes: u32) -> Self {
        Self { start: k.shared(bytes, 16), full: Mbarrier(k.shared(Mbarrier::BYTES, Mbarrier::BYTES)) }
    }

    /// Says how many bytes this CTA will be sent. Unless that is none, it must [`receive`](Self::receive) them.
    #[track_caller]
    pub fn open(&self, bytes: Val<'k, i32>) {
        let k = bytes.kernel();
        k.if_(k.thread().eq(0), || {
            self.full.init(1);
            self.full.arrive_expecting(bytes.cast::<u32>());
        });
        k.greet_cluster();
    }

    /// Waits until all are open. The later it comes, the less it waits.
    #[track_caller]
    pub fn connect(&self) {
        self.start.kernel().await_cluster();
    }

    /// Writes two or four values, `offset` bytes into that of the CTA of `rank`. The sender need not outlive them.
    #[track_caller]
    pub fn send<T: Scalar, const N: usize>(&self, rank: Val<'k, i32>, offset: Val<'k, i32>, values: [Val<'k, T>; N]) {
        self.start.offset(offset).in_cta(rank).send_vector(values, self.full.in_cta(rank));
    }

    /// Waits for all the bytes, and returns where this CTA's inbox starts.
    #[track_caller]
    pub fn receive(&self) -> Val<'k, Shared> {
        self.full.wait_for_cluster(self.start.kernel().value(0));
        self.start
    }
}
