//! Merging results by their LSE. Each thread sums one [`Piece`] of a row over the parts, in order.
//!
//! Parts are arguments, so a launch takes only a few. With more, each launch leaves its threads' sums to the next,
//! unfinished: an LSE in between would round the weights.

use std::f32::consts::{LN_2, LOG2_E};
use std::fmt;

use heedful_core::{DType, DeviceView, Merge, Output, Result, Tensor};
use heedful_ptx::instruction::Global;
use heedful_ptx::{Arguments, Kernel, Module, Target, Val, arguments};

use super::copy::Strided;
use super::dtypes::FLOATS;
use super::piece::Piece;
use super::strided::Table;
use crate::plan::PlanBuilder;
use crate::{Step, Variant};

const THREADS: usize = 128;
const CTAS_PER_MULTIPROCESSOR: usize = 64;

/// The parts of one launch: two, as most merges have, or as many as the registers hold.
const FEW: usize = 2;
const MANY: usize = 8;

/// A kernel that merges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MergeKernel {
    from: DType,
    to: DType,
    piece: Piece,
    parts: usize,
}

arguments! {
    /// One that is absent has no LSE.
    struct Part => PartInKernel {
        out: Strided,
        lse: Table,
    }
}

arguments! {
    struct MergeParams => MergeParamsInKernel {
        q_len: i64,
        heads: i64,
        width: i64,
        pieces_per_row: i64,
        pieces: i64,
        /// Where the launch before left its [`Partial`], and where the next looks for them; null if there is none.
        earlier: Global,
        later: Global,
        out: Strided,
        lse: Global,
    }
}

pub(crate) fn plan(
    builder: &mut PlanBuilder<'_>,
    merge: &Merge<'_, DeviceView>,
    out: &DeviceView,
    lse: Option<u64>,
) -> Result<()> {
    let ([batch, q_len, heads, width], parts) = (merge.out_shape(), merge.parts());
    let piece = Piece::of(parts.iter().map(|part| &part.out).chain([out]));
    let kernel = MergeKernel {
        from: parts[0].out.layout().dtype(),
        to: out.layout().dtype(),
        piece,
        parts: if parts.len() <= FEW && piece == Piece::Eight { FEW } else { MANY },
    };
    // A row with no channels still has an LSE.
    let pieces_per_row = (width / piece as usize).max(1);
    let (pieces, launches) = (batch * q_len * heads * pieces_per_row, parts.len().div_ceil(kernel.parts));
    if pieces == 0 {
        return Ok(());
    }
    let partial =
        if launches > 1 { builder.reserve::<f32>(pieces as u128 * Partial::words(piece) as u128)? } else { 0 };
    let ctas = pieces.div_ceil(THREADS).min(builder.card.multiprocessors as usize * CTAS_PER_MULTIPROCESSOR);

    let [q_len, heads, width, pieces_per_row, pieces] = [q_len, heads, width, pieces_per_row, pieces].map(|n| n as i64);
    for (nth, parts) in parts.chunks(kernel.parts).enumerate() {
        let [earlier, later] = [nth > 0, nth + 1 < launches].map(|exists| Global(if exists { partial } else { 0 }));
        let (out, lse) = (out.into(), Global(lse.unwrap_or(0)));
        let mut arguments = Vec::new();
        MergeParams { q_len, heads, width, pieces_per_row, pieces, earlier, later, out, lse }.encode(&mut arguments);
        for part in (0..kernel.parts).map(|nth| parts.get(nth)) {
            let (out, lse) = part.map_or((out, None), |Output { out, lse }| (out.into(), Some(lse)));
            Part { out, lse: Table::new(lse) }.encode(&mut arguments);
        }
        builder.push(Step::Launch {
            variant: Variant::Merge(kernel),
            ctas: ctas as u32,
            cluster: 1,
            arguments,
            seed_at: None,
        });
    }
    Ok(())
}

/// The sum of the weights, and the weighted values, where an LSE of `row_max` weighs 1.
struct Partial<'k> {
    row_max: Val<'k, f32>,
    row_sum: Val<'k, f32>,
    values: Vec<Val<'k, f32>>,
}

impl<'k> Partial<'k> {
    fn words(piece: Piece) -> usize {
        2 + piece as usize
    }

    /// Each word has a plane of its own, in which neighbouring threads are neighbours.
    fn places(
        first: Val<'k, Global>,
        own: Val<'k, i64>,
        pieces: Val<'k, i64>,
    ) -> impl Iterator<Item = Val<'k, Global>> {
        (0..).map(move |word: i64| first.offset((pieces * word + own) * size_of::<f32>() as i64))
    }

    /// One whose `row_max` is −∞ adds nothing, whatever its values are. A NaN is not lost, though the maximum skips it.
    fn join(all: &[Self]) -> Self {
        let row_max = all[1..].iter().fold(all[0].row_max, |row_max, partial| row_max.max(partial.row_max));
        let zero = row_max.kernel().value(0.0);
        let mut joined = Self { row_max, row_sum: zero, values: vec![zero; all[0].values.len()] };
        for partial in all {
            let (is_empty, weight) =
                (partial.row_max.eq(f32::NEG_INFINITY), ((partial.row_max - row_max) * LOG2_E).exp2());
            let add =
                |sum: &mut Val<'k, f32>, term: Val<'k, f32>| *sum = is_empty.select(*sum, term.mul_add(weight, *sum));
            add(&mut joined.row_sum, partial.row_sum);
            joined.values.iter_mut().zip(&partial.values).for_each(|(sum, &term)| add(sum, term));
        }
        Self { row_max: joined.row_sum.is_nan().select(f32::NAN, row_max), ..joined }
    }
}

impl MergeKernel {
    /// Every one.
    pub fn all() -> impl Iterator<Item = Self> {
        let forms = [(Piece::Single, MANY), (Piece::Eight, FEW), (Piece::Eight, MANY)];
        let dtypes = FLOATS.into_iter().flat_map(|from| FLOATS.map(|to| (from, to)));
        dtypes.flat_map(move |(from, to)| forms.map(|(piece, parts)| Self { from, to, piece, parts }))
    }

    pub(super) fn module(self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm80, THREADS as u32);
        let MergeParamsInKernel { q_len, heads, width, pieces_per_row, pieces, earlier, later, out, lse } =
            k.argument::<MergeParams>("params");
        let parts: Vec<_> = (0..self.parts).map(|nth| k.argument::<Part>(&format!("part_{nth}"))).collect();
        let thread = k.cta() * THREADS as i32 + k.thread();
        k.for_(thread.widen()..pieces, (k.ctas() * THREADS as i32).widen(), |own| {
            let (row, channel) = (own / pieces_per_row, own % pieces_per_row * self.piece as i64);
            let (token, head) = (row / heads, row % heads);
            let (batch, query) = (token / q_len, token % q_len);
            let (index, lse_index) = ([batch, query, head, channel], (batch * heads + head) * q_len + query);

            let mut places = Partial::places(earlier, own, pieces);
            let mut next = |otherwise| places.next().expect("they do not end").load_if(earlier.is_given(), otherwise);
            let (row_max, row_sum) = (next(f32::NEG_INFINITY), next(0.0));
            let mut all =
                vec![Partial { row_max, row_sum, values: (0..self.piece as usize).map(|_| next(0.0)).collect() }];
            all.extend(parts.iter().map(|part| Partial {
                row_max: part.lse.entry_if(lse_index, k.value(true), f32::NEG_INFINITY),
                row_sum: k.value(1.0),
                values: self.piece.load(self.from, part.out.element(index), part.lse.is_given() & channel.lt(width)),
            }));
            let Partial { row_max, row_sum, values } = Partial::join(&all);

            k.if_(later.is_given(), || {
                let words = [row_max, row_sum].into_iter().chain(values.iter().copied());
                words.zip(Partial::places(later, own, pieces)).for_each(|(word, place)| place.store(word));
            })
            .otherwise(|| {
                let normaliser = row_sum.eq(0.0).select(0.0, row_sum.recip());
                let values: Vec<_> = values.iter().map(|&sum| sum * normaliser).collect();
                self.piece.store(self.to, out.element(index), channel.lt(width), &values);
                k.if_(lse.is_given() & channel.eq(0), || {
                    lse.offset(lse_index * size_of::<f32>() as i64).store(row_sum.log2().mul_add(LN_2, row_max));
                });
            });
        });
        k.finish()
    }
}

impl fmt::Display for MergeKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "merge_{}_{}_into_{}_by_{}", self.parts, self.from, self.to, self.piece as usize)
    }
}
