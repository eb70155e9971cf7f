//! How many blocks share each tile's keys.

use heedful_core::Problem;

use super::DecodeTiling;
use crate::kernels::schedule::{RAGGED_SPLIT_KEYS, RAGGED_TILES_PER_BLOCK, most_keys};
use crate::{Card, ForwardTiling, Order};

/// The most blocks that every Hopper chip can run as a cluster.
pub(super) const LARGEST_CLUSTER: u32 = 8;
const CLUSTERS: [usize; 6] = [1, 2, 3, 4, 6, LARGEST_CLUSTER as usize];

// Measured on an H100.

/// The share of the multiprocessors that together can take all the memory's bandwidth, with eight warps and with fewer.
const SATURATING_SHARES: [f64; 2] = [0.48, 0.7];
/// The share that clusters of more than two are sure to fill. None spans two groups, and those differ in size.
const CLUSTERED_SHARE: f64 = 0.85;
/// What starting a block, joining a cluster and a second kernel cost, in the bytes that a block could read meanwhile.
const BLOCK_COST: f64 = 16e3;
const CLUSTER_COST: f64 = 16e3;
const COMBINE_COST: f64 = 224e3;

/// That with which the last block ends soonest: one cluster for each tile, or else splits of one block each.
pub(super) fn fastest(card: &Card, problem: &Problem, tiling: &DecodeTiling) -> Order {
    let (chip, tiles) = (card.multiprocessors as usize, (problem.sequences() * problem.kv_heads()).max(1));
    let (keys, key_bytes) = (most_keys(problem, tiling.shape()), 2 * (problem.head_dim() + problem.v_head_dim()));
    let saturating = (SATURATING_SHARES[usize::from(tiling.warps < 8)] * chip as f64).ceil();
    let time = |&(cluster, splits): &(usize, usize)| {
        let usable = if cluster > 2 { (CLUSTERED_SHARE * chip as f64) as usize } else { chip };
        let (blocks, at_once) = (tiles * splits * cluster, (usable / cluster).max(1) * cluster);
        let bytes = keys.div_ceil(splits * cluster).next_multiple_of((tiling.warps * tiling.keys) as usize) * key_bytes;
        let fixed = if cluster > 1 { BLOCK_COST + CLUSTER_COST } else { BLOCK_COST };
        let wave = |blocks: usize| bytes as f64 * (blocks as f64 / saturating).max(1.0) + fixed;
        let waves = blocks.div_ceil(at_once);
        let combining = if splits > 1 { COMBINE_COST } else { 0.0 };
        ((waves - 1) as f64 * wave(at_once) + wave(blocks - (waves - 1) * at_once) + combining) as u64
    };

    // Where the host cannot see the lengths, one sequence may have most of the keys, and must fill the chip alone.
    let most = (RAGGED_TILES_PER_BLOCK * chip / tiles).clamp(1, chip);
    let for_one_sequence = (saturating as usize).div_ceil(problem.kv_heads().max(1));
    let least =
        if problem.has_own_key_lengths() { (keys / RAGGED_SPLIT_KEYS).min(for_one_sequence).min(most) } else { 1 };

    let choices = CLUSTERS.into_iter().map(|cluster| (cluster, 1)).chain((2..=most).map(|splits| (1, splits)));
    let allowed = choices.filter(|&(cluster, splits)| cluster * splits >= least && cluster <= chip);
    let (cluster, splits) = allowed.min_by_key(time).unwrap_or((1, 1));
    Order { tail_tiles: 0, on_demand: false, splits, cluster }
}
