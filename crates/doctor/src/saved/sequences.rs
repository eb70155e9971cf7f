//! Calls that are no dense batch: varlen, pages, left padding and FP8 scales. Each sequence is judged as a call of its own.

use std::ops::{ControlFlow, Range};

use heedful_core::{Attention, Extra, Progress, Sequence, Tensor as _, View};
use itertools::Itertools;

use super::build::Quantity;
use super::search::Search;
use super::{Depth, Saved, diagnose_dense, is_within_8_bits};
use crate::report::Status;
use crate::words::{count, span};
use crate::{AttentionCall, Finding, Kind, Memory, Output, Report, Tensor, Verdict};

/// Where each sequence lies in the tensors of a saved call.
#[derive(Clone, Debug)]
pub struct Sequences(Vec<Place>);

const SCALES: [Extra; 3] = [Extra::QScale, Extra::KScale, Extra::VScale];

#[derive(Clone, Debug)]
struct Place {
    sequence: Sequence,
    /// Its row of the page table.
    pages: Option<Vec<i32>>,
    slopes: Option<Vec<f32>>,
    /// What its q, k and v are multiplied by, for each KV head.
    scales: [Option<Vec<f32>>; 3],
}

impl Sequences {
    /// `None` if the call is a dense batch, whose sequences differ only in how many keys they use.
    pub fn of(attention: &Attention<View<'_>>) -> Option<Self> {
        let (problem, extras) = (attention.problem(), attention.extras());
        let slopes = extras.get(Extra::AlibiSlopes);
        let tables = [Extra::CuSeqlensQ, Extra::CuSeqlensK, Extra::PageTable, Extra::LeftPadding];
        let is_dense = !tables.into_iter().chain(SCALES).any(|table| problem.has(table))
            && slopes.is_none_or(|slopes| slopes.layout().shape()[2] == 1);
        let place = |index| Place {
            sequence: attention.sequence(index),
            pages: extras
                .get(Extra::PageTable)
                .map(|table| (0..table.layout().shape()[3]).map(|column| table.integer(index, column)).collect()),
            slopes: slopes.map(|all| (0..problem.heads()).map(|head| all.broadcast([0, 0, index, head])).collect()),
            scales: SCALES.map(|scale| {
                let all = extras.get(scale)?;
                Some((0..problem.kv_heads()).map(|head| all.broadcast([0, 0, index, head])).collect())
            }),
        };
        (!is_dense).then(|| Self((0..problem.sequences()).map(place).collect()))
    }
}

/// Judges every sequence, and explains the largest that is wrong.
pub(super) fn diagnose(saved: &Saved, Sequences(all): &Sequences, progress: Progress<'_>) -> Report {
    let places = all.iter().filter(|place| !place.sequence.rows.is_empty()).collect_vec();
    let Some(largest) = places.iter().copied().max_by_key(|place| place.cost()) else {
        return Report { notes: vec!["No sequence has a query.".into()], ..heading(saved, all) };
    };
    // The one that is explained is computed again.
    let (total, mut done) = (largest.cost() + places.iter().map(|place| place.cost()).sum::<usize>(), 0);
    let mut judge = |place: &Place, depth| {
        let watcher = move |share: f64| match progress.report(done + (share * place.cost() as f64) as usize, total) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        };
        done += place.cost();
        diagnose_dense(&place.alone(saved), depth, Progress::new(&watcher))
    };
    let judged = places.iter().map(|&place| (place, judge(place, Depth::Judge))).collect_vec();
    let wrong = judged.iter().filter(|(_, report)| report.verdict() == Verdict::Faulty).map(|(place, _)| *place);
    let chosen = wrong.clone().max_by_key(|place| place.cost()).unwrap_or(largest);
    let Report { subject, setting, .. } = heading(saved, all);
    let mut report = Report { subject, setting, ..judge(chosen, Depth::Explain) };

    for (index, check) in report.checks.iter_mut().enumerate().filter(|(_, check)| check.status == Status::Passed) {
        let mut statuses = judged.iter().filter_map(|(_, other)| Some(&other.checks.get(index)?.status));
        if let Some(untested) = statuses.find(|status| matches!(status, Status::NotTestable(_))) {
            (check.status, report.clean_verdict) = (untested.clone(), Verdict::Inconclusive);
        }
    }
    if !report.findings.is_empty()
        && let Some(mut misread) = misread(saved, all, chosen)
    {
        // A model may fit too, as that of padding does where the unused slots hold zeros.
        let others = report.findings.iter().map(|finding| finding.kind);
        misread.also_fits = others.filter(|&kind| ![misread.kind, Kind::Unexplained].contains(&kind)).collect();
        misread.picture = report.findings[0].picture.take();
        let failed = report.checks.iter_mut().filter(|check| matches!(check.status, Status::Failed(_)));
        failed.for_each(|check| check.status = Status::Failed(vec![misread.kind]));
        report.findings = vec![misread];
    }
    let Sequence { index, rows, slots, .. } = &chosen.sequence;
    let wrong = wrong.map(|place| place.sequence.index).chain([*index]).sorted().dedup().collect_vec();
    for finding in &mut report.findings {
        let (queries, keys) = (count(rows.len(), "query"), count(slots.len(), "key"));
        finding.evidence = format!(
            "The result is wrong in {}. This is of sequence {index}, with {queries} and {keys}. {}",
            span("sequence", &wrong, all.len()),
            finding.evidence
        );
    }
    report
}

fn heading(saved: &Saved, all: &[Place]) -> Report {
    let longest = |length: fn(&Sequence) -> usize| all.iter().map(|it| length(&it.sequence)).max().unwrap_or(0);
    let shape = saved.call.shape().lengths(longest(|it| it.rows.len()), longest(|it| it.slots.len()));
    let is_paged = all.iter().any(|place| place.pages.is_some());
    let pages = if is_paged { format!(", pages of {}", saved.call.k.shape()[1]) } else { String::new() };
    let sizes = shape.stacked([1, shape.heads, shape.kv_heads]);
    let setting = format!("{}, {} of up to {sizes}{pages}", saved.call.dtype, count(all.len(), "sequence"));
    Report::new(saved.name.clone(), setting)
}

/// The other keys that give `place` its output, if any do.
fn misread(saved: &Saved, all: &[Place], place: &Place) -> Option<Finding> {
    let (Sequence { index, rows, slots, .. }, [_, room, ..]) = (&place.sequence, saved.call.k.shape());
    let in_slots = |slots| Place { sequence: Sequence { slots, ..place.sequence.clone() }, ..place.clone() };
    let mut rivals = Vec::new();
    let is_packed = place.pages.is_none() && saved.call.k.shape()[0] == 1 && all.len() > 1;
    if is_packed {
        let as_long = |start: usize| start..start + slots.len();
        let readings = [
            (0..room, "attends to the keys of all sequences"),
            (0..slots.end, "attends to the keys of earlier sequences too"),
            (as_long(0), "reads each sequence's keys from the start of K and V"),
            (as_long(rows.start), "finds the keys by the queries' offsets"),
        ];
        let within = readings.into_iter().filter(|(slots, _)| slots.end <= room);
        rivals.extend(within.map(|(slots, what)| (Kind::VarlenMisread, what, in_slots(slots))));
    } else {
        rivals.push((Kind::CacheMisread, "ignores the left padding", in_slots(0..slots.end)));
    }
    if let Some(table) = &place.pages {
        let from = |first: usize| Some((first..first + table.len()).map(|page| page as i32).collect());
        let readings = [
            (from(index * table.len()), "ignores the page table, and takes the pool for a dense cache"),
            (from(0), "ignores the page table, and reads the pool from its start"),
            (usize::try_from(table[0]).ok().and_then(from), "takes a sequence's pages to follow its first"),
            (all[0].pages.clone(), "reads the first sequence's row of the page table"),
        ];
        let readings = readings.into_iter().filter(|(pages, _)| pages.is_some() && *pages != place.pages);
        rivals.extend(readings.map(|(pages, what)| (Kind::PageTableWrong, what, Place { pages, ..place.clone() })));
        let whole_pages = in_slots(slots.start..slots.end.next_multiple_of(room));
        rivals.push((Kind::TailKeysUnmasked, "attends to all of the last page", whole_pages));
    }
    let [q, k, v] = place.scales.clone();
    let of_first_head = |scales: &Option<Vec<f32>>| scales.as_ref().map(|all| vec![all[0]; all.len()]);
    let scalings = [
        ([None, None, None], "ignores the FP8 scales"),
        ([None, k.clone(), v.clone()], "ignores q's scale"),
        ([q.clone(), None, v.clone()], "ignores k's scale"),
        ([q.clone(), k.clone(), None], "ignores v's scale"),
        ([q, v, k], "exchanges the scales of k and v"),
        (all[0].scales.clone(), "takes the first sequence's scales for all"),
        (place.scales.each_ref().map(of_first_head), "takes the first KV head's scales for all"),
        (all[0].scales.each_ref().map(of_first_head), "reads each scale as one number"),
    ];
    rivals.extend(scalings.map(|(scales, what)| (Kind::ScalesMisapplied, what, Place { scales, ..place.clone() })));
    let reproduces = |rival: &Place| {
        let is_other = (&rival.sequence.slots, &rival.pages, &rival.scales) != (slots, &place.pages, &place.scales);
        is_other && is_right(&rival.alone(saved))
    };
    let (kind, what, _) = rivals.into_iter().find(|(.., rival)| reproduces(rival))?;
    let evidence = format!("A kernel that {what} reproduces the output.");
    (!is_right(&place.alone(saved))).then(|| Finding::new(kind, evidence))
}

fn is_right(saved: &Saved) -> bool {
    Search::new(saved, Quantity::Out, Progress::NONE)
        .is_some_and(|search| search.due.looks_like_rounding() || is_within_8_bits(&search.due))
}

impl Place {
    fn cost(&self) -> usize {
        self.sequence.rows.len() * (self.sequence.slots.len() + 1)
    }

    /// This sequence as a batch of one.
    fn alone(&self, saved: &Saved) -> Saved {
        let (Sequence { batch, rows, slots, .. }, whole) = (&self.sequence, &saved.call);
        let of_scores = |tensor: &Tensor, slots: &Range<usize>| {
            let (sizes, kept) = (tensor.shape(), [&(*batch..batch + 1), &(0..tensor.shape()[1]), rows, slots]);
            tensor.cropped(std::array::from_fn(|axis| if sizes[axis] == 1 { 0..1 } else { kept[axis].clone() }))
        };
        let scores = |tensor: &Option<Tensor>| tensor.as_ref().map(|tensor| of_scores(tensor, slots));
        let queries = |tensor: &Tensor| {
            tensor.cropped([*batch..batch + 1, rows.clone(), 0..tensor.shape()[2], 0..tensor.shape()[3]])
        };
        let mut inputs = [queries(&whole.q), self.keys(&whole.k), self.keys(&whole.v)];
        for (input, scales) in
            inputs.iter_mut().zip(&self.scales).filter_map(|(it, scales)| Some((it, scales.as_ref()?)))
        {
            let group = input.shape()[2] / scales.len().max(1);
            input.update(|at, value| value * scales[at[2] / group]);
        }
        let call = AttentionCall {
            alibi: self.slopes.clone(),
            sinks: whole.sinks.clone(),
            mask: scores(&whole.mask),
            bias: scores(&whole.bias),
            wants_lse: whole.wants_lse,
            dout: whole.dout.as_ref().map(queries),
            memory: Memory::default(),
            ..AttentionCall::new(whole.dtype, inputs, whole.options)
        };
        let gradients = saved.output.as_ref().and_then(|output| output.gradients.as_ref());
        let output = saved.output.as_ref().map(|output| Output {
            out: queries(&output.out),
            lse: output.lse.as_ref().map(|lse| of_scores(lse, &(0..1))),
            gradients: gradients.map(|[dq, dk, dv]| [queries(dq), self.keys(dk), self.keys(dv)]),
        });
        let shared = gradients.and(self.pages.as_ref()).map(|_| "sequences may share the pages of a cache".into());
        Saved {
            scores: scores(&saved.scores),
            weights: scores(&saved.weights),
            has_8_bit_weights: saved.has_8_bit_weights,
            unjudged_gradients: saved.unjudged_gradients.clone().or(shared),
            ..Saved::new(saved.name.clone(), call, output)
        }
    }

    /// Its rows of K or V. A page that is not in the pool, as an unseen one need not be, reads as zeros.
    fn keys(&self, tensor: &Tensor) -> Tensor {
        let (Sequence { kv_batch, slots, .. }, [pool, size, heads, channels]) = (&self.sequence, tensor.shape());
        let locate = |slot: usize| match &self.pages {
            Some(pages) => Some([usize::try_from(pages[slot / size]).ok().filter(|&page| page < pool)?, slot % size]),
            None => Some([*kv_batch, slot]),
        };
        let places = slots.clone().map(locate).collect_vec();
        Tensor::from_fn([1, slots.len(), heads, channels], |[_, key, head, channel]| {
            places[key].map_or(0.0, |[first, second]| tensor[[first, second, head, channel]])
        })
    }
}
