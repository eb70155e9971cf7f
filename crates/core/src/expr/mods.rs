//! The functions that a user gives: one that changes scores, and one that hides keys.

use super::builder::{Draft, Owner};
use super::interned::Pool;
use super::{Builder, Expr, Graph, Id, Indices, Input, Interned, Node, Operand, Type, Value};
use crate::expect::Expect;
use crate::{DType, Error, Extra, Extras, Layout, MAX_LENGTH, Result};

/// The most tensors that one function reads.
pub const MAX_TENSORS: usize = 8;

/// The most scalar arguments of one function.
pub const MAX_ARGUMENTS: usize = 16;

/// A kernel repeats each operation for every score that a thread holds, so more would take minutes to compile.
const MAX_NODES: usize = 1024;

/// A function, apart from the values of its arguments.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Function {
    pub(super) graph: Graph,
    pub(super) result: Id,
    tensors: [Option<(Type, usize)>; MAX_TENSORS],
}

static FUNCTIONS: Pool<Function> = Pool::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Closure {
    pub function: Interned<Function>,
    pub arguments: [u32; MAX_ARGUMENTS],
}

/// A function that changes each score, as FlexAttention's `score_mod` does.
///
/// It gets the scaled score, after any soft cap, and ALiBi and the bias are added to its result. A result of −∞ hides
/// the key. Its float tensors can get [gradients](crate::Gradients::score_tensor).
///
/// ```
/// # use heedful_core::{Options, ScoreMod};
/// // A learned bias for each head and distance, from the call's first score tensor.
/// let relative = ScoreMod::new(|f, score, at| score + f.load::<f32>(0, &[at.head, (at.query - at.key).abs()]))?;
/// let options = Options::new().score_mod(relative);
/// # Ok::<(), heedful_core::Error>(())
/// ```
///
/// Making one costs microseconds, and equal functions share their kernels. Like those, each distinct function is kept
/// until the process ends, so give a number that changes as an [argument](Builder::argument).
#[doc(alias("FlexAttention"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScoreMod(pub(crate) Closure);

/// A function that says whether a query sees a key, as FlexAttention's `mask_mod` does.
///
/// ```
/// # use heedful_core::{MaskMod, Options};
/// let prefix_lm = MaskMod::new(|f, at| at.key.le(at.query) | at.key.lt(f.argument(100)))?;
/// let options = Options::new().mask_mod(prefix_lm);
/// # Ok::<(), heedful_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MaskMod(pub(crate) Closure);

impl ScoreMod {
    /// Runs `write` once, to record what it does.
    pub fn new(write: impl for<'f> FnOnce(&'f Builder, Expr<'f, f32>, Indices<'f>) -> Expr<'f, f32>) -> Result<Self> {
        Closure::record(Owner::ScoreMod, |f| write(f, f.input(Input::Score), f.indices())).map(Self)
    }
}

impl MaskMod {
    /// Runs `write` once, to record what it does.
    pub fn new(write: impl for<'f> FnOnce(&'f Builder, Indices<'f>) -> Expr<'f, bool>) -> Result<Self> {
        Closure::record(Owner::MaskMod, |f| write(f, f.indices())).map(Self)
    }
}

impl Closure {
    fn record<T: Value>(owner: Owner, write: impl FnOnce(&Builder) -> Expr<'_, T>) -> Result<Self> {
        let builder = Builder { owner, ..Builder::default() };
        let result = write(&builder).expr(&builder).id;
        let Draft { graph: written, arguments: given, tensors, error } = builder.draft.into_inner();
        error.map_or(Ok(()), Err)?;
        // Without what the result does not need, functions that differ only in that are one.
        let mut graph = Graph::default();
        let result = graph.inline(&written, result, None);
        if graph.ids().len() > MAX_NODES {
            let reason = format!("it has {} operations, and {MAX_NODES} is the most; load a table", graph.ids().len());
            return Err(Error::Function { name: owner.name(), reason });
        }
        let mut arguments = [0; MAX_ARGUMENTS];
        arguments[..given.len()].copy_from_slice(&given);
        Ok(Self { function: FUNCTIONS.intern(Function { graph, result, tensors }), arguments })
    }

    /// Checks that every tensor that the function reads is given. `tensor` names its nth.
    pub(crate) fn check_given(&self, tensor: fn(u8) -> Extra, extras: &Extras<Layout>) -> Result<()> {
        let graph = &self.function.graph;
        let is_read = |extra| graph.ids().any(|id| matches!(graph.node(id), Node::Load(_, read, _) if read == extra));
        let mut missing = (0..MAX_TENSORS as u8).map(tensor).filter(|&extra| extras.get(extra).is_none());
        match missing.find(|&extra| is_read(extra)) {
            Some(extra) => Err(Error::Needs { given: "a function that loads from it", needed: extra.name() }),
            None => Ok(()),
        }
    }

    /// Checks that `tensor` can be read as the function reads its `nth`.
    pub(crate) fn check_tensor(closure: Option<Self>, nth: u8, tensor: Expect<'_>) -> Result<()> {
        let form = closure.and_then(|closure| closure.function.tensors[usize::from(nth)]);
        let (kind, rank) = form.ok_or(Error::Needs { given: tensor.0, needed: "a function that loads from it" })?;
        match kind {
            Type::Bool => tensor.dtype(&[DType::Bool]),
            Type::Int => tensor.dtype(&[DType::I32]),
            Type::Float => tensor.float(),
        }?;
        let shape = tensor.1.shape();
        tensor.shape(&shape[4 - rank..], "an axis for each of the function's indices")?;
        match shape.into_iter().find(|size| !(1..=MAX_LENGTH).contains(size)) {
            Some(given) => {
                Err(Error::Limit { tensor: tensor.0, axis: "an axis of", given, least: 1, most: MAX_LENGTH })
            }
            None => Ok(()),
        }
    }
}
