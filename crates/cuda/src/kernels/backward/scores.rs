//! The arithmetic between the products of a block of queries: from S to P, and from dP to dS. All are transposed.

use std::f32::consts::LOG2_E;

use heedful_ptx::Val;
use heedful_ptx::instruction::{Number, Shared};
use heedful_ptx::pipeline::Lease;
use heedful_ptx::tile::{Accumulator, Element, WARP_ROWS};

use super::{BackwardJob, QueryBlock, RowStat};
use crate::kernels::mask::{Mask, Visible, for_each_run, hide, shows};
use crate::kernels::scoring::{Lowering, Scoring};
use crate::kernels::visibility::MaskBits;

/// One warp's 16 keys and one block of queries.
pub(crate) struct BlockScores<'a, 'k> {
    job: BackwardJob<'a, 'k>,
    block: QueryBlock<'k>,
    first_row: Val<'k, i32>,
    bits: Option<MaskBits<'k>>,
    visible: Option<Visible<'k>>,
    lowering: Option<(&'a Scoring<'k>, Lowering<'a, 'k>)>,
    /// P times the slope of the score options, if they have one.
    sloped: Option<Accumulator<'k>>,
}

impl<'a, 'k> BlockScores<'a, 'k> {
    /// Starts the loads for masks and score options. It may loop, so it comes before the block's products start.
    pub(crate) fn new(job: BackwardJob<'a, 'k>, block: QueryBlock<'k>, first_row: Val<'k, i32>) -> Self {
        let (params, coords) = (job.params, || job.coords(first_row, block));
        let bits = if block.is_plain { None } else { params.visibility.bits(coords, block.query, block.is_partial) };
        let lowering = params.scoring.as_ref().map(|scoring| (scoring, scoring.start(coords(), params.tiles.queries)));
        Self { job, block, first_row, bits, visible: None, lowering, sloped: None }
    }

    /// A row statistic, read ahead of its use, unless the registers are wanted for a slope or for masks.
    pub(crate) fn read_early(&self, stats: Val<'k, Shared>, stat: RowStat) -> Option<Vec<Val<'k, f32>>> {
        (!self.has_slope() && self.bits.is_none()).then(|| self.read(stats, stat))
    }

    fn has_slope(&self) -> bool {
        self.job.params.scoring.as_ref().is_some_and(Scoring::has_slope)
    }

    /// This thread's entries of one of the block's row statistics.
    fn read<T: Number>(&self, stats: Val<'k, Shared>, stat: RowStat) -> Vec<Val<'k, T>> {
        let tiles = self.job.params.tiles;
        Accumulator::read_per_column(stats.offset(tiles.stat_offset(stat) as i32), tiles.queries)
    }

    /// `P = exp(S − LSE)`, in place of `K·Qᵀ`, but for what [`hide`](Self::hide) does. `bias` is the block's tile of that, if it has one.
    pub(crate) fn recompute_p(
        &mut self,
        s: &mut Accumulator<'k>,
        offsets: Option<Vec<Val<'k, f32>>>,
        stats: Val<'k, Shared>,
        band: &Mask<'_, 'k>,
        bias: Option<&Lease<'k>>,
    ) {
        let (params, has_slope) = (self.job.params, self.has_slope());
        // What a slope needs must not live beside P across a branch, for want of registers. So its branches come first.
        let (query, columns) = (self.block.query, s.columns() as i32);
        self.visible = (has_slope && !self.block.is_plain).then(|| band.visible(query, columns, self.bits));
        if let Some((scoring, lowering)) = &mut self.lowering {
            let warp = self.first_row >> WARP_ROWS.ilog2() as i32;
            scoring.apply(lowering, s, bias.map(|bias| bias.tile().read_transposed(warp)));
        }
        let mut subtract_row_maxes = || {
            let row_maxes = self.read::<f32>(stats, RowStat::RowMax);
            s.update(|element, score| score - row_maxes[element.rank]);
        };
        match (self.block.is_plain, has_slope) {
            (true, _) => {}
            (false, true) => subtract_row_maxes(),
            (false, false) => _ = stats.kernel().if_(params.has_coarse_rows.uniform(), subtract_row_maxes),
        }
        let offsets = offsets.unwrap_or_else(|| self.read(stats, RowStat::Offset));
        let scale = params.scoring.as_ref().map_or(params.common.scale, |scoring| scoring.last_factor) * LOG2_E;
        let normalisers = params.tiles.has_normaliser().then(|| self.read::<f32>(stats, RowStat::Normaliser));
        let probability = |element: Element, score: Val<'k, f32>| {
            let p = score.mul_add(scale, offsets[element.rank]).exp2();
            normalisers.as_ref().map_or(p, |normalisers| p * normalisers[element.rank])
        };
        if has_slope || self.bits.is_none() {
            return s.update(probability);
        }
        let visible = band.visible(query, columns, self.bits);
        for_each_run(&visible, s.columns(), |run, shows_some| match shows_some {
            true => s.update_columns(run, |element, score| {
                shows(&visible, element).select(probability(element, score), 0.0)
            }),
            false => s.fill(run, 0.0),
        });
    }

    /// Clears the elements of P that the band or the masks hide, which completes it. Returns whether P will then be
    /// neither read nor changed before its product, so that it can be rounded at once to spare registers.
    pub(crate) fn hide(&mut self, p: &mut Accumulator<'k>, band: &Mask<'_, 'k>) -> bool {
        match &self.visible {
            Some(visible) => hide(p, visible, 0.0),
            None if self.block.is_plain || self.bits.is_some() => {}
            None => band.apply(p, self.block.query, None, 0.0),
        }
        self.sloped = self.lowering.as_mut().and_then(|(scoring, lowering)| scoring.sloped(lowering, p));
        self.sloped.is_some() && self.job.params.dropout.is_none() && self.job.params.gradients.is_none()
    }

    /// `dS = P ∘ (dP − delta)`, in place of dP, taken back through the score options but for the scale, which dQ and dK get
    /// at the end. It also clears the elements of P that are dropped and, if the warp `leads` those that have its scores,
    /// adds to the gradients of tensors.
    pub(crate) fn compute_ds(
        &mut self,
        p: &mut Accumulator<'k>,
        ds: &mut Accumulator<'k>,
        deltas: Option<Vec<Val<'k, f32>>>,
        stats: Val<'k, Shared>,
        leads: impl FnOnce() -> Val<'k, bool>,
    ) {
        let (params, deltas) = (self.job.params, deltas.unwrap_or_else(|| self.read(stats, RowStat::Delta)));
        let dropout = params.dropout.map(|dropout| {
            let words = [RowStat::DropoutFirst, RowStat::DropoutSecond].map(|stat| self.read(stats, stat));
            (dropout, words, self.job.places(self.first_row).map(|place| place.index[1]))
        });
        let mut learning = params.gradients.as_ref().map(|gradients| (gradients, p.snapshot(), ds.snapshot()));
        ds.update(|element, dp| {
            let (probability, delta) = (p.get(element), deltas[element.rank]);
            let difference = match &dropout {
                Some((dropout, [first, second], slots)) => {
                    let keeps = dropout.keeps([first[element.rank], second[element.rank]], slots[element.row], 0);
                    p.set(element, keeps.select(probability, 0.0));
                    keeps.select::<f32>(dp, 0.0).mul_add(dropout.gain, -delta)
                }
                None => dp - delta,
            };
            if let Some((.., unsloped)) = &mut learning {
                unsloped.set(element, probability * difference);
            }
            self.sloped.as_ref().map_or(probability, |sloped| sloped.get(element)) * difference
        });
        if let Some(((gradients, p, ds), (_, lowering))) = learning.zip(self.lowering.as_ref()) {
            gradients.add(lowering, &ds, |element| !p.get(element).eq(0.0), leads());
        }
    }
}
