//! A part of a call.

use std::ops::Range;

use itertools::iproduct;

use crate::{AttentionCall, ProbeShape, Tensor};

/// What is kept of each axis. Queries and keys beyond the last are the first again.
#[derive(Clone)]
pub(crate) struct Crop {
    pub batch: Range<usize>,
    pub heads: Range<usize>,
    pub kv_heads: Range<usize>,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    pub channels: usize,
}

impl Crop {
    pub(crate) fn whole(shape: ProbeShape) -> Self {
        let (batch, heads, kv_heads) = (0..shape.batch, 0..shape.heads, 0..shape.kv_heads);
        Self { batch, heads, kv_heads, queries: 0..shape.q_len, keys: 0..shape.kv_len, channels: usize::MAX }
    }

    pub(crate) fn of_head(shape: ProbeShape, head: usize) -> Self {
        let kv_head = head / shape.group_size();
        Self { heads: head..head + 1, kv_heads: kv_head..kv_head + 1, ..Self::whole(shape) }
    }

    pub(crate) fn of(&self, call: &AttentionCall) -> AttentionCall {
        let rows = |tensor: &Tensor, positions: &Range<usize>, heads: &Range<usize>| {
            tensor.cropped([
                self.batch.clone(),
                positions.clone(),
                heads.clone(),
                0..self.channels.min(tensor.shape()[3]),
            ])
        };
        let scores = |tensor: &Tensor| {
            let kept = [&self.batch, &self.heads, &self.queries, &self.keys];
            tensor
                .cropped(std::array::from_fn(|axis| if tensor.shape()[axis] == 1 { 0..1 } else { kept[axis].clone() }))
        };
        let length = |length: &usize| length.clamp(&self.keys.start, &self.keys.end) - self.keys.start;
        let sloped = if call.has_batch_slopes() { self.batch.clone() } else { 0..1 };
        AttentionCall {
            q: rows(&call.q, &self.queries, &self.heads),
            k: rows(&call.k, &self.keys, &self.kv_heads),
            v: rows(&call.v, &self.keys, &self.kv_heads),
            dout: call.dout.as_ref().map(|dout| rows(dout, &self.queries, &self.heads)),
            mask: call.mask.as_ref().map(scores),
            bias: call.bias.as_ref().map(scores),
            alibi: iproduct!(sloped, self.heads.clone()).map(|(batch, head)| call.slope(batch, head)).collect(),
            sinks: call.sinks.as_ref().map(|sinks| sinks[self.heads.clone()].into()),
            kv_lengths: call
                .kv_lengths
                .as_ref()
                .map(|lengths| lengths[self.batch.clone()].iter().map(length).collect()),
            ..*call
        }
    }
}
