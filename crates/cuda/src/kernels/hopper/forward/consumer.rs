//! The main loop.
//!
//! A step starts two products, `S = Q·Kᵀ` for this block of keys and `O += P·V` for the block before, and does the
//! softmax of S while the second runs. The warpgroups start their products in ping-pong, so that one's softmax also
//! runs under another's products. Blocks are taken from the last to the first.
//!
//! The pipeline never drains between tiles: a tile's first S is started with the last `P·V` of the tile before, whose O
//! is then written. [`Carry`] is all that passes between them.
//!
//! There is no barrier to be seen here. A ring's `next` waits for a full stage, and a product that is given the stage
//! releases it in its `wait`.

use heedful_ptx::instruction::{WARPGROUP_WARPS, Warp};
use heedful_ptx::pipeline::{Lease, PingPong, Reader, Swap, SwapEnd, Trade};
use heedful_ptx::tile::{Accumulator, InFlight, Left, Packed, WARP_ROWS};
use heedful_ptx::{Kernel, Val, Var};

use super::Forward;
use crate::kernels::forward::{Epilogue, ForwardJob, ForwardParams, KeyBlock, PendingOptions, Scorer, Target};
use crate::kernels::hopper::writer::OutputWriter;
use crate::kernels::persistent::jobs::JobVar;
use crate::kernels::persistent::producer::Pipelines;
use crate::kernels::softmax::Softmax;
use crate::kernels::visibility::WindowQueue;

/// One warp of a consumer warpgroup: what stays the same for all its tiles.
pub(super) struct Consumer<'a, 'k> {
    k: &'k Kernel,
    kernel: &'a Forward,
    params: &'a ForwardParams<'k>,
    warp: Warp<'k>,
    /// The channels of V and O that it has: all, unless the tiling slices them or has pairs.
    columns: u32,
    /// Where those start in a stage of V.
    first_column: Val<'k, i32>,
    queries: Reader<'k>,
    keys: Reader<'k>,
    values: Reader<'k>,
    bias: Option<Reader<'k>>,
    /// In a [pair](super::pairs), the way to the warp that has the other half of each score.
    twin: Option<SwapEnd<'k>>,
    ping_pong: PingPong<'k>,
    epilogue: Epilogue<'k>,
    writer: OutputWriter<'k>,
}

/// What a warp carries from block to block, and from one tile into the next.
struct Carry<'a, 'k> {
    /// The running `row_max` and `row_sum`.
    softmax: Softmax<'k>,
    /// That of the block before, which is yet to be multiplied by its V.
    p: Packed<'k>,
    /// Not yet divided by `row_sum`.
    o: Accumulator<'k>,
    /// In a kernel that does not clear O: 0 until the tile's first `P·V`, which overwrites it.
    has_o: Option<Var<'k, i32>>,
    /// While this holds, the other fields belong to no tile.
    is_first_tile: Var<'k, bool>,
    /// The tile that they belong to.
    job: JobVar<'k, ForwardJob<'a, 'k>>,
}

/// What stays the same for all the blocks of one tile.
struct TileState<'a, 'k> {
    job: ForwardJob<'a, 'k>,
    scorer: Scorer<'a, 'k>,
    /// What the scorer leaves to the softmax of an FP8 cache's scale.
    factor: Option<Val<'k, f32>>,
    q: Lease<'k>,
    /// Its leading columns, which spare shared memory's bandwidth.
    q_in_registers: Packed<'k>,
}

/// A block's `Q·Kᵀ`, while the tensor cores compute it.
struct PendingScores<'t, 'a, 'k> {
    product: Product<'t, 'k>,
    block: KeyBlock<'k>,
    options: PendingOptions<'a, 'k>,
    bias: Option<&'t Reader<'k>>,
}

enum Product<'t, 'k> {
    Running(InFlight<'t, 'k, Accumulator<'k>>),
    /// In a pair: the sum over this CTA's channels, while the other's is on its way.
    Sent(Trade<'k>, Accumulator<'k>),
}

impl<'a, 'k> Consumer<'a, 'k> {
    pub(super) fn new(
        k: &'k Kernel,
        kernel: &'a Forward,
        params: &'a ForwardParams<'k>,
        (pipelines, partial_scores): (Pipelines<'a, 'k>, Option<Swap<'k>>),
        writer: OutputWriter<'k>,
        warp: Warp<'k>,
    ) -> Self {
        let (tiling, own) = (kernel.tiling, kernel.of_one_cta());
        let columns = own.v_width / tiling.slices;
        let (row_group, slice) = if tiling.slices == 1 { (warp.group, k.value(0)) } else { (k.value(0), warp.group) };
        let warp_in_tile = row_group * WARPGROUP_WARPS as i32 + warp.in_group;
        let first_column = slice * columns as i32;
        let in_output =
            if tiling.halves_channels { k.rank_in_cluster() * own.v_width as i32 + first_column } else { first_column };
        Self {
            k,
            kernel,
            params,
            warp,
            columns,
            first_column,
            epilogue: Epilogue { first_row: warp_in_tile * WARP_ROWS as i32, first_column: in_output },
            queries: pipelines.queries.dealt_reader(row_group, tiling.row_groups()),
            keys: pipelines.keys.reader(),
            values: pipelines.values.reader(),
            bias: pipelines.bias.map(|ring| ring.reader()),
            twin: partial_scores.map(|swap| swap.end(warp.group * WARPGROUP_WARPS as i32 + warp.in_group)),
            ping_pong: PingPong::new(k, warp.group, tiling.consumers),
            writer: writer.nth(warp_in_tile),
        }
    }

    pub(super) fn run(self, Pipelines { jobs, windows, .. }: Pipelines<'a, 'k>) {
        let (k, windows) = (self.k, windows.map(WindowQueue::receiver));
        let softmax = self.params.softmax();
        let carry = &mut Carry {
            softmax: if self.kernel.folds_scale() { softmax.with_factor() } else { softmax },
            p: Packed::zeros(k, self.kernel.dtypes.q, self.kernel.tiling.keys),
            o: Accumulator::zeros(k, self.columns),
            has_o: (self.kernel.is_bound_by_scores() || self.twin.is_some()).then(|| k.var(0)),
            is_first_tile: k.var(true),
            job: JobVar::new(k, self.params),
        };

        jobs.follow(|job| {
            let blocks = job.blocks(windows.as_deref());
            let (tile, opening) = (&self.wait_for_tile(job), blocks.opening());
            k.if_(carry.is_first_tile.get().uniform(), || self.open_first_tile(tile, opening, carry))
                .otherwise(|| self.open_next_tile(tile, opening, carry));
            carry.is_first_tile.set(false);
            carry.has_o.iter().for_each(|has_o| has_o.set(0));
            carry.job.set(job);
            if self.kernel.tiling.speculates {
                let attempts = &k.var(carry.softmax.may_attempt());
                blocks.for_each_from(opening.next, |block| self.speculative_step(tile, block, carry, attempts));
            } else {
                blocks.for_each_from(opening.next, |block| self.step(tile, block, carry));
            }
        });

        // Other CTAs may have drawn every tile, and a varlen sequence's tile may have no rows.
        let has_tile = !carry.is_first_tile.get();
        k.if_(has_tile.uniform(), || self.close_last_tile(carry));
        self.ping_pong.finish();
        self.writer.finish();
    }

    /// Every block of a tile but its first.
    fn step(&self, tile: &TileState<'a, 'k>, block: KeyBlock<'k>, carry: &mut Carry<'a, 'k>) {
        let keys = self.kernel.tiling.keys;
        // S = Q·Kᵀ, and O += P·V for the block before
        let (s, mut pv) = self.take_turn(tile, block, &mut carry.o, &carry.p, carry.has_o.as_ref());

        // P = exp(S − row_max), in place. P·V ends about halfway, and rounding P can then hide among the exponentials.
        let mut s = tile.wait_for_s(s);
        let (offsets, rescale) = carry.softmax.update_row_max(&mut s);
        carry.softmax.exponentiate(&mut s, 0..keys / 2, offsets);
        pv.amend_if(rescale.needed, |o| o.scale_rows(rescale.factors));
        pv.wait();
        carry.softmax.exponentiate(&mut s, keys / 2..keys, offsets);
        tile.scorer.drop_out(&mut s, block.key);
        carry.p.assign(&s);
    }

    /// A [`step`](Self::step) that first [tries](Scorer::attempt) to do without the block's maximum, if it `attempts`.
    fn speculative_step(
        &self,
        tile: &TileState<'a, 'k>,
        block: KeyBlock<'k>,
        carry: &mut Carry<'a, 'k>,
        attempts: &Var<'k, bool>,
    ) {
        let (k, keys, softmax) = (self.k, self.kernel.tiling.keys, &carry.softmax);
        let (s, mut pv) = self.take_turn(tile, block, &mut carry.o, &carry.p, carry.has_o.as_ref());

        let (mut s, options, bias) = tile.wait_for_products(s);
        let mut spare = self.kernel.has_spare_p().then(|| Packed::unset(k, self.kernel.dtypes.q, keys));
        k.block(|exit| {
            k.if_(attempts.get().uniform(), || {
                let target = spare.as_mut().map_or(Target::Operand(&carry.p, &pv), Target::Spare);
                tile.scorer.attempt((&s, target), &options, bias.as_ref(), softmax, exit)
            });
            let in_doubt = tile.scorer.apply(&mut s, options, bias.as_ref());
            let (offsets, rescale) = softmax.update_row_max(&mut s);
            let early = if spare.is_some() { keys } else { keys / 2 };
            softmax.exponentiate(&mut s, 0..early, offsets);
            spare.iter_mut().for_each(|spare| spare.assign(&s));
            pv.amend_if(rescale.needed, |o| o.scale_rows(rescale.factors));
            if spare.is_none() {
                pv.refill(&carry.p, || {
                    softmax.exponentiate(&mut s, early..keys, offsets);
                    s.pack(carry.p.dtype())
                });
            }
            // What would have failed this block is likely to fail the next.
            let fails = in_doubt.map_or(rescale.has_moved, |in_doubt| rescale.has_moved | in_doubt.in_any_lane());
            attempts.set(softmax.may_attempt() & !fails);
        });
        pv.wait();
        spare.iter().for_each(|spare| carry.p.copy_from(spare));
        if let Some(bias) = bias {
            bias.release_after_reading();
        }
    }

    /// The prologue: a step with no `P·V` to overlap.
    fn open_first_tile(&self, tile: &TileState<'a, 'k>, block: KeyBlock<'k>, carry: &mut Carry<'a, 'k>) {
        let s = self.send_half(self.issue_s(tile, block));
        self.ping_pong.pass();
        carry.p.assign(&tile.first_p(s, &carry.softmax));
    }

    /// A step that is this tile's prologue, and the epilogue of the tile before.
    fn open_next_tile(&self, tile: &TileState<'a, 'k>, block: KeyBlock<'k>, carry: &mut Carry<'a, 'k>) {
        let (s, pv) = self.take_turn(tile, block, &mut carry.o, &carry.p, carry.has_o.as_ref());

        let normalisers = self.epilogue.write_lse(&carry.job.get(), carry.softmax.finish());
        let p = tile.first_p(s, &carry.softmax);
        pv.wait();
        carry.p.assign(&p);
        match carry.has_o {
            Some(_) => self.writer.send(self.epilogue, &carry.job.get(), &carry.o, normalisers),
            None => self.writer.write(self.epilogue, &carry.job.get(), &mut carry.o, normalisers),
        }
    }

    /// The epilogue: a step with no S to overlap.
    fn close_last_tile(&self, carry: &mut Carry<'a, 'k>) {
        let pv = self.issue_pv((&mut carry.o, carry.has_o.as_ref()), &carry.p, self.next_v());
        let normalisers = self.epilogue.write_lse(&carry.job.get(), carry.softmax.finish());
        pv.wait();
        self.writer.send(self.epilogue, &carry.job.get(), &carry.o, normalisers);
    }

    fn wait_for_tile(&self, job: ForwardJob<'a, 'k>) -> TileState<'a, 'k> {
        let mut scorer = Scorer::new(job, self.epilogue.first_row);
        let factor = if self.kernel.folds_scale() { scorer.yield_factor() } else { None };
        let q = self.queries.next();
        let q_in_registers = q.tile().read(self.warp.in_group * WARP_ROWS as i32, self.kernel.tiling.cached_columns);
        TileState { job, scorer, factor, q, q_in_registers }
    }

    /// Starts both products of a step, and passes the tensor cores on.
    fn take_turn<'t>(
        &'t self,
        tile: &'t TileState<'a, 'k>,
        block: KeyBlock<'k>,
        o: &'t mut Accumulator<'k>,
        p: &'t Packed<'k>,
        has_o: Option<&Var<'k, i32>>,
    ) -> (PendingScores<'t, 'a, 'k>, InFlight<'t, 'k, &'t mut Accumulator<'k>>) {
        let (s, v) = (self.issue_s(tile, block), self.next_v());
        // Starting `P·V` takes long, so a pair sends first. That leaves a gap, and is still 4% faster on an H100.
        let s = self.send_half(s);
        let mut pv = self.issue_pv((o, has_o), p, v);
        self.ping_pong.pass();
        if self.twin.is_some() {
            // It ends before the twin's half comes, which can then have P's registers.
            pv.settle();
        }
        (s, pv)
    }

    /// Waits for the block's K and for this warpgroup's turn, and starts `S = Q·Kᵀ`.
    fn issue_s<'t>(&'t self, tile: &'t TileState<'a, 'k>, block: KeyBlock<'k>) -> PendingScores<'t, 'a, 'k> {
        let q = Left::cached(tile.q.tile(), &tile.q_in_registers).negated_if(self.kernel.negates);
        let options = tile.scorer.start(block.key, block.is_partial);
        self.twin.iter().for_each(|twin| twin.invite());
        let keys = self.keys.next();
        self.ping_pong.take();
        let product = Product::Running(self.k.multiply(q, keys.transposed()));
        PendingScores { product, block, options, bias: self.bias.as_ref() }
    }

    /// In a pair, waits for this CTA's half of S and sends it to the twin.
    fn send_half<'t>(&self, mut s: PendingScores<'t, 'a, 'k>) -> PendingScores<'t, 'a, 'k> {
        s.product = match (s.product, &self.twin) {
            (Product::Running(product), Some(twin)) => {
                let (trade, half) = (twin.next(), product.wait());
                Product::Sent(trade.send_part(&half), half)
            }
            (product, _) => product,
        };
        s
    }

    /// Starts `O += P·V`.
    fn issue_pv<'t>(
        &self,
        (o, has_o): (&'t mut Accumulator<'k>, Option<&Var<'k, i32>>),
        p: &'t Packed<'k>,
        v: Lease<'k>,
    ) -> InFlight<'t, 'k, &'t mut Accumulator<'k>> {
        let Some(has_o) = has_o else { return self.k.multiply_into(o, p, v) };
        let adds = has_o.get().ne(0);
        has_o.set(1);
        self.k.multiply_into_or_over((o, adds), p, v)
    }

    /// Waits for the next block of V, and gives this warp's channels of it.
    fn next_v(&self) -> Lease<'k> {
        self.values.next().narrowed(|v| v.columns(self.first_column / v.panel_columns() as i32, self.columns))
    }
}

impl<'a, 'k> TileState<'a, 'k> {
    /// `Q·Kᵀ`, and what its options need. The tile's last releases Q.
    fn wait_for_products(
        &self,
        PendingScores { product, block, options, bias }: PendingScores<'_, 'a, 'k>,
    ) -> (Accumulator<'k>, PendingOptions<'a, 'k>, Option<Lease<'k>>) {
        let bias = bias.map(|bias| bias.next());
        let s = match product {
            Product::Running(product) => product.wait(),
            Product::Sent(trade, half) => trade.add_to(half),
        };
        self.q.release_if(block.next.lt(self.job.tile.first_key));
        (s, options, bias)
    }

    /// S, with its masks and score options.
    fn wait_for_s(&self, s: PendingScores<'_, 'a, 'k>) -> Accumulator<'k> {
        let (mut s, options, bias) = self.wait_for_products(s);
        self.scorer.apply(&mut s, options, bias.as_ref());
        if let Some(bias) = bias {
            bias.release_after_reading();
        }
        s
    }

    /// Starts the online softmax afresh, and gives `P = exp(S − row_max)` of the tile's first block.
    fn first_p(&self, s: PendingScores<'_, 'a, 'k>, softmax: &Softmax<'k>) -> Accumulator<'k> {
        let (key, mut s) = (s.block.key, self.wait_for_s(s));
        self.factor.inspect(|&factor| softmax.set_factor(factor));
        softmax.start(&mut s);
        self.scorer.drop_out(&mut s, key);
        s
    }
}
