//! The options that a kernel is specialised on, so that it pays nothing for those that it does not use.

use std::fmt;

use heedful_core::{Attention, BlockSize, DeviceView, Extra, Gradients, Problem, Record, Tensor};

use super::scoring::{Formula, bias};
use super::strided::byte_strides;
use super::visibility::{self, Masks};

/// No tile is larger, so larger blocks need no kernels of their own.
const LARGEST_BLOCK: usize = 128;

/// With no more queries, a tile of one head's would be far from full, so a group's heads stay packed.
const FEW_QUERIES: usize = 64;

/// Which options a kernel has. Their values are arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Features {
    /// Tensors on the GPU say where the sequences lie: varlen, a paged KV cache, `kv_lengths` or `left_padding`.
    pub ragged: bool,
    /// Each query has a list of its keys.
    pub indices: bool,
    /// The keys and values are cache records.
    pub record: Option<Record>,
    /// P has dropout.
    pub dropout: bool,
    /// The soft cap, the `score_mod`, ALiBi and the bias.
    pub(crate) scores: Option<Formula>,
    /// The boolean mask, the `mask_mod` and the block mask.
    pub(crate) masks: Option<Masks>,
    /// Those of the caller's block mask, which tiles should not exceed.
    pub(crate) blocks: Option<BlockSize>,
    /// A tile's rows are queries of one head, so its scores share whatever depends on `query − key`.
    pub(crate) one_head: bool,
    /// The bias arrives by TMA.
    pub(crate) tiled_bias: bool,
    /// The bias or a score tensor gets a gradient.
    pub(crate) learns: bool,
    /// A row of the forward pass has the same bits in any call. So blocks of keys lie at fixed places, their size follows
    /// from the widths and the options alone, and no row has a say in how another is rounded.
    pub(crate) invariant: bool,
    /// The forward pass writes O in f32. Only kernels with `indices` do.
    pub(crate) unrounded: bool,
}

impl Features {
    /// Those that serve `problem`, however its tensors lie.
    pub fn of(problem: &Problem) -> Self {
        let (options, scores) = (problem.options(), Formula::of_scores(problem));
        let blocks = problem.has(Extra::BlockMask).then(|| {
            let size = options.block_size;
            BlockSize::new(size.queries().min(LARGEST_BLOCK), size.keys().min(LARGEST_BLOCK)).expect("they were valid")
        });
        let gains = problem.group_size() == 1 || options.score_mod.is_some() && fills_tiles(problem);
        Self {
            ragged: problem.has(Extra::CuSeqlensQ) || problem.has_own_key_lengths(),
            indices: problem.has(Extra::Indices),
            record: problem.record(),
            dropout: problem.dropout().is_some(),
            scores,
            masks: Masks::of(problem),
            blocks,
            one_head: scores.is_some_and(Formula::varies_with_rows) && gains,
            tiled_bias: false,
            learns: false,
            invariant: options.deterministic,
            unrounded: options.unrounded,
        }
    }

    /// Those of the fastest kernel for a call. A family may still decline the tiled bias.
    pub fn of_call(attention: &Attention<DeviceView>) -> Self {
        let general = Self::of(attention.problem());
        if general.ragged {
            return general;
        }
        let masks = general.masks.map(|masks| if visibility::packs(attention) { Masks::Packed } else { masks });
        let tiled_bias = !general.dropout
            && general.scores.is_some_and(Formula::is_light)
            && (general.one_head || fills_tiles(attention.problem()))
            && bias::suits_tma(attention);
        let ignores_queries = attention.extras().get(Extra::Bias).is_some_and(|bias| byte_strides(bias)[2] == 0);
        // With one query every bias does, and a deterministic call's tiling must not depend on that.
        let is_of_keys = ignores_queries && attention.problem().q_len() > 1 && !general.invariant;
        let scores = general.scores.map(|scores| if is_of_keys { scores.with_bias_of_keys() } else { scores });
        Self { scores, masks, tiled_bias, ..general }
    }

    /// Likewise, for the backward pass.
    pub(crate) fn of_backward(attention: &Attention<DeviceView>, gradients: &Gradients<DeviceView>) -> Self {
        let learns = gradients.of_extras().any(|(_, tensor, _)| tensor != Extra::Sinks);
        let fastest = Self::of_call(attention);
        // A bias that is expanded along the queries still has a gradient for each.
        let tells_queries_apart = gradients.bias.is_some_and(|gradient| gradient.layout().shape()[2] > 1);
        let scores = if tells_queries_apart { Formula::of_scores(attention.problem()) } else { fastest.scores };
        Self { learns, scores, ..fastest }
    }

    /// Whether scores are more than a multiple of `q·k`. If not, the scale is folded into the exponential.
    pub(crate) fn change_scores(self) -> bool {
        self.scores.is_some()
    }

    /// How many options do something to each element of S or P, and so want registers.
    pub(crate) fn score_options(self) -> usize {
        self.scores.map_or(0, Formula::options) + usize::from(self.masks.is_some()) + usize::from(self.dropout)
    }

    /// Whether its options need so few registers that they fit beside a block as wide as the plain kernel's.
    pub(crate) fn are_light(self) -> bool {
        let is_light = |scores: Formula| {
            scores.is_light() && (self.tiled_bias || scores.bias_ignores_queries || !scores.has_bias())
        };
        !self.dropout && !self.learns && self.scores.is_none_or(is_light)
    }

    /// Whether whole blocks inside the band may be hidden.
    pub(crate) fn skip_blocks(self) -> bool {
        self.masks.is_some() || self.scores.is_some_and(Formula::has_bias)
    }
}

/// Whether each head has the queries to fill tiles of its own. A deterministic call's tiles must not depend on that.
fn fills_tiles(problem: &Problem) -> bool {
    problem.q_len() > FEW_QUERIES && !problem.has(Extra::CuSeqlensQ) && !problem.options().deterministic
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            ragged,
            indices,
            record,
            dropout,
            scores,
            masks,
            blocks,
            one_head,
            tiled_bias,
            learns,
            invariant,
            unrounded,
        } = *self;
        let flags = [
            (ragged, "ragged"),
            (indices, "indices"),
            (record.is_some(), "records"),
            (dropout, "dropout"),
            (one_head, "one_head"),
            (tiled_bias, "tiled"),
            (learns, "learning"),
            (invariant, "invariant"),
            (unrounded, "unrounded"),
        ];
        flags.iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, name)| write!(f, "_{name}"))?;
        scores.map_or(Ok(()), |scores| scores.fmt(f))?;
        masks.map_or(Ok(()), |masks| masks.fmt(f))?;
        blocks.map_or(Ok(()), |size| write!(f, "_blocks{}x{}", size.queries(), size.keys()))
    }
}
