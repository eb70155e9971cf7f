//! What the doctor has to say: for a terminal, for programs, and as a page.

mod coverage;
mod html;
mod json;
mod picture;
mod text;

use std::path::PathBuf;

pub(crate) use self::coverage::Coverage;
pub(crate) use self::picture::Picture;
use crate::{AttentionCall, Incident, Kind, Output};

/// A list of look-alikes any longer would say nothing.
pub(crate) const MOST_ALSO_FITS: usize = 2;

/// The short answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Every check that applies to the kernel has passed, with all its probes.
    Correct,
    /// There is a finding.
    Faulty,
    /// There is none, but too little could be checked.
    Inconclusive,
}

impl Verdict {
    /// Its name in reports.
    pub fn name(self) -> &'static str {
        ["correct", "faulty", "inconclusive"][self as usize]
    }
}

/// A call that shows a fault, with what the kernel gave unless it crashed.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Reproducer {
    pub call: AttentionCall,
    pub output: Option<Output>,
}

/// One fault.
#[derive(Clone, Debug)]
pub struct Finding {
    /// The likeliest cause.
    pub kind: Kind,
    /// Other causes that no evidence here tells from it.
    pub also_fits: Vec<Kind>,
    /// What was seen and measured.
    pub evidence: String,
    /// The smallest call found that shows it.
    pub reproducer: Option<Reproducer>,
    /// Where that was saved.
    pub saved_as: Option<PathBuf>,
    /// What an emulator saw of it.
    pub(crate) incidents: Vec<Incident>,
    /// Other failures, which may be no more than its consequences.
    pub(crate) may_follow: Vec<String>,
    pub(crate) picture: Option<Picture>,
}

impl Finding {
    /// A finding with no look-alike and no reproducer.
    pub fn new(kind: Kind, evidence: String) -> Self {
        Self {
            kind,
            also_fits: Vec::new(),
            evidence,
            reproducer: None,
            saved_as: None,
            incidents: Vec::new(),
            may_follow: Vec::new(),
            picture: None,
        }
    }

    /// Takes in a failure that this fault would cause too. It was seen, so it goes before what merely looks alike.
    pub(crate) fn absorb(&mut self, kind: Kind, evidence: &str) {
        if kind != Kind::Unexplained {
            self.also_fits.retain(|&other| other != kind);
            self.also_fits.insert(self.may_follow.len().min(self.also_fits.len()), kind);
        }
        self.may_follow.push(evidence.into());
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Status {
    Passed,
    Failed(Vec<Kind>),
    NotTestable(String),
}

#[derive(Clone, Debug)]
pub(crate) struct CheckResult {
    pub name: &'static str,
    pub status: Status,
}

impl Status {
    fn name(&self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Failed(_) => "failed",
            Self::NotTestable(_) => "not testable",
        }
    }

    fn detail(&self) -> Option<String> {
        match self {
            Self::Passed => None,
            Self::Failed(kinds) => Some(crate::words::list(kinds)),
            Self::NotTestable(reason) => Some(reason.clone()),
        }
    }
}

/// The result of an examination or a diagnosis. `Display` gives it for a terminal.
#[derive(Clone, Debug)]
pub struct Report {
    /// The faults, in the order found.
    pub findings: Vec<Finding>,
    /// What else the reader should know.
    pub notes: Vec<String>,
    pub(crate) subject: String,
    pub(crate) setting: String,
    /// The verdict if there is no finding.
    pub(crate) clean_verdict: Verdict,
    pub(crate) checks: Vec<CheckResult>,
    /// What the kernel refuses.
    pub(crate) limits: Vec<String>,
    /// What was tried on a live kernel.
    pub(crate) coverage: Option<Coverage>,
    /// For a report with no finding.
    pub(crate) picture: Option<Picture>,
}

impl Report {
    pub(crate) fn new(subject: String, setting: String) -> Self {
        let (findings, notes, checks, limits, coverage, picture) = Default::default();
        Self {
            findings,
            notes,
            subject,
            setting,
            clean_verdict: Verdict::Inconclusive,
            checks,
            limits,
            coverage,
            picture,
        }
    }

    /// The short answer.
    pub fn verdict(&self) -> Verdict {
        if self.findings.is_empty() { self.clean_verdict } else { Verdict::Faulty }
    }

    /// "faulty: 2 findings; 31 checks passed, 2 failed, 7 not testable".
    fn summary(&self) -> String {
        let counted = |name: &str| self.checks.iter().filter(|check| check.status.name() == name).count();
        let findings = match self.findings.len() {
            0 => "no finding".into(),
            some => crate::words::count(some, "finding"),
        };
        let passed = crate::words::count(counted("passed"), "check");
        format!("{findings}; {passed} passed, {} failed, {} not testable", counted("failed"), counted("not testable"))
    }
}
