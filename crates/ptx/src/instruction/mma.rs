//! A warp's matrix product, and the copies that feed it, on Ampere and every chip since.

use super::{Global, Half, List, Shared, Val};
use crate::kernel::{Kernel, emit};

/// `acc += left · right`, for 16 × 16 times 16 × 8.
#[track_caller]
pub(crate) fn multiply_halves<'k>(
    dtype: Half,
    acc: &[Val<'k, f32>],
    left: [Val<'k, u32>; 4],
    right: [Val<'k, u32>; 2],
) {
    let (k, acc, left, right) = (left[0].kernel(), List(acc), List(&left), List(&right));
    emit!(k, "mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 {acc}, {left}, {right}, {acc}");
}

/// `acc += left · right`, for 16 × 8 times 8 × 8. It reads only the first 11 bits of each significand.
#[track_caller]
pub(crate) fn multiply_tf32<'k>(acc: &[Val<'k, f32>], left: [Val<'k, u32>; 4], right: [Val<'k, u32>; 2]) {
    let (k, acc, left, right) = (left[0].kernel(), List(acc), List(&left), List(&right));
    emit!(k, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {acc}, {left}, {right}, {acc}");
}

impl<'k> Val<'k, f32> {
    /// Two tf32 whose sum is this, but for its last bit.
    #[track_caller]
    pub(crate) fn split(self) -> [Val<'k, u32>; 2] {
        const UNREAD: u32 = (1 << 13) - 1;
        // Rounds as `cvt.rna.tf32` does, which costs more for its care of a NaN. Here the low part keeps a NaN.
        let high = (self.cast::<u32>() + UNREAD.div_ceil(2)) & !UNREAD;
        [high, (self - high.cast::<f32>()).cast()]
    }
}

impl<'k> Val<'k, Shared> {
    /// Starts to fill the 16 bytes here with those at `from`, or where that is `absent` with zeros.
    #[track_caller]
    pub fn fetch_piece(self, from: Val<'k, Global>, absent: Val<'k, bool>) {
        emit!(self.kernel(), "cp.async.cg.shared.global.L2::128B [{self}], [{from}], 16, {absent}");
    }

    /// Likewise, 8 bytes.
    #[track_caller]
    pub fn fetch_half_piece(self, from: Val<'k, Global>, absent: Val<'k, bool>) {
        emit!(self.kernel(), "cp.async.ca.shared.global.L2::128B [{self}], [{from}], 8, {absent}");
    }

    /// Likewise, 4 bytes.
    #[track_caller]
    pub fn fetch_word(self, from: Val<'k, Global>, absent: Val<'k, bool>) {
        emit!(self.kernel(), "cp.async.ca.shared.global [{self}], [{from}], 4, {absent}");
    }
}

impl Kernel {
    /// Waits for all that the CTA's threads have started to fetch, and orders their other accesses too.
    #[track_caller]
    pub fn wait_for_fetches(&self) {
        self.wait_for_own_fetches();
        self.sync_cta();
    }

    /// Waits for all that this thread has started to fetch.
    #[track_caller]
    pub fn wait_for_own_fetches(&self) {
        emit!(self, "cp.async.wait_all");
    }

    /// Makes one group of what this thread has started to fetch since the last.
    #[track_caller]
    pub fn commit_fetches(&self) {
        emit!(self, "cp.async.commit_group");
    }

    /// Waits for all of this thread's groups but the latest `pending`. Other threads see them after a barrier.
    #[track_caller]
    pub fn wait_for_fetch_groups(&self, pending: u32) {
        emit!(self, "cp.async.wait_group {pending}");
    }
}
