"""The widths at which a pass may verify a draft."""

import logging
from collections.abc import Collection, Mapping

import mlx.core as mx
import numpy as np

from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch, positions_of
from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence

_log = logging.getLogger(__name__)


class VerifySizes:
    def __init__(self, costs: Mapping[int, float], exact: bool) -> None:
        """`costs` is what each is expected to take, in single steps. `exact` ones give the bits of single steps."""
        self.costs, self.exact = costs, exact
        self._by_capacity: dict[int, Collection[int]] = {}
        self._told = False

    def allowed(self, model: Model, sequence: TokenSequence) -> Collection[int]:
        """On a GPU, attention sums in an order that depends on the width and on the cache's size, so each is tried."""
        if not self.exact or model.kernels.batch_invariant:
            return self.costs
        if sequence.capacity not in self._by_capacity:
            found = set(self.costs)
            with mx.stream(model.kernels.stream):
                for spec in {m.spec for m in model.weights.stateful_attention if isinstance(m.spec, AttentionSpec)}:
                    found = _same_attention(model.kernels, spec, sequence.capacity, found)
            if len(found) < len(self.costs) and not self._told:
                self._told = True
                _log.info(
                    "At %d positions, only passes of %s tokens keep the same bits.", sequence.capacity, sorted(found)
                )
            self._by_capacity[sequence.capacity] = found
        return self._by_capacity[sequence.capacity]


def _same_attention(kernels: Kernels, spec: AttentionSpec, capacity: int, widths: Collection[int]) -> set[int]:
    """At the end of a cache of random values. In float32 too, since float16 hides most changes of order."""
    state, most, keys = kernels.cache(spec), max(widths), mx.random.split(mx.random.key(0), 3)
    state.reserve(capacity)
    state.storage = mx.random.normal(state.storage.shape, key=keys[0]).astype(kernels.cache_dtype)
    kv = mx.random.normal((2, spec.kv_heads, most, spec.head_dim), key=keys[1]).astype(kernels.cache_dtype)
    q = mx.random.normal((1, spec.heads, most, spec.head_dim), key=keys[2])

    def attend(first: int, count: int) -> np.ndarray | None:
        rows, positions = slice(first, first + count), positions_of((capacity - most + first,), (count,))
        batch, twin = Batch(mx.zeros(count, mx.uint32), (count,), positions), state.fork()  # As in a compiled pass.
        try:
            found = [twin.attend(q[:, :, rows].astype(kind), kv[:, :, rows], batch) for kind in (mx.float32, kv.dtype)]
            mx.eval(found)
        except RuntimeError:  # The GPU refused the launch.
            return None
        state.storage = twin.storage
        return np.concatenate([np.array(each) for each in found])

    singles = [row for first in range(most) if (row := attend(first, 1)) is not None]
    wide = {width: attend(0, width) for width in widths if 1 < width <= len(singles) == most}
    return {1} | {
        width
        for width, rows in wide.items()
        if rows is not None and np.array_equal(rows, np.concatenate(singles[:width], axis=2))
    }
