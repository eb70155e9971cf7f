//! What hides scores inside the band: the boolean mask, the `mask_mod`, the block mask, and a bias of −∞.
//!
//! Each comes down to a table of [`cells`] that show some scores, hide some, or both. From those a kernel finds the
//! [`windows`] of blocks that it must visit. A block that hides nothing takes the plain step. For any other, each thread
//! gets a word of bits for each of its rows, which joins those of the [band](super::mask). The words come from
//! [`packing`] where that can be afforded, and else straight from the [`evaluator`].

mod block_mask;
mod cells;
mod evaluator;
mod packing;
pub(crate) mod summary;
mod windows;

use std::fmt;

pub use block_mask::BlockMaskKernel;
pub(crate) use cells::ScoreRegion;
use cells::{BlockMask, Cells, CellsInKernel, HIDES_SOME, PARTIAL, SHOWS_SOME};
use evaluator::{Evaluator, by_state};
use heedful_core::expr::Varies;
use heedful_core::{Attention, BlockMasking, DType, DeviceView, Extra, Extras, Layout, Problem, Result};
use heedful_ptx::tile::PerRow;
use heedful_ptx::{Argument, Arguments, Kernel, Val};
pub use packing::PackingKernel;
pub(crate) use packing::packs;
use packing::{PackedMask, PackedMaskInKernel, Packing};
pub(crate) use windows::{WINDOW, Window, WindowQueue, Windows};

use super::Features;
use super::scoring::{Bindings, Formula, ScoreCoords};
use super::sequences::Side;
use crate::plan::PlanBuilder;

/// Where a kernel gets the bits of a partial block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Masks {
    /// It asks the masks itself. With no formula there is only a block mask.
    Evaluated(Option<Formula>),
    /// An earlier kernel has asked them.
    Packed,
}

impl Masks {
    pub(crate) fn of(problem: &Problem) -> Option<Self> {
        let formula = Formula::of_masks(problem);
        (formula.is_some() || problem.has(Extra::BlockMask)).then_some(Self::Evaluated(formula))
    }
}

impl fmt::Display for Masks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Evaluated(formula) => formula.map_or(Ok(()), |formula| formula.fmt(f)),
            Self::Packed => f.write_str("_packed"),
        }
    }
}

/// How a kernel meets its blocks.
#[derive(Clone, Copy)]
pub(crate) struct Blocks {
    /// What their columns are, and how many.
    pub columns: Side,
    pub count: u32,
    /// Whether it looks for those that are hidden.
    pub are_skipped: bool,
}

enum Source<'k> {
    /// With the summary of the boolean mask, if the kernel skips blocks.
    Evaluated(Box<Evaluator<'k>>, Option<CellsInKernel<'k>>),
    Packed(PackedMaskInKernel<'k>),
}

/// A kernel's masks.
pub(crate) struct Visibility<'k> {
    blocks: Blocks,
    source: Option<Source<'k>>,
    bias: Option<CellsInKernel<'k>>,
}

/// The bits of a block, which may still be on their way.
#[derive(Clone, Copy)]
pub(crate) struct MaskBits<'k> {
    /// If not, they are all set.
    pub is_partial: Option<Val<'k, bool>>,
    words: PerRow<Val<'k, u32>>,
    states: Option<PerRow<Val<'k, u32>>>,
    shift: Option<Val<'k, i32>>,
}

impl<'k> MaskBits<'k> {
    /// A bit for each of a row's elements, by its rank, that is set if it is visible.
    pub(crate) fn word(&self, row: usize) -> Val<'k, u32> {
        let word = self.shift.map_or(self.words[row], |shift| self.words[row] >> shift);
        self.states.map_or(word, |states| by_state(states[row], word))
    }
}

impl<'k> Visibility<'k> {
    /// Adds the steps that a kernel's masks need before it, and gives the arguments that [`declare`](Self::declare)
    /// takes.
    pub(crate) fn plan(
        builder: &mut PlanBuilder<'_>,
        attention: &Attention<DeviceView>,
        features: Features,
        blocks: Blocks,
    ) -> Result<Vec<Argument>> {
        let (options, extras, mut arguments) = (attention.problem().options(), attention.extras(), Vec::new());
        match features.masks {
            Some(Masks::Evaluated(formula)) => {
                let mut block_mask = extras.get(Extra::BlockMask).copied();
                if block_mask.is_none() && blocks.are_skipped {
                    block_mask = own_block_mask(builder, attention)?;
                }
                BlockMask::new(block_mask.as_ref(), options.block_size).encode(&mut arguments);
                if let Some(formula) = formula {
                    arguments.extend(Bindings::plan(builder, formula, &options, extras)?);
                }
            }
            Some(Masks::Packed) => {
                Packing::new(blocks.columns, blocks.count).plan(builder, attention)?.encode(&mut arguments);
            }
            None => {}
        }
        for (tensor, _) in summarised(features, blocks).into_iter().filter(|&(_, is_summarised)| is_summarised) {
            summary::plan(builder, extras.get(tensor))?.encode(&mut arguments);
        }
        Ok(arguments)
    }

    pub(crate) fn declare(k: &'k Kernel, features: Features, blocks: Blocks) -> Self {
        let mut source = features.masks.map(|masks| match masks {
            Masks::Evaluated(formula) => {
                let blocks = Some(k.argument::<BlockMask>("blocks"));
                let bindings = formula.map(|formula| Bindings::declare(k, "mask", formula));
                Source::Evaluated(Box::new(Evaluator { bindings, blocks }), None)
            }
            Masks::Packed => Source::Packed(k.argument::<PackedMask>("packed")),
        });
        let [mask, bias] = summarised(features, blocks)
            .map(|(tensor, is_summarised)| is_summarised.then(|| k.argument::<Cells>(&format!("{tensor}_summary"))));
        if let Some(Source::Evaluated(_, summary)) = &mut source {
            *summary = mask;
        }
        Self { blocks, source, bias }
    }

    /// Whether the kernel takes its blocks from [`Windows`]. They then start at multiples of their width.
    pub(crate) fn skips(&self) -> bool {
        self.blocks.are_skipped && (self.source.is_some() || self.bias.is_some())
    }

    /// The state of a region, for [`Window::gather`]. Each lane may have a region of its own. A bias hides its scores
    /// by itself, and so makes no block partial.
    pub(crate) fn look(&self, region: &ScoreRegion<'k>) -> Val<'k, u32> {
        let both = |a: Val<'k, u32>, b: Val<'k, u32>| a & b & SHOWS_SOME | (a | b) & HIDES_SOME;
        let of_masks = match &self.source {
            Some(Source::Evaluated(evaluator, summary)) => {
                let blocks = evaluator.blocks.map(|blocks| blocks.look(region.corners(), evaluator.has_mask_mod()));
                blocks.into_iter().chain(summary.map(|cells| cells.look(region.corners_in_tensors()))).reduce(both)
            }
            Some(Source::Packed(packed)) => Some(packed.cells.look(region.corners())),
            None => None,
        };
        let of_bias = self.bias.map(|cells| cells.look(region.corners_in_tensors()) & SHOWS_SOME);
        of_masks.into_iter().chain(of_bias).reduce(both).expect("the kernel skips blocks")
    }

    /// A `state` in which a block is visited all the same, if it `is_forced`, and takes more than the plain step, if it
    /// `is_special`.
    pub(crate) fn amend(state: Val<'k, u32>, is_forced: bool, is_special: Val<'k, bool>) -> Val<'k, u32> {
        let state = if is_forced { (state & SHOWS_SOME).eq(0).select(PARTIAL, state) } else { state };
        state | is_special.select::<u32>(HIDES_SOME, 0)
    }

    /// Starts to find the bits of the block at `column`, if there are masks. Unless it is known to be partial, the warp
    /// says whether it is. This may loop, so it comes before the block's products start.
    pub(crate) fn bits(
        &self,
        coords: impl FnOnce() -> ScoreCoords<'k>,
        column: Val<'k, i32>,
        is_partial: Option<Val<'k, bool>>,
    ) -> Option<MaskBits<'k>> {
        let (k, source, Blocks { columns, count, .. }) = (column.kernel(), self.source.as_ref()?, self.blocks);
        let [words, states] = [u32::MAX, SHOWS_SOME].map(|initial| [k.var(initial), k.var(initial)]);
        let packing = Packing::new(columns, count);
        let find = || match source {
            Source::Evaluated(evaluator, _) => {
                words.iter().zip(evaluator.words(coords(), count)).for_each(|(var, word)| var.set(word));
            }
            Source::Packed(packed) => {
                for (row, [state, word]) in packing.load(packed, &coords()).into_iter().enumerate() {
                    states[row].set(state);
                    words[row].set(word);
                }
            }
        };
        match is_partial {
            Some(is_partial) => _ = k.if_(is_partial.uniform(), find),
            None => find(),
        }
        let (is_packed, [words, states]) =
            (matches!(source, Source::Packed(_)), [words, states].map(|it| it.map(|var| var.get())));
        let shift = packing.shift(column, count).filter(|_| is_packed);
        Some(MaskBits { is_partial, words, states: is_packed.then_some(states), shift })
    }
}

/// Whether a kernel takes a [`summary`] of the boolean mask, and of the bias.
fn summarised(features: Features, blocks: Blocks) -> [(Extra, bool); 2] {
    let has_mask = matches!(features.masks, Some(Masks::Evaluated(Some(formula))) if formula.scores().mask.is_some());
    [(Extra::Mask, has_mask), (Extra::Bias, features.scores.is_some_and(Formula::has_bias))]
        .map(|(tensor, is_given)| (tensor, is_given && blocks.are_skipped))
}

/// The scores that the `mask_mod` tells apart, with 1 along the axes that it ignores.
fn varying_shape(problem: &Problem) -> [usize; 4] {
    let scores = Formula::of_masks(problem).map(Formula::scores);
    let varies = scores.and_then(|scores| Some(scores.graph.varies(scores.mask_mod?))).unwrap_or_default();
    [
        (Varies::SEQUENCE, problem.sequences()),
        (Varies::HEAD, problem.heads()),
        (Varies::QUERY, problem.q_len()),
        (Varies::KEY, problem.kv_len()),
    ]
    .map(|(axis, size)| if varies.with(axis) { size } else { 1 })
}

/// Makes a block mask in the workspace, for a `mask_mod` that came with none. Under varlen it covers the longest sequence,
/// so one for each could cost more than the call.
fn own_block_mask(builder: &mut PlanBuilder<'_>, attention: &Attention<DeviceView>) -> Result<Option<DeviceView>> {
    let (problem, options) = (attention.problem(), attention.problem().options());
    let [sequences, heads, ..] = varying_shape(problem).map(|size| size.max(1));
    let cu_seqlens = [Extra::CuSeqlensQ, Extra::CuSeqlensK].map(|extra| attention.extras().get(extra));
    let Some(mask_mod) = options.mask_mod.filter(|_| cu_seqlens[0].is_none() || sequences == 1) else {
        return Ok(None);
    };
    let tensors = attention.extras().iter().filter(|(extra, _)| matches!(extra, Extra::MaskTensor(_)));
    let tensors = tensors.fold(Extras::new(), |all, (extra, tensor)| all.with(extra, Some(*tensor)));
    let sizes = [sequences, heads, problem.q_len(), problem.kv_len()];
    let masking = BlockMasking::new(mask_mod, tensors, sizes, options.block_size)?;
    let layout = Layout::contiguous(DType::I32, masking.shape())?;
    let out = DeviceView::new(builder.reserve::<i32>(layout.len() as u128)?, layout)?;
    if cu_seqlens.iter().any(Option::is_some) {
        // Rows that do not exist look their blocks up too.
        builder.clear(&out)?;
    }
    BlockMaskKernel::plan(builder, &masking, cu_seqlens, &out).map(|()| Some(out))
}
