//! Every read and write of memory.

use std::ops::Range;

use super::{Exec, LANES, Mask};
use crate::Kind;
use crate::check::clock::Stream;
use crate::check::history::{Access, Effect, Probe, Route};
use crate::check::taint::{Buffer, State};
use crate::memory::{PAGE_BYTES, describe_near, pages_of};
use crate::program::{Address, RANK_SHIFT, Space, window};
use crate::{Allocation, Severity};

/// A byte of some memory, known to be within bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Global(u64),
    /// The block's rank, and the address within it.
    Shared(usize, u32),
    /// The lane, and the address.
    Local(usize, u32),
    Param(u32),
}

impl Place {
    pub(crate) fn offset(self, bytes: usize) -> Self {
        match self {
            Self::Global(address) => Self::Global(address + bytes as u64),
            Self::Shared(block, address) => Self::Shared(block, address + bytes as u32),
            Self::Local(lane, address) => Self::Local(lane, address + bytes as u32),
            Self::Param(address) => Self::Param(address + bytes as u32),
        }
    }
}

/// The space that an address is in, and its number there.
fn resolve(space: Space, address: u64) -> (Space, u64) {
    match (space, window::of(address)) {
        (Space::Generic, window::SHARED) => (Space::Cluster, address - window::SHARED),
        (Space::Generic, window::LOCAL) => (Space::Local, address - window::LOCAL),
        (Space::Generic | Space::Param, window::PARAM) => (Space::Param, address - window::PARAM),
        // A function's parameters lie in its frame.
        (Space::Param, _) => (Space::Local, address),
        (Space::Shared | Space::Cluster, _) => (space, address & 0xffff_ffff),
        (Space::Local, _) => (space, address),
        _ => (Space::Global, address),
    }
}

fn split_rank(address: u64) -> (usize, u32) {
    ((address >> RANK_SHIFT) as usize, address as u32 & ((1 << RANK_SHIFT) - 1))
}

impl Exec<'_, '_> {
    pub(crate) fn addresses(&mut self, address: Address) -> [u64; LANES] {
        self.get_defined(address.base, "an address").bits.map(|base| base.wrapping_add_signed(address.offset))
    }

    /// An access that these lanes make now, as part of `stream`.
    pub(crate) fn access(&self, stream: Stream, lanes: Mask, route: Route, effect: Effect) -> Access {
        let (agent, time) = self.warp.knowledge.stamp(stream);
        Access {
            cluster: self.cluster.index,
            agent,
            time,
            lanes,
            pc: self.pc,
            warp: self.warp.index as u16,
            effect,
            route,
        }
    }

    /// Checks the bounds and alignment of `bytes` bytes that `access` is about to touch.
    #[inline]
    pub(crate) fn locate(
        &mut self,
        access: &Access,
        space: Space,
        address: u64,
        bytes: usize,
        alignment: usize,
    ) -> Option<Place> {
        let (space, address) = resolve(space, address);
        let end = address.saturating_add(bytes as u64);
        let lane = access.lanes.trailing_zeros() as usize;
        let place = match space {
            Space::Shared | Space::Cluster => {
                let (rank, offset) = split_rank(address);
                let block = if space == Space::Shared && rank == 0 { self.warp.block } else { rank };
                let is_reachable =
                    block == self.warp.block || space == Space::Cluster && block < self.cluster.blocks.len();
                (is_reachable && self.is_shared(offset.into(), bytes as u64)).then_some(Place::Shared(block, offset))
            }
            Space::Local => (self.warp.local.get(lane).is_some_and(|local| end <= local.bytes.len() as u64))
                .then_some(Place::Local(lane, address as u32)),
            Space::Param => {
                (end <= self.context.launch.parameters.len() as u64).then_some(Place::Param(address as u32))
            }
            _ => (self.global.find(address / PAGE_BYTES as u64).is_some_and(|page| end <= page.end))
                .then_some(Place::Global(address)),
        };
        if place.is_none() || address & (alignment as u64 - 1) != 0 {
            self.report_bad_address(access, space, address, bytes, place.map(|_| alignment));
        }
        place
    }

    fn is_shared(&self, address: u64, bytes: u64) -> bool {
        let layout = &self.context.entry.shared;
        match address.checked_sub(layout.dynamic_start.into()) {
            Some(offset) => offset + bytes <= self.context.launch.shared_bytes.into(),
            None => layout.variables.iter().any(|variable| variable.holds(address, bytes)),
        }
    }

    /// The access is misaligned if it has an `alignment`, and otherwise out of bounds.
    #[cold]
    fn report_bad_address(
        &mut self,
        access: &Access,
        space: Space,
        address: u64,
        bytes: usize,
        alignment: Option<usize>,
    ) {
        let kind = if alignment.is_some() { Kind::Misaligned } else { Kind::OutOfBounds };
        self.error(kind, |x| {
            let (rank, offset) = split_rank(address);
            let (memory, place) = match space {
                Space::Shared | Space::Cluster if rank >= x.cluster.blocks.len() => {
                    ("shared memory", format!("{address:#x}, which is in no block of the cluster"))
                }
                Space::Shared if rank != 0 && rank != x.warp.block => {
                    ("shared memory", format!("{address:#x}, which is another block's and needs `.shared::cluster`"))
                }
                Space::Shared | Space::Cluster => ("shared memory", x.describe(Place::Shared(x.warp.block, offset))),
                Space::Local => ("local memory", format!("byte {} of its stack", address as i64)),
                Space::Param => ("the parameters", x.describe(Place::Param(address as u32))),
                _ => ("global memory", format!("{address:#x}, {}", x.describe(Place::Global(address)))),
            };
            let action = if access.effect.writes() { "write" } else { "read" };
            let label = format!("{} {action}s {bytes} bytes at {place}", x.actor(access));
            match alignment {
                Some(alignment) => {
                    x.draft(format!("a {action} of {memory} is not aligned to {alignment} bytes"), label)
                }
                None => x.draft(format!("a {action} of {memory} is out of bounds"), label),
            }
        });
    }

    /// A place in words.
    pub(crate) fn describe(&self, place: Place) -> String {
        match place {
            Place::Global(address) => self.context.memory.describe(address),
            Place::Shared(block, address) => {
                let (layout, address) = (&self.context.entry.shared, u64::from(address));
                let (name, bytes) = (layout.dynamic_name.clone(), self.context.launch.shared_bytes.into());
                let dynamic = Allocation { name, address: layout.dynamic_start.into(), bytes };
                let distance = |a: &&Allocation| {
                    a.address.saturating_sub(address) + (address + 1).saturating_sub(a.address + a.bytes)
                };
                let near = layout.variables.iter().chain([&dynamic]).min_by_key(distance).unwrap_or(&dynamic);
                let place = describe_near(&near.name, address as i64 - near.address as i64, near.bytes);
                match block == self.warp.block {
                    true => place,
                    false => format!("{place} in {}", self.context.name_block(self.cluster.index, block)),
                }
            }
            Place::Local(_, address) => format!("byte {address} of its local memory"),
            Place::Param(address) => match self.context.entry.parameters.iter().rfind(|p| p.offset <= address as usize)
            {
                Some(near) => describe_near(&near.name, i64::from(address) - near.offset as i64, near.bytes as u64),
                None => "a parameter that the kernel does not have".into(),
            },
        }
    }

    /// Records an access that moves no data, and reports what it races with.
    pub(crate) fn touch(&mut self, access: &Access, place: Place, bytes: usize) {
        self.record(access, place, bytes, false);
    }

    #[inline]
    fn record(&mut self, access: &Access, place: Place, bytes: usize, changes_nothing: bool) {
        self.cluster.accesses += 1 + bytes as u64 / 64;
        let is_shared = matches!(place, Place::Shared(..));
        let mut probe = Probe {
            access: *access,
            knowledge: &self.warp.knowledge,
            context: self.context,
            active: self.lanes,
            is_shared,
            proxy: access.route.proxy(is_shared),
            changes_nothing,
            worst: None,
            cleared: Access::default(),
        };
        match place {
            Place::Shared(rank, address) => {
                self.cluster.blocks[rank].history.visit(address as usize, bytes, &mut probe);
            }
            Place::Global(address) => {
                for (number, part, _) in pages_of(address, bytes) {
                    let page = self.global.touch(number, part.clone(), access.effect.writes());
                    if let Some(page) = page.filter(|page| page.is_recorded) {
                        page.history.visit(part.start, part.len(), &mut probe);
                    }
                }
            }
            Place::Local(..) | Place::Param(_) => return,
        }
        let worst = probe.worst;
        if let Place::Shared(rank, _) = place
            && (rank != self.warp.block || access.route == Route::Bulk)
        {
            self.add_guest(rank, access);
        }
        if let Some(clash) = worst {
            self.report_hazard(access, &clash, place);
        }
    }

    /// Copies from memory into `part` of `into`.
    #[inline]
    pub(crate) fn read(&mut self, access: &Access, place: Place, into: &mut Buffer, part: Range<usize>) {
        let (at, length) = (part.start, part.len());
        self.record(access, place, length, false);
        match place {
            Place::Shared(block, from) => into.copy_from(at, &self.cluster.blocks[block].shared, from as usize, length),
            Place::Local(lane, from) => into.copy_from(at, &self.warp.local[lane], from as usize, length),
            Place::Param(from) => {
                into.bytes[part.clone()].copy_from_slice(&self.context.launch.parameters[from as usize..][..length]);
                into.states[part.clone()].fill(State::WRITTEN);
            }
            Place::Global(address) => {
                self.cluster.statistics.bytes_read += length as u64;
                for (number, from, to) in pages_of(address, length) {
                    let Some(page) = self.global.find(number).map(|touched| touched.page()) else { continue };
                    into.set(at + to.start, &page.bytes[from.clone()], &page.states[from]);
                }
            }
        }
        if self.is_tracing() {
            self.trace_read(place, into, part.clone());
        }
        if !State::all_written(&into.states[part.clone()]) {
            self.name_origin(access, place, &mut into.states[part]);
        }
    }

    #[cold]
    fn name_origin(&mut self, access: &Access, place: Place, states: &mut [State]) {
        let Some(first) = states.iter().position(|state| *state == State::UNWRITTEN) else { return };
        let origin = self.origin(Kind::Uninitialised, |x| {
            format!("{} reads {}, which was never written", x.actor(access), x.describe(place.offset(first)))
        });
        states.iter_mut().filter(|state| **state == State::UNWRITTEN).for_each(|state| *state = origin);
    }

    /// Copies `part` of `from` to memory.
    #[inline]
    pub(crate) fn write(&mut self, access: &Access, place: Place, from: &Buffer, part: Range<usize>) {
        let (bytes, states) = (&from.bytes[part.clone()], &from.states[part.clone()]);
        if self.is_tracing() {
            self.trace_write(access, place, from, part.clone());
        }
        // CuTe lets every lane of a warp issue the same bulk store.
        let may_repeat =
            access.effect == Effect::Write && (access.route != Route::Bulk || matches!(place, Place::Global(_)));
        match place {
            Place::Shared(block, to) => {
                let shared = &mut self.cluster.blocks[block].shared;
                let is_same = may_repeat && shared.bytes[to as usize..][..bytes.len()] == *bytes;
                shared.set(to as usize, bytes, states);
                self.cluster.progress += u64::from(!is_same);
                self.record(access, place, bytes.len(), is_same);
            }
            Place::Local(lane, to) => self.warp.local[lane].set(to as usize, bytes, states),
            Place::Param(_) => self.report_read_only(access, place),
            Place::Global(address) => {
                let is_clean = State::all_written(states);
                if let Some(state) =
                    (!is_clean).then(|| from.taint(part.start, part.len())).flatten().filter(|s| s.is_derived())
                {
                    self.report_taint(state, access.lanes, "a result");
                }
                let mut is_same = may_repeat;
                for (number, to, piece) in pages_of(address, bytes.len()) {
                    let Some(page) = self.global.find(number).filter(|page| !page.is_constant) else {
                        return self.report_read_only(access, place);
                    };
                    let page = page.page_mut();
                    is_same &= page.bytes[to.clone()] == bytes[piece.clone()];
                    page.bytes[to.clone()].copy_from_slice(&bytes[piece.clone()]);
                    // Origins mean nothing outside this cluster, and what was reported need not be again.
                    for (to, from) in page.states[to].iter_mut().zip(&states[piece]) {
                        *to = if *from == State::WRITTEN || from.is_derived() {
                            State::WRITTEN
                        } else {
                            State::UNWRITTEN
                        };
                    }
                }
                self.cluster.statistics.bytes_written += bytes.len() as u64;
                self.record(access, place, bytes.len(), is_same);
            }
        }
    }

    #[cold]
    fn report_read_only(&mut self, access: &Access, place: Place) {
        self.report(Kind::InvalidCall, Severity::Error, self.pc, |x| {
            x.draft(
                "a kernel writes to memory that is read-only",
                format!("{} writes {}", x.actor(access), x.describe(place)),
            )
        });
    }
}
