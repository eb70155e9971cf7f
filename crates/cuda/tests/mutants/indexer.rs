//! The call on which the indexer's kernels, or a mutant of one, run.

use heedful_core::check::check_indexer;
use heedful_core::staging::Uploads;
use heedful_core::{DType, DeviceView, Element, F8E4M3, Indexer, IndexerOptions, Layout, Progress, View, ViewMut};
use heedful_cuda::{Gpu, Plan, Variant};
use libtest_mimic::Failed;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::pass::Outcome;

const HEADS: usize = 32;
const SLOTS: usize = 9000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Indexing {
    Scores,
    TopK,
}

impl Indexing {
    pub(crate) const ALL: [Self; 2] = [Self::Scores, Self::TopK];

    pub(crate) fn variant(self, gpu: &Gpu) -> Variant {
        let plan = self.with_call(|indexer| {
            let out = DeviceView::new(1 << 50, Layout::contiguous(DType::I32, indexer.shape())?)?;
            Ok(Plan::indexer(gpu.card(), &Uploads::new(gpu).indexer(indexer)?, out)?)
        });
        plan.unwrap().kernels().nth(self as usize).unwrap()
    }

    pub(crate) fn run(self, gpu: impl Fn() -> Gpu, image: Option<&[u8]>) -> Result<Outcome, Failed> {
        let (variant, gpu) = (self.variant(&gpu()), gpu());
        // SAFETY: the image ends in NUL, and the emulator runs any PTX safely.
        unsafe { gpu.function_from(variant, image) }?;
        self.with_call(|indexer| {
            let mut out = vec![0; indexer.shape().iter().product()];
            if let Err(finding) = gpu.indexer_staged(indexer, ViewMut::new(&mut out, indexer.shape())?) {
                return Ok(Outcome::Finding(finding.to_string()));
            }
            let wrong = check_indexer(indexer, View::new(&out, indexer.shape())?, Progress::NONE)?;
            Ok(if wrong.is_none() { Outcome::Right } else { Outcome::WrongNumbers })
        })
    }

    /// Each CTA's stages go round, and a row of ranks takes several runs.
    fn with_call<T>(self, body: impl FnOnce(&Indexer<View<'_>>) -> Result<T, Failed>) -> Result<T, Failed> {
        let (queries, width) = if self == Self::Scores { (5, 128) } else { (1, 16) };
        let mut random = SmallRng::seed_from_u64(1);
        let mut normal =
            |count| Vec::from_iter((0..count).map(|_| random.sample::<f32, _>(rand_distr::StandardNormal)));
        let (weights, scales) = (normal(queries * HEADS), normal(SLOTS));
        let [q, k] = [queries * HEADS, SLOTS]
            .map(|rows| Vec::from_iter(normal(rows * width).into_iter().map(<F8E4M3 as Element>::from_f32)));
        let (q, k) = (View::new(&q, [1, queries, HEADS, width])?, View::new(&k, [1, SLOTS, 1, width])?);
        let options = IndexerOptions::top(500).k_scale(View::vector(&scales));
        body(&Indexer::new(q, k, View::matrix(&weights, [queries, HEADS])?, options)?)
    }
}
