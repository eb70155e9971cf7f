//! The kernel for MLA on Hopper. Q and dO of 64 heads stay in shared memory, and each key is loaded once, with its value.
//!
//! Adding dK and dV to memory takes longer than all five products. So one warpgroup does little else, and two others,
//! which hold dQ, keep it supplied: one with P and dS, and the other that one with keys.

use heedful_ptx::instruction::{WARP_THREADS, WARPGROUP_WARPS};
use heedful_ptx::pipeline::Ring;
use heedful_ptx::tile::{Accumulator, Element, InFlight, SharedTile, WARP_ROWS, WARPGROUP_ROWS};
use heedful_ptx::{Kernel, Module, Target, Val};

use super::job::{Call, SparseJob};
use super::sums::HeadSums;
use super::{PANEL, SparseBackward};

pub(super) const V_WIDTH: u32 = 512;

/// In a block. Two blocks fill the room that Q and dO leave.
const KEYS: u32 = 32;
const STAGES: u32 = 2;

/// The channels of dQ that the scoring warpgroup has, and the most that one product takes.
const SLICE: u32 = 256;

/// For each thread of the warpgroups that score, fetch and add.
const REGISTERS: [u32; 3] = [192, 208, 104];

/// What the warpgroups share. Each stage has its keys' slots beside it, or −1 for one that is not seen.
#[derive(Clone, Copy)]
struct Cta<'a, 'k> {
    kernel: &'a SparseBackward,
    job: SparseJob<'a, 'k>,
    warp: Val<'k, i32>,
    queries: SharedTile<'k>,
    douts: SharedTile<'k>,
    keys: Ring<'k>,
    /// Pᵀ above dSᵀ.
    scores: Ring<'k>,
}

pub(super) fn module(kernel: &SparseBackward, joins: bool) -> Module {
    let k = &Kernel::new(format!("heedful_{kernel}"), Target::Sm90a, 3 * WARPGROUP_WARPS * WARP_THREADS);
    let (call, heads) = (Call::declare(k, kernel), WARPGROUP_ROWS);
    let [queries, douts, keys, scores] =
        [(heads, kernel.width, 1), (heads, V_WIDTH, 1), (KEYS, kernel.width, STAGES), (2 * KEYS, heads, STAGES)]
            .map(|(rows, columns, count)| SharedTile::reserve(k, kernel.dtype, rows, columns, count));
    let [keys, scores] = [keys, scores]
        .map(|first| Ring::written(k, first, STAGES, WARPGROUP_WARPS, 2 * WARPGROUP_WARPS).with_sidecar(4 * KEYS));
    call.with_job(|job| {
        let warp = k.warp();
        for (group, rows, tile) in [(0, call.inputs.q, queries), (2, call.params.rows.dout, douts)] {
            k.if_(warp.group.eq(group).uniform(), || job.fetch_heads(rows, 0, tile.fetched_by_warpgroup()));
        }
        k.wait_for_own_fetches();
        k.fence_async_proxy();
        k.publish_barriers();
        let cta = Cta { kernel, job, warp: warp.in_group, queries, douts, keys, scores };
        k.if_(warp.group.eq(0).uniform(), || cta.score(k)).otherwise(|| {
            k.if_(warp.group.eq(1).uniform(), || cta.fetch(k)).otherwise(|| cta.add(k, joins));
        });
    });
    k.finish()
}

impl<'k> Cta<'_, 'k> {
    fn score(self, k: &'k Kernel) {
        k.grow_registers(REGISTERS[0]);
        let (Self { job, kernel, warp, .. }, zero, first_row) = (self, k.value(0), self.warp * WARP_ROWS as i32);
        let (keys, scores, stats) = (self.keys.reader(), self.scores.writer(), job.stats(first_row));
        let mut dq = Accumulator::zeros(k, SLICE);
        job.for_each_block(KEYS, |_| {
            let keys = keys.next();
            // Loads and stores of shared memory queue behind the additions, so both start under a product.
            let slot = keys.sidecar().offset(k.lane() * 4).load::<i32>();
            let [mut p, mut ds] = self.multiply(k, keys.tile());
            let seen = slot.ge(0).in_which_lanes() >> Accumulator::first_column_of_thread(k);
            job.differentiate([&mut p, &mut ds], stats, |element| (seen & 1 << element.column()).ne(0));
            let [p, ds] = [p, ds].map(|scores| scores.pack(kernel.dtype));
            // dQ += dS·K
            let adding_dq = k.multiply_into(&mut dq, &ds, keys.narrowed(|tile| tile.columns(zero, SLICE)));
            scores.next().write_with_sidecar(|tile, slots| {
                let [p_tile, ds_tile] = halves(tile, k);
                p_tile.write_transposed(warp, &p);
                ds_tile.write_transposed(warp, &ds);
                k.if_(warp.eq(0).uniform(), || slots.offset(k.lane() * 4).store(slot));
            });
            adding_dq.wait();
        });
        job.store(&mut dq, first_row, zero);
    }

    /// `S = Q·Kᵀ`, and `dP = dO·Vᵀ`. Given all channels at once, the assembler runs out of uniform registers.
    fn multiply(self, k: &'k Kernel, keys: SharedTile<'k>) -> [Accumulator<'k>; 2] {
        let [mut s, mut dp] = [(); 2].map(|()| Accumulator::zeros(k, KEYS));
        let (panels, rest) = ((V_WIDTH / PANEL) as i32, self.kernel.width - V_WIDTH);
        k.for_rolled(panels, 2, |panel| {
            let [queries, douts, keys] = [self.queries, self.douts, keys].map(|tile| tile.columns(panel, 2 * PANEL));
            let products = [
                k.multiply_into(&mut s, queries, keys.transposed()),
                k.multiply_into(&mut dp, douts, keys.transposed()),
            ];
            products.into_iter().for_each(|product| _ = product.wait());
        });
        if rest > 0 {
            let [queries, keys] = [self.queries, keys].map(|tile| tile.columns(k.value(panels), rest));
            k.multiply_into(&mut s, queries, keys.transposed()).wait();
        }
        [s, dp]
    }

    fn fetch(self, k: &'k Kernel) {
        k.grow_registers(REGISTERS[1]);
        let (Self { job, kernel, warp, .. }, walk) = (self, self.job.walk(KEYS));
        let (vacancies, keys, scores) = (self.keys.writer(), self.keys.reader(), self.scores.reader());
        // Fills a stage with the block that lies so many `ahead` of that at `rank`, if there is one.
        let fill = |rank: Val<'k, i32>, ahead: u32| {
            k.if_((job.call.params.indices.ranks - rank).gt((ahead * KEYS) as i32).uniform(), || {
                walk.enter(rank + (ahead * KEYS) as i32);
                vacancies.next().write_with_sidecar(|tile, slots| {
                    job.fetch_keys(job.call.inputs.k, 0, tile.fetched_by_warpgroup(), &walk);
                    k.if_(warp.eq(0).uniform(), || slots.offset(k.lane() * 4).store(walk.slot(k.lane())));
                    k.wait_for_own_fetches();
                });
            });
        };
        (0..STAGES).for_each(|ahead| fill(k.value(0), ahead));
        let slice = |first: u32| (first, Accumulator::zeros(k, SLICE.min(kernel.width - first)));
        let mut dq: Vec<_> = (SLICE..kernel.width).step_by(SLICE as usize).map(slice).collect();
        job.for_each_block(KEYS, |rank| {
            let (keys, scores) = (keys.next(), scores.next());
            // dQ += dS·K
            let ds = halves(scores.tile(), k)[1].transposed();
            let mut products = Vec::new();
            for (first, dq) in &mut dq {
                let own = keys.tile().columns(k.value((*first / PANEL) as i32), dq.columns());
                products.push(k.multiply_into(dq, ds, own));
            }
            products.into_iter().for_each(|product| _ = product.wait());
            keys.release();
            scores.release();
            fill(rank, STAGES);
        });
        for (first, dq) in &mut dq {
            job.store(dq, warp * WARP_ROWS as i32, k.value(*first as i32));
        }
    }

    /// If it `joins` them, dV goes to dK's sums, which halves the traffic.
    fn add(self, k: &'k Kernel, joins: bool) {
        k.shrink_registers(REGISTERS[2]);
        let (Self { job, kernel, .. }, scores, scale) = (self, self.scores.reader(), self.job.call.params.scale);
        let (paired, rest) = ((V_WIDTH / PANEL) as i32, (kernel.width - V_WIDTH) / PANEL);
        let start = |left: SharedTile<'k>, right: SharedTile<'k>, first: Val<'k, i32>, count: u32| {
            let panels = (0..count as i32).map(|nth| left.columns(first + nth, PANEL));
            Vec::from_iter(panels.map(|panel| k.multiply(panel.transposed(), right.transposed())))
        };
        let wait = |panels: Vec<InFlight<'k, 'k, _>>| Vec::from_iter(panels.into_iter().map(|panel| panel.wait()));
        let [dk_sums, dv_sums] = job.sums();
        job.for_each_block(KEYS, |_| {
            let scores = scores.next();
            let ([p, ds], slots) = (halves(scores.tile(), k), Accumulator::read_per_column(scores.sidecar(), KEYS));
            let add_dk = |first, panels: &[_]| self.add_panels((dk_sums, kernel.width), &slots, first, panels);
            // These are added a step late, under the next products.
            let mut joined = Vec::from_iter((0..if joins { 2 } else { 0 }).map(|_| Accumulator::zeros(k, KEYS)));
            // dKᵀ = Qᵀ·dS, and dVᵀ = dOᵀ·P
            k.for_rolled(paired, 2, |first| {
                let dk = start(self.queries, ds, first, 2);
                add_dk(first - 2, &joined);
                let [dk, dv]: [Vec<Accumulator<'k>>; 2] = [dk, start(self.douts, p, first, 2)].map(wait);
                for (panel, joined) in joined.iter_mut().enumerate() {
                    joined.update(|at, _| dk[panel].get(at).mul_add(scale, dv[panel].get(at)));
                }
                if !joins {
                    add_dk(first, &dk);
                    self.add_panels((dv_sums, V_WIDTH), &slots, first, &dv);
                }
            });
            let dk = start(self.queries, ds, k.value(paired), rest);
            add_dk(k.value(paired - 2), &joined);
            let mut dk = wait(dk);
            if joins {
                dk.iter_mut().for_each(|dk| dk.scale_rows([scale; 2]));
            }
            add_dk(k.value(paired), &dk);
            scores.release();
        });
    }

    /// Adds `panels` from the `first`, unless that is negative, to sums of some width.
    fn add_panels(
        self,
        (sums, width): (HeadSums<'k>, u32),
        slots: &[Val<'k, i32>],
        first: Val<'k, i32>,
        panels: &[Accumulator<'k>],
    ) {
        if panels.is_empty() {
            return;
        }
        // In the order of `Arrangement::Interleaved`, eight lanes add to one line of a key.
        let row = self.warp * (WARP_ROWS / 2) as i32 + Accumulator::rows_of_thread(first.kernel())[0];
        let sums = sums.after((first * PANEL as i32 + row * (2 * panels.len()) as i32) * 4);
        for (rank, &slot) in slots.iter().enumerate() {
            let terms = Vec::from_iter(panels.iter().flat_map(|it| [0, 1].map(|row| it.get(Element { row, rank }))));
            sums.slot(slot, 4 * width).add_vector_atomically_if(slot.ge(0) & first.ge(0), &terms);
        }
    }
}

/// Pᵀ and dSᵀ.
fn halves<'k>(scores: SharedTile<'k>, k: &'k Kernel) -> [SharedTile<'k>; 2] {
    [0, KEYS as i32].map(|first| scores.rows(k.value(first), KEYS))
}
