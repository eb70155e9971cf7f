//! The vector operations that the kernels are written in, once for each instruction set.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
mod fp8;
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
pub(crate) mod neon;
pub(crate) mod portable;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytemuck::Pod;
use heedful_core::{Element, F8E4M3, F8E5M2, bf16, f16};

use crate::Isa;

pub(crate) const MAX_LANES: usize = 16;

/// An instruction set. A value of the type is proof that the processor has it.
///
/// Operations become single instructions only when inlined into [`Simd::enter`], so everything between the two is
/// `#[inline(always)]`, closures included.
pub(crate) trait Simd: Copy + Send + Sync {
    /// [`Self::LANES`] f32 numbers.
    type Vector: Pod + Send + Sync;

    const LANES: usize = size_of::<Self::Vector>() / size_of::<f32>();
    const REGISTERS: usize;

    /// The widest panel of queries, in vectors, whose products fit in the registers.
    const PANEL_VECTORS: usize;

    /// Calls `body` in a function of its own, compiled for this instruction set.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// `a * b + c`, fused where the hardware does that.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// The larger one. A NaN in `b` is kept; one in `a` may be dropped.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// The smaller one, likewise.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// `if a < b { then } else { otherwise }`.
    fn if_less(self, a: Self::Vector, b: Self::Vector, then: Self::Vector, otherwise: Self::Vector) -> Self::Vector;

    /// Shifts each lane's lowest bits up into its exponent field.
    fn shift_into_exponent(self, a: Self::Vector) -> Self::Vector;

    /// The sum of each vector's lanes.
    fn sum_each(self, vectors: [Self::Vector; 4]) -> [f32; 4];

    /// Transposes the square of the first [`Self::LANES`] vectors.
    fn transpose(self, square: &mut [Self::Vector; MAX_LANES]);

    /// These four convert the first [`Self::LANES`] elements of a slice, and round to nearest, ties to even.
    fn load_f16(self, from: &[f16]) -> Self::Vector;
    fn load_bf16(self, from: &[bf16]) -> Self::Vector;
    fn store_f16(self, to: &mut [f16], vector: Self::Vector);
    fn store_bf16(self, to: &mut [bf16], vector: Self::Vector);

    /// Likewise. Those in e4m3 are still to be multiplied by their [`SCALE`](Stored::SCALE).
    fn load_e4m3(self, from: &[F8E4M3]) -> Self::Vector;
    fn load_e5m2(self, from: &[F8E5M2]) -> Self::Vector;

    /// Turns the first two vectors of e4m3 into the f16 numbers that load as they do.
    fn e4m3_to_f16(self, from: &[F8E4M3], to: &mut [f16]);

    /// The first [`Self::LANES`] bytes of a slice, as numbers.
    fn load_bytes(self, from: &[u8]) -> Self::Vector;

    /// The bits of fewer bytes than fill a vector, and zeros after them. It touches no other memory.
    #[inline(always)]
    fn read_first(self, from: &[u8]) -> Self::Vector {
        let mut vector = self.zero();
        bytemuck::bytes_of_mut(&mut vector)[..from.len()].copy_from_slice(from);
        vector
    }

    /// The reverse.
    #[inline(always)]
    fn write_first(self, to: &mut [u8], vector: Self::Vector) {
        to.copy_from_slice(&bytemuck::bytes_of(&vector)[..to.len()]);
    }

    /// Asks for a cache line to be brought into L2. It is a hint that reads nothing, so any address will do.
    fn prefetch(self, address: usize);

    /// Returns `vector`, having made the compiler finish it before it starts any later load.
    ///
    /// Left alone, the compiler hoists loads for latency that the processor would hide anyway. In a loop that needs
    /// every register, that spills the sums and halves the speed.
    #[inline(always)]
    fn pin(self, vector: Self::Vector) -> Self::Vector {
        vector
    }

    /// Rounds two vectors to bf16, ties away from zero, and puts them in the halves of each lane. A NaN that bf16
    /// cannot hold may be lost.
    #[inline(always)]
    fn pair(self, low: Self::Vector, high: Self::Vector) -> Self::Vector {
        let mut pairs = [low];
        for (pair, high) in lanes_mut(&mut pairs).iter_mut().zip(lanes(&[high])) {
            let [low, high] = [*pair, *high].map(|number| number.to_bits().wrapping_add(0x8000) >> 16);
            *pair = f32::from_bits(high << 16 | low);
        }
        pairs[0]
    }

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }

    #[inline(always)]
    fn abs(self, a: Self::Vector) -> Self::Vector {
        lanewise(self, [a], |[a]: [f32; 1]| a.abs())
    }

    /// The largest lane that is no NaN.
    #[inline(always)]
    fn largest(self, a: Self::Vector) -> f32 {
        let (mut all, mut half) = ([a], Self::LANES / 2);
        while half > 0 {
            for lane in 0..half {
                lanes_mut(&mut all)[lane] = lanes(&all)[lane].max(lanes(&all)[lane + half]);
            }
            half /= 2;
        }
        lanes(&all)[0]
    }

    /// `a * b`, or `otherwise` where `a` is zero or subnormal.
    #[inline(always)]
    fn product_or(self, a: Self::Vector, b: Self::Vector, otherwise: Self::Vector) -> Self::Vector {
        self.if_less(self.abs(a), self.splat(f32::MIN_POSITIVE), otherwise, self.mul(a, b))
    }

    /// The lanes, last first.
    #[inline(always)]
    fn reverse(self, a: Self::Vector) -> Self::Vector {
        let mut reversed = [a];
        for lane in 0..Self::LANES {
            lanes_mut(&mut reversed)[lane] = lanes(&[a])[Self::LANES - 1 - lane];
        }
        reversed[0]
    }
}

/// Applies a function of numbers of 32 bits to each lane.
#[inline(always)]
pub(crate) fn lanewise<S: Simd, const N: usize, T: Pod, U: Pod>(
    simd: S,
    vectors: [S::Vector; N],
    function: impl Fn([T; N]) -> U,
) -> S::Vector {
    let mut result = [simd.zero()];
    for lane in 0..S::LANES {
        let mut operands = [T::zeroed(); N];
        for nth in 0..N {
            operands[nth] = bytemuck::cast(lanes(&vectors)[nth * S::LANES + lane]);
        }
        lanes_mut(&mut result)[lane] = bytemuck::cast(function(operands));
    }
    result[0]
}

/// Sets all lanes but those that are `kept` to `others`. It stores whole vectors, which later loads need not wait for.
#[inline(always)]
pub(crate) fn keep_lanes<S: Simd>(simd: S, vectors: &mut [S::Vector], kept: Range<usize>, others: f32) {
    const NUMBERS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    let (numbers, others) = (read(&NUMBERS), simd.splat(others));
    let edge = |lane: usize, index: usize| (lane as i64 - (index * S::LANES) as i64) as f32;
    for index in 0..kept.start.div_ceil(S::LANES) {
        vectors[index] = simd.if_less(numbers, simd.splat(edge(kept.start, index)), others, vectors[index]);
    }
    for index in kept.end / S::LANES..vectors.len() {
        vectors[index] = simd.if_less(numbers, simd.splat(edge(kept.end, index)), vectors[index], others);
    }
}

/// Work that is generic over the instruction set.
pub(crate) trait WithSimd {
    type Output;

    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// Runs `work` with `isa`, if the processor has it.
pub(crate) fn dispatch<W: WithSimd>(isa: Isa, work: W) -> Option<W::Output> {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Amx | Isa::Avx512Bf16 | Isa::Avx512 => avx512::Avx512::detect().map(|simd| work.run(simd)),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => avx2::Avx2::detect().map(|simd| work.run(simd)),
        #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
        Isa::Neon => Some(work.run(neon::Neon)),
        Isa::Portable => Some(work.run(portable::Portable)),
        #[cfg(not(target_arch = "x86_64"))]
        Isa::Amx | Isa::Avx512Bf16 | Isa::Avx512 | Isa::Avx2 => None,
        #[cfg(not(all(target_arch = "aarch64", target_feature = "neon")))]
        Isa::Neon => None,
    }
}

/// An element type that moves in and out of vectors, [`Simd::LANES`] at a time from the start of a slice.
pub(crate) trait Stored: Element {
    /// A power of two that [`load`](Self::load) leaves out, to be applied once to a whole product.
    const SCALE: f32 = 1.0;

    fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector;
    fn store<S: Simd>(simd: S, to: &mut [Self], vector: S::Vector);

    /// Loads fewer elements than there are lanes, and zeros after them.
    #[inline(always)]
    fn load_first<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        Self::load(simd, bytemuck::cast_slice(&[simd.read_first(bytemuck::cast_slice(from))]))
    }

    /// Stores as many of the first lanes as there are elements, which are fewer.
    #[inline(always)]
    fn store_first<S: Simd>(simd: S, to: &mut [Self], vector: S::Vector) {
        let mut stored = [simd.zero()];
        Self::store(simd, bytemuck::cast_slice_mut(&mut stored), vector);
        simd.write_first(bytemuck::cast_slice_mut(to), stored[0]);
    }
}

impl Stored for f32 {
    #[inline(always)]
    fn load<S: Simd>(_: S, from: &[Self]) -> S::Vector {
        read(from)
    }

    #[inline(always)]
    fn store<S: Simd>(_: S, to: &mut [Self], vector: S::Vector) {
        write(to, vector);
    }
}

impl Stored for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        simd.load_f16(from)
    }

    #[inline(always)]
    fn store<S: Simd>(simd: S, to: &mut [Self], vector: S::Vector) {
        simd.store_f16(to, vector);
    }
}

impl Stored for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        simd.load_bf16(from)
    }

    #[inline(always)]
    fn store<S: Simd>(simd: S, to: &mut [Self], vector: S::Vector) {
        simd.store_bf16(to, vector);
    }
}

/// The lanes of vectors, end to end.
#[inline(always)]
pub(crate) fn lanes<V: Pod>(vectors: &[V]) -> &[f32] {
    bytemuck::cast_slice(vectors)
}

#[inline(always)]
pub(crate) fn lanes_mut<V: Pod>(vectors: &mut [V]) -> &mut [f32] {
    bytemuck::cast_slice_mut(vectors)
}

/// An unaligned load of a register from the start of a slice.
#[inline(always)]
fn read<T: Pod, Register: Pod>(from: &[T]) -> Register {
    let from = &from[..size_of::<Register>() / size_of::<T>()];
    // SAFETY: `from` is as large as a register, for which any bits are valid.
    unsafe { from.as_ptr().cast::<Register>().read_unaligned() }
}

/// An unaligned store of a register to the start of a slice.
#[inline(always)]
fn write<T: Pod, Register: Pod>(to: &mut [T], register: Register) {
    let to = &mut to[..size_of::<Register>() / size_of::<T>()];
    // SAFETY: `to` is as large as a register, and any bits are valid for it.
    unsafe { to.as_mut_ptr().cast::<Register>().write_unaligned(register) }
}

/// Transposes by perfect shuffles: each round rotates the bits of an element's (row, lane) index by one place.
#[inline(always)]
fn transpose_by_interleaving<V: Pod>(square: &mut [V; MAX_LANES], interleave: impl Fn(V, V) -> [V; 2]) {
    let side = size_of::<V>() / size_of::<f32>();
    for _ in 0..side.ilog2() {
        let before = *square;
        for row in 0..side / 2 {
            [square[2 * row], square[2 * row + 1]] = interleave(before[row], before[row + side / 2]);
        }
    }
}

/// Defines methods of [`Simd`] whose bodies are intrinsics on values.
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_feature = "neon")))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $output)? {
            // SAFETY: `self` proves that the processor has these instructions, and none of them touches memory.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_feature = "neon")))]
use intrinsics;

/// Defines tests that run with each instruction set, and say which were skipped.
#[cfg(test)]
macro_rules! test_each_isa {
    ($(fn $name:ident<$S:ident>($simd:ident) $body:block)*) => {$(
        #[test]
        fn $name() {
            struct Test;
            impl $crate::simd::WithSimd for Test {
                type Output = ();
                fn run<$S: Simd>(self, $simd: $S) $body
            }
            for isa in $crate::Isa::ALL {
                let ran = $crate::simd::dispatch(isa, Test).is_some();
                eprintln!("{isa}: {}", if ran { "passed" } else { "skipped, since this processor lacks it" });
            }
        }
    )*};
}
#[cfg(test)]
pub(crate) use test_each_isa;
