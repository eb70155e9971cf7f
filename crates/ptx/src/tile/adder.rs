//! Sums in global memory to which many warps add: through TMA, or else by atomics.

use super::{Accumulator, WARP_ROWS};
use crate::instruction::{Global, Shared, WARP_THREADS};
use crate::{Kernel, Val};

/// One warp's room in shared memory, through which it adds accumulators to arrays of f32.
///
/// They lie as the registers do: for every 8 columns, each lane's four elements in turn. So no bank is met twice, and
/// one copy moves the whole. [`Accumulator::read_raw`] reads that back.
#[derive(Clone, Copy)]
pub struct Adder<'k> {
    start: Val<'k, Shared>,
    bytes: u32,
}

/// A place in the queue of the warps that add to one array.
#[derive(Clone, Copy)]
pub struct Ticket<'k> {
    /// Counts the warps that are done.
    pub counter: Val<'k, Global>,
    /// How many go first.
    pub ahead: Val<'k, i32>,
}

impl<'k> Ticket<'k> {
    /// Runs `body`, in which the whole warp adds by atomics, when its turn has come.
    #[track_caller]
    pub fn in_turn(self, body: impl FnOnce()) {
        let k = self.ahead.kernel();
        k.one_lane(|| self.counter.wait_for_signals(self.ahead));
        k.sync_warp();
        body();
        k.sync_warp();
        k.one_lane(|| self.counter.signal());
    }
}

impl<'k> Accumulator<'k> {
    /// Adds it to the array at `to`, which has each register of all lanes in turn, so that an atomic covers one line.
    #[track_caller]
    pub fn add_atomically(&self, to: Val<'k, Global>) {
        for (address, register) in by_register(to).zip(self.registers()) {
            address.add_atomically(register);
        }
    }

    /// Writes it to an array that lies as an [`Adder`]'s does.
    #[track_caller]
    pub fn store_raw(&self, to: Val<'k, Global>) {
        for (address, &quad) in by_quad(to).zip(self.registers().as_chunks::<4>().0) {
            address.store_vector(quad);
        }
    }

    /// Takes the values of such an array.
    #[track_caller]
    pub fn load_raw(&mut self, from: Val<'k, Global>) {
        let mut values = by_quad(from).flat_map(|address| address.load_vector::<f32, 4>());
        self.update(|_, _| values.next().expect("they have no end"));
    }

    /// Reads back what [`add_atomically`](Self::add_atomically) has summed.
    #[track_caller]
    pub fn read_added(from: Val<'k, Global>, columns: u32) -> Self {
        let mut acc = Self::zeros(from.kernel(), columns);
        let mut addresses = by_register(from);
        acc.update(|_, _| addresses.next().expect("they have no end").load());
        acc
    }
}

fn by_quad(array: Val<'_, Global>) -> impl Iterator<Item = Val<'_, Global>> {
    let own = array.offset((array.kernel().lane() * 16).widen());
    (0..).map(move |quad| own.offset(quad * 16 * i64::from(WARP_THREADS)))
}

fn by_register(array: Val<'_, Global>) -> impl Iterator<Item = Val<'_, Global>> {
    let own = array.offset((array.kernel().lane() * 4).widen());
    (0..).map(move |register| own.offset(register * 4 * i64::from(WARP_THREADS)))
}

impl<'k> Adder<'k> {
    /// The size of a warp's accumulator of `columns`.
    pub const fn bytes(columns: u32) -> u32 {
        WARP_ROWS * columns * size_of::<f32>() as u32
    }

    /// Reserves room for `columns` for each of `warps`, and returns the first's.
    #[track_caller]
    pub fn reserve(kernel: &'k Kernel, columns: u32, warps: u32) -> Self {
        Self { start: kernel.shared(warps * Self::bytes(columns), 128), bytes: Self::bytes(columns) }
    }

    /// That of `warp`, among those reserved together.
    #[track_caller]
    pub fn nth(self, warp: Val<'k, i32>) -> Self {
        Self { start: self.start.offset(warp * self.bytes as i32), ..self }
    }

    /// Starts to add `parts`, end to end, to the array at `to`. With a ticket it waits for its turn, and for the end.
    ///
    /// Call [`drain`](Self::drain) before the CTA ends.
    #[track_caller]
    pub fn add(self, parts: &[Accumulator<'k>], to: Val<'k, Global>, ticket: Option<Ticket<'k>>) {
        let k = self.start.kernel();
        let registers: Vec<_> = parts.iter().flat_map(Accumulator::registers).collect();
        assert_eq!(registers.len() as u32 * 4 * WARP_THREADS, self.bytes, "the parts must fill the room");
        self.drain();
        let own = self.start.offset(k.lane() * 16);
        for (index, quad) in registers.chunks(4).enumerate() {
            own.offset(index as i32 * 16 * WARP_THREADS as i32).store_vector([quad[0], quad[1], quad[2], quad[3]]);
        }
        k.fence_async_proxy();
        k.sync_warp();
        k.one_lane(|| {
            if let Some(ticket) = ticket {
                ticket.counter.wait_for_signals(ticket.ahead);
                k.fence_global_proxies();
            }
            to.add_bulk(self.bytes, self.start);
            k.commit_stores();
            if let Some(ticket) = ticket {
                k.wait_for_stores();
                k.fence_global_proxies();
                ticket.counter.signal();
            }
        });
    }

    /// Waits until the last [`add`](Self::add) is done with the room.
    #[track_caller]
    pub fn drain(self) {
        let k = self.start.kernel();
        k.wait_until_stores_have_read();
        k.sync_warp();
    }
}
