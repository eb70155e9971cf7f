//! All that a call does between `scale · q·k` and the softmax, as one graph. Each score option is written here.

use std::collections::HashMap;
use std::sync::{LazyLock, PoisonError, RwLock};

use super::derivative::derivative;
use super::interned::Pool;
use super::{Argument, Builder, Expr, Function, Graph, Id, Input, Interned, Node, Type, Value};
use crate::{Extra, MaskMod, Options, Problem, ScoreMod};

/// Which options a call has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "they are named as the options are")]
pub struct ScoresKey {
    pub softcap: bool,
    pub score_mod: Option<Interned<Function>>,
    pub alibi: bool,
    pub bias: bool,
    pub mask: bool,
    pub mask_mod: Option<Interned<Function>>,
}

/// The graph of a call's options. S is `transformed + offset` where `mask` and `mask_mod` hold, and −∞ elsewhere.
///
/// A score of −∞ is hidden too. It adds nothing to any gradient, whatever its derivatives are.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Scores {
    /// What it was made from.
    pub key: ScoresKey,
    /// The nodes that the other fields name.
    pub graph: Graph,
    /// After the soft cap and the `score_mod`.
    pub transformed: Id,
    /// ALiBi and the bias.
    pub offset: Option<Id>,
    /// The sum of those two.
    pub score: Id,
    /// The boolean mask.
    pub mask: Option<Id>,
    /// The `mask_mod`. A block mask's full blocks do not ask it.
    pub mask_mod: Option<Id>,
    /// The derivative of `score` by [`Input::Score`], unless it is 1.
    pub slope: Option<Id>,
    /// Those by the loads from the bias and from score tensors, unless they are 0.
    pub partials: Vec<Partial>,
}

/// `dS · slope` is added to the gradient of the element that `load` reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "see above")]
pub struct Partial {
    pub tensor: Extra,
    pub load: Id,
    pub indices: [Id; 4],
    pub slope: Id,
}

impl ScoresKey {
    /// That of a call.
    pub fn of(problem: &Problem) -> Self {
        let options = problem.options();
        Self {
            softcap: options.softcap.is_some(),
            alibi: problem.has(Extra::AlibiSlopes),
            bias: problem.has(Extra::Bias),
            mask: problem.has(Extra::Mask),
            ..Self::of_mods(options.score_mod, options.mask_mod)
        }
    }

    /// With no other option.
    pub fn of_mods(score_mod: Option<ScoreMod>, mask_mod: Option<MaskMod>) -> Self {
        let (score_mod, mask_mod) = (score_mod.map(|it| it.0.function), mask_mod.map(|it| it.0.function));
        Self { score_mod, mask_mod, ..Self::default() }
    }

    /// Its graph, or `None` if S is the scaled product.
    pub fn scores(self) -> Option<Interned<Scores>> {
        static POOL: Pool<Scores> = Pool::new();
        static MADE: LazyLock<RwLock<HashMap<ScoresKey, Interned<Scores>>>> = LazyLock::new(RwLock::default);
        if self == Self::default() {
            return None;
        }
        let made = MADE.read().unwrap_or_else(PoisonError::into_inner).get(&self).copied();
        made.or_else(|| {
            let scores = POOL.intern(self.write());
            MADE.write().unwrap_or_else(PoisonError::into_inner).insert(self, scores);
            Some(scores)
        })
    }

    fn write(self) -> Scores {
        let f = Builder::default();
        let product = f.input::<f32>(Input::Score);
        let capped = if self.softcap { softcap(&f, product) } else { product };
        let transformed = self.score_mod.map_or(capped, |function| inline(&f, &function, Some(capped.id)));
        let terms = [self.alibi.then(|| alibi(&f)), self.bias.then(|| per_score(&f, Extra::Bias))];
        let offset = terms.into_iter().flatten().reduce(|first, second| first + second);
        let score = offset.map_or(transformed, |offset| transformed + offset);
        let mask = self.mask.then(|| per_score::<bool>(&f, Extra::Mask).id);
        let mask_mod = self.mask_mod.map(|function| inline::<bool>(&f, &function, None).id);

        let slope = derivative(score, product.id).unwrap_or_else(|| f.constant(0.0)).id;
        let slope = Some(slope).filter(|&slope| slope != f.constant(1.0).id);
        let graph = f.draft.borrow().graph.clone();
        let partials = graph.needed([score.id]).into_iter().filter_map(|load| {
            let Node::Load(Type::Float, tensor @ (Extra::Bias | Extra::ScoreTensor(_)), indices) = graph.node(load)
            else {
                return None;
            };
            Some(Partial { tensor, load, indices, slope: derivative(score, load)?.id })
        });
        let (partials, offset) = (partials.collect(), offset.map(|offset| offset.id));
        let (transformed, score) = (transformed.id, score.id);
        Scores { key: self, graph: f.draft.take().graph, transformed, offset, score, mask, mask_mod, slope, partials }
    }
}

impl Argument {
    /// The bits of its value in a call.
    pub fn bits(self, options: &Options) -> u32 {
        let cap = options.softcap.unwrap_or(1.0);
        match self {
            Self::Softcap => (cap as f32).to_bits(),
            Self::OverSoftcap => (cap.recip() as f32).to_bits(),
            Self::OfScoreMod(nth) => options.score_mod.map_or(0, |it| it.0.arguments[usize::from(nth)]),
            Self::OfMaskMod(nth) => options.mask_mod.map_or(0, |it| it.0.arguments[usize::from(nth)]),
        }
    }
}

fn softcap<'f>(f: &'f Builder, score: Expr<'f, f32>) -> Expr<'f, f32> {
    let [cap, over_cap] =
        [Argument::Softcap, Argument::OverSoftcap].map(|it| f.push::<f32>(Node::Argument(Type::Float, it)));
    (score * over_cap).tanh() * cap
}

fn alibi(f: &Builder) -> Expr<'_, f32> {
    let (at, zero) = (f.indices(), f.constant(0).id);
    let slope = f.push::<f32>(Node::Load(Type::Float, Extra::AlibiSlopes, [zero, zero, at.batch.id, at.head.id]));
    (f.input::<i32>(Input::Position) - at.key).to_f32().abs() * -slope
}

fn per_score<T: Value>(f: &Builder, tensor: Extra) -> Expr<'_, T> {
    let indices = [Input::Batch, Input::Head, Input::Row, Input::Slot].map(|input| f.input::<i32>(input).id);
    f.push(Node::Load(T::TYPE, tensor, indices))
}

fn inline<'f, T>(f: &'f Builder, function: &Function, score: Option<Id>) -> Expr<'f, T> {
    let id = f.draft.borrow_mut().graph.inline(&function.graph, function.result, score);
    f.expr(id)
}
