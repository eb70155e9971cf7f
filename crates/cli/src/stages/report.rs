//! What `stages` says of each stage, to people and to programs.

use heedful::check::{Comparison, RowIndex};
use heedful_core::stages::{Outcome, Stage, Verdict};
use serde_json::{Value, json};

use super::saved;
use crate::case::Reading;
use crate::json::number;

pub(super) fn line(outcome: &Outcome, reading: &Reading) -> String {
    let stage = outcome.stage;
    let width = Stage::ALL.into_iter().map(|stage| result(stage, reading).len()).fold(0, usize::max);
    format!("{stage:9}  {:width$}  {}", result(stage, reading), finding(outcome))
}

fn result(stage: Stage, reading: &Reading) -> String {
    format!("{} {:?}", stage.tensor(), saved::shape(stage, reading))
}

pub(super) fn finding(outcome: &Outcome) -> String {
    let tally = match &outcome.verdict {
        Verdict::Compared(tally) => tally,
        Verdict::Failed(error) => return format!("FAILED: {error}"),
        Verdict::NoKeys => return "skipped: there are no keys to choose from".into(),
    };
    match tally.worst {
        None => "right: empty".into(),
        Some(worst) if worst.share() == 0.0 => "right: exact".into(),
        Some(worst) if tally.failed == 0 => format!("right: at most {:.0}% of the tolerance", 100.0 * worst.share()),
        Some(worst) => format!("WRONG in {} of {} elements; {}", tally.failed, tally.compared, mismatch(worst)),
    }
}

fn mismatch(Comparison { row, channel, given, expected, tolerance, .. }: Comparison) -> String {
    let RowIndex { batch, head, query: row, .. } = row;
    let at = format!("batch {batch}, head {head}, row {row}");
    match channel {
        None => format!("{at} has {given}, not {expected}"),
        Some(column) => {
            format!("{at}, column {column} has {:?}, not {:?} ± {tolerance:.1e}", given as f32, expected as f32)
        }
    }
}

pub(super) fn verdict(outcomes: &[Outcome]) -> String {
    match saved::replaced(outcomes).join(", ").as_str() {
        "" => "passed: each stage matches the f64 reference on its own inputs".into(),
        tensors => format!("FAILED: for {tensors}, the reference's result was passed on in place of the device's"),
    }
}

pub(super) fn json(Outcome { stage, verdict, .. }: &Outcome, reading: &Reading) -> Value {
    let (status, tally, error) = match verdict {
        Verdict::Compared(tally) => (if verdict.is_wrong() { "wrong" } else { "right" }, *tally, None),
        Verdict::Failed(error) => ("failed", Default::default(), Some(error.to_string())),
        Verdict::NoKeys => ("skipped", Default::default(), None),
    };
    let worst = tally.worst.map(|worst| {
        json!({
            "batch": worst.row.batch,
            "head": worst.row.head,
            "row": worst.row.query,
            "column": worst.channel,
            "given": number(worst.given),
            "expected": number(worst.expected),
            "tolerance": number(worst.tolerance),
        })
    });
    json!({
        "name": stage.to_string(),
        "tensor": stage.tensor(),
        "shape": saved::shape(*stage, reading),
        "status": status,
        "error": error,
        "compared": tally.compared,
        "failed": tally.failed,
        "worst": worst,
    })
}
