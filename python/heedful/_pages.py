"""The gradient of a pool of pages, from the kernels' gradient of each sequence's slots."""

from typing import Any

from heedful._arrays import cast, namespace, torch_of


def add_to_pool(gradient: Any, pool: Any, page_table: Any, layout: str, deterministic: bool) -> Any:
    """Sums in float32, since sequences may share a page. Entries that name no page have only zeros to add."""
    library, is_bhld = namespace(gradient), layout == "bhld"
    gradient = cast(library.swapaxes(gradient, 1, 2) if is_bhld else gradient, "float32")
    pages, page_size, (heads, width) = pool.shape[0], pool.shape[2 if is_bhld else 1], gradient.shape[2:]
    places = library.reshape(page_table, (-1,))
    # Those go to one more page, which is dropped: selecting the others would read the table on the host.
    places = library.where((places >= 0) & (places < pages), places, pages)
    terms = library.reshape(gradient, (places.shape[0], page_size, heads, width))
    shape = (pages + 1, page_size, heads, width)

    if torch_of(gradient) is None:
        import numpy as np

        sums = np.zeros(shape, np.float32)
        np.add.at(sums, np.from_dlpack(places).astype(np.intp), np.from_dlpack(terms))
        sums = library.asarray(sums)
    elif deterministic and gradient.is_cuda:
        # It sorts, where `index_add_` uses atomics. On the CPU it is the other way round.
        sums = terms.new_zeros(shape).index_put_((places,), terms, accumulate=True)
    else:
        sums = terms.new_zeros(shape).index_add_(0, places, terms)
    return cast(library.swapaxes(sums[:pages], 1, 2) if is_bhld else sums[:pages], pool.dtype)
