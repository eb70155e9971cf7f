//! Cutting a call into *patches*: boxes of blocks whose P and dS fit the workspace.
//!
//! The host cannot see the lengths of sequences, so every CTA goes through all the patches for itself. A *unit* is one KV
//! head of one sequence, and a *member* one of its query heads. Each gradient meets its terms in an order that depends on
//! its own sequence alone.

use heedful_core::Problem;
use heedful_ptx::{Val, arguments};

use super::BLOCK;
use crate::Card;
use crate::kernels::integer::Integer;
use crate::kernels::sequences::{Batch, Sequence, Side};

/// The side of a patch is the power of two next above so small a share of the multiprocessors: 32 on an H100, where the four
/// tasks that each tile has for dK and dV then fill the chip. A side of 16 is 15% slower there, and one of 64 no faster.
const MULTIPROCESSORS_PER_TILE: u32 = 5;

/// The blocks of a patch, in squares of its side. On an H100, 1 is 6 to 11% slower, and 4 is 2% faster for 256 MiB more.
const SQUARES: u128 = 2;

arguments! {
    pub(super) struct Patches => PatchesInKernel {
        /// The most tiles of keys, and blocks of queries, of one head in a patch.
        side: i32,
        /// The most blocks in a patch. The workspace has room for two patches.
        pub slots: i32,
        /// The most tiles of keys whose sums wait for a later patch.
        pub waiting_tiles: i32,
        sequences: i32,
        kv_heads: i32,
        pub group_size: i32,
    }
}

impl Patches {
    /// They, and the most blocks of queries whose sums wait for a later patch.
    pub(super) fn new(card: &Card, problem: &Problem) -> (Self, u128) {
        let side = u128::from((card.multiprocessors / MULTIPROCESSORS_PER_TILE).next_power_of_two().max(2));
        let in_all = |side: Side| {
            let (entries, each) = side.cut(problem, BLOCK);
            entries as u128 * each as u128
        };
        let [blocks, tiles] = [problem.q_len(), problem.kv_len()].map(|length| length.div_ceil(BLOCK as usize) as u128);
        let all_blocks = in_all(Side::Queries) * problem.heads() as u128;
        let patches = Self {
            side: side as i32,
            slots: (SQUARES * side * side).min(all_blocks * tiles.max(1)) as i32,
            waiting_tiles: (SQUARES * side).min(in_all(Side::Keys) * problem.kv_heads() as u128) as i32,
            sequences: problem.sequences() as i32,
            kv_heads: problem.kv_heads() as i32,
            group_size: problem.group_size() as i32,
        };
        let of_a_patch_of_keys = SQUARES * side * blocks.div_ceil(side) * problem.group_size() as u128;
        (patches, if tiles > side { all_blocks.min(of_a_patch_of_keys) } else { 0 })
    }
}

/// Numbers in a row.
#[derive(Clone, Copy)]
pub(super) struct Extent<'k> {
    pub first: Val<'k, i32>,
    pub count: Val<'k, i32>,
}

impl<'k> Extent<'k> {
    fn up_to(count: Val<'k, i32>) -> Self {
        Self { first: count.kernel().value(0), count }
    }

    pub(super) fn end(self) -> Val<'k, i32> {
        self.first + self.count
    }

    /// Runs `body` on parts of at most `size`, and on an empty one if it is empty.
    pub(super) fn for_each_part(self, size: Val<'k, i32>, body: impl FnOnce(Self)) {
        let k = size.kernel();
        let (first, last) = (k.var(self.first), (self.end() - 1).max(self.first));
        k.while_(
            || first.get().le(last).uniform(),
            || {
                body(Self { first: first.get(), count: (self.end() - first.get()).min(size) });
                first.set(first.get() + size);
            },
        );
    }
}

/// Which of a gradient's terms a patch has.
#[derive(Clone, Copy)]
pub(super) struct Turn<'k> {
    pub is_first: Val<'k, bool>,
    pub is_last: Val<'k, bool>,
}

#[derive(Clone, Copy)]
pub(super) struct Patch<'k> {
    pub units: Extent<'k>,
    pub members: Extent<'k>,
    pub blocks: Extent<'k>,
    pub tiles: Extent<'k>,
    /// The most tiles that one block of queries meets.
    pub reach: Val<'k, i32>,
    /// Of all its tiles.
    pub turn_of_keys: Turn<'k>,
    /// The blocks of queries in each of its heads, whether in this patch or not.
    pub all_blocks: Val<'k, i32>,
    /// Earlier keys met the blocks below the first, and later ones meet those from the second on.
    met: [Val<'k, i32>; 2],
    first_slot: Val<'k, i32>,
}

impl<'k> Patch<'k> {
    /// Where a block's scores lie. Its `[unit, member, block, tile]` are counted within the patch.
    pub(super) fn slot(&self, [unit, member, block, tile]: [Val<'k, i32>; 4]) -> Val<'k, i32> {
        self.first_slot + ((unit * self.members.count + member) * self.blocks.count + block) * self.tiles.count + tile
    }

    pub(super) fn turn_of_queries(&self, block: Val<'k, i32>) -> Turn<'k> {
        Turn { is_first: block.ge(self.met[0]), is_last: block.lt(self.met[1]) }
    }
}

/// Sequences that are cut alike: those of one length, one alone, or several that fit in one patch.
struct Run<'k> {
    sequences: Extent<'k>,
    /// The first's band, which is that of all if they are cut.
    band: Sequence<Val<'k, i32>>,
    reach: Val<'k, i32>,
    /// Of the longest.
    blocks: Val<'k, i32>,
    tiles: Val<'k, i32>,
}

/// How many blocks it takes to hold `length`.
fn blocks_of(length: Val<'_, i32>) -> Val<'_, i32> {
    ((length - 1) >> BLOCK.ilog2() as i32) + 1
}

impl<'k> PatchesInKernel<'k> {
    /// A unit's sequence, and its KV head.
    pub(super) fn unit(&self, unit: Val<'k, i32>) -> (Val<'k, i32>, Val<'k, i32>) {
        unit.div_rem(self.kv_heads)
    }

    pub(super) fn for_each(&self, batch: &Batch<'k>, body: impl FnOnce(&Patch<'k>)) {
        let (k, side) = (self.side.kernel(), self.side);
        let first_slot = k.var(0);
        self.for_each_run(batch, |run| {
            let units =
                Extent { first: run.sequences.first * self.kv_heads, count: run.sequences.count * self.kv_heads };
            let (most_units, most_members) = self.heads_of_a_patch(&run, units.count);
            units.for_each_part(most_units, |units| {
                self.for_each_stripe(&run, |tiles, stripe, met| {
                    stripe.for_each_part(side, |blocks| {
                        Extent::up_to(self.group_size).for_each_part(most_members, |members| {
                            let turn_of_keys = Turn {
                                is_first: blocks.first.eq(stripe.first) & members.first.eq(0),
                                is_last: blocks.end().eq(stripe.end()) & members.end().eq(self.group_size),
                            };
                            let (reach, all_blocks, slot) = (run.reach.min(tiles.count), run.blocks, first_slot.get());
                            let patch = Patch {
                                units,
                                members,
                                blocks,
                                tiles,
                                reach,
                                turn_of_keys,
                                all_blocks,
                                met,
                                first_slot: slot,
                            };
                            body(&patch);
                            first_slot.set(self.slots - slot);
                        });
                    });
                });
            });
        });
    }

    /// The most units and members. There are first enough units for their tasks to fill the chip, since more members only
    /// make those of dK and dV longer.
    fn heads_of_a_patch(&self, run: &Run<'k>, units: Val<'k, i32>) -> (Val<'k, i32>, Val<'k, i32>) {
        let [blocks, tiles] = [run.blocks, run.tiles].map(|count| count.min(self.side).max(1));
        let (heads, fewest_units) = (self.slots / (blocks * tiles), ((self.side - 1) / tiles + 1).min(units));
        let members = (heads / fewest_units).min(self.group_size).max(1);
        let sums_wait = members.lt(self.group_size) | run.blocks.gt(self.side);
        let most_units = sums_wait.select::<i32>(self.waiting_tiles / tiles, i32::MAX).min(heads / members);
        (most_units.max(1), members)
    }

    /// Runs `body` on each few tiles of keys, with the blocks of queries that see them, and [`Patch::met`]. Queries that see
    /// nothing are among those too, since they must get their zeros.
    fn for_each_stripe(&self, run: &Run<'k>, body: impl FnOnce(Extent<'k>, Extent<'k>, [Val<'k, i32>; 2])) {
        let (k, by_key) = (self.side.kernel(), run.band.transposed());
        let (first_block, reached) = (k.var(0), k.var(0));
        Extent::up_to(run.tiles).for_each_part(self.side, |tiles| {
            let (is_last, next_key) = (tiles.end().eq(run.tiles), tiles.end() * BLOCK as i32);
            let end = is_last.select::<i32>(run.blocks, blocks_of(by_key.keys(next_key - 1).end));
            let next = is_last.select::<i32>(end, (by_key.keys(next_key).start >> BLOCK.ilog2() as i32).min(end));
            body(tiles, Extent { first: first_block.get(), count: end - first_block.get() }, [reached.get(), next]);
            first_block.set(next);
            reached.set(end);
        });
    }

    fn for_each_run(&self, batch: &Batch<'k>, body: impl FnOnce(Run<'k>)) {
        let k = self.side.kernel();
        let alone = |first: Val<'k, i32>| {
            let band = batch.nth_or_unclaimed(first).sequence;
            let (blocks, tiles) = (blocks_of(band.q_len), blocks_of(band.kv_len));
            Run { sequences: Extent { first, count: k.value(1) }, band, reach: band.reach(BLOCK), blocks, tiles }
        };
        if !batch.is_ragged() {
            return body(Run { sequences: Extent::up_to(self.sequences), ..alone(k.value(0)) });
        }
        let (next, end) = (k.var(0), self.sequences + Batch::UNCLAIMED);
        let slots_per_head = self.slots / (self.kv_heads * self.group_size);
        k.while_(
            || next.get().lt(end).uniform(),
            || {
                let first = alone(next.get());
                let [count, blocks, tiles] = [k.value(1), first.blocks, first.tiles].map(|it| k.var(it));
                let with_one_more = || {
                    let index = first.sequences.first + count.get();
                    let other = alone(index.min(end - 1));
                    let (blocks, tiles) = (blocks.get().max(other.blocks), tiles.get().max(other.tiles));
                    let slots = (count.get() + 1) * blocks.max(1) * tiles.max(1);
                    (
                        (index.lt(end) & blocks.max(tiles).le(self.side) & slots.le(slots_per_head)).uniform(),
                        (blocks, tiles),
                    )
                };
                k.while_let(with_one_more, |longest| {
                    count.set(count.get() + 1);
                    blocks.set(longest.0);
                    tiles.set(longest.1);
                });
                let (sequences, tiles) = (Extent { count: count.get(), ..first.sequences }, tiles.get());
                next.set(sequences.end());
                let reach = sequences.count.eq(1).select(first.reach, tiles);
                body(Run { sequences, reach, blocks: blocks.get(), tiles, ..first });
            },
        );
    }
}
