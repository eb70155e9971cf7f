//! The main loop.
//!
//! A consumer keeps dK and dV of its keys in registers while the blocks of queries stream by. S and dP are computed
//! transposed, with a row for each key, so that P and dS feed the products for dV and dK straight from registers. Only
//! dQ needs the whole tile's dS: the consumers exchange it through shared memory, and each adds half of a block's dQ to
//! the [dQ accumulator](crate::kernels::backward::DqAccumulator). That is *owed* until the next step, so that neither
//! waits for the other, and one's arithmetic drifts under the other's products.
//!
//! A ring's `next` waits for a full stage, and a product that is given the stage releases it in its `wait`.

use heedful_ptx::instruction::{WARPGROUP_WARPS, Warp};
use heedful_ptx::pipeline::{Dispatch, Lease, Reader, Writer};
use heedful_ptx::tile::{Accumulator, InFlight, Left, Packed, SharedTile, WARP_ROWS, WARPGROUP_ROWS};
use heedful_ptx::{Kernel, Val, Var};

use super::Backward;
use super::producer::Pipelines;
use crate::kernels::backward::{BackwardJob, BlockScores, DQ_CHANNELS, QueryBlock, RowStat};
use crate::kernels::mask::Mask;
use crate::kernels::visibility::{WindowQueue, Windows};

/// The registers that products can work on at once. The assembler keeps them clear of a thread's first 24.
const PRODUCT_REGISTERS: u32 = 208;

/// In place of the record of the block whose dQ is owed.
const NOTHING: i32 = -1;

/// One warp of a consumer warpgroup: what stays the same for all its tiles.
pub(super) struct Consumer<'a, 'k> {
    k: &'k Kernel,
    kernel: &'a Backward,
    warp: Warp<'k>,
    /// Its number among the warps of both consumers.
    number: Val<'k, i32>,
    /// The first of its 16 keys in the tile.
    first_row: Val<'k, i32>,
    keys: Reader<'k>,
    values: Reader<'k>,
    queries: Reader<'k>,
    douts: Reader<'k>,
    bias: Option<Reader<'k>>,
    ds_writer: Writer<'k>,
    ds_reader: Reader<'k>,
    dispatch: Option<Dispatch<'k>>,
}

/// What a warp has of one tile of keys.
struct TileState<'a, 'k> {
    job: BackwardJob<'a, 'k>,
    mask: Mask<'k, 'k>,
    keys: Lease<'k>,
    values: Lease<'k>,
    cached_keys: Option<Packed<'k>>,
    /// Of the block whose dQ is owed.
    owed_record: Var<'k, i32>,
    owed_query: Var<'k, i32>,
}

/// A warpgroup's products for dQᵀ, and the dS that they read.
struct DqProducts<'k>(Vec<InFlight<'k, 'k, Accumulator<'k>>>, Lease<'k>);

impl<'k> DqProducts<'k> {
    fn wait(self) -> Vec<Accumulator<'k>> {
        let dq = self.0.into_iter().map(|product| product.wait()).collect();
        self.1.release();
        dq
    }
}

impl<'k> TileState<'_, 'k> {
    fn owes_dq(&self) -> Val<'k, bool> {
        self.owed_record.get().ne(NOTHING)
    }

    /// As much of that block as its turn depends on.
    fn owed(&self) -> QueryBlock<'k> {
        let (record, query) = (self.owed_record.get(), self.owed_query.get());
        QueryBlock { head: record.kernel().value(0), query, record, is_plain: false, is_partial: None }
    }
}

impl<'a, 'k> Consumer<'a, 'k> {
    pub(super) fn new(k: &'k Kernel, kernel: &'a Backward, pipelines: Pipelines<'a, 'k>, warp: Warp<'k>) -> Self {
        let number = warp.group * WARPGROUP_WARPS as i32 + warp.in_group;
        Self {
            k,
            kernel,
            warp,
            number,
            first_row: number * WARP_ROWS as i32,
            keys: pipelines.keys.reader(),
            values: pipelines.values.reader(),
            queries: pipelines.queries.reader(),
            douts: pipelines.douts.reader(),
            bias: pipelines.bias.map(|ring| ring.reader()),
            ds_writer: pipelines.ds.writer(),
            ds_reader: pipelines.ds.reader(),
            dispatch: pipelines.couriers.map(|couriers| couriers.outbox.sender(warp)),
        }
    }

    pub(super) fn run(self, Pipelines { jobs, windows, .. }: Pipelines<'a, 'k>) {
        let windows = windows.map(WindowQueue::receiver);
        jobs.follow(|job| {
            self.take_tile(job, windows.as_deref());
            // The next tile's state then stays in uniform registers.
            self.k.converge();
        });
    }

    fn take_tile(&self, job: BackwardJob<'a, 'k>, windows: Option<&Windows<'_, 'k>>) {
        let (k, Backward { width, v_width, tiling, .. }) = (self.k, *self.kernel);
        let (mask, keys, values) = (job.mask(self.first_row), self.keys.next(), self.values.next());
        let cached_keys = (tiling.cached_columns > 0).then(|| keys.tile().read(self.first_row, tiling.cached_columns));
        let tile =
            TileState { job, mask, keys, values, cached_keys, owed_record: k.var(NOTHING), owed_query: k.var(0) };
        let (mut dk, mut dv) = (Accumulator::zeros(k, width), Accumulator::zeros(k, v_width));
        // A tile may meet no block, and so start no product.
        k.converge();
        let step = |block| self.step(&tile, &mut dk, &mut dv, block);
        job.for_each_block_plain_if(windows, |is_plain| is_plain & tile.owes_dq(), step);

        // The next keys come while the last dQ leaves, and dK and dV.
        let owed = tile.owed();
        tile.values.release_if(k.value(true));
        let shares = self.kernel.query_tiles().share(self.warp.group);
        let mut dq: Vec<_> = shares.iter().map(|&(.., queries)| Accumulator::zeros(k, queries)).collect();
        k.if_(tile.owes_dq().uniform(), || {
            for (part, product) in dq.iter_mut().zip(self.start_dq(&tile).wait()) {
                part.update(|element, _| product.get(element));
            }
        });
        let owes_dq = tile.owes_dq();
        if tile.cached_keys.is_some() {
            tile.keys.release_after_reading()
        } else {
            tile.keys.release()
        }
        k.if_(owes_dq.uniform(), || self.send_dq(&job, owed, &dq));
        job.finish(self.number, &mut dk, &mut dv);
    }

    /// The products of one block of queries, and dQ of the block before. Before a plain block, that is always owed.
    fn step(
        &self,
        tile: &TileState<'a, 'k>,
        dk: &mut Accumulator<'k>,
        dv: &mut Accumulator<'k>,
        block: QueryBlock<'k>,
    ) {
        // A branch between the products would spill.
        let settles_first = !block.is_plain && (self.is_short_of_registers() || tile.cached_keys.is_some());
        if settles_first {
            self.k.if_(tile.owes_dq().uniform(), || self.send_dq(&tile.job, tile.owed(), &self.start_dq(tile).wait()));
        }
        let (k, dtype, mut scores) = (self.k, self.kernel.dtypes.q, BlockScores::new(tile.job, block, self.first_row));
        // Sᵀ = K·Qᵀ
        let (q, own_keys) = (self.queries.next(), self.own_rows(&tile.keys));
        let own_keys = tile.cached_keys.as_ref().map_or(own_keys.into(), |cached| Left::cached(own_keys, cached));
        let s = k.multiply(own_keys, q.tile().transposed());
        // dPᵀ = V·dOᵀ
        let dout = self.douts.next();
        let dp = k.multiply(self.own_rows(&tile.values), dout.tile().transposed());

        // P = exp(S − LSE)
        let offsets = self.read_early(&scores, &q, RowStat::Offset);
        let bias = self.bias.as_ref().map(|bias| bias.next());
        let mut p = s.wait();
        scores.recompute_p(&mut p, offsets, q.sidecar(), &tile.mask, bias.as_ref());
        let rounded_p = scores.hide(&mut p, &tile.mask).then(|| p.pack(dtype));
        // dS = P ∘ (dP − delta)
        let deltas = self.read_early(&scores, &q, RowStat::Delta);
        // This wait also keeps the assembler from moving the next one before the exponentials, which costs 1.5%.
        let ds_stage = self.ds_writer.next();
        let mut ds = dp.wait();
        scores.compute_ds(&mut p, &mut ds, deltas, q.sidecar(), || k.value(true));
        let (p, ds) = (rounded_p.unwrap_or_else(|| p.pack(dtype)), ds.pack(dtype));
        ds_stage.write(|whole_ds| whole_ds.write_transposed(self.number, &ds));

        let mut add_to_gradients = |owes_dq: bool| {
            // dQᵀ = Kᵀ·dSᵀ
            let dq = (owes_dq && !self.is_short_of_registers()).then(|| self.start_dq(tile));
            // dV += Pᵀ·dO
            let mut adding_dv = Some(k.multiply_into(dv, &p, dout.tile()));
            let mut finish_dv = || {
                if let Some(adding_dv) = adding_dv.take() {
                    adding_dv.wait();
                    dout.release_if(k.value(true));
                }
            };
            let dq = dq.or_else(|| {
                owes_dq.then(|| {
                    finish_dv();
                    self.start_dq(tile)
                })
            });
            // dK += dSᵀ·Q
            let adding_dk = k.multiply_into(dk, &ds, q.tile());
            if let Some(dq) = dq {
                self.send_dq(&tile.job, tile.owed(), &dq.wait());
            }
            finish_dv();
            adding_dk.wait();
        };
        if block.is_plain || settles_first {
            add_to_gradients(block.is_plain);
        } else {
            k.if_(tile.owes_dq().uniform(), || add_to_gradients(true)).otherwise(|| add_to_gradients(false));
        }
        q.release();
        if let Some(bias) = bias {
            bias.release();
        }
        // A courier knows the record, and the consumer is spared its registers.
        tile.owed_record.set(if self.dispatch.is_some() { k.value(0) } else { block.record });
        tile.owed_query.set(block.query);
    }

    /// A row statistic, ahead of its use where there are registers for it. That gains 1% at a width of 128.
    fn read_early(&self, scores: &BlockScores<'_, 'k>, q: &Lease<'k>, stat: RowStat) -> Option<Vec<Val<'k, f32>>> {
        let has_room = self.kernel.tiling.queries <= 64 && !self.is_short_of_registers();
        has_room.then(|| scores.read_early(q.sidecar(), stat)).flatten()
    }

    /// Whether dQ has room only once P is gone.
    fn is_short_of_registers(&self) -> bool {
        let Backward { width, v_width, tiling, .. } = *self.kernel;
        (width + v_width + tiling.queries + self.kernel.query_tiles().share_columns()) / 2 > PRODUCT_REGISTERS
    }

    /// Starts this warpgroup's share of the dQᵀ that is owed.
    fn start_dq(&self, tile: &TileState<'_, 'k>) -> DqProducts<'k> {
        let (keys, ds) = (tile.keys.tile(), self.ds_reader.next());
        assert_eq!(keys.panel_columns(), DQ_CHANNELS, "a panel of K must be the rows of one product");
        let product = |(panel, first_query, queries)| {
            let key_panel = keys.columns(panel, DQ_CHANNELS);
            self.k.multiply(key_panel.transposed(), ds.tile().rows(first_query, queries).transposed())
        };
        DqProducts(self.kernel.query_tiles().share(self.warp.group).into_iter().map(product).collect(), ds)
    }

    /// Starts to add this warp's rows of that to the accumulator.
    fn send_dq(&self, job: &BackwardJob<'_, 'k>, block: QueryBlock<'k>, dq: &[Accumulator<'k>]) {
        if let Some(dispatch) = &self.dispatch {
            return dispatch.send(dq);
        }
        let share = job.params.common.dq_accum.share(job.params.tiles, block.record, self.warp.group);
        let add = || {
            for (part, start) in Accumulator::end_to_end(dq, self.warp.in_group) {
                part.add_raw_atomically(share.offset(start.widen()));
            }
        };
        match job.ticket(block, self.number) {
            Some(ticket) => ticket.in_turn(add),
            None => add(),
        }
    }

    /// This warpgroup's keys, in K or V.
    fn own_rows(&self, stage: &Lease<'k>) -> SharedTile<'k> {
        stage.tile().rows(self.warp.group * WARPGROUP_ROWS as i32, WARPGROUP_ROWS)
    }
}
