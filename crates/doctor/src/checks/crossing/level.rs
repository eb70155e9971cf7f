//! The settings that are crossed: one value of an option, a shape or a layout.

use std::fmt;
use std::mem::{Discriminant, discriminant};

use itertools::{Itertools, iproduct};

use crate::exam::Exam;
use crate::memory::{Append, Arrangement, Packing, Pages};
use crate::patient::INPUTS;
use crate::words::{count, list};
use crate::{Feature, Kind};

/// A kernel with more widths has each tried alone, and these many crossed.
const MOST_WIDTHS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Level {
    Lengths([usize; 2]),
    /// Sequences, heads and KV heads.
    Stack([usize; 3]),
    Widths([usize; 2]),
    /// MLA as FlashAttention takes it, at these widths.
    Qv([usize; 2]),
    Causal,
    OtherAnchor,
    Window(Option<usize>, Option<usize>),
    /// A window of a third of the keys, to the left.
    LongWindow,
    Scale(f64),
    /// Three quarters of the default.
    OtherScale,
    /// A scale of 1, with a smaller q.
    UnitScale,
    Cap(f64),
    /// With whether the slopes are as steep as a model's, or let every key count.
    Alibi(bool),
    Sinks,
    /// With whether it varies by sequence, by head and by query.
    Mask([bool; 3]),
    Bias([bool; 3]),
    Chunks,
    Indices(Lists),
    /// Indices into FlashMLA's FP8 cache.
    Records,
    Lse,
    /// With the layout of dout.
    Backward(Arrangement),
    KeyLengths,
    /// In place of the usual ones, for each sequence in turn.
    TheseLengths([usize; 8]),
    Pages(Pages),
    Packed(Packing),
    LeftPadding,
    Entries,
    Append(Append),
    /// With which of q, k and v have scales other than 1, and whether each tensor's are equal.
    Fp8([bool; 3], bool),
    /// q is FP8 where only k and v were, or the other way round.
    OtherFp8,
    /// v is a view of k.
    Tied,
    Layout(usize, Arrangement),
    Tables(Arrangement),
    /// NaN wherever no element or key lies.
    Poison,
    /// NaN in newly allocated memory.
    Heap,
    Knob(usize, u8),
    /// Added to every score.
    Shift(f64),
    /// Added to the scores of one eighth of the keys, with which one that is.
    Cliff(f64, usize),
    /// The sinks and the scores are lowered alike.
    NegativeSinks,
    /// The mask or the bias leaves some whole tiles as they are, and hides others.
    Blocks,
    /// V is as large as f16 allows.
    LargeValues,
    /// Equal scores, and a V that shows any one key's absence.
    Tally,
    /// Equal scores, and a V that shows each key near the edge of a tile.
    Edges,
    /// Likewise for each key near the end of its sequence, or near the start of the window.
    Ends,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Lists {
    Rising,
    Shuffled,
    /// Some end in −1.
    Ragged,
    /// Some start with whole tiles of −1.
    Late,
    /// The −1 are anywhere, and some lists have nothing else.
    Scattered,
    Counted,
}

impl Level {
    /// A call has at most one level of each factor.
    pub(super) fn factor(self) -> (Discriminant<Self>, usize) {
        use Level::*;
        let (kin, index) = match self {
            Qv(_) => (Widths([0; 2]), 0),
            LongWindow => (Window(None, None), 0),
            OtherScale | UnitScale => (Scale(0.0), 0),
            Mask(_) | Indices(_) | Records => (Chunks, 0),
            Layout(index, _) | Knob(index, _) => (self, index),
            _ => (self, 0),
        };
        (discriminant(&kin), index)
    }

    /// The levels of each factor, in their order.
    pub(super) fn by_factor(levels: &[Self]) -> Vec<Vec<Self>> {
        let of = |factor| levels.iter().copied().filter(|level| level.factor() == factor).collect();
        levels.iter().map(|level| level.factor()).unique().map(of).collect()
    }

    pub(super) fn is_size(self) -> bool {
        matches!(self, Self::Lengths(_) | Self::Stack(_) | Self::Widths(_) | Self::Qv(_))
    }

    /// Whether a kernel need not have thought of it, so that any error is a refusal.
    pub(super) fn is_optional(self) -> bool {
        use Level::*;
        match self {
            Mask(varies) | Bias(varies) => varies != [true; 3],
            Widths([of_k, of_v]) => of_k != of_v,
            Backward(arrangement) => arrangement != Arrangement::Dense,
            Qv(_) | OtherFp8 | Records | Pages(_) | Tied | Layout(..) | Tables(_) | Knob(..) | Poison | Lse => true,
            Packed(packing) => matches!(packing, Packing::Roomy | Packing::Gappy),
            _ => false,
        }
    }

    /// Milder levels of the same factor, the mildest first.
    pub(super) fn milder(self) -> Vec<Self> {
        use Level::*;
        let milder = match self {
            Stack([batch, heads, kv_heads]) => {
                [[batch, 1, 1], [1, heads, heads], [batch, heads, heads], [1, heads, kv_heads]].map(Stack).into()
            }
            Lengths([q_len, kv_len]) if kv_len >= 1100 => [300, 1100].map(|kv_len| Lengths([q_len, kv_len])).into(),
            UnitScale => vec![OtherScale],
            Mask(_) => vec![Mask([true; 3])],
            Bias(_) => vec![Bias([true; 3])],
            Indices(_) => [Lists::Rising, Lists::Shuffled, Lists::Ragged].map(Indices).into(),
            Records => vec![Indices(Lists::Shuffled)],
            Backward(_) => vec![Backward(Arrangement::Dense)],
            Pages(pages) => vec![Pages(crate::memory::Pages { shuffled: false, ..pages })],
            Packed(_) => [Packing::Even, Packing::Matched, Packing::Ragged].map(Packed).into(),
            Append(_) => vec![Append(crate::memory::Append::Plain)],
            Fp8(varied, _) => {
                let alone = (0..3).filter(|&input| varied[input]).map(|input| [0, 1, 2].map(|other| other == input));
                let each = iproduct!([true, false], alone).map(|(is_even, varied)| Fp8(varied, is_even));
                [Fp8([false; 3], true)].into_iter().chain(each).collect()
            }
            _ => Vec::new(),
        };
        milder.into_iter().take_while(|&level| level != self).collect()
    }

    /// Every level that the kernel says it takes, and that no fault has spoilt.
    pub(super) fn offered(exam: &Exam<'_>) -> Vec<Self> {
        use Arrangement::*;
        use Level::*;
        let (given, page_size) = (exam.settings.options, exam.forms.page_size);
        let stacks = [[3, 2, 2], [2, 6, 2], [3, 4, 1], [2, 12, 1]].map(|stack| exam.fit(exam.base.stacked(stack)));
        let lengths = [(37, 133), (1, 700), (5, 300), (130, 70), (200, 200), (128, 256), (2, 2100)];
        let mut levels = Vec::from(lengths.map(|(q, kv)| exam.sized(q, kv)).map(|it| Lengths([it.q_len, it.kv_len])));
        levels.extend(stacks.map(|it| Stack([it.batch, it.heads, it.kv_heads])));
        levels.extend(crossed_widths(exam).into_iter().map(Widths));

        let mut offer = |feature: Feature, more: &[Level]| levels.extend(more.iter().filter(|_| exam.can_use(feature)));
        let window = Some(given.window).filter(|&sides| sides != (None, None)).unwrap_or((Some(70), Some(0)));
        offer(Feature::Qv, &[Qv([576, 512]), Qv([96, 64])]);
        offer(Feature::Causal, &[Causal]);
        offer(Feature::Anchor, &[OtherAnchor]);
        offer(Feature::Window, &[LongWindow, Window(Some(20), Some(7)), Window(window.0, window.1)]);
        offer(Feature::Scale, &[given.scale.map_or(OtherScale, Scale)]);
        offer(Feature::Softcap, &[Cap(2.0), Cap(given.softcap.unwrap_or(2.0))]);
        offer(Feature::Alibi, &[Alibi(false), Alibi(true)]);
        offer(Feature::Sinks, &[Sinks]);
        offer(Feature::Mask, &[[true; 3], [true, false, false], [false, false, true]].map(Mask));
        offer(Feature::Bias, &[[true; 3], [false, true, true], [true, false, false]].map(Bias));
        offer(Feature::Chunk, &[Chunks]);
        if exam.forms.listed.is_some() {
            offer(Feature::Indices, &[Lists::Shuffled, Lists::Ragged, Lists::Late, Lists::Scattered].map(Indices));
            offer(Feature::IndexCounts, &[Indices(Lists::Counted)]);
            offer(Feature::Records, &[Records]);
        }
        offer(Feature::Lse, &[Lse]);
        offer(Feature::Backward, &[Dense, Transposed, Padded, Expanded].map(Backward));
        offer(Feature::Lengths, &[KeyLengths]);
        offer(Feature::Pages, &[page_size, 256].map(|size| Pages(crate::memory::Pages { size, shuffled: true })));
        let packings = [Packing::Matched, Packing::Ragged, Packing::Gappy, Packing::Roomy].into_iter();
        let packings = packings.filter(|&packing| packing != Packing::Gappy || !exam.found(Kind::ZeroLength));
        offer(Feature::Varlen, &packings.map(Packed).collect_vec());
        offer(Feature::LeftPadding, &[LeftPadding]);
        offer(Feature::CacheIndex, &[Entries]);
        offer(Feature::Append, &[Append(crate::memory::Append::Plain)]);
        offer(Feature::Rotary, &[Append(crate::memory::Append::Interleaved), Append(crate::memory::Append::Halves)]);
        offer(
            Feature::Strides,
            &[(0, Transposed), (0, Padded), (1, Transposed), (1, Sliced)].map(|(input, it)| Layout(input, it)),
        );
        if !exam.found(Kind::ReadsPastLength) {
            offer(Feature::Strides, &[Poison]);
            offer(Feature::Heap, &[Heap]);
        }
        if !exam.patient.is_latent() {
            offer(Feature::Strides, &[Layout(2, Transposed), Layout(2, Padded)]);
            offer(Feature::AllStrides, &[Tied]);
        }
        let tables = [Feature::Mask, Feature::Bias, Feature::Alibi, Feature::Indices, Feature::Pages, Feature::KScale];
        if tables.into_iter().any(|it| exam.can_use(it)) {
            offer(Feature::AllStrides, &[Tables(Transposed), Tables(Padded), Tables(Spaced)]);
        }
        let [of_q, of_k, of_v] = exam.patient.scaled();
        levels.extend(exam.forms.fp8.map(|fp8| Fp8([of_q && fp8.quantises(0), of_k, of_v], false)));
        levels.extend(exam.forms.fp8.filter(|fp8| fp8.stores(1)).map(|_| OtherFp8));
        let knobs = exam.patient.knobs.iter().enumerate();
        levels.extend(
            knobs.flat_map(|(knob, (_, values))| (1..=values.len().min(8) as u8).map(move |it| Knob(knob, it))),
        );
        levels.iter().enumerate().filter(|&(index, it)| !levels[..index].contains(it)).map(|(_, &it)| it).collect()
    }
}

/// The user's, then the base's, then those at which kernels tend to change their tiles.
fn crossed_widths(exam: &Exam<'_>) -> Vec<[usize; 2]> {
    let (base, taken) = (exam.base, &exam.tally.widths);
    let given = exam.settings.shapes.iter().map(|sizes| sizes.or(base).widths());
    let usual = [base.widths(), [128; 2], [256; 2], [40; 2], [192, 128]];
    let widths = given.chain(usual).chain(taken.iter().rev().copied()).unique();
    let is_usable =
        |&widths: &[usize; 2]| taken.contains(&widths) && exam.fit(base.with_widths(widths)).widths() == widths;
    widths.filter(is_usable).take(MOST_WIDTHS + exam.settings.shapes.len()).collect()
}

/// As a thing that a call has. A knob is named by the exam.
impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Level::*;
        let broadcast = |varies: [bool; 3]| if varies == [true; 3] { "" } else { " that broadcasts" };
        let text = match *self {
            Lengths([queries, keys]) => format!("{} on {}", count(queries, "query"), count(keys, "key")),
            Stack([_, heads, kv_heads]) if heads != kv_heads => "GQA".into(),
            Stack([_, 1, _]) => "several sequences".into(),
            Stack([1, ..]) => "several heads".into(),
            Stack(_) => "several sequences and heads".into(),
            Widths([head_dim, _]) => format!("head_dim {head_dim}"),
            Qv(_) => "qv".into(),
            Causal => "the causal mask".into(),
            OtherAnchor => "the other anchor".into(),
            Window(..) | LongWindow => "the window".into(),
            Scale(_) | OtherScale => "a given scale".into(),
            UnitScale => "a scale of 1".into(),
            Cap(_) => "the soft cap".into(),
            Alibi(_) => "ALiBi".into(),
            Sinks => "sinks".into(),
            Mask(varies) => format!("a mask{}", broadcast(varies)),
            Bias(varies) => format!("a bias{}", broadcast(varies)),
            Chunks => "chunks".into(),
            Indices(Lists::Rising) => "indices that leave keys out".into(),
            Indices(Lists::Shuffled) => "indices out of order".into(),
            Indices(Lists::Ragged) => "lists that end in −1".into(),
            Indices(Lists::Late) => "lists that start with −1".into(),
            Indices(Lists::Scattered) => "lists with −1 among their keys, or with no key".into(),
            Indices(Lists::Counted) => "lists that their lengths cut short".into(),
            Records => "the FP8 cache".into(),
            Lse => "the LSE".into(),
            Backward(Arrangement::Dense) => "the backward pass".into(),
            Backward(arrangement) => format!("a dout that is {}", arrangement.meaning()),
            KeyLengths => "a cache that is part full".into(),
            TheseLengths(_) => "these lengths".into(),
            Pages(pages) => format!("pages{}", if pages.shuffled { " out of order" } else { "" }),
            Packed(Packing::Even | Packing::Alone) => "packed sequences".into(),
            Packed(Packing::Matched) => "packed sequences of unequal lengths".into(),
            Packed(Packing::Ragged) => "packed sequences with other numbers of queries than of keys".into(),
            Packed(Packing::Mixed) => "packed sequences of which some have one query".into(),
            Packed(Packing::Gappy) => "packed sequences with no query or no key".into(),
            Packed(Packing::Roomy) => "packed sequences with unused slots".into(),
            LeftPadding => "left padding".into(),
            Entries => "cache entries out of order".into(),
            Append(crate::memory::Append::Plain) => "new keys".into(),
            Append(_) => "RoPE on new keys".into(),
            Fp8([false, false, false], _) => "FP8 tensors".into(),
            Fp8(varied, is_even) => {
                let inputs = list((0..3).filter(|&input| varied[input]).map(|input| INPUTS[input]));
                if is_even {
                    format!("a scale of {inputs} other than 1")
                } else {
                    format!("scales of {inputs} that differ")
                }
            }
            OtherFp8 => "q in the other of FP8 and its wider dtype".into(),
            Tally | Edges | Ends => "equal scores".into(),
            Tied => "a v that is a view of k".into(),
            Layout(input, arrangement) => format!("a {} that is {}", INPUTS[input], arrangement.meaning()),
            Tables(arrangement) => format!("a mask, bias, scale or table that is {}", arrangement.meaning()),
            Poison => "NaN where no key lies".into(),
            Heap => "NaN in newly allocated memory".into(),
            Knob(..) => "a knob".into(),
            Shift(shift) => format!("scores near {shift}"),
            Cliff(height, _) => format!("some keys whose scores are moved by {height}"),
            NegativeSinks => "sinks of zero or less".into(),
            Blocks => "whole tiles that a mask or a bias shows or hides".into(),
            LargeValues => "values in the thousands".into(),
        };
        f.write_str(&text)
    }
}
