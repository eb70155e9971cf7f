//! The state of one examination of a live kernel. Checks work on it, and it knows none of them.

mod conclusion;
mod conformity;
mod controls;
mod draft;
mod findings;
mod known;
mod observation;
mod probes;
mod rationing;
mod seen;
mod shrinking;
mod steadiness;
mod tally;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use heedful_core::{Anchor, DType, Options};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

pub(crate) use self::controls::FEW_QUERIES;
use self::draft::Draft;
pub(crate) use self::draft::Symptom;
pub(crate) use self::known::{Axis, Known, Permutation, ValueMap};
pub(crate) use self::rationing::Checkpoint;
pub(crate) use self::seen::{Part, Seen};
use self::tally::Tally;
use crate::emulation::{Budget, Sightings};
use crate::fp8::Fp8;
use crate::patient::{PAGE_SIZES, Patient};
use crate::report::Status;
use crate::{AttentionCall, Error, ExamSettings, Failure, Feature, Greeting, Kernel, Kind, Memory, ProbeShape};

/// Why a check cannot be made.
pub(crate) struct Untestable(pub String);

const HIDDEN: &str = "another fault hides it";

pub(crate) type Step = Result<(), Untestable>;

/// What has happened in the current check.
#[derive(Default)]
struct CheckState {
    answered: usize,
    /// Why the first call that gave nothing did so.
    obstacle: Option<String>,
    /// Answers that were too unsteady to judge.
    lost: usize,
    crashes: Vec<(AttentionCall, Failure)>,
    kinds: Vec<Kind>,
    has_doubted: bool,
    has_trespassed: bool,
}

/// The forms in which the kernel has turned out to take its options.
pub(crate) struct Forms {
    pub page_size: usize,
    pub listed: Option<Memory>,
    pub fp8: Option<Fp8>,
}

pub(crate) struct Exam<'a> {
    pub patient: Patient<'a>,
    pub settings: ExamSettings,
    pub dtype: DType,
    pub anchor: Anchor,
    /// A small shape on which the kernel is at its best: one head, and whole tiles.
    pub base: ProbeShape,
    pub known: Known,
    pub forms: Forms,
    pub tally: Tally,
    pub notes: Vec<String>,
    /// Set if the kernel runs on an emulator.
    pub budget: Option<Budget>,
    pub sightings: Sightings,
    /// The gradient of the sinks or the bias that the last call gave.
    pub dterm: Option<Vec<f32>>,
    /// The first calls that were far off while there was no finding.
    pub passed_over: Vec<AttentionCall>,
    /// The options that the kernel applies to every call.
    built_in: Options,
    random: Xoshiro256PlusPlus,
    current: CheckState,
    drafts: Vec<Draft>,
    /// Conventions that were found out, and are no faults since none was declared.
    adopted: Vec<Kind>,
    /// Each refusal, with the first call that met it.
    limits: Vec<(String, String)>,
    /// Whether an error counts as a refusal, however unclear it is.
    is_tentative: bool,
    /// The form of each call that has been answered.
    accepted: HashSet<String>,
    previous: Option<AttentionCall>,
    unwritten: HashMap<ProbeShape, Vec<bool>>,
    restarting: Duration,
    calls: usize,
    /// Why no further check can be made.
    given_up: Option<&'static str>,
    stopped: Option<String>,
}

impl<'a> Exam<'a> {
    pub(crate) fn new(kernel: &'a mut dyn Kernel, settings: &ExamSettings, greeting: &Greeting) -> Self {
        Self {
            patient: Patient::new(kernel, settings.contract, greeting),
            settings: settings.clone(),
            dtype: settings.dtype.unwrap_or(DType::F32),
            anchor: settings.anchor.unwrap_or(settings.contract.anchor()),
            base: ProbeShape::one_head(256, 256, 64),
            known: Known::default(),
            forms: Forms { page_size: PAGE_SIZES[0], listed: None, fp8: None },
            tally: Tally::new(greeting),
            notes: Vec::new(),
            budget: settings.budget.map(Budget::new),
            sightings: Sightings::default(),
            dterm: None,
            passed_over: Vec::new(),
            built_in: Options::new(),
            random: Xoshiro256PlusPlus::seed_from_u64(0),
            current: CheckState::default(),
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

    /// `crash_means` is what a crash in this check is a sign of, the likeliest first.
    pub(crate) fn run_check(&mut self, check: fn(&mut Exam<'_>) -> Step, crash_means: &[Kind]) -> Status {
        let (earlier, features) = (self.drafts.len(), self.patient.features.clone());
        let outcome = self.given_up.map_or_else(|| check(self), |reason| Err(Untestable(reason.into())));
        self.report_crashes(crash_means);
        // The check may have withdrawn the very option that its finding needs.
        let features = std::mem::replace(&mut self.patient.features, features);
        (earlier..self.drafts.len()).for_each(|index| self.weigh_settings(index));
        self.patient.features = features;
        let Untestable(obstacle) = self.obstacle();
        let current = std::mem::take(&mut self.current);
        match outcome {
            _ if !current.kinds.is_empty() => Status::Failed(current.kinds),
            Err(Untestable(reason)) => Status::NotTestable(reason),
            Ok(()) if current.lost > 0 => Status::NotTestable("its results are too unsteady to judge".into()),
            Ok(()) if current.answered == 0 => Status::NotTestable(obstacle),
            Ok(()) => Status::Passed,
        }
    }

    /// Leaves all later checks untested.
    pub(crate) fn give_up(&mut self, reason: &'static str) {
        self.given_up = Some(reason);
    }

    /// Gives up on a kernel that has answered no call, whose refusals are then no limits.
    pub(crate) fn give_up_contact(&mut self, reason: &str) {
        self.notes.push(format!("No call gave a result, so nothing was checked: {reason}"));
        self.limits.clear();
        self.give_up("no call gave a result");
    }

    /// Forgets the calls that went astray while the doctor sought out what to pass.
    pub(crate) fn forget_failures(&mut self) {
        self.limits.clear();
        self.tally.forget_calls();
        self.sightings.forget();
        self.current.crashes.clear();
        self.current.obstacle = None;
    }

    /// Why the first call of this check gave nothing.
    pub(crate) fn obstacle(&self) -> Untestable {
        let otherwise = if self.has_findings() { HIDDEN } else { "the kernel takes none of its shapes" };
        Untestable(self.current.obstacle.clone().unwrap_or_else(|| otherwise.into()))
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

    /// Ends a check that names faults by the options that they take, if any call could be wrong for a known one.
    pub(crate) fn unless_spoilt(&self) -> Step {
        let spoilers = self.drafts.iter().filter(|draft| !self.is_avoided(draft));
        self.unless_found(&spoilers.map(|draft| draft.kind).collect::<Vec<_>>())?;
        self.stopped.as_ref().map_or(Ok(()), |_| Err(Untestable(HIDDEN.into())))
    }

    /// Whether no later call can give a wrong result for this fault.
    fn is_avoided(&self, draft: &Draft) -> bool {
        use Feature::{Alibi, Backward, Sinks, Softcap};
        use Kind::*;
        let is_of = |kinds: &[Kind]| kinds.contains(&draft.kind);
        let is_of_one_option = is_of(&[SinkWrong, SinkPerSplit, CapWrong, CapAfterMask, AlibiWrong, OptionIgnored])
            || is_of(&[BwdScale, BwdTailUnmasked, BwdHeadReduction, BwdDeltaWrong, BwdOptionsDiffer]);
        let is_left_off = |option| matches!(option, Sinks | Softcap | Alibi | Backward) && !self.can_use(option);
        is_of(&[CausalTopLeft, CausalBottomRight, AxisOrder, LseBase, LseWrong, ScaleNonPositive, ZeroLength])
            || is_of(&[IndexOverflow, DropoutWrong, DropoutNotReplayed, RefusalOrCrash])
            || is_of_one_option && draft.call.needs().any(is_left_off)
            || self.known.confined.contains(&draft.kind)
    }

    pub(crate) fn ensure_not_stopped(&self) -> Result<(), Error> {
        self.stopped.clone().map_or(Ok(()), |reason| Err(Error::Stopped(reason)))
    }
}
