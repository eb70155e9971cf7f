//! Which tile a CTA has, and which others share it.
//!
//! As a rule each cluster has the tile of its own number. But only the GPU sees the lengths in a cache. So in all but
//! a small batch each warp ranks the sequences for itself, and the longest start first. Only those that would hold the
//! call up then take a whole cluster for a tile. Of the others, each CTA has one to itself, which starts and ends faster.

use heedful_core::{Attention, DeviceView, Extra};
use heedful_ptx::instruction::WARP_THREADS;
use heedful_ptx::{Kernel, Val, arguments};

use crate::Order;
use crate::kernels::integer::Integer;
use crate::kernels::strided::Table;

const GROUP_LOG2: i32 = 7;
/// Sequences are ranked in groups of so many, of which the last is full.
pub(super) const GROUP: i32 = 1 << GROUP_LOG2;

/// Lengths are compared by their exponent and two more bits.
const MAGNITUDE_BITS: i32 = 7;

/// A tile of no more keys is over before sharing it would pay.
const SHORT_KEYS: f32 = 512.0;

/// The CTAs that share a tile: a whole cluster, or one.
#[derive(Clone, Copy)]
pub(super) struct Team<'k> {
    /// Its number, which may be past the last.
    pub tile: Val<'k, i32>,
    pub ctas: Val<'k, i32>,
    pub rank: Val<'k, i32>,
}

impl<'k> Team<'k> {
    pub(super) fn of_cluster(k: &'k Kernel) -> Self {
        Self { tile: k.cluster(), ctas: k.ctas_in_cluster(), rank: k.rank_in_cluster() }
    }
}

arguments! {
    pub(super) struct Ranking => RankingInKernel {
        /// Absent if sequences are taken as they come.
        kv_lengths: Table,
        sequences: i32,
        tiles_per_sequence: i32,
        /// The most tiles that take a whole cluster.
        most_shared: i32,
        /// The part of all keys that makes a sequence long enough for that, or 0 if any is.
        long_share: f32,
    }
}

impl Ranking {
    /// For so many `tiles`, with their splits, on so many `multiprocessors`. It comes with the number of clusters.
    pub(super) fn new(
        attention: &Attention<DeviceView>,
        tiles: u32,
        multiprocessors: u32,
        order: Order,
    ) -> (Self, u32) {
        let (problem, sequences) = (attention.problem(), attention.problem().sequences() as i32);
        let ranks = order.on_demand && !problem.has(Extra::CuSeqlensQ);
        let kv_lengths = attention.extras().get(Extra::KvLengths).filter(|_| ranks);
        let tiles_per_sequence = tiles as i32 / sequences.max(1);
        // A tile is long if it has somewhat more than an even share of the keys, so fewer than all CTAs' can be. Where
        // all could start at once, a cluster makes others wait, and pays only from twice that.
        let chooses = kv_lengths.is_some() && sequences <= GROUP;
        let sixteenths = if tiles > multiprocessors { 14 * multiprocessors } else { 7 * tiles };
        let most_shared = if chooses { sixteenths.div_ceil(16) } else { tiles };
        let long_share = if chooses { tiles_per_sequence as f32 / most_shared as f32 } else { 0.0 };
        let clusters = most_shared + (tiles - most_shared).div_ceil(order.cluster as u32);
        let (kv_lengths, most_shared) = (Table::new(kv_lengths), most_shared as i32);
        (Self { kv_lengths, sequences, tiles_per_sequence, most_shared, long_share }, clusters)
    }
}

impl<'k> RankingInKernel<'k> {
    pub(super) fn team(&self, k: &'k Kernel) -> Team<'k> {
        let whole = Team::of_cluster(k);
        let [tile, ctas, rank] = [whole.tile, whole.ctas, whole.rank].map(|initial| k.var(initial));
        k.if_(self.kv_lengths.is_given().uniform(), || {
            // Where clusters choose, there is only one group.
            let turn = (whole.tile / self.tiles_per_sequence).min(self.sequences - 1);
            let last = turn + ((self.sequences - 1 - turn) & (GROUP - 1));
            let first = (last - (GROUP - 1)).max(0);
            let group = Group::load(self, first, last - first);

            let long = group.count_from((magnitude((group.keys * self.long_share).max(SHORT_KEYS)) + 1) << GROUP_LOG2);
            let shared = self.long_share.gt(0.0).select(long * self.tiles_per_sequence, i32::MAX).min(self.most_shared);
            let is_alone = whole.tile.ge(shared);
            ctas.set(is_alone.select(1, whole.ctas));
            rank.set(is_alone.select(0, whole.rank));
            let index = is_alone.select(shared + (whole.tile - shared) * whole.ctas + whole.rank, whole.tile);
            let (turn, own_tile): (Val<'k, i32>, _) = Integer::div_rem(index, self.tiles_per_sequence);
            tile.set(index);
            k.if_(turn.lt(self.sequences).uniform(), || {
                tile.set((first + group.member_of_rank(turn - first)) * self.tiles_per_sequence + own_tile);
            });
        });
        Team { tile: tile.get(), ctas: ctas.get(), rank: rank.get() }
    }
}

/// The sequences that are ranked together, dealt round a warp's lanes.
struct Group<'k> {
    /// A length's magnitude and then the sequence's number, inverted, so that no two are equal. −1 for none.
    weights: Vec<Val<'k, i32>>,
    /// Of them all.
    keys: Val<'k, f32>,
}

impl<'k> Group<'k> {
    fn load(ranking: &RankingInKernel<'k>, first: Val<'k, i32>, last_member: Val<'k, i32>) -> Self {
        let (k, mut weights) = (first.kernel(), Vec::new());
        let mut keys = k.value(0.0);
        for member in (0..GROUP).step_by(WARP_THREADS as usize).map(|lanes| k.lane() + lanes) {
            let exists = member.le(last_member);
            let length: Val<'k, i32> = ranking.kv_lengths.entry_if((first + member).widen(), exists, 1);
            let length = length.max(1).to_f32();
            weights.push(exists.select(magnitude(length) << GROUP_LOG2 | (member ^ (GROUP - 1)), -1));
            keys = keys + length;
        }
        Self { weights, keys: (0..WARP_THREADS.ilog2()).fold(keys, |keys, bit| keys + keys.of_lane_xor(1 << bit)) }
    }

    /// How many have at least this weight.
    fn count_from(&self, least: Val<'k, i32>) -> Val<'k, i32> {
        let counts = self.weights.iter().map(|weight| weight.ge(least).in_which_lanes().count_ones());
        counts.reduce(|sum, count| sum + count).expect("a group has members")
    }

    /// Finds, bit by bit, the weight that has `rank` above it.
    fn member_of_rank(&self, rank: Val<'k, i32>) -> Val<'k, i32> {
        let k = rank.kernel();
        let (weight, bit) = (k.var(0), k.var(1 << (MAGNITUDE_BITS + GROUP_LOG2 - 1)));
        k.while_(
            || bit.get().gt(0).uniform(),
            || {
                let tried = weight.get() | bit.get();
                weight.set(self.count_from(tried).gt(rank).select(tried, weight.get()));
                bit.set(bit.get() >> 1);
            },
        );
        (weight.get() & (GROUP - 1)) ^ (GROUP - 1)
    }
}

/// Of a length of at least 1.
fn magnitude(length: Val<'_, f32>) -> Val<'_, i32> {
    (length.cast::<i32>() - 1f32.to_bits().cast_signed()) >> 21
}
