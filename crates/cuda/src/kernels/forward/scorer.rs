//! What a warp does to S before the softmax, and to P after it.

use heedful_ptx::Val;
use heedful_ptx::pipeline::Lease;
use heedful_ptx::tile::{Accumulator, PerRow};

use super::{ForwardJob, ForwardParams};
use crate::kernels::mask::Mask;
use crate::kernels::scoring::{Lowering, Scoring};
use crate::kernels::visibility::MaskBits;

/// The masks, score options and dropout of one warp's 16 rows of a tile.
pub(crate) struct Scorer<'a, 'k> {
    job: ForwardJob<'a, 'k>,
    first_row: Val<'k, i32>,
    mask: Mask<'a, 'k>,
    /// The generator's words for this thread's rows, if the kernel has dropout.
    dropout_words: Option<PerRow<[Val<'k, u32>; 2]>>,
}

/// The loads for one block's score options and masks, while they run.
pub(crate) struct PendingOptions<'a, 'k> {
    key: Val<'k, i32>,
    bits: Option<MaskBits<'k>>,
    lowering: Option<(&'a Scoring<'k>, Lowering<'a, 'k>)>,
}

impl<'a, 'k> Scorer<'a, 'k> {
    pub(crate) fn new(job: ForwardJob<'a, 'k>, first_row: Val<'k, i32>) -> Self {
        let ForwardParams { common, dropout, .. } = job.params;
        let mask = Mask::new(job.span.sequence, move |row| job.query(first_row + row));
        let dropout_words =
            dropout.map(|it| job.places(first_row).map(|place| it.row(common.order.number(place.index))));
        Self { job, first_row, mask, dropout_words }
    }

    /// Starts what the block at `key` needs beside `Q·Kᵀ`. That may loop, so it comes before the product starts.
    pub(crate) fn start(&self, key: Val<'k, i32>, is_partial: Option<Val<'k, bool>>) -> PendingOptions<'a, 'k> {
        let (params, coords) = (self.job.params, || self.job.coords(self.first_row, key));
        let bits = params.visibility.bits(coords, key, is_partial);
        let lowering = params.scoring.as_ref().map(|scoring| (scoring, scoring.start(coords(), params.shape.keys)));
        PendingOptions { key, bits, lowering }
    }

    /// Applies the score options and all masks to a block's `Q·Kᵀ`. `bias` is its tile of that, if it has one.
    pub(crate) fn apply(&self, s: &mut Accumulator<'k>, pending: PendingOptions<'a, 'k>, bias: Option<Lease<'k>>) {
        if let Some((scoring, mut lowering)) = pending.lowering {
            scoring.apply(&mut lowering, s, bias.as_ref().map(|bias| bias.tile().read(self.first_row, s.columns())));
        }
        bias.into_iter().for_each(Lease::release_after_reading);
        self.mask.apply(s, pending.key, pending.bits, f32::NEG_INFINITY);
    }

    /// Clears the dropped elements of P in the block at `key`.
    pub(crate) fn drop_out(&self, p: &mut Accumulator<'k>, key: Val<'k, i32>) {
        let Some((dropout, words)) = self.job.params.dropout.zip(self.dropout_words) else { return };
        let slot = self.job.span.first_slot + key + Accumulator::first_column_of_thread(key.kernel());
        p.update(|element, p| dropout.keeps(words[element.row], slot, element.column()).select(p, 0.0));
    }
}
