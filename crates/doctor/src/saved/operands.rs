//! One head's q, k and v, as a kernel with some faults reads them.

use std::sync::Arc;

use itertools::{Itertools, iproduct};
use ndarray::Array2;

use super::fault::{Fault, HeadMap, Operand, Transpose};
use super::memo::Memo;
use super::real::{Real, by_rows, row};
use super::swizzle::{Mismatch, PERIOD};
use crate::AttentionCall;

/// Theories are tried in the order of their operands, so few are wanted at once.
const KEPT: usize = 6;

/// What the faults of a theory do to one operand. Theories with equal readings share its matrix.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Reading {
    head: Option<HeadMap>,
    is_of_first_sequence: bool,
    moves: Vec<Move>,
    kept: Option<usize>,
    is_absolute: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Move {
    Transposed(Transpose),
    Swizzled(Mismatch),
}

impl Reading {
    pub(super) fn new(operand: Operand, faults: &[Fault]) -> Self {
        let (mut reading, [is_q, is_k, is_v]) =
            (Self::default(), [Operand::Q, Operand::K, Operand::V].map(|other| other == operand));
        for &fault in faults {
            match fault {
                Fault::Head(map) if !is_q => reading.head = Some(map),
                Fault::FirstSequence { of_keys } => reading.is_of_first_sequence = is_v || is_k && of_keys,
                Fault::KTransposed(how) if is_k => reading.moves.push(Move::Transposed(how)),
                Fault::VTransposed(how) if is_v => reading.moves.push(Move::Transposed(how)),
                Fault::Swizzled(operands, how) if operands.contains(&operand) => {
                    reading.moves.push(Move::Swizzled(how))
                }
                Fault::Channels { kept, of_scores, of_output } if is_q && of_scores || is_v && of_output => {
                    reading.kept = Some(kept)
                }
                _ => {}
            }
        }
        reading
    }

    /// The same elements without their signs.
    pub(super) fn absolute(self) -> Self {
        Self { is_absolute: true, ..self }
    }
}

pub(super) struct Operands<'a, T> {
    pub call: &'a AttentionCall,
    pub place: (usize, usize),
    /// Each with the channels that were asked for, unless those were all.
    memo: Memo<(Operand, Reading, Option<Vec<usize>>), T>,
    /// Those that no fault has touched, from which the others are made.
    originals: Memo<(Operand, usize, usize), T>,
}

impl<'a, T: Real> Operands<'a, T> {
    pub(super) fn new(call: &'a AttentionCall, place: (usize, usize)) -> Self {
        Self { call, place, memo: Memo::new(KEPT), originals: Memo::new(KEPT) }
    }

    /// Every row, with only these `channels` if any are named.
    pub(super) fn read(&self, operand: Operand, reading: Reading, channels: Option<&[usize]>) -> Arc<Array2<T>> {
        let original = self.original(operand, &reading);
        if reading.moves.is_empty() && reading.kept.is_none() && !reading.is_absolute && channels.is_none() {
            return original;
        }
        self.memo.get((operand, reading.clone(), channels.map(Vec::from)), || {
            let all = (0..original.ncols()).collect_vec();
            let channels = channels.unwrap_or(&all);
            let mut matrix = match reading.moves.split_last() {
                None => gather(&original, channels, 1, |at| at),
                Some((last, earlier)) => {
                    let moved = earlier.iter().fold(original, |matrix, how| Arc::new(how.apply(&matrix, &all)));
                    last.apply(&moved, channels)
                }
            };
            for index in channels.iter().positions(|&channel| reading.kept.is_some_and(|kept| channel >= kept)) {
                matrix.column_mut(index).fill(T::zero());
            }
            if reading.is_absolute { matrix.mapv_into(T::abs) } else { matrix }
        })
    }

    /// The unused part of a cache reads as zeros, whatever it holds.
    fn original(&self, operand: Operand, reading: &Reading) -> Arc<Array2<T>> {
        let (call, shape, head) = (self.call, self.call.shape(), self.place.1);
        let batch = if reading.is_of_first_sequence { 0 } else { self.place.0 };
        let kv_head = match reading.head {
            None => head / shape.group_size(),
            Some(HeadMap::Modulo) => head % shape.kv_heads,
            Some(HeadMap::ByKvHeads) => (head / shape.kv_heads).min(shape.kv_heads - 1),
            Some(HeadMap::First) => 0,
        };
        let (tensor, head, used) = match operand {
            Operand::Q => (&call.q, head, shape.q_len),
            Operand::K => (&call.k, kv_head, call.kv_length(batch)),
            Operand::V => (&call.v, kv_head, call.kv_length(batch)),
            Operand::Weights | Operand::Out => unreachable!("{operand:?} is no input"),
        };
        self.originals.get((operand, batch, head), || {
            by_rows((tensor.shape()[1], tensor.shape()[3]), |position, row| {
                let given = if position < used { tensor.row([batch, position, head]) } else { &[] };
                row.iter_mut().zip(given).for_each(|(value, &given)| *value = T::of(given.into()));
            })
        })
    }
}

impl Move {
    fn apply<T: Real>(self, matrix: &Array2<T>, channels: &[usize]) -> Array2<T> {
        let (rows, columns) = matrix.dim();
        match self {
            Self::Swizzled(how) => gather(matrix, channels, PERIOD, |at| how.source(at, columns)),
            Self::Transposed(Transpose::Blocks(n)) => {
                gather(matrix, channels, n, |(row, column)| (row / n * n + column % n, column / n * n + row % n))
            }
            Self::Transposed(how) => Array2::from_shape_fn((rows, channels.len()), |(row, index)| {
                let [across, down] = [row * columns + channels[index], channels[index] * rows + row];
                matrix[if how == Transpose::Strides {
                    (down / columns, down % columns)
                } else {
                    (across % rows, across / rows)
                }]
            }),
        }
    }
}

/// Takes each element from its `source`, which repeats after `period` rows. Beyond the matrix, a tile holds zeros.
fn gather<T: Real>(
    matrix: &Array2<T>,
    channels: &[usize],
    period: usize,
    source: impl Fn((usize, usize)) -> (usize, usize),
) -> Array2<T> {
    let (rows, columns) = matrix.dim();
    let offset = |(row, column): (usize, usize)| if column < columns { row * columns + column } else { usize::MAX };
    let offsets = iproduct!(0..period.min(rows), channels).map(|(row, &channel)| offset(source((row, channel))));
    let (offsets, values) = (offsets.collect_vec(), matrix.as_slice().expect("every matrix here is row-major"));
    by_rows((rows, channels.len()), |index, row| {
        let (tile, offsets) = (&values[index / period * period * columns..], &offsets[index % period * row.len()..]);
        row.iter_mut().zip(offsets).for_each(|(value, &at)| *value = tile.get(at).copied().unwrap_or(T::zero()));
    })
}

/// Some rows of a matrix.
pub(super) fn take_rows<T: Real>(matrix: &Array2<T>, rows: &[usize]) -> Array2<T> {
    let mut values = Vec::with_capacity(rows.len() * matrix.ncols());
    rows.iter().for_each(|&index| values.extend_from_slice(row(matrix, index)));
    Array2::from_shape_vec((rows.len(), matrix.ncols()), values).expect("each row is whole")
}
