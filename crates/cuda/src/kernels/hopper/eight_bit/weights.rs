//! The first level of the softmax, which takes one block's S to its P.
//!
//! e4m3 spans only 2¹⁸, and the tensor cores keep only 14 bits of its sums. So each block stands alone: its P is relative
//! to its own maximum, however light that is, and its `P·V` starts from zero.
//!
//! A byte of e4m3 is nearly 8 times the logarithm of what it stands for. So a weight can be *read off* its exponent, with
//! no exponential and no conversion, for an RMS error of 3.2% where rounding has 2.7%. A parabola corrects that, in more
//! instructions than the exponential takes, but not on its slow unit.

use heedful_core::f16;
use heedful_ptx::instruction::{Exit, Half};
use heedful_ptx::tile::{Accumulator, Element, PackedBytes, PerRow};
use heedful_ptx::{Kernel, Val, Var};

use super::{BYTES, EightBitTiling, ONE};
use crate::kernels::softmax::{extreme, maximum, per_row, row_maximum};

/// A block's largest P is 2 to this power, which e4m3 holds exactly.
pub(super) const TOP_LOG2: f32 = 8.0;

/// The unit of a block in which a row sees nothing.
pub(super) const NO_WEIGHT: f32 = f32::MIN;

/// Added to a score's factor, which must not turn a hidden key's −∞ into NaN.
pub(super) const LEAST_FACTOR: f32 = 1e-30;

/// Keeps every score's exponent finite.
const LARGEST_FACTOR: f32 = 1e30;

/// Below every sum of 256 products of e4m3.
const LOWEST_FLOAT: f32 = -((1 << 26) as f32);

/// Adding an integer from −2²³ to 0 to the bits of this float adds it to the float. Sums of 256 products of INT8 differ
/// by less.
const WHOLE: f32 = (1 << 24) as f32;

/// An integer score that stays below all others, and that [`WHOLE`] makes a float near −10³⁸.
pub(super) const HIDDEN_INTEGER: f32 = f32::from_bits(0xfe00_0000 - WHOLE.to_bits());

/// The byte of `2^x` is `ONE + BYTES_PER_OCTAVE · (x − BEND · f · (1 − f))`, where `f` is the fraction of `x`.
const BYTES_PER_OCTAVE: f32 = 8.0;
const BEND: f32 = 0.344;

/// The bits of a subnormal f16 count multiples of this. Up to 2047 they are an integer, which the conversion clamps at 0.
const HALF_STEP: f32 = 1.0 / WHOLE;

/// So many of those steps for each byte still fit.
const FINE_STEPS: f32 = 16.0;

/// Up to this exponent, its rounding moves a byte by less than 0.01.
const LARGEST_READ_OFF: f32 = 4096.0;

/// What makes scores that are floats exponents of 2.
#[derive(Clone, Copy)]
pub(super) struct Factor<'k> {
    /// Uniform. The scores must then be negated.
    pub is_negative: Val<'k, bool>,
    magnitude: Val<'k, f32>,
    /// The bits of the largest score whose exponent can be read off.
    limit: Val<'k, u32>,
}

impl<'k> Factor<'k> {
    pub(super) fn new(factor: Val<'k, f32>) -> Self {
        let magnitude = factor.abs().min(LARGEST_FACTOR) + factor.is_nan().select(f32::NAN, LEAST_FACTOR);
        let limit = (magnitude.recip() * LARGEST_READ_OFF).cast();
        Self { is_negative: factor.lt(0.0).in_any_lane(), magnitude, limit }
    }
}

/// How a weight is made.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Exponential,
    ReadOff,
    Corrected,
}

/// A block's P.
pub(super) struct Weights<'k> {
    pub p: PackedBytes<'k>,
    /// A key's weight is its P times 2 to this power.
    units: PerRow<Var<'k, f32>>,
    /// For runs of 16 keys, in turn, in a block that needs no care.
    ways: [Way; 8],
}

impl<'k> Weights<'k> {
    pub(super) fn unset(k: &'k Kernel, tiling: EightBitTiling) -> Self {
        let way = |place| match () {
            () if place < tiling.read_off => Way::ReadOff,
            () if place < tiling.read_off + tiling.corrected => Way::Corrected,
            () => Way::Exponential,
        };
        let (p, units) = (PackedBytes::unset(k, BYTES, tiling.keys), per_row(|_| k.var(0.0)));
        Self { p, units, ways: [0, 4, 2, 6, 1, 5, 3, 7].map(way) }
    }

    pub(super) fn units(&self) -> PerRow<Val<'k, f32>> {
        self.units.each_ref().map(|unit| unit.get())
    }

    /// From scores that may be hidden, or huge. If `invariant`, a row that sees none keeps its `row_max`.
    pub(super) fn of_any_floats(&mut self, s: &Accumulator<'k>, factor: Factor<'k>, invariant: bool) {
        let maxima = per_row(|row| row_maximum(s, row).max(LOWEST_FLOAT));
        self.of_floats(s, maxima, factor.magnitude, &[Way::Exponential]);
        for (unit, maximum) in self.units.iter().zip(maxima).filter(|_| invariant) {
            unit.set(maximum.gt(LOWEST_FLOAT).select(unit.get(), NO_WEIGHT));
        }
    }

    /// The same but sooner, unless a row's maximum is too far from 0: it then takes the `exit`.
    pub(super) fn of_moderate_floats(&mut self, s: &Accumulator<'k>, factor: Factor<'k>, exit: &Exit) {
        // The maximum of integers takes three inputs at once. Floats order as their bits do, unless all are negative.
        let k = factor.magnitude.kernel();
        let maxima = per_row(|row| k.var(integer_maximum(s, row).cast::<u32>()));
        k.if_(maxima[0].get().max(maxima[1].get()).gt(factor.limit).in_any_lane().uniform(), || {
            let is_far = per_row(|row| {
                let bits = s.row(row).into_iter().map(|score| score.cast::<u32>()).collect();
                let (nearest_zero, found) =
                    (Accumulator::across_row(extreme(bits, |a, b| a.min(b)), |a, b| a.min(b)), maxima[row].get());
                maxima[row].set(found.cast::<i32>().lt(0).select::<u32>(nearest_zero, found));
                (maxima[row].get() & (u32::MAX >> 1)).gt(factor.limit)
            });
            exit.take_if((is_far[0] | is_far[1]).in_any_lane().uniform());
        });
        self.of_floats(s, maxima.map(|maximum| maximum.get().cast()), factor.magnitude, &{ self.ways });
    }

    /// From scores that are the bits of integers, and may be hidden. Each row has a factor.
    pub(super) fn of_any_integers(&mut self, s: &Accumulator<'k>, factors: PerRow<Val<'k, f32>>) {
        let maxima = per_row(|row| integer_maximum(s, row));
        let sees_some = maxima.map(|maximum| maximum.gt(HIDDEN_INTEGER.to_bits() as i32));
        self.of_integers(s, per_row(|row| sees_some[row].select(maxima[row], 0)), factors, &[Way::Exponential]);
        for (unit, sees_some) in self.units.iter().zip(sees_some) {
            unit.set(sees_some.select(unit.get(), NO_WEIGHT));
        }
    }

    /// The same but sooner, if none is hidden.
    pub(super) fn of_visible_integers(&mut self, s: &Accumulator<'k>, factors: PerRow<Val<'k, f32>>) {
        self.of_integers(s, per_row(|row| integer_maximum(s, row)), factors, &{ self.ways });
    }

    fn of_floats(&mut self, s: &Accumulator<'k>, maxima: PerRow<Val<'k, f32>>, factor: Val<'k, f32>, ways: &[Way]) {
        // Rounded up, so that the heaviest P cannot underflow however large its score. At worst it saturates.
        let offsets = maxima.map(|maximum| maximum.mul_add_up(-factor, TOP_LOG2));
        self.units.iter().zip(offsets).for_each(|(unit, offset)| unit.set(-offset));
        let [coarse, fine] = [(1.0, BYTES_PER_OCTAVE * BEND / 6.0), (FINE_STEPS, 0.0)].map(|(steps, mean_bend)| {
            let (slope, first) =
                (BYTES_PER_OCTAVE * steps * HALF_STEP, (f32::from(ONE) - mean_bend) * steps * HALF_STEP);
            (factor * slope, offsets.map(|offset| offset.mul_add(slope, first)))
        });
        self.p.set_with(|elements @ [first, ..]| {
            let (scores, row) = (elements.map(|element| s.get(element)), first.row);
            let in_steps = |(factor, offsets): (Val<'k, f32>, PerRow<Val<'k, f32>>)| {
                let steps = scores.map(|score| score.mul_add(factor, offsets[row]));
                [0, 2].map(|at| Half::F16.pack_positive(steps[at], steps[at + 1]))
            };
            let [low, high] = match way_of(first, ways) {
                Way::Exponential => return BYTES.pack(scores.map(|score| score.mul_add(factor, offsets[row]).exp2())),
                Way::ReadOff => in_steps(coarse),
                Way::Corrected => in_steps(fine).map(corrected),
            };
            low.permute(high, 0x6420)
        });
    }

    fn of_integers(
        &mut self,
        s: &Accumulator<'k>,
        maxima: PerRow<Val<'k, i32>>,
        factors: PerRow<Val<'k, f32>>,
        ways: &[Way],
    ) {
        for (row, unit) in self.units.iter().enumerate() {
            unit.set(maxima[row].to_f32().mul_add(factors[row], -TOP_LOG2));
        }
        let shifts = maxima.map(|maximum| maximum.kernel().value(WHOLE.to_bits() as i32) - maximum);
        let offsets = factors.map(|factor| factor.mul_add_up(-WHOLE, TOP_LOG2));
        let slopes = factors.map(|factor| factor * -BYTES_PER_OCTAVE);
        self.p.set_with(|elements @ [first, ..]| {
            let (scores, row) = (elements.map(|element| s.get(element).cast::<i32>()), first.row);
            if way_of(first, ways) != Way::ReadOff {
                let floats = scores.map(|score| (score + shifts[row]).cast::<f32>());
                return BYTES.pack(floats.map(|score| score.mul_add(factors[row], offsets[row]).exp2()));
            }
            // The bits of a subnormal f32 are an integer, both here and in the result. Truncating makes up for the bend.
            let top = f32::from_bits(u32::from(ONE) + (TOP_LOG2 * BYTES_PER_OCTAVE) as u32);
            let lags = scores.map(|score| (maxima[row] - score).cast::<f32>());
            Val::pack_bytes(lags.map(|lag| lag.mul_add_truncated(slopes[row], top).cast()))
        });
    }
}

fn way_of(element: Element, ways: &[Way]) -> Way {
    ways[element.rank / 4 % ways.len()]
}

/// From a pair of bytes that were read off in [`FINE_STEPS`], to the nearest right ones.
fn corrected(steps: Val<'_, u32>) -> Val<'_, u32> {
    let both = |bits: u16| steps.kernel().value(u32::from(bits) * 0x1_0001);
    let (half, octave) = (|value: f32| both(f16::from_f32(value).to_bits()), BYTES_PER_OCTAVE * FINE_STEPS);
    let fraction = steps & both(octave as u16 - 1);
    let slope = Half::F16.mul_add([fraction, half(BEND / octave / HALF_STEP), half(-BEND)]);
    Half::F16.mul_add([Half::F16.mul_add([fraction, slope, steps]), half(FINE_STEPS.recip()), half(-0.0)])
}

fn integer_maximum<'k>(s: &Accumulator<'k>, row: usize) -> Val<'k, i32> {
    Accumulator::across_row(maximum(s.row(row).into_iter().map(|score| score.cast::<i32>()).collect()), |a, b| a.max(b))
}
