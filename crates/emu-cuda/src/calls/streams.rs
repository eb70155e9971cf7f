//! Streams and events. Work is done in the order in which it is issued, which every stream allows.

use std::time::Instant;

use super::{Process, Refusal, Result, Status};
use crate::caller::Call;
use crate::protocol::CALL_BACK;

impl Process {
    pub(super) fn streams(&mut self, call: &Call) -> Result {
        let [a, b, c, ..] = call.words;
        let name = call.stem();
        match name {
            "CtxSynchronize" | "DeviceSynchronize" | "ThreadSynchronize" | "StreamSynchronize" | "StreamQuery"
            | "EventSynchronize" | "EventQuery" => self.wait(),
            "StreamCreate" | "StreamCreateWithFlags" | "StreamCreateWithPriority" => self.issue(a).map(drop),
            "StreamDestroy"
            | "StreamWaitEvent"
            | "StreamAttachMemAsync"
            | "StreamSetAttribute"
            | "ThreadExchangeStreamCaptureMode" => Ok(()),
            "StreamGetFlags" | "StreamGetPriority" | "StreamGetDevice" => self.caller.write_u32(b, 0),
            "StreamGetId" => self.caller.write_u64(b, a),
            "CtxGetStreamPriorityRange" | "DeviceGetStreamPriorityRange" => {
                self.caller.offer(a, &[0; 4]).and_then(|()| self.caller.offer(b, &[0; 4]))
            }
            "LaunchHostFunc" | "StreamAddCallback" if b == 0 => {
                Err(Refusal::invalid("was given no function; pass one"))
            }
            "LaunchHostFunc" | "StreamAddCallback" => {
                let first = if name == "LaunchHostFunc" { c } else { a };
                self.ending = Some([CALL_BACK, b, first, Status::SUCCESS.0.into(), c]);
                Ok(())
            }
            "EventCreate" | "EventCreateWithFlags" => self.issue(a).map(|event| _ = self.events.insert(event, None)),
            "EventRecord" | "EventRecordWithFlags" => self.event(a).map(|recorded| *recorded = Some(Instant::now())),
            "EventElapsedTime" => {
                let (start, end) = self.event(b).copied()?.zip(*self.event(c)?).ok_or(Status::INVALID_HANDLE)?;
                let seconds = (end - start).as_secs_f32() - (start - end).as_secs_f32();
                self.caller.write_u32(a, (1e3 * seconds).to_bits())
            }
            "EventDestroy" => self.event(a).map(drop).map(|()| _ = self.events.remove(&a)),
            _ => Err(Refusal::NotModelled),
        }
    }

    /// Fails once after a launch that stopped early. A GPU would go on failing, which would hide the later launches.
    fn wait(&mut self) -> Result {
        if std::mem::take(&mut self.launch_failed) { Err(Status::LAUNCH_FAILED.into()) } else { Ok(()) }
    }

    fn event(&mut self, handle: u64) -> Result<&mut Option<Instant>> {
        let mistake = || format!("was given {handle:#x}, which is no live event; create one first");
        self.events.get_mut(&handle).ok_or_else(|| Refusal::Invalid(Status::INVALID_HANDLE, mistake()))
    }
}
