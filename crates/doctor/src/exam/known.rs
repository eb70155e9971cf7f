//! What has been learnt of the kernel, in the form that later checks need.

use std::collections::{BTreeMap, BTreeSet};

use heedful_core::Anchor;
use num_integer::lcm;

use crate::formula::period;
use crate::{AttentionCall, Feature, Kind, Output, ProbeShape, Tensor};

/// For a kernel that takes only equal lengths, a long probe has as many queries too. This is whole tiles of most sizes.
const LONGEST_SQUARE: usize = 384;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Axis {
    Queries,
    Keys,
    Channels,
}

impl Axis {
    pub(crate) fn of(self, shape: ProbeShape) -> usize {
        [shape.q_len, shape.kv_len, shape.head_dim][self as usize]
    }

    pub(crate) fn set(self, shape: ProbeShape, size: usize) -> ProbeShape {
        [shape.queries(size), shape.keys(size), shape.channels(size)][self as usize]
    }
}

/// The sizes at which a fault stays out of sight or can be undone, or that the kernel takes at all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Rule {
    pub cause: Option<Kind>,
    pub axis: Axis,
    pub multiple: usize,
    pub least: usize,
    pub most: usize,
}

/// A map of indices that repeats, block by block.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Permutation(Vec<usize>);

impl Permutation {
    /// `None` unless each index occurs once in `table`.
    pub(crate) fn new(table: &[usize]) -> Option<Self> {
        let is_onto = table.iter().copied().collect::<BTreeSet<_>>().into_iter().eq(0..table.len());
        is_onto.then(|| Self(table[..period(table.len(), |index| table[index])].into()))
    }

    pub(crate) fn period(&self) -> usize {
        self.0.len()
    }

    fn apply(&self, index: usize) -> usize {
        index / self.period() * self.period() + self.0[index % self.period()]
    }
}

/// Which element of V the kernel reads in place of each. It repeats from block to block.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ValueMap {
    pub block: [usize; 2],
    sources: Vec<[usize; 2]>,
}

impl ValueMap {
    pub(crate) fn new(block: [usize; 2], source: impl Fn(usize, usize) -> [usize; 2]) -> Self {
        let sources = itertools::iproduct!(0..block[0], 0..block[1]).map(|(key, channel)| source(key, channel));
        Self { block, sources: sources.collect() }
    }

    pub(crate) fn source(&self, key: usize, channel: usize) -> [usize; 2] {
        let [keys, channels] = self.block;
        let [from_key, from_channel] = self.sources[key % keys * channels + channel % channels];
        [key / keys * keys + from_key, channel / channels * channels + from_channel]
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Known {
    // Faults that are undone on the way in or out.
    pub values: Option<ValueMap>,
    /// The key whose weight meets each row of V.
    pub keys: Option<Permutation>,
    /// The query whose result lands in each row.
    pub rows: Option<Permutation>,
    /// The channel that lands in each channel.
    pub channels: Option<Permutation>,
    pub inverts_masks: bool,
    /// Elements that are never stored are taken to be right.
    pub leaves_gaps: bool,

    // Faults that are allowed for.
    /// The default scale over the right one, for each head_dim that was measured, once any is off.
    pub scale_factors: BTreeMap<usize, f64>,
    pub anchor: Option<Anchor>,

    // Formats that the kernel is held to.
    /// It quantises q, k or v, so it is given only numbers that survive that.
    pub quantises_inputs: bool,
    /// Its weights have 8 bits, and may be lost below this share of a row's heaviest.
    pub lightest_weight: Option<f64>,

    // Faults and limits that are steered clear of.
    pub(super) rules: Vec<Rule>,
    pub bad_head_dims: BTreeSet<usize>,
    pub refused_widths: BTreeSet<[usize; 2]>,
    /// The channels of the base shape that take part in scores, if not all do.
    pub live_channels: Option<usize>,
    pub unusable: BTreeMap<Feature, Kind>,
    /// Faults that took numbers to show which no ordinary call has, such as NaN.
    pub confined: BTreeSet<Kind>,
    /// Every tile must have the same scores.
    pub needs_level_tiles: bool,
    /// Every key must have the same score.
    pub needs_equal_scores: bool,
    pub one_head_only: bool,
    pub no_gqa: bool,
    pub mqa_only: bool,
    pub one_sequence_only: bool,
    pub square_only: bool,
    /// It has a mask built in, whose anchor is not yet known.
    pub prefers_squares: bool,
    pub no_narrow_values: bool,
}

impl Known {
    /// From now on, sizes along `axis` are multiples of `multiple`.
    pub(crate) fn keep_to(&mut self, cause: Option<Kind>, axis: Axis, multiple: usize) {
        self.rules.push(Rule { cause, axis, multiple, least: 0, most: usize::MAX });
    }

    pub(crate) fn keep_within(&mut self, cause: Option<Kind>, axis: Axis, most: usize) {
        self.rules.push(Rule { cause, axis, multiple: 1, least: 0, most });
    }

    pub(crate) fn keep_above(&mut self, cause: Option<Kind>, axis: Axis, least: usize) {
        self.rules.push(Rule { cause, axis, multiple: 1, least, most: usize::MAX });
    }

    /// For a map that was measured on `size` indices. One that did not repeat there is known for that size only.
    pub(crate) fn keep_to_blocks(&mut self, cause: Kind, axis: Axis, block: usize, size: usize) {
        let most = if block == size && size > 64 { size } else { usize::MAX };
        self.rules.push(Rule { cause: Some(cause), axis, multiple: block, least: 0, most });
    }

    /// Lets `shape` be tried, whatever the kernel has seemed not to take.
    pub(crate) fn allow(&mut self, shape: ProbeShape) {
        let is_kept = |rule: &Rule| {
            rule.axis.of(shape).is_multiple_of(rule.multiple) && (rule.least..=rule.most).contains(&rule.axis.of(shape))
        };
        self.rules.retain(is_kept);
        self.refused_widths.remove(&shape.widths());
        self.square_only &= shape.q_len == shape.kv_len;
    }

    pub(crate) fn multiple(&self, axis: Axis) -> usize {
        self.rules.iter().filter(|rule| rule.axis == axis).map(|rule| rule.multiple).fold(1, lcm)
    }

    fn nearest(&self, axis: Axis, size: usize) -> usize {
        let most = self.rules.iter().filter(|rule| rule.axis == axis).map(|rule| rule.most).min();
        let size = self.rules.iter().filter(|rule| rule.axis == axis).map(|rule| rule.least).fold(size, usize::max);
        size.next_multiple_of(self.multiple(axis)).min(most.unwrap_or(usize::MAX))
    }

    /// The shape nearest to `shape` on which no known fault shows. More queries than keys stay more.
    pub(crate) fn fit(&self, mut shape: ProbeShape, base: ProbeShape) -> ProbeShape {
        let is_square = self.square_only || self.prefers_squares;
        let kv_len = self.nearest(Axis::Keys, if is_square { shape.kv_len.min(LONGEST_SQUARE) } else { shape.kv_len });
        let q_len = shape.q_len.checked_sub(shape.kv_len).map_or(shape.q_len, |excess| kv_len + excess);
        shape = shape.lengths(self.nearest(Axis::Queries, if is_square { kv_len } else { q_len }), kv_len);
        if !self.admits_head_dims(shape)
            || !self.scale_factors.is_empty() && !self.scale_factors.contains_key(&shape.head_dim)
        {
            shape = shape.with_widths(base.widths());
        }
        let batch = if self.one_sequence_only { 1 } else { shape.batch };
        shape.stacked(match (self.mqa_only, self.no_gqa) {
            _ if self.one_head_only => [base.batch, base.heads, base.kv_heads],
            (true, true) => [batch, 1, 1],
            (true, false) => [batch, shape.heads, 1],
            (false, true) => [batch, shape.heads, shape.heads],
            (false, false) => [batch, shape.heads, shape.kv_heads],
        })
    }

    pub(crate) fn admits(&self, shape: ProbeShape) -> bool {
        [Axis::Queries, Axis::Keys].into_iter().all(|axis| self.nearest(axis, axis.of(shape)) == axis.of(shape))
            && self.admits_head_dims(shape)
            && (shape.q_len == shape.kv_len || !self.square_only)
    }

    fn admits_head_dims(&self, ProbeShape { head_dim, v_head_dim, .. }: ProbeShape) -> bool {
        let admits = |dim: usize| self.nearest(Axis::Channels, dim) == dim && !self.bad_head_dims.contains(&dim);
        let is_taken = !self.refused_widths.contains(&[head_dim, v_head_dim]);
        is_taken && admits(head_dim) && admits(v_head_dim) && (head_dim == v_head_dim || !self.no_narrow_values)
    }

    /// The scale that the kernel will use.
    pub(crate) fn scale(&self, call: &AttentionCall) -> f64 {
        let factor = self.scale_factors.get(&call.shape().head_dim).filter(|_| call.options.scale.is_none());
        call.scale() * factor.unwrap_or(&1.0)
    }

    /// What the kernel will take `call` to mean.
    pub(crate) fn as_understood(&self, call: &AttentionCall) -> AttentionCall {
        let options = call.options.anchor(self.anchor.unwrap_or(call.options.anchor));
        let scale = if self.scale_factors.is_empty() { options.scale } else { Some(self.scale(call)) };
        AttentionCall { options: options.scale(scale), ..call.clone() }
    }

    /// The call that makes the kernel do what `call` means.
    pub(super) fn on_the_way_in(&self, call: &AttentionCall) -> AttentionCall {
        let mut sent = call.clone();
        if let Some(keys) = &self.keys {
            sent.v = Tensor::from_fn(call.v.shape(), |[b, key, h, c]| call.v[[b, keys.apply(key), h, c]]);
        }
        if let Some(values) = &self.values {
            for ([b, key, h, channel], value) in sent.v.clone().elements() {
                let [key, channel] = values.source(key, channel);
                sent.v[[b, key, h, channel]] = value;
            }
        }
        if let Some(mask) = sent.mask.as_mut().filter(|_| self.inverts_masks) {
            mask.update(|_, visible| 1.0 - visible);
        }
        sent
    }

    /// Each result in its own place.
    pub(super) fn on_the_way_out(&self, output: &Output) -> Output {
        let mut received = output.clone();
        if self.rows.is_some() || self.channels.is_some() {
            let source = |map: &Option<Permutation>, index| map.as_ref().map_or(index, |map| map.apply(index));
            for ([b, row, h, channel], value) in output.out.elements() {
                received.out[[b, source(&self.rows, row), h, source(&self.channels, channel)]] = value;
            }
        }
        received
    }
}
