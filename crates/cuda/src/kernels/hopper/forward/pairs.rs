//! Heads wider than 256, on a cluster of two CTAs.
//!
//! One CTA has the registers for only 64 rows of such an O, and would need each key twice as fast as L2 gives it. So a
//! pair shares 128 rows, and each CTA runs the usual loop on half of the channels. Its `Q·Kᵀ` is then a partial sum,
//! which each warp trades with its twin in the other CTA. Both get the same S, and make the same P of it.

use heedful_ptx::Kernel;
use heedful_ptx::pipeline::Swap;
use heedful_ptx::tile::{WARPGROUP_ROWS, panel_columns};

use super::{Forward, Tiling};
use crate::kernels::persistent::inputs::TmaInputs;
use crate::kernels::persistent::producer::Pipelines;
use crate::{Card, Features, ForwardTiling};

pub(super) const WIDEST_IN_ONE_CTA: u32 = 256;

/// What a CTA's shared memory has for tiles and partial scores, beside its barriers.
const ROOM_BYTES: u32 = 224 << 10;

impl Forward {
    /// Whether the card schedules as many CTAs together as share a tile.
    pub(crate) fn runs_on(&self, card: &Card) -> bool {
        card.share.is_none_or(|share| share.largest_cluster >= self.tiling.ctas())
    }

    /// That of the widest kernel for one CTA, with the blocks and stages for which there is room.
    pub(super) fn paired_tiling(&self, few_rows: bool) -> Tiling {
        let narrow = Self { width: WIDEST_IN_ONE_CTA, v_width: WIDEST_IN_ONE_CTA, ..*self };
        let mut tiling = Tiling { halves_channels: true, ..Tiling::fastest(&narrow, few_rows) };
        // A step is a long chain here, and on an H100 it is 2% faster with no branch before the exponentials.
        tiling.speculates |= self.features.score_options() == 0 && self.narrow_format().is_none() && !few_rows;
        if self.width > 2 * WIDEST_IN_ONE_CTA {
            let most = if self.features.score_options() == 0 && self.narrow_format().is_none() { 48 } else { 32 };
            tiling = Tiling { keys: tiling.keys.min(most), cached_columns: 0, speculates: false, ..tiling };
        }
        if self.width == 2 * WIDEST_IN_ONE_CTA && self.features == (Features { dropout: true, ..Features::default() }) {
            // Each block costs a trade, so on an H100 these are 13% faster than smaller ones.
            tiling.keys = 48;
        }
        if tiling.cached_columns > 0 {
            // The partial scores want shared memory's bandwidth too. More columns would spill.
            tiling.cached_columns = 128;
        }
        let row_bytes = |width: u32| 2 * (width / 2).next_multiple_of(panel_columns(self.dtypes.q));
        let queries = tiling.shape().rows * row_bytes(self.width);
        let partial_scores = tiling.consumers * WARPGROUP_ROWS * tiling.keys * 4;
        let stage = tiling.keys * (row_bytes(self.width) + row_bytes(self.v_width));
        Tiling { stages: tiling.stages.min((ROOM_BYTES - queries - partial_scores) / stage), ..tiling }
    }

    /// The kernel whose tiles and registers each CTA has.
    pub(super) fn of_one_cta(&self) -> Self {
        let parts = if self.tiling.halves_channels { 2 } else { 1 };
        Self { width: self.width / parts, v_width: self.v_width / parts, ..*self }
    }

    /// Connects a pair, and gives the way by which any partial scores pass. All threads call it.
    pub(super) fn pair_up<'k>(&self, k: &'k Kernel, pipelines: &mut Pipelines<'_, 'k>) -> Option<Swap<'k>> {
        let tiling = self.tiling;
        if tiling.ctas() == 1 {
            return None;
        }
        pipelines.draws = Some(Swap::new(k, 1, 4));
        if tiling.multicasts {
            (pipelines.keys, pipelines.values) = (pipelines.keys.multicast_by(0), pipelines.values.multicast_by(1));
        }
        let partial_scores = tiling.halves_channels.then(|| Swap::new(k, tiling.consumer_warps(), tiling.keys / 2));
        k.meet_cluster();
        partial_scores
    }

    /// This CTA's channels of the `inputs`.
    pub(super) fn own_half<'k>(&self, inputs: TmaInputs<'k>) -> TmaInputs<'k> {
        let Self { width, v_width, .. } = self.of_one_cta();
        if self.tiling.halves_channels { inputs.cut(width, v_width) } else { inputs }
    }
}
