//! The producer warps, which hand out tiles and load them by TMA.
//!
//! The consumers see only [`Pipes`], so another loader (one that gathers pages, say) can take this one's place.

use heedful_ptx::instruction::WARPGROUP_WARPS;
use heedful_ptx::pipeline::{Mailbox, Ring, Writer};
use heedful_ptx::tile::{SharedTile, TileLayout, WARPGROUP_ROWS};
use heedful_ptx::{Kernel, Val};

use super::Forward;
use super::launch::{CallInKernel, KeysInKernel};
use crate::kernels::schedule::{Schedule, TILE_FIELDS, Tile};

/// Lets the loaders run ahead by several tiles where each is a single block.
const MAILBOX_SLOTS: u32 = 4;

/// The batch index of the message that ends a block's work.
const NO_MORE_TILES: i32 = -1;

pub(super) type DeviceTile<'k> = Tile<Val<'k, i32>>;

/// What passes from the producer to the consumers.
#[derive(Clone, Copy)]
pub(super) struct Pipes<'k> {
    tiles: Mailbox<'k, TILE_FIELDS>,
    /// Each consumer's 64 rows, dealt in turn.
    pub queries: Ring<'k>,
    /// A tile's blocks, from the last to the first.
    pub keys: Ring<'k>,
    pub values: Ring<'k>,
}

impl<'k> Pipes<'k> {
    /// [`Kernel::publish_barriers`] must come between this and the first use.
    pub(super) fn new(k: &'k Kernel, kernel: &Forward) -> Self {
        let tiling = kernel.tiling;
        let query_stages = tiling.query_stages * tiling.consumers;
        let [queries, keys, values] =
            [(WARPGROUP_ROWS, query_stages), (tiling.keys, tiling.stages), (tiling.keys, tiling.stages)]
                .map(|(rows, count)| SharedTile::reserve(k, kernel.dtype, TileLayout::new(rows, kernel.width), count));
        Self {
            queries: Ring::new(k, queries, query_stages, WARPGROUP_WARPS),
            keys: Ring::new(k, keys, tiling.stages, tiling.consumer_warps()),
            values: Ring::new(k, values, tiling.stages, tiling.consumer_warps()),
            // The warp that loads values listens too.
            tiles: Mailbox::new(k, MAILBOX_SLOTS, tiling.consumer_warps() + 1),
        }
    }

    /// Runs `body` on each tile of this block.
    pub(super) fn for_each_tile(&self, k: &'k Kernel, body: impl FnOnce(DeviceTile<'k>)) {
        let receiver = self.tiles.receiver();
        let receive = || {
            let tile = Tile::from_array(receiver.receive());
            (tile.batch.ne(NO_MORE_TILES).uniform(), tile)
        };
        k.while_let(receive, body);
    }
}

/// Runs `body` on the first key of each block, from the one at `last` down to the one at `first`.
pub(super) fn for_each_block<'k>(first: Val<'k, i32>, last: Val<'k, i32>, keys: u32, body: impl FnOnce(Val<'k, i32>)) {
    let key = first.kernel().var(last);
    first.kernel().while_let(
        || (key.get().ge(first).uniform(), key.get()),
        |current| {
            body(current);
            key.set(current - keys as i32);
        },
    );
}

/// The corner, in a map of packed rows, of the box that starts at `row` of `tile`.
pub(super) fn packed_corner<'k>(
    schedule: &Schedule<Val<'k, i32>>,
    tile: &DeviceTile<'k>,
    row: Val<'k, i32>,
) -> [Val<'k, i32>; 4] {
    let (query, member) = schedule.unpack(row);
    [tile.member + member, tile.query + query, tile.kv_head, tile.batch]
}

/// The producer warpgroup. Values have a warp of their own, so that a wait for room in one ring never delays the other.
pub(super) fn produce<'k>(
    k: &'k Kernel,
    kernel: &Forward,
    call: &CallInKernel<'k>,
    pipes: Pipes<'k>,
    warp: Val<'k, i32>,
) {
    k.if_(warp.eq(0).uniform(), || lead(k, kernel, call, pipes));
    k.if_(warp.eq(1).uniform(), || {
        let values = pipes.values.writer();
        pipes.for_each_tile(k, |tile| {
            for_each_block(tile.first_key, tile.last_key, kernel.tiling.keys, |key| call.v.load(&values, &tile, key));
        });
    });
}

/// Draws tiles, announces them, and loads their queries and keys.
fn lead<'k>(k: &'k Kernel, kernel: &Forward, call: &CallInKernel<'k>, pipes: Pipes<'k>) {
    let (tiling, schedule) = (kernel.tiling, &call.schedule);
    let (tiles, queries, keys) = (pipes.tiles.sender(), pipes.queries.writer(), pipes.keys.writer());

    let index = k.var(k.block());
    k.while_(
        || index.get().lt(schedule.tiles).uniform(),
        || {
            let tile = schedule.tile(index.get(), tiling.shape(), k.value(1), |_| call.sequence);
            tiles.send(tile.into_array());
            let corners = || {
                (0..tiling.consumers)
                    .map(|consumer| packed_corner(schedule, &tile, k.value((consumer * WARPGROUP_ROWS) as i32)))
            };
            if tiling.query_stages == 1 {
                // These have no room until the last tile's final product, and are needed right after it.
                corners().for_each(|corner| queries.prefetch(call.q, &corner));
            }
            call.k.load(&keys, &tile, tile.last_key);
            corners().for_each(|corner| queries.load(call.q, &corner));
            for_each_block(tile.first_key, tile.last_key - tiling.keys as i32, tiling.keys, |key| {
                call.k.load(&keys, &tile, key)
            });

            // Drawn as late as the loads allow, so that the next tile goes to the block that will be free first.
            k.if_(call.counter.is_given().uniform(), || {
                k.if_(k.lane().eq(0), || index.set(call.counter.fetch_add(1)));
            });
            index.set(index.get().of_first_lane() + k.blocks());
        },
    );
    tiles.send([k.value(NO_MORE_TILES); TILE_FIELDS]);
}

impl<'k> KeysInKernel<'k> {
    fn load(&self, ring: &Writer<'k>, tile: &DeviceTile<'k>, key: Val<'k, i32>) {
        ring.load(self.map, &[key, tile.kv_head.min(self.last_head), tile.batch.min(self.last_batch)]);
    }
}
