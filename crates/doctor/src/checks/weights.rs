//! Whether each weight meets its own row of V, and each result lands in its own row.
//!
//! Where a weight came from is read a bit at a time: scores are high or low by one bit of the key's index, or the
//! query's, and every row has the same maximum and sum, so the softmax is out of the question.

use itertools::{Itertools, iproduct};

use crate::exam::{Axis, Exam, Permutation, Seen, Step};
use crate::formula;
use crate::{AttentionCall, Feature, Kind, ProbeShape, Tensor};

const GAP: f64 = 2.0;

/// The bits that index within a tensor core's fragment. Higher ones tell tiles apart, which a fault of rescaling
/// would seem to move.
const FRAGMENT_BITS: u32 = 4;

/// For each query and key, an index that its weight came from.
struct Sources {
    keys: usize,
    indices: Vec<usize>,
}

impl Sources {
    fn at(&self, query: usize, key: usize) -> usize {
        self.indices[query * self.keys + key]
    }
}

pub(super) fn layout(exam: &mut Exam<'_>) -> Step {
    exam.unless_found(if exam.known.needs_equal_scores { &[Kind::VTileTransposed] } else { &[] })?;
    let shape = exam.base;
    let probe = exam.ordinary(shape);
    let seen = exam.need(probe)?;
    if !seen.is_far_off() {
        note_noise(exam, &seen);
        return Ok(());
    }
    let level = exam.read_weights(&exam.constant(shape, 0.0), 0).ok_or_else(|| exam.obstacle())?;
    let bits = |size: usize| size.next_power_of_two().ilog2();
    for most_bits in [u32::MAX, FRAGMENT_BITS] {
        let keys =
            read(exam, &level, bits(shape.kv_len).min(most_bits), |_, key| key, |bit, _, key| key >> bit & 1 == 1);
        let Some(keys) = keys else { continue };
        let is_low = |bit: u32, query: usize, key: usize| (query >> bit ^ key) & 1 == 1;
        let Some(mut rows) =
            read(exam, &level, bits(shape.q_len).min(most_bits), |query, key| query ^ spread(key), is_low)
        else {
            continue;
        };
        // What was read is each bit of the query's index, flipped where the key is odd.
        let kept = !(usize::MAX << bits(shape.q_len).min(most_bits));
        for (index, row) in rows.indices.iter_mut().enumerate() {
            *row = ((*row ^ spread(keys.indices[index])) & kept) | ((index / shape.kv_len) & !kept);
        }
        let pairs = iproduct!(0..shape.q_len, 0..shape.kv_len).map(|(i, j)| (rows.at(i, j), keys.at(i, j)));
        if most_bits == FRAGMENT_BITS || pairs.sorted().eq(iproduct!(0..shape.q_len, 0..shape.kv_len)) {
            report(exam, &seen, &rows, &keys);
            break;
        }
    }
    Ok(())
}

/// All ones if `key` is odd.
fn spread(key: usize) -> usize {
    (key & 1).wrapping_neg()
}

/// Reads `bits` bits for each weight: set where it comes out low. A weight that comes out neither high nor low keeps
/// the bit of `unmoved`.
fn read(
    exam: &mut Exam<'_>,
    level: &Tensor,
    bits: u32,
    unmoved: impl Fn(usize, usize) -> usize,
    is_low: impl Fn(u32, usize, usize) -> bool,
) -> Option<Sources> {
    let shape = exam.base;
    let mut indices = iproduct!(0..shape.q_len, 0..shape.kv_len).map(|(query, key)| unmoved(query, key)).collect_vec();
    for bit in 0..bits {
        let weights = exam.read_weights(&two_kinds_of_query(exam, shape, |query, key| is_low(bit, query, key)), 0)?;
        for (index, (weight, level)) in indices.iter_mut().zip(weights.values().iter().zip(level.values())) {
            match weight / level {
                ..0.8 => *index |= 1 << bit,
                1.1.. => *index &= !(1 << bit),
                _ => {}
            }
        }
    }
    Some(Sources { keys: shape.kv_len, indices })
}

/// Scores of 0 or `−GAP`, where each query's are those of the first query, or their opposite.
fn two_kinds_of_query(exam: &Exam<'_>, shape: ProbeShape, is_low: impl Fn(usize, usize) -> bool) -> AttentionCall {
    let call = exam.patterned(shape, |key| -GAP * f64::from(is_low(0, key)));
    let mut call = exam.rescored(call, 1, |key| -GAP * f64::from(!is_low(0, key)));
    call.q.update(|[_, query, _, channel], value| {
        value * f32::from(channel == usize::from(is_low(query, 0) != is_low(0, 0)))
    });
    call
}

fn report(exam: &mut Exam<'_>, seen: &Seen, rows: &Sources, keys: &Sources) {
    let shape = exam.base;
    let all = || iproduct!(0..shape.q_len, 0..shape.kv_len);
    let row_table = (0..shape.q_len).map(|query| rows.at(query, 0)).collect_vec();
    let key_table = (0..shape.kv_len).map(|key| keys.at(0, key)).collect_vec();
    let is_separable = all().all(|(i, j)| (rows.at(i, j), keys.at(i, j)) == (row_table[i], key_table[j]));
    match Permutation::new(&row_table).zip(Permutation::new(&key_table)).filter(|_| is_separable) {
        Some((row_map, key_map)) => {
            if key_map.period() > 1 && undoes(exam, &row_map, &key_map) {
                let evidence = format!(
                    "Row j of V is given the weight of key {}. The rows of K or V in that order would look the same.",
                    formula::of_one("j", &key_table)
                );
                let is_paged = exam.patient.is_always_paged() && key_map.period() > 16;
                exam.find(
                    Kind::PFragmentPermuted,
                    if is_paged { &[Kind::PageTableWrong] } else { &[] },
                    evidence,
                    seen,
                );
                exam.known.keep_to_blocks(Kind::PFragmentPermuted, Axis::Keys, key_map.period(), shape.kv_len);
                exam.known.keys = Some(key_map);
            }
            if row_map.period() > 1 {
                report_rows(exam, seen, &row_table, row_map);
            }
        }
        None => {
            let moved = all().filter(|&(i, j)| (rows.at(i, j), keys.at(i, j)) != (i, j)).collect_vec();
            let formula =
                |sources: &Sources| formula::of_two([("i", shape.q_len), ("j", shape.kv_len)], |i, j| sources.at(i, j));
            let is_onto = all().map(|(i, j)| (rows.at(i, j), keys.at(i, j))).all_unique();
            let how = match (formula(rows).zip(formula(keys)), moved.first()) {
                (Some((row, key)), _) => format!("In place of P[i, j] the second product takes P[{row}, {key}]"),
                (None, Some(&(i, j))) if is_onto => format!(
                    "{}% of the weights move: in place of P[{i}, {j}], for one, the second product takes P[{}, {}]",
                    (100 * moved.len()).div_ceil(shape.q_len * shape.kv_len),
                    rows.at(i, j),
                    keys.at(i, j)
                ),
                _ => return,
            };
            exam.find(Kind::PFragmentPermuted, &[], format!("{how}."), seen);
            exam.known.needs_equal_scores = true;
            exam.known.keep_to(Some(Kind::PFragmentPermuted), Axis::Queries, 16.min(shape.q_len));
            exam.known.keep_to(Some(Kind::PFragmentPermuted), Axis::Keys, 16);
            for mask in [Feature::Causal, Feature::Window, Feature::Mask, Feature::Bias] {
                exam.known.unusable.insert(mask, Kind::PFragmentPermuted);
            }
        }
    }
}

/// Whether these maps account for other scores than those that they were read from. Tiles are alike in the trial, so that
/// a second fault of rescaling stays out of it.
fn undoes(exam: &mut Exam<'_>, rows: &Permutation, keys: &Permutation) -> bool {
    let known = exam.known.clone();
    (exam.known.rows, exam.known.keys, exam.known.needs_level_tiles) = (Some(rows.clone()), Some(keys.clone()), true);
    let probe = exam.ordinary(exam.base);
    let passes = exam.passes(probe);
    exam.known = known;
    passes
}

/// Whole rows of weights that move without their sums are a fault of P, and otherwise one of the output, or of q.
fn report_rows(exam: &mut Exam<'_>, seen: &Seen, table: &[usize], map: Permutation) {
    let (shape, period, formula) = (exam.base, map.period(), formula::of_one("i", table));
    let outer = exam.known.rows.replace(map.clone());
    let probe = exam.ordinary(shape);
    let is_output = period > 16 || exam.passes(probe);
    // The mask stays with the row where it is q that is misread.
    let is_query = is_output && exam.can_use(Feature::Causal) && shape.q_len == shape.kv_len && {
        let undone = exam.passes(exam.tallying(shape).causal());
        exam.known.rows = None;
        !undone && exam.passes(exam.tallying(shape).causal())
    };
    exam.known.rows = outer;

    let (kind, also_fits, evidence) = match is_output {
        true if is_query => {
            (Kind::OutputPermuted, vec![], format!("Row i is computed from query {formula}, under row i's mask."))
        }
        true => {
            let also_fits = if period <= 16 { vec![Kind::PFragmentPermuted] } else { vec![] };
            (Kind::OutputPermuted, also_fits, format!("Row i of the output holds the result of query {formula}."))
        }
        false => (
            Kind::PFragmentPermuted,
            vec![Kind::OutputPermuted],
            format!("Row i takes the weights of query {formula}."),
        ),
    };
    exam.find(kind, &also_fits, evidence, seen);
    exam.known.keep_to_blocks(kind, Axis::Queries, period, shape.q_len);
    exam.known.needs_equal_scores |= is_query || !is_output;
    exam.known.rows = (!is_query).then_some(map);
}

/// Says so where a kernel is much less exact than its dtype, which is a choice and no fault.
fn note_noise(exam: &mut Exam<'_>, seen: &Seen) {
    let (given, exact) = (seen.output.out.values(), seen.expected.output.out.values());
    let squares = |term: &dyn Fn(f32, f32) -> f32| {
        given.iter().zip(exact).map(|(&a, &b)| f64::from(term(a, b)).powi(2)).sum::<f64>()
    };
    let noise = (squares(&|given, exact| given - exact) / squares(&|_, exact| exact)).sqrt();
    if seen.is_right() && !exam.is_quantised(&seen.call) && noise > 1e-4 && noise > 3.0 * exam.dtype.roundoff() {
        exam.notes.push(format!(
            "On ordinary input its error is {noise:.1e} of the output (RMS), more than {} alone explains. Rounding \
             weights to 16 bits does that, and is no fault.",
            exam.dtype
        ));
    }
}
