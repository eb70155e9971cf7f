//! A list of work that a whole grid takes in order, in which later items may depend on earlier ones.

use crate::Val;
use crate::instruction::Global;
use crate::kernel::emit;

/// Two counters of 64 bits that start at zero: of the items that have been drawn, and of the reports of their ends.
///
/// Only CTAs that run can hold an item. So a wait for earlier items ends, however few CTAs the chip has room for.
#[derive(Clone, Copy)]
pub struct Tally<'k>(pub Val<'k, Global>);

impl<'k> Tally<'k> {
    /// Its size in words of 32 bits, with each counter in a line of its own.
    pub const WORDS: usize = 64;

    /// The number of the next item, for a whole warp.
    #[track_caller]
    pub fn draw(self) -> Val<'k, i64> {
        let k = self.0.kernel();
        let number = k.value(0i64);
        emit!(k, "@{} atom.relaxed.gpu.global.add.u64 {number}, [{}], 1", k.lane().eq(0), self.0);
        number.cast::<Global>().in_lane(k.value(0)).cast()
    }

    /// Reports that this warp is done with so many `items`, after all that its threads and their copies have written.
    #[track_caller]
    pub fn report(self, items: Val<'k, i32>) {
        let (k, reports, items) = (self.0.kernel(), self.reports(), items.widen());
        k.wait_for_stores();
        k.fence_global_proxies();
        k.sync_warp();
        k.one_lane(|| emit!(k, "red.release.gpu.global.add.u64 [{reports}], {items}"));
    }

    /// Waits for so many `reports`. This warp's copies then see what came before them.
    #[track_caller]
    pub fn wait_for(self, reports: Val<'k, i64>) {
        let (k, counter) = (self.0.kernel(), self.reports());
        k.while_(|| k.compute::<i64>("ld.acquire.gpu.global.s64", format_args!("[{counter}]")).lt(reports), || {});
        k.fence_global_proxies();
    }

    #[track_caller]
    fn reports(self) -> Val<'k, Global> {
        self.0.offset(Self::WORDS as i64 * 2)
    }
}
