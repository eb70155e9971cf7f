//! The variants of a backward kernel.

use std::fmt;
use std::hash::Hash;

use heedful_core::{DType, DTypes, Error, Problem, Result};
use heedful_ptx::instruction::Float;

use super::{CoarseKernel, DqOrder, NARROW_WIDTH, QueryTiles, order};
use crate::kernels::dtypes::{self, FLOATS, float, uniform};
use crate::{Card, Family, Features};

/// One specialisation of a family's backward kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Backward<T: GradientTiling> {
    /// The format of each operand.
    pub dtypes: DTypes<Float>,
    /// The widest keys that it takes.
    pub width: u32,
    /// The widest values.
    pub v_width: u32,
    /// Whether CTAs add to dQ in the order of their keys.
    pub ordered: bool,
    /// Its other options.
    pub features: Features,
    /// How it divides the work.
    pub tiling: T,
}

/// A family's choices that change a backward kernel's speed and not what it computes.
pub trait GradientTiling: Copy + fmt::Debug + Eq + Hash {
    /// Whose they are.
    const FAMILY: Family;
    /// The widths that keys and values are rounded up to. The loads fill the rest with zeros.
    const WIDTHS: &[(u32, u32)] = &[(64, 64), (96, 96), (128, 128), (192, 128), (NARROW_WIDTH, NARROW_WIDTH)];
    /// Whether the kernel writes dQ itself, and takes each group of heads whole. No kernel need then follow it.
    const WRITES_DQ: bool = false;

    /// The best known.
    fn fastest(dtypes: DTypes<Float>, width: u32, features: Features) -> Self;

    /// Keys in a tile.
    fn keys(&self) -> u32;

    /// Queries in a block.
    fn queries(&self) -> u32;

    /// The same with warps that take turns at the dQ accumulator for the others, if it can have them.
    #[must_use]
    fn with_couriers(self, _: Features) -> Self {
        self
    }

    /// Whether it has those.
    fn has_couriers(&self) -> bool {
        false
    }
}

impl<T: GradientTiling> Backward<T> {
    pub(crate) fn for_problem(card: &Card, problem: &Problem, features: Features) -> Result<Self> {
        problem.check_differentiable()?;
        let refusal = |reason| Error::Unsupported { device: card.device_name(), reason };
        let dtypes = T::FAMILY.formats(problem.dtypes()).ok_or_else(|| refusal(T::FAMILY.refusal(problem.dtypes())))?;
        let fits = |&(width, v_width): &(u32, u32)| {
            problem.head_dim() <= width as usize && problem.v_head_dim() <= v_width as usize
        };
        let widths = T::WIDTHS.iter().copied().find(fits).ok_or_else(|| {
            let ((_, widest), given) = (T::WIDTHS[T::WIDTHS.len() - 1], problem.v_head_dim());
            refusal(format!("its kernels take values of at most {widest} channels, not {given}; use the CPU"))
        })?;
        let features = Features { invariant: false, ..features };
        let kernel = Self { ordered: problem.options().deterministic, ..Self::with_widths(dtypes, widths, features) };
        Ok(if kernel.ordered || order::has_few_terms(problem) { kernel.with_couriers() } else { kernel })
    }

    /// Every kernel with no option, and for each width those of [`Features::samples`].
    pub fn samples() -> impl Iterator<Item = Self> {
        let of_dtype = |(widths, dtype)| {
            let dtypes = T::FAMILY.formats(uniform(dtype))?;
            let with_options = Features::samples(dtype).map(|features| Self::with_widths(dtypes, widths, features));
            let [plain, ragged, ..] = with_options;
            let learning = with_options.into_iter().filter(|kernel| kernel.features.learns);
            let ordered = [plain, ragged]
                .into_iter()
                .chain(learning)
                .map(|kernel| Self { ordered: true, ..kernel }.with_couriers());
            let delivering = with_options.map(Self::with_couriers).into_iter().filter(|it| it.tiling.has_couriers());
            // The two kinds of half differ in nothing but their name.
            Some(with_options.into_iter().chain(ordered).chain(delivering).take(if dtype == DType::F16 {
                1
            } else {
                usize::MAX
            }))
        };
        let kinds = T::WIDTHS.iter().flat_map(|&widths| FLOATS.map(|it| (widths, it)));
        kinds.filter_map(of_dtype).flatten()
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.dtypes == uniform(float(DType::BF16)) && self.features == Features::default()
    }

    pub(crate) fn query_tiles(&self) -> QueryTiles {
        let Self { dtypes, width, v_width, features: Features { ragged, dropout, .. }, .. } = *self;
        let order = match T::FAMILY {
            _ if T::WRITES_DQ => DqOrder::None,
            Family::Ampere => DqOrder::ByRegister,
            Family::Hopper | Family::Blackwell if self.tiling.has_couriers() => DqOrder::Delivered,
            Family::Hopper | Family::Blackwell => DqOrder::Transposed,
        };
        QueryTiles { dtypes, width, v_width, queries: self.tiling.queries(), order, ragged, dropout }
    }

    pub(crate) fn coarse_kernel(&self) -> CoarseKernel {
        CoarseKernel::new(self.query_tiles(), self.features)
    }

    fn with_couriers(self) -> Self {
        Self { tiling: self.tiling.with_couriers(self.features), ..self }
    }

    fn with_widths(dtypes: DTypes<Float>, widths: (u32, u32), features: Features) -> Self {
        // Gradients of 192 and 128 channels leave no registers for an option.
        let lightest = Features { ragged: features.ragged && T::FAMILY == Family::Hopper, ..Features::default() };
        let (width, v_width) = if widths.0 == 192 && features != lightest { (256, 256) } else { widths };
        let tiled_bias = features.tiled_bias && T::FAMILY == Family::Hopper && width <= 128 && !features.learns;
        let features = Features {
            tiled_bias,
            learns: features.learns && features.change_scores(),
            one_head: false,
            blocks: None,
            ..features
        };
        Self { dtypes, width, v_width, ordered: false, features, tiling: T::fastest(dtypes, width, features) }
    }
}

impl<T: GradientTiling> fmt::Display for Backward<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtypes, width, v_width, features, tiling, .. } = self;
        write!(f, "{}_backward_{}_d{width}", T::FAMILY, dtypes::Name(*dtypes))?;
        if v_width != width {
            write!(f, "_v{v_width}")?;
        }
        write!(f, "_{}x{}", tiling.keys(), tiling.queries())?;
        let flag = |is_set, name| if is_set { name } else { "" };
        write!(f, "{}{}{features}", flag(self.ordered, "_ordered"), flag(tiling.has_couriers(), "_couriers"))
    }
}
