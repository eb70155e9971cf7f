//! The choices about the order in which tiles of keys meet their queries, and add to dQ. All were measured on an H100.

use heedful_core::{Extra, Problem};

use super::QueryTiles;
use super::parts::queries_of_a_tile;
use crate::Card;

/// Windows of up to so many keys are narrow, however short the sequences.
const NARROW_WINDOW: usize = 1024;

/// With up to so many keys for a query, clearing its dQ and reading the zeros costs more than taking turns does.
const FEW_KEYS: usize = 1024;

/// The keys of a tile, and the pairs of a query and a channel that it gets through while a turn at dQ is passed on.
const TILE_KEYS: usize = 128;
const TURN_COST: usize = 2 * 64 * 128;

/// More units would spill out of L2.
const WIDEST_BAND: usize = 16;

/// The keys that a query sees at most, whatever the lengths.
fn window(problem: &Problem) -> Option<usize> {
    let options = problem.options();
    let (left, right) = options.window.0.zip(if options.causal { Some(0) } else { options.window.1 })?;
    Some(left.saturating_add(right).saturating_add(1))
}

/// Whether a tile takes all the blocks of one head before the next. Under a narrow window, neighbouring tiles start on
/// different queries, and L2 keeps a block from one to the next only if few steps lie between them.
pub(super) fn goes_head_by_head(problem: &Problem) -> bool {
    // A deterministic call's order must not depend on the lengths.
    let widest = if problem.options().deterministic { NARROW_WINDOW } else { NARROW_WINDOW.max(problem.q_len() / 2) };
    window(problem).is_some_and(|keys| keys <= widest)
}

/// Whether few tiles add to a block's dQ. The tiles of varlen sequences seldom come to one at the same time, and gain
/// from turns up to twice the length.
pub(super) fn has_few_terms(problem: &Problem) -> bool {
    let keys = problem.kv_len() / if problem.has(Extra::CuSeqlensK) { 2 * problem.sequences().max(1) } else { 1 };
    window(problem).map_or(keys, |window| window.min(keys)) <= FEW_KEYS
}

/// How many units are taken together, so that a tile starts a turn's time after the one before it in its unit. Under a
/// window that one is ahead by itself.
pub(super) fn band(card: &Card, problem: &Problem, tiles: QueryTiles, parts: usize) -> usize {
    let (queries, _) = queries_of_a_tile(problem, TILE_KEYS);
    let work = queries as usize * (problem.group_size() / parts) * tiles.width as usize + TURN_COST / 2;
    let is_staggered = window(problem).is_some_and(|keys| keys < problem.kv_len() / 2);
    if is_staggered { 1 } else { (card.multiprocessors as usize * TURN_COST).div_ceil(work).min(WIDEST_BAND) }
}
