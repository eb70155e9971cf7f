//! The positions that an operand's elements have in their source, and how regular they are.
//!
//! In a matrix, a position is the sum of one number for the line and one for k. Either may be in any order.

use super::fit::PIECE;
use super::operand::Operand;
use super::source::{SourceId, Sources, lattice};

pub(super) struct Survey {
    pub source: SourceId,
    /// The size of an element in the source.
    pub bytes: i64,
    pub depth: usize,
    /// By line and then by k. Masked elements, and those of other sources, have none.
    pub positions: Vec<Option<i64>>,
    pub has_guesses: bool,
}

impl Survey {
    /// Of the source of the first element that has one.
    pub(super) fn of(operand: &Operand) -> Option<Self> {
        let first = operand.origins().flatten().next()?;
        let (mut has_guesses, mut positions) = (false, Vec::new());
        for origin in operand.origins() {
            let origin = origin.filter(|origin| origin.source == first.source);
            has_guesses |= origin.is_some_and(|origin| origin.is_guess);
            positions.push(origin.map(|origin| origin.position));
        }
        Some(Self { source: first.source, bytes: first.bytes.into(), depth: operand.depth, positions, has_guesses })
    }

    pub(super) fn lines(&self) -> std::slice::Chunks<'_, Option<i64>> {
        self.positions.chunks(self.depth)
    }

    pub(super) fn count(&self) -> usize {
        self.positions.iter().flatten().count()
    }

    /// The first of the lines that have the most elements, and its number.
    pub(super) fn fullest_line(&self) -> (usize, &[Option<i64>]) {
        self.lines().enumerate().rev().max_by_key(|(_, line)| line.iter().flatten().count()).unwrap_or_default()
    }

    /// Each line's position at the first of the k that have the most elements.
    pub(super) fn fullest_k(&self) -> Vec<Option<i64>> {
        let k = (0..self.depth).rev().max_by_key(|&k| self.lines().filter(|line| line[k].is_some()).count());
        self.lines().map(|line| line[k.unwrap_or(0)]).collect()
    }

    /// A line that steps through k in another way than the fullest does.
    pub(super) fn dissenting_line(&self) -> Option<usize> {
        let (_, model) = self.fullest_line();
        self.lines()
            .position(|line| !is_constant(line.iter().zip(model).filter_map(|(own, model)| Some((*own)? - (*model)?))))
    }

    /// Whether its lines are evenly spaced, and each takes evenly spaced elements in the same order.
    pub(super) fn is_even(&self) -> bool {
        self.dissenting_line().is_none() && is_progression(self.fullest_line().1) && is_progression(&self.fullest_k())
    }

    /// A line that begins a little off its place among evenly spaced ones, as when a swizzle is only partly undone.
    pub(super) fn skewed_line(&self) -> Option<usize> {
        let starts = self.fullest_k();
        let (first, pitch) = (starts[0]?, starts[1]? - starts[0]?);
        let skew = |(line, start): (i64, &Option<i64>)| {
            start.map_or(0, |start| (start - first).wrapping_sub(pitch.wrapping_mul(line)))
        };
        let skews: Vec<_> = (0..).zip(&starts).map(skew).collect();
        let is_swizzle = skews.iter().all(|skew| skew.unsigned_abs() < pitch.unsigned_abs() && skew % PIECE == 0)
            && skews.iter().step_by(8).all(|skew| *skew == 0);
        skews.iter().position(|skew| *skew != 0).filter(|_| is_swizzle)
    }

    /// Whether it is a plain matrix with all the elements that there could be, or with those that `other` has.
    pub(super) fn mends(&self, other: &Self) -> bool {
        let mut pairs = self.positions.iter().zip(&other.positions);
        let is_whole =
            self.count() == self.positions.len() || pairs.all(|(own, others)| own.is_some() == others.is_some());
        self.source == other.source && is_whole && self.steps().is_some() && !self.has_repeats()
    }

    /// The steps from line to line and from k to k, if it is a plain matrix.
    pub(super) fn steps(&self) -> Option<[i64; 2]> {
        self.dissenting_line().is_none().then(|| Some([step(&self.fullest_k())?, step(self.fullest_line().1)?]))?
    }

    pub(super) fn has_repeats(&self) -> bool {
        has_repeats(self.positions.iter().flatten().copied())
    }

    /// An element, in words. An accumulator's rows and columns count from the first that this operand has.
    pub(super) fn name(&self, sources: &Sources, position: i64) -> String {
        let source = sources.get(self.source);
        let split = |position: i64| source.split(position).unwrap_or_default();
        let [row, column] = split(position);
        if source.is_sums() {
            let least =
                |axis: usize| self.positions.iter().flatten().map(|&other| split(other)[axis]).min().unwrap_or(0);
            format!("({}, {})", (row - least(0)) / source.units[0].max(1), (column - least(1)) / source.units[1].max(1))
        } else if source.pitch().is_some() {
            format!("({row}, {})", column / self.bytes)
        } else {
            (position / self.bytes).to_string()
        }
    }

    /// What a line holds, in words.
    pub(super) fn list(&self, sources: &Sources, line: usize) -> String {
        let name = |position: &Option<i64>| position.map_or("_".into(), |position| self.name(sources, position));
        self.lines().nth(line).unwrap_or_default().iter().map(name).collect::<Vec<_>>().join(" ")
    }
}

pub(super) fn is_constant(mut numbers: impl Iterator<Item = i64>) -> bool {
    numbers.next().is_none_or(|first| numbers.all(|number| number == first))
}

pub(super) fn has_repeats(numbers: impl Iterator<Item = i64>) -> bool {
    let mut sorted: Vec<_> = numbers.collect();
    sorted.sort_unstable();
    sorted.windows(2).any(|pair| pair[0] == pair[1])
}

/// What is added from each place to the next, if that is always the same and not 0.
pub(super) fn step(positions: &[Option<i64>]) -> Option<i64> {
    let known = || (0..).zip(positions).filter_map(|(index, position)| Some((index, (*position)?)));
    let ((first_index, first), (second_index, second)) = (known().next()?, known().nth(1)?);
    let step: i64 = (second - first) / (second_index - first_index);
    let is_kept = known().all(|(index, position)| step.checked_mul(index - first_index) == Some(position - first));
    (step != 0 && is_kept).then_some(step)
}

/// Whether the positions, in some order, could be evenly spaced ones with some missing.
pub(super) fn is_progression(positions: &[Option<i64>]) -> bool {
    ranks(positions.iter().flatten().copied()).into_iter().all(|rank| rank < positions.len() as i64)
}

/// How many of their greatest common step each is above the least.
pub(super) fn ranks(positions: impl Iterator<Item = i64> + Clone) -> Vec<i64> {
    let (least, step) = lattice(positions.clone());
    positions.map(|position| (position - least) / step).collect()
}
