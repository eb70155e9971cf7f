//! The arithmetic between the products of a block of queries: from S to P, and from dP to dS. All are transposed.

use std::f32::consts::LOG2_E;

use heedful_ptx::Val;
use heedful_ptx::instruction::{Number, Shared};
use heedful_ptx::tile::Accumulator;

use super::{BackwardJob, QueryBlock, RowStat};

/// One warp's 16 keys and one block of queries.
pub(crate) struct BlockScores<'a, 'k> {
    job: BackwardJob<'a, 'k>,
    block: QueryBlock<'k>,
    first_row: Val<'k, i32>,
    is_masked: Option<Val<'k, bool>>,
}

impl<'a, 'k> BlockScores<'a, 'k> {
    /// It may loop, so it comes before the block's products start.
    pub(crate) fn new(job: BackwardJob<'a, 'k>, block: QueryBlock<'k>, first_row: Val<'k, i32>) -> Self {
        let is_masked = job.params.scoring.and_then(|scoring| scoring.is_masked(&job.region(block)));
        Self { job, block, first_row, is_masked }
    }

    /// This thread's entries of one of the block's row statistics.
    pub(crate) fn read<T: Number>(&self, stats: Val<'k, Shared>, stat: RowStat) -> Vec<Val<'k, T>> {
        let tiles = self.job.params.tiles;
        Accumulator::read_per_column(stats.offset(tiles.stat_offset(stat) as i32), tiles.queries)
    }

    /// `P = exp(S − LSE)`, in place of `K·Qᵀ`, with no regard to the band. Returns what the score options' backward
    /// needs.
    pub(crate) fn recompute_p(
        &self,
        s: &mut Accumulator<'k>,
        offsets: &[Val<'k, f32>],
        stats: Val<'k, Shared>,
    ) -> Option<Accumulator<'k>> {
        let params = self.job.params;
        let capped = params.scoring.map(|scoring| {
            scoring.apply_for_backward(s, || self.job.coords(self.first_row, self.block), self.is_masked)
        });
        if !self.block.is_plain {
            stats.kernel().if_(params.has_coarse_rows.uniform(), || {
                let row_maxes = self.read::<f32>(stats, RowStat::RowMax);
                s.update(|element, score| score - row_maxes[element.rank]);
            });
        }
        let scale = if capped.is_some() { stats.kernel().value(LOG2_E) } else { params.common.scale * LOG2_E };
        s.update(|element, score| score.mul_add(scale, offsets[element.rank]).exp2());
        if params.tiles.has_normaliser() {
            let normalisers = self.read::<f32>(stats, RowStat::Normaliser);
            s.update(|element, p| p * normalisers[element.rank]);
        }
        capped
    }

    /// `dS = P ∘ (dP − delta)`, in place of dP. It also clears the elements of P that are dropped.
    pub(crate) fn compute_ds(
        &self,
        p: &mut Accumulator<'k>,
        ds: &mut Accumulator<'k>,
        deltas: &[Val<'k, f32>],
        stats: Val<'k, Shared>,
    ) {
        let Some(dropout) = self.job.params.dropout else {
            return ds.update(|element, dp| p.get(element) * (dp - deltas[element.rank]));
        };
        let [first, second] = [RowStat::DropoutFirst, RowStat::DropoutSecond].map(|stat| self.read(stats, stat));
        let slots = self.job.places(self.first_row).map(|place| place.index[1]);
        ds.update(|element, dp| {
            let (probability, delta) = (p.get(element), deltas[element.rank]);
            let keeps = dropout.keeps([first[element.rank], second[element.rank]], slots[element.row], 0);
            p.set(element, keeps.select(probability, 0.0));
            probability * keeps.select::<f32>(dp, 0.0).mul_add(dropout.gain, -delta)
        });
    }

    /// Adds dS to the gradient of the bias where that is `wanted`, and takes it back through the score options.
    pub(crate) fn score_options_backward(
        &self,
        ds: &mut Accumulator<'k>,
        capped: Option<Accumulator<'k>>,
        wanted: Val<'k, bool>,
    ) {
        if let Some(dbias) = self.job.params.dbias {
            wanted.kernel().if_((wanted & dbias.is_given()).uniform(), || {
                let locate = self.job.coords(self.first_row, self.block).locate(&dbias);
                ds.update(|element, gradient| {
                    let (address, exists) = locate(element);
                    address.add_atomically_if(exists, gradient);
                    gradient
                });
            });
        }
        if let Some((scoring, capped)) = self.job.params.scoring.zip(capped) {
            scoring.backward(ds, &capped);
        }
    }
}
