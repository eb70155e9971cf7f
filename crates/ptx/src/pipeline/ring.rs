//! A circular queue of tiles, from the warps that fill them to the warps that multiply them.

use super::stages::{Cursor, Stage, Stages};
use crate::instruction::{Fp8, Global, Mbarrier, Shared, TensorMapRef, WARP_THREADS};
use crate::tile::SharedTile;
use crate::{Kernel, Val};

/// Tiles that are filled and read in turn.
#[derive(Clone, Copy)]
pub struct Ring<'k> {
    first: SharedTile<'k>,
    /// The first stage's sidecar, and its size.
    sidecar: Option<(Val<'k, Shared>, u32)>,
    stages: Stages<'k>,
    /// The format in which tiles are loaded, if they are then widened, and the barriers that say that they have come.
    narrow: Option<(Fp8, Stages<'k>)>,
    /// The rank of the CTA that loads for both of a cluster, and the barriers that tell it that the other has room.
    multicast: Option<(i32, Stages<'k>)>,
    count: u32,
}

impl<'k> Ring<'k> {
    /// A ring of `stages` tiles that were reserved together, each of which one warp loads and `reading_warps` read.
    ///
    /// [`Kernel::publish_barriers`] must come before the first use.
    #[track_caller]
    pub fn new(k: &'k Kernel, first: SharedTile<'k>, stages: u32, reading_warps: u32) -> Self {
        Self::written(k, first, stages, 1, reading_warps)
    }

    /// A ring through which `warps` exchange results: each writes a part of every tile, and reads the whole.
    #[track_caller]
    pub fn exchange(k: &'k Kernel, first: SharedTile<'k>, stages: u32, warps: u32) -> Self {
        Self::written(k, first, stages, warps, warps)
    }

    /// A ring of which `writing_warps` each [write](Vacancy::write) a part of every tile, for `reading_warps`.
    #[track_caller]
    pub fn written(k: &'k Kernel, first: SharedTile<'k>, stages: u32, writing_warps: u32, reading_warps: u32) -> Self {
        Self {
            first,
            sidecar: None,
            narrow: None,
            multicast: None,
            stages: Stages::new(k, stages, writing_warps, reading_warps),
            count: stages,
        }
    }

    /// Gives each stage `bytes` of plain memory beside its tile, its *sidecar*: a multiple of 16, which every load must
    /// fill too.
    #[must_use]
    #[track_caller]
    pub fn with_sidecar(self, bytes: u32) -> Self {
        Self { sidecar: Some((self.first.start.kernel().shared(self.count * bytes, 16), bytes)), ..self }
    }

    /// Has its 16-bit tiles loaded as FP8. Its `reading_warps` get each from `widening_warps`, which share its rows.
    #[must_use]
    #[track_caller]
    pub fn loaded_as(self, fp8: Fp8, widening_warps: u32, reading_warps: u32) -> Self {
        let [stages, arrivals] =
            Stages::together(self.first.start.kernel(), self.count, [widening_warps, 1], reading_warps);
        Self { narrow: Some((fp8, arrivals)), stages, ..self }
    }

    /// Has the CTA of `rank` [load](Vacancy::load) each tile for both CTAs of a cluster, whose writers must ask for the
    /// same tiles. [`Kernel::meet_cluster`] must come before the first use.
    #[must_use]
    #[track_caller]
    pub fn multicast_by(self, rank: i32) -> Self {
        assert!(self.sidecar.is_none() && self.narrow.is_none(), "only plain tiles are multicast");
        Self { multicast: Some((rank, Stages::new(self.first.start.kernel(), self.count, 1, 1))), ..self }
    }

    /// The part of the `nth` of those `warps`, between the writer and the readers.
    ///
    /// # Panics
    /// Unless its tiles are [loaded as](Self::loaded_as) FP8.
    #[track_caller]
    pub fn widener(self, nth: Val<'k, i32>, warps: u32) -> Widener<'k> {
        let (fp8, arrivals) = self.narrow.expect("the ring's tiles are loaded as they are read");
        let rows = self.first.layout.rows() / warps;
        Widener { ring: self, fp8, first_row: nth * rows as i32, rows, arrivals: arrivals.cursor(0, 1) }
    }

    /// The writing end, for one whole warp.
    #[track_caller]
    pub fn writer(self) -> Writer<'k> {
        Writer { ring: self, cursor: self.stages.cursor(0, 1) }
    }

    /// A reading end that sees every tile.
    #[track_caller]
    pub fn reader(self) -> Reader<'k> {
        Reader { ring: self, cursor: self.stages.cursor(0, 1) }
    }

    /// The reading end of `consumer`, where tiles are dealt in turn to `consumers`.
    #[track_caller]
    pub fn dealt_reader(self, consumer: Val<'k, i32>, consumers: u32) -> Reader<'k> {
        Reader { ring: self, cursor: self.stages.cursor(consumer, consumers) }
    }

    #[track_caller]
    fn sidecar_of(&self, stage: Val<'k, i32>) -> Option<(Val<'k, Shared>, u32)> {
        let (first, bytes) = self.sidecar?;
        Some((first.offset(stage * bytes as i32), bytes))
    }
}

/// The writing end of a [`Ring`].
pub struct Writer<'k> {
    ring: Ring<'k>,
    cursor: Cursor<'k>,
}

impl<'k> Writer<'k> {
    /// Waits for a free stage.
    #[track_caller]
    pub fn next(&self) -> Vacancy<'k> {
        self.vacancy(self.cursor.next_empty())
    }

    /// Takes the next stage with no wait, which this warp has already waited for through another writer.
    #[track_caller]
    pub fn next_known(&self) -> Vacancy<'k> {
        self.vacancy(self.cursor.advance())
    }

    #[track_caller]
    fn vacancy(&self, stage: Stage<'k>) -> Vacancy<'k> {
        let (tile, sidecar) = (self.ring.first.nth(stage.index), self.ring.sidecar_of(stage.index));
        let multicast = (self.ring.multicast).map(|(rank, rooms)| Multicast {
            rank,
            room: rooms.full(stage.index),
            parity: stage.parity,
        });
        match self.ring.narrow {
            Some((fp8, arrivals)) => {
                Vacancy { tile: tile.narrowed_to(fp8), sidecar, full: arrivals.full(stage.index), multicast }
            }
            None => Vacancy { tile, sidecar, full: stage.full, multicast },
        }
    }

    /// Starts to bring into L2 what a later [`load`](Vacancy::load) will read.
    #[track_caller]
    pub fn prefetch(&self, map: TensorMapRef<'k>, corner: &[Val<'k, i32>]) {
        self.ring.first.start.kernel().one_lane(|| self.ring.first.prefetch(map, corner));
    }
}

/// What widens the tiles of a [`Ring`], each in its own stage.
pub struct Widener<'k> {
    ring: Ring<'k>,
    fp8: Fp8,
    first_row: Val<'k, i32>,
    rows: u32,
    arrivals: Cursor<'k>,
}

impl Widener<'_> {
    /// Waits for the next tile, widens its own rows, and passes them to the readers.
    #[track_caller]
    pub fn widen_next(&self) {
        let (index, Ring { first, stages, .. }) = (self.arrivals.next_full().index, self.ring);
        let vacancy = Vacancy { tile: first.nth(index), sidecar: None, full: stages.full(index), multicast: None };
        vacancy.write(|tile| tile.rows(self.first_row, self.rows).widen(self.fp8));
    }
}

/// A free stage, for a whole warp to fill in one of these ways.
#[must_use = "a stage that is never filled stops its readers"]
pub struct Vacancy<'k> {
    tile: SharedTile<'k>,
    sidecar: Option<(Val<'k, Shared>, u32)>,
    full: Mbarrier<'k>,
    multicast: Option<Multicast<'k>>,
}

/// Which CTA loads a stage for both, and what it must wait for.
struct Multicast<'k> {
    rank: i32,
    room: Mbarrier<'k>,
    parity: Val<'k, i32>,
}

impl<'k> Vacancy<'k> {
    /// Starts to fill it from the box of `map` at `corner`, and its sidecar, if it has one, from `sidecar`.
    #[track_caller]
    pub fn load(self, map: TensorMapRef<'k>, corner: &[Val<'k, i32>], sidecar: Option<Val<'k, Global>>) {
        assert_eq!(sidecar.is_some(), self.sidecar.is_some(), "a load must fill the whole stage");
        if let Some(Multicast { rank, room, parity }) = self.multicast {
            let k = parity.kernel();
            self.full.arrive_expecting_if(k.elect(), self.tile.layout.bytes());
            let load = || {
                room.wait(parity);
                k.one_lane(|| self.tile.load(map.multicast(), corner, self.full));
            };
            let offer_room = || room.in_cta(k.value(rank)).arrive_if(k.elect());
            return k.if_(k.rank_in_cluster().eq(rank).uniform(), load).otherwise(offer_room);
        }
        self.tile.start.kernel().one_lane(|| {
            self.full.arrive_expecting(self.tile.layout.bytes() + self.sidecar.map_or(0, |(_, bytes)| bytes));
            self.tile.load(map, corner, self.full);
            if let Some((from, (to, bytes))) = sidecar.zip(self.sidecar) {
                from.load_bulk(bytes, to, self.full);
            }
        });
    }

    /// Starts to fill it from a [`TileImage`](crate::tile::TileImage).
    #[track_caller]
    pub fn load_image(self, image: Val<'k, Global>) {
        assert!(self.sidecar.is_none(), "a load must fill the whole stage");
        self.tile.start.kernel().one_lane(|| {
            self.full.arrive_expecting(self.tile.layout.bytes());
            image.load_bulk(self.tile.layout.bytes(), self.tile.start, self.full);
        });
    }

    /// Starts to fill it from the box at `corner`, and from `column` on, which lies at a multiple of 16 bytes.
    #[track_caller]
    pub fn load_from(self, column: Val<'k, i32>, map: TensorMapRef<'k>, corner: &[Val<'k, i32>]) {
        self.load(map.starting_at(column), corner, None);
    }

    /// Starts to fill it from boxes of `rows` each, which divides its height. `corner` gives the box for a first row,
    /// in each lane for another.
    #[track_caller]
    pub fn gather(
        self,
        map: TensorMapRef<'k>,
        rows: Val<'k, i32>,
        corner: impl FnOnce(Val<'k, i32>) -> Vec<Val<'k, i32>>,
    ) {
        assert!(self.sidecar.is_none(), "a load must fill the whole stage");
        let (k, layout) = (self.tile.start.kernel(), self.tile.layout);
        k.one_lane(|| self.full.arrive_expecting(layout.bytes()));
        Filling { tile: self.tile, full: self.full }.gather(k.value(0), map, rows, corner);
    }

    /// Announces loads for its first `columns`, whose panels may come from different tensors.
    #[track_caller]
    pub fn in_panels(self, columns: u32) -> Filling<'k> {
        assert!(self.sidecar.is_none(), "a load must fill the whole stage");
        let (k, layout) = (self.tile.start.kernel(), self.tile.layout);
        k.one_lane(|| self.full.arrive_expecting(layout.bytes() / layout.columns() * columns));
        Filling { tile: self.tile, full: self.full }
    }

    /// Lets `fetch` start to fetch this warp's part. Readers take it with [`Reader::next_fetched`].
    #[track_caller]
    pub fn fetch(self, fetch: impl FnOnce(SharedTile<'k>)) {
        let k = self.tile.start.kernel();
        fetch(self.tile);
        self.full.expect_fetches();
        k.sync_warp();
        self.full.arrive_if(k.elect());
    }

    /// Like [`write`](Self::write), but leaves the proxy fence to the readers, who take it with [`Reader::next_fetched`].
    #[track_caller]
    pub fn store(self, store: impl FnOnce(SharedTile<'k>)) {
        let k = self.tile.start.kernel();
        store(self.tile);
        k.sync_warp();
        self.full.arrive_if(k.elect());
    }

    /// What is to be filled.
    pub fn tile(&self) -> SharedTile<'k> {
        self.tile
    }

    /// What is to be filled beside that.
    ///
    /// # Panics
    /// Unless the ring was made [with a sidecar](Ring::with_sidecar).
    pub fn sidecar(&self) -> Val<'k, Shared> {
        self.sidecar.expect("the ring has no sidecar").0
    }

    /// Lets `write` store this warp's part, for the tensor cores to read.
    #[track_caller]
    pub fn write(self, write: impl FnOnce(SharedTile<'k>)) {
        let k = self.tile.start.kernel();
        write(self.tile);
        k.fence_async_proxy();
        k.sync_warp();
        self.full.arrive_if(k.elect());
    }

    /// Like [`write`](Self::write), in a ring that was made [with a sidecar](Ring::with_sidecar).
    #[track_caller]
    pub fn write_with_sidecar(self, write: impl FnOnce(SharedTile<'k>, Val<'k, Shared>)) {
        let (sidecar, _) = self.sidecar.expect("the ring has no sidecar");
        self.write(|tile| write(tile, sidecar));
    }
}

/// Panels of a stage whose loads have been [announced](Vacancy::in_panels).
#[derive(Clone, Copy)]
pub struct Filling<'k> {
    tile: SharedTile<'k>,
    full: Mbarrier<'k>,
}

impl<'k> Filling<'k> {
    /// So many `columns` from the first of a `panel`.
    #[must_use]
    #[track_caller]
    pub fn part(self, panel: u32, columns: u32) -> Self {
        Self { tile: self.tile.columns(self.tile.start.kernel().value(panel as i32), columns), ..self }
    }

    /// Like [`Vacancy::load_from`].
    #[track_caller]
    pub fn load(self, column: Val<'k, i32>, map: TensorMapRef<'k>, corner: &[Val<'k, i32>]) {
        column.kernel().one_lane(|| self.tile.load(map.starting_at(column), corner, self.full));
    }

    /// Like [`Vacancy::gather`], from `column` on.
    #[track_caller]
    pub fn gather(
        self,
        column: Val<'k, i32>,
        map: TensorMapRef<'k>,
        rows: Val<'k, i32>,
        corner: impl FnOnce(Val<'k, i32>) -> Vec<Val<'k, i32>>,
    ) {
        let k = column.kernel();
        k.sync_warp();
        k.for_(k.lane() * rows..k.value(self.tile.layout.rows() as i32), rows * WARP_THREADS as i32, |row| {
            self.tile.below_row(row).load(map.starting_at(column), &corner(row), self.full);
        });
        k.sync_warp();
    }
}

/// A reading end of a [`Ring`].
pub struct Reader<'k> {
    ring: Ring<'k>,
    cursor: Cursor<'k>,
}

impl<'k> Reader<'k> {
    /// The same, with each stage's number forced into a uniform register. Where any warp is short of those, the
    /// assembler otherwise computes descriptors in each lane, and moves two words for each instruction of a product.
    #[must_use]
    pub fn pinned(mut self) -> Self {
        self.cursor.is_pinned = true;
        self
    }

    /// Waits for the next tile.
    #[track_caller]
    pub fn next(&self) -> Lease<'k> {
        self.lease(self.cursor.next_full())
    }

    /// Waits for the next tile, which threads have [fetched](Vacancy::fetch), and shows it to the tensor cores.
    #[track_caller]
    pub fn next_fetched(&self) -> Lease<'k> {
        let lease = self.next();
        lease.tile.start.kernel().fence_async_proxy();
        lease
    }

    /// Waits for the next tile, and leaves it for [`next_known`](Self::next_known).
    #[track_caller]
    pub fn await_next(&self) {
        self.cursor.await_full();
    }

    /// Whether the next tile has come, for the whole warp. If so, that is as good as a wait.
    #[track_caller]
    pub fn has_next(&self) -> Val<'k, bool> {
        self.cursor.is_full().in_all_lanes()
    }

    /// Takes the next tile with no wait, having waited for it, or heard from a warp that has.
    #[track_caller]
    pub fn next_known(&self) -> Lease<'k> {
        self.lease(self.cursor.advance())
    }

    /// Passes over a tile that other warps release.
    #[track_caller]
    pub fn skip(&self) {
        self.cursor.advance();
    }

    #[track_caller]
    fn lease(&self, stage: Stage<'k>) -> Lease<'k> {
        let sidecar = self.ring.sidecar_of(stage.index).map(|(start, _)| start);
        Lease { tile: self.ring.first.nth(stage.index), sidecar, empty: stage.empty }
    }
}

/// A full stage, which the writer may not touch until each reading warp has released it.
#[must_use = "a stage that is never released stops its writer"]
pub struct Lease<'k> {
    tile: SharedTile<'k>,
    sidecar: Option<Val<'k, Shared>>,
    pub(crate) empty: Mbarrier<'k>,
}

impl<'k> Lease<'k> {
    /// What the stage holds.
    pub fn tile(&self) -> SharedTile<'k> {
        self.tile
    }

    /// What it holds beside that.
    ///
    /// # Panics
    /// Unless the ring was made [with a sidecar](Ring::with_sidecar).
    pub fn sidecar(&self) -> Val<'k, Shared> {
        self.sidecar.expect("the ring has no sidecar")
    }

    /// The same lease, seen as a part of its tile.
    pub fn narrowed(self, part: impl FnOnce(SharedTile<'k>) -> SharedTile<'k>) -> Self {
        Self { tile: part(self.tile), ..self }
    }

    /// Says that this warp is done with the stage.
    ///
    /// There is no proxy fence, so whatever threads have loaded from it must have reached a product or a store by now.
    /// Otherwise the next copy could overtake the load, which the emulator reports.
    #[track_caller]
    pub fn release(self) {
        let k = self.tile.start.kernel();
        if self.sidecar.is_some() {
            // Each lane reads the sidecar on its own.
            k.sync_warp();
        }
        self.empty.arrive_if(k.elect());
    }

    /// Releases a stage that this warp has read into registers, whatever has become of those.
    #[track_caller]
    pub fn release_after_reading(self) {
        let k = self.tile.start.kernel();
        k.fence_async_proxy();
        k.sync_warp();
        self.empty.arrive_if(k.elect());
    }

    /// Releases a stage that a loop reads, where `is_last_use` holds. That must be exactly once.
    #[track_caller]
    pub fn release_if(&self, is_last_use: Val<'k, bool>) {
        self.empty.arrive_if(is_last_use.kernel().elect() & is_last_use);
    }

    /// Like [`release_if`](Self::release_if), but once this warp's products into tensor memory are done.
    #[track_caller]
    pub fn release_after_products_if(&self, is_last_use: Val<'k, bool>) {
        self.empty.arrive_after_products_if(is_last_use.kernel().elect() & is_last_use);
    }
}
