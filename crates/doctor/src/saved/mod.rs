//! Why one saved result is wrong.
//!
//! With no kernel to probe, the doctor computes what a kernel with each fault would have given, on a sample of the
//! rows, and names the faults that reproduce the result. `model` is such a kernel, `candidates` lists the faults to
//! try, and `search` fits them, after a `screen` has refuted most. A `pass` holds the reference, and then the winner, to
//! every row. `placement` finds results that are right but for where they are, and `sequences` takes varlen and pages
//! apart.

mod build;
mod candidates;
mod comparison;
mod contents;
mod distance;
mod fault;
mod gradients;
mod memo;
mod misplaced;
mod model;
mod operands;
mod pass;
mod placement;
mod plainness;
mod real;
mod scoring;
mod screen;
mod search;
mod sequences;
mod slack;
mod softmax;
mod swizzle;
mod ties;

use heedful_core::Progress;

use self::build::Quantity;
pub(crate) use self::candidates::wrong_scales;
use self::comparison::Comparison;
pub use self::contents::{Product, Saved};
pub(crate) use self::gradients::rounding as rounding_of_gradients;
use self::search::Search;
pub use self::sequences::Sequences;
use crate::crop::Crop;
use crate::expected::{Expected, FP8_ERROR};
use crate::report::{CheckResult, Picture, Status};
use crate::{AttentionCall, Finding, Kind, Output, Report, Reproducer, Verdict};

/// Compares each quantity that `saved` has with the reference, and explains the first that departs.
pub fn diagnose(saved: &Saved, progress: Progress<'_>) -> Report {
    match &saved.sequences {
        Some(sequences) => sequences::diagnose(saved, sequences, progress),
        None => diagnose_dense(saved, Depth::Explain, progress),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Depth {
    /// Only whether it is wrong.
    Judge,
    Explain,
}

fn diagnose_dense(saved: &Saved, depth: Depth, progress: Progress<'_>) -> Report {
    let shape = saved.call.shape();
    let sizes = match saved.product {
        Some(_) => {
            format!("a product of {} × {} by {} × {}", shape.q_len, shape.kv_len, shape.kv_len, shape.v_head_dim)
        }
        None => saved.call.to_string(),
    };
    let mut report = Report::new(saved.name.clone(), format!("{}, {sizes}", saved.call.dtype));
    let quantities = [
        (Quantity::Scores, saved.scores.is_some() && saved.product.is_none()),
        (Quantity::Weights, saved.weights.is_some() && saved.product.is_none()),
        (Quantity::Out, saved.output.is_some()),
        (Quantity::Lse, saved.output.as_ref().is_some_and(|output| output.lse.is_some()) && saved.product.is_none()),
    ];
    let mut worst = None;
    for (quantity, is_saved) in quantities {
        // The output is judged by the saved weights, so a fault of its own still shows.
        let is_hidden = !(report.findings.is_empty() || quantity == Quantity::Out && saved.weights.is_some());
        let status = match (is_saved && !is_hidden).then(|| Search::new(saved, quantity, progress)).flatten() {
            None if !is_saved => Status::NotTestable("it was not saved".into()),
            None if is_hidden => Status::NotTestable("an earlier stage is wrong".into()),
            None => Status::NotTestable("it has no elements".into()),
            Some(search) => {
                if report.findings.is_empty() && quantity != Quantity::Lse {
                    worst = Some((search.due.worst().place, search.due.worst().queries[0]));
                }
                explain(saved, search, depth, &mut report)
            }
        };
        report.checks.push(CheckResult { name: quantity.name(), status });
    }

    let has_judged_gradients = gradients::check(saved, &mut report);
    // With a fault to mend, that the kernel has no softmax yet is only its state.
    if report.findings.iter().any(|finding| finding.kind != Kind::NoSoftmax) {
        report.notes.extend(
            report.findings.extract_if(.., |finding| finding.kind == Kind::NoSoftmax).map(|finding| finding.evidence),
        );
    }

    let plainness = plainness::of(saved);
    let is_judged =
        |(check, (_, is_saved)): (&CheckResult, (Quantity, bool))| !is_saved || check.status == Status::Passed;
    let is_sure =
        quantities.iter().any(|(_, is_saved)| *is_saved) && report.checks.iter().zip(quantities).all(is_judged);
    let is_sure = is_sure && has_judged_gradients;
    report.clean_verdict = if is_sure && plainness.is_empty() { Verdict::Correct } else { Verdict::Inconclusive };
    report
        .notes
        .extend(plainness.into_iter().map(|what| format!("The input is too plain to show every fault: {what}.")));
    if let Some(recorded) = &saved.recorded {
        recall(saved, recorded, &mut report);
    }
    let picture = saved.output.as_ref().filter(|_| saved.product.is_none() && depth == Depth::Explain);
    let picture = picture
        .zip(worst)
        .and_then(|(output, worst)| Picture::around(&saved.call, &output.out, saved.weights.as_ref(), worst));
    match report.findings.first_mut() {
        Some(finding) => finding.picture = picture,
        None => report.picture = picture,
    }
    report
}

/// The faults whose models reproduce a wrong output, if any do.
pub(crate) fn fit_models(saved: &Saved) -> Vec<Finding> {
    let Some(mut search) = Search::new(saved, Quantity::Out, Progress::NONE) else { return Vec::new() };
    match search.fit().map(|fit| (fit.theory.build.departure(Quantity::Out), fit.findings)) {
        Some((Some(what), findings)) => [no_softmax(what)].into_iter().chain(findings).collect(),
        Some((None, findings)) if findings.iter().all(|finding| finding.kind != Kind::MaskUnasked) => findings,
        Some(_) => vec![Finding::new(Kind::MaskUnasked, "The output is what a causal mask gives.".into())],
        None => placement::explain(&search.due).into_iter().collect(),
    }
}

/// Whether a result of FP8 attention is off, but only by what the rounding of its weights explains.
fn is_within_8_bits(due: &Comparison<'_>) -> bool {
    let Some(output) = due.saved.output.as_ref().filter(|_| due.saved.has_8_bit_weights && !due.looks_like_rounding())
    else {
        return false;
    };
    let shares = Expected::in_8_bits(&due.saved.call).shares(output);
    match due.quantity {
        // Many weights' errors mostly cancel, so the whole is held to what one of them may be off by.
        Quantity::Out => shares.out <= 1.0 && due.is_under(FP8_ERROR),
        Quantity::Lse => shares.lse <= 1.0,
        Quantity::Scores | Quantity::Weights => false,
    }
}

fn no_softmax(what: &str) -> Finding {
    Finding::new(Kind::NoSoftmax, format!("The kernel is half built: {what}."))
}

fn explain(saved: &Saved, mut search: Search<'_>, depth: Depth, report: &mut Report) -> Status {
    if search.due.is_wrong_only_by_spread_nan() {
        return Status::NotTestable("K or V holds NaN or infinity, which honest kernels spread past a mask".into());
    }
    if is_within_8_bits(&search.due) {
        report
            .notes
            .push(format!("The error in {} is no more than weights in e4m3 explain.", search.due.quantity.name()));
        return Status::Passed;
    }
    if depth == Depth::Judge && !search.due.looks_like_rounding() {
        report.findings.push(Finding::new(Kind::Unexplained, String::new()));
        return Status::Failed(vec![Kind::Unexplained]);
    }
    let fit = if depth == Depth::Explain { search.fit() } else { None };
    let (due, mut findings) = (&search.due, Vec::new());
    if let Some(fit) = fit {
        findings = fit.findings;
        if let Some(what) = fit.theory.build.departure(due.quantity) {
            match findings.is_empty() && saved.product.is_none() {
                true => findings.push(no_softmax(what)),
                false => report.notes.push(format!("The kernel is half built: {what}.")),
            }
        }
    } else if due.looks_like_rounding() {
        if !due.is_within(due.strict_unit()) {
            report.notes.push(format!(
                "The error in {} is more than {} explains, and no more than weights of 16 bits do.",
                due.quantity.name(),
                saved.call.dtype
            ));
        }
    } else {
        let placed =
            (due.quantity == Quantity::Out && saved.weights.is_none()).then(|| placement::explain(due)).flatten();
        findings.push(placed.unwrap_or_else(|| unexplained(due)));
    }
    if findings.is_empty() {
        return Status::Passed;
    }
    let has_intermediates =
        saved.output.is_some() && saved.product.is_none() && (saved.scores.is_some() || saved.weights.is_some());
    if has_intermediates && report.findings.is_empty() {
        findings[0].evidence.insert_str(0, &format!("The first stage to depart is {}. ", due.quantity.name()));
    }
    for finding in &mut findings {
        finding.reproducer = one_head(saved, finding.kind, due.worst().place);
    }
    let status = Status::Failed(findings.iter().map(|finding| finding.kind).collect());
    report.findings.extend(findings);
    status
}

fn unexplained(due: &Comparison<'_>) -> Finding {
    let kind = if due.quantity == Quantity::Lse { Kind::LseWrong } else { Kind::Unexplained };
    Finding::new(kind, format!("{}.{}", due.describe(), due.likeness().unwrap_or_default()))
}

/// With no kernel to ask again, all that can go is the other heads, and those only if the fault has no need of them.
fn one_head(saved: &Saved, kind: Kind, (batch, head): (usize, usize)) -> Option<Reproducer> {
    let (shape, output) = (saved.call.shape(), saved.output.as_ref()?);
    let spans_heads = matches!(
        kind,
        Kind::GqaHeadMap | Kind::BatchMisread | Kind::StridesIgnored | Kind::AxisOrder | Kind::OutputPermuted
    );
    if spans_heads
        || shape.batch * shape.heads == 1
        || saved.scores.is_some()
        || saved.weights.is_some()
        || saved.product.is_some()
    {
        return None;
    }
    let [batch, heads, kv_heads] = [batch, head, head / shape.group_size()].map(|index| index..index + 1);
    let out = output.out.cropped([batch.clone(), 0..shape.q_len, heads.clone(), 0..shape.v_head_dim]);
    let lse = output.lse.as_ref().map(|lse| lse.cropped([batch.clone(), heads.clone(), 0..shape.q_len, 0..1]));
    let call = AttentionCall { dout: None, ..Crop { batch, heads, kv_heads, ..Crop::whole(shape) }.of(&saved.call) };
    Some(Reproducer { call, output: Some(Output { out, lse, gradients: None }) })
}

/// A reproducer is too small to tell faults apart, and some do not show in its tensors at all. It was built to show one,
/// so while it fails the examination's word stands, and once it passes that one is gone.
fn recall(saved: &Saved, recorded: &Finding, report: &mut Report) {
    // Only a contract says what the LSE of an empty row may be, and a file has none.
    let breaks_contract = |output: &Output| {
        recorded.kind == Kind::LseWrong
            && Expected::of_probe(&saved.call, None).marking_empty_rows(true).shares(output).lse > 1.0
    };
    let is_wrong = !report.findings.is_empty() || saved.output.as_ref().is_none_or(breaks_contract);
    let is_unseen = matches!(recorded.kind, Kind::WritesOutOfBounds | Kind::StaleState | Kind::AxisOrder);
    report.notes.clear();
    if is_wrong || is_unseen && !saved.is_fresh {
        let evidence = format!("This reproducer fails. The examination that saved it found: {}", recorded.evidence);
        report.findings = vec![Finding { evidence, ..recorded.clone() }];
    } else if matches!(recorded.kind, Kind::Race | Kind::StaleState) {
        report.notes.push(format!("This call is right, but one call cannot rule out {}.", recorded.kind));
        report.clean_verdict = Verdict::Inconclusive;
    } else {
        report
            .notes
            .push(format!("This reproducer of {} passes. Examine the kernel again for other faults.", recorded.kind));
        report.clean_verdict = Verdict::Correct;
    }
}
