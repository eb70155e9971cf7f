//! The kernel itself.
//!
//! One block stays on each multiprocessor. Its first warpgroup loads; the others each own 64 rows of the current tile.
//! A consumer's step starts two products, this block's scores and the last block's weights times its values, and does
//! the softmax of the first while the second runs. That pipeline never drains between tiles: a tile's first scores
//! are started with the last values of the tile before, whose output is then written.

use heedful_ptx::instruction::{WARP_THREADS, WARPGROUP_WARPS, Warp};
use heedful_ptx::pipeline::Turns;
use heedful_ptx::tile::{Accumulator, InFlight, Left, Packed, SharedTile, WARP_ROWS};
use heedful_ptx::{Kernel, Module, Target, Val};

use super::Forward;
use super::epilogue::Epilogue;
use super::launch::{Call, CallInKernel};
use super::loader::{Pipes, for_each_block, produce};
use crate::kernels::mask::Mask;
use crate::kernels::schedule::{TILE_FIELDS, Tile};
use crate::kernels::softmax::Softmax;

impl Forward {
    /// Prints the kernel.
    pub fn module(&self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm90a, self.tiling.threads());
        let call = k.argument::<Call>("call");
        k.if_(k.thread().eq(WARP_THREADS as i32), || {
            [call.k.map, call.q, call.v.map].into_iter().for_each(|map| map.prefetch())
        });
        let staging = Epilogue::reserve(k, self);
        let pipes = Pipes::new(k, self);
        k.publish_barriers();

        let (warp, (producer_registers, consumer_registers)) = (k.warp(), self.tiling.registers());
        k.if_(warp.group.eq(0).uniform(), || {
            k.shrink_registers(producer_registers);
            produce(k, self, &call, pipes, warp.in_group);
        })
        .otherwise(|| {
            k.grow_registers(consumer_registers);
            self.consume(k, &call, pipes, staging, Warp { group: warp.group - 1, ..warp });
        });
        k.finish()
    }

    fn consume<'k>(
        &self,
        k: &'k Kernel,
        call: &CallInKernel<'k>,
        pipes: Pipes<'k>,
        staging: Option<SharedTile<'k>>,
        warp: Warp<'k>,
    ) {
        let tiling = self.tiling;
        let warp_in_tile = warp.group * WARPGROUP_WARPS as i32 + warp.in_group;
        let queries = pipes.queries.dealt_reader(warp.group, tiling.consumers);
        let (keys, values) = (pipes.keys.reader(), pipes.values.reader());
        let turns = Turns::new(k, warp.group, tiling.consumers);
        let epilogue = Epilogue::new(k, self, call, staging, warp_in_tile);

        let softmax = Softmax::new(k, call.scale);
        let mut weights = Packed::zeros(k, self.dtype, tiling.keys);
        let mut sums = Accumulator::zeros(k, self.width);
        let is_first_tile = k.var(true);
        let unfinished = [(); TILE_FIELDS].map(|()| k.var(0));
        let unfinished_tile = || Tile::from_array(unfinished.each_ref().map(|field| field.get()));

        pipes.for_each_tile(k, |tile| {
            let mask = Mask::new(call.schedule, call.sequence, &tile, warp_in_tile * WARP_ROWS as i32);
            let query_stage = queries.next();
            let cached = query_stage.tile().read(warp.in_group * WARP_ROWS as i32, tiling.cached_columns);
            let q = Left::cached(query_stage.tile(), &cached).negated_if(self.negates);
            let start_scores = || {
                let keys = keys.next();
                turns.take();
                k.multiply(q, keys.transposed())
            };
            let finish_scores = |scores: InFlight<'_, 'k, Accumulator<'k>>, key: Val<'k, i32>| {
                let mut scores = scores.wait();
                query_stage.release_if(key.eq(tile.first_key));
                mask.apply(&mut scores, key);
                scores
            };

            k.if_(is_first_tile.get().uniform(), || {
                let scores = start_scores();
                turns.pass();
                let mut scores = finish_scores(scores, tile.last_key);
                softmax.start(&mut scores);
                weights.assign(&scores);
            })
            .otherwise(|| {
                let scores = start_scores();
                let summed = k.multiply_into(&mut sums, &weights, values.next());
                turns.pass();
                let normalisers = epilogue.write_lse(&unfinished_tile(), softmax.finish());
                let mut scores = finish_scores(scores, tile.last_key);
                softmax.start(&mut scores);
                summed.wait();
                weights.assign(&scores);
                epilogue.write_out(&unfinished_tile(), &mut sums, normalisers);
            });
            is_first_tile.set(false);
            unfinished.iter().zip(tile.into_array()).for_each(|(field, value)| field.set(value));

            for_each_block(tile.first_key, tile.last_key - tiling.keys as i32, tiling.keys, |key| {
                let scores = start_scores();
                let mut summed = k.multiply_into(&mut sums, &weights, values.next());
                turns.pass();
                let mut scores = finish_scores(scores, key);
                let (offsets, correction) = softmax.admit(&mut scores);
                // The product ends about halfway, and rounding the weights can then hide among the exponentials.
                softmax.exponentiate(&mut scores, 0..tiling.keys / 2, offsets);
                summed.amend_if(correction.needed, |sums| sums.scale_rows(correction.factors));
                summed.wait();
                softmax.exponentiate(&mut scores, tiling.keys / 2..tiling.keys, offsets);
                weights.assign(&scores);
            });
        });

        // The grid has no more blocks than tiles, so there is one to finish.
        let summed = k.multiply_into(&mut sums, &weights, values.next());
        let normalisers = epilogue.write_lse(&unfinished_tile(), softmax.finish());
        summed.wait();
        epilogue.write_out(&unfinished_tile(), &mut sums, normalisers);
        turns.finish();
        epilogue.finish();
    }
}
