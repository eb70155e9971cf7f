//! The producer for keys that lie anywhere: four warps, each of which fetches 16 rows of every block.

use heedful_core::{Attention, DeviceView, Record, Result};
use heedful_ptx::instruction::{Float, Global};
use heedful_ptx::pipeline::{Vacancy, Writer};
use heedful_ptx::tile::{WARP_ROWS, panel_columns};
use heedful_ptx::{Kernel, Val, arguments};

use super::records;
use super::shares::Work;
use super::{HALF, Latent, Pipelines};
use crate::kernels::forward::ForwardJob;
use crate::kernels::records::{Records, RecordsInKernel};
use crate::kernels::sequences::{KeyRun, PageTable, PageTableInKernel};
use crate::kernels::strided::{Rows, RowsInKernel};
use crate::plan::{Access, PlanBuilder};
use crate::{Features, Step, Variant};

arguments! {
    struct Tensors => TensorsInKernel {
        q: Rows,
        k: Rows,
    }
}

#[derive(Clone, Copy)]
pub(super) struct Gatherer<'k> {
    tensors: TensorsInKernel<'k>,
    pages: Option<PageTableInKernel<'k>>,
    records: Option<(Record, RecordsInKernel<'k>)>,
    dtype: Float,
    width: u32,
}

/// One warp of it.
pub(super) struct GatherWarp<'w, 'a, 'k> {
    gatherer: Gatherer<'k>,
    work: &'w Work<'a, 'k>,
    pub first_row: Val<'k, i32>,
    queries: Writer<'k>,
    pub left: Writer<'k>,
    /// Follows `left`, where records are widened after they have arrived.
    pub widened: Writer<'k>,
    pub right: Writer<'k>,
}

/// Where the key of this lane's row lies. Lanes `r` and `16 + r` have row `r`.
#[derive(Clone, Copy)]
pub(super) struct Source<'k> {
    /// As `[batch, position, head]`.
    pub index: [Val<'k, i32>; 3],
    /// If not, the row is zeros.
    pub exists: Val<'k, bool>,
    /// Whether it has a score, under `indices`. A key in a page that is not in the pool does.
    pub is_seen: Option<Val<'k, bool>>,
}

/// A launch, with the arguments that [`Gatherer::declare`] takes.
pub(super) fn launch(
    builder: &mut PlanBuilder<'_>,
    attention: &Attention<DeviceView>,
    (variant, ctas): (Variant, u32),
) -> Result<Step> {
    let (problem, records) =
        (attention.problem(), attention.problem().record().map(|record| Records::new(record, attention.k())));
    let mut rows = |tensor| builder.input(Access::Threads, tensor).map(|tensor| Rows::new(&tensor));
    let (q, k) =
        (rows(attention.q())?, if records.is_some() { Rows::new(attention.k()) } else { rows(attention.k())? });
    let pages = Features::of(problem).ragged.then(|| PageTable::of(attention));
    Ok(Step::launch(variant, ctas, &Tensors { q, k }).and(pages).and(records))
}

impl<'k> Gatherer<'k> {
    pub(super) fn declare(k: &'k Kernel, kernel: &Latent) -> Self {
        Self {
            tensors: k.argument::<Tensors>("inputs"),
            pages: kernel.features.ragged.then(|| k.argument::<PageTable>("pages")),
            records: kernel.features.record.map(|record| (record, k.argument::<Records>("records"))),
            dtype: kernel.dtypes.q,
            width: kernel.width,
        }
    }

    pub(super) fn produce<'a>(self, work: &Work<'a, 'k>, pipelines: Pipelines<'a, 'k>, warp: Val<'k, i32>) {
        let Pipelines { queries, left, right, .. } = pipelines;
        let [queries, left, widened, right] = [queries, left, left, right].map(|ring| ring.writer());
        let own =
            GatherWarp { gatherer: self, work, first_row: warp * WARP_ROWS as i32, queries, left, widened, right };
        work.lead(pipelines, warp.eq(0), |job| own.load(job));
    }
}

impl<'a, 'k> GatherWarp<'_, 'a, 'k> {
    /// It asks for the stages in the order in which they come free.
    fn load(&self, job: ForwardJob<'a, 'k>) {
        let (k, keys) = (self.first_row.kernel(), self.gatherer.tensors.k);
        let next_source = self.sources(job);
        if let Some((record, records)) = self.gatherer.records {
            return records::load(self, (record, records), job, next_source);
        }
        job.blocks(None).for_each(|block| {
            let source = next_source(block.key);
            let start = source.exists.select(keys.row(source.index), Global(0));
            let stage = self.left.next();
            self.note_seen(&stage, source.is_seen);
            self.fetch(stage, 0..HALF, keys, start);
            k.if_(block.key.eq(job.tile.last_key).uniform(), || self.load_queries(&job));
            self.fetch(self.right.next(), HALF..self.gatherer.width, keys, start);
        });
    }

    /// What finds the sources of the job's blocks, given in turn the key at which each starts.
    fn sources(&self, job: ForwardJob<'a, 'k>) -> impl Fn(Val<'k, i32>) -> Source<'k> {
        let (k, pages, ForwardJob { tile, span, .. }) = (self.first_row.kernel(), self.gatherer.pages, job);
        let (own, first_row, has_records) = (self.own_row(), self.first_row, self.gatherer.records.is_some());
        // Each entry is loaded a block before it is used.
        let list = self.work.indices.map(|indices| {
            let list = indices.list(&span, tile.query, tile.kv_head);
            (indices, list, k.var(indices.entry(list, tile.last_key + own)))
        });
        move |first_key| {
            // Beside records the assembler would spill a row that it keeps, and cannot keep one that has been shuffled.
            let is_tight = has_records && list.is_none();
            let rank = first_key
                + if is_tight { first_row + (k.lane().of_lane(k.lane()) & (WARP_ROWS as i32 - 1)) } else { own };
            let listed = list.as_ref().map(|(indices, list, entry)| {
                let found = indices.key(&span, tile.query, [entry.get(), rank]);
                entry.set(indices.entry(*list, rank - super::KEYS as i32));
                found
            });
            let (key, is_seen) = (listed.map_or(rank.max(0), |(key, _)| key), listed.map(|(_, is_seen)| is_seen));
            let KeyRun { batch, row, keys } =
                pages.map_or_else(|| KeyRun::unpaged(&span, key), |pages| pages.locate(&span, key));
            let exists = keys.gt(0) & is_seen.unwrap_or_else(|| rank.ge(0));
            Source { index: [batch, row, tile.kv_head], exists, is_seen }
        }
    }

    /// Tells the readers of a left half which of this warp's keys are seen.
    pub(super) fn note_seen(&self, stage: &Vacancy<'k>, is_seen: Option<Val<'k, bool>>) {
        if let Some(is_seen) = is_seen {
            let (place, bits) = (stage.sidecar().offset(self.first_row >> 3), is_seen.in_which_lanes());
            place.kernel().one_lane(|| place.store_bits(2, bits));
        }
    }

    pub(super) fn load_queries(&self, job: &ForwardJob<'a, 'k>) {
        let (queries, start) = (self.gatherer.tensors.q, self.own_query(job));
        self.fetch(self.right.next(), HALF..self.gatherer.width, queries, start);
        self.fetch(self.queries.next(), 0..HALF, queries, start);
    }

    /// Starts to fill this warp's rows of a stage with some `columns` of the rows of `tensor` at `start`.
    fn fetch(
        &self,
        stage: Vacancy<'k>,
        columns: std::ops::Range<u32>,
        tensor: RowsInKernel<'k>,
        start: Val<'k, Global>,
    ) {
        let (k, dtype) = (start.kernel(), self.gatherer.dtype);
        let bytes = k.value((columns.start * dtype.bytes()) as i32)..tensor.columns * dtype.bytes() as i32;
        let panels = 0..columns.len() as u32 / panel_columns(dtype);
        stage.fetch(|tile| tile.gathered_rows(self.first_row).fetch(panels, start, bytes));
    }

    fn own_query(&self, job: &ForwardJob<'a, 'k>) -> Val<'k, Global> {
        let place = job.place(self.work.first_row() + self.own_row());
        place.exists.select(self.gatherer.tensors.q.row(place.index), Global(0))
    }

    fn own_row(&self) -> Val<'k, i32> {
        self.first_row + (self.first_row.kernel().lane() & (WARP_ROWS as i32 - 1))
    }
}
