//! The warpgroup that makes P.

use heedful_ptx::Val;
use heedful_ptx::instruction::Global;
use heedful_ptx::pipeline::Reader;
use heedful_ptx::tile::{Accumulator, Left, WARP_ROWS};

use super::shares::Work;
use super::values::{Ending, own_factors};
use super::{HALF, KEYS, Latent, Pipelines};
use crate::kernels::forward::{Epilogue, ForwardJob, Scorer};
use crate::kernels::softmax::Softmax;

pub(super) fn run<'a, 'k>(kernel: &Latent, work: &Work<'a, 'k>, pipelines: Pipelines<'a, 'k>, warp: Val<'k, i32>) {
    let (k, row_in_cta, parked) = (warp.kernel(), warp * WARP_ROWS as i32, pipelines.parked.nth(warp));
    let (p, endings, first_row) = (pipelines.p.writer(), pipelines.endings.end(), work.first_row() + row_in_cta);
    let (queries, cue) = (pipelines.queries.reader(), pipelines.cue.end());
    let [left, right] = [pipelines.left, pipelines.right].map(|ring| ring.reader().pinned());
    let next = |ring: &Reader<'k>| if kernel.tiling.gathers { ring.next_fetched() } else { ring.next() };

    pipelines.jobs.follow(|job| {
        k.converge();
        parked.put(job);
        let softmax = job.params.softmax();
        work.take_over(&job, |handover| {
            let rows = Accumulator::rows_of_thread(k).map(|row| (row_in_cta + row, job.place(first_row + row).exists));
            softmax.resume(handover.take_stats(rows));
        });
        let stage = right.next();
        let q_right = stage.tile().read(row_in_cta, kernel.width - HALF);
        stage.release_after_reading();
        let q_left = next(&queries);
        let scorer = Scorer::new(job, first_row);

        let has_keys = k.var(false);
        job.blocks(None).for_each(|block| {
            k.if_((!has_keys.get()).uniform(), || {
                left.await_next();
                kernel.tiling.gathers.then(|| k.fence_async_proxy());
            });
            // S = Q·Kᵀ, and then a cue for the left `P·V` of the block before. That releases the keys.
            let (keys, follows_one) = (left.next_known(), block.key.ne(job.tile.last_key).uniform());
            let mut s = k.multiply(Left::from(q_left.tile()).negated_if(kernel.negates), keys.tile().transposed());
            s.add(Left::from(&q_right).negated_if(kernel.negates), next(&right).tile().transposed());
            k.if_(follows_one, || cue.give());

            let (stage, seen) = (p.next(), kernel.features.indices.then(|| keys.sidecar().load_vector()));
            // After the softmax the tensor cores would stand idle during a wait, so it is spared if the keys have come.
            has_keys.set(left.has_next());
            kernel.tiling.gathers.then(|| k.fence_async_proxy());
            let mut s = s.wait();
            q_left.release_if(block.next.lt(job.tile.first_key));
            match seen {
                Some(seen) => hide_unseen(&mut s, seen),
                None => _ = scorer.apply(&mut s, scorer.start(block.key, None), None),
            }

            // P = exp(S − row_max)
            let (were_empty, (offsets, rescale)) = (softmax.are_empty(), softmax.update_row_max(&mut s));
            softmax.exponentiate(&mut s, 0..KEYS, offsets);
            // O is zeros at first, and needs no rescale.
            let factors = [0, 1].map(|row| were_empty[row].select(1.0, rescale.factors[row]));
            own_factors(stage.sidecar()).store_vector_if(Accumulator::leads_row(k), factors);
            stage.store(|tile| tile.write(row_in_cta, &s.pack(kernel.dtypes.q)));
        });
        cue.give();
        endings.send(finish(work, &parked.get(), work.first_row() + row_in_cta, &softmax).words());
    });
}

/// Hides the keys whose bit is clear.
fn hide_unseen<'k>(s: &mut Accumulator<'k>, words: [Val<'k, u32>; 2]) {
    let k = words[0].kernel();
    k.if_((words[0] & words[1]).ne(u32::MAX).uniform(), || {
        let own = words.map(|word| word >> Accumulator::first_column_of_thread(k));
        s.update(|element, score| {
            let column = element.column() as usize;
            (own[column / 32] & 1 << (column % 32)).ne(0).select(score, f32::NEG_INFINITY)
        });
    });
}

/// Writes the LSE, or the statistics of a part, and says what is to become of O.
fn finish<'k>(
    work: &Work<'_, 'k>,
    job: &ForwardJob<'_, 'k>,
    first_row: Val<'k, i32>,
    softmax: &Softmax<'k>,
) -> Ending<'k> {
    let (k, common, stats, places) = (first_row.kernel(), &job.params.common, softmax.finish(), job.places(first_row));
    let split = work.final_split(job);
    let is_whole = split.eq(1);
    let (rows, normalisers) = ([0, 1].map(|_| k.var(Global(0))), [0, 1].map(|_| k.var(1.0)));
    k.if_(is_whole.uniform(), || {
        let found = Epilogue { first_row, first_column: k.value(0) }.write_lse(job, stats);
        for row in 0..2 {
            normalisers[row].set(found[row]);
            rows[row].set(common.out.row(places[row].index));
        }
    });
    for (row, in_warp) in Accumulator::rows_of_thread(k).into_iter().enumerate() {
        let part = work.leave_part(job, first_row + in_warp, stats[row]);
        let start = part.map_or(rows[row].get(), |part| is_whole.select(rows[row].get(), part));
        rows[row].set(places[row].exists.select(start, Global(0)));
    }
    Ending { rows: rows.map(|row| row.get()), normalisers: normalisers.map(|it| it.get()), split }
}
