//! From the keys that get weight to the way in which a mask has gone wrong.

use heedful_core::Anchor;
use itertools::{Itertools, iproduct};
use num_integer::gcd;

use super::explanation;
use crate::band::{edges, opposite};
use crate::exam::{Exam, Seen};
use crate::words::{number, slack, span};
use crate::{AttentionCall, Feature, Kind, Tensor};

/// One way to read a call's masks.
#[derive(Clone, Copy, PartialEq)]
struct Reading {
    anchor: Anchor,
    /// Keys more than due on the left and on the right.
    slack: [i64; 2],
    is_inverted: bool,
}

/// One head's weights, beside the keys that are visible under some reading.
struct Support<'a> {
    weights: &'a Tensor,
    place: (usize, usize),
    visible: Vec<Vec<usize>>,
}

impl<'a> Support<'a> {
    fn new(call: &AttentionCall, weights: &'a Tensor, place: (usize, usize), reading: Reading) -> Self {
        let mut call = call.clone().with(|call| call.options.anchor = reading.anchor);
        if let Some(mask) = call.mask.as_mut().filter(|_| reading.is_inverted) {
            mask.update(|_, visible| 1.0 - visible);
        }
        let bias = call.score_bias(place, &(0..call.shape().q_len).collect_vec(), reading.slack);
        let visible = (0..bias.rows()).map(|query| bias.row(query).iter().positions(|bias| bias.is_finite()).collect());
        Self { weights, place, visible: visible.collect() }
    }

    fn row(&self, query: usize) -> &[f32] {
        self.weights.row([self.place.0, self.place.1, query])
    }

    fn is_nan(&self, query: usize) -> bool {
        self.row(query).iter().any(|weight| !weight.is_finite())
    }

    fn weighted(&self, query: usize) -> Vec<usize> {
        self.row(query).iter().positions(|&weight| weight > 1e-6).collect()
    }

    fn queries(&self, test: impl Fn(usize) -> bool) -> Vec<usize> {
        (0..self.visible.len()).filter(|&query| test(query)).collect()
    }

    /// The queries that should see some key, give numbers, and weigh other keys than they should.
    fn departures(&self) -> Vec<usize> {
        self.queries(|query| {
            !self.visible[query].is_empty() && !self.is_nan(query) && self.weighted(query) != self.visible[query]
        })
    }

    fn is_inverted(&self, query: usize) -> bool {
        (0..self.row(query).len())
            .filter(|key| self.visible[query].binary_search(key).is_err())
            .eq(self.weighted(query))
    }

    /// Whether it weighs just the keys that some query should.
    fn is_borrowed(&self, query: usize) -> bool {
        self.visible.contains(&self.weighted(query))
    }

    fn weighs_all_keys(&self) -> bool {
        self.queries(|query| self.weighted(query).len() < self.row(query).len()).is_empty()
    }

    fn contrast(&self, query: usize) -> String {
        let said = |keys: &[usize]| span("key", keys, self.row(query).len());
        format!(
            "query {query} sees {}, where {} would be right",
            said(&self.weighted(query)),
            said(&self.visible[query])
        )
    }
}

/// Reports what is wrong with the masks of `seen`, whose scores are all equal. False if the weights are not to be had.
pub(super) fn report(exam: &mut Exam<'_>, seen: &Seen) -> bool {
    let Some(weights) = exam.read_weights(&seen.call, 0) else { return false };
    let errors = seen.expected.error_map(&seen.output.out);
    let worst = errors.elements().max_by(|a, b| a.1.total_cmp(&b.1)).map_or([0; 4], |(at, _)| at);
    let call = &seen.call;
    let under = |reading| Support::new(call, &weights, (worst[0], worst[2]), reading);
    let due = Reading { anchor: exam.known.anchor.unwrap_or(call.options.anchor), slack: [0, 0], is_inverted: false };
    let strict = under(due);

    // A mask that is lost looks like the other anchor wherever that hides nothing.
    let hides_nothing =
        |support: &Support<'_>| support.visible.iter().all(|keys| keys.len() == call.kv_length(worst[0]));
    let fits = |reading: &Reading| {
        let support = under(*reading);
        let has_rows =
            !support.queries(|query| !support.visible[query].is_empty() && !support.is_nan(query)).is_empty();
        support.departures().is_empty() && (*reading == due || has_rows && !hides_nothing(&support))
    };
    let reading = readings(call, due).find(fits);
    let support = under(reading.unwrap_or(due));
    let mut is_named = match reading {
        Some(reading) => report_convention(exam, seen, &strict, [due, reading]),
        None => report_departures(exam, seen, &strict),
    };

    let spoilt = support.queries(|query| support.is_nan(query) && !support.visible[query].is_empty());
    if !spoilt.is_empty() {
        let hidden_first = spoilt.iter().map(|&query| support.visible[query][0]).min().unwrap_or(0);
        let cause = if hidden_first > 0 {
            format!(" For each, at least the first {hidden_first} keys are hidden.")
        } else {
            String::new()
        };
        let evidence = format!(
            "For {call}, the output is NaN though keys are visible, at {}.{cause}",
            span("query", &spoilt, call.shape().q_len)
        );
        let also_fits = if explanation::may_be_split(call) { vec![Kind::SplitMergeWrong] } else { vec![] };
        exam.find(Kind::MaskedTileNan, &also_fits, evidence, seen);
        is_named = true;
    }
    if reading.is_some() {
        is_named |=
            report_empty_rows(exam, seen, &support, &under(Reading { slack: [0, 0], ..reading.unwrap_or(due) }));
    }
    if !is_named {
        explanation::explain(exam, seen);
    }
    true
}

/// The nearest first.
fn readings(call: &AttentionCall, due: Reading) -> impl Iterator<Item = Reading> {
    let [left, right] = edges(call.options);
    let slack = |has_edge: bool| if has_edge { vec![0, -1, 1] } else { vec![0] };
    let inversions = if call.mask.is_some() { vec![false, true] } else { vec![false] };
    iproduct!(inversions, [due.anchor, opposite(due.anchor)], slack(left), slack(right))
        .map(|(is_inverted, anchor, left, right)| Reading { anchor, slack: [left, right], is_inverted })
}

fn report_convention(exam: &mut Exam<'_>, seen: &Seen, strict: &Support<'_>, [due, reading]: [Reading; 2]) -> bool {
    let example = strict.departures().last().map(|&query| format!(": {}", strict.contrast(query))).unwrap_or_default();
    let evidence = |what: &str| format!("For {}, {what}{example}.", seen.call);
    if reading.anchor != due.anchor && reading.anchor != seen.call.options.anchor {
        let kind = if reading.anchor == Anchor::TopLeft { Kind::CausalTopLeft } else { Kind::CausalBottomRight };
        exam.find(kind, &[], evidence(&format!("the mask's diagonal is anchored {}", reading.anchor)), seen);
        exam.known.anchor = Some(reading.anchor);
    }
    if reading.slack != [0, 0] {
        // In a row or two, a key that is lost may as well be all that a tile or a split had.
        let may_be_a_tile = reading.slack.contains(&-1) && strict.departures().len() <= 2;
        let also_fits = if may_be_a_tile { vec![Kind::TileRangeShort] } else { vec![] };
        exam.find(
            Kind::WindowOffByOne,
            &also_fits,
            evidence(&format!("each query sees {}", slack(reading.slack))),
            seen,
        );
        let is_of_causal = seen.call.options.window == (None, None);
        exam.known.unusable.insert(if is_of_causal { Feature::Causal } else { Feature::Window }, Kind::WindowOffByOne);
    }
    if reading.is_inverted {
        let meaning = if exam.patient.true_hides { "attend" } else { "hide" };
        exam.find(
            Kind::MaskPolarity,
            &[],
            format!("For {}, true in the mask is taken to mean \"{meaning}\".", seen.call),
            seen,
        );
        exam.known.inverts_masks = !exam.known.inverts_masks;
    }
    reading != due
}

/// For weights that no convention accounts for.
fn report_departures(exam: &mut Exam<'_>, seen: &Seen, support: &Support<'_>) -> bool {
    let (call, departures) = (&seen.call, support.departures());
    let exceeds = |first: &[usize], second: &[usize]| first.iter().any(|key| second.binary_search(key).is_err());
    let has_extra = departures.iter().any(|&query| exceeds(&support.weighted(query), &support.visible[query]));
    let has_missing = departures.iter().any(|&query| exceeds(&support.visible[query], &support.weighted(query)));
    let Some(&example) = departures.iter().find(|&&query| !support.weighted(query).is_empty()).or(departures.first())
    else {
        return false;
    };
    let (queries, contrast) = (span("query", &departures, call.shape().q_len), support.contrast(example));
    let is_dense = call.mask.is_some() || call.bias.is_some();

    let edges = departures.iter().flat_map(|&query| {
        let (weighted, visible) = (support.weighted(query), &support.visible[query]);
        let end = weighted.last().filter(|&last| Some(last) != visible.last()).map(|last| last + 1);
        end.into_iter().chain(weighted.first().filter(|&first| Some(first) != visible.first()).copied())
    });
    let edges = edges.unique().collect_vec();
    // A loop's bound moves by whole tiles, and a diagonal from key to key.
    let is_diagonal = edges.len() > 2 + departures.len() / 2 || edges.iter().filter(|&edge| edge % 4 != 0).count() > 4;
    let length = call.kv_length(support.place.0);
    let extra = |query: usize| {
        support.weighted(query).into_iter().filter(move |key| support.visible[query].binary_search(key).is_err())
    };
    let is_by_one = departures.iter().all(|&query| {
        let extra = extra(query).count();
        extra <= 1 && support.visible[query].len() + extra <= support.weighted(query).len() + 1
    });

    let (kind, also_fits, what) = match (has_extra, has_missing) {
        _ if !is_dense && takes_no_limit_for_a_number(exam, call, support) => {
            (Kind::MaskMisread, vec![Kind::TileRangeShort], "a window's side of −1 counts as a distance".into())
        }
        _ if !is_dense && departures.len() > 1 && departures.iter().all(|&query| support.is_inverted(query)) => {
            exam.known.unusable.extend([Feature::Causal, Feature::Window].map(|mask| (mask, Kind::MaskPolarity)));
            (Kind::MaskPolarity, vec![], "the mask shows just the keys that it should hide".into())
        }
        (true, false) if departures.iter().all(|&query| extra(query).all(|key| key >= length)) => {
            (Kind::TailKeysUnmasked, vec![Kind::MaskDropped], format!("slots beyond the {length} keys get weight"))
        }
        _ if !is_dense && (has_extra && has_missing || is_diagonal) => {
            let effects = [(has_missing, Kind::TileRangeShort), (has_extra, Kind::MaskDropped)];
            let kinds = [(is_by_one, Kind::WindowOffByOne)].into_iter().chain(effects).filter(|it| it.0);
            (Kind::MaskMisread, kinds.map(|it| it.1).collect(), "the mask's edge runs along another diagonal".into())
        }
        (true, false) => {
            let (low, high) = support.row(example).iter().copied().minmax().into_option().unwrap_or_default();
            match f64::from(high / low).ln() {
                gap if call.mask.is_some() && gap.is_finite() && gap > 0.05 && gap < 1.5 => (
                    Kind::MaskDropped,
                    vec![Kind::MaskPolarity],
                    format!("the mask is added as 0 and {}, and hides nothing", number(gap)),
                ),
                gap if gap.is_finite() && gap >= 1.5 && low > 1e-6 => (
                    Kind::MaskFiniteSentinel,
                    vec![Kind::MaskDropped],
                    format!("hidden keys score only {} less", number(gap)),
                ),
                _ if departures.iter().all(|&query| support.is_borrowed(query)) && !support.weighs_all_keys() => (
                    Kind::MaskDropped,
                    vec![Kind::MaskMisread],
                    format!("hidden keys get weight from {queries}, each of which has another query's mask"),
                ),
                _ => {
                    let also_fits = [
                        (is_by_one && !is_dense, Kind::WindowOffByOne),
                        (!support.weighs_all_keys(), Kind::MaskMisread),
                    ];
                    let also_fits = also_fits.into_iter().filter_map(|(is_so, kind)| is_so.then_some(kind)).collect();
                    (Kind::MaskDropped, also_fits, format!("hidden keys get weight from {queries}"))
                }
            }
        }
        (false, true) => match edges.into_iter().fold(0, gcd) {
            0 if departures.iter().all(|&query| support.weighted(query).is_empty()) => {
                (Kind::TileRangeShort, vec![Kind::OutputUnwritten], format!("no key gets weight from {queries}"))
            }
            tile if tile % 8 == 0 && tile > 0 => {
                (Kind::TileRangeShort, vec![], format!("the keys of {queries} are cut at multiples of {tile}"))
            }
            _ if is_dense => {
                (Kind::TileRangeShort, vec![Kind::MaskMisread], format!("visible keys get no weight from {queries}"))
            }
            _ => {
                let also_fits = vec![Kind::WindowOffByOne, Kind::MaskMisread];
                (Kind::TileRangeShort, also_fits, format!("visible keys get no weight from {queries}"))
            }
        },
        _ => (
            Kind::MaskMisread,
            vec![Kind::StridesIgnored, Kind::MaskDropped],
            format!("other keys than the mask shows get weight from {queries}"),
        ),
    };
    exam.find(kind, &also_fits, format!("For {call}, {what}: {contrast}."), seen);
    true
}

/// Whether the keys that get weight are those of a side of −1, and a side that is long enough mends them.
fn takes_no_limit_for_a_number(exam: &mut Exam<'_>, call: &AttentionCall, support: &Support<'_>) -> bool {
    let (left, right) = call.options.window;
    let (sides, shape) = ([left, if call.options.causal { Some(0) } else { right }], call.shape());
    let [before, after] = sides.map(|side| side.map_or(-1, |keys| keys as i64));
    let first = call.band(support.place.0).position();
    let fits = |query: usize| {
        let keys = 0..call.kv_length(support.place.0);
        keys.filter(|&key| (-before..=after).contains(&(key as i64 - first - query as i64))).eq(support.weighted(query))
    };
    let [left, right] = sides.map(|side| side.or(Some(shape.q_len + shape.kv_len)));
    sides.contains(&None)
        && exam.patient.takes(Feature::Window)
        && (0..shape.q_len).all(fits)
        && exam.tentatively(|exam| exam.passes(call.clone().with(|call| call.options.window = (left, right))))
}

/// Rows that are empty only since an edge is out are that fault's doing.
fn report_empty_rows(exam: &mut Exam<'_>, seen: &Seen, support: &Support<'_>, unslipped: &Support<'_>) -> bool {
    let is_empty = |query: usize| support.visible[query].is_empty();
    let wrong =
        support.queries(|query| is_empty(query) && (support.is_nan(query) || !support.weighted(query).is_empty()));
    let Some(&first) = wrong.iter().find(|&&query| unslipped.visible[query].is_empty()) else {
        return !wrong.is_empty();
    };
    let (gives, mut also_fits) = match support.weighted(first) {
        _ if support.is_nan(first) => {
            let could_tell = exam.patient.takes(Feature::Window) || exam.patient.takes(Feature::Mask);
            ("NaN".into(), if could_tell { vec![] } else { vec![Kind::MaskedTileNan] })
        }
        keys => {
            (format!("the mean of {}", span("key", &keys, support.row(first).len())), vec![Kind::MaskFiniteSentinel])
        }
    };
    // Where other empty rows are right, a tile with no work may have left without storing these.
    also_fits.extend((wrong.len() < support.queries(is_empty).len()).then_some(Kind::OutputUnwritten));
    let queries = span("query", &wrong, seen.call.shape().q_len);
    let evidence = format!(
        "For {}, no key is visible to {queries}, and the output there is {gives} where zeros are due.",
        seen.call
    );
    exam.find(Kind::EmptyRowNan, &also_fits, evidence, seen);
    true
}
