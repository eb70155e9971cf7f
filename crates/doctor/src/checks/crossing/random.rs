//! Trials whose sizes and settings are all drawn at random, for the faults that no list of cases has foreseen.

use itertools::Itertools;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::level::Level;
use super::{MOST_WORK, can_be_passed, cost, narrow, run};
use crate::exam::{Exam, Step};
use crate::memory::{Packing, Pages};

pub(in crate::checks) fn at_random(exam: &mut Exam<'_>) -> Step {
    exam.unless_spoilt()?;
    let mut draw = Draw(SeedableRng::seed_from_u64(0));
    let factors = Level::by_factor(&Level::offered(exam));
    // A call costs far more on an emulator, and at MLA's widths.
    let trials = match (&exam.budget, exam.base.head_dim) {
        (Some(_), _) => 20,
        (_, 512..) => 64,
        _ => 560,
    };
    for trial in 0..trials {
        let sizes = draw.sizes(exam, &factors, if trial % 8 == 0 { MOST_WORK } else { MOST_WORK / 8 });
        let mut options = draw.options(exam, &factors, &sizes);
        // The second call differs in little, which shows a plan that is kept from the first.
        for _ in 0..1 + usize::from(trial % 4 == 1) {
            draw.try_with(exam, &sizes, &options)?;
            let redrawn = draw.options(exam, &factors, &sizes).choose(&mut draw.0).copied();
            options.retain(|option| redrawn.is_none_or(|other| other.factor() != option.factor()));
            options.extend(redrawn);
        }
    }
    Ok(())
}

struct Draw(Xoshiro256PlusPlus);

impl Draw {
    /// With as many of the `options` as the kernel takes together.
    fn try_with(&mut self, exam: &mut Exam<'_>, sizes: &[Level], options: &[Level]) -> Step {
        let mut levels = sizes.to_vec();
        for &option in options {
            if can_be_passed(exam, &[&levels[sizes.len()..], &[option]].concat()) {
                levels.push(option);
            }
        }
        levels.extend(self.numbers(exam, &levels));
        while !run(exam, &levels)? && levels.len() > sizes.len() {
            levels.remove(self.0.random_range(sizes.len()..levels.len()));
        }
        Ok(())
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).expect("there is a choice")
    }

    /// Each doubling is as likely as the next, and half of the draws lie on the edge of a tile or beside it.
    fn length(&mut self, most: usize) -> usize {
        let length = (most as f64 + 1.0).powf(self.0.random()) as usize;
        let tile = self.one_of(&[8, 16, 32, 64, 128, 256]).min(length.next_power_of_two());
        let near_an_edge = length.next_multiple_of(tile) + self.one_of(&[0, 1, 1, 2]) - 1;
        self.one_of(&[length, near_an_edge]).max(1)
    }

    /// Two sizes stay as they are drawn, and the others shrink until the call is cheap. So any two are large together.
    fn sizes(&mut self, exam: &Exam<'_>, factors: &[Vec<Level>], most_work: usize) -> Vec<Level> {
        let queries = [1, 1 + self.length(15), self.length(140), self.length(600), 1, 64 * self.length(70)];
        let q_len = self.one_of(&queries);
        let keys = [q_len, q_len + self.length(600), self.length(300), 32 * self.length(160), 200 + self.length(5000)];
        let groups = [self.one_of(&[1, 1, 2, 4]), self.length(16), self.one_of(&[1, 8, 20, 24, 32, 48, 64, 71, 128])];
        let (batch, kv_heads) =
            (self.one_of(&[1, 1, 2, 2, 2, 3, 3, 3, 4, 5, 9, 17, 35, 270]), self.one_of(&[1, 1, 1, 2, 2, 3, 8]));
        let mut sizes = [q_len, self.one_of(&keys), batch, kv_heads, self.one_of(&groups)];

        // Each width may have to be compiled with each set of options, so most trials keep to a few.
        let crossed = factors.iter().flatten().copied().filter(|it| matches!(it, Level::Widths(_) | Level::Qv(_)));
        let widths = match self.0.random_range(0..6) {
            0 => exam.tally.widths.iter().copied().map(Level::Widths).collect_vec(),
            1 | 2 => crossed.collect(),
            _ => narrow(exam).into_iter().collect(),
        };
        let widths = widths.choose(&mut self.0).copied();
        let levels = |[q_len, kv_len, batch, kv_heads, group]: [usize; 5]| {
            let shape = exam.fit(exam.base.lengths(q_len, kv_len).stacked([batch, kv_heads * group, kv_heads]));
            let stack = Level::Stack([shape.batch, shape.heads, shape.kv_heads]);
            [Level::Lengths([shape.q_len, shape.kv_len]), stack].into_iter().chain(widths).collect_vec()
        };
        let mut axes = [0, 1, 2, 3, 4];
        axes.shuffle(&mut self.0);
        // Most faults that take several of a thing show with two.
        let least = [2, 20, 2, 1, 1];
        for (axes, most_work) in [(&axes[2..], most_work), (&axes[..], 3 * most_work)] {
            while cost(exam, &levels(sizes)) > most_work {
                let open = axes.iter().filter(|&&axis| sizes[axis] > least[axis]);
                let Some(&axis) = open.max_by_key(|&&axis| sizes[axis] / least[axis]) else { break };
                sizes[axis] = (sizes[axis] / 2 + sizes[axis] % 2).max(least[axis]);
            }
        }
        levels(sizes)
    }

    fn options(&mut self, exam: &Exam<'_>, factors: &[Vec<Level>], sizes: &[Level]) -> Vec<Level> {
        use Level::*;
        let kv_len = super::trial::shape(exam, sizes).kv_len;
        let mut options = Vec::new();
        for levels in factors.iter().filter(|levels| !levels[0].is_size()) {
            let odds = match levels[0] {
                Causal | Lse | KeyLengths => 0.6,
                Layout(..) | Tables(_) | Tied | Heap | Poison | OtherFp8 | OtherAnchor => 0.12,
                _ => 0.35,
            };
            if !self.0.random_bool(odds) {
                continue;
            }
            let sides = [None, Some(0), Some(self.length(kv_len + 8)), Some(self.length(kv_len + 8) - 1)];
            options.push(match self.one_of(levels) {
                Window(..) | LongWindow => match self.0.random_ratio(1, 8) {
                    true => Window(None, self.one_of(&sides[1..])),
                    false => Window(self.one_of(&sides[2..]), self.one_of(&sides)),
                },
                Mask(_) => Mask(self.0.random()),
                Bias(_) => Bias(self.0.random()),
                Cap(given) => Cap(self.one_of(&[given, 0.75, 2.5, 50.0])),
                OtherScale => self.one_of(&[OtherScale, UnitScale]),
                Pages(_) => {
                    Pages(self::Pages { size: self.one_of(&[1, 4, 16, 16, 32, 48, 64, 128, 256, 512]), shuffled: true })
                }
                Packed(Packing::Ragged) => Packed(self.one_of(&[Packing::Ragged, Packing::Mixed])),
                level => level,
            });
        }
        options
    }

    /// Numbers that show more than random ones do, or that take another branch.
    fn numbers(&mut self, exam: &Exam<'_>, levels: &[Level]) -> Vec<Level> {
        use Level::*;
        let has = |test: fn(&Level) -> bool| levels.iter().any(test);
        let mut numbers = Vec::new();
        if has(|it| matches!(it, KeyLengths | Packed(_))) && self.0.random() {
            let takes_none = !exam.has_findings() && exam.forms.listed.is_none();
            let kv_len = super::trial::shape(exam, levels).kv_len;
            numbers.push(TheseLengths(std::array::from_fn(|_| match self.0.random_range(0..6) {
                0 if takes_none => 0,
                0..2 => self.length(kv_len),
                2 => kv_len,
                _ => self.0.random_range(1..=kv_len),
            })));
        }
        numbers.extend((has(|it| matches!(it, Bias(_))) && self.0.random()).then_some(HidingBias));
        if !has(|it| matches!(it, Backward(_))) {
            let cliff = Cliff(self.one_of(&[6.0, 100.0, -100.0]), self.0.random_range(0..8));
            let shift = if has(|it| *it == Sinks) { NegativeSinks } else { Shift(self.one_of(&[120.0, -120.0])) };
            let large = (!exam.patient.is_latent() && !has(|it| matches!(it, Tied | Qv(_) | Fp8(..) | OtherFp8)))
                .then_some(LargeValues)
                .filter(|_| exam.patient.habit.fp8.is_none() && !exam.known.quantises_inputs);
            numbers.extend(self.one_of(&[
                None,
                None,
                Some(Tally),
                Some(Tally),
                Some(cliff),
                Some(cliff),
                Some(shift),
                large,
            ]));
        }
        numbers
    }
}
