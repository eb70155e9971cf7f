//! What a user's functions and a block mask say of one score.

use rayon::prelude::*;

use crate::expr::evaluate::{Bounded, Values};
use crate::expr::{Id, Input, Partial, Scores, ScoresKey};
use crate::{BLOCKS_PER_WORD, Block, BlockMasking, Extra, Extras, Options, Progress, Result, View, ViewMut};

/// A sequence, a query head, a query and a key.
pub(crate) type Place = [usize; 4];

/// A score after the `score_mod`.
#[derive(Clone, Copy)]
pub(crate) struct Modified {
    pub score: Bounded,
    /// Its derivative by the score that it was given.
    pub slope: Bounded,
}

pub(crate) struct Functions<'a> {
    options: Options,
    extras: &'a Extras<View<'a>>,
    /// Of the two functions alone: the reference has its own formulas for the other options.
    scores: Option<&'static Scores>,
    /// The nodes that the mask, the score and the tensors' gradients need.
    orders: [Vec<Id>; 3],
}

impl<'a> Functions<'a> {
    pub(crate) fn new(options: Options, extras: &'a Extras<View<'a>>) -> Self {
        let scores = ScoresKey::of_mods(options.score_mod, options.mask_mod).scores().map(|scores| scores.get());
        let orders = scores.map(|Scores { graph, mask_mod, score, slope, partials, .. }| {
            let partials = partials.iter().flat_map(|partial| [partial.load, partial.slope]);
            [graph.needed(*mask_mod), graph.needed([*score].into_iter().chain(*slope)), graph.needed(partials)]
        });
        Self { options, extras, scores, orders: orders.unwrap_or_default() }
    }

    /// Whether the block mask and the `mask_mod` leave the key visible.
    #[inline]
    pub(crate) fn shows(&self, place @ [sequence, head, query, key]: Place) -> bool {
        let size = self.options.block_size;
        let block = |table| Block::at(table, [sequence, head, query / size.queries(), key / size.keys()]);
        match (self.extras.get(Extra::BlockMask).map_or(Block::Partial, block), self.scores.and_then(|it| it.mask_mod))
        {
            (Block::Empty, _) => false,
            (Block::Full, _) | (Block::Partial, None) => true,
            (Block::Partial, Some(shows)) => self.values(0, place, Bounded::default()).get(shows).value != 0.0,
        }
    }

    /// `None` if there is no `score_mod`.
    #[inline]
    pub(crate) fn modify(&self, place: Place, score: impl FnOnce() -> Bounded) -> Option<Modified> {
        let scores = self.scores.filter(|_| self.options.score_mod.is_some())?;
        let values = self.values(1, place, score());
        let slope = scores.slope.map_or(Bounded::exact(1.0), |slope| values.get(slope));
        Some(Modified { score: values.get(scores.score), slope })
    }

    /// Gives `add` each element of a score tensor that the score depends on, with the derivative by it.
    pub(crate) fn partials(&self, place: Place, score: Bounded, mut add: impl FnMut(usize, [usize; 4], Bounded)) {
        let Some(scores) = self.scores.filter(|scores| !scores.partials.is_empty()) else { return };
        let values = self.values(2, place, score);
        for &Partial { tensor, indices, slope, .. } in &scores.partials {
            let (Extra::ScoreTensor(nth), Some(view)) = (tensor, self.extras.get(tensor)) else { continue };
            add(nth.into(), values.element(indices, crate::Tensor::layout(view).shape()), values.get(slope));
        }
    }

    fn values(&self, order: usize, [sequence, head, query, key]: Place, score: Bounded) -> Values {
        let graph = &self.scores.expect("there is a function").graph;
        Values::of(graph, &self.orders[order], &self.options, self.extras, |input| match input {
            Input::Score => score,
            Input::Sequence => Bounded::exact(sequence as f64),
            Input::Head => Bounded::exact(head as f64),
            Input::Query => Bounded::exact(query as f64),
            Input::Key => Bounded::exact(key as f64),
            Input::Position | Input::Batch | Input::Row | Input::Slot => {
                unreachable!("no user's function has {input:?}")
            }
        })
    }
}

/// Makes a block mask by asking its function about every query and key.
pub fn block_mask(masking: &BlockMasking<View<'_>>, mut out: ViewMut<'_>, progress: Progress<'_>) -> Result<()> {
    masking.check_output(&out)?;
    let (functions, size) = (Functions::new(masking.options(), masking.tensors()), masking.options().block_size);
    let ([.., q_len, kv_len], [sequences, heads, rows, words]) = (masking.sizes(), masking.shape());
    let total = sequences * heads * rows;
    for line in 0..total {
        let [sequence, head, row] = [line / rows / heads, line / rows % heads, line % rows];
        let classify = |column: usize| {
            let queries = row * size.queries()..q_len.min((row + 1) * size.queries());
            let keys = column * size.keys()..kv_len.min((column + 1) * size.keys());
            let mut places = queries.flat_map(|query| keys.clone().map(move |key| [sequence, head, query, key]));
            match places.next().map(|place| functions.shows(place)) {
                Some(first) if places.any(|place| functions.shows(place) != first) => Block::Partial,
                Some(true) => Block::Full,
                Some(false) | None => Block::Empty,
            }
        };
        let blocks: Vec<_> = (0..words * BLOCKS_PER_WORD).into_par_iter().map(classify).collect();
        for (nth, word) in blocks.chunks(BLOCKS_PER_WORD).enumerate() {
            out.set([sequence, head, row, nth], Block::word(word.iter().copied()).into());
        }
        progress.report(line + 1, total)?;
    }
    Ok(())
}
