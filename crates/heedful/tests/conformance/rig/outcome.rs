//! The outputs of a call, for tests that know more about them than the reference says.

use heedful::{Tensor, View};

use super::Verdict;

pub(crate) struct Outcome {
    call: String,
    shape: [usize; 4],
    out: Vec<f32>,
    lse: Vec<f32>,
}

impl Outcome {
    pub(super) fn new(call: String, out: View<'_>, lse: &[f32]) -> Self {
        let shape = out.layout().shape();
        let mut values = Vec::with_capacity(out.layout().len());
        for_each_row(shape, |[b, i, h]| values.extend((0..shape[3]).map(|channel| out.get([b, i, h, channel]))));
        Self { call, shape, out: values, lse: lse.to_vec() }
    }

    /// The output at `[batch, query, head]`.
    pub(crate) fn row(&self, [batch, query, head]: [usize; 3]) -> &[f32] {
        let [_, q_len, heads, width] = self.shape;
        &self.out[((batch * q_len + query) * heads + head) * width..][..width]
    }

    /// The log-sum-exp of the output at `[batch, query, head]`.
    pub(crate) fn lse(&self, [batch, query, head]: [usize; 3]) -> f32 {
        let [_, q_len, heads, _] = self.shape;
        self.lse[(batch * heads + head) * q_len + query]
    }

    /// Fails at the first `[batch, query, head]` of which `holds` is false.
    pub(crate) fn each_row(&self, claim: &str, holds: impl Fn([usize; 3]) -> bool) -> Verdict {
        let mut broken = None;
        for_each_row(self.shape, |at| broken = broken.or_else(|| (!holds(at)).then_some(at)));
        let Some(at) = broken else { return Ok(()) };
        let start = &self.row(at)[..self.shape[3].min(8)];
        let lse = (!self.lse.is_empty()).then(|| self.lse(at));
        Err(format!("expected {claim}, but row {at:?} starts {start:?} with lse {lse:?}\n  in {}", self.call).into())
    }

    /// Compares with a closed form, which catches a convention that a device and the reference both have wrong. The
    /// slack is that of bf16, since precision is for the reference to judge.
    pub(crate) fn expect(&self, expected: impl Fn([usize; 4]) -> f32) -> Verdict {
        let close = |given: f32, expected: f32| (given - expected).abs() <= expected.abs() / 100.0 + 1e-4;
        self.each_row("the closed form", |at @ [batch, query, head]| {
            self.row(at).iter().enumerate().all(|(c, &given)| close(given, expected([batch, query, head, c])))
        })
    }

    pub(crate) fn same_row(&self, other: &Self, at: [usize; 3]) -> bool {
        bytemuck::cast_slice::<_, u32>(self.row(at)) == bytemuck::cast_slice::<_, u32>(other.row(at))
            && (self.lse.is_empty() || self.lse(at).to_bits() == other.lse(at).to_bits())
    }

    pub(crate) fn same_bits(&self, earlier: &Self) -> Verdict {
        self.each_row("the bits of an earlier call", |at| self.same_row(earlier, at))
    }
}

fn for_each_row([batch, q_len, heads, _]: [usize; 4], mut visit: impl FnMut([usize; 3])) {
    (0..batch * q_len * heads).for_each(|row| visit([row / heads / q_len, row / heads % q_len, row % heads]));
}
