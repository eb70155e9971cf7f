//! Tensors on a GPU. Work is queued in candle's stream.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::{Mutex, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use candle_core::{CudaStorage, DType, Error, Layout, Result, Storage};
use heedful::cuda::{DeviceView, Gpu, Stream};
use heedful::{Attention, Backward, Gradients, Output};

use crate::operation::{Backend, Call, Held, four_axes, unsupported};

impl Backend for CudaStorage {
    fn of(storage: &Storage) -> Option<&Self> {
        if let Storage::Cuda(own) = storage { Some(own) } else { None }
    }

    fn into_storage(self) -> Storage {
        Storage::Cuda(self)
    }

    fn forward(call: &Call<'_, Self>, out: (&mut Self, &Layout), lse: Option<&mut Self>) -> Result<()> {
        let stream = out.0.device.cuda_stream();
        let mut launch = Launch { stream: &stream, uses: Vec::new() };
        let (attention, out) = (launch.attention(call)?, launch.output(out)?);
        let lse = lse.map(|lse| launch.written(lse)).transpose()?;
        // SAFETY: see `Launch`.
        launch.run(|gpu, stream| unsafe { gpu.forward(&attention, out, lse, stream) })
    }

    fn backward(
        call: &Call<'_, Self>,
        results: [Held<'_, Self>; 3],
        gradients: [(&mut Self, &Layout); 3],
    ) -> Result<()> {
        let stream = results[0].0.device.cuda_stream();
        let mut launch = Launch { stream: &stream, uses: Vec::new() };
        let [out, lse, dout] = results.map(|held| launch.input(held));
        let [dq, dk, dv] = gradients.map(|gradient| launch.output(gradient));
        let backward = Backward::new(launch.attention(call)?, Output { out: out?, lse: lse? }, dout?, None);
        let gradients = Gradients::new(dq?, dk?, dv?);
        // SAFETY: see `Launch`.
        launch.run(|gpu, stream| unsafe { gpu.backward(&backward?, &gradients, stream) })
    }
}

/// One launch. Its tensors are in the context of its stream, and candle uses and frees them in that stream's order.
struct Launch<'a> {
    stream: &'a CudaStream,
    /// When they are dropped, after the launch, these tell other streams that the tensors are in use.
    uses: Vec<SyncOnDrop<'a>>,
}

impl<'a> Launch<'a> {
    fn attention(&mut self, call: &Call<'a, CudaStorage>) -> Result<Attention<DeviceView>> {
        let [q, k, v] = call.qkv.map(|held| self.input(held));
        let extras = call.extras.try_map(|_, &held| self.input(held))?;
        Attention::with_extras(q?, k?, v?, call.options, extras).map_err(Error::wrap)
    }

    fn input(&mut self, (storage, layout): Held<'a, CudaStorage>) -> Result<DeviceView> {
        let (address, reading) = match &storage.slice {
            CudaStorageSlice::F32(slice) => slice.device_ptr(self.stream),
            CudaStorageSlice::F16(slice) => slice.device_ptr(self.stream),
            CudaStorageSlice::BF16(slice) => slice.device_ptr(self.stream),
            CudaStorageSlice::I32(slice) => slice.device_ptr(self.stream),
            CudaStorageSlice::U32(slice) => slice.device_ptr(self.stream),
            CudaStorageSlice::U8(slice) => slice.device_ptr(self.stream),
            _ => return Err(unsupported(storage.dtype())),
        };
        self.uses.push(reading);
        view(address, storage.dtype(), layout)
    }

    fn output(&mut self, (storage, layout): (&'a mut CudaStorage, &Layout)) -> Result<DeviceView> {
        let dtype = storage.dtype();
        view(self.written(storage)?, dtype, layout)
    }

    fn written(&mut self, storage: &'a mut CudaStorage) -> Result<u64> {
        let dtype = storage.dtype();
        let (address, writing) = match &mut storage.slice {
            CudaStorageSlice::F32(slice) => slice.device_ptr_mut(self.stream),
            CudaStorageSlice::F16(slice) => slice.device_ptr_mut(self.stream),
            CudaStorageSlice::BF16(slice) => slice.device_ptr_mut(self.stream),
            _ => return Err(unsupported(dtype)),
        };
        self.uses.push(writing);
        Ok(address)
    }

    fn run(self, queue: impl FnOnce(&Gpu, Stream) -> heedful::Result<()>) -> Result<()> {
        // A stream that is the thread's own belongs to its current context.
        self.stream.context().bind_to_thread().map_err(Error::wrap)?;
        let gpu = gpu(self.stream.context().ordinal());
        gpu.and_then(|gpu| queue(&gpu, Stream::from_raw(self.stream.cu_stream().cast()))).map_err(Error::wrap)
    }
}

fn view(address: u64, dtype: DType, layout: &Layout) -> Result<DeviceView> {
    let first = address + (layout.start_offset() * dtype.size_in_bytes()) as u64;
    DeviceView::new(first, four_axes(dtype, layout)?).map_err(Error::wrap)
}

/// Each is opened once and kept, since it holds the compiled kernels.
fn gpu(ordinal: usize) -> heedful::Result<Gpu> {
    static GPUS: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());
    match GPUS.lock().unwrap_or_else(PoisonError::into_inner).entry(ordinal) {
        Entry::Occupied(known) => Ok(known.get().clone()),
        Entry::Vacant(new) => Ok(new.insert(Gpu::open(ordinal)?).clone()),
    }
}
