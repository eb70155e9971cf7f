//! Which calls the kernel takes, and how it divides them.

use heedful_core::{Attention, DType, DeviceView, Extra, Precision, Problem, Record, Tensor};

use super::shares::UNIT_COST;
use super::{HALF, KEYS, Latent, ROWS, records};
use crate::kernels::dtypes::{float, uniform};
use crate::kernels::persistent::pages;
use crate::kernels::schedule::{GqaPacking, most_keys};
use crate::{Card, Family, Features, ForwardTiling, TileShape};

/// With four CTAs on the same keys, memory is no longer the limit.
const LARGEST_TEAM: u32 = 4;

/// Each run of keys takes TMA up to nine copies, which one warp starts in turn. Threads fetch shorter runs.
const SHORTEST_RUN: u32 = 16;

/// What writing and combining parts costs, in the time of as many blocks.
const COMBINE_COST: usize = 8;

/// What handing over costs in all, in blocks of records. With other keys an H100 is at its power limit, where a few
/// idle multiprocessors cost little.
const HANDOVER_COST: usize = 3;

/// With this many tiles for each CTA, the last of them hardly matter.
const MANY_TILES_PER_CTA: usize = 16;

/// The choices that change the speed of a kernel for MLA and not what it computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LatentTiling {
    /// Whether threads fetch the keys, rather than TMA. They must under `indices`, and for cache records.
    pub gathers: bool,
    /// Whether CTAs take equal shares of all blocks, rather than whole tiles from a queue.
    pub balanced: bool,
    /// How many CTAs share a tile's queries, each with 64 rows; 1 unless it is `balanced`.
    pub row_tiles: u32,
}

impl ForwardTiling for LatentTiling {
    const FAMILY: Family = Family::Hopper;
    const PURPOSE: &str = "latent";
    const SKIPS_BLOCKS: bool = false;
    /// It cuts keys in its own way.
    const FEW_ROWS: u32 = 0;
    const WIDTHS: &[(u32, u32)] = &[(512, 512), (576, 512)];

    fn fastest(kernel: &Latent, few_rows: bool) -> Self {
        let Features { indices, record, .. } = kernel.features;
        Self { gathers: indices || record.is_some(), balanced: few_rows, row_tiles: 1 }
    }

    fn shape(&self) -> TileShape {
        TileShape { rows: ROWS * self.row_tiles, keys: KEYS, resident: 1, one_head: false }
    }

    fn suffix(&self) -> &'static str {
        match (self.gathers, self.balanced) {
            (false, false) => "",
            (false, true) => "_balanced",
            (true, false) => "_gathering",
            (true, true) => "_gathering_balanced",
        }
    }
}

impl LatentTiling {
    /// How many of a KV head's `packs` of heads a team takes at once.
    pub(super) fn packs_in_unit(&self, card: &Card, packs: u32) -> u32 {
        let most = LARGEST_TEAM.min(card.multiprocessors) / self.row_tiles;
        (1..=most).rfind(|&count| packs.is_multiple_of(count)).unwrap_or(1)
    }
}

impl Latent {
    /// Whether the dtypes, widths and options of `problem` are among those that are written.
    fn takes(card: &Card, problem: &Problem) -> bool {
        let (Features { dropout, scores, masks, record, .. }, dtype) = (Features::of(problem), problem.dtypes().q);
        card.family == Family::Hopper
            && problem.head_dim() > HALF as usize
            && problem.v_head_dim() <= 2 * HALF as usize
            && matches!(dtype, DType::BF16 | DType::F16)
            && (record.is_some() || problem.dtypes() == uniform(dtype))
            && problem.options().precision == Precision::Exact
            && !dropout
            && scores.is_none()
            && masks.is_none()
    }

    /// The kernel for a call that it [takes](Self::takes), if the values lie in the keys.
    pub(crate) fn if_suited(card: &Card, attention: &Attention<DeviceView>) -> Option<Self> {
        let (problem, record) = (attention.problem(), attention.problem().record());
        let is_suited = attention.values_are_in_keys()
            && !attention.k().layout().is_empty()
            && Self::takes(card, problem)
            && (problem.options().deterministic || record.is_none_or(|it| records::are_aligned(it, attention.k())));
        if !is_suited {
            return None;
        }
        let (features, dtype) = (Features::of(problem), problem.dtypes().q);
        let (width, _) = LatentTiling::WIDTHS.iter().find(|(width, _)| problem.head_dim() <= *width as usize)?;
        let Features { ragged, indices, invariant, unrounded, .. } = features;
        let features = Features { ragged, indices, record, invariant, unrounded, ..Features::default() };
        let (negates, sinks) = (problem.scale() < 0.0, problem.has(Extra::Sinks));
        let mut kernel = Self { negates, sinks, ..Self::with(dtype, *width, features) };
        kernel.tiling.gathers |= features.ragged && pages::piece(attention, KEYS).0 < SHORTEST_RUN;
        kernel.tiling.balanced = gains_by_balance(card, attention, kernel.tiling);
        if kernel.tiling.balanced && !features.indices {
            kernel.tiling.row_tiles = row_tiles(card, problem);
        }
        Some(kernel)
    }

    /// Whether it can run with its tiling, where `fastest` is the kernel that a call would get.
    pub(crate) fn can_replace(&self, fastest: Self) -> bool {
        let (own, theirs) = (self.tiling, fastest.tiling);
        *self == Self { tiling: own, ..fastest }
            && (own.gathers || !theirs.gathers)
            && (own.balanced, own.row_tiles) == (theirs.balanced, theirs.row_tiles)
    }

    /// Each source of keys at each width, balanced and not.
    pub(crate) fn latent_samples() -> impl Iterator<Item = Self> {
        let none = Features::default();
        let sources = move |width| {
            let record = Record::ALL.into_iter().find(|record| record.head_dim() == width as usize);
            let unrounded = (width, true, Features { indices: true, record, unrounded: true, ..none });
            [(false, false, None), (true, false, None), (true, true, None), (true, false, record), (true, true, record)]
                .map(|(gathers, indices, record)| (width, gathers, Features { indices, record, ..none }))
                .into_iter()
                .chain([unrounded])
        };
        let kinds = LatentTiling::WIDTHS.iter().flat_map(move |&(width, _)| sources(width));
        let kinds = kinds.flat_map(|source| [0, 1, 2, 3].map(|bits| (source, bits & 1 != 0, bits & 2 != 0)));
        kinds.map(|((width, gathers, features), ragged, balanced)| {
            let dtype = if width == 512 && ragged && features.record.is_none() { DType::F16 } else { DType::BF16 };
            let kernel = Self::with(dtype, width, Features { ragged, ..features });
            let row_tiles = if balanced && ragged && !features.indices { 2 } else { 1 };
            Self { sinks: ragged, tiling: LatentTiling { gathers, balanced, row_tiles }, ..kernel }
        })
    }

    fn with(dtype: DType, width: u32, features: Features) -> Self {
        let (dtypes, tiling) = (uniform(float(dtype)), LatentTiling::default());
        let kernel = Self { dtypes, width, v_width: 2 * HALF, negates: false, sinks: false, features, tiling };
        Self { tiling: LatentTiling::fastest(&kernel, false), ..kernel }
    }
}

/// Whether equal shares end sooner than whole tiles would. Where the host cannot see the lengths, one sequence may have
/// most of the keys.
fn gains_by_balance(card: &Card, attention: &Attention<DeviceView>, tiling: LatentTiling) -> bool {
    let (problem, shape, ctas) = (attention.problem(), tiling.shape(), card.multiprocessors as usize);
    let listed =
        attention.extras().get(Extra::Indices).map(|it| it.layout().shape()[3] * problem.options().index_block.get());
    let keys = listed.unwrap_or_else(|| most_keys(problem, shape));
    let (tiles, cost) = (GqaPacking::new(problem, shape).tiles(problem), keys.div_ceil(KEYS as usize) + UNIT_COST);
    let (total, are_even) = (tiles.saturating_mul(cost), listed.is_some() || !Features::of(problem).ragged);
    let spared = if are_even { tiles.div_ceil(ctas).saturating_mul(cost) - total / ctas } else { cost };
    let is_cheap = problem.record().is_some() && gains_by_handover(problem, tiles, ctas);
    !problem.options().deterministic
        && tiles < MANY_TILES_PER_CTA * ctas
        && total < 1 << 28
        && spared > if is_cheap { HANDOVER_COST } else { COMBINE_COST + UNIT_COST }
}

/// Those of every tile, under `indices`.
pub(super) fn listed_blocks(problem: &Problem) -> Option<usize> {
    problem.listed_slots().map(|slots| slots.div_ceil(KEYS as usize).max(1))
}

/// Whether most `tiles` of 64 rows are shorter than a share, and so full that combining them would cost more than
/// clearing the signals does.
pub(super) fn gains_by_handover(problem: &Problem, tiles: usize, ctas: usize) -> bool {
    tiles >= ctas + ctas.div_ceil(4) && problem.rows() > tiles.saturating_mul(ROWS as usize / 4)
}

/// As many as a sequence's rows fill, on average, beside the packs of its heads.
fn row_tiles(card: &Card, problem: &Problem) -> u32 {
    let queries = (problem.batch() * problem.q_len()).div_ceil(problem.sequences().max(1));
    let packs = problem.group_size().div_ceil(ROWS as usize).max(1);
    let tiles = (queries * problem.group_size().next_power_of_two().min(ROWS as usize)).div_ceil(ROWS as usize);
    let most = (LARGEST_TEAM.min(card.multiprocessors) as usize / packs).max(1);
    // The last unit of a sequence should not leave most of its team idle.
    (1..=most).rev().min_by_key(|&count| tiles.next_multiple_of(count)).unwrap_or(1) as u32
}
