//! Sums in global memory to which many warps add.

use super::{Accumulator, WARP_ROWS};
use crate::Val;
use crate::instruction::{Global, Shared, WARP_THREADS, WARPGROUP_WARPS};

/// How a warp's accumulator lies in an array of f32 to which it is added.
///
/// That is as the registers do: for every 8 columns, each lane's four elements in turn. So an access covers whole lines,
/// and meets no bank twice. [`Accumulator::read_raw`] reads that back.
pub struct Adder;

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
        self.counter.signal_for_warp();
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

    /// Adds it to an array that lies as an [`Adder`] says. It needs Hopper or later.
    #[track_caller]
    pub fn add_raw_atomically(&self, to: Val<'k, Global>) {
        for (address, quad) in by_quad(to).zip(self.registers().chunks(4)) {
            address.add_vector_atomically_if(to.kernel().value(true), quad);
        }
    }

    /// Writes it to such an array.
    #[track_caller]
    pub fn store_raw(&self, to: Val<'k, Global>) {
        for (address, &quad) in by_quad(to).zip(self.registers().as_chunks::<4>().0) {
            address.store_vector(quad);
        }
    }

    /// The byte at which a `warp`'s rows of each part start, where a warpgroup's `parts` lie end to end as such arrays.
    pub fn end_to_end<'a>(parts: &'a [Self], warp: Val<'k, i32>) -> impl Iterator<Item = (&'a Self, Val<'k, i32>)> {
        parts.iter().scan(0, move |start, part| {
            let bytes = Adder::bytes(part.columns()) as i32;
            Some((part, warp * bytes + std::mem::replace(start, *start + WARPGROUP_WARPS as i32 * bytes)))
        })
    }

    /// Writes it to such an array in shared memory.
    #[track_caller]
    pub(crate) fn stage_raw(&self, to: Val<'k, Shared>) {
        let own = to.offset(to.kernel().lane() * 16);
        for (index, &quad) in (0..).zip(self.registers().as_chunks::<4>().0) {
            own.offset(index * 16 * WARP_THREADS as i32).store_vector(quad);
        }
    }

    /// Adds the values of such an array to its own.
    #[track_caller]
    pub fn add_raw(&mut self, from: Val<'k, Global>) {
        let mut values = by_quad(from).flat_map(|address| address.load_vector::<f32, 4>());
        self.update(|_, own| own + values.next().expect("they have no end"));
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

impl Adder {
    /// The size of a warp's accumulator of `columns`.
    pub const fn bytes(columns: u32) -> u32 {
        WARP_ROWS * columns * size_of::<f32>() as u32
    }
}
