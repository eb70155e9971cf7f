//! The two products of the streamed kernel, each on four keys or values at a time.

use std::ops::Range;

use crate::simd::{Simd, Stored};

/// Keys that are read side by side.
pub(crate) const QUAD: usize = 4;

/// Four keys or values of one head.
#[derive(Clone, Copy)]
pub(crate) struct Quad<'a, T> {
    /// All of one width.
    keys: [&'a [T]; QUAD],
    /// The first one's place in the block, and the distance to the next one's.
    column: usize,
    quarter: usize,
}

impl<'a, T: Stored> Quad<'a, T> {
    #[inline(always)]
    pub(super) fn new(keys: [&'a [T]; QUAD], column: usize, quarter: usize) -> Self {
        assert!(keys.iter().all(|key| key.len() == keys[0].len()));
        Self { keys, column, quarter }
    }

    /// Other keys in the same places.
    #[inline(always)]
    pub(super) fn with<'b, U: Stored>(self, keys: [&'b [U]; QUAD]) -> Quad<'b, U> {
        Quad::new(keys, self.column, self.quarter)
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
        self.column + key * self.quarter
    }

    /// Shows `each` one vector of channels from every key at a time, with its number.
    #[inline(always)]
    fn for_vectors<S: Simd>(&self, simd: S, mut each: impl FnMut(usize, [S::Vector; QUAD])) {
        let (whole, mut loaded) = (self.width() / S::LANES, [simd.zero(); QUAD]);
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

/// One of the two products. With narrow heads, checking each index would take longer than the arithmetic.
pub(crate) trait Pass<S: Simd> {
    /// Panics unless it has so many rows, with so many vectors of channels and so many scores.
    fn check(&self, rows: usize, vectors: usize, columns: usize);

    /// Multiplies a quad with `ROWS` rows from `first_row` on.
    ///
    /// # Safety
    /// [`check`](Self::check) must have covered those rows, and the quad's channels and columns.
    unsafe fn apply<T: Stored, const ROWS: usize>(&mut self, simd: S, quad: Quad<'_, T>, first_row: usize);

    /// # Safety
    /// Likewise.
    #[inline(always)]
    unsafe fn apply_to_all<T: Stored>(&mut self, simd: S, quad: Quad<'_, T>, rows: Range<usize>) {
        let mut row = rows.start;
        // SAFETY: the caller's promise.
        unsafe {
            while S::REGISTERS >= 32 && row + 4 <= rows.end {
                self.apply::<T, 4>(simd, quad, row);
                row += 4;
            }
            while row + 2 <= rows.end {
                self.apply::<T, 2>(simd, quad, row);
                row += 2;
            }
            if row < rows.end {
                self.apply::<T, 1>(simd, quad, row);
            }
        }
    }
}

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
    unsafe fn apply<T: Stored, const ROWS: usize>(&mut self, simd: S, quad: Quad<'_, T>, first_row: usize) {
        let ((q, q_pitch), (scores, pitch)) = (self.q, (&mut *self.scores.0, self.scores.1));
        let mut sums = [[simd.zero(); QUAD]; ROWS];
        quad.for_vectors(
            simd,
            #[inline(always)]
            |vector, keys| {
                for row in 0..ROWS {
                    // SAFETY: the caller's promise.
                    let channels = unsafe { *q.get_unchecked((first_row + row) * q_pitch + vector) };
                    for key in 0..QUAD {
                        sums[row][key] = simd.mul_add(channels, keys[key], sums[row][key]);
                    }
                }
            },
        );
        for row in 0..ROWS {
            let sums = simd.sum_each(sums[row]);
            for key in 0..QUAD {
                // SAFETY: the caller's promise.
                unsafe { *scores.get_unchecked_mut((first_row + row) * pitch + quad.column(key)) = sums[key] };
            }
        }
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
    unsafe fn apply<T: Stored, const ROWS: usize>(&mut self, simd: S, quad: Quad<'_, T>, first_row: usize) {
        let ((o, o_pitch), (weights, pitch)) = ((&mut *self.o.0, self.o.1), self.p);
        let mut p = [[simd.zero(); QUAD]; ROWS];
        for row in 0..ROWS {
            for key in 0..QUAD {
                // SAFETY: the caller's promise.
                p[row][key] =
                    simd.splat(unsafe { *weights.get_unchecked((first_row + row) * pitch + quad.column(key)) });
            }
        }
        quad.for_vectors(
            simd,
            #[inline(always)]
            |vector, values| {
                for row in 0..ROWS {
                    // SAFETY: the caller's promise.
                    let sum = unsafe { o.get_unchecked_mut((first_row + row) * o_pitch + vector) };
                    let mut total = *sum;
                    for key in 0..QUAD {
                        total = simd.mul_add(p[row][key], values[key], total);
                    }
                    *sum = total;
                }
            },
        );
    }
}
