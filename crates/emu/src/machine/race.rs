//! Puts hazards between accesses into words.

use super::{Exec, Place};
use crate::check::clock::Stream;
use crate::check::excuse::Excuse;
use crate::check::history::{Access, Clash, Effect, Hazard, Route};
use crate::check::knowledge::Order;
use crate::finding::Description;
use crate::program::Pc;
use crate::{Arch, Kind, Severity};

impl Exec<'_, '_> {
    /// Who makes an access, in words.
    pub(crate) fn actor(&self, access: &Access) -> String {
        let lanes =
            if access.route == Route::Product { access.lanes } else { access.lanes & access.lanes.wrapping_neg() };
        let who = self.context.name_threads(access.cluster, access.warp.into(), lanes);
        match access.route {
            Route::Thread | Route::Exchange | Route::Matrix | Route::Barrier => who,
            Route::Copy => format!("a copy issued by {who}"),
            Route::Bulk | Route::TensorMap => format!("a bulk copy issued by {who}"),
            Route::Product => format!("a product issued by {who}"),
        }
    }

    #[cold]
    pub(crate) fn report_hazard(&mut self, access: &Access, clash: &Clash, place: Place) {
        let Clash { hazard, ref earlier, excuse } = *clash;
        let severity = if excuse.is_some() { Severity::Warning } else { Severity::Error };
        // What would mend a race within a warp is not enough if the same instructions race between warps too.
        let is_within_warp = (access.cluster, access.warp) == (earlier.cluster, earlier.warp);
        let describe = |x: &Self| {
            let memory = if matches!(place, Place::Shared(..)) { "shared memory" } else { "global memory" };
            let (later_use, earlier_use) = (noun(access), noun(earlier));
            let message = match hazard {
                Hazard::Race => format!("{later_use} races with {earlier_use} in {memory}"),
                Hazard::Unfenced => {
                    format!("{later_use} follows {earlier_use} in {memory} with no proxy fence between")
                }
                Hazard::Overtakes => {
                    format!("{later_use} can overtake {earlier_use} of {memory}, with no proxy fence between")
                }
                Hazard::OnlyExecuted => {
                    format!("{later_use} follows {earlier_use} in {memory}, but no fence or barrier orders them")
                }
            };
            let description =
                x.description(message, format!("{} {} {}", x.actor(access), verb(access), x.describe(place)));
            let why = excuse.filter(|&excuse| excuse != Excuse::Dropped).map(Excuse::note);
            why.into_iter()
                .fold(description, Description::note)
                .site(earlier.pc, format!("{} {} it", x.actor(earlier), verb(earlier)))
                .help(x.remedy(hazard, access, earlier))
                .provisional(is_within_warp && earlier.route.is_synchronous() && access.route.is_synchronous())
        };
        // One missing fence is one fault, however many instructions wrote before it.
        let other = if hazard == Hazard::Unfenced { Pc::MIN } else { earlier.pc };
        let key = self.key(Kind::Race, severity, [self.pc, other]);
        if excuse == Some(Excuse::Dropped) {
            let read = if access.effect.writes() { earlier } else { access };
            if !self.cluster.doubts.count(key, read) {
                let description = describe(self);
                self.cluster.doubts.add(key, read, description);
            }
            return;
        }
        if !is_within_warp && self.cluster.log.is_provisional(key) {
            self.cluster.log.reword(key, describe(self));
        }
        self.report(Kind::Race, severity, other, describe);
    }

    fn cta_of(&self, access: &Access) -> (u64, usize) {
        (access.cluster, usize::from(access.warp) / self.context.cta_warps())
    }

    fn remedy(&self, hazard: Hazard, access: &Access, earlier: &Access) -> &'static str {
        let is_peek = |[read, write]: &[&Access; 2]| {
            (read.route, read.effect, write.effect) == (Route::Thread, Effect::Read, Effect::StrongWrite)
                && write.route.is_synchronous()
        };
        match (hazard, earlier.route) {
            (Hazard::Unfenced, _) if access.route == Route::TensorMap => {
                "acquire the map with `fence.proxy.tensormap::generic.acquire` before it is used"
            }
            (Hazard::Unfenced, _) => "put `fence.proxy.async` after the write, before the barrier that follows it",
            (Hazard::Overtakes, _) => {
                "put `fence.proxy.async` after the read, before the arrival or barrier that follows it"
            }
            _ if [[access, earlier], [earlier, access]].iter().any(is_peek) => {
                "order the load and the atomic with a barrier or another launch; if any recent value will do, make the load volatile"
            }
            _ if earlier.cluster != access.cluster => {
                "blocks are ordered only by an atomic or flag with a fence on each side; or use atomics, or two launches"
            }
            (_, Route::Copy) => "wait for the copy first; if another thread issued it, a barrier must follow that wait",
            (_, Route::Bulk) => "wait for the copy first, on its mbarrier's phase or with `cp.async.bulk.wait_group`",
            (_, Route::Product) if self.context.arch == Arch::Sm100a => {
                "release a tensor core's operands with `tcgen05.commit`, and wait for that phase before overwriting them"
            }
            (_, Route::Product) => "wait for the product before its operands are released or overwritten",
            _ if matches!(access.route, Route::Copy | Route::Bulk)
                && access.effect.writes()
                && !earlier.effect.writes() =>
            {
                "if the read wants this copy's data, wait for the copy first; if it wants what was there, put a barrier between"
            }
            _ if self.cta_of(earlier) != self.cta_of(access) => {
                "order the two blocks with `barrier.cluster` or an mbarrier"
            }
            _ if earlier.warp == access.warp => "put `__syncwarp()` (`bar.warp.sync`) between the two",
            _ => "put a barrier between the two, such as `__syncthreads()` (`bar.sync`)",
        }
    }

    /// Notes a use of a CTA's shared memory that must be over before that CTA ends.
    pub(super) fn add_guest(&mut self, rank: usize, access: &Access) {
        let cta = &mut self.cluster.ctas[rank];
        if cta.has_ended() {
            return self.report_outlived(rank, access, false);
        }
        match cta.guests.iter_mut().rfind(|guest| (guest.agent, guest.lanes) == (access.agent, access.lanes)) {
            Some(guest) => *guest = *access,
            None => cta.guests.push(*access),
        }
    }

    /// Reports the uses that this CTA, which has just ended, did not wait for.
    pub(super) fn check_guests(&mut self) {
        for guest in std::mem::take(&mut self.cta().guests) {
            let exited = &self.cluster.ctas[self.warp.cta].exited;
            if matches!(exited.order(self.cluster.index, &guest, guest.lanes), Order::Concurrent(_)) {
                self.report_outlived(self.warp.cta, &guest, true);
            }
        }
    }

    fn report_outlived(&mut self, rank: usize, guest: &Access, is_ending: bool) {
        let end = std::mem::replace(&mut self.pc, guest.pc);
        // An H100 keeps the memory until its stores have read it, and stock kernels count on that. NVIDIA promises nothing.
        let is_store = guest.agent.belongs_to(Stream::BulkRead, self.context.cluster_warps());
        self.report(Kind::Race, if is_store { Severity::Warning } else { Severity::Error }, guest.pc, |x| {
            let cta = x.context.name_cta(x.cluster.index, rank);
            let user = if guest.route.is_synchronous() { "another block" } else { noun(guest) };
            let message = format!("{cta} can end while {user} still uses its shared memory");
            let description =
                x.description(message, format!("{} {} it", x.actor(guest), verb(guest))).help(match guest.route {
                    Route::Bulk if !guest.effect.writes() => {
                        "wait for the copy before the block ends; for a store, `cp.async.bulk.commit_group` and then \
                         `cp.async.bulk.wait_group.read 0`"
                    }
                    Route::Bulk => "wait for the copy before the block ends",
                    _ => "end the kernel with `barrier.cluster.arrive` and `barrier.cluster.wait`",
                });
            if is_ending { description.site(end, "its last thread ends here") } else { description }
        });
        self.pc = end;
    }
}

fn noun(access: &Access) -> &'static str {
    match (access.route, access.effect.writes()) {
        (Route::Exchange, _) => "an atomic exchange",
        (Route::Thread, true) if access.effect == Effect::StrongWrite => "an atomic or volatile write",
        (Route::Thread | Route::Matrix, false) => "a read",
        (Route::Thread | Route::Matrix, true) => "a write",
        (Route::Barrier, false) => "a use of an mbarrier",
        (Route::Barrier, true) => "an mbarrier's initialisation or invalidation",
        (Route::Copy, false) => "an asynchronous copy's read",
        (Route::Copy, true) => "an asynchronous copy's write",
        (Route::Bulk, false) => "a bulk copy's read",
        (Route::Bulk, true) => "a bulk copy's write",
        (Route::Product, false) => "a tensor core's read",
        (Route::Product, true) => "a tensor core's write",
        (Route::TensorMap, _) => "a use of a tensor map",
    }
}

fn verb(access: &Access) -> &'static str {
    match (access.route, access.effect.writes()) {
        (Route::Barrier, false) => "uses",
        (_, false) => "reads",
        (_, true) => "writes",
    }
}
