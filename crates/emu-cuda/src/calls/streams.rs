//! Streams and events. Work is done in the order in which it is issued, which every stream allows.

use std::time::Instant;

use super::graphs::Work;
use super::order::Clock;
use super::{Process, Refusal, Result, Status};
use crate::caller::ApiCall;

const NON_BLOCKING: u32 = 1;

/// Where an event was recorded.
#[derive(Clone)]
pub(super) struct Recorded {
    time: Instant,
    clock: Clock,
    /// The capture that its stream was in.
    capture: Option<u64>,
}

impl Process {
    pub(super) fn streams(&mut self, call: &ApiCall) -> Result {
        let [a, b, c, ..] = call.words;
        let name = call.stem();
        match name {
            "CtxSynchronize" | "DeviceSynchronize" | "ThreadSynchronize" => {
                self.order.wait_for_all();
                self.last_failure()
            }
            // A query always finds the work done, which is as good as a wait.
            "StreamSynchronize" | "StreamQuery" => {
                self.order.wait_for(call.stream(a));
                self.last_failure()
            }
            "EventSynchronize" | "EventQuery" => {
                let clock = self.event(a)?.as_ref().map(|recorded| recorded.clock.clone());
                self.order.wait_until(&clock.unwrap_or_default());
                self.last_failure()
            }
            "StreamCreate" | "StreamCreateWithFlags" | "StreamCreateWithPriority" => {
                let has_flags = call.name != "cudaStreamCreate";
                let stream = call.stream(self.issue(a)?);
                self.order.non_blocking.extend((has_flags && b as u32 & NON_BLOCKING != 0).then_some(stream));
                Ok(())
            }
            "StreamWaitEvent" => {
                match self.event(b)?.clone() {
                    Some(Recorded { capture: Some(capture), .. }) => self.graphs.join(call.stream(a), capture),
                    Some(Recorded { clock, .. }) => self.order.make_wait(call.stream(a), &clock),
                    None => {}
                }
                Ok(())
            }
            "StreamDestroy" | "StreamAttachMemAsync" | "StreamSetAttribute" | "ThreadExchangeStreamCaptureMode" => {
                Ok(())
            }
            "StreamGetFlags" => self.caller.write_u32(b, self.order.non_blocking.contains(&call.stream(a)).into()),
            "StreamGetPriority" | "StreamGetDevice" => self.caller.write_u32(b, 0),
            "StreamGetId" => self.caller.write_u64(b, a),
            "CtxGetStreamPriorityRange" | "DeviceGetStreamPriorityRange" => {
                self.caller.offer(a, &[0; 4]).and_then(|()| self.caller.offer(b, &[0; 4]))
            }
            "LaunchHostFunc" | "StreamAddCallback" if b == 0 => {
                Err(Refusal::invalid("was given no function; pass one"))
            }
            "LaunchHostFunc" | "StreamAddCallback" => {
                let work = Work::Host { function: b, data: c, is_callback: name == "StreamAddCallback" };
                self.perform(call, call.stream(a), vec![work])
            }
            "EventCreate" | "EventCreateWithFlags" => self.issue(a).map(|event| _ = self.events.insert(event, None)),
            "EventRecord" | "EventRecordWithFlags" => {
                let stream = call.stream(b);
                let (clock, capture) = (self.order.now(stream).clone(), self.graphs.capture_of(stream));
                self.event(a).map(|recorded| *recorded = Some(Recorded { time: Instant::now(), clock, capture }))
            }
            "EventElapsedTime" => {
                let mut time = |event| self.event(event).map(|recorded| recorded.as_ref().map(|it| it.time));
                let (start, end) = time(b)?.zip(time(c)?).ok_or(Status::INVALID_HANDLE)?;
                let seconds = (end - start).as_secs_f32() - (start - end).as_secs_f32();
                self.caller.write_u32(a, (1e3 * seconds).to_bits())
            }
            "EventDestroy" => self.event(a).map(drop).map(|()| _ = self.events.remove(&a)),
            _ => Err(Refusal::NotModelled),
        }
    }

    /// Fails once after a launch that stopped early. A GPU would go on failing, which would hide the later launches.
    pub(super) fn last_failure(&mut self) -> Result {
        if std::mem::take(&mut self.launch_failed) { Err(Status::LAUNCH_FAILED.into()) } else { Ok(()) }
    }

    fn event(&mut self, handle: u64) -> Result<&mut Option<Recorded>> {
        let mistake = || format!("was given {handle:#x}, which is no live event; create one first");
        self.events.get_mut(&handle).ok_or_else(|| Refusal::Invalid(Status::INVALID_HANDLE, mistake()))
    }
}
