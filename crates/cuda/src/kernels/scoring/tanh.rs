//! The hyperbolic tangent, to a few units in the last place. The hardware's own has 11 bits, which at a soft cap of 50
//! is 2% of P.
//!
//! Near zero it is a polynomial. Elsewhere it takes an exponential and a reciprocal, of which a block whose arguments
//! are all small needs neither. A value has the same bits whichever way its block goes.
//!
//! An argument is a *term* times factors that the host knows, such as the scale and the reciprocal of a cap. The host
//! folds those into the polynomial.

use std::f64::consts::LOG2_E;
use std::ops::RangeInclusive;
use std::rc::Rc;

use heedful_core::Options;
use heedful_core::expr::{Binary, Graph, Id, Input, Node, Unary, Varies};
use heedful_ptx::{Kernel, Val, Var, arguments};

/// The polynomial serves arguments below this.
const SMALL: f64 = 0.4;

/// Of `x`, `x³`, `x⁵` and `x⁷`. It is a minimax fit, with a relative error of 1.2 × 10⁻⁷.
const COEFFICIENTS: [f64; 4] = [1.0, -0.333_318_812_5, 0.132_776_25, -0.047_793_955];

/// The factors whose seventh power f32 holds.
const FOLDED: RangeInclusive<f64> = 1.0 / 65_536.0..=65_536.0;

/// It bounds the size of a launch's arguments.
const MOST_POLYNOMIALS: usize = 4;

arguments! {
    /// The numbers that take a term to its tangent.
    pub(super) struct Polynomial => PolynomialInKernel {
        coefficients: [f32; 4],
        /// The same, times the gain that a [guess](Tangents::guess) may ask for.
        gained: [f32; 4],
        to_exponent: f32,
        /// The least term that is not small, and the bits of its square. They are 0 if the factor is not folded in.
        limit: f32,
        squared_limit: i32,
        /// Two numbers whose product the factor is, if it is not folded in.
        unfolded: [f32; 2],
    }
}

/// The first few tangents of the score that `result` needs, in order. Any others are taken [one by one](of_one).
pub(super) fn nodes(graph: &Graph, result: Id) -> impl Iterator<Item = Id> {
    let is_one =
        |id: &Id| matches!(graph.node(*id), Node::Unary(Unary::Tanh, _)) && graph.varies(*id).with(Varies::SCORE);
    graph.needed([result]).into_iter().filter(is_one).take(MOST_POLYNOMIALS)
}

/// A tangent's term, and its factor in a call with these `options`. If the term is the score, that has yet to be scaled.
fn split(graph: &Graph, tangent: Id, options: &Options) -> (Id, f64) {
    let known = |id| {
        let bits = if let Node::Argument(_, argument) = graph.node(id) { Some(argument.bits(options)) } else { None };
        let bits = if let Node::Constant(_, bits) = graph.node(id) { Some(bits) } else { bits };
        bits.map(|bits| f64::from(f32::from_bits(bits)))
    };
    let (mut term, mut factor) = (graph.node(tangent).operands().next().expect("it has an argument"), 1.0);
    while let Node::Binary(op, a, b) = graph.node(term) {
        (term, factor) = match (op, known(a), known(b)) {
            (Binary::Mul, Some(a), _) => (b, factor * a),
            (Binary::Mul, _, Some(b)) => (a, factor * b),
            (Binary::Div, _, Some(b)) => (a, factor / b),
            _ => break,
        };
    }
    (term, factor)
}

impl Polynomial {
    /// That of one of the [`nodes`].
    pub(super) fn of(graph: &Graph, tangent: Id, options: &Options, scale: f64, gain: f64) -> Self {
        let (term, factor) = split(graph, tangent, options);
        Self::new(if graph.node(term) == Node::Input(Input::Score) { factor * scale } else { factor }, gain)
    }

    fn new(factor: f64, gain: f64) -> Self {
        if !FOLDED.contains(&factor.abs()) {
            let root =
                if factor.is_normal() { (factor.abs().log2() / 2.0).round().clamp(-126.0, 127.0).exp2() } else { 1.0 };
            let unfolded = [root as f32, (factor / root) as f32];
            return Self { limit: 0.0, squared_limit: 0, unfolded, ..Self::new(1.0, gain) };
        }
        let times =
            |gain: f64| std::array::from_fn(|nth| (COEFFICIENTS[nth] * factor.powi(2 * nth as i32 + 1) * gain) as f32);
        let limit = (SMALL / factor.abs()) as f32;
        Self {
            coefficients: times(1.0),
            gained: times(gain),
            to_exponent: (2.0 * LOG2_E * factor) as f32,
            limit,
            squared_limit: (limit * limit).to_bits().cast_signed(),
            unfolded: [1.0; 2],
        }
    }
}

/// The tangent of one value.
pub(super) fn of_one(argument: Val<'_, f32>) -> Val<'_, f32> {
    let (k, Polynomial { coefficients, to_exponent, limit, .. }) = (argument.kernel(), Polynomial::new(1.0, 1.0));
    of_any(argument, coefficients.map(|it| k.value(it)), k.value(to_exponent), k.value(limit))
}

/// One node's tangents, in one block.
#[derive(Clone)]
pub(super) struct Tangents<'k> {
    pub node: Id,
    pub term: Id,
    polynomial: PolynomialInKernel<'k>,
    /// The bits of the largest square of a term so far.
    largest: Rc<Var<'k, i32>>,
    /// See [`Lowering::pace`](super::Lowering::pace).
    pub paced_zero: Option<Val<'k, f32>>,
}

impl<'k> Tangents<'k> {
    pub(super) fn new(k: &'k Kernel, graph: &Graph, node: Id, polynomial: PolynomialInKernel<'k>) -> Self {
        Self {
            node,
            term: split(graph, node, &Options::new()).0,
            polynomial,
            largest: Rc::new(k.var(0)),
            paced_zero: None,
        }
    }

    /// Of all of a warp's terms.
    pub(super) fn of_block(&self, terms: &[Val<'k, f32>]) -> Vec<Val<'k, f32>> {
        let PolynomialInKernel { coefficients, to_exponent, limit, unfolded, .. } = self.polynomial;
        let (k, chains) = (limit.kernel(), terms.chunks(terms.len().div_ceil(4)));
        let largest = chains.map(|chain| chain.iter().fold(k.value(0.0), |most, term| most.max(term.abs())));
        let largest = largest.reduce(|a, b| a.max(b)).expect("there is a term");
        self.largest.set((largest * largest).cast::<i32>());
        let values: Vec<_> = terms.iter().map(|&term| k.var(term)).collect();
        let update = |new: &dyn Fn(Val<'k, f32>) -> Val<'k, f32>| values.iter().for_each(|it| it.set(new(it.get())));
        k.if_(largest.ge(limit).in_any_lane().uniform(), || {
            k.if_(limit.eq(0.0).uniform(), || update(&|term| term * unfolded[0] * unfolded[1]));
            let limit = limit.eq(0.0).select(SMALL as f32, limit);
            update(&|term| of_any(term, coefficients, to_exponent, limit));
        })
        .otherwise(|| update(&|term| polynomial(coefficients, term * term) * term));
        values.iter().map(|value| value.get()).collect()
    }

    /// The factor that takes a term to its tangent, or to that times the gain, unless there is then
    /// [doubt](Self::are_in_doubt).
    pub(super) fn guess(&self, term: Val<'k, f32>, is_gained: bool) -> Val<'k, f32> {
        let square = self.paced_zero.map_or_else(|| term * term, |zero| term.mul_add(term, zero));
        // As integers, whose maximum takes three inputs at once.
        self.largest.set(self.largest.get().max(square.cast::<i32>()));
        polynomial(if is_gained { self.polynomial.gained } else { self.polynomial.coefficients }, square)
    }

    /// Whether this lane has met a term that the polynomial does not serve.
    pub(super) fn are_in_doubt(&self) -> Val<'k, bool> {
        self.largest.get().ge(self.polynomial.squared_limit)
    }
}

fn of_any<'k>(
    term: Val<'k, f32>,
    coefficients: [Val<'k, f32>; 4],
    to_exponent: Val<'k, f32>,
    limit: Val<'k, f32>,
) -> Val<'k, f32> {
    let saturating = ((term * to_exponent).exp2() + 1.0).recip().mul_add(-2.0, 1.0);
    term.abs().lt(limit).select(polynomial(coefficients, term * term) * term, saturating)
}

fn polynomial<'k>([rest @ .., highest]: [Val<'k, f32>; 4], square: Val<'k, f32>) -> Val<'k, f32> {
    rest.into_iter().rev().fold(highest, |sum, coefficient| sum.mul_add(square, coefficient))
}
