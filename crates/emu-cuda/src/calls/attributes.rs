//! What the device says of itself: the limits of its architecture's best-known card.

use heedful_emu::{Arch, Memory};

use super::contexts::check_ordinal;
use super::{Process, Refusal, Result, Status};
use crate::caller::ApiCall;

/// What a kernel may use without opting in to more.
pub(super) const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

const UUID: [u8; 16] = *b"heedful emulator";

/// A `CUdevice_attribute`, or a `cudaDeviceAttr` of the same number. What is not listed is absent, and so 0.
fn attribute(arch: Arch, which: u32) -> u32 {
    let (major, minor) = arch.compute_capability();
    match which {
        1..=3 => 1024,             // threads of a block: in all, along x, along y
        4 => 64,                   // along z
        5 | 11 => i32::MAX as u32, // blocks along x; pitch
        6 | 7 => 65_535,           // blocks along y and z
        8 => DEFAULT_SHARED_BYTES,
        9 | 12 | 82 => 65_536, // constant memory; registers of a block, a multiprocessor
        10 | 51 => 32,         // warp size; pitch alignment
        13 | 36 => 1_500_000,  // clocks, in kHz
        14 | 30 => 512,        // alignments
        16 => arch.multiprocessors(),
        37 => 5120,     // bus width
        38 => 40 << 20, // L2
        39 => Arch::RESIDENT_THREADS,
        75 => major,
        76 => minor,
        81 => arch.max_shared_bytes() + Arch::RESERVED_SHARED_BYTES, // of a multiprocessor
        87 => 2,                                                     // f32 over f64
        97 => arch.max_shared_bytes(),                               // of a block that opts in
        106 => Arch::RESIDENT_BLOCKS,
        111 => Arch::RESERVED_SHARED_BYTES,
        120 | 127 => (arch != Arch::Sm80).into(), // clusters; tensor maps
        // Overlap, mapped memory, concurrent kernels, copy engines, unified addresses, priorities, both L1 caches,
        // managed memory, concurrent access to it, cooperative launches, registered memory, memory pools.
        15 | 19 | 31 | 40 | 41 | 78..=80 | 83 | 89 | 95 | 99 | 115 => 1,
        _ => 0,
    }
}

/// Members of `cudaDeviceProp`, by the numbers of their attributes.
enum Members {
    Ints(&'static [u32]),
    Sizes(&'static [u32]),
    /// Those that CUDA 13 removed.
    OldInts(&'static [u32]),
}

/// From the member after `totalGlobalMem` to `clusterLaunch`. The rest are 0.
const PROPERTIES: &[Members] = {
    use Members::{Ints, OldInts, Sizes};
    &[
        Sizes(&[8]),
        Ints(&[12, 10]),
        Sizes(&[11]),
        Ints(&[1, 2, 3, 4, 5, 6, 7]),
        OldInts(&[13]),
        Sizes(&[9]),
        Ints(&[75, 76]),
        Sizes(&[14, 51]),
        OldInts(&[15]),
        Ints(&[16]),
        OldInts(&[17]),
        Ints(&[18, 19]),
        OldInts(&[20, 69]),
        // The limits of textures and surfaces.
        Ints(&[0; 39]),
        Sizes(&[30]),
        Ints(&[31, 32, 33, 34, 50, 35, 40, 41]),
        OldInts(&[36]),
        Ints(&[37, 38, 108, 39, 78, 79, 80]),
        Sizes(&[81]),
        Ints(&[82, 83, 84, 85, 86]),
        OldInts(&[87]),
        Ints(&[88, 89, 90, 91, 95]),
        OldInts(&[96]),
        Sizes(&[97]),
        Ints(&[100, 101, 106, 109]),
        Sizes(&[111]),
        Ints(&[99, 112, 113, 114, 115, 116, 117, 118, 119, 121, 125, 120]),
    ]
};

fn name(arch: Arch) -> String {
    format!("Heedful emulator ({arch})")
}

fn properties(arch: Arch, is_cuda_12: bool) -> Vec<u8> {
    let mut bytes = name(arch).into_bytes();
    bytes.resize(256, 0);
    bytes.extend(UUID.into_iter().chain([0; 16]).chain(Memory::CAPACITY.to_ne_bytes()));
    for members in PROPERTIES {
        let (size, attributes) = match *members {
            Members::OldInts(_) if !is_cuda_12 => continue,
            Members::Ints(attributes) | Members::OldInts(attributes) => (4, attributes),
            Members::Sizes(attributes) => (8, attributes),
        };
        bytes.resize(bytes.len().next_multiple_of(size), 0);
        for &which in attributes {
            bytes.extend(&u64::from(attribute(arch, which)).to_le_bytes()[..size]);
        }
    }
    bytes.resize(if is_cuda_12 { 1032 } else { 1008 }, 0);
    bytes
}

impl Process {
    pub(super) fn attributes(&mut self, call: &ApiCall) -> Result {
        let ([a, b, c, ..], arch) = (call.words, self.device.arch());
        match call.name {
            "cuDeviceGetAttribute" | "cudaDeviceGetAttribute" if b as u32 == 0 => Err(Status::INVALID_VALUE.into()),
            "cuDeviceGetAttribute" | "cudaDeviceGetAttribute" => {
                check_ordinal(c).and_then(|()| self.caller.write_u32(a, attribute(arch, b as u32)))
            }
            // CUDA 12's headers rename it.
            "cudaGetDeviceProperties" => {
                check_ordinal(b).and_then(|()| self.caller.write(a, &properties(arch, call.symbol != call.name)))
            }
            "cuDeviceComputeCapability" => {
                let (major, minor) = arch.compute_capability();
                self.caller.write_u32(a, major).and_then(|()| self.caller.write_u32(b, minor))
            }
            "cuDeviceGetName" => self.caller.write_string(a, b as u32, &name(arch)),
            "cuDeviceGetPCIBusId" | "cudaDeviceGetPCIBusId" => self.caller.write_string(a, b as u32, "0000:00:00.0"),
            "cuDeviceGetUuid" => self.caller.write(a, &UUID),
            "cuDeviceTotalMem" => self.caller.write_u64(a, Memory::CAPACITY),
            _ => Err(Refusal::NotModelled),
        }
    }
}
