//! One examination of a live kernel: its state, and the loop over the checks.

mod conclusion;
mod known;
mod observation;
mod probes;
mod shrinking;
mod steadiness;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use heedful_core::{Anchor, DType, Progress};
use itertools::Itertools;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use self::conclusion::Draft;
pub(crate) use self::conclusion::Symptom;
pub(crate) use self::known::{Axis, Known, Permutation, ValueMap};
pub(crate) use self::observation::Seen;
use crate::checks::{CHECKS, Check};
use crate::patient::Patient;
use crate::report::{CheckResult, Status};
use crate::{Call, Contract, Error, Failure, Finding, Kernel, Kind, Report, Saved, Shape};

/// What the user has said of the kernel.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The conventions to hold it to.
    pub contract: Contract,
    /// What to pass. By default it is the first of f32, bf16 and f16 that the kernel takes.
    pub dtype: Option<DType>,
}

/// Why a check cannot be made.
pub(crate) struct Untestable(pub String);

const HIDDEN: &str = "another fault hides it";

pub(crate) type Step = Result<(), Untestable>;

/// What has happened in the current check.
#[derive(Default)]
struct Tally {
    answered: usize,
    /// Why the first call that gave nothing did so.
    obstacle: Option<String>,
    /// Answers that were too unsteady to judge.
    lost: usize,
    crashes: Vec<(Call, Failure)>,
    kinds: Vec<Kind>,
    has_doubted: bool,
    has_trespassed: bool,
}

pub(crate) struct Exam<'a> {
    pub patient: Patient<'a>,
    pub plan: Plan,
    pub dtype: DType,
    pub anchor: Anchor,
    /// A small shape on which the kernel is at its best: one head, and whole tiles.
    pub base: Shape,
    pub known: Known,
    pub notes: Vec<String>,
    random: Xoshiro256PlusPlus,
    tally: Tally,
    drafts: Vec<Draft>,
    /// Conventions that were found out, and are no faults since none was declared.
    adopted: Vec<Kind>,
    /// Each refusal, with the first call that met it.
    limits: Vec<(String, String)>,
    /// Whether an error counts as a refusal, however unclear it is.
    is_tentative: bool,
    /// The form of each call that has been answered.
    accepted: HashSet<String>,
    previous: Option<Call>,
    unwritten: HashMap<Shape, Vec<bool>>,
    restarting: Duration,
    calls: usize,
    /// Why no further check can be made.
    given_up: Option<&'static str>,
    stopped: Option<String>,
}

/// Probes `kernel` with every check.
pub fn examine(kernel: &mut dyn Kernel, plan: &Plan, progress: Progress<'_>) -> Result<Report, Error> {
    let greeting = kernel.greet()?;
    let mut exam = Exam::new(Patient::new(kernel, plan.contract), plan);
    if let Err(Untestable(reason)) = crate::checks::make_contact(&mut exam, &greeting) {
        exam.notes.push(format!("No call gave a result, so nothing was checked: {reason}"));
        exam.limits.clear();
        exam.give_up("no call gave a result");
    }
    if !greeting.unused.is_empty() {
        exam.notes
            .push(format!("Its meaning is not known, so nothing was passed for: {}.", greeting.unused.join(", ")));
    }
    let mut results = Vec::new();
    for (index, check) in CHECKS.iter().enumerate() {
        let outcome = exam.given_up.map_or_else(|| (check.run)(&mut exam), |reason| Err(Untestable(reason.into())));
        results.push(exam.finish_check(check, outcome));
        if let Err(cancelled) = progress.report(index + 1, CHECKS.len() + 1) {
            exam.stopped = Some(cancelled.to_string());
        }
        exam.ensure_not_stopped()?;
    }
    let report = exam.conclude(results);
    exam.ensure_not_stopped().map(|()| report)
}

/// Gives `kernel` the inputs of `saved`, and diagnoses what it returns.
pub fn replay(kernel: &mut dyn Kernel, plan: &Plan, saved: Saved) -> Result<Report, Error> {
    let (name, greeting) = (kernel.name(), kernel.greet()?);
    let mut patient = Patient::new(kernel, plan.contract);
    let attempts = greeting.ways().into_iter().map(|way| {
        (patient.arrays, patient.features) = way;
        match patient.lacks(&saved.call) {
            Some(feature) => Err(Failure::Refused(format!("the call needs {feature:?}, and {}", feature.absence()))),
            None => patient.call(&saved.call),
        }
    });
    // An error may only mean that it wants another kind of array.
    let outcome = attempts.find_or_first(|outcome| !matches!(outcome, Err(Failure::Refused(_) | Failure::Failed(_))));
    let outcome = outcome.expect("there is always a way");
    let mut report = Report::new(format!("{name} on {}", saved.name), saved.call.to_string());
    match outcome {
        Ok(response) => {
            let subject = report.subject;
            let fresh = Saved::new(subject, saved.call, Some(response.output));
            report = crate::diagnose(&Saved { recorded: saved.recorded, is_fresh: true, ..fresh });
            let trespass = response.trespass.map(|what| format!("The kernel {what}."));
            report.findings.extend(trespass.map(|evidence| Finding::new(Kind::WritesOutOfBounds, evidence)));
        }
        Err(Failure::Stopped(reason)) => return Err(Error::Stopped(reason)),
        Err(refusal @ Failure::Refused(_)) => {
            report.notes.push(format!("Nothing was checked, since {refusal}"));
            let contract = plan.contract.name();
            report
                .notes
                .push(format!("It was called by the contract {contract}. Give the one that it was examined by."));
        }
        Err(crash) => report.findings.push(Finding::new(Kind::RefusalOrCrash, format!("On this call {crash}"))),
    }
    Ok(report)
}

impl<'a> Exam<'a> {
    fn new(patient: Patient<'a>, plan: &Plan) -> Self {
        Self {
            patient,
            plan: plan.clone(),
            dtype: plan.dtype.unwrap_or(DType::F32),
            anchor: plan.contract.anchor(),
            base: Shape::one_head(256, 256, 64),
            known: Known::default(),
            notes: Vec::new(),
            random: Xoshiro256PlusPlus::seed_from_u64(0),
            tally: Tally::default(),
            drafts: Vec::new(),
            adopted: Vec::new(),
            limits: Vec::new(),
            is_tentative: false,
            accepted: HashSet::new(),
            previous: None,
            unwritten: HashMap::new(),
            restarting: Duration::ZERO,
            calls: 0,
            given_up: None,
            stopped: None,
        }
    }

    fn finish_check(&mut self, check: &Check, outcome: Step) -> CheckResult {
        self.report_crashes(check.crash_means);
        let Untestable(obstacle) = self.obstacle();
        let tally = std::mem::take(&mut self.tally);
        let status = match outcome {
            _ if !tally.kinds.is_empty() => Status::Failed(tally.kinds),
            Err(Untestable(reason)) => Status::NotTestable(reason),
            Ok(()) if tally.lost > 0 => Status::NotTestable("its results are too unsteady to judge".into()),
            Ok(()) if tally.answered == 0 => Status::NotTestable(obstacle),
            Ok(()) => Status::Passed,
        };
        CheckResult { name: check.name, status }
    }

    /// Leaves all later checks untested.
    pub(crate) fn give_up(&mut self, reason: &'static str) {
        self.given_up = Some(reason);
    }

    /// Forgets the calls that went astray while the doctor sought out what to pass.
    pub(crate) fn forget_failures(&mut self) {
        self.limits.clear();
        self.tally.crashes.clear();
        self.tally.obstacle = None;
    }

    /// Why the first call of this check gave nothing.
    pub(crate) fn obstacle(&self) -> Untestable {
        let otherwise = if self.has_findings() { HIDDEN } else { "the kernel takes none of its shapes" };
        Untestable(self.tally.obstacle.clone().unwrap_or_else(|| otherwise.into()))
    }

    /// For a check whose control has failed.
    pub(crate) fn hidden(&self) -> Untestable {
        if self.has_findings() { Untestable(HIDDEN.into()) } else { self.obstacle() }
    }

    /// Ends the check if one of these faults has been found.
    pub(crate) fn unless_found(&self, kinds: &[Kind]) -> Step {
        match kinds.iter().find(|&&kind| self.found(kind)) {
            Some(kind) => Err(Untestable(format!("{kind} hides it"))),
            None => Ok(()),
        }
    }

    fn ensure_not_stopped(&self) -> Result<(), Error> {
        self.stopped.clone().map_or(Ok(()), |reason| Err(Error::Stopped(reason)))
    }
}
