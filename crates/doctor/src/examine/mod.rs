//! The loop over the checks.
//!
//! On an emulator it has two rounds. In the first, each check has a share of the time, so that a slow kernel still meets
//! them all. The second gives the time that is left to the checks that were cut short. A kernel is called correct only
//! if that makes up the examination that it would have had with no limit.

#[cfg(test)]
mod tests;

use std::time::Duration;

use heedful_core::Progress;
use itertools::Itertools;

use crate::checks::{CHECKS, Check, ORDINARY, RACES, make_contact};
use crate::emulation::{Budget, Probes, Ration};
use crate::exam::{Checkpoint, Exam, Untestable};
use crate::report::{CheckResult, Status};
use crate::words::{count, number};
use crate::{Error, ExamSettings, Kernel, Report, Verdict};

/// A check that has been made.
struct Record {
    check: &'static Check,
    status: Status,
    probes: Probes,
    before: Checkpoint,
    after: Checkpoint,
}

impl Record {
    fn is_cut(&self) -> bool {
        self.probes.left_out > 0
    }
}

/// Probes `kernel` with every check.
pub fn examine(kernel: &mut dyn Kernel, settings: &ExamSettings, progress: Progress<'_>) -> Result<Report, Error> {
    let greeting = kernel.greet()?;
    let mut exam = Exam::new(kernel, settings, &greeting);
    if let Err(Untestable(reason)) = make_contact(&mut exam, &greeting) {
        exam.give_up_contact(&reason);
    }
    if !greeting.unused.is_empty() {
        exam.notes.push(format!(
            "Its meaning is not known, so nothing was passed for: {}. To examine the kernel at one value of each, \
             give --set NAME=VALUE, or fixed= in Python.",
            greeting.unused.join(", ")
        ));
    }
    let mut records = first_round(&mut exam, progress)?;
    if records.iter().any(Record::is_cut) && !exam.has_findings() {
        second_round(&mut exam, &mut records, progress)?;
    }

    exam.budget.iter_mut().for_each(Budget::begin_conclusion);
    let checks = records.iter().map(|it| CheckResult { name: it.check.name, status: it.status.clone() }).collect();
    let mut report = Report { checks, ..exam.conclude() };
    let has_worked = records.iter().any(|it| it.check.name == ORDINARY && it.status == Status::Passed);
    if !has_worked || records.iter().any(Record::is_cut) {
        report.clean_verdict = Verdict::Inconclusive;
    }
    if let Some(budget) = settings.budget {
        exam.sightings.conclude(&mut report);
        report.notes.extend(omissions(&records, budget));
    }
    exam.ensure_not_stopped().map(|()| report)
}

fn first_round(exam: &mut Exam<'_>, progress: Progress<'_>) -> Result<Vec<Record>, Error> {
    let checks = CHECKS.iter().filter(|check| check.name != RACES || exam.budget.is_some()).collect_vec();
    let mut records = Vec::new();
    for (index, check) in checks.iter().enumerate() {
        // Many of the checks to come will need less than their share.
        let later = checks[index + 1..].iter().filter_map(|later| later.weight).sum::<usize>() as f64 / 2.0;
        let ration = check.weight.map_or(Ration::Any, |weight| Ration::Part(weight as f64 / (weight as f64 + later)));
        records.push(make(exam, check, ration)?);
        report_progress(exam, (index + 1, checks.len() + 1), progress)?;
    }
    Ok(records)
}

/// A check that is cut short takes what it had no time for as refused, and later checks steer clear of that. So a whole
/// one is made again too if it would now start from another checkpoint.
fn second_round(exam: &mut Exam<'_>, records: &mut [Record], progress: Progress<'_>) -> Result<(), Error> {
    let all = records.len();
    exam.restore(&records[0].before);
    for record in records {
        if record.is_cut() || record.before != exam.checkpoint() {
            let again = make(exam, record.check, record.check.weight.map_or(Ration::Any, |_| Ration::Rest))?;
            let is_poorer = again.is_cut() && again.probes.made <= record.probes.made;
            if !is_poorer || exam.has_findings() || again.status.has_lost_the_trail() {
                *record = again;
            } else if !record.is_cut() {
                record.probes = again.probes;
            }
            report_progress(exam, (all, all + 1), progress)?;
        }
        if exam.has_findings() {
            break;
        }
        exam.restore(&record.after);
    }
    Ok(())
}

fn make(exam: &mut Exam<'_>, check: &'static Check, ration: Ration) -> Result<Record, Error> {
    let before = exam.checkpoint();
    let status = exam.rationed(ration, |exam| exam.run_check(check.run, check.crash_means));
    exam.ensure_not_stopped()?;
    Ok(Record { check, status, probes: exam.probes(), before, after: exam.checkpoint() })
}

/// By the time where that has a limit, and otherwise by the `checks` that are done.
fn report_progress(exam: &Exam<'_>, checks: (usize, usize), progress: Progress<'_>) -> Result<(), Error> {
    let (done, all) = exam.budget.as_ref().and_then(Budget::milliseconds).unwrap_or(checks);
    progress.report(done, all).map_err(|cancelled| Error::Stopped(cancelled.to_string()))
}

/// The note on what was left out, and how to make it up.
fn omissions(records: &[Record], budget: Duration) -> Option<String> {
    let said = |Record { check, probes: Probes { made, left_out }, .. }: &Record| {
        format!("{} {made}/{}", check.name, made + left_out)
    };
    let cut = records.iter().filter(|record| record.is_cut()).map(said).collect_vec();
    (!cut.is_empty()).then(|| {
        format!(
            "To keep within {} s, probes were left out of {}, which made only these: {}. A kernel is called correct \
             only after every probe. To make them all, give --budget inf, or budget=math.inf in Python.",
            number(budget.as_secs_f64()),
            count(cut.len(), "check"),
            cut.join(", ")
        )
    })
}
