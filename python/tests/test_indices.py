"""`indices` and cache records, from Python and from files."""

import io
import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from listed import FP8, close, counts, formula, lists, records
from safetensors.torch import save_file
from textbook import run_command
from torch.utils.flop_counter import FlopCounterMode

import heedful
from heedful import _pages
from heedful.compat.flash_attn import cute
from heedful.testing import save_case


def tensors(device="cpu", dtype=torch.float32, q_len=5, kv_len=12):
    shapes = ((2, q_len, 4, 16), (2, kv_len, 2, 16), (2, kv_len, 2, 16))
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def assert_same_pass(out, expected, leaves):
    tolerance, dout = 1e-4 if out.dtype == torch.float32 else 0.05, torch.randn(out.shape)
    close(out, expected, tolerance)
    for given, right in zip(
        *(torch.autograd.grad((x.cpu() * dout).sum(), leaves) for x in (out, expected)), strict=True
    ):
        close(given, right, tolerance)


@pytest.mark.parametrize(("block", "layout"), [(None, "blhd"), (5, "bhld->blhd")])
def test_both_passes(make, block, layout):
    leaves = *(qkv := tensors(make.device, make.dtype)), make.floats(4).requires_grad_()
    indices = lists(2, 5, 2, 6, slots=12 // (block or 1), device=make.device).long()
    inputs = qkv if layout == "blhd" else [x.transpose(1, 2) for x in qkv]
    out = heedful.attention(*inputs, indices=indices, index_block=block, sinks=leaves[3], layout=layout)
    assert_same_pass(out, formula(*qkv, counts(indices, 12, block or 1), sinks=leaves[3])[0], leaves)


def test_gradients_of_pages_that_are_summed_a_sequence_at_a_time(make, monkeypatch):
    monkeypatch.setattr(_pages, "_LEAST_ELEMENTS", 0)
    q, k, v = leaves = tensors(make.device, make.dtype, kv_len=4)
    table, indices = make.integers([[1, 0], [0, 1]]), lists(2, 5, 2, 8, slots=8, device=make.device)
    out = heedful.attention(q, k, v, page_table=table, kv_lengths=[3, 3], indices=indices)
    times = counts(indices, 8) * (torch.arange(8) < 3)
    assert_same_pass(out, formula(q, k[table].flatten(1, 2), v[table].flatten(1, 2), times)[0], leaves)


def test_a_call_with_the_same_addresses_follows_new_indices_and_options(make):
    qkv, indices = tensors(make.device, make.dtype), lists(2, 5, 2, 3, slots=12, device=make.device)
    for block in (1, 1, 2):
        indices.copy_(lists(2, 5, 2, 3, slots=6))
        out = heedful.attention(*qkv, indices=indices, index_block=block)
        assert_same_pass(out, formula(*qkv, counts(indices, 12, block))[0], qkv)
        del out


def test_one_graph_serves_every_length(make):
    step = torch.compile(heedful.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for nth, (q_len, top) in enumerate(((5, 3), (7, 6))):
        qkv, indices = tensors(make.device, make.dtype, q_len), lists(2, q_len, 1, top, slots=6, device=make.device)
        with torch.compiler.set_stance("fail_on_recompile" if nth else "default"):
            out = step(*qkv, indices=indices, index_block=2)
        assert_same_pass(out, formula(*qkv, counts(indices, 12, 2).expand(-1, -1, 2, -1))[0], qkv)


def test_batched_gradients():
    qkv, indices, douts = tensors(), lists(2, 5, 2, 4, slots=12), torch.randn(3, 2, 5, 4, 16)
    out, expected = heedful.attention(*qkv, indices=indices), formula(*qkv, counts(indices, 12))[0].float()
    ours = torch.vmap(lambda dout: torch.autograd.grad(out, qkv, dout))(douts)
    for given, right in zip(ours, torch.autograd.grad(expected, qkv, douts, is_grads_batched=True), strict=True):
        close(given, right, 1e-4)


def test_the_counter_counts_the_listed_slots():
    with FlopCounterMode(display=False) as counter:
        heedful.attention(*tensors(), indices=lists(2, 5, 2, 3, slots=6), index_block=2)
    assert counter.get_total_flops() == 2 * (2 * 5 * 4) * 6 * 32


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"indices": torch.zeros(3)}, TypeError, "give integers"),
        ({"indices": torch.zeros(2, 4, 2, 3).int()}, ValueError, "q_len, kv_heads, top"),
        ({"indices": [0], "index_block": 0}, ValueError, "index_block is 0"),
        ({"indices": [0], "index_block": 1.5}, TypeError, "index_block is 1.5"),
        ({"indices": torch.zeros(1, 2, 3).int()}, ValueError, "indices has 3 axes"),
        ({"index_block": 2}, ValueError, "index_block needs indices"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        heedful.attention(*tensors(), **options)


class Step(torch.nn.Module):
    def forward(self, q, cache, new, lengths, indices):
        return heedful.attention(q, cache, cache, append=heedful.Append(new, None), kv_lengths=lengths, indices=indices)


def exported(*arguments):
    torch.export.save(torch.export.export(Step(), arguments), file := io.BytesIO())
    return torch.export.load(file).module()


WAYS = {
    "eager": lambda *_: Step(),
    "compiled": lambda *_: torch.compile(Step(), fullgraph=True, backend="aot_eager"),
    "exported": exported,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("width", "dtype"), [(576, FP8), (512, torch.uint8)])
def test_records_are_appended_to_and_read(device, way, width, dtype):
    (cache, keys), new = records(2, 6, width, device), records(2, 2, width, device)[1]
    q, indices = torch.randn(2, 2, 4, width).to(device, torch.bfloat16), lists(2, 2, 1, 9, slots=6, device=device)
    cache, lengths = cache.view(dtype), torch.tensor([4, 1], dtype=torch.int32, device=device)
    out = WAYS[way](q, cache.clone(), new, lengths, indices)(q, cache, new, lengths, indices)
    # They are FP8 numbers times powers of two, so storing them loses nothing.
    keys[0, 4:], keys[1, 1:3] = new
    times = counts(indices, 6) * (torch.arange(6) < lengths.cpu()[:, None, None, None] + 2)
    close(out, formula(q, keys, keys[..., :512], times)[0])
    close(heedful.attention(q, cache, cache), formula(q, keys, keys[..., :512], torch.ones(2, 2, 1, 6))[0])


def test_a_graph_appends_to_the_bytes_themselves():
    """The compiler would copy the whole cache, twice, to write to a view with another dtype."""
    q, (cache, keys) = torch.zeros(1, 1, 4, 512).bfloat16(), records(1, 6, 512)
    graph = torch.export.export(Step(), (q, cache, keys[:, :1], torch.zeros(1).int(), torch.zeros(1).int())).graph
    (append,) = (node for node in graph.nodes if node.target is torch.ops.heedful.append.default)
    assert append.args[1].op == "placeholder"


def test_records_in_numpy():
    (cache, keys), q = records(1, 6, 576), torch.randn(1, 2, 4, 576).bfloat16()
    out = heedful.attention(q.float().numpy().astype(ml_dtypes.bfloat16), cache.numpy(), cache.numpy(), indices=[4, 1])
    expected = formula(q, keys, keys[..., :512], counts(torch.tensor([4, 1]), 6).expand(1, 2, 1, 6))[0]
    close(torch.from_numpy(out.astype(np.float32)), expected)


def test_bytes_that_are_no_records_are_refused():
    with pytest.raises(TypeError, match="uint8"):
        heedful.attention(torch.zeros(1, 1, 1, 64).bfloat16(), *torch.zeros(2, 1, 1, 1, 64, dtype=torch.uint8))


@pytest.mark.parametrize("form", ["batch", "packed", "packed keys", "used"])
def test_gather_kv_indices_count_from_each_sequence(make, form):
    q, k, v = leaves = tensors(make.device, make.dtype)
    indices = lists(2, 5, 7, slots=12, device=make.device)
    times, options, listed = counts(indices, 12)[:, :, None].repeat(1, 1, 2, 1), {}, indices
    if form == "used":
        options["seqused_q"], times[0, 3:] = make.integers([3, 5]), 0
    if form.startswith("packed"):
        k, v, options["cu_seqlens_k"] = k.flatten(0, 1), v.flatten(0, 1), make.integers([0, 12, 24])
    if form == "packed":
        q, listed, options["cu_seqlens_q"] = q.flatten(0, 1), indices.flatten(0, 1), make.integers([0, 5, 10])
    out, _ = cute.flash_attn_varlen_func(q, k, v, gather_kv_indices=listed, **options)
    assert_same_pass(out.view(2, 5, 4, 16), formula(*leaves, times)[0], leaves)


def test_the_manual_s_layer_of_v4():
    page, names = (Path(__file__).parents[2] / "docs/deepseek.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert names["latent"].grad.abs().sum() > 0

    keys = torch.cat([names["kv"], names["pooled"]], 1).float()
    groups = keys[..., :448].unflatten(3, (7, 64))
    scales = (groups.abs().amax(4, keepdim=True) / 448).log2().ceil().exp2()
    groups.copy_((groups / scales).to(FP8).float() * scales)
    window = torch.ones(140, 140).tril().triu(-127)[None, :, None]
    inputs = (names[name] for name in ("index_q", "index_k", "weights", "TOP"))
    selected = heedful.indexer(*inputs, k_scale=names["k_scale"], causal=True, compress_ratio=4, q_start=0)
    times = torch.cat([window, counts(selected, 35)], 3)
    close(torch.cat(names["outs"], 1), formula(names["q"], keys, keys, times, sinks=names["sinks"])[0])


def checked(path, *flags):
    """Whether the saved output is right, or the error."""
    finished = run_command("run", str(path), "--check", "--json", "-", *flags)
    return finished.stderr if finished.returncode else json.loads(finished.stdout)["stored"]["check"]["passed"]


def test_a_saved_case_is_checked_with_its_indices(tmp_path):
    qkv, indices = tensors(), lists(2, 5, 2, 3, slots=6)
    out = formula(*qkv, counts(indices, 12, 2))[0].float()
    path = save_case(tmp_path / "x", *qkv, out, indices=indices, index_block=2)
    assert checked(path) is True
    assert checked(path, "--index-block", "1") is False
    assert "block size" in checked(path, "--index-block", "0")


def test_files_with_shared_lists_and_records(tmp_path):
    (cache, keys), q, indices = records(2, 6, 576), torch.randn(2, 3, 4, 576).bfloat16(), lists(2, 3, 5, slots=6)
    out = formula(q, keys, keys[..., :512], counts(indices, 6)[:, :, None])[0].bfloat16().contiguous()
    save_file({"q": q, "k": cache.view(FP8).contiguous(), "topk_indices": indices.long(), "out": out}, tmp_path / "x")
    assert checked(tmp_path / "x", "--tensor", "v=k") is True
    assert checked(tmp_path / "x", "--tensor", "v=k", "--tensor", "indices=") is False


def test_a_vector_is_not_taken_for_lists(tmp_path):
    call = {name: x.detach() for name, x in zip("qkv", tensors(), strict=True)}
    call["out"] = formula(*call.values(), torch.ones(2, 5, 2, 12))[0].float().contiguous()
    for name in ("indices", "topk_indices"):
        save_file(call | {name: torch.arange(3)}, tmp_path / name)
    assert checked(tmp_path / "indices") is True
    assert "would change the result" in checked(tmp_path / "topk_indices")
