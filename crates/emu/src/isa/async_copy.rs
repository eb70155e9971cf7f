//! `cp.async`, bulk copies of plain bytes, and `st.async`.

use super::atomic::Reduction;
use super::load_store::{ignore_cache_hints, ignore_cache_policy, lay_out, vector_length};
use super::phase::{self, Handle};
use super::{mbarrier, run, run_through, tensor_copy};
use crate::Kind;
use crate::check::clock::Stream;
use crate::check::history::{Access, Effect, Route};
use crate::check::taint::Buffer;
use crate::machine::{Exec, Interrupt, Mask, Place, Step, lanes_of};
use crate::profile::Cache;
use crate::program::{Address, Decoder, RANK_SHIFT, Run, Source, Space};
use crate::syntax::{Parsed, Type};

/// What the addresses and sizes of bulk copies are multiples of.
pub(super) const PIECE: usize = 16;

pub(super) fn decode(d: &mut Decoder) -> Parsed<Run> {
    let reduces = d.take("reduce");
    if !d.take("async") {
        return Err(d.unsupported());
    } else if d.take("mbarrier") {
        return mbarrier::arrive_after_copies(d);
    }
    let is_bulk = d.take("bulk");
    d.require(if is_bulk { 90 } else { 80 })?;
    ignore_cache_hints(d);
    let mut streams: &[Stream] = if is_bulk { &[Stream::BulkRead, Stream::BulkWrite] } else { &[Stream::Copy] };
    if let Some(action) = d.one_of(&["commit_group", "wait_group", "wait_all"]) {
        if is_bulk && d.take("read") {
            streams = &[Stream::BulkRead];
        }
        let (commits, waits) = (action != "wait_group", action != "commit_group");
        let pending = if commits { 0 } else { d.immediate()? as usize };
        return run_through(move |x| {
            for &stream in streams {
                if commits {
                    x.warp.knowledge.commit(stream, x.lanes);
                }
                if waits {
                    x.warp.knowledge.await_groups(stream, x.lanes, pending);
                }
            }
        });
    }
    let reduction = reduces.then(|| d.take_with(Reduction::named).ok_or_else(|| d.unsupported())).transpose()?;
    match is_bulk {
        true if d.take("tensor") => tensor_copy::decode(d, reduction),
        true => bulk(d, reduction),
        false => small(d),
    }
}

fn small(d: &mut Decoder) -> Parsed<Run> {
    let cache = if d.one_of(&["ca", "cg"]) == Some("cg") { Cache::Bypassed } else { Cache::Used };
    let spaces = [d.space(), d.space()];
    let (to, from, bytes) = (d.address(spaces[0])?, d.address(spaces[1])?, d.immediate()? as usize);
    if ![4, 8, 16].contains(&bytes) {
        return Err(d.invalid("copies 4, 8 or 16 bytes"));
    }
    let is_flag = d.next_is_predicate();
    let has_limit = d.operands_left() > usize::from(d.mnemonic().contains("cache_hint"));
    let limit = if has_limit {
        d.source(if is_flag { Type::Pred } else { Type::U32 })?
    } else {
        Source::Constant(bytes as u64)
    };
    ignore_cache_policy(d)?;
    run(move |x| {
        let limits = x.get_defined(limit, "the size of a copy").bits;
        let lengths = limits.map(|limit| if is_flag { bytes * usize::from(limit == 0) } else { limit as usize });
        let (targets, sources) = (x.addresses(to), x.addresses(from));
        let (mut data, mut readers) = (Buffer::zeroed(crate::machine::LANES * bytes), 0);
        for lane in x.each_lane() {
            let (length, at) = (lengths[lane], lane * bytes);
            if length > bytes {
                return Err(x.stop(Kind::InvalidCall, format!("a copy of {bytes} bytes is to read {length}")));
            }
            let read = x.access(Stream::Copy, 1 << lane, Route::Copy, Effect::Read);
            if let Some(place) =
                (length > 0).then(|| x.locate(&read, from.space, sources[lane], length, bytes)).flatten()
            {
                x.read(&read, place, &mut data, at..at + length);
                readers |= 1 << lane;
            }
            let write = Access { effect: Effect::Write, ..read };
            if let Some(place) = x.locate(&write, to.space, targets[lane], bytes, bytes) {
                x.write(&write, place, &data, at..at + bytes);
            }
        }
        x.count_copy(cache, readers, [(from.space, &sources), (to.space, &targets)], bytes);
        Ok(())
    })
}

/// The operands of a copy that ends by signalling an mbarrier, in one CTA or in several.
#[derive(Clone, Copy)]
pub(super) struct Signal {
    pub barrier: Address,
    pub ctas: Option<Source>,
    /// `.cta_group::2`: the mbarrier may be in the peer of the CTA that is written to.
    pub is_paired: bool,
}

impl Signal {
    /// Takes the modifiers of a copy's completion, and says whether it has an mbarrier and whether it multicasts.
    pub(super) fn modifiers(d: &mut Decoder) -> Parsed<Option<bool>> {
        d.ignore(&["cta_group::1"]);
        match d.one_of(&["mbarrier::complete_tx::bytes", "bulk_group"]).ok_or_else(|| d.unsupported())? {
            "bulk_group" => Ok(None),
            _ => Ok(Some(d.take("multicast::cluster"))),
        }
    }

    pub(super) fn decode(d: &mut Decoder, space: Space, multicasts: bool) -> Parsed<Self> {
        let (barrier, ctas) = (d.address(space)?, multicasts.then(|| d.source(Type::B16)).transpose()?);
        Ok(Self { barrier, ctas, is_paired: false })
    }

    /// For each CTA that a lane's copy goes to, what `address` becomes there, and its mbarrier.
    pub(super) fn targets(self, x: &mut Exec, lane: usize, address: u64) -> Step<Vec<(u64, Handle)>> {
        let (space, barrier) = (self.barrier.space, x.addresses(self.barrier)[lane]);
        let Some(ctas) = self.ctas else { return Ok(vec![(address, phase::find(x, 1 << lane, space, barrier)?)]) };
        let (ctas, size) = (x.get_defined(ctas, "a mask of blocks").bits[lane] as Mask, x.context.cluster_ctas());
        if ctas == 0 || ctas >> size != 0 {
            return Err(
                x.stop(Kind::InvalidCall, format!("a copy's mask is {ctas:#b}, but its cluster has {size} blocks"))
            );
        }
        if !self.is_paired {
            return Self::in_ctas(x, lane, ctas, address, barrier);
        }
        // In each pair the signal goes to the even CTA or to the odd one, like the CTA whose mbarrier is named.
        let parity = (barrier >> RANK_SHIFT) as usize % 2;
        let target =
            |rank| Ok((in_cta(address, rank), phase::find(x, 1 << lane, space, in_cta(barrier, rank & !1 | parity))?));
        lanes_of(ctas).map(target).collect()
    }

    /// Checks that the copy may signal `barrier` when it writes to `place`.
    pub(super) fn check_reach(self, x: &mut Exec, place: Place, barrier: Handle) -> Step {
        match place {
            _ if !self.is_paired => check_same_cta(x, place, barrier),
            Place::Shared(cta, _) if cta / 2 == barrier.cta / 2 => Ok(()),
            _ => Err(x.stop(Kind::InvalidCall, "a copy's mbarrier must be in the pair of blocks that it writes to")),
        }
    }

    /// The same for these `ctas`, given the addresses in any one of them.
    pub(super) fn in_ctas(
        x: &mut Exec,
        lane: usize,
        ctas: Mask,
        address: u64,
        barrier: u64,
    ) -> Step<Vec<(u64, Handle)>> {
        let target =
            |rank| Ok((in_cta(address, rank), phase::find(x, 1 << lane, Space::Cluster, in_cta(barrier, rank))?));
        lanes_of(ctas).map(target).collect()
    }
}

/// The shared address of the same byte in the CTA of that rank.
fn in_cta(address: u64, rank: usize) -> u64 {
    address & ((1 << RANK_SHIFT) - 1) | (rank as u64) << RANK_SHIFT
}

/// Checks that a copy signals an mbarrier of the CTA that it writes to.
pub(super) fn check_same_cta(x: &mut Exec, place: Place, barrier: Handle) -> Step {
    match place {
        Place::Shared(cta, _) if cta == barrier.cta => Ok(()),
        _ => Err(
            x.stop(Kind::InvalidCall, "a copy's mbarrier must be in the shared memory of the block that it writes to")
        ),
    }
}

/// Writes `data`, or combines it with what is there.
pub(super) fn deposit(x: &mut Exec, access: &Access, place: Place, data: Buffer, reduction: Option<(Reduction, Type)>) {
    let Some((reduction, ty)) = reduction else { return x.write(access, place, &data, 0..data.bytes.len()) };
    if matches!(place, Place::Global(_)) {
        x.global.demand_order();
    }
    reduction.update(x, &Access { effect: Effect::StrongWrite, ..*access }, place, ty, data);
}

fn bulk(d: &mut Decoder, reduction: Option<Reduction>) -> Parsed<Run> {
    if d.take("prefetch") {
        let (_, space) = (d.take("L2"), d.space());
        let _ = (d.address(space)?, d.source(Type::U32)?, ignore_cache_policy(d)?);
        return run_through(|_| {});
    }
    d.ignore(&["noftz"]);
    let (spaces, multicasts) = ([d.space(), d.space()], Signal::modifiers(d)?);
    let reduction = reduction.map(|reduction| d.ty().map(|ty| (reduction, ty))).transpose()?;
    let (to, from, bytes) = (d.address(spaces[0])?, d.address(spaces[1])?, d.source(Type::U32)?);
    let signal = multicasts.map(|multicasts| Signal::decode(d, spaces[0], multicasts)).transpose()?;
    ignore_cache_policy(d)?;
    run(move |x| {
        x.narrow(1 << x.first_lane());
        let (lane, lanes) = (x.first_lane(), x.lanes);
        let (target, source) = (x.addresses(to)[lane], x.addresses(from)[lane]);
        let bytes = x.get_defined(bytes, "the size of a copy").bits[lane] as usize;
        if !bytes.is_multiple_of(PIECE) || bytes > x.context.arch.max_shared_bytes() as usize {
            let message =
                format!("a bulk copy has {bytes} bytes, but needs a multiple of 16 that fits in shared memory");
            return Err(x.stop(if bytes.is_multiple_of(PIECE) { Kind::OutOfBounds } else { Kind::Misaligned }, message));
        }
        let fetch = |x: &mut Exec, read: Access| {
            let mut data = Buffer::zeroed(bytes);
            if let Some(place) = x.locate(&read, from.space, source, bytes, PIECE) {
                x.read(&read, place, &mut data, 0..bytes);
            }
            data
        };
        let Some(signal) = signal else {
            let data = fetch(x, x.access(Stream::BulkRead, lanes, Route::Bulk, Effect::Read));
            let write = x.access(Stream::BulkWrite, lanes, Route::Bulk, Effect::Write);
            x.locate(&write, to.space, target, bytes, PIECE)
                .into_iter()
                .for_each(|place| deposit(x, &write, place, data.clone(), reduction));
            return Ok(());
        };
        let targets = signal.targets(x, lane, target)?;
        let data = fetch(x, targets[0].1.signalling(x, lanes, Route::Bulk, Effect::Read));
        for (target, barrier) in targets {
            let write = barrier.signalling(x, lanes, Route::Bulk, Effect::Write);
            if let Some(place) = x.locate(&write, to.space, target, bytes, PIECE) {
                check_same_cta(x, place, barrier)?;
                deposit(x, &write, place, data.clone(), reduction);
            }
            barrier.deliver(x, bytes as u64);
        }
        Ok(())
    })
}

/// `st.async` and `red.async`, once `.async` has been taken.
pub(super) fn from_registers(d: &mut Decoder) -> Parsed<Run> {
    d.require(90)?;
    d.ignore(&["weak", "relaxed", "cluster"]);
    let Some(false) = Signal::modifiers(d)? else { return Err(d.unsupported()) };
    let (space, count, ty) = (d.space(), vector_length(d), d.ty()?);
    let reduction =
        (d.opcode() == "red").then(|| d.take_with(Reduction::named)).flatten().map(|reduction| (reduction, ty));
    let (to, sources, signal) = (d.address(space)?, d.sources(ty, count)?, Signal::decode(d, space, false)?);
    let bytes = count * ty.bytes();
    run(move |x| {
        x.narrow(1 << x.first_lane());
        let (lane, data) = (x.first_lane(), lay_out(x, &sources, ty.bytes()));
        let target = x.addresses(to)[lane];
        for (target, barrier) in signal.targets(x, lane, target)? {
            let write = barrier.signalling(x, x.lanes, Route::Copy, Effect::Write);
            let place = x.locate(&write, to.space, target, bytes, bytes).ok_or(Interrupt::Stop)?;
            check_same_cta(x, place, barrier)?;
            deposit(x, &write, place, data.part(lane * bytes, bytes), reduction);
            barrier.deliver(x, bytes as u64);
        }
        Ok(())
    })
}
