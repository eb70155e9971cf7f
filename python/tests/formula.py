"""Attention with every option, in float64 by PyTorch's plain operations, so that autograd gives its gradients."""

import math

import torch

SCORE_TERMS = ("bias", "mask")


def formula(q, k, v, *, kept=None, dropout=0.0, deterministic=False, **options):
    """The output and the log-sum-exp. `kept` says which weights dropout keeps, as `[batch, heads, q_len, slots]`."""
    is_packed = q.dim() == 3
    q, k, v = (x.double() if x.dim() == 4 else x.double()[None] for x in (q, k, v))
    if (table := options.get("page_table")) is not None:
        k, v = (pool[table.long().clamp(0, len(pool) - 1)].flatten(1, 2) for pool in (k, v))
    shape = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    terms = {name: options[name].expand(shape) for name in SCORE_TERMS if name in options}
    if kept is not None:
        terms["gain"] = kept.double().expand(shape) / (1 - dropout)

    out, lse = q.new_zeros(*q.shape[:3], v.shape[3]), q.new_full(shape[:3], -math.inf)
    for index, (batch, rows, kv_batch, slots) in enumerate(sequences(q, k, options)):
        own = {name: term[batch, :, rows, slots] for name, term in terms.items()}
        if (slopes := options.get("alibi_slopes")) is not None:
            own["slopes"] = slopes if slopes.dim() == 1 else slopes[index]
        results = one_sequence(q[batch, rows], k[kv_batch, slots], v[kv_batch, slots], own | {"index": index}, options)
        out[batch, rows], lse[batch, :, rows] = results
    return (out[0], lse[0]) if is_packed else (out, lse)


def sequences(q, k, options):
    """Each one's batch entry and rows in q, and its batch entry and slots in k."""
    tables = {name: table.tolist() for name, table in options.items() if name.startswith(("cu_", "kv_", "left_"))}

    def span(starts, index, whole):
        return (0, *tables[starts][index : index + 2]) if starts in tables else (index, 0, whole)

    for index in range(len(tables["cu_seqlens_q"]) - 1 if "cu_seqlens_q" in tables else len(q)):
        batch, *rows = span("cu_seqlens_q", index, q.shape[1])
        kv_batch, start, end = span("cu_seqlens_k", index, k.shape[1])
        end = start + tables["kv_lengths"][index] if "kv_lengths" in tables else end
        start += tables["left_padding"][index] if "left_padding" in tables else 0
        yield batch, slice(*rows), kv_batch, slice(start, end)


def one_sequence(q, k, v, own, options):
    (q_len, heads, head_dim), kv_len = q.shape, len(k)
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * options.get("scale", head_dim**-0.5)
    if "softcap" in options:
        scores = options["softcap"] * torch.tanh(scores / options["softcap"])
    if "score_mod" in options:
        scores = for_each_score(options["score_mod"], own["index"], scores, has_score=True)

    position = torch.arange(q_len, device=q.device) + (0 if options.get("anchor") == "top-left" else kv_len - q_len)
    ahead = torch.arange(kv_len, device=q.device) - position[:, None]
    if "slopes" in own:
        scores = scores - own["slopes"].double()[:, None, None] * ahead.abs()
    scores = scores + own.get("bias", 0)
    left, right = (math.inf if side is None else side for side in options.get("window", (None, None)))
    seen = (ahead >= -left) & (ahead <= (0 if options.get("causal") else right)) & own.get("mask", True)
    if "mask_mod" in options:
        seen = seen & for_each_score(options["mask_mod"], own["index"], scores)
    scores = scores.masked_fill(~seen, -math.inf)

    sinks = options.get("sinks", q.new_full((heads,), -math.inf)).double()
    logits = torch.cat([scores, sinks[:, None, None].expand(heads, q_len, 1)], -1)
    is_empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(is_empty, 0.0)
    weights = logits.softmax(-1).masked_fill(is_empty, 0.0)[..., :-1] * own.get("gain", 1)
    return torch.einsum("hij,jhd->ihd", weights, v), logits.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)


class Gathering(torch.overrides.TorchFunctionMode):
    """An index with no axes gathers, where PyTorch would read its value."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(torch.is_tensor, indices)):
                return args[0][tuple(each[None] if torch.is_tensor(each) else each for each in indices)][0]
        return function(*args, **kwargs or {})


def for_each_score(function, sequence, scores, has_score=False):
    """Calls a `score_mod` or a `mask_mod` as eager FlexAttention does, on tensors with no axes."""
    if not scores.numel():
        return scores if has_score else scores > 0

    def each(score, *indices):
        result = function(score, *indices) if has_score else function(*indices)
        return torch.as_tensor(result, device=scores.device).reshape(())

    for axis in (3, 2, 1):
        each = torch.vmap(each, (0, *[0 if nth == axis else None for nth in range(4)]))
    batch, indices = torch.tensor(sequence, device=scores.device), [torch.arange(n) for n in scores.shape]
    with Gathering():
        results = each(scores, batch, *[index.to(scores.device) for index in indices])
    return results.double() if has_score else results


def rotate(tokens, cos, sin, positions, interleaved):
    """`[..., heads, head_dim]` tokens at `[...]` positions, each pair multiplied as a complex number, rounded once."""
    pairs, turned = cos.shape[1], tokens.double().clone()
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    angles = torch.complex(cos.double(), sin.double())[positions.long()][..., None, :]
    product = torch.complex(turned[..., first], turned[..., second]) * angles
    turned[..., first], turned[..., second] = product.real, product.imag
    return turned.to(tokens.dtype)


def assert_near(given, expected, dtype=None, name="the result"):
    """Within a few roundings to `dtype`, as a whole and in each element. Infinities must be equal."""
    assert given.shape == expected.shape, name
    given, expected, is_finite = given.detach().double(), expected.detach().double(), expected.isfinite()
    assert torch.equal(given[~is_finite], expected[~is_finite]), name
    error, expected = (given - expected)[is_finite], expected[is_finite]
    # Weights, their gradients and the result are each rounded by half an eps, and f32 sums err too.
    relative = 2 * torch.finfo(dtype or torch.float32).eps + 2**-17
    assert error.norm() <= relative * expected.norm(), f"{name} is off by {error.norm() / expected.norm():.2g}"
    assert not error.numel() or error.abs().max() <= 2 * relative * expected.abs().max(), name


def assert_results(results, expected, dtype):
    for name, given, exact in zip(("out", "lse"), results, expected, strict=True):
        assert given.dtype == (dtype if name == "out" else torch.float32)
        assert_near(given, exact, dtype, name)


def assert_gradients(results, expected, leaves, dtype, gradients=None):
    """Gives both sets of results the same gradients, by default random, and compares what reaches each of `leaves`."""
    gradients = gradients or [torch.randn_like(result) for result in results]
    given = torch.autograd.grad(results, leaves.values(), gradients)
    exact = torch.autograd.grad(expected, leaves.values(), [gradient.double() for gradient in gradients])
    for (name, leaf), ours, theirs in zip(leaves.items(), given, exact, strict=True):
        assert ours.dtype == leaf.dtype
        assert_near(ours, theirs, dtype, f"d{name}")
