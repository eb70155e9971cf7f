//! From a graph to the programs that the kernels run.
//!
//! Some common shapes become one step, but each sum and product in a score is still rounded on its own. So the nodes
//! that [decide](heedful_core::expr::Graph::decides) are rounded correctly, and both passes have the same scores.

use std::collections::HashMap;
use std::sync::{LazyLock, PoisonError, RwLock};

use heedful_core::expr::{Binary, Graph, Id, Input, Interned, MaskBounds, Node, Scores, Type, Unary, Varies};
use heedful_core::{Block, Extra};

use super::program::{Draft, Lanewise, Op, Program, Run, Shape, Value};

const MUL: Lanewise = Lanewise::FloatBinary(Binary::Mul);

/// All the programs of one set of options.
#[derive(Debug)]
pub(crate) struct Programs {
    /// These three write the offsets of a tile whose blocks are full, partial, or of several kinds. With none, they
    /// are zero.
    pub of_full: Option<Program>,
    pub of_partial: Option<Program>,
    pub of_mixed: Program,
    /// Whether an offset can be other than 0 or -∞.
    pub has_terms: bool,
    pub transform: Option<Transform>,
    /// Each takes a tile of products and one of dS, and adds to this tensor's gradient.
    pub gradients: Vec<(Extra, Program)>,
    pub bounds: Option<MaskBounds>,
    /// The most numbers in the registers of any.
    pub(super) floats: usize,
}

/// Turns a tile of products into scores that lack their offsets.
#[derive(Debug)]
pub(crate) struct Transform {
    pub alone: Program,
    /// It also writes a tile of slopes. There is none if they are 1.
    pub with_slope: Option<Program>,
    /// As [`Program::ignores_places`].
    pub ignores_places: bool,
}

impl Programs {
    /// They are made once, and kept as their graph is. A block mask alone has no graph.
    pub(crate) fn of(scores: Option<Interned<Scores>>) -> &'static Self {
        type Made = HashMap<Option<Interned<Scores>>, &'static Programs>;
        static MADE: LazyLock<RwLock<Made>> = LazyLock::new(RwLock::default);
        let made = MADE.read().unwrap_or_else(PoisonError::into_inner).get(&scores).copied();
        made.unwrap_or_else(|| {
            let programs = Self::new(scores.map(Interned::get));
            MADE.write().unwrap_or_else(PoisonError::into_inner).entry(scores).or_insert_with(|| Box::leak(programs))
        })
    }

    fn new(scores: Option<&'static Scores>) -> Box<Self> {
        let mut it = Lowering::new(scores.map(|scores| &scores.graph));
        let [mask, mask_mod] = scores.map_or([None; 2], |scores| [scores.mask, scores.mask_mod].map(|id| it.some(id)));
        let (transform, terms) = scores.map_or((None, None), |scores| it.transform_and_terms(scores));

        let [is_full, is_partial] =
            [Block::Full, Block::Partial].map(|block| it.draft.push(Op::IsBlock(block), Shape::ALL, &[]));
        let asked = mask_mod.map_or(is_partial, |shows| it.ints(Binary::And, is_partial, shows));
        let in_mixed = it.ints(Binary::Or, is_full, asked);
        let [of_full, of_partial, of_mixed] = [None, mask_mod, Some(in_mixed)].map(|shows| {
            let offsets = it.offsets(terms, [mask, shows])?;
            Some(it.draft.program(&[offsets], &[]))
        });
        let of_mixed = of_mixed.expect("it has a condition");
        let gradients = scores.map_or_else(Vec::new, |scores| it.gradients(scores));

        let transforms = transform.iter().flat_map(|it| it.with_slope.iter().chain([&it.alone]));
        let all = transforms.chain(gradients.iter().map(|(_, program)| program)).chain(&of_full).chain(&of_partial);
        let floats = all.fold(of_mixed.floats, |most, program| most.max(program.floats));
        let (has_terms, bounds) = (terms.is_some(), scores.and_then(MaskBounds::new));
        Box::new(Self { of_full, of_partial, of_mixed, has_terms, transform, gradients, bounds, floats })
    }
}

/// An integer that rises or falls by one from each key to the next.
#[derive(Clone, Copy)]
struct Ramp {
    /// At the tile's first key.
    first: Value,
    falls: bool,
}

struct Lowering {
    draft: Draft,
    /// For each node.
    values: Vec<Value>,
    ramps: HashMap<Value, Ramp>,
    /// Those of each product, whichever step makes it.
    factors: HashMap<Value, [Value; 2]>,
    /// The scaled product.
    score: Value,
}

impl Lowering {
    fn new(graph: Option<&Graph>) -> Self {
        let mut draft = Draft::new();
        let factor = draft.push(Op::ProductFactor, Shape::ONE, &[]);
        let score = draft.push(Op::Lanewise(MUL), Shape::ONE, &[Draft::TILES[0], factor]);
        let mut lowering = Self { draft, values: Vec::new(), ramps: HashMap::new(), factors: HashMap::new(), score };
        for (graph, id) in graph.into_iter().flat_map(|graph| graph.ids().map(move |id| (graph, id))) {
            let value = lowering.node(graph, id);
            lowering.values.push(value);
        }
        lowering
    }

    fn of(&self, id: Id) -> Value {
        self.values[id.index()]
    }

    fn some(&self, id: Option<Id>) -> Option<Value> {
        id.map(|id| self.of(id))
    }

    fn constant(&mut self, bits: u32) -> Value {
        self.draft.push(Op::Constant(bits), Shape::ONE, &[])
    }

    fn lanewise(&mut self, op: Lanewise, from: &[Value]) -> Value {
        self.draft.push(Op::Lanewise(op), Shape::ONE, from)
    }

    fn node(&mut self, graph: &Graph, id: Id) -> Value {
        let is_float = |id| graph.type_of(id) == Type::Float;
        match graph.node(id) {
            Node::Input(input) => self.input(input),
            Node::Constant(Type::Bool, bit) => self.constant(bit.wrapping_neg()),
            Node::Constant(Type::Int | Type::Float, bits) => self.constant(bits),
            Node::Argument(Type::Bool, argument) => {
                let bit = self.draft.push(Op::Argument(argument), Shape::ONE, &[]);
                self.lanewise(Lanewise::IntUnary(Unary::Neg), &[bit])
            }
            Node::Argument(Type::Int | Type::Float, argument) => {
                self.draft.push(Op::Argument(argument), Shape::ONE, &[])
            }
            Node::Load(kind, tensor, indices) => {
                let (run, [a, b, c, d]) = self.indices(indices);
                let operands = [a, b, c, d, self.constant(u32::MAX), self.constant(0)];
                let shape = if run.is_some() { Shape::KEYS } else { Shape::ONE };
                self.draft.push(Op::Load(tensor, run), shape, &operands[..if kind == Type::Bool { 6 } else { 4 }])
            }
            Node::Unary(op, a) if is_float(a) => self.float_unary(op, self.of(a)),
            Node::Unary(op, a) => self.int_unary(op, self.of(a)),
            Node::Binary(op, a, b) if is_float(a) => self.floats(op, self.of(a), self.of(b)),
            Node::Binary(op, a, b) => match (op, graph.node(b)) {
                (Binary::FloorDiv, Node::Constant(_, divisor @ ..0x8000_0000)) if divisor.is_power_of_two() => {
                    let count = self.constant(divisor.ilog2());
                    self.ints(Binary::Shr, self.of(a), count)
                }
                (Binary::Mod, Node::Constant(_, divisor @ ..0x8000_0000)) if divisor.is_power_of_two() => {
                    let low_bits = self.constant(divisor - 1);
                    self.ints(Binary::And, self.of(a), low_bits)
                }
                _ => self.ints(op, self.of(a), self.of(b)),
            },
            Node::Compare(comparison, a, b) => {
                let op = if is_float(a) { Lanewise::FloatCompare } else { Lanewise::IntCompare };
                self.lanewise(op(comparison), &[self.of(a), self.of(b)])
            }
            Node::Select(condition, a, b) => self.lanewise(Lanewise::Select, &[condition, a, b].map(|id| self.of(id))),
        }
    }

    fn input(&mut self, input: Input) -> Value {
        let mut shaped = |shape| self.draft.push(Op::Input(input), shape, &[]);
        match input {
            Input::Score => self.score,
            Input::Sequence | Input::Batch => shaped(Shape::ONE),
            Input::Head | Input::Query | Input::Position | Input::Row => shaped(Shape::ROWS),
            Input::Key | Input::Slot => {
                let [value, first] = [Shape::KEYS, Shape::ONE].map(shaped);
                self.ramps.insert(value, Ramp { first, falls: false });
                value
            }
        }
    }

    fn int_unary(&mut self, op: Unary, a: Value) -> Value {
        if op == Unary::Neg {
            let zero = self.constant(0);
            return self.ints(Binary::Sub, zero, a);
        }
        match self.draft.operands::<2>(a, Lanewise::IntBinary(Binary::Sub)) {
            Some(terms) if op == Unary::Abs => self.lanewise(Lanewise::Distance, &terms),
            _ => self.lanewise(Lanewise::IntUnary(op), &[a]),
        }
    }

    fn ints(&mut self, op: Binary, a: Value, b: Value) -> Value {
        let value = self.lanewise(Lanewise::IntBinary(op), &[a, b]);
        let (firsts, falls) = match (op, [a, b].map(|it| (self.ramps.get(&it), self.draft.shape(it).keys))) {
            (Binary::Add | Binary::Sub, [(Some(ramp), _), (_, false)]) => ([ramp.first, b], ramp.falls),
            (Binary::Add | Binary::Sub, [(_, false), (Some(ramp), _)]) => {
                ([a, ramp.first], ramp.falls != (op == Binary::Sub))
            }
            _ => return value,
        };
        let first = self.lanewise(Lanewise::IntBinary(op), &firsts);
        self.ramps.insert(value, Ramp { first, falls });
        value
    }

    fn float_unary(&mut self, op: Unary, a: Value) -> Value {
        match (op, self.factors.get(&a).copied()) {
            (Unary::Tanh, Some(factors)) => self.lanewise(Lanewise::TanhOfProduct, &factors),
            // The sign goes to a factor that has fewer values.
            (Unary::Neg, Some([small, other] | [other, small])) if self.draft.shape(small) != self.draft.shape(a) => {
                let negated = self.lanewise(Lanewise::FloatUnary(op), &[small]);
                self.product(other, negated)
            }
            _ => self.lanewise(Lanewise::FloatUnary(op), &[a]),
        }
    }

    fn floats(&mut self, op: Binary, a: Value, b: Value) -> Value {
        if op == Binary::Mul { self.product(a, b) } else { self.lanewise(Lanewise::FloatBinary(op), &[a, b]) }
    }

    fn product(&mut self, a: Value, b: Value) -> Value {
        let value = self.scaled(a, b).or_else(|| self.scaled(b, a)).unwrap_or_else(|| self.lanewise(MUL, &[a, b]));
        self.factors.insert(value, [a, b]);
        value
    }

    /// `value · scale`, if there is a step for such a value.
    fn scaled(&mut self, value: Value, scale: Value) -> Option<Value> {
        let draft = &self.draft;
        let difference = |value| {
            let [integer] = draft.operands(value, Lanewise::IntUnary(Unary::ToFloat))?;
            draft.operands(integer, Lanewise::IntBinary(Binary::Sub))
        };
        let distance = || difference(draft.operands::<1>(value, Lanewise::FloatUnary(Unary::Abs))?[0]);
        let shapes = [(Lanewise::ScaledDifference, difference(value)), (Lanewise::ScaledDistance, distance())];
        if let Some((op, [a, b])) = shapes.into_iter().find_map(|(op, operands)| Some((op, operands?))) {
            return Some(self.lanewise(op, &[a, b, scale]));
        }

        // `tanh(x · c) · scale` keeps its relative accuracy where `x · c` underflows, as under a huge soft cap.
        let factors = draft.operands(value, Lanewise::TanhOfProduct);
        let [x, c] = factors.filter(|&[_, c]| draft.shape(c) | draft.shape(scale) == Shape::ONE)?;
        let mut both = self.lanewise(MUL, &[scale, c]);
        for (op, limit) in [(Binary::Min, f32::MAX), (Binary::Max, f32::MIN)] {
            let limit = self.constant(limit.to_bits());
            both = self.lanewise(Lanewise::FloatBinary(op), &[limit, both]);
        }
        Some(self.lanewise(Lanewise::ProductOrElse, &[value, scale, x, both]))
    }

    /// The programs of a transform that is `tanh(score · c) · scale`, as the soft cap is. Each has one step on the
    /// tile.
    fn scaled_tanh(&mut self, transformed: Value) -> Option<(Program, Option<Program>)> {
        let [tanh, scale, x, both] = self.draft.operands(transformed, Lanewise::ProductOrElse)?;
        let [_, c] = self.draft.operands(tanh, Lanewise::TanhOfProduct)?;
        let [product, factor] = self.draft.operands(x, MUL).filter(|_| x == self.score)?;
        let operands = [product, factor, c, scale, both, Draft::TILES[1]];
        let values = [
            self.lanewise(Lanewise::ScaledTanh, &operands[..5]),
            self.lanewise(Lanewise::ScaledTanhAndSlope, &operands),
        ];
        let [alone, with_slope] = values.map(|value| self.draft.program(&[value], &[]));
        Some((alone, Some(with_slope)))
    }

    /// A load's operands, and whether its elements lie in runs.
    fn indices(&self, indices: [Id; 4]) -> (Option<Run>, [Value; 4]) {
        let mut indices = indices.map(|id| self.of(id));
        let mut varying = (0..4).filter(|&axis| self.draft.shape(indices[axis]).keys);
        let (Some(axis), None) = (varying.next(), varying.next()) else { return (None, indices) };
        let Some(&Ramp { first, falls }) = self.ramps.get(&indices[axis]) else { return (None, indices) };
        indices[axis] = first;
        (Some(Run { axis: axis as u8, falls }), indices)
    }

    /// Splits the score into what needs the product, and what is added to that.
    fn transform_and_terms(&mut self, scores: &Scores) -> (Option<Transform>, Option<Value>) {
        let Scores { graph, transformed, offset, slope, .. } = scores;
        let [has_score, lacks_score] = [true, false].map(|has| move |id| graph.varies(id).with(Varies::SCORE) == has);
        // A function's last term becomes the offset, unless there is one, with which it would be regrouped.
        let (transformed, terms) = match (graph.node(*transformed), *offset) {
            (Node::Binary(Binary::Add, rest, term) | Node::Binary(Binary::Add, term, rest), None)
                if has_score(rest) && lacks_score(term) =>
            {
                (self.of(rest), Some(self.of(term)))
            }
            (Node::Binary(Binary::Sub, rest, term), None) if has_score(rest) && lacks_score(term) => {
                (self.of(rest), Some(self.float_unary(Unary::Neg, self.of(term))))
            }
            _ => (self.of(*transformed), self.some(*offset)),
        };
        let transform = (transformed != self.score).then(|| {
            let (alone, with_slope) = self.scaled_tanh(transformed).unwrap_or_else(|| {
                let with_slope = slope.map(|slope| self.draft.program(&[transformed, self.of(slope)], &[]));
                (self.draft.program(&[transformed], &[]), with_slope)
            });
            Transform { ignores_places: alone.ignores_places(), alone, with_slope }
        });
        (transform, terms)
    }

    /// `terms` where the conditions hold, and -∞ elsewhere. `None` is zero.
    fn offsets(&mut self, terms: Option<Value>, conditions: [Option<Value>; 2]) -> Option<Value> {
        let Some(shows) = conditions.into_iter().flatten().reduce(|a, b| self.ints(Binary::And, a, b)) else {
            return terms;
        };
        let [zero, hidden] = [0.0, f32::NEG_INFINITY].map(|number| self.constant(number.to_bits()));
        let shown = terms.unwrap_or(zero);
        let in_load = self.draft.select_in_load(shows, [shown, hidden]);
        Some(in_load.unwrap_or_else(|| self.lanewise(Lanewise::Select, &[shows, shown, hidden])))
    }

    fn gradients(&mut self, scores: &Scores) -> Vec<(Extra, Program)> {
        let (one, ds) = (self.constant(1f32.to_bits()), Draft::TILES[1]);
        let of_tensor = |tensor: Extra| {
            let sums = scores.partials.iter().filter(|partial| partial.tensor == tensor).map(|partial| {
                let (slope, (run, [a, b, c, d])) = (self.of(partial.slope), self.indices(partial.indices));
                let term = if slope == one { ds } else { self.lanewise(Lanewise::ProductUnlessZero, &[ds, slope]) };
                self.draft.push_effect(Op::Sum(run), &[a, b, c, d, term])
            });
            let sums: Vec<_> = sums.collect();
            (!sums.is_empty()).then(|| (tensor, self.draft.program(&[], &sums)))
        };
        Extra::ALL.into_iter().filter_map(of_tensor).collect()
    }
}
