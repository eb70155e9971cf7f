//! Walking over a block of keys or values where they lie.
//!
//! A block of keys is read as four quarters side by side, each in the order of its addresses: one key of each head,
//! then the next key. Hardware prefetchers follow such streams. Narrow keys that lie end to end are read in order
//! instead, and prefetched, as one stream that the next head carries on.

use std::array::from_fn;
use std::ops::Range;
use std::slice;

use heedful_core::{Attention, DType, MAX_HEAD_DIM, View, f16};

use super::products::{FETCHED_VECTORS, Pass, QUAD, Quad, Run};
use crate::head::{Head, Places};
use crate::prefetch::{lead_stream, stream_lead_bytes};
use crate::rows::{AnySource, Cache, Source, with_typed};
use crate::simd::{Simd, Stored, lanes};

/// Stands in for the keys and values past the end of a block, in any dtype.
static ZEROS: [f32; MAX_HEAD_DIM] = [0.0; MAX_HEAD_DIM];

/// The channels of a stream that all rows take before the next ones, while they are in L1.
const RUN_CHANNELS: usize = 256;

/// Where the rows of some adjacent KV heads lie among those of all.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub heads: usize,
    /// Those of each head.
    pub count: usize,
    /// From one head's first row to the next head's, and from one of a head's rows to the next.
    per_head: usize,
    pub step: usize,
}

impl Rows {
    pub(crate) fn by_head(heads: usize, count: usize) -> Self {
        Self { heads, count, per_head: count, step: 1 }
    }

    /// So many rows of [joined](Head::joined) heads, which have one query or no groups.
    pub(crate) fn of(head: &Head, rows: usize) -> Self {
        let by_head = Self::by_head(head.joined, rows / head.joined);
        if head.sequence.rows.len() == 1 { by_head } else { Self { per_head: 1, step: head.joined, ..by_head } }
    }

    #[inline(always)]
    pub(crate) fn first(self, head: usize) -> usize {
        head * self.per_head
    }
}

/// A block of keys of some adjacent KV heads.
#[derive(Clone, Copy)]
pub(crate) struct Sweep<'a> {
    pub attention: &'a Attention<View<'a>>,
    pub head: &'a Head,
    pub rows: Rows,
    pub keys: &'a Range<usize>,
}

impl Sweep<'_> {
    /// Shows `pass` the keys or values, a quad of one head at a time, with each of that head's rows. `staging` has room
    /// for a quad.
    #[inline(never)]
    pub(crate) fn run<S: Simd>(self, simd: S, cache: Cache<'_>, staging: &mut [S::Vector], mut pass: impl Pass<S>) {
        if let Cache::Rows(any) = cache {
            with_typed!(
                any,
                AnySource(source) => if is_read_in_place::<S, _>(source) {
                    return simd.enter(
                        #[inline(always)]
                        move || self.in_place(simd, source, staging, pass),
                    );
                }
            );
        }
        simd.enter(
            #[inline(always)]
            || self.by_copies(simd, cache, staging, &mut pass),
        );
    }

    /// Where its keys are, after so many.
    #[inline(always)]
    fn places(&self, skipped: usize) -> Places<'_> {
        self.head.places(self.attention, (self.keys.start + skipped).min(self.keys.end)..self.keys.end)
    }

    #[inline(always)]
    fn in_place<S: Simd, T: Stored>(
        self,
        simd: S,
        source: Source<'_, T>,
        staging: &mut [S::Vector],
        mut pass: impl Pass<S>,
    ) {
        let (rows @ Rows { heads, .. }, quarter, width) = (self.rows, self.keys.len().div_ceil(QUAD), source.width());
        let stride = source.distance(1, 0);
        let are_adjacent = heads > 1 && source.distance(0, 1).unsigned_abs() < stride.unsigned_abs();
        let lead = stream_lead_bytes().map(|bytes| Lead::new(source, if are_adjacent { heads } else { 1 }, bytes));
        let longest_run = match rows.count {
            _ if are_adjacent || const { goes_by_f16::<S, T>() } => 1,
            1 if lead.is_none() => quarter,
            _ => RUN_CHANNELS.div_ceil(width),
        };
        pass.check(heads * rows.count, width.div_ceil(S::LANES), QUAD * quarter);
        // Each stream's next key, how many lie side by side from it on, and a mask that keeps the zeros where they are.
        let (mut firsts, mut left, mut moves) = ([ZEROS.as_ptr().cast::<T>(); QUAD], [0; QUAD], [0; QUAD]);
        let mut done = 0;
        // From one key of a quad to the next, and from one quad to the next.
        let (mut per_key, mut per_step) = (quarter, 1);
        // Most blocks lie in one page, and a short one takes less time to multiply than to look up four times.
        if let Some((at, run)) = self.places(0).peek_run().filter(|&(_, run)| run == self.keys.len()) {
            let first = source.patch(at, run, heads).as_ptr();
            if width < FETCHED_VECTORS * S::LANES
                && stride == (width * size_of::<T>()) as isize
                && T::DTYPE == DType::F32
            {
                (per_key, per_step) = (1, QUAD);
            }
            for key in 0..QUAD {
                if let rest @ 1.. = run.saturating_sub(key * per_key) {
                    let own = first.wrapping_byte_offset(source.distance(key * per_key, 0));
                    (firsts[key], left[key], moves[key]) =
                        (own, if per_step == 1 { rest } else { rest.div_ceil(QUAD) }, -1);
                }
            }
        }
        // Each turn lasts until a stream comes to the end of a page, or of the block.
        while done < quarter {
            let mut steps = quarter - done;
            for key in 0..QUAD {
                if left[key] == 0 {
                    (firsts[key], left[key], moves[key]) = match self.places(key * per_key + done * per_step).peek_run()
                    {
                        Some((at, run)) => (source.patch(at, run, heads).as_ptr(), run, -1),
                        None => (ZEROS.as_ptr().cast(), quarter, 0),
                    };
                }
                steps = steps.min(left[key]);
            }
            let (run, mut step) = (if moves[QUAD - 1] == 0 { 1 } else { longest_run }, 0);
            while step < steps {
                let quads = run.min(steps - step);
                for head in 0..heads {
                    let distance = source.distance(step * per_step, head as isize);
                    let mut keys = [&[][..]; QUAD];
                    for key in 0..QUAD {
                        // SAFETY: it is a row of its stream's patch, whose channels are adjacent, or else the zeros.
                        keys[key] =
                            unsafe { slice::from_raw_parts(firsts[key].byte_offset(distance & moves[key]), width) };
                    }
                    if let Some(lead) = &lead {
                        let first = lead.distance_from(if are_adjacent { head } else { 0 });
                        for distance in (0..quads).map(|nth| first.wrapping_add(source.distance(nth * per_step, 0))) {
                            for Range { start, end } in keys.iter().map(|key| key.as_ptr_range()) {
                                lead_stream(simd, start.addr()..end.addr(), distance);
                            }
                        }
                    }
                    let (quad, rows) = (Quad::new(keys, (done + step) * per_step, per_key), (rows.first(head), rows));
                    // SAFETY: the pass has been checked. A run has no zeros, since the last stream ends first.
                    unsafe {
                        if const { goes_by_f16::<S, T>() } {
                            pass.apply_to_all(
                                simd,
                                Run::of(in_f16(simd, quad, bytemuck::cast_slice_mut(staging))),
                                rows,
                            );
                        } else if quads == 1 {
                            // Compiled apart, with no loop to set up for each head.
                            pass.apply_to_all(simd, Run::of(quad), rows);
                        } else {
                            pass.apply_to_all(simd, Run::new(quad, quads, per_step, stride), rows);
                        }
                    }
                }
                step += quads;
            }
            for key in 0..QUAD {
                firsts[key] = firsts[key].wrapping_byte_offset(source.distance(steps * per_step, 0) & moves[key]);
                left[key] -= steps;
            }
            done += steps;
        }
    }

    /// For records, and for channels that lie apart.
    #[inline(always)]
    fn by_copies<S: Simd>(self, simd: S, cache: Cache<'_>, staging: &mut [S::Vector], pass: &mut impl Pass<S>) {
        let (vectors, quarter) = (cache.width().div_ceil(S::LANES), self.keys.len().div_ceil(QUAD));
        pass.check(self.rows.heads * self.rows.count, vectors, QUAD * quarter);
        for head in 0..self.rows.heads {
            let mut streams: [_; QUAD] = from_fn(|nth| self.places(nth * quarter));
            for step in 0..quarter {
                for (stream, copy) in streams.iter_mut().zip(staging.chunks_exact_mut(vectors)) {
                    match stream.next() {
                        Some([batch, position, first]) => cache.widen(simd, [batch, position, first + head], copy),
                        None => copy.fill(simd.zero()),
                    }
                }
                let quad = Quad::new(from_fn(|key| lanes(&staging[key * vectors..][..vectors])), step, quarter);
                // SAFETY: the pass has been checked.
                unsafe { pass.apply_to_all(simd, Run::of(quad), (self.rows.first(head), self.rows)) };
            }
        }
    }
}

/// Where the row lies that is read a fixed number of rows after another.
struct Lead {
    /// From this head on, the heads start over in between.
    first_to_wrap: usize,
    distances: [isize; 2],
}

impl Lead {
    fn new<T: Stored>(source: Source<'_, T>, heads: usize, bytes: usize) -> Self {
        let rows = bytes.div_ceil(source.width() * size_of::<T>());
        let (keys, further) = (rows / heads, rows % heads);
        let wrapped = source.distance(keys + 1, further as isize - heads as isize);
        Self { first_to_wrap: heads - further, distances: [source.distance(keys, further as isize), wrapped] }
    }

    #[inline(always)]
    fn distance_from(&self, head: usize) -> isize {
        self.distances[usize::from(head >= self.first_to_wrap)]
    }
}

#[inline(always)]
fn is_read_in_place<S: Simd, T: Stored>(source: Source<'_, T>) -> bool {
    source.is_dense() && (!const { goes_by_f16::<S, T>() } || source.width() >= 2 * S::LANES)
}

/// Whether a quad is first copied into f16, two vectors at a time and once for all its rows. On Zen 5 that makes e4m3 up
/// to twice as fast with AVX2, and a fifth slower with AVX-512.
const fn goes_by_f16<S: Simd, T: Stored>() -> bool {
    matches!(T::DTYPE, DType::E4M3) && S::LANES < 16
}

/// A copy of two or more vectors of e4m3. Unless they are whole pairs, some channels are converted twice.
#[inline(always)]
fn in_f16<'a, S: Simd, T: Stored>(simd: S, quad: Quad<'_, T>, staging: &'a mut [f16]) -> Quad<'a, f16> {
    let (width, step) = (quad.width(), 2 * S::LANES);
    let staging = &mut staging[..QUAD * width];
    assert!(width >= step);
    for pair in 0..width.div_ceil(step) {
        let first = (pair * step).min(width - step);
        for key in 0..QUAD {
            let channels = first..first + step;
            // SAFETY: each key has `width` channels, and so has its part of `staging`.
            let (from, to) = unsafe {
                let to = staging.get_unchecked_mut(key * width..).get_unchecked_mut(channels.clone());
                (quad.key(key).get_unchecked(channels), to)
            };
            simd.e4m3_to_f16(bytemuck::cast_slice(from), to);
        }
    }
    quad.with(from_fn(|key| &staging[key * width..][..width]))
}
