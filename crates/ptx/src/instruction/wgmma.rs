//! Hopper's asynchronous matrix product, which the four warps of a warpgroup issue together.

use std::fmt::Display;

use super::{Float, List, Val};
use crate::kernel::{Kernel, emit};

/// Rows of every product.
pub(crate) const M: u32 = 64;

/// The depth of one instruction.
pub(crate) fn depth(dtype: Float) -> u32 {
    match dtype {
        Float::Fp8(_) => 32,
        Float::Half(_) => 16,
        Float::Single => panic!("products of f32 are made by `mma.sync`"),
    }
}

/// The left operand of one instruction.
pub(crate) enum Left<'k> {
    Registers([Val<'k, u32>; 4]),
    /// A descriptor, and whether the rows in memory run along M rather than along K.
    Shared(Val<'k, i64>, bool),
}

/// The registers that one instruction adds to.
#[derive(Clone, Copy)]
pub(crate) enum Sums<'a, 'k> {
    Floats(&'a [Val<'k, f32>]),
    /// Both operands' bytes are read as signed integers.
    Integers(&'a [Val<'k, i32>]),
}

impl Sums<'_, '_> {
    pub(crate) fn columns(self) -> u32 {
        2 * match self {
            Self::Floats(registers) => registers.len() as u32,
            Self::Integers(registers) => registers.len() as u32,
        }
    }
}

/// `acc = ±left · right`, plus the old `acc` if `accumulate`, which is 0, 1 or a predicate.
pub(crate) struct Wgmma<'a, 'k> {
    pub dtype: Float,
    pub acc: Sums<'a, 'k>,
    pub left: Left<'k>,
    pub right: Val<'k, i64>,
    /// Whether the right operand's rows in memory run along N rather than along K.
    pub right_is_mn_major: bool,
    pub negate: bool,
    pub accumulate: &'a dyn Display,
}

impl Wgmma<'_, '_> {
    #[track_caller]
    pub(crate) fn issue(self) {
        let Self { dtype, right, .. } = self;
        let depth = depth(dtype);
        let (left, left_major) = match self.left {
            Left::Registers(registers) => (List(&registers).to_string(), String::new()),
            Left::Shared(descriptor, is_mn_major) => (descriptor.to_string(), format!(" {},", u8::from(is_mn_major))),
        };
        let (accumulate, right_major) = (self.accumulate, u8::from(self.right_is_mn_major));
        let sign = if self.negate { -1 } else { 1 };
        let flags = if dtype.bytes() == 2 {
            format!(", {sign}, 1,{left_major} {right_major}")
        } else {
            assert!(!self.right_is_mn_major && !left_major.contains('1'), "wgmma transposes only 16-bit elements");
            format!(", {sign}, 1")
        };
        let n = self.acc.columns();
        let (acc, types, flags) = match self.acc {
            Sums::Floats(acc) => (List(acc).to_string(), format!("f32.{dtype}.{dtype}"), flags),
            Sums::Integers(acc) => {
                assert!(dtype.bytes() == 1 && !self.negate, "integers are bytes, and wgmma cannot negate them");
                (List(acc).to_string(), "s32.s8.s8".into(), String::new())
            }
        };
        emit!(
            right.kernel(),
            "wgmma.mma_async.sync.aligned.m{M}n{n}k{depth}.{types} {acc}, {left}, {right}, {accumulate}{flags}"
        );
    }
}

/// A committed group of products, by its number in the kernel's text.
#[derive(Clone, Copy)]
pub(crate) struct Group(u32);

impl Group {
    /// The one that was committed before it, which in a loop may be itself.
    pub(crate) fn before(self) -> Self {
        Self(self.0 - 1)
    }
}

impl Kernel {
    /// Shows the assembler that a whole warpgroup's lanes are together, as starting a product would.
    ///
    /// A loop that waits at a barrier needs one of the two on every path. Without it the assembler takes all the loop's
    /// state to differ between lanes, and moves it out of the uniform registers: about 20 registers in each thread.
    #[track_caller]
    pub fn converge(&self) {
        self.fence_products();
    }

    /// Orders earlier accesses to registers before the products that follow.
    #[track_caller]
    pub(crate) fn fence_products(&self) {
        emit!(self, "wgmma.fence.sync.aligned");
    }

    #[track_caller]
    pub(crate) fn commit_products(&self) -> Group {
        emit!(self, "wgmma.commit_group.sync.aligned");
        Group(self.count_product_groups(1))
    }

    /// Waits for `group`, and leaves later ones in flight. Those must be committed on every path from it to here.
    #[track_caller]
    pub(crate) fn wait_for_products(&self, group: Group) {
        emit!(self, "wgmma.wait_group.sync.aligned {}", self.count_product_groups(0) - group.0);
    }
}
