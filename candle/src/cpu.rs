//! Tensors in host memory.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, Error, Layout, Result, Storage};
use heedful::{Attention, Backward, Device, Gradients, Output, View, ViewMut};

use crate::operation::{Backend, Call, Held, four_axes, unsupported};

impl Backend for CpuStorage {
    fn of(storage: &Storage) -> Option<&Self> {
        if let Storage::Cpu(own) = storage { Some(own) } else { None }
    }

    fn into_storage(self) -> Storage {
        Storage::Cpu(self)
    }

    fn forward(call: &Call<'_, Self>, out: (&mut Self, &Layout), lse: Option<&mut Self>) -> Result<()> {
        let lse = if let Some(Self::F32(lse)) = lse { Some(&mut lse[..]) } else { None };
        let (attention, out) = (attention(call)?, view_mut(out)?);
        Device::open("cpu").and_then(|cpu| cpu.forward(&attention, out, lse)).map_err(Error::wrap)
    }

    fn backward(
        call: &Call<'_, Self>,
        results: [Held<'_, Self>; 3],
        gradients: [(&mut Self, &Layout); 3],
    ) -> Result<()> {
        let ([out, lse, dout], [dq, dk, dv]) = (results.map(view), gradients.map(view_mut));
        let backward = Backward::new(attention(call)?, Output { out: out?, lse: lse? }, dout?, None);
        let gradients = Gradients::new(dq?, dk?, dv?);
        backward.and_then(|backward| Device::open("cpu")?.backward(&backward, gradients)).map_err(Error::wrap)
    }
}

fn attention<'a>(call: &Call<'a, CpuStorage>) -> Result<Attention<View<'a>>> {
    let ([q, k, v], extras) = (call.qkv.map(view), call.extras.try_map(|_, &held| view(held))?);
    Attention::with_extras(q?, k?, v?, call.options, extras).map_err(Error::wrap)
}

fn view<'a>((storage, layout): Held<'a, CpuStorage>) -> Result<View<'a>> {
    let first: *const u8 = match storage {
        CpuStorage::F32(data) => data.as_ptr().cast(),
        CpuStorage::F16(data) => data.as_ptr().cast(),
        CpuStorage::BF16(data) => data.as_ptr().cast(),
        CpuStorage::I32(data) => data.as_ptr().cast(),
        CpuStorage::U32(data) => data.as_ptr().cast(),
        CpuStorage::U8(data) => data.as_ptr(),
        other => return Err(unsupported(other.dtype())),
    };
    let first = first.wrapping_add(layout.start_offset() * storage.dtype().size_in_bytes());
    // SAFETY: a tensor's layout lies within its storage, which is borrowed.
    unsafe { View::from_raw_parts(first, four_axes(storage.dtype(), layout)?) }.map_err(Error::wrap)
}

fn view_mut<'a>((storage, layout): (&'a mut CpuStorage, &Layout)) -> Result<ViewMut<'a>> {
    let shape = four_axes(storage.dtype(), layout)?.shape();
    let view = match storage {
        CpuStorage::F32(data) => ViewMut::new(data, shape),
        CpuStorage::F16(data) => ViewMut::new(data, shape),
        CpuStorage::BF16(data) => ViewMut::new(data, shape),
        other => return Err(unsupported(other.dtype())),
    };
    view.map_err(Error::wrap)
}
