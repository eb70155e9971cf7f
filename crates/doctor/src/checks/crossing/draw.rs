//! Drawing the levels of a trial at random, with the sizes and the numbers at which kernels tend to change course.

use itertools::Itertools;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::level::Level;
use super::{cost, narrow, trial};
use crate::ProbeShape;
use crate::exam::Exam;
use crate::memory::{Packing, Pages};

pub(super) struct Draw {
    random: Xoshiro256PlusPlus,
    /// The levels that the kernel says it takes.
    factors: Vec<Vec<Level>>,
}

impl Draw {
    pub(super) fn new(exam: &Exam<'_>) -> Self {
        Self { random: SeedableRng::seed_from_u64(0), factors: Level::by_factor(&Level::offered(exam)) }
    }

    pub(super) fn below(&mut self, end: usize) -> usize {
        self.random.random_range(0..end)
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).expect("there is a choice")
    }

    /// Each doubling is as likely as the next, and half of the draws lie on the edge of a tile or beside it.
    fn length(&mut self, most: usize) -> usize {
        let length = (most as f64 + 1.0).powf(self.random.random()) as usize;
        let tile = self.one_of(&[8, 16, 32, 64, 128, 256]).min(length.next_power_of_two());
        let near_an_edge = length.next_multiple_of(tile) + self.one_of(&[0, 1, 1, 2]) - 1;
        self.one_of(&[length, near_an_edge]).max(1)
    }

    /// Two sizes stay as they are drawn, and the others shrink until the call is cheap. So any two are large together.
    pub(super) fn sizes(&mut self, exam: &Exam<'_>, most_work: usize) -> Vec<Level> {
        let queries = [1, 1 + self.length(15), self.length(140), self.length(600), 1, 64 * self.length(70)];
        let q_len = self.one_of(&queries);
        let keys = [q_len, q_len + self.length(600), self.length(300), 32 * self.length(160), 200 + self.length(5000)];
        let groups = [self.one_of(&[1, 1, 2, 4]), self.length(16), self.one_of(&[1, 8, 20, 24, 32, 48, 64, 71, 128])];
        let (batch, kv_heads) =
            (self.one_of(&[1, 1, 2, 2, 2, 3, 3, 3, 4, 5, 9, 17, 35, 270]), self.one_of(&[1, 1, 1, 2, 2, 3, 8]));
        let mut sizes = [q_len, self.one_of(&keys), batch, kv_heads, self.one_of(&groups)];

        // Each width may have to be compiled with each set of options, so most trials keep to a few.
        let crossed = self.factors.iter().flatten().copied().filter(|it| matches!(it, Level::Widths(_) | Level::Qv(_)));
        let widths = match self.random.random_range(0..6) {
            0 => exam.tally.widths.iter().copied().map(Level::Widths).collect_vec(),
            1 | 2 => crossed.collect(),
            _ => narrow(exam).into_iter().collect(),
        };
        let widths = widths.choose(&mut self.random).copied();
        let levels = |[q_len, kv_len, batch, kv_heads, group]: [usize; 5]| {
            let shape = exam.fit(exam.base.lengths(q_len, kv_len).stacked([batch, kv_heads * group, kv_heads]));
            let stack = Level::Stack([shape.batch, shape.heads, shape.kv_heads]);
            [Level::Lengths([shape.q_len, shape.kv_len]), stack].into_iter().chain(widths).collect_vec()
        };
        let mut axes = [0, 1, 2, 3, 4];
        axes.shuffle(&mut self.random);
        // Most faults that take several of a thing show with two.
        let least = [3, 20, 2, 1, 1];
        for (axes, most_work) in [(&axes[2..], most_work), (&axes[..], 3 * most_work)] {
            // A kernel pads its keys to a tile.
            while cost(exam, &levels([sizes[0], sizes[1] + 64, sizes[2], sizes[3], sizes[4]])) > most_work {
                let open = axes.iter().filter(|&&axis| sizes[axis] > least[axis]);
                let Some(&axis) = open.max_by_key(|&&axis| sizes[axis] / least[axis]) else { break };
                sizes[axis] = (sizes[axis] / 2 + sizes[axis] % 2).max(least[axis]);
            }
        }
        levels(sizes)
    }

    pub(super) fn options(&mut self, exam: &Exam<'_>, sizes: &[Level]) -> Vec<Level> {
        use Level::*;
        let shape @ ProbeShape { kv_len, .. } = trial::shape(exam, sizes);
        // Large pages and left padding add hundreds of slots to each sequence and head.
        let has_room = shape.batch * shape.heads * shape.head_dim <= 4096;
        let mut options = Vec::new();
        for levels in self.factors.clone().iter().filter(|levels| !levels[0].is_size()) {
            let odds = match levels[0] {
                Causal | Lse | KeyLengths => 0.6,
                Layout(..) | Tables(_) | Tied | Heap | Poison | OtherFp8 | OtherAnchor => 0.12,
                _ => 0.35,
            };
            if !self.random.random_bool(odds) {
                continue;
            }
            let sides = [None, Some(0), Some(self.length(kv_len + 8)), Some(self.length(kv_len + 8) - 1)];
            options.push(match self.one_of(levels) {
                Window(..) | LongWindow => match self.random.random_ratio(1, 8) {
                    true => Window(None, self.one_of(&sides[1..])),
                    false => Window(self.one_of(&sides[2..]), self.one_of(&sides)),
                },
                Mask(_) => Mask(self.random.random()),
                Bias(_) => Bias(self.random.random()),
                Cap(given) => Cap(self.one_of(&[given, 0.75, 2.5, 50.0])),
                OtherScale => self.one_of(&[OtherScale, UnitScale]),
                LeftPadding if !has_room => continue,
                Pages(_) => {
                    let sizes = [1, 4, 16, 16, 32, 48, 64, 128, 256, 512];
                    let sizes = sizes.into_iter().filter(|&size| has_room || size <= 2 * kv_len).collect_vec();
                    Pages(self::Pages { size: self.one_of(&sizes), shuffled: true })
                }
                Packed(Packing::Ragged) => Packed(self.one_of(&[Packing::Ragged, Packing::Mixed])),
                level => level,
            });
        }
        // Of two that exclude each other, either may be kept.
        options.shuffle(&mut self.random);
        options
    }

    /// Other lengths than the usual ones, if the trial has any.
    pub(super) fn lengths(&mut self, exam: &Exam<'_>, levels: &[Level]) -> Vec<Level> {
        let (kv_len, takes_none) =
            (trial::shape(exam, levels).kv_len, !exam.has_findings() && exam.forms.listed.is_none());
        let lengths = std::array::from_fn(|_| match self.below(6) {
            0 if takes_none => 0,
            0..2 => self.length(kv_len),
            2 => kv_len,
            _ => 1 + self.below(kv_len),
        });
        let has_lengths = levels.iter().any(|level| matches!(level, Level::KeyLengths | Level::Packed(_)));
        has_lengths.then_some(Level::TheseLengths(lengths)).into_iter().collect()
    }

    /// Numbers that show more than random ones do, or that take another branch.
    pub(super) fn numbers(&mut self, exam: &Exam<'_>, levels: &[Level]) -> Vec<Level> {
        use Level::*;
        let has = |test: fn(&Level) -> bool| levels.iter().any(test);
        let mut numbers = if self.random.random() { self.lengths(exam, levels) } else { Vec::new() };
        numbers.extend((has(|it| matches!(it, Mask(_) | Bias(_))) && self.random.random()).then_some(Blocks));
        let cliff = Cliff(self.one_of(&[6.0, 100.0, -100.0]), self.below(8));
        let shift = if has(|it| *it == Sinks) { NegativeSinks } else { Shift(self.one_of(&[120.0, -120.0])) };
        let is_own = !exam.patient.is_latent() && !has(|it| matches!(it, Tied | Qv(_)));
        let is_wide = exam.patient.habit.fp8.is_none() && !has(|it| matches!(it, Fp8(..) | OtherFp8 | Records));
        let large = if is_own && is_wide && !exam.known.quantises_inputs { LargeValues } else { Tally };
        let choices: &[Level] = match has(|it| matches!(it, Backward(_))) {
            true => &[cliff, shift],
            false => &[cliff, cliff, shift, large, Tally, Tally],
        };
        numbers.extend(choices.get(self.below(9)));
        numbers
    }
}
