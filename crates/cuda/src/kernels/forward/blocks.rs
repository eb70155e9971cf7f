//! The blocks of keys that a tile meets, from the last to the first: those in the band, less any that masks hide.

use heedful_ptx::{Val, Var};

use super::ForwardJob;
use crate::kernels::visibility::{WINDOW, Window, Windows};

/// A block of keys.
#[derive(Clone, Copy)]
pub(crate) struct KeyBlock<'k> {
    pub key: Val<'k, i32>,
    /// Where the one that is met after it starts; below the tile's first key if there is none.
    pub next: Val<'k, i32>,
    /// Whether masks may hide some of it, if the kernel looks that up.
    pub is_partial: Option<Val<'k, bool>>,
}

/// One warp's way through a tile's blocks, of which there is at least one. Each must be taken, once and in order.
pub(crate) struct KeyBlocks<'w, 'k> {
    /// Where the one that is met first starts.
    pub opening_key: Val<'k, i32>,
    first_key: Val<'k, i32>,
    keys: i32,
    walk: Option<Walk<'w, 'k>>,
}

struct Walk<'w, 'k> {
    windows: &'w Windows<'w, 'k>,
    window: Window<'k>,
    next_is_partial: Var<'k, bool>,
}

impl<'a, 'k> ForwardJob<'a, 'k> {
    /// Its blocks. A kernel that skips some gives their `windows`.
    pub(crate) fn blocks<'w>(&self, windows: Option<&'w Windows<'w, 'k>>) -> KeyBlocks<'w, 'k> {
        let (k, tile) = (self.tile.last_key.kernel(), self.tile);
        let walk = windows.map(|windows| Walk { windows, window: Window::new(k), next_is_partial: k.var(false) });
        let all = KeyBlocks {
            opening_key: tile.last_key,
            first_key: tile.first_key,
            keys: self.params.shape.keys as i32,
            walk,
        };
        KeyBlocks { opening_key: all.walk.as_ref().map_or(tile.last_key, |walk| all.advance(walk)), ..all }
    }

    /// Its windows, which this warp looks up for itself, if the kernel skips blocks.
    pub(crate) fn scan(self) -> Option<Box<Windows<'a, 'k>>> {
        let (k, tile, keys) = (self.tile.last_key.kernel(), self.tile, self.params.shape.keys as i32);
        let visibility = Some(&self.params.visibility).filter(|visibility| visibility.skips())?;
        let (next, is_first) = (k.var(tile.last_key), k.var(true));
        Some(Box::new(move |window| {
            k.while_(
                || (!window.shows_some() & next.get().ge(tile.first_key)).uniform(),
                || {
                    let own = next.get() - Window::rank_of_lane(k) * keys;
                    let exists = own.ge(tile.first_key) & own.lt(self.span.sequence.kv_len);
                    window.gather(exists, visibility.look(&self.region(own.max(tile.first_key))));
                    window.first.set(next.get());
                    next.set(next.get() - WINDOW * keys);
                },
            );
            // Rows that see no key still get one block.
            k.if_((is_first.get() & !window.shows_some()).uniform(), || window.force(tile.first_key));
            is_first.set(false);
        }))
    }
}

impl<'k> KeyBlocks<'_, 'k> {
    /// Takes the one that is met first.
    pub(crate) fn opening(&self) -> KeyBlock<'k> {
        self.take(self.opening_key)
    }

    /// Takes the one at `key`, which is the next, and all that follow.
    pub(crate) fn for_each_from(&self, key: Val<'k, i32>, body: impl FnOnce(KeyBlock<'k>)) {
        let (k, key) = (key.kernel(), key.kernel().var(key));
        k.while_(
            || key.get().ge(self.first_key).uniform(),
            || {
                let block = self.take(key.get());
                body(block);
                key.set(block.next);
            },
        );
    }

    pub(crate) fn for_each(&self, body: impl FnOnce(KeyBlock<'k>)) {
        self.for_each_from(self.opening_key, body);
    }

    fn take(&self, key: Val<'k, i32>) -> KeyBlock<'k> {
        let is_partial = self.walk.as_ref().map(|walk| walk.next_is_partial.get());
        KeyBlock {
            key,
            next: self.walk.as_ref().map_or_else(|| key - self.keys, |walk| self.advance(walk)),
            is_partial,
        }
    }

    /// The key of the next block that is shown, or −1.
    fn advance(&self, Walk { windows, window, next_is_partial }: &Walk<'_, 'k>) -> Val<'k, i32> {
        self.first_key.kernel().if_((!window.shows_some()).uniform(), || windows(window));
        let (exists, (rank, is_partial)) = (window.shows_some(), window.take());
        next_is_partial.set(is_partial);
        exists.select(window.first.get() - rank * self.keys, -1)
    }
}
