//! Cooperative matrices: which a device has, and what the forward pass needs to use them.

use heedful_core::{DType, coarse};
use wgpu::{Backend, CooperativeMatrixProperties, CooperativeScalarType, DeviceType, Features};

use crate::adapters;
use crate::kernel::{KEYS, THREADS};
use crate::shader::Constant::{self, Count, Flag};

/// Square cooperative matrices that multiply f16 and sum in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrices {
    /// Their rows, and their columns: 8 or 16.
    pub side: usize,
    /// The threads that a subgroup has at most.
    pub subgroup_size: usize,
    /// Whether they can be loaded from an array of vectors.
    pub loads_vectors: bool,
    /// Whether software imitates them. Only the tests use those. Unrolled, they would take minutes to compile.
    pub are_emulated: bool,
}

impl Matrices {
    /// What a device needs for them.
    pub const FEATURES: Features =
        Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16).union(Features::SUBGROUP);

    /// Those of Apple's GPUs.
    pub const APPLE: Self = Self { side: 8, subgroup_size: 32, loads_vectors: false, are_emulated: false };

    /// The workgroup memory of `attention/matrices.wgsl`: a square of f16, and a panel of f32.
    pub(crate) const WORKGROUP_BYTES: usize = KEYS * (72 * 2 + 40 * 4);

    /// Those that a device may use.
    pub fn of_device(device: &wgpu::Device) -> Option<Self> {
        if !device.features().contains(Self::FEATURES) {
            return None;
        }
        // Only an adapter tells their shapes, and a device does not give its adapter.
        let info = device.adapter_info();
        Self::of_adapter(adapters().ok()?.iter().find(|adapter| adapter.raw().get_info() == info)?.raw())
    }

    pub(crate) fn of_adapter(adapter: &wgpu::Adapter) -> Option<Self> {
        if !adapter.features().contains(Self::FEATURES) {
            return None;
        }
        let info = adapter.get_info();
        if info.backend == Backend::Metal {
            // wgpu also claims them for the GPUs of Intel's Macs, and gives one range of subgroup sizes for all.
            return info.name.starts_with("Apple M").then_some(Self::APPLE);
        }
        let is_usable = |it: &CooperativeMatrixProperties| {
            // lavapipe lists a shape that its narrower subgroups cannot run, and wgpu believes it.
            [it.n_size, it.k_size] == [it.m_size; 2]
                && it.m_size <= info.subgroup_min_size
                && (it.ab_type, it.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
        };
        let side = adapter.cooperative_matrix_properties().into_iter().filter(is_usable).map(|it| it.m_size).max()?;
        Some(Self {
            side: side as usize,
            subgroup_size: info.subgroup_max_size as usize,
            loads_vectors: true,
            are_emulated: info.device_type == DeviceType::Cpu,
        })
    }

    /// For a kernel that holds `depth` channels of Q, and `slice` of O.
    pub(crate) fn constants(self, depth: usize, slice: usize) -> impl Iterator<Item = (&'static str, Constant)> {
        let per_square = KEYS / self.side;
        let bands = per_square.min(THREADS / self.subgroup_size);
        let counts = [
            ("SIDE", self.side),
            ("PER_SQUARE", per_square),
            ("PER_PANEL", per_square / 2),
            ("BANDS", bands),
            ("STRIPS", per_square / bands),
            ("DEPTH", depth / KEYS),
            ("PANELS", 2 * slice / KEYS),
            // Below any product that has weight in a coarse row with no bias.
            ("LARGE_PRODUCT", coarse::limit(DType::F16) as usize / 2),
        ];
        let flags = [
            ("SIXTEEN", Flag(self.side == 16)),
            ("VECTORS", Flag(self.loads_vectors)),
            ("ROLLED", Flag(self.are_emulated)),
        ];
        counts.into_iter().map(|(name, count)| (name, Count(count as u32))).chain(flags)
    }
}
