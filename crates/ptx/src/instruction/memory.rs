//! Pointers, loads and stores.

use super::{List, Operand, Scalar, Val};
use crate::kernel::emit;

/// An address in the CTA's shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shared(pub u32);

/// An address in the device's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Global(pub u64);

/// A kind of address.
pub trait Space: Scalar {
    /// A distance in bytes.
    type Offset: Scalar;
    /// The space's name in an instruction.
    const NAME: &'static str;
}

impl Space for Shared {
    type Offset = i32;
    const NAME: &'static str = "shared";
}

impl Space for Global {
    type Offset = i64;
    const NAME: &'static str = "global";
}

impl<'k, S: Space> Val<'k, S> {
    /// The address `bytes` further on.
    #[track_caller]
    pub fn offset(self, bytes: impl Operand<S::Offset>) -> Self {
        self.binary(format_args!("add.{}", S::Offset::TYPE), bytes)
    }

    /// Reads one value.
    #[track_caller]
    pub fn load<T: Scalar>(self) -> Val<'k, T> {
        self.kernel().compute(format_args!("ld.{}.{}", S::NAME, T::TYPE), format_args!("[{self}]"))
    }

    /// Reads one value where `wanted` holds, and gives `otherwise` elsewhere.
    #[track_caller]
    pub fn load_if<T: Scalar>(self, wanted: Val<'k, bool>, otherwise: impl Operand<T>) -> Val<'k, T> {
        let value = self.kernel().value(otherwise);
        emit!(self.kernel(), "@{wanted} ld.{}.{} {value}, [{self}]", S::NAME, T::TYPE);
        value
    }

    /// Reads 1, 2 or 4 `bytes`, into the low bits.
    #[track_caller]
    pub fn load_bits(self, bytes: u32) -> Val<'k, u32> {
        self.kernel().compute(format_args!("ld.{}.u{}", S::NAME, 8 * bytes), format_args!("[{self}]"))
    }

    /// Writes the low 1, 2 or 4 `bytes` of `bits`.
    #[track_caller]
    pub fn store_bits(self, bytes: u32, bits: Val<'k, u32>) {
        emit!(self.kernel(), "st.{}.u{} [{self}], {bits}", S::NAME, 8 * bytes);
    }

    /// Reads one byte where `wanted` holds, and gives 0 elsewhere.
    #[track_caller]
    pub fn load_byte_if(self, wanted: Val<'k, bool>) -> Val<'k, u32> {
        let value = self.kernel().value(0u32);
        emit!(self.kernel(), "@{wanted} ld.{}.u8 {value}, [{self}]", S::NAME);
        value
    }

    /// Reads two or four values at once, from an address aligned to their whole size.
    #[track_caller]
    pub fn load_vector<T: Scalar, const N: usize>(self) -> [Val<'k, T>; N] {
        let values = [(); N].map(|()| self.kernel().register());
        emit!(self.kernel(), "ld.{}.v{N}.{} {}, [{self}]", S::NAME, T::TYPE, List(&values));
        values
    }

    /// [`load_vector`](Self::load_vector) where `wanted` holds; elsewhere all bits are zero.
    #[track_caller]
    pub fn load_vector_if<const N: usize>(self, wanted: Val<'k, bool>) -> [Val<'k, u32>; N] {
        let values = [(); N].map(|()| self.kernel().value(0u32));
        emit!(self.kernel(), "@{wanted} ld.{}.v{N}.u32 {}, [{self}]", S::NAME, List(&values));
        values
    }

    /// Writes two or four values at once, to an address aligned to their whole size.
    #[track_caller]
    pub fn store_vector<T: Scalar, const N: usize>(self, values: [Val<'k, T>; N]) {
        emit!(self.kernel(), "st.{}.v{N}.{} [{self}], {}", S::NAME, T::TYPE, List(&values));
    }

    /// Writes one value.
    #[track_caller]
    pub fn store<T: Scalar>(self, value: Val<'k, T>) {
        emit!(self.kernel(), "st.{}.{} [{self}], {value}", S::NAME, T::TYPE);
    }

    /// Writes one value where `wanted` holds.
    #[track_caller]
    pub fn store_if<T: Scalar>(self, wanted: Val<'k, bool>, value: Val<'k, T>) {
        emit!(self.kernel(), "@{wanted} st.{}.{} [{self}], {value}", S::NAME, T::TYPE);
    }

    /// Writes two or four values at once, to an address aligned to their whole size, where `wanted` holds.
    #[track_caller]
    pub fn store_vector_if<T: Scalar, const N: usize>(self, wanted: Val<'k, bool>, values: [Val<'k, T>; N]) {
        emit!(self.kernel(), "@{wanted} st.{}.v{N}.{} [{self}], {}", S::NAME, T::TYPE, List(&values));
    }
}

impl<'k> Val<'k, Global> {
    /// Whether the host passed something other than a null pointer.
    #[track_caller]
    pub fn is_given(self) -> Val<'k, bool> {
        self.binary("setp.ne.u64", Global(0))
    }

    /// Starts to bring it into L2, where `wanted` holds.
    #[track_caller]
    pub fn prefetch_if(self, wanted: Val<'k, bool>) {
        emit!(self.kernel(), "@{wanted} prefetch.global.L2 [{self}]");
    }

    /// Adds to a counter that the whole grid shares, and returns what it held.
    #[track_caller]
    pub fn fetch_add(self, amount: impl Operand<i32>) -> Val<'k, i32> {
        self.kernel().compute("atom.relaxed.gpu.global.add.s32", format_args!("[{self}], {}", amount.text()))
    }

    /// Raises such a counter to `least`. Returns what it held, and sees what came before its [signals](Self::signal).
    #[track_caller]
    pub(crate) fn fetch_max(self, least: i32) -> Val<'k, i32> {
        self.kernel().compute("atom.acquire.gpu.global.max.s32", format_args!("[{self}], {least}"))
    }

    /// Adds to a float that the whole grid shares.
    #[track_caller]
    pub fn add_atomically(self, amount: Val<'k, f32>) {
        emit!(self.kernel(), "red.relaxed.gpu.global.add.f32 [{self}], {amount}");
    }

    /// Adds to a float that the whole grid shares, where `wanted` holds.
    #[track_caller]
    pub fn add_atomically_if(self, wanted: Val<'k, bool>, amount: Val<'k, f32>) {
        emit!(self.kernel(), "@{wanted} red.relaxed.gpu.global.add.f32 [{self}], {amount}");
    }

    /// Likewise, to two or four floats that are aligned to their whole size. It needs Hopper or later.
    #[track_caller]
    pub fn add_vector_atomically_if(self, wanted: Val<'k, bool>, amounts: &[Val<'k, f32>]) {
        let (count, amounts) = (amounts.len(), List(amounts));
        emit!(self.kernel(), "@{wanted} red.relaxed.gpu.global.add.v{count}.f32 [{self}], {amounts}");
    }

    /// Adds to an integer that the whole grid shares, where `wanted` holds.
    #[track_caller]
    pub fn add_integer_atomically_if(self, wanted: Val<'k, bool>, amount: Val<'k, i64>) {
        emit!(self.kernel(), "@{wanted} red.relaxed.gpu.global.add.u64 [{self}], {amount}");
    }

    /// Waits until a counter that the whole grid shares has reached `count`, and sees what came before its signals.
    #[track_caller]
    pub fn wait_for_signals(self, count: Val<'k, i32>) {
        self.kernel().while_(|| self.signals().lt(count), || {});
    }

    /// What such a counter holds now, with what came before those signals.
    #[track_caller]
    pub(crate) fn signals(self) -> Val<'k, i32> {
        self.kernel().compute("ld.acquire.gpu.global.s32", format_args!("[{self}]"))
    }

    /// Like [`signal`](Self::signal), once for a whole warp.
    #[track_caller]
    pub fn signal_for_warp(self) {
        let k = self.kernel();
        k.sync_warp();
        emit!(k, "@{} red.release.gpu.global.add.s32 [{self}], 1", k.elect());
    }

    /// Adds one to such a counter, after all that this thread has written.
    #[track_caller]
    pub fn signal(self) {
        emit!(self.kernel(), "red.release.gpu.global.add.s32 [{self}], 1");
    }
}

impl<'k> Val<'k, Shared> {
    /// Adds one to a counter that the CTA shares.
    #[track_caller]
    pub fn increment(self) {
        emit!(self.kernel(), "red.relaxed.cta.shared.add.u32 [{self}], 1");
    }

    /// Reads four 8 × 8 matrices of 16-bit elements. Lane `8m + r` gives the address of row `r` of matrix `m`.
    #[track_caller]
    pub(crate) fn load_matrices(self) -> [Val<'k, u32>; 4] {
        let matrices = [(); 4].map(|()| self.kernel().register());
        emit!(self.kernel(), "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {}, [{self}]", List(&matrices));
        matrices
    }

    /// Like [`load_matrices`](Self::load_matrices), with each matrix transposed.
    #[track_caller]
    pub(crate) fn load_matrices_transposed(self) -> [Val<'k, u32>; 4] {
        let matrices = [(); 4].map(|()| self.kernel().register());
        emit!(self.kernel(), "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {}, [{self}]", List(&matrices));
        matrices
    }

    /// Like [`store_matrices`](Self::store_matrices), with each matrix transposed.
    #[track_caller]
    pub(crate) fn store_matrices_transposed(self, matrices: [Val<'k, u32>; 4]) {
        emit!(self.kernel(), "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [{self}], {}", List(&matrices));
    }

    /// The inverse of [`load_matrices`](Self::load_matrices).
    #[track_caller]
    pub(crate) fn store_matrices(self, matrices: [Val<'k, u32>; 4]) {
        emit!(self.kernel(), "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{self}], {}", List(&matrices));
    }
}
