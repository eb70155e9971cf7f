//! [`Driver`] on NVIDIA's own.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use heedful_core::{Error, Result};
use heedful_ptx::instruction::Float;
use heedful_ptx::{Argument, Module, TensorMap};

use super::api::{Api, LaunchAttribute, LaunchConfig, Status, call, failure};
use super::context::Restore;
use super::modules::Modules;
use super::tensor_map::EncodedTensorMap;
use super::{Card, Context, Driver, Function, Share, Stop, Stream, cu};
use crate::Family;

/// A context of NVIDIA's driver.
#[derive(Clone, Debug)]
pub(crate) struct Native {
    api: &'static Api,
    card: Card,
    pub context: Context,
    /// A green context is a part of the primary one, and runs that one's kernels.
    modules: Arc<Modules>,
    /// An empty kernel, of which to ask how large a cluster may be.
    probe: Function,
}

impl Native {
    /// Fails if `card` has no kernels, or the driver cannot compile them.
    ///
    /// # Safety
    /// `context` must be on `card`, and outlive the result.
    pub(crate) unsafe fn new(card: Card, context: Context) -> Result<Self> {
        card.check_usable()?;
        let modules = Modules::new(card.clone(), context);
        let probe = modules.probe()?;
        Self { api: context.api, card, context, modules: modules.into(), probe }.fitted()
    }

    /// The same kernels, in `green`.
    ///
    /// # Safety
    /// Ours must be the primary context, and `green` a green context of its GPU, live whenever the result is used.
    pub(crate) unsafe fn in_green(&self, green: Context) -> Result<Self> {
        Self { card: self.modules.card.clone(), context: green, ..self.clone() }.fitted()
    }

    /// Narrows a whole chip's card to what the context has of it.
    fn fitted(mut self) -> Result<Self> {
        let (chip_multiprocessors, mut largest_cluster) = (self.card.multiprocessors, 1);
        self.card.multiprocessors = self.context.multiprocessors().unwrap_or(chip_multiprocessors);
        if Family::Hopper.runs_on(self.card.compute_capability) {
            let config = configuration(&self.probe, chip_multiprocessors, &[], Stream::DEFAULT);
            // SAFETY: the function is loaded, and the pointers are to locals.
            unsafe {
                call!(self.cuOccupancyMaxPotentialClusterSize(&mut largest_cluster, self.probe.handle, &config))
            }?;
        }
        self.card.share = Some(Share { chip_multiprocessors, largest_cluster: largest_cluster.max(1) as u32 });
        Ok(self)
    }

    /// Makes a context current from which work can be queued on `stream`, until the result is dropped.
    ///
    /// A green context's own streams take work from the primary one too. That saves switching, which costs
    /// about 25 µs a call on an H100.
    fn enter_for(&self, stream: Stream) -> Result<Option<Restore<impl FnMut()>>> {
        let (own, whole) = (self.context, self.modules.context);
        let needs_own = own.handle == whole.handle || stream.is_default() || own.is_current()?;
        if needs_own { own } else { whole }.enter()
    }

    /// A context must be current.
    fn encode(&self, map: &TensorMap) -> Result<EncodedTensorMap> {
        // TMA only moves bits, so any type of the right size serves.
        let data_type = match map.dtype {
            Float::Fp8(_) => cu::TENSOR_MAP_DATA_TYPE_UINT8,
            Float::Half(_) => cu::TENSOR_MAP_DATA_TYPE_UINT16,
            Float::Single => cu::TENSOR_MAP_DATA_TYPE_UINT32,
        };
        let mut encoded = EncodedTensorMap([0; 128]);
        // SAFETY: each array has room for the greatest rank, and the driver only records the tensor's address.
        unsafe {
            call!(
                self.api,
                self.card.ordinal,
                cuTensorMapEncodeTiled(
                    &mut encoded,
                    data_type,
                    map.rank as u32,
                    map.address,
                    map.sizes.as_ptr(),
                    map.strides.as_ptr(),
                    map.box_sizes.as_ptr(),
                    [1; 5].as_ptr(),
                    cu::TENSOR_MAP_INTERLEAVE_NONE,
                    cu::TENSOR_MAP_SWIZZLE_128B,
                    cu::TENSOR_MAP_L2_PROMOTION_128B,
                    cu::TENSOR_MAP_OOB_FILL_ZEROS
                )
            )
        }?;
        if self.card.family == Family::Blackwell {
            encoded.mend_for_blackwell(map);
        }
        Ok(encoded)
    }

    fn allocate_with(&self, bytes: usize, function: &str, allocate: impl FnOnce(*mut u64) -> Status) -> Result<u64> {
        let mut address = 0;
        match allocate(&mut address) {
            Status::SUCCESS => Ok(address),
            Status::OUT_OF_MEMORY => Err(Error::OutOfMemory { what: "a buffer on the GPU", bytes: bytes as u128 }),
            status => Err(failure(self.api, self.card.ordinal, function, status)),
        }
    }
}

impl Driver for Native {
    fn card(&self) -> &Card {
        &self.card
    }

    unsafe fn load(&self, module: &Module, image: Option<&[u8]>) -> Result<Function> {
        // SAFETY: the caller's promise.
        unsafe { self.modules.load(module, image) }
    }

    unsafe fn launch(
        &self,
        function: &Function,
        ctas: u32,
        cluster: u32,
        arguments: &[Argument],
        stream: Stream,
        _: Option<&Stop>,
    ) -> Result<()> {
        let _current = self.enter_for(stream)?;
        let mut maps = Vec::with_capacity(4);
        for argument in arguments {
            if let Argument::TensorMap(map) = argument {
                maps.push(self.encode(map)?);
            }
        }
        let mut maps = maps.iter();
        let mut pointers: Vec<*const c_void> = (arguments.iter())
            .map(|argument| match argument {
                Argument::Scalar(bits) | Argument::Pointer(bits) => std::ptr::from_ref(bits).cast(),
                Argument::TensorMap(_) => std::ptr::from_ref(maps.next().expect("each was encoded")).cast(),
            })
            .collect();
        // Chips before Hopper refuse even a cluster of one.
        let clusters = (cluster > 1).then(|| LaunchAttribute::clusters_of(cluster));
        let attributes: Vec<_> =
            clusters.into_iter().chain(function.starts_early.then(LaunchAttribute::early_start)).collect();
        let (config, pointers) = (configuration(function, ctas, &attributes, stream), pointers.as_mut_ptr());
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        unsafe {
            call!(self.api, self.card.ordinal, cuLaunchKernelEx(&config, function.handle, pointers.cast(), null_mut()))
        }
    }

    unsafe fn fill(&self, address: u64, word: u32, count: usize, stream: Stream) -> Result<()> {
        let _current = self.enter_for(stream)?;
        // SAFETY: the caller's promise.
        unsafe { call!(self.api, self.card.ordinal, cuMemsetD32Async(address, word, count, stream.as_raw())) }
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let _current = self.context.enter()?;
        // SAFETY: the pointer is to a local of `allocate_with`.
        self.allocate_with(bytes, "cuMemAlloc", |address| unsafe { (self.api.cuMemAlloc_v2)(address, bytes) })
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.cuMemFree_v2(address)) }
    }

    unsafe fn allocate_on(&self, bytes: usize, stream: Stream) -> Result<u64> {
        let _current = self.enter_for(stream)?;
        let Some(pool) = self.api.pool(self.card.ordinal)? else { return self.allocate(bytes) };
        // SAFETY: the caller's promise, and the pointer is to a local of `allocate_with`.
        let allocate = |address| unsafe { (self.api.cuMemAllocFromPoolAsync)(address, bytes, pool, stream.as_raw()) };
        self.allocate_with(bytes, "cuMemAllocFromPoolAsync", allocate)
    }

    unsafe fn free_on(&self, address: u64, stream: Stream) -> Result<()> {
        let _current = self.enter_for(stream)?;
        // SAFETY: the caller's promise.
        unsafe {
            match self.api.pool(self.card.ordinal)? {
                Some(_) => call!(self.api, self.card.ordinal, cuMemFreeAsync(address, stream.as_raw())),
                None => self.synchronize(stream).and(self.free(address)),
            }
        }
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise. The copy may return while the bytes are still in a staging buffer.
        unsafe {
            call!(self.cuMemcpyHtoD_v2(address, bytes.as_ptr().cast(), bytes.len()))?;
            self.synchronize(Stream::DEFAULT)
        }
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), address, bytes.len())) }
    }

    fn create_stream(&self) -> Result<Stream> {
        let mut stream = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.cuStreamCreate(&mut stream, cu::STREAM_NON_BLOCKING)) }.map(|()| Stream::from_raw(stream))
    }

    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.cuStreamDestroy_v2(stream.as_raw())) }
    }

    unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.cuStreamSynchronize(stream.as_raw())) }
    }

    unsafe fn record_event(&self, stream: Stream) -> Result<usize> {
        let mut event = 0;
        // SAFETY: the caller's promise, and the pointer is to a local.
        unsafe {
            call!(self.cuEventCreate(&mut event, 0))?;
            call!(self.cuEventRecord(event, stream.as_raw())).inspect_err(|_| _ = self.destroy_event(event))?;
        }
        Ok(event)
    }

    unsafe fn time_between(&self, start: usize, end: usize) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: the caller's promise, and the pointer is to a local.
        unsafe {
            call!(self.cuEventSynchronize(end))?;
            call!(self.cuEventElapsedTime(&mut milliseconds, start, end))?;
        }
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }

    unsafe fn destroy_event(&self, event: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.cuEventDestroy_v2(event)) }
    }
}

/// The result points to `attributes`.
fn configuration(function: &Function, ctas: u32, attributes: &[LaunchAttribute], stream: Stream) -> LaunchConfig {
    LaunchConfig {
        grid: [ctas, 1, 1],
        block: [function.threads, 1, 1],
        shared_bytes: function.shared_bytes,
        stream: stream.as_raw(),
        attributes: attributes.first().map_or(std::ptr::null(), |_| attributes.as_ptr()),
        attribute_count: attributes.len() as u32,
    }
}
