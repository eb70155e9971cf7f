//! The gradients, each element a plain sum over pairs of a query and a key, with a bound on a kernel's rounding.

use rayon::prelude::*;

use super::forward::{ROWS_AT_ONCE, row};
use super::{Head, RowIndex, Score, Softmax};
use crate::coarse;
use crate::expr::MAX_TENSORS;
use crate::tolerance::{GradientBounds, Leeway, Rounded, RowErrors, Terms, weighted_sum};
use crate::{Backward, DType, DTypes, Extra, Gradients, Progress, Result, Tensor, View, ViewMut, try_filled};

/// Writes the reference's gradients, rounded once.
pub fn backward(
    backward: &Backward<View<'_>>,
    mut gradients: Gradients<ViewMut<'_>>,
    progress: Progress<'_>,
) -> Result<()> {
    backward.check_outputs(&gradients)?;
    let wanted = Wanted::of(&gradients, &|_| true);
    for_each_element(backward, wanted, Purpose::Computing, progress, |gradient, index, element| {
        let tensor = match gradient {
            Gradient::Q => Some(&mut gradients.q),
            Gradient::K => Some(&mut gradients.k),
            Gradient::V => Some(&mut gradients.v),
            Gradient::Bias => gradients.bias.as_mut(),
            Gradient::Sinks => gradients.sinks.as_mut(),
            Gradient::ScoreTensor(nth) => gradients.score_tensors[nth].as_mut(),
        };
        tensor.expect("only what is wanted is computed").set(index, element.value);
    })
}

/// One of [`Gradients`].
#[derive(Clone, Copy)]
pub(crate) enum Gradient {
    Q,
    K,
    V,
    Bias,
    Sinks,
    ScoreTensor(usize),
}

impl Gradient {
    fn dtype(self, operands: DTypes) -> DType {
        match self {
            Self::Q => operands.q,
            Self::K => operands.k,
            Self::V => operands.v,
            Self::Bias | Self::Sinks | Self::ScoreTensor(_) => DType::F32,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    bias: bool,
    sinks: bool,
    score_tensors: [bool; MAX_TENSORS],
    /// Which rows of dq, and which slots of dk and dv.
    position: &'a (dyn Fn(usize) -> bool + Sync),
}

impl<'a> Wanted<'a> {
    pub(crate) fn of<T>(gradients: &Gradients<T>, position: &'a (dyn Fn(usize) -> bool + Sync)) -> Self {
        let score_tensors = gradients.score_tensors.each_ref().map(Option::is_some);
        Self { bias: gradients.bias.is_some(), sinks: gradients.sinks.is_some(), score_tensors, position }
    }
}

/// Whose scores decide whether a coarse row is whole.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// The reference's own.
    Computing,
    /// Those of a kernel, which are rounded.
    Judging,
}

/// What one row brings to each of its pairs.
pub(crate) struct Query {
    pub at: RowIndex,
    pub q: Vec<f64>,
    pub dout: Vec<f64>,
    pub lse: f64,
    pub dlse: f64,
    /// Set for a [coarse] row that is not a share of a longer one. It owes nothing to the given `out` and `lse`.
    pub whole: Option<(Softmax, RowErrors)>,
    /// `dO·O − dLSE`, so that `dS = P · (dP − delta)`.
    pub delta: f64,
    /// The sum of the magnitudes of its terms.
    pub delta_magnitude: f64,
}

/// The exact numbers of one query and one key.
#[derive(Clone, Copy)]
pub(crate) struct Pair {
    /// P, before dropout.
    pub p: f64,
    /// `dP = dO·v`, after dropout.
    pub dp: f64,
    /// dS, the gradient of the score.
    pub ds: f64,
    /// The slope of the soft cap and the `score_mod`.
    pub slope: f64,
}

/// Gives `emit` each element that is wanted, once.
pub(crate) fn for_each_element(
    backward: &Backward<View<'_>>,
    wanted: Wanted<'_>,
    purpose: Purpose,
    progress: Progress<'_>,
    mut emit: impl FnMut(Gradient, [usize; 4], Rounded),
) -> Result<()> {
    let (attention, problem) = (backward.attention(), backward.attention().problem());
    let sums_of = |extra, is_wanted: bool| {
        let tensor = attention.extras().get(extra).filter(|_| is_wanted);
        tensor.map(|tensor| BroadcastGradient::new(tensor.layout().shape())).transpose()
    };
    let (mut dbias, mut dsinks) = (sums_of(Extra::Bias, wanted.bias)?, sums_of(Extra::Sinks, wanted.sinks)?);
    let dtensors = (0..).zip(wanted.score_tensors).map(|(nth, is_wanted)| sums_of(Extra::ScoreTensor(nth), is_wanted));
    let mut dtensors = dtensors.collect::<Result<Vec<_>>>()?;
    let [kv_batches, slots, kv_heads, _] = problem.dk_shape();
    let mut is_used = try_filled("the reference's list of slots", false, kv_batches * slots * kv_heads.min(1))?;
    let mut emit_row = |gradient: Gradient, [batch, position, head]: [usize; 3], row: Vec<Rounded>| {
        for (channel, element) in row.into_iter().enumerate() {
            emit(gradient, [batch, position, head, channel], element.stored_as(gradient.dtype(problem.dtypes())));
        }
    };

    let (mut done, total) = (0, if problem.rows() == 0 { 0 } else { attention.sequences().count() * kv_heads });
    Head::for_each(attention, |head| {
        let (sequence, bounds) = (&head.sequence, GradientBounds(head));
        let mut queries = Vec::new();
        for chunk in head.rows(sequence.rows.clone()).collect::<Vec<_>>().chunks(ROWS_AT_ONCE) {
            let refined = chunk.par_iter().map(|&at| Query::new(backward, at).refined(head, purpose));
            queries.extend(refined.collect::<Result<Vec<_>>>()?);
            progress.report(done, total)?;
        }
        let rows: Vec<_> = queries.iter().filter(|query| (wanted.position)(query.at.query)).collect();
        for chunk in rows.chunks(ROWS_AT_ONCE) {
            let results: Vec<_> = chunk.par_iter().map(|query| dq(&bounds, query)).collect();
            for (Query { at, .. }, row) in chunk.iter().zip(results) {
                emit_row(Gradient::Q, [at.batch, at.query, at.head], row);
            }
            progress.report(done, total)?;
        }

        let slots_wanted: Vec<_> = sequence.slots.clone().filter(|&slot| (wanted.position)(slot)).collect();
        for chunk in slots_wanted.chunks(ROWS_AT_ONCE) {
            let results: Vec<_> =
                chunk.par_iter().map(|slot| dk_and_dv(&bounds, &queries, slot - sequence.slots.start)).collect();
            for (&slot, [dk, dv]) in chunk.iter().zip(results) {
                emit_row(Gradient::K, [sequence.kv_batch, slot, head.kv_head], dk);
                emit_row(Gradient::V, [sequence.kv_batch, slot, head.kv_head], dv);
                is_used[sequence.kv_batch * slots + slot] = true;
            }
            progress.report(done, total)?;
        }

        for query @ Query { at, .. } in &queries {
            if let Some(dbias) = &mut dbias {
                for (key, pair) in pairs(&bounds, query) {
                    dbias.add([at.batch, at.head, at.query, sequence.slots.start + key], pair.ds);
                }
            }
            if wanted.score_tensors.contains(&true) {
                for (key, pair) in pairs(&bounds, query) {
                    let score = head.score(*at, &query.q, key).expect("a pair is visible");
                    head.partials(*at, &score, |nth, element, slope| {
                        dtensors[nth].iter_mut().for_each(|sums| sums.add(element, pair.ds.times(slope)));
                    });
                }
            }
            // Rows that belong to no sequence are padding, and may hold anything.
            if let Some(dsinks) = dsinks.as_mut().filter(|_| sequence.index < problem.sequences()) {
                dsinks.add([0, 0, 0, at.head], dsink(&bounds, query, head.sink(*at)));
            }
        }
        done += 1;
        progress.report(done, total)
    })?;

    for unused in (0..is_used.len()).filter(|&index| !is_used[index] && (wanted.position)(index % slots)) {
        for at in (0..kv_heads).map(|head| [unused / slots, unused % slots, head]) {
            emit_row(Gradient::K, at, vec![Rounded::ZERO; problem.head_dim()]);
            emit_row(Gradient::V, at, vec![Rounded::ZERO; problem.v_head_dim()]);
        }
    }
    let dtensors = (0..).map(Gradient::ScoreTensor).zip(dtensors);
    for (gradient, sums) in [(Gradient::Bias, dbias), (Gradient::Sinks, dsinks)].into_iter().chain(dtensors) {
        sums.into_iter()
            .flat_map(BroadcastGradient::finish)
            .for_each(|(index, element)| emit(gradient, index, element));
    }
    Ok(())
}

impl Query {
    fn new(backward: &Backward<View<'_>>, at: RowIndex) -> Self {
        let index = [0, 0, 0, at.lse_index(backward.attention().problem())];
        let (dout, out) = (at.of(backward.dout()), at.of(&backward.output().out));
        let dlse = backward.dlse().map_or(0.0, |dlse| f64::from(dlse.get(index)));
        let terms = dout.iter().zip(&out).map(|(dout, out)| dout * out).chain([-dlse]);
        let (delta, delta_magnitude) = (terms.clone().sum(), terms.map(f64::abs).sum());
        let (q, lse) = (at.of(backward.attention().q()), backward.output().lse.get(index).into());
        Self { at, q, dout, lse, dlse, whole: None, delta, delta_magnitude }
    }

    fn refined(self, head: &Head<'_>, purpose: Purpose) -> Result<Self> {
        if !self.lse.is_finite() || self.lse.abs() <= coarse::limit_of(head.problem()).into() {
            return Ok(self);
        }
        let row = row(head, self.at)?;
        if !row.lse.is_finite() {
            return Ok(self);
        }
        let leeway = Leeway::of(&row);
        let doubt = match purpose {
            Purpose::Computing => 0.0,
            Purpose::Judging => leeway.lse_error(),
        };
        if row.softmax.ln_p(self.lse) > f64::from(coarse::slack(self.lse as f32)) + doubt {
            return Ok(self);
        }
        let dps: Vec<_> = row.scores.iter().map(|score| self.dp(head, score)).collect();
        let p_dot_dp = row.probabilities.iter().zip(&dps).map(|(p, dp)| p * dp).sum();
        let errors = RowErrors::of(&row, leeway, &self, &dps, p_dot_dp);
        Ok(Self { whole: Some((row.softmax, errors)), delta: p_dot_dp - self.dlse, ..self })
    }

    pub(crate) fn p(&self, logit: f64) -> f64 {
        self.whole.as_ref().map_or(logit - self.lse, |(softmax, _)| softmax.ln_p(logit)).exp()
    }

    fn dp(&self, head: &Head<'_>, score: &Score) -> f64 {
        score.gain * self.dout.iter().zip(head.value(score.key)).map(|(dout, value)| dout * value).sum::<f64>()
    }
}

fn pair(bounds @ GradientBounds(head): &GradientBounds<'_>, query: &Query, key: usize) -> Option<Terms> {
    let sees = query.lse != f64::NEG_INFINITY && head.band(query.at).contains(&key);
    let score = sees.then(|| head.score(query.at, &query.q, key))??;
    let (p, dp) = (query.p(score.value), query.dp(head, &score));
    let slope = head.problem().options().softcap.map_or(1.0, |cap| 1.0 - (score.capped / cap).powi(2));
    let slope = slope * score.modified.map_or(1.0, |modified| modified.slope.value);
    Some(bounds.pair(query, &score, Pair { p, dp, ds: p * (dp - query.delta), slope }))
}

fn pairs(bounds: &GradientBounds<'_>, query: &Query) -> impl Iterator<Item = (usize, Terms)> {
    bounds.0.band(query.at).filter_map(move |key| Some((key, pair(bounds, query, key)?)))
}

fn dq(bounds: &GradientBounds<'_>, query: &Query) -> Vec<Rounded> {
    bounds.dq(query, &pairs(bounds, query).collect::<Vec<_>>())
}

fn dk_and_dv(bounds: &GradientBounds<'_>, queries: &[Query], key: usize) -> [Vec<Rounded>; 2] {
    let pairs = queries.iter().enumerate().filter_map(|(nth, query)| Some((nth, pair(bounds, query, key)?)));
    let (of_dk, of_dv): (Vec<_>, Vec<_>) = pairs.map(|(nth, it)| ((nth, it.dproduct), (nth, it.p))).unzip();
    let problem = bounds.0.problem();
    [
        weighted_sum(&of_dk, problem.head_dim(), |nth| &queries[nth].q),
        weighted_sum(&of_dv, problem.v_head_dim(), |nth| &queries[nth].dout),
    ]
}

fn dsink(bounds: &GradientBounds<'_>, query: &Query, sink: f64) -> Rounded {
    if sink == f64::NEG_INFINITY || query.lse == f64::NEG_INFINITY { Rounded::ZERO } else { bounds.sink(query, sink) }
}

/// The f32 gradient of a tensor that is broadcast along its axes of size 1.
struct BroadcastGradient {
    shape: [usize; 4],
    /// Each with the number and the magnitude of its terms.
    elements: Vec<(Rounded, usize, f64)>,
}

impl BroadcastGradient {
    fn new(shape: [usize; 4]) -> Result<Self> {
        let elements = try_filled("the reference's gradient", (Rounded::ZERO, 0, 0.0), shape.iter().product())?;
        Ok(Self { shape, elements })
    }

    fn add(&mut self, index: [usize; 4], term: Rounded) {
        let flat = index.into_iter().zip(self.shape).fold(0, |flat, (at, size)| flat * size + at.min(size - 1));
        let (sum, terms, magnitude) = &mut self.elements[flat];
        *sum =
            Rounded { value: sum.value + term.value, error: sum.error + term.error, size: sum.size.hypot(term.size) };
        (*terms, *magnitude) = (*terms + 1, *magnitude + term.value.abs());
    }

    fn finish(self) -> impl Iterator<Item = ([usize; 4], Rounded)> {
        let [_, heads, rows, columns] = self.shape;
        self.elements.into_iter().enumerate().map(move |(flat, (sum, terms, magnitude))| {
            let index =
                [flat / columns / rows / heads, flat / columns / rows % heads, flat / columns % rows, flat % columns];
            (index, sum.summed_in_f32(terms, magnitude))
        })
    }
}
