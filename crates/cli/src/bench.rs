//! `heedful bench`: how fast this machine computes attention.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use heedful::check::{check_gradients_at, check_queries};
use heedful::{Attention, Backward, DType, Device, Element, Layout, Options, Output, Problem, Progress, View};
use heedful_cuda::Gpu;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand_distr::{Distribution, StandardNormal};
use rayon::ThreadPool;
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::array::{Array, Axes, with_values};
use crate::case::Window;
use crate::console::with_progress;
use crate::devices;
use crate::error::{Error, Status};
use crate::gradients::GradientArrays;
use crate::json::{self, Audience};
use crate::measure::{DeviceFlags, Outputs, Timing, gpu_ordinal, measure, measure_backward, spread};
use crate::memory::ensure_room;
use crate::units::{ByteRate, FlopRate, Seconds};

const TIMING_BUDGET: Duration = Duration::from_secs(1);
/// Of every head: enough that a wrong kernel does not get a figure unnoticed.
const CHECKED_QUERIES: usize = 3;
/// A forward kernel that has never met hardware has twice as many checked as it has warps with rows.
const UNTRIED_CHECKED_QUERIES: usize = 32;

/// A name, `[batch, heads, kv_heads, q_len, kv_len, head_dim]`, and whether it is causal.
type Workload = (&'static str, [usize; 6], bool);

type NamedProblem = (&'static str, Problem, Pass);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    Forward,
    Backward,
}

impl Pass {
    fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
        }
    }
}

/// The workloads whose backward pass is timed too.
const TRAINED: [&str; 4] = ["gpt2", "d64", "d128", "llama"];

const CPU_WORKLOADS: [Workload; 5] = [
    ("bert", [8, 12, 12, 128, 128, 64], false),
    ("gpt2", [1, 12, 12, 1024, 1024, 64], true),
    ("whisper", [1, 6, 6, 1500, 1500, 64], false),
    ("llama", [1, 8, 2, 2048, 2048, 128], true),
    ("decode", [1, 32, 32, 1, 4096, 128], false),
];

const GPU_WORKLOADS: [Workload; 6] = [
    ("d64", [4, 32, 32, 4096, 4096, 64], false),
    ("d128", [4, 16, 16, 4096, 4096, 128], false),
    ("d256", [4, 8, 8, 4096, 4096, 256], false),
    ("llama", [2, 32, 8, 8192, 8192, 128], true),
    ("vit", [64, 16, 16, 577, 577, 64], false),
    ("decode", [16, 32, 8, 1, 8192, 128], false),
];

#[derive(Args, Debug)]
pub(crate) struct Bench {
    /// f32, f16 or bf16 [default: bf16 on an NVIDIA GPU, f32 otherwise]
    #[arg(long)]
    dtype: Option<DType>,

    #[command(flatten)]
    device: DeviceFlags,

    /// Also write the report as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    #[command(flatten)]
    shape: Option<ShapeFlags>,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "One shape, in place of the usual few")]
struct ShapeFlags {
    /// Sequences
    #[arg(long, value_name = "N", default_value_t = 1)]
    batch: usize,

    /// Query heads
    #[arg(long, value_name = "N", default_value_t = 16)]
    heads: usize,

    /// Key and value heads [default: as many as query heads]
    #[arg(long, value_name = "N")]
    kv_heads: Option<usize>,

    /// Queries in a sequence [default: as many as keys, or 1024]
    #[arg(long, value_name = "N")]
    q_len: Option<usize>,

    /// Keys in a sequence [default: as many as queries]
    #[arg(long, value_name = "N")]
    kv_len: Option<usize>,

    /// The width of a head
    #[arg(long, value_name = "N", default_value_t = 128)]
    head_dim: usize,

    /// Hide the keys after each query's position
    #[arg(long)]
    causal: bool,

    /// See only L keys before and R after each query's position; -1 or nothing is no limit
    #[arg(long, value_name = "L,R", allow_hyphen_values = true)]
    window: Option<Window>,

    /// Time the backward pass too
    #[arg(long)]
    backward: bool,
}

impl Bench {
    pub(crate) fn execute(&self) -> Result<Status, Error> {
        let audience = Audience::new(self.json.as_deref(), &[])?;
        let ((device, problems), pool) = (self.problems(&self.device.open()?)?, self.device.pool()?);
        let gpu = gpu_ordinal(&device).map(Gpu::open).transpose()?;
        let kernels = gpu.map_or(String::new(), |gpu| format!(", {}", devices::kernels(gpu.card())));
        audience.tell(format_args!("{} on {device}{kernels}\n", problems[0].1.dtype()))?;
        let heading =
            ["shape", "pass", "batch", "heads", "queries", "keys", "dim", "mask", "time", "rate", "traffic", "check"];
        audience.tell(row(heading.map(String::from)))?;

        let (mut status, mut rows) = (Status::Fine, Vec::new());
        for &(name, ref problem, pass) in &problems {
            let (timing, check) = time_and_check(&device, &pool, problem, pass)?;
            let passed = check["passed"] == true;
            if !passed {
                status = Status::Wrong;
            }
            audience.tell(row(cells(name, problem, pass, &timing, passed)))?;
            rows.push(json!({
                "name": name,
                "pass": pass.name(),
                "problem": json::problem(problem),
                "kernel": timing.kernel,
                "time": timing.json(),
                "bytes_per_second": byte_rate(problem, pass, &timing),
                "check": check,
            }));
        }
        let device = json!({"name": device.name(), "description": device.to_string()});
        audience.report("bench", json!({"device": device, "rows": rows}))?;
        Ok(status)
    }

    /// The device that will run, and what suits it.
    fn problems(&self, device: &Device) -> Result<(Device, Vec<NamedProblem>), Error> {
        let with = |workloads: &[Workload], dtype| -> Result<Vec<_>, Error> {
            let dtype = self.dtype.unwrap_or(dtype);
            if let Some(shape) = &self.shape {
                let passes = [Pass::Forward].into_iter().chain(shape.backward.then_some(Pass::Backward));
                return passes.map(|pass| Ok(("given", shape.problem(dtype)?, pass))).collect();
            }
            let trained = workloads.iter().filter(|(name, ..)| TRAINED.contains(name));
            let rows = workloads.iter().map(|it| (it, Pass::Forward)).chain(trained.map(|it| (it, Pass::Backward)));
            rows.map(|(&(name, sizes, causal), pass)| {
                Ok((name, problem(sizes, dtype, Options::new().causal(causal))?, pass))
            })
            .collect()
        };
        let for_gpu = with(&GPU_WORKLOADS, DType::BF16)?;
        let device = device.chosen_for(&for_gpu[0].1);
        let problems = if gpu_ordinal(&device).is_some() { for_gpu } else { with(&CPU_WORKLOADS, DType::F32)? };
        Ok((device, problems))
    }
}

impl ShapeFlags {
    fn problem(&self, dtype: DType) -> heedful::Result<Problem> {
        let q_len = self.q_len.or(self.kv_len).unwrap_or(1024);
        let (kv_heads, kv_len) = (self.kv_heads.unwrap_or(self.heads), self.kv_len.unwrap_or(q_len));
        let Window(left, right) = self.window.unwrap_or_default();
        let options = Options::new().causal(self.causal).window(left, right);
        problem([self.batch, self.heads, kv_heads, q_len, kv_len, self.head_dim], dtype, options)
    }
}

fn problem(sizes: [usize; 6], dtype: DType, options: Options) -> heedful::Result<Problem> {
    let [batch, heads, kv_heads, q_len, kv_len, head_dim] = sizes;
    let q = Layout::contiguous(dtype, [batch, q_len, heads, head_dim])?;
    let kv = Layout::contiguous(dtype, [batch, kv_len, kv_heads, head_dim])?;
    Problem::new(&q, &kv, &kv, options)
}

fn input_shapes(problem: &Problem) -> [[usize; 4]; 3] {
    let kv = [problem.batch(), problem.kv_len(), problem.kv_heads(), problem.head_dim()];
    [problem.out_shape(), kv, kv]
}

/// The bytes of the inputs and outputs.
fn footprint(problem: &Problem, pass: Pass) -> u128 {
    let elements = input_shapes(problem).map(|shape| shape.iter().product::<usize>() as u128);
    let forward = elements.iter().sum::<u128>() * problem.dtype().size() as u128 + Outputs::footprint(problem);
    // Each tensor has a gradient of its size.
    if pass == Pass::Backward { 2 * forward } else { forward }
}

fn byte_rate(problem: &Problem, pass: Pass, timing: &Timing) -> f64 {
    if timing.seconds > 0.0 { footprint(problem, pass) as f64 / timing.seconds } else { 0.0 }
}

/// The time, and the check as the JSON report has it.
fn time_and_check(device: &Device, pool: &ThreadPool, problem: &Problem, pass: Pass) -> Result<(Timing, Value), Error> {
    ensure_room(footprint(problem, pass))?;
    let random = |shape, seed| pool.install(|| normal(problem.dtype(), shape, seed));
    let [q, k, v] = [0, 1, 2].map(|input| random(input_shapes(problem)[input], input as u64));
    let (q, k, v) = (q?, k?, v?);
    let attention = Attention::new(q.view(Axes::BLHD)?, k.view(Axes::BLHD)?, v.view(Axes::BLHD)?, problem.options())?;
    let mut outputs = Outputs::new(problem, problem.out_shape().into(), Axes::BLHD)?;
    let gpu = gpu_ordinal(device).map(Gpu::open).transpose()?;
    let is_untried = pass == Pass::Forward && gpu.is_some_and(|gpu| !gpu.card().family.has_met_hardware());
    let queries = spread(problem.q_len(), if is_untried { UNTRIED_CHECKED_QUERIES } else { CHECKED_QUERIES });
    if pass == Pass::Forward {
        let timing = measure(device, &attention, &mut outputs, TIMING_BUDGET)?;
        let out = outputs.view()?;
        let check = |progress: Progress<'_>| check_queries(&attention, out, Some(&outputs.lse), queries, progress);
        return Ok((timing, json::check(&pool.install(|| with_progress("checking", check))?)));
    }

    device.forward(&attention, outputs.out.view_mut(Axes::BLHD)?, Some(&mut outputs.lse))?;
    let (dout, output) =
        (random(problem.out_shape(), 3)?, Output { out: outputs.view()?, lse: View::vector(&outputs.lse) });
    let backward = Backward::new(attention, output, dout.view(Axes::BLHD)?, None)?;
    let mut gradients = GradientArrays::new(&attention, [Axes::BLHD; 3], |_| 0)?;
    let timing = measure_backward(device, &backward, &mut gradients, TIMING_BUDGET)?;
    let (gradients, positions) = (gradients.views()?, queries.collect::<Vec<_>>());
    let check =
        |progress: Progress<'_>| check_gradients_at(&backward, &gradients, |at| positions.contains(&at), progress);
    Ok((timing, json::gradient_check(&pool.install(|| with_progress("checking", check))?)))
}

/// Standard normal values. Zeros would flatter a GPU, which draws less power on them and so clocks higher.
fn normal(dtype: DType, shape: [usize; 4], seed: u64) -> heedful::Result<Array> {
    let mut array = Array::zeros("an input", dtype, shape.into())?;
    with_values!(&mut array.elements, values => values.par_chunks_mut(1 << 16).enumerate().for_each(|(index, chunk)| {
        let mut random = Xoshiro256PlusPlus::seed_from_u64((seed << 48) + index as u64);
        chunk.fill_with(|| Element::from_f32(StandardNormal.sample(&mut random)));
    }));
    Ok(array)
}

fn cells(name: &str, problem: &Problem, pass: Pass, timing: &Timing, passed: bool) -> [String; 12] {
    let heads = match (problem.heads(), problem.kv_heads()) {
        (heads, kv_heads) if heads == kv_heads => heads.to_string(),
        (heads, kv_heads) => format!("{heads}/{kv_heads}"),
    };
    let mask = match (Window::of(problem.options()), problem.options().causal) {
        (Window(None, _), true) => "causal".into(),
        (Window(None, None), false) => "none".into(),
        (Window(left, _), true) => Window(left, Some(0)).to_string(),
        (window, false) => window.to_string(),
    };
    [
        name.into(),
        pass.name().into(),
        problem.batch().to_string(),
        heads,
        problem.q_len().to_string(),
        problem.kv_len().to_string(),
        problem.head_dim().to_string(),
        mask,
        Seconds(timing.seconds).to_string(),
        FlopRate(timing.flop_rate()).to_string(),
        ByteRate(byte_rate(problem, pass, timing)).to_string(),
        if passed { "ok" } else { "WRONG" }.into(),
    ]
}

/// Widths are fixed, so that each row can be printed as soon as it is measured.
fn row([name, pass, cells @ ..]: [String; 12]) -> String {
    const WIDTHS: [usize; 10] = [5, 6, 8, 7, 4, 7, 8, 13, 10, 6];
    cells.iter().zip(WIDTHS).fold(format!("{name:7} {pass:8}"), |row, (cell, width)| format!("{row} {cell:>width$}"))
}
