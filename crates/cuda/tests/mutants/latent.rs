//! The calls on which the kernels for MLA, or a mutant of one, run.

use heedful_core::check::check;
use heedful_core::{Attention, Extras, F8E4M3, Options, Progress, Record, View, ViewMut, bf16};
use heedful_cuda::{Gpu, Staged, Variant};
use libtest_mimic::Failed;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::pass::Outcome;

const HEADS: usize = 64;
const WIDTH: usize = 576;
const SLOTS: usize = 600;

/// How the keys arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Latent {
    /// By TMA, in balanced shares.
    Dense,
    /// By lists, in tiles that are drawn.
    Listed,
    Records,
}

impl Latent {
    pub(crate) const ALL: [Self; 3] = [Self::Dense, Self::Listed, Self::Records];

    pub(crate) fn variant(self, gpu: &Gpu) -> Variant {
        self.with_call(1, |attention| Ok(Staged::new(gpu, attention)?.launcher().plan().kernels().next().unwrap()))
            .unwrap()
    }

    /// Lists have several blocks, and then one.
    pub(crate) fn run(self, gpu: impl Fn() -> Gpu, image: Option<&[u8]>) -> Result<Outcome, Failed> {
        let tops: &[_] = if self == Self::Dense { &[0] } else { &[200, 40] };
        let mut outcomes = tops.iter().map(|&top| self.run_on(top, &gpu, image));
        outcomes.find(|outcome| !matches!(outcome, Ok(Outcome::Right))).unwrap_or(Ok(Outcome::Right))
    }

    fn run_on(self, top: usize, gpu: impl Fn() -> Gpu, image: Option<&[u8]>) -> Result<Outcome, Failed> {
        let (variant, gpu) = (self.variant(&gpu()), gpu());
        // SAFETY: the image ends in NUL, and the emulator runs any PTX safely.
        unsafe { gpu.function_from(variant, image) }?;
        self.with_call(top, |attention| {
            let (mut staged, shape) = (Staged::new(&gpu, attention)?, attention.problem().out_shape());
            if let Err(finding) = staged.run(1) {
                return Ok(Outcome::Finding(finding.to_string()));
            }
            let mut out = vec![bf16::ZERO; shape.iter().product()];
            staged.read(ViewMut::new(&mut out, shape)?, None)?;
            let passed = check(attention, View::new(&out, shape)?, None, Progress::NONE)?.passed();
            Ok(if passed { Outcome::Right } else { Outcome::WrongNumbers })
        })
    }

    /// Every ring goes round, as each of the emulator's CTAs takes several tiles, and some of those several blocks.
    /// The longest dense tile is handed over.
    fn with_call<T>(
        self,
        top: usize,
        body: impl FnOnce(&Attention<View<'_>>) -> Result<T, Failed>,
    ) -> Result<T, Failed> {
        let lengths = [10, SLOTS as i32, 70, 10, 10, 10, 10, 10, 10];
        let [batch, q_len] = if self == Self::Dense { [lengths.len(), 1] } else { [1, 8] };
        let mut random = SmallRng::seed_from_u64(1);
        let indices: Vec<i32> = (0..q_len * top).map(|_| random.random_range(-9..SLOTS as i32)).collect();
        // Such bytes make small numbers in each of a record's formats.
        let byte = |_| F8E4M3::from_bits(random.random::<u8>() & 0xbd | 0x38);
        let bytes: Vec<_> = (0..SLOTS * Record::V32.bytes()).map(byte).collect();
        let mut normal = |count: usize, spread: f32| -> Vec<_> {
            (0..count).map(|_| bf16::from_f32(spread * random.sample::<f32, _>(rand_distr::StandardNormal))).collect()
        };
        // Scores spread so widely that later blocks move the softmax's base.
        let (q, cache) = (normal(batch * q_len * HEADS * WIDTH, 4.0), normal(SLOTS * WIDTH, 1.0));
        let channels = |width| View::strided(&cache, [batch, SLOTS, 1, width], [0, WIDTH as isize, 0, 1], 0);
        let records = View::new(&bytes, [1, SLOTS, 1, Record::V32.bytes()])?;
        let [k, v] = if self == Self::Records { [records; 2] } else { [channels(WIDTH)?, channels(512)?] };
        let extras = match self {
            Self::Dense => Extras::new().kv_lengths(View::vector(&lengths)),
            Self::Listed | Self::Records => Extras::new().indices(View::new(&indices, [1, q_len, 1, top])?),
        };
        let q = View::new(&q, [batch, q_len, HEADS, WIDTH])?;
        body(&Attention::with_extras(q, k, v, Options::new().causal(true), extras)?)
    }
}
