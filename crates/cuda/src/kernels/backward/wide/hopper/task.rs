//! What the producer asks of the consumers.

use heedful_ptx::Val;

use super::{SQUARE, WIDEST_SLICE};
use crate::kernels::backward::{BackwardParams, QueryTiles};
use crate::kernels::persistent::jobs::Job;
use crate::kernels::sequences::Span;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gradient {
    Values,
    Keys,
    Queries,
}

impl Gradient {
    /// In the order of their tasks, of which the longest come first.
    pub(super) const ALL: [Self; 3] = [Self::Values, Self::Keys, Self::Queries];

    /// The channels of one task.
    pub(super) fn slice(self, tiles: QueryTiles) -> u32 {
        let width = self.width(tiles);
        (1..=WIDEST_SLICE / SQUARE)
            .rev()
            .map(|it| it * SQUARE)
            .find(|&it| width.is_multiple_of(it))
            .expect("widths are in panels")
    }

    pub(super) fn width(self, tiles: QueryTiles) -> u32 {
        if self == Self::Values { tiles.v_width } else { tiles.width }
    }

    /// The scores that it is made of.
    pub(super) fn factor(self) -> Matrix {
        if self == Self::Values { Matrix::P } else { Matrix::Ds }
    }
}

/// What the workspace holds of each block, with a row for each key.
#[derive(Clone, Copy)]
pub(super) enum Matrix {
    P,
    Ds,
}

impl Matrix {
    pub(super) const COUNT: usize = 2;

    /// Its number in the workspace, for the block in this `slot`.
    pub(super) fn of(self, slot: Val<'_, i32>) -> Val<'_, i32> {
        slot * Self::COUNT as i32 + self as i32
    }
}

/// Computing P and dS for a tile of keys and some of a block's queries.
#[derive(Clone, Copy)]
pub(super) struct Score<'k> {
    pub kv_head: Val<'k, i32>,
    pub head: Val<'k, i32>,
    pub key: Val<'k, i32>,
    pub query: Val<'k, i32>,
    pub slot: Val<'k, i32>,
    pub is_partial: Val<'k, bool>,
}

/// Adding a patch's terms to a slice of a gradient, for a tile of keys or a block of queries.
#[derive(Clone, Copy)]
pub(super) struct Sum<'k> {
    pub head: Val<'k, i32>,
    /// The first key or query.
    pub row: Val<'k, i32>,
    pub column: Val<'k, i32>,
    pub steps: Val<'k, i32>,
    /// Where the terms of earlier patches wait in f32, or −1 if there are none.
    pub from: Val<'k, i32>,
    /// Where these wait for later patches, or −1 if they are the last.
    pub to: Val<'k, i32>,
}

const SCORE: i32 = Gradient::ALL.len() as i32;
const REPORT: i32 = SCORE + 1;
const FIELDS: usize = 6;

/// One of those, or a report of the items of work that the CTA has finished.
#[derive(Clone, Copy)]
pub(super) struct Task<'a, 'k> {
    params: &'a BackwardParams<'k>,
    kind: Val<'k, i32>,
    fields: [Val<'k, i32>; FIELDS],
    pub span: Span<'k>,
}

impl<'a, 'k> Task<'a, 'k> {
    pub(super) fn score(params: &'a BackwardParams<'k>, span: Span<'k>, score: Score<'k>) -> Self {
        let Score { kv_head, head, key, query, slot, is_partial } = score;
        let fields = [kv_head, head, key, query, slot, is_partial.select(1, 0)];
        Self { params, kind: key.kernel().value(SCORE), fields, span }
    }

    pub(super) fn sum(params: &'a BackwardParams<'k>, span: Span<'k>, gradient: Gradient, sum: Sum<'k>) -> Self {
        let Sum { head, row, column, steps, from, to } = sum;
        Self { params, kind: row.kernel().value(gradient as i32), fields: [head, row, column, steps, from, to], span }
    }

    pub(super) fn report(params: &'a BackwardParams<'k>, items: Val<'k, i32>) -> Self {
        let span = params.batch.span(&vec![items; params.batch.word_count()]);
        Self { params, kind: items.kernel().value(REPORT), fields: [items; FIELDS], span }
    }

    /// Runs the closure for its kind.
    pub(super) fn visit(
        self,
        score: impl FnOnce(Score<'k>),
        sum: impl Fn(Gradient, Sum<'k>),
        report: impl FnOnce(Val<'k, i32>),
    ) {
        let (k, is) = (self.kind.kernel(), |kind: i32| self.kind.eq(kind).uniform());
        let [kv_head, head, key, query, slot, is_partial] = self.fields;
        k.if_(is(SCORE), || score(Score { kv_head, head, key, query, slot, is_partial: is_partial.ne(0) }));
        let [head, row, column, steps, from, to] = self.fields;
        for gradient in Gradient::ALL {
            k.if_(is(gradient as i32), || sum(gradient, Sum { head, row, column, steps, from, to }));
        }
        k.if_(is(REPORT), || report(self.fields[0]));
    }
}

impl<'a, 'k> Job<'k> for Task<'a, 'k> {
    type Params = &'a BackwardParams<'k>;

    fn word_count(params: Self::Params) -> usize {
        1 + FIELDS + params.batch.word_count()
    }

    fn to_words(self) -> Vec<Val<'k, i32>> {
        [&[self.kind], &self.fields[..], &self.params.batch.words(&self.span)].concat()
    }

    fn from_words(params: Self::Params, words: &[Val<'k, i32>]) -> Self {
        let fields = std::array::from_fn(|nth| words[1 + nth]);
        Self { params, kind: words[0], fields, span: params.batch.span(&words[1 + FIELDS..]) }
    }
}
