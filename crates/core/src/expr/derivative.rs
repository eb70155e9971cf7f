//! Derivatives, as further nodes of the same graph.
//!
//! They run forwards, from one input to the result. So a selection picks between two derivatives, and the infinity or NaN
//! of a branch that is not taken never meets a zero.

use std::f32::consts::{LN_2, LOG2_E};

use super::{Binary, Builder, Expr, Id, Node, Type, Unary};

type Float<'f> = Expr<'f, f32>;

/// `∂result / ∂input`. `None` is zero everywhere. At a kink it is what PyTorch takes: the mean of both sides.
pub(super) fn derivative<'f>(result: Float<'f>, input: Id) -> Option<Float<'f>> {
    let f = result.builder;
    let graph = f.draft.borrow().graph.clone();
    let mut slopes: Vec<Option<Float<'f>>> = vec![None; graph.ids().len()];
    for id in graph.needed([result.id]).into_iter().filter(|&id| graph.type_of(id) == Type::Float) {
        let of = |operand: Id| (f.expr(operand), slopes[operand.index()]);
        slopes[id.index()] = match graph.node(id) {
            _ if id == input => Some(f.constant(1.0)),
            Node::Input(_) | Node::Constant(..) | Node::Argument(..) | Node::Load(..) | Node::Compare(..) => None,
            Node::Unary(op, a) => of(a).1.and_then(|slope| of_unary(op, f.expr(a), f.expr(id), slope)),
            Node::Binary(op, a, b) => of_binary(op, of(a), of(b), f.expr(id)),
            Node::Select(condition, a, b) => {
                either(f, [of(a).1, of(b).1], |a, b| f.expr::<bool>(condition).select(a, b))
            }
        };
    }
    slopes[result.id.index()]
}

fn of_unary<'f>(op: Unary, x: Float<'f>, y: Float<'f>, slope: Float<'f>) -> Option<Float<'f>> {
    Some(match op {
        Unary::Neg => -slope,
        Unary::Abs => x.lt(0.0).select(-slope, x.gt(0.0).select(slope, 0.0)),
        Unary::Exp2 => y * (slope * LN_2),
        Unary::Log2 => slope * LOG2_E / x,
        Unary::Sqrt => slope * 0.5 / y,
        Unary::Tanh => (1.0 - y * y) * slope,
        Unary::Sin => x.cos() * slope,
        Unary::Cos => -(x.sin() * slope),
        Unary::Floor | Unary::Round | Unary::ToFloat | Unary::ToInt | Unary::Not => return None,
    })
}

fn of_binary<'f>(
    op: Binary,
    (a, da): (Float<'f>, Option<Float<'f>>),
    (b, db): (Float<'f>, Option<Float<'f>>),
    y: Float<'f>,
) -> Option<Float<'f>> {
    let sum = |terms: [Option<Float<'f>>; 2]| terms.into_iter().flatten().reduce(|first, second| first + second);
    let chosen = |first: Expr<'f, bool>| {
        either(y.builder, [da, db], |da, db| first.select(da, a.eq(b).select((da + db) * 0.5, db)))
    };
    match op {
        Binary::Add => sum([da, db]),
        Binary::Sub => sum([da, db.map(|db| -db)]),
        Binary::Mul => sum([da.map(|da| da * b), db.map(|db| a * db)]),
        Binary::Div => sum([da, db.map(|db| -(y * db))]).map(|numerator| numerator / b),
        Binary::Min => da.or(db).and_then(|_| chosen(a.lt(b))),
        Binary::Max => da.or(db).and_then(|_| chosen(a.gt(b))),
        Binary::FloorDiv | Binary::Mod | Binary::And | Binary::Or | Binary::Xor | Binary::Shl | Binary::Shr => {
            unreachable!("{op:?} gives no float")
        }
    }
}

/// Joins two derivatives, unless both are zero.
fn either<'f>(
    f: &'f Builder,
    [a, b]: [Option<Float<'f>>; 2],
    join: impl FnOnce(Float<'f>, Float<'f>) -> Float<'f>,
) -> Option<Float<'f>> {
    a.or(b)?;
    Some(join(a.unwrap_or(f.constant(0.0)), b.unwrap_or(f.constant(0.0))))
}
