//! Making a block mask. A region is halved until interval analysis decides it, or it is small enough to evaluate.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use heedful_core::expr::{Interval, MaskBounds, Region, ScoresKey, Varies};
use heedful_core::{BLOCKS_PER_WORD, Block, BlockMasking, BlockSize, Progress, Result, View, ViewMut};

use crate::interpreter::{Bindings, Interpreter, Program, Programs, Site};
use crate::meter::{Meter, Tally};
use crate::plan::Parts;
use crate::scratch::{self, Buffer};
use crate::simd::{Simd, WithSimd, lanes};
use crate::threads::{MAX_THREADS, Threads};

/// A region with no longer side is evaluated, so many queries at a time, until it has shown a key and hidden one.
const EVALUATED_SIDE: usize = 128;
const EVALUATED_QUERIES: usize = 8;

/// The most rows of blocks in a task. Each task searches a tensor over the keys once more.
const TALLEST_STRIPE: usize = 64;
const STRIPES_PER_THREAD: usize = 8;

/// Fewer pairs do not repay another thread.
const PAIRS_PER_THREAD: f64 = 1e6;

/// The two bits of a [`Block`].
const SHOWS: u32 = Block::Full as u32;
const HIDES: u32 = Block::Empty as u32;

/// The arguments of a call whose output has been checked.
pub(crate) struct Masking<'a> {
    pub masking: &'a BlockMasking<View<'a>>,
    pub out: ViewMut<'a>,
    pub progress: Progress<'a>,
    pub threads: Threads,
}

impl WithSimd for Masking<'_> {
    type Output = Result<()>;

    fn run<S: Simd>(self, simd: S) -> Result<()> {
        let Self { masking, out, progress, threads } = self;
        let (options, [sequences, heads, rows, words]) = (masking.options(), masking.shape());
        let ([.., q_len, kv_len], size) = (masking.sizes(), options.block_size);
        let scores = ScoresKey::of_mods(None, options.mask_mod).scores().expect("there is a mask_mod");
        let (programs, varies) = (Programs::of(Some(scores)), scores.graph.varies(scores.mask_mod.expect("likewise")));
        let (program, bounds) = programs.of_partial.as_ref().zip(programs.bounds.as_ref()).expect("likewise");
        let bindings = &Bindings { options, extras: masking.tensors(), table: None, product_factor: 1.0 };

        // Sequences or heads that the function does not tell apart get copies.
        let [sequences, heads] = [(sequences, Varies::SEQUENCE), (heads, Varies::HEAD)]
            .map(|(count, input)| Parts { whole: 0..count, length: if varies.with(input) { 1 } else { count } });
        let tables = sequences.count() * heads.count();
        let pairs = tables as f64 * q_len as f64 * kv_len as f64;
        let count = ((pairs / PAIRS_PER_THREAD) as usize).clamp(1, threads.count().min(MAX_THREADS));
        let length = (tables * rows / (count * STRIPES_PER_THREAD)).clamp(1, TALLEST_STRIPE);
        let stripes = Parts { whole: 0..rows, length };

        let (meter, out, taken) = (Meter::new(pairs, 1, progress), Mutex::new(out), AtomicUsize::new(0));
        let work = |maker: &mut Maker<'_, S>, tally: &mut Tally<'_, '_>| {
            while let task = taken.fetch_add(1, Relaxed)
                && task < tables * stripes.count()
            {
                let (table, rows) = (task / stripes.count(), stripes.get(task % stripes.count()));
                let (sequences, heads) = (sequences.get(table / heads.count()), heads.get(table % heads.count()));
                let queries = rows.start * size.queries()..q_len.min(rows.end * size.queries());
                let heads_asked = heads.start..heads.start + 1;
                maker
                    .make(&Region { sequence: sequences.start, heads: heads_asked, queries, keys: 0..kv_len }, tally)?;
                write(&mut out.lock().unwrap_or_else(PoisonError::into_inner), [sequences, heads, rows], maker);
            }
            Ok(())
        };
        let [registers, offsets] = Interpreter::<S>::room(Some(programs));
        let tile = EVALUATED_QUERIES * EVALUATED_SIDE * size_of::<f32>();
        let sizes =
            [registers, offsets, tile, bounds.room() * size_of::<Interval>(), length * words * size_of::<u32>()];
        threads.run(count, &|| {
            meter.watch(|tally| {
                scratch::with_buffers(&scratch::TILES, sizes, |[registers, offsets, tile, intervals, stripe]| {
                    let interpreter = Interpreter::new(simd, bindings, registers.typed(), offsets.typed());
                    let (tile, intervals, stripe) = (tile.typed(), intervals.typed(), Buffer::typed(stripe));
                    let mut maker =
                        Maker { simd, bindings, size, program, bounds, interpreter, tile, intervals, stripe, words };
                    work(&mut maker, tally)
                })
            });
        });
        meter.status()
    }
}

fn write<S: Simd>(out: &mut ViewMut<'_>, [sequences, heads, rows]: [Range<usize>; 3], maker: &Maker<'_, S>) {
    for (sequence, head) in sequences.flat_map(|sequence| heads.clone().map(move |head| (sequence, head))) {
        for (row, words) in rows.clone().zip(maker.stripe.chunks(maker.words)) {
            for (nth, word) in words.iter().enumerate() {
                out.set([sequence, head, row, nth], word.cast_signed().into());
            }
        }
    }
}

struct Maker<'a, S: Simd> {
    simd: S,
    bindings: &'a Bindings<'a>,
    size: BlockSize,
    program: &'a Program,
    bounds: &'a MaskBounds,
    interpreter: Interpreter<'a, S>,
    tile: &'a mut [S::Vector],
    intervals: &'a mut [Interval],
    /// `[row of blocks][words]`.
    stripe: &'a mut [u32],
    words: usize,
}

impl<S: Simd> Maker<'_, S> {
    /// Fills the stripe with the blocks of a region, which here may be empty.
    fn make(&mut self, region: &Region, tally: &mut Tally<'_, '_>) -> Result<()> {
        self.stripe.fill(Block::word([Block::Empty; BLOCKS_PER_WORD]).cast_unsigned());
        if region.queries.is_empty() || region.keys.is_empty() {
            return Ok(());
        }
        self.mark(region, region.queries.start, tally)
    }

    /// Marks those of a region's blocks that are not empty. The stripe starts at the query `first`.
    fn mark(&mut self, region: &Region, first: usize, tally: &mut Tally<'_, '_>) -> Result<()> {
        let sides @ [height, width] = [self.size.queries(), self.size.keys()];
        let bits = match halves(region, sides) {
            None => self.bits(region, 0, tally)?,
            Some(halves) => match self.classify(region) {
                Block::Partial => return halves.iter().try_for_each(|half| self.mark(half, first, tally)),
                decided @ (Block::Empty | Block::Full) => tally.add(pairs(region)).map(|()| decided as u32)?,
            },
        };
        if bits != HIDES {
            for row in (region.queries.start - first) / height..(region.queries.end - first).div_ceil(height) {
                for column in region.keys.start / width..region.keys.end.div_ceil(width) {
                    self.stripe[row * self.words + column / BLOCKS_PER_WORD] ^=
                        (bits ^ HIDES) << (2 * (column % BLOCKS_PER_WORD));
                }
            }
        }
        Ok(())
    }

    /// Adds the bits of a part of one block to those that were `found` in its other parts.
    fn bits(&mut self, region: &Region, found: u32, tally: &mut Tally<'_, '_>) -> Result<u32> {
        let bounded = if found == SHOWS | HIDES { Block::Full } else { self.classify(region) };
        let found = match (bounded, halves(region, [EVALUATED_SIDE; 2])) {
            (Block::Empty | Block::Full, _) => found | bounded as u32,
            (Block::Partial, None) => self.evaluate(region, found),
            (Block::Partial, Some(halves)) => {
                return halves.iter().try_fold(found, |found, half| self.bits(half, found, tally));
            }
        };
        tally.add(pairs(region)).map(|()| found)
    }

    fn classify(&mut self, region: &Region) -> Block {
        self.bounds.classify(&self.bindings.options, self.bindings.extras, region, self.intervals)
    }

    fn evaluate(&mut self, region: &Region, mut found: u32) -> u32 {
        let Region { sequence, heads, queries, keys } = region.clone();
        let (mut site, parts) =
            (Site { sequence, heads, keys, ..Site::default() }, Parts::of(queries, EVALUATED_QUERIES));
        let pitch = EVALUATED_SIDE / S::LANES;
        // An edge that cuts only a corner shows in the first queries or in the last.
        for nth in 0..parts.count() {
            site.rows = parts.get(if nth % 2 == 0 { nth / 2 } else { parts.count() - 1 - nth / 2 });
            self.interpreter.run(self.program, &site, &mut [self.tile], pitch, None);
            let rows = lanes(self.tile).chunks(EVALUATED_SIDE).take(site.rows.len());
            found |= self.simd.enter(
                #[inline(always)]
                || {
                    let mut bits = 0;
                    for offsets in rows {
                        for &offset in &offsets[..site.keys.len()] {
                            bits |= if offset == 0.0 { SHOWS } else { HIDES };
                        }
                    }
                    bits
                },
            );
            if found == SHOWS | HIDES {
                break;
            }
        }
        found
    }
}

fn pairs(region: &Region) -> usize {
    region.queries.len().saturating_mul(region.keys.len())
}

/// Cuts a region across the side on which it has more parts of this height and width, unless it is one.
///
/// The first half is a power of two, as the periods of masks often are.
fn halves(region: &Region, [height, width]: [usize; 2]) -> Option<[Region; 2]> {
    let [rows, columns] = [region.queries.len().div_ceil(height), region.keys.len().div_ceil(width)];
    let cut = |range: &Range<usize>, parts: usize, length: usize| {
        let middle = range.start + parts.next_power_of_two() / 2 * length;
        [range.start..middle, middle..range.end]
    };
    match rows.max(columns) {
        1 => None,
        most if most == rows => {
            Some(cut(&region.queries, rows, height).map(|queries| Region { queries, ..region.clone() }))
        }
        _ => Some(cut(&region.keys, columns, width).map(|keys| Region { keys, ..region.clone() })),
    }
}
