//! The gradient of the bias or of a score tensor, in a pass of its own.
//!
//! One element collects from many jobs. So here a task owns some elements, and visits all that adds to them in order.
//! That repeats two of the five products, and needs no atomics.
//!
//! Sequences, heads and keys can be owned where they index an axis of the tensor. If keys cannot, each part of them
//! gets a copy of the gradient, as long as that is small.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use heedful_core::expr::{Input, Node};
use heedful_core::{Extra, Problem, Result, Tensor, ViewMut, try_filled};

use super::BackwardParams;
use super::job::{CHUNKS_PER_THREAD, Job, seen_keys};
use super::tile::Panel;
use super::worker::{self, Worker};
use crate::interpreter::{Program, Sums};
use crate::meter::{Meter, Tally};
use crate::plan::{Parts, intersect};
use crate::prefetch::PrefetchQueue;
use crate::simd::Simd;
use crate::threads::Threads;

/// The most f64 numbers in all copies of a gradient.
const COPIED_ELEMENTS: usize = 1 << 20;

/// A deterministic call has about so many tasks, whatever its threads.
const DETERMINISTIC_TASKS: usize = 64;

/// A task is one part of each.
struct Tasks {
    sequences: Parts,
    kv_heads: Parts,
    /// Of the slots, unless `counts_keys`.
    slots: Parts,
    counts_keys: bool,
    /// One for each part of the slots, or none.
    copies: usize,
}

impl Tasks {
    fn new<S: Simd>(params: &BackwardParams<'_, S>, tensor: Extra, shape: [usize; 4]) -> Self {
        let (problem, plan) = (params.problem(), params.plan);
        let owned = |input, count| indexes_an_axis(problem, tensor, shape, input, count);
        let in_parts = |is_owned, count| Parts::of(0..count, if is_owned { 1 } else { count });
        // Packed sequences are all in one batch entry, so then its axis is too short.
        let by_sequence = [Input::Sequence, Input::Batch].into_iter().any(|input| owned(input, problem.sequences()));
        let sequences = in_parts(by_sequence, problem.sequences().max(1));
        let kv_heads = in_parts(owned(Input::Head, problem.heads()), problem.kv_heads());

        let [by_slot, counts_keys] = [Input::Slot, Input::Key].map(|input| owned(input, problem.kv_len()));
        let affordable = if by_slot || counts_keys { 0 } else { COPIED_ELEMENTS / shape.iter().product::<usize>() };
        let wanted =
            if problem.options().deterministic { DETERMINISTIC_TASKS } else { plan.threads * CHUNKS_PER_THREAD };
        let cuts = wanted.div_ceil(sequences.count() * kv_heads.count());
        let cuts = if by_slot || counts_keys { cuts } else { cuts.min(affordable).max(1) };
        let slots = Parts::of(0..problem.kv_len(), problem.kv_len().div_ceil(cuts).next_multiple_of(plan.key_step()));
        Self { copies: slots.count().min(affordable), sequences, kv_heads, slots, counts_keys }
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
    (tensor, program): &(Extra, Program),
    mut gradient: ViewMut<'_>,
    threads: Threads,
    meter: &Meter<'_>,
) -> Result<()> {
    let (problem, shape, elements) = (params.problem(), gradient.layout().shape(), gradient.layout().len());
    let tasks = Tasks::new(params, *tensor, shape);
    let mut copies = try_filled("the sums for a tensor's gradient", 0.0, tasks.copies * elements)?;
    // SAFETY: two tasks differ along an axis of the tensor, or have different copies.
    let sums: Vec<_> = unsafe {
        match tasks.copies {
            0 => vec![Sums::in_place(gradient.reborrow())],
            _ => copies.chunks_mut(elements).map(|copy| Sums::in_copy(copy, shape)).collect(),
        }
    };

    let (Tasks { sequences, kv_heads, slots, counts_keys, .. }, taken) = (&tasks, AtomicUsize::new(0));
    let work = |worker: &mut Worker<'_, S>, tally: &mut Tally<'_, '_>| {
        worker.tile.keeps_products = program.reads_first_tile();
        while let task = taken.fetch_add(1, Relaxed)
            && task < tasks.count()
        {
            let (group, part) = (task / slots.count(), task % slots.count());
            for index in intersect(&sequences.get(group / kv_heads.count()), &(0..problem.sequences())) {
                let sequence = params.attention.sequence(index);
                let first = if *counts_keys { 0 } else { sequence.slots.start };
                let own = intersect(&slots.get(part), &(first..first + sequence.slots.len()));
                let keys = intersect(&(own.start - first..own.end - first), &seen_keys(&sequence));
                let job = params.plan.job(keys, sequence);
                for kv_head in kv_heads.get(group % kv_heads.count()) {
                    add_job(worker, &job.of_head(kv_head), (program, &sums[part % sums.len()]), tally)?;
                }
            }
        }
        Ok(())
    };
    let count = params.plan.threads.min(tasks.count());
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
    to: (&Program, &Sums<'_>),
    tally: &mut Tally<'_, '_>,
) -> Result<()> {
    for chunk in 0..job.chunks.count() {
        let (keys, mut blocks) = (job.chunks.get(chunk), job.blocks_seeing(chunk));
        worker.load_chunk(job, &keys);
        while let Some(block) = worker.last_shown(job, &keys, blocks.clone()) {
            let rows = job.blocks.get(block);
            worker.params.load_block(&job.head, rows.clone(), &mut worker.block);
            add_block(worker, job, &keys, to);
            tally.add(job.pairs(&rows, &keys))?;
            blocks.end = block;
        }
    }
    Ok(())
}

fn add_block<S: Simd>(
    worker: &mut Worker<'_, S>,
    job: &Job,
    keys: &Range<usize>,
    (program, sums): (&Program, &Sums<'_>),
) {
    let (Worker { params, panels, block, tile, .. }, head) = (worker, &job.head);
    let prefetcher = &mut PrefetchQueue::new(&mut []).spread_over(1);
    for panel in Panel::all(params, head, keys.clone(), panels) {
        let rows = intersect(&job.rows_seeing(&panel.keys), &block.rows);
        if !rows.is_empty() && tile.differentiate(head, block, &rows, &panel, prefetcher) {
            let site = head.site([&rows, &panel.keys]);
            tile.scorer.interpreter.run(program, &site, &mut [tile.kept, tile.ds], panel.width, Some(sums));
        }
    }
}
