//! An NVIDIA GPU: through device pointers as `cuda`, through host slices as `cuda-host`, and emulated as `emu`.

use std::sync::Arc;
use std::time::Duration;

use heedful::cuda::DeviceView;
use heedful::{Attention, DType, Device, Error, Result};
use heedful_cuda::{Buffer, Gpu, OwnedStream, Plan, Workspace};

use super::{Candidate, Limits, Subject};
use crate::rig::Call;
use crate::suite::Test;

/// A call may have to wait while the driver compiles kernels for all the others.
const LIMITS: Limits =
    Limits { dtypes: &[DType::BF16, DType::F16], head_dim: 256, patience: Duration::from_secs(30), ..Limits::ALL };

#[cfg(feature = "emu")]
const EMULATED: Limits = Limits { patience: Limits::ALL.patience, emulated: true, ..LIMITS };

pub(super) fn candidates() -> Vec<Candidate> {
    // Host slices reach the same kernels, so only what concerns copying them is tested again.
    let concerns_copying = |test: &Test| {
        test.name.contains("strides")
            || test.name.ends_with("_is_refused")
            || matches!(test.name, "zero_length" | "limits_are_exact" | "calls_from_two_threads")
    };
    let (pointers, slices) =
        (Gpu::open(0).map(|gpu| Pointers { gpu, limits: LIMITS }), Device::open("cuda").map(Slices));
    vec![
        Candidate { name: "cuda".into(), subject: pointers.map(|it| Arc::new(it) as _), runs: |_| true },
        Candidate { name: "cuda-host".into(), subject: slices.map(|it| Arc::new(it) as _), runs: concerns_copying },
        #[cfg(feature = "emu")]
        Candidate {
            name: "emu".into(),
            subject: Gpu::emulated("sm_90a").map(|gpu| Arc::new(Pointers { gpu, limits: EMULATED }) as _),
            // Tens of thousands of tiles would take hours, and test only the limits of a real grid.
            runs: |test| {
                !matches!(
                    test.name,
                    "many_sequences" | "many_heads" | "many_sequences_and_heads" | "offsets_past_31_bits"
                )
            },
        },
    ]
}

struct Slices(Device);

impl Subject for Slices {
    fn limits(&self) -> Limits {
        LIMITS
    }

    fn forward(&self, call: &mut Call) -> Result<()> {
        call.on_host(|attention, out, lse| self.0.forward(attention, out, lse))
    }
}

/// Uploads all of a call's memory as it lies, so that the kernels meet its strides, offsets and poison.
struct Pointers {
    gpu: Gpu,
    limits: Limits,
}

impl Pointers {
    fn plan(&self, call: &Call, memory: &Buffer) -> Result<Plan> {
        let address = |byte: usize| memory.address() + byte as u64;
        let [q, k, v, out] = call.tensors.map(|region| DeviceView::new(address(region.first), region.layout));
        self.gpu.plan(&Attention::new(q?, k?, v?, call.case.options)?, out?, call.lse.map(|lse| address(lse.first)))
    }

    /// The memory that `plan` names must outlive this call.
    fn run(&self, plan: &Plan, workspace: Option<Workspace>) -> Result<()> {
        let stream = self.gpu.stream()?;
        // SAFETY: only this call uses the stream, the plan's memory and the workspace, and it waits before it returns.
        unsafe { self.gpu.launch(plan, stream.as_stream(), workspace) }.and(stream.synchronize())
    }

    /// Lends exactly the bytes that `plan` asks for: full of NaN, at an odd address, and between guards.
    fn run_in_lent_workspace(&self, plan: &Plan) -> Result<()> {
        const GUARD: usize = 1025;
        let bytes = plan.workspace_bytes();
        let mut contents = vec![0xFFu8; GUARD + bytes + GUARD];
        let buffer = self.gpu.upload(&contents)?;
        self.run(plan, Some(Workspace { address: buffer.address() + GUARD as u64, bytes }))?;
        buffer.download(&mut contents)?;
        if contents[..GUARD].iter().chain(&contents[GUARD + bytes..]).any(|&byte| byte != 0xFF) {
            return Err(Error::DeviceFailure {
                device: "cuda".into(),
                reason: "it wrote outside its workspace".into(),
            });
        }
        Ok(())
    }

    /// A small kernel ends before the next is launched. Some milliseconds of other work in each stream let calls pile
    /// up behind it, and then run side by side.
    fn hold_up(&self, streams: &[OwnedStream], scratch: &Buffer) -> Result<()> {
        let (driver, words) = (self.gpu.driver(), scratch.bytes() / size_of::<u32>());
        let mut turns = (0..128).flat_map(|_| streams);
        // SAFETY: the words are those of `scratch`, which nothing reads, and freeing a buffer waits for the GPU.
        turns.try_for_each(|stream| unsafe { driver.fill(scratch.address(), 0, words, stream.as_stream()) })
    }
}

impl Subject for Pointers {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn forward(&self, call: &mut Call) -> Result<()> {
        let memory = self.gpu.upload(call.memory.bytes())?;
        let result = self.plan(call, &memory).and_then(|plan| {
            if call.case.lends_workspace { self.run_in_lent_workspace(&plan) } else { self.run(&plan, None) }
        });
        result.and(memory.download(call.memory.bytes_mut()))
    }

    fn forward_together(&self, queues: &mut [Vec<Call>]) -> Result<()> {
        let streams = queues.iter().map(|_| self.gpu.stream()).collect::<Result<Vec<_>>>()?;
        let mut jobs = Vec::new();
        for (queue, stream) in queues.iter_mut().zip(&streams) {
            for call in queue {
                let memory = self.gpu.upload(call.memory.bytes())?;
                jobs.push((self.plan(call, &memory)?, stream, memory, call));
            }
        }

        let scratch = self.gpu.alloc(64 << 20)?;
        if !self.limits.emulated {
            self.hold_up(&streams, &scratch)?;
        }
        for (plan, stream, ..) in &jobs {
            // SAFETY: each plan names only its own job's memory, and freeing a buffer waits for the GPU.
            unsafe { self.gpu.launch(plan, stream.as_stream(), None) }?;
        }
        streams.iter().try_for_each(OwnedStream::synchronize)?;
        jobs.into_iter().try_for_each(|(_, _, memory, call)| memory.download(call.memory.bytes_mut()))
    }
}
