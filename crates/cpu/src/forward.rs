//! One forward call: plan it, run a kernel on each thread, and merge the splits.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use heedful_core::{Attention, DType, Error, Progress, Result, Tensor, View, ViewMut, bf16, f16};

use crate::meter::Meter;
use crate::output::Output;
use crate::plan::{Kernel, Machine, Plan};
use crate::queue::Queue;
use crate::rows::Source;
use crate::simd::{Simd, Stored, WithSimd};
use crate::softmax::Softmax;
use crate::threads::Threads;
use crate::{scratch, streamed, tiled};

/// The bytes of partial results that a thread merges at a time: a few µs of work on Zen 3.
const MERGE_BYTES: usize = 32 << 10;

/// The arguments of a call whose outputs have been checked and are not empty.
pub(crate) struct Forward<'a> {
    pub attention: &'a Attention<View<'a>>,
    pub out: ViewMut<'a>,
    pub lse: Option<&'a mut [f32]>,
    pub progress: Progress<'a>,
    pub threads: Threads,
}

/// What the threads of a call share.
pub(crate) struct Call<'a, S: Simd, T> {
    pub simd: S,
    pub plan: &'a Plan,
    pub softmax: Softmax,
    pub q: Source<'a, T>,
    pub k: Source<'a, T>,
    pub v: Source<'a, T>,
    pub queue: &'a Queue<'a>,
    pub output: Output<'a, S, T>,
}

impl WithSimd for Forward<'_> {
    type Output = Result<()>;

    fn run<S: Simd>(self, simd: S) -> Result<()> {
        match self.attention.problem().dtype() {
            DType::F32 => self.run_on::<S, f32>(simd),
            DType::F16 => self.run_on::<S, f16>(simd),
            DType::BF16 => self.run_on::<S, bf16>(simd),
            other => Err(Error::Unsupported { device: "cpu".into(), reason: format!("it has no kernel for {other}") }),
        }
    }
}

impl Forward<'_> {
    fn run_on<S: Simd, T: Stored>(self, simd: S) -> Result<()> {
        let Self { attention, out, lse, progress, threads } = self;
        let problem = attention.problem();
        let plan = &Plan::new(problem, attention.k().layout(), Machine::of::<S>(threads.count()));
        let (softmax, meter) = (Softmax::new(problem.scale()), Meter::new(problem, progress));
        let partial_bytes = Output::<S, T>::partial_bytes(plan);

        scratch::with_buffers(&scratch::PARTIALS, [partial_bytes], |[partials]| {
            let [q, k, v] = [attention.q(), attention.k(), attention.v()].map(Source::<T>::new);
            let output = Output::new(plan, softmax, out, lse, partials.typed());
            let call = Call { simd, plan, softmax, q, k, v, queue: &Queue::new(plan), output };
            threads.run(plan.threads, &|| {
                meter.watch(|tally| match plan.kernel {
                    Kernel::Tiled => tiled::run(&call, tally),
                    Kernel::Streamed => streamed::run(&call, tally),
                });
            });
            meter.status()?;
            if plan.splits > 1 {
                call.merge(threads, partial_bytes.div_ceil(MERGE_BYTES));
            }
            Ok(())
        })
    }
}

impl<S: Simd, T: Stored> Call<'_, S, T> {
    fn merge(&self, threads: Threads, parts: usize) {
        let (rows, taken) = (self.plan.problem.rows(), AtomicUsize::new(0));
        let rows_per_part = rows.div_ceil(parts);
        threads.run(parts.min(self.plan.threads), &|| {
            self.simd.enter(
                #[inline(always)]
                || {
                    while let start = taken.fetch_add(rows_per_part, Relaxed)
                        && start < rows
                    {
                        for row in start..rows.min(start + rows_per_part) {
                            // SAFETY: the kernels have returned, and the counter gives each row to one thread.
                            unsafe { self.output.merge(self.simd, row) };
                        }
                    }
                },
            );
        });
    }
}
