//! The list of one query, by radix selection. Histograms narrow down the rank of the last key that fits, and one more
//! pass writes the keys in their order. Nothing depends on the order of the atomics.

use std::fmt;

use heedful_ptx::instruction::{Global, Shared, WARP_THREADS};
use heedful_ptx::{Kernel, Module, Target, Val};

use super::Tile;
use crate::kernels::copy::Strided;

const LANES: i32 = WARP_THREADS as i32;

/// The keys that a warp takes at once: a word of bits for each lane.
const RUN: i32 = LANES * LANES;

/// A multiprocessor then holds one run for each of 32 warps, which stay in its L1 from pass to pass.
const RESIDENT_THREADS: i32 = 1024;

/// A kernel that lists the best keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TopKKernel {
    threads: i32,
}

impl TopKKernel {
    /// Every one.
    pub const ALL: [Self; 2] = [Self { threads: 256 }, Self { threads: RESIDENT_THREADS }];

    /// On an H100, the small CTAs make a call 20% faster at 8k keys, and the large ones 8% at 32k.
    pub(super) fn for_slots(slots: usize) -> Self {
        Self::ALL[usize::from(slots > 16 * RUN as usize)]
    }

    pub(crate) fn module(self) -> Module {
        let (threads, k) = (self.threads, &Kernel::new(format!("heedful_{self}"), Target::Sm80, self.threads as u32));
        k.fit_ctas((RESIDENT_THREADS / threads) as u32);
        let (find, out, queries) = (Tile::declare(k), k.argument::<Strided>("out"), k.argument::<i32>("queries"));
        let (tile, query) = (find(k.cta() / queries, queries), k.cta() % queries);
        let (span, top, visible) = (tile.span, tile.strip.top, tile.visible(query));
        let [bins, totals, found] = [4 * threads + 1, LANES, 4].map(|words| k.shared(4 * words as u32, 16));
        let row = Row { threads, ranks: tile.ranks_of(query), visible, bins, totals, found };

        k.if_(query.lt(tile.queries_left()).uniform(), || {
            let index = [span.batch, span.first_row + tile.first_query + query, k.value(0), k.value(0)];
            let list = out.element(index.map(|at| at.widen()));
            let entry = |nth| list.offset(nth * out.byte_strides[3]);
            k.if_(visible.gt(top).uniform(), || {
                row.list(row.find_cut(top), |nth, key| entry(nth.widen()).store(span.first_slot + key));
            })
            .otherwise(|| {
                k.for_(k.thread().widen()..top.widen(), i64::from(threads), |nth| {
                    entry(nth).store(nth.narrow().lt(visible).select(span.first_slot + nth.narrow(), -1));
                });
            });
        });
        k.finish()
    }
}

/// A list has all keys whose rank is above `high`, and the first `wanted` of those from `high − spread` to `high`.
struct Cut<'k> {
    high: Val<'k, u32>,
    spread: Val<'k, u32>,
    wanted: Val<'k, i32>,
}

struct Row<'k> {
    threads: i32,
    ranks: Val<'k, Global>,
    visible: Val<'k, i32>,
    /// A vector for each thread, and a last one for all other ranks, which spares a branch.
    bins: Val<'k, Shared>,
    /// A word for each warp.
    totals: Val<'k, Shared>,
    found: Val<'k, Shared>,
}

impl<'k> Row<'k> {
    fn find_cut(&self, top: Val<'k, i32>) -> Cut<'k> {
        let (k, bins) = (top.kernel(), 4 * self.threads as u32);
        let (high, spread, wanted, tied) = (k.var(u32::MAX), k.var(u32::MAX), k.var(top), k.var(self.visible));
        let own_bins = self.bins.offset(k.thread() * 16);
        k.if_(k.thread().eq(0), || self.bins.offset(4 * bins as i32).store(k.value(0)));
        k.while_(
            || (spread.get().ne(0) & tied.get().gt(wanted.get())).uniform(),
            || {
                let shift = (k.value(32 - bins.ilog2() as i32) - spread.get().leading_zeros()).max(0);
                own_bins.store_vector([k.value(0); 4]);
                k.sync_cta();
                // A rank outside the range may fall in a bin after the range's last, where the search never comes.
                self.for_each_run(|first| {
                    k.if_(first.lt(self.visible).uniform(), || {
                        for rank in self.run(first) {
                            self.bins.offset(((high.get() - rank) >> shift).min(bins).cast::<i32>() * 4).increment();
                        }
                    });
                });
                k.sync_cta();

                let counts = own_bins.load_vector::<i32, 4>();
                let mut left = wanted.get() - self.scan(counts[0] + counts[1] + counts[2] + counts[3]).0;
                for (nth, count) in (0..).zip(counts) {
                    self.found.store_vector_if(left.gt(0) & left.le(count), [k.thread() * 4 + nth, left, count, count]);
                    left = left - count;
                }
                k.sync_cta();
                let [bin, left, count, _] = self.found.load_vector::<i32, 4>();
                high.set(high.get() - (bin.cast::<u32>() << shift));
                spread.set((k.value(1u32) << shift) - 1);
                wanted.set(left);
                tied.set(count);
            },
        );
        Cut { high: high.get(), spread: spread.get(), wanted: wanted.get() }
    }

    /// Has `write` put each key at its place in the list.
    fn list(&self, Cut { high, spread, wanted }: Cut<'k>, write: impl Fn(Val<'k, i32>, Val<'k, i32>)) {
        let k = high.kernel();
        let (all_above, all_tied) = (k.var(0), k.var(0));
        self.for_each_run(|first| {
            // A bit for each of this lane's 32 adjacent keys.
            let (above, left) = (k.var(0u32), k.var(0u32));
            k.if_(first.lt(self.visible).uniform(), || {
                let (ranks, zero) = (self.run(first), k.value(0u32));
                let bits = |holds: &dyn Fn(Val<'k, u32>) -> Val<'k, bool>| {
                    transposed(
                        (0..).zip(&ranks).fold(zero, |bits, (nth, &rank)| holds(rank).select(bits | 1u32 << nth, bits)),
                    )
                };
                above.set(bits(&|rank| rank.gt(high)));
                left.set(bits(&|rank| rank.ge(high - spread)));
            });
            // Two counts share a word.
            let (before, total) = self.scan(above.get().count_ones() | (left.get() ^ above.get()).count_ones() << 16);
            let tied = k.var(all_tied.get() + (before >> 16));
            let place = k.var(all_above.get() + (before & 0xffff) + tied.get().min(wanted));
            k.while_(
                || left.get().ne(0),
                || {
                    let lowest = left.get() & !(left.get() - 1);
                    let is_above = (above.get() & lowest).ne(0);
                    k.if_(is_above | tied.get().lt(wanted), || {
                        write(place.get(), first + k.lane() * LANES + (lowest - 1).count_ones());
                        place.set(place.get() + 1);
                    });
                    tied.set(is_above.select(tied.get(), tied.get() + 1));
                    left.set(left.get() ^ lowest);
                },
            );
            all_above.set(all_above.get() + (total & 0xffff));
            all_tied.set(all_tied.get() + (total >> 16 & 0xffff));
            k.sync_cta();
        });
    }

    /// Visits this warp's runs by their first keys. All warps have as many, so the last may lie past the end.
    fn for_each_run(&self, visit: impl FnOnce(Val<'k, i32>)) {
        let (k, keys) = (self.visible.kernel(), self.threads * LANES);
        let own = k.warp_index() * RUN;
        k.for_(k.value(0)..((self.visible - 1) >> keys.ilog2() as i32) + 1, 1, |nth| visit(nth * keys + own));
    }

    /// This lane's ranks, which are those of every 32nd key.
    fn run(&self, first: Val<'k, i32>) -> Vec<Val<'k, u32>> {
        let first = first + first.kernel().lane();
        let (start, left) = (self.ranks.offset(first.widen() * 4), self.visible - first);
        (0..RUN).step_by(LANES as usize).map(|key| start.offset(i64::from(key) * 4).load_if(left.gt(key), 0)).collect()
    }

    /// The sum of `count` over the threads before this one, and over all. A barrier must come before the next scan.
    fn scan(&self, count: Val<'k, i32>) -> (Val<'k, i32>, Val<'k, i32>) {
        let k = count.kernel();
        let (lane, warp, mut sum) = (k.lane(), k.warp_index(), count);
        for distance in (0..LANES.ilog2()).map(|round| 1 << round) {
            sum = sum + lane.ge(distance).select(sum.of_lane((lane - distance).max(0)), 0);
        }
        self.totals.offset(warp * 4).store_if(lane.eq(LANES - 1), sum);
        k.sync_cta();
        let total = self.totals.offset(lane * 4).load_if(lane.lt(self.threads / LANES), 0);
        (lane.lt(warp).select(total, 0).sum_over_lanes() + sum - count, total.sum_over_lanes())
    }
}

/// Of a warp's 32 × 32 bits: bit `i` of lane `j` goes to bit `j` of lane `i`. Each round swaps blocks off the diagonal.
fn transposed(bits: Val<'_, u32>) -> Val<'_, u32> {
    (0..LANES.ilog2()).map(|round| 1 << round).fold(bits, |own, side: i32| {
        let (other, low) = (own.of_lane_xor(side as u32), u32::MAX / ((1 << side) + 1));
        (bits.kernel().lane() & side)
            .eq(0)
            .select(own & low | (other & low) << side, own & !low | (other & !low) >> side)
    })
}

impl fmt::Display for TopKKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "top_k_{}", self.threads)
    }
}
