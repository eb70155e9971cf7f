//! The operation on tensors on a GPU, queued in candle's stream.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::{Mutex, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, SyncOnDrop};
use candle_core::cuda::{CudaDType, CudaStorageSlice};
use candle_core::{CudaDevice, CudaStorage, Error, Layout, Result, Shape, Storage, bail};
use heedful::cuda::{DeviceView, Gpu, Stream};
use heedful::{Attention, DType, Element, Extras, bf16, f16};

use crate::{Operation, four_axes, unsupported};

pub(crate) fn forward(operation: &Operation<'_>, inputs: [(&CudaStorage, &Layout); 3]) -> Result<(CudaStorage, Shape)> {
    let (device, stream) = (&inputs[0].0.device, inputs[0].0.device.cuda_stream());
    let locked: Vec<_> = operation.extras.iter().map(|(extra, tensor)| (extra, tensor.storage_and_layout())).collect();
    // When they are dropped, after the launch, these tell other streams that the tensors are being read.
    let mut readings = Vec::new();
    let mut extras = Extras::new();
    for (extra, (storage, layout)) in &locked {
        let Storage::Cuda(storage) = &**storage else { bail!("{extra} is not on the GPU") };
        extras = extras.with(*extra, Some(view(storage, layout, &stream, &mut readings)?));
    }
    let [q, k, v] = inputs.map(|(storage, layout)| view(storage, layout, &stream, &mut readings));
    let attention = Attention::with_extras(q?, k?, v?, operation.options, extras).map_err(Error::wrap)?;
    let out = match attention.problem().dtype() {
        DType::F16 => run::<f16>(&attention, device),
        DType::BF16 => run::<bf16>(&attention, device),
        _ => run::<f32>(&attention, device),
    };
    Ok((out?, Shape::from(&attention.problem().out_shape())))
}

fn run<T: Element + CudaDType + DeviceRepr>(
    attention: &Attention<DeviceView>,
    device: &CudaDevice,
) -> Result<CudaStorage> {
    let stream = device.cuda_stream();
    let gpu = gpu(stream.context().ordinal()).map_err(Error::wrap)?;
    let layout = heedful::Layout::contiguous(T::DTYPE, attention.problem().out_shape()).map_err(Error::wrap)?;
    // SAFETY: the call writes every element.
    let mut out = unsafe { device.alloc::<T>(layout.len()) }?;
    {
        let (address, _writing) = out.device_ptr_mut(&stream);
        let out = DeviceView::new(address, layout).map_err(Error::wrap)?;
        // SAFETY: candle's tensors and stream are in the device's primary context, as `gpu` is, and candle uses and
        // frees them in that stream's order.
        unsafe { gpu.forward(attention, out, None, Stream::from_raw(stream.cu_stream().cast())) }
            .map_err(Error::wrap)?;
    }
    Ok(CudaStorage::wrap_cuda_slice(out, device.clone()))
}

/// Each is opened once and kept, since it holds the compiled kernels.
fn gpu(ordinal: usize) -> heedful::Result<Gpu> {
    static GPUS: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());
    match GPUS.lock().unwrap_or_else(PoisonError::into_inner).entry(ordinal) {
        Entry::Occupied(known) => Ok(known.get().clone()),
        Entry::Vacant(new) => Ok(new.insert(Gpu::open(ordinal)?).clone()),
    }
}

fn view<'a>(
    storage: &'a CudaStorage,
    layout: &Layout,
    stream: &'a CudaStream,
    readings: &mut Vec<SyncOnDrop<'a>>,
) -> Result<DeviceView> {
    let (dtype, (address, reading)) = match &storage.slice {
        CudaStorageSlice::F32(slice) => (DType::F32, slice.device_ptr(stream)),
        CudaStorageSlice::F16(slice) => (DType::F16, slice.device_ptr(stream)),
        CudaStorageSlice::BF16(slice) => (DType::BF16, slice.device_ptr(stream)),
        CudaStorageSlice::I32(slice) => (DType::I32, slice.device_ptr(stream)),
        CudaStorageSlice::U32(slice) => (DType::I32, slice.device_ptr(stream)),
        _ => return Err(unsupported(storage.dtype())),
    };
    readings.push(reading);
    let ((shape, strides), first) = (four_axes(layout)?, address + (layout.start_offset() * dtype.size()) as u64);
    heedful::Layout::strided(dtype, shape, strides)
        .and_then(|layout| DeviceView::new(first, layout))
        .map_err(Error::wrap)
}
