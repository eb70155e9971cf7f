//! What one request of a warp costs, and what it would at best.

use crate::machine::LANES;

const BANKS: usize = 32;
const BANK_BYTES: u64 = 4;
pub(super) const SECTOR_BYTES: u64 = 32;

/// Each lane's address, if it takes part.
pub(super) type Addresses = [Option<u64>; LANES];

/// How shared memory serves a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    /// Lanes that load a word share it, and twice as many are served at once if pairs of them agree.
    Load,
    /// Lanes that reach a word share it, as in a store, or the rows of a matrix.
    Plain,
    /// Lanes that reach a word take turns.
    Atomic,
}

/// A wavefront moves 128 bytes, so wide accesses are served half or a quarter of a warp at a time. Each such group
/// takes as many wavefronts as its busiest bank has words to serve.
pub(super) fn wavefronts(request: Request, addresses: &Addresses, bytes: u64) -> [u64; 2] {
    let words = bytes.div_ceil(BANK_BYTES);
    let agree = |bit: usize| {
        (0..LANES).all(|lane| addresses[lane].zip(addresses[lane ^ bit]).is_none_or(|(own, other)| own == other))
    };
    let is_paired = request == Request::Load && (agree(1) || agree(2));
    let group = (BANKS / words as usize * (1 + usize::from(is_paired))).clamp(1, LANES);
    let busiest = |group: &[Option<u64>]| {
        let starts = group.iter().flatten().map(|address| address / BANK_BYTES);
        let mut reached: Vec<_> = starts.flat_map(|start| start..start + words).collect();
        if request != Request::Atomic {
            reached.sort_unstable();
            reached.dedup();
        }
        let mut banks = [0; BANKS];
        reached.iter().for_each(|word| banks[(word % BANKS as u64) as usize] += 1);
        banks.into_iter().fold(0, u64::max)
    };
    addresses.chunks(group).map(busiest).fold([0; 2], |[cost, ideal], own| [cost + own, ideal + own.min(1)])
}

/// An access is aligned and no wider than a sector, so it lies in one.
pub(super) fn sectors(addresses: &Addresses, bytes: u64) -> [u64; 2] {
    let mut distinct: Vec<_> = addresses.iter().flatten().collect();
    distinct.sort_unstable();
    distinct.dedup();
    let cost = distinct.chunk_by(|&a, &b| a / SECTOR_BYTES == b / SECTOR_BYTES).count() as u64;
    [cost, (distinct.len() as u64 * bytes).div_ceil(SECTOR_BYTES).min(cost)]
}

/// The step from each lane to the next, if all have the same.
pub(super) fn stride(addresses: &Addresses) -> Option<i64> {
    let mut steps = addresses.windows(2).filter_map(|pair| Some(pair[1]?.wrapping_sub(pair[0]?) as i64));
    steps.next().filter(|first| steps.all(|step| step == *first))
}

#[cfg(test)]
mod tests {
    use super::Request::*;
    use super::*;

    /// Each lane reaches the element of `bytes` that `index` gives it.
    fn at(bytes: u64, index: fn(u64) -> u64) -> Addresses {
        std::array::from_fn(|lane| Some(bytes * index(lane as u64)))
    }

    #[test]
    fn wavefronts_follow_the_busiest_bank_of_each_group() {
        type Case = (Request, u64, fn(u64) -> u64, [u64; 2]);
        let cases: [Case; 16] = [
            (Load, 4, |lane| lane, [1, 1]),
            (Load, 4, |lane| 2 * lane, [2, 1]),
            (Load, 4, |lane| 32 * lane, [32, 1]),
            (Load, 4, |lane| 33 * lane, [1, 1]),
            (Load, 4, |lane| lane % 2 * 32, [2, 1]),
            (Plain, 1, |lane| lane, [1, 1]),
            (Plain, 4, |_| 0, [1, 1]),
            (Atomic, 4, |_| 0, [32, 1]),
            (Load, 8, |lane| lane, [2, 2]),
            (Load, 8, |lane| lane / 2, [1, 1]),
            (Load, 8, |lane| lane % 16, [2, 2]),
            (Load, 16, |lane| lane, [4, 4]),
            (Load, 16, |lane| lane / 4 * 2 + lane % 2, [2, 2]),
            (Load, 16, |lane| 2 * lane, [8, 4]),
            (Plain, 16, |_| 0, [4, 4]),
            (Plain, 16, |lane| 8 * lane, [32, 4]),
        ];
        for (case, (request, bytes, index, expected)) in cases.into_iter().enumerate() {
            assert_eq!(wavefronts(request, &at(bytes, index), bytes), expected, "case {case}");
        }
        let mut half = at(8, |lane| lane);
        half[16..].fill(None);
        assert_eq!(wavefronts(Plain, &half, 8), [1, 1]);
    }

    #[test]
    fn sectors_count_what_is_reached_against_what_is_wanted() {
        assert_eq!(sectors(&at(4, |lane| lane), 4), [4, 4]);
        assert_eq!(sectors(&at(4, |lane| lane + 1), 4), [5, 4]);
        assert_eq!(sectors(&at(2, |lane| 64 * lane), 2), [32, 2]);
        assert_eq!(sectors(&at(16, |lane| 31 - lane), 16), [16, 16]);
        assert_eq!(sectors(&at(4, |_| 7), 4), [1, 1]);
    }
}
