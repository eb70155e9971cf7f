//! Printing a graph's nodes for the scores that one thread holds of a block.
//!
//! A node is printed when it is first asked for, and once for all the elements that its [`Pattern`] says share it. That
//! hoists whatever depends only on a row, a column or a diagonal.

use std::rc::Rc;

use foldhash::HashMap;
use heedful_core::Extra;
use heedful_core::expr::{Binary, Graph, Id, Input, Node, Type, Unary, Varies};
use heedful_ptx::Val;
use heedful_ptx::instruction::Global;
use heedful_ptx::tile::{Accumulator, Element, Packed, PerRow};

use super::bindings::{Bindings, CapturedInKernel};
use super::coords::{Pattern, ScoreCoords};
use super::operations::{Divisor, Value, quotient_or_rest};
use super::tanh::Tangents;

/// With a longer step between columns, a run of indices could wrap round from one end of an axis to the other.
const LONGEST_STEP: u32 = 1 << 16;

/// A value that must be printed first.
struct Missing(Id, Element);

/// What has been printed for one block. What is printed inside a branch is not there after it, so a branch takes a clone.
#[derive(Clone)]
pub(crate) struct Lowering<'a, 'k> {
    bindings: &'a Bindings<'k>,
    pub(super) graph: &'static Graph,
    coords: ScoreCoords<'k>,
    pub(super) elements: Vec<Element>,
    patterns: Vec<Pattern>,
    /// By node and [class](Pattern::class).
    values: HashMap<(Id, i64), Value<'k>>,
    /// The bits of loads that were started early.
    loaded: HashMap<(Id, i64), Val<'k, u32>>,
    /// `Q·Kᵀ`, and the scale.
    products: Option<(Rc<Accumulator<'k>>, Val<'k, f32>)>,
    bias: Option<Rc<Packed<'k>>>,
    /// Those of the score. Any that have not been printed yet are guessed.
    tangents: Vec<Tangents<'k>>,
    /// See [`pace`](Self::pace).
    paced_scale: Option<Val<'k, f32>>,
}

impl<'a, 'k> Lowering<'a, 'k> {
    pub(crate) fn new(bindings: &'a Bindings<'k>, coords: ScoreCoords<'k>, columns: u32) -> Self {
        let (graph, (values, loaded, products, bias, tangents, paced_scale)) =
            (&bindings.formula.scores().graph, Default::default());
        let (elements, patterns) = (Element::all(columns).collect(), coords.patterns(bindings.formula));
        Self { bindings, graph, coords, elements, patterns, values, loaded, products, bias, tangents, paced_scale }
    }

    /// Starts those of the loads that `results` need whose indices are the same along a row, or step evenly along it.
    /// It branches. `tiled` is a tensor that arrives in another way.
    pub(crate) fn start_loads(&mut self, results: impl IntoIterator<Item = Id>, tiled: Option<Extra>) {
        for id in self.graph.needed(results) {
            let Node::Load(kind, tensor, indices) = self.graph.node(id) else { continue };
            let bytes = self.bindings.element_bytes(kind, tensor);
            let steps = indices.map(|index| self.pattern(index).steps[1]);
            let moving: Vec<_> =
                (0..4).filter(|&axis| steps[axis] != Some(0)).map(|axis| (axis, steps[axis])).collect();
            let (captured, classes) = (self.bindings.tensors[&tensor], self.classes(id));
            let bits = match moving[..] {
                _ if tiled == Some(tensor) => continue,
                [] => self.addresses(&captured, indices, &classes).into_iter().map(|it| it.load_bits(bytes)).collect(),
                [(axis, Some(step))] if step.unsigned_abs() <= LONGEST_STEP => {
                    self.load_run(&captured, indices, (axis, step), &classes, bytes)
                }
                _ => continue,
            };
            for (element, bits) in classes.into_iter().zip(bits) {
                self.loaded.insert(self.key(id, element), bits);
            }
        }
    }

    /// Gives it the block's `Q·Kᵀ` with the scale, its bias if that came as a tile, and the tangents of the score.
    pub(super) fn set_products(
        &mut self,
        (products, scale): (&Accumulator<'k>, Val<'k, f32>),
        bias: Option<Packed<'k>>,
        tangents: Vec<Tangents<'k>>,
    ) {
        (self.products, self.bias) = (Some((Rc::new(products.snapshot()), scale)), bias.map(Rc::new));
        self.tangents = tangents;
    }

    /// Prints all the tangents, each for the whole block at once. It branches.
    pub(super) fn print_tangents(&mut self) {
        for tangents in self.tangents.clone() {
            let classes = self.classes(tangents.node);
            let terms: Vec<_> = classes.iter().map(|&element| self.term(&tangents, element)).collect();
            for (element, tangent) in classes.into_iter().zip(tangents.of_block(&terms)) {
                self.values.insert(self.key(tangents.node, element), Value::Float(tangent));
            }
        }
    }

    /// Whether this lane has met a tangent that a guess gets wrong.
    pub(crate) fn is_in_doubt(&self) -> Val<'k, bool> {
        let none = self.coords.span.index.kernel().value(false);
        self.tangents.iter().fold(none, |any, tangents| any | tangents.are_in_doubt())
    }

    /// Makes the scores that are printed next wait for `earlier`, if that is finite, and else makes them NaN.
    ///
    /// The assembler would start all of a block's scores before any exponential, so that neither hid the other.
    pub(crate) fn pace(&mut self, earlier: Val<'k, f32>) {
        self.paced_scale = self.products.as_ref().map(|&(_, scale)| earlier.mul_add(0.0, scale));
        let zero = earlier * 0.0;
        self.tangents.iter_mut().for_each(|tangents| tangents.paced_zero = Some(zero));
    }

    /// The score times the `gain` of its exponential, as two factors. A tangent takes the gain into its polynomial.
    pub(crate) fn exponent(&mut self, element: Element, gain: Val<'k, f32>) -> [Val<'k, f32>; 2] {
        let (score, _) = self.bindings.formula.results();
        let Some(tangents) = self.tangents.iter().find(|it| it.node == score).cloned() else {
            return [self.float(score, element), gain];
        };
        let term = self.term(&tangents, element);
        [term, tangents.guess(term, true)]
    }

    pub(crate) fn holds(&mut self, id: Id, element: Element) -> Val<'k, bool> {
        self.value(id, element).bool()
    }

    pub(super) fn float(&mut self, id: Id, element: Element) -> Val<'k, f32> {
        self.value(id, element).float()
    }

    pub(super) fn pattern(&self, id: Id) -> Pattern {
        self.patterns[id.index()]
    }

    /// One element for each value that a node has.
    pub(super) fn classes(&self, id: Id) -> Vec<Element> {
        let mut seen = foldhash::HashSet::default();
        self.elements.iter().copied().filter(|&element| seen.insert(self.key(id, element))).collect()
    }

    /// Where a load by `indices` reads in `tensor`, for each of `elements`.
    pub(super) fn addresses(
        &mut self,
        tensor: &CapturedInKernel<'k>,
        indices: [Id; 4],
        elements: &[Element],
    ) -> Vec<Val<'k, Global>> {
        let starts = self.row_starts(tensor, indices);
        let moving: Vec<_> = (0..4).filter(|&axis| !self.pattern(indices[axis]).is_same_in_row()).collect();
        let address = |&element: &Element| {
            moving.iter().fold(starts[element.row], |address, &axis| {
                address.offset(tensor.offset(axis, self.value(indices[axis], element).int()))
            })
        };
        elements.iter().map(address).collect()
    }

    /// The part of each row's addresses that is the same along it.
    fn row_starts(&mut self, tensor: &CapturedInKernel<'k>, indices: [Id; 4]) -> PerRow<Val<'k, Global>> {
        let fixed: Vec<_> = self.axes(indices).filter(|&axis| self.pattern(indices[axis]).is_same_in_row()).collect();
        [0, 1].map(|row| {
            fixed.iter().fold(tensor.first, |address, &axis| {
                address.offset(tensor.offset(axis, self.value(indices[axis], Element { row, rank: 0 }).int()))
            })
        })
    }

    /// Those whose index is not the constant 0.
    fn axes(&self, indices: [Id; 4]) -> impl Iterator<Item = usize> + use<> {
        let graph = self.graph;
        (0..4).filter(move |&axis| graph.node(indices[axis]) != Node::Constant(Type::Int, 0))
    }

    /// Loads along an axis whose index takes a constant step from column to column. Where a warp's indices all lie inside
    /// it, they need no clamps, and along the last axis they need no arithmetic at all.
    fn load_run(
        &mut self,
        tensor: &CapturedInKernel<'k>,
        indices: [Id; 4],
        (axis, step): (usize, i32),
        elements: &[Element],
        bytes: u32,
    ) -> Vec<Val<'k, u32>> {
        let (k, starts, stride) = (tensor.first.kernel(), self.row_starts(tensor, indices), tensor.byte_strides[axis]);
        let firsts = [0, 1].map(|row| self.value(indices[axis], Element { row, rank: 0 }).int());
        // Both rows are one run if the second is only a step further along it.
        let is_one_start = (0..4).all(|other| other == axis || self.pattern(indices[other]).is_same_throughout());
        let down =
            self.pattern(indices[axis]).steps[0].filter(|down| is_one_start && down.unsigned_abs() <= LONGEST_STEP);
        let places: Vec<_> = (elements.iter().map(|element| (element.row, step * element.column())))
            .map(|(row, across)| down.map_or((row, across), |down| (0, across + down * row as i32)))
            .collect();
        let (stride, mut is_inside) =
            if axis == 3 { (k.value(i64::from(bytes)), stride.eq(i64::from(bytes))) } else { (stride, k.value(true)) };
        for (row, first) in firsts.into_iter().enumerate() {
            let own = places.iter().filter(|place| place.0 == row).map(|place| place.1);
            for end in own.clone().min().into_iter().chain(own.max()) {
                is_inside = is_inside & tensor.has(axis, first + end);
            }
        }
        let bits: Vec<_> = elements.iter().map(|_| k.var(0u32)).collect();
        let load = |address: &dyn Fn(usize, i32) -> Val<'k, Global>| {
            for (bits, &(row, further)) in bits.iter().zip(&places) {
                bits.set(address(row, further).load_bits(bytes));
            }
        };
        k.if_((!is_inside).in_any_lane().uniform(), || {
            load(&|row, further| starts[row].offset(tensor.offset(axis, firsts[row] + further)));
        })
        .otherwise(|| {
            let starts = [0, 1].map(|row| {
                starts[row].offset(if axis == 3 {
                    firsts[row].cast::<u32>().mul_wide(bytes)
                } else {
                    firsts[row].widen() * stride
                })
            });
            load(&|row, further| starts[row].offset(stride * i64::from(further)));
        });
        bits.iter().map(|bits| bits.get()).collect()
    }

    fn term(&mut self, tangents: &Tangents<'k>, element: Element) -> Val<'k, f32> {
        self.product(tangents.term, element).unwrap_or_else(|| self.float(tangents.term, element))
    }

    /// An element of `Q·Kᵀ`, if the node is the score.
    fn product(&self, id: Id, element: Element) -> Option<Val<'k, f32>> {
        let (products, _) = self.products.as_ref().filter(|_| self.graph.node(id) == Node::Input(Input::Score))?;
        Some(products.get(element))
    }

    fn key(&self, id: Id, element: Element) -> (Id, i64) {
        (id, self.pattern(id).class(element))
    }

    /// It keeps a stack of its own, since a graph may be a thousand nodes deep.
    fn value(&mut self, id: Id, element: Element) -> Value<'k> {
        let mut pending = vec![Missing(id, element)];
        while let Some(&Missing(id, element)) = pending.last() {
            match self.known(id, element).or_else(|_| self.print(id, element)) {
                Ok(value) => _ = (self.values.insert(self.key(id, element), value), pending.pop()),
                Err(missing) => pending.push(missing),
            }
        }
        self.values[&self.key(id, element)]
    }

    fn known(&self, id: Id, element: Element) -> Result<Value<'k>, Missing> {
        self.values.get(&self.key(id, element)).copied().ok_or(Missing(id, element))
    }

    fn print(&self, id: Id, element: Element) -> Result<Value<'k>, Missing> {
        let (k, graph, decides) = (self.coords.span.index.kernel(), self.graph, self.graph.decides(id));
        let of = |operand| self.known(operand, element);
        if let (Type::Int, Some((anchor, further))) = (graph.type_of(id), self.anchor(id, element)) {
            return Ok(Value::Int(self.known(id, anchor)?.int() + further));
        }
        Ok(match graph.node(id) {
            Node::Input(Input::Score) => {
                let [product, scale] = self.factors(id, element)?.expect("it is a product");
                Value::Float(product * scale)
            }
            Node::Input(input) => Value::Int(self.coords.input(input, element.row)),
            Node::Constant(kind, bits) => Value::from_bits(kind, k.value(bits)),
            Node::Argument(kind, argument) => Value::from_bits(kind, self.bindings.scalars[&argument]),
            Node::Load(kind, tensor, indices) => match (&self.bias, self.loaded.get(&self.key(id, element))) {
                (Some(tile), _) if tensor == Extra::Bias => Value::Float(tile.get(element)),
                (_, Some(&bits)) => self.bindings.decode(kind, tensor, bits),
                (_, None) => {
                    let (captured, at) = (&self.bindings.tensors[&tensor], self.axes(indices));
                    let at = at.map(|axis| Ok((axis, of(indices[axis])?.int()))).collect::<Result<Vec<_>, _>>()?;
                    let address =
                        at.into_iter().fold(captured.first, |it, (axis, at)| it.offset(captured.offset(axis, at)));
                    self.bindings.decode(kind, tensor, address.load_bits(self.bindings.element_bytes(kind, tensor)))
                }
            },
            // Conversions run at a fraction of the rate of additions.
            Node::Unary(Unary::ToFloat, a) if !decides && self.is_distance(a) => match self.anchor(a, element) {
                Some((anchor, further)) => Value::Float(self.known(id, anchor)?.float() + further as f32),
                None => of(a)?.unary(Unary::ToFloat, decides),
            },
            Node::Unary(Unary::Tanh, a) => match self.tangents.iter().find(|it| it.node == id) {
                Some(tangents @ &Tangents { term, .. }) => {
                    let term = self.product(term, element).map_or_else(|| of(term).map(Value::float), Ok)?;
                    Value::Float(term * tangents.guess(term, false))
                }
                None => of(a)?.unary(Unary::Tanh, decides),
            },
            Node::Unary(op, a) => of(a)?.unary(op, decides),
            Node::Binary(op @ (Binary::Add | Binary::Sub), a, b) if graph.type_of(id) == Type::Float && !decides => {
                self.fused(op == Binary::Sub, [a, b], element)?
            }
            Node::Binary(op @ (Binary::FloorDiv | Binary::Mod), a, b) => self.divided(op, of(a)?, of(b)?, b),
            Node::Binary(op, a, b) => of(a)?.binary(op, of(b)?, decides),
            Node::Compare(comparison, a, b) => of(a)?.compare(comparison, of(b)?),
            Node::Select(condition, a, b) => of(condition)?.select(of(a)?, of(b)?),
        })
    }

    /// An earlier element, and the constant by which an integer at `element` exceeds that one's.
    fn anchor(&self, id: Id, element: Element) -> Option<(Element, i32)> {
        let [per_row, per_column] = self.pattern(id).steps;
        let down = per_row.filter(|_| element.row == 1);
        let across = per_column.filter(|_| element.rank > 0).map(|step| step.wrapping_mul(element.column()));
        let row = if down.is_some() { 0 } else { element.row };
        let rank = if across.is_some() { 0 } else { element.rank };
        down.or(across).map(|_| (Element { row, rank }, down.unwrap_or(0).wrapping_add(across.unwrap_or(0))))
    }

    /// Whether an integer is an input or the difference of two, which cannot wrap.
    fn is_distance(&self, id: Id) -> bool {
        let is_input = |id| matches!(self.graph.node(id), Node::Input(_));
        is_input(id) || matches!(self.graph.node(id), Node::Binary(Binary::Sub, a, b) if is_input(a) && is_input(b))
    }

    /// Those of a float that is a product.
    fn factors(&self, id: Id, element: Element) -> Result<Option<[Val<'k, f32>; 2]>, Missing> {
        if let Node::Binary(Binary::Mul, a, b) = self.graph.node(id) {
            return Ok(Some([self.known(a, element)?.float(), self.known(b, element)?.float()]));
        }
        Ok(self
            .product(id, element)
            .zip(self.products.as_ref())
            .map(|(product, &(_, scale))| [product, self.paced_scale.unwrap_or(scale)]))
    }

    /// A sum or a difference, in one instruction with a product that it takes. The choice depends on the graph alone, so
    /// that every kernel gives a score the same bits.
    fn fused(&self, subtracts: bool, operands: [Id; 2], element: Element) -> Result<Value<'k>, Missing> {
        let is_product = |id| matches!(self.graph.node(id), Node::Binary(Binary::Mul, ..) | Node::Input(Input::Score));
        let products =
            [1, 0].into_iter().filter(|&nth| is_product(operands[nth]) && !self.graph.decides(operands[nth]));
        let Some(nth) = products.max_by_key(|&nth| self.graph.varies(operands[nth]).with(Varies::SCORE)) else {
            let (a, b) = (self.known(operands[0], element)?.float(), self.known(operands[1], element)?.float());
            return Ok(Value::Float(if subtracts { a - b } else { a + b }));
        };
        let addend = self.known(operands[1 - nth], element)?.float();
        let [left, right] = self.factors(operands[nth], element)?.expect("it is a product");
        Ok(Value::Float(match (subtracts, nth) {
            (false, _) => left.mul_add(right, addend),
            (true, 0) => left.mul_add(right, -addend),
            (true, _) => (-left).mul_add(right, addend),
        }))
    }

    /// A quotient or a remainder, with no division if the host knows the `divisor`.
    fn divided(&self, op: Binary, a: Value<'k>, b: Value<'k>, divisor: Id) -> Value<'k> {
        let quotient = if let Node::Argument(_, argument) = self.graph.node(divisor) {
            self.bindings.divisors[&argument].divide(a.int())
        } else if let Node::Constant(_, bits) = self.graph.node(divisor) {
            match bits.cast_signed() {
                1.. if bits.is_power_of_two() => a.int() >> bits.ilog2() as i32,
                divisor => Divisor::new(divisor).constant(a.int().kernel()).divide(a.int()),
            }
        } else {
            return a.binary(op, b, false);
        };
        Value::Int(quotient_or_rest(op, a.int(), b.int(), quotient))
    }
}
