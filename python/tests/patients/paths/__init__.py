"""Faults that lie on one code path, such as decoding with GQA on long sequences."""

from .kernels import serving, training

PATIENTS = []


def plant(make, *faults):
    """Each fault is a slip, its path and its kind."""
    for slip, path, *kinds in [("", ""), *faults]:
        name = "_".join([make.__name__, *slip.replace("'", "").split()])
        globals()[name] = make(slip, path)
        PATIENTS.append({"name": name, "faults": kinds, "contract": "flash_attn", "arrays": "numpy", "dtype": "f32"})


plant(
    serving,
    ("last key lost", "decode gqa long", "tile-range-short"),
    ("splits overlap", "speculative gqa", "split-merge-wrong"),
    ("empty split", "decode long", "split-merge-wrong"),
    ("first head's maxima", "decode gqa", "split-merge-wrong"),
    ("sum not rescaled", "prefill gqa", "no-rescale"),
    ("one added to the sum", "decode gqa", "normaliser-wrong"),
    ("lse of zero when empty", "decode", "lse-wrong"),
    ("k's pages in order", "speculative", "page-table-wrong"),
    ("first kv head's values", "decode gqa long", "gqa-head-map"),
    ("first query", "speculative gqa", "output-permuted"),
    ("scaled", "decode gqa wide", "scale-factor"),
    ("window of whole pages", "speculative gqa", "mask-dropped"),
)
plant(
    training,
    ("first head's delta", "gqa", "bwd-delta-wrong"),
    ("first head's lse", "prefill", "lse-wrong"),
    ("dq loses the last tile", "gqa", "tile-range-short"),
    ("dk starts late", "", "tile-range-short"),
    ("dv's tail not stored", "", "output-unwritten"),
    ("whole tiles stored", "prefill", "output-overwritten"),
    ("dout has no offset", "", "varlen-misread"),
)
