//! What the instructions compute, in plain Rust.

use super::Product;

pub(super) fn multiply(Product { left, right, sums, adds }: Product<'_>, columns: usize) {
    let flushed = |number: f32| if number.is_subnormal() { 0.0 } else { number };
    if !adds {
        sums.fill(0.0);
    }
    for (line, sums) in left.data.chunks(left.pitch).zip(sums.chunks_exact_mut(columns)) {
        for (factors, pairs) in line.as_chunks::<2>().0.iter().zip(right.chunks_exact(columns)) {
            let [first, second] = factors.map(|factor| flushed(factor.to_f32()));
            for (sum, pair) in sums.iter_mut().zip(pairs) {
                let [low, high] = [pair.to_bits() << 16, pair.to_bits() & 0xffff_0000].map(f32::from_bits);
                *sum = flushed(flushed(*sum) + first * flushed(low) + second * flushed(high));
            }
        }
    }
}
