//! Intel's matrix unit: eight tiles of 16 × 16 words. Stable Rust has no intrinsics for it.
//!
//! Tiles 0 to 3 hold sums, 4 and 5 the left operand, and 6 and 7 the right.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use super::Product;

const SIDE: usize = 16;

/// The number of the tiles' data among the parts of a thread's state.
#[cfg(target_os = "linux")]
const TILE_DATA: usize = 18;

/// Whether the processor has it for bf16, and the system can save its tiles.
pub(crate) fn is_present() -> bool {
    const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
    // In a virtual machine each question takes microseconds.
    static IS_PRESENT: LazyLock<bool> = LazyLock::new(|| {
        // SAFETY: every x86-64 processor answers, and one with AVX-512 has this leaf.
        #[allow(unused_unsafe, reason = "older compilers ask for it")]
        let features = unsafe { __cpuid_count(7, 0) }.edx;
        is_x86_feature_detected!("avx512f") && features & BF16_AND_TILES == BF16_AND_TILES && is_supported()
    });
    *IS_PRESENT
}

fn is_supported() -> bool {
    #[cfg(target_os = "linux")]
    {
        const GET_SUPPORTED: usize = 0x1021;
        let mut parts = 0_u64;
        // SAFETY: the call writes one word, to `parts`.
        unsafe {
            libc::syscall(libc::SYS_arch_prctl, GET_SUPPORTED, &raw mut parts) == 0 && parts >> TILE_DATA & 1 == 1
        }
    }
    #[cfg(not(target_os = "linux"))]
    false
}

/// Asks Linux for the tiles, which makes the whole process's signal frames larger. So only a call that uses them asks.
pub(super) fn is_permitted() -> bool {
    #[cfg(target_os = "linux")]
    {
        const REQUEST: usize = 0x1023;
        // SAFETY: the call touches no memory.
        static IS_PERMITTED: LazyLock<bool> =
            LazyLock::new(|| unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST, TILE_DATA) == 0 });
        *IS_PERMITTED
    }
    #[cfg(not(target_os = "linux"))]
    false
}

#[repr(C, align(64))]
struct Shapes {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [[u16; 8]; 2],
    rows: [[u8; 8]; 2],
}

/// # Safety
/// AMX must be present and permitted.
pub(super) unsafe fn configure() {
    static SHAPES: Shapes = Shapes {
        palette: 1,
        reserved: [0; 15],
        row_bytes: [[4 * SIDE as u16; 8], [0; 8]],
        rows: [[SIDE as u8; 8], [0; 8]],
    };
    // SAFETY: it reads those 64 bytes, and the compiler keeps nothing in tiles.
    unsafe { asm!("ldtilecfg [{}]", in(reg) &raw const SHAPES, options(nostack, preserves_flags, readonly)) };
}

/// Spares the system saving 8 KiB whenever it switches threads.
///
/// # Safety
/// AMX must be present and permitted.
pub(super) unsafe fn release() {
    // SAFETY: it touches only tiles.
    unsafe { asm!("tilerelease", options(nostack, preserves_flags)) };
}

/// # Safety
/// This thread's tiles must be configured, and the operands must be as `Claim::multiply` asserts.
pub(super) unsafe fn multiply<const N: usize>(Product { left, right, sums, adds }: Product<'_>) {
    macro_rules! tile {
        ($instruction:literal $(, $address:expr, $pitch:expr)?) => {
            asm!($instruction, $(in(reg) $address, in(reg) $pitch,)? options(nostack, preserves_flags))
        };
    }
    let (columns, left_bytes, row_bytes) = (N * SIDE, 2 * left.pitch, 4 * N * SIDE);
    for (nth, sums) in sums.chunks_mut(2 * SIDE * columns).enumerate() {
        let (is_tall, is_wide) = (sums.len() > SIDE * columns, N > 1);
        let lines = left.data[nth * 2 * SIDE * left.pitch..].as_ptr();
        let upper = sums.as_mut_ptr();
        let lower = upper.wrapping_add(SIDE * columns);
        macro_rules! each_sum {
            ($first:literal, $second:literal, $third:literal, $fourth:literal) => {
                tile!($first, upper, row_bytes);
                if is_wide {
                    tile!($second, upper.add(SIDE), row_bytes);
                }
                if is_tall {
                    tile!($third, lower, row_bytes);
                }
                if is_tall && is_wide {
                    tile!($fourth, lower.add(SIDE), row_bytes);
                }
            };
        }
        // SAFETY: each tile lies inside its operand, and those that would not are skipped.
        unsafe {
            if adds {
                each_sum!(
                    "tileloadd tmm0, [{} + {}]",
                    "tileloadd tmm1, [{} + {}]",
                    "tileloadd tmm2, [{} + {}]",
                    "tileloadd tmm3, [{} + {}]"
                );
            } else {
                tile!("tilezero tmm0; tilezero tmm1; tilezero tmm2; tilezero tmm3");
            }
            for (step, pairs) in right.chunks_exact(SIDE * columns).enumerate() {
                let lines = lines.add(step * 2 * SIDE);
                tile!("tileloadd tmm4, [{} + {}]", lines, left_bytes);
                tile!("tileloadd tmm6, [{} + {}]; tdpbf16ps tmm0, tmm4, tmm6", pairs.as_ptr(), row_bytes);
                if is_wide {
                    tile!("tileloadd tmm7, [{} + {}]; tdpbf16ps tmm1, tmm4, tmm7", pairs.as_ptr().add(SIDE), row_bytes);
                }
                if is_tall {
                    let lines = lines.add(SIDE * left.pitch);
                    tile!("tileloadd tmm5, [{} + {}]; tdpbf16ps tmm2, tmm5, tmm6", lines, left_bytes);
                }
                if is_tall && is_wide {
                    tile!("tdpbf16ps tmm3, tmm5, tmm7");
                }
            }
            each_sum!(
                "tilestored [{} + {}], tmm0",
                "tilestored [{} + {}], tmm1",
                "tilestored [{} + {}], tmm2",
                "tilestored [{} + {}], tmm3"
            );
        }
    }
}
