//! The barriers of a circular queue between writing warps and reading warps.

use crate::instruction::{Mbarrier, Operand, Shared};
use crate::{Kernel, Val, Var};

/// For each stage, a barrier that says that it is full and one that says that it is empty again.
#[derive(Clone, Copy)]
pub(super) struct Stages<'k> {
    barriers: Val<'k, Shared>,
    /// The bytes from that address to its own.
    offset: u32,
    count: u32,
}

/// One stage, for one lap.
#[derive(Clone, Copy)]
pub(super) struct Stage<'k> {
    pub index: Val<'k, i32>,
    pub full: Mbarrier<'k>,
    pub empty: Mbarrier<'k>,
    pub parity: Val<'k, i32>,
}

/// One warp's way round the stages.
pub(super) struct Cursor<'k> {
    stages: Stages<'k>,
    stride: u32,
    index: Var<'k, i32>,
    parity: Var<'k, i32>,
    /// Whether each index is forced into a uniform register.
    pub is_pinned: bool,
}

impl<'k> Stages<'k> {
    /// [`Kernel::publish_barriers`] must come before the first use.
    #[track_caller]
    pub(super) fn new(k: &'k Kernel, count: u32, writing_warps: u32, reading_warps: u32) -> Self {
        let [stages] = Self::together(k, count, [writing_warps], reading_warps);
        stages
    }

    /// Several that take a register for only one address.
    #[track_caller]
    pub(super) fn together<const N: usize>(
        k: &'k Kernel,
        count: u32,
        writing_warps: [u32; N],
        reading_warps: u32,
    ) -> [Self; N] {
        let bytes = 2 * count * Mbarrier::BYTES;
        let barriers = k.shared(N as u32 * bytes, Mbarrier::BYTES);
        let all = std::array::from_fn(|nth| Self { barriers, offset: nth as u32 * bytes, count });
        k.if_(k.thread().eq(0), || {
            for (stages, writing_warps) in all.into_iter().zip(writing_warps) {
                for index in 0..count {
                    let stage = stages.stage(k.value(index as i32), k.value(0));
                    stage.full.init(writing_warps);
                    stage.empty.init(reading_warps);
                }
            }
        });
        all
    }

    /// The barrier that says that a stage is full.
    #[track_caller]
    pub(super) fn full(self, index: Val<'k, i32>) -> Mbarrier<'k> {
        self.stage(index, index.kernel().value(0)).full
    }

    /// Visits only the stage with this `index`.
    #[track_caller]
    pub(super) fn only(self, index: Val<'k, i32>) -> Cursor<'k> {
        Self { barriers: self.barriers.offset(index * Mbarrier::BYTES as i32), ..self }.cursor(0, self.count)
    }

    /// Visits stage `first`, and every `stride`th after it.
    #[track_caller]
    pub(super) fn cursor(self, first: impl Operand<i32>, stride: u32) -> Cursor<'k> {
        assert!(self.count.is_multiple_of(stride), "{stride} readers cannot share {} stages evenly", self.count);
        let k = self.barriers.kernel();
        Cursor { stages: self, stride, index: k.var(first), parity: k.var(0), is_pinned: false }
    }

    #[track_caller]
    fn stage(self, index: Val<'k, i32>, parity: Val<'k, i32>) -> Stage<'k> {
        let full = self.barriers.offset(index * Mbarrier::BYTES as i32);
        let full = if self.offset == 0 { full } else { full.offset(self.offset as i32) };
        let empty = full.offset((self.count * Mbarrier::BYTES) as i32);
        Stage { index, full: Mbarrier(full), empty: Mbarrier(empty), parity }
    }
}

impl<'k> Cursor<'k> {
    /// The barrier that says that its first stage is empty.
    #[track_caller]
    pub(super) fn first_empty(&self) -> Mbarrier<'k> {
        let zero = self.stages.barriers.kernel().value(0);
        self.stages.stage(zero, zero).empty
    }

    /// Waits until the next stage has been written.
    #[track_caller]
    pub(super) fn next_full(&self) -> Stage<'k> {
        let stage = self.advance();
        stage.full.wait(stage.parity);
        stage
    }

    /// Likewise, but leaves it to be taken.
    #[track_caller]
    pub(super) fn await_full(&self) {
        self.stages.full(self.index.get()).wait(self.parity.get());
    }

    /// Whether that wait would be over.
    #[track_caller]
    pub(super) fn is_full(&self) -> Val<'k, bool> {
        self.stages.full(self.index.get()).has_ended(self.parity.get())
    }

    /// Waits until the next stage's readers of the lap before are done. On the first lap that is at once.
    #[track_caller]
    pub(super) fn next_empty(&self) -> Stage<'k> {
        let stage = self.advance();
        stage.empty.wait(stage.parity ^ 1);
        stage
    }

    /// Takes the next stage with no wait.
    #[track_caller]
    pub(super) fn advance(&self) -> Stage<'k> {
        let (index, parity, count) = (self.index.get(), self.parity.get(), self.stages.count as i32);
        let next = index + self.stride as i32;
        if self.stages.count.is_power_of_two() {
            self.index.set(next & (count - 1));
            self.parity.set(parity ^ (next >> count.ilog2() as i32));
        } else {
            let wraps = next.ge(count);
            self.index.set(wraps.select(next - count, next));
            self.parity.set(wraps.select(parity ^ 1, parity));
        }
        let stage = self.stages.stage(index, parity);
        Stage { index: if self.is_pinned { index.cast::<u32>().in_any_lane().cast() } else { index }, ..stage }
    }
}
