//! The adapters of this machine, and one shared device on each.

use std::sync::{LazyLock, Mutex, PoisonError};
use std::{fmt, process};

use heedful_core::{Error, Result};
use pollster::block_on;
use wgpu::{AdapterInfo, DeviceType, Features};

use crate::{Gpu, Matrices, instance};

/// A GPU that Metal or Vulkan offers, or a driver that imitates one.
#[derive(Debug)]
pub struct Adapter {
    ordinal: usize,
    adapter: wgpu::Adapter,
    opened: Mutex<Option<Gpu>>,
}

/// Every adapter: discrete GPUs first, and software last.
pub fn adapters() -> Result<&'static [Adapter]> {
    static FOUND: LazyLock<(u32, Vec<Adapter>)> = LazyLock::new(|| (process::id(), enumerate()));
    let unavailable = |reason: &str| Err(Error::Unavailable { device: "wgpu".into(), reason: reason.into() });
    match &*FOUND {
        (_, adapters) if adapters.is_empty() => {
            unavailable("no Metal or Vulkan driver offers an adapter; install your GPU's driver and Vulkan's loader")
        }
        (finder, _) if *finder != process::id() => {
            unavailable("a GPU's driver does not survive a fork; start this process with spawn")
        }
        (_, adapters) => Ok(adapters),
    }
}

fn enumerate() -> Vec<Adapter> {
    let Some(instance) = instance::headless() else { return Vec::new() };
    let mut found = block_on(instance.enumerate_adapters(instance::BACKENDS));
    found.sort_by_cached_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    found.into_iter().enumerate().map(|(ordinal, adapter)| Adapter { ordinal, adapter, opened: None.into() }).collect()
}

impl Adapter {
    /// The name that opens it.
    pub fn device_name(&self) -> String {
        format!("wgpu:{}", self.ordinal)
    }

    /// Whether it runs on the CPU, far slower than the CPU's own kernels.
    pub fn is_software(&self) -> bool {
        self.adapter.get_info().device_type == DeviceType::Cpu
    }

    /// wgpu's handle of it.
    pub fn raw(&self) -> &wgpu::Adapter {
        &self.adapter
    }

    /// Its shared device, which keeps the compiled kernels. One that was lost is replaced.
    pub fn open(&self) -> Result<Gpu> {
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = opened.as_ref().filter(|gpu| !gpu.is_lost()) {
            return Ok(gpu.clone());
        }
        let request = |more: Features| {
            block_on(self.adapter.request_device(&wgpu::DeviceDescriptor {
                required_features: self.adapter.features() & Features::SUBGROUP | more,
                required_limits: self.adapter.limits(),
                // SAFETY: the only one is cooperative matrices, which are used in a shape that the adapter lists.
                experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
                ..Default::default()
            }))
        };
        // A driver may list matrices and then refuse them.
        let with_matrices = Matrices::of_adapter(&self.adapter).and_then(|_| request(Matrices::FEATURES).ok());
        let refused = |error: wgpu::RequestDeviceError| Error::Unavailable {
            device: self.device_name(),
            reason: error.to_string(),
        };
        let (device, queue) = with_matrices.map_or_else(|| request(Features::empty()), Ok).map_err(refused)?;
        Ok(opened.insert(Gpu::owning(self.device_name(), device, queue)?).clone())
    }
}

impl Gpu {
    /// The adapter with this ordinal, on a device that all such calls share. Discrete GPUs come first.
    pub fn open(ordinal: usize) -> Result<Self> {
        let adapters = adapters()?;
        let reason = format!("the last adapter is wgpu:{}", adapters.len() - 1);
        adapters.get(ordinal).ok_or(Error::Unavailable { device: format!("wgpu:{ordinal}"), reason })?.open()
    }

    /// The first adapter that is not software.
    #[doc(hidden)]
    pub fn open_hardware() -> Result<Self> {
        let none = Error::Unavailable { device: "wgpu".into(), reason: "every adapter is software".into() };
        adapters()?.iter().find(|adapter| !adapter.is_software()).ok_or(none)?.open()
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe(&self.adapter.get_info()))
    }
}

pub(crate) fn describe(info: &AdapterInfo) -> String {
    let software = if info.device_type == DeviceType::Cpu { ", software" } else { "" };
    let untried = if info.backend == wgpu::Backend::Metal { ", never run on a Mac by its authors" } else { "" };
    format!("{}, {:?}{software}{untried}", info.name, info.backend)
}
