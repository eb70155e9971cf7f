//! The score options on a panel. They have keys along the lanes, as a bias does, and are transposed here.

use std::ops::Range;

use crate::head::Head;
use crate::interpreter::{Site, Transform};
use crate::plan::Parts;
use crate::scoring::{Inside, Scorer, offset_by, unhidden};
use crate::simd::{MAX_LANES, Simd};

/// A panel's offsets as `[row][pitch]` vectors, for whole vectors of rows.
#[derive(Clone, Copy)]
pub(super) struct Offsets<'a, S: Simd> {
    vectors: &'a [S::Vector],
    pitch: usize,
}

/// The part of `keys` that is not hidden from all `rows`, and its offsets, written in `memory` unless all are zero.
pub(super) fn visible<'a, S: Simd>(
    scorer: &mut Scorer<'_, S>,
    head: &Head,
    place @ [rows, keys]: [&Range<usize>; 2],
    memory: &'a mut [S::Vector],
) -> (Range<usize>, Option<Offsets<'a, S>>) {
    let Inside::Shown(program) = scorer.inside(head, 1, place) else { return (0..0, None) };
    // The product hides what is outside the band, but a transform may bring that back.
    if program.is_none() && (scorer.scoring.transform().is_none() || head.sees_all(rows, keys)) {
        return (keys.clone(), None);
    }
    let pitch = keys.len().div_ceil(S::LANES);
    let memory = &mut memory[..rows.len().next_multiple_of(S::LANES) * pitch];
    let (written, padding) = memory.split_at_mut(rows.len() * pitch);
    scorer.write_offsets(program, head, place, written, pitch);
    bytemuck::fill_zeroes(padding);
    let visible = unhidden(scorer.simd, written, pitch, keys);
    let vectors = &memory[(visible.start - keys.start) / S::LANES..];
    (visible, Some(Offsets { vectors, pitch }))
}

/// Transforms `[key][vector of rows]` products, which are followed by room for whole vectors of keys. `staging` has
/// room for one vector of rows.
pub(super) fn transform<S: Simd>(
    scorer: &mut Scorer<'_, S>,
    transform: &Transform,
    head: &Head,
    [rows, keys]: [&Range<usize>; 2],
    [scores, staging]: [&mut [S::Vector]; 2],
) {
    let (simd, [width, pitch]) = (scorer.simd, [rows, keys].map(|range| range.len().div_ceil(S::LANES)));
    if transform.ignores_places {
        let site = Site { rows: 0..keys.len(), keys: 0..width * S::LANES, ..Site::default() };
        return scorer.interpreter.run(&transform.alone, &site, &mut [scores], width, None);
    }
    let (columns, by_keys, by_rows) = (Parts::of(rows.clone(), S::LANES), [width, S::LANES * width], [pitch, 1]);
    for column in 0..width {
        transpose(simd, pitch, (&scores[column..], by_keys), (staging, by_rows));
        scorer.interpreter.run(&transform.alone, &head.site([&columns.get(column), keys]), &mut [staging], pitch, None);
        transpose(simd, pitch, (staging, by_rows), (&mut scores[column..], by_keys));
    }
}

/// Transposes `count` squares. Each side has the stride between the vectors of a square, and that between squares.
fn transpose<S: Simd>(
    simd: S,
    count: usize,
    (from, [from_pitch, from_step]): (&[S::Vector], [usize; 2]),
    (to, [to_pitch, to_step]): (&mut [S::Vector], [usize; 2]),
) {
    simd.enter(
        #[inline(always)]
        || {
            for nth in 0..count {
                let square = transposed_square(simd, &from[nth * from_step..], from_pitch);
                for lane in 0..S::LANES {
                    to[nth * to_step + lane * to_pitch] = square[lane];
                }
            }
        },
    );
}

#[inline(always)]
fn transposed_square<S: Simd>(simd: S, from: &[S::Vector], pitch: usize) -> [S::Vector; MAX_LANES] {
    let mut square = [simd.zero(); MAX_LANES];
    for lane in 0..S::LANES {
        square[lane] = from[lane * pitch];
    }
    simd.transpose(&mut square);
    square
}

/// Multiplies `[key][vector of rows]` by `factor`, adds any offsets, and raises `row_max` to the results.
#[inline(always)]
pub(super) fn finish_scores<S: Simd, const N: usize>(
    simd: S,
    factor: f32,
    offsets: Option<Offsets<'_, S>>,
    scores: &mut [[S::Vector; N]],
    mut row_max: [S::Vector; N],
) -> [S::Vector; N] {
    let factor = simd.splat(factor);
    let Some(Offsets { vectors, pitch }) = offsets else {
        for line in scores {
            for column in 0..N {
                line[column] = simd.mul(line[column], factor);
                row_max[column] = simd.max(row_max[column], line[column]);
            }
        }
        return row_max;
    };
    for (index, scores) in scores.chunks_mut(S::LANES).enumerate() {
        for (column, highest) in row_max.iter_mut().enumerate() {
            let square = transposed_square(simd, &vectors[column * S::LANES * pitch + index..], pitch);
            for (line, &offset) in scores.iter_mut().zip(&square[..S::LANES]) {
                line[column] = offset_by(simd, simd.mul(line[column], factor), offset);
                *highest = simd.max(*highest, line[column]);
            }
        }
    }
    row_max
}
