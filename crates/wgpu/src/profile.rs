//! What plans know of an adapter, and the tilings that follow from that.

use std::collections::HashSet;

use heedful_core::{Extra, Float, Problem};
use wgpu::{DeviceType, Features};

use crate::kernel::{KEYS, THREADS};
use crate::{Fp8Inputs, Kernel, KernelKind, Matrices, Tiling, Variant};

/// Up to this many rows of a KV head, two small tiles cost less than a large one.
const FEW_ROWS: usize = 16;
/// The rows of a small tile.
const FEWEST_ROWS: usize = 8;
/// GPUs that offer this much workgroup memory also give a thread the registers for 64 elements of O beside 32 of S.
const ROOMY_BYTES: usize = 48 << 10;
/// The most channels of Q that such a GPU holds in cooperative matrices. Others hold half as many.
const DEEPEST: usize = 256;
/// Fewer keys than this are not worth a partial result of their own.
const LEAST_SPLIT_KEYS: usize = 4 * KEYS;
const MOST_SPLITS: usize = 64;
/// The buffers of the forward pass in FP8, with every option but functions.
const MOST_BINDINGS: u32 = 20;

/// An adapter, as plain data.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// The most memory that a workgroup may have.
    pub workgroup_bytes: usize,
    /// The threads that a subgroup has at least; 1 if they cannot be used.
    pub subgroup_size: usize,
    /// Its cooperative matrices, if the forward pass is to use them.
    pub matrices: Option<Matrices>,
    /// About as many workgroups as keep it busy.
    pub parallel_jobs: usize,
    /// The most work in one submission. Systems reset a GPU that is busy with one for about two seconds.
    pub submission_flops: f64,
    /// The most elements of k and v, of q and `dout`, or of a line that it reduces, that a workgroup reads in a launch.
    pub round_elements: usize,
    /// Whether to make do with few, general kernels. A software driver takes seconds to compile each.
    pub is_frugal: bool,
}

impl Profile {
    /// Apple's GPUs.
    pub const APPLE: Self = Self {
        workgroup_bytes: 32 << 10,
        subgroup_size: 4,
        matrices: Some(Matrices::APPLE),
        parallel_jobs: 256,
        // macOS gives up work that holds up the display long before two seconds. This is 0.1 s at 250 GFLOP/s, a tenth of
        // an M1's peak. It has not been measured on a Mac.
        submission_flops: 2.5e10,
        round_elements: 1 << 22,
        is_frugal: false,
    };

    /// That of a device.
    pub fn of(device: &wgpu::Device) -> Self {
        let (info, limits) = (device.adapter_info(), device.limits());
        // Neither API tells a GPU's size. The work is what a slow adapter of each kind should do within a second.
        let (parallel_jobs, submission_flops, round_elements) = match info.device_type {
            DeviceType::DiscreteGpu => (1024, 6e11, 1 << 23),
            DeviceType::Cpu => (32, 1e9, 1 << 18),
            DeviceType::IntegratedGpu | DeviceType::VirtualGpu | DeviceType::Other => {
                (Self::APPLE.parallel_jobs, 1e11, Self::APPLE.round_elements)
            }
        };
        let submission_flops =
            if info.backend == wgpu::Backend::Metal { Self::APPLE.submission_flops } else { submission_flops };
        let subgroup_size = if device.features().contains(Features::SUBGROUP) { info.subgroup_min_size } else { 1 };
        Self {
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            subgroup_size: subgroup_size as usize,
            matrices: Matrices::of_device(device).filter(|it| !it.are_emulated),
            parallel_jobs,
            submission_flops,
            round_elements,
            is_frugal: info.device_type == DeviceType::Cpu
                && limits.max_storage_buffers_per_shader_stage >= MOST_BINDINGS,
        }
    }

    /// Every kernel that a plan may name, where attention has one of these variants.
    pub fn kernels(&self, variants: &[Variant]) -> Vec<Kernel> {
        let mut kernels = Kernel::FIXED.to_vec();
        for kind in [KernelKind::Forward, KernelKind::Coarse, KernelKind::Dq, KernelKind::Dk, KernelKind::Dv] {
            let in_fp8 = [
                (Float::F16, Fp8Inputs::Cache),
                (Float::BF16, Fp8Inputs::Cache),
                (Float::BF16, Fp8Inputs::All),
                (Float::BF16, Fp8Inputs::Records),
            ];
            let in_fp8 = in_fp8.into_iter().filter(|_| kind == KernelKind::Forward);
            for (dtype, fp8) in Float::ALL.map(|dtype| (dtype, Fp8Inputs::None)).into_iter().chain(in_fp8) {
                for (&variant, choice) in variants.iter().flat_map(|variant| [variant; 4].into_iter().zip(0..)) {
                    let [is_wide, has_few_rows] = [1, 2].map(|bit| choice & bit != 0);
                    let tiling = self.fit(kind, (dtype, fp8), variant, is_wide, has_few_rows);
                    let on_matrices = (1..=DEEPEST / KEYS).map(|n| self.on_matrices(tiling, n * KEYS));
                    kernels.extend(on_matrices.flatten().chain([tiling]).map(Kernel::Attention));
                }
            }
        }
        let mut seen = HashSet::new();
        kernels.retain(|&kernel| seen.insert(kernel));
        kernels
    }

    pub(crate) fn tiling(&self, kind: KernelKind, problem: &Problem) -> Tiling {
        let dtypes = (problem.dtypes().out.float().expect("no output is FP8"), Fp8Inputs::of(problem));
        let rows = problem.q_len() * problem.group_size();
        let usual_rows = if problem.has(Extra::CuSeqlensQ) { rows / problem.sequences().max(1) } else { rows };
        // A sequence's bits depend on its tiling, so then the other sequences must not choose it.
        let has_few_rows = usual_rows <= FEW_ROWS && !problem.options().deterministic;
        let has_lists = problem.has(Extra::Indices);
        let has_few_rows = if has_lists { problem.group_size() <= FEW_ROWS || self.is_frugal } else { has_few_rows };
        // A driver may fuse other operations in another shader, so a prefill and a step must then run the same.
        let is_invariant = kind == KernelKind::Forward && problem.options().deterministic;
        let variant = match (self.is_frugal, problem.has_functions()) {
            (false, _) if !is_invariant => Variant::of(problem),
            (true, false) => Variant { has_lists, ..Variant::general() },
            _ => Variant { has_extras: true, ..Variant::of(problem) },
        };
        let tiling = self.fit(kind, dtypes, variant, kind.width(problem) > 64, has_few_rows);
        // A `score_mod` may magnify the last bits of a product, which the backward pass must then have too.
        let has_score_mod = problem.options().score_mod.is_some();
        self.on_matrices(tiling, problem.head_dim()).filter(|_| !has_score_mod).unwrap_or(tiling)
    }

    /// The same kernel on cooperative matrices, if they take its inputs exactly and it has the rows to fill them.
    fn on_matrices(&self, tiling: Tiling, head_dim: usize) -> Option<Tiling> {
        let depth = head_dim.next_multiple_of(KEYS);
        let deepest = if self.workgroup_bytes < ROOMY_BYTES { DEEPEST / 2 } else { DEEPEST };
        let suits = tiling.kind == KernelKind::Forward && tiling.dtype == Float::F16 && tiling.rows > FEWEST_ROWS;
        let tiling = Tiling { rows: KEYS, uses_subgroups: true, matrices: Some((self.matrices?, depth)), ..tiling };
        (suits && depth <= deepest && tiling.workgroup_bytes() <= self.workgroup_bytes).then_some(tiling)
    }

    /// How many keys, or rows, a workgroup takes in one launch. It does not depend on the lengths, since bits do.
    pub(crate) fn round_length(&self, problem: &Problem) -> usize {
        (self.round_elements / (problem.head_dim() + problem.v_head_dim()).max(128)).next_multiple_of(KEYS)
    }

    /// Split-K: over how many workgroups to spread the keys of each of `jobs` tiles of rows.
    pub(crate) fn splits(&self, problem: &Problem, jobs: usize, keys: usize) -> usize {
        let wanted = (self.parallel_jobs / jobs).min(keys / LEAST_SPLIT_KEYS).clamp(1, MOST_SPLITS);
        if problem.options().deterministic { 1 } else { wanted }
    }

    fn fit(
        &self,
        kind: KernelKind,
        (dtype, fp8): (Float, Fp8Inputs),
        variant: Variant,
        is_wide: bool,
        has_few_rows: bool,
    ) -> Tiling {
        let is_wide = is_wide && !self.is_frugal;
        let most_rows = if (kind == KernelKind::Forward || variant.has_lists) && has_few_rows {
            FEWEST_ROWS
        } else if self.is_frugal || is_wide && self.workgroup_bytes < ROOMY_BYTES {
            32
        } else {
            64
        };
        let tiling = |rows: usize| {
            let uses_subgroups = kind == KernelKind::Forward && THREADS / rows <= self.subgroup_size;
            Tiling {
                kind,
                dtype,
                fp8,
                variant,
                rows,
                slice: if is_wide { 128 } else { 64 },
                uses_subgroups,
                matrices: None,
            }
        };
        let fits = |tiling: &Tiling| tiling.rows <= most_rows && tiling.workgroup_bytes() <= self.workgroup_bytes;
        // The smallest fits in the least that wgpu offers by default.
        [64, 32, 16].map(tiling).into_iter().find(fits).unwrap_or(tiling(FEWEST_ROWS))
    }
}
