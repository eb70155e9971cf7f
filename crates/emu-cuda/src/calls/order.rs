//! What a GPU might still be doing, and so which work on different streams races.
//!
//! Each stream has a vector clock, as has the host, whose threads count as one.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::fmt;

use heedful_emu::{Conflict, Finding, Footprint, Kind, Severity, Touch};

use super::Process;
use crate::caller::ApiCall;

/// How many unfinished tasks a stream remembers, since a program may never wait.
const REMEMBERED: usize = 256;

const HANDLE_LEGACY: u64 = 1;
const HANDLE_PER_THREAD: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Stream {
    Legacy,
    PerThread(u64),
    Created(u64),
}

impl ApiCall {
    /// The stream that a handle means in this call.
    pub(super) fn stream(&self, handle: u64) -> Stream {
        let is_per_thread = self.symbol.ends_with("_ptsz") || self.symbol.ends_with("_ptds");
        match handle {
            0 if !is_per_thread => Stream::Legacy,
            HANDLE_LEGACY => Stream::Legacy,
            0 | HANDLE_PER_THREAD => Stream::PerThread(self.thread),
            _ => Stream::Created(handle),
        }
    }
}

impl Stream {
    /// A handle that means it on the thread that named it.
    pub(super) fn handle(self) -> u64 {
        match self {
            Self::Legacy => HANDLE_LEGACY,
            Self::PerThread(_) => HANDLE_PER_THREAD,
            Self::Created(handle) => handle,
        }
    }
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Legacy => f.write_str("the default stream"),
            Self::PerThread(thread) => write!(f, "the default stream of thread {thread}"),
            Self::Created(handle) => write!(f, "the stream {handle:#x}"),
        }
    }
}

/// How many tasks of each stream are known to be over.
#[derive(Clone, Default)]
pub(super) struct Clock(BTreeMap<Stream, u64>);

impl Clock {
    fn join(&mut self, other: &Self) {
        for (&stream, &time) in &other.0 {
            self.0.entry(stream).and_modify(|own| *own = time.max(*own)).or_insert(time);
        }
    }

    fn follows(&self, (stream, time): Moment) -> bool {
        self.0.get(&stream).is_some_and(|&known| known >= time)
    }
}

/// A task's stream, and its place there.
pub(super) type Moment = (Stream, u64);

/// A launch, a copy, a fill or an operation of PyTorch's.
pub(super) struct Task {
    /// What findings call it.
    pub name: String,
    pub footprint: Footprint,
}

#[derive(Default)]
pub(super) struct Order {
    clocks: HashMap<Stream, Clock>,
    host: Clock,
    /// The streams that neither wait for the legacy stream nor hold it up.
    pub non_blocking: HashSet<Stream>,
    unfinished: BTreeMap<Stream, VecDeque<(u64, Task)>>,
}

impl Order {
    /// What the next work on `stream` follows.
    pub(super) fn now(&mut self, stream: Stream) -> &mut Clock {
        let mut implied = self.host.clone();
        let blocks = |other| {
            [stream, other].contains(&Stream::Legacy)
                && [stream, other].iter().all(|it| !self.non_blocking.contains(it))
        };
        self.clocks.iter().filter(|(other, _)| blocks(**other)).for_each(|(_, clock)| implied.join(clock));
        let clock = self.clocks.entry(stream).or_default();
        clock.join(&implied);
        clock
    }

    pub(super) fn make_wait(&mut self, stream: Stream, until: &Clock) {
        self.now(stream).join(until);
    }

    /// The host waits.
    pub(super) fn wait_until(&mut self, clock: &Clock) {
        self.host.join(clock);
        for (&stream, tasks) in &mut self.unfinished {
            tasks.retain(|&(time, _)| !self.host.follows((stream, time)));
        }
    }

    pub(super) fn wait_for(&mut self, stream: Stream) {
        let clock = self.now(stream).clone();
        self.wait_until(&clock);
    }

    pub(super) fn wait_for_all(&mut self) {
        self.clocks.values().for_each(|clock| self.host.join(clock));
        self.unfinished.clear();
    }

    pub(super) fn is_over(&self, moment: Moment) -> bool {
        self.host.follows(moment)
    }

    /// The latest task that new work on `stream` would race with.
    fn rival(&mut self, stream: Stream, footprint: &Footprint) -> Option<(Stream, &Task, Conflict)> {
        let clock = self.now(stream).clone();
        self.unfinished.iter().find_map(|(&other, tasks)| {
            let mut concurrent = tasks.iter().rev().take_while(|&&(time, _)| !clock.follows((other, time)));
            concurrent.find_map(|(_, task)| Some((other, task, footprint.conflict(&task.footprint)?)))
        })
    }

    fn tick(&mut self, stream: Stream) -> Moment {
        let time = self.now(stream).0.entry(stream).or_default();
        *time += 1;
        (stream, *time)
    }
}

impl Process {
    /// Notes that `task` was put on `stream`, and returns its race with another stream, if it has one.
    #[must_use]
    pub(super) fn issue_on(&mut self, stream: Stream, task: Task) -> Option<Finding> {
        let race = self.order.rival(stream, &task.footprint).map(|(other, earlier, conflict)| {
            let [does, did] = conflict.touches.map(verb);
            let message = format!(
                "{} {does} memory that {} {did} on another stream, with no wait between",
                task.name, earlier.name
            );
            let place = self.device.memory.describe(conflict.address);
            let mut race = Finding::new(Kind::Race, Severity::Error, message);
            race.notes.push(format!("they meet at {place}; the later is on {stream}, and the earlier on {other}"));
            race.help =
                Some("make one stream wait for the other, by `cudaStreamWaitEvent` or PyTorch's `wait_stream`".into());
            if signals(&task.footprint).conflict(&signals(&earlier.footprint)).is_some() {
                race.severity = Severity::Warning;
                race.notes.push("they also share an atomic or volatile word, which may order them".into());
            }
            race
        });
        let moment = self.order.tick(stream);
        self.watch(moment, &task);
        let tasks = self.order.unfinished.entry(stream).or_default();
        tasks.drain(..tasks.len().saturating_sub(REMEMBERED - 1));
        tasks.push_back((moment.1, task));
        race
    }

    /// Notes that memory goes back to its pool. Only a warning is due, since the race needs the pool to reuse it.
    pub(super) fn release_on(&mut self, stream: Stream, whole: &Footprint) {
        let Some((other, earlier, conflict)) = self.order.rival(stream, whole) else { return };
        let message = format!("memory is freed while {} may still use it on another stream", earlier.name);
        let place = self.device.memory.describe(conflict.address);
        let mut race = Finding::new(Kind::Race, Severity::Warning, message);
        race.notes.push(format!("{place} is used on {other}, and freed on {stream}, where it may be given out again"));
        race.help = Some("wait for that stream before freeing, or in PyTorch call the tensor's `record_stream`".into());
        self.report(race);
    }
}

pub(super) fn verb(touch: Touch) -> &'static str {
    if touch.writes() { "writes" } else { "reads" }
}

/// The words through which a kernel may talk to another as they run.
fn signals(footprint: &Footprint) -> Footprint {
    let plain = [(Touch::AtomicRead, Touch::Read), (Touch::AtomicWrite, Touch::Write)];
    plain
        .into_iter()
        .flat_map(|(atomic, plain)| footprint.ranges(atomic).iter().map(move |it| (plain, it.clone())))
        .collect()
}
