//! Merging results by their log-sum-exp. Each thread sums one [`Piece`] of a row over the parts, in order.
//!
//! Parts are arguments, so a launch takes only a few. With more, each launch leaves its threads' sums to the next,
//! unfinished: a log-sum-exp in between would round the weights.

use std::f32::consts::{LN_2, LOG2_E};
use std::fmt;

use heedful_core::{DType, DeviceView, Merge, Output, Result, Tensor};
use heedful_ptx::instruction::Global;
use heedful_ptx::{Arguments, Kernel, Module, Target, Val, arguments};

use super::copy::Side;
use super::piece::{FLOATS, Piece};
use super::strided::Table;
use crate::plan::Draft;
use crate::{Step, Variant};

const THREADS: usize = 128;
const BLOCKS_PER_MULTIPROCESSOR: usize = 64;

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
    /// One that is absent has no log-sum-exp.
    struct Part => PartInKernel {
        out: Side,
        lse: Table,
    }
}

arguments! {
    struct Call => CallInKernel {
        q_len: i64,
        heads: i64,
        width: i64,
        pieces_per_row: i64,
        pieces: i64,
        /// Where the launch before left its [`Sums`], and where the next looks for them; null if there is none.
        earlier: Global,
        later: Global,
        out: Side,
        lse: Global,
    }
}

pub(crate) fn plan(
    draft: &mut Draft<'_>,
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
    // A row with no channels still has a log-sum-exp.
    let pieces_per_row = (width / piece as usize).max(1);
    let (pieces, launches) = (batch * q_len * heads * pieces_per_row, parts.len().div_ceil(kernel.parts));
    if pieces == 0 {
        return Ok(());
    }
    let sums = if launches > 1 { draft.reserve::<f32>(pieces as u128 * Sums::words(piece) as u128)? } else { 0 };
    let blocks = pieces.div_ceil(THREADS).min(draft.card.multiprocessors as usize * BLOCKS_PER_MULTIPROCESSOR);

    let [q_len, heads, width, pieces_per_row, pieces] = [q_len, heads, width, pieces_per_row, pieces].map(|n| n as i64);
    for (nth, parts) in parts.chunks(kernel.parts).enumerate() {
        let [earlier, later] = [nth > 0, nth + 1 < launches].map(|exists| Global(if exists { sums } else { 0 }));
        let (out, lse) = (out.into(), Global(lse.unwrap_or(0)));
        let mut arguments = Vec::new();
        Call { q_len, heads, width, pieces_per_row, pieces, earlier, later, out, lse }.encode(&mut arguments);
        for part in (0..kernel.parts).map(|nth| parts.get(nth)) {
            let (out, lse) = part.map_or((out, None), |Output { out, lse }| (out.into(), Some(lse)));
            Part { out, lse: Table::new(lse) }.encode(&mut arguments);
        }
        draft.push(Step::Launch { variant: Variant::Merge(kernel), blocks: blocks as u32, cluster: 1, arguments });
    }
    Ok(())
}

/// Sums of weights and of weighted values, where a log-sum-exp of `base` weighs 1.
struct Sums<'k> {
    base: Val<'k, f32>,
    total: Val<'k, f32>,
    values: Vec<Val<'k, f32>>,
}

impl<'k> Sums<'k> {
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

    /// One whose base is −∞ adds nothing, whatever its values are. A NaN is not lost, though the maximum skips it.
    fn join(all: &[Self]) -> Self {
        let base = all[1..].iter().fold(all[0].base, |base, sums| base.max(sums.base));
        let zero = base.kernel().value(0.0);
        let mut joined = Self { base, total: zero, values: vec![zero; all[0].values.len()] };
        for sums in all {
            let (is_empty, weight) = (sums.base.eq(f32::NEG_INFINITY), ((sums.base - base) * LOG2_E).exp2());
            let add =
                |sum: &mut Val<'k, f32>, term: Val<'k, f32>| *sum = is_empty.select(*sum, term.mul_add(weight, *sum));
            add(&mut joined.total, sums.total);
            joined.values.iter_mut().zip(&sums.values).for_each(|(sum, &term)| add(sum, term));
        }
        Self { base: joined.total.is_nan().select(f32::NAN, base), ..joined }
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
        let CallInKernel { q_len, heads, width, pieces_per_row, pieces, earlier, later, out, lse } =
            k.argument::<Call>("call");
        let parts: Vec<_> = (0..self.parts).map(|nth| k.argument::<Part>(&format!("part_{nth}"))).collect();
        let thread = k.block() * THREADS as i32 + k.thread();
        k.for_(thread.widen()..pieces, (k.blocks() * THREADS as i32).widen(), |own| {
            let (row, channel) = (own / pieces_per_row, own % pieces_per_row * self.piece as i64);
            let (token, head) = (row / heads, row % heads);
            let (batch, query) = (token / q_len, token % q_len);
            let (index, lse_index) = ([batch, query, head, channel], (batch * heads + head) * q_len + query);

            let mut places = Sums::places(earlier, own, pieces);
            let mut next = |otherwise| places.next().expect("they do not end").load_if(earlier.is_given(), otherwise);
            let (base, total) = (next(f32::NEG_INFINITY), next(0.0));
            let mut all = vec![Sums { base, total, values: (0..self.piece as usize).map(|_| next(0.0)).collect() }];
            all.extend(parts.iter().map(|part| Sums {
                base: part.lse.entry_if(lse_index, k.value(true), f32::NEG_INFINITY),
                total: k.value(1.0),
                values: self.piece.load(self.from, part.out.element(index), part.lse.is_given() & channel.lt(width)),
            }));
            let Sums { base, total, values } = Sums::join(&all);

            k.if_(later.is_given(), || {
                let words = [base, total].into_iter().chain(values.iter().copied());
                words.zip(Sums::places(later, own, pieces)).for_each(|(word, place)| place.store(word));
            })
            .otherwise(|| {
                let normaliser = total.eq(0.0).select(0.0, total.recip());
                let values: Vec<_> = values.iter().map(|&sum| sum * normaliser).collect();
                self.piece.store(self.to, out.element(index), channel.lt(width), &values);
                k.if_(lse.is_given() & channel.eq(0), || {
                    lse.offset(lse_index * size_of::<f32>() as i64).store(total.log2().mul_add(LN_2, base));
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
