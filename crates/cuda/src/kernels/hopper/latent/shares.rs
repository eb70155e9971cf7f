//! Which tiles a CTA takes, and which of their keys.
//!
//! Many tiles are taken whole, from a queue. Otherwise the work is *balanced*: the blocks of all tiles are laid end to
//! end, and cut into equal shares. Each CTA reads all the lengths and finds its own share, so the host needs none of them.
//! Only the tiles at a share's two ends can be cut, and a second kernel combines the parts that are not [handed
//! over](super::handover).
//!
//! CTAs whose rows meet the same keys make a *team* with one share, so that they find each other's keys in L2. A team
//! takes one [unit](super::units) at a time.

use heedful_ptx::instruction::{Global, Shared, WARP_THREADS};
use heedful_ptx::pipeline::Mailbox;
use heedful_ptx::{Kernel, Val, arguments};

use super::handover::{Handover, Signals};
use super::units::{Units, UnitsInKernel};
use super::{KEYS, Latent, Pipelines, ROWS};
use crate::kernels::forward::{ForwardJob, ForwardParams};
use crate::kernels::indices::IndicesInKernel;
use crate::kernels::integer::Divisor;
use crate::kernels::partial::Destination;
use crate::kernels::parts::Parts;
use crate::kernels::softmax::SoftmaxStats;
use crate::kernels::strided::Place;

/// Loading a tile's Q and writing its O, in the time of as many blocks.
pub(super) const UNIT_COST: usize = 2;

/// With a smaller share, writing and combining the parts takes longer than making them.
const LEAST_SHARE: usize = 2;

/// A job's `split`, if its tile is handed over: for the part that gives, and for the one that takes.
pub(super) const GIVES: i32 = -1;
const TAKES: i32 = -2;

arguments! {
    pub(super) struct Balance => BalanceInKernel {
        teams: Divisor,
        /// The room that a unit takes before its first block.
        unit_cost: i32,
        least_share: i32,
        parts: Parts,
        signals: Signals,
    }
}

impl Balance {
    /// Where the host knows that all `units` have so many `blocks`, each gets teams of its own if that is no slower.
    pub(super) fn new([teams, units]: [usize; 2], blocks: Option<usize>, parts: Parts, signals: Signals) -> Self {
        let of_own_teams = blocks.filter(|_| units <= teams).and_then(|blocks| {
            let share = blocks.div_ceil(teams / units).max(LEAST_SHARE);
            let is_no_slower = share <= (units * (blocks + UNIT_COST)).div_ceil(teams);
            is_no_slower.then(|| [blocks.next_multiple_of(share) - blocks, share])
        });
        let [unit_cost, least_share] = of_own_teams.unwrap_or([UNIT_COST, LEAST_SHARE]).map(|it| it as i32);
        Self { teams: Divisor::new(teams as u32), unit_cost, least_share, parts, signals }
    }
}

/// The arguments that say how tiles are handed out.
#[derive(Clone, Copy)]
pub(super) enum Dealing<'k> {
    /// How many tiles have been drawn; null if they are dealt.
    Queue(Option<UnitsInKernel<'k>>, Val<'k, Global>),
    /// Each pack of a unit has [`row_tiles`](super::LatentTiling::row_tiles) of the team's CTAs.
    Balanced(UnitsInKernel<'k>, BalanceInKernel<'k>),
}

impl Latent {
    /// Only the packs of one query share its list, so they are taken together.
    pub(super) fn has_units(&self) -> bool {
        self.tiling.balanced || self.features.indices
    }
}

impl<'k> Dealing<'k> {
    pub(super) fn declare(k: &'k Kernel, kernel: &Latent) -> Self {
        match kernel.has_units().then(|| k.argument::<Units>("units")) {
            Some(units) if kernel.tiling.balanced => Self::Balanced(units, k.argument::<Balance>("balance")),
            units => Self::Queue(units, k.argument::<Global>("counter")),
        }
    }
}

/// One CTA's. In its jobs, `split` is 0 for a part that follows another, and else the number of the tile's parts, or
/// [`GIVES`] or [`TAKES`].
pub(super) struct Work<'a, 'k> {
    pub indices: Option<IndicesInKernel<'k>>,
    pub params: &'a ForwardParams<'k>,
    dealing: Dealing<'k>,
    alignment: Val<'k, i32>,
    /// Where the work is balanced, four words: the start and the size of the team's share, in blocks; a unit that starts
    /// no later; and where that does.
    share: Val<'k, Shared>,
}

impl<'a, 'k> Work<'a, 'k> {
    /// All threads call it, before a barrier. Blocks start at multiples of `alignment`.
    pub(super) fn new(
        params: &'a ForwardParams<'k>,
        dealing: Dealing<'k>,
        alignment: Val<'k, i32>,
        indices: Option<IndicesInKernel<'k>>,
    ) -> Self {
        let k = alignment.kernel();
        let work = Self { indices, params, dealing, alignment, share: k.shared(16, 16) };
        if let Dealing::Balanced(units, balance) = dealing {
            work.find_share(units, balance);
        }
        work
    }

    /// The first of a job's rows that this CTA has.
    pub(super) fn first_row(&self) -> Val<'k, i32> {
        self.row_tile().1 * ROWS as i32
    }

    /// The CTA's pack among those of all teams, and which of that pack's CTAs it is.
    fn row_tile(&self) -> (Val<'k, i32>, Val<'k, i32>) {
        let k = self.share.kernel();
        Divisor::new(self.params.shape.rows / ROWS).constant(k).div_rem(k.cta())
    }

    /// Runs `load` on each of the CTA's jobs, which the warp that `speaks` first announces. All the warps that load run
    /// the same code, since two copies would not fit in the instruction cache.
    pub(super) fn lead(
        &self,
        pipelines: Pipelines<'a, 'k>,
        speaks: Val<'k, bool>,
        load: impl FnOnce(ForwardJob<'a, 'k>),
    ) {
        pipelines.jobs.lead_with(speaks, |announce| {
            let start = |job: ForwardJob<'a, 'k>, exists: Val<'k, bool>| {
                speaks.kernel().if_(exists.uniform(), || {
                    let job = job.made_uniform();
                    announce(job);
                    load(job);
                });
            };
            match self.dealing {
                Dealing::Queue(units, counter) => self.for_each_tile(units, counter, pipelines.drawn, speaks, start),
                Dealing::Balanced(units, balance) => self.for_each_part(units, balance, start),
            }
        });
    }

    /// Runs `body` on each tile that this CTA draws or is dealt, and tells it whether that has rows.
    fn for_each_tile(
        &self,
        units: Option<UnitsInKernel<'k>>,
        counter: Val<'k, Global>,
        mailbox: Option<Mailbox<'k>>,
        draws: Val<'k, bool>,
        body: impl FnOnce(ForwardJob<'a, 'k>, Val<'k, bool>),
    ) {
        let (k, common) = (draws.kernel(), &self.params.common);
        let (index, ends) = (k.var(k.cta() - k.ctas()), mailbox.map(|it| (it.sender(), it.receiver())));
        // Lists are equally long, so a tile can be drawn a turn early, which hides the wait for the counter.
        let (is_early, drawn) = (self.indices.is_some(), k.var(0));
        let draw = || {
            drawn.set(0);
            k.if_(counter.is_given() & draws & k.lane().eq(0), || drawn.set(counter.fetch_add(1)));
        };
        is_early.then(draw);
        let next = || {
            index.set(index.get() + k.ctas());
            k.if_(counter.is_given().uniform(), || {
                (!is_early).then(draw);
                index.set(drawn.get());
                if let Some((sender, receiver)) = &ends {
                    k.if_(draws.uniform(), || sender.send(&[index.get().of_first_lane()]));
                    index.set(receiver.receive()[0]);
                }
            });
            index.set(index.get().of_first_lane());
            is_early.then(draw);
            (index.get().lt(common.queue.tiles).uniform(), index.get())
        };
        k.while_let(next, |index| {
            let (job, has_rows) = match units {
                Some(units) => self.job(units, units.packs.div_rem(index)),
                None => ForwardJob::numbered(self.params, index, self.alignment),
            };
            body(job, has_rows);
        });
    }

    /// A job's `split` as it ends, by when one that has taken over is whole.
    pub(super) fn final_split(&self, job: &ForwardJob<'_, 'k>) -> Val<'k, i32> {
        match self.dealing {
            Dealing::Queue(..) => self.share.kernel().value(1),
            Dealing::Balanced(..) => job.tile.split.eq(TAKES).select(1, job.tile.split),
        }
    }

    /// `None` unless the work is balanced.
    pub(super) fn handover(&self) -> Option<Handover<'k>> {
        let Dealing::Balanced(_, BalanceInKernel { parts, signals, .. }) = self.dealing else { return None };
        Some(Handover { signals, parts })
    }

    /// Runs `take` if the job starts from another's result.
    pub(super) fn take_over(&self, job: &ForwardJob<'_, 'k>, take: impl FnOnce(Handover<'k>)) {
        if let Some(handover) = self.handover() {
            self.share.kernel().if_(job.tile.split.eq(TAKES).uniform(), || take(handover));
        }
    }

    /// Tells the kernel that combines parts about one of this thread's rows, and gives the place for its part of O.
    pub(super) fn leave_part(
        &self,
        job: &ForwardJob<'_, 'k>,
        row: Val<'k, i32>,
        stats: SoftmaxStats<'k>,
    ) -> Option<Val<'k, Global>> {
        let Dealing::Balanced(_, balance) = self.dealing else { return None };
        let (Place { exists, index }, common) = (job.place(row), &self.params.common);
        let (number, column) = (common.order.number(index), row.kernel().value(0));
        let to = Destination { number, head: Some(index[2]), row: common.out.row(index), column, exists };
        Some(balance.parts.leave(row - self.first_row(), to, self.final_split(job).max(0), stats))
    }

    /// The job of one pack of a unit, and whether it has rows. Under `indices` its keys are the ranks of its list.
    fn job(
        &self,
        units: UnitsInKernel<'k>,
        place: (Val<'k, i32>, Val<'k, i32>),
    ) -> (ForwardJob<'a, 'k>, Val<'k, bool>) {
        let (mut job, has_rows) = units.job(self.params, place, self.alignment);
        if let Some(indices) = self.indices {
            job.tile.first_key = self.share.kernel().value(0);
            job.tile.last_key = (indices.ranks - 1).max(0) & -(KEYS as i32);
        }
        (job, has_rows)
    }

    /// This CTA's job in a `unit`, and the unit's cost.
    fn unit(
        &self,
        units: UnitsInKernel<'k>,
        balance: BalanceInKernel<'k>,
        unit: Val<'k, i32>,
    ) -> (ForwardJob<'a, 'k>, Val<'k, i32>) {
        let (_, pack) = units.packs.div_rem(self.row_tile().0);
        let (job, has_rows) = self.job(units, (unit.min(units.count - 1), pack));
        let blocks = ((job.tile.last_key - job.tile.first_key) >> KEYS.ilog2() as i32) + 1;
        (job, (has_rows & unit.lt(units.count)).select(blocks + balance.unit_cost, 0))
    }

    /// Each thread adds up the costs of a run of units, and the one in whose run the share starts says so.
    fn find_share(&self, units: UnitsInKernel<'k>, balance: BalanceInKernel<'k>) {
        let k = self.share.kernel();
        let (threads, warps) = (k.threads() as i32, (k.threads() / WARP_THREADS) as i32);
        let (run, own) = (Divisor::new(k.threads()).constant(k).quotient(units.count + (threads - 1)), k.var(0));
        // The first warps are setting up the barriers, so they have the last runs, which are most often empty.
        let warp = k.value(warps - 1) - k.warp_index();
        let first_unit = (warp * WARP_THREADS as i32 + k.lane()) * run;
        k.if_(first_unit.of_first_lane().lt(units.count).uniform(), || {
            k.for_(k.value(0)..run, 1, |nth| own.set(own.get() + self.unit(units, balance, first_unit + nth).1));
        });

        let (own, sums) = (own.get(), k.shared(4 * warps as u32, 4));
        let in_warp = running_sum(own);
        k.if_(k.lane().eq(WARP_THREADS as i32 - 1), || sums.offset(warp * 4).store(in_warp));
        k.sync_cta();
        let of_warp = sums.offset(k.lane() * 4).load_if(k.lane().lt(warps), 0);
        let (total, before) =
            (of_warp.sum_over_lanes(), k.lane().lt(warp).select(of_warp, 0).sum_over_lanes() + in_warp - own);

        let size = balance.teams.quotient(total + balance.teams.value - 1).max(balance.least_share);
        // A part may wait for the one that follows it, which must so have a lower CTA.
        let start = (balance.teams.value - 1 - units.packs.quotient(self.row_tile().0)) * size;
        let is_past_all = start.ge(total) & k.thread().eq(0);
        let share = [start, size, is_past_all.select(units.count, first_unit), before];
        self.share.store_vector_if(before.le(start) & start.lt(before + own) | is_past_all, share);
    }

    /// Runs `body` on this CTA's part of each unit that may meet its share, and tells it whether there is one.
    fn for_each_part(
        &self,
        units: UnitsInKernel<'k>,
        balance: BalanceInKernel<'k>,
        body: impl FnOnce(ForwardJob<'a, 'k>, Val<'k, bool>),
    ) {
        let k = self.share.kernel();
        let [start, size, unit, unit_start] = self.share.load_vector::<i32, 4>().map(|it| it.of_first_lane());
        let (unit, unit_start, end) = (k.var(unit), k.var(unit_start), start + size);
        k.while_(
            || (unit.get().lt(units.count) & unit_start.get().lt(end)).uniform(),
            || {
                let (mut job, cost) = self.unit(units, balance, unit.get());
                let (first, past) = (unit_start.get() + balance.unit_cost, unit_start.get() + cost.of_first_lane());
                unit.set(unit.get() + 1);
                unit_start.set(past);

                let (from, to) = (start.max(first) - first, end.min(past) - first);
                job.tile.last_key = job.tile.first_key + (to - 1) * KEYS as i32;
                job.tile.first_key = job.tile.first_key + from * KEYS as i32;
                let later_parts = k.var(0);
                k.if_((from.eq(0) & past.gt(end)).in_all_lanes().uniform(), || {
                    later_parts.set((past - 1 - start) / size)
                });
                let is_handed_over = balance.signals.counts.is_given() & cost.le(size) & (from.gt(0) | past.gt(end));
                let [opening, following] = [(TAKES, later_parts.get() + 1), (GIVES, k.value(0))]
                    .map(|(handed, left)| is_handed_over.select(handed, left));
                job.tile.split = from.eq(0).select(opening, following);
                body(job, from.lt(to).in_all_lanes());
            },
        );
    }
}

/// The sum of a value over this lane and those before it.
fn running_sum(value: Val<'_, i32>) -> Val<'_, i32> {
    let lane = value.kernel().lane();
    (0..WARP_THREADS.ilog2())
        .map(|round| 1 << round)
        .fold(value, |sum, distance| sum + lane.ge(distance).select(sum.of_lane((lane - distance).max(0)), 0))
}
