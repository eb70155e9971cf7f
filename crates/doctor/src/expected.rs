//! What a call should give, and how far from that an honest kernel may be.

use heedful_core::dense::{Forward, Head, Matrix};
use itertools::Itertools;
use ndarray::ArrayView2;

use crate::words::{number, span};
use crate::{AttentionCall, Output, ProbeShape, Tensor};

/// The relative error allowed to a weight. A kernel of any dtype may round its weights and its partial results to
/// bf16, so probes are built to show a fault by far more than this.
pub(crate) const LENIENT: f64 = 1.0 / 64.0;

/// The error allowed to a gradient, relative to the gradients around it.
const GRADIENT_ERROR: f32 = 0.06;

pub(crate) const GRADIENT_NAMES: [&str; 3] = ["dQ", "dK", "dV"];

/// Keeps the scores of a long sequence from being in memory all at once.
const QUERIES_AT_ONCE: usize = 128;

/// The multiplications of `q·k` beyond which a live kernel is judged on some of its queries only.
pub(crate) const MOST_WORK: usize = 1 << 30;

/// Half a step of e4m3.
pub(crate) const FP8_ERROR: f64 = 1.0 / 16.0;

/// The share of a row's heaviest weight under which e4m3 may lose one, if the heaviest is scaled to 16. That leaves
/// room for a maximum that lags.
pub(crate) const LIGHTEST_IN_FP8: f64 = 1.0 / (1 << 14) as f64;

/// Whether a live kernel's result for this query is judged. It is in all but very large calls.
pub(crate) fn is_judged(shape: ProbeShape, [batch, query, head]: [usize; 3]) -> bool {
    let parts = shape.q_len.div_ceil(QUERIES_AT_ONCE);
    let step = shape.work().div_ceil(MOST_WORK) | 1;
    // Counted from the end, so that the last queries are always among them.
    ((shape.batch - batch) * shape.heads * parts - head * parts - query / QUERIES_AT_ONCE - 1).is_multiple_of(step)
}

/// The reference's result.
pub fn reference(call: &AttentionCall) -> Output {
    Expected::of(call, LENIENT).output
}

#[derive(Clone)]
pub(crate) struct Expected {
    pub output: Output,
    /// The error allowed to each element of the output.
    pub allowed: Tensor,
    allowed_gradients: Option<[Tensor; 3]>,
    allowed_lse: f32,
    /// Whether an empty row's LSE is wrong if it [could be](is_plausible) that of real keys.
    marks_empty_rows: bool,
}

/// The largest error over what is allowed, in each result. Above 1 is wrong.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Shares {
    pub out: f32,
    pub lse: f32,
    pub gradients: [f32; 3],
}

impl Shares {
    pub(crate) fn worst(self) -> f32 {
        self.gradients.into_iter().fold(self.out.max(self.lse), f32::max)
    }
}

/// A NaN or an infinity on one side only is infinitely wrong.
pub(crate) fn share(given: f32, expected: f32, allowed: f32) -> f32 {
    match (given - expected).abs() {
        _ if given == expected || !given.is_finite() && !expected.is_finite() => 0.0,
        error if error.is_finite() => error / allowed,
        _ => f32::INFINITY,
    }
}

/// The Euclidean distance between two rows, which is infinite if either has NaN.
pub(crate) fn distance(first: &[f32], second: &[f32]) -> f32 {
    let distance = first.iter().zip(second).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    if distance.is_nan() { f32::INFINITY } else { distance }
}

/// Whether a merge would take this for the LSE of real keys. An empty row should have an infinity, or a stand-in for one.
fn is_plausible(lse: f32) -> bool {
    (-20.0..1e4).contains(&lse)
}

impl Expected {
    /// `unit` is the relative error allowed to a weight.
    pub(crate) fn of(call: &AttentionCall, unit: f64) -> Self {
        Self::of_some(call, unit, None, |_| true)
    }

    /// For a kernel whose weights are e4m3.
    pub(crate) fn in_8_bits(call: &AttentionCall) -> Self {
        Self::of_some(call, LENIENT, Some(LIGHTEST_IN_FP8), |_| true)
    }

    /// For a live kernel. With `lightest` its weights have 8 bits, and may be lost below that share of the heaviest.
    /// `dout` must be zero at the queries that are not [judged](is_judged).
    pub(crate) fn of_probe(call: &AttentionCall, lightest: Option<f64>) -> Self {
        let is_judged = |at| is_judged(call.shape(), at);
        let mut expected = Self::of_some(call, LENIENT, lightest, is_judged);
        if call.shape().work() > MOST_WORK {
            expected.allowed.update(|[b, i, h, _], allowed| if is_judged([b, i, h]) { allowed } else { f32::INFINITY });
            for lse in expected.output.lse.iter_mut() {
                lse.update(|[b, h, i, _], lse| if is_judged([b, i, h]) { lse } else { f32::NAN });
            }
        }
        expected
    }

    fn of_some(call: &AttentionCall, unit: f64, lightest: Option<f64>, is_taken: impl Fn([usize; 3]) -> bool) -> Self {
        let shape = call.shape();
        let zeros = |shape| Tensor::filled(shape, 0.0);
        let (mut out, mut allowed, mut lse) = (zeros(shape.out()), zeros(shape.out()), zeros(shape.lse()));
        let mut gradients = call.dout.as_ref().map(|_| zero_gradients(shape));
        let compute = |(batch, head), queries: &[usize]| {
            let inputs = call.head((batch, head), queries);
            let forward = forward(&inputs);
            let dout = call.dout.as_ref().map(|dout| dout.matrix(batch, head, queries));
            let gradients = dout.map(|dout| inputs.backward(&forward, &dout));
            (allowance(&inputs, &forward, unit, lightest), forward.out, forward.lse, gradients)
        };
        for_each_part(
            shape,
            is_taken,
            compute,
            |at @ [batch, first, head], (part_allowed, part, part_lse, part_gradients)| {
                out.add(at, &part);
                allowed.add(at, &part_allowed);
                part_lse.iter().zip(first..).for_each(|(&value, query)| lse[[batch, head, query, 0]] = value as f32);
                if let (Some(gradients), Some(part)) = (&mut gradients, part_gradients) {
                    add_gradients(shape, gradients, at, &part);
                }
            },
        );
        let allowed_gradients = gradients.as_ref().map(|gradients| gradient_allowances(call, gradients));
        let allowed_lse = 0.03 + lightest.map_or(0.0, |_| FP8_ERROR as f32);
        Self {
            output: Output { out, lse: Some(lse), gradients },
            allowed,
            allowed_gradients,
            allowed_lse,
            marks_empty_rows: false,
        }
    }

    pub(crate) fn marking_empty_rows(self, marks_empty_rows: bool) -> Self {
        Self { marks_empty_rows, ..self }
    }

    /// Allows each element of each gradient this much more.
    pub(crate) fn allow_gradients(&mut self, more: &[Tensor; 3]) {
        let pairs = self.allowed_gradients.iter_mut().flatten().zip(more);
        pairs.for_each(|(allowed, more)| allowed.update(|at, allowed| allowed + more[at]));
    }

    pub(crate) fn lse(&self, [batch, query, head]: [usize; 3]) -> f32 {
        self.output.lse.as_ref().map_or(0.0, |lse| lse[[batch, head, query, 0]])
    }

    pub(crate) fn shares(&self, given: &Output) -> Shares {
        self.distance(given, &self.output)
    }

    /// How far apart two results are.
    pub(crate) fn distance(&self, first: &Output, second: &Output) -> Shares {
        let worst = |first: &Tensor, second: &Tensor, allowed: &Tensor| {
            let shares = itertools::izip!(first.values(), second.values(), allowed.values());
            shares.map(|(&first, &second, &allowed)| share(first, second, allowed)).fold(0.0, f32::max)
        };
        let mut shares = Shares { out: worst(&first.out, &second.out, &self.allowed), ..Shares::default() };
        if let (Some(first), Some(second), Some(exact)) = (&first.lse, &second.lse, &self.output.lse) {
            let rows = itertools::izip!(first.values(), second.values(), exact.values());
            shares.lse = rows.map(|(&a, &b, &exact)| self.lse_share(a, b, exact)).fold(0.0, f32::max);
        }
        if let (Some(first), Some(second), Some(allowed)) =
            (&first.gradients, &second.gradients, &self.allowed_gradients)
        {
            shares.gradients = std::array::from_fn(|input| worst(&first[input], &second[input], &allowed[input]));
        }
        shares
    }

    fn lse_share(&self, a: f32, b: f32, exact: f32) -> f32 {
        match exact {
            // Libraries give an empty row either infinity, or a number. NaN would spoil any merge of it.
            f32::NEG_INFINITY if a.is_nan() != b.is_nan() => f32::INFINITY,
            f32::NEG_INFINITY if self.marks_empty_rows && is_plausible(a) != is_plausible(b) => f32::INFINITY,
            _ if exact.is_finite() => share(a, b, self.allowed_lse + 0.005 * exact.abs()),
            _ => 0.0,
        }
    }

    pub(crate) fn lse_error_map(&self, lse: &Tensor) -> Tensor {
        Tensor::from_fn(lse.shape(), |at @ [batch, head, query, _]| {
            let exact = self.lse([batch, query, head]);
            self.lse_share(lse[at], exact, exact)
        })
    }

    /// Each element's error over what it is allowed.
    pub(crate) fn error_map(&self, out: &Tensor) -> Tensor {
        Tensor::from_fn(out.shape(), |at| share(out[at], self.output.out[at], self.allowed[at]))
    }

    /// Likewise for the gradient of an input.
    pub(crate) fn gradient_error_map(&self, given: &Output, input: usize) -> Option<Tensor> {
        let [given, exact, allowed] = [&given.gradients, &self.output.gradients, &self.allowed_gradients]
            .map(|gradients| gradients.as_ref().map(|gradients| &gradients[input]));
        let (given, exact, allowed) = (given?, exact?, allowed?);
        Some(Tensor::from_fn(given.shape(), |at| share(given[at], exact[at], allowed[at])))
    }

    /// Where `given` is wrong, in a sentence.
    pub(crate) fn describe(&self, given: &Output) -> String {
        let shares = self.shares(given);
        let gradient = (0..3).find(|&input| shares.gradients[input] > 1.0).filter(|_| shares.out <= 1.0);
        match (gradient, &given.gradients, &self.output.gradients, &self.allowed_gradients) {
            (Some(input), Some(given), Some(exact), Some(allowed)) => {
                let row = if input == 0 { "query" } else { "key" };
                describe(GRADIENT_NAMES[input], row, [&given[input], &exact[input], &allowed[input]])
            }
            _ if shares.out <= 1.0 && shares.lse > 1.0 => "the output is right, and the log-sum-exp is not".into(),
            _ => describe("the output", "query", [&given.out, &self.output.out, &self.allowed]),
        }
    }
}

fn view(matrix: &Matrix) -> ArrayView2<'_, f64> {
    ArrayView2::from_shape((matrix.rows(), matrix.columns()), matrix.values()).expect("a matrix is dense")
}

fn times(left: ArrayView2<'_, f64>, right: ArrayView2<'_, f64>) -> Matrix {
    let product = left.dot(&right);
    Matrix::from_fn(product.nrows(), product.ncols(), |row, column| product[(row, column)])
}

/// Whether core's product is needed, in which a zero hides a NaN, or is the faster, as it skips zeros.
fn needs_plain_product(left: &Matrix, right: &Matrix) -> bool {
    let terms = left.values().iter().filter(|&&value| value != 0.0).count();
    left.rows() < 4 || 8 * terms < left.values().len() || right.values().iter().any(|value| !value.is_finite())
}

fn product(left: &Matrix, right: &Matrix) -> Matrix {
    if needs_plain_product(left, right) { left.times(right) } else { times(view(left), view(right)) }
}

/// Core's forward pass, with its products in SIMD.
fn forward(head: &Head) -> Forward {
    let is_plain = head.k.values().iter().any(|value| !value.is_finite());
    let scores = head.scores(if is_plain { head.products() } else { times(view(&head.q), view(&head.k).t()) });
    let mut weights = scores.clone();
    let lse = (0..weights.rows()).map(|query| head.softmax(weights.row_mut(query))).collect();
    Forward { out: product(&weights, &head.v), scores, weights, lse }
}

/// Computes a few queries of one head at a time. `collect` gets each result with its `[batch, first query, head]`.
fn for_each_part<T: Send>(
    shape: ProbeShape,
    is_taken: impl Fn([usize; 3]) -> bool,
    compute: impl Fn((usize, usize), &[usize]) -> T + Sync,
    mut collect: impl FnMut([usize; 3], T),
) {
    let queries = (0..shape.q_len).collect_vec();
    let parts = itertools::iproduct!(shape.all_heads(), queries.chunks(QUERIES_AT_ONCE));
    let parts = parts.filter(|&((batch, head), queries)| is_taken([batch, queries[0], head])).collect_vec();
    // Threads cost more than a small call does. Each part's gradients are as large as K and V.
    for parts in parts.chunks(if shape.work() < 1 << 22 { 1 } else { 16 }) {
        let results = crate::parallel::map(parts, |&(place, queries)| compute(place, queries));
        parts.iter().zip(results).for_each(|(&((batch, head), queries), it)| collect([batch, queries[0], head], it));
    }
}

/// Tensors shaped like dq, dk and dv, from what some queries of one head add to each.
pub(crate) fn sum_over_heads(
    call: &AttentionCall,
    part: impl Fn((usize, usize), &[usize]) -> [Matrix; 3] + Sync,
) -> [Tensor; 3] {
    let mut sums = zero_gradients(call.shape());
    for_each_part(call.shape(), |_| true, part, |at, part| add_gradients(call.shape(), &mut sums, at, &part));
    sums
}

/// The weights, and the gradient of the scores.
pub(crate) fn score_gradients(head: &Head, dout: &Matrix) -> (Matrix, Matrix) {
    let (weights, dp) = (head.forward().weights, dout.times(&head.v.transposed()));
    let delta = |query| weights.row(query).iter().zip(dp.row(query)).map(|(p, dp)| p * dp).sum();
    let delta: Vec<f64> = (0..dp.rows()).map(delta).collect();
    let ds = Matrix::from_fn(dp.rows(), dp.columns(), |i, j| weights[(i, j)] * (dp[(i, j)] - delta[i]));
    (weights, ds)
}

fn zero_gradients(shape: ProbeShape) -> [Tensor; 3] {
    [shape.q(), shape.k(), shape.v()].map(|shape| Tensor::filled(shape, 0.0))
}

fn add_gradients(
    shape: ProbeShape,
    [dq, dk, dv]: &mut [Tensor; 3],
    at @ [batch, _, head]: [usize; 3],
    part: &[Matrix; 3],
) {
    dq.add(at, &part[0]);
    dk.add([batch, 0, head / shape.group_size()], &part[1]);
    dv.add([batch, 0, head / shape.group_size()], &part[2]);
}

/// Weights that are each off by `εⱼ` and renormalised move the output by at most `Σ εⱼ · (|vⱼ| + |out|)`. A score that
/// is off by a share of itself costs more the further it lies below the largest.
fn allowance(head: &Head, forward: &Forward, unit: f64, lightest: Option<f64>) -> Matrix {
    let mut errors = forward.weights.clone();
    for query in 0..errors.rows() {
        let scores = forward.scores.row(query);
        let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let weighted = errors.row_mut(query).iter_mut().zip(scores).filter(|(weight, _)| **weight > 0.0);
        // Equal weights are exact in any format. But scores that are sums of other terms part once q and k are rounded.
        let visible = || (0..scores.len()).filter(|&key| scores[key].is_finite());
        let terms = |key| head.q.row(query).iter().zip(head.k.row(key)).map(|(q, k)| q * k);
        let lightest = lightest.filter(|_| {
            visible().any(|key| scores[key] < max)
                || visible().zip(visible().skip(1)).any(|(a, b)| terms(a).ne(terms(b)))
        });
        let coarse = |depth: f64| lightest.map_or(0.0, |lightest| FP8_ERROR + (lightest * depth.exp()).min(1.0));
        weighted.for_each(|(weight, score)| *weight *= unit * (1.0 + (max - score) / 2.0) + coarse(max - score));
    }
    let magnitudes = head.v.map(f64::abs);
    // Weights under 2^-14 are subnormal in f16.
    let larger = |most: f64, &v: &f64| if v > most && v.is_finite() { v } else { most };
    let floor = unit / 1024.0 * magnitudes.values().iter().fold(1e-30, larger);
    let mut allowed = product(&errors, &magnitudes);
    for query in 0..allowed.rows() {
        let total: f64 = errors.row(query).iter().sum();
        let pairs = allowed.row_mut(query).iter_mut().zip(forward.out.row(query));
        pairs.for_each(|(allowed, out)| *allowed += total * out.abs() + floor);
    }
    allowed
}

/// Each element's error in `given` over what is allowed it.
pub(crate) fn error_map(head: &Head, forward: &Forward, given: &Matrix) -> Matrix {
    let allowed = allowance(head, forward, LENIENT, None);
    let error = |at: (usize, usize)| share(given[at] as f32, forward.out[at] as f32, allowed[at] as f32);
    Matrix::from_fn(given.rows(), given.columns(), |row, column| error((row, column)).into())
}

pub(crate) fn worst_share(head: &Head, given: &Matrix) -> f64 {
    error_map(head, &head.forward(), given).values().iter().copied().fold(0.0, f64::max)
}

/// A gradient is a sum that mostly cancels, so its error follows the size of its terms and not its own. A channel in
/// which k is large has large terms in dQ, and so for q and dK.
fn gradient_allowances(call: &AttentionCall, gradients: &[Tensor; 3]) -> [Tensor; 3] {
    let rms = |values: &[f32]| (values.iter().map(|x| x * x).sum::<f32>() / values.len().max(1) as f32).sqrt();
    let floor = rms(gradients[2].values()) / 4.0 + 1e-6;
    std::array::from_fn(|input| {
        let (exact, [batch, length, heads, channels]) = (&gradients[input], gradients[input].shape());
        let mut gains = vec![1.0f32; channels];
        for ([.., channel], value) in [Some(&call.k), Some(&call.q), None][input].iter().flat_map(|t| t.elements()) {
            gains[channel] = gains[channel].max(if value.abs() > 8.0 { value.abs() } else { 1.0 });
        }
        let tamed = Tensor::from_fn(exact.shape(), |at| exact[at] / gains[at[3]]);
        let rows = Tensor::from_fn([batch, length, heads, 1], |[b, l, h, _]| rms(tamed.row([b, l, h])));
        let overall = rms(tamed.values()) + floor;
        Tensor::from_fn(exact.shape(), |at| {
            GRADIENT_ERROR * (exact[at].abs() + gains[at[3]] * (rows.broadcast(at) + overall))
        })
    })
}

/// The indices that some elements have along each axis, as "heads 1 to 3; queries 48 to 63; all 64 channels".
pub(crate) fn region(shape: [usize; 4], row: &str, elements: impl Iterator<Item = [usize; 4]>) -> String {
    let mut hit = shape.map(|size| vec![false; size]);
    elements.for_each(|at| (0..4).for_each(|axis| hit[axis][at[axis]] = true));
    let axes = [(0, "sequence"), (2, "head"), (1, row), (3, "channel")].into_iter();
    let said =
        |(axis, noun): (usize, &str)| span(noun, &hit[axis].iter().positions(|&hit| hit).collect_vec(), shape[axis]);
    axes.filter(|&(axis, _)| shape[axis] > 1 || axis == 1).map(said).join("; ")
}

fn describe(name: &str, row: &str, [given, exact, allowed]: [&Tensor; 3]) -> String {
    let error = |at: [usize; 4]| share(given[at], exact[at], allowed[at]);
    let wrong = given.elements().map(|(at, _)| at).filter(|&at| error(at) > 1.0).collect_vec();
    let Some(&worst) = wrong.iter().rev().max_by(|&&a, &&b| error(a).total_cmp(&error(b))) else {
        return format!("{name} is right");
    };
    let how = match wrong.iter().filter(|&&at| !given[at].is_finite()).count() {
        0 => "wrong".into(),
        all if all == wrong.len() => "NaN or infinite".into(),
        some => format!("wrong ({some} NaN or infinite)"),
    };
    format!(
        "{} of the {} elements of {name} are {how} ({}), such as {} for {}",
        wrong.len(),
        given.values().len(),
        region(given.shape(), row, wrong.iter().copied()),
        number(given[worst].into()),
        number(exact[worst].into()),
    )
}
