//! The kernel that writes each query's [`Note`]s and clears its sums. A block has a tile, and eight lanes a row.

use std::f32::consts::LOG2_E;

use heedful_core::{Backward, DeviceView, Extra};
use heedful_ptx::instruction::{Float, Global};
use heedful_ptx::{Kernel, Module, Target, Val, arguments};

use super::{Ledger, Note, OwnTile, QueryTiles};
use crate::kernels::scoring::Dropout;
use crate::kernels::sequences::{Batch, Ragged, Sequence};
use crate::kernels::strided::{RowOrder, Rows, RowsInKernel, Table};
use crate::plan::PIECE_BYTES;
use crate::{Features, Step, Variant};

const LANES_PER_ROW: u32 = 8;

arguments! {
    struct Call => CallInKernel {
        ledger: Ledger,
        out: Rows,
        dout: Rows,
        order: RowOrder<i32>,
        lse: Table,
        dlse: Table,
        /// Takes a log-sum-exp to a [`Note::Offset`].
        to_offset: f32,
        sinks: Table,
        /// Each row's share of its sink's gradient, in the order of the log-sum-exp; null if it is not wanted.
        sink_terms: Global,
    }
}

/// What the kernel reads and writes, in layouts that it can take.
pub(crate) struct Operands {
    pub ledger: Ledger,
    pub out: DeviceView,
    pub dout: DeviceView,
    pub sink_terms: Option<u64>,
    pub ragged: Option<Ragged>,
}

pub(crate) fn step(tiles: QueryTiles, backward: &Backward<DeviceView>, operands: &Operands) -> Step {
    let (attention, problem) = (backward.attention(), backward.attention().problem());
    let call = Call {
        ledger: operands.ledger,
        out: Rows::new(&operands.out),
        dout: Rows::new(&operands.dout),
        order: RowOrder::of(problem),
        lse: Table::new(Some(&backward.output().lse)),
        dlse: Table::new(backward.dlse()),
        to_offset: if Features::of(problem).change_scores() { -1.0 } else { -LOG2_E },
        sinks: Table::new(attention.extras().get(Extra::Sinks)),
        sink_terms: Global(operands.sink_terms.unwrap_or(0)),
    };
    Step::launch(Variant::BeforeBackward(tiles), call.ledger.records as u32, &call)
        .and(Some(Sequence::of(problem)))
        .and(operands.ragged)
        .and(Dropout::of(attention))
}

pub(crate) fn module(tiles: QueryTiles) -> Module {
    let threads = tiles.queries * LANES_PER_ROW;
    let k = &Kernel::new(format!("heedful_before_backward_{tiles}"), Target::Sm80, threads);
    let (call, batch) = (k.argument::<Call>("call"), Batch::declare(k, tiles.ragged));
    let dropout = tiles.dropout.then(|| k.argument::<Dropout>("dropout"));

    call.ledger.with_own_tile(k, tiles, &batch, |OwnTile { span, head, first_query, record }| {
        let (row, lane) = (k.thread() / LANES_PER_ROW as i32, k.thread() % LANES_PER_ROW as i32);
        let exists = row.lt(span.sequence.q_len - first_query);
        let index = [span.batch, span.first_row + first_query + row, head];
        let (number, leads) = (call.order.number(index), lane.eq(0));
        // Rows that belong to no sequence are padding, and may hold anything.
        let counts = exists & batch.is_claimed(&span);
        let lse = call.lse.entry_if(number, counts & leads, f32::NEG_INFINITY);
        let dlse = call.dlse.entry_if(number, counts & leads, 0.0);
        let mean = dot(tiles.dtype, tiles.v_width, [call.out, call.dout], index, counts, lane) - dlse;

        let sums = call.ledger.sums(tiles, record).offset((k.thread() * 16).widen());
        for offset in (0..tiles.sum_bytes()).step_by(16 * threads as usize) {
            sums.offset(i64::from(offset)).store_vector([k.value(0u32); 4]);
        }

        k.if_(leads, || {
            let notes = call.ledger.notes(tiles, record).offset((row * 4).widen());
            let note = |note| notes.offset(i64::from(tiles.note_offset(note)));
            let sees_nothing = lse.eq(f32::NEG_INFINITY);
            note(Note::Offset).store(sees_nothing.select::<f32>(lse, lse * call.to_offset));
            note(Note::Mean).store(sees_nothing.select::<f32>(0.0, mean));
            if let Some([first, second]) = dropout.map(|dropout| dropout.row(number)) {
                note(Note::FirstWord).store(first);
                note(Note::SecondWord).store(second);
            }
            k.if_(exists & call.sink_terms.is_given(), || {
                let sink = call.sinks.entry_if(head.widen(), k.value(true), 0.0);
                let term = -((sink - lse) * LOG2_E).exp2() * mean;
                call.sink_terms
                    .offset(number * 4)
                    .store((sees_nothing | sink.eq(f32::NEG_INFINITY)).select::<f32>(0.0, term));
            });
        });
    });
    k.finish()
}

/// The dot product of a row of two tensors, in each of its lanes.
fn dot<'k>(
    dtype: Float,
    width: u32,
    tensors: [RowsInKernel<'k>; 2],
    index: [Val<'k, i32>; 3],
    exists: Val<'k, bool>,
    lane: Val<'k, i32>,
) -> Val<'k, f32> {
    let (rows, columns) = (tensors.map(|tensor| tensor.row(index)), exists.select::<i32>(tensors[0].columns, 0));
    let at = |column: Val<'k, i32>| rows.map(|row| row.offset((column * dtype.bytes() as i32).widen()));
    let piece = PIECE_BYTES as i32 / dtype.bytes() as i32;
    let in_pieces = columns & -piece;
    let left_over = in_pieces + lane;
    let [left, right] = at(left_over).map(|element| match dtype {
        Float::Half(half) => half.widen(element.load_if(left_over.lt(columns), 0)),
        Float::Single => element.load_if(left_over.lt(columns), 0.0),
    });
    let mut sum = left * right;
    for first in (0..width as i32).step_by(LANES_PER_ROW as usize * piece as usize) {
        let column = lane * piece + first;
        let [left, right] = at(column).map(|piece| {
            piece.load_vector_if::<4>(column.lt(in_pieces)).into_iter().flat_map(|word| match dtype {
                Float::Half(half) => half.unpack(word).into(),
                Float::Single => vec![word.cast()],
            })
        });
        sum = left.zip(right).fold(sum, |sum, (left, right)| left.mul_add(right, sum));
    }
    [1, 2, 4].into_iter().fold(sum, |sum, lanes| sum + sum.of_lane_xor(lanes))
}
