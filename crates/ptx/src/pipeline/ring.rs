//! A circular queue of tiles, from a warp that loads them to the warps that multiply them.

use super::stages::{Cursor, Stages};
use crate::instruction::{Mbarrier, TensorMapRef};
use crate::tile::SharedTile;
use crate::{Kernel, Val};

/// Tiles that are filled and read in turn.
#[derive(Clone, Copy)]
pub struct Ring<'k> {
    first: SharedTile<'k>,
    stages: Stages<'k>,
}

impl<'k> Ring<'k> {
    /// A ring of `stages` tiles that were reserved together, each of which `reading_warps` warps read.
    ///
    /// [`Kernel::publish_barriers`] must come before the first use.
    #[track_caller]
    pub fn new(k: &'k Kernel, first: SharedTile<'k>, stages: u32, reading_warps: u32) -> Self {
        Self { first, stages: Stages::new(k, stages, reading_warps) }
    }

    /// The writing end, for one whole warp.
    #[track_caller]
    pub fn writer(self) -> Writer<'k> {
        Writer { first: self.first, cursor: self.stages.cursor(0, 1) }
    }

    /// A reading end that sees every tile.
    #[track_caller]
    pub fn reader(self) -> Reader<'k> {
        Reader { first: self.first, cursor: self.stages.cursor(0, 1) }
    }

    /// The reading end of `player`, where tiles are dealt in turn to `players`.
    #[track_caller]
    pub fn dealt_reader(self, player: Val<'k, i32>, players: u32) -> Reader<'k> {
        Reader { first: self.first, cursor: self.stages.cursor(player, players) }
    }
}

/// The writing end of a [`Ring`].
pub struct Writer<'k> {
    first: SharedTile<'k>,
    cursor: Cursor<'k>,
}

impl<'k> Writer<'k> {
    /// Waits for a free stage, and starts to fill it from the box of `map` at `corner`.
    #[track_caller]
    pub fn load(&self, map: TensorMapRef<'k>, corner: &[Val<'k, i32>]) {
        let stage = self.cursor.next_empty();
        let tile = self.first.nth(stage.index);
        stage.index.kernel().one_lane(|| tile.load(map, corner, stage.full));
    }

    /// Starts to bring into L2 what a later [`load`](Self::load) will read.
    #[track_caller]
    pub fn prefetch(&self, map: TensorMapRef<'k>, corner: &[Val<'k, i32>]) {
        self.first.start.kernel().one_lane(|| self.first.prefetch(map, corner));
    }
}

/// A reading end of a [`Ring`].
pub struct Reader<'k> {
    first: SharedTile<'k>,
    cursor: Cursor<'k>,
}

impl<'k> Reader<'k> {
    /// Waits for the next tile.
    #[track_caller]
    pub fn next(&self) -> Lease<'k> {
        let stage = self.cursor.next_full();
        Lease { tile: self.first.nth(stage.index), empty: stage.empty }
    }
}

/// A full stage, which the writer may not touch until each reading warp has released it.
#[must_use = "a stage that is never released stops its writer"]
pub struct Lease<'k> {
    tile: SharedTile<'k>,
    empty: Mbarrier<'k>,
}

impl<'k> Lease<'k> {
    /// What the stage holds.
    pub fn tile(&self) -> SharedTile<'k> {
        self.tile
    }

    /// Says that this warp is done with the stage.
    #[track_caller]
    pub fn release(self) {
        self.empty.arrive_if(self.tile.start.kernel().elect());
    }

    /// Releases a stage that a loop reads, where `is_last_use` holds. That must be exactly once.
    #[track_caller]
    pub fn release_if(&self, is_last_use: Val<'k, bool>) {
        self.empty.arrive_if(is_last_use.kernel().elect() & is_last_use);
    }
}
