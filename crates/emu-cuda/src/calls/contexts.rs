//! The one device, and contexts, which all share its memory.

use super::{FIRST_HANDLE, Process, Refusal, Result, Status};
use crate::caller::ApiCall;

const PRIMARY: u64 = FIRST_HANDLE;

const RESOURCE_MULTIPROCESSORS: u32 = 1;
const RESOURCE_BYTES: usize = 144;

/// The usual stack size, `printf` buffer and heap, which the first three limits name.
const DEFAULT_LIMITS: [u64; 3] = [1 << 10, 1 << 20, 8 << 20];

pub(super) fn check_ordinal(ordinal: u64) -> Result {
    if ordinal as u32 == 0 { Ok(()) } else { Err(Status::INVALID_DEVICE.into()) }
}

impl Process {
    pub(super) fn contexts(&mut self, call: &ApiCall) -> Result {
        let [a, b, c, ..] = call.words;
        match call.name {
            "cuDeviceGetCount" | "cudaGetDeviceCount" => self.caller.write_u32(a, 1),
            "cuDeviceGet" => check_ordinal(b).and_then(|()| self.caller.write_u32(a, 0)),
            "cudaSetDevice" | "cudaInitDevice" => check_ordinal(a),
            "cuCtxGetDevice" if call.symbol == call.name && self.thread(call).contexts.is_empty() => {
                Err(Status::INVALID_CONTEXT.into())
            }
            "cuCtxGetDevice"
            | "cudaGetDevice"
            | "cudaChooseDevice"
            | "cuCtxGetFlags"
            | "cudaGetDeviceFlags"
            | "cuCtxGetCacheConfig"
            | "cudaDeviceGetCacheConfig"
            | "cuDeviceCanAccessPeer"
            | "cudaDeviceCanAccessPeer" => self.caller.write_u32(a, 0),
            "cuDevicePrimaryCtxRetain" => {
                check_ordinal(b)?;
                self.has_primary_context = true;
                self.caller.write_u64(a, PRIMARY)
            }
            "cuDevicePrimaryCtxGetState" => {
                self.caller.offer(b, &[0; 4])?;
                self.caller.offer(c, &u32::from(self.has_primary_context).to_ne_bytes())
            }
            "cuCtxCreate" => self.issue(a).map(|context| self.thread(call).contexts.push(context)),
            "cuCtxDestroy" => {
                self.thread(call).contexts.pop_if(|current| *current == a);
                Ok(())
            }
            "cuCtxPushCurrent" | "cuCtxSetCurrent" => {
                let contexts = &mut self.thread(call).contexts;
                contexts.pop_if(|_| call.name == "cuCtxSetCurrent");
                contexts.extend(Some(a).filter(|&context| context != 0));
                Ok(())
            }
            "cuCtxPopCurrent" => {
                let context = self.thread(call).contexts.pop().ok_or(Status::INVALID_CONTEXT)?;
                self.caller.offer(a, &context.to_ne_bytes())
            }
            "cuCtxGetCurrent" => {
                let context = self.current_context(call);
                self.caller.write_u64(a, context.unwrap_or(0))
            }
            "cuStreamGetCtx" => {
                let context = self.current_context(call);
                self.caller.write_u64(b, context.unwrap_or(PRIMARY))?;
                self.caller.offer(if call.symbol.contains("_v2") { c } else { 0 }, &[0; 8])
            }
            // A `CUdevResource` has its type first, and its count of multiprocessors at byte 96.
            "cuCtxGetDevResource" if c as u32 == RESOURCE_MULTIPROCESSORS => {
                self.caller.write(b, &[0; RESOURCE_BYTES])?;
                self.caller.write_u32(b, RESOURCE_MULTIPROCESSORS)?;
                self.caller.write_u32(b.wrapping_add(96), self.device.arch().multiprocessors())
            }
            "cuStreamGetGreenCtx" => self.caller.write_u64(b, 0),
            "cuCtxGetApiVersion" => self.caller.write_u32(b, 3020),
            "cuCtxGetId" => self.caller.write_u64(b, a.max(PRIMARY)),
            "cuCtxSetLimit" | "cudaDeviceSetLimit" => {
                self.limits.insert(a as u32, b);
                Ok(())
            }
            "cuCtxGetLimit" | "cudaDeviceGetLimit" => {
                let limit = self.limits.get(&(b as u32)).or(DEFAULT_LIMITS.get(b as u32 as usize));
                self.caller.write_u64(a, limit.copied().unwrap_or(0))
            }
            "cuDevicePrimaryCtxRelease"
            | "cuDevicePrimaryCtxReset"
            | "cuDevicePrimaryCtxSetFlags"
            | "cuCtxSetFlags"
            | "cuCtxSetCacheConfig"
            | "cuCtxSetSharedMemConfig"
            | "cuCtxResetPersistingL2Cache"
            | "cudaDeviceReset"
            | "cudaThreadExit"
            | "cudaSetDeviceFlags"
            | "cudaDeviceSetCacheConfig"
            | "cudaDeviceSetSharedMemConfig"
            | "cudaCtxResetPersistingL2Cache" => Ok(()),
            _ => Err(Refusal::NotModelled),
        }
    }

    /// The runtime makes the primary context current, unless it is only asked about the machine.
    pub(super) fn enter_runtime(&mut self, call: &ApiCall) {
        if !call.name.starts_with("cudaGet") && self.current_context(call).is_none() {
            self.has_primary_context = true;
            self.thread(call).contexts.push(PRIMARY);
        }
    }

    pub(super) fn require_context(&mut self, call: &ApiCall) -> Result {
        let mistake = "was called on a thread with no current context; call `cuCtxSetCurrent` there first";
        self.current_context(call).map(drop).ok_or_else(|| Refusal::Invalid(Status::INVALID_CONTEXT, mistake.into()))
    }

    fn current_context(&mut self, call: &ApiCall) -> Option<u64> {
        self.thread(call).contexts.last().copied()
    }
}
