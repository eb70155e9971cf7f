//! Which probes there is time for.
//!
//! A probe's cost is foreseen from the calls so far: the emulator's time goes by the tiles of scores, and a call of a
//! new variant may have to be compiled first. Each check has a [`Ration`] of the time that is left, and leaves out the
//! probes that do not fit in it.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use itertools::Itertools;

use crate::AttentionCall;

/// Of the whole, for shrinking reproducers.
const RESERVE: f64 = 0.08;
/// Of the whole: what a check may take beyond its share once it has seen a wrong result.
const PURSUIT: f64 = 0.08;
/// A check makes so many probes beyond its share, which is enough for a control and what it controls.
const FEWEST_PROBES: usize = 4;
/// Of the whole: what emulating one of those may take.
const MOST_FOR_ONE: f64 = 0.04;
/// Of the whole. A probe that costs more has only the first half of its check's share, so that it cannot keep out many
/// cheap ones.
const CHEAP: f64 = 0.002;
/// A kernel takes as long over a part of a tile as over all of it.
const TILE: usize = 64;

/// The time that one check may take.
#[derive(Clone, Copy)]
pub(crate) enum Ration {
    /// This part of what is left for checks.
    Part(f64),
    /// All that is left for checks.
    Rest,
    /// As long as it takes, even beyond the budget.
    Any,
}

/// How many probes a check made, and had no time for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Probes {
    pub made: usize,
    pub left_out: usize,
}

/// Times are in seconds from the start.
pub(crate) struct Budget {
    start: Instant,
    total: f64,
    current: Share,
    /// The time that launches have taken, over their work.
    rate: Ratio,
    /// What calls have taken beside their launches: those of a known variant, and those of a new one.
    overheads: [Ratio; 2],
    variants: HashSet<String>,
}

#[derive(Default)]
struct Share {
    start: f64,
    length: f64,
    /// When it must end, whatever it has seen.
    limit: f64,
    probes: Probes,
    is_in_pursuit: bool,
    has_lost_the_trail: bool,
}

#[derive(Default)]
struct Ratio(f64, f64);

impl Ratio {
    fn add(&mut self, above: f64, below: f64) {
        *self = Self(self.0 + above, self.1 + below);
    }

    fn value(&self) -> f64 {
        self.0 / self.1.max(1.0)
    }
}

impl Budget {
    pub(crate) fn new(total: Duration) -> Self {
        let (total, (rate, overheads, variants)) = (total.as_secs_f64(), Default::default());
        let current = Share { length: total, limit: total, ..Share::default() };
        Self { start: Instant::now(), total, current, rate, overheads, variants }
    }

    fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    /// Those that are spent and all, unless there is no limit.
    pub(crate) fn milliseconds(&self) -> Option<(usize, usize)> {
        let is_limited = self.total < Duration::MAX.as_secs_f64();
        is_limited.then(|| ((1e3 * self.now().min(self.total)) as usize, (1e3 * self.total) as usize))
    }

    /// Starts a check.
    pub(crate) fn begin(&mut self, ration: Ration) {
        let (start, end) = (self.now(), self.total * (1.0 - RESERVE));
        let (length, limit) = match ration {
            Ration::Part(part) => (part * (end - start), end),
            Ration::Rest => (f64::INFINITY, end),
            Ration::Any => (f64::INFINITY, f64::INFINITY),
        };
        self.current = Share { start, length, limit, ..Share::default() };
    }

    /// Starts the work that follows the checks.
    pub(crate) fn begin_conclusion(&mut self) {
        let start = self.now();
        let length = (self.total - start).min(2.0 * RESERVE * self.total);
        self.current = Share { start, length, limit: start + length, ..Share::default() };
    }

    /// Whether there is time for `call`.
    pub(crate) fn admits(&mut self, call: &AttentionCall) -> bool {
        let (share, emulating) = (&self.current, self.rate.value() * work(call));
        let cost = emulating + self.overheads[usize::from(!self.variants.contains(&variant(call)))].value();
        let allowed = match () {
            _ if share.is_in_pursuit => share.length + PURSUIT * self.total,
            _ if share.probes.made < FEWEST_PROBES && emulating <= MOST_FOR_ONE * self.total => f64::INFINITY,
            _ if cost <= CHEAP * self.total => share.length,
            _ => share.length / 2.0,
        };
        let fits = self.now() + cost <= (share.start + allowed).min(share.limit);
        self.current.probes.left_out += usize::from(!fits);
        self.current.has_lost_the_trail |= !fits && self.current.is_in_pursuit;
        fits
    }

    /// Learns from a call that took `elapsed`, and `emulating` of that in launches.
    pub(crate) fn spend(&mut self, call: &AttentionCall, elapsed: Duration, emulating: Duration) {
        // A refusal is quick, and says nothing of what a result costs.
        if !emulating.is_zero() {
            let is_new = self.variants.insert(variant(call));
            // The first call of all also sets its libraries up.
            if self.variants.len() > 1 || !is_new {
                self.overheads[usize::from(is_new)].add(elapsed.saturating_sub(emulating).as_secs_f64(), 1.0);
            }
            self.rate.add(emulating.as_secs_f64(), work(call));
            self.current.probes.made += 1;
        }
    }

    /// Gives the current check more time, since it has seen a wrong result.
    pub(crate) fn pursue(&mut self) {
        self.current.is_in_pursuit = true;
    }

    /// Those of the current check.
    pub(crate) fn probes(&self) -> Probes {
        self.current.probes
    }

    /// Whether time ran out while the current check was tracing a wrong result.
    pub(crate) fn has_lost_the_trail(&self) -> bool {
        self.current.has_lost_the_trail
    }
}

fn work(call: &AttentionCall) -> f64 {
    let shape = call.shape();
    let padded = shape.lengths(shape.q_len.next_multiple_of(TILE), shape.kv_len.max(1).next_multiple_of(TILE));
    // The backward pass has five products to the forward pass's two.
    padded.work() as f64 * if call.dout.is_some() { 3.5 } else { 1.0 }
}

/// What kernels tend to be compiled for. Triton tells apart the numbers that are 1, and the multiples of 16.
fn variant(call: &AttentionCall) -> String {
    let shape = call.shape();
    let classes = [shape.q_len, shape.kv_len, shape.heads].map(|size| (size == 1, size.is_multiple_of(16)));
    let features = call.needs().collect_vec();
    format!("{:?}", (call.dtype, shape.widths(), shape.group_size(), classes, features, call.memory.arrangements))
}

#[cfg(test)]
mod tests {
    use heedful_core::{DType, Options};

    use super::*;
    use crate::Tensor;

    fn call(length: usize, head_dim: usize) -> AttentionCall {
        AttentionCall::new(DType::F16, [(); 3].map(|()| Tensor::filled([1, length, 1, head_dim], 0.0)), Options::new())
    }

    #[test]
    fn long_probes_and_new_variants_are_left_out_before_cheap_ones() {
        let (mut budget, seconds) = (Budget::new(Duration::from_secs(100_000)), Duration::from_secs);
        budget.begin(Ration::Part(0.01));
        for (head_dim, elapsed) in [(64, 5000), (32, 1000), (64, 11), (64, 11)] {
            assert!(budget.admits(&call(64, 64)));
            budget.spend(&call(64, head_dim), seconds(elapsed), seconds(10));
        }
        assert_eq!(
            [call(128, 64), call(1024, 64), call(64, 128)].map(|call| budget.admits(&call)),
            [true, false, false]
        );
        budget.pursue();
        assert!(budget.admits(&call(1024, 64)) && !budget.admits(&call(4096, 64)));
        let Probes { made, left_out } = budget.probes();
        assert_eq!((made, left_out, budget.has_lost_the_trail()), (4, 3, true));
    }
}
