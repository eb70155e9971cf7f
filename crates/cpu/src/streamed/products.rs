//! The two products of the streamed kernel, each on four keys or values at a time.

use std::array::from_fn;
use std::slice;

use heedful_core::DType;

use super::Rows;
use crate::scratch::CACHE_LINE;
use crate::simd::{Simd, Stored};

/// Keys that are read side by side.
pub(crate) const QUAD: usize = 4;

/// A key with fewer whole vectors is mostly masked loads, which come from memory at half the speed on Zen 5, unless
/// they are asked for this many bytes ahead.
pub(super) const FETCHED_VECTORS: usize = 2;
const FETCH_AHEAD: usize = 4 << 10;

/// Four keys or values of one head.
#[derive(Clone, Copy)]
pub(crate) struct Quad<'a, T> {
    /// All of one width.
    keys: [&'a [T]; QUAD],
    /// The first one's place in the block, and the distance to the next one's.
    column: usize,
    per_key: usize,
}

impl<'a, T: Stored> Quad<'a, T> {
    #[inline(always)]
    pub(super) fn new(keys: [&'a [T]; QUAD], column: usize, per_key: usize) -> Self {
        assert!(keys.iter().all(|key| key.len() == keys[0].len()));
        Self { keys, column, per_key }
    }

    /// Other keys in the same places.
    #[inline(always)]
    pub(super) fn with<'b, U: Stored>(self, keys: [&'b [U]; QUAD]) -> Quad<'b, U> {
        Quad::new(keys, self.column, self.per_key)
    }

    #[inline(always)]
    pub(super) fn key(&self, key: usize) -> &'a [T] {
        self.keys[key]
    }

    #[inline(always)]
    pub(super) fn width(&self) -> usize {
        self.keys[0].len()
    }

    #[inline(always)]
    fn column(&self, key: usize) -> usize {
        self.column + key * self.per_key
    }

    /// Shows `each` one vector of channels from every key at a time, with its number.
    ///
    /// # Safety
    /// So many vectors of a key must be `whole`.
    #[inline(always)]
    unsafe fn for_vectors<S: Simd>(&self, simd: S, whole: usize, mut each: impl FnMut(usize, [S::Vector; QUAD])) {
        let mut loaded = [simd.zero(); QUAD];
        for vector in 0..whole {
            for key in 0..QUAD {
                // SAFETY: all keys are as wide as the first. Checking each would spill the loop's pointers.
                let channels = unsafe { self.keys[key].get_unchecked(vector * S::LANES..(vector + 1) * S::LANES) };
                loaded[key] = T::load(simd, channels);
            }
            each(vector, loaded);
        }
        if whole * S::LANES < self.width() {
            for key in 0..QUAD {
                // SAFETY: likewise.
                loaded[key] =
                    T::load_first(simd, unsafe { self.keys[key].get_unchecked(whole * S::LANES..self.width()) });
            }
            each(whole, loaded);
        }
    }
}

/// Quads of one head that follow each other.
#[derive(Clone, Copy)]
pub(crate) struct Run<'a, T> {
    first: Quad<'a, T>,
    count: usize,
    /// The keys and the bytes from one to the next.
    per_step: usize,
    stride: isize,
}

impl<'a, T: Stored> Run<'a, T> {
    /// # Safety
    /// Keys must lie `stride` bytes apart, and those of all `count` quads be there.
    #[inline(always)]
    pub(super) unsafe fn new(first: Quad<'a, T>, count: usize, per_step: usize, stride: isize) -> Self {
        Self { first, count, per_step, stride: stride.wrapping_mul(per_step as isize) }
    }

    #[inline(always)]
    pub(super) fn of(first: Quad<'a, T>) -> Self {
        Self { first, count: 1, per_step: 0, stride: 0 }
    }

    /// So many vectors of each key are `whole`.
    #[inline(always)]
    fn for_quads<S: Simd>(self, simd: S, whole: usize, mut each: impl FnMut(Quad<'a, T>)) {
        for step in 0..self.count {
            let mut quad = Quad { column: self.first.column + step * self.per_step, ..self.first };
            for key in &mut quad.keys {
                // SAFETY: it was promised to be there.
                *key =
                    unsafe { slice::from_raw_parts(key.as_ptr().byte_offset(step as isize * self.stride), key.len()) };
            }
            if whole < FETCHED_VECTORS && self.per_step == QUAD {
                for line in 0..(whole + 1) * QUAD * size_of::<S::Vector>() / CACHE_LINE {
                    simd.prefetch(quad.keys[0].as_ptr().addr().wrapping_add(FETCH_AHEAD + line * CACHE_LINE));
                }
            }
            each(quad);
        }
    }
}

/// One of the two products. With narrow heads, checking each index would take longer than the arithmetic.
pub(crate) trait Pass<S: Simd> {
    /// Panics unless it has so many rows, with so many vectors of channels and so many scores.
    fn check(&self, rows: usize, vectors: usize, columns: usize);

    /// Multiplies some quads with these rows.
    ///
    /// # Safety
    /// [`check`](Self::check) must have covered the rows, and the quads' channels and columns.
    unsafe fn apply<T: Stored, const ROWS: usize>(&mut self, simd: S, run: Run<'_, T>, rows: [usize; ROWS]);

    /// Likewise with all rows of a head, which start at `first`.
    ///
    /// # Safety
    /// Likewise.
    #[inline(always)]
    unsafe fn apply_to_all<T: Stored>(&mut self, simd: S, run: Run<'_, T>, (mut first, rows): (usize, Rows)) {
        let Rows { count: mut left, step, .. } = rows;
        // SAFETY: the caller's promise.
        unsafe {
            while S::REGISTERS >= 32 && left >= 4 {
                self.apply_at_width(simd, run, [first, first + step, first + 2 * step, first + 3 * step]);
                (first, left) = (first + 4 * step, left - 4);
            }
            while left >= 2 {
                self.apply_at_width(simd, run, [first, first + step]);
                (first, left) = (first + 2 * step, left - 2);
            }
            if left == 1 {
                self.apply_at_width(simd, run, [first]);
            }
        }
    }

    /// With a number of vectors that the compiler knows, narrow rows stay in registers for a whole run.
    ///
    /// # Safety
    /// As for [`apply`](Self::apply).
    #[inline(always)]
    unsafe fn apply_at_width<T: Stored, const ROWS: usize>(&mut self, simd: S, run: Run<'_, T>, rows: [usize; ROWS]) {
        // SAFETY: the caller's promise.
        unsafe {
            if const { matches!(T::DTYPE, DType::F32) } && run.count != 1 {
                match run.first.width() / S::LANES {
                    0 => return self.apply_narrow::<T, ROWS, 0>(simd, run, rows),
                    1 => return self.apply_narrow::<T, ROWS, 1>(simd, run, rows),
                    2 if ROWS == 1 || S::REGISTERS >= 32 => return self.apply_narrow::<T, ROWS, 2>(simd, run, rows),
                    _ => {}
                }
            }
            self.apply(simd, run, rows);
        }
    }

    /// # Safety
    /// Likewise, and a row must have so many `WHOLE` vectors of channels, and perhaps a part of one.
    unsafe fn apply_narrow<T: Stored, const ROWS: usize, const WHOLE: usize>(
        &mut self,
        simd: S,
        run: Run<'_, T>,
        rows: [usize; ROWS],
    );
}

/// The most vectors in a narrow row.
const NARROW: usize = 3;

fn has_rows<T>(all: &[T], pitch: usize, rows: usize, width: usize) -> bool {
    rows == 0 || (rows - 1) * pitch + width <= all.len()
}

/// `S = Q·Kᵀ`. Each has the distance between its rows beside it.
pub(crate) struct MultiplyQk<'a, V> {
    pub q: (&'a [V], usize),
    pub scores: (&'a mut [f32], usize),
}

impl<S: Simd> Pass<S> for MultiplyQk<'_, S::Vector> {
    fn check(&self, rows: usize, vectors: usize, columns: usize) {
        assert!(has_rows(self.q.0, self.q.1, rows, vectors) && has_rows(self.scores.0, self.scores.1, rows, columns));
    }

    #[inline(always)]
    unsafe fn apply<T: Stored, const ROWS: usize>(&mut self, simd: S, run: Run<'_, T>, rows: [usize; ROWS]) {
        // SAFETY: the caller's promise.
        unsafe { self.multiply(simd, run, run.first.width() / S::LANES, rows) };
    }

    #[inline(always)]
    unsafe fn apply_narrow<T: Stored, const ROWS: usize, const WHOLE: usize>(
        &mut self,
        simd: S,
        run: Run<'_, T>,
        rows: [usize; ROWS],
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.multiply(simd, run, WHOLE, rows) };
    }
}

impl<V: Copy> MultiplyQk<'_, V> {
    /// # Safety
    /// As for [`Pass::apply`] and [`Quad::for_vectors`].
    #[inline(always)]
    unsafe fn multiply<S: Simd<Vector = V>, T: Stored, const ROWS: usize>(
        &mut self,
        simd: S,
        run: Run<'_, T>,
        whole: usize,
        rows: [usize; ROWS],
    ) {
        let ((q, q_pitch), (scores, pitch)) = (self.q, (&mut *self.scores.0, self.scores.1));
        run.for_quads(
            simd,
            whole,
            #[inline(always)]
            // SAFETY: the caller's promises.
            |quad| unsafe {
                let mut sums = [[simd.zero(); QUAD]; ROWS];
                quad.for_vectors(
                    simd,
                    whole,
                    #[inline(always)]
                    |vector, keys| {
                        for row in 0..ROWS {
                            let channels = *q.get_unchecked(rows[row] * q_pitch + vector);
                            for key in 0..QUAD {
                                sums[row][key] = simd.mul_add(channels, keys[key], sums[row][key]);
                            }
                        }
                    },
                );
                for row in 0..ROWS {
                    let sums = simd.sum_each(sums[row]);
                    for key in 0..QUAD {
                        *scores.get_unchecked_mut(rows[row] * pitch + quad.column(key)) = sums[key];
                    }
                }
            },
        );
    }
}

/// `O += P·V`, likewise.
pub(crate) struct MultiplyPv<'a, V> {
    pub o: (&'a mut [V], usize),
    pub p: (&'a [f32], usize),
}

impl<S: Simd> Pass<S> for MultiplyPv<'_, S::Vector> {
    fn check(&self, rows: usize, vectors: usize, columns: usize) {
        assert!(has_rows(self.o.0, self.o.1, rows, vectors) && has_rows(self.p.0, self.p.1, rows, columns));
    }

    #[inline(always)]
    unsafe fn apply<T: Stored, const ROWS: usize>(&mut self, simd: S, run: Run<'_, T>, rows: [usize; ROWS]) {
        let (o, pitch) = (&mut *self.o.0, self.o.1);
        // SAFETY: the caller's promise.
        unsafe { multiply_pv(simd, run, run.first.width() / S::LANES, (self.p, rows), o, rows.map(|row| row * pitch)) };
    }

    #[inline(always)]
    unsafe fn apply_narrow<T: Stored, const ROWS: usize, const WHOLE: usize>(
        &mut self,
        simd: S,
        run: Run<'_, T>,
        rows: [usize; ROWS],
    ) {
        let mut sums = [[simd.zero(); NARROW]; ROWS];
        // SAFETY: the caller's promise.
        unsafe {
            multiply_pv(simd, run, WHOLE, (self.p, rows), sums.as_flattened_mut(), from_fn(|row| row * NARROW));
            for vector in 0..WHOLE + 1 {
                if vector * S::LANES < run.first.width() {
                    for row in 0..ROWS {
                        let total = self.o.0.get_unchecked_mut(rows[row] * self.o.1 + vector);
                        *total = simd.add(*total, sums[row][vector]);
                    }
                }
            }
        }
    }
}

/// Adds the products of some `rows` of P to those of `o` that start at `firsts`.
///
/// # Safety
/// As for [`Pass::apply`] and [`Quad::for_vectors`].
#[inline(always)]
unsafe fn multiply_pv<S: Simd, T: Stored, const ROWS: usize>(
    simd: S,
    run: Run<'_, T>,
    whole: usize,
    ((weights, pitch), rows): ((&[f32], usize), [usize; ROWS]),
    o: &mut [S::Vector],
    firsts: [usize; ROWS],
) {
    // Few rows have too little else to do while they wait for the sum of the quad before.
    let adds_last = (ROWS == 1 || (ROWS == 2 && whole < NARROW)) && run.count != 1;
    run.for_quads(
        simd,
        whole,
        #[inline(always)]
        // SAFETY: the caller's promises.
        |quad| unsafe {
            let mut p = [[simd.zero(); QUAD]; ROWS];
            for row in 0..ROWS {
                for key in 0..QUAD {
                    p[row][key] = simd.splat(*weights.get_unchecked(rows[row] * pitch + quad.column(key)));
                }
            }
            quad.for_vectors(
                simd,
                whole,
                #[inline(always)]
                |vector, values| {
                    for row in 0..ROWS {
                        let sum = o.get_unchecked_mut(firsts[row] + vector);
                        let mut total = if adds_last { simd.zero() } else { *sum };
                        for key in 0..QUAD {
                            total = simd.mul_add(p[row][key], values[key], total);
                        }
                        *sum = if adds_last { simd.add(*sum, total) } else { total };
                    }
                },
            );
        },
    );
}
