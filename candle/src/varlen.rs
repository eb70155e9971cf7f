//! `candle-flash-attn`'s functions for packed sequences.

#![expect(clippy::too_many_arguments, reason = "they are the original's")]

use candle_core::{Error, Result, Tensor, bail};
use heedful::{Extra, Extras, MaskMod};

use crate::attention;
use crate::dense::options;

/// More would not fit in a function's operations.
const MOST_RANGES: usize = 64;

/// A side of a window that has no limit. Adding a position to it does not overflow.
const UNLIMITED: usize = 1 << 30;

/// Attention of q `[tokens, heads, head_dim]` over k and v `[tokens, kv_heads, head_dim]`, within each sequence.
///
/// `seqlens_q` and `seqlens_k` are u32 `[sequences + 1]`: where each starts, and where the last ends. The longest lengths
/// are not read.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_windowed(
        q,
        k,
        v,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        None,
        causal.then_some(0),
    )
}

/// [`flash_attn_varlen`] with a sliding window. [`FlashAttn`](crate::FlashAttn) describes the options.
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        None,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_varlen`] with ALiBi.
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed(
        q,
        k,
        v,
        alibi_slopes,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        None,
        causal.then_some(0),
    )
}

/// [`flash_attn_varlen`] with ALiBi and a sliding window.
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(alibi_slopes),
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_varlen`] with ALiBi, a sliding window and a soft cap, of which 0 is none.
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let extras = Extras::new().cu_seqlens_q(seqlens_q).cu_seqlens_k(seqlens_k).with(Extra::AlibiSlopes, alibi_slopes);
    attention(q, k, v, options(softmax_scale, [window_size_left, window_size_right], Some(softcap)), extras)
}

/// [`flash_attn_varlen_windowed`] over k and v `[pool, page_block_size, kv_heads, head_dim]`.
///
/// `block_table` is u32 or i32 `[sequences, pages]`, and `seqlens_k` is still cumulative. `mm_prefix_ranges` is i32
/// `[sequences, ranges, 2]`: the tokens from a range's start up to its end, such as an image's, all see each other
/// whatever the window.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    if k.dims4()?.1 != page_block_size {
        bail!("page_block_size is {page_block_size}, but k has the shape {:?}; give its second size", k.dims());
    }
    let (window, sequences) = ([window_size_left, window_size_right], seqlens_k.dims1()?.saturating_sub(1));
    let kv_lengths = (seqlens_k.narrow(0, 1, sequences)? - seqlens_k.narrow(0, 0, sequences)?)?;
    let extras = Extras::new().cu_seqlens_q(seqlens_q).page_table(block_table).kv_lengths(&kv_lengths);
    let ranges = match mm_prefix_ranges.map(|ranges| (ranges, ranges.dims())) {
        None | Some((_, [_, 0, 2])) => return attention(q, k, v, options(softmax_scale, window, softcap), extras),
        Some((ranges, &[given, ..=MOST_RANGES, 2])) if given == sequences => ranges,
        Some((_, shape)) => {
            bail!("mm_prefix_ranges has the shape {shape:?}; give [{sequences}, at most {MOST_RANGES}, 2]")
        }
    };
    let options = options(softmax_scale, [None; 2], softcap).mask_mod(window_or_ranges(window, ranges.dim(1)?)?);
    attention(q, k, v, options, extras.mask_tensor(0, seqlens_q).mask_tensor(1, &kv_lengths).mask_tensor(2, ranges))
}

/// A query's window and the ranges that hold it all contain its position, so together they are one run of keys.
fn window_or_ranges(window: [Option<usize>; 2], ranges: usize) -> Result<MaskMod> {
    let function = MaskMod::new(|f, at| {
        let [left, right] = window.map(|side| f.argument(side.unwrap_or(UNLIMITED).min(UNLIMITED) as i32));
        let q_len = f.load::<i32>(0, &[at.batch + 1]) - f.load::<i32>(0, &[at.batch]);
        let position = at.query + f.load::<i32>(1, &[at.batch]) - q_len;
        let (mut first, mut last) = (position - left, position + right);
        // Each count is a kernel of its own, so it is rounded up. A load past the end repeats the last range.
        for nth in 0..ranges.next_power_of_two() as i32 {
            let [start, end] = [0, 1].map(|side| f.load::<i32>(2, &[at.batch, f.constant(nth), f.constant(side)]));
            let holds = start.le(position) & position.lt(end);
            (first, last) = (holds.select(first.min(start), first), holds.select(last.max(end - 1), last));
        }
        at.key.ge(first) & at.key.le(last)
    });
    function.map_err(Error::wrap)
}
