//! The kernel that rewrites the [`RowStat`]s of [coarse](heedful_core::coarse) rows, from a pass over their keys.
//!
//! Most calls have none, so the grid is small and each CTA looks through many records. Scores must have the same bits
//! here as in the main kernel, where one unit in the last place may be a factor of millions. They do, since the tensor
//! cores round `mma.sync` as they do `wgmma`, and a product as they do its transpose.

use std::f32::consts::LOG2_E;
use std::fmt;

use heedful_core::coarse::{LEAST_MAGNITUDE, MOST_EXTRA_SLACK};
use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::instruction::{Float, WARP_THREADS};
use heedful_ptx::tile::{Accumulator, FetchedTile, PerRow, Strips, WARP_ROWS};
use heedful_ptx::{Kernel, Module, Target, Val, Var, arguments};

use super::preprocess::RowInputs;
use super::row_sums::{RowSums, finite_or_zero};
use super::{BackwardOperands, DqAccumulator, DqOrder, OwnTile, QueryTiles, RowStat};
use crate::kernels::dtypes;
use crate::kernels::fetch::{self, Inputs};
use crate::kernels::mask::Mask;
use crate::kernels::scoring::{Dropout, DropoutInKernel, ScoreCoords, Scoring};
use crate::kernels::sequences::{Batch, Sequence, Side};
use crate::kernels::softmax::{SoftmaxParams, SoftmaxStats};
use crate::kernels::strided::{Place, Rows, RowsInKernel};
use crate::kernels::visibility::{Blocks, Masks, Visibility};
use crate::plan::PlanBuilder;
use crate::{Features, Variant};

/// Keys in a block. With no more, the widest f32 heads fit in the shared memory of a consumer card.
const KEYS: u32 = 32;
const BLOCKS: Blocks = Blocks { columns: Side::Keys, count: KEYS, are_skipped: false };
/// The channels of wider heads that are fetched at once.
const WIDE_PANEL: u32 = 64;
const MOST_WARPS: u32 = 4;
const CTAS_PER_MULTIPROCESSOR: u32 = 3;

/// One specialisation of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CoarseKernel {
    tiles: QueryTiles,
    features: Features,
}

arguments! {
    pub(super) struct CoarseParams => CoarseParamsInKernel {
        pub dq_accum: DqAccumulator,
        pub given: RowInputs,
        pub dout: Rows,
        pub softmax: SoftmaxParams,
        pub group_size: i32,
        /// −1 where the products must be negated for a negative scale, and else 1.
        pub sign: f32,
    }
}

impl CoarseParams {
    pub(super) fn new(
        attention: &Attention<DeviceView>,
        features: Features,
        dq_accum: DqAccumulator,
        given: RowInputs,
        dout: &DeviceView,
    ) -> Self {
        let problem = attention.problem();
        Self {
            dq_accum,
            given,
            dout: Rows::new(dout),
            softmax: SoftmaxParams::new(attention, None),
            group_size: problem.group_size() as i32,
            sign: if problem.scale() < 0.0 && !features.change_scores() { -1.0 } else { 1.0 },
        }
    }
}

/// What the kernel has for all its rows.
struct Refiner<'k> {
    tiles: QueryTiles,
    inputs: Inputs<'k>,
    params: CoarseParamsInKernel<'k>,
    scoring: Option<Scoring<'k>>,
    visibility: Visibility<'k>,
    /// Whether blocks must start at multiples of their size, as masks need.
    aligns: bool,
    dropout: Option<DropoutInKernel<'k>>,
    /// Q, dO, K and V.
    shared: [FetchedTile<'k>; 4],
}

impl CoarseKernel {
    pub(crate) fn new(tiles: QueryTiles, features: Features) -> Self {
        // It reads every tensor where it lies, and does not touch dQ, so one kernel serves many.
        let Features { ragged, dropout, scores, masks, .. } = features;
        let masks = masks.filter(|&masks| masks != Masks::Packed);
        let features = Features { ragged, dropout, scores, masks, ..Features::default() };
        Self { tiles: QueryTiles { order: DqOrder::ByRegister, ..tiles }, features }
    }

    pub(super) fn plan(
        self,
        builder: &mut PlanBuilder<'_>,
        attention: &Attention<DeviceView>,
        operands: &BackwardOperands,
    ) -> Result<()> {
        let problem = attention.problem();
        let params = CoarseParams::new(attention, self.features, operands.dq_accum, operands.given, &operands.dout);
        let ctas = (builder.card.multiprocessors * CTAS_PER_MULTIPROCESSOR).min(operands.dq_accum.records as u32);
        let launch = fetch::launch(builder, attention, Variant::CoarseRows(self), ctas)?
            .and(Some(params))
            .and(Some(Sequence::of(problem)))
            .and(operands.ragged)
            .and_all(Scoring::plan(builder, attention)?)
            .and_all(Visibility::plan(builder, attention, self.features, BLOCKS)?)
            .and_seeded(Dropout::of(attention));
        builder.push(launch);
        Ok(())
    }

    pub(crate) fn module(self) -> Module {
        let Self { tiles, features } = self;
        let rows = (MOST_WARPS * WARP_ROWS).min(1 << tiles.queries.trailing_zeros());
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm80, rows / WARP_ROWS * WARP_THREADS);
        let (inputs, params) = (Inputs::declare(k, features), k.argument::<CoarseParams>("params"));
        let (batch, scoring) = (Batch::declare(k, features.ragged), Scoring::declare(k, features));
        let (visibility, aligns) = (Visibility::declare(k, features, BLOCKS), features.masks.is_some());
        let dropout = features.dropout.then(|| k.argument::<Dropout>("dropout"));
        k.fit_ctas(1);
        let shared = [
            (tiles.dtypes.q, rows, tiles.width),
            (tiles.dtypes.out, rows, tiles.v_width),
            (tiles.dtypes.k, KEYS, tiles.width),
            (tiles.dtypes.v, KEYS, tiles.v_width),
        ]
        .map(|(dtype, rows, columns)| {
            FetchedTile::reserve(k, dtype, rows, if tiles.is_wide() { WIDE_PANEL } else { columns })
        });
        let (refiner, dq_accum) =
            (Refiner { tiles, inputs, params, scoring, visibility, aligns, dropout, shared }, params.dq_accum);

        // Every warp looks at the same 32 records at once.
        let (stride, lanes) = (k.ctas().widen(), WARP_THREADS as i32);
        k.for_(k.cta().widen()..dq_accum.records.widen(), stride * i64::from(lanes), |first| {
            let own = first + (k.value(lanes - 1) - k.lane()).widen() * stride;
            let flag = dq_accum.flags.offset(own * 4);
            let flagged = k.var(flag.load_if::<i32>(own.lt(dq_accum.records.widen()), 0).ne(0).in_which_lanes());
            k.while_(
                || flagged.get().ne(0).uniform(),
                || {
                    k.if_(k.thread().eq(0), || _ = dq_accum.coarse_tiles.fetch_add(1));
                    let rank = flagged.get().leading_zeros();
                    flagged.set(flagged.get() & (k.value(i32::MAX.cast_unsigned()) >> rank));
                    dq_accum.with_tile(first.narrow() + rank * k.ctas(), tiles, &batch, |tile| {
                        k.for_(k.value(0)..k.value(tiles.queries as i32), rows as i32, |row| {
                            refiner.refine(&tile, row)
                        });
                    });
                },
            );
        });
        k.finish()
    }
}

impl<'k> Refiner<'k> {
    /// Rewrites the statistics of as many of a tile's rows as the CTA has, from `first_row`.
    fn refine(&self, tile: &OwnTile<'k>, first_row: Val<'k, i32>) {
        let (k, OwnTile { span, head, .. }, given) = (first_row.kernel(), *tile, self.params.given);
        let rows = Accumulator::rows_of_thread(k).map(|row| first_row + k.warp_index() * WARP_ROWS as i32 + row);
        let places = rows.map(|row| Place {
            exists: row.lt(span.sequence.q_len - tile.first_query),
            index: [span.batch, span.first_row + tile.first_query + row, head],
        });
        let numbers = places.map(|place| given.order.number(place.index));
        let lses = [0, 1].map(|row| given.lse.entry_if(numbers[row], places[row].exists, 0.0));
        let are_coarse = lses.map(|lse| given.is_coarse(lse));

        k.if_(k.sync_cta_any(are_coarse[0] | are_coarse[1]).uniform(), || {
            let results = self.sum_rows(tile, tile.first_query + first_row, places);
            for (row, sums) in results.into_iter().enumerate() {
                k.if_(are_coarse[row] & Accumulator::leads_row(k), || {
                    self.params.write(self.tiles, (head, [tile.record, rows[row]]), numbers[row], lses[row], sums);
                });
            }
        });
    }

    /// For each of a thread's rows, the sum of P and `P·dP`, both relative to its maximum.
    fn sum_rows(
        &self,
        &OwnTile { span, head, .. }: &OwnTile<'k>,
        first_query: Val<'k, i32>,
        places: PerRow<Place<'k>>,
    ) -> PerRow<(SoftmaxStats<'k>, Val<'k, f32>)> {
        let (Self { tiles, inputs, params, .. }, [queries, douts, keys, values]) = (self, self.shared);
        let (k, sequence, scale) = (head.kernel(), span.sequence, params.softmax.scale);
        let (zero, own_row, kv_head) = (k.value(0), k.warp_index() * WARP_ROWS as i32, head / params.group_size);
        let count = (sequence.q_len - first_query).min((k.threads() / WARP_THREADS * WARP_ROWS) as i32);
        let (start, end) = (sequence.keys(first_query).start, sequence.keys(first_query + count - 1).end);
        let start = if self.aligns { start & -(KEYS as i32) } else { start };
        let first = span.first_row + first_query;
        if !tiles.is_wide() {
            inputs.q.fetch(queries, [span.batch, first, head], count);
            params.dout.fetch(douts, [span.batch, first, head], count);
            inputs.fetch(inputs.k, keys, &span, kv_head, start);
        }

        let add_product = |acc: &mut [Accumulator<'k>], left: FetchedTile<'k>, depth: u32, right: FetchedTile<'k>| {
            let piece = match tiles.dtypes.q {
                Float::Fp8(_) | Float::Half(_) => depth,
                // Given all channels at once, the assembler starts so many products early that it spills.
                Float::Single => 32,
            };
            k.for_(zero..k.value(depth as i32), piece as i32, |channel| {
                let left = Strips::Shared(left.at(own_row, channel), piece);
                Accumulator::add_products(acc, left, right.at(zero, channel).transposed());
            });
        };
        let products = |key, next| {
            k.wait_for_fetches();
            inputs.fetch(inputs.v, values, &span, kv_head, key);
            let mut s = [Accumulator::zeros(k, KEYS)];
            add_product(&mut s, queries, tiles.width, keys);
            k.wait_for_fetches();
            inputs.fetch(inputs.k, keys, &span, kv_head, Var::get(next));
            let mut dp = [Accumulator::zeros(k, KEYS)];
            add_product(&mut dp, douts, tiles.v_width, values);
            [s, dp]
        };
        let wide_products = |key| {
            let [mut s, mut dp] = [(); 2].map(|()| [Accumulator::zeros(k, KEYS)]);
            k.for_rolled(tiles.width as i32, WIDE_PANEL as i32, |channel| {
                let after = |rows: RowsInKernel<'k>| rows.after(tiles.dtypes.q, channel);
                k.sync_cta();
                after(inputs.q).fetch(queries, [span.batch, first, head], count);
                after(params.dout).fetch(douts, [span.batch, first, head], count);
                inputs.fetch(after(inputs.k), keys, &span, kv_head, key);
                inputs.fetch(after(inputs.v), values, &span, kv_head, key);
                k.wait_for_fetches();
                add_product(&mut s, queries, WIDE_PANEL, keys);
                add_product(&mut dp, douts, WIDE_PANEL, values);
            });
            [s, dp]
        };
        let mask = Mask::new(sequence, |row| first_query + (own_row + row).min(count - 1));
        let words = self.dropout.map(|it| (it, places.map(|place| it.row(params.given.order.number(place.index)))));
        let sums = RowSums::new(k);
        let next = k.var(start);
        k.while_(
            || next.get().lt(end).uniform(),
            || {
                let (key, step) = (next.get(), (end - next.get()).min(KEYS as i32));
                let own_key = key + Accumulator::first_column_of_thread(k);
                next.set(key + step);
                // S = Q·Kᵀ, and dP = dO·Vᵀ
                let [[mut s], [dp]] = if tiles.is_wide() { wide_products(key) } else { products(key, &next) };

                let coords = || ScoreCoords::of_head(span, head, Side::Keys, [first_query + own_row, key]);
                match &self.scoring {
                    Some(scoring) => scoring.apply(&mut scoring.start(coords(), KEYS), &mut s, None),
                    None => s.scale_rows([params.sign; 2]),
                }
                mask.apply(&mut s, key, self.visibility.bits(coords, key, None), f32::NEG_INFINITY);

                sums.add(scale, &mut s, |element| {
                    words.map_or(dp.get(element), |(dropout, words)| {
                        let keeps = dropout.keeps(words[element.row], span.first_slot + own_key, element.column());
                        keeps.select(dp.get(element), 0.0)
                    })
                });
            },
        );
        k.wait_for_fetches();
        sums.finish()
    }
}

impl<'k> CoarseParamsInKernel<'k> {
    /// Writes the statistics of a `head`'s `row` in a `record`, which has this `number` and was given this `lse`.
    pub(super) fn write(
        &self,
        tiles: QueryTiles,
        (head, [record, row]): (Val<'k, i32>, [Val<'k, i32>; 2]),
        number: Val<'k, i64>,
        lse: Val<'k, f32>,
        (total, p_dot_dp): (SoftmaxStats<'k>, Val<'k, f32>),
    ) {
        let Self { dq_accum, given, softmax, sign, .. } = *self;
        let (always, stat) = (row.kernel().value(true), |stat| dq_accum.stat(tiles, record, stat, row));
        let own = softmax.finalize(total, Some((head, always)));
        // As in `heedful_core::coarse::slack`.
        let rounding = lse.abs().max(LEAST_MAGNITUDE) * f32::EPSILON;
        let is_whole = (lse - own.lse).le(rounding + (rounding * 3.0).min(MOST_EXTRA_SLACK));
        let log2_share = is_whole.select::<f32>(0.0, (own.lse - lse) * LOG2_E);
        let own_delta = p_dot_dp * own.normaliser * softmax.gain - given.dlse.entry_if::<f32>(number, always, 0.0);
        let delta = is_whole.select::<f32>(own_delta, stat(RowStat::Delta).load::<f32>());
        stat(RowStat::RowMax).store(finite_or_zero(total.row_max) * sign);
        if tiles.has_normaliser() {
            stat(RowStat::Normaliser).store(own.normaliser);
            stat(RowStat::Offset).store(log2_share);
        } else {
            stat(RowStat::Offset).store(own.normaliser.log2() + log2_share);
        }
        stat(RowStat::Delta).store(delta);
        given.write_sink_term(number, always, -(own.sink_p * log2_share.exp2() * delta));
    }
}

impl fmt::Display for CoarseKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tiles: QueryTiles { dtypes, width, v_width, queries, .. }, features } = self;
        write!(f, "coarse_rows_{}_d{width}_v{v_width}_{queries}{features}", dtypes::Name(*dtypes))
    }
}
