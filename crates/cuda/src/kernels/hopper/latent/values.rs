//! The two warpgroups that hold O. They have few registers beside it, so they are told all that they need.

use heedful_ptx::Val;
use heedful_ptx::instruction::{Float, Global, Shared};
use heedful_ptx::tile::{Accumulator, PerRow};

use super::shares::{GIVES, Work};
use super::{HALF, Latent, Pipelines, ROWS};

/// The channels of one product. The assembler takes none wider in a CTA of this many threads.
const QUARTER: u32 = HALF / 2;

/// Which half of the channels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Left,
    Right,
}

/// What becomes of a tile's O.
pub(super) struct Ending<'k> {
    /// Where each row goes, or null.
    pub rows: PerRow<Val<'k, Global>>,
    pub normalisers: PerRow<Val<'k, f32>>,
    /// Unless it is 1, O is a part, which goes to the workspace in f32.
    pub split: Val<'k, i32>,
}

pub(super) fn run<'k>(kernel: &Latent, work: &Work<'_, 'k>, pipelines: Pipelines<'_, 'k>, side: Side) {
    let (k, weights) = (work.params.common.out.columns.kernel(), pipelines.p.reader().pinned());
    let (endings, cue) = (pipelines.endings.end(), (side == Side::Left).then(|| pipelines.cue.end()));
    let (ring, first_column) = match side {
        Side::Left => (pipelines.left.reader().pinned(), 0),
        Side::Right => (pipelines.right.reader().pinned(), HALF),
    };
    pipelines.jobs.follow(|job| {
        k.converge();
        if side == Side::Right {
            ring.skip();
        }
        let mut o = [0, 1].map(|_| Accumulator::zeros(k, QUARTER));
        work.take_over(&job, |handover| handover.take(&mut o));
        job.blocks(None).for_each(|_| {
            let p = weights.next_fetched();
            k.converge();
            let factors = own_factors(p.sidecar()).load_vector::<f32, 2>();
            let has_moved = !(factors[0].eq(1.0) & factors[1].eq(1.0)).in_all_lanes();
            k.if_(has_moved.uniform(), || o.iter_mut().for_each(|o| o.scale_rows(factors)));
            cue.iter().for_each(|cue| cue.take());
            // O += P·V. The block has arrived, since P was made from it.
            let (values, [first, second]) = (ring.next_known(), &mut o);
            let tile = values.tile();
            let quarter = |nth: u32| tile.columns(k.value((nth * QUARTER / tile.panel_columns()) as i32), QUARTER);
            let mut product = k.multiply_into(first, p.tile(), values.narrowed(|_| quarter(0)));
            product.beside(second, p.tile(), quarter(1));
            product.wait();
            p.release();
        });
        let words = endings.receive();
        k.converge();
        Ending::from_words(words).write(kernel, work, &mut o, first_column);
    });
}

/// Where the factors of this thread's two rows lie, in the sidecar of a P.
pub(super) fn own_factors(sidecar: Val<'_, Shared>) -> Val<'_, Shared> {
    sidecar.offset((sidecar.kernel().thread() >> 2 & (ROWS as i32 / 2 - 1)) * 8)
}

impl<'k> Ending<'k> {
    pub(super) const WORDS: usize = 7;

    pub(super) fn words(&self) -> [Val<'k, u32>; Ending::WORDS] {
        let ([[a, b], [c, d]], [e, f]) = (self.rows.map(|it| it.words()), self.normalisers.map(|it| it.cast()));
        [a, b, c, d, e, f, self.split.cast()]
    }

    fn from_words(words: [Val<'k, u32>; Ending::WORDS]) -> Self {
        Self {
            rows: [0, 2].map(|at| Val::from_words([words[at], words[at + 1]])),
            normalisers: [words[4].cast(), words[5].cast()],
            split: words[6].of_first_lane().cast(),
        }
    }

    fn write(&self, kernel: &Latent, work: &Work<'_, 'k>, o: &mut [Accumulator<'k>; 2], first_column: u32) {
        let (k, dtype, exist) = (self.split.kernel(), kernel.written(), self.rows.map(|it| it.is_given()));
        let columns = [first_column, first_column + QUARTER];
        let starts = |column: u32, dtype: Float| self.rows.map(|row| row.offset(i64::from(column * dtype.bytes())));
        let whole = || {
            for (o, column) in o.iter().zip(columns) {
                let mut o = o.snapshot();
                o.scale_rows(self.normalisers);
                let left = || work.params.common.out.columns - column as i32;
                if dtype == Float::Single {
                    o.store(starts(column, dtype), exist, left());
                } else {
                    o.pack(dtype).store_widely(starts(column, dtype), exist, left());
                }
            }
        };
        let Some(handover) = work.handover() else { return whole() };
        let part = || {
            for (o, column) in o.iter().zip(columns) {
                o.store(starts(column, Float::Single), exist, k.value(QUARTER as i32));
            }
        };
        k.if_(self.split.eq(1).uniform(), whole)
            .otherwise(|| k.if_(self.split.eq(GIVES).uniform(), || handover.give(o)).otherwise(part));
    }
}
