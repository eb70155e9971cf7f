//! The indexer: every score, and then a sort.

use super::RowIndex;
use crate::{Indexer, Progress, Result, Sequence, Tensor, View, ViewMut};

/// Writes each query's list.
pub fn indexer(indexer: &Indexer<View<'_>>, mut out: ViewMut<'_>, progress: Progress<'_>) -> Result<()> {
    indexer.check_output(&out)?;
    for_each_query(indexer, progress, |query| {
        let mut keys: Vec<_> = (0..query.visible).map(|key| (query.score(key), key)).collect();
        // The sort is stable, so the first of equals wins.
        keys.sort_by(|a, b| b.0.total_cmp(&a.0));
        keys.truncate(indexer.options().top);
        keys.sort_by_key(|&(_, key)| key);
        for nth in 0..indexer.options().top {
            let slot = keys.get(nth).map_or(-1.0, |&(_, key)| (query.sequence.slots.start + key) as f64);
            out.set([query.sequence.batch, query.row, 0, nth], slot);
        }
    })
}

/// One query of an indexer.
pub(crate) struct Query<'a> {
    indexer: &'a Indexer<View<'a>>,
    pub sequence: &'a Sequence,
    pub row: usize,
    pub visible: usize,
    /// The weight and the channels of each.
    pub heads: Vec<(f64, Vec<f64>)>,
}

impl Query<'_> {
    /// A key's scale and channels.
    pub(crate) fn key(&self, key: usize) -> (f64, Vec<f64>) {
        let ([batch, query], scale) = self.indexer.key(self.sequence, key);
        (scale.into(), RowIndex { batch, query, head: 0 }.of(self.indexer.attention().k()))
    }

    /// +∞ if any term is not finite, and never −0.
    pub(crate) fn score(&self, key: usize) -> f64 {
        let (scale, key) = self.key(key);
        let relu = |product: f64| if product.is_finite() { product.max(0.0) } else { f64::NAN };
        let term = |(weight, q): &(f64, Vec<f64>)| weight * relu(q.iter().zip(&key).map(|(q, k)| q * k).sum());
        let score = scale * self.heads.iter().map(term).sum::<f64>();
        if score.is_finite() { score + 0.0 } else { f64::INFINITY }
    }
}

pub(crate) fn for_each_query(
    indexer: &Indexer<View<'_>>,
    progress: Progress<'_>,
    mut visit: impl FnMut(&Query<'_>),
) -> Result<()> {
    let q = indexer.attention().q();
    let [batches, q_len, heads, _] = q.layout().shape();
    for sequence @ Sequence { batch, .. } in indexer.attention().sequences() {
        for (nth, row) in sequence.rows.clone().enumerate() {
            progress.report(batch * q_len + row, batches * q_len)?;
            let head = |head| {
                (indexer.weights().get([0, batch, row, head]).into(), RowIndex { batch, query: row, head }.of(q))
            };
            let (visible, heads) = (indexer.visible(&sequence, nth), (0..heads).map(head).collect());
            visit(&Query { indexer, sequence: &sequence, row, visible, heads });
        }
    }
    progress.report(1, 1)
}
