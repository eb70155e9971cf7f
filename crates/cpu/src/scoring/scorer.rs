//! One thread's way through the options: which tiles are hidden, their offsets, and their scores.

use std::ops::Range;

use heedful_core::expr::{Interval, MaskBounds, Region};
use heedful_core::{Block, Result};

use super::{HIDDEN, Scoring};
use crate::block_mask::Cover;
use crate::head::Head;
use crate::interpreter::{Interpreter, Program};
use crate::plan::intersect;
use crate::scratch::{self, Buffer};
use crate::simd::{Simd, keep_lanes};

/// A tile's offsets inside the band.
#[derive(Clone, Copy)]
pub(crate) enum Inside {
    Hidden,
    /// What writes them, unless they are zero.
    Shown(Option<&'static Program>),
}

pub(crate) struct Scorer<'a, S: Simd> {
    pub simd: S,
    pub scoring: &'a Scoring<'a>,
    pub interpreter: Interpreter<'a, S>,
    intervals: &'a mut [Interval],
}

impl<S: Simd> Scorer<'_, S> {
    /// Lends `body` a scorer, and [buffers](scratch::with_buffers) of these sizes.
    pub(crate) fn with_buffers<const N: usize>(
        simd: S,
        scoring: &Scoring<'_>,
        sizes: [usize; N],
        body: impl for<'b> FnOnce(Scorer<'b, S>, [Buffer<'b>; N]) -> Result<()>,
    ) -> Result<()> {
        let [registers, offsets] = Interpreter::<S>::room(scoring.programs);
        let own = [registers, offsets, scoring.bounds().map_or(0, MaskBounds::room) * size_of::<Interval>()];
        scratch::with_buffers(&scratch::TILES, [scratch::total(own), scratch::total(sizes)], |[ours, theirs]| {
            let [registers, offsets, intervals] = ours.split(own);
            let interpreter = Interpreter::new(simd, &scoring.bindings, registers.typed(), offsets.typed());
            body(Scorer { simd, scoring, interpreter, intervals: intervals.typed() }, theirs.split(sizes))
        })
    }

    /// What is known of a tile's offsets before any is computed. It has these rows in `heads` KV heads.
    #[inline]
    pub(crate) fn inside(&mut self, head: &Head, heads: usize, place @ [_, keys]: [&Range<usize>; 2]) -> Inside {
        let Some(programs) = self.scoring.programs else { return Inside::Shown(None) };
        let of_keys = self.scoring.key_mask.map(|mask| mask.block(head.sequence.batch, head.slots_of(keys)));
        match (self.cover(|| head.region(heads, place)), of_keys) {
            (Cover::All(Block::Empty), _) | (_, Some(Block::Empty)) => Inside::Hidden,
            (Cover::All(Block::Full), Some(Block::Full)) if !programs.has_terms => Inside::Shown(None),
            (Cover::All(Block::Full), _) => Inside::Shown(programs.of_full.as_ref()),
            (Cover::All(Block::Partial), _) => Inside::Shown(programs.of_partial.as_ref()),
            (Cover::Mixed, _) => Inside::Shown(Some(&programs.of_mixed)),
        }
    }

    /// What the block mask says of some scores, or with none, what interval analysis can tell of the `mask_mod`.
    #[inline]
    fn cover(&mut self, region: impl FnOnce() -> Region) -> Cover {
        let bindings = &self.scoring.bindings;
        match (bindings.table, self.scoring.bounds()) {
            (Some(table), _) => table.cover(&region()),
            (None, Some(bounds)) => {
                Cover::All(bounds.classify(&bindings.options, bindings.extras, &region(), self.intervals))
            }
            (None, None) => Cover::All(Block::Full),
        }
    }

    /// How many of `count` tiles in a line are empty, from the first on. `region` joins some of them.
    ///
    /// The strides double, so that a long gap takes few questions.
    #[inline]
    pub(crate) fn count_empty(&mut self, count: usize, region: impl Fn(Range<usize>) -> Region) -> usize {
        let (mut empty, mut stride) = (0, 1);
        while empty < count && stride > 0 {
            let end = count.min(empty + stride);
            let is_empty = self.cover(|| region(empty..end)) == Cover::All(Block::Empty);
            (empty, stride) = if is_empty { (end, 2 * stride) } else { (empty, (end - empty) / 2) };
        }
        empty
    }

    /// Writes the offsets of some rows and keys as `[row][pitch]` vectors, with keys along the lanes.
    ///
    /// `program` is from [`inside`](Self::inside).
    pub(crate) fn write_offsets(
        &mut self,
        program: Option<&Program>,
        head: &Head,
        place @ [rows, keys]: [&Range<usize>; 2],
        offsets: &mut [S::Vector],
        pitch: usize,
    ) {
        let width = keys.len().div_ceil(S::LANES);
        if let Some(program) = program {
            self.interpreter.run(program, &head.site(place), &mut [offsets], pitch, None);
            if keys.len() == width * S::LANES && head.sees_all(rows, keys) {
                return;
            }
        }
        self.simd.enter(
            #[inline(always)]
            || {
                for (at, offsets) in head.locate(rows.clone()).zip(offsets.chunks_mut(pitch)) {
                    let (offsets, visible) = (&mut offsets[..width], intersect(&head.keys_at(at), keys));
                    if program.is_none() {
                        offsets.fill(self.simd.zero());
                    }
                    keep_lanes(self.simd, offsets, visible.start - keys.start..visible.end - keys.start, HIDDEN);
                }
            },
        );
    }
}
