//! [`Driver`] on the emulator, which runs the very plans and PTX that a GPU would, with every check on.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use heedful_core::{Error, Result};
use heedful_emu::{self as emu, Arch, Device, Finding, Kernel, Launch, Memory};
use heedful_ptx::instruction::Float;
use heedful_ptx::{Argument, Module, TensorMap};

use super::{Card, Driver, Function, Stop, Stream};
use crate::Family;

/// An emulated GPU. Every call has finished when it returns, so all its streams are one.
pub(crate) struct Emulated {
    card: Card,
    state: Mutex<State>,
}

struct State {
    device: Device,
    kernels: Vec<Kernel>,
    events: HashMap<usize, Instant>,
    next_event: usize,
}

impl Emulated {
    pub(crate) fn new(arch: &str, multiprocessors: u32) -> Result<Self> {
        let unknown =
            || Error::UnknownName { what: "architecture", given: arch.into(), known: "sm_80, sm_90a or sm_100a" };
        let arch: Arch = arch.parse().map_err(|_| unknown())?;
        let card = Card {
            ordinal: 0,
            emulates: Some(arch.name()),
            name: "the emulated GPU".into(),
            compute_capability: arch.compute_capability(),
            // Every family is tested on the emulator, so none need be asked for here.
            family: Family::asked_for()?.unwrap_or(Family::newest(arch.compute_capability())),
            multiprocessors,
            share: None,
            memory_bytes: Memory::CAPACITY as usize,
        };
        let state = State { device: Device::new(arch), kernels: Vec::new(), events: HashMap::new(), next_event: 0 };
        Ok(Self { card, state: Mutex::new(state) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with_state<T>(&self, call: impl FnOnce(&mut State) -> emu::Result<T>) -> Result<T> {
        call(&mut self.state()).map_err(|error| match error {
            emu::Error::OutOfMemory { requested, .. } => {
                Error::OutOfMemory { what: "a buffer on the emulator", bytes: requested.into() }
            }
            other => self.failure(&other.into_findings()),
        })
    }

    fn failure(&self, findings: &[Finding]) -> Error {
        let diagnostics: String = findings.iter().map(|finding| format!("\n{}", finding.render(false))).collect();
        Error::DeviceFailure { device: self.card.device_name(), reason: format!("its checks found:{diagnostics}") }
    }
}

impl Driver for Emulated {
    fn card(&self) -> &Card {
        &self.card
    }

    unsafe fn load(&self, module: &Module, image: Option<&[u8]>) -> Result<Function> {
        let text = image.map(|image| CStr::from_bytes_until_nul(image).unwrap_or_default().to_string_lossy());
        let handle = self.with_state(|state| {
            let loaded = state.device.load(&format!("{}.ptx", module.name), text.as_deref().unwrap_or(&module.text))?;
            let missing =
                || emu::Error::InvalidLaunch { kernel: module.name.clone(), reason: "the module lacks it".into() };
            state.kernels.push(loaded.kernel(&module.name).ok_or_else(missing)?);
            Ok(state.kernels.len() - 1)
        })?;
        Ok(Function::new(handle, module, String::new()))
    }

    unsafe fn launch(
        &self,
        function: &Function,
        ctas: u32,
        cluster: u32,
        arguments: &[Argument],
        _: Stream,
        stop: Option<&Stop>,
    ) -> Result<()> {
        let report = self.with_state(|state| {
            let kernel = &state.kernels[function.handle];
            let sizes = kernel.parameters().iter().map(|parameter| parameter.bytes).chain(std::iter::repeat(0));
            let encoded = arguments.iter().zip(sizes).map(|(argument, bytes)| match argument {
                Argument::Scalar(bits) | Argument::Pointer(bits) => {
                    Ok(bits.to_le_bytes().into_iter().take(bytes).collect())
                }
                Argument::TensorMap(map) => tensor_map(map).encode().map(Vec::from),
            });
            let parameters = kernel.pack(&encoded.collect::<emu::Result<Vec<_>>>()?)?;
            let mut launch = Launch::new([ctas, 1, 1], [function.threads, 1, 1], parameters);
            launch.cluster = (cluster > 1).then_some([cluster, 1, 1]);
            launch.shared_bytes = function.shared_bytes;
            state.device.options.stop = stop.cloned();
            state.device.launch(kernel, &launch)
        })?;
        if stop.is_some_and(|stop| stop.load(Ordering::Relaxed)) {
            return Err(Error::Cancelled);
        }
        // Warnings are for other people's compilers. Our kernels keep to the letter of the specification.
        if report.findings.is_empty() { Ok(()) } else { Err(self.failure(&report.findings)) }
    }

    unsafe fn fill(&self, address: u64, word: u32, count: usize, _: Stream) -> Result<()> {
        self.with_state(|state| state.device.memory.fill(address, &word.to_le_bytes(), count as u64))
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        self.with_state(|state| state.device.memory.allocate(bytes as u64, "buffer"))
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        self.with_state(|state| state.device.memory.free(address))
    }

    unsafe fn allocate_on(&self, bytes: usize, _: Stream) -> Result<u64> {
        self.with_state(|state| state.device.memory.allocate(bytes as u64, "workspace"))
    }

    unsafe fn free_on(&self, address: u64, _: Stream) -> Result<()> {
        self.with_state(|state| state.device.memory.free(address))
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.with_state(|state| state.device.memory.write(address, bytes))
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.with_state(|state| state.device.memory.read(address, bytes))
    }

    fn create_stream(&self) -> Result<Stream> {
        Ok(Stream::DEFAULT)
    }

    unsafe fn destroy_stream(&self, _: Stream) -> Result<()> {
        Ok(())
    }

    unsafe fn synchronize(&self, _: Stream) -> Result<()> {
        Ok(())
    }

    unsafe fn record_event(&self, _: Stream) -> Result<usize> {
        let state = &mut *self.state();
        state.next_event += 1;
        state.events.insert(state.next_event, Instant::now());
        Ok(state.next_event)
    }

    unsafe fn time_between(&self, start: usize, end: usize) -> Result<Duration> {
        let events = &self.state().events;
        Ok(events[&end].saturating_duration_since(events[&start]))
    }

    unsafe fn destroy_event(&self, event: usize) -> Result<()> {
        self.state().events.remove(&event);
        Ok(())
    }
}

fn tensor_map(map: &TensorMap) -> emu::TensorMap {
    emu::TensorMap {
        element: match map.dtype {
            Float::Fp8(_) => emu::Element::U8,
            Float::Half(_) => emu::Element::U16,
            Float::Single => emu::Element::U32,
        },
        address: map.address,
        sizes: map.sizes[..map.rank].into(),
        strides: map.strides[..map.rank - 1].into(),
        box_sizes: map.box_sizes[..map.rank].into(),
        element_strides: vec![1; map.rank],
        swizzle: emu::Swizzle::Bytes128,
        l2_promotion: super::cu::TENSOR_MAP_L2_PROMOTION_128B as u32,
        fill_nan: false,
    }
}

impl fmt::Debug for Emulated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Emulated").field("card", &self.card).finish_non_exhaustive()
    }
}
