//! [`Driver`] on NVIDIA's own.

use std::ffi::{CString, c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use heedful_core::{Error, Result};
use heedful_ptx::{Argument, Module, TensorMap};

use super::api::{Api, Handle, LaunchAttribute, LaunchConfig, PoolProperties, Status, call, failure, text};
use super::tensor_map::EncodedTensorMap;
use super::{Card, Driver, Function, Stream, cu};
use crate::Family;

const LOG_BYTES: usize = 8192;

/// What our pool keeps between calls. The default pool keeps nothing, so each call after a wait would map memory.
const POOL_KEEPS_BYTES: u64 = 32 << 20;

/// A context of NVIDIA's driver.
#[derive(Debug)]
pub(crate) struct Native {
    api: &'static Api,
    card: Card,
    context: Handle,
    pool: Mutex<Option<Handle>>,
    modules: Mutex<Vec<Handle>>,
}

/// Undoes a change to this thread's state in the driver.
struct Restore<F: FnMut()>(F);

impl<F: FnMut()> Drop for Restore<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Native {
    /// # Safety
    /// `context` must be on `card`, and outlive the result.
    pub(crate) unsafe fn new(api: &'static Api, card: Card, context: Handle) -> Self {
        Self { api, card, context, pool: Mutex::default(), modules: Mutex::default() }
    }

    /// Makes our context current until the result is dropped.
    fn enter(&self) -> Result<Option<Restore<impl FnMut()>>> {
        let (api, mut current) = (self.api, 0);
        // SAFETY: the pointer is to a local, and the context is live.
        unsafe {
            call!(api, self.card.ordinal, cuCtxGetCurrent(&mut current))?;
            if current == self.context {
                return Ok(None);
            }
            call!(api, self.card.ordinal, cuCtxPushCurrent_v2(self.context))?;
        }
        // SAFETY: the pointer is to a temporary. It pops what was just pushed, which cannot fail.
        Ok(Some(Restore(move || _ = unsafe { (api.cuCtxPopCurrent_v2)(&mut 0) })))
    }

    /// Lets this thread set things up, though a stream is being captured into a graph, until the result is dropped.
    fn outside_capture(&self) -> Result<Restore<impl FnMut()>> {
        let (api, mut mode) = (self.api, cu::STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        // SAFETY: as above.
        Ok(Restore(move || _ = unsafe { (api.cuThreadExchangeStreamCaptureMode)(&mut mode) }))
    }

    fn encode(&self, map: &TensorMap) -> Result<EncodedTensorMap> {
        let mut encoded = EncodedTensorMap([0; 128]);
        // SAFETY: each array has room for the greatest rank, and the driver only records the tensor's address.
        unsafe {
            call!(self.cuTensorMapEncodeTiled(
                &mut encoded,
                cu::TENSOR_MAP_DATA_TYPE_UINT16,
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
            ))
        }?;
        if self.card.family == Family::Blackwell {
            encoded.mend_for_blackwell(map);
        }
        Ok(encoded)
    }

    /// Made on first use. A failure is not remembered, as it may pass.
    fn pool(&self) -> Result<Handle> {
        let mut pool = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        match *pool {
            Some(pool) => Ok(pool),
            None => Ok(*pool.insert(self.create_pool()?)),
        }
    }

    fn create_pool(&self) -> Result<Handle> {
        let _relaxed = self.outside_capture()?;
        let (mut pool, mut keeps) = (0, POOL_KEEPS_BYTES);
        let properties = PoolProperties {
            allocation_type: cu::MEM_ALLOCATION_TYPE_PINNED,
            location_type: cu::MEM_LOCATION_TYPE_DEVICE,
            location_id: self.card.ordinal as c_int,
            ..PoolProperties::default()
        };
        // SAFETY: the pointers are to locals of the types that the driver documents.
        unsafe {
            call!(self.cuMemPoolCreate(&mut pool, &properties))?;
            call!(self.cuMemPoolSetAttribute(pool, cu::MEMPOOL_RELEASE_THRESHOLD, (&raw mut keeps).cast()))?;
        }
        Ok(pool)
    }

    fn allocate_with(&self, bytes: usize, function: &str, allocate: impl FnOnce(*mut u64) -> Status) -> Result<u64> {
        let (_current, mut address) = (self.enter()?, 0);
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
        let _relaxed = self.outside_capture()?;
        let [ptx, name] =
            [&module.text, &module.name].map(|text| CString::new(text.as_str()).expect("we print no NUL"));
        let image = image.unwrap_or(ptx.as_bytes_with_nul());
        let (mut log, mut errors) = (vec![0u8; LOG_BYTES], vec![0u8; LOG_BYTES]);
        let (mut options, mut values): (Vec<_>, Vec<*mut c_void>) = [
            (cu::JIT_INFO_LOG_BUFFER, log.as_mut_ptr().cast()),
            (cu::JIT_INFO_LOG_BUFFER_SIZE_BYTES, without_provenance_mut(LOG_BYTES)),
            (cu::JIT_ERROR_LOG_BUFFER, errors.as_mut_ptr().cast()),
            (cu::JIT_ERROR_LOG_BUFFER_SIZE_BYTES, without_provenance_mut(LOG_BYTES)),
            (cu::JIT_LOG_VERBOSE, without_provenance_mut(1)),
        ]
        .into_iter()
        .unzip();

        let (mut loaded, mut handle, count) = (0, 0, options.len() as u32);
        // SAFETY: the image is whole, and the logs have the sizes given.
        unsafe {
            call!(self.cuModuleLoadDataEx(
                &mut loaded,
                image.as_ptr().cast(),
                count,
                options.as_mut_ptr(),
                values.as_mut_ptr()
            ))
        }
        .map_err(|error| match error {
            Error::DeviceFailure { device, reason } => {
                Error::DeviceFailure { device, reason: format!("{reason} {}", text(&errors)).trim_end().into() }
            }
            other => other,
        })?;
        self.modules.lock().unwrap_or_else(PoisonError::into_inner).push(loaded);
        // SAFETY: the module was just loaded, and the pointers are to locals.
        unsafe {
            call!(self.cuModuleGetFunction(&mut handle, loaded, name.as_ptr()))?;
            call!(self.cuFuncSetAttribute(
                handle,
                cu::FUNC_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                module.shared_bytes as c_int
            ))?;
        }
        Ok(Function { handle, threads: module.threads, shared_bytes: module.shared_bytes, log: text(&log) })
    }

    unsafe fn launch(
        &self,
        function: &Function,
        blocks: u32,
        cluster: u32,
        arguments: &[Argument],
        stream: Stream,
    ) -> Result<()> {
        let _current = self.enter()?;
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
        let clusters = LaunchAttribute::clusters_of(cluster);
        let config = LaunchConfig {
            grid: [blocks, 1, 1],
            block: [function.threads, 1, 1],
            shared_bytes: function.shared_bytes,
            stream: stream.as_raw(),
            attributes: &raw const clusters,
            // Chips before Hopper refuse even a cluster of one.
            attribute_count: (cluster > 1).into(),
        };
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        unsafe { call!(self.cuLaunchKernelEx(&config, function.handle, pointers.as_mut_ptr().cast(), null_mut())) }
    }

    unsafe fn fill(&self, address: u64, word: u32, count: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.cuMemsetD32Async(address, word, count, stream.as_raw())) }
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        // SAFETY: the pointer is to a local of `allocate_with`.
        self.allocate_with(bytes, "cuMemAlloc", |address| unsafe { (self.api.cuMemAlloc_v2)(address, bytes) })
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.cuMemFree_v2(address)) }
    }

    unsafe fn allocate_on(&self, bytes: usize, stream: Stream) -> Result<u64> {
        let pool = self.pool()?;
        // SAFETY: the caller's promise, and the pointer is to a local of `allocate_with`.
        let allocate = |address| unsafe { (self.api.cuMemAllocFromPoolAsync)(address, bytes, pool, stream.as_raw()) };
        self.allocate_with(bytes, "cuMemAllocFromPoolAsync", allocate)
    }

    unsafe fn free_on(&self, address: u64, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.cuMemFreeAsync(address, stream.as_raw())) }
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

impl Drop for Native {
    fn drop(&mut self) {
        let modules = std::mem::take(self.modules.get_mut().unwrap_or_else(PoisonError::into_inner));
        let pool = self.pool.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        // SAFETY: the handles are ours, and nothing can name them any more. A failure here only leaks.
        unsafe {
            modules.into_iter().for_each(|module| _ = call!(self.cuModuleUnload(module)));
            if let Some(pool) = pool {
                _ = call!(self.cuMemPoolDestroy(pool));
            }
        }
    }
}
