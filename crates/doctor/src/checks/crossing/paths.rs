//! More than two settings at once, where kernels choose a code path by several sizes together.
//!
//! Decoding, speculative decoding, chunked prefill and training each come with GQA, a batch of unequal lengths and
//! whatever else a server would pass, and then with each option in turn.

use itertools::{Itertools, iproduct};

use super::level::{Level, Lists};
use super::{BACKWARD, MOST_WORK, cost, narrow, run};
use crate::exam::{Exam, Step, Untestable};
use crate::memory::Packing;

struct Paths {
    offered: Vec<Level>,
    /// The ways to pass a batch of unequal lengths.
    batches: Vec<Vec<Level>>,
    narrow: Vec<Level>,
}

pub(in crate::checks) fn paths(exam: &mut Exam<'_>) -> Step {
    exam.unless_spoilt()?;
    let paths = Paths::new(exam);
    paths.with_each_option(exam)?;
    paths.long_and_wide(exam)?;
    paths.at_the_edges_of_splits(exam)?;
    paths.with_each_form_of_window(exam)?;
    paths.with_extreme_scores(exam)?;
    paths.with_empty_sequences(exam)
}

impl Paths {
    fn new(exam: &Exam<'_>) -> Self {
        let narrow = narrow(exam).into_iter().collect();
        let mut paths = Self { offered: Level::offered(exam), batches: Vec::new(), narrow };
        let pages = paths.offered.iter().copied().find(|level| matches!(level, Level::Pages(_)));
        let cached = paths.taken(&[Level::KeyLengths, Level::Lse]);
        let paged = pages.map(|pages| [&cached[..], &[pages]].concat());
        let packed = Some(paths.taken(&[Level::Packed(Packing::Ragged), Level::Lse]));
        let packed = packed.filter(|levels| matches!(levels[..], [Level::Packed(_), ..]));
        let is_own_form = !exam.patient.is_always_paged() && exam.patient.habit.packing.is_none();
        paths.batches = paged.into_iter().chain(packed).collect();
        paths.batches.extend((is_own_form || paths.batches.is_empty()).then_some(cached));
        paths
    }

    fn taken(&self, levels: &[Level]) -> Vec<Level> {
        levels.iter().copied().filter(|level| self.offered.contains(level)).collect()
    }

    /// These lengths, with the first of `stacks` that is affordable beside `more`, or else the last.
    fn sized(exam: &Exam<'_>, [q_len, kv_len]: [usize; 2], stacks: &[[usize; 3]], more: &[Level]) -> Vec<Level> {
        let sized = stacks.iter().map(|&stack| {
            let shape = exam.fit(exam.base.lengths(q_len, kv_len).stacked(stack));
            let stack = Level::Stack([shape.batch, shape.heads, shape.kv_heads]);
            [&[Level::Lengths([shape.q_len, shape.kv_len]), stack], more].concat()
        });
        sized.find_or_last(|levels| cost(exam, levels) <= MOST_WORK).unwrap_or_default()
    }

    /// In the first form of batch that the kernel takes them in, counting from `first`.
    fn run(&self, exam: &mut Exam<'_>, levels: &[Level], first: usize) -> Result<(), Untestable> {
        let batches = self.batches.iter().cycle().skip(first).take(self.batches.len());
        for batch in batches.map(Vec::as_slice).chain([&[][..]]).dedup() {
            if run(exam, &[levels, batch].concat())? {
                break;
            }
        }
        Ok(())
    }

    fn with_each_option(&self, exam: &mut Exam<'_>) -> Step {
        let options = self.offered.iter().copied().filter(|level| {
            use Level::*;
            matches!(level, LongWindow | OtherScale | Scale(_) | Cap(_) | Alibi(_) | Sinks | Mask(_) | Bias(_))
                || matches!(level, Indices(_) | LeftPadding | Entries | Append(_) | Fp8(..) | Knob(_, 2))
        });
        let options = options.unique_by(|level| level.factor()).collect_vec();
        let paths: [(_, &[Level]); 6] = [
            ([1, 1100], &[]),
            ([4, 600], &[Level::Causal]),
            ([70, 330], &[Level::Causal]),
            ([70, 133], &[Level::Causal, BACKWARD]),
            // Some of these queries see no key.
            ([37, 20], &[Level::Causal]),
            ([37, 20], &[Level::Causal, BACKWARD]),
        ];
        for (index, (lengths, own)) in paths.into_iter().enumerate() {
            if own.contains(&BACKWARD) && !self.offered.contains(&BACKWARD) {
                continue;
            }
            let (stacks, own) = ([[3, 4, 2], [2, 4, 2], [2, 2, 1]], self.taken(own));
            for first in 0..self.batches.len() {
                self.run(exam, &Self::sized(exam, lengths, &stacks, &own), first)?;
            }
            for (first, &option) in (index..).zip(&options) {
                let more = [&own[..], &self.narrow, &[option]].concat();
                self.run(exam, &Self::sized(exam, lengths, &stacks[1..], &more), first)?;
            }
        }
        Ok(())
    }

    fn long_and_wide(&self, exam: &mut Exam<'_>) -> Step {
        let causal = self.taken(&[Level::Causal]);
        for (lengths, ends) in [([1, 8300], None), ([3, 2100], Some(Level::Ends))] {
            let more = [&causal[..], &self.narrow, ends.as_slice()].concat();
            let levels = Self::sized(exam, lengths, &[[2, 2, 1]], &more);
            if cost(exam, &levels) <= 4 * MOST_WORK {
                self.run(exam, &levels, 0)?;
            }
        }
        // Long on both sides, where an index into a mask or a bias is largest.
        let terms = self.taken(&[Level::Mask([true; 3]), Level::Bias([true; 3]), Level::Alibi(false)]);
        for (term, lengths) in iproduct!(terms, [[40, 4200], [1100, 300]]) {
            let levels = Self::sized(exam, lengths, &[[1; 3]], &[&self.narrow[..], &[term]].concat());
            if cost(exam, &levels) <= 2 * MOST_WORK {
                run(exam, &levels)?;
            }
        }
        let more = [&self.narrow[..], &[Level::Ends]].concat();
        let longest = [66000, 33000].map(|keys| Self::sized(exam, [1, keys], &[[1, 1, 1]], &more));
        if let Some(longest) = longest.into_iter().find(|levels| cost(exam, levels) <= 2 * MOST_WORK) {
            run(exam, &longest)?;
        }
        for &widths in self.offered.iter().filter(|level| matches!(level, Level::Widths(_))) {
            self.run(exam, &Self::sized(exam, [1, 300], &[[2, 8, 2], [2, 4, 1]], &[widths]), 0)?;
        }
        let training = [&self.taken(&[Level::Causal, BACKWARD])[..], &self.narrow].concat();
        self.run(exam, &Self::sized(exam, [330, 330], &[[2, 2, 1], [1, 1, 1]], &training), 0)
    }

    /// The longest sequence, and each window, fill whole splits or just do not. The other sequences end anywhere.
    fn at_the_edges_of_splits(&self, exam: &mut Exam<'_>) -> Step {
        let has_window = self.offered.contains(&Level::LongWindow);
        let windows = [127, 128, 255, 256].map(|left| Some(Level::Window(Some(left), Some(0))));
        let windows = windows.into_iter().filter(|_| has_window).chain([None]);
        for (first, (window, lengths)) in iproduct!(windows, [[1, 512], [3, 513]]).enumerate() {
            let more = [&self.taken(&[Level::Causal])[..], &self.narrow, window.as_slice(), &[Level::Ends]].concat();
            self.run(exam, &Self::sized(exam, lengths, &[[8, 2, 1], [3, 2, 1]], &more), first / 2)?;
        }
        Ok(())
    }

    /// The span of keys that a tile of queries loads, or splits, is worked out anew for each form of window.
    fn with_each_form_of_window(&self, exam: &mut Exam<'_>) -> Step {
        if !self.offered.contains(&Level::LongWindow) {
            return Ok(());
        }
        let knob = self.offered.iter().copied().find(|level| matches!(level, Level::Knob(_, 2)));
        let windows = [(Some(50), None), (None, Some(50)), (Some(140), Some(150))];
        for ((left, right), lengths) in iproduct!(windows, [[400, 450], [5, 1100]]) {
            for first in 0..self.batches.len() {
                let more = [&self.narrow[..], &[Level::Window(left, right)], knob.as_slice()].concat();
                let levels = Self::sized(exam, lengths, &[[3, 2, 1], [2, 1, 1]], &more);
                let is_affordable = cost(exam, &levels) <= 4 * MOST_WORK;
                self.run(
                    exam,
                    &if is_affordable { levels } else { Self::sized(exam, lengths, &[[1; 3]], &more) },
                    first,
                )?;
            }
        }
        Ok(())
    }

    /// What stands in for the maximum of a tile or a split that a row sees nothing of must not outlast it.
    fn with_extreme_scores(&self, exam: &mut Exam<'_>) -> Step {
        let masks = self.offered.iter().copied().filter(|level| {
            use Level::*;
            matches!(level, Causal | Window(..) | Mask(_) | Chunks | Indices(Lists::Ragged | Lists::Late))
        });
        // In the first two, the queries stand on both sides of key 256 or 512, where tiles of any usual size meet.
        let paths = iproduct!([[40, 280], [4, 514], [1, 600]], masks.map(Some).chain([None]).collect_vec());
        for (first, (lengths, mask)) in paths.enumerate() {
            for shift in [-120.0, 120.0] {
                let more = [&self.narrow[..], mask.as_slice(), &[Level::Shift(shift)]].concat();
                self.run(exam, &Self::sized(exam, lengths, &[[2, 2, 1], [2, 1, 1]], &more), first)?;
            }
        }
        Ok(())
    }

    /// A block that has no work leaves early, by code of its own.
    fn with_empty_sequences(&self, exam: &mut Exam<'_>) -> Step {
        let gappy = Level::Packed(Packing::Gappy);
        for (lengths, last) in iproduct!([[1, 300], [70, 40]], [Level::Lse, BACKWARD]) {
            if self.offered.contains(&gappy) && (last == Level::Lse || self.offered.contains(&last)) {
                let more = [&self.taken(&[gappy, Level::Causal, last])[..], &self.narrow].concat();
                run(exam, &Self::sized(exam, lengths, &[[5, 4, 2], [5, 2, 1]], &more))?;
            }
        }
        Ok(())
    }
}
