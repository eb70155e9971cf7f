//! The backward pass under `indices`, in which queries and keys trade places.
//!
//! A thread takes one query, runs the same tiles over the keys that it lists, and writes its dq. It then adds those
//! keys' gradients to their *stripes* of slots, which pass from query to query in order. A last turn writes them.

use std::cmp::Reverse;
use std::ops::Range;

use heedful_core::{Result, try_filled};

use super::accumulator::Accumulator;
use super::job::{Job, Plan, queries_seeing, seen_keys};
use super::operands::Panel;
use super::scheduler::Ordered;
use super::streamed::unload_keys;
use super::transfer::transpose_column;
use super::worker::{Worker, add};
use crate::head::Head;
use crate::list::Lists;
use crate::meter::Tally;
use crate::plan::Parts;
use crate::simd::Simd;

/// The slots whose gradients pass from query to query together.
const STRIPE: usize = 64;

/// The f32 numbers that a thread gathers before it waits for its turn to add them. Most lists fit, and then threads
/// only wait while they add.
const PENDING_FLOATS: usize = 4 << 20;

/// One KV head of one sequence.
pub(super) struct ListedJob<'a> {
    lists: Lists<'a>,
    head: Head,
    /// Those that may see a key.
    queries: Range<usize>,
    /// Of the slots that a query may see.
    stripes: Parts,
}

impl Ordered for ListedJob<'_> {
    fn turns(&self) -> usize {
        self.queries.len() + 1
    }

    fn sums(&self) -> usize {
        self.stripes.count()
    }

    fn reach(&self, _: usize) -> usize {
        self.stripes.count()
    }

    fn work_per_turn(&self) -> usize {
        self.lists.most_keys(self.stripes.whole.len())
    }
}

impl<'a> ListedJob<'a> {
    /// Those in which any query may see a key.
    pub(super) fn all(plan: &Plan<'a>, lists: Lists<'a>) -> impl Iterator<Item = Self> {
        let problem = plan.attention.problem();
        let sequences = plan.attention.sequences().filter(|sequence| !seen_keys(sequence).is_empty());
        sequences.flat_map(move |sequence| {
            (0..problem.kv_heads()).map(move |kv_head| {
                let (head, keys) = (Head::new(problem, sequence.clone(), kv_head), seen_keys(&sequence));
                let stripes = Parts::of(head.slots_of(&keys), STRIPE);
                Self { lists, queries: queries_seeing(&sequence, &keys), stripes, head }
            })
        })
    }

    /// The job of each query.
    pub(super) fn by_query(self, plan: &Plan<'_>) -> impl Iterator<Item = Job> {
        self.queries.clone().map(move |query| self.of_query(plan, query))
    }

    /// Its keys are in falling order, in which stripes must be taken.
    fn of_query(&self, plan: &Plan<'_>, query: usize) -> Job {
        let mut slots = self.lists.slots(&self.head.sequence, [query, self.head.kv_head], 0..self.lists.top());
        slots.sort_unstable_by_key(|&slot| Reverse(slot));
        plan.job_of_list(self.head.listing(query, slots))
    }
}

impl<S: Simd> Worker<'_, S> {
    /// Takes one turn of a job. `pending` is this thread's room for a list's dk and dv.
    pub(super) fn run_listed(
        &mut self,
        (listed, turn): (&ListedJob<'_>, usize),
        accumulator: &Accumulator<S::Vector>,
        pending: &mut Vec<S::Vector>,
        tally: &mut Tally<'_, '_>,
    ) -> Result<()> {
        let Some(query) = listed.queries.clone().nth(turn) else {
            self.write_stripes(listed, accumulator);
            return Ok(());
        };
        let (params, pitch, dq_pitch) =
            (self.params, self.params.gradient_vectors().iter().sum::<usize>(), self.block.dq.pitch);
        let job = listed.of_query(params.plan, query);
        let (slots, rows) = (job.head.list(), job.blocks.whole.clone());
        let mut dq = try_filled("the sums for dq", params.simd.zero(), rows.len() * dq_pitch)?;
        let mut stripes = Stripes { parts: &listed.stripes, accumulator, turn, held: None };

        let batches =
            Parts::of(0..slots.len(), (PENDING_FLOATS / S::LANES / pitch).next_multiple_of(job.chunks.length));
        for batch in (0..batches.count()).map(|nth| batches.get(nth)) {
            let room = batch.len().next_multiple_of(S::LANES) * pitch;
            if pending.len() < room {
                *pending = try_filled("the gradients of a list's keys", params.simd.zero(), room.next_power_of_two())?;
            }
            for keys in job.chunks.touching(&batch).map(|chunk| job.chunks.get(chunk)) {
                let (gradients, is_streamed) =
                    (&mut pending[(keys.start - batch.start) * pitch..], params.is_streamed(&job.head));
                self.load_chunk(&job, &keys);
                for rows in (0..job.blocks.count()).map(|block| job.blocks.get(block)) {
                    params.load_block(&job.head, rows.clone(), &mut self.block);
                    if is_streamed {
                        self.stream_block(&job.head, &keys, false, None, |operands, weights| {
                            let to = &mut gradients[(operands.panel.keys.start - keys.start) * pitch..];
                            unload_keys(operands, weights, to);
                        });
                    } else {
                        self.run_block(&job.head, &keys, 0..0, None);
                    }
                    add(params.simd, &mut dq[rows.start * dq_pitch..rows.end * dq_pitch], self.block.dq.vectors);
                }
                if !is_streamed {
                    self.unload_chunk(&job.head, &keys, gradients);
                }
                tally.add(rows.len() * keys.len())?;
            }
            for (&slot, gradients) in slots[batch].iter().zip(pending.chunks_exact(pitch)) {
                let Some(sums) = stripes.sums_of(slot as usize, pitch)? else { return Ok(()) };
                add(params.simd, sums, gradients);
            }
        }
        accumulator.advance(turn, 0, stripes.held);
        // SAFETY: each query goes to one thread.
        unsafe { params.write_dq(&job.head, rows, &dq) };
        Ok(())
    }

    /// Moves the loaded keys' gradients to a row for each key, which holds its dk and then its dv.
    fn unload_chunk(&mut self, head: &Head, keys: &Range<usize>, to: &mut [S::Vector]) {
        let (simd, [k_vectors, v_vectors]) = (self.params.simd, self.params.gradient_vectors());
        let pitch = k_vectors + v_vectors;
        for panel in Panel::<S>::all(self.params, head, keys.clone(), self.panels) {
            for (from, first) in [(&*panel.dk, 0), (&*panel.dv, k_vectors)] {
                for column in 0..panel.width {
                    let to = &mut to[(panel.keys.start - keys.start + column * S::LANES) * pitch + first..];
                    simd.enter(
                        #[inline(always)]
                        || transpose_column(simd, from, [panel.width, column], to, pitch),
                    );
                }
            }
        }
    }

    /// Writes a job's dk and dv, as the last queries leave them.
    fn write_stripes(&self, listed: &ListedJob<'_>, accumulator: &Accumulator<S::Vector>) {
        let (params, ListedJob { head, stripes, queries, .. }) = (self.params, listed);
        for stripe in (0..stripes.count()).rev() {
            let Some(sums) = accumulator.take(stripe, queries.len()) else { return };
            // SAFETY: only a job's last turn writes its keys.
            unsafe { params.write_keys(head, stripes.get(stripe), &sums) };
        }
    }
}

/// One query's way down the stripes.
struct Stripes<'a, V> {
    parts: &'a Parts,
    accumulator: &'a Accumulator<V>,
    turn: usize,
    /// The one that it is adding to.
    held: Option<(usize, Vec<V>)>,
}

impl<V: bytemuck::Pod> Stripes<'_, V> {
    /// Waits for a slot's sums, which take `pitch` vectors. There are none if the call has failed.
    fn sums_of(&mut self, slot: usize, pitch: usize) -> Result<Option<&mut [V]>> {
        let (stripe, row) = ((slot - self.parts.whole.start) / STRIPE, (slot - self.parts.whole.start) % STRIPE);
        if self.held.as_ref().is_none_or(|&(held, _)| held != stripe) {
            self.accumulator.advance(self.turn, stripe + 1, self.held.take());
            let Some(sums) = self.accumulator.take(stripe, self.turn) else { return Ok(None) };
            let blank = || try_filled("the sums for dk and dv", V::zeroed(), self.parts.get(stripe).len() * pitch);
            self.held = Some((stripe, if sums.is_empty() { blank()? } else { sums }));
        }
        Ok(self.held.as_mut().map(|(_, sums)| &mut sums[row * pitch..][..pitch]))
    }
}
