//! Varlen. A sequence with fewer queries than its batch keeps those at the anchored end, whose results are the same.

use std::ops::Range;

use heedful_core::Anchor;

use super::Patient;
use crate::memory::Packing;
use crate::{AttentionCall, Feature, Tensor};

/// The rows that each sequence has in a packed tensor.
pub(super) struct Rows(Vec<Range<usize>>);

impl Rows {
    pub(super) fn of_queries(call: &AttentionCall) -> Option<Self> {
        let (packing, all) = (call.memory.packing?, call.shape().q_len);
        let rows = |batch: usize| {
            let count = match packing {
                Packing::Even | Packing::Alone => all,
                Packing::Matched => all.min(call.kv_length(batch)),
                Packing::Mixed => [all.min(1), all][batch % 2],
                Packing::Gappy if batch == 1 => 0,
                Packing::Ragged | Packing::Gappy | Packing::Roomy => (all * [4, 7, 2][batch % 3]).div_ceil(7),
            };
            if call.options.anchor == Anchor::TopLeft { 0..count } else { all - count..all }
        };
        Some(Self((0..call.shape().batch).map(rows).collect()))
    }

    fn of_keys(call: &AttentionCall) -> Self {
        let is_whole = matches!(call.memory.packing, Some(Packing::Roomy | Packing::Alone));
        let rows = |batch| 0..if is_whole { call.shape().kv_len } else { call.kv_length(batch) };
        Self((0..call.shape().batch).map(rows).collect())
    }

    /// Where each sequence starts, and where the last ends.
    pub(super) fn offsets(&self) -> Vec<usize> {
        (0..=self.0.len()).map(|count| self.0[..count].iter().map(Range::len).sum()).collect()
    }

    pub(super) fn total(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }

    pub(super) fn longest(&self) -> usize {
        self.0.iter().map(Range::len).max().unwrap_or(0)
    }

    pub(super) fn has(&self, batch: usize, row: usize) -> bool {
        self.0[batch].contains(&row)
    }

    /// The sequences end to end, as a batch of one.
    pub(super) fn pack(&self, tensor: &Tensor) -> Tensor {
        let places: Vec<_> =
            self.0.iter().enumerate().flat_map(|(b, rows)| rows.clone().map(move |row| (b, row))).collect();
        let [.., heads, channels] = tensor.shape();
        Tensor::from_fn([1, places.len(), heads, channels], |[_, at, h, c]| tensor[[places[at].0, places[at].1, h, c]])
    }

    /// The reverse, with zeros in the rows that no sequence has.
    pub(super) fn unpack(&self, packed: &Tensor, shape: [usize; 4]) -> Tensor {
        let offsets = self.offsets();
        Tensor::from_fn(shape, |[b, row, h, c]| match self.has(b, row) {
            true => packed[[0, offsets[b] + row - self.0[b].start, h, c]],
            false => 0.0,
        })
    }
}

/// Whether the kernel is given this query.
pub(crate) fn has_query(call: &AttentionCall, batch: usize, query: usize) -> bool {
    Rows::of_queries(call).is_none_or(|rows| rows.has(batch, query))
}

impl Patient<'_> {
    /// The keys' rows, where they have offsets or no batch axis. Pages need offsets only for want of lengths.
    pub(super) fn key_rows(&self, call: &AttentionCall) -> Option<Rows> {
        let has_offsets = self.features.contains(&Feature::PackedKeys)
            && !(call.memory.pages.is_some() && self.features.contains(&Feature::Lengths));
        call.memory.packing.filter(|&it| has_offsets || it == Packing::Alone).map(|_| Rows::of_keys(call))
    }

    pub(super) fn packing_obstacle(&self, call: &AttentionCall) -> Option<&'static str> {
        let (queries, memory) = (Rows::of_queries(call)?, call.memory);
        match memory.packing? {
            Packing::Alone => (call.shape().batch > 1).then_some("it takes one sequence"),
            _ if memory.left_padded || memory.indexed || memory.append.is_some() || memory.listing.is_some() => {
                Some("packed sequences have no agreed form with that option")
            }
            Packing::Roomy if !self.features.contains(&Feature::Lengths) => Some("it takes no lengths"),
            _ if self.takes(Feature::OneOffsets) && queries.offsets() != Rows::of_keys(call).offsets() => {
                Some("its queries and keys have the same offsets")
            }
            _ => None,
        }
    }
}
