//! Checking and timing the candidates of one workload.

use std::collections::HashMap;
use std::time::Duration;

use heedful_core::check::check_queries;
use heedful_core::{Attention, DType, DeviceView, Layout, Problem, Progress, View, bf16};
use heedful_cuda::hopper::Forward;
use heedful_cuda::{Buffer, Gpu, OwnedStream, Plan, Variant};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;

use crate::Result;
use crate::assemble::Assembled;
use crate::candidate::Heat;

const ROUNDS: usize = 3;
const CALLS: usize = 6;
const FLUSH_BYTES: usize = 128 << 20;

/// The pause of `bench/versus.py` between candidates. Without it the card is at its power limit throughout.
const REST: Duration = Duration::from_millis(10);

/// Normal random numbers on both sides, which each workload views in its own shape.
pub(crate) struct Track {
    gpu: Gpu,
    stream: OwnedStream,
    inputs: [(Vec<bf16>, Buffer); 3],
    flush: Buffer,
}

fn shapes(problem: &Problem) -> [[usize; 4]; 3] {
    let kv = [problem.batch(), problem.kv_len(), problem.kv_heads(), problem.head_dim()];
    [problem.out_shape(), kv, kv]
}

impl Track {
    pub(crate) fn new(gpu: &Gpu, heats: &[Heat]) -> Result<Self> {
        let input = |tensor: usize| -> Result<_> {
            let most = heats.iter().map(|heat| shapes(&heat.problem)[tensor].iter().product()).max();
            let mut data = vec![bf16::ZERO; most.unwrap_or(0)];
            data.par_chunks_mut(1 << 16).enumerate().for_each(|(index, chunk)| {
                let mut random = SmallRng::seed_from_u64((3 * index + tensor) as u64);
                chunk.fill_with(|| bf16::from_f32(random.sample(rand_distr::StandardNormal)));
            });
            let buffer = gpu.upload(&data)?;
            Ok((data, buffer))
        };
        Ok(Self {
            gpu: gpu.clone(),
            stream: gpu.stream()?,
            inputs: [input(0)?, input(1)?, input(2)?],
            flush: gpu.alloc(FLUSH_BYTES)?,
        })
    }

    /// Prints the candidates, fastest first.
    pub(crate) fn run(&self, heat: &Heat, assembled: &HashMap<Forward, Assembled>) -> Result<()> {
        let (problem, shapes) = (&heat.problem, shapes(&heat.problem));
        let view = |buffer: &Buffer, shape| DeviceView::new(buffer.address(), Layout::contiguous(DType::BF16, shape)?);
        let input = |tensor: usize| view(&self.inputs[tensor].1, shapes[tensor]);
        let attention = Attention::new(input(0)?, input(1)?, input(2)?, problem.options())?;
        let mut result = vec![bf16::ZERO; shapes[0].iter().product()];
        let out = self.gpu.alloc(size_of_val(&*result))?;

        let mut runners = Vec::new();
        for candidate in &heat.candidates {
            let Some(Assembled { machine_code, complaints }) = assembled.get(&candidate.kernel) else { continue };
            // SAFETY: ptxas made it from this variant's PTX.
            unsafe { self.gpu.function_from(Variant::HopperForward(candidate.kernel), Some(machine_code)) }?;
            let plan = Plan::tuned(
                self.gpu.card(),
                &attention,
                view(&out, shapes[0])?,
                None,
                candidate.kernel,
                candidate.order,
            )?;
            self.poison(&out)?;
            self.launch(&plan)?;
            self.stream.synchronize().map_err(|error| format!("{}{}: {error}", heat.name, candidate.label))?;
            out.download(&mut result)?;
            runners.push((
                Vec::new(),
                plan,
                format!("{}{complaints}{}", candidate.label, self.verdict(problem, &result)?),
            ));
        }
        for _ in 0..ROUNDS {
            for (times, plan, _) in &mut runners {
                times.extend(self.time(plan)?);
            }
        }

        runners.iter_mut().for_each(|(times, ..)| times.sort());
        runners.sort_by_key(|(times, ..)| times[times.len() / 2]);
        for (times, _, label) in runners {
            let seconds = times[times.len() / 2].as_secs_f64();
            println!(
                "{:18}{:5.0} TFLOP/s {:8.1} µs {label}",
                heat.name,
                problem.flops() / seconds / 1e12,
                seconds * 1e6
            );
        }
        Ok(())
    }

    fn time(&self, plan: &Plan) -> Result<Vec<Duration>> {
        std::thread::sleep(REST);
        let mut events = Vec::new();
        for _ in 0..CALLS {
            self.poison(&self.flush)?;
            let start = self.stream.event()?;
            self.launch(plan)?;
            events.push((start, self.stream.event()?));
        }
        events.iter().map(|(start, end)| Ok(end.since(start)?)).collect()
    }

    fn launch(&self, plan: &Plan) -> Result<()> {
        // SAFETY: the buffers outlive the wait that follows each launch.
        Ok(unsafe { self.gpu.launch(plan, self.stream.as_stream(), None) }?)
    }

    fn poison(&self, buffer: &Buffer) -> Result<()> {
        // SAFETY: as for a launch.
        Ok(unsafe { self.gpu.driver().fill(buffer.address(), u32::MAX, buffer.bytes() / 4, self.stream.as_stream()) }?)
    }

    /// Looks for unwritten elements everywhere, and checks some rows of the last head.
    fn verdict(&self, problem: &Problem, result: &[bf16]) -> Result<String> {
        let last_head = |data, shape: [usize; 4]| {
            let layout = Layout::contiguous(DType::BF16, shape)?;
            let offset = layout.offset([shape[0] - 1, 0, shape[2] - 1, 0]) as usize;
            View::strided(data, [1, shape[1], 1, shape[3]], layout.strides(), offset)
        };
        let shapes = shapes(problem);
        let input = |tensor: usize| last_head(&self.inputs[tensor].0, shapes[tensor]);
        let attention = Attention::new(input(0)?, input(1)?, input(2)?, problem.options())?;
        let queries = (0..problem.q_len()).rev().step_by(problem.q_len() / 16 + 3);
        let report = check_queries(&attention, last_head(result, shapes[0])?, None, queries, Progress::NONE)?;
        let unwritten = result.par_iter().filter(|value| value.is_nan()).count();
        Ok(if report.passed() && unwritten == 0 {
            String::new()
        } else {
            format!("  WRONG: {unwritten} NaN; {report}")
        })
    }
}
