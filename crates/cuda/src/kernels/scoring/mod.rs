//! From `q·k` to a score: the scale, the soft cap, ALiBi, the bias and the boolean mask.
//!
//! Each is written once, for a block of scores whose rows may be queries or keys, and is printed only into the kernels
//! whose [`Features`] have it.

mod dropout;
pub(crate) mod summary;

use std::f32::consts::LOG2_E;

pub(crate) use dropout::{Dropout, DropoutInKernel};
use heedful_core::{Attention, DType, DeviceView, Extra, Result, Tensor};
use heedful_ptx::instruction::{Global, Half};
use heedful_ptx::tile::{Accumulator, Element, PerRow};
use heedful_ptx::{Kernel, Val, arguments};
use summary::Summary;
pub(crate) use summary::Window;

use super::Features;
use super::sequences::{Side, Span};
use super::strided::{Table, address, byte_strides};
use crate::plan::Draft;

/// Below this, `1 − x²/3` is `tanh(x) / x` to the last bit, and the form with an exponential would cancel.
const TANH_SERIES_LIMIT: f32 = 1.0 / 32.0;

arguments! {
    /// A tensor with an element for each score: `[batch, heads, q_len, slots]`, broadcast along any of them.
    pub(crate) struct PerScore => PerScoreInKernel {
        first: Global,
        byte_strides: [i64; 4],
    }
}

impl PerScore {
    pub(crate) fn new(tensor: Option<&DeviceView>) -> Self {
        Self {
            first: Global(tensor.map_or(0, Tensor::address)),
            byte_strides: tensor.map(byte_strides).unwrap_or_default(),
        }
    }
}

impl<'k> PerScoreInKernel<'k> {
    pub(crate) fn is_given(&self) -> Val<'k, bool> {
        self.first.is_given()
    }
}

arguments! {
    /// The arguments of a kernel whose features [change scores](Features::change_scores).
    pub(crate) struct Terms => TermsInKernel {
        scale: f32,
        cap: f32,
        over_cap: f32,
        slopes: Table,
        bias: PerScore,
        mask: PerScore,
        bias_summary: Summary,
        mask_summary: Summary,
    }
}

impl Terms {
    pub(crate) fn plan(draft: &mut Draft<'_>, attention: &Attention<DeviceView>) -> Result<Option<Self>> {
        let (problem, extra) = (attention.problem(), |extra| attention.extras().get(extra));
        if !Features::of(problem).change_scores() {
            return Ok(None);
        }
        let cap = problem.options().softcap.unwrap_or(1.0);
        Ok(Some(Self {
            scale: problem.scale() as f32,
            cap: cap as f32,
            over_cap: cap.recip() as f32,
            slopes: Table::new(extra(Extra::AlibiSlopes)),
            bias: PerScore::new(extra(Extra::Bias)),
            mask: PerScore::new(extra(Extra::Mask)),
            bias_summary: Summary::plan(draft, extra(Extra::Bias))?,
            mask_summary: Summary::plan(draft, extra(Extra::Mask))?,
        }))
    }
}

/// Which scores a thread holds of a block.
#[derive(Clone, Copy)]
pub(crate) struct Patch<'k> {
    pub span: Span<'k>,
    /// What the columns are.
    pub columns: Side,
    pub rows: PerRow<PatchRow<'k>>,
}

/// The first of a thread's elements in a row, counted within its sequence.
#[derive(Clone, Copy)]
pub(crate) struct PatchRow<'k> {
    pub exists: Val<'k, bool>,
    pub head: Val<'k, i32>,
    pub query: Val<'k, i32>,
    pub key: Val<'k, i32>,
}

impl<'k> Patch<'k> {
    /// Gives each element's address in `tensor`, and whether it has one.
    pub(crate) fn locate(
        &self,
        tensor: &PerScoreInKernel<'k>,
    ) -> impl Fn(Element) -> (Val<'k, Global>, Val<'k, bool>) + use<'k> {
        let Span { batch, first_row, first_slot, sequence, .. } = self.span;
        let starts = self.rows.map(|row| {
            address(tensor.first, [batch, row.head, first_row + row.query, first_slot + row.key], &tensor.byte_strides)
        });
        let (step, room) = match self.columns {
            Side::Queries => {
                (tensor.byte_strides[2], self.rows.map(|row| row.exists.select(sequence.q_len - row.query, 0)))
            }
            Side::Keys => {
                (tensor.byte_strides[3], self.rows.map(|row| row.exists.select(sequence.kv_len - row.key, 0)))
            }
        };
        move |element| {
            (starts[element.row].offset(step * i64::from(element.column())), room[element.row].gt(element.column()))
        }
    }
}

/// A kernel's score options.
#[derive(Clone, Copy)]
pub(crate) struct Scoring<'k> {
    features: Features,
    terms: TermsInKernel<'k>,
}

impl<'k> Scoring<'k> {
    /// Takes [`Terms`] from the host, if the features need them.
    pub(crate) fn declare(k: &'k Kernel, features: Features) -> Option<Self> {
        features.change_scores().then(|| Self { features, terms: k.argument::<Terms>("terms") })
    }

    /// Whether there is a bias or a mask, which may hide whole blocks.
    pub(crate) fn may_hide(&self) -> bool {
        self.features.read_tensors()
    }

    /// Whether those may leave any score in `window`.
    pub(crate) fn shows_some(&self, window: &Window<'k>) -> Val<'k, bool> {
        let tensors =
            [(self.features.bias.is_some(), self.terms.bias_summary), (self.features.mask, self.terms.mask_summary)];
        let given = tensors.into_iter().filter(|(is_given, _)| *is_given);
        given.fold(window.batch.kernel().value(true), |shows, (_, summary)| shows & summary.look(window).shows_some)
    }

    /// Whether the mask need be read in `window`, which the whole warp shares. `None` if there is none.
    pub(crate) fn is_masked(&self, window: &Window<'k>) -> Option<Val<'k, bool>> {
        self.features.mask.then(|| self.terms.mask_summary.look(window).hides_some.in_any_lane())
    }

    /// The first half: scales products, and caps them.
    pub(crate) fn scale_and_cap(&self, products: &mut Accumulator<'k>) {
        let TermsInKernel { scale, cap, over_cap, .. } = self.terms;
        products.update(|_, product| product * scale);
        if self.features.softcap {
            // The hardware's own tanh has 11 bits, which at a cap of 50 is 2% of a weight.
            let (to_exponent, span) = (over_cap * (2.0 * LOG2_E), cap * -2.0);
            products.update(|_, score| {
                let x = score * over_cap;
                let series = (x * x * (-1.0 / 3.0)).mul_add(score, score);
                let saturating = ((score * to_exponent).exp2() + 1.0).recip().mul_add(span, cap);
                x.abs().lt(TANH_SERIES_LIMIT).select(series, saturating)
            });
        }
    }

    /// Takes the gradient of a `capped` score back through the cap.
    pub(crate) fn uncap(&self, gradient: Val<'k, f32>, capped: Val<'k, f32>) -> Val<'k, f32> {
        if !self.features.softcap {
            return gradient;
        }
        let tanh = capped * self.terms.over_cap;
        gradient * (-tanh).mul_add(tanh, 1.0)
    }

    /// The second half: adds ALiBi and the bias, and makes what the mask hides −∞.
    pub(crate) fn add_and_mask(
        &self,
        scores: &mut Accumulator<'k>,
        patch: &Patch<'k>,
        is_masked: Option<Val<'k, bool>>,
    ) {
        if self.features.alibi {
            self.add_alibi(scores, patch);
        }
        if let Some(dtype) = self.features.bias {
            let locate = patch.locate(&self.terms.bias);
            scores.update(|element, score| {
                let (address, exists) = locate(element);
                score
                    + match dtype {
                        DType::F16 => Half::F16.widen(address.load_if(exists, 0)),
                        DType::BF16 => Half::BF16.widen(address.load_if(exists, 0)),
                        _ => address.load_if(exists, 0.0),
                    }
            });
        }
        if let Some(is_masked) = is_masked {
            is_masked.kernel().if_(is_masked.uniform(), || {
                let locate = patch.locate(&self.terms.mask);
                scores.update(|element, score| {
                    let (address, exists) = locate(element);
                    address.load_byte_if(exists).ne(0).select(score, f32::NEG_INFINITY)
                });
            });
        }
    }

    fn add_alibi(&self, scores: &mut Accumulator<'k>, patch: &Patch<'k>) {
        let Span { index, sequence, .. } = patch.span;
        // Rows that belong to no sequence have no slope, and no keys.
        let meets = sequence.q_len.gt(0) & sequence.kv_len.gt(0);
        let slopes = patch.rows.map(|row| -self.terms.slopes.get_if::<f32>([index, row.head], row.exists & meets, 0.0));
        let distances = patch.rows.map(|row| (sequence.position + row.query - row.key).to_f32());
        let direction = if patch.columns == Side::Queries { 1 } else { -1 };
        scores.update(|element, score| {
            (distances[element.row] + (direction * element.column()) as f32).abs().mul_add(slopes[element.row], score)
        });
    }
}
