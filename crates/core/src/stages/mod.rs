//! Attention unfused: one plain operation after another, each stored whole and checked on its own inputs.
//!
//! Every tensor here is a stack of matrices, `[batch, heads, rows, columns]`.

mod operation;
mod reference;

use std::fmt;

pub use self::operation::{Kernels, Operation};
pub use self::reference::Reference;
use crate::check::Tally;
use crate::{Attention, DType, Error, Extreme, Layout, Problem, Progress, Result, Search, View, try_filled};

/// One step of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// `k_t = kᵀ`.
    Transpose,
    /// `scores = q · k_t`.
    GemmQk,
    /// `scaled = scale · scores`.
    Scale,
    /// `weights = softmax(scaled)` over the visible keys, and zero at the others.
    Softmax,
    /// `out = weights · v`.
    GemmPv,
    /// The key that each query weighs most.
    Argmax,
    /// The key that each query weighs least.
    Argmin,
}

impl Stage {
    /// In the order in which they run.
    pub const ALL: [Self; 7] =
        [Self::Transpose, Self::GemmQk, Self::Scale, Self::Softmax, Self::GemmPv, Self::Argmax, Self::Argmin];

    /// The name of its result.
    pub fn tensor(self) -> &'static str {
        ["k_t", "scores", "scaled", "weights", "out", "argmax", "argmin"][self as usize]
    }

    /// The shape of its result. Indices are one column.
    pub fn shape(self, problem: &Problem) -> [usize; 4] {
        let for_each_query = |columns| [problem.batch(), problem.heads(), problem.q_len(), columns];
        match self {
            Self::Transpose => [problem.batch(), problem.kv_heads(), problem.head_dim(), problem.kv_len()],
            Self::GemmQk | Self::Scale | Self::Softmax => for_each_query(problem.kv_len()),
            Self::GemmPv => for_each_query(problem.v_head_dim()),
            Self::Argmax | Self::Argmin => for_each_query(1),
        }
    }

    /// The size of its result.
    pub fn bytes(self, problem: &Problem) -> u128 {
        let element = if matches!(self, Self::Argmax | Self::Argmin) { size_of::<i64>() } else { size_of::<f32>() };
        self.shape(problem).into_iter().fold(element as u128, |bytes, size| bytes * size as u128)
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["transpose", "gemm-qk", "scale", "softmax", "gemm-pv", "argmax", "argmin"][*self as usize])
    }
}

/// How a stage went.
#[derive(Clone, Debug)]
pub enum Verdict {
    /// It ran, and was compared with the reference. A comparison's `query` is a row, and its `channel` a column.
    Compared(Tally),
    /// The device refused it, or failed.
    Failed(Error),
    /// There are no keys, so no index can be given.
    NoKeys,
}

impl Verdict {
    /// Whether it ran and gave a wrong result.
    pub fn is_wrong(&self) -> bool {
        matches!(self, Self::Compared(tally) if tally.failed > 0)
    }

    /// Whether the stage's result is the reference's, because the device gave a wrong one or none.
    pub fn is_replaced(&self) -> bool {
        self.is_wrong() || matches!(self, Self::Failed(_))
    }
}

/// A stage's dense result.
#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    /// Numbers, in f32 whatever the inputs' dtype.
    Floats(Vec<f32>),
    /// Positions of keys.
    Indices(Vec<i64>),
}

/// A stage that has run.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// Which.
    pub stage: Stage,
    /// What the device made of it.
    pub verdict: Verdict,
    /// A result that is right: the device's, or else the reference's. So a fault neither spreads nor hides another.
    pub values: Option<Values>,
}

/// The stages of one call, as far as they have run.
#[derive(Debug)]
pub struct Stages<'a> {
    attention: Attention<View<'a>>,
    outcomes: Vec<Outcome>,
}

impl<'a> Stages<'a> {
    /// Runs nothing yet.
    pub fn new(attention: &Attention<View<'a>>) -> Self {
        Self { attention: *attention, outcomes: Vec::new() }
    }

    /// Runs and checks the next stage, if one is left. A device's error is an outcome; ours alone are errors.
    pub fn advance(&mut self, kernels: &dyn Kernels, progress: Progress<'_>) -> Result<Option<&Outcome>> {
        let Some(&stage) = Stage::ALL.get(self.outcomes.len()) else { return Ok(None) };
        let problem = *self.attention.problem();
        if !problem.is_plain() {
            let reason = "it takes a scale, a causal mask and a window, and no other option".into();
            return Err(crate::Error::Unsupported { device: "unfused attention".into(), reason });
        }
        let [q, k, v] = [self.attention.q(), self.attention.k(), self.attention.v()].map(|input| input.transposed());
        let compute = |operation| compute(stage, &operation, kernels, progress);
        let search = |extreme| search(stage, self.result(Stage::Softmax)?, extreme, kernels);
        let outcome = match stage {
            Stage::Transpose => compute(Operation::Transpose(k)),
            Stage::GemmQk => compute(Operation::Gemm(q, self.result(Stage::Transpose)?)),
            Stage::Scale => compute(Operation::Scale(self.result(Stage::GemmQk)?, problem.scale())),
            Stage::Softmax => compute(Operation::Softmax(self.result(Stage::Scale)?, problem)),
            Stage::GemmPv => compute(Operation::Gemm(self.result(Stage::Softmax)?, v)),
            Stage::Argmax => search(Extreme::Largest),
            Stage::Argmin => search(Extreme::Smallest),
        }?;
        self.outcomes.push(outcome);
        Ok(self.outcomes.last())
    }

    /// The stages that have run, in order.
    pub fn outcomes(&self) -> &[Outcome] {
        &self.outcomes
    }

    /// The numbers that `stage` gave.
    ///
    /// # Panics
    /// If it has not run, or gives indices.
    pub fn result(&self, stage: Stage) -> Result<View<'_>> {
        let Some(Values::Floats(values)) = &self.outcomes[stage as usize].values else {
            panic!("{stage} gives no numbers")
        };
        View::new(values, stage.shape(self.attention.problem()))
    }
}

fn compute(
    stage: Stage,
    operation: &Operation<View<'_>>,
    kernels: &dyn Kernels,
    progress: Progress<'_>,
) -> Result<Outcome> {
    // NaN shows an element that the device leaves unwritten.
    let mut values = try_filled(stage.tensor(), f32::NAN, Layout::contiguous(DType::F32, operation.shape())?.len())?;
    let verdict = match kernels.compute(operation, &mut values) {
        Ok(()) => Verdict::Compared(reference::compare(operation, &mut values, progress)?),
        Err(error) => Verdict::Failed(error),
    };
    if verdict.is_replaced() {
        Reference.compute(operation, &mut values)?;
    }
    Ok(Outcome { stage, verdict, values: Some(Values::Floats(values)) })
}

fn search(stage: Stage, weights: View<'_>, extreme: Extreme, kernels: &dyn Kernels) -> Result<Outcome> {
    let search = match Search::new(weights, 3, extreme) {
        Err(Error::EmptyAxis { .. }) => return Ok(Outcome { stage, verdict: Verdict::NoKeys, values: None }),
        search => search?,
    };
    let unwritten = || try_filled(stage.tensor(), -1, search.count());
    let (mut given, mut expected) = (unwritten()?, unwritten()?);
    Reference.search(&search, &mut expected)?;
    let verdict = match kernels.search(&search, &mut given) {
        Ok(()) => Verdict::Compared(reference::compare_indices(search.lines().shape(), &given, &expected)),
        Err(error) => Verdict::Failed(error),
    };
    Ok(Outcome { stage, verdict, values: Some(Values::Indices(expected)) })
}
