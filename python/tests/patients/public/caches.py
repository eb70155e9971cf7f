"""Paged-cache and split-KV kernels, each with one fault and a mended twin. See roster.json."""

import numpy as np
from numpy_parts import _pv, _qk, _scale, _softmax, _tiles, _trim, _untile, _visible, _with_logit


def _cap(s, softcap):
    return np.float32(softcap) * np.tanh(s / np.float32(softcap)) if softcap else s


def _unpage(cache, block_table, lengths):
    pages = cache[np.clip(block_table, 0, len(cache) - 1)]
    return _trim(pages.reshape(len(block_table), -1, *cache.shape[2:]), lengths)


def _decode_window_short(bug):
    @np.errstate(all="ignore")
    def attention(q, k, v, cache_seqlens, block_table, causal=False, softmax_scale=None, window_size=(-1, -1)):
        k, v = _unpage(k, block_table, cache_seqlens), _unpage(v, block_table, cache_seqlens)
        s = _qk(q, k) * _scale(q, softmax_scale)
        seen = _visible(s, causal, window_size, cache_seqlens)
        if window_size[0] >= 0:
            kept = window_size[0] + q.shape[1] - (bug and q.shape[1] == 1)
            first = np.reshape(cache_seqlens, (-1, 1)) - kept
            in_buffer = np.arange(k.shape[1]) >= first
            seen, v = seen & in_buffer[:, None, None], np.where(in_buffer[..., None, None], v, 0)
        return _pv(_softmax(s, seen)[0], v).astype(q.dtype)

    return attention


decode_window_short = _decode_window_short(bug=True)


decode_window_short_twin = _decode_window_short(bug=False)


def _softcap_after_padding(bug):
    @np.errstate(all="ignore")
    def attention(q, k, v, cache_seqlens=None, causal=False, softmax_scale=None, softcap=0.0):
        s = _cap(_qk(q, k) * _scale(q, softmax_scale), softcap)
        p, lse = _softmax(s, _visible(s, causal, lengths=cache_seqlens))
        if softcap and q.shape[1] == 1:
            lanes = -np.reshape(k.shape[1] if cache_seqlens is None else cache_seqlens, (-1, 1, 1)) % 64
            masked_score = _cap(np.float32(-5e4), softcap) if bug else -np.inf
            p, _ = _with_logit(p, lse, masked_score + np.log(lanes))
        return _pv(p, _trim(v, cache_seqlens)).astype(q.dtype)

    return attention


softcap_after_padding = _softcap_after_padding(bug=True)


softcap_after_padding_twin = _softcap_after_padding(bug=False)


def _stale_value_page(bug):
    @np.errstate(all="ignore")
    def attention(q, k, v, cache_seqlens, block_table, causal=False, softmax_scale=None):
        page = v.shape[1]
        token = np.arange(block_table.shape[1] * page)
        looked_up = token
        if bug and q.shape[-1] == 256 and page < 64:
            looked_up = np.where(token % 64 >= 32, token - 32, token)
        v = _trim(v[np.clip(block_table[:, looked_up // page], 0, len(v) - 1), token % page], cache_seqlens)
        s = _qk(q, _unpage(k, block_table, cache_seqlens)) * _scale(q, softmax_scale)
        return _pv(_softmax(s, _visible(s, causal, lengths=cache_seqlens))[0], v).astype(q.dtype)

    return attention


stale_value_page = _stale_value_page(bug=True)


stale_value_page_twin = _stale_value_page(bug=False)


def _values_before_window(bug):
    @np.errstate(all="ignore")
    def attention(q, k, v, cache_seqlens, block_table, causal=False, softmax_scale=None, window_size=(-1, -1)):
        k, v = _unpage(k, block_table, cache_seqlens), _unpage(v, block_table, cache_seqlens)
        if window_size[0] >= 0:
            first = np.reshape(cache_seqlens, (-1, 1)).astype(np.int64) - q.shape[1] - window_size[0]
            loaded_from = first // 32 * 32 if bug else first
            v = np.where((np.arange(v.shape[1]) >= loaded_from)[..., None, None], v, 0)
        s = _qk(q, k) * _scale(q, softmax_scale)
        return _pv(_softmax(s, _visible(s, causal, window_size, cache_seqlens))[0], v).astype(q.dtype)

    return attention


values_before_window = _values_before_window(bug=True)


values_before_window_twin = _values_before_window(bug=False)


def _all_splits_empty(bug):
    @np.errstate(all="ignore")
    def attention(q, k, v, cache_seqlens=None, causal=False, softmax_scale=None):
        s = _qk(q, k) * _scale(q, softmax_scale)
        p, part_lse = _softmax(_tiles(np.where(_visible(s, causal, lengths=cache_seqlens), s, -np.inf), 128))
        if part_lse.shape[-1] > 1:
            _, lse = _softmax(part_lse)
            if not bug:
                lse = np.where(lse == -np.inf, np.inf, lse)
            p = p * np.exp(part_lse - lse[..., None])[..., None]
        return _pv(_untile(p, k.shape[1]), _trim(v, cache_seqlens)).astype(q.dtype)

    return attention


all_splits_empty = _all_splits_empty(bug=True)


all_splits_empty_twin = _all_splits_empty(bug=False)


def _merge_misses_last_split(bug):
    @np.errstate(all="ignore")
    def attention(q, k, v, cache_seqlens=None, causal=False, softmax_scale=None):
        s = _qk(q, k) * _scale(q, softmax_scale)
        q_len, k_len = s.shape[-2:]
        p, part_lse = _softmax(_tiles(np.where(_visible(s, causal, lengths=cache_seqlens), s, -np.inf), 128))
        merged = True
        if causal and q_len <= 16:
            tile = np.arange(q_len)[:, None] // 4
            last_token = tile if bug else np.minimum(4 * tile + 3, q_len - 1)
            extent = np.reshape(k_len if cache_seqlens is None else cache_seqlens, (-1, 1, 1, 1)) - (
                q_len - 1 - last_token
            )
            merged = 128 * np.arange(part_lse.shape[-1]) < extent
        p = p * _softmax(part_lse, merged)[0][..., None]
        return _pv(_untile(p, k_len), _trim(v, cache_seqlens)).astype(q.dtype)

    return attention


merge_misses_last_split = _merge_misses_last_split(bug=True)


merge_misses_last_split_twin = _merge_misses_last_split(bug=False)


def _paged_value_width(bug):
    @np.errstate(all="ignore")
    def attention(q, k, v, cache_seqlens, block_table, causal=False, softmax_scale=None):
        k, v = _unpage(k, block_table, cache_seqlens), _unpage(v, block_table, cache_seqlens)
        v = np.where(np.arange(v.shape[-1]) < (k if bug else v).shape[-1], v, 0)
        s = _qk(q, k) * _scale(q, softmax_scale)
        return _pv(_softmax(s, _visible(s, causal, lengths=cache_seqlens))[0], v).astype(q.dtype)

    return attention


paged_value_width = _paged_value_width(bug=True)


paged_value_width_twin = _paged_value_width(bug=False)


def _noncausal_tail_unmasked(bug):
    @np.errstate(all="ignore")
    def attention(q, k, v, cache_seqlens, block_table, causal=False, softmax_scale=None):
        k, v = _unpage(k, block_table, cache_seqlens), _unpage(v, block_table, cache_seqlens)
        s = _qk(q, k) * _scale(q, softmax_scale)
        p, lse = _softmax(s, _visible(s, causal, lengths=cache_seqlens))
        if bug and not causal:
            lanes = -np.reshape(cache_seqlens, (-1, 1, 1)) % 256  # Each holds a zero key and a zero value.
            p, _ = _with_logit(p, lse, np.log(lanes))
        return _pv(p, v).astype(q.dtype)

    return attention


noncausal_tail_unmasked = _noncausal_tail_unmasked(bug=True)


noncausal_tail_unmasked_twin = _noncausal_tail_unmasked(bug=False)


def _page_tail_skipped(bug):
    @np.errstate(all="ignore")
    def attention(q, k, v, cache_seqlens, block_table, causal=False, softmax_scale=None):
        page = k.shape[1]
        tile = min(page, 128) if bug else np.gcd(page, 128)
        slot, offset = np.divmod(np.arange(block_table.shape[1] * page), page // tile * tile)
        pages = np.clip(block_table[:, np.minimum(slot, block_table.shape[1] - 1)], 0, len(k) - 1)
        k, v = _trim(k[pages, offset], cache_seqlens), _trim(v[pages, offset], cache_seqlens)
        s = _qk(q, k) * _scale(q, softmax_scale)
        return _pv(_softmax(s, _visible(s, causal, lengths=cache_seqlens))[0], v).astype(q.dtype)

    return attention


page_tail_skipped = _page_tail_skipped(bug=True)


page_tail_skipped_twin = _page_tail_skipped(bug=False)
