//! The backward pass: five products for each tile of rows and keys, with P rebuilt from the LSE.
//!
//! ```text
//! S = Q·Kᵀ      dP = dO·Vᵀ      P = exp(S − LSE)      dS = P ∘ (dP − delta)
//! dV += Pᵀ·dO   dK += dSᵀ·Q     dQ += dS·K
//! ```
//!
//! A [`Job`](job::Job) is one KV head of one sequence. A thread takes a *chunk* of its keys, keeps their gradients in
//! its caches, and runs over the *blocks* of rows that see them. The chunks' shares of dq are added in the order of the
//! chunks, whichever threads made them, so the bits never depend on timing. Under `indices`, [queries](listed) take turns.

mod accumulator;
mod coarse;
mod job;
mod listed;
mod paired;
mod preprocess;
mod scheduler;
mod streamed;
mod tensors;
mod tile;
mod transfer;
mod worker;

use heedful_core::coarse::{is_coarse, limit_of};
use heedful_core::{Attention, Backward, Extra, Gradients, Problem, Progress, Result, View, ViewMut};

use self::job::{Job, Plan};
use self::listed::ListedJob;
use self::preprocess::RowStats;
use self::scheduler::Scheduler;
use self::streamed::STREAMED_KEYS;
use crate::head::{Head, lse_index};
use crate::list::Lists;
use crate::meter::Meter;
use crate::pairs::DotUnit;
use crate::plan::{Kernel, Machine};
use crate::rows::{AnySource, AnyTarget, RowIndex};
use crate::scoring::Scoring;
use crate::simd::{Simd, WithSimd};
use crate::threads::Threads;

/// The arguments of a call whose outputs have been checked.
pub(crate) struct Differentiating<'a> {
    pub backward: &'a Backward<View<'a>>,
    pub gradients: Gradients<ViewMut<'a>>,
    pub progress: Progress<'a>,
    pub threads: Threads,
    /// What many rows are multiplied with, if not in f32.
    pub unit: Option<DotUnit>,
}

/// What the threads of a call share.
struct BackwardParams<'a, S: Simd> {
    simd: S,
    backward: &'a Backward<View<'a>>,
    attention: &'a Attention<View<'a>>,
    plan: &'a Plan<'a>,
    scoring: Scoring<'a>,
    q: AnySource<'a>,
    k: AnySource<'a>,
    v: AnySource<'a>,
    dout: AnySource<'a>,
    /// In the order of the LSE.
    rows: Vec<RowStats>,
    unit: Option<DotUnit>,
    /// The magnitude above which an LSE is coarse.
    limit: f32,
    /// Whether a later pass reads `rows`, for the gradient of the sinks or of a tensor.
    keeps_rows: bool,
    dq: AnyTarget<'a>,
    dk: AnyTarget<'a>,
    dv: AnyTarget<'a>,
}

impl<S: Simd> BackwardParams<'_, S> {
    #[inline(always)]
    fn problem(&self) -> &Problem {
        self.attention.problem()
    }

    /// The vectors of one key's dk, and of its dv.
    #[inline(always)]
    fn gradient_vectors(&self) -> [usize; 2] {
        [self.problem().head_dim(), self.problem().v_head_dim()].map(|width| width.div_ceil(S::LANES))
    }

    fn is_coarse(&self, at: RowIndex) -> bool {
        is_coarse(-self.rows[lse_index(self.problem(), at)].offset, self.limit)
    }

    /// Whether a job's coarse rows need no pass of their own, since one tile has all their scores.
    fn refines_in_passing(&self, job: &Job) -> bool {
        let is_one_tile = job.chunks.whole.len() <= job.chunks.length.min(STREAMED_KEYS) && job.head.list().is_empty();
        is_one_tile && !self.keeps_rows && self.is_streamed(&job.head)
    }

    #[inline]
    fn is_streamed(&self, head: &Head) -> bool {
        Kernel::for_queries(self.problem(), head.sequence.rows.len(), S::LANES) == Kernel::Streamed
    }

    /// Whether the forward pass may have summed S in another order. Only the backward pass may be deterministic.
    fn is_reordered(&self, head: &Head) -> bool {
        let has_few_rows = Kernel::fastest(self.problem(), head.sequence.rows.len(), S::LANES) == Kernel::Streamed;
        !self.is_streamed(head) && (self.unit.is_some() || has_few_rows)
    }
}

impl WithSimd for Differentiating<'_> {
    type Output = Result<()>;

    fn run<S: Simd>(self, simd: S) -> Result<()> {
        let Self { backward, mut gradients, progress, threads, unit } = self;
        let (attention, problem) = (backward.attention(), backward.attention().problem());
        let rows = preprocess::rows(simd, backward, threads)?;
        preprocess::clear_unreached(attention, &mut gradients, threads);
        let keeps_rows = gradients.of_extras().next().is_some();
        let write_dsinks = |rows: &[RowStats]| {
            gradients.sinks.map(|dsinks| preprocess::write_dsinks(attention, rows, dsinks, threads))
        };
        if problem.rows() == 0 || problem.kv_len() == 0 {
            write_dsinks(&rows);
            return Ok(());
        }

        let (plan, scoring) =
            (&Plan::new(attention, Machine::of::<S>(threads.count()).with(unit)), Scoring::new(attention));
        let [q, k, v, dout] = [attention.q(), attention.k(), attention.v(), backward.dout()].map(AnySource::new);
        let [dq, dk, dv] = [gradients.q, gradients.k, gradients.v].map(AnyTarget::new);
        let limit = limit_of(problem);
        let mut params = BackwardParams {
            simd,
            backward,
            attention,
            plan,
            scoring,
            q,
            k,
            v,
            dout,
            rows,
            unit,
            limit,
            keeps_rows,
            dq,
            dk,
            dv,
        };

        let coarse_rows = params.rows.iter().filter(|row| is_coarse(-row.offset, limit)).count();
        let of_scores = (0..).map(Extra::ScoreTensor).zip(gradients.score_tensors);
        let wanted = [(Extra::Bias, gradients.bias)].into_iter().chain(of_scores).filter_map(|(tensor, gradient)| {
            params.scoring.gradients().iter().find(|(own, _)| *own == tensor).zip(gradient)
        });
        let wanted: Vec<_> = wanted.collect();
        let passes = (1 + wanted.len()) as f64 + coarse_rows as f64 / problem.rows() as f64;
        let meter = Meter::new(passes * plan.pairs, job::work_per_pair(problem), progress);
        if coarse_rows > 0 {
            for (index, row) in coarse::refine(&params, coarse_rows, threads, &meter)? {
                params.rows[index] = row;
            }
        }
        write_dsinks(&params.rows);

        let scheduler = Scheduler::new(plan.jobs());
        let of_lists = Lists::of(attention).map(|lists| Scheduler::new(ListedJob::all(plan, lists)));
        threads.run(plan.threads, &|| {
            meter.watch(|tally| {
                let mut pending = Vec::new();
                worker::with(&params, |worker| match &of_lists {
                    Some(scheduler) => {
                        scheduler.work(|job, turn, sums| worker.run_listed((job, turn), sums, &mut pending, tally))
                    }
                    None => scheduler.work(|job, chunk, sums| worker.run(job, chunk, sums, tally)),
                })
            });
        });
        meter.status()?;
        wanted.into_iter().try_for_each(|(program, gradient)| tensors::run(&params, program, gradient, threads, &meter))
    }
}
