//! Running a kernel, or a mutant in its place, on the emulator.

use heedful_core::check::{check, check_gradients};
use heedful_core::{
    Anchor, Attention, Backward, DType, DeviceView, Element, Extras, F8E4M3, Gradients, Layout, MaskMod, Options,
    Output, Progress, View, ViewMut, bf16, reference,
};
use heedful_cuda::{BackwardKernel, ForwardKernel, Gpu, Staged, Variant};
use itertools::iproduct;
use libtest_mimic::Failed;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::eight_bit::EightBit;
use crate::gradients::Gradient;
use crate::indexer::Indexing;
use crate::latent::Latent;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pass {
    Forward,
    Backward,
    Decode,
    /// Its forward pass. The others are Hopper's.
    Blackwell,
    /// With a `mask_mod` and a bias, for which a CTA has a scout and one more ring.
    MaskedForward,
    MaskedBackward,
    /// With an FP8 KV cache.
    Widening,
    WideningDecode,
    /// With heads so wide that two CTAs share each tile.
    Paired,
    /// With keys so long that two CTAs load them for each other.
    Multicast,
    EightBit(EightBit),
    Latent(Latent),
    Indexer(Indexing),
    Gradient(Gradient),
}

pub(crate) enum Outcome {
    Right,
    WrongNumbers,
    Finding(String),
}

impl Pass {
    pub(crate) fn variant(self) -> Variant {
        if let Self::Latent(kernel) = self {
            return kernel.variant(&self.gpu());
        }
        if let Self::Indexer(kernel) = self {
            return kernel.variant(&self.gpu());
        }
        if let Self::Gradient(kernel) = self {
            return kernel.variant(&self.gpu());
        }
        if let Self::EightBit(kernel) = self {
            return kernel.variant(&self.gpu());
        }
        let at = |nth: u64, shape| DeviceView::new(nth << 32, Layout::contiguous(DType::BF16, shape).unwrap()).unwrap();
        let (q_len, heads) = if self.plain() == Self::Decode { (1, 1) } else { (1024, 64) };
        let [q, head] = [q_len, 1024].map(|length| at(1, [1, length, heads, self.head_dim()]));
        let kv_len = if self == Self::Multicast { 4096 } else { 1024 };
        let dtype = if self.widens() { DType::E4M3 } else { DType::BF16 };
        let cache = Layout::contiguous(dtype, [1, kv_len, heads, self.head_dim()]).unwrap();
        let [keys, values] = [1, 3].map(|nth| DeviceView::new(nth << 32, cache).unwrap());
        let (options, extras) = self.with_options(Options::new(), at(2, [1, 1, 1024, 1024]));
        let (attention, gpu) = (Attention::with_extras(q, keys, values, options, extras).unwrap(), self.gpu());
        if self.is_backward() {
            Variant::Backward(BackwardKernel::for_call(gpu.card(), &attention, &Gradients::new(q, head, head)).unwrap())
        } else {
            Variant::Forward(ForwardKernel::for_call(gpu.card(), &attention).unwrap())
        }
    }

    /// The same with no option.
    pub(crate) fn plain(self) -> Self {
        match self {
            Self::MaskedForward | Self::Widening | Self::Paired | Self::EightBit(_) => Self::Forward,
            Self::Multicast => Self::Paired,
            Self::WideningDecode => Self::Decode,
            Self::MaskedBackward => Self::Backward,
            Self::Latent(_) => Self::Latent(Latent::Dense),
            Self::Forward | Self::Backward | Self::Decode | Self::Blackwell | Self::Indexer(_) | Self::Gradient(_) => {
                self
            }
        }
    }

    /// With two panels the forward kernel has queries both in registers and in a ring, and stages its output.
    fn head_dim(self) -> usize {
        if self == Self::Paired { 512 } else { 128 }
    }

    fn widens(self) -> bool {
        matches!(self, Self::Widening | Self::WideningDecode)
    }

    fn is_backward(self) -> bool {
        self.plain() == Self::Backward
    }

    fn with_options<T>(self, options: Options, bias: T) -> (Options, Extras<T>) {
        if !matches!(self, Self::MaskedForward | Self::MaskedBackward) {
            return (options, Extras::new());
        }
        let gap = MaskMod::new(|_, at| at.query.lt(256) | at.key.lt(100) | at.key.ge(256)).unwrap();
        (options.mask_mod(gap), Extras::new().bias(bias))
    }

    fn gpu(self) -> Gpu {
        let arch = if self == Self::Gradient(Gradient::WideAmpere) { "sm_80" } else { "sm_90a" };
        if self == Self::Multicast {
            return Gpu::emulated_with(arch, 2).unwrap();
        }
        Gpu::emulated(if self == Self::Blackwell { "sm_100a" } else { arch }).unwrap()
    }

    /// Every ring goes round, as each of the emulator's CTAs takes several tiles: first of several steps, then of one,
    /// and in the backward pass of none, since no query sees their keys. Its last tile is cut into pieces.
    pub(crate) fn run(self, image: Option<&[u8]>) -> Result<Outcome, Failed> {
        let sizes: &[_] = match self {
            Self::Latent(kernel) => return kernel.run(|| self.gpu(), image),
            Self::Indexer(kernel) => return kernel.run(|| self.gpu(), image),
            Self::Gradient(kernel) => return kernel.run(|| self.gpu(), image),
            Self::EightBit(kernel) => return kernel.run(|| self.gpu(), image),
            Self::Forward | Self::Blackwell | Self::MaskedForward | Self::Widening => &[[384, 384, 5], [128, 128, 15]],
            Self::Paired => &[[256, 256, 1], [128, 64, 4]],
            Self::Multicast => &[[400, 4001, 1]],
            // A cluster of two, and then CTAs that are alone.
            Self::Decode | Self::WideningDecode => &[[16, 1024, 1], [3, 400, 2]],
            Self::Backward | Self::MaskedBackward => &[[256, 256, 3], [64, 64, 15], [64, 1024, 3], [1024, 64, 1]],
        };
        // The backward kernel has a second loop, for steps that lie inside the band.
        let masks: &[bool] = if self.is_backward() { &[true, false] } else { &[self != Self::Multicast] };
        let mut outcomes = iproduct!(sizes, masks).map(|(&size, &causal)| self.run_on(size, causal, image));
        outcomes.find(|outcome| !matches!(outcome, Ok(Outcome::Right))).unwrap_or(Ok(Outcome::Right))
    }

    fn run_on(self, [q_len, kv_len, heads]: [usize; 3], causal: bool, image: Option<&[u8]>) -> Result<Outcome, Failed> {
        let mut random = SmallRng::seed_from_u64(1);
        let mut tensor = |length: usize, spread: f32| {
            let normal = |_| bf16::from_f32(spread * random.sample::<f32, _>(rand_distr::StandardNormal));
            (0..length * heads * self.head_dim()).map(normal).collect::<Vec<_>>()
        };
        // Scores spread so widely that later blocks move the softmax's base.
        let (q, k, v, dout) = (tensor(q_len, 4.0), tensor(kv_len, 1.0), tensor(kv_len, 1.0), tensor(q_len, 1.0));
        let bias = tensor((q_len * kv_len).div_ceil(heads * self.head_dim()), 1.0);
        let shape_of = |elements: usize| [1, elements / (heads * self.head_dim()), heads, self.head_dim()];
        let shape = shape_of(q.len());
        let view = |data| View::new::<bf16>(data, shape_of(<[bf16]>::len(data)));
        let anchor = if self.plain() == Self::Decode { Anchor::BottomRight } else { Anchor::TopLeft };
        let bias = View::new(&bias[..q_len * kv_len], [1, 1, q_len, kv_len])?;
        let (options, extras) = self.with_options(Options::new().causal(causal).anchor(anchor), bias);
        let narrow =
            [&k, &v].map(|wide| Vec::from_iter(wide.iter().map(|it| <F8E4M3 as Element>::from_f32(it.to_f32()))));
        let [keys, values] = if self.widens() {
            narrow.each_ref().map(|it| View::new(it, shape_of(it.len())))
        } else {
            [view(&k), view(&v)]
        };
        let attention = Attention::with_extras(view(&q)?, keys?, values?, options, extras)?;

        let gpu = self.gpu();
        // SAFETY: the image ends in NUL, and the emulator runs any PTX safely.
        unsafe { gpu.function_from(self.variant(), image) }?;
        let [mut out, mut dq, mut dk, mut dv] = [&q, &q, &k, &v].map(|like| vec![bf16::ZERO; like.len()]);
        let passed = if !self.is_backward() {
            let mut staged = Staged::new(&gpu, &attention)?;
            if let Err(finding) = staged.run(1) {
                return Ok(Outcome::Finding(finding.to_string()));
            }
            staged.read(ViewMut::new(&mut out, shape)?, None)?;
            check(&attention, view(&out)?, None, Progress::NONE)?.passed()
        } else {
            let mut lse = vec![0.0; q_len * heads];
            reference::forward(&attention, ViewMut::new(&mut out, shape)?, Some(&mut lse), Progress::NONE)?;
            let backward =
                Backward::new(attention, Output { out: view(&out)?, lse: View::vector(&lse) }, view(&dout)?, None)?;
            let mut gradients = Gradients::new(&mut dq, &mut dk, &mut dv).try_map(|data| {
                let shape = shape_of(data.len());
                ViewMut::new(data, shape)
            })?;
            if let Err(finding) = gpu.backward_staged(&backward, &mut gradients) {
                return Ok(Outcome::Finding(finding.to_string()));
            }
            check_gradients(&backward, &Gradients::new(view(&dq)?, view(&dk)?, view(&dv)?), Progress::NONE)?.passed()
        };
        Ok(if passed { Outcome::Right } else { Outcome::WrongNumbers })
    }
}
