//! Who a thread is, and what the lanes of a warp do together.

use super::{Global, List, Operand, Scalar, Val};
use crate::kernel::{Kernel, Target, emit};

/// Threads in a warp.
pub const WARP_THREADS: u32 = 32;

/// Warps in a warpgroup, the unit that multiplies matrices on Hopper.
pub const WARPGROUP_WARPS: u32 = 4;

const ALL_LANES: &str = "0xffffffff";

/// A warp's place in its CTA. The assembler knows these to be uniform, and keeps what follows from them in the
/// uniform registers that matrix descriptors need.
#[derive(Clone, Copy)]
pub struct Warp<'k> {
    /// Which warpgroup of the CTA.
    pub group: Val<'k, i32>,
    /// Which warp of that warpgroup.
    pub in_group: Val<'k, i32>,
}

impl Kernel {
    /// This thread's index in its CTA.
    #[track_caller]
    pub fn thread(&self) -> Val<'_, i32> {
        self.compute("mov.u32", "%tid.x")
    }

    /// This thread's index in its warp.
    #[track_caller]
    pub fn lane(&self) -> Val<'_, i32> {
        self.thread() & (WARP_THREADS as i32 - 1)
    }

    /// This thread's warp.
    #[track_caller]
    pub fn warp(&self) -> Warp<'_> {
        let index = self.warp_index();
        Warp { group: index >> WARPGROUP_WARPS.ilog2() as i32, in_group: index & (WARPGROUP_WARPS as i32 - 1) }
    }

    /// The index of this thread's warp in its CTA, which the assembler knows to be uniform.
    #[track_caller]
    pub fn warp_index(&self) -> Val<'_, i32> {
        (self.thread() >> WARP_THREADS.ilog2() as i32).of_first_lane()
    }

    /// This CTA's index in the grid.
    #[track_caller]
    pub fn cta(&self) -> Val<'_, i32> {
        self.compute("mov.u32", "%ctaid.x")
    }

    /// The number of CTAs in the grid.
    #[track_caller]
    pub fn ctas(&self) -> Val<'_, i32> {
        self.compute("mov.u32", "%nctaid.x")
    }

    /// Runs `body` in one lane of a whole warp, the same one each time.
    #[track_caller]
    pub fn one_lane(&self, body: impl FnOnce()) {
        self.if_(self.elect(), body);
    }

    /// True in one lane of a whole warp, the same one each time.
    #[track_caller]
    pub fn elect(&self) -> Val<'_, bool> {
        if self.target() == Target::Sm80 {
            return self.lane().eq(0);
        }
        let elected = self.register();
        emit!(self, "elect.sync _|{elected}, {ALL_LANES}");
        elected
    }

    /// Waits for the warp's other lanes, and orders their memory accesses.
    #[track_caller]
    pub fn sync_warp(&self) {
        emit!(self, "bar.warp.sync {ALL_LANES}");
    }

    /// Gives up this warpgroup's registers above `registers` for each thread.
    #[track_caller]
    pub fn shrink_registers(&self, registers: u32) {
        self.set_registers("dec", registers);
    }

    /// Waits until other warpgroups have given up enough for this one to have `registers` for each thread.
    #[track_caller]
    pub fn grow_registers(&self, registers: u32) {
        self.set_registers("inc", registers);
    }

    #[track_caller]
    fn set_registers(&self, direction: &str, registers: u32) {
        // The assembler ignores the instruction unless it knows how many registers a thread starts with.
        self.fit_ctas(1);
        emit!(self, "setmaxnreg.{direction}.sync.aligned.u32 {registers}");
    }
}

impl<T: Scalar> Val<'_, T> {
    /// The value in the lane whose index differs from this one's by the bits of `mask`.
    #[track_caller]
    pub fn of_lane_xor(self, mask: u32) -> Self {
        self.shuffle("bfly", mask)
    }

    /// The value in lane 0.
    #[track_caller]
    pub fn of_first_lane(self) -> Self {
        self.shuffle("idx", 0)
    }

    /// The value in `lane`.
    #[track_caller]
    pub fn of_lane(self, lane: impl Operand<i32>) -> Self {
        self.shuffle("idx", lane.text())
    }

    #[track_caller]
    fn shuffle(self, mode: &str, lane: impl std::fmt::Display) -> Self {
        const { assert!(size_of::<T>() == 4) };
        self.kernel().compute(format_args!("shfl.sync.{mode}.b32"), format_args!("{self}, {lane}, 31, {ALL_LANES}"))
    }
}

impl<'k> Val<'k, Global> {
    /// The address that `lane` has.
    #[track_caller]
    pub fn in_lane(self, lane: Val<'k, i32>) -> Self {
        let words = self.words();
        Self::from_words([words[0].of_lane(lane), words[1].of_lane(lane)])
    }

    /// Its low and its high word.
    #[track_caller]
    pub fn words(self) -> [Val<'k, u32>; 2] {
        let words = [(); 2].map(|()| self.kernel().register());
        emit!(self.kernel(), "mov.b64 {}, {self}", List(&words));
        words
    }

    /// The inverse of [`words`](Self::words).
    #[track_caller]
    pub fn from_words(words: [Val<'k, u32>; 2]) -> Self {
        words[0].kernel().compute("mov.b64", List(&words))
    }
}

impl Val<'_, i32> {
    /// The sum over the warp's lanes.
    #[track_caller]
    pub fn sum_over_lanes(self) -> Self {
        self.kernel().compute("redux.sync.add.s32", format_args!("{self}, {ALL_LANES}"))
    }
}

impl Val<'_, u32> {
    /// The bits that are set in any lane of the warp.
    #[track_caller]
    pub fn in_any_lane(self) -> Self {
        self.kernel().compute("redux.sync.or.b32", format_args!("{self}, {ALL_LANES}"))
    }

    /// The transpose of an 8 × 8 matrix of 16-bit elements, of which each lane holds a pair.
    #[track_caller]
    pub(crate) fn transposed_matrix(self) -> Self {
        self.kernel().compute("movmatrix.sync.aligned.m8n8.trans.b16", self)
    }
}

impl<'k> Val<'k, bool> {
    /// A bit for each lane of the warp in which this holds.
    #[track_caller]
    pub fn in_which_lanes(self) -> Val<'k, u32> {
        self.kernel().compute("vote.sync.ballot.b32", format_args!("{self}, {ALL_LANES}"))
    }

    /// Whether this holds in every lane of the warp.
    #[track_caller]
    pub fn in_all_lanes(self) -> Self {
        self.kernel().compute("vote.sync.all.pred", format_args!("{self}, {ALL_LANES}"))
    }

    /// Whether this holds in any lane of the warp.
    #[track_caller]
    pub fn in_any_lane(self) -> Self {
        self.kernel().compute("vote.sync.any.pred", format_args!("{self}, {ALL_LANES}"))
    }
}
