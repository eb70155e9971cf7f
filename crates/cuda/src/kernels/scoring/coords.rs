//! Where each of a thread's scores stands, and which of them share the value of a node.

use heedful_core::expr::{Binary, Graph, Id, Input, Node, Type, Unary};
use heedful_ptx::Val;
use heedful_ptx::tile::{Accumulator, Element, PerRow};

use super::Formula;
use crate::kernels::sequences::{Side, Span};

/// How far a thread's second row lies below its first.
const ROW_STEP: i32 = 8;

/// Which scores a thread holds of a block.
#[derive(Clone, Copy)]
pub(crate) struct ScoreCoords<'k> {
    pub span: Span<'k>,
    /// What the columns are.
    pub columns: Side,
    pub rows: PerRow<RowCoords<'k>>,
    /// Whether the warp's rows are known to be adjacent, and of one head.
    pub one_head: bool,
}

/// The first of a thread's elements in a row, counted within its sequence. It need not exist.
#[derive(Clone, Copy)]
pub(crate) struct RowCoords<'k> {
    pub head: Val<'k, i32>,
    pub query: Val<'k, i32>,
    pub key: Val<'k, i32>,
}

impl<'k> ScoreCoords<'k> {
    /// Of a warp that has one head's scores from this row and column on.
    pub(crate) fn of_head(span: Span<'k>, head: Val<'k, i32>, columns: Side, [row, column]: [Val<'k, i32>; 2]) -> Self {
        let column = column + Accumulator::first_column_of_thread(head.kernel());
        let rows = Accumulator::rows_of_thread(head.kernel()).map(|own| {
            let [query, key] = columns.swap_if_queries([row + own, column]);
            RowCoords { head, query, key }
        });
        Self { span, columns, rows, one_head: true }
    }

    /// The same rows, so many columns further.
    pub(crate) fn shifted(self, columns: Val<'k, i32>) -> Self {
        let rows = self.rows.map(|row| match self.columns {
            Side::Queries => RowCoords { query: row.query + columns, ..row },
            Side::Keys => RowCoords { key: row.key + columns, ..row },
        });
        Self { rows, ..self }
    }

    /// An integer input, at the first element of a row.
    pub(super) fn input(&self, input: Input, row: usize) -> Val<'k, i32> {
        let (span, RowCoords { head, query, key }) = (self.span, self.rows[row]);
        match input {
            Input::Sequence => span.index,
            Input::Batch => span.batch,
            Input::Head => head,
            Input::Query => query,
            Input::Key => key,
            Input::Position => span.sequence.position + query,
            // Rows that do not exist have a part in their warp's choices, so they must not read another sequence's bias.
            Input::Row if self.columns == Side::Keys => span.first_row + query.min(span.sequence.q_len - 1).max(0),
            Input::Row => span.first_row + query,
            Input::Slot => span.first_slot + key,
            Input::Score => unreachable!("the score is a float"),
        }
    }

    /// The pattern of each node.
    pub(super) fn patterns(&self, formula: Formula) -> Vec<Pattern> {
        let (graph, mut patterns) = (&formula.scores().graph, Vec::new());
        for id in graph.ids() {
            patterns.push(match graph.node(id) {
                // Only the bias reads it.
                Node::Input(Input::Row) if formula.bias_ignores_queries => Pattern::affine([0, 0]),
                Node::Input(input) => self.pattern(input),
                node @ (Node::Constant(..)
                | Node::Argument(..)
                | Node::Load(..)
                | Node::Unary(..)
                | Node::Binary(..)
                | Node::Compare(..)
                | Node::Select(..)) => Pattern::of(graph, id, node, &patterns),
            });
        }
        patterns
    }

    fn pattern(&self, input: Input) -> Pattern {
        let (by_row, by_column) = (Pattern { steps: [None, Some(0)], line: Some([1, 0]) }, Pattern::affine([0, 1]));
        let along = |side| match side == self.columns {
            true => by_column,
            false if self.one_head => Pattern::affine([ROW_STEP, 0]),
            false => by_row,
        };
        match input {
            Input::Score => Pattern { steps: [None; 2], line: None },
            Input::Head if !self.one_head => by_row,
            Input::Row if self.columns == Side::Keys => by_row,
            Input::Sequence | Input::Batch | Input::Head => Pattern::affine([0, 0]),
            Input::Query | Input::Position | Input::Row => along(Side::Queries),
            Input::Key | Input::Slot => along(Side::Keys),
        }
    }
}

/// How a node's value changes among one thread's elements.
#[derive(Clone, Copy)]
pub(super) struct Pattern {
    /// What is added from the first row to the second, and for each column, where that is a constant.
    pub steps: [Option<i32>; 2],
    /// The value is a function of this combination of the row and the column. So a term for each distance between query
    /// and key is computed once for each diagonal.
    line: Option<[i64; 2]>,
}

impl Pattern {
    /// Equal for elements that have the same value.
    pub(super) fn class(self, element: Element) -> i64 {
        let [per_row, per_column] = self.line.unwrap_or([1, 2]);
        element.row as i64 * per_row + i64::from(element.column()) * per_column
    }

    pub(super) fn is_same_in_row(self) -> bool {
        self.steps[1] == Some(0)
    }

    pub(super) fn is_same_throughout(self) -> bool {
        self.steps == [Some(0); 2]
    }

    fn affine(steps: [i32; 2]) -> Self {
        let [per_row, per_column] = steps.map(i64::from);
        let (mut divisor, mut rest) = (per_row.abs(), per_column.abs());
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        let divisor = if [per_row, per_column] < [0, 0] { -divisor } else { divisor.max(1) };
        Self { steps: steps.map(Some), line: Some([per_row / divisor, per_column / divisor]) }
    }

    fn of(graph: &Graph, id: Id, node: Node, earlier: &[Self]) -> Self {
        let constant = |id| if let Node::Constant(_, bits) = graph.node(id) { Some(bits.cast_signed()) } else { None };
        let steps = [0, 1].map(|axis| {
            let step = |id: Id| earlier[id.index()].steps[axis];
            if node.operands().all(|operand| step(operand) == Some(0)) {
                return Some(0);
            }
            match (graph.type_of(id), node) {
                (Type::Int, Node::Unary(Unary::Neg, a)) => Some(step(a)?.wrapping_neg()),
                (Type::Int, Node::Binary(op @ (Binary::Add | Binary::Sub), a, b)) => {
                    Some(op.of_ints(step(a)?, step(b)?))
                }
                (Type::Int, Node::Binary(Binary::Mul, a, b)) => {
                    let (step, factor) = step(a).zip(constant(b)).or(step(b).zip(constant(a)))?;
                    Some(step.wrapping_mul(factor))
                }
                _ => None,
            }
        });
        if let [Some(per_row), Some(per_column)] = steps {
            return Self::affine([per_row, per_column]);
        }
        let mut lines = node.operands().map(|id| earlier[id.index()].line).filter(|&line| line != Some([0, 0]));
        let first = lines.next().flatten();
        Self { steps, line: first.filter(|_| lines.all(|line| line == first)) }
    }
}
