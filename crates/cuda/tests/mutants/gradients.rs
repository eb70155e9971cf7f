//! The calls on which the backward kernels for wide heads and for `indices`, or a mutant of one, run.

use heedful_core::check::check_gradients;
use heedful_core::{
    Anchor, Attention, Backward, Extras, Gradients, Options, Output, Progress, View, ViewMut, bf16, reference,
};
use heedful_cuda::{Gpu, Launcher, Variant};
use libtest_mimic::Failed;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::pass::Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Gradient {
    /// For heads wider than 256, on `wgmma`.
    Wide,
    /// Likewise, on `mma.sync`.
    WideAmpere,
    /// For `indices`, on `mma.sync`.
    Streamed,
    /// For MLA with `indices`, on `wgmma`.
    Latent,
}

impl Gradient {
    pub(crate) const ALL: [Self; 4] = [Self::Wide, Self::WideAmpere, Self::Streamed, Self::Latent];

    pub(crate) fn variant(self, gpu: &Gpu) -> Variant {
        let is_main = |variant: &Variant| match variant {
            Variant::SparseBackward(kernel) => kernel.to_string().contains("sparse_backward"),
            _ => matches!(variant, Variant::Backward(_)),
        };
        let mut main = None;
        let find = |launcher: &Launcher| {
            main = launcher.plan().kernels().find(is_main);
            Ok(())
        };
        self.with_call([1, 1, 1, self.sizes()[0][3]], |backward, gradients| {
            gpu.backward_staged_with(backward, gradients, find)
        })
        .unwrap();
        main.unwrap()
    }

    pub(crate) fn run(self, gpu: impl Fn() -> Gpu, image: Option<&[u8]>) -> Result<Outcome, Failed> {
        let variant = self.variant(&gpu());
        let mut outcomes = self.sizes().iter().map(|&size| {
            let gpu = gpu();
            // SAFETY: the image ends in NUL, and the emulator runs any PTX safely.
            unsafe { gpu.function_from(variant, image) }?;
            self.with_call(size, |backward, gradients| gpu.backward_staged(backward, gradients))
        });
        outcomes.find(|outcome| !matches!(outcome, Ok(Outcome::Right))).unwrap_or(Ok(Outcome::Right))
    }

    /// The batch size, the queries, the keys and the query heads of each call. Every ring goes round.
    fn sizes(self) -> &'static [[usize; 4]] {
        match self {
            // Patches whose sums wait for later ones, then many tasks that load nothing, since no query sees their keys.
            Self::Wide => &[[1, 260, 260, 1], [5, 8, 520, 1]],
            // Several tiles for each CTA, and more blocks than can wait.
            Self::WideAmpere => &[[1, 70, 450, 1], [1, 1100, 9, 1]],
            Self::Streamed => &[[1, 2, 130, 32]],
            Self::Latent => &[[1, 2, 170, 64]],
        }
    }

    /// Of the keys and of the values. They leave no loop a number of steps that would spare it a wait.
    fn widths(self) -> [usize; 2] {
        match self {
            Self::Wide => [72, 264],
            Self::WideAmpere => [520, 72],
            Self::Streamed => [128, 128],
            Self::Latent => [576, 512],
        }
    }

    fn with_call(
        self,
        [batch, q_len, kv_len, heads]: [usize; 4],
        run: impl FnOnce(&Backward<View<'_>>, &mut Gradients<ViewMut<'_>>) -> heedful_core::Result<()>,
    ) -> Result<Outcome, Failed> {
        let ([width, v_width], mut random) = (self.widths(), SmallRng::seed_from_u64(1));
        let indices = Vec::from_iter((0..q_len * kv_len).map(|_| random.random_range(-9..kv_len as i32)));
        let shapes @ [q_shape, k_shape, v_shape] =
            [[batch, q_len, heads, width], [batch, kv_len, 1, width], [batch, kv_len, 1, v_width]];
        let mut normal = |shape: [usize; 4]| {
            let element = |_: usize| bf16::from_f32(random.sample(rand_distr::StandardNormal));
            Vec::from_iter((0..shape.iter().product()).map(element))
        };
        let out_shape = [batch, q_len, heads, v_width];
        let ([q, k, v, dout, mut out], [mut dq, mut dk, mut dv]) =
            ([q_shape, k_shape, v_shape, out_shape, out_shape].map(&mut normal), shapes.map(&mut normal));
        let (options, extras) = match self {
            Self::Wide | Self::WideAmpere => (Options::new().causal(true).anchor(Anchor::TopLeft), Extras::new()),
            Self::Streamed | Self::Latent => {
                (Options::new(), Extras::new().indices(View::new(&indices, [1, q_len, 1, kv_len])?))
            }
        };
        let in_keys = || View::strided(&k, v_shape, [0, width as isize, 0, 1], 0);
        let v = if self == Self::Latent { in_keys() } else { View::new(&v, v_shape) }?;
        let attention = Attention::with_extras(View::new(&q, q_shape)?, View::new(&k, k_shape)?, v, options, extras)?;
        let mut lse = vec![0.0; batch * q_len * heads];
        reference::forward(&attention, ViewMut::new(&mut out, out_shape)?, Some(&mut lse), Progress::NONE)?;
        let output = Output { out: View::new(&out, out_shape)?, lse: View::vector(&lse) };
        let backward = Backward::new(attention, output, View::new(&dout, out_shape)?, None)?;

        let mut gradients = Gradients::new(
            ViewMut::new(&mut dq, q_shape)?,
            ViewMut::new(&mut dk, k_shape)?,
            ViewMut::new(&mut dv, v_shape)?,
        );
        if let Err(finding) = run(&backward, &mut gradients) {
            return Ok(Outcome::Finding(finding.to_string()));
        }
        let gradients = Gradients::new(View::new(&dq, q_shape)?, View::new(&dk, k_shape)?, View::new(&dv, v_shape)?);
        let passed = check_gradients(&backward, &gradients, Progress::NONE)?.passed();
        Ok(if passed { Outcome::Right } else { Outcome::WrongNumbers })
    }
}
