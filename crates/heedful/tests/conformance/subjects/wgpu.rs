//! The first adapter of Metal or Vulkan: through buffers as `wgpu`, and through host slices as `wgpu-host`.
//!
//! It also runs the kernels of other adapters: as `wgpu-apple` those of Apple's GPUs, and as `wgpu-least` those for no
//! subgroups and the least workgroup memory, in short rounds. `wgpu-matrices` has only f16, on cooperative matrices even
//! where software imitates them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use heedful::wgpu::{BufferView, Gpu};
use heedful::{DType, Device, Error, Merge, Result, View};
use heedful_wgpu::{Matrices, Profile, adapters, wgpu};
use log::{Level, LevelFilter, Log, Metadata, Record};

use super::{Candidate, Limits, Subject};
use crate::rig::{Job, Operation, Region, Role, SETTINGS, view_parts};
use crate::suite::Test;

pub(super) fn candidates() -> Vec<Candidate> {
    let is_software = listen_while(|| adapters().is_ok_and(|adapters| adapters[0].is_software()));
    let limits = Limits { emulated: is_software, compiles: !is_software, ..Limits::ALL };
    let buffers = |gpu| Buffers { gpu, limits: Limits { checks_tables: false, ..limits } };
    // Host slices reach the same kernels. Only they can have offsets past what a binding spans, by being gathered.
    let concerns_copying = |test: &Test| {
        test.name.contains("strides")
            || test.name.ends_with("_is_refused")
            || matches!(test.group, "tables" | "far")
            || matches!(test.name, "zero_length" | "calls_from_two_threads")
    };
    // Each of these takes one or two kernels for a pass, and a software driver seconds for each.
    let is_sampled = |test: &Test| matches!(test.name, "stale_state" | "calls_at_once");
    let of_another = |name, profile| Candidate {
        runs: if SETTINGS.full {
            |test| !matches!(test.group, "far" | "merge" | "indexer" | "append" | "quantise")
        } else {
            is_sampled
        },
        ..Candidate::new(name, imitating(profile).map(buffers))
    };
    let reaches_matrices = |test: &Test| !matches!(test.group, "far" | "merge" | "indexer" | "append" | "quantise");
    let in_f16 = |gpu| {
        let (dtypes, borrowed_dtypes) = (&[DType::F16], &[DType::BF16, DType::F32]);
        Buffers { gpu, limits: Limits { dtypes, borrowed_dtypes, checks_tables: false, ..limits } }
    };
    let least = Profile { workgroup_bytes: 16 << 10, subgroup_size: 1, round_elements: 1 << 14, ..Profile::APPLE };
    vec![
        Candidate { runs: |test| test.group != "far", ..Candidate::new("wgpu", Gpu::open(0).map(buffers)) },
        Candidate { runs: concerns_copying, ..Candidate::on_slices("wgpu-host", Device::open("wgpu"), limits) },
        Candidate { runs: reaches_matrices, ..Candidate::new("wgpu-matrices", with_matrices().map(in_f16)) },
        of_another("wgpu-apple", Profile::APPLE),
        Candidate { needs_full: true, ..of_another("wgpu-least", least) },
    ]
}

fn with_matrices() -> Result<Gpu> {
    let gpu = Gpu::open(0)?;
    let own = Matrices::of_device(gpu.device()).ok_or_else(|| failure("the adapter has no cooperative matrices"))?;
    Ok(Gpu::with_profile(gpu.device(), gpu.queue(), Profile { matrices: Some(own), ..Profile::of(gpu.device()) }))
}

fn imitating(profile: Profile) -> Result<Gpu> {
    let gpu = Gpu::open(0)?;
    let has_subgroups = profile.subgroup_size == 1 || gpu.device().features().contains(wgpu::Features::SUBGROUP);
    if !has_subgroups || (gpu.device().limits().max_compute_workgroup_storage_size as usize) < profile.workgroup_bytes {
        return Err(failure("the adapter has too little for those kernels"));
    }
    // A Vulkan driver that has matrices of Apple's shape, in subgroups that are no larger, runs those kernels too.
    let matrices = profile.matrices.zip(Matrices::of_device(gpu.device())).and_then(|(theirs, own)| {
        let can_run = own.side == theirs.side && own.subgroup_size <= theirs.subgroup_size;
        can_run.then_some(Matrices { are_emulated: own.are_emulated, ..theirs })
    });
    Ok(Gpu::with_profile(gpu.device(), gpu.queue(), Profile { matrices, ..profile }))
}

fn failure(reason: impl ToString) -> Error {
    Error::DeviceFailure { device: "wgpu".into(), reason: reason.to_string() }
}

/// Uploads all of a call's memory as one buffer, so that the kernels meet its strides, offsets and poison.
struct Buffers {
    gpu: Gpu,
    limits: Limits,
}

impl Buffers {
    fn submit(&self, Job { operation, tensors, .. }: &Job, memory: &wgpu::Buffer) -> Result<()> {
        let view = |region: Region| BufferView::new(memory, region.first as u64, region.layout);
        let (out, lse) = (|| view(tensors[Role::Out]), tensors.get(Role::Lse).map(view).transpose()?);
        match operation {
            Operation::Forward(options) => self.gpu.forward(&tensors.attention(*options, view)?, &out()?, lse.as_ref()),
            Operation::Backward(options) => {
                self.gpu.backward(&tensors.backward(*options, view)?, &tensors.gradients(view)?)
            }
            Operation::BlockMask(options, sizes) => {
                self.gpu.block_mask(&tensors.masking(*options, *sizes, view)?, &view(tensors[Role::BlockMask])?)
            }
            Operation::Append { interleaved } => {
                self.gpu.append(&tensors.append(*interleaved, view)?, &tensors.appended(view)?)
            }
            Operation::Indexer(options) => self.gpu.indexer(&tensors.indexer(options, view)?, &out()?),
            Operation::Merge(parts) => self.gpu.merge(&Merge::new(&view_parts(parts, view)?)?, &out()?, lse.as_ref()),
        }
    }
}

impl Subject for Buffers {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let memory = self.gpu.upload(&View::vector::<i32>(bytemuck::cast_slice(job.memory.bytes())))?;
        let result = self.submit(job, memory.buffer());
        self.gpu.download(memory.buffer(), job.memory.bytes_mut())?;
        LISTENER.take().map_or(result, |complaint| Err(failure(complaint)))
    }
}

/// Hears wgpu's warnings and errors, among which are the messages of Vulkan's validation layer.
struct Listener {
    unclaimed: Mutex<Option<String>>,
    has_heard_any: AtomicBool,
}

/// The loader's remarks on what is installed, and a warning about how the driver's functions are looked up, which comes
/// on NVIDIA's driver while wgpu opens a device. The line that names a message's objects comes on its own.
const NOT_ABOUT_CALLS: [&str; 3] =
    ["[Loader Message", "objects: (type: INSTANCE", "[WARNING-vkGetDeviceProcAddr-device"];

static LISTENER: Listener = Listener { unclaimed: Mutex::new(None), has_heard_any: AtomicBool::new(false) };

impl Listener {
    fn take(&self) -> Option<String> {
        self.unclaimed.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl Log for Listener {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let message = record.args().to_string();
        if record.level() <= Level::Warn && !NOT_ABOUT_CALLS.iter().any(|name| message.contains(name)) {
            eprintln!("{}: {message}", record.target());
            self.has_heard_any.store(true, Ordering::Relaxed);
            self.unclaimed.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(message);
        } else if message.contains("unable to find layer") {
            eprintln!("Vulkan's validation is skipped: its layer is not installed");
        }
    }

    fn flush(&self) {}
}

/// Starts to listen. Only while it looks for adapters does wgpu have something to say at a lower level.
fn listen_while<T>(search: impl FnOnce() -> T) -> T {
    log::set_logger(&LISTENER).expect("nothing else listens");
    log::set_max_level(LevelFilter::Debug);
    let found = search();
    log::set_max_level(LevelFilter::Warn);
    found
}

/// Whether there was any message, in a test or outside one. It fails the run.
pub(crate) fn has_complained() -> bool {
    LISTENER.has_heard_any.load(Ordering::Relaxed)
}
