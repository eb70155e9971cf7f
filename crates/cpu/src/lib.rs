//! Fused attention kernels for CPUs.
//!
//! A forward call is cut into tasks by a `plan`, which a `queue` hands to `threads`. Each runs the `tiled` kernel for
//! prefill, or the `streamed` one for decode, where there are few queries. They share `scoring` with the `backward`
//! pass, whose options the `interpreter` evaluates. All are written once, over the vector operations in `simd`.
//!
//! This crate is an implementation detail of `heedful`.

// Register tiles are indexed by constant bounds so that their loops unroll.
#![allow(clippy::needless_range_loop)]
// A wildcard would let a new dtype pass for an old one.
#![warn(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod append;
mod backward;
mod block_mask;
mod float_mode;
mod folded;
mod forward;
mod head;
mod indexer;
mod interpreter;
mod isa;
mod list;
mod merge;
mod meter;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod openmp;
mod output;
mod pairs;
mod plan;
mod pool;
mod prefetch;
mod product;
mod queue;
mod rows;
mod scoring;
mod scratch;
mod shared;
mod shares;
mod simd;
mod softmax;
mod streamed;
mod threads;
mod tiled;
mod unfused;

use std::fmt;
use std::num::NonZeroUsize;

use heedful_core::{
    Append, Appended, Attention, Backward, BlockMasking, DTypes, Error, Float, Gradients, Indexer, Merge, Progress,
    Result, View, ViewMut,
};

use crate::append::Appending;
use crate::backward::Differentiating;
use crate::block_mask::Masking;
use crate::forward::Forward;
use crate::indexer::Indexing;
pub use crate::isa::Isa;
use crate::merge::Merging;
use crate::pairs::DotUnit;
use crate::simd::WithSimd;
use crate::threads::Threads;

/// The host's processor, and how much of it to use.
#[derive(Clone, Debug)]
pub struct Cpu {
    isa: Isa,
    threads: Option<NonZeroUsize>,
    models_pairs: bool,
}

impl Default for Cpu {
    fn default() -> Self {
        Self { isa: Isa::fastest(), threads: None, models_pairs: false }
    }
}

impl Cpu {
    /// The fastest instruction set, on all cores, or in the caller's rayon pool when called from inside one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses at most `threads` threads.
    #[must_use]
    pub fn with_threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Uses the kernels for `isa`, in place of the fastest.
    pub fn with_isa(self, isa: Isa) -> Result<Self> {
        if isa.is_available() { Ok(Self { isa, ..self }) } else { Err(unavailable(isa)) }
    }

    /// For tests: runs the kernel for AMX and AVX-512 BF16 on a slow model of those instructions.
    #[doc(hidden)]
    #[must_use]
    pub fn with_modelled_pairs(self) -> Self {
        Self { models_pairs: true, ..self }
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// The most threads that a call from this thread uses.
    pub fn threads(&self) -> usize {
        self.caller_threads().count()
    }

    /// Computes attention into `out`, and its log-sum-exp into `lse`.
    pub fn forward(
        &self,
        attention: &Attention<View<'_>>,
        out: ViewMut<'_>,
        lse: Option<&mut [f32]>,
        progress: Progress<'_>,
    ) -> Result<()> {
        attention.check_outputs(&out, lse.as_deref())?;
        let in_heads;
        let (attention, out) = if folded::is_worthwhile(attention) {
            in_heads = folded::attention(attention)?;
            (&in_heads, folded::out(out)?)
        } else {
            (attention, out)
        };
        if attention.problem().rows() > 0 {
            let unit = self.unit(attention.problem().dtypes());
            self.dispatch(Forward { attention, out, lse, progress, threads: self.caller_threads(), unit })??;
        }
        progress.report(1, 1)
    }

    /// Computes the gradients of a forward call.
    pub fn backward(
        &self,
        backward: &Backward<View<'_>>,
        gradients: Gradients<ViewMut<'_>>,
        progress: Progress<'_>,
    ) -> Result<()> {
        backward.check_outputs(&gradients)?;
        let in_heads;
        let (backward, gradients) = if folded::is_worthwhile(backward.attention()) {
            in_heads = folded::backward(backward)?;
            (&in_heads, folded::gradients(gradients)?)
        } else {
            (backward, gradients)
        };
        let unit = self.unit(backward.attention().problem().dtypes());
        self.dispatch(Differentiating { backward, gradients, progress, threads: self.caller_threads(), unit })??;
        progress.report(1, 1)
    }

    /// Makes a block mask in `out`.
    pub fn block_mask(&self, masking: &BlockMasking<View<'_>>, out: ViewMut<'_>, progress: Progress<'_>) -> Result<()> {
        masking.check_output(&out)?;
        self.dispatch(Masking { masking, out, progress, threads: self.caller_threads() })??;
        progress.report(1, 1)
    }

    /// Lists each query's best keys in `out`.
    pub fn indexer(&self, indexer: &Indexer<View<'_>>, out: ViewMut<'_>, progress: Progress<'_>) -> Result<()> {
        indexer.check_output(&out)?;
        if !indexer.shape().contains(&0) {
            self.dispatch(Indexing { indexer, out, progress, threads: self.caller_threads() })??;
        }
        progress.report(1, 1)
    }

    /// Writes new keys and values into a KV cache, and applies RoPE to the keys and their queries.
    pub fn append(&self, append: &Append<View<'_>>, outputs: Appended<ViewMut<'_>>) -> Result<()> {
        append.check_outputs(&outputs)?;
        self.dispatch(Appending { append, outputs, threads: self.caller_threads() })
    }

    /// Merges results over different keys into `out`, and their log-sum-exps into `lse`.
    pub fn merge(&self, merge: &Merge<'_, View<'_>>, out: ViewMut<'_>, lse: Option<&mut [f32]>) -> Result<()> {
        merge.check_outputs(&out, lse.as_deref())?;
        self.dispatch(Merging { merge, out, lse, threads: self.caller_threads() })
    }

    /// What multiplies pairs, if anything does.
    fn unit(&self, dtypes: DTypes) -> Option<DotUnit> {
        // bf16 holds every FP8 number, so this goes by the other dtypes.
        match dtypes.out.float()? {
            Float::BF16 if self.models_pairs => Some(DotUnit::MODEL),
            Float::BF16 => DotUnit::of(self.isa),
            Float::F32 | Float::F16 => None,
        }
    }

    fn caller_threads(&self) -> Threads {
        Threads::for_this_caller(self.threads)
    }

    fn dispatch<W: WithSimd>(&self, work: W) -> Result<W::Output> {
        simd::dispatch(self.isa, work).ok_or_else(|| unavailable(self.isa))
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let threads = self.threads();
        write!(f, "{}, {threads} thread{}", self.isa, if threads == 1 { "" } else { "s" })
    }
}

fn unavailable(isa: Isa) -> Error {
    Error::Unavailable { device: isa.to_string(), reason: format!("this processor lacks it; use {}", Isa::fastest()) }
}
