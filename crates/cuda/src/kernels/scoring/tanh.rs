//! The hyperbolic tangent, to a few units in the last place. The hardware's own has 11 bits, which at a soft cap of 50
//! is 2% of P.
//!
//! Near zero it is a polynomial. Elsewhere it takes an exponential and a reciprocal, of which a block whose arguments
//! are all small needs neither. A value has the same bits whichever way its block goes.

use std::f32::consts::LOG2_E;

use heedful_ptx::Val;

/// Arguments are multiplied by this, so that the polynomial serves those below 2, whose exponent's top bit is clear.
const STRETCH: f32 = 5.0;
const LARGE_BIT: u32 = 1 << 30;

/// In the stretched argument's square, from the highest power. It is a minimax fit, with a relative error of 1.2 × 10⁻⁷.
const COEFFICIENTS: [f32; 4] = [-6.117_626e-7, 4.248_84e-5, -0.002_666_550_5, 1.0 / STRETCH];

pub(super) fn of_one(argument: Val<'_, f32>) -> Val<'_, f32> {
    of_any(argument * STRETCH)
}

/// Of each of a warp's `terms`, times all the `factors`.
pub(super) fn of_block<'k>(terms: &[Val<'k, f32>], factors: &[Val<'k, f32>]) -> Vec<Val<'k, f32>> {
    let k = terms[0].kernel();
    let is_normal = |x: Val<'k, f32>| x.abs().ge(f32::MIN_POSITIVE) & x.abs().le(f32::MAX);
    // One product stands for all the factors, unless it leaves the range of f32 on the way.
    let (factor, folds) = factors.iter().fold((k.value(STRETCH), k.value(true)), |(product, folds), &factor| {
        (product * factor, folds & is_normal(product * factor))
    });
    let factor = folds.select::<f32>(factor, 1.0);
    let values: Vec<_> = terms.iter().map(|&term| k.var(term * factor)).collect();
    let bits = values.iter().fold(folds.select::<u32>(0, LARGE_BIT), |bits, value| bits | value.get().cast::<u32>());
    k.if_((bits & LARGE_BIT).ne(0).in_any_lane().uniform(), || {
        k.if_((!folds).in_any_lane().uniform(), || {
            for factor in factors.iter().copied().chain([k.value(STRETCH)]) {
                let factor = folds.select::<f32>(1.0, factor);
                values.iter().for_each(|value| value.set(value.get() * factor));
            }
        });
        values.iter().for_each(|value| value.set(of_any(value.get())));
    })
    .otherwise(|| values.iter().for_each(|value| value.set(of_small(value.get()))));
    values.iter().map(|value| value.get()).collect()
}

fn of_small(stretched: Val<'_, f32>) -> Val<'_, f32> {
    let ([highest, rest @ ..], square) = (COEFFICIENTS, stretched * stretched);
    rest.into_iter().fold(stretched.kernel().value(highest), |sum, term| sum.mul_add(square, term)) * stretched
}

fn of_any(stretched: Val<'_, f32>) -> Val<'_, f32> {
    let saturating = ((stretched * (2.0 * LOG2_E / STRETCH)).exp2() + 1.0).recip().mul_add(-2.0, 1.0);
    stretched.abs().lt(2.0).select(of_small(stretched), saturating)
}
