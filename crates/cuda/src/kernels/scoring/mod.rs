//! The score options, which make S from `Q·Kᵀ`: the scale, the soft cap, a `score_mod`, ALiBi and the bias.
//!
//! They are one [graph](heedful_core::expr::Scores), and nothing here knows one option from another. A [`Lowering`]
//! prints its nodes for a block of scores whose rows may be queries or keys. Every kernel, of every chip and in both
//! passes, reaches it through [`Scoring`]. Masks are graphs too, which [`visibility`](super::visibility) lowers to bits.

pub(crate) mod bias;
mod bindings;
mod coords;
mod dropout;
mod formula;
mod gradients;
mod lowering;
mod operations;
mod tanh;

use std::f64::consts::LOG2_E;

pub(crate) use bindings::Bindings;
pub(crate) use coords::{RowCoords, ScoreCoords};
pub(crate) use dropout::{Dropout, DropoutInKernel};
pub(crate) use formula::Formula;
pub(crate) use gradients::TensorGradients;
use heedful_core::expr::Id;
use heedful_core::{Attention, DeviceView, Extra, Problem, Result};
use heedful_ptx::tile::{Accumulator, Packed};
use heedful_ptx::{Argument, Arguments, Kernel, Val};
pub(crate) use lowering::Lowering;
use tanh::{Polynomial, PolynomialInKernel, Tangents};

use super::Features;
use crate::plan::PlanBuilder;

/// The factor on S that is left to the exponential, which multiplies anyway.
pub(crate) fn last_factor(problem: &Problem) -> f64 {
    match Formula::of_scores(problem) {
        Some(formula) => problem.options().softcap.filter(|_| formula.ends_with_cap()).unwrap_or(1.0),
        None => problem.scale(),
    }
}

/// A kernel's score options.
pub(crate) struct Scoring<'k> {
    bindings: Bindings<'k>,
    scale: Val<'k, f32>,
    /// See [`last_factor`].
    pub last_factor: Val<'k, f32>,
    /// For each tangent of the score.
    polynomials: Vec<(Id, PolynomialInKernel<'k>)>,
    tiled_bias: bool,
}

impl<'k> Scoring<'k> {
    /// The arguments that [`declare`](Self::declare) takes.
    pub(crate) fn plan(builder: &mut PlanBuilder<'_>, attention: &Attention<DeviceView>) -> Result<Vec<Argument>> {
        let problem = attention.problem();
        let Some(formula) = Formula::of_scores(problem) else { return Ok(Vec::new()) };
        let mut arguments = Bindings::plan(builder, formula, &problem.options(), attention.extras())?;
        let (graph, scale, last_factor) = (&formula.scores().graph, problem.scale(), last_factor(problem));
        [scale as f32, last_factor as f32].encode(&mut arguments);
        for node in tanh::nodes(graph, formula.results().0) {
            Polynomial::of(graph, node, &problem.options(), scale, last_factor * LOG2_E).encode(&mut arguments);
        }
        Ok(arguments)
    }

    pub(crate) fn declare(k: &'k Kernel, features: Features) -> Option<Self> {
        let bindings = Bindings::declare(k, "score", features.scores?);
        let [scale, last_factor] = k.argument::<[f32; 2]>("score_factor");
        let nodes = tanh::nodes(&bindings.formula.scores().graph, bindings.formula.results().0);
        let polynomials =
            nodes.map(|node| (node, k.argument::<Polynomial>(&format!("tanh_{}", node.index())))).collect();
        Some(Self { bindings, scale, last_factor, polynomials, tiled_bias: features.tiled_bias })
    }

    /// Starts a block's loads, so that they run under its product.
    pub(crate) fn start(&self, coords: ScoreCoords<'k>, columns: u32) -> Lowering<'_, 'k> {
        let mut lowering = Lowering::new(&self.bindings, coords, columns);
        lowering.start_loads([self.bindings.formula.results().0], self.tiled_bias.then_some(Extra::Bias));
        lowering
    }

    /// Turns `Q·Kᵀ` into S, but for the [`last_factor`].
    pub(crate) fn apply(&self, lowering: &mut Lowering<'_, 'k>, s: &mut Accumulator<'k>, bias: Option<Packed<'k>>) {
        let (score, _) = self.bindings.formula.results();
        self.guess(lowering, s, bias);
        lowering.print_tangents();
        s.update(|element, _| lowering.float(score, element));
    }

    /// Gives `lowering` the block's `Q·Kᵀ`. It can then print each [exponent](Lowering::exponent) with no branch, and those
    /// are right unless it [is in doubt](Lowering::is_in_doubt).
    pub(crate) fn guess(&self, lowering: &mut Lowering<'_, 'k>, s: &Accumulator<'k>, bias: Option<Packed<'k>>) {
        let (k, graph) = (self.scale.kernel(), lowering.graph);
        let tangents = self.polynomials.iter().map(|&(node, polynomial)| Tangents::new(k, graph, node, polynomial));
        lowering.set_products((s, self.scale), bias, tangents.collect());
    }

    pub(crate) fn has_slope(&self) -> bool {
        self.bindings.formula.scores().slope.is_some()
    }

    /// P times the slope of S by the scaled product, unless that is 1. The slope of a hidden score may be anything.
    pub(crate) fn sloped(&self, lowering: &mut Lowering<'_, 'k>, p: &Accumulator<'k>) -> Option<Accumulator<'k>> {
        let (formula, mut sloped) = (self.bindings.formula, p.snapshot());
        let (slope, is_finite) = (formula.results().1?, formula.scores().key.score_mod.is_none());
        sloped.update(|element, p| {
            let product = p * lowering.float(slope, element);
            if is_finite { product } else { p.eq(0.0).select(0.0, product) }
        });
        Some(sloped)
    }
}
