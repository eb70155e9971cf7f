//! The backward pass: five products for each tile of rows and keys, with weights rebuilt from the log-sum-exp.
//!
//! A [`Job`](job::Job) is one KV head of one sequence. A thread takes a *chunk* of its keys, keeps their gradients in
//! its caches, and runs over the *blocks* of rows that see them. The chunks' shares of dq are added in the order of the
//! chunks, whichever threads made them, so the bits never depend on timing.

mod bias;
mod board;
mod job;
mod linear;
mod relay;
mod tile;
mod transfer;
mod worker;

use heedful_core::{Attention, Backward, Gradients, Problem, Progress, Result, View, ViewMut};

use self::board::Board;
use self::job::Plan;
use crate::meter::Meter;
use crate::plan::Machine;
use crate::rows::{AnySource, AnyTarget};
use crate::scoring::Scoring;
use crate::simd::{Simd, WithSimd};
use crate::threads::Threads;

/// The arguments of a call whose outputs have been checked.
pub(crate) struct Differentiating<'a> {
    pub backward: &'a Backward<View<'a>>,
    pub gradients: Gradients<ViewMut<'a>>,
    pub progress: Progress<'a>,
    pub threads: Threads,
}

/// What the threads of a call share.
struct Call<'a, S: Simd> {
    simd: S,
    attention: &'a Attention<View<'a>>,
    plan: &'a Plan<'a>,
    scoring: Scoring<'a>,
    q: AnySource<'a>,
    k: AnySource<'a>,
    v: AnySource<'a>,
    dout: AnySource<'a>,
    lse: &'a View<'a>,
    /// For each row, in the order of the log-sum-exp: what the softmax takes off the gradient of each weight.
    means: &'a [f32],
    dq: AnyTarget<'a>,
    dk: AnyTarget<'a>,
    dv: AnyTarget<'a>,
}

impl<S: Simd> Call<'_, S> {
    #[inline(always)]
    fn problem(&self) -> &Problem {
        self.attention.problem()
    }
}

impl WithSimd for Differentiating<'_> {
    type Output = Result<()>;

    fn run<S: Simd>(self, simd: S) -> Result<()> {
        let Self { backward, mut gradients, progress, threads } = self;
        let (attention, problem) = (backward.attention(), backward.attention().problem());
        let means = &linear::means(simd, backward, threads)?;
        linear::clear_unreached(attention, &mut gradients, threads);
        if let Some(dsinks) = gradients.sinks {
            linear::write_dsinks(backward, means, dsinks, threads);
        }
        if problem.rows() == 0 || problem.kv_len() == 0 {
            return Ok(());
        }

        let plan = &Plan::new(attention, Machine::of::<S>(threads.count()));
        let [q, k, v, dout] = [attention.q(), attention.k(), attention.v(), backward.dout()].map(AnySource::new);
        let [dq, dk, dv] = [gradients.q, gradients.k, gradients.v].map(AnyTarget::new);
        let (scoring, lse) = (Scoring::new(attention), &backward.output().lse);
        let call = Call { simd, attention, plan, scoring, q, k, v, dout, lse, means, dq, dk, dv };

        let passes = if gradients.bias.is_some() { 2.0 } else { 1.0 };
        let meter = Meter::new(passes * plan.pairs, job::work_per_pair(problem), progress);
        let board = Board::new(plan.jobs());
        threads.run(plan.threads, &|| {
            meter.watch(|tally| {
                worker::with(&call, |worker| board.work(|job, chunk, relay| worker.run(job, chunk, relay, tally)))
            });
        });
        meter.status()?;
        gradients.bias.map_or(Ok(()), |dbias| bias::run(&call, dbias, threads, &meter))
    }
}
