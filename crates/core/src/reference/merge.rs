//! Merging results by their log-sum-exp.

use super::RowIndex;
use crate::{Merge, Result, View, ViewMut};

/// Writes the reference's result, rounded once to the dtype of `out`.
pub fn merge(merge: &Merge<'_, View<'_>>, mut out: ViewMut<'_>, mut lse: Option<&mut [f32]>) -> Result<()> {
    merge.check_outputs(&out, lse.as_deref())?;
    let [batches, q_len, heads, width] = merge.out_shape();
    for index in 0..batches * heads * q_len {
        let at = RowIndex { batch: index / q_len / heads, head: index / q_len % heads, query: index % q_len };
        let parts = merge.parts().iter().map(|part| (part, f64::from(part.lse.get([0, 0, 0, index]))));
        let parts = parts.filter(|&(_, lse)| lse != f64::NEG_INFINITY);
        let max = parts.clone().map(|(_, lse)| lse).fold(f64::NEG_INFINITY, f64::max);
        let sum: f64 = parts.clone().map(|(_, lse)| (lse - max).exp()).sum();

        let mut row = vec![0.0; width];
        for (part, lse) in parts {
            row.iter_mut().zip(at.of(&part.out)).for_each(|(merged, value)| *merged += (lse - max).exp() / sum * value);
        }
        for (channel, value) in row.into_iter().enumerate() {
            out.set([at.batch, at.query, at.head, channel], value);
        }
        if let Some(lse) = &mut lse {
            lse[index] = (max + sum.ln()) as f32;
        }
    }
    Ok(())
}
