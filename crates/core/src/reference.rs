//! The textbook formula in f64. It is written for plainness and shares no code with any kernel.

use std::ops::Range;

use rayon::prelude::*;

use crate::{Anchor, Attention, Problem, Progress, Result, Tensor, View, ViewMut, try_filled};

/// Rows computed between two reports of progress.
const ROWS_AT_ONCE: usize = 256;

/// Writes the reference's result, rounded once to the dtype of `out`.
pub fn forward(
    attention: &Attention<View<'_>>,
    mut out: ViewMut<'_>,
    mut lse: Option<&mut [f32]>,
    progress: Progress<'_>,
) -> Result<()> {
    attention.check_outputs(&out, lse.as_deref())?;
    let problem = attention.problem();
    for_each_row(
        attention,
        0..problem.q_len(),
        progress,
        |row| (row.out.clone(), row.lse),
        |at, (values, row_lse)| {
            for (channel, value) in values.into_iter().enumerate() {
                out.set([at.batch, at.query, at.head, channel], value);
            }
            if let Some(lse) = &mut lse {
                lse[at.lse_index(problem)] = row_lse as f32;
            }
        },
    )
}

/// Which row of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RowIndex {
    /// The sequence.
    pub batch: usize,
    /// The query head.
    pub head: usize,
    /// The position in the sequence.
    pub query: usize,
}

impl RowIndex {
    pub(crate) fn lse_index(self, problem: &Problem) -> usize {
        (self.batch * problem.heads() + self.head) * problem.q_len() + self.query
    }
}

/// One query's attention over the keys that it sees, with the terms that went into it.
pub(crate) struct Row<'a> {
    pub at: RowIndex,
    pub query: Vec<f64>,
    pub keys: &'a [f64],
    pub values: &'a [f64],
    pub scores: Vec<f64>,
    pub weights: Vec<f64>,
    pub out: Vec<f64>,
    pub lse: f64,
}

/// Computes the rows of `queries` in every head. `map` sees each, in parallel; `collect` gets its results in order.
pub(crate) fn for_each_row<T: Send>(
    attention: &Attention<View<'_>>,
    queries: impl Iterator<Item = usize> + Clone,
    progress: Progress<'_>,
    map: impl Fn(&Row<'_>) -> T + Sync,
    mut collect: impl FnMut(RowIndex, T),
) -> Result<()> {
    let problem = attention.problem();
    let (mut done, total) = (0, problem.batch() * problem.heads() * queries.clone().count());
    if total == 0 {
        return Ok(());
    }
    for batch in 0..problem.batch() {
        for kv_head in 0..problem.kv_heads() {
            let (keys, values) = (widen(attention.k(), batch, kv_head)?, widen(attention.v(), batch, kv_head)?);
            let heads = kv_head * problem.group_size()..(kv_head + 1) * problem.group_size();
            let mut rows =
                heads.flat_map(|head| queries.clone().map(move |query| RowIndex { batch, head, query })).peekable();
            while rows.peek().is_some() {
                let chunk: Vec<_> = rows.by_ref().take(ROWS_AT_ONCE).collect();
                let results: Vec<_> =
                    chunk.par_iter().map(|&at| Ok(map(&row(attention, at, &keys, &values)?))).collect::<Result<_>>()?;
                done += chunk.len();
                chunk.into_iter().zip(results).for_each(|(at, result)| collect(at, result));
                progress.report(done, total)?;
            }
        }
    }
    Ok(())
}

fn row<'a>(attention: &Attention<View<'_>>, at: RowIndex, keys: &'a [f64], values: &'a [f64]) -> Result<Row<'a>> {
    let problem = attention.problem();
    let (dim, v_dim) = (problem.head_dim(), problem.v_head_dim());
    let visible = visible_keys(problem, at.query);
    let keys = &keys[visible.start * dim..visible.end * dim];
    let values = &values[visible.start * v_dim..visible.end * v_dim];
    let query: Vec<_> =
        (0..dim).map(|channel| f64::from(attention.q().get([at.batch, at.query, at.head, channel]))).collect();

    let scale = problem.scale();
    let mut scores = try_filled("the reference's scores", 0.0, visible.len())?;
    for (score, key) in scores.iter_mut().zip(keys.chunks(dim)) {
        *score = scale * query.iter().zip(key).map(|(q, k)| q * k).sum::<f64>();
    }

    let mut weights = try_filled("the reference's weights", 0.0, visible.len())?;
    let mut lse = f64::NEG_INFINITY;
    if scores.iter().any(|&score| score != f64::NEG_INFINITY) {
        let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        weights.iter_mut().zip(&scores).for_each(|(weight, score)| *weight = (score - max).exp());
        let sum: f64 = weights.iter().sum();
        weights.iter_mut().for_each(|weight| *weight /= sum);
        lse = max + sum.ln();
    }

    let mut out = vec![0.0; v_dim];
    for (weight, value) in weights.iter().zip(values.chunks(v_dim)) {
        out.iter_mut().zip(value).for_each(|(out, value)| *out += weight * value);
    }
    Ok(Row { at, query, keys, values, scores, weights, out, lse })
}

/// Reads the options afresh rather than through [`Band`](crate::Band), which the kernels rely on.
pub(crate) fn visible_keys(problem: &Problem, query: usize) -> Range<usize> {
    let (options, kv_len) = (problem.options(), problem.kv_len() as i128);
    let position = match options.anchor {
        Anchor::BottomRight => query as i128 + kv_len - problem.q_len() as i128,
        Anchor::TopLeft => query as i128,
    };
    let first = options.window.0.map_or(0, |left| position - left as i128).clamp(0, kv_len);
    let mut last = options.window.1.map_or(kv_len, |right| position + right as i128);
    if options.causal {
        last = last.min(position);
    }
    first as usize..(last + 1).clamp(first, kv_len) as usize
}

/// One head of one sequence, as dense rows.
pub(crate) fn widen(tensor: &View<'_>, batch: usize, head: usize) -> Result<Vec<f64>> {
    let [_, length, _, dim] = tensor.layout().shape();
    let mut dense = try_filled("the reference's copy of one head", 0.0, length * dim)?;
    for (position, row) in dense.chunks_mut(dim).enumerate() {
        for (channel, value) in row.iter_mut().enumerate() {
            *value = tensor.get([batch, position, head, channel]).into();
        }
    }
    Ok(dense)
}
