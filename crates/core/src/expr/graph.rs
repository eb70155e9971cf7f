//! Nodes in order, each once, with what a device needs to know to place them.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::ops::BitOr;

use super::{Binary, Id, Input, Node, Type, Unary};

/// What a node's value depends on. A device computes a node once for all scores that agree in those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Varies(u8);

#[expect(missing_docs, reason = "they are the inputs of a function")]
impl Varies {
    pub const SCORE: Self = Self(1);
    pub const SEQUENCE: Self = Self(2);
    pub const HEAD: Self = Self(4);
    pub const QUERY: Self = Self(8);
    pub const KEY: Self = Self(16);

    /// Whether it depends on any of `others`.
    #[inline]
    pub fn with(self, others: Self) -> bool {
        self.0 & others.0 != 0
    }

    fn of(input: Input) -> Self {
        match input {
            Input::Score => Self::SCORE | Self::SEQUENCE | Self::HEAD | Self::QUERY | Self::KEY,
            Input::Sequence | Input::Batch => Self::SEQUENCE,
            Input::Head => Self::HEAD,
            Input::Query => Self::QUERY,
            Input::Key => Self::KEY,
            Input::Position | Input::Row => Self::SEQUENCE | Self::QUERY,
            Input::Slot => Self::SEQUENCE | Self::KEY,
        }
    }
}

impl BitOr for Varies {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Entry {
    node: Node,
    kind: Type,
    varies: Varies,
    decides: bool,
}

/// Expressions that share their common parts.
#[derive(Clone, Debug, Default, Eq)]
pub struct Graph {
    entries: Vec<Entry>,
    ids: HashMap<Node, Id>,
}

impl PartialEq for Graph {
    fn eq(&self, other: &Self) -> bool {
        self.entries == other.entries
    }
}

impl Hash for Graph {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.entries.hash(state);
    }
}

impl Graph {
    /// Every node, in order.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = Id> + ExactSizeIterator + Clone + use<> {
        (0..self.entries.len() as u32).map(Id)
    }

    /// Its operation and operands.
    #[inline]
    pub fn node(&self, id: Id) -> Node {
        self.entries[id.index()].node
    }

    /// The type of its value.
    #[inline]
    pub fn type_of(&self, id: Id) -> Type {
        self.entries[id.index()].kind
    }

    /// What its value depends on.
    #[inline]
    pub fn varies(&self, id: Id) -> Varies {
        self.entries[id.index()].varies
    }

    /// Whether this is a float that does not depend on the score, and that is later compared or rounded to an integer.
    ///
    /// Ties are common there, as in `sqrt(dx² + dy²) ≤ 5`, and one bit decides a key. So its sums, products, quotients
    /// and roots must be rounded correctly, each on its own.
    #[inline]
    pub fn decides(&self, id: Id) -> bool {
        self.entries[id.index()].decides
    }

    /// The nodes that `results` are computed from, and themselves, in order.
    pub fn needed(&self, results: impl IntoIterator<Item = Id>) -> Vec<Id> {
        let mut is_needed = vec![false; self.entries.len()];
        results.into_iter().for_each(|id| is_needed[id.index()] = true);
        for id in self.ids().rev() {
            if is_needed[id.index()] {
                self.node(id).operands().for_each(|operand| is_needed[operand.index()] = true);
            }
        }
        self.ids().filter(|id| is_needed[id.index()]).collect()
    }

    /// The node's id, or that of a simpler one with the same value. Its operands have the types that it takes.
    pub(super) fn push(&mut self, node: Node) -> Id {
        if let Some(id) = self.ids.get(&node).copied().or_else(|| self.simplified(node)) {
            return id;
        }
        let kind = match node {
            Node::Input(Input::Score) | Node::Unary(Unary::ToFloat, _) => Type::Float,
            Node::Input(_) | Node::Unary(Unary::ToInt, _) => Type::Int,
            Node::Constant(kind, _) | Node::Argument(kind, _) | Node::Load(kind, ..) => kind,
            Node::Compare(..) => Type::Bool,
            Node::Unary(_, a) | Node::Binary(_, a, _) | Node::Select(_, a, _) => self.type_of(a),
        };
        let own = if let Node::Input(input) = node { Varies::of(input) } else { Varies::default() };
        let varies = node.operands().fold(own, |varies, operand| varies | self.varies(operand));
        if let Node::Compare(..) | Node::Unary(Unary::Floor | Unary::Round | Unary::ToInt, _) = node {
            node.operands().for_each(|operand| self.mark_deciding(operand));
        }
        let id = Id(self.entries.len() as u32);
        self.entries.push(Entry { node, kind, varies, decides: false });
        self.ids.insert(node, id);
        id
    }

    /// Copies what `result` needs from another graph, with `score` in place of its input of that name.
    pub(super) fn inline(&mut self, other: &Self, result: Id, score: Option<Id>) -> Id {
        let mut copies = vec![Id(0); other.entries.len()];
        for id in other.needed([result]) {
            let mut node = other.node(id);
            node.for_each_operand(|operand| *operand = copies[operand.index()]);
            copies[id.index()] = score.filter(|_| node == Node::Input(Input::Score)).unwrap_or_else(|| self.push(node));
        }
        copies[result.index()]
    }

    fn mark_deciding(&mut self, id: Id) {
        let mut pending = vec![id];
        while let Some(id) = pending.pop() {
            let entry = &mut self.entries[id.index()];
            if entry.kind == Type::Float && !entry.decides && !entry.varies.with(Varies::SCORE) {
                entry.decides = true;
                pending.extend(entry.node.operands());
            }
        }
    }

    fn simplified(&mut self, node: Node) -> Option<Id> {
        let constant = |id| if let Node::Constant(_, bits) = self.node(id) { Some(bits) } else { None };
        if let Node::Select(condition, a, b) = node {
            return constant(condition).map(|holds| if holds != 0 { a } else { b }).or((a == b).then_some(a));
        }
        if let Node::Unary(Unary::ToFloat, a) = node {
            return Some(self.push(Node::Constant(Type::Float, (constant(a)?.cast_signed() as f32).to_bits())));
        }
        let Node::Binary(op, a, b) = node else { return None };
        let kind = self.type_of(a);
        if let (Some(a), Some(b), Type::Int | Type::Bool) = (constant(a), constant(b), kind) {
            return Some(self.push(Node::Constant(kind, op.of_ints(a.cast_signed(), b.cast_signed()).cast_unsigned())));
        }
        let (identity, commutes) = match (op, kind) {
            (Binary::Add | Binary::Or | Binary::Xor, _) => (0, true),
            (Binary::Sub | Binary::Shl | Binary::Shr, _) => (0, false),
            (Binary::Mul | Binary::Div, Type::Float) => (1f32.to_bits(), op == Binary::Mul),
            (Binary::Mul, Type::Int) | (Binary::And, Type::Bool) => (1, true),
            (Binary::FloorDiv, _) => (1, false),
            _ => return None,
        };
        (constant(b) == Some(identity)).then_some(a).or((commutes && constant(a) == Some(identity)).then_some(b))
    }
}
