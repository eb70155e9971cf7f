//! Trials whose sizes and settings are all drawn at random, for the faults that no list of cases has foreseen.
//!
//! A fault often takes three things at once, such as a bias on many queries and many keys. So each trial is the one
//! among several draws that has the most triples of traits that no trial before it had.

use std::collections::HashMap;

use itertools::Itertools;

use super::draw::Draw;
use super::level::Level;
use super::{MOST_WORK, answers, can_be_passed, run, trial};
use crate::exam::{Exam, Step};

const DRAWS_FOR_A_TRIAL: usize = 12;
/// More than any kernel's levels and sizes have.
const MOST_TRAITS: usize = 128;

pub(in crate::checks) fn at_random(exam: &mut Exam<'_>) -> Step {
    exam.unless_spoilt()?;
    // A call costs far more on an emulator, and at MLA's widths.
    let trials = match (&exam.budget, exam.base.head_dim) {
        (Some(_), _) => 20,
        (_, 512..) => 64,
        _ => 400,
    };
    let (mut draw, mut triples, mut rules) = (Draw::new(exam), Triples::new(), Rules::default());
    for index in 0..trials {
        let most_work = if index % 8 == 0 { MOST_WORK } else { MOST_WORK / 8 };
        let drawn = (0..DRAWS_FOR_A_TRIAL).map(|_| {
            let sizes = draw.sizes(exam, most_work);
            let options = draw.options(exam, &sizes);
            let levels = rules.allow(exam, sizes, options);
            let levels = [&levels[..], &draw.numbers(exam, &levels)].concat();
            (triples.of(exam, &levels), levels)
        });
        let drawn = drawn.collect_vec();
        let Some((new, levels)) = drawn.into_iter().max_by_key(|(its, _)| triples.count_new(its)) else { continue };
        triples.cover(&new);
        rules.run(exam, &mut draw, levels.clone())?;

        // A second call that differs in little shows a plan that is kept from the first.
        if index % 4 == 1 {
            let (sizes, others): (Vec<_>, Vec<_>) = levels.iter().partition(|level| level.is_size());
            let changed = [draw.options(exam, &sizes).into_iter().take(1).collect(), draw.lengths(exam, &levels)];
            let others = changed.concat().into_iter().chain(others).unique_by(|level| level.factor());
            let levels = rules.allow(exam, sizes, others.collect());
            rules.run(exam, &mut draw, levels)?;
        }
    }
    Ok(())
}

/// Which options go together, as far as that has been asked.
#[derive(Default)]
struct Rules {
    /// By what two levels are said to be, since their numbers make no difference.
    can_meet: HashMap<[String; 2], bool>,
    refused: Vec<Level>,
}

impl Rules {
    /// The `sizes`, and each option that goes with those before it.
    fn allow(&mut self, exam: &mut Exam<'_>, sizes: Vec<Level>, options: Vec<Level>) -> Vec<Level> {
        let mut allowed = Vec::<Level>::new();
        for option in options.into_iter().filter(|option| !self.refused.contains(option)) {
            let mut meets = |other: Level| {
                let pair = [other, option];
                *self.can_meet.entry(pair.map(|it| it.to_string())).or_insert_with(|| can_be_passed(exam, &pair))
            };
            if allowed.iter().all(|&other| meets(other)) {
                allowed.push(option);
            }
        }
        [sizes, allowed].concat()
    }

    /// With as many of the options as the kernel takes.
    fn run(&mut self, exam: &mut Exam<'_>, draw: &mut Draw, mut levels: Vec<Level>) -> Step {
        if run(exam, &levels)? {
            return Ok(());
        }
        let (sizes, all) = (levels.iter().filter(|level| level.is_size()).count(), levels.len());
        if exam.budget.is_none() {
            self.refused.extend(levels.extract_if(sizes.., |&mut level| !answers(exam, &[level])));
        }
        let mut is_untried = levels.len() < all;
        while !(is_untried && run(exam, &levels)?) && levels.len() > sizes {
            levels.remove(sizes + draw.below(levels.len() - sizes));
            is_untried = true;
        }
        Ok(())
    }
}

/// A trait is a range of some size, or an option in some form, or the absence of one.
struct Triples {
    traits: Vec<String>,
    is_covered: Vec<bool>,
}

impl Triples {
    fn new() -> Self {
        Self { traits: Vec::new(), is_covered: vec![false; MOST_TRAITS.pow(3)] }
    }

    /// The indices of a trial's triples.
    fn of(&mut self, exam: &Exam<'_>, levels: &[Level]) -> Vec<usize> {
        let shape = trial::shape(exam, levels);
        let ranges: [(_, _, &[usize]); 8] = [
            ("queries", shape.q_len, &[1, 8, 64, 256]),
            ("keys", shape.kv_len, &[16, 128, 512, 1024, 4096]),
            ("keys for each query", (shape.kv_len + 1).saturating_sub(shape.q_len), &[0, 1]),
            ("sequences", shape.batch, &[1, 2, 16]),
            ("KV heads", shape.kv_heads, &[1]),
            ("group", shape.group_size(), &[1, 8, 24]),
            ("head_dim", shape.head_dim, &[32, 64, 128]),
            ("unequal widths", shape.head_dim.abs_diff(shape.v_head_dim), &[0]),
        ];
        let sizes = ranges.map(|(name, size, ends)| format!("{name} {}", ends.partition_point(|&end| end < size)));
        let options = levels.iter().filter(|level| !level.is_size()).map(|level| match level {
            Level::Knob(..) => format!("{level:?}"),
            _ => level.to_string(),
        });
        let usual = [Level::Causal, Level::LongWindow, Level::Lse, Level::KeyLengths].into_iter();
        let absent = usual.filter(|it| levels.iter().all(|level| level.factor() != it.factor()));
        let traits = sizes.into_iter().chain(options).chain(absent.map(|level| format!("without {level}")));
        let indices = traits.map(|name| {
            let known = self.traits.iter().position(|other| *other == name);
            let index = known.unwrap_or(self.traits.len());
            self.traits.extend(known.is_none().then_some(name));
            index % MOST_TRAITS
        });
        let triples = indices.sorted().tuple_combinations();
        triples.map(|(a, b, c)| (a * MOST_TRAITS + b) * MOST_TRAITS + c).collect()
    }

    fn count_new(&self, triples: &[usize]) -> usize {
        triples.iter().filter(|&&triple| !self.is_covered[triple]).count()
    }

    fn cover(&mut self, triples: &[usize]) {
        triples.iter().for_each(|&triple| self.is_covered[triple] = true);
    }
}
