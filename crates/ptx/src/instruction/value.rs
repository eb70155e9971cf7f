//! Typed registers.

use std::fmt;
use std::marker::PhantomData;

use super::{Global, Shared};
use crate::kernel::{Kernel, RegisterClass, emit};

/// A type that fits in one register.
pub trait Scalar: Copy + 'static {
    /// The kind of register that holds it.
    const CLASS: RegisterClass;
    /// Its name in an instruction.
    const TYPE: &'static str;

    /// It, as an immediate operand.
    fn literal(self) -> String;
}

macro_rules! scalars {
    ($($type:ty: $class:ident, $name:literal, $value:ident => $literal:expr;)*) => {$(
        impl Scalar for $type {
            const CLASS: RegisterClass = RegisterClass::$class;
            const TYPE: &'static str = $name;

            fn literal(self) -> String {
                let $value = self;
                $literal.to_string()
            }
        }

        impl Operand<$type> for $type {
            fn text(self) -> String {
                self.literal()
            }
        }
    )*};
}

scalars! {
    bool: Predicate, "pred", value => u8::from(value);
    u16: B16, "u16", value => value;
    u32: B32, "u32", value => value;
    i32: B32, "s32", value => value;
    i64: B64, "s64", value => value;
    f32: F32, "f32", value => format_args!("0f{:08X}", value.to_bits());
    Shared: B32, "u32", pointer => pointer.0;
    Global: B64, "u64", pointer => pointer.0;
}

/// What an instruction can read as a `T`: a [`Val`], or a Rust constant.
pub trait Operand<T>: Copy {
    /// It, in an instruction.
    fn text(self) -> String;
}

/// A value that each thread computes. It never changes: what does is a [`Var`].
#[derive(Clone, Copy)]
pub struct Val<'k, T> {
    kernel: &'k Kernel,
    index: u32,
    type_: PhantomData<T>,
}

impl<'k, T: Scalar> Val<'k, T> {
    pub(crate) fn new(kernel: &'k Kernel, index: u32) -> Self {
        Self { kernel, index, type_: PhantomData }
    }

    /// The kernel that computes it.
    pub fn kernel(self) -> &'k Kernel {
        self.kernel
    }

    /// The same bits as another type of the same size.
    #[track_caller]
    pub fn cast<U: Scalar>(self) -> Val<'k, U> {
        const { assert!(size_of::<T>() == size_of::<U>()) };
        self.kernel.compute(format_args!("mov.b{}", 8 * size_of::<T>()), format_args!("{self}"))
    }
}

impl<T: Scalar> Operand<T> for Val<'_, T> {
    fn text(self) -> String {
        self.to_string()
    }
}

impl<T: Scalar> fmt::Display for Val<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", T::CLASS.prefix(), self.index)
    }
}

/// A register that can be assigned: state that crosses a branch or goes round a loop.
pub struct Var<'k, T>(Val<'k, T>);

impl<'k, T: Scalar> Var<'k, T> {
    /// Its value now, which later assignments leave alone. The copy costs nothing once assembled.
    #[track_caller]
    pub fn get(&self) -> Val<'k, T> {
        self.0.kernel.value(self.0)
    }

    /// Assigns it.
    #[track_caller]
    pub fn set(&self, value: impl Operand<T>) {
        emit!(self.0.kernel, "mov.{} {}, {}", T::CLASS.type_name(), self.0, value.text());
    }

    /// The register itself, for instructions that use it in place.
    pub(crate) fn register(&self) -> Val<'k, T> {
        self.0
    }
}

impl Kernel {
    /// A constant, in a register.
    #[track_caller]
    pub fn value<T: Scalar>(&self, value: impl Operand<T>) -> Val<'_, T> {
        self.var(value).0
    }

    /// A new variable.
    #[track_caller]
    pub fn var<T: Scalar>(&self, initial: impl Operand<T>) -> Var<'_, T> {
        let var = self.unset_var();
        var.set(initial);
        var
    }

    pub(crate) fn unset_var<T: Scalar>(&self) -> Var<'_, T> {
        Var(self.register())
    }

    /// Prints `opcode result, operands` for a new result.
    #[track_caller]
    pub(crate) fn compute<T: Scalar>(&self, opcode: impl fmt::Display, operands: impl fmt::Display) -> Val<'_, T> {
        let result = self.register();
        emit!(self, "{opcode} {result}, {operands}");
        result
    }
}

/// Prints `{a, b, c}`.
pub(crate) struct List<'a, T>(pub &'a [T]);

impl<T: fmt::Display> fmt::Display for List<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "{";
        for item in self.0 {
            write!(f, "{separator}{item}")?;
            separator = ", ";
        }
        f.write_str("}")
    }
}
