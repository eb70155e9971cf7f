//! Tensors that threads read and write on their own, rather than through TMA.

use heedful_core::{DeviceView, Problem, Tensor};
use heedful_ptx::instruction::{Float, Global, Operand, Scalar};
use heedful_ptx::tile::{Accumulator, FetchedTile, Packed, PerRow};
use heedful_ptx::{Val, arguments};

/// The step along each axis in bytes: zero along one of size 1, which so takes any index.
pub(crate) fn byte_strides(tensor: &DeviceView) -> [i64; 4] {
    let layout = tensor.layout();
    let step = |axis: usize| layout.strides()[axis] as i64 * layout.dtype().size() as i64;
    std::array::from_fn(|axis| if layout.shape()[axis] > 1 { step(axis) } else { 0 })
}

pub(crate) fn address<'k, const N: usize>(
    first: Val<'k, Global>,
    index: [Val<'k, i32>; N],
    byte_strides: &[Val<'k, i64>],
) -> Val<'k, Global> {
    index.into_iter().zip(byte_strides).fold(first, |address, (at, &stride)| address.offset(at.widen() * stride))
}

arguments! {
    /// The last two axes of a tensor that may be absent.
    pub(crate) struct Table => TableInKernel {
        first: Global,
        byte_strides: [i64; 2],
    }
}

impl Table {
    pub(crate) fn new(tensor: Option<&DeviceView>) -> Self {
        let tensor = tensor.filter(|tensor| !tensor.layout().is_empty());
        let [.., rows, columns] = tensor.map(byte_strides).unwrap_or_default();
        Self { first: Global(tensor.map_or(0, Tensor::address)), byte_strides: [rows, columns] }
    }
}

impl<'k> TableInKernel<'k> {
    pub(crate) fn is_given(&self) -> Val<'k, bool> {
        self.first.is_given()
    }

    pub(crate) fn address(&self, index: [Val<'k, i32>; 2]) -> Val<'k, Global> {
        address(self.first, index, &self.byte_strides)
    }

    /// An element where it is `wanted`, and `otherwise` elsewhere.
    pub(crate) fn get_if<T: Scalar>(
        &self,
        index: [Val<'k, i32>; 2],
        wanted: Val<'k, bool>,
        otherwise: impl Operand<T>,
    ) -> Val<'k, T> {
        self.address(index).load_if(wanted, otherwise)
    }

    /// Starts to bring an element into L2, where it is `wanted`.
    pub(crate) fn prefetch_if(&self, index: [Val<'k, i32>; 2], wanted: Val<'k, bool>) {
        self.address(index).prefetch_if(wanted);
    }

    /// An element of a vector, or `otherwise` if it is not `wanted` or there is no vector.
    pub(crate) fn entry_if<T: Scalar>(
        &self,
        index: Val<'k, i64>,
        wanted: Val<'k, bool>,
        otherwise: impl Operand<T>,
    ) -> Val<'k, T> {
        self.first.offset(index * self.byte_strides[1]).load_if(wanted & self.is_given(), otherwise)
    }
}

arguments! {
    /// A tensor whose rows are dense and start at multiples of 16 bytes.
    pub(crate) struct Rows => RowsInKernel {
        first: Global,
        byte_strides: [i64; 3],
        pub columns: i32,
    }
}

impl Rows {
    pub(crate) fn new(tensor: &DeviceView) -> Self {
        let [batch, length, heads, _] = byte_strides(tensor);
        let columns = tensor.layout().shape()[3] as i32;
        Self { first: Global(tensor.address()), byte_strides: [batch, length, heads], columns }
    }
}

/// One of a thread's rows of a tile, as `[batch, position, head]`.
#[derive(Clone, Copy)]
pub(crate) struct Place<'k> {
    pub exists: Val<'k, bool>,
    pub index: [Val<'k, i32>; 3],
}

impl<'k> RowsInKernel<'k> {
    pub(crate) fn row(&self, index: [Val<'k, i32>; 3]) -> Val<'k, Global> {
        address(self.first, index, &self.byte_strides)
    }

    /// The same, with the row at `index` as its first. A loop then need not find that row again.
    pub(crate) fn starting_at(self, index: [Val<'k, i32>; 3]) -> Self {
        Self { first: self.row(index), ..self }
    }

    /// What is left of it after so many `columns` of `dtype`, a multiple of 16 bytes. That may be less than nothing.
    pub(crate) fn after(self, dtype: Float, columns: Val<'k, i32>) -> Self {
        let first = self.first.offset((columns * dtype.bytes() as i32).widen());
        Self { first, columns: self.columns - columns, ..self }
    }

    /// Starts to fill `tile` with the rows from `first` on, of which `count` exist.
    pub(crate) fn fetch(&self, tile: FetchedTile<'k>, first: [Val<'k, i32>; 3], count: Val<'k, i32>) {
        tile.fetch(self.columns, self.row(first), self.byte_strides[1], count);
    }

    /// Rounds and writes a warp's rows from `column` on, as far as the tensor goes. Its rows must end on 16 bytes too.
    pub(crate) fn store(&self, dtype: Float, rows: &Accumulator<'k>, places: PerRow<Place<'k>>, column: Val<'k, i32>) {
        match dtype {
            Float::Fp8(_) => unreachable!("no result is FP8"),
            Float::Half(_) => self.store_packed(&rows.pack(dtype), places, column),
            Float::Single => {
                let starts = self.starts(dtype, places, column);
                rows.store(starts, places.map(|place| place.exists), self.columns - column);
            }
        }
    }

    /// Like [`store`](Self::store), for rows that are already rounded.
    pub(crate) fn store_packed(&self, rows: &Packed<'k>, places: PerRow<Place<'k>>, column: Val<'k, i32>) {
        let starts = self.starts(rows.dtype(), places, column);
        rows.store(starts, places.map(|place| place.exists), self.columns - column);
    }

    fn starts(&self, dtype: Float, places: PerRow<Place<'k>>, column: Val<'k, i32>) -> PerRow<Val<'k, Global>> {
        places.map(|place| self.row(place.index).offset((column * dtype.bytes() as i32).widen()))
    }
}

arguments! {
    /// The `[heads, q_len]` that order the entries of an LSE.
    pub(crate) struct RowOrder<I> {
        pub heads: I,
        pub q_len: I,
    }
}

impl RowOrder<i32> {
    pub(crate) fn of(problem: &Problem) -> Self {
        Self { heads: problem.heads() as i32, q_len: problem.q_len() as i32 }
    }
}

impl<'k> RowOrder<Val<'k, i32>> {
    pub(crate) fn number(&self, [batch, position, head]: [Val<'k, i32>; 3]) -> Val<'k, i64> {
        (batch.widen() * self.heads.widen() + head.widen()) * self.q_len.widen() + position.widen()
    }
}

/// Rounds and writes four channels of the row at `start`, from `column` on, where they are `wanted`.
pub(crate) fn store_quad<'k>(
    dtype: Float,
    start: Val<'k, Global>,
    column: Val<'k, i32>,
    [a, b, c, d]: [Val<'k, f32>; 4],
    wanted: Val<'k, bool>,
) {
    let channels = start.offset((column * dtype.bytes() as i32).widen());
    match dtype {
        Float::Fp8(_) => unreachable!("no result is FP8"),
        Float::Half(half) => channels.store_vector_if(wanted, [half.pack(a, b), half.pack(c, d)]),
        Float::Single => channels.store_vector_if(wanted, [a, b, c, d]),
    }
}
