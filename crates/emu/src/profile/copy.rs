//! What one `cp.async` of a warp costs. The rules were fitted to Nsight Compute's counts on an H100.

use std::collections::{BTreeMap, BTreeSet};

use super::cost::{self, Addresses, Request, SECTOR_BYTES};

const LINE_BYTES: u64 = 128;

/// What a copy does with the L1 cache.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cache {
    /// `.ca`: the bytes are read from L1, which has the banks of shared memory.
    Used,
    /// `.cg`: lines from L2 are written straight to shared memory.
    Bypassed,
}

#[derive(Clone, Copy)]
struct Piece {
    source: u64,
    target: u64,
}

/// The wavefronts and the sectors, each with its ideal.
pub(super) fn cost(cache: Cache, sources: &Addresses, targets: &Addresses, bytes: u64) -> [[u64; 2]; 2] {
    let ([_, ideal], [sectors, ideal_sectors]) =
        (cost::wavefronts(Request::Plain, targets, bytes), cost::sectors(sources, bytes));
    let lanes = (LINE_BYTES / bytes) as usize;
    let groups =
        || sources.chunks(lanes).zip(targets.chunks(lanes)).map(|(sources, targets)| sources.iter().zip(targets));
    // A lane that reads nothing gets in the way of none at the source.
    let pieces = groups().map(|group| {
        group.filter_map(|(source, &target)| Some(Piece { source: source.or(target)?, target: target? })).collect()
    });
    match cache {
        Cache::Used => [[pieces.map(through_l1).sum(), ideal], [sectors, ideal_sectors]],
        Cache::Bypassed => {
            let written = groups().map(|group| {
                let ends = group.filter_map(|(&source, &target)| Some((source? / LINE_BYTES, target? / SECTOR_BYTES)));
                ends.collect::<BTreeSet<_>>().len() as u64
            });
            let sectors = written.sum();
            [[pieces.map(from_l2).sum(), ideal], [sectors, ideal_sectors.min(sectors)]]
        }
    }
}

/// Pieces that share a bank at their targets go in separate turns, and each turn is then a load.
fn through_l1(pieces: Vec<Piece>) -> u64 {
    let (mut turns, mut taken) = (BTreeMap::<u64, BTreeSet<u64>>::new(), [0; LINE_BYTES as usize]);
    for Piece { source, target } in pieces {
        let turn = &mut taken[(target % LINE_BYTES) as usize];
        turns.entry(*turn).or_default().insert(source);
        *turn += 1;
    }
    let busiest = |sources: &BTreeSet<u64>| {
        let sharing = |own: &u64| sources.iter().filter(|other| *other % LINE_BYTES == own % LINE_BYTES).count() as u64;
        sources.iter().map(sharing).fold(0, u64::max)
    };
    turns.values().map(busiest).sum()
}

/// A wavefront applies one XOR to the places in a line. It goes on to the next pair of lines once it has emptied one.
fn from_l2(mut pieces: Vec<Piece>) -> u64 {
    let lines = |piece: &Piece| [piece.source / LINE_BYTES, piece.target / LINE_BYTES];
    let swizzle = |piece: &Piece| (piece.source ^ piece.target) % LINE_BYTES;
    let mut wavefronts = 0;
    while let Some(xor) = pieces.first().map(swizzle) {
        let mut banks = BTreeSet::new();
        while let Some(pair) = pieces.first().map(lines) {
            pieces.retain(|piece| {
                !(lines(piece) == pair && swizzle(piece) == xor && banks.insert(piece.target % LINE_BYTES))
            });
            if pieces.iter().any(|piece| lines(piece) == pair) {
                break;
            }
        }
        wavefronts += 1;
    }
    wavefronts
}

#[cfg(test)]
mod tests {
    use super::Cache::*;
    use super::*;

    #[test]
    fn copies_cost_what_an_h100_counts() {
        type Index = fn(u64) -> u64;
        let (adjacent, padded): (Index, Index) = (|lane| lane, |lane| lane + lane / 8);
        let fours: Index = |lane| lane / 4 * 64 + lane % 4;
        // The size, each lane's piece in shared and in global memory, and the wavefronts and sectors.
        let cases: [(Cache, u64, Index, Index, [u64; 2]); 14] = [
            (Bypassed, 16, adjacent, adjacent, [4, 16]),
            (Bypassed, 16, |lane| lane ^ (lane / 8), |lane| lane / 8 * 64 + lane % 8, [4, 16]),
            (Bypassed, 16, adjacent, |lane| 2 * lane, [32, 16]),
            (Bypassed, 16, adjacent, |lane| lane + 1, [12, 20]),
            (Bypassed, 16, |lane| 2 * lane, adjacent, [32, 32]),
            (Bypassed, 16, |lane| 2 * lane, |lane| 2 * lane, [8, 32]),
            (Bypassed, 16, |lane| lane + 1, fours, [20, 24]),
            (Bypassed, 16, padded, adjacent, [10, 18]),
            (Bypassed, 16, padded, fours, [15, 20]),
            (Used, 16, adjacent, |lane| lane + 1, [4, 17]),
            (Used, 16, adjacent, fours, [8, 16]),
            (Used, 8, padded, |lane| 8 * lane, [18, 32]),
            (Used, 4, padded, |lane| 2 * lane, [3, 8]),
            (Used, 4, |lane| 8 * lane, |lane| 2 * lane, [8, 8]),
        ];
        for (case, (cache, bytes, target, source, expected)) in cases.into_iter().enumerate() {
            let [sources, targets] =
                [source, target].map(|index| std::array::from_fn(|lane| Some(bytes * index(lane as u64))));
            assert_eq!(cost(cache, &sources, &targets, bytes).map(|[cost, _]| cost), expected, "case {case}");
        }
    }
}
