//! Scores so near to a tie that a kernel, which sums them in f32, may round them to 16 bits the other way than we do.

use heedful_core::dense::{Head, Matrix};

use super::fault::Fault;

/// The distance between each score's two possible roundings, which is zero for most. `None` if no fault rounds them.
pub(super) fn steps(head: &Head, products: &Matrix, faults: &[Fault]) -> Option<Matrix> {
    let (dtype, scale) = faults.iter().find_map(|fault| match *fault {
        Fault::ScoresIn { dtype, is_scaled } => Some((dtype, if is_scaled { head.scale } else { 1.0 })),
        _ => None,
    })?;
    let sizes = head.q.map(f64::abs).times(&head.k.map(f64::abs).transposed());
    // The roundings of a sum add up as a random walk.
    let per_size = (head.q.columns() as f64).sqrt() * f64::from(f32::EPSILON);
    Some(Matrix::from_fn(products.rows(), products.columns(), |row, key| {
        let [low, high] = [-per_size, per_size]
            .map(|error| dtype.round((products[(row, key)] + error * sizes[(row, key)]) * scale) / scale);
        ((high - low) * head.scale).abs()
    }))
}

/// How far each weight may move with such `steps`: by its own, and through the row's sum by the others'.
pub(super) fn play(weights: &Matrix, steps: &Matrix) -> Matrix {
    let mut play =
        Matrix::from_fn(weights.rows(), weights.columns(), |row, key| weights[(row, key)] * steps[(row, key)].exp_m1());
    for row in 0..play.rows() {
        let share = play.row(row).iter().sum::<f64>() / weights.row(row).iter().sum::<f64>();
        play.row_mut(row).iter_mut().zip(weights.row(row)).for_each(|(play, weight)| *play += weight * share);
    }
    play
}
