//! The main loop.
//!
//! A consumer keeps dK and dV of its keys in registers while the blocks of queries stream by. S and dP are computed
//! transposed, with a row for each key, so that P and dS feed the products for dV and dK straight from registers. Only
//! dQ needs the whole tile's dS: the consumers exchange it through shared memory, and each adds half of a block's dQ to
//! the [dQ accumulator](crate::kernels::backward::DqAccumulator).
//!
//! A ring's `next` waits for a full stage, and a product that is given the stage releases it in its `wait`.

use heedful_ptx::instruction::{WARPGROUP_WARPS, Warp};
use heedful_ptx::pipeline::{Lease, Reader, Writer};
use heedful_ptx::tile::{Accumulator, Adder, InFlight, SharedTile, WARP_ROWS, WARPGROUP_ROWS};
use heedful_ptx::{Kernel, Val};

use super::Backward;
use super::producer::Pipelines;
use crate::GradientTiling;
use crate::kernels::backward::{BackwardJob, BlockScores, DQ_CHANNELS, QueryBlock, RowStat};
use crate::kernels::mask::Mask;
use crate::kernels::visibility::WindowQueue;

/// One warp of a consumer warpgroup: what stays the same for all its tiles.
pub(super) struct Consumer<'a, 'k> {
    k: &'k Kernel,
    kernel: &'a Backward,
    /// Which 64 of the tile's keys its warpgroup has, and which slice of their channels. One of the two is always 0.
    key_group: Val<'k, i32>,
    slice: Val<'k, i32>,
    /// Among the warps of both consumers.
    warp: Val<'k, i32>,
    /// The first of its 16 keys in the tile.
    first_row: Val<'k, i32>,
    /// The first panel and the first query of its warpgroup's share of dQ.
    dq_start: (Val<'k, i32>, Val<'k, i32>),
    keys: Reader<'k>,
    values: Reader<'k>,
    queries: Reader<'k>,
    douts: Reader<'k>,
    bias: Option<Reader<'k>>,
    ds_writer: Writer<'k>,
    ds_reader: Reader<'k>,
    adder: Adder<'k>,
}

/// What a warp has of one tile of keys.
struct TileState<'a, 'k> {
    job: BackwardJob<'a, 'k>,
    mask: Mask<'k, 'k>,
    dk: Accumulator<'k>,
    dv: Accumulator<'k>,
    keys: Lease<'k>,
    values: Lease<'k>,
}

impl<'a, 'k> Consumer<'a, 'k> {
    pub(super) fn new(k: &'k Kernel, kernel: &'a Backward, pipelines: Pipelines<'a, 'k>, warp: Warp<'k>) -> Self {
        let (key_group, slice) =
            if kernel.tiling.slices == 1 { (warp.group, k.value(0)) } else { (k.value(0), warp.group) };
        let warp_in_cta = warp.group * WARPGROUP_WARPS as i32 + warp.in_group;
        Self {
            k,
            kernel,
            key_group,
            slice,
            warp: warp_in_cta,
            first_row: key_group * WARPGROUP_ROWS as i32 + warp.in_group * WARP_ROWS as i32,
            dq_start: kernel.query_tiles().share_start(warp.group),
            keys: pipelines.keys.reader(),
            values: pipelines.values.reader(),
            queries: pipelines.queries.reader(),
            douts: pipelines.douts.reader(),
            bias: pipelines.bias.map(|ring| ring.reader()),
            ds_writer: pipelines.ds.writer(),
            ds_reader: pipelines.ds.reader(),
            adder: pipelines.adder.nth(warp_in_cta),
        }
    }

    pub(super) fn run(self, Pipelines { jobs, windows, .. }: Pipelines<'a, 'k>) {
        let windows = windows.map(WindowQueue::receiver);
        let (k, Backward { width, v_width, tiling, .. }) = (self.k, *self.kernel);
        jobs.follow(|job| {
            let mut tile = TileState {
                job,
                mask: job.mask(self.first_row),
                dk: Accumulator::zeros(k, width / tiling.slices),
                dv: Accumulator::zeros(k, v_width / tiling.slices),
                keys: self.keys.next(),
                values: self.values.next(),
            };
            // A tile may meet no block, and so start no product.
            k.converge();
            job.for_each_specialised_block(windows.as_deref(), |block| self.step(&mut tile, block));

            tile.keys.release();
            tile.values.release();
            job.store(self.first_row, self.slice, &mut tile.dk, &mut tile.dv);
            // The next tile's state then stays in uniform registers. Only options need the four that this frees.
            if self.kernel.features.change_scores() || windows.is_some() {
                k.converge();
            }
        });
        self.adder.drain();
    }

    /// The five products of one block of queries.
    fn step(&self, TileState { job, mask, dk, dv, keys, values }: &mut TileState<'a, 'k>, block: QueryBlock<'k>) {
        let (k, mut scores) = (self.k, BlockScores::new(*job, block, self.first_row));
        let [k_columns, v_columns] = [dk.columns(), dv.columns()];
        // Sᵀ = K·Qᵀ
        let q = self.queries.next();
        let s = k.multiply(self.own_rows(keys), q.tile().transposed());
        // dPᵀ = V·dOᵀ
        let dout = self.douts.next();
        let dp = k.multiply(self.own_rows(values), dout.tile().transposed());

        // P = exp(S − LSE)
        let offsets = scores.read_early(q.sidecar(), RowStat::Offset);
        let bias = self.bias.as_ref().map(|bias| bias.next());
        let mut p = s.wait();
        scores.recompute_p(&mut p, offsets, q.sidecar(), mask, bias.as_ref());
        let rounded_p = scores.hide(&mut p, mask).then(|| p.pack(self.kernel.dtypes.q));
        // dS = P ∘ (dP − delta)
        let deltas = scores.read_early(q.sidecar(), RowStat::Delta);
        // This wait also keeps the assembler from moving the next one before the exponentials, which costs 1.5%.
        let ds_stage = self.ds_writer.next();
        let mut ds = dp.wait();
        scores.compute_ds(&mut p, &mut ds, deltas, q.sidecar(), || self.slice.eq(0));
        let (p, ds) = (rounded_p.unwrap_or_else(|| p.pack(self.kernel.dtypes.q)), ds.pack(self.kernel.dtypes.q));
        ds_stage.write(|whole_ds| whole_ds.write_transposed(self.warp, &ds));

        // dV += Pᵀ·dO
        let adding_dv = k.multiply_into(dv, &p, self.own_columns(dout, v_columns));
        // dQᵀ = Kᵀ·dSᵀ
        let whole_ds = self.ds_reader.next();
        let dq = self.issue_dq(keys.tile(), whole_ds.tile());
        // dK += dSᵀ·Q
        let adding_dk = k.multiply_into(dk, &ds, self.own_columns(q, k_columns));

        adding_dv.wait();
        if let Some(bias) = bias {
            bias.release();
        }
        let dq: Vec<_> = dq.into_iter().map(|panel| panel.wait()).collect();
        whole_ds.release();
        self.accumulate_dq(job, block, &dq);
        adding_dk.wait();
    }

    /// Starts this warpgroup's share of dQᵀ, with a product for each panel of channels.
    fn issue_dq(&self, keys: SharedTile<'k>, ds: SharedTile<'k>) -> Vec<InFlight<'k, 'k, Accumulator<'k>>> {
        let ((panels, queries), (first_panel, first_query)) = (self.kernel.query_tiles().share(), self.dq_start);
        assert_eq!(keys.panel_columns(), DQ_CHANNELS, "a panel of K must be the rows of one product");
        let ds = ds.rows(first_query, queries).columns(self.slice, self.kernel.tiling.keys());
        let key_panel = |panel| keys.columns(first_panel + panel, DQ_CHANNELS);
        (0..panels as i32).map(|panel| self.k.multiply(key_panel(panel).transposed(), ds.transposed())).collect()
    }

    /// Starts to add this warp's part of dQ to the accumulator, by one bulk reduction.
    fn accumulate_dq(&self, job: &BackwardJob<'a, 'k>, block: QueryBlock<'k>, dq: &[Accumulator<'k>]) {
        let (tiles, dq_accum) = (job.params.tiles, job.params.common.dq_accum);
        let own = dq_accum.tile(tiles, block.record).offset((self.warp * tiles.warp_bytes() as i32).widen());
        self.adder.add(dq, own, job.ticket(block, self.warp));
    }

    /// This warpgroup's keys, in K or V.
    fn own_rows(&self, stage: &Lease<'k>) -> SharedTile<'k> {
        stage.tile().rows(self.key_group * WARPGROUP_ROWS as i32, WARPGROUP_ROWS)
    }

    /// This warpgroup's slice of the channels, in Q or dO.
    fn own_columns(&self, stage: Lease<'k>, columns: u32) -> Lease<'k> {
        stage.narrowed(|tile| tile.columns(self.slice * (columns / tile.panel_columns()) as i32, columns))
    }
}
