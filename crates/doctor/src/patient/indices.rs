//! Top-k indices: a mask as each query's list of keys.

use itertools::{Itertools, iproduct};

use crate::memory::{ListAxes, Listing, Packing};
use crate::{AttentionCall, Output, Tensor};

const NONE: f32 = -1.0;

pub(super) fn obstacle(call: &AttentionCall) -> Option<&'static str> {
    let listing = call.memory.listing?;
    if listing.heads > 0
        && (call.shape().kv_heads > 1 || call.dout.is_some() || call.bias.is_some() || call.alibi.is_some())
    {
        return Some("it takes one KV head, and nothing else for each head but sinks");
    }
    let mask = call.mask.as_ref()?;
    let sharing = if listing.axes == ListAxes::Shared { call.shape().heads } else { call.shape().group_size() };
    let is_shared = mask.elements().all(|([b, h, i, j], flag)| flag == mask[[b, h - h % sharing, i, j]]);
    (!is_shared || call.memory.left_padded).then_some("no indices say what this mask does")
}

/// `call` with its query heads repeated, if the kernel wants more of them.
pub(super) fn with_more_heads(call: &AttentionCall) -> Option<AttentionCall> {
    let shape = call.shape();
    let heads = call.memory.listing.and_then(|listing| shape.heads.checked_next_multiple_of(listing.heads))?;
    (heads > shape.heads).then(|| AttentionCall {
        q: Tensor::from_fn(crate::ProbeShape { heads, ..shape }.q(), |[b, l, h, c]| call.q[[b, l, h % shape.heads, c]]),
        sinks: call.sinks.as_ref().map(|sinks| sinks.iter().copied().cycle().take(heads).collect()),
        mask: call
            .mask
            .as_ref()
            .map(|mask| mask.cropped([0..mask.shape()[0], 0..1, 0..mask.shape()[2], 0..shape.kv_len])),
        ..call.clone()
    })
}

/// The results of `call` among those of [`with_more_heads`]. Each query takes another copy, so that all are judged.
pub(super) fn first_heads(output: &Output, call: &AttentionCall) -> Output {
    let shape = call.shape();
    let copy = |query: usize, head: usize| head + query % (output.out.shape()[2] / shape.heads) * shape.heads;
    Output {
        out: Tensor::from_fn(shape.out(), |[b, i, h, c]| output.out[[b, i, copy(i, h), c]]),
        lse: output.lse.as_ref().map(|lse| Tensor::from_fn(shape.lse(), |[b, h, i, _]| lse[[b, copy(i, h), i, 0]])),
        gradients: None,
    }
}

/// The lists, as `[batch, q_len, kv_heads, top]`, and their lengths: each query's if there is no batch axis, else
/// each sequence's. `slot` gives the number by which a sequence's key is listed.
pub(super) fn lists(
    call: &AttentionCall,
    listing: Listing,
    slot: impl Fn(usize, usize) -> usize,
) -> (Tensor, Vec<usize>) {
    let shape = call.shape();
    let heads = if listing.axes == ListAxes::Shared { 1 } else { shape.kv_heads };
    let rows = iproduct!(0..shape.batch, 0..shape.q_len, 0..heads).collect_vec();
    let keys = |&(batch, query, head): &(usize, usize, usize)| -> (Vec<_>, Vec<_>) {
        let at = |key| [batch, head * shape.group_size(), query, key];
        (0..call.kv_length(batch))
            .partition(|&key| call.mask.as_ref().is_none_or(|mask| mask.broadcast(at(key)) != 0.0))
    };
    let keys = rows.iter().map(keys).collect_vec();
    let per_count = heads * if call.memory.packing == Some(Packing::Alone) { 1 } else { shape.q_len };
    let longest = |keys: &[(Vec<usize>, Vec<usize>)]| keys.iter().map(|(visible, _)| visible.len()).max().unwrap_or(0);
    let counts = keys.chunks(per_count.max(1)).map(longest).collect_vec();
    let spare = if listing.late { 128 } else { 3 * usize::from(listing.scattered || listing.counted) };
    let top = (longest(&keys) + spare).max(1).next_multiple_of(listing.multiple.max(1));

    let mut values = Vec::new();
    for (row, ((batch, ..), (visible, hidden))) in rows.into_iter().zip(&keys).enumerate() {
        let mut list = visible.iter().map(|&key| slot(batch, key) as f32).collect_vec();
        let used = if listing.counted { counts[row / per_count] } else { top };
        // A golden-ratio hash is disorder enough, and the same on every replay.
        let disorder = |list: Vec<f32>| {
            let places = list.into_iter().zip(row as u32..).sorted_by_key(|(_, place)| place.wrapping_mul(0x9E37_79B1));
            places.map(|(index, _)| index).collect_vec()
        };
        if listing.shuffled {
            list = disorder(list);
        }
        list.resize(used, NONE);
        if listing.late {
            list.reverse();
        }
        if listing.scattered {
            list = disorder(list);
        }
        let decoys = hidden.iter().map(|&key| slot(batch, key) as f32);
        values.extend(list.into_iter().chain(decoys).chain(std::iter::repeat(NONE)).take(top));
    }
    (Tensor::new([shape.batch, shape.q_len, heads, top], values).expect("each list has that length"), counts)
}
