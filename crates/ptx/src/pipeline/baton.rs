//! Tensor memory that passes between the warp that issues products and the teams of warps that read and write it.

use crate::instruction::{Mbarrier, Shared};
use crate::{Kernel, Val, Var};

/// The right to use some tensor memory. It owns the barriers and the fences that order each holder after the last.
#[derive(Clone, Copy)]
pub struct Baton<'k> {
    /// A barrier for each team to wait at.
    outward: Val<'k, Shared>,
    /// One for the issuer to wait at, or one for each team if they do not share.
    homeward: Val<'k, Shared>,
    teams: u32,
    is_shared: bool,
}

impl<'k> Baton<'k> {
    /// One that `teams` of `warps` share. The issuer has it first, and it returns there after every team.
    ///
    /// [`Kernel::publish_barriers`] must come before the first use.
    #[track_caller]
    pub fn shared(k: &'k Kernel, teams: u32, warps: u32) -> Self {
        Self { outward: barriers(k, teams, 1), homeward: barriers(k, 1, warps), teams, is_shared: true }
    }

    /// Like [`shared`](Self::shared), but each team has one of its own, and has it first.
    #[track_caller]
    pub fn for_each(k: &'k Kernel, teams: u32, warps: u32) -> Self {
        Self { outward: barriers(k, teams, 1), homeward: barriers(k, teams, warps), teams, is_shared: false }
    }

    /// The end of the one whole warp that issues products.
    #[track_caller]
    pub fn issuer(self) -> Issuer<'k> {
        let mut inboxes = Vec::new();
        for team in 0..if self.is_shared { 1 } else { self.teams } {
            inboxes.push(Inbox::new(nth(self.homeward, self.homeward.kernel().value(team as i32)), self.is_shared));
        }
        Issuer { baton: self, inboxes }
    }

    /// The end of a warp of `team`.
    #[track_caller]
    pub fn member(self, team: Val<'k, i32>) -> Member<'k> {
        let home = if self.is_shared { Mbarrier(self.homeward) } else { nth(self.homeward, team) };
        Member { inbox: Inbox::new(nth(self.outward, team), !self.is_shared), home }
    }
}

/// The issuing warp's end of a [`Baton`].
pub struct Issuer<'k> {
    baton: Baton<'k>,
    inboxes: Vec<Inbox<'k>>,
}

impl Issuer<'_> {
    /// Waits for the baton, lets `multiply` start products, and has it pass to `team` when those are done.
    #[track_caller]
    pub fn hold(&self, team: u32, multiply: impl FnOnce()) {
        let k = self.baton.outward.kernel();
        self.inboxes[if self.baton.is_shared { 0 } else { team as usize }].take();
        multiply();
        nth(self.baton.outward, k.value(team as i32)).arrive_after_products_if(k.elect());
    }

    /// Waits until no team has it, and keeps it.
    #[track_caller]
    pub fn recall(self) {
        for inbox in &self.inboxes {
            inbox.take();
        }
    }
}

/// A team member's end of a [`Baton`].
pub struct Member<'k> {
    inbox: Inbox<'k>,
    home: Mbarrier<'k>,
}

impl Member<'_> {
    /// Waits for the baton, and lets `access` read and write. It goes back when all the team's warps have done so.
    #[track_caller]
    pub fn hold<T>(&self, access: impl FnOnce() -> T) -> T {
        let k = self.home.0.kernel();
        self.inbox.take();
        let result = access();
        k.fence_before_arrival();
        k.sync_warp();
        self.home.arrive_if(k.elect());
        result
    }
}

/// Where one warp waits for the baton.
struct Inbox<'k> {
    barrier: Mbarrier<'k>,
    parity: Var<'k, i32>,
}

impl<'k> Inbox<'k> {
    #[track_caller]
    fn new(barrier: Mbarrier<'k>, has_it_first: bool) -> Self {
        Self { barrier, parity: barrier.0.kernel().var(i32::from(has_it_first)) }
    }

    #[track_caller]
    fn take(&self) {
        self.barrier.wait(self.parity.get());
        self.parity.set(self.parity.get() ^ 1);
        self.barrier.0.kernel().fence_after_wait();
    }
}

#[track_caller]
fn barriers(k: &Kernel, count: u32, arrivals: u32) -> Val<'_, Shared> {
    let first = k.shared(count * Mbarrier::BYTES, Mbarrier::BYTES);
    k.if_(k.thread().eq(0), || (0..count).for_each(|index| nth(first, k.value(index as i32)).init(arrivals)));
    first
}

#[track_caller]
fn nth<'k>(first: Val<'k, Shared>, index: Val<'k, i32>) -> Mbarrier<'k> {
    Mbarrier(first.offset(index * Mbarrier::BYTES as i32))
}
