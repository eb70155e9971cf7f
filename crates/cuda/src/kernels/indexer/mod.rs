//! DeepSeek's indexer. Queries go by in strips: [`scores`] ranks a strip's keys, and [`top_k`] lists the best.
//!
//! A *rank* here is a score's bits as an integer of the same order. No score has the rank 0.

mod scores;
mod top_k;

use heedful_core::{DeviceView, Error, Indexer, Result};
use heedful_ptx::instruction::Global;
use heedful_ptx::{Kernel, Val, arguments};
pub use scores::IndexerKernel;
pub use top_k::TopKKernel;

use super::copy::Strided;
use super::queue::count_tiles;
use super::sequences::{Batch, Ragged, Sequence, Side, Span};
use super::strided::Table;
use crate::plan::PlanBuilder;
use crate::{Step, Variant};

/// The ranks of a strip take at most this much, unless one tile's take more. On an H100 at 32k keys, half of it is 2%
/// slower, and twice as much 5% faster.
const STRIP_BYTES: usize = 64 << 20;

arguments! {
    /// Some tiles of queries, numbered through all batch entries.
    struct StripParams => StripParamsInKernel {
        first_tile: i32,
        tiles_per_entry: i32,
        /// A row for each query of each tile.
        ranks: Global,
        row_bytes: i64,
        top: i32,
        /// 0 unless it is causal.
        compress_ratio: i32,
        q_start: Table,
    }
}

pub(crate) fn plan(builder: &mut PlanBuilder<'_>, indexer: &Indexer<DeviceView>, out: &DeviceView) -> Result<()> {
    let (card, attention, options) = (builder.card, indexer.attention(), indexer.options());
    let problem = attention.problem();
    let kernel = IndexerKernel::for_problem(card, problem)
        .map_err(|reason| Error::Unsupported { device: card.device_name(), reason })?;
    if indexer.shape().contains(&0) {
        return Ok(());
    }
    let (queries, blocks) = (kernel.queries() as usize, problem.kv_len().div_ceil(kernel.block() as usize));
    let (entries, tiles_per_entry) = Side::Queries.cut(problem, kernel.queries());
    let tiles = count_tiles(card, &[entries, tiles_per_entry, queries])? as usize / queries;
    // Lists that have room for every key need no scores.
    let row_bytes =
        if problem.kv_len() > options.top { blocks * kernel.block() as usize * size_of::<u32>() } else { 0 };
    let strip = tiles.div_ceil(tiles.div_ceil((STRIP_BYTES / (queries * row_bytes).max(1)).max(1)));
    let ranks = Global(builder.reserve::<u8>((strip * queries) as u128 * row_bytes as u128)?);
    let (ragged, inputs) = (Ragged::of(builder, attention)?, scores::Inputs::new(builder, indexer)?);

    for first_tile in (0..tiles).step_by(strip) {
        let params = StripParams {
            first_tile: first_tile as i32,
            tiles_per_entry: tiles_per_entry as i32,
            ranks,
            row_bytes: row_bytes as i64,
            top: options.top as i32,
            compress_ratio: if options.causal { options.compress_ratio as i32 } else { 0 },
            q_start: Table::new(options.q_start.as_ref()),
        };
        let launch = |variant, ctas: usize| {
            Step::launch(variant, ctas as u32, &params).and(Some(Sequence::of(problem))).and(Some(ragged))
        };
        let tiles = strip.min(tiles - first_tile);
        if row_bytes > 0 {
            let splits = kernel.splits(card, tiles, blocks);
            builder.push(launch(Variant::Indexer(kernel), tiles * splits).and(Some(inputs)).and(Some(splits as i32)));
        }
        let top_k = Variant::TopK(TopKKernel::for_slots(problem.kv_len()));
        builder.push(launch(top_k, tiles * queries).and(Some(Strided::from(out))).and(Some(queries as i32)));
    }
    Ok(())
}

/// One tile of a strip.
struct Tile<'k> {
    strip: StripParamsInKernel<'k>,
    span: Span<'k>,
    /// Counted from its sequence's first. It may lie past the last.
    first_query: Val<'k, i32>,
    /// The position of its sequence's first query.
    start: Val<'k, i32>,
    ranks: Val<'k, Global>,
}

impl<'k> Tile<'k> {
    /// Takes the arguments that both kernels begin with, and returns what finds the `nth` tile of so many `queries`.
    fn declare(k: &'k Kernel) -> impl Fn(Val<'k, i32>, Val<'k, i32>) -> Self {
        let (strip, batch) = (k.argument::<StripParams>("strip"), Batch::declare(k, true));
        move |nth, queries| {
            let number = strip.first_tile + nth;
            let (span, own) =
                batch.find(Side::Queries, number / strip.tiles_per_entry, number % strip.tiles_per_entry, queries);
            let start = strip.q_start.entry_if(span.index.widen(), batch.is_claimed(&span), span.sequence.position);
            let ranks = strip.ranks.offset((nth * queries).widen() * strip.row_bytes);
            Self { strip, span, first_query: own * queries, start, ranks }
        }
    }

    /// How many of its queries exist, if that is not more than it has.
    fn queries_left(&self) -> Val<'k, i32> {
        self.span.sequence.q_len - self.first_query
    }

    /// How many of the sequence's first keys its `nth` query sees.
    fn visible(&self, nth: Val<'k, i32>) -> Val<'k, i32> {
        let (keys, ratio, later) = (self.span.sequence.kv_len, self.strip.compress_ratio, self.first_query + nth + 1);
        let tokens = (self.start.min(later.kernel().value(i32::MAX) - later) + later).max(0);
        ratio.eq(0).select(keys, (tokens / ratio.max(1)).min(keys))
    }

    fn ranks_of(&self, nth: Val<'k, i32>) -> Val<'k, Global> {
        self.ranks.offset(nth.widen() * self.strip.row_bytes)
    }
}
