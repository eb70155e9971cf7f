//! Graphs that are captured from streams. Their work is kept in the order of the calls, which every graph allows.

use std::collections::HashMap;

use heedful_emu::Launch;

use super::functions::Function;
use super::{Process, Refusal, Result, Status};
use crate::caller::Call;

/// Copies and fills whose words say all there is to them, so that they can be done later.
const DEFERRABLE: [&str; 6] = ["cudaMemcpy", "cudaMemset", "cuMemcpyAsync", "cuMemcpyHto", "cuMemcpyDto", "cuMemsetD"];

#[derive(Clone)]
pub(super) enum Work {
    Launch(Function, Launch),
    Copy(Call),
}

/// Graphs and their instances, by handle.
pub(super) type Graphs = HashMap<u64, Vec<Work>>;

impl Process {
    /// It comes before the other topics, since a thread that is capturing has its work kept, whatever the stream.
    pub(super) fn graphs(&mut self, call: &Call) -> Result {
        let ([a, b, ..], is_capturing) = (call.words, self.thread(call).captured.is_some());
        match call.stem() {
            "StreamBeginCapture" if is_capturing => Err(unsupported("a second capture on one thread")),
            "StreamBeginCapture" => {
                self.thread(call).captured = Some(Vec::new());
                Ok(())
            }
            "StreamEndCapture" => {
                let work = self.thread(call).captured.take();
                self.keep_graph(
                    b,
                    work.ok_or_else(|| Refusal::invalid("was called with no capture begun on its thread"))?,
                )
            }
            "StreamIsCapturing" | "StreamGetCaptureInfo" => self.caller.write_u32(b, is_capturing.into()),
            "GraphInstantiate" | "GraphInstantiateWithFlags" => self.graph(b).and_then(|work| self.keep_graph(a, work)),
            "GraphUpload" => self.graph(a).map(drop),
            "GraphLaunch" => self.graph(a)?.into_iter().try_for_each(|work| self.submit(call, work)),
            "GraphDestroy" | "GraphExecDestroy" => self.graph(a).map(|_| _ = self.graphs.remove(&a)),
            _ if !is_capturing => Err(Refusal::NotModelled),
            "CtxSynchronize" | "DeviceSynchronize" => {
                Err(Refusal::invalid("was called during a capture; end that first"))
            }
            name if name.ends_with("Async") && DEFERRABLE.iter().any(|start| call.name.starts_with(start)) => {
                self.submit(call, Work::Copy(*call))
            }
            name if name.ends_with("Async") || ["LaunchHostFunc", "StreamAddCallback"].contains(&name) => {
                Err(unsupported(&format!("capturing `{}`", call.name)))
            }
            _ => Err(Refusal::NotModelled),
        }
    }

    /// Does the work now, unless the calling thread is capturing.
    pub(super) fn submit(&mut self, call: &Call, work: Work) -> Result {
        match (&mut self.thread(call).captured, work) {
            (Some(captured), work) => captured.push(work),
            (None, Work::Launch(function, launch)) => self.start(&function, launch, None)?,
            (None, Work::Copy(copy)) => self.copies(&copy)?,
        }
        Ok(())
    }

    fn keep_graph(&mut self, result: u64, work: Vec<Work>) -> Result {
        self.issue(result).map(|handle| _ = self.graphs.insert(handle, work))
    }

    fn graph(&self, handle: u64) -> Result<Vec<Work>> {
        let mistake = || format!("was given {handle:#x}, which is no live graph; capture one first");
        self.graphs.get(&handle).cloned().ok_or_else(|| Refusal::Invalid(Status::INVALID_HANDLE, mistake()))
    }
}

fn unsupported(what: &str) -> Refusal {
    Refusal::unsupported(format!("{what} is not modelled"), "do it outside the capture")
}
