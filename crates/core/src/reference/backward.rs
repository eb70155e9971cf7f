//! The gradients, each element a plain sum over pairs of a query and a key, with a bound on a kernel's rounding.

use rayon::prelude::*;

use super::forward::ROWS_AT_ONCE;
use super::{Head, RowIndex, Score};
use crate::tolerance::{GradientBounds, Rounded};
use crate::{Backward, Gradients, Progress, Result, Tensor, View, ViewMut, try_filled};

/// Writes the reference's gradients, rounded once.
pub fn backward(
    backward: &Backward<View<'_>>,
    mut gradients: Gradients<ViewMut<'_>>,
    progress: Progress<'_>,
) -> Result<()> {
    backward.check_outputs(&gradients)?;
    let wanted = Wanted { bias: gradients.bias.is_some(), sinks: gradients.sinks.is_some(), position: &|_| true };
    for_each_element(backward, wanted, progress, |gradient, index, element| {
        let tensor = match gradient {
            Gradient::Q => Some(&mut gradients.q),
            Gradient::K => Some(&mut gradients.k),
            Gradient::V => Some(&mut gradients.v),
            Gradient::Bias => gradients.bias.as_mut(),
            Gradient::Sinks => gradients.sinks.as_mut(),
        };
        tensor.expect("only what is wanted is computed").set(index, element.value);
    })
}

/// In the order of [`Gradients`]' fields.
#[derive(Clone, Copy)]
pub(crate) enum Gradient {
    Q,
    K,
    V,
    Bias,
    Sinks,
}

#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub bias: bool,
    pub sinks: bool,
    /// Which rows of dq, and which slots of dk and dv.
    pub position: &'a (dyn Fn(usize) -> bool + Sync),
}

/// What one row brings to each of its pairs.
pub(crate) struct Query {
    pub at: RowIndex,
    pub q: Vec<f64>,
    pub dout: Vec<f64>,
    pub lse: f64,
    /// `dout·out − dlse`: what the softmax takes off the gradient of each weight.
    pub mean: f64,
    /// The sum of the magnitudes of its terms.
    pub mean_magnitude: f64,
}

/// What one query and one key add to the gradients.
pub(crate) struct Pair<T> {
    /// The weight after dropout, which multiplies `dout`.
    pub weight: T,
    /// The gradient of the score, and so of the bias.
    pub dscore: T,
    /// The gradient of `q·k`, which multiplies q and k.
    pub dproduct: T,
}

/// Gives `emit` each element that is wanted, once.
pub(crate) fn for_each_element(
    backward: &Backward<View<'_>>,
    wanted: Wanted<'_>,
    progress: Progress<'_>,
    mut emit: impl FnMut(Gradient, [usize; 4], Rounded),
) -> Result<()> {
    let (attention, problem) = (backward.attention(), backward.attention().problem());
    let bias = attention.extras().get(crate::Extra::Bias).filter(|_| wanted.bias).map(|bias| bias.layout().shape());
    let mut dbias = bias.map(Sums::new).transpose()?;
    let mut dsinks = wanted.sinks.then(|| Sums::new([1, 1, 1, problem.heads()])).transpose()?;
    let [kv_batches, slots, kv_heads, _] = problem.dk_shape();
    let mut is_used = try_filled("the reference's list of slots", false, kv_batches * slots * kv_heads.min(1))?;
    let mut emit_row = |gradient, [batch, position, head]: [usize; 3], row: Vec<Rounded>| {
        for (channel, element) in row.into_iter().enumerate() {
            emit(gradient, [batch, position, head, channel], element.stored_as(problem.dtype()));
        }
    };

    let (mut done, total) = (0, if problem.rows() == 0 { 0 } else { attention.sequences().count() * kv_heads });
    Head::for_each(attention, |head| {
        let (sequence, bounds) = (&head.sequence, GradientBounds::of(head));
        let queries: Vec<_> = head.rows(sequence.rows.clone()).map(|at| Query::new(backward, at)).collect();
        let rows: Vec<_> = queries.iter().filter(|query| (wanted.position)(query.at.query)).collect();
        for chunk in rows.chunks(ROWS_AT_ONCE) {
            let results: Vec<_> = chunk.par_iter().map(|query| dq(head, &bounds, query)).collect();
            for (Query { at, .. }, row) in chunk.iter().zip(results) {
                emit_row(Gradient::Q, [at.batch, at.query, at.head], row);
            }
            progress.report(done, total)?;
        }

        let slots_wanted: Vec<_> = sequence.slots.clone().filter(|&slot| (wanted.position)(slot)).collect();
        for chunk in slots_wanted.chunks(ROWS_AT_ONCE) {
            let results: Vec<_> =
                chunk.par_iter().map(|slot| dk_and_dv(head, &bounds, &queries, slot - sequence.slots.start)).collect();
            for (&slot, [dk, dv]) in chunk.iter().zip(results) {
                emit_row(Gradient::K, [sequence.kv_batch, slot, head.kv_head], dk);
                emit_row(Gradient::V, [sequence.kv_batch, slot, head.kv_head], dv);
                is_used[sequence.kv_batch * slots + slot] = true;
            }
            progress.report(done, total)?;
        }

        for query @ Query { at, .. } in &queries {
            if let Some(dbias) = &mut dbias {
                for (key, pair) in pairs(head, &bounds, query) {
                    dbias.add([at.batch, at.head, at.query, sequence.slots.start + key], pair.dscore);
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
    for (gradient, sums) in [(Gradient::Bias, dbias), (Gradient::Sinks, dsinks)] {
        sums.into_iter().flat_map(Sums::finish).for_each(|(index, element)| emit(gradient, index, element));
    }
    Ok(())
}

impl Query {
    fn new(backward: &Backward<View<'_>>, at: RowIndex) -> Self {
        let index = [0, 0, 0, at.lse_index(backward.attention().problem())];
        let (dout, out) = (at.of(backward.dout()), at.of(&backward.output().out));
        let dlse = backward.dlse().map_or(0.0, |dlse| f64::from(dlse.get(index)));
        let terms = dout.iter().zip(&out).map(|(dout, out)| dout * out).chain([-dlse]);
        let (mean, mean_magnitude) = (terms.clone().sum(), terms.map(f64::abs).sum());
        let (q, lse) = (at.of(backward.attention().q()), backward.output().lse.get(index).into());
        Self { at, q, dout, lse, mean, mean_magnitude }
    }
}

fn pair(head: &Head<'_>, bounds: &GradientBounds<'_>, query: &Query, key: usize) -> Option<Pair<Rounded>> {
    let sees = query.lse != f64::NEG_INFINITY && head.band(query.at).contains(&key);
    let score @ Score { value, capped, gain, .. } = sees.then(|| head.score(query.at, &query.q, key))??;
    let weight = (value - query.lse).exp();
    let dweight = gain * query.dout.iter().zip(head.value(key)).map(|(dout, value)| dout * value).sum::<f64>();
    let dscore = weight * (dweight - query.mean);
    let cap_slope = head.problem().options().softcap.map_or(1.0, |cap| 1.0 - (capped / cap).powi(2));
    let exact = Pair { weight: weight * gain, dscore, dproduct: dscore * cap_slope * head.problem().scale() };
    Some(bounds.pair(query, &score, dweight, &exact))
}

fn pairs(head: &Head<'_>, bounds: &GradientBounds<'_>, query: &Query) -> impl Iterator<Item = (usize, Pair<Rounded>)> {
    head.band(query.at).filter_map(move |key| Some((key, pair(head, bounds, query, key)?)))
}

fn dq(head: &Head<'_>, bounds: &GradientBounds<'_>, query: &Query) -> Vec<Rounded> {
    let mut dq = vec![Rounded::ZERO; query.q.len()];
    pairs(head, bounds, query).for_each(|(key, pair)| add_scaled(&mut dq, pair.dproduct, head.key(key)));
    dq
}

fn dk_and_dv(head: &Head<'_>, bounds: &GradientBounds<'_>, queries: &[Query], key: usize) -> [Vec<Rounded>; 2] {
    let [mut dk, mut dv] = [head.key(key), head.value(key)].map(|row| vec![Rounded::ZERO; row.len()]);
    for (query, pair) in queries.iter().filter_map(|query| Some((query, pair(head, bounds, query, key)?))) {
        add_scaled(&mut dk, pair.dproduct, &query.q);
        add_scaled(&mut dv, pair.weight, &query.dout);
    }
    [dk, dv]
}

fn dsink(bounds: &GradientBounds<'_>, query: &Query, sink: f64) -> Rounded {
    if sink == f64::NEG_INFINITY || query.lse == f64::NEG_INFINITY {
        return Rounded::ZERO;
    }
    bounds.sink(query, sink, -(sink - query.lse).exp() * query.mean)
}

fn add_scaled(sums: &mut [Rounded], factor: Rounded, row: &[f64]) {
    for (sum, element) in sums.iter_mut().zip(row) {
        sum.value += factor.value * element;
        sum.error += factor.error * element.abs();
    }
}

/// The f32 gradient of a tensor that is broadcast along its axes of size 1.
struct Sums {
    shape: [usize; 4],
    /// Each with the number and the magnitude of its terms.
    elements: Vec<(Rounded, usize, f64)>,
}

impl Sums {
    fn new(shape: [usize; 4]) -> Result<Self> {
        let elements = try_filled("the reference's gradient", (Rounded::ZERO, 0, 0.0), shape.iter().product())?;
        Ok(Self { shape, elements })
    }

    fn add(&mut self, index: [usize; 4], term: Rounded) {
        let flat = index.into_iter().zip(self.shape).fold(0, |flat, (at, size)| flat * size + at.min(size - 1));
        let (sum, terms, magnitude) = &mut self.elements[flat];
        *sum = Rounded { value: sum.value + term.value, error: sum.error + term.error };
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
