//! A call as dispatches that are ready to submit.

mod append;
mod attention;
mod backward;
mod block_mask;
mod builder;
mod forward;
mod indexer;
mod merge;
mod partials;
mod step;
mod unfused;

use std::time::{Duration, Instant};

use heedful_core::{Error, Progress, Result};
use wgpu::{BindGroupEntry, BindingResource, BufferBinding, BufferUsages};

use self::step::Step;
use crate::{Gpu, Kernel};

/// One call on given tensors, with its kernels compiled and its workspace allocated. It can run many times, in turn.
#[derive(Debug)]
pub struct Plan {
    gpu: Gpu,
    kernels: Vec<Kernel>,
    /// None holds more work than the adapter should take at once, unless it is a single job.
    submissions: Vec<Vec<Dispatch>>,
}

#[derive(Debug)]
struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    jobs: u32,
}

impl Plan {
    fn new(gpu: &Gpu, steps: &[Step]) -> Result<Self> {
        let steps: Vec<_> = steps.iter().filter(|step| step.jobs > 0).collect();
        let mut kernels: Vec<_> = steps.iter().map(|step| step.kernel).collect();
        kernels.dedup();
        let (mut submissions, mut room) = (Vec::<Vec<_>>::new(), f64::NEG_INFINITY);
        for step in steps {
            for dispatch in dispatches(gpu, step)? {
                let flops = f64::from(dispatch.jobs) * step.flops_per_job;
                if flops > room {
                    submissions.push(Vec::new());
                    room = gpu.profile().submission_flops;
                }
                room -= flops;
                submissions.last_mut().expect("the first dispatch finds no room").push(dispatch);
            }
        }
        Ok(Self { gpu: gpu.clone(), kernels, submissions })
    }

    /// What runs, in order.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    /// Submits all of it, and does not wait.
    pub fn submit(&self) -> Result<()> {
        self.submissions.iter().try_for_each(|dispatches| self.submit_one(dispatches))
    }

    /// Submits it a piece at a time and waits for each, so that `progress` can stop it.
    pub fn run(&self, progress: Progress<'_>) -> Result<()> {
        for (done, dispatches) in self.submissions.iter().enumerate() {
            progress.report(done, self.submissions.len())?;
            self.submit_one(dispatches)?;
            self.gpu.wait()?;
        }
        progress.report(1, 1)
    }

    /// Runs it `times` times in a row, and returns how long each took on average, by the host's clock.
    pub fn time(&self, times: u32) -> Result<Duration> {
        self.gpu.wait()?;
        let start = Instant::now();
        (0..times).try_for_each(|_| self.submit())?;
        self.gpu.wait()?;
        Ok(start.elapsed() / times.max(1))
    }

    fn submit_one(&self, dispatches: &[Dispatch]) -> Result<()> {
        let dispatch = |pass: &mut wgpu::ComputePass<'_>| {
            for Dispatch { pipeline, bindings, jobs } in dispatches {
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, bindings, &[]);
                pass.dispatch_workgroups(*jobs, 1, 1);
            }
        };
        self.gpu.submit(|_| {}, dispatch)
    }
}

/// Cuts a step into equal parts that are within the adapter's limits on workgroups and on time.
fn dispatches(gpu: &Gpu, step: &Step) -> Result<Vec<Dispatch>> {
    let too_many = || gpu.unsupported(format!("it takes {} workgroups, and the kernels count to 2³²", step.jobs));
    let jobs = u32::try_from(step.jobs).map_err(|_| too_many())?;
    let affordable = (gpu.profile().submission_flops / step.flops_per_job) as u32;
    let each = jobs.div_ceil(jobs.div_ceil(affordable.min(gpu.limits().max_compute_workgroups_per_dimension).max(1)));

    let program = gpu.program(step.kernel)?;
    let tensors = step.bind(gpu, &program.shader)?;
    let dispatch = |first_job: u32| {
        let layouts = tensors.iter().flat_map(|tensor| tensor.words);
        let mut words: Vec<_> = layouts.chain(step.numbers(&program.shader, first_job)).collect();
        words.resize(words.len().next_multiple_of(4), 0);
        let params = gpu.filled_buffer("a kernel's arguments", BufferUsages::UNIFORM, bytemuck::cast_slice(&words))?;

        let buffers = tensors.iter().map(|it| BufferBinding { buffer: &it.buffer, offset: it.offset, size: it.size });
        let entry = |(binding, buffer)| BindGroupEntry { binding, resource: BindingResource::Buffer(buffer) };
        let entries: Vec<_> =
            (0..).zip([params.as_entire_buffer_binding()].into_iter().chain(buffers)).map(entry).collect();
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &program.bindings, entries: &entries };
        // Ours are valid, so this fails for a buffer of the caller's that is destroyed, or on another device.
        let bindings = gpu.checked(|device| device.create_bind_group(&descriptor)).map_err(|error| {
            if let Error::DeviceFailure { reason, .. } = &error
                && !gpu.is_lost()
            {
                Error::Buffer { reason: reason.clone() }
            } else {
                error
            }
        })?;
        Ok(Dispatch { pipeline: program.pipeline.clone(), bindings, jobs: each.min(jobs - first_job) })
    };
    (0..jobs).step_by(each as usize).map(dispatch).collect()
}
