//! The driver and runtime APIs, for one process.
//!
//! Each topic matches on the function's name, and a function that the two APIs share is written once. Work is done
//! when it is issued. `order` remembers what a GPU might still be doing, and `guards` keeps the host off that.

mod attributes;
mod contexts;
mod copies;
mod functions;
mod graphs;
mod guards;
mod images;
mod launches;
mod library;
mod memory;
mod mirrors;
mod modules;
mod order;
mod status;
mod streams;
mod tensor_maps;
mod views;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use heedful_emu::{Device, Finding, Kind, Severity};

pub(crate) use self::status::{Refusal, Result, Status};
use crate::caller::{ApiCall, Caller};
use crate::protocol::{self, Request};
use crate::pytest::Tests;
use crate::{Event, Observer, Settings};

/// Handles count up from here, below the device's addresses and far from anything of the host's.
const FIRST_HANDLE: u64 = 0x0800_0000_0000;

type Topic = fn(&mut Process, &ApiCall) -> Result;

const TOPICS: [Topic; 14] = [
    Process::graphs,
    Process::modules,
    Process::launches,
    Process::copies,
    Process::views,
    Process::guards,
    Process::memory,
    Process::streams,
    Process::contexts,
    Process::attributes,
    Process::functions,
    Process::images,
    Process::tensor_maps,
    Process::library,
];

/// What CUDA remembers for each thread.
#[derive(Default)]
struct Thread {
    contexts: Vec<u64>,
    last_error: Status,
    /// What stood between `<<<` and `>>>`, as raw words.
    configurations: Vec<[u64; 6]>,
    /// What is left to do after each host function that it is in.
    suspended: Vec<graphs::Remainder>,
    /// What findings add to the names of its copies and launches: the program's line, if it has said.
    place: String,
}

pub(crate) struct Process {
    caller: Caller,
    device: Device,
    observer: Observer,
    tests: Tests,
    threads: HashMap<u64, Thread>,
    code: modules::Code,
    graphs: graphs::Graphs,
    /// The texts of each link in progress.
    links: HashMap<u64, Vec<String>>,
    /// By their addresses on the device.
    mirrors: BTreeMap<u64, mirrors::Mirror>,
    /// Why some of a mirror could not be fetched in the current launch.
    unfetched: Arc<Mutex<Option<Refusal>>>,
    order: order::Order,
    guards: guards::Guards,
    /// Where each event was last recorded.
    events: HashMap<u64, Option<streams::Recorded>>,
    /// The most that was allocated at once, since the program last reset this.
    peak_bytes: u64,
    /// Copies give the host a mark for unwritten bytes, and not zeros.
    marks_unwritten: bool,
    limits: HashMap<u32, u64>,
    /// The constant strings that have been copied into the process.
    strings: HashMap<String, u64>,
    grid_workspace: Option<u64>,
    handles: u64,
    allocations: u64,
    has_primary_context: bool,
    /// A launch stopped early, and no wait has returned that yet.
    launch_failed: bool,
    /// Some work was left undone, in the test of this name or in none. What else goes wrong there may be no fault of the
    /// program's.
    derailed_in: Option<String>,
    /// How the current call ends, if not by returning its status.
    ending: Option<Request>,
}

impl Process {
    pub(crate) fn new(caller: Caller, settings: &Settings, observer: Observer, tests: Tests) -> Self {
        let mut device = Device::new(settings.arch);
        device.options = settings.options.clone();
        device.options.footprint = true;
        Self {
            caller,
            device,
            observer,
            tests,
            threads: HashMap::new(),
            code: modules::Code::default(),
            graphs: graphs::Graphs::default(),
            links: HashMap::new(),
            mirrors: BTreeMap::new(),
            unfetched: Arc::default(),
            order: order::Order::default(),
            guards: guards::Guards::default(),
            events: HashMap::new(),
            peak_bytes: 0,
            marks_unwritten: false,
            limits: HashMap::new(),
            strings: HashMap::new(),
            grid_workspace: None,
            handles: 0,
            allocations: 0,
            has_primary_context: false,
            launch_failed: false,
            derailed_in: None,
            ending: None,
        }
    }

    /// Answers calls until the process ends.
    pub(crate) fn serve(mut self) {
        while let Some(call) = self.caller.next_call() {
            if call.is_posted {
                self.code.register(&call);
                continue;
            }
            let status = self.answer(&call);
            let ending = self.ending.take().unwrap_or([protocol::RETURN, status.0.into(), 0, 0, 0]);
            if self.caller.finish(ending).is_err() {
                return;
            }
        }
    }

    fn answer(&mut self, call: &ApiCall) -> Status {
        if call.is_runtime {
            self.enter_runtime(call);
        }
        let outcome =
            TOPICS.iter().map(|topic| topic(self, call)).find(|outcome| !matches!(outcome, Err(Refusal::NotModelled)));
        let outcome = outcome.unwrap_or(Err(Refusal::NotModelled));
        let Err(refusal) = outcome.and(self.renew_guards()) else { return Status::SUCCESS };
        let (status, findings) = refusal.explain(call.name);
        findings.into_iter().for_each(|finding| self.report(finding));
        if call.is_runtime {
            self.thread(call).last_error = status;
        }
        status
    }

    /// Reports a finding that belongs to no launch.
    fn report(&mut self, mut finding: Finding) {
        self.weigh(std::slice::from_mut(&mut finding));
        (self.observer)(Event::Found(finding.into()));
    }

    /// Keeps what the emulator cannot do from being blamed on the program.
    fn weigh(&mut self, findings: &mut [Finding]) {
        let test = || self.tests.current().map(|test| test.name).unwrap_or_default();
        let is_derailed = self.derailed_in.as_ref().is_some_and(|name| *name == test());
        for finding in findings.iter_mut().filter(|finding| is_derailed && finding.is_fault()) {
            if matches!(finding.kind, Kind::InvalidCall | Kind::Uninitialised | Kind::OutOfBounds) {
                finding.severity = Severity::Warning;
                finding.notes.push("this may only follow from what was unsupported earlier".into());
            }
        }
        if findings.iter().any(|finding| finding.kind == Kind::Unsupported) {
            self.derailed_in = Some(test());
        }
    }

    fn thread(&mut self, call: &ApiCall) -> &mut Thread {
        self.threads.entry(call.thread).or_default()
    }

    fn new_handle(&mut self) -> u64 {
        self.handles += 1;
        FIRST_HANDLE + 16 * self.handles
    }

    /// Stores a new handle at `result`.
    fn issue(&mut self, result: u64) -> Result<u64> {
        let handle = self.new_handle();
        self.caller.write_u64(result, handle).map(|()| handle)
    }

    /// The address in the process of a copy of `text` that lasts.
    fn constant_string(&mut self, text: &str) -> Result<u64> {
        if let Some(&address) = self.strings.get(text) {
            return Ok(address);
        }
        let address = self.caller.leave_string(text)?;
        self.strings.insert(text.into(), address);
        Ok(address)
    }

    /// Makes the current call return `value`, which is no status of its own.
    fn return_value(&mut self, value: u64) {
        self.ending = Some([protocol::RETURN, value, 0, 0, 0]);
    }
}

/// The two 32-bit members that share a word.
fn halves(word: u64) -> [u32; 2] {
    [word as u32, (word >> 32) as u32]
}
