//! A device, its queue, and the state that its clones share.

mod buffers;
mod errors;
mod programs;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, PoisonError};

use heedful_core::Result;
use wgpu::Buffer;

pub(crate) use self::buffers::UPLOAD;
use self::programs::Programs;
use crate::Profile;
use crate::adapters::describe;
use crate::receipts::Receipts;

/// A wgpu device and the kernels compiled for it. It is cheap to clone, and may be shared by threads.
#[derive(Clone, Debug)]
pub struct Gpu(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    name: String,
    device: wgpu::Device,
    queue: wgpu::Queue,
    limits: wgpu::Limits,
    profile: Profile,
    /// Why the device was lost. Only one that we opened tells us, unless a receipt does.
    loss: Arc<OnceLock<String>>,
    placeholder: OnceLock<Buffer>,
    receipts: Receipts,
    programs: Programs,
}

impl Gpu {
    /// Works on the caller's device and queue, and leaves its error handlers alone. Keep the result: it holds the
    /// compiled kernels.
    ///
    /// wgpu's default limits serve for a scale, a causal mask and a window. For the other options, and for speed,
    /// request the adapter's own limits, and `Features::SUBGROUP` if it has that. With `SHADER_F16` and
    /// `EXPERIMENTAL_COOPERATIVE_MATRIX` too, the forward pass in f16 uses matrix units.
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Self {
        Self::with_profile(device, queue, Profile::of(device))
    }

    /// For the tests, which have one adapter run the kernels of another.
    #[doc(hidden)]
    pub fn with_profile(device: &wgpu::Device, queue: &wgpu::Queue, profile: Profile) -> Self {
        Self::named("wgpu".into(), device.clone(), queue.clone(), profile)
    }

    /// For the tests: the same device and kernels, but this part of the submissions to come, counting from 1, is left
    /// out in silence.
    #[doc(hidden)]
    pub fn dropping(&self, part: usize) -> Self {
        let Shared { name, device, queue, limits, profile, programs, .. } = &*self.0;
        Self(Arc::new(Shared {
            name: name.clone(),
            device: device.clone(),
            queue: queue.clone(),
            limits: limits.clone(),
            profile: *profile,
            loss: Arc::default(),
            placeholder: OnceLock::new(),
            receipts: Receipts::dropping(part),
            programs: programs.lock().unwrap_or_else(PoisonError::into_inner).clone().into(),
        }))
    }

    pub(crate) fn owning(name: String, device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        let profile = Profile::of(&device);
        let gpu = Self::named(name, device, queue, profile);
        let loss = gpu.0.loss.clone();
        gpu.device().set_device_lost_callback(move |reason, message| {
            loss.get_or_init(|| if message.is_empty() { format!("{reason:?}").to_lowercase() } else { message });
        });
        gpu.placeholder()?;
        Ok(gpu)
    }

    fn named(name: String, device: wgpu::Device, queue: wgpu::Queue, profile: Profile) -> Self {
        let limits = device.limits();
        let (loss, placeholder, receipts, programs) = Default::default();
        Self(Arc::new(Shared { name, device, queue, limits, profile, loss, placeholder, receipts, programs }))
    }

    /// The device, on which to create the buffers.
    pub fn device(&self) -> &wgpu::Device {
        &self.0.device
    }

    /// The queue to which calls submit their work.
    pub fn queue(&self) -> &wgpu::Queue {
        &self.0.queue
    }

    /// Waits for all submitted work. Unlike `wgpu::Device::poll`, it gives an error if the device was lost meanwhile,
    /// or if its driver gave up any work of ours.
    pub fn wait(&self) -> Result<()> {
        // wgpu panics when the driver reports a loss.
        let poll = || catch_unwind(AssertUnwindSafe(|| self.device().poll(wgpu::PollType::wait_indefinitely())));
        self.prove_ended(|| match poll() {
            Ok(Ok(_)) => self.filled_buffer("a probe of the device", UPLOAD, &[0; 4]).map(drop),
            Ok(Err(error)) => Err(self.failure(error)),
            Err(_) => Err(self.lost()),
        })
    }

    /// The name that `Device::open` takes.
    #[doc(hidden)]
    pub fn device_name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn profile(&self) -> &Profile {
        &self.0.profile
    }

    pub(crate) fn limits(&self) -> &wgpu::Limits {
        &self.0.limits
    }

    pub(crate) fn receipts(&self) -> &Receipts {
        &self.0.receipts
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.0.name, describe(&self.device().adapter_info()))
    }
}
