//! An NVIDIA GPU, through device pointers as `cuda` and through host slices as `cuda-host`, and the same emulated.

use std::time::Duration;

use heedful::cuda::DeviceView;
use heedful::{DType, Device, Error, Merge, Precision, Result};
use heedful_cuda::{Buffer, Card, Family, Gpu, OwnedStream, Plan, Workspace};

use super::{Candidate, Limits, Subject};
use crate::rig::{Case, Job, Operation, Region, Role, view_parts};
use crate::suite::Test;

pub(super) const LIMITS: Limits = Limits {
    v_head_dim: 512,
    compiles: true,
    // A call may have to wait while the driver compiles kernels for all the others.
    patience: Duration::from_secs(60),
    ..Limits::ALL
};

/// Hopper's 8-bit kernel has no score options and no dropout.
fn may_multiply_in_8_bits(case: &Case) -> bool {
    let (options, scores) = (case.options, case.scores);
    let changes_scores = options.softcap.is_some() || options.score_mod.is_some() || options.dropout > 0.0;
    let has_tensors = scores.bias.is_some() || scores.mask.is_some() || scores.slopes.is_some();
    (case.dtype == DType::E4M3 || options.precision == Precision::EightBit) && !changes_scores && !has_tensors
}

fn of_family(family: Family, limits: Limits) -> Limits {
    let multiplies_in_8_bits: fn(&Case) -> bool =
        if family == Family::Hopper { may_multiply_in_8_bits } else { |_| false };
    Limits { multiplies_in_8_bits, ..limits }
}

#[cfg(feature = "emu")]
const EMULATED: Limits = Limits { compiles: false, patience: Limits::ALL.patience, emulated: true, ..LIMITS };

#[cfg(feature = "emu")]
const EMULATED_HALVES: Limits =
    Limits { dtypes: &[DType::BF16, DType::F16], borrowed_dtypes: &[DType::F32], ..EMULATED };

/// Products of one warp each take several times longer to emulate.
#[cfg(feature = "emu")]
const EMULATED_BY_WARPS: Limits = Limits { full_draws: 1, ..EMULATED };

/// Tens of thousands of tiles would take hours, and test only the limits of a real grid.
#[cfg(feature = "emu")]
fn is_emulated(test: &Test) -> bool {
    !matches!(test.name, "many_sequences" | "many_heads" | "many_sequences_and_heads") && test.group != "far"
}

/// Keeps random cases to the widths of Blackwell's kernel.
#[cfg(feature = "emu")]
const EMULATED_NARROW: Limits = Limits { trained_width: 128, ..EMULATED_HALVES };

/// Tests of forward passes with many rows and no option. In the others such a card runs mostly Ampere's kernels.
#[cfg(feature = "emu")]
#[rustfmt::skip]
fn reaches_blackwell(test: &Test) -> bool {
    let names: &[_] = match test.group {
        "reported" => &[
            "causal_anchor", "window_off_by_one", "mask_dropped", "masked_tile_nan", "empty_row_nan", "lse_base",
            "scale_not_positive", "scale_extreme", "max_not_subtracted", "max_not_running", "v_tile_transposed",
            "p_fragment_permuted", "output_permuted", "gqa_head_map", "idle_strides", "output_unwritten",
            "accumulator_low_precision", "reads_past_length",
        ],
        "random" => &["scores", "everything"],
        "large" => &["many_tiles", "many_tiles_some_empty"],
        "contract" => &["same_bits_again", "nan_stays_in_its_head"],
        "scores" => &["sinks", "sinks_take_weight_and_give_nothing"],
        "invariance" => &["windows_and_sinks"],
        _ => &[],
    };
    names.contains(&test.name)
}

pub(super) fn candidates() -> Vec<Candidate> {
    let pointers = |gpu: Gpu, limits| Pointers {
        card: gpu.card().clone(),
        limits: of_family(gpu.card().family, Limits { checks_tables: false, ..limits }),
        gpu,
    };
    let as_ampere = |subject: Pointers| Pointers {
        limits: of_family(Family::Ampere, subject.limits),
        card: Card { family: Family::Ampere, ..subject.card },
        ..subject
    };
    // On a whole chip, calls of the suite's sizes are too short to be quantised, and to take the tilings of long ones.
    let as_small = |subject: Pointers| Pointers { card: Card { multiprocessors: 3, ..subject.card }, ..subject };
    // Host slices reach the same kernels, so only what concerns copying them is tested again.
    let concerns_copying = |test: &Test| {
        test.name.contains("strides")
            || test.name.ends_with("_is_refused")
            || test.group == "tables"
            || matches!(test.name, "zero_length" | "limits_are_exact" | "calls_from_two_threads")
    };
    vec![
        Candidate::new("cuda", Gpu::open(0).map(|gpu| pointers(gpu, LIMITS))),
        Candidate::new("cuda-ampere", Gpu::open(0).map(|gpu| as_ampere(pointers(gpu, LIMITS)))),
        Candidate {
            runs: |test| matches!(test.group, "eight_bit" | "precision"),
            ..Candidate::new("cuda-small", Gpu::open(0).map(|gpu| as_small(pointers(gpu, LIMITS))))
        },
        Candidate { runs: concerns_copying, ..Candidate::on_slices("cuda-host", Device::open("cuda"), LIMITS) },
        #[cfg(feature = "emu")]
        Candidate {
            runs: is_emulated,
            sample: 2,
            ..Candidate::new("emu", Gpu::emulated("sm_90a").map(|gpu| pointers(gpu, EMULATED_HALVES)))
        },
        #[cfg(feature = "emu")]
        Candidate {
            // Every chip has the same kernels for those two.
            runs: |test| is_emulated(test) && !matches!(test.group, "append" | "quantise" | "merge"),
            sample: 7,
            ..Candidate::new("emu-ampere", Gpu::emulated("sm_80").map(|gpu| pointers(gpu, EMULATED_BY_WARPS)))
        },
        #[cfg(feature = "emu")]
        Candidate {
            runs: reaches_blackwell,
            sample: 2,
            ..Candidate::new("emu-blackwell", Gpu::emulated("sm_100a").map(|gpu| pointers(gpu, EMULATED_NARROW)))
        },
        #[cfg(feature = "emu")]
        Candidate {
            runs: |test| test.name == "strides" || test.name.ends_with("_is_refused"),
            ..Candidate::on_slices("emu-host", Device::open("emu:sm_90a"), EMULATED_HALVES)
        },
    ]
}

/// Uploads all of a call's memory as it lies, so that the kernels meet its strides, offsets and poison.
struct Pointers {
    gpu: Gpu,
    /// What calls are planned for.
    card: Card,
    limits: Limits,
}

impl Pointers {
    fn plan(&self, Job { operation, tensors, .. }: &Job, memory: &Buffer) -> Result<Plan> {
        let address = |region: Region| memory.address() + region.first as u64;
        let view = |region: Region| DeviceView::new(address(region), region.layout);
        let (card, lse) = (&self.card, tensors.get(Role::Lse).map(address));
        match operation {
            Operation::Forward(options) => {
                Plan::new(card, &tensors.attention(*options, view)?, view(tensors[Role::Out])?, lse)
            }
            Operation::Backward(options) => {
                Plan::backward(card, &tensors.backward(*options, view)?, &tensors.gradients(view)?)
            }
            Operation::BlockMask(options, sizes) => {
                Plan::block_mask(card, &tensors.masking(*options, *sizes, view)?, view(tensors[Role::BlockMask])?)
            }
            Operation::Append { interleaved } => {
                Plan::append(card, &tensors.append(*interleaved, view)?, &tensors.appended(view)?)
            }
            Operation::Indexer(options) => {
                Plan::indexer(card, &tensors.indexer(options, view)?, view(tensors[Role::Out])?)
            }
            Operation::Merge(parts) => {
                Plan::merge(card, &Merge::new(&view_parts(parts, view)?)?, view(tensors[Role::Out])?, lse)
            }
        }
    }

    /// The memory that `plan` names must outlive this call.
    fn launch(&self, plan: &Plan, workspace: Option<Workspace>) -> Result<()> {
        let stream = self.gpu.stream()?;
        // SAFETY: only this call uses the stream, the plan's memory and the workspace, and it waits before it returns.
        unsafe { self.gpu.launch(plan, stream.as_stream(), workspace) }.and(stream.synchronize())
    }

    /// Lends exactly the bytes that `plan` asks for: full of NaN, at an odd address, and between guards.
    fn launch_in_lent_workspace(&self, plan: &Plan) -> Result<()> {
        const GUARD: usize = 1025;
        let bytes = plan.workspace_bytes();
        let mut contents = vec![0xFFu8; GUARD + bytes + GUARD];
        let buffer = self.gpu.upload(&contents)?;
        self.launch(plan, Some(Workspace { address: buffer.address() + GUARD as u64, bytes }))?;
        buffer.download(&mut contents)?;
        if contents[..GUARD].iter().chain(&contents[GUARD + bytes..]).any(|&byte| byte != 0xFF) {
            return Err(Error::DeviceFailure {
                device: "cuda".into(),
                reason: "it wrote outside its workspace".into(),
            });
        }
        Ok(())
    }

    /// A small kernel ends before the next is launched. Some milliseconds of other work in each stream let calls pile
    /// up behind it, and then run side by side.
    fn hold_up(&self, streams: &[OwnedStream], scratch: &Buffer) -> Result<()> {
        let (driver, words) = (self.gpu.driver(), scratch.bytes() / size_of::<u32>());
        let mut turns = (0..128).flat_map(|_| streams);
        // SAFETY: the words are those of `scratch`, which nothing reads, and freeing a buffer waits for the GPU.
        turns.try_for_each(|stream| unsafe { driver.fill(scratch.address(), 0, words, stream.as_stream()) })
    }
}

impl Subject for Pointers {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let memory = self.gpu.upload(job.memory.bytes())?;
        let result = self.plan(job, &memory).and_then(|plan| {
            if job.lends_workspace { self.launch_in_lent_workspace(&plan) } else { self.launch(&plan, None) }
        });
        result.and(memory.download(job.memory.bytes_mut()))
    }

    fn run_together(&self, queues: Vec<Vec<&mut Job>>) -> Result<()> {
        let streams = queues.iter().map(|_| self.gpu.stream()).collect::<Result<Vec<_>>>()?;
        let mut jobs = Vec::new();
        for (queue, stream) in queues.into_iter().zip(&streams) {
            for job in queue {
                let memory = self.gpu.upload(job.memory.bytes())?;
                jobs.push((self.plan(job, &memory)?, stream, memory, job));
            }
        }

        let scratch = self.gpu.alloc(64 << 20)?;
        if !self.limits.emulated {
            self.hold_up(&streams, &scratch)?;
        }
        for (plan, stream, ..) in &jobs {
            // SAFETY: each plan names only its own job's memory, and freeing a buffer waits for the GPU.
            unsafe { self.gpu.launch(plan, stream.as_stream(), None) }?;
        }
        streams.iter().try_for_each(OwnedStream::synchronize)?;
        jobs.into_iter().try_for_each(|(_, _, memory, job)| memory.download(job.memory.bytes_mut()))
    }
}
