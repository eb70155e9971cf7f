//! How many CTAs share each tile's keys.

use heedful_core::{Extra, Problem};

use super::DecodeTiling;
use super::team::GROUP;
use crate::kernels::schedule::{RAGGED_SPLIT_KEYS, RAGGED_TILES_PER_CTA, most_keys};
use crate::{Card, ForwardTiling, Order};

/// The most CTAs in a cluster that CUDA calls portable.
pub(super) const LARGEST_CLUSTER: u32 = 8;
const CLUSTERS: [usize; 6] = [1, 2, 3, 4, 6, LARGEST_CLUSTER as usize];

// Measured on an H100.

/// The share of the multiprocessors that together can take all the memory's bandwidth.
const SATURATING_SHARE: f64 = 0.48;
/// How much longer a byte takes a warp with a second strip of rows, with FP8 to widen, and with both.
const SLOWDOWNS: [[f64; 2]; 2] = [[1.0, 1.15], [1.3, 2.0]];
/// The share that clusters of more than two are sure to fill. None spans two groups, and those differ in size.
const CLUSTERED_SHARE: f64 = 0.85;
/// The share of the saturating CTAs from which a CTA for each tile is better than waves of clusters. Those cost 4 µs
/// each, however short the keys turn out to be.
const UNSHARED_SHARE: f64 = 0.6;
/// What starting a CTA, joining a cluster and a second kernel cost, in the bytes that a CTA could read meanwhile.
const CTA_COST: f64 = 16e3;
const CLUSTER_COST: f64 = 16e3;
const COMBINE_COST: f64 = 224e3;

impl DecodeTiling {
    /// The most CTAs that may share a tile.
    pub(crate) fn largest_cluster(card: &Card) -> usize {
        let scheduled_together = card.share.map_or(LARGEST_CLUSTER, |share| share.largest_cluster);
        LARGEST_CLUSTER.min(scheduled_together).min(card.multiprocessors) as usize
    }
}

/// Whether there are the tiles for [halved](super::Decode::halved) CTAs, and none of those can be left alone with a long
/// sequence, or whether only those let all tiles start at once.
pub(super) fn suits_halves(card: &Card, problem: &Problem, tiling: &DecodeTiling) -> bool {
    let work = Work::new(card, problem, tiling);
    if work.ranks_in_one_wave() {
        return work.tiles as f64 > CLUSTERED_SHARE * work.multiprocessors as f64;
    }
    work.tiles > work.multiprocessors && !work.may_be_uneven
}

/// That with which the last CTA ends soonest: one cluster for each tile, or else splits of one CTA each.
pub(super) fn fastest(card: &Card, problem: &Problem, tiling: &DecodeTiling) -> Order {
    let (work, is_varlen) = (Work::new(card, problem, tiling), problem.has(Extra::CuSeqlensQ));
    if work.ranks_in_one_wave() {
        return Order { tail_tiles: 0, on_demand: true, splits: 1, cluster: DecodeTiling::largest_cluster(card) };
    }
    let on_demand = work.may_be_ranked && work.tiles > work.multiprocessors;
    if on_demand && work.sequences <= GROUP as usize {
        // Only long sequences take whole clusters. Larger ones serve those better, but leave multiprocessors idle.
        let is_free = work.time(4, 1, 1) <= work.time(2, 1, 1) * 21 / 20;
        let cluster = DecodeTiling::largest_cluster(card).min(if is_free { 4 } else { 2 });
        return Order { tail_tiles: 0, on_demand, splits: 1, cluster };
    }
    let clustered = CLUSTERS.into_iter().filter(|&cluster| cluster <= DecodeTiling::largest_cluster(card));
    let choices = clustered.map(|cluster| (cluster, 1)).chain((2..=work.most_splits()).map(|splits| (1, splits)));
    let allowed = choices.filter(|&(cluster, splits)| cluster * splits >= work.fewest_ctas());
    let (cluster, splits) =
        allowed.min_by_key(|&(cluster, splits)| work.time(cluster, cluster, splits)).unwrap_or((1, 1));
    // Varlen tiles are numbered head by head, but a sequence's heads lie together in memory and should be read so.
    let tail_tiles = if is_varlen { usize::MAX } else { 0 };
    Order { tail_tiles, on_demand, splits, cluster }
}

/// What the time of a call depends on.
struct Work {
    multiprocessors: usize,
    resident: usize,
    saturating_ctas: usize,
    tiles: usize,
    /// Of each tile.
    keys: usize,
    /// Whether those are many, and only a bound on lengths that the host cannot see.
    may_be_uneven: bool,
    /// Whether the kernel can then rank the sequences.
    may_be_ranked: bool,
    sequences: usize,
    keys_per_step: usize,
    key_bytes: usize,
}

impl Work {
    fn new(card: &Card, problem: &Problem, tiling: &DecodeTiling) -> Self {
        let share = SATURATING_SHARE
            * f64::from(tiling.resident)
            * SLOWDOWNS[usize::from(problem.dtypes().k.fp8().is_some())][usize::from(tiling.strips > 1)];
        let keys = most_keys(problem, tiling.shape());
        // A part of a chip has all of its memory's bandwidth to fill.
        let chip_multiprocessors = card.share.map_or(card.multiprocessors, |share| share.chip_multiprocessors);
        let may_be_uneven = problem.has_own_key_lengths() && keys >= RAGGED_SPLIT_KEYS;
        Self {
            multiprocessors: card.multiprocessors as usize,
            saturating_ctas: ((share * f64::from(chip_multiprocessors)).ceil() as u32)
                .min(card.multiprocessors * tiling.resident) as usize,
            resident: tiling.resident as usize,
            tiles: (problem.sequences() * problem.kv_heads()).max(1),
            keys,
            may_be_uneven,
            may_be_ranked: may_be_uneven && problem.has(Extra::KvLengths) && !problem.has(Extra::CuSeqlensQ),
            sequences: problem.sequences(),
            keys_per_step: (tiling.warps * tiling.keys) as usize,
            key_bytes: problem.head_dim() * problem.dtypes().k.size()
                + problem.v_head_dim() * problem.dtypes().v.size(),
        }
    }

    fn most_splits(&self) -> usize {
        (RAGGED_TILES_PER_CTA * self.multiprocessors / self.tiles).clamp(1, self.multiprocessors)
    }

    /// Those that hold enough CTAs to take all the memory's bandwidth.
    fn saturating_multiprocessors(&self) -> usize {
        self.saturating_ctas.div_ceil(self.resident)
    }

    /// For a tile, if all get as many. One sequence may have most of the keys, and must then all but fill the chip alone.
    fn fewest_ctas(&self) -> usize {
        if !self.may_be_uneven {
            return 1;
        }
        let kv_heads = self.tiles.div_ceil(self.sequences.max(1));
        let for_one_sequence = self.saturating_multiprocessors().div_ceil(kv_heads).min(self.most_splits());
        (3 * (self.keys / RAGGED_SPLIT_KEYS).min(for_one_sequence)).div_ceil(4)
    }

    /// Whether each tile has a multiprocessor, and only those of long sequences should take more.
    fn ranks_in_one_wave(&self) -> bool {
        let are_enough = self.tiles as f64 >= UNSHARED_SHARE * self.saturating_multiprocessors() as f64;
        let would_overflow = (self.tiles..self.tiles * self.fewest_ctas()).contains(&self.multiprocessors);
        self.may_be_ranked && self.sequences <= GROUP as usize && are_enough && would_overflow
    }

    /// In the bytes that one CTA, alone, would read meanwhile, where a `team` of a cluster's CTAs shares each tile.
    fn time(&self, cluster: usize, team: usize, splits: usize) -> u64 {
        let usable =
            (if cluster > 2 { CLUSTERED_SHARE } else { 1.0 } * (self.multiprocessors * self.resident) as f64) as usize;
        let (ctas, at_once) = (self.tiles * splits * team, (usable / cluster).max(1) * cluster);
        let cta_bytes = self.keys.div_ceil(splits * team).next_multiple_of(self.keys_per_step) * self.key_bytes;
        let overhead = if team > 1 { CTA_COST + CLUSTER_COST } else { CTA_COST };
        let wave_of = |ctas: usize| cta_bytes as f64 * (ctas as f64 / self.saturating_ctas as f64).max(1.0) + overhead;
        let full_waves = ctas.div_ceil(at_once) - 1;
        let combining = if splits > 1 { COMBINE_COST } else { 0.0 };
        (full_waves as f64 * wave_of(at_once) + wave_of(ctas - full_waves * at_once) + combining) as u64
    }
}
