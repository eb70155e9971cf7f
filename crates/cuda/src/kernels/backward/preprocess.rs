//! The kernel that writes each query's [`RowStat`]s and clears the dQ accumulator. A CTA has a block of queries, and
//! eight lanes a row.

use std::f32::consts::{LN_2, LOG2_E};

use heedful_core::{Backward, DeviceView, Extra, coarse};
use heedful_ptx::instruction::{Float, Global};
use heedful_ptx::{Kernel, Module, Target, Val, arguments};

use super::{ADDING_WARPS, DqAccumulator, DqOrder, OwnTile, QueryTiles, RowStat};
use crate::kernels::scoring::Dropout;
use crate::kernels::sequences::{Batch, Ragged, Sequence};
use crate::kernels::strided::{RowOrder, Rows, RowsInKernel, Table};
use crate::plan::PIECE_BYTES;
use crate::{Step, Variant};

const LANES_PER_ROW: u32 = 8;

arguments! {
    /// What the caller has for each row, in the order of the LSE.
    pub(crate) struct RowInputs => RowInputsInKernel {
        pub order: RowOrder<i32>,
        pub lse: Table,
        pub dlse: Table,
        coarse_limit: f32,
        /// Each row's share of its sink's gradient; null if that is not wanted.
        sink_terms: Global,
    }
}

impl RowInputs {
    pub(crate) fn new(backward: &Backward<DeviceView>, sink_terms: Option<u64>) -> Self {
        let problem = backward.attention().problem();
        Self {
            order: RowOrder::of(problem),
            lse: Table::new(Some(&backward.output().lse)),
            dlse: Table::new(backward.dlse()),
            coarse_limit: coarse::limit_on_gpu(problem),
            sink_terms: Global(sink_terms.unwrap_or(0)),
        }
    }
}

impl<'k> RowInputsInKernel<'k> {
    pub(super) fn is_coarse(&self, lse: Val<'k, f32>) -> Val<'k, bool> {
        lse.abs().gt(self.coarse_limit) & lse.abs().lt(f32::INFINITY)
    }

    pub(super) fn write_sink_term(&self, row: Val<'k, i64>, exists: Val<'k, bool>, term: Val<'k, f32>) {
        row.kernel().if_(exists & self.sink_terms.is_given(), || self.sink_terms.offset(row * 4).store(term));
    }
}

arguments! {
    struct PreprocessParams => PreprocessParamsInKernel {
        dq_accum: DqAccumulator,
        given: RowInputs,
        out: Rows,
        dout: Rows,
        sinks: Table,
    }
}

/// What the kernel reads and writes, in layouts that it can take.
pub(crate) struct PreprocessOperands {
    pub dq_accum: DqAccumulator,
    pub given: RowInputs,
    pub out: DeviceView,
    pub dout: DeviceView,
    pub ragged: Option<Ragged>,
}

pub(crate) fn step(tiles: QueryTiles, backward: &Backward<DeviceView>, operands: &PreprocessOperands) -> Step {
    let (attention, problem) = (backward.attention(), backward.attention().problem());
    let params = PreprocessParams {
        dq_accum: operands.dq_accum,
        given: operands.given,
        out: Rows::new(&operands.out),
        dout: Rows::new(&operands.dout),
        sinks: Table::new(attention.extras().get(Extra::Sinks)),
    };
    Step::launch(Variant::BackwardPreprocess(tiles), params.dq_accum.records as u32, &params)
        .and(Some(Sequence::of(problem)))
        .and(operands.ragged)
        .and_seeded(Dropout::of(attention))
}

pub(crate) fn module(tiles: QueryTiles) -> Module {
    let threads = tiles.queries * LANES_PER_ROW;
    let k = &Kernel::new(format!("heedful_before_backward_{tiles}"), Target::Sm80, threads);
    let (params, batch) = (k.argument::<PreprocessParams>("params"), Batch::declare(k, tiles.ragged));
    let dropout = tiles.dropout.then(|| k.argument::<Dropout>("dropout"));
    let (PreprocessParamsInKernel { dq_accum, given, .. }, is_coarse) = (params, k.var(false));

    let own = dq_accum.number_of_cta();
    dq_accum.with_tile(own, tiles, &batch, |OwnTile { span, head, first_query, record }| {
        let (row, lane) = (k.thread() / LANES_PER_ROW as i32, k.thread() % LANES_PER_ROW as i32);
        let exists = row.lt(span.sequence.q_len - first_query);
        let index = [span.batch, span.first_row + first_query + row, head];
        let (number, leads) = (given.order.number(index), lane.eq(0));
        // Rows that belong to no sequence are padding, and may hold anything.
        let counts = exists & batch.is_claimed(&span);
        let lse = given.lse.entry_if(number, counts & leads, f32::NEG_INFINITY);
        let dlse = given.dlse.entry_if(number, counts & leads, 0.0);
        // delta = dO·O − dLSE
        let delta = dot(tiles.dtypes.out, tiles.v_width, [params.out, params.dout], index, counts, lane) - dlse;
        is_coarse.set(given.is_coarse(lse));

        let dq = dq_accum.tile(tiles, record).offset((k.thread() * 16).widen());
        k.if_(k.thread().lt(ADDING_WARPS as i32), || dq_accum.turn(record, k.thread()).store(k.value(0)));
        let cleared = if tiles.order == DqOrder::Delivered { 0 } else { tiles.dq_bytes() };
        for offset in (0..cleared).step_by(16 * threads as usize) {
            dq.offset(i64::from(offset)).store_vector([k.value(0u32); 4]);
        }

        k.if_(leads, || {
            let (stat, sees_nothing) = (|stat| dq_accum.stat(tiles, record, stat, row), lse.eq(f32::NEG_INFINITY));
            stat(RowStat::RowMax).store(k.value(0.0));
            let mut subtracted = lse;
            if tiles.has_normaliser() {
                let divided = (lse.gt(0.0) & lse.le(given.coarse_limit)).select(lse, 0.0);
                stat(RowStat::Normaliser).store(exp(-divided));
                subtracted = lse - divided;
            }
            stat(RowStat::Offset).store(sees_nothing.select::<f32>(lse, subtracted * -LOG2_E));
            stat(RowStat::Delta).store(sees_nothing.select::<f32>(0.0, delta));
            if let Some([first, second]) = dropout.map(|dropout| dropout.row(number)) {
                stat(RowStat::DropoutFirst).store(first);
                stat(RowStat::DropoutSecond).store(second);
            }
            let sink = params.sinks.entry_if(head.widen(), exists, f32::NEG_INFINITY);
            let term = -((sink - lse) * LOG2_E).exp2() * delta;
            given.write_sink_term(number, exists, (sees_nothing | sink.eq(f32::NEG_INFINITY)).select(0.0, term));
        });
    });

    let flag: Val<'_, i32> = k.sync_cta_any(is_coarse.get()).select(1, 0);
    k.if_(k.thread().eq(0), || {
        dq_accum.flags.offset(own.widen() * 4).store(flag);
        k.if_(k.cta().eq(0), || {
            [dq_accum.coarse_tiles, dq_accum.counter].iter().for_each(|word| word.store(k.value(0)))
        });
    });
    k.finish()
}

/// It makes up for the rounding of the exponent in base 2.
fn exp(x: Val<'_, f32>) -> Val<'_, f32> {
    let exponent = x * LOG2_E;
    let power = exponent.exp2();
    (x.mul_add(LOG2_E, -exponent) * LN_2).mul_add(power, power)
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
    let (piece, mut sum) = (PIECE_BYTES as i32 / dtype.bytes() as i32, lane.kernel().value(0.0));
    for first in (0..width as i32).step_by(LANES_PER_ROW as usize * piece as usize) {
        let column = lane * piece + first;
        let [left, right] = rows.map(|row| {
            let words = row.offset((column * dtype.bytes() as i32).widen()).load_vector_if::<4>(column.lt(columns));
            words.into_iter().flat_map(|word| match dtype {
                Float::Fp8(_) => unreachable!("there is no gradient through FP8"),
                Float::Half(half) => half.unpack(word).into(),
                Float::Single => vec![word.cast()],
            })
        });
        sum = left.zip(right).fold(sum, |sum, (left, right)| left.mul_add(right, sum));
    }
    [1, 2, 4].into_iter().fold(sum, |sum, lanes| sum + sum.of_lane_xor(lanes))
}
