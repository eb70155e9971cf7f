//! What a kernel that multiplies in 8 bits may add to the errors of one that does so in 16.
//!
//! Weights that are off by `εⱼ` move the output by `Σ εⱼ · (vⱼ − out)`, and products that are off by `δⱼ` move it by
//! `Σ δⱼ`. These errors are so large that their worst case would let anything pass. So each sum is held to what chance
//! leaves, and to as much more as the data lets its errors lean one way.

use super::sum::{GROUPS, add, zeros};
use crate::reference::{Head, Row, Score};
use crate::{DType, Precision, Problem};

/// The error of a weight's logarithm. Reading its byte off that logarithm errs by more than rounding's 1/16.
const WEIGHT: f64 = 0.095;

/// That of a value that is rounded to e4m3. Near a tie it may go either way, so that a block's errors cancel.
const VALUE: f64 = 1.0 / 16.0 + 1.0 / 128.0;

/// A kernel scales and sums the weights of at most so many neighbouring keys together.
const BLOCK_KEYS: usize = 256;

/// A weight may be lost below this share of its block's heaviest.
const UNDERFLOW: f64 = 1.0 / (1 << 14) as f64;

/// Hopper's tensor cores add so many 8-bit products at once, and cut each to this share of the largest or of the sum.
const STEP_TERMS: usize = 32;
const CUT: f64 = 1.0 / (1 << 13) as f64;

/// The typical bound on a score's error from INT8, as a share of the lengths of its query and the longest key.
const INTEGERS: f64 = 1.0 / 256.0;

/// Errors that are spread over their bounds exceed this many roots of the sum of the bounds' squares by a chance of 10⁻⁷.
/// Real ones are a third of their bounds on average, which makes it 9 standard deviations.
const CHANCE: f64 = 3.0;

/// Beyond this error of a score, a weight's is no longer proportional to it.
const LINEAR: f64 = 0.5;

/// The sizes that set a quantising kernel's scales.
#[derive(Clone, Copy)]
pub(crate) struct Extents {
    longest_key: f64,
    largest_value: f64,
}

impl Extents {
    pub(crate) fn of(head: &Head<'_>) -> Self {
        let keys = || 0..head.sequence.slots.len();
        let values = keys().flat_map(|key| head.value(key)).map(|value| value.abs());
        Self { longest_key: largest(keys().map(|key| length(head.key(key)))), largest_value: largest(values) }
    }
}

/// Whether `problem` may be multiplied in 8 bits.
pub(super) fn applies(problem: &Problem) -> bool {
    problem.dtypes().q.fp8().is_some() || problem.options().precision == Precision::EightBit
}

/// One key's share of a sum of errors, before it is multiplied by its row.
#[derive(Clone, Copy)]
struct Term {
    /// Its place among the row's scores.
    nth: usize,
    weight: f64,
    /// The bound on its error where that is left to chance, and at worst.
    typical: f64,
    worst: f64,
}

/// The further error of each channel of a row that has a finite log-sum-exp, and of that.
pub(super) fn errors(problem: &Problem, row: &Row<'_>) -> (Vec<f64>, f64) {
    let quantises = problem.options().precision == Precision::EightBit;
    let (query, extents) = (row.at.of(row.head.attention.q()), quantises.then(|| row.head.extents()));
    let scale = row.head.scale.abs();
    let of_integers = extents.map(|it| INTEGERS * scale * length(&query) * it.longest_key);
    let score_errors = |score: &Score| {
        let cut = || scale * cut_error(&query, row.head.key(score.key));
        of_integers.map_or_else(|| [cut(); 2], |typical| [typical, CHANCE * typical])
    };
    let visible = row.scores.iter().enumerate().filter(|(_, score)| score.value != f64::NEG_INFINITY);
    let keys: Vec<_> = visible.map(|(nth, score)| (nth, row.probabilities[nth], score_errors(score))).collect();
    let of_sum = keys.iter().map(|&(_, p, [_, worst])| p * (worst + WEIGHT)).sum::<f64>();

    let heaviest_nearby = heaviest_nearby(row);
    let (mut weights, mut total) = (Vec::new(), 0.0f64);
    for &(nth, p, [typical, worst]) in &keys {
        let (score, shift) = (&row.scores[nth], worst + WEIGHT + of_sum);
        let heaviest = (score.value - row.lse + shift).exp().min(1.0);
        let lost = heaviest.min(UNDERFLOW * heaviest_nearby[score.key / BLOCK_KEYS] + DType::F16.underflow());
        let moved = (heaviest - p).max(p * shift.min(1.0)) + lost;
        let typical = if worst < LINEAR { p * typical.hypot(WEIGHT).exp_m1() + lost } else { moved };
        weights.push(Term { nth, weight: p, typical, worst: moved });
        total += (score.value - row.lse + worst + WEIGHT).exp() - p + lost;
    }
    let (cut, rounded) = (CUT * BLOCK_KEYS as f64, if quantises { VALUE } else { 0.0 });
    let product = |term: &Term| {
        let heaviest = term.weight + term.worst;
        Term { typical: (term.weight + term.typical) * cut.hypot(rounded), worst: heaviest * (cut + rounded), ..*term }
    };
    let products: Vec<_> = weights.iter().map(product).collect();

    let [of_weights, of_products] = [(&weights, true), (&products, false)].map(|(terms, is_centred)| {
        Sum::of(row, terms, |nth, into| {
            let Score { key, gain, .. } = row.scores[nth];
            let elements = row.head.value(key).iter().zip(&row.out);
            into.iter_mut().zip(elements).for_each(|(into, (value, out))| {
                *into = gain * value - if is_centred { *out } else { 0.0 };
            });
        })
    });
    // A kernel may divide by the sum of its weights before they were rounded.
    let of_divisor = DType::E4M3.roundoff() + (row.head.sink(row.at) - row.lse).exp() * of_sum.exp_m1().min(1.0);
    let underflow = extents.map_or(0.0, |it| it.largest_value * DType::E4M3.underflow() / 256.0);
    let error = |at: usize| {
        let chance = CHANCE * (of_weights.squares[at] + of_products.squares[at]).sqrt();
        let likely = of_weights.leaning[at] + of_products.leaning[at] + chance;
        likely.min(of_weights.worst[at] + of_products.worst[at]) + of_divisor * row.out[at].abs() + underflow
    };
    ((0..row.out.len()).map(error).collect(), total.ln_1p().max(of_sum) + cut)
}

/// The ways in which errors add up, for each channel.
struct Sum {
    worst: Vec<f64>,
    squares: Vec<f64>,
    leaning: Vec<f64>,
}

impl Sum {
    /// `read` gives what a term's error is multiplied by.
    fn of(row: &Row<'_>, terms: &[Term], read: impl Fn(usize, &mut [f64])) -> Self {
        let width = row.out.len();
        let [mut worst, mut squares, mut elements, mut run] = zeros(width);
        // By weight, by position, and by position modulo the number of groups: each group's sum, and that of its squares.
        let mut groups: [[[Vec<f64>; 2]; GROUPS]; 3] = [(); 3].map(|()| [(); GROUPS].map(|()| zeros(width)));
        let mut sorted: Vec<_> = terms.iter().enumerate().collect();
        sorted.sort_by(|(_, a), (_, b)| a.weight.total_cmp(&b.weight));
        let mut rank = 0;
        for equal in sorted.chunk_by(|(_, a), (_, b)| a.weight == b.weight) {
            run.fill(0.0);
            for &(place, term) in equal {
                read(term.nth, &mut elements);
                add(&mut worst, &elements, |element| term.worst * element.abs());
                add(&mut squares, &elements, |element| (term.typical * element).powi(2));
                add(&mut run, &elements, |element| term.typical * element);
                let [by_weight, by_place] = [rank, place].map(|nth| nth * GROUPS / terms.len());
                for (groups, group) in groups.iter_mut().zip([by_weight, by_place, row.scores[term.nth].key % GROUPS]) {
                    add(&mut groups[group][0], &elements, |element| term.typical * element);
                    add(&mut groups[group][1], &elements, |element| (term.typical * element).powi(2));
                }
                rank += 1;
            }
            // Equal weights are rounded alike, so that a run of them is one draw.
            if equal.len() > 1 {
                add(&mut squares, &run, |sum| sum * sum);
            }
        }
        let leaning = |at: usize| {
            let beyond_chance =
                |[sums, squares]: &[Vec<f64>; 2]| (sums[at].abs() - CHANCE * squares[at].sqrt()).max(0.0);
            // Doubled, since what chance could explain in each group may lean too.
            2.0 * groups.iter().map(|groups| groups.iter().map(beyond_chance).sum()).fold(0.0, f64::max)
        };
        Self { leaning: (0..width).map(leaning).collect(), worst, squares }
    }
}

/// For each run of [`BLOCK_KEYS`], the heaviest weight that a block with one of those keys can have.
fn heaviest_nearby(row: &Row<'_>) -> Vec<f64> {
    let mut heaviest = vec![0.0f64; row.head.sequence.slots.len() / BLOCK_KEYS + 2];
    for (score, &p) in row.scores.iter().zip(&row.probabilities) {
        let own = score.key / BLOCK_KEYS;
        heaviest[own.saturating_sub(1)..=own + 1].iter_mut().for_each(|most| *most = most.max(p));
    }
    heaviest
}

/// The most that the tensor cores cut off `query · key`.
pub(super) fn cut_error(query: &[f64], key: &[f64]) -> f64 {
    let (mut sum, mut error) = (0.0f64, 0.0);
    for (query, key) in query.chunks(STEP_TERMS).zip(key.chunks(STEP_TERMS)) {
        let (before, products) = (sum, || query.iter().zip(key).map(|(q, k)| q * k));
        sum += products().sum::<f64>();
        let terms = 1 + products().filter(|&product| product != 0.0).count();
        error += CUT * (terms as f64 * largest(products().chain([before]).map(f64::abs)) + sum.abs());
    }
    error
}

fn length(vector: &[f64]) -> f64 {
    vector.iter().map(|element| element * element).sum::<f64>().sqrt()
}

/// Of those that are finite.
fn largest(sizes: impl Iterator<Item = f64>) -> f64 {
    sizes.filter(|size| size.is_finite()).fold(0.0, f64::max)
}
