//! `run` on a file that asks for more than the kernels take, as some of the doctor's reproducers do.

use heedful::Device;
use heedful_doctor::{Output, reference};

use super::Reporter;
use crate::case::{Case, Inputs};
use crate::error::Error;
use crate::measure::Outputs;

/// Fills `outputs` from the reference, which is the only device that `auto` has for this.
pub(super) fn compute(
    case: &Case<'_>,
    inputs: &Inputs,
    requested: &str,
    outputs: &mut Outputs,
    reporter: &mut Reporter<'_>,
) -> Result<(), Error> {
    if !["auto", "reference"].contains(&requested) {
        return Err(Error::OnlyTheReference);
    }
    let call = case.call(inputs, false)?;
    reporter.line("", &call)?;
    reporter.device(&Device::open("reference")?, None)?;
    let Output { out, lse, .. } = reference(&call);
    let ([_, length, heads, dim], mut view) = (out.shape(), outputs.out.view_mut(outputs.axes)?);
    for (element, &value) in out.values().iter().enumerate() {
        let row = element / dim;
        view.set([row / heads / length, row / heads % length, row % heads, element % dim], value.into());
    }
    outputs.lse = lse.map(|lse| lse.values().into()).unwrap_or_default();
    Ok(())
}
