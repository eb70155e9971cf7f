//! How far an honest indexer's score may lie from the reference's.

use super::eight_bit::cut_error;
use super::sum_error;
use crate::DType;
use crate::reference::Query;

/// The products are summed in f32, or as the tensor cores sum FP8 if `q` is that. So are the heads.
pub(crate) fn indexer_error(query: &Query<'_>, key: usize, q: DType) -> f64 {
    let (scale, key) = query.key(key);
    let underflow = f64::from(f32::MIN_POSITIVE);
    let (mut error, mut largest) = (0.0, 0.0);
    for (weight, channels) in &query.heads {
        let magnitude: f64 = channels.iter().zip(&key).map(|(q, k)| (q * k).abs()).sum();
        let cut = if q.fp8().is_some() { cut_error(channels, &key) } else { 0.0 };
        let summed = (sum_error(key.len()) + sum_error(query.heads.len())) * magnitude;
        error += weight.abs() * (summed + cut + key.len() as f64 * underflow) + underflow;
        largest += weight.abs().max(1.0) * magnitude;
    }
    // A kernel may compute twice the score, and what overflows beats every number.
    let may_overflow = largest * scale.abs().max(1.0) > f64::from(f32::MAX) / 4.0;
    if may_overflow { f64::INFINITY } else { scale.abs() * error + underflow }
}
