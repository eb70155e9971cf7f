//! Whether zeros and small numbers come through. Most probes are made of them, so a kernel that loses them would seem to
//! have every other fault.

use crate::exam::{Exam, Seen, Step, Untestable};
use crate::patient::INPUTS;
use crate::{AttentionCall, Kind};

pub(super) fn zeros_and_small_outputs(exam: &mut Exam<'_>) -> Step {
    let dense = exam.ordinary(exam.sized(16, exam.base.kv_len));
    exam.unless_spoilt()?;
    if !exam.passes(dense.clone()) {
        return Err(Untestable("it is not right on ordinary input".into()));
    }
    zeros(exam, &dense);
    if !exam.has_just_failed() {
        small_outputs(exam);
    }
    if exam.has_just_failed() {
        exam.give_up("the probes are made of zeros and small numbers");
    }
    Ok(())
}

/// A kernel that quantises divides by the largest magnitude of a tensor, a row or a channel.
fn zeros(exam: &mut Exam<'_>, dense: &AttentionCall) {
    for (input, name) in INPUTS.into_iter().enumerate() {
        let mut call = dense.clone();
        call.inputs_mut()[input].update(|_, _| 0.0);
        if exam.patient.is_latent() {
            call.tie();
        }
        if let Some(seen) = exam.observe(call).filter(Seen::has_nan) {
            let evidence = format!(
                "With {name} all zeros, the output is NaN, as when it is divided by its largest magnitude. {}",
                seen.describe()
            );
            return exam.find(Kind::ScalesMisapplied, &[], evidence, &seen);
        }
    }
}

/// One key of many has a value, and equal weights are exact in any format.
fn small_outputs(exam: &mut Exam<'_>) {
    let shape = exam.sized(16, 256);
    let [small, large] = [1.0 / 16.0, 64.0].map(|value| exam.uniform(shape, |at| if at[1] == 0 { value } else { 0.0 }));
    if let Some(seen) = exam.observe(small).filter(|seen| seen.is_far_off() && exam.passes(large)) {
        let evidence =
            format!("{} With V 1,024 times as large it is right, so small outputs are lost.", seen.describe());
        exam.find(Kind::AccumulatorLowPrecision, &[Kind::WeightsUnderflow], evidence, &seen);
    }
}
