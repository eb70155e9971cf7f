//! One call, as a custom operation of candle: both its passes, on any [`Backend`].

use std::ops::Deref;
use std::sync::OnceLock;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, D, DType, Device, Error, Layout, Result, Shape, Storage, Tensor, bail,
};
use heedful::{Extra, Extras, Options};

pub(crate) const NAME: &str = "heedful-attention";

/// A tensor's storage, and where its elements lie in that.
pub(crate) type Held<'a, S> = (&'a S, &'a Layout);

/// The inputs of a forward call.
pub(crate) struct Call<'a, S> {
    pub qkv: [Held<'a, S>; 3],
    pub options: Options,
    pub extras: Extras<Held<'a, S>>,
}

/// A kind of candle's storage, and Heedful's device for it. Outputs are contiguous.
pub(crate) trait Backend: BackendStorage<Device: BackendDevice<Storage = Self>> {
    fn of(storage: &Storage) -> Option<&Self>;
    fn into_storage(self) -> Storage;
    fn forward(call: &Call<'_, Self>, out: (&mut Self, &Layout), lse: Option<&mut Self>) -> Result<()>;
    /// `results` are the output, the LSE and the output's gradient.
    fn backward(
        call: &Call<'_, Self>,
        results: [Held<'_, Self>; 3],
        gradients: [(&mut Self, &Layout); 3],
    ) -> Result<()>;
}

/// candle hands an operation three tensors, so it carries any others itself.
pub(crate) struct Operation {
    options: Options,
    extras: Extras<Tensor>,
    keeps_lse: bool,
    lse: OnceLock<Tensor>,
}

impl Operation {
    pub(crate) fn new(options: Options, extras: Extras<&Tensor>, keeps_lse: bool) -> Self {
        Self { options, extras: extras.map(|&tensor| tensor.clone()), keeps_lse, lse: OnceLock::new() }
    }

    fn has(&self, extra: Extra) -> bool {
        self.extras.get(extra).is_some()
    }

    /// Lends `body` the call, once it is known that Heedful will read its tensors as the caller means them.
    fn with_call<S: Backend, T>(
        &self,
        qkv: [Held<'_, S>; 3],
        body: impl FnOnce(&Call<'_, S>) -> Result<T>,
    ) -> Result<T> {
        let starts = [Extra::CuSeqlensQ, Extra::CuSeqlensK, Extra::CuSeqlensK];
        for ((name, (_, layout)), starts) in ["q", "k", "v"].into_iter().zip(qkv).zip(starts) {
            let (rank, axes) = if self.has(starts) { (3, "tokens") } else { (4, "batch, length") };
            if layout.dims().len() != rank {
                bail!("{name} has the shape {:?}; give [{axes}, heads, head_dim]", layout.dims());
            }
        }
        let (device, locked) = (qkv[0].0.device(), self.extras.map(Tensor::storage_and_layout));
        let extras = locked.try_map(|extra, (storage, layout)| match S::of(storage) {
            Some(own) if own.device().same_device(device) => Ok((own, *layout)),
            _ => bail!("{extra} is on {:?} but q is on {:?}; move it", storage.device().location(), device.location()),
        })?;
        body(&Call { qkv, options: self.options, extras })
    }

    fn forward<S: Backend>(&self, qkv: [Held<'_, S>; 3], keeps_lse: bool) -> Result<(S, Shape)> {
        self.with_call(qkv, |call| {
            let [(q, q_layout), _, (_, v_layout)] = qkv;
            let (rows, width) = (&q_layout.dims()[..q_layout.dims().len() - 1], v_layout.dim(D::Minus1)?);
            let (shape, lse_shape) =
                (Shape::from([rows, &[width]].concat()), Shape::from(rows.iter().product::<usize>()));
            let mut out = allocate(q, &shape, q.dtype())?;
            let mut lse = keeps_lse.then(|| allocate(q, &lse_shape, DType::F32)).transpose()?;
            S::forward(call, (&mut out, &Layout::contiguous(&shape)), lse.as_mut())?;
            if let Some(lse) = lse {
                self.lse.get_or_init(|| tensor(lse, lse_shape));
            }
            Ok((out, shape))
        })
    }

    fn backward<S: Backend>(&self, qkv: [&Tensor; 3], out: &Tensor, dout: &Tensor) -> Result<[Tensor; 3]> {
        let locked = qkv.map(Tensor::storage_and_layout);
        let inputs = held::<S>(&locked);
        if self.lse.get().is_none() {
            self.forward(inputs, true)?;
        }
        let results =
            [out, self.lse.get().expect("the forward pass has kept it"), dout].map(Tensor::storage_and_layout);
        let mut shapes = qkv.map(|tensor| tensor.dims().to_vec());
        // Each sequence's slots have gradients of their own.
        if let Some(table) = self.extras.get(Extra::PageTable) {
            let (sequences, pages) = table.dims2()?;
            shapes[1..].iter_mut().for_each(|shape| (shape[0], shape[1]) = (sequences, pages * shape[1]));
        }
        let [q_layout, k_layout, v_layout] = &shapes.map(Layout::contiguous);
        let [dq, dk, dv] = [q_layout, k_layout, v_layout].map(|it| allocate(inputs[0].0, it.shape(), out.dtype()));
        let (mut dq, mut dk, mut dv) = (dq?, dk?, dv?);
        let gradients = [(&mut dq, q_layout), (&mut dk, k_layout), (&mut dv, v_layout)];
        self.with_call(inputs, |call| S::backward(call, held(&results), gradients))?;
        Ok([(dq, q_layout), (dk, k_layout), (dv, v_layout)].map(|(storage, it)| tensor(storage, it.shape().clone())))
    }
}

impl CustomOp3 for Operation {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(
        &self,
        q: &CpuStorage,
        q_layout: &Layout,
        k: &CpuStorage,
        k_layout: &Layout,
        v: &CpuStorage,
        v_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.forward([(q, q_layout), (k, k_layout), (v, v_layout)], self.keeps_lse)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        q: &CudaStorage,
        q_layout: &Layout,
        k: &CudaStorage,
        k_layout: &Layout,
        v: &CudaStorage,
        v_layout: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        self.forward([(q, q_layout), (k, k_layout), (v, v_layout)], self.keeps_lse)
    }

    #[cfg(not(feature = "cuda"))]
    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        bail!("the tensors are on a GPU, but heedful-candle was built for the CPU alone; give it the feature cuda")
    }

    fn bwd(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        out: &Tensor,
        dout: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        if let Some((extra, _)) = self.extras.iter().find(|(_, tensor)| tensor.track_op()) {
            bail!("{extra} depends on a variable, but only q, k and v get gradients; detach it");
        }
        let [dq, dk, dv] = match q.device() {
            #[cfg(feature = "cuda")]
            Device::Cuda(_) => self.backward::<CudaStorage>([q, k, v], out, dout)?,
            _ => self.backward::<CpuStorage>([q, k, v], out, dout)?,
        };
        let Some(table) = self.extras.get(Extra::PageTable) else { return Ok((Some(dq), Some(dk), Some(dv))) };
        // An unused entry may be anything, and has zeros to add. candle converts i32 only on the CPU.
        let pages = table.to_device(&Device::Cpu)?.flatten_all()?.to_dtype(DType::I64)?;
        let pages = pages.clamp(0i64, k.dim(0)? as i64 - 1)?.to_device(q.device())?;
        let into_pages = |pool: &Tensor, gradient: Tensor| {
            let (_, page_size, heads, width) = pool.dims4()?;
            pool.zeros_like()?.index_add(&pages, &gradient.reshape((pages.dim(0)?, page_size, heads, width))?, 0)
        };
        Ok((Some(dq), Some(into_pages(k, dk)?), Some(into_pages(v, dv)?)))
    }
}

/// A tensor's layout on Heedful's four axes, of which it has the last.
pub(crate) fn four_axes(dtype: DType, layout: &Layout) -> Result<heedful::Layout> {
    let dtype = match dtype {
        DType::F32 => heedful::DType::F32,
        DType::F16 => heedful::DType::F16,
        DType::BF16 => heedful::DType::BF16,
        DType::I32 | DType::U32 => heedful::DType::I32,
        DType::U8 => heedful::DType::Bool,
        other => return Err(unsupported(other)),
    };
    let (mut shape, mut strides) = ([1; 4], [0; 4]);
    let Some(first) = shape.len().checked_sub(layout.dims().len()) else {
        bail!("a tensor has the shape {:?}; give at most four axes", layout.dims());
    };
    shape[first..].copy_from_slice(layout.dims());
    for (to, &stride) in strides[first..].iter_mut().zip(layout.stride()) {
        *to = stride.try_into()?;
    }
    heedful::Layout::strided(dtype, shape, strides).map_err(Error::wrap)
}

pub(crate) fn unsupported(dtype: DType) -> Error {
    Error::UnsupportedDTypeForOp(dtype, NAME)
}

fn allocate<S: Backend>(beside: &S, shape: &Shape, dtype: DType) -> Result<S> {
    // SAFETY: it is an output, of which a call that succeeds writes every element.
    unsafe { beside.device().alloc_uninit(shape, dtype) }
}

fn tensor(storage: impl Backend, shape: Shape) -> Tensor {
    Tensor::from_storage(storage.into_storage(), shape, BackpropOp::none(), false)
}

fn held<'a, S: Backend>(locked: &'a [(impl Deref<Target = Storage>, &Layout); 3]) -> [Held<'a, S>; 3] {
    locked.each_ref().map(|(storage, layout)| (S::of(storage).expect("all are on the device of q"), *layout))
}
