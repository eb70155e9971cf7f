//! The libraries themselves: versions, errors, entry points and the calls that only we make.

use super::{Process, Refusal, Result, Status};
use crate::caller::ApiCall;
use crate::{builds, protocol};

/// CUDA 13.99, which no real driver serves, so that what programs cache under it stays apart.
const DRIVER_VERSION: u32 = 13_990;
const RUNTIME_VERSION: u32 = 13_000;
const CUPTI_NOT_SUPPORTED: u32 = 27;

/// The functions whose later versions take other arguments, and the CUDA that brought the second.
const CHANGED: [(&str, u32); 2] = [("cuGetProcAddress", 12_000), ("cuStreamGetCtx", 12_050)];

impl Process {
    pub(super) fn library(&mut self, call: &ApiCall) -> Result {
        let [a, b, c, d, e, ..] = call.words;
        match call.name {
            "cuInit" | "cuProfilerStart" | "cuProfilerStop" | "cudaProfilerStart" | "cudaProfilerStop" => Ok(()),
            "cuDriverGetVersion" | "cudaDriverGetVersion" => self.caller.write_u32(a, DRIVER_VERSION),
            "cudaRuntimeGetVersion" => self.caller.write_u32(a, RUNTIME_VERSION),
            "cuGetErrorName" | "cuGetErrorString" => {
                let Some([name, _, words]) = Status(a as u32).texts() else {
                    return self.caller.write_u64(b, 0).and(Err(Status::INVALID_VALUE.into()));
                };
                let text = self.constant_string(if call.name == "cuGetErrorName" { name } else { words })?;
                self.caller.write_u64(b, text)
            }
            "cudaGetErrorName" | "cudaGetErrorString" => {
                let [_, name, words] = Status(a as u32).texts().unwrap_or(["unrecognized error code"; 3]);
                let text = self.constant_string(if call.name == "cudaGetErrorName" { name } else { words })?;
                self.return_value(text);
                Ok(())
            }
            "cudaGetLastError" | "cudaPeekAtLastError" => {
                let last = &mut self.thread(call).last_error;
                let status = if call.name == "cudaGetLastError" { std::mem::take(last) } else { *last };
                self.return_value(status.0.into());
                Ok(())
            }
            "cuGetProcAddress" if call.symbol == call.name => match self.look_up(call, a, c as u32, b, 0)? {
                true => Ok(()),
                false => Err(Status::NOT_FOUND.into()),
            },
            "cuGetProcAddress" | "cudaGetDriverEntryPointByVersion" => self.look_up(call, a, c as u32, b, e).map(drop),
            "cudaGetDriverEntryPoint" => self.look_up(call, a, RUNTIME_VERSION, b, d).map(drop),
            "cuGetExportTable" | "cudaGetExportTable" => Err(Refusal::unsupported(
                "the program holds NVIDIA's own CUDA runtime or one of its libraries (cuBLAS, cuDNN, NCCL and the like), \
                 which use the driver's undocumented `cuGetExportTable`",
                format!(
                    "do without those libraries, and rebuild with `nvcc {}`; `heedful emulate --nvcc-flags` prints every flag",
                    crate::rebuild_flags(self.device.arch())
                ),
            )),
            "cuLogsRegisterCallback" | "cudaLogsRegisterCallback" => self.caller.offer(c, &[1; 8]),
            "cuLogsUnregisterCallback" | "cudaLogsUnregisterCallback" => Ok(()),
            // PyTorch's profiler starts CUPTI whatever it is to record, and does without. NVIDIA's own would crash.
            "cuptiGetResultString" => {
                self.constant_string("CUPTI_ERROR_NOT_SUPPORTED").and_then(|text| self.caller.write_u64(b, text))
            }
            name if name.starts_with("cupti") => Err(Status(CUPTI_NOT_SUPPORTED).into()),
            "heedfulStartNvcc" => self.start_nvcc(a as u32, b, c, d),
            "heedfulKeepSource" => self.keep_source(a),
            "heedfulUnsupported" => Err(Refusal::unsupported(self.caller.read_string(a)?, self.caller.read_string(b)?)),
            _ => Err(Refusal::NotModelled),
        }
    }

    /// Before its `main`, a process can change its arguments but not their count. The rest go through the environment.
    fn start_nvcc(&mut self, count: u32, list: u64, appended: u64, setenv: u64) -> Result {
        let pointers = self.caller.read_u64s(list, count.into())?;
        let given: Vec<_> = pointers.iter().map(|&pointer| self.caller.read_string(pointer)).collect::<Result<_>>()?;
        let appended = if appended == 0 { String::new() } else { self.caller.read_string(appended)? };
        let mut arguments: Vec<_> = given.iter().cloned().chain(appended.split_whitespace().map(From::from)).collect();
        let added = builds::amend_nvcc(&mut arguments, self.device.arch());
        for (index, (amended, _)) in (0..).zip(arguments.iter().zip(&given)).filter(|(_, (new, old))| new != old) {
            let text = self.constant_string(amended)?;
            self.caller.write_u64(list + 8 * index, text)?;
        }
        let name = self.constant_string(&protocol::NVCC_VARIABLE.to_string_lossy())?;
        let value = self.constant_string(&[&arguments[given.len()..], &added].concat().join(" "))?;
        self.ending = Some([protocol::CALL_BACK, setenv, name, value, 1]);
        Ok(())
    }

    /// Points the pointer at `slot` to a source that says in which file it can be read.
    fn keep_source(&mut self, slot: u64) -> Result {
        let [source] = self.caller.read_words(slot)?;
        // With no file, findings show the PTX and the source's line numbers.
        let Ok(source) = builds::keep_source(&self.caller.read_string(source)?) else { return Ok(()) };
        self.caller.leave_string(&source).and_then(|source| self.caller.write_u64(slot, source))
    }

    /// Stores the address of a driver function, or null, and says whether there is one.
    fn look_up(&mut self, call: &ApiCall, name: u64, version: u32, result: u64, verdict: u64) -> Result<bool> {
        let name = self.caller.read_string(name)?;
        let is_first = CHANGED.iter().any(|&(changed, since)| changed == name && version < since);
        let suffixes = if is_first { &[""][..] } else { &["_v4", "_v3", "_v2", ""] };
        let address = suffixes.iter().find_map(|suffix| call.address_of(&format!("{name}{suffix}")));
        self.caller.write_u64(result, address.unwrap_or(0))?;
        self.caller.offer(verdict, &u32::from(address.is_none()).to_ne_bytes())?;
        Ok(address.is_some())
    }
}
