//! Faults planted in the reference device, each of which the rig must report.

use heedful::{Device, Result};
use libtest_mimic::Trial;

use super::Role::{K, Out, V};
use super::{Axis, Call, Case, Placement, Poison, Role};
use crate::subjects::{Limits, Subject};

/// The reference, after it has tampered with the call's memory or its idea of the call.
struct Faulty(fn(&mut Call));

impl Subject for Faulty {
    fn limits(&self) -> Limits {
        Limits::ALL
    }

    fn forward(&self, call: &mut Call) -> Result<()> {
        let (tensors, lse) = (call.tensors, call.lse);
        self.0(call);
        let result = call.on_host(|attention, out, lse| Device::open("reference")?.forward(attention, out, lse));
        (call.tensors, call.lse) = (tensors, lse);
        result
    }
}

pub(crate) fn trials() -> Vec<Trial> {
    const STRAY: &str = "was written, and must not be";
    const WRONG: &str = "outside tolerance";
    vec![
        reports("a_write_before_the_output", STRAY, |call| flip(call, call.tensors[Out as usize].first - 1)),
        reports("a_write_between_rows", STRAY, |call| flip(call, call.tensors[Out as usize].byte([0, 0, 0, 64]))),
        reports("a_write_after_the_lse", STRAY, |call| flip(call, call.lse.unwrap().byte([1, 0, 0, 0]))),
        reports("a_changed_input", STRAY, |call| flip(call, call.tensors[K as usize].first)),
        reports("a_read_past_the_length", WRONG, |call| {
            let v = &mut call.tensors[V as usize];
            v.first = v.byte([0, 1, 0, 0]);
        }),
        reports("an_unwritten_lse", WRONG, |call| call.lse = None),
    ]
}

fn flip(call: &mut Call, byte: usize) {
    call.memory.bytes_mut()[byte] ^= 1;
}

fn reports(fault: &str, complaint: &'static str, tamper: fn(&mut Call)) -> Trial {
    Trial::test(format!("rig::reports::{fault}"), move || {
        for (&dtype, poison) in itertools::iproduct!(Limits::ALL.dtypes, [Poison::NaN, Poison::Huge]) {
            let case = Case { poison, ..Case::new(dtype, 3, 5) }.place(&Role::ALL, Placement::Padded(Axis::Channel, 8));
            case.run(&Faulty(|_| ()))?;
            let failure = case.run(&Faulty(tamper)).err().ok_or_else(|| format!("passed: {case}"))?;
            if !failure.message().is_some_and(|message| message.contains(complaint)) {
                return Err(failure);
            }
        }
        Ok(())
    })
}
