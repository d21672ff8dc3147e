"""The codebooks of the IQ1, IQ2 and IQ3 types, from `gguf.quants`, in the forms that our kernels read."""

from functools import cache

import gguf
import numpy as np

TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


def _entries(kind: str) -> np.ndarray:
    """(entries, 8 or 4): the values -1, 0 and 1 for the IQ1 types, and magnitudes for the others."""
    quant = getattr(gguf.quants, kind)
    quant.init_grid()
    return quant.grid[0, 0]


@cache
def ranks(kind: str) -> np.ndarray:
    """A uint32 for each entry, with each value's rank among the codebook's values. Other types have no entries.

    Value i is in byte i % 4: in the low nibble for the first four values, and in the high nibble for the rest.
    """
    if kind not in TYPES:
        return np.zeros(0, np.uint32)
    entries = _entries(kind)
    position = np.arange(entries.shape[1])
    shifted = np.searchsorted(np.unique(entries), entries) << (position % 4 * 8 + position // 4 * 4)
    return shifted.sum(axis=1).astype(np.uint32)


def for_metal(kind: str) -> np.ndarray:
    """An integer for each entry: its `ranks` for an IQ1 type, and otherwise its magnitudes, one in each byte."""
    if kind.startswith("IQ1"):
        return ranks(kind)
    entries = _entries(kind).astype(np.uint8)
    return entries.reshape(-1).view(f"<u{entries.shape[1]}")
