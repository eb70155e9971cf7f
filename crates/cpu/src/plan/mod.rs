//! How a forward call is cut into tasks. A plan is plain data, and alone decides the bits of the result.
//!
//! Sequences of one size share a [`Cut`]. A *job* is some KV heads of one sequence against one split of the keys
//! (split-K), or under `indices` one query of one KV head. Its [rows](crate::head) are cut into *panels*, and a [`Task`] is a run of one job's panels.

mod cut;
mod parts;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::slice;

use heedful_core::{Attention, Extra, Problem, Result, View};

pub(crate) use self::cut::Cut;
pub(crate) use self::parts::Parts;
use crate::block_mask::Table;
use crate::head::Head;
use crate::list::Lists;
use crate::pairs::{self, DotUnit};
use crate::scoring::Scorer;
use crate::scratch::try_with_capacity;
use crate::simd::Simd;
use crate::threads::MAX_THREADS;

/// The multiply-adds, about 20 µs of them on Zen 3, that are worth another thread.
const WORK_PER_THREAD: f64 = 1e6;
/// The first few repay sooner: `n` threads take `n²` times this, which for two is about 10 µs on Zen 5.
const WORK_OF_FEW_THREADS: f64 = 2e5;

/// In the order in which they run, so that the short tasks of the second fill the gaps that the first leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kernel {
    /// For prefill: rows along the lanes; bound by arithmetic.
    Tiled,
    /// For decode: channels along the lanes, for a few rows; bound by memory.
    Streamed,
}

/// What planning needs to know of the processor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Machine {
    pub lanes: usize,
    pub panel_vectors: usize,
    pub threads: usize,
    /// Whether the tiled kernel multiplies [`pairs`].
    pub has_pairs: bool,
}

impl Machine {
    pub(crate) fn of<S: Simd>(threads: usize) -> Self {
        Self { lanes: S::LANES, panel_vectors: S::PANEL_VECTORS, threads, has_pairs: false }
    }

    pub(crate) fn with(self, unit: Option<DotUnit>) -> Self {
        unit.map_or(self, |_| Self { panel_vectors: pairs::PANEL_VECTORS, has_pairs: true, ..self })
    }

    /// The channels of a key and of a value as a panel holds them: in whole vectors.
    pub(crate) fn padded_widths(&self, problem: &Problem) -> [usize; 2] {
        [problem.head_dim(), problem.v_head_dim()].map(|width| width.next_multiple_of(self.lanes))
    }

    /// The threads that this many multiply-adds are worth.
    pub(crate) fn threads_for(&self, work: f64) -> usize {
        ((work / WORK_PER_THREAD).max((work / WORK_OF_FEW_THREADS).sqrt()) as usize)
            .clamp(1, self.threads.min(MAX_THREADS))
    }
}

#[derive(Debug)]
pub(crate) struct Plan<'a> {
    pub attention: &'a Attention<View<'a>>,
    pub threads: usize,
    /// The partial results of all rows whose keys are split.
    pub partials: usize,
    cuts: Cuts,
}

#[derive(Debug)]
enum Cuts {
    /// Needs no allocation.
    Uniform(Cut),
    /// One for each sequence that has rows: by kernel, and then the longest panels first.
    Varlen(Vec<Cut>),
}

#[derive(Clone, Debug)]
pub(crate) struct Task<'a> {
    pub cut: &'a Cut,
    /// The first of `heads` adjacent ones.
    pub head: Head,
    pub heads: usize,
    pub split: usize,
    pub panels: Range<usize>,
    /// The keys of the split that any of these rows sees.
    pub keys: Range<usize>,
}

impl<'a> Plan<'a> {
    /// Plans a call that has at least one row.
    pub(crate) fn new(attention: &'a Attention<View<'a>>, machine: Machine) -> Result<Self> {
        let mut cuts = Cuts::new(attention, machine)?;
        let list = match &mut cuts {
            Cuts::Uniform(cut) => slice::from_mut(cut),
            Cuts::Varlen(cuts) => cuts,
        };
        let work: f64 = list.iter().map(|cut| cut.work).sum();
        let threads = machine.threads_for(work);
        list.iter_mut().for_each(|cut| cut.split(attention.problem(), threads, cut.work / work));
        list.sort_unstable_by(|a, b| a.kernel.cmp(&b.kernel).then(b.work_per_panel().total_cmp(&a.work_per_panel())));

        let (mut panels, mut partials, mut work_after) = (0, 0, work);
        for cut in list {
            work_after -= cut.work;
            cut.panels_worth_after = (work_after / cut.work_per_panel()) as usize;
            (cut.panels, cut.first_partial) = (panels..panels + cut.panels.len(), partials);
            (panels, partials) = (cut.panels.end, partials + cut.split_rows(attention.problem()) * cut.splits);
        }
        Ok(Self { attention, threads: threads.min(panels), partials, cuts })
    }

    pub(crate) fn cuts(&self) -> &[Cut] {
        match &self.cuts {
            Cuts::Uniform(cut) => slice::from_ref(cut),
            Cuts::Varlen(cuts) => cuts,
        }
    }

    pub(crate) fn cuts_for(&self, kernel: Kernel) -> &[Cut] {
        let cuts = self.cuts();
        &cuts[cuts.partition_point(|cut| cut.kernel < kernel)..cuts.partition_point(|cut| cut.kernel <= kernel)]
    }

    /// The task for a run of a cut's panels that lies within one job. A job's last panels come first, since under a
    /// causal mask they take longest.
    pub(crate) fn task<'cut>(&self, cut: &'cut Cut, run: Range<usize>) -> Task<'cut> {
        let (problem, start) = (self.attention.problem(), run.start - cut.panels.start);
        let (job, taken) = (start / cut.panels_per_job, start % cut.panels_per_job);
        let panels = cut.panels_per_job - taken - run.len()..cut.panels_per_job - taken;
        let (heads, split, runs) = (job / cut.splits, job % cut.splits, problem.kv_heads().div_ceil(cut.heads_per_job));
        let (heads, query) = (heads / cut.jobs_per_head, heads % cut.jobs_per_head);
        let sequence = self.attention.sequence(cut.sequences.start + heads / runs);
        let head = Head::new(problem, sequence, heads % runs * cut.heads_per_job);
        if let Some(lists) = Lists::of(self.attention) {
            let [start, end] =
                [split, split + 1].map(|edge| (lists.top() as u64 * edge as u64 / cut.splits as u64) as usize);
            let head = head.listing(query, lists.slots(&head.sequence, [query, head.kv_head], start..end));
            return Task { cut, heads: 1, keys: 0..head.list().len(), head, split, panels };
        }
        let own_keys = cut.keys_of_split(split, &head, Table::of(self.attention));
        let keys = intersect(&head.keys_of(&cut.rows_of(&panels)), &own_keys);
        Task { cut, heads: cut.heads_per_job.min(problem.kv_heads() - head.kv_head), head, split, panels, keys }
    }
}

impl Cuts {
    fn new(attention: &Attention<View<'_>>, machine: Machine) -> Result<Self> {
        let problem = attention.problem();
        if !problem.has(Extra::CuSeqlensQ) && !problem.has_own_key_lengths() {
            return Ok(Self::Uniform(Cut::new(attention, &attention.sequence(0), problem.sequences(), machine)));
        }
        let sequences = attention.sequences().filter(|sequence| !sequence.rows.is_empty());
        let most = (problem.sequences() + 1).min(problem.batch() * problem.q_len());
        let mut cuts = try_with_capacity("the list of sequences", most)?;
        cuts.extend(sequences.map(|sequence| Cut::new(attention, &sequence, 1, machine)));
        Ok(Self::Varlen(cuts))
    }
}

impl Task<'_> {
    /// The rows of each of its heads.
    #[inline]
    pub(crate) fn rows(&self) -> Range<usize> {
        self.cut.rows_of(&self.panels)
    }

    /// Its first block of keys from the key `start` on that may show one.
    pub(crate) fn next_block<S: Simd>(&self, scorer: &mut Scorer<'_, S>, start: usize) -> Option<Range<usize>> {
        let rest = Some(start..self.keys.end).filter(|rest| !rest.is_empty())?;
        let blocks = self.cut.blocks(&rest);
        let keys = |indices| intersect(&blocks.span(indices), &rest);
        let next =
            scorer.count_empty(blocks.count(), |indices| self.head.region(self.heads, [&self.rows(), &keys(indices)]));
        (next < blocks.count()).then(|| keys(next..next + 1))
    }
}

/// The part of `a` that is in `b`. Even when it is empty, it lies within `b`.
#[inline]
pub(crate) fn intersect(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.clamp(b.start, b.end);
    start..a.end.clamp(start, b.end)
}

/// The size, at least 1, that cuts `total` into the fewest nearly equal parts of at most `most`.
pub(crate) fn even_part(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most).max(1)).max(1)
}
