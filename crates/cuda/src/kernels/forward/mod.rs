//! What a forward kernel is on any chip: its variants, its arguments, a tile's work, and how a tile ends.

mod blocks;
mod epilogue;
mod job;
mod params;
mod scorer;

use std::fmt;
use std::hash::Hash;

pub(crate) use blocks::KeyBlock;
pub(crate) use epilogue::Epilogue;
use heedful_core::{DType, DTypes, Error, Extra, Problem, Result};
use heedful_ptx::instruction::Float;
pub(crate) use job::ForwardJob;
pub(crate) use params::{ForwardParams, Grid};
pub(crate) use scorer::{PendingOptions, Scorer, Target};

use super::dtypes::{self, float, uniform};
use super::schedule::{GqaPacking, Order, TileShape, most_keys};
use crate::{Card, Family, Features};

const ALL_WIDTHS: [(u32, u32); 10] =
    [(32, 32), (64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256), (512, 512), (576, 512)];

const WIDEST_VALUES: u32 = ALL_WIDTHS[ALL_WIDTHS.len() - 1].1;

/// With fewer keys than this, splitting them gains less than combining the splits costs.
const SPLITTABLE_KEYS: usize = 1024;

/// One specialisation of a family's forward kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Forward<T: ForwardTiling> {
    /// The format of each operand.
    pub dtypes: DTypes<Float>,
    /// The widest keys that it takes.
    pub width: u32,
    /// The widest values.
    pub v_width: u32,
    /// Whether the scale is negative, and the scores are otherwise unchanged.
    pub negates: bool,
    /// Whether heads have sinks.
    pub sinks: bool,
    /// Its other options.
    pub features: Features,
    /// How it divides the work.
    pub tiling: T,
}

/// A family's choices that change a forward kernel's speed and not what it computes.
pub trait ForwardTiling: Copy + Default + fmt::Debug + Eq + Hash {
    /// Whose they are.
    const FAMILY: Family;
    /// The word for it in a kernel's name.
    const PURPOSE: &str = "forward";
    /// Whether its kernels pass over the blocks that masks hide.
    const SKIPS_BLOCKS: bool = true;
    /// The most rows of a KV head that count as few. Tiles of no more may take a share of each row's keys.
    const FEW_ROWS: u32;
    /// The widths that keys and values are rounded up to. The loads fill the rest with zeros.
    const WIDTHS: &[(u32, u32)] = &ALL_WIDTHS;

    /// The operands' formats, if its kernels take them.
    fn formats(dtypes: DTypes) -> Option<DTypes<Float>> {
        Self::FAMILY.formats(dtypes)
    }

    /// The best known for `kernel`, whose own tiling is not read.
    fn fastest(kernel: &Forward<Self>, few_rows: bool) -> Self;

    /// The size of a tile.
    fn shape(&self) -> TileShape;

    /// What tells it, in a kernel's name, from others of its size.
    fn suffix(&self) -> &'static str {
        ""
    }

    /// The best known order of its work on `problem`.
    fn order(&self, card: &Card, problem: &Problem) -> Order {
        Order::new(card, problem, self.shape(), self.shape().rows <= Self::FEW_ROWS)
    }
}

impl<T: ForwardTiling> Forward<T> {
    pub(super) fn for_problem(card: &Card, problem: &Problem, features: Features) -> Result<Self> {
        let dims = (problem.head_dim(), problem.v_head_dim());
        let plain = Self::on(|| card.device_name(), problem.dtypes(), dims)?;
        let negates = problem.scale() < 0.0 && !features.change_scores();
        let kernel = Self { negates, sinks: problem.has(Extra::Sinks), features, ..plain };
        Ok(kernel.tiled(kernel.tiled(false).has_few_rows(card, problem)))
    }

    /// Whether `problem` is better served by smaller tiles than this kernel's, which may share each row's keys.
    pub(super) fn has_few_rows(&self, card: &Card, problem: &Problem) -> bool {
        let shape = self.tiling.shape();
        let rows = problem.batch() * problem.q_len() * problem.group_size();
        let are_few = rows <= problem.sequences() * T::FEW_ROWS as usize;
        // Under `indices` a tile has one query.
        if self.features.indices && problem.group_size() <= T::FEW_ROWS as usize {
            return true;
        }
        let leave_chip_idle = most_keys(problem, shape) >= SPLITTABLE_KEYS
            && GqaPacking::new(problem, shape).tiles(problem) <= card.multiprocessors as usize / 4;
        are_few || leave_chip_idle
    }

    pub(super) fn new(dtype: DType, head_dim: usize) -> Result<Self> {
        Self::on(|| "cuda".into(), uniform(dtype), (head_dim, head_dim.min(WIDEST_VALUES as usize)))
    }

    /// For each width and for few rows and many, the kernels with no option and those of [`Features::samples`].
    pub fn samples() -> impl Iterator<Item = Self> {
        let of_dtype = |(widths, dtypes): (_, DTypes)| {
            let plain = Self::plain(T::formats(dtypes)?, widths);
            // The two kinds of half differ in nothing but their name, and widening does not depend on the options.
            let all = Features::samples(dtypes.out);
            let options = match (dtypes.q, dtypes.k) {
                (DType::F16, DType::F16) => vec![all[0]],
                (DType::BF16, DType::E4M3) => {
                    vec![all[0], all[1], Features { ragged: true, ..all[2] }, all[all.len() - 1]]
                }
                _ if dtypes.k.fp8().is_none() => all.into(),
                _ => Vec::from_iter(matches!(widths, (128 | 256, _)).then_some(all[1])),
            };
            // An invariant kernel has tilings of its own.
            let invariant = [all[1], Features { ragged: true, ..all[2] }].map(|it| Features { invariant: true, ..it });
            let invariant = invariant.into_iter().filter(move |_| dtypes.q == DType::BF16 && dtypes.k != DType::E5M2);
            let with_options = (options.into_iter().chain(invariant)).map(move |features| Self {
                sinks: features.ragged,
                features,
                ..plain
            });
            let flagged = [Self { negates: true, ..plain }, Self { sinks: true, ..plain }];
            Some(with_options.chain(flagged.into_iter().filter(move |_| dtypes.k.fp8().is_none())))
        };
        let kinds = T::WIDTHS.iter().flat_map(|&widths| dtypes::all().map(move |it| (widths, it)));
        kinds.filter_map(of_dtype).flatten().flat_map(|kernel| [false, true].map(|few_rows| kernel.tiled(few_rows)))
    }

    pub(super) fn is_plain(&self) -> bool {
        self.dtypes == uniform(float(DType::BF16))
            && self.features == Features::default()
            && !self.negates
            && !self.sinks
    }

    pub(super) fn shape(&self) -> TileShape {
        TileShape { one_head: self.features.one_head, ..self.tiling.shape() }
    }

    /// The format in which O is written.
    pub(crate) fn written(&self) -> Float {
        if self.features.unrounded { Float::Single } else { self.dtypes.out }
    }

    pub(crate) fn may_split(&self) -> bool {
        self.tiling.shape().rows <= T::FEW_ROWS
    }

    pub(crate) fn tiled(self, few_rows: bool) -> Self {
        let has_room = T::FAMILY == Family::Hopper && self.width <= 128 && !few_rows;
        let tiled_bias = self.features.tiled_bias && has_room;
        let one_head = self.features.one_head || tiled_bias;
        let features = Features { tiled_bias, one_head, learns: false, ..self.features };
        Self { tiling: T::fastest(&Self { features, ..self }, few_rows), features, ..self }
    }

    fn on(device: impl Fn() -> String, dtypes: DTypes, (head_dim, v_head_dim): (usize, usize)) -> Result<Self> {
        let refusal = |reason| Error::Unsupported { device: device(), reason };
        let dtypes = T::formats(dtypes).ok_or_else(|| refusal(T::FAMILY.refusal(dtypes)))?;
        let fits = |&(width, v_width): &(u32, u32)| head_dim <= width as usize && v_head_dim <= v_width as usize;
        let widths = T::WIDTHS.iter().copied().find(fits).ok_or_else(|| {
            refusal(match T::WIDTHS[T::WIDTHS.len() - 1] {
                (_, WIDEST_VALUES) => {
                    format!(
                        "its kernels take values of at most {WIDEST_VALUES} channels, not {v_head_dim}; use the CPU"
                    )
                }
                (widest, _) => format!("the {} kernels take heads of at most {widest} channels", T::FAMILY),
            })
        })?;
        Ok(Self::plain(dtypes, widths))
    }

    fn plain(dtypes: DTypes<Float>, (width, v_width): (u32, u32)) -> Self {
        let (features, tiling) = Default::default();
        Self { dtypes, width, v_width, negates: false, sinks: false, features, tiling }.tiled(false)
    }
}

impl<T: ForwardTiling> fmt::Display for Forward<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { dtypes, width, v_width, features, .. }, TileShape { rows, keys, .. }) = (self, self.tiling.shape());
        write!(f, "{}_{}_{}_d{width}", T::FAMILY, T::PURPOSE, dtypes::Name(*dtypes))?;
        if v_width != width {
            write!(f, "_v{v_width}")?;
        }
        let flag = |is_set, name| if is_set { name } else { "" };
        write!(f, "_{rows}x{keys}{}", self.tiling.suffix())?;
        write!(f, "{}{}{features}", flag(self.negates, "_negated"), flag(self.sinks, "_sinks"))
    }
}
