//! Whether the output is a weighted sum of V at all. Most checks read the weights out through V, and would take a kernel
//! that does something else for one whose weights are wrong.

use crate::Kind;
use crate::exam::{Exam, Step};
use crate::expected::{region, share};

pub(super) fn in_v(exam: &mut Exam<'_>) -> Step {
    let probe = exam.ordinary(exam.base);
    let once = exam.need(probe.clone())?;
    if !once.is_far_off() {
        return Ok(());
    }
    let twice = exam.need(probe.with(|call| call.v.update(|_, value| -2.0 * value)))?;
    let (out, exact) = (&twice.output.out, &twice.expected);
    let is_bent = |&at: &[usize; 4]| {
        let due = -2.0 * once.output.out[at];
        share(out[at], due, exact.allowed[at] + 0.03 * due.abs()) > 2.0
    };
    let mut bent = out.elements().map(|(at, _)| at).filter(is_bent).peekable();
    if bent.peek().is_some() {
        let place = region(out.shape(), "query", bent);
        let evidence = format!(
            "The output is no weighted sum of V: doubling and negating V does not do so to it ({place}). {}",
            once.describe()
        );
        exam.find(Kind::Unexplained, &[], evidence, &once);
        exam.give_up("the output is not linear in V");
    }
    Ok(())
}
