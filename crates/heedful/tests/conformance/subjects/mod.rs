//! The devices under test. To add one, implement [`Subject`] and list it in [`candidates`].

#[cfg(feature = "cpu")]
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use heedful::{DType, Result};

use crate::rig::Call;
use crate::suite::Test;

pub(crate) trait Subject: Send + Sync {
    /// What it must compute. It must refuse everything else.
    fn limits(&self) -> Limits;

    /// Runs `call` on its memory as it lies, and leaves all of that memory as the device left it, also on an error.
    fn forward(&self, call: &mut Call) -> Result<()>;

    /// Runs the queues at the same time, and the calls of each in order.
    fn forward_together(&self, queues: &mut [Vec<Call>]) -> Result<()> {
        let drain = |queue: &mut Vec<Call>| queue.iter_mut().try_for_each(|call| self.forward(call));
        thread::scope(|scope| {
            let threads: Vec<_> = queues.iter_mut().map(|queue| scope.spawn(|| drain(queue))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a concurrent call panicked"))
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub dtypes: &'static [DType],
    pub head_dim: usize,
    /// A call that takes longer has hung.
    pub patience: Duration,
    /// Whether it is so slow that it takes fewer random cases, and the large tests only in a full run.
    pub emulated: bool,
}

impl Limits {
    /// Patient enough for an emulated processor.
    pub(crate) const ALL: Self = Self {
        dtypes: &[DType::BF16, DType::F16, DType::F32],
        head_dim: 576,
        patience: Duration::from_secs(900),
        emulated: false,
    };
}

/// A device, or why this machine lacks it.
pub(crate) struct Candidate {
    pub name: String,
    pub subject: Result<Arc<dyn Subject>>,
    /// Which tests apply.
    pub runs: fn(&Test) -> bool,
}

pub(crate) fn candidates() -> Vec<Candidate> {
    let families: &[fn() -> Vec<Candidate>] = &[
        #[cfg(feature = "cpu")]
        cpu::candidates,
        #[cfg(feature = "cuda")]
        cuda::candidates,
    ];
    families.iter().flat_map(|family| family()).collect()
}
