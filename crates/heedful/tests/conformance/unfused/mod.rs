//! The unfused stages, and argmax and argmin, on each device by its name.

mod search;
mod stages;

use heedful::{DType, Device, Element, View, bf16, f16};
use libtest_mimic::{Arguments, Trial};

use crate::rig::Verdict;

const DEVICES: [&str; 5] = ["reference", "cpu", "cuda", "emu:sm_90a", "wgpu"];
const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

type Test = (&'static str, fn(&Device) -> Verdict);

/// Adds to `notes` why any that were asked for are skipped.
pub(crate) fn trials(arguments: &Arguments, notes: &mut Vec<String>) -> Vec<Trial> {
    let mut trials = Vec::new();
    for name in DEVICES {
        let device = Device::open(name);
        let pointers = search::ON_DEVICE_POINTERS.iter().filter(|_| name == "cuda");
        for &(test, run) in stages::TESTS.iter().chain(search::TESTS).chain(pointers) {
            let opened = device.clone();
            let trial = Trial::test(format!("{name}::unfused::{test}"), move || run(&opened?));
            let note = device.as_ref().err().map(|reason| format!("{name} is skipped: {reason}"));
            notes.extend(note.filter(|note| !arguments.is_filtered_out(&trial) && !notes.contains(note)));
            trials.push(trial.with_ignored_flag(device.is_err()));
        }
    }
    trials
}

/// Numbers rounded to a dtype.
enum Memory {
    F32(Vec<f32>),
    F16(Vec<f16>),
    BF16(Vec<bf16>),
}

impl Memory {
    fn new(dtype: DType, values: impl IntoIterator<Item = f32>) -> Self {
        let values = values.into_iter();
        match dtype {
            DType::F16 => Self::F16(values.map(Element::from_f32).collect()),
            DType::BF16 => Self::BF16(values.map(Element::from_f32).collect()),
            _ => Self::F32(values.collect()),
        }
    }

    fn view(&self, shape: [usize; 4]) -> heedful::Result<View<'_>> {
        self.strided(shape, heedful::Layout::contiguous(DType::F32, shape)?.strides(), 0)
    }

    fn strided(&self, shape: [usize; 4], strides: [isize; 4], offset: usize) -> heedful::Result<View<'_>> {
        match self {
            Self::F32(values) => View::strided(values, shape, strides, offset),
            Self::F16(values) => View::strided(values, shape, strides, offset),
            Self::BF16(values) => View::strided(values, shape, strides, offset),
        }
    }
}
