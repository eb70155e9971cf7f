//! The kernels, and the files and constants that each is made of.

use std::fmt;

use heedful_core::expr::{Interned, Scores, ScoresKey};
use heedful_core::{BLOCKS_PER_WORD, DType, Extra, Float, Fp8, MaskMod, Problem};

use crate::lowering::Lowering;
use crate::shader::Constant::{self, Count, Flag};
use crate::{Matrices, Shader};

/// The size of every workgroup.
pub(crate) const THREADS: usize = 128;
/// The keys in a tile.
pub(crate) const KEYS: usize = 64;
/// The side of the square that a workgroup of [`Kernel::Gemm`] computes.
pub(crate) const GEMM_SIDE: usize = 16;
/// The queries and the keys that a workgroup of [`Kernel::BlockMask`] asks about: one word of the smallest blocks.
pub(crate) const BLOCK_SIDE: usize = 64;
pub(crate) const BLOCK_STRIP: usize = BLOCKS_PER_WORD * BLOCK_SIDE;
/// The words of an exact sum. The bits of any f32 lie within 277 places, which leaves 11 for the sign and for carries.
pub(crate) const LIMBS: usize = 9;

/// One shader. Only the first two have variants: the others take dtypes and options as arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "each is described at the top of the file of its name")]
pub enum Kernel {
    Attention(Tiling),
    BlockMask(Interned<Scores>),
    ExactSums,
    Statistics,
    Sum,
    Copy,
    Combine,
    Append,
    Lengths,
    Indexer,
    TopK,
    Gemm,
    Scale,
    Softmax,
    Search,
}

/// What a kernel of attention computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KernelKind {
    /// O and the LSE.
    Forward,
    /// The softmax of rows whose LSE is too coarse to rebuild P.
    Coarse,
    /// dQ, and the gradients of the bias and of score tensors.
    Dq,
    /// dK.
    Dk,
    /// dV.
    Dv,
}

/// All that a kernel of attention is specialised on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// What it computes.
    pub kind: KernelKind,
    /// That of the output, and of the inputs that are not FP8.
    pub dtype: Float,
    /// Those that are.
    pub fp8: Fp8Inputs,
    /// The options that it takes.
    pub variant: Variant,
    /// The rows in a tile: 8, 16, 32 or 64.
    pub rows: usize,
    /// The channels of the result that one workgroup accumulates: 64 or 128.
    pub slice: usize,
    /// Whether the threads that share a row are sure to be in one subgroup.
    pub uses_subgroups: bool,
    /// The cooperative matrices that compute its products, and the channels of Q that they hold: a multiple of 64.
    pub matrices: Option<(Matrices, usize)>,
}

/// Which inputs of a forward kernel are FP8. Their format is an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fp8Inputs {
    /// None.
    None,
    /// k and v.
    Cache,
    /// q, k and v.
    All,
    /// k and v, which hold cache records.
    Records,
}

/// What a kernel of attention takes besides a scale, a causal mask and a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Variant {
    /// Whether it takes lengths, pages, sinks and dropout. Which of them apply is then an argument.
    pub has_extras: bool,
    /// The graph of its score options and functions.
    pub scores: Option<Interned<Scores>>,
    /// Whether it takes a block mask.
    pub has_blocks: bool,
    /// Whether it takes `indices`.
    pub has_lists: bool,
    /// Whether `scores` has the soft cap, ALiBi, the bias and the mask, of which a call may lack any.
    pub is_general: bool,
}

macro_rules! files {
    ($($name:literal),*) => {
        vec![
            include_str!("shaders/parts/entry.wgsl"),
            include_str!("shaders/parts/tensor.wgsl"),
            $(include_str!(concat!("shaders/", $name, ".wgsl"))),*
        ]
    };
}

impl Kernel {
    /// Those that have no variants.
    pub(crate) const FIXED: [Self; 13] = {
        use Kernel::*;
        [Statistics, Sum, ExactSums, Copy, Combine, Append, Lengths, Indexer, TopK, Gemm, Scale, Softmax, Search]
    };

    /// Assembles it.
    pub fn shader(self) -> Shader {
        let mut constants = vec![("THREADS", Count(THREADS as u32)), ("LIMBS", Count(LIMBS as u32))];
        constants.push(("MATRICES", Flag(matches!(self, Self::Attention(Tiling { matrices: Some(_), .. })))));
        let mut lowered = None;
        let mut files = match self {
            Self::Attention(tiling) => {
                constants.extend(tiling.constants());
                lowered = tiling.variant.scores.map(|scores| tiling.lowering().of(&scores));
                tiling.files()
            }
            Self::BlockMask(scores) => {
                constants.extend([("SIDE", Count(BLOCK_SIDE as u32)), ("STRIP", Count(BLOCK_STRIP as u32))]);
                lowered = Some(Lowering::default().of(&scores));
                files!["functions/blocks", "passes/block_mask"]
            }
            Self::ExactSums => files!["passes/exact_sums"],
            Self::Statistics => files!["parts/reduce", "parts/coarse", "passes/statistics"],
            Self::Sum => files!["parts/reduce", "passes/sum"],
            Self::Copy => files!["passes/copy"],
            Self::Combine => files!["passes/combine"],
            Self::Append => {
                files!["parts/fp8", "parts/records", "passes/cache", "passes/append", "passes/append_records"]
            }
            Self::Lengths => files!["passes/cache", "passes/lengths"],
            Self::Indexer | Self::TopK => {
                constants.extend([("EXTRAS", Flag(true)), ("LISTS", Flag(false))]);
                constants.extend([("ROWS", Count(1)), ("KEYS", Count(KEYS as u32)), ("HEADS", Count(32))]);
                if self == Self::Indexer {
                    files!["parts/band", "attention/sequences", "indexer/strip", "parts/fp8", "indexer/scores"]
                } else {
                    files!["parts/band", "attention/sequences", "indexer/strip", "indexer/top_k"]
                }
            }
            Self::Gemm => {
                constants.push(("SIDE", Count(GEMM_SIDE as u32)));
                files!["unfused/gemm"]
            }
            Self::Scale => files!["unfused/scale"],
            Self::Softmax => files!["parts/reduce", "parts/band", "unfused/softmax"],
            Self::Search => files!["parts/reduce", "unfused/search"],
        };
        files.extend(lowered.iter().flat_map(|lowered| [include_str!("shaders/functions/operations.wgsl"), lowered]));
        Shader::assemble(&files, constants)
    }
}

impl Tiling {
    /// The workgroup memory that it declares, at most.
    pub fn workgroup_bytes(&self) -> usize {
        const QUAD: usize = size_of::<[f32; 4]>();
        let quads = self.kind.tiles() * self.rows * (KEYS / 4 + 1) + self.staging_quads();
        let tiles = if self.matrices.is_some() { Matrices::WORKGROUP_BYTES } else { quads * QUAD };
        tiles + QUAD + ((5 + usize::from(self.variant.has_lists)) * KEYS + 2 * self.rows + THREADS) * size_of::<u32>()
    }

    /// With a full tile, this keeps the forward pass within 24 KiB. Under Vulkan, NVIDIA's chips give a
    /// multiprocessor's workgroups 48 KiB in all, and a second workgroup makes them 1.5 times as fast.
    fn staging_quads(&self) -> usize {
        if self.rows == KEYS { 2 * THREADS } else { 9 * KEYS }
    }

    fn lowering(&self) -> Lowering {
        let slope = matches!(self.kind, KernelKind::Dq | KernelKind::Dk);
        Lowering { slope, partials: self.kind == KernelKind::Dq, softcap_is_optional: self.variant.is_general }
    }

    fn files(&self) -> Vec<&'static str> {
        let mut files = files!["parts/band", "attention/sequences", "attention/scores", "attention/operands"];
        let has_matrices = self.matrices.is_some();
        let votes = has_matrices || self.variant.has_masks() || self.kind == KernelKind::Coarse;
        let optional = [
            (self.fp8 != Fp8Inputs::None, include_str!("shaders/parts/fp8.wgsl")),
            (self.fp8.has_scales(), include_str!("shaders/attention/scales.wgsl")),
            (self.fp8 == Fp8Inputs::Records, include_str!("shaders/parts/records.wgsl")),
            (self.fp8 == Fp8Inputs::Records, include_str!("shaders/attention/records.wgsl")),
            (self.variant.has_lists, include_str!("shaders/attention/lists.wgsl")),
            (self.variant.has_extras, include_str!("shaders/attention/dropout.wgsl")),
            (self.variant.has_masks(), include_str!("shaders/attention/masks.wgsl")),
            (self.variant.has_blocks, include_str!("shaders/functions/blocks.wgsl")),
            (votes, include_str!("shaders/parts/vote.wgsl")),
            (!has_matrices, include_str!("shaders/attention/tiles.wgsl")),
            (self.kind != KernelKind::Coarse, include_str!("shaders/attention/result.wgsl")),
            (self.kind == KernelKind::Forward, include_str!("shaders/attention/forward.wgsl")),
        ];
        files.extend(optional.into_iter().filter_map(|(is_needed, file)| is_needed.then_some(file)));
        let (accumulator, row) =
            (include_str!("shaders/attention/accumulator.wgsl"), include_str!("shaders/attention/row.wgsl"));
        let gradients = include_str!("shaders/attention/gradients.wgsl");
        files.extend(match self.kind {
            KernelKind::Forward if has_matrices => [
                include_str!("shaders/attention/matrices.wgsl"),
                row,
                include_str!("shaders/attention/forward_matrices.wgsl"),
            ],
            KernelKind::Forward => [accumulator, row, include_str!("shaders/attention/forward_products.wgsl")],
            KernelKind::Coarse => {
                [row, include_str!("shaders/parts/coarse.wgsl"), include_str!("shaders/attention/coarse.wgsl")]
            }
            KernelKind::Dq => [accumulator, gradients, include_str!("shaders/attention/dq.wgsl")],
            KernelKind::Dk | KernelKind::Dv if self.variant.has_lists => {
                [accumulator, gradients, include_str!("shaders/attention/dk_dv_listed.wgsl")]
            }
            KernelKind::Dk | KernelKind::Dv => [accumulator, gradients, include_str!("shaders/attention/dk_dv.wgsl")],
        });
        files
    }

    fn constants(&self) -> impl Iterator<Item = (&'static str, Constant)> {
        let Self { kind, dtype, fp8, variant, rows, slice, uses_subgroups, matrices } = *self;
        let counts = [
            ("DTYPE", dtype_code(dtype.dtype()) as usize),
            ("ROWS", rows),
            ("KEYS", KEYS),
            ("TILES", kind.tiles()),
            // The quads of a tile that fall to each thread.
            ("OWN", rows / 8),
            // The quads of a chunk of rows that each loads.
            ("LEFT_LOADS", rows.div_ceil(16)),
            // The rows, and the quads of each, that it accumulates.
            ("ACCUMULATOR_ROWS", if kind.is_by_key() { KEYS } else { rows } / 8),
            ("SPAN", slice / 64),
            ("STAGING_QUADS", self.staging_quads()),
            // A thread fetches four quads at once, and fills the staging area with them so many times.
            ("FILLS", 4 / (self.staging_quads() / THREADS)),
            ("QUADS_PER_FILL", self.staging_quads() / THREADS),
        ];
        let has_halves = match dtype {
            Float::F32 => false,
            Float::F16 | Float::BF16 => true,
        };
        let flags = [
            ("HALVES", has_halves),
            ("BYTES", fp8 != Fp8Inputs::None),
            ("FP8", fp8.has_scales()),
            ("RECORDS", fp8 == Fp8Inputs::Records),
            ("LISTS", variant.has_lists),
            ("FP8_QUERIES", fp8 == Fp8Inputs::All),
            ("EXTRAS", variant.has_extras),
            ("SCORES", variant.scores.is_some()),
            ("MASKS", variant.has_masks()),
            ("BLOCKS", variant.has_blocks),
            ("GENERAL", variant.is_general),
            ("SUBGROUPS", uses_subgroups),
            ("BACKWARD", kind != KernelKind::Forward),
            ("BY_KEY", kind.is_by_key()),
            ("OF_VALUES", kind == KernelKind::Dv),
            ("PARTIALS", kind == KernelKind::Dq && variant.scores.is_some_and(|scores| !scores.partials.is_empty())),
        ];
        let counts = counts.into_iter().map(|(name, count)| (name, Count(count as u32)));
        let of_matrices = matrices.into_iter().flat_map(move |(matrices, depth)| matrices.constants(depth, slice));
        counts.chain(flags.into_iter().map(|(name, flag)| (name, Flag(flag)))).chain(of_matrices)
    }
}

impl Fp8Inputs {
    pub(crate) fn of(problem: &Problem) -> Self {
        match (problem.dtypes().q.fp8(), problem.dtypes().k.fp8()) {
            _ if problem.record().is_some() => Self::Records,
            (Some(_), _) => Self::All,
            (None, Some(_)) => Self::Cache,
            (None, None) => Self::None,
        }
    }

    /// Whether they are plain elements, with scales in tensors of their own.
    fn has_scales(self) -> bool {
        matches!(self, Self::Cache | Self::All)
    }
}

impl Variant {
    /// That of a call.
    pub fn of(problem: &Problem) -> Self {
        let has_lengths = problem.has(Extra::CuSeqlensQ) || problem.has_own_key_lengths();
        let has_extras = has_lengths || problem.has(Extra::Sinks) || problem.dropout().is_some();
        let has_blocks = problem.has(Extra::BlockMask);
        // A block mask with no function has the graph of one that shows every key.
        let shows_all = || ScoresKey::of_mods(None, Some(MaskMod::new(|f, _| f.constant(true)).expect("it is valid")));
        let scores = problem.scores().or_else(|| has_blocks.then(shows_all)?.scores());
        Self { has_extras, scores, has_blocks, has_lists: problem.has(Extra::Indices), is_general: false }
    }

    /// The one that takes any call with no function, no block mask and no lists.
    pub fn general() -> Self {
        let key = ScoresKey { softcap: true, alibi: true, bias: true, mask: true, ..ScoresKey::default() };
        Self { has_extras: true, scores: key.scores(), has_blocks: false, has_lists: false, is_general: true }
    }

    /// Whether a tile within the band may be hidden.
    fn has_masks(&self) -> bool {
        self.has_blocks || self.scores.is_some_and(|scores| scores.mask.or(scores.mask_mod).is_some())
    }
}

impl KernelKind {
    /// Whether its result has a row for each key.
    pub(crate) fn is_by_key(self) -> bool {
        match self {
            Self::Forward | Self::Coarse | Self::Dq => false,
            Self::Dk | Self::Dv => true,
        }
    }

    /// The channels of its result.
    pub(crate) fn width(self, problem: &Problem) -> usize {
        match self {
            Self::Dq | Self::Dk => problem.head_dim(),
            Self::Forward | Self::Dv => problem.v_head_dim(),
            Self::Coarse => 1,
        }
    }

    /// The tiles that it holds at once: one for S and then P, and perhaps one for dP.
    fn tiles(self) -> usize {
        match self {
            Self::Forward | Self::Dv => 1,
            Self::Coarse | Self::Dq | Self::Dk => 2,
        }
    }
}

/// As in `parts/tensor.wgsl` and `parts/fp8.wgsl`, where 0 is a tensor that was not given.
pub(crate) fn dtype_code(dtype: DType) -> u32 {
    match (dtype.float(), dtype.fp8()) {
        (Some(Float::F32), _) => 1,
        (Some(Float::F16), _) => 2,
        (Some(Float::BF16), _) => 3,
        // Integers and masks are read only as bits.
        (None, None) => 4,
        (_, Some(Fp8::E4M3)) => 5,
        (_, Some(Fp8::E5M2)) => 6,
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = if let Self::Attention(Tiling { kind, dtype, fp8, variant, rows, slice, uses_subgroups, matrices }) =
            self
        {
            let Variant { has_extras, scores, has_blocks, has_lists, is_general } = *variant;
            let words = [
                (*fp8 == Fp8Inputs::Cache, "-fp8-cache"),
                (*fp8 == Fp8Inputs::All, "-fp8"),
                (*fp8 == Fp8Inputs::Records, "-records"),
                (has_lists, "-lists"),
                (has_extras, "-extras"),
                (has_blocks, "-blocks"),
                (is_general, "-general"),
                (*uses_subgroups, "-subgroups"),
            ];
            let mut words: String = words.into_iter().filter_map(|(applies, word)| applies.then_some(word)).collect();
            words.extend(matrices.map(|(Matrices { side, .. }, depth)| format!("-matrices-{side}x{side}-{depth}")));
            format!("{kind:?}-{dtype}-{rows}x{slice}{words}{}", scores.map_or(String::new(), |it| format!("-{it:?}")))
        } else {
            format!("{self:?}")
        };
        f.pad(&name.to_lowercase())
    }
}
