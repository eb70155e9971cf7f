//! A check passes over a wrong result that is not its subject. If no other check has found a fault, that must not be lost.

use super::explanation;
use crate::exam::{Exam, Seen, Step};
use crate::{AttentionCall, Kind};

pub(super) fn wrong_results(exam: &mut Exam<'_>) -> Step {
    exam.unless_spoilt()?;
    let plain = exam.ordinary(exam.base);
    // What has been learnt since, such as that the kernel quantises, may allow them.
    for call in std::mem::take(&mut exam.passed_over).into_iter().chain([plain]) {
        if exam.has_findings() {
            break;
        }
        if let Some(seen) = far_off(exam, call) {
            report(exam, &seen);
        }
    }
    Ok(())
}

fn far_off(exam: &mut Exam<'_>, call: AttentionCall) -> Option<Seen> {
    exam.tentatively(|exam| exam.observe(call)).filter(Seen::is_far_off)
}

/// Too many models fit a probe's regular numbers, so they are tried only on random ones.
fn report(exam: &mut Exam<'_>, seen: &Seen) {
    let AttentionCall { q, k, v, .. } = exam.ordinary(seen.call.shape());
    if let Some(ordinary) = far_off(exam, AttentionCall { q, k, v, ..seen.call.clone() }) {
        explanation::explain(exam, &ordinary);
    } else if let Some(cause) = explanation::cause(exam, seen) {
        cause.report(exam, seen);
    } else {
        exam.find(Kind::Unexplained, &[], seen.describe(), seen);
    }
}
