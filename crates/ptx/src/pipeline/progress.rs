//! A count of steps, by which one warp keeps another from running too far ahead.

use crate::instruction::Shared;
use crate::kernel::emit;
use crate::{Kernel, Val};

/// How long a waiting warp sleeps between looks, so that it takes few turns from the others.
const SLEEP_NANOSECONDS: u32 = 200;

/// It orders no memory accesses.
#[derive(Clone, Copy)]
pub struct Progress<'k>(Val<'k, Shared>);

impl<'k> Progress<'k> {
    /// It starts at zero. [`Kernel::publish_barriers`] must come before the first use.
    #[track_caller]
    pub fn new(k: &'k Kernel) -> Self {
        let count = k.shared(4, 4);
        k.if_(k.thread().eq(0), || count.store(k.value(0)));
        Self(count)
    }

    /// Counts a step of this whole warp's.
    #[track_caller]
    pub fn advance(self) {
        let k = self.0.kernel();
        let elected = k.elect();
        emit!(k, "@{elected} red.relaxed.cta.shared.add.s32 [{}], 1", self.0);
    }

    /// Has this whole warp wait until there have been so many `steps`. Both counts may wrap.
    #[track_caller]
    pub fn wait_for(self, steps: Val<'k, i32>) {
        let k = self.0.kernel();
        let count = || k.compute::<i32>("ld.relaxed.cta.shared.s32", format_args!("[{}]", self.0));
        k.while_(|| (count() - steps).lt(0).in_any_lane().uniform(), || emit!(k, "nanosleep.u32 {SLEEP_NANOSECONDS}"));
    }
}
