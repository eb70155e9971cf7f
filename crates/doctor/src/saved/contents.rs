//! What was saved of a call and its results.

use super::Sequences;
use crate::{AttentionCall, Finding, Output, Tensor};

/// Where a file holds the operands of one product and not all of attention's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    /// The weights are given, and q and k are not.
    WeightsByValues,
    /// The result should be `q·V`. The call's k is its v.
    QueriesByValues,
}

/// A call with what some kernel made of it.
#[derive(Clone, Debug)]
pub struct Saved {
    /// What a report calls it.
    pub name: String,
    /// The inputs.
    pub call: AttentionCall,
    /// Set if the tensors are packed or paged, and so no dense batch.
    pub sequences: Option<Sequences>,
    /// The output, and the log-sum-exp if that was saved.
    pub output: Option<Output>,
    /// The scores, before or after the scale and the mask, as `[batch, heads, q_len, kv_len]`.
    pub scores: Option<Tensor>,
    /// What V was multiplied by, in the same shape.
    pub weights: Option<Tensor>,
    /// Why the gradients that were saved are not in `output`.
    pub unjudged_gradients: Option<String>,
    /// Set if this is only a part of attention.
    pub product: Option<Product>,
    /// Whether q was saved in FP8 too, so that the kernel may have rounded its weights to e4m3.
    pub has_8_bit_weights: bool,
    /// For a reproducer: what the examination that saved it found.
    pub recorded: Option<Finding>,
    /// Whether the output is a live kernel's, and not the one that was saved.
    pub is_fresh: bool,
}

impl Saved {
    /// A result with nothing else of its making.
    pub fn new(name: String, call: AttentionCall, output: Option<Output>) -> Self {
        Self {
            name,
            call,
            sequences: None,
            output,
            scores: None,
            weights: None,
            unjudged_gradients: None,
            product: None,
            has_8_bit_weights: false,
            recorded: None,
            is_fresh: false,
        }
    }
}
