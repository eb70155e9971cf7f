//! A graph of score options or of masks, as a kernel is specialised on it.

use std::fmt;

use heedful_core::expr::{Argument, Binary, Id, Interned, MAX_TENSORS, Node, Scores, ScoresKey, Varies};
use heedful_core::{DType, Extra, Extras, Problem};
use heedful_ptx::instruction::Float;

use crate::kernels::dtypes::try_float;

/// With no more operations that differ from score to score, derivatives included, few values are live at once.
const LIGHT_OPERATIONS: usize = 16;

/// A graph, with the formats of the floats that it loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Formula {
    scores: Interned<Scores>,
    bias: Option<Float>,
    /// Whether the bias is known to be the same for all queries.
    pub bias_ignores_queries: bool,
    /// Those of its one function.
    tensors: [Option<Float>; MAX_TENSORS],
}

impl Formula {
    /// `key` has score options or masks, and not both.
    pub(crate) fn new(key: ScoresKey, dtypes: &Extras<DType>) -> Option<Self> {
        let scores = key.scores()?;
        let format = |is_read: bool, extra| dtypes.get(extra).copied().filter(|_| is_read).and_then(try_float);
        let tensors = std::array::from_fn(|nth| {
            format(key.score_mod.is_some(), Extra::ScoreTensor(nth as u8))
                .or(format(key.mask_mod.is_some(), Extra::MaskTensor(nth as u8)))
        });
        Some(Self { scores, bias: format(key.bias, Extra::Bias), bias_ignores_queries: false, tensors })
    }

    pub(crate) fn of_scores(problem: &Problem) -> Option<Self> {
        Self::new(ScoresKey { mask: false, mask_mod: None, ..ScoresKey::of(problem) }, problem.extras())
    }

    pub(crate) fn of_masks(problem: &Problem) -> Option<Self> {
        let ScoresKey { mask, mask_mod, .. } = ScoresKey::of(problem);
        Self::new(ScoresKey { mask, mask_mod, ..ScoresKey::default() }, problem.extras())
    }

    pub(crate) fn scores(self) -> &'static Scores {
        self.scores.get()
    }

    /// That of a tensor that is loaded as floats.
    pub(crate) fn format(self, tensor: Extra) -> Float {
        let given = if let Extra::ScoreTensor(nth) | Extra::MaskTensor(nth) = tensor {
            self.tensors[usize::from(nth)]
        } else {
            self.bias.filter(|_| tensor == Extra::Bias)
        };
        given.unwrap_or(Float::Single)
    }

    pub(crate) fn with_bias_of_keys(self) -> Self {
        Self { bias_ignores_queries: true, ..self }
    }

    /// Whether it loads more than a value for each query.
    pub(crate) fn loads_by_key(self) -> bool {
        let graph = &self.scores.graph;
        graph.ids().any(|id| matches!(graph.node(id), Node::Load(..)) && graph.varies(id).with(Varies::KEY))
    }

    pub(crate) fn has_bias(self) -> bool {
        self.scores.key.bias
    }

    /// How many it has. A `score_mod` that is not light counts twice.
    pub(crate) fn options(self) -> usize {
        let ScoresKey { softcap, score_mod, alibi, bias, .. } = self.scores.key;
        let mods = [score_mod.is_some(), score_mod.is_some() && !self.is_light()];
        [softcap, alibi, bias].into_iter().chain(mods).filter(|&is_set| is_set).count()
    }

    pub(crate) fn varies_with_rows(self) -> bool {
        self.scores.key.score_mod.is_some() || self.scores.offset.is_some()
    }

    /// Whether it has few operations, and at most one load along the queries or the keys, by one index. The bias may be
    /// that load.
    pub(crate) fn is_light(self) -> bool {
        let graph = &self.scores.graph;
        let moves = |id: &Id| graph.varies(*id).with(Varies::QUERY | Varies::KEY);
        let indices = |id| match graph.node(id) {
            Node::Load(_, Extra::Bias, _) => 1,
            Node::Load(_, _, indices) => indices.into_iter().filter(moves).count(),
            Node::Input(_)
            | Node::Constant(..)
            | Node::Argument(..)
            | Node::Unary(..)
            | Node::Binary(..)
            | Node::Compare(..)
            | Node::Select(..) => 0,
        };
        graph.ids().filter(moves).count() <= LIGHT_OPERATIONS && graph.ids().map(indices).sum::<usize>() <= 1
    }

    /// Whether the last operation multiplies by the soft cap. The exponential then does that, as it does the scale of
    /// plain scores.
    pub(crate) fn ends_with_cap(self) -> bool {
        self.scores.key == ScoresKey { softcap: true, ..ScoresKey::default() }
    }

    /// The nodes of S, less what the exponential does, and of its slope.
    pub(crate) fn results(self) -> (Id, Option<Id>) {
        let Scores { graph, score, slope, .. } = self.scores();
        // In the slope, the cap and its reciprocal cancel.
        let uncapped = |mut id| {
            while let Node::Binary(Binary::Mul, rest, factor) = graph.node(id)
                && let Node::Argument(_, Argument::Softcap | Argument::OverSoftcap) = graph.node(factor)
            {
                id = rest;
            }
            id
        };
        if self.ends_with_cap() { (uncapped(*score), slope.map(uncapped)) } else { (*score, *slope) }
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ScoresKey { softcap, score_mod, alibi, bias: _, mask, mask_mod } = self.scores.key;
        let flags = [(softcap, "softcap"), (alibi, "alibi"), (mask, "mask")];
        flags.iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, name)| write!(f, "_{name}"))?;
        self.bias.map_or(Ok(()), |dtype| write!(f, "_{dtype}bias"))?;
        f.write_str(if self.bias_ignores_queries { "_of_keys" } else { "" })?;
        score_mod.map_or(Ok(()), |function| write!(f, "_score{:08x}", function.fingerprint() as u32))?;
        mask_mod.map_or(Ok(()), |function| write!(f, "_mask{:08x}", function.fingerprint() as u32))?;
        self.tensors.iter().flatten().try_for_each(|dtype| write!(f, "_{dtype}"))
    }
}
