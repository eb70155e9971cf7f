//! A check passes over a wrong result that is not its subject. If no other check has found a fault, that must not be lost.

use super::explanation;
use crate::exam::{Exam, Seen, Step};

pub(super) fn wrong_results(exam: &mut Exam<'_>) -> Step {
    exam.unless_spoilt()?;
    let plain = exam.ordinary(exam.base);
    // What has been learnt since, such as that the kernel quantises, may allow them.
    for call in std::mem::take(&mut exam.passed_over).into_iter().chain([plain]) {
        if exam.has_findings() {
            break;
        }
        if let Some(seen) = exam.tentatively(|exam| exam.observe(call)).filter(Seen::is_far_off) {
            explanation::explain(exam, &seen);
        }
    }
    Ok(())
}
