//! Matrices spread over the registers of a warp.
//!
//! A warp holds 16 rows. Each group of four lanes, a quad, shares rows `lane / 4` and `lane / 4 + 8`, and of every
//! eight columns a lane has the two from `2 · (lane % 4)`. Products take their left operand in the arrangement in
//! which they leave their sums, so one product feeds the next with no exchange between lanes.

use std::ops::Range;

use crate::instruction::{Float, Global, Half, Number, Operand, Shared, wgmma};
use crate::{Kernel, Val, Var};

/// Rows that a warp holds.
pub const WARP_ROWS: u32 = 16;

/// Rows that a warpgroup holds.
pub const WARPGROUP_ROWS: u32 = wgmma::M;

/// One `T` for each of a thread's two rows.
pub type PerRow<T> = [T; 2];

/// One of a thread's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    /// Which of the thread's two rows.
    pub row: usize,
    /// Its rank among the thread's elements of that row, from the left.
    pub rank: usize,
}

impl Element {
    /// Those of a matrix of `columns`, in the order of their registers.
    pub fn all(columns: u32) -> impl Iterator<Item = Self> {
        (0..columns as usize / 2).map(Self::in_register)
    }

    /// How far it lies right of the thread's first element.
    pub fn column(self) -> i32 {
        (self.rank / 2 * 8 + self.rank % 2) as i32
    }

    fn register(self) -> usize {
        self.rank / 2 * 4 + self.row * 2 + self.rank % 2
    }

    fn in_register(index: usize) -> Self {
        Self { row: index / 2 % 2, rank: index / 4 * 2 + index % 2 }
    }
}

/// A matrix of f32 in which products accumulate, such as S or O.
pub struct Accumulator<'k> {
    registers: Vec<Var<'k, f32>>,
}

impl<'k> Accumulator<'k> {
    /// All zeros.
    #[track_caller]
    pub fn zeros(kernel: &'k Kernel, columns: u32) -> Self {
        let mut zeros = Self::unset(kernel, columns);
        zeros.fill(0..columns, 0.0);
        zeros
    }

    pub(super) fn unset(kernel: &'k Kernel, columns: u32) -> Self {
        Self { registers: (0..columns / 2).map(|_| kernel.unset_var()).collect() }
    }

    /// This thread's two rows, among its warp's.
    #[track_caller]
    pub fn rows_of_thread(kernel: &'k Kernel) -> PerRow<Val<'k, i32>> {
        let upper = kernel.lane() >> 2;
        [upper, upper + 8]
    }

    /// The column of this thread's first element.
    #[track_caller]
    pub fn first_column_of_thread(kernel: &'k Kernel) -> Val<'k, i32> {
        (kernel.lane() & 3) * 2
    }

    /// This thread's entries, by rank, of an array in shared memory that has a word for each of `columns`.
    #[track_caller]
    pub fn read_per_column<T: Number>(array: Val<'k, Shared>, columns: u32) -> Vec<Val<'k, T>> {
        let (first, mut entries) = (array.offset(Self::first_column_of_thread(array.kernel()) * 4), Vec::new());
        for column in (0..columns as i32).step_by(8) {
            entries.extend(first.offset(4 * column).load_vector::<T, 2>());
        }
        entries
    }

    /// Reads a warp's rows from where an [`Adder`](super::Adder) has summed them, given the address of every 8 columns.
    #[track_caller]
    pub fn read_raw(addresses: &[Val<'k, Global>]) -> Self {
        let mut registers = Vec::new();
        for address in addresses {
            for value in address.offset((address.kernel().lane() * 16).widen()).load_vector::<f32, 4>() {
                registers.push(value.kernel().var(value));
            }
        }
        Self { registers }
    }

    /// The inverse of [`read_raw`](Self::read_raw).
    #[track_caller]
    pub fn write_raw(&self, addresses: &[Val<'k, Global>]) {
        for (address, registers) in addresses.iter().zip(self.registers.chunks(4)) {
            let own = address.offset((address.kernel().lane() * 16).widen());
            own.store_vector([0, 1, 2, 3].map(|at| registers[at].get()));
        }
    }

    /// One element.
    #[track_caller]
    pub fn get(&self, element: Element) -> Val<'k, f32> {
        self.registers[element.register()].get()
    }

    /// Replaces one element.
    #[track_caller]
    pub fn set(&mut self, element: Element, value: Val<'k, f32>) {
        self.registers[element.register()].set(value);
    }

    /// A copy, which costs registers only where it is read after this has changed.
    #[track_caller]
    pub fn snapshot(&self) -> Self {
        let copy = Self::unset(self.registers[0].register().kernel(), self.columns());
        for (to, from) in copy.registers.iter().zip(&self.registers) {
            to.set(from.get());
        }
        copy
    }

    /// Writes the first `columns` elements, an even number, of each row that is `wanted` to that row's address, which
    /// is a multiple of 8.
    #[track_caller]
    pub fn store(&self, rows: PerRow<Val<'k, Global>>, wanted: PerRow<Val<'k, bool>>, columns: Val<'k, i32>) {
        let own = Self::first_column_of_thread(columns.kernel());
        let (starts, left) =
            (rows.map(|row| row.offset((own * 4).widen())), wanted.map(|it| it.select(columns - own, 0)));
        for (index, pair) in self.registers.chunks(2).enumerate() {
            let (Element { row, .. }, column) =
                (Element::in_register(2 * index), Element::in_register(2 * index).column());
            let address = starts[row].offset(4 * i64::from(column));
            address.store_vector_if(left[row].gt(column), [pair[0].get(), pair[1].get()]);
        }
    }

    /// How many of this thread's elements in a row lie left of `column`, which is not negative.
    #[track_caller]
    pub fn rank_of_column(column: Val<'k, i32>) -> Val<'k, i32> {
        let own = Self::first_column_of_thread(column.kernel());
        (column >> 3) * 2 + ((column & 7) - own).max(0).min(2)
    }

    /// True in one of the four lanes that share a row.
    #[track_caller]
    pub fn leads_row(kernel: &'k Kernel) -> Val<'k, bool> {
        (kernel.lane() & 3).eq(0)
    }

    /// Combines a value of each lane that shares a row, and gives them all the result.
    pub fn across_row<T: Number>(
        value: Val<'k, T>,
        combine: impl Fn(Val<'k, T>, Val<'k, T>) -> Val<'k, T>,
    ) -> Val<'k, T> {
        [1, 2].into_iter().fold(value, |value, mask| combine(value, value.of_lane_xor(mask)))
    }

    /// Its width.
    pub fn columns(&self) -> u32 {
        2 * self.registers.len() as u32
    }

    /// This thread's elements of one of its rows.
    #[track_caller]
    pub fn row(&self, row: usize) -> Vec<Val<'k, f32>> {
        let mut values = Vec::new();
        for (_, register) in self.elements(0..self.columns()).filter(|(element, _)| element.row == row) {
            values.push(register.get());
        }
        values
    }

    /// Replaces each element.
    #[track_caller]
    pub fn update(&mut self, replace: impl FnMut(Element, Val<'k, f32>) -> Val<'k, f32>) {
        self.update_columns(0..self.columns(), replace);
    }

    /// Replaces each element of `columns`, whose ends are multiples of 8.
    #[track_caller]
    pub fn update_columns(
        &mut self,
        columns: Range<u32>,
        mut replace: impl FnMut(Element, Val<'k, f32>) -> Val<'k, f32>,
    ) {
        for (element, register) in self.elements(columns) {
            register.set(replace(element, register.get()));
        }
    }

    /// Sets each element of `columns`, whose ends are multiples of 8.
    #[track_caller]
    pub fn fill(&mut self, columns: Range<u32>, value: impl Operand<f32>) {
        for (_, register) in self.elements(columns) {
            register.set(value);
        }
    }

    /// Multiplies each row by its factor.
    #[track_caller]
    pub fn scale_rows(&mut self, factors: PerRow<Val<'k, f32>>) {
        for (element, register) in self.elements(0..self.columns()) {
            register.set(register.get() * factors[element.row]);
        }
    }

    /// Rounds to 16 bits.
    #[track_caller]
    pub fn pack(&self, dtype: Float) -> Packed<'k> {
        let (dtype, mut pairs) = (Packed::format(dtype), Vec::new());
        for pair in self.registers.chunks(2) {
            pairs.push(dtype.pack(pair[0].get(), pair[1].get()));
        }
        Packed::from_pairs(dtype, &pairs)
    }

    fn elements(&self, columns: Range<u32>) -> impl Iterator<Item = (Element, &Var<'k, f32>)> {
        (columns.start as usize / 2..columns.end as usize / 2)
            .map(|index| (Element::in_register(index), &self.registers[index]))
    }

    pub(super) fn register(&self, index: usize) -> Val<'k, f32> {
        self.registers[index].register()
    }

    pub(super) fn registers(&self) -> Vec<Val<'k, f32>> {
        self.registers.iter().map(Var::register).collect()
    }
}

/// A matrix of 16-bit elements, two to a register, such as P.
pub struct Packed<'k> {
    dtype: Half,
    pairs: Vec<Var<'k, u32>>,
}

impl<'k> Packed<'k> {
    /// All zeros.
    #[track_caller]
    pub fn zeros(kernel: &'k Kernel, dtype: Float, columns: u32) -> Self {
        Self::from_pairs(Self::format(dtype), &vec![kernel.value(0u32); columns as usize / 4])
    }

    /// With no values yet, so that branches can [assign](Self::assign) them.
    pub fn unset(kernel: &'k Kernel, dtype: Float, columns: u32) -> Self {
        Self { dtype: Self::format(dtype), pairs: (0..columns / 4).map(|_| kernel.unset_var()).collect() }
    }

    /// Takes the values of `other`.
    #[track_caller]
    pub fn copy_from(&mut self, other: &Self) {
        self.overwrite(other);
    }

    #[track_caller]
    pub(super) fn overwrite(&self, other: &Self) {
        assert_eq!((self.dtype, self.columns()), (other.dtype, other.columns()));
        self.pairs.iter().zip(&other.pairs).for_each(|(pair, value)| pair.set(value.get()));
    }

    /// Sets each element of `columns`, whose ends are multiples of 8, to its `value`, rounded.
    #[track_caller]
    pub fn fill_with(&mut self, columns: Range<u32>, mut value: impl FnMut(Element) -> Val<'k, f32>) {
        for index in columns.start as usize / 4..columns.end as usize / 4 {
            let [low, high] = [0, 1].map(|half| value(Element::in_register(2 * index + half)));
            self.pairs[index].set(self.dtype.pack(low, high));
        }
    }

    /// Its elements' format.
    pub fn dtype(&self) -> Float {
        self.dtype.into()
    }

    /// How a register holds elements of `dtype`.
    pub(super) fn format(dtype: Float) -> Half {
        match dtype {
            Float::Half(half) => half,
            Float::Fp8(_) => panic!("FP8 is not packed in pairs"),
            Float::Single => panic!("a matrix of f32 is an accumulator, and is not packed"),
        }
    }

    #[track_caller]
    pub(super) fn from_pairs(dtype: Half, values: &[Val<'k, u32>]) -> Self {
        let mut pairs = Vec::new();
        for &value in values {
            pairs.push(value.kernel().var(value));
        }
        Self { dtype, pairs }
    }

    /// Its width.
    pub fn columns(&self) -> u32 {
        4 * self.pairs.len() as u32
    }

    /// One element, exactly.
    #[track_caller]
    pub fn get(&self, element: Element) -> Val<'k, f32> {
        self.dtype.unpack(self.pairs[element.register() / 2].get())[element.rank % 2]
    }

    /// The transposes of 16 × 16 `squares`, side by side.
    #[track_caller]
    pub fn from_transposes(squares: &[Self]) -> Self {
        let mut pairs = Vec::new();
        for square in squares {
            for quarter in [0, 2, 1, 3] {
                pairs.push(square.step(0)[quarter].transposed_matrix());
            }
        }
        Self::from_pairs(squares[0].dtype, &pairs)
    }

    /// Takes the values of `acc`, rounded.
    #[track_caller]
    pub fn assign(&mut self, acc: &Accumulator<'k>) {
        assert_eq!(self.columns(), acc.columns());
        for (pair, value) in self.pairs.iter().zip(acc.pack(self.dtype()).pairs) {
            pair.set(value.get());
        }
    }

    /// Writes the first `columns` elements, a multiple of 8, of each row that is `wanted` to that row's address.
    #[track_caller]
    pub fn store(&self, rows: PerRow<Val<'k, Global>>, wanted: PerRow<Val<'k, bool>>, columns: Val<'k, i32>) {
        // Neighbouring lanes trade a pair, so that each writes 8 bytes and a quad fills a 32-byte sector.
        let k = columns.kernel();
        let first_column = (k.lane() & 1) * 8 + (k.lane() & 2) * 2;
        for row in 0..2 {
            let start = rows[row].offset((first_column * 2).widen());
            let columns_left = wanted[row].select(columns - first_column, 0);
            for step in 0..self.columns() as usize / 16 {
                let quad = trade(1, [self.step(step)[row], self.step(step)[row + 2]]);
                start.offset(32 * step as i64).store_vector_if(columns_left.gt(16 * step as i32), quad);
            }
        }
    }

    /// Like [`store`](Self::store), in half as many stores for twice the shuffles. The addresses are multiples of 16.
    #[track_caller]
    pub fn store_widely(&self, rows: PerRow<Val<'k, Global>>, wanted: PerRow<Val<'k, bool>>, columns: Val<'k, i32>) {
        let first_column = (columns.kernel().lane() & 3) * 8;
        let starts = rows.map(|row| row.offset((first_column * 2).widen()));
        let columns_left = wanted.map(|wanted| wanted.select(columns - first_column, 0));
        for column in (0..self.columns() as i32).step_by(32) {
            for row in 0..2 {
                let [a, b, c, d] = [0, 2, 4, 6].map(|at| self.pairs[column as usize / 4 + at + row].get());
                let ([a, b], [c, d]) = (trade(1, [a, b]), trade(1, [c, d]));
                let ([a, c], [b, d]) = (trade(2, [a, c]), trade(2, [b, d]));
                starts[row].offset(2 * i64::from(column)).store_vector_if(columns_left[row].gt(column), [a, b, c, d]);
            }
        }
    }

    /// The registers of columns `16 · step ..`, which make the left operand of one instruction.
    pub(super) fn step(&self, step: usize) -> [Val<'k, u32>; 4] {
        std::array::from_fn(|index| self.pairs[4 * step + index].register())
    }
}

/// Transposes the two values of the two lanes that differ in a `bit`.
#[track_caller]
fn trade<'k>(bit: u32, [first, second]: [Val<'k, u32>; 2]) -> [Val<'k, u32>; 2] {
    let is_upper = (first.kernel().lane() & bit as i32).ne(0);
    let traded = is_upper.select::<u32>(first, second).of_lane_xor(bit);
    [is_upper.select(traded, first), is_upper.select(second, traded)]
}

#[cfg(test)]
mod tests {
    use heedful_layout::{Operand, Spread};

    use super::*;

    #[test]
    fn elements_lie_in_the_registers_where_wgmma_leaves_them() {
        let spread = Spread::wgmma(Operand::Accumulator, heedful_layout::Element::F32, 256).unwrap();
        for register in 0..128 {
            let element = Element::in_register(register);
            let (row, column) = (8 * element.row as u32, element.column() as u32);
            assert_eq!([spread.holder.at(row, column), spread.word.at(row, column)], [0, register as u32]);
            assert_eq!(element.register(), register);
        }
    }
}
