//! One forward call: plan it, run a kernel on each thread, and merge the splits.

use heedful_core::{Attention, Extra, Progress, Result, View, ViewMut};

use crate::head::Head;
use crate::meter::Meter;
use crate::output::Output;
use crate::pairs::DotUnit;
use crate::plan::{Cut, Kernel, Machine, Plan};
use crate::queue::Queue;
use crate::rows::{AnySource, Cache};
use crate::scoring::Scoring;
use crate::simd::{Simd, WithSimd};
use crate::threads::Threads;
use crate::{scratch, streamed, tiled};

/// The arguments of a call whose outputs have been checked and are not empty.
pub(crate) struct Forward<'a> {
    pub attention: &'a Attention<View<'a>>,
    pub out: ViewMut<'a>,
    pub lse: Option<&'a mut [f32]>,
    pub progress: Progress<'a>,
    pub threads: Threads,
    /// What the tiled kernel multiplies with, if not in f32.
    pub unit: Option<DotUnit>,
}

/// What the threads of a call share.
pub(crate) struct ForwardParams<'a, S: Simd> {
    pub simd: S,
    pub unit: Option<DotUnit>,
    pub attention: &'a Attention<View<'a>>,
    pub scoring: &'a Scoring<'a>,
    pub q: AnySource<'a>,
    pub k: Cache<'a>,
    pub v: Cache<'a>,
    pub output: Output<'a, S>,
}

impl WithSimd for Forward<'_> {
    type Output = Result<()>;

    fn run<S: Simd>(self, simd: S) -> Result<()> {
        let Self { attention, out, lse, progress, threads, unit } = self;
        let problem = attention.problem();
        let plan = &Plan::new(attention, Machine::of::<S>(threads.count()).with(unit))?;
        let pairs = plan.cuts().iter().map(|cut| cut.metered(problem)).sum();
        let meter = Meter::new(pairs, problem.head_dim() + problem.v_head_dim(), progress);
        let scoring = &Scoring::new(attention);

        scratch::with_buffers(&scratch::PARTIALS, [Output::<S>::partial_bytes(plan)], |[partials]| {
            let q = AnySource::new(attention.q());
            let k = Cache::new(attention.k(), problem.record(), problem.head_dim());
            let v = Cache::new(attention.v(), problem.record(), problem.v_head_dim());
            let output = Output::new(attention, scoring, v.scale(), out, lse, partials.typed());
            let params = ForwardParams { simd, unit, attention, scoring, q, k, v, output };
            let for_tiled = Queue::new(plan, Kernel::Tiled);
            let for_streamed = Queue::new(plan, Kernel::Streamed);
            threads.run(plan.threads, &|| {
                meter.watch(|tally| {
                    tiled::run(&params, &for_tiled, tally)?;
                    streamed::run(&params, &for_streamed, tally)
                });
            });
            meter.status()?;
            plan.cuts().iter().filter(|cut| cut.splits > 1).for_each(|cut| params.merge(threads, cut));
            Ok(())
        })
    }
}

impl<S: Simd> ForwardParams<'_, S> {
    /// What the scales of FP8 multiply a head's products by.
    #[inline(always)]
    pub(crate) fn product_scale(&self, head: &Head) -> f64 {
        let of = |scale| f64::from(self.attention.scale_of(scale, &head.sequence, head.kv_head));
        of(Extra::QScale) * of(Extra::KScale) * f64::from(self.q.scale() * self.k.scale())
    }

    /// What a head's queries are multiplied by, for products in f32.
    #[inline(always)]
    pub(crate) fn query_factor(&self, head: &Head) -> f32 {
        (f64::from(self.scoring.query_factor) * self.product_scale(head)) as f32
    }

    fn merge(&self, threads: Threads, cut: &Cut) {
        let problem = self.attention.problem();
        threads.share(cut.split_rows(problem), 2 * cut.splits * problem.v_head_dim(), &|rows| {
            self.simd.enter(
                #[inline(always)]
                || {
                    for row in rows {
                        // SAFETY: the kernels have returned, and each row goes to one thread.
                        unsafe { self.output.merge(self.simd, cut, row) };
                    }
                },
            );
        });
    }
}
