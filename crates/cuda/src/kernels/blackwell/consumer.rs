//! The warps that turn S into P, and write O. Each has 16 rows of a tile.

use heedful_ptx::instruction::{WARP_THREADS, Warp};
use heedful_ptx::pipeline::Member;
use heedful_ptx::tile::{Accumulator, PerRow, TENSOR_ROWS, TensorAccumulator, TensorOperand, WARP_ROWS};
use heedful_ptx::{Kernel, Val, Var};

use super::{Forward, KEYS, Matrices};
use crate::kernels::forward::{Epilogue, ForwardJob, ForwardParams, KeyBlock, Scorer};
use crate::kernels::persistent::jobs::{JobQueue, JobVar};
use crate::kernels::softmax::Softmax;

/// One warp of a consumer, and its matrices in tensor memory.
pub(super) struct Consumer<'a, 'k> {
    k: &'k Kernel,
    kernel: &'a Forward,
    params: &'a ForwardParams<'k>,
    /// The warp's first row in those matrices.
    row: Val<'k, i32>,
    s: TensorAccumulator<'k>,
    p: TensorOperand<'k>,
    o: TensorAccumulator<'k>,
    s_baton: Member<'k>,
    o_baton: Member<'k>,
    epilogue: Epilogue<'k>,
}

/// What a warp carries from block to block, and from one tile into the next. A tile's O is complete only some time
/// after its last P, so the next tile's first step writes it.
struct Carry<'a, 'k> {
    softmax: Softmax<'k>,
    /// While this holds, the fields below have no values.
    is_first_tile: Var<'k, bool>,
    /// Whose O has not been written.
    job: JobVar<'k, ForwardJob<'a, 'k>>,
    /// What that O must be multiplied by.
    normalisers: PerRow<Var<'k, f32>>,
}

impl<'a, 'k> Consumer<'a, 'k> {
    pub(super) fn new(
        k: &'k Kernel,
        kernel: &'a Forward,
        params: &'a ForwardParams<'k>,
        matrices: Matrices<'k>,
        warp: Warp<'k>,
    ) -> Self {
        // A warp reaches only its own quarter of tensor memory's rows, which a consumer's two warpgroups divide.
        let consumer = warp.group >> 1;
        let row = warp.in_group * WARP_THREADS as i32 + (warp.group & 1) * WARP_ROWS as i32;
        let first_row = consumer * TENSOR_ROWS as i32 + row;
        Self {
            k,
            kernel,
            params,
            row,
            s: matrices.s,
            p: matrices.p.nth(consumer),
            o: matrices.o.nth(consumer),
            s_baton: matrices.s_baton.member(consumer),
            o_baton: matrices.o_baton.member(consumer),
            epilogue: Epilogue { first_row, first_column: k.value(0) },
        }
    }

    pub(super) fn run(self, jobs: JobQueue<'k, ForwardJob<'a, 'k>>) {
        let k = self.k;
        let carry = &Carry {
            softmax: Softmax::new(k, self.params.common.softmax.scale),
            is_first_tile: k.var(true),
            job: JobVar::new(k, self.params),
            normalisers: [k.var(0.0), k.var(0.0)],
        };

        jobs.follow(|job| {
            let scorer = &Scorer::new(job, self.epilogue.first_row);
            let blocks = job.blocks(None);
            let opening = blocks.opening();
            self.open_tile(scorer, opening, carry);
            blocks.for_each_from(opening.next, |block| self.step(scorer, block, &carry.softmax));

            let normalisers = self.epilogue.write_lse(&job, carry.softmax.finish());
            carry.normalisers.iter().zip(normalisers).for_each(|(carried, factor)| carried.set(factor));
            carry.job.set(job);
            carry.is_first_tile.set(false);
        });
        let has_tile = !carry.is_first_tile.get();
        k.if_(has_tile.uniform(), || self.write_o(carry, self.o_baton.hold(|| self.o.read(self.row))));
    }

    /// The main loop's step.
    fn step(&self, scorer: &Scorer<'a, 'k>, block: KeyBlock<'k>, softmax: &Softmax<'k>) {
        let mut s = self.next_s(scorer, block);
        // P = exp(S − row_max)
        let (offsets, rescale) = softmax.update_row_max(&mut s);
        softmax.exponentiate(&mut s, 0..KEYS, offsets);
        let p = s.pack(self.kernel.dtypes.q);
        self.o_baton.hold(|| {
            self.p.write(self.row, &p);
            // This is so rare that it needs no warps of its own.
            self.k.if_(rescale.needed, || {
                let mut o = self.o.read(self.row);
                o.scale_rows(rescale.factors);
                self.o.write(self.row, &o);
            });
        });
    }

    /// A tile's first step, which also writes the O of the tile before.
    fn open_tile(&self, scorer: &Scorer<'a, 'k>, block: KeyBlock<'k>, carry: &Carry<'a, 'k>) {
        let mut s = self.next_s(scorer, block);
        carry.softmax.start(&mut s);
        let p = s.pack(self.kernel.dtypes.q);
        let is_first_tile = carry.is_first_tile.get().uniform();
        self.k.if_(is_first_tile, || self.o_baton.hold(|| self.p.write(self.row, &p))).otherwise(|| {
            let o = self.o_baton.hold(|| {
                self.p.write(self.row, &p);
                self.o.read(self.row)
            });
            self.write_o(carry, o);
        });
    }

    fn next_s(&self, scorer: &Scorer<'a, 'k>, block: KeyBlock<'k>) -> Accumulator<'k> {
        let mut s = self.s_baton.hold(|| self.s.read(self.row));
        scorer.apply(&mut s, scorer.start(block.key, block.is_partial), None);
        s
    }

    fn write_o(&self, carry: &Carry<'a, 'k>, o: Accumulator<'k>) {
        let (job, Epilogue { first_row, first_column }) = (carry.job.get(), self.epilogue);
        self.epilogue.write_out(&job, &o, carry.normalisers.each_ref().map(|factor| factor.get()), |rows| {
            self.params.common.out.store(self.kernel.dtypes.out, rows, job.places(first_row), first_column);
        });
    }
}
