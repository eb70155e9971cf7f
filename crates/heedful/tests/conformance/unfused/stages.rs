//! Each stage is right, all together are attention, and a fault in one is found there alone.

use heedful::check::check;
use heedful::{Anchor, Attention, DType, Device, Error, Options, Progress, Result, View};
use heedful_core::Search;
use heedful_core::stages::{self, Kernels, Operation, Stage, Stages};

use super::{DTYPES, Memory, Test};
use crate::rig::{Role, Verdict, noise};

pub(super) const TESTS: &[Test] = &[
    ("a_ramp_of_4_by_16", a_ramp_of_4_by_16),
    ("shapes_and_masks", shapes_and_masks),
    ("empty_shapes", empty_shapes),
    ("extreme_scores", extreme_scores),
    ("strided_inputs", strided_inputs),
    ("planted_faults", planted_faults),
];

fn run<'a>(kernels: &dyn Kernels, attention: &Attention<View<'a>>) -> Result<Stages<'a>> {
    let mut stages = Stages::new(attention);
    while stages.advance(kernels, Progress::NONE)?.is_some() {}
    assert_eq!(stages.outcomes().len(), Stage::ALL.len());
    Ok(stages)
}

/// Runs the stages, expects just those in `faulty` to be reported, and expects attention from them regardless.
fn verify(kernels: &dyn Kernels, attention: &Attention<View<'_>>, faulty: &[Stage]) -> Verdict {
    let (stages, problem) = (run(kernels, attention)?, attention.problem());
    for stages::Outcome { stage, verdict, .. } in stages.outcomes() {
        assert_eq!(verdict.is_replaced(), faulty.contains(stage), "{stage} gave {verdict:?} for {problem:?}");
        if let stages::Verdict::Compared(tally) = verdict {
            assert_eq!(tally.compared, stage.shape(problem).iter().product::<usize>() as u64);
        }
    }
    let report = check(attention, stages.result(Stage::GemmPv)?.transposed(), None, Progress::NONE)?;
    assert!(report.passed(), "{report} for {problem:?}");
    Ok(())
}

fn random(dtype: DType, role: Role, len: usize) -> Memory {
    Memory::new(dtype, (0..len).map(|index| noise(1, role, [0, index, 0, 0])))
}

/// `sizes` are the batch, q_len, kv_len, heads, kv_heads, head_dim and v_head_dim.
fn verify_random(
    kernels: &dyn Kernels,
    dtype: DType,
    sizes: [usize; 7],
    options: Options,
    faulty: &[Stage],
) -> Verdict {
    let [batch, q_len, kv_len, heads, kv_heads, dim, v_dim] = sizes;
    let shapes = [[batch, q_len, heads, dim], [batch, kv_len, kv_heads, dim], [batch, kv_len, kv_heads, v_dim]];
    let [q, k, v] = [Role::Q, Role::K, Role::V].map(|role| random(dtype, role, shapes[role as usize].iter().product()));
    verify(kernels, &Attention::new(q.view(shapes[0])?, k.view(shapes[1])?, v.view(shapes[2])?, options)?, faulty)
}

fn a_ramp_of_4_by_16(device: &Device) -> Verdict {
    DTYPES.into_iter().try_for_each(|dtype| {
        let memory = Memory::new(dtype, (0..64).map(|index| 0.1 * index as f32));
        let ramp = memory.view([1, 4, 1, 16])?;
        verify(device, &Attention::new(ramp, ramp, ramp, Options::new().scale(0.5))?, &[])
    })
}

fn shapes_and_masks(device: &Device) -> Verdict {
    let plain = Options::new();
    let cases = [
        ([1, 1, 1, 1, 1, 1, 1], plain),
        ([2, 5, 70, 4, 2, 33, 7], plain.causal(true)),
        ([1, 40, 9, 3, 1, 8, 40], plain.causal(true).scale(-1.5)),
        ([1, 35, 33, 1, 1, 65, 3], plain.window(2, 1).anchor(Anchor::TopLeft)),
        ([3, 2, 32, 2, 2, 32, 32], plain.scale(0.0)),
        // More rows and elements than any grid has threads for at once.
        ([1100, 9, 3, 1, 1, 1, 30], plain.window(1, None)),
    ];
    let mut cases = cases.into_iter().zip(DTYPES.into_iter().cycle());
    cases.try_for_each(|((sizes, options), dtype)| verify_random(device, dtype, sizes, options, &[]))
}

fn empty_shapes(device: &Device) -> Verdict {
    let sizes = [[0, 3, 3, 2, 2, 8, 8], [1, 0, 3, 2, 2, 8, 8], [1, 3, 0, 2, 1, 8, 8], [1, 3, 3, 0, 0, 8, 8]];
    sizes.into_iter().try_for_each(|sizes| verify_random(device, DType::BF16, sizes, Options::new(), &[]))
}

fn extreme_scores(device: &Device) -> Verdict {
    let keys = [[-200.0, 205.0, 0.0], [f32::NEG_INFINITY; 3], [1.0, f32::NAN, 2.0], [1.0, 2.0, f32::INFINITY]];
    let (ones, keys) = ([1.0f32; 12], keys.concat());
    let (ones, keys) = (View::new(&ones, [4, 3, 1, 1])?, View::new(&keys, [4, 3, 1, 1])?);
    verify(device, &Attention::new(ones, keys, ones, Options::new().causal(true))?, &[])?;
    verify_random(device, DType::F32, [1, 8, 100, 1, 1, 16, 4], Options::new().scale(20.0), &[])
}

fn strided_inputs(device: &Device) -> Verdict {
    let memory = random(DType::F16, Role::Q, 400);
    let q = memory.strided([1, 5, 2, 8], [0, -40, 17, 2], 160)?;
    let (k, v) = (memory.strided([1, 6, 2, 8], [0, 1, 0, 6], 3)?, memory.view([1, 2, 6, 8])?.transposed());
    verify(device, &Attention::new(q, k, v, Options::new())?, &[])
}

#[derive(Clone, Copy)]
enum Fault {
    /// One element is off by a part in ten thousand, or by one key.
    Slight,
    /// Nothing is written.
    Idle,
    Crash,
}

/// A device whose kernels for some stages have a fault.
struct Planted<'a> {
    device: &'a Device,
    faulty: &'a [Stage],
    fault: Fault,
    next: std::cell::Cell<usize>,
}

impl Planted<'_> {
    fn spoil<T>(&self, out: &mut [T], run: impl FnOnce(&mut [T]) -> Result<()>, nudge: fn(&mut [T])) -> Result<()> {
        let stage = Stage::ALL[self.next.replace(self.next.get() + 1)];
        match self.fault {
            _ if !self.faulty.contains(&stage) => run(out),
            Fault::Slight => run(out).map(|()| nudge(out)),
            Fault::Idle => Ok(()),
            Fault::Crash => Err(Error::DeviceFailure { device: "planted".into(), reason: "it crashed".into() }),
        }
    }
}

impl Kernels for Planted<'_> {
    fn compute(&self, operation: &Operation<View<'_>>, out: &mut [f32]) -> Result<()> {
        let nudge = |out: &mut [f32]| *out.iter_mut().max_by(|a, b| a.total_cmp(b)).unwrap() *= 1.0001;
        self.spoil(out, |out| self.device.compute(operation, out), nudge)
    }

    fn search(&self, search: &Search<View<'_>>, indices: &mut [i64]) -> Result<()> {
        self.spoil(indices, |indices| self.device.search(search, indices), |indices| indices[1] ^= 1)
    }
}

fn planted_faults(device: &Device) -> Verdict {
    for fault in [Fault::Slight, Fault::Idle, Fault::Crash] {
        for faulty in Stage::ALL.chunks(1).chain([&Stage::ALL[..]]) {
            let planted = Planted { device, faulty, fault, next: 0.into() };
            verify_random(&planted, DType::BF16, [1, 4, 6, 1, 1, 16, 4], Options::new().causal(true), faulty)?;
        }
    }
    Ok(())
}
