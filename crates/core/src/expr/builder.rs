//! The typed way to write a graph: Rust's operators on [`Expr`].

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops;

use super::{Argument, Binary, Comparison, Graph, Id, Input, MAX_ARGUMENTS, MAX_TENSORS, Node, Type, Unary};
use crate::{Error, Extra, Sealed};

/// The type of an [`Expr`]: `f32`, `i32` or `bool`.
pub trait Value: Copy + Sealed {
    #[doc(hidden)]
    const TYPE: Type;

    #[doc(hidden)]
    fn bits(self) -> u32;
}

/// `f32` or `i32`.
pub trait Number: Value {}

macro_rules! value {
    ($type:ty: $kind:ident, $bits:expr) => {
        impl Sealed for $type {}

        impl Value for $type {
            const TYPE: Type = Type::$kind;

            fn bits(self) -> u32 {
                $bits(self)
            }
        }

        impl<'f> Operand<'f, $type> for $type {
            fn expr(self, builder: &'f Builder) -> Expr<'f, $type> {
                builder.constant(self)
            }
        }
    };
}

value!(f32: Float, f32::to_bits);
value!(i32: Int, i32::cast_unsigned);
value!(bool: Bool, u32::from);
impl Number for f32 {}
impl Number for i32 {}

/// An [`Expr`], or a constant.
pub trait Operand<'f, T>: Copy {
    #[doc(hidden)]
    fn expr(self, builder: &'f Builder) -> Expr<'f, T>;
}

impl<'f, T: Value> Operand<'f, T> for Expr<'f, T> {
    fn expr(self, builder: &'f Builder) -> Self {
        assert!(std::ptr::eq(self.builder, builder), "an expression belongs to another function");
        self
    }
}

/// Which score a function is asked about.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Indices<'f> {
    /// The sequence: the batch entry, or under varlen the number of the packed sequence.
    pub batch: Expr<'f, i32>,
    /// The query head.
    pub head: Expr<'f, i32>,
    /// Counted from the sequence's first query.
    pub query: Expr<'f, i32>,
    /// Counted from the sequence's first key, after any left padding.
    pub key: Expr<'f, i32>,
}

/// Whose tensors and arguments a function reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Owner {
    #[default]
    ScoreMod,
    MaskMod,
}

impl Owner {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::ScoreMod => "score_mod",
            Self::MaskMod => "mask_mod",
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Draft {
    pub graph: Graph,
    pub arguments: Vec<u32>,
    /// The type and the number of indices with which each tensor is read.
    pub tensors: [Option<(Type, usize)>; MAX_TENSORS],
    /// The first, since operators cannot return one.
    pub error: Option<Error>,
}

/// A function that is being written. It gives the function's constants, arguments and tensors.
#[derive(Debug, Default)]
pub struct Builder {
    pub(super) owner: Owner,
    pub(super) draft: RefCell<Draft>,
}

/// A value of a function, for any score. Integers have 32 bits, and wrap.
#[derive(Debug)]
pub struct Expr<'f, T> {
    pub(super) builder: &'f Builder,
    pub(super) id: Id,
    kind: PhantomData<T>,
}

impl<T> Clone for Expr<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Expr<'_, T> {}

impl Builder {
    /// A number that is part of the function, so another value is another kernel.
    pub fn constant<T: Value>(&self, value: T) -> Expr<'_, T> {
        self.push(Node::Constant(T::TYPE, value.bits()))
    }

    /// A number that kernels are given at each call, so another value compiles nothing.
    pub fn argument<T: Value>(&self, value: T) -> Expr<'_, T> {
        let nth = self.draft.borrow().arguments.len();
        if nth == MAX_ARGUMENTS {
            return self.fail(format!("it has over {MAX_ARGUMENTS} arguments; make some constants, or load them"));
        }
        self.draft.borrow_mut().arguments.push(value.bits());
        let argument = match self.owner {
            Owner::ScoreMod => Argument::OfScoreMod(nth as u8),
            Owner::MaskMod => Argument::OfMaskMod(nth as u8),
        };
        self.push(Node::Argument(T::TYPE, argument))
    }

    /// An element of the function's `nth` tensor, by indices along its last axes.
    ///
    /// The call gives the tensor, as [`Extras::score_tensor`](crate::Extras::score_tensor) or
    /// [`Extras::mask_tensor`](crate::Extras::mask_tensor). An `f32` is read from any float dtype. A negative index
    /// counts from the end, and one that is still outside reads the nearest element.
    pub fn load<'f, T: Value>(&'f self, nth: usize, indices: &[Expr<'f, i32>]) -> Expr<'f, T> {
        let Some(unused) = 4usize.checked_sub(indices.len()) else {
            return self.fail(format!("it reads a tensor by {} indices, and 4 is the most", indices.len()));
        };
        if nth >= MAX_TENSORS {
            return self.fail(format!("it reads tensor {nth}, but it may have only {MAX_TENSORS}, from 0"));
        }
        let form = (T::TYPE, indices.len());
        if *self.draft.borrow_mut().tensors[nth].get_or_insert(form) != form {
            return self.fail(format!("it reads tensor {nth} as two types, or with two numbers of indices"));
        }
        let mut ids = [self.constant(0).id; 4];
        ids[unused..].iter_mut().zip(indices).for_each(|(id, index)| *id = index.expr(self).id);
        let tensor = match self.owner {
            Owner::ScoreMod => Extra::ScoreTensor(nth as u8),
            Owner::MaskMod => Extra::MaskTensor(nth as u8),
        };
        self.push(Node::Load(T::TYPE, tensor, ids))
    }

    pub(super) fn indices(&self) -> Indices<'_> {
        let [batch, head, query, key] =
            [Input::Sequence, Input::Head, Input::Query, Input::Key].map(|it| self.input(it));
        Indices { batch, head, query, key }
    }

    pub(super) fn input<T>(&self, input: Input) -> Expr<'_, T> {
        self.push(Node::Input(input))
    }

    pub(super) fn push<T>(&self, node: Node) -> Expr<'_, T> {
        let id = self.draft.borrow_mut().graph.push(node);
        self.expr(id)
    }

    pub(super) fn expr<T>(&self, id: Id) -> Expr<'_, T> {
        Expr { builder: self, id, kind: PhantomData }
    }

    fn fail<T: Value>(&self, reason: String) -> Expr<'_, T> {
        self.draft.borrow_mut().error.get_or_insert(Error::Function { name: self.owner.name(), reason });
        self.push(Node::Constant(T::TYPE, 0))
    }
}

impl<'f, T: Value> Expr<'f, T> {
    pub(super) fn unary<U>(self, op: Unary) -> Expr<'f, U> {
        self.builder.push(Node::Unary(op, self.id))
    }

    pub(super) fn binary(self, op: Binary, other: impl Operand<'f, T>) -> Self {
        self.builder.push(Node::Binary(op, self.id, other.expr(self.builder).id))
    }

    pub(super) fn compare(self, comparison: Comparison, other: impl Operand<'f, T>) -> Expr<'f, bool> {
        self.builder.push(Node::Compare(comparison, self.id, other.expr(self.builder).id))
    }
}

macro_rules! operators {
    ($type:ty: $($op:ident $trait:ident $method:ident),*) => {$(
        impl<'f, R: Operand<'f, $type>> ops::$trait<R> for Expr<'f, $type> {
            type Output = Self;

            fn $method(self, other: R) -> Self {
                self.binary(Binary::$op, other)
            }
        }

        impl<'f> ops::$trait<Expr<'f, $type>> for $type {
            type Output = Expr<'f, $type>;

            fn $method(self, other: Self::Output) -> Self::Output {
                other.builder.constant(self).binary(Binary::$op, other)
            }
        }
    )*};
}

operators!(f32: Add Add add, Sub Sub sub, Mul Mul mul, Div Div div);
operators!(i32: Add Add add, Sub Sub sub, Mul Mul mul, Shl Shl shl, Shr Shr shr);
operators!(i32: And BitAnd bitand, Or BitOr bitor, Xor BitXor bitxor);
operators!(bool: And BitAnd bitand, Or BitOr bitor, Xor BitXor bitxor);

impl<T: Number> ops::Neg for Expr<'_, T> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl ops::Not for Expr<'_, bool> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}

impl ops::Not for Expr<'_, i32> {
    type Output = Self;

    fn not(self) -> Self {
        self ^ -1
    }
}
