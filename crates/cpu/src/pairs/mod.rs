//! Matrix products on bf16, by instructions that multiply two *pairs* of numbers and add both results to an f32.
//!
//! All of them take subnormal numbers as zero.

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod model;
mod operands;

use std::marker::PhantomData;

use heedful_core::bf16;

pub(crate) use self::operands::{lines, pair_count, pair_lines, round_line, transpose_in_pairs};
use crate::Isa;
use crate::simd::{Simd, lanes, lanes_mut};

/// The widest right operand, in vectors. AMX's eight tiles then hold 2 × 2 of sums, and two of each operand.
pub(crate) const PANEL_VECTORS: usize = 2;

/// What multiplies pairs. A value is proof that the processor has it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DotUnit(Kind);

#[derive(Clone, Copy, Debug)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Amx,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    Model,
}

impl DotUnit {
    /// Plain Rust, so that any processor can test what is built on a unit.
    pub(crate) const MODEL: Self = Self(Kind::Model);

    pub(crate) fn of(isa: Isa) -> Option<Self> {
        match isa {
            _ if !isa.is_available() => None,
            #[cfg(target_arch = "x86_64")]
            Isa::Amx => Some(Self(Kind::Amx)),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => Some(Self(Kind::Avx512)),
            #[cfg(not(target_arch = "x86_64"))]
            Isa::Amx | Isa::Avx512Bf16 => None,
            Isa::Avx512 | Isa::Avx2 | Isa::Neon | Isa::Portable => None,
        }
    }

    /// Sets it up for this thread. Until the result is dropped, no code but ours may run there.
    pub(crate) fn claim(self) -> Claim {
        #[cfg(target_arch = "x86_64")]
        if let Kind::Amx = self.0 {
            if !amx::is_permitted() {
                return Claim(Kind::Avx512, PhantomData);
            }
            // SAFETY: the unit is proof of AMX, which is permitted.
            unsafe { amx::configure() };
        }
        Claim(self.0, PhantomData)
    }
}

/// A unit that is ready on this thread.
pub(crate) struct Claim(Kind, PhantomData<*mut ()>);

/// A left operand, whose element `(line, step)` is `data[line * pitch + step]`.
#[derive(Clone, Copy)]
pub(crate) struct Lines<'a> {
    pub data: &'a [bf16],
    pub pitch: usize,
}

/// The operands of [`Claim::multiply`], whose sizes agree.
struct Product<'a> {
    left: Lines<'a>,
    /// `[pair of steps][column]`, with a pair in the bits of each number.
    right: &'a [f32],
    /// `[line][column]`.
    sums: &'a mut [f32],
    adds: bool,
}

impl Claim {
    /// Sets `sums` to `left · right`, or `adds` that to them. Each lane of `right` is a [pair](Simd::pair) of steps.
    ///
    /// The lines and the pairs are both multiples of the lanes.
    pub(crate) fn multiply<S: Simd, const N: usize>(
        &self,
        left: Lines<'_>,
        right: &[[S::Vector; N]],
        sums: &mut [[S::Vector; N]],
        adds: bool,
    ) {
        assert!(N <= PANEL_VECTORS && sums.len().is_multiple_of(S::LANES) && right.len().is_multiple_of(S::LANES));
        assert!((sums.len() - 1) * left.pitch + 2 * right.len() <= left.data.len());
        let (right, sums) = (lanes(right.as_flattened()), lanes_mut(sums.as_flattened_mut()));
        let product = Product { left, right, sums, adds };
        match self.0 {
            Kind::Model => model::multiply(product, N * S::LANES),
            #[cfg(target_arch = "x86_64")]
            _ if S::LANES != 16 => unreachable!("the units come with AVX-512"),
            // SAFETY: the claim is proof of the unit, and the assertions cover the sizes.
            #[cfg(target_arch = "x86_64")]
            Kind::Amx => unsafe { amx::multiply::<N>(product) },
            // SAFETY: likewise.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => unsafe { avx512::multiply::<N>(product) },
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        if let Kind::Amx = self.0 {
            // SAFETY: the claim is proof of AMX.
            unsafe { amx::release() };
        }
    }
}
