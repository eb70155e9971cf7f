//! The outputs of a call, for tests that know more about them than the reference says.

use itertools::iproduct;

use super::memory::Values;
use super::sequences::Geometry;
use super::{Role, Verdict};

pub(crate) struct Outcome {
    call: String,
    geometry: Geometry,
    outputs: Vec<(Role, Values)>,
}

impl Outcome {
    pub(super) fn new(call: String, geometry: Geometry, outputs: Vec<(Role, Values)>) -> Self {
        Self { call, geometry, outputs }
    }

    pub(crate) fn get(&self, role: Role, [batch, position, head, channel]: [usize; 4]) -> f32 {
        self.tensor(role).row([batch, position, head])[channel]
    }

    /// The output at `[batch, query, head]`.
    pub(crate) fn row(&self, at: [usize; 3]) -> &[f32] {
        self.tensor(Role::Out).row(at)
    }

    /// The log-sum-exp of the output at `[batch, query, head]`.
    pub(crate) fn lse(&self, [batch, query, head]: [usize; 3]) -> f32 {
        let [_, q_len, heads, _] = self.tensor(Role::Out).shape;
        self.get(Role::Lse, [0, 0, 0, (batch * heads + head) * q_len + query])
    }

    /// Fails at the first `[batch, query, head]` of which `holds` is false.
    pub(crate) fn each_row(&self, claim: &str, holds: impl Fn([usize; 3]) -> bool) -> Verdict {
        let Some(at) = self.tensor(Role::Out).rows().find(|&at| !holds(at)) else { return Ok(()) };
        let start = &self.row(at)[..self.row(at).len().min(8)];
        let lse = self.has(Role::Lse).then(|| self.lse(at));
        Err(format!("expected {claim}, but row {at:?} starts {start:?} with lse {lse:?}\n  in {}", self.call).into())
    }

    /// Fails at the first element of which `holds` is false.
    pub(crate) fn each(&self, role: Role, claim: &str, holds: impl Fn([usize; 4], f32) -> bool) -> Verdict {
        let Some((index, value)) = self.tensor(role).elements().find(|&(index, value)| !holds(index, value)) else {
            return Ok(());
        };
        Err(format!("expected {claim}, but {role:?}{index:?} is {value:?}\n  in {}", self.call).into())
    }

    /// Compares the output with a closed form.
    pub(crate) fn expect(&self, expected: impl Fn([usize; 4]) -> f32) -> Verdict {
        self.expect_of(Role::Out, expected)
    }

    /// A closed form catches a convention that a device and the reference both have wrong. The slack is that of bf16,
    /// since precision is for the reference to judge.
    pub(crate) fn expect_of(&self, role: Role, expected: impl Fn([usize; 4]) -> f32) -> Verdict {
        let close = |given: f32, expected: f32| (given - expected).abs() <= expected.abs() / 100.0 + 1e-4;
        self.each(role, "the closed form", |index, given| close(given, expected(index)))
    }

    pub(crate) fn same_row(&self, other: &Self, at: [usize; 3]) -> bool {
        bits(self.row(at)) == bits(other.row(at))
            && (!self.has(Role::Lse) || self.lse(at).to_bits() == other.lse(at).to_bits())
    }

    pub(crate) fn same_bits(&self, earlier: &Self) -> Verdict {
        self.outputs.iter().try_for_each(|&(role, _)| {
            self.each(role, "the bits of an earlier call", |at, value| {
                value.to_bits() == earlier.get(role, at).to_bits()
            })
        })
    }

    /// One of our sequences has the bits of one of `other`'s, in its output and log-sum-exp or in dq, dk and dv.
    pub(crate) fn same_sequence(&self, ours: usize, other: &Self, theirs: usize) -> Verdict {
        self.same_tokens(ours, other, [theirs, 0])
    }

    fn same_tokens(&self, ours: usize, other: &Self, [theirs, first]: [usize; 2]) -> Verdict {
        for (role, values) in self.outputs.iter().filter(|(role, _)| role.holds_tokens()) {
            for (position, head) in iproduct!(0..self.geometry.length(*role, ours), 0..values.shape[2]) {
                let [given, expected] =
                    [(self, ours, position), (other, theirs, first + position)].map(|(outcome, sequence, position)| {
                        let [batch, row] =
                            outcome.geometry.locate(*role, sequence, position).expect("outputs have no pages");
                        let lse = outcome.has(Role::Lse).then(|| outcome.lse([batch, row, head]).to_bits());
                        (bits(outcome.tensor(*role).row([batch, row, head])), lse)
                    });
                if given != expected {
                    let place = format!("{role:?} at position {position}, head {head} of sequence {ours}");
                    let (call, other) = (&self.call, &other.call);
                    return Err(format!("{place} in {call}\n  differs from sequence {theirs} in {other}").into());
                }
            }
        }
        Ok(())
    }

    /// The queries of one of our sequences have the output and the log-sum-exp of those of `whole` from `first` on.
    pub(crate) fn same_queries(&self, ours: usize, whole: &Self, first: usize) -> Verdict {
        self.same_tokens(ours, whole, [0, first])
    }

    fn has(&self, role: Role) -> bool {
        self.outputs.iter().any(|output| output.0 == role)
    }

    fn tensor(&self, role: Role) -> &Values {
        &self.outputs.iter().find(|output| output.0 == role).expect("the call wrote no such tensor").1
    }
}

fn bits(values: &[f32]) -> &[u32] {
    bytemuck::cast_slice(values)
}
