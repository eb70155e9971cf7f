//! The gradient of the bias or of a score tensor.
//!
//! One element collects from many jobs. So here a task owns some elements, and visits all that adds to them in order,
//! which needs no atomics. Where enough tasks own whole jobs, they compute the other gradients too. Otherwise they are
//! a pass of their own, which repeats two of the five products.
//!
//! Sequences, heads and keys can be owned where they index an axis of the tensor. If keys cannot, each part of them
//! gets a copy of the gradient, as long as that is small.

use std::ops::Range;

use heedful_core::expr::{Input, Node};
use heedful_core::{Extra, Problem, Result, Tensor, ViewMut, try_filled};

use super::BackwardParams;
use super::job::{CHUNKS_PER_THREAD, Job, Plan, SHORT_HEADS_FLOATS, seen_keys};
use super::scheduler::Scheduler;
use super::tile::TensorSums;
use super::worker::{self, Worker};
use crate::interpreter::{Program, Sums};
use crate::meter::{Meter, Tally};
use crate::plan::{Parts, intersect};
use crate::shares::Shares;
use crate::simd::Simd;
use crate::threads::Threads;

/// The most f64 numbers in all copies of a gradient.
const COPIED_ELEMENTS: usize = 1 << 20;

/// A deterministic call has about so many tasks, whatever its threads.
const DETERMINISTIC_TASKS: usize = 64;

/// A task is one part of each.
pub(super) struct Tasks {
    sequences: Parts,
    kv_heads: Parts,
    /// Of the slots, unless `counts_keys`.
    slots: Parts,
    counts_keys: bool,
    /// One for each part of the slots, or none.
    copies: usize,
    /// Whether they are the main pass too.
    pub is_main_pass: bool,
}

impl Tasks {
    /// `is_only` says that no other tensor wants a gradient.
    pub(super) fn new(plan: &Plan<'_>, (tensor, program): &(Extra, Program), shape: [usize; 4], is_only: bool) -> Self {
        let (problem, tensor) = (plan.attention.problem(), *tensor);
        let owned = |input, count| indexes_an_axis(problem, tensor, shape, input, count);
        let in_parts = |is_owned, count| Parts::of(0..count, if is_owned { 1 } else { count });
        // Packed sequences are all in one batch entry, so then its axis is too short.
        let by_sequence = [Input::Sequence, Input::Batch].into_iter().any(|input| owned(input, problem.sequences()));
        let sequences = in_parts(by_sequence, problem.sequences().max(1));
        let kv_heads = in_parts(owned(Input::Head, problem.heads()), problem.kv_heads());

        let [by_slot, counts_keys] = [Input::Slot, Input::Key].map(|input| owned(input, problem.kv_len()));
        let owners = sequences.count() * kv_heads.count();
        // A second pass takes half as long as the first. For few rows it brings a third, for the coarse ones.
        let tolerated = if plan.streamed_rows > 0 { 2.0 } else { 1.5 };
        let are_enough = owners.next_multiple_of(plan.threads) as f64 <= tolerated * owners as f64;
        if is_only && by_slot && are_enough && !program.reads_first_tile() && !problem.options().deterministic {
            let slots = Parts::of(0..problem.kv_len(), problem.kv_len());
            // Short heads go together, so a thread takes all of its own at once.
            let per_thread = problem.kv_heads().div_ceil(plan.threads.div_ceil(sequences.count()));
            let are_short = plan.streamed_rows > 0 && plan.longest * problem.head_dim() <= SHORT_HEADS_FLOATS / 2;
            let kv_heads =
                if are_short { Parts::of(kv_heads.whole, kv_heads.length.max(per_thread)) } else { kv_heads };
            return Self { sequences, kv_heads, slots, counts_keys: false, copies: 0, is_main_pass: true };
        }
        let affordable = if by_slot || counts_keys { 0 } else { COPIED_ELEMENTS / shape.iter().product::<usize>() };
        let wanted =
            if problem.options().deterministic { DETERMINISTIC_TASKS } else { plan.threads * CHUNKS_PER_THREAD };
        let cuts = wanted.div_ceil(owners);
        let cuts = if by_slot || counts_keys { cuts } else { cuts.min(affordable).max(1) };
        let slots = Parts::of(0..problem.kv_len(), problem.kv_len().div_ceil(cuts).next_multiple_of(plan.key_step()));
        Self { copies: slots.count().min(affordable), sequences, kv_heads, slots, counts_keys, is_main_pass: false }
    }

    fn count(&self) -> usize {
        self.sequences.count() * self.kv_heads.count() * self.slots.count()
    }
}

/// Whether scores that differ in `input`, which is below `count`, never load the same element.
fn indexes_an_axis(problem: &Problem, tensor: Extra, shape: [usize; 4], input: Input, count: usize) -> bool {
    let scores = problem.scores().expect("it loads the tensor").get();
    let loads = || scores.partials.iter().filter(|partial| partial.tensor == tensor);
    let is_input = |index| scores.graph.node(index) == Node::Input(input);
    (0..4).any(|axis| shape[axis] >= count && loads().all(|load| is_input(load.indices[axis])))
}

/// Adds to `gradient`, which holds zeros, with the `program` of that tensor.
pub(super) fn run<S: Simd>(
    params: &BackwardParams<'_, S>,
    (tasks, program, mut gradient): (Tasks, &Program, ViewMut<'_>),
    threads: Threads,
    meter: &Meter<'_>,
) -> Result<()> {
    let (problem, shape, elements) = (params.problem(), gradient.layout().shape(), gradient.layout().len());
    let mut copies = try_filled("the sums for a tensor's gradient", 0.0, tasks.copies * elements)?;
    // SAFETY: two tasks differ along an axis of the tensor, or have different copies.
    let sums: Vec<_> = unsafe {
        match tasks.copies {
            0 => vec![Sums::in_place(gradient.reborrow())],
            _ => copies.chunks_mut(elements).map(|copy| Sums::in_copy(copy, shape)).collect(),
        }
    };

    let (Tasks { sequences, kv_heads, slots, counts_keys, .. }, count) =
        (&tasks, params.plan.threads.min(tasks.count()));
    let shares = Shares::new(0..tasks.count(), count, tasks.is_main_pass);
    let work = |worker: &mut Worker<'_, S>, tally: &mut Tally<'_, '_>| {
        worker.tile.keeps_products = program.reads_first_tile();
        while let Some(Range { start: task, .. }) = shares.take(|_, _| Some(1)) {
            let (group, part) = (task / slots.count(), task % slots.count());
            for index in intersect(&sequences.get(group / kv_heads.count()), &(0..problem.sequences())) {
                let sequence = params.attention.sequence(index);
                let first = if *counts_keys { 0 } else { sequence.slots.start };
                let own = intersect(&slots.get(part), &(first..first + sequence.slots.len()));
                let keys = intersect(&(own.start - first..own.end - first), &seen_keys(&sequence));
                if keys.is_empty() {
                    continue;
                }
                let (job, heads) = (params.plan.job(keys, sequence), kv_heads.get(group % kv_heads.count()));
                let to = (program, &sums[part % sums.len()]);
                if tasks.is_main_pass {
                    let scheduler = Scheduler::new([params.plan.jobs_of(job, heads)]);
                    scheduler.work(|job, chunk, dq| worker.run((job, chunk), dq, Some(to), tally))?;
                } else {
                    heads.into_iter().try_for_each(|head| add_job(worker, &job.of_heads(head..head + 1), to, tally))?;
                }
            }
        }
        Ok(())
    };
    threads.run(count, &|| meter.watch(|tally| worker::with(params, |worker| work(worker, tally))));
    meter.status()?;

    let [_, second, third, last] = shape;
    for at in 0..elements.min(copies.len()) {
        let index = [at / last / third / second, at / last / third % second, at / last % third, at % last];
        gradient.set(index, copies[at..].iter().step_by(elements).sum());
    }
    Ok(())
}

fn add_job<S: Simd>(
    worker: &mut Worker<'_, S>,
    job: &Job,
    to: TensorSums<'_>,
    tally: &mut Tally<'_, '_>,
) -> Result<()> {
    for chunk in 0..job.chunks.count() {
        let (keys, mut blocks) = (job.chunks.get(chunk), job.blocks_seeing(chunk));
        worker.load_chunk(job, &keys);
        while let Some(block) = worker.last_shown(job, &keys, blocks.clone()) {
            let rows = job.blocks.get(block);
            worker.params.load_block(&job.head, rows.clone(), &mut worker.block);
            worker.for_tiles(&job.head, &keys, 0..0, |tile, operands| {
                if !operands.rows.is_empty() {
                    tile.weigh(operands, Some(to));
                }
            });
            tally.add(job.pairs(&rows, &keys))?;
            blocks.end = block;
        }
    }
    Ok(())
}
