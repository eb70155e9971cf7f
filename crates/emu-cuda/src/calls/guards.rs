//! Catches the host at pinned or managed memory that a GPU might still be using, by protecting its pages.
//!
//! A system call fails on such a page, and does not trap. So a page is protected only if no right program touches it.

use std::ops::Range;

use heedful_emu::{Finding, Kind, Severity, Touch};

use super::mirrors::{Mirror, Sort};
use super::order::{Moment, Task, verb};
use super::{Process, Refusal, Result, Status};
use crate::caller::ApiCall;

/// Each costs two requests for every later copy and launch.
const MOST_WATCHES: usize = 64;

/// Some bytes that an unfinished task uses.
struct Watch {
    moment: Moment,
    task: String,
    touch: Touch,
    /// The task also writes a word that the host may poll.
    is_signalled: bool,
    /// Addresses of the host's.
    bytes: Range<u64>,
    pages: Range<u64>,
}

#[derive(Default)]
pub(super) struct Guards {
    watches: Vec<Watch>,
    protected: Vec<Range<u64>>,
}

impl Process {
    /// The stand-in calls this from its handler of SIGSEGV, and takes success to mean that the page is open again.
    pub(super) fn guards(&mut self, call: &ApiCall) -> Result {
        if call.name != "heedfulFault" {
            return Err(Refusal::NotModelled);
        }
        let address = call.words[0];
        let hit: Vec<_> = self.guards.watches.extract_if(.., |watch| watch.pages.contains(&address)).collect();
        if hit.is_empty() {
            return Err(Status::NOT_FOUND.into());
        }
        // A page that some task writes traps on any access, and one that tasks only read traps on a write.
        let is_written = hit.iter().any(|watch| watch.touch.writes());
        if let Some(watch) = hit.iter().find(|it| it.bytes.contains(&address) && it.touch.writes() == is_written) {
            let (does, place) = (if is_written { "uses" } else { "writes" }, self.device_address(address));
            let message =
                format!("the host {does} memory that {} {}, with no wait between", watch.task, verb(watch.touch));
            let mut race = Finding::new(Kind::Race, Severity::Error, message);
            race.notes.extend(place.map(|place| format!("they meet at {}", self.device.memory.describe(place))));
            race.help = Some(format!("first synchronise with {}, or with an event recorded there", watch.moment.0));
            if watch.is_signalled {
                race.severity = Severity::Warning;
                race.notes
                    .push("the kernel also writes an atomic or volatile word, which the host may have polled".into());
            }
            self.report(race);
        }
        self.lift_guards()
    }

    /// Atomic and volatile accesses are left alone, since the host may poll those words.
    pub(super) fn watch(&mut self, moment: Moment, task: &Task) {
        let is_signalled =
            task.footprint.ranges(Touch::AtomicWrite).iter().any(|it| self.mirror_at(it.start).is_some());
        for touch in [Touch::Read, Touch::Write] {
            for range in task.footprint.ranges(touch) {
                let Some((start, mirror)) = self.mirror_at(range.start) else { continue };
                let bytes = mirror.host + (range.start - start)..mirror.host + (range.end - start);
                let pages = whole_pages(&bytes, mirror);
                if !pages.is_empty() && self.guards.watches.len() < MOST_WATCHES {
                    self.guards.watches.push(Watch {
                        moment,
                        task: task.name.clone(),
                        touch,
                        is_signalled,
                        bytes,
                        pages,
                    });
                }
            }
        }
    }

    /// Opens every page until the current call ends.
    pub(super) fn lift_guards(&mut self) -> Result {
        let protected = std::mem::take(&mut self.guards.protected);
        protected.into_iter().try_for_each(|pages| self.caller.protect(pages, libc::PROT_READ | libc::PROT_WRITE))
    }

    pub(super) fn renew_guards(&mut self) -> Result {
        self.guards.watches.retain(|watch| !self.order.is_over(watch.moment));
        if self.guards.watches.len() == self.guards.protected.len() {
            return Ok(());
        }
        self.lift_guards()?;
        self.guards.watches.sort_by_key(|watch| watch.touch.writes());
        for watch in &self.guards.watches {
            self.guards.protected.push(watch.pages.clone());
            self.caller
                .protect(watch.pages.clone(), if watch.touch.writes() { libc::PROT_NONE } else { libc::PROT_READ })?;
        }
        Ok(())
    }
}

/// The pages that hold nothing else of use.
fn whole_pages(bytes: &Range<u64>, mirror: Mirror) -> Range<u64> {
    // SAFETY: it takes no pointer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let (length, end) = (bytes.end - bytes.start, mirror.host + mirror.bytes);
    // PyTorch rounds its pinned allocations up to a power of two.
    let is_rounded =
        mirror.sort == Sort::Pinned && bytes.start == mirror.host && length.next_power_of_two() == mirror.bytes;
    let first = bytes.start.next_multiple_of(page);
    match mirror.sort {
        Sort::Pinned | Sort::Managed if bytes.end == end || is_rounded => first..bytes.end.next_multiple_of(page),
        Sort::Pinned | Sort::Managed | Sort::Registered => first..bytes.end / page * page,
        Sort::Tensor { .. } => 0..0,
    }
}
