//! The operation on tensors in host memory.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, Error, Layout, Result, Shape, Storage, WithDType, bail};
use heedful::{Attention, Device, Element, Extras, Scalar, View, ViewMut, bf16, f16};

use crate::{Operation, four_axes, unsupported};

pub(crate) fn forward(operation: &Operation<'_>, inputs: [(&CpuStorage, &Layout); 3]) -> Result<(CpuStorage, Shape)> {
    let locked: Vec<_> = operation.extras.iter().map(|(extra, tensor)| (extra, tensor.storage_and_layout())).collect();
    let mut extras = Extras::new();
    for (extra, (storage, layout)) in &locked {
        let Storage::Cpu(storage) = &**storage else { bail!("{extra} is not on the CPU") };
        extras = extras.with(*extra, Some(view(storage, layout)?));
    }
    let [q, k, v] = inputs.map(|(storage, layout)| view(storage, layout));
    let attention = Attention::with_extras(q?, k?, v?, operation.options, extras).map_err(Error::wrap)?;
    let out = match attention.problem().dtype() {
        heedful::DType::F16 => run::<f16>(&attention),
        heedful::DType::BF16 => run::<bf16>(&attention),
        _ => run::<f32>(&attention),
    };
    Ok((out.map_err(Error::wrap)?, Shape::from(&attention.problem().out_shape())))
}

fn run<T: Element + WithDType>(attention: &Attention<View<'_>>) -> heedful::Result<CpuStorage> {
    let shape = attention.problem().out_shape();
    let mut out = vec![T::zeroed(); shape.iter().product()];
    Device::open("cpu")?.forward(attention, ViewMut::new(&mut out, shape)?, None)?;
    Ok(T::to_cpu_storage_owned(out))
}

fn view<'a>(storage: &'a CpuStorage, layout: &Layout) -> Result<View<'a>> {
    match storage {
        CpuStorage::F32(data) => strided(data, layout),
        CpuStorage::F16(data) => strided(data, layout),
        CpuStorage::BF16(data) => strided(data, layout),
        CpuStorage::I32(data) => strided(data, layout),
        CpuStorage::U32(data) => strided(bytemuck::cast_slice::<_, i32>(data), layout),
        other => Err(unsupported(other.dtype())),
    }
}

fn strided<'a, T: Scalar>(data: &'a [T], layout: &Layout) -> Result<View<'a>> {
    let (shape, strides) = four_axes(layout)?;
    View::strided(data, shape, strides, layout.start_offset()).map_err(Error::wrap)
}
