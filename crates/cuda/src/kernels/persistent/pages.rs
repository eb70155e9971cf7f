//! Loading a block of a sequence's keys or values, from wherever they lie.
//!
//! A block of a paged cache is gathered in *pieces*, the largest that never cross a page, each by a lane of the loading
//! warp. Slots past the sequence's end, and pages that are not in the pool, arrive as zeros without being read.

use heedful_core::{Attention, DeviceView, Extra, Layout, Result, Tensor};
use heedful_ptx::instruction::TensorMapRef;
use heedful_ptx::pipeline::{Filling, Vacancy, Writer};
use heedful_ptx::{Kernel, Val, arguments};

use super::maps::{Bound, HeadMap, HeadMapInKernel};
use crate::Features;
use crate::kernels::sequences::{KeyRun, PageTable, Span};
use crate::plan::{Access, PIECE_BYTES, PlanBuilder};

arguments! {
    /// The arguments of a kernel with [`Features::ragged`].
    pub(crate) struct Pages => PagesInKernel {
        table: PageTable,
        piece: i32,
        /// Blocks must start at multiples of this.
        alignment: i32,
    }
}

/// The maps of k and v for blocks of `keys`, and what a ragged kernel needs beside them.
pub(crate) fn plan(
    builder: &mut PlanBuilder<'_>,
    attention: &Attention<DeviceView>,
    keys: u32,
) -> Result<([HeadMap; 2], Option<Pages>)> {
    plan_for(builder, attention, [attention.k(), attention.v()], keys)
}

/// The keys of a piece of a block of `keys`, and the multiples at which blocks must start.
pub(crate) fn piece(attention: &Attention<DeviceView>, keys: u32) -> (u32, u32) {
    let page_size = attention.k().layout().shape()[1];
    match attention.extras().get(Extra::PageTable) {
        Some(table) if table.layout().shape()[3] > 1 => {
            let starts_anywhere = attention.problem().has(Extra::LeftPadding);
            let divides = |piece: &u32| keys.is_multiple_of(*piece) && page_size.is_multiple_of(*piece as usize);
            let piece = (1..=keys).rev().find(divides).filter(|_| !starts_anywhere).unwrap_or(1);
            (piece, piece)
        }
        _ => (keys, 1),
    }
}

/// Like [`plan`], for these `tensors` of the cache.
pub(crate) fn plan_for<const N: usize>(
    builder: &mut PlanBuilder<'_>,
    attention: &Attention<DeviceView>,
    tensors: [&DeviceView; N],
    keys: u32,
) -> Result<([HeadMap; N], Option<Pages>)> {
    let (ragged, (piece, alignment)) = (Features::of(attention.problem()).ragged, piece(attention, keys));
    let mut map = |tensor: &DeviceView| -> Result<_> {
        let tensor = if tensor.layout().is_empty() {
            // A map cannot be empty. No row sees what this one holds.
            let dtype = tensor.layout().dtype();
            let piece = Layout::contiguous(dtype, [1, 1, 1, PIECE_BYTES / dtype.size()])?;
            DeviceView::new(builder.zeros(PIECE_BYTES / size_of::<u32>())?, piece)?
        } else {
            builder.input(Access::TmaHead, tensor)?
        };
        Ok(HeadMap::new(&tensor, piece, ragged))
    };
    let pages =
        ragged.then(|| Pages { table: PageTable::of(attention), piece: piece as i32, alignment: alignment as i32 });
    let mut maps = [map(tensors[0])?; N];
    for (slot, tensor) in maps.iter_mut().zip(tensors).skip(1) {
        *slot = map(tensor)?;
    }
    Ok((maps, pages))
}

/// How a kernel reaches keys and values.
#[derive(Clone, Copy)]
pub(crate) struct KvCache<'k>(&'k Kernel, Option<PagesInKernel<'k>>);

impl<'k> KvCache<'k> {
    /// Takes [`Pages`] from the host, if the kernel is `ragged`.
    pub(crate) fn declare(k: &'k Kernel, ragged: bool) -> Self {
        Self(k, ragged.then(|| k.argument::<Pages>("pages")))
    }

    /// Blocks must start at multiples of this.
    pub(crate) fn alignment(&self) -> Val<'k, i32> {
        self.1.map_or(self.0.value(1), |pages| pages.alignment)
    }

    /// Starts to bring the block at `key` into L2, if that takes no search.
    pub(crate) fn prefetch(
        &self,
        ring: &Writer<'k>,
        from: &HeadMapInKernel<'k>,
        span: &Span<'k>,
        head: Val<'k, i32>,
        key: Val<'k, i32>,
    ) {
        if self.1.is_none() {
            ring.prefetch(from.map, &from.corner([span.kv_batch, key, head], None));
        }
    }

    /// Waits for room in `ring`, and starts to load the block at `key`.
    pub(crate) fn load(
        &self,
        ring: &Writer<'k>,
        from: &HeadMapInKernel<'k>,
        span: &Span<'k>,
        head: Val<'k, i32>,
        key: Val<'k, i32>,
    ) {
        let stage = ring.next();
        let Some(pages) = self.1 else {
            return stage.load(from.map, &from.corner([span.kv_batch, key, head], None), None);
        };
        stage.gather(from.map, pages.piece, |first| pages.corner(from, span, head, key + first).into());
    }

    /// What starts to fill panels with so many `rows` from `key`, and from a column on.
    pub(crate) fn panels(
        &self,
        from: &HeadMapInKernel<'k>,
        span: Span<'k>,
        head: Val<'k, i32>,
        key: Val<'k, i32>,
        rows: u32,
    ) -> impl Fn(Filling<'k>, Val<'k, i32>) + use<'k> {
        let (Self(k, pages), from, run) = (*self, *from, KeyRun::unpaged(&span, key));
        let bound = pages.map(|_| Bound { rows: k.value(rows as i32), wanted: run.keys });
        let unpaged = from.corner([run.batch, run.row, head], bound);
        move |panels, column| {
            let in_a_row = || panels.load(column, from.map, &unpaged);
            let Some(pages) = pages else { return in_a_row() };
            let corner = |first| pages.corner(&from, &span, head, key + first).into();
            k.if_(pages.table.is_given().uniform(), || panels.gather(column, from.map, pages.piece, corner))
                .otherwise(in_a_row);
        }
    }

    /// Looks up the block at `key`, which has at most 32 pieces, ahead of any wait for room.
    pub(crate) fn find(
        &self,
        from: &HeadMapInKernel<'k>,
        span: &Span<'k>,
        head: Val<'k, i32>,
        key: Val<'k, i32>,
    ) -> Pieces<'k> {
        let corner = self.1.map_or_else(
            || from.corner([span.kv_batch, key, head], None),
            |pages| {
                let first = self.0.lane() * pages.piece;
                pages.corner(from, span, head, key + first.min(span.sequence.kv_len - key).max(0))
            },
        );
        Pieces { corner, rows: self.1.map(|pages| pages.piece) }
    }
}

impl<'k> PagesInKernel<'k> {
    fn corner(
        &self,
        from: &HeadMapInKernel<'k>,
        span: &Span<'k>,
        head: Val<'k, i32>,
        key: Val<'k, i32>,
    ) -> [Val<'k, i32>; 3] {
        let KeyRun { batch, row, keys } = self.table.locate(span, key);
        from.corner([batch, row, head], Some(Bound { rows: self.piece, wanted: keys }))
    }
}

/// Where this lane's piece of a block lies.
pub(crate) struct Pieces<'k> {
    corner: [Val<'k, i32>; 3],
    rows: Option<Val<'k, i32>>,
}

impl<'k> Pieces<'k> {
    /// Starts to fill `stage`, from a `map` that differs at most in its columns from the one that they were found in.
    #[track_caller]
    pub(crate) fn load(&self, stage: Vacancy<'k>, map: TensorMapRef<'k>) {
        match self.rows {
            Some(rows) => stage.gather(map, rows, |_| self.corner.into()),
            None => stage.load(map, &self.corner, None),
        }
    }
}
