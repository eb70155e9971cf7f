//! Interval analysis: what a `mask_mod` says of a whole region of queries and keys, without asking about each.

use std::ops::Range;

use super::{Binary, Comparison, Graph, Id, Input, Node, Scores, Type, Unary, resolve_index};
use crate::{Block, DType, Extras, Options, Tensor, View};

/// The least and the most that a node can be. A bool is 0 or 1, and a float is finite unless it is [`ANY_FLOAT`].
pub type Interval = [f64; 2];

/// Also NaN.
const ANY_FLOAT: Interval = [f64::NEG_INFINITY, f64::INFINITY];
const ANY_INT: Interval = [i32::MIN as f64, i32::MAX as f64];
const ANY_BOOL: Interval = [0.0, 1.0];

/// A load's elements are searched if they are at most this many for each query and key, so never one for each pair.
const SEARCHED_PER_TOKEN: usize = 4;

/// Twice the most error that a device's [transcendental functions](super::evaluate) are allowed.
const FUNCTION_ERROR: f64 = 32.0 * f32::EPSILON as f64;

/// Some scores of one sequence. No range is empty.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "they are the inputs of a function")]
pub struct Region {
    pub sequence: usize,
    pub heads: Range<usize>,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

/// The analysis of one `mask_mod`.
#[derive(Debug)]
pub struct MaskBounds {
    graph: &'static Graph,
    /// The result comes last.
    order: Vec<Id>,
}

impl MaskBounds {
    /// `None` if there is no `mask_mod`.
    pub fn new(scores: &'static Scores) -> Option<Self> {
        Some(Self { graph: &scores.graph, order: scores.graph.needed([scores.mask_mod?]) })
    }

    /// The intervals that [`classify`](Self::classify) needs as working memory.
    pub fn room(&self) -> usize {
        self.graph.ids().len()
    }

    /// A region that this calls empty or full is so. One that it calls partial may be anything.
    pub fn classify(
        &self,
        options: &Options,
        extras: &Extras<View<'_>>,
        region: &Region,
        intervals: &mut [Interval],
    ) -> Block {
        let (graph, mut last) = (self.graph, ANY_BOOL);
        for &id in &self.order {
            let (kind, of) = (graph.type_of(id), |operand: Id| intervals[operand.index()]);
            let found = match graph.node(id) {
                Node::Input(input) => Some(region.interval(input)),
                Node::Constant(kind, bits) => Some(from_bits(kind, bits)),
                Node::Argument(kind, argument) => Some(from_bits(kind, argument.bits(options))),
                Node::Load(_, tensor, indices) => {
                    let most = SEARCHED_PER_TOKEN.saturating_mul(region.queries.len() + region.keys.len());
                    load(extras.get(tensor).expect("it was validated"), indices.map(of), most)
                }
                Node::Unary(op, a) => unary(op, of(a)),
                Node::Binary(op, a, b) if kind == Type::Float => of_floats(op, of(a), of(b)),
                Node::Binary(op, a, b) => of_ints(op, of(a), of(b)),
                Node::Compare(comparison, a, b) => compare(comparison, of(a), of(b)),
                Node::Select(condition, a, b) => Some(match of(condition) {
                    [1.0, _] => of(a),
                    [_, 0.0] => of(b),
                    _ => hull(of(a), of(b)),
                }),
            };
            last = fitted(kind, found);
            intervals[id.index()] = last;
        }
        match last {
            [1.0, _] => Block::Full,
            [_, 0.0] => Block::Empty,
            _ => Block::Partial,
        }
    }
}

impl Region {
    fn interval(&self, input: Input) -> Interval {
        let of = |range: &Range<usize>| [range.start as f64, (range.end - 1) as f64];
        match input {
            Input::Sequence => [self.sequence as f64; 2],
            Input::Head => of(&self.heads),
            Input::Query => of(&self.queries),
            Input::Key => of(&self.keys),
            Input::Score | Input::Position | Input::Batch | Input::Row | Input::Slot => {
                unreachable!("no mask_mod has {input:?}")
            }
        }
    }
}

/// An integer that may wrap can be any. A float's ends are rounded as its values are, which keeps their order.
fn fitted(kind: Type, found: Option<Interval>) -> Interval {
    match kind {
        Type::Bool => found.unwrap_or(ANY_BOOL),
        Type::Int => found.filter(|&[least, most]| ANY_INT[0] <= least && most <= ANY_INT[1]).unwrap_or(ANY_INT),
        Type::Float => found.map(|ends| ends.map(|end| f64::from(end as f32))).and_then(finite).unwrap_or(ANY_FLOAT),
    }
}

fn finite(x: Interval) -> Option<Interval> {
    (x[0].is_finite() && x[1].is_finite()).then_some(x)
}

fn from_bits(kind: Type, bits: u32) -> Interval {
    match kind {
        Type::Float => [f32::from_bits(bits).into(); 2],
        Type::Int | Type::Bool => [bits.cast_signed().into(); 2],
    }
}

fn hull(a: Interval, b: Interval) -> Interval {
    [a[0].min(b[0]), a[1].max(b[1])]
}

/// For a function that only rises or only falls with each operand.
fn corners(a: Interval, b: Interval, function: impl Fn(f64, f64) -> f64) -> Interval {
    let [first, second] = a.map(|a| hull([function(a, b[0]); 2], [function(a, b[1]); 2]));
    hull(first, second)
}

fn has_zero([least, most]: Interval) -> bool {
    least <= 0.0 && 0.0 <= most
}

fn unary(op: Unary, x: Interval) -> Option<Interval> {
    let [least, most] = finite(x)?;
    let widened = |[least, most]: Interval| {
        [least - FUNCTION_ERROR * (least.abs() + 1.0), most + FUNCTION_ERROR * (most.abs() + 1.0)]
    };
    // Its slope is at most 1.
    let wave = |function: fn(f64) -> f64| {
        let (middle, reach) = (function(least.midpoint(most)), (most - least) / 2.0);
        let error = FUNCTION_ERROR * least.abs().max(most.abs()).max(1.0);
        [(middle - reach).max(-1.0) - error, (middle + reach).min(1.0) + error]
    };
    Some(match op {
        Unary::Not => [1.0 - most, 1.0 - least],
        Unary::Neg => [-most, -least],
        Unary::Abs => [least.max(-most).max(0.0), most.max(-least)],
        Unary::Exp2 => widened(x.map(f64::exp2)),
        Unary::Log2 => widened(x.map(f64::log2)),
        Unary::Sqrt => x.map(f64::sqrt),
        Unary::Tanh => widened(x.map(f64::tanh)),
        Unary::Sin => wave(f64::sin),
        Unary::Cos => wave(f64::cos),
        Unary::Floor => x.map(f64::floor),
        Unary::Round => x.map(f64::round_ties_even),
        Unary::ToFloat => x,
        Unary::ToInt => x.map(|end| (end as i32).into()),
    })
}

fn of_floats(op: Binary, a: Interval, b: Interval) -> Option<Interval> {
    let (a, b) = (finite(a)?, finite(b)?);
    match op {
        Binary::Add => Some([a[0] + b[0], a[1] + b[1]]),
        Binary::Sub => Some([a[0] - b[1], a[1] - b[0]]),
        Binary::Mul => Some(corners(a, b, |a, b| a * b)),
        Binary::Div => (!has_zero(b)).then(|| corners(a, b, |a, b| a / b)),
        Binary::Min => Some([a[0].min(b[0]), a[1].min(b[1])]),
        Binary::Max => Some([a[0].max(b[0]), a[1].max(b[1])]),
        Binary::FloorDiv | Binary::Mod | Binary::And | Binary::Or | Binary::Xor | Binary::Shl | Binary::Shr => {
            unreachable!("{op:?} gives no float")
        }
    }
}

/// Of integers or bools.
fn of_ints(op: Binary, a: Interval, b: Interval) -> Option<Interval> {
    let exact = |op: Binary, a: f64, b: f64| f64::from(op.of_ints(a as i32, b as i32));
    if a[0] == a[1] && b[0] == b[1] {
        return Some([exact(op, a[0], b[0]); 2]);
    }
    let is_count = 0.0 <= b[0] && b[1] < 32.0;
    match op {
        Binary::Add | Binary::Sub | Binary::Mul | Binary::Div | Binary::Min | Binary::Max => of_floats(op, a, b),
        Binary::FloorDiv => of_floats(Binary::Div, a, b).map(|ends| ends.map(f64::floor)),
        Binary::Mod if b[0] == b[1] && (a[0] / b[0]).floor() == (a[1] / b[0]).floor() => {
            Some(a.map(|end| exact(op, end, b[0])))
        }
        Binary::Mod => Some([(b[0] + 1.0).min(0.0), (b[1] - 1.0).max(0.0)]),
        Binary::And | Binary::Or | Binary::Xor => bitwise(op, a, b),
        Binary::Shl => is_count.then(|| corners(a, b, |a, b| a * f64::from(1u32 << b as u32))),
        Binary::Shr => is_count.then(|| corners(a, b, |a, b| exact(op, a, b))),
    }
}

/// All the numbers in an interval begin with the bits that its ends share.
fn bitwise(op: Binary, a: Interval, b: Interval) -> Option<Interval> {
    let [a, b] = [a, b].map(|ends| {
        let [least, most] = ends.map(|end| end as i32);
        let free = u32::MAX.unbounded_shr((least ^ most).leading_zeros()).cast_signed();
        [least & !free, least | free]
    });
    let results = [[0, 0], [0, 1], [1, 0], [1, 1]].map(|[first, second]| op.of_ints(a[first], b[second]));
    let (always, ever) = results.into_iter().fold((-1, 0), |(always, ever), bits| (always & bits, ever | bits));
    ((always < 0) == (ever < 0)).then(|| [always.into(), ever.into()])
}

fn compare(comparison: Comparison, a: Interval, b: Interval) -> Option<Interval> {
    let (a, b) = (finite(a)?, finite(b)?);
    let (are_one, may_meet) = (a[0] == b[1] && a[1] == b[0], a[0] <= b[1] && b[0] <= a[1]);
    let always_and_ever = match comparison {
        Comparison::Lt | Comparison::Le => [comparison.holds(a[1], b[0]), comparison.holds(a[0], b[1])],
        Comparison::Eq => [are_one, may_meet],
        Comparison::Ne => [!may_meet, !are_one],
    };
    Some(always_and_ever.map(f64::from))
}

/// Searches the elements that these indices reach, unless they are more than `most`.
fn load(tensor: &View<'_>, indices: [Interval; 4], most: usize) -> Option<Interval> {
    let layout = tensor.layout();
    let [first, second, third, last] = std::array::from_fn(|axis| {
        let ([least, most], size) = (indices[axis].map(|end| end as i32), layout.shape()[axis]);
        // Negative indices count from the end.
        if least < 0 && 0 <= most { 0..size } else { resolve_index(least, size)..resolve_index(most, size) + 1 }
    });
    let lines = first.len().checked_mul(second.len())?.checked_mul(third.len())?;
    if lines.checked_mul(last.len())? > most {
        return None;
    }
    let mut found = [f64::INFINITY, f64::NEG_INFINITY];
    for line in 0..lines {
        let (plane, c) = (line / third.len(), third.start + line % third.len());
        let (a, b) = (first.start + plane / second.len(), second.start + plane % second.len());
        if layout.dtype() == DType::I32 && layout.strides()[3] == 1 {
            // SAFETY: the indices were resolved, so these are adjacent elements of the view.
            let run = unsafe {
                let start = tensor.as_ptr().cast::<i32>().offset(layout.offset([a, b, c, last.start]));
                std::slice::from_raw_parts(start, last.len())
            };
            let ends = run.iter().fold([i32::MAX, i32::MIN], |[least, most], &it| [least.min(it), most.max(it)]);
            found = hull(found, ends.map(f64::from));
            continue;
        }
        for index in last.clone() {
            found = hull(found, finite([tensor.get_exactly([a, b, c, index]); 2])?);
            if layout.dtype() == DType::Bool && found == ANY_BOOL {
                return None;
            }
        }
    }
    Some(found)
}
