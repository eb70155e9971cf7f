//! The backward pass: five products for each tile of rows and keys, with P rebuilt from the LSE.
//!
//! ```text
//! S = Q·Kᵀ      dP = dO·Vᵀ      P = exp(S − LSE)      dS = P ∘ (dP − delta)
//! dV += Pᵀ·dO   dK += dSᵀ·Q     dQ += dS·K
//! ```
//!
//! The products are [`streamed`] for few rows, and else [`paired`] or [`tiled`]. A [`tile`] has what lies between them.
//!
//! A [`Job`](job::Job) is one KV head of one sequence. A thread takes a *chunk* of its keys, keeps their gradients in
//! its caches, and runs over the *blocks* of rows that see them. The chunks' shares of dq are added in the order of the
//! chunks, whichever threads made them, so the bits never depend on timing. Under `indices`, [queries](listed) take turns.

mod accumulator;
mod coarse;
mod job;
mod listed;
mod operands;
mod paired;
mod preprocess;
mod scheduler;
mod streamed;
mod tensors;
mod tile;
mod tiled;
mod transfer;
mod worker;

use heedful_core::coarse::{is_coarse, limit_of};
use heedful_core::{Attention, Backward, Extra, Gradients, Problem, Progress, Result, Tensor, View, ViewMut};

use self::job::{Job, Plan};
use self::listed::ListedJob;
use self::preprocess::RowStats;
use self::scheduler::Scheduler;
use self::streamed::STREAMED_KEYS;
use self::tensors::Tasks;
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

    /// The main pass.
    fn run_jobs(&self, threads: Threads, meter: &Meter<'_>) -> Result<()> {
        let (plan, scheduler) = (self.plan, Scheduler::new(self.plan.shares()));
        let of_lists = Lists::of(self.attention).map(|lists| Scheduler::new([ListedJob::all(plan, lists)]));
        threads.run(if of_lists.is_none() { plan.busy_threads() } else { plan.threads }, &|| {
            meter.watch(|tally| {
                let mut pending = Vec::new();
                worker::with(self, |worker| match &of_lists {
                    Some(scheduler) => {
                        scheduler.work(|job, turn, sums| worker.run_listed((job, turn), sums, &mut pending, tally))
                    }
                    None => scheduler.work(|job, chunk, sums| worker.run((job, chunk), sums, None, tally)),
                })
            });
        });
        meter.status()
    }
}

impl WithSimd for Differentiating<'_> {
    type Output = Result<()>;

    fn run<S: Simd>(self, simd: S) -> Result<()> {
        let Self { backward, mut gradients, progress, threads, unit } = self;
        let (attention, problem) = (backward.attention(), backward.attention().problem());
        let rows = preprocess::rows(simd, backward, threads)?;
        preprocess::clear_unreached(attention, &mut gradients, threads);
        let has_sinks = gradients.sinks.is_some();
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
        let of_scores = (0..).map(Extra::ScoreTensor).zip(gradients.score_tensors);
        let wanted = [(Extra::Bias, gradients.bias)]
            .into_iter()
            .chain(of_scores)
            .filter_map(|(tensor, gradient)| scoring.gradients().iter().find(|(own, _)| *own == tensor).zip(gradient));
        let wanted: Vec<_> = wanted.collect();
        let is_only = wanted.len() == 1;
        let wanted = wanted.into_iter().map(|(of_tensor @ (_, program), gradient)| {
            (Tasks::new(plan, of_tensor, gradient.layout().shape(), is_only), program, gradient)
        });
        let wanted: Vec<_> = wanted.collect();
        let further_passes = wanted.iter().filter(|(tasks, ..)| !tasks.is_main_pass).count();
        let (limit, keeps_rows) = (limit_of(problem), has_sinks || further_passes > 0);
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
        let passes = (1 + further_passes) as f64 + coarse_rows as f64 / problem.rows() as f64;
        let meter = Meter::new(passes * plan.pairs, job::work_per_pair(problem), progress);
        if coarse_rows > 0 {
            for (index, row) in coarse::refine(&params, coarse_rows, threads, &meter)? {
                params.rows[index] = row;
            }
        }
        write_dsinks(&params.rows);

        if further_passes == wanted.len() {
            params.run_jobs(threads, &meter)?;
        }
        wanted.into_iter().try_for_each(|wanted| tensors::run(&params, wanted, threads, &meter))
    }
}
