//! Matrices in registers.

use crate::machine::LANES;
use crate::syntax::Type;

/// How a matrix is spread over a warp's registers: in tiles of 8 lines, which run down the lines first. Each lane has
/// a run of elements of each tile. A line is a row of A or of an accumulator, or a column of B.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fragment {
    pub ty: Type,
    pub lines: usize,
    pub length: usize,
    run: usize,
}

impl Fragment {
    /// A lane's run is one register.
    pub(in crate::isa) fn operand(ty: Type, lines: usize, length: usize) -> Self {
        Self { ty, lines, length, run: (4 / ty.bytes()).max(1) }
    }

    pub(in crate::isa) fn accumulator(ty: Type, lines: usize, length: usize) -> Self {
        Self { ty, lines, length, run: 2 }
    }

    pub(in crate::isa) fn is_whole(self) -> bool {
        self.lines > 0 && self.length > 0 && self.lines.is_multiple_of(8) && self.length.is_multiple_of(4 * self.run)
    }

    pub(in crate::isa) fn register_type(self) -> Type {
        if self.ty == Type::F64 { Type::B64 } else { Type::B32 }
    }

    pub(crate) fn per_register(self) -> usize {
        self.register_type().bytes() / self.ty.bytes()
    }

    pub(crate) fn registers(self) -> usize {
        self.lines * self.length / LANES / self.per_register()
    }

    /// For each lane, the line of an element of a register, and its place along that line.
    #[inline]
    pub(crate) fn places(self, register: usize, part: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        let element = register * self.per_register() + part;
        let (tile, across) = (element / self.run, self.lines / 8);
        let (line, along) = (tile % across * 8, tile / across * 4 * self.run + element % self.run);
        (0..LANES).map(move |lane| (lane, line + lane / 4, along + lane % 4 * self.run))
    }
}
