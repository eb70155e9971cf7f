//! Cutting each group of heads into parts, where its tiles of keys are too few or too long to keep the chip busy.
//!
//! A part is then treated as a KV head of its own, whose gradients go to the workspace in f32.
//! [`postprocess`](super::postprocess) adds them up.

use heedful_core::{DType, DeviceView, Extra, Layout, Problem, Result, Tensor};
use heedful_ptx::instruction::{Float, Global};
use heedful_ptx::{Val, arguments};

use crate::Card;
use crate::kernels::integer::Integer;
use crate::kernels::sequences::Side;
use crate::kernels::strided::{Rows, store_quad};
use crate::plan::PlanBuilder;

/// It bounds the workspace.
const MOST_TILES_PER_CTA: usize = 4;

// Times on an H100, in that which a CTA takes for one query.

/// Starting and ending a tile.
const TILE_COST: f64 = 96.0;
/// Writing a tile's parts and reading them again, with the whole chip's bandwidth.
const TRAFFIC_COST: f64 = 2.4;
/// Starting to add them up.
const ADDING_COST: f64 = 128.0;

/// The number of parts with which the call ends soonest. It divides the group. A tile has so many `keys`.
pub(crate) fn fastest(card: &Card, problem: &Problem, keys: u32) -> usize {
    // The sums' order would depend on the batch.
    if problem.options().deterministic {
        return 1;
    }
    let (entries, tiles_per_unit) = Side::Keys.cut(problem, keys);
    let (ctas, tiles) = (card.multiprocessors as usize, (entries * problem.kv_heads() * tiles_per_unit).max(1));
    let (mean, most) = queries_of_a_tile(problem, keys as usize);
    let time = |parts: usize| {
        let (heads, tiles) = ((problem.group_size() / parts) as f64, tiles * parts);
        // Tiles of one length run in waves. Others are evened out, as far as the longest allows.
        let waves = if mean == most { tiles.div_ceil(ctas) as f64 } else { tiles as f64 / ctas as f64 };
        let adding = if parts > 1 { tiles as f64 * TRAFFIC_COST + ADDING_COST } else { 0.0 };
        ((waves * (heads * mean + TILE_COST)).max(heads * most + TILE_COST) + adding) as u64
    };
    let choices = 1..=problem.group_size().min(MOST_TILES_PER_CTA * ctas / tiles);
    choices.filter(|&parts| problem.group_size().is_multiple_of(parts)).min_by_key(|&parts| time(parts)).unwrap_or(1)
}

/// How many queries of a head see a tile, in the mean and at most. Varlen sequences are taken to be of one length.
pub(super) fn queries_of_a_tile(problem: &Problem, keys: usize) -> (f64, f64) {
    let each = |length: usize, starts| if problem.has(starts) { length / problem.sequences().max(1) } else { length };
    let (q_len, kv_len) = (each(problem.q_len(), Extra::CuSeqlensQ), each(problem.kv_len(), Extra::CuSeqlensK));
    let band = problem.band_of(q_len, kv_len);
    let most = q_len.min((band.offsets().end - band.offsets().start).max(0) as usize + keys) as f64;
    ((band.pairs(q_len) as f64 / kv_len.max(1) as f64 + (keys / 2) as f64).min(most), most)
}

/// Where the main kernel writes: `gradient` itself, or room for its parts.
pub(crate) fn room(builder: &mut PlanBuilder<'_>, gradient: &DeviceView, parts: usize) -> Result<DeviceView> {
    if parts == 1 {
        return Ok(*gradient);
    }
    let [batch, slots, kv_heads, width] = gradient.layout().shape();
    let layout = Layout::contiguous(DType::F32, [batch, slots, kv_heads * parts, width])?;
    DeviceView::new(builder.reserve::<f32>(layout.len() as u128)?, layout)
}

arguments! {
    /// The parts of dK or of dV, and where their sum goes.
    pub(crate) struct PartSums => PartSumsInKernel {
        room: Global,
        gradient: Rows,
        /// Of the gradient, or zero if it has no parts. A thread has four adjacent channels.
        pub quads: i32,
        slots: i32,
        kv_heads: i32,
        parts: i32,
    }
}

impl PartSums {
    pub(crate) fn new(room: &DeviceView, gradient: &DeviceView, parts: usize) -> Self {
        let [_, slots, kv_heads, _] = gradient.layout().shape();
        Self {
            room: Global(room.address()),
            gradient: Rows::new(gradient),
            quads: if parts > 1 { (gradient.layout().len() / 4) as i32 } else { 0 },
            slots: slots as i32,
            kv_heads: kv_heads as i32,
            parts: parts as i32,
        }
    }
}

impl<'k> PartSumsInKernel<'k> {
    /// Adds up and writes the quad with this number, if there is one.
    pub(super) fn add_up(&self, dtype: Float, quad: Val<'k, i32>) {
        let (k, width) = (quad.kernel(), self.gradient.columns);
        k.if_(quad.lt(self.quads), || {
            let (row, column) = (quad * 4).div_rem(width);
            let sums = [(); 4].map(|()| k.var(0.0));
            k.for_(row * self.parts..(row + 1) * self.parts, 1, |part| {
                let terms: [Val<'_, f32>; 4] = self.room.offset((part * width + column).widen() * 4).load_vector();
                sums.iter().zip(terms).for_each(|(sum, term)| sum.set(sum.get() + term));
            });
            let (token, kv_head) = row.div_rem(self.kv_heads);
            let (batch, slot) = token.div_rem(self.slots);
            let start = self.gradient.row([batch, slot, kv_head]);
            store_quad(dtype, start, column, sums.map(|sum| sum.get()), k.value(true));
        });
    }
}
