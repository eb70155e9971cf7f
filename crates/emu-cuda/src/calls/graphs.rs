//! Graphs that are captured from streams. Their work is kept in the order of the calls, which every graph allows.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use heedful_emu::Launch;

use super::functions::Function;
use super::order::Stream;
use super::{Process, Refusal, Result, Status};
use crate::caller::ApiCall;
use crate::protocol::CALL_BACK;

#[derive(Clone)]
pub(super) enum Work {
    Launch(Function, Launch),
    Copy(ApiCall),
    /// A host function, or the older sort that is also told its stream and a status.
    Host {
        function: u64,
        data: u64,
        is_callback: bool,
    },
}

/// Work that follows a host function.
pub(super) type Remainder = (Stream, Vec<Work>);

#[derive(Default)]
struct Graph {
    work: Vec<Work>,
    /// What was freed during the capture, and so must last as long as the graph.
    temporaries: Vec<u64>,
}

struct Capture {
    thread: u64,
    /// The one that began it, and then those that have waited for its events.
    streams: Vec<Stream>,
    graph: Graph,
}

#[derive(Default)]
pub(super) struct Graphs {
    captures: HashMap<u64, Capture>,
    /// Graphs and their instances, by handle.
    kept: HashMap<u64, Arc<Graph>>,
    /// What was allocated during a capture. No pool gives it out again.
    pub allocations: HashSet<u64>,
}

impl Graphs {
    pub(super) fn capture_of(&self, stream: Stream) -> Option<u64> {
        self.captures.iter().find_map(|(&id, capture)| capture.streams.contains(&stream).then_some(id))
    }

    pub(super) fn note_allocation(&mut self, address: u64) {
        self.allocations.extend((!self.captures.is_empty()).then_some(address));
    }

    pub(super) fn join(&mut self, stream: Stream, id: u64) {
        if let Some(capture) = self.captures.get_mut(&id).filter(|capture| !capture.streams.contains(&stream)) {
            capture.streams.push(stream);
        }
    }

    fn being_captured(&mut self, stream: Stream) -> Option<&mut Graph> {
        self.captures.values_mut().find(|capture| capture.streams.contains(&stream)).map(|capture| &mut capture.graph)
    }

    fn get(&self, handle: u64) -> Result<Arc<Graph>> {
        let mistake = || format!("was given {handle:#x}, which is no live graph; capture one first");
        self.kept.get(&handle).cloned().ok_or_else(|| Refusal::Invalid(Status::INVALID_HANDLE, mistake()))
    }
}

impl Process {
    /// It comes before the other topics, since some of their calls mean something else during a capture.
    pub(super) fn graphs(&mut self, call: &ApiCall) -> Result {
        let [a, b, c, ..] = call.words;
        let capture = self.graphs.capture_of(call.stream(a));
        match call.stem() {
            "StreamBeginCapture" if capture.is_some() => {
                Err(Refusal::invalid("was given a stream that is being captured"))
            }
            "StreamBeginCapture" => {
                let (id, streams) = (self.new_handle(), vec![call.stream(a)]);
                self.graphs.captures.insert(id, Capture { thread: call.thread, streams, graph: Graph::default() });
                Ok(())
            }
            "StreamEndCapture" => {
                let capture = capture.and_then(|id| self.graphs.captures.remove(&id));
                let capture =
                    capture.ok_or_else(|| Refusal::invalid("was called with no capture begun on its stream"))?;
                self.keep_graph(b, capture.graph.into())
            }
            "StreamIsCapturing" => self.caller.write_u32(b, capture.is_some().into()),
            "StreamGetCaptureInfo" => {
                self.caller.write_u32(b, capture.is_some().into())?;
                capture.map_or(Ok(()), |id| self.caller.offer(c, &id.to_ne_bytes()))
            }
            "GraphGetNodes" if b == 0 => {
                self.graphs.get(a).and_then(|it| self.caller.write_u64(c, it.work.len() as u64))
            }
            "GraphInstantiate" | "GraphInstantiateWithFlags" => {
                self.graphs.get(b).and_then(|it| self.keep_graph(a, it))
            }
            "GraphUpload" => self.graphs.get(a).map(drop),
            "GraphLaunch" => self.graphs.get(a).and_then(|it| self.perform(call, call.stream(b), it.work.clone())),
            "heedfulResume" => {
                let (stream, work) = self.thread(call).suspended.pop().ok_or(Status::INVALID_VALUE)?;
                self.perform(call, stream, work)
            }
            "GraphDestroy" | "GraphExecDestroy" => {
                self.graphs.get(a)?;
                let last = self.graphs.kept.remove(&a).and_then(Arc::into_inner).unwrap_or_default();
                last.temporaries.into_iter().try_for_each(|address| self.free(address))
            }
            "MemFreeAsync" | "FreeAsync" => {
                let graph = self.graphs.being_captured(call.stream(b)).ok_or(Refusal::NotModelled)?;
                graph.temporaries.push(a);
                Ok(())
            }
            "StreamSynchronize" if capture.is_some() => Err(during_capture()),
            "CtxSynchronize" | "DeviceSynchronize"
                if self.graphs.captures.values().any(|it| it.thread == call.thread) =>
            {
                Err(during_capture())
            }
            _ => Err(Refusal::NotModelled),
        }
    }

    /// Does the work on `stream`, or keeps it if that is being captured. A host function runs in the process, so it
    /// ends the call, and the stand-in then calls `heedfulResume` for the rest.
    pub(super) fn perform(&mut self, call: &ApiCall, stream: Stream, work: Vec<Work>) -> Result {
        if let Some(graph) = self.graphs.being_captured(stream) {
            graph.work.extend(work);
            return Ok(());
        }
        let mut work = work.into_iter();
        while let Some(next) = work.next() {
            match next {
                Work::Launch(function, launch) => self.start(call, stream, &function, launch, None)?,
                Work::Copy(copy) => self.copy_on(stream, &copy)?,
                Work::Host { function, data, is_callback } => {
                    self.order.wait_for(stream);
                    // A host function ignores its second argument, but for the one that replays PyTorch's operations.
                    let [first, second] = if is_callback { [stream.handle(), 0] } else { [data, stream.handle()] };
                    self.ending = Some([CALL_BACK, function, first, second, data]);
                    self.thread(call).suspended.push((stream, work.collect()));
                    break;
                }
            }
        }
        Ok(())
    }

    fn keep_graph(&mut self, result: u64, graph: Arc<Graph>) -> Result {
        self.issue(result).map(|handle| _ = self.graphs.kept.insert(handle, graph))
    }
}

fn during_capture() -> Refusal {
    Refusal::invalid("was called during a capture; end that first")
}
