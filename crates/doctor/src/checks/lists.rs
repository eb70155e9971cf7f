//! A kernel that always takes indices is given lists of all its keys, on which every other check relies.

use itertools::Itertools;

use crate::exam::{Exam, Step, Untestable};
use crate::memory::Listing;
use crate::{AttentionCall, Kind};

/// The same call with its lists out of order, if it has any, so that a key's slot is not its position.
pub(super) fn shuffled(exam: &Exam<'_>, call: AttentionCall) -> AttentionCall {
    call.with(|call| call.memory.listing = exam.patient.habit.listing.map(|it| Listing { shuffled: true, ..it }))
}

/// Under equal scores, only the reading of a list can make its order matter.
pub(super) fn of_all_keys(exam: &mut Exam<'_>) -> Step {
    if exam.patient.habit.listing.is_none() {
        return Err(Untestable("the kernel does not always take indices".into()));
    }
    exam.unless_spoilt()?;
    let shapes = [exam.base, exam.sized(16, exam.base.kv_len), exam.sized(1, exam.base.kv_len)];
    for shape in shapes.into_iter().unique() {
        let Some(seen) = exam.observe(exam.tallying(shape)).filter(|seen| seen.shares.out > 2.0) else { continue };
        let Some(other) = exam.observe(shuffled(exam, seen.call.clone())) else { continue };
        if seen.expected.distance(&seen.output, &other.output).out > 2.0 {
            let said = "Scores are equal and each list has every key, yet the result changes with the lists' order: \
                        some of their slots are not read, or are read twice.";
            exam.find(Kind::IndicesMisread, &[Kind::TileRangeShort], format!("{} {said}", seen.describe()), &seen);
            exam.give_up("it misreads the lists of indices that every call has");
            break;
        }
    }
    Ok(())
}
