//! A batch of sequences with one head each, as the heads of one sequence.
//!
//! The kernels take short heads together, but only those of one sequence. The LSE's order, and so dropout, is the same.

use heedful_core::{Attention, Backward, Extra, Gradients, Layout, Output, Result, Tensor, View, ViewMut};

/// With fewer sequences, or more pairs of a query and a key in each, making a second call costs what it saves on Zen 5.
const FEWEST_SEQUENCES: usize = 4;
const MOST_PAIRS: usize = 256;

/// The axis of the heads in tokens, and in a bias or a mask.
const OF_TOKENS: usize = 2;
const OF_SCORES: usize = 1;

/// Whether a call gains by it, and has nothing that tells sequences from heads.
pub(crate) fn is_worthwhile(attention: &Attention<View<'_>>) -> bool {
    let (problem, options) = (attention.problem(), attention.problem().options());
    problem.heads() == 1
        && problem.batch() >= FEWEST_SEQUENCES
        && (1..=MOST_PAIRS).contains(&problem.q_len().saturating_mul(problem.kv_len()))
        && attention.extras().iter().all(|(extra, _)| [Extra::Bias, Extra::Mask].contains(&extra))
        && (options.score_mod.is_none() && options.mask_mod.is_none())
        && (problem.record().is_none() && !options.deterministic)
}

pub(crate) fn attention<'a>(attention: &Attention<View<'a>>) -> Result<Attention<View<'a>>> {
    let extras = attention.extras().try_map(|_, tensor| input(tensor, OF_SCORES))?;
    let [q, k, v] = [attention.q(), attention.k(), attention.v()].map(|tensor| input(tensor, OF_TOKENS));
    Attention::with_extras(q?, k?, v?, attention.problem().options(), extras)
}

pub(crate) fn out(out: ViewMut<'_>) -> Result<ViewMut<'_>> {
    output(out, OF_TOKENS)
}

pub(crate) fn backward<'a>(backward: &Backward<View<'a>>) -> Result<Backward<View<'a>>> {
    let given = Output { out: input(&backward.output().out, OF_TOKENS)?, lse: backward.output().lse };
    let dout = input(backward.dout(), OF_TOKENS)?;
    Backward::new(attention(backward.attention())?, given, dout, backward.dlse().copied())
}

pub(crate) fn gradients(Gradients { q, k, v, bias, .. }: Gradients<ViewMut<'_>>) -> Result<Gradients<ViewMut<'_>>> {
    Ok(Gradients::new(out(q)?, out(k)?, out(v)?).bias(bias.map(|bias| output(bias, OF_SCORES)).transpose()?))
}

fn input<'a>(view: &View<'a>, heads: usize) -> Result<View<'a>> {
    // SAFETY: it has the same elements, for as long.
    unsafe { View::from_raw_parts(view.as_ptr(), swapped(view.layout(), heads)?) }
}

fn output(mut view: ViewMut<'_>, heads: usize) -> Result<ViewMut<'_>> {
    // SAFETY: likewise, and it takes the other's place.
    unsafe { ViewMut::from_raw_parts(view.as_mut_ptr(), swapped(view.layout(), heads)?) }
}

fn swapped(layout: &Layout, heads: usize) -> Result<Layout> {
    let (mut shape, mut strides) = (layout.shape(), layout.strides());
    shape.swap(0, heads);
    strides.swap(0, heads);
    Layout::strided(layout.dtype(), shape, strides)
}
