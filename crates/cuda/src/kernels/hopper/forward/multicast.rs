//! Which calls gain from multicast, where a pair of CTAs takes a tile of twice the rows and reads each key from L2 once.

use heedful_core::Problem;

use super::{Forward, Tiling};
use crate::kernels::schedule::GqaPacking;
use crate::{Card, Features};

// Measured on an H100, where the gain is up to 2.5%, and over 10% at head_dim 120 and 248, whose rows L2 gives slowly.

/// With fewer keys for each row, or fewer tiles for each multiprocessor, there is none.
const LEAST_KEYS: f64 = 4000.0;
const LEAST_TILES: usize = 2;
/// The share of work that taller tiles may add, by padding and at the band's edges.
const MOST_WASTE: f64 = 0.005;

impl Forward {
    /// The same with multicast, if that is written. Widths of 192 gain nothing.
    pub(crate) fn multicasting(self) -> Option<Self> {
        let is_plain = self.features == Features::default() && !self.negates && !self.sinks;
        let is_written = is_plain && matches!(self.width, 128 | 256) && self.narrow_format().is_none();
        (is_written && self.tiling.consumers == 2)
            .then_some(Self { tiling: Tiling { multicasts: true, ..self.tiling }, ..self })
    }

    /// The same with multicast, where that is faster.
    pub(crate) fn multicasting_if_faster(self, card: &Card, problem: &Problem) -> Self {
        let is_faster = |paired: &Self| {
            let [alone, in_pairs] = [&self, paired].map(|kernel| GqaPacking::new(problem, kernel.shape()));
            let (tiles, ctas) = (alone.tiles(problem), card.multiprocessors as usize);
            if !paired.runs_on(card) || !ctas.is_multiple_of(2) || tiles < LEAST_TILES * ctas {
                return false;
            }
            let (band, last) = (problem.band(), problem.q_len() - 1);
            let keys = band.pairs(problem.q_len()) as f64 / problem.q_len() as f64;
            let (first, last) = (band.keys(0), band.keys(last));
            let edges = u8::from(first.start != last.start) + u8::from(first.end != last.end);
            let added_queries = in_pairs.queries(paired.shape()) as f64 - alone.queries(self.shape()) as f64;
            let padding = (2 * in_pairs.tiles(problem)) as f64 / tiles as f64 - 1.0;
            keys >= LEAST_KEYS && padding + f64::from(edges) * added_queries / 2.0 / keys <= MOST_WASTE
        };
        self.multicasting().filter(is_faster).unwrap_or(self)
    }
}
