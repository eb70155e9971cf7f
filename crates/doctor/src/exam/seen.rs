//! A kernel's answer beside the right one.

use itertools::Itertools;

use crate::expected::{Expected, Shares};
use crate::{AttentionCall, Output, Reproducer, Tensor};

/// One of a call's results.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Part {
    Out,
    Lse,
    /// That of q, k or v.
    Gradient(usize),
}

impl Part {
    /// The tensor that has its rows. Those of the LSE are the output's.
    pub(crate) fn of(self, output: &Output) -> Option<&Tensor> {
        match self {
            Self::Out | Self::Lse => Some(&output.out),
            Self::Gradient(input) => output.gradients.as_ref().map(|gradients| &gradients[input]),
        }
    }

    pub(crate) fn row_name(self) -> &'static str {
        if matches!(self, Self::Gradient(1..)) { "key" } else { "query" }
    }
}

/// One call, with known faults undone or allowed for.
#[derive(Clone)]
pub(crate) struct Seen {
    pub call: AttentionCall,
    pub output: Output,
    pub expected: Expected,
    pub shares: Shares,
    /// What really went in and came out.
    pub literal: Reproducer,
}

impl Seen {
    pub(crate) fn is_right(&self) -> bool {
        self.shares.worst() <= 1.0
    }

    /// Wrong, with a wider margin for the gradients, whose allowance is only an estimate.
    pub(crate) fn is_wrong_beyond_doubt(&self) -> bool {
        self.shares.out.max(self.shares.lse) > 1.0 || self.shares.gradients.iter().any(|&share| share > 2.0)
    }

    /// Off by over a tenth, which not even scores in bf16 explain.
    pub(crate) fn is_far_off(&self) -> bool {
        self.shares.worst() > 4.0
    }

    /// Off by over a third, which not even a log-sum-exp of a million in f32 explains.
    pub(crate) fn is_ruined(&self) -> bool {
        self.shares.worst() > 12.0
    }

    pub(crate) fn has_nan(&self) -> bool {
        self.output.out.values().iter().any(|value| !value.is_finite())
    }

    /// The first result that is wrong, in the order in which they are computed.
    pub(crate) fn culprit(&self) -> Part {
        let gradient = [2.0, 1.0].into_iter().find_map(|most| self.shares.gradients.iter().position(|&it| it > most));
        match gradient {
            _ if self.shares.out > 1.0 => Part::Out,
            _ if self.shares.lse > 1.0 => Part::Lse,
            input => input.map_or(Part::Out, Part::Gradient),
        }
    }

    /// Each element's error over what it is allowed.
    pub(crate) fn errors(&self, part: Part) -> Tensor {
        let found = match (part, self.output.lse.as_ref()) {
            (Part::Gradient(input), _) => self.expected.gradient_error_map(&self.output, input),
            (Part::Lse, Some(lse)) => Some(self.expected.lse_error_map(lse).transposed()),
            _ => None,
        };
        found.unwrap_or_else(|| self.expected.error_map(&self.output.out))
    }

    /// Each as `[batch, position, head]`, the worst first.
    pub(crate) fn wrong_rows(&self, part: Part) -> Vec<[usize; 3]> {
        let errors = self.errors(part);
        let wrong = errors.elements().filter(|&(_, share)| share > 1.0).map(|([b, l, h, _], _)| [b, l, h]).dedup();
        let worst = |row| errors.row(row).iter().copied().fold(0.0, f32::max);
        wrong.map(|row| (worst(row), row)).sorted_by(|a, b| b.0.total_cmp(&a.0)).map(|it| it.1).collect()
    }

    pub(crate) fn worst_row(&self, part: Part) -> [usize; 3] {
        self.wrong_rows(part).first().copied().unwrap_or_default()
    }

    /// The sequence and the query head that are most wrong.
    pub(super) fn worst_place(&self) -> (usize, usize) {
        let [batch, _, head] = self.worst_row(self.culprit());
        (
            batch,
            if matches!(self.culprit(), Part::Gradient(1..)) { head * self.call.shape().group_size() } else { head },
        )
    }

    /// The call and where its result is wrong, in a sentence.
    pub(crate) fn describe(&self) -> String {
        format!("For {}, {}.", self.call, self.expected.describe(&self.output))
    }
}
