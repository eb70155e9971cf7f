//! The caller's own device: its limits are kept, and its failures are errors.

use std::ops::ControlFlow;
use std::sync::Mutex;

use heedful_core::check::check;
use heedful_core::stages::Kernels;
use heedful_core::{
    Attention, Backward, DType, Error, ErrorKind, Extras, Extreme, Gradients, Layout, Options, Output, Progress,
    Result, ScoreMod, Search, View, ViewMut,
};
use heedful_wgpu::{BufferView, Gpu, Profile, adapters, wgpu};
use libtest_mimic::{Failed, Trial};
use pollster::block_on;
use wgpu::{BufferUsages, Limits};

use crate::dropped::{
    a_dropped_submission_fails_a_call_on_host_tensors, a_dropped_submission_fails_every_kind_of_wait,
};

pub(crate) type Verdict = Result<(), Failed>;

macro_rules! named {
    ($($test:ident),*) => { [$((stringify!($test), $test as fn() -> Verdict)),*] };
}

pub(crate) fn trials() -> Vec<Trial> {
    let is_missing = adapters().inspect_err(|reason| eprintln!("the tests of a device are skipped: {reason}")).is_err();
    let tests = named![
        a_launch_is_cut_to_the_limit_on_workgroups,
        what_passes_a_limit_is_refused,
        a_function_binds_only_its_own_tensors,
        a_lost_device_is_an_error,
        a_shared_device_is_opened_again_after_a_loss,
        a_dropped_submission_fails_a_call_on_host_tensors,
        a_dropped_submission_fails_every_kind_of_wait,
        bad_buffers_are_errors,
        searches_in_buffers,
        long_lines_are_reduced_in_rounds,
        a_call_can_be_cancelled
    ];
    let trial = |(name, test), is_skipped| Trial::test(format!("wgpu::{name}"), test).with_ignored_flag(is_skipped);
    let is_vulkan = adapters().is_ok_and(|all| all[0].raw().get_info().backend == wgpu::Backend::Vulkan);
    let is_full = heedful_testing::is_full();
    if is_vulkan && !is_full {
        eprintln!("the refused allocation is skipped, since it may fill gigabytes: set HEEDFUL_FULL=1 to run it");
    }
    let can_be_starved = is_vulkan && is_full;
    let starving = named![a_refused_allocation_is_an_error].map(|test| trial(test, !can_be_starved));
    tests.map(|test| trial(test, is_missing)).into_iter().chain(starving).collect()
}

/// A device of the test's own.
pub(crate) fn limited(required_limits: Limits) -> Result<Gpu, Failed> {
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    let (device, queue) = block_on(adapters()?[0].raw().request_device(&descriptor))?;
    Ok(Gpu::new(&device, &queue))
}

/// Runs attention of a wave with itself, and checks it.
fn attend(gpu: &Gpu, shape: [usize; 4], extras: Extras<View<'_>>, progress: Progress<'_>) -> Result<()> {
    attend_with(gpu, shape, (Options::new().causal(true), extras), progress)
}

fn attend_with(
    gpu: &Gpu,
    shape: [usize; 4],
    (options, extras): (Options, Extras<View<'_>>),
    progress: Progress<'_>,
) -> Result<()> {
    let values: Vec<_> = (0..shape.iter().product()).map(|n: usize| (n as f32).sin()).collect();
    let (wave, mut out) = (View::new(&values, shape)?, vec![0.0f32; values.len()]);
    let attention = Attention::with_extras(wave, wave, wave, options, extras)?;
    gpu.forward_staged(&attention, ViewMut::new(&mut out, shape)?, None, |plan| plan.run(progress))?;
    let report = check(&attention, View::new(&out, shape)?, None, Progress::NONE)?;
    assert!(report.passed(), "{report}");
    Ok(())
}

fn attend_plainly(gpu: &Gpu, shape: [usize; 4]) -> Result<()> {
    attend(gpu, shape, Extras::new(), Progress::NONE)
}

#[track_caller]
pub(crate) fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = result else { panic!("it did not fail") };
    assert!(error.kind() == kind && error.to_string().contains(words), "{:?}: {error}", error.kind());
}

fn a_launch_is_cut_to_the_limit_on_workgroups() -> Verdict {
    let gpu = limited(Limits { max_compute_workgroups_per_dimension: 3, ..Limits::default() })?;
    Ok(attend_plainly(&gpu, [2, 9, 5, 7])?)
}

fn what_passes_a_limit_is_refused() -> Verdict {
    let gpu = limited(Limits { max_storage_buffer_binding_size: 1024, ..Limits::default() })?;
    attend_plainly(&gpu, [1, 8, 1, 32])?;
    assert_fails(attend_plainly(&gpu, [1, 9, 1, 32]), ErrorKind::Unsupported, "spans 1152 bytes");
    let sinks = Extras::new().sinks(View::vector(&[0.0f32]));
    assert_fails(attend(&gpu, [1, 8, 1, 8], sinks, Progress::NONE), ErrorKind::Unsupported, "max_storage_buffers_per");

    // A tensor is bound alone, wherever in a larger buffer it lies.
    let buffer = storage(&gpu, 8192);
    let view = |offset, strides| BufferView::new(&buffer, offset, Layout::strided(DType::F32, [1, 2, 1, 4], strides)?);
    let (near, out) = (view(4096, [0, 4, 0, 1])?, view(8000, [0, 4, 0, 1])?);
    let forward = |k| gpu.forward(&Attention::new(near.clone(), k, near.clone(), Options::new())?, &out, None);
    forward(near.clone())?;
    assert_fails(forward(view(0, [0, 256, 0, 1])?), ErrorKind::Unsupported, "k spans 1040 bytes");

    let endless = BufferView::new(&buffer, 0, Layout::strided(DType::F32, [1, 1 << 29, 1, 4], [0, 0, 0, 1])?)?;
    let attention = Attention::new(near.clone(), endless.clone(), endless, Options::new())?;
    assert_fails(gpu.forward(&attention, &out, None), ErrorKind::Unsupported, "a length is 536870912");
    Ok(gpu.wait()?)
}

/// wgpu's default is 8 buffers, of which plain attention takes 6.
fn a_function_binds_only_its_own_tensors() -> Verdict {
    let (gpu, table) = (limited(Limits::default())?, View::vector(&[0.5f32, -1.0, 2.0]));
    let with_tensors = |count: u8| {
        let function = ScoreMod::new(|f, score, at| {
            (0..count.into()).fold(score, |sum, nth| sum + f.load::<f32>(nth, &[at.key]))
        })?;
        let extras = (0..count).fold(Extras::new(), |extras, nth| extras.score_tensor(nth, table));
        attend_with(&gpu, [1, 3, 1, 4], (Options::new().score_mod(function), extras), Progress::NONE)
    };
    with_tensors(2)?;
    assert_fails(with_tensors(3), ErrorKind::Unsupported, "score_tensor_2");
    Ok(())
}

fn a_lost_device_is_an_error() -> Verdict {
    let gpu = limited(Limits::default())?;
    let [q, out] = ["q", "out"].map(|name| gpu.zeros(name, DType::F32, [1, 2, 1, 4]));
    let (q, out) = (q?, out?);
    let attention = Attention::new(q.clone(), q.clone(), q, Options::new())?;
    let lose = |done: f64| {
        if done == 0.0 {
            gpu.device().destroy();
        }
        ControlFlow::Continue(())
    };
    assert_fails(attend(&gpu, [1, 2, 1, 4], Extras::new(), Progress::new(&lose)), ErrorKind::Device, "was lost");
    assert_fails(attend_plainly(&gpu, [1, 2, 1, 4]), ErrorKind::Device, "was lost");
    assert_fails(gpu.forward(&attention, &out, None), ErrorKind::Device, "was lost");
    assert_fails(gpu.wait(), ErrorKind::Device, "was lost");
    Ok(())
}

/// No other test here uses the shared device.
fn a_shared_device_is_opened_again_after_a_loss() -> Verdict {
    let gpu = Gpu::open(0)?;
    gpu.device().destroy();
    assert_fails(gpu.wait(), ErrorKind::Device, "wgpu:0 failed: the device was lost (destroyed)");
    Ok(Gpu::open(0)?.wait()?)
}

/// On Vulkan, wgpu can refuse what would pass a share of the adapter's memory. Here that is barely above what is in use.
fn a_refused_allocation_is_an_error() -> Verdict {
    let open = |percent| {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        descriptor.memory_budget_thresholds.for_resource_creation = Some(percent);
        let adapter = block_on(wgpu::Instance::new(descriptor).request_adapter(&Default::default())).ok()?;
        block_on(adapter.request_device(&Default::default())).ok()
    };
    let (device, queue) = (1..=100).find_map(open).ok_or("no device could be opened")?;
    let (gpu, values) = (Gpu::new(&device, &queue), vec![1.0f32; 16 << 20]);
    let hoard: Result<Vec<_>> = (0..256).map(|_| gpu.upload(&View::vector(&values))).collect();
    assert_fails(hoard, ErrorKind::OutOfMemory, "not enough memory for an input");
    // Others may have taken the memory since, but the device is not lost.
    assert_ne!(gpu.wait().map_err(|error| error.kind()), Err(ErrorKind::Device));
    Ok(())
}

fn bad_buffers_are_errors() -> Verdict {
    let gpu = limited(Limits::default())?;
    let vector = |buffer: &wgpu::Buffer, offset, len| BufferView::vector(buffer, offset, DType::F16, len);
    let (buffer, invalid) = (storage(&gpu, 66), ErrorKind::InvalidInput);
    assert_fails(vector(&buffer, 0, 33), invalid, "reaches outside");
    assert_fails(vector(&buffer, u64::MAX - 1, 2), invalid, "reaches outside");
    assert_fails(vector(&buffer, 1, 2), invalid, "not a multiple");
    assert_fails(vector(&with_usage(&gpu, 64, BufferUsages::COPY_DST), 0, 2), invalid, "the usage STORAGE");

    let (q, out) = (vector(&buffer, 0, 4)?, vector(&buffer, 8, 4)?);
    let attention = Attention::new(q.clone(), q.clone(), q, Options::new())?;
    assert_fails(gpu.forward(&attention, &out, Some(&vector(&buffer, 16, 1)?)), invalid, "lse is f16");
    let (foreign, destroyed) = (storage(&limited(Limits::default())?, 8), storage(&gpu, 8));
    destroyed.destroy();
    assert_fails(gpu.forward(&attention, &vector(&foreign, 0, 4)?, None), invalid, "doesn't match");
    assert_fails(gpu.forward(&attention, &vector(&destroyed, 0, 4)?, None), invalid, "destroyed");
    gpu.forward(&attention, &out, None)?;
    Ok(gpu.wait()?)
}

fn searches_in_buffers() -> Verdict {
    let gpu = limited(Limits::default())?;
    let values = gpu.upload(&View::matrix(&[3.0f32, 1.0, 2.0, 5.0], [2, 2])?)?;
    let found = gpu.upload(&View::vector(&[-1; 6]))?;
    let indices = |buffer, first: u64, len| BufferView::vector(buffer, 4 * first, DType::I32, len);
    gpu.argmax(&values, 3, &indices(found.buffer(), 0, 2)?)?;
    gpu.argmin(&values, 2, &indices(found.buffer(), 3, 2)?)?;
    assert!(matches!(gpu.argmax(&values, 3, &found), Err(Error::OutputShape { .. })));
    assert!(matches!(gpu.argmax(&values, 3, &indices(values.buffer(), 2, 2)?), Err(Error::Overlap { .. })));

    // A buffer of no bytes is never bound.
    let nothing = storage(&gpu, 0);
    let empty = BufferView::new(&nothing, 0, Layout::contiguous(DType::F32, [1, 0, 1, 3])?)?;
    gpu.argmax(&empty, 3, &indices(&nothing, 0, 0)?)?;

    let mut read = [0i32; 6];
    gpu.download(found.buffer(), bytemuck::cast_slice_mut(&mut read))?;
    assert_eq!(read, [0, 1, -1, 1, 0, -1]);
    Ok(())
}

fn long_lines_are_reduced_in_rounds() -> Verdict {
    let gpu = limited(adapters()?[0].raw().limits())?;
    let profile = Profile { subgroup_size: 1, round_elements: 128, is_frugal: true, ..Profile::APPLE };
    let gpu = Gpu::with_profile(gpu.device(), gpu.queue(), profile);

    // The first of two equals lies in each round in turn.
    let peaks = [[5, 299], [200, 290], [280, 281]];
    let lines: Vec<f32> = peaks.iter().flat_map(|peaks| (0..300).map(|at| peaks.contains(&at).into())).collect();
    let mut found = [0; 3];
    gpu.search(&Search::new(View::matrix(&lines, [3, 300])?, 3, Extreme::Largest)?, &mut found)?;
    assert_eq!(found, [5, 200, 280]);

    // With no key, the sink has all of a row's weight, and takes all of its `dlse`.
    let (shape, no_keys) = ([1, 300, 1, 4], View::new::<f32>(&[], [1, 0, 1, 4])?);
    let (zeros, mut dq, mut dsinks) = (vec![0.0f32; 1200], vec![0.0f32; 1200], [0.0f32]);
    let (rows, sinks) = (View::new(&zeros, shape)?, Extras::new().sinks(View::vector(&zeros[..1])));
    let attention = Attention::with_extras(rows, no_keys, no_keys, Options::new(), sinks)?;
    let output = Output { out: rows, lse: View::vector(&zeros[..300]) };
    let backward = Backward::new(attention, output, rows, Some(View::vector(&[1.0f32; 300])))?;
    let none = || ViewMut::new::<f32>(&mut [], [1, 0, 1, 4]);
    let gradients = Gradients::new(ViewMut::new(&mut dq, shape)?, none()?, none()?).sinks(ViewMut::vector(&mut dsinks));
    gpu.backward_staged(&backward, gradients, |plan| plan.submit())?;
    assert_eq!(dsinks, [300.0]);
    Ok(())
}

/// Long work takes several submissions, between which a watcher is heard.
fn a_call_can_be_cancelled() -> Verdict {
    let (gpu, heard) = (limited(Limits::default())?, Mutex::new(Vec::new()));
    let profile = Profile { workgroup_bytes: 16 << 10, subgroup_size: 1, submission_flops: 1.0, ..Profile::APPLE };
    let slow = Gpu::with_profile(gpu.device(), gpu.queue(), profile);
    let stop = |done: f64| {
        heard.lock().unwrap().push(done);
        if done > 0.0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    assert_eq!(attend(&slow, [1, 2, 4, 4], Extras::new(), Progress::new(&stop)), Err(Error::Cancelled));
    assert_eq!(*heard.lock().unwrap(), [0.0, 0.25]);
    Ok(())
}

fn storage(gpu: &Gpu, size: u64) -> wgpu::Buffer {
    with_usage(gpu, size, BufferUsages::STORAGE)
}

fn with_usage(gpu: &Gpu, size: u64, usage: BufferUsages) -> wgpu::Buffer {
    gpu.device().create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
}
