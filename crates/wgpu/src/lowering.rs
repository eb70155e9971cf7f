//! Writing a call's [`Scores`] as functions of WGSL, each of one score.
//!
//! | Function | Gives |
//! |---|---|
//! | `row_terms(at)` | all that does not depend on the key, which the others take |
//! | `mask_shows`, `mask_mod_shows` | whether that mask shows the key |
//! | `score_of` | S, its slope, and whether it is −∞ |
//! | `add_partials`, `flush_partials` | nothing: they add to the gradients of tensors |
//!
//! What they call is in `shaders/functions`.

use std::collections::BTreeSet;

use heedful_core::Extra;
use heedful_core::expr::{Binary, Comparison, Graph, Id, Input, Node, Partial, Scores, Type, Unary, Varies};

/// What a kernel needs of a graph, besides its masks and its score.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Lowering {
    pub slope: bool,
    pub partials: bool,
    /// Whether the soft cap, which is then all that transforms a score, applies only if `params.has_softcap`.
    pub softcap_is_optional: bool,
}

/// The field of `params` that holds a [`Node::Argument`].
pub(crate) fn argument_name(id: Id) -> String {
    format!("argument_{}", id.index())
}

impl Lowering {
    /// The text, with directives.
    pub(crate) fn of(self, scores: &Scores) -> String {
        let optional_cap = self.softcap_is_optional.then_some(scores.transformed);
        let writer = Writer { graph: &scores.graph, optional_cap };
        let slope = scores.slope.filter(|_| self.slope);
        let partials = if self.partials { &scores.partials[..] } else { &[] };
        let results = [Some(scores.score), slope, scores.mask, scores.mask_mod].into_iter().flatten();
        let needed = scores.graph.needed(results.chain(partials.iter().flat_map(operands_of)));
        [
            writer.declarations(&needed),
            writer.row_terms(&needed),
            writer.mask("mask_shows", scores.mask),
            writer.mask("mask_mod_shows", scores.mask_mod),
            writer.score(scores, slope),
            writer.partials(partials),
        ]
        .concat()
    }
}

fn operands_of(partial: &Partial) -> impl Iterator<Item = Id> + use<> {
    partial.indices.into_iter().chain([partial.slope])
}

struct Writer<'a> {
    graph: &'a Graph,
    optional_cap: Option<Id>,
}

impl Writer<'_> {
    fn declarations(&self, needed: &[Id]) -> String {
        let declare = |&id: &Id| match self.graph.node(id) {
            Node::Argument(..) => Some(format!("@argument({}: u32)\n", argument_name(id))),
            Node::Load(_, tensor, _) => Some(format!("@input({tensor})\n")),
            Node::Input(_) | Node::Constant(..) | Node::Unary(..) | Node::Binary(..) => None,
            Node::Compare(..) | Node::Select(..) => None,
        };
        needed.iter().filter_map(declare).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// A load that depends on the key has a term too: where it starts, along the axes that do not.
    fn row_terms(&self, needed: &[Id]) -> String {
        let (mut fields, mut body) = (String::new(), String::new());
        for &id in needed.iter().filter(|&&id| self.is_computed(id)) {
            let (name, kind, value) = if !self.is_per_key(id) {
                (format!("n{}", id.index()), type_name(self.graph.type_of(id)), self.operation(id))
            } else if let Node::Load(_, tensor, indices) = self.graph.node(id) {
                (format!("start{}", id.index()), "u32", self.start_of_load(tensor, indices))
            } else {
                continue;
            };
            fields += &format!("{name}: {kind}, ");
            body += &format!("terms.{name} = {value};\n");
        }
        // A struct cannot be empty.
        let terms = format!("struct RowTerms {{ {fields}unused: u32 }}\n");
        format!("{terms}fn row_terms(at: Place) -> RowTerms {{\nvar terms: RowTerms;\n{body}return terms;\n}}\n")
    }

    fn mask(&self, name: &str, shows: Option<Id>) -> String {
        let (body, shows) = (self.body(shows), shows.map_or("true".into(), |shows| self.value(shows)));
        format!("fn {name}(terms: RowTerms, at: Place) -> bool {{\n{body}return {shows};\n}}\n")
    }

    fn score(&self, scores: &Scores, slope: Option<Id>) -> String {
        let body = self.body([scores.score].into_iter().chain(slope));
        let slope = match (slope.map(|slope| self.value(slope)), self.optional_cap) {
            (None, _) => "1.0".into(),
            (Some(slope), None) => slope,
            (Some(slope), Some(_)) => if_capped(&slope, "1.0"),
        };
        // Each term hides the key alone, since the other may be NaN.
        let terms = scores.key.score_mod.map(|_| scores.transformed).into_iter().chain(scores.offset);
        let is_seen: String =
            terms.map(|term| format!(" & (bits_of({}) != MINUS_INFINITY)", self.value(term))).collect();
        let result = format!("Score(true{is_seen}, {}, {slope})", self.value(scores.score));
        let declaration = "struct Score { is_seen: bool, value: f32, slope: f32 }";
        let signature = "fn score_of(terms: RowTerms, at: Place, product: f32) -> Score";
        format!("{declaration}\n{signature} {{\n{body}return {result};\n}}\n")
    }

    fn partials(&self, partials: &[Partial]) -> String {
        let tensors: BTreeSet<_> = partials.iter().map(|partial| partial.tensor.name()).collect();
        let for_each = |line: &str| tensors.iter().map(|name| line.replace("NAME", name)).collect::<String>();
        let add = |&Partial { tensor, indices, slope, .. }: &Partial| {
            let (indices, slope) = (indices.map(|index| self.value(index)).join(", "), self.value(slope));
            format!("if has(params.d{tensor}) {{ add_to_d{tensor}(vec4i({indices}), ds * {slope}); }}\n")
        };
        let body = self.body(partials.iter().flat_map(operands_of)) + &partials.iter().map(add).collect::<String>();
        [
            for_each("@gradient(NAME)\n"),
            format!("fn wants_partials() -> bool {{ return false{}; }}\n", for_each(" | has(params.dNAME)")),
            format!("fn add_partials(terms: RowTerms, at: Place, product: f32, ds: f32) {{\n{body}}}\n"),
            format!("fn flush_partials() {{ {}}}\n", for_each("flush_dNAME(); ")),
        ]
        .concat()
    }

    /// The statements that compute `results` from a row's terms.
    fn body(&self, results: impl IntoIterator<Item = Id>) -> String {
        let own = self.graph.needed(results).into_iter().filter(|&id| self.is_computed(id) && self.is_per_key(id));
        own.map(|id| match self.operation(id) {
            capped if self.optional_cap == Some(id) => (id, if_capped(&capped, "product")),
            value => (id, value),
        })
        .map(|(id, value)| format!("let n{} = {value};\n", id.index()))
        .collect()
    }

    fn is_per_key(&self, id: Id) -> bool {
        self.graph.varies(id).with(Varies::KEY)
    }

    fn is_computed(&self, id: Id) -> bool {
        self.graph.node(id).operands().next().is_some()
    }

    /// What its users call it.
    fn value(&self, id: Id) -> String {
        match (self.is_computed(id), self.is_per_key(id)) {
            (false, _) => self.operation(id),
            (true, false) => format!("terms.n{}", id.index()),
            (true, true) => format!("n{}", id.index()),
        }
    }

    fn operation(&self, id: Id) -> String {
        let (kind, decides) = (self.graph.type_of(id), self.graph.decides(id));
        match self.graph.node(id) {
            Node::Input(input) => input_name(input).into(),
            Node::Constant(Type::Bool, bits) => (bits != 0).to_string(),
            Node::Constant(_, bits) => from_bits(kind, &format!("{bits:#x}u")),
            Node::Argument(..) => from_bits(kind, &format!("params.{}", argument_name(id))),
            Node::Load(_, tensor, indices) => self.load(id, tensor, indices),
            Node::Unary(op, a) => unary(op, kind, decides, &self.value(a)),
            Node::Binary(op, a, b) => binary(op, kind, decides, &self.value(a), &self.value(b)),
            Node::Compare(op, a, b) => compare(op, self.graph.type_of(a), &self.value(a), &self.value(b)),
            Node::Select(condition, a, b) => {
                format!("select({}, {}, {})", self.value(b), self.value(a), self.value(condition))
            }
        }
    }

    fn load(&self, id: Id, tensor: Extra, indices: [Id; 4]) -> String {
        let at = if self.is_per_key(id) {
            format!("terms.start{}{}", id.index(), self.steps(tensor, indices, true))
        } else {
            self.start_of_load(tensor, indices)
        };
        let bits = format!("{tensor}_bits_at({at})");
        match self.graph.type_of(id) {
            Type::Float => format!("widen(params.{tensor}.dtype, {bits})"),
            kind @ (Type::Int | Type::Bool) => from_bits(kind, &bits),
        }
    }

    fn start_of_load(&self, tensor: Extra, indices: [Id; 4]) -> String {
        format!("params.{tensor}.first{}", self.steps(tensor, indices, false))
    }

    /// The terms of an element's offset, for the indices that depend on the key or for the others.
    fn steps(&self, tensor: Extra, indices: [Id; 4], is_per_key: bool) -> String {
        let step = |(axis, index): (char, Id)| {
            format!(" + params.{tensor}.strides.{axis} * resolve({}, params.{tensor}.shape.{axis})", self.value(index))
        };
        "xyzw".chars().zip(indices).filter(|&(_, index)| self.is_per_key(index) == is_per_key).map(step).collect()
    }
}

fn if_capped(capped: &str, otherwise: &str) -> String {
    format!("select({otherwise}, {capped}, params.has_softcap != 0u)")
}

fn type_name(kind: Type) -> &'static str {
    match kind {
        Type::Bool => "bool",
        Type::Int => "i32",
        Type::Float => "f32",
    }
}

fn input_name(input: Input) -> &'static str {
    match input {
        Input::Score => "product",
        Input::Sequence => "at.sequence",
        Input::Head => "at.head",
        Input::Query => "at.query",
        Input::Key => "at.key",
        Input::Position => "at.position",
        Input::Batch => "at.batch",
        Input::Row => "at.row",
        Input::Slot => "at.slot",
    }
}

fn from_bits(kind: Type, bits: &str) -> String {
    match kind {
        Type::Bool => format!("({bits} != 0u)"),
        Type::Int => format!("int_of({bits})"),
        Type::Float => format!("float_of({bits})"),
    }
}

/// Every float that is not exact is `rounded` on its own. That is what a node that decides needs, and it gives each
/// kernel the same bits of S, without which P could not be rebuilt from large scores.
fn unary(op: Unary, kind: Type, decides: bool, x: &str) -> String {
    match op {
        Unary::Not => format!("!{x}"),
        Unary::Neg if kind == Type::Int => format!("0 - {x}"),
        Unary::Neg => format!("-{x}"),
        Unary::Abs if kind == Type::Int => format!("int_of(magnitude_of({x}))"),
        Unary::Abs => format!("abs({x})"),
        Unary::Exp2 => format!("rounded(exp2({x}))"),
        Unary::Log2 => format!("rounded(log2({x}))"),
        Unary::Sqrt if decides => format!("rounded(exact_root({x}))"),
        Unary::Sqrt => format!("rounded(sqrt({x}))"),
        Unary::Tanh => format!("rounded(precise_tanh({x}))"),
        Unary::Sin => format!("rounded(sine({x}, 0.0))"),
        Unary::Cos => format!("rounded(sine({x}, 0.5))"),
        Unary::Floor => format!("floor({x})"),
        Unary::Round => format!("round({x})"),
        Unary::ToFloat => format!("rounded(f32({x}))"),
        Unary::ToInt => format!("to_int({x})"),
    }
}

fn binary(op: Binary, kind: Type, decides: bool, a: &str, b: &str) -> String {
    let call = |name: &str| format!("{name}({a}, {b})");
    let infix = |sign: &str| match kind {
        Type::Float => format!("rounded({a} {sign} {b})"),
        Type::Int | Type::Bool => format!("{a} {sign} {b}"),
    };
    match op {
        Binary::Add => infix("+"),
        Binary::Sub => infix("-"),
        Binary::Mul => infix("*"),
        Binary::Div if decides => format!("rounded({})", call("exact_quotient")),
        Binary::Div => infix("/"),
        Binary::FloorDiv => call("floor_div"),
        Binary::Mod => call("floor_mod"),
        Binary::Min => call("min"),
        Binary::Max => call("max"),
        Binary::And => infix("&"),
        Binary::Or => infix("|"),
        Binary::Xor if kind == Type::Bool => infix("!="),
        Binary::Xor => infix("^"),
        Binary::Shl => call("shift_left"),
        Binary::Shr => call("shift_right"),
    }
}

/// Floats are compared by their bits, since fast math may assume that none is NaN or infinite.
fn compare(op: Comparison, kind: Type, a: &str, b: &str) -> String {
    let sign = match op {
        Comparison::Lt => "<",
        Comparison::Le => "<=",
        Comparison::Eq => "==",
        Comparison::Ne => "!=",
    };
    let are_numbers = format!("(is_number({a}) & is_number({b}))");
    match kind {
        Type::Int | Type::Bool => format!("({a} {sign} {b})"),
        Type::Float if op == Comparison::Ne => format!("!{are_numbers} | (rank_of({a}) != rank_of({b}))"),
        Type::Float => format!("{are_numbers} & (rank_of({a}) {sign} rank_of({b}))"),
    }
}
