//! The kernel that scales the dQ accumulator, transposes it if need be, and rounds it into dQ. A warp has 16 queries.
//!
//! Further CTAs add up any [parts](super::parts) of dK and dV, since each launch costs the host some microseconds.

use heedful_core::{DeviceView, Problem};
use heedful_ptx::instruction::WARP_THREADS;
use heedful_ptx::tile::{Accumulator, Packed, WARP_ROWS};
use heedful_ptx::{Kernel, Module, Target, arguments};

use super::parts::PartSums;
use super::{DqAccumulator, DqOrder, OwnTile, QueryTiles};
use crate::kernels::sequences::{Batch, Ragged, Sequence};
use crate::kernels::strided::{Place, Rows};
use crate::{Step, Variant};

/// Those of a wide head that are rounded at once.
const WIDE_COLUMNS: u32 = 64;

arguments! {
    struct PostprocessParams => PostprocessParamsInKernel {
        dq_accum: DqAccumulator,
        dq: Rows,
        scale: f32,
        dk_and_dv: [PartSums; 2],
    }
}

pub(crate) fn step(
    tiles: QueryTiles,
    problem: &Problem,
    dq_accum: DqAccumulator,
    ragged: Option<Ragged>,
    dq: &DeviceView,
    dk_and_dv: [PartSums; 2],
) -> Step {
    let params = PostprocessParams { dq_accum, dq: Rows::new(dq), scale: problem.scale() as f32, dk_and_dv };
    let quads = dk_and_dv[0].quads.max(dk_and_dv[1].quads);
    let ctas = dq_accum.records as u32 + (quads as u32).div_ceil(threads(tiles));
    let variant = Variant::BackwardPostprocess(tiles.of_dq());
    Step::launch(variant, ctas, &params).and(Some(Sequence::of(problem))).and(ragged)
}

fn threads(tiles: QueryTiles) -> u32 {
    tiles.queries / WARP_ROWS * WARP_THREADS
}

pub(crate) fn module(tiles: QueryTiles) -> Module {
    let k = &Kernel::new(format!("heedful_after_backward_{tiles}"), Target::Sm80, threads(tiles));
    let (params, batch) = (k.argument::<PostprocessParams>("params"), Batch::declare(k, tiles.ragged));

    let further = k.cta() - params.dq_accum.records;
    k.if_(further.lt(0).uniform(), || {
        params.dq_accum.with_tile(params.dq_accum.number_of_cta(), tiles, &batch, |tile| round(tiles, &params, tile))
    })
    .otherwise(|| {
        for (parts, dtype) in params.dk_and_dv.iter().zip([tiles.dtypes.k, tiles.dtypes.v]) {
            parts.add_up(dtype, further * k.threads() as i32 + k.thread());
        }
    });
    k.finish()
}

fn round<'k>(
    tiles: QueryTiles,
    params: &PostprocessParamsInKernel<'k>,
    OwnTile { span, head, first_query, record }: OwnTile<'k>,
) {
    let k = head.kernel();
    let (first_row, dq) = (k.thread() / WARP_THREADS as i32 * WARP_ROWS as i32, params.dq_accum.tile(tiles, record));
    let places = Accumulator::rows_of_thread(k).map(|row| Place {
        exists: (first_row + row).lt(span.sequence.q_len - first_query),
        index: [span.batch, span.first_row + first_query + first_row + row, head],
    });
    let round_transposed = || {
        let transposed_square = |channel| {
            let halves = [0, 8].map(|row| dq.offset(tiles.dq_offset(channel, first_row + row).widen()));
            let mut square = Accumulator::read_raw(&halves);
            square.scale_rows([params.scale; 2]);
            square.pack(tiles.dtypes.q)
        };
        let squares: Vec<_> = (0..tiles.width).step_by(WARP_ROWS as usize).map(transposed_square).collect();
        params.dq.store_packed(&Packed::from_transposes(&squares), places, k.value(0));
    };
    match tiles.order {
        DqOrder::Transposed => round_transposed(),
        DqOrder::Delivered => {
            let has_come = params.dq_accum.turn(record, k.value(0)).load::<i32>().ne(0);
            k.if_(has_come.uniform(), round_transposed).otherwise(|| {
                params.dq.store_packed(&Packed::zeros(k, tiles.dtypes.q, tiles.width), places, k.value(0))
            });
        }
        DqOrder::None => unreachable!("its main kernel writes dQ"),
        DqOrder::ByRegister if !tiles.is_wide() => {
            let own = dq.offset((first_row * (tiles.width * 4) as i32).widen());
            let mut rows = Accumulator::read_added(own, tiles.width);
            rows.scale_rows([params.scale; 2]);
            params.dq.store(tiles.dtypes.q, &rows, places, k.value(0));
        }
        DqOrder::ByRegister => k.for_rolled(tiles.width as i32, WIDE_COLUMNS as i32, |column| {
            let own = dq.offset(((first_row * tiles.width as i32 + column * WARP_ROWS as i32) * 4).widen());
            let mut rows = Accumulator::read_added(own, WIDE_COLUMNS);
            rows.scale_rows([params.scale; 2]);
            params.dq.store(tiles.dtypes.q, &rows, places, column);
        }),
    }
}
