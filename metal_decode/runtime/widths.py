"""The widths at which a pass may verify a draft."""

import logging
from collections.abc import Collection, Mapping

import mlx.core as mx
import numpy as np

from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels.batch import Batch, positions_of
from metal_decode.kernels.state import State
from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence

_log = logging.getLogger(__name__)


class Widths:
    def __init__(self, costs: Mapping[int, float], exact: bool) -> None:
        """`costs` is what each is expected to take, in single steps. `exact` ones give the bits of single steps."""
        self.costs, self.exact = costs, exact
        self._by_capacity: dict[int, Collection[int]] = {}
        self._told = False

    def allowed(self, model: Model, sequence: TokenSequence) -> Collection[int]:
        """On a GPU, attention sums in an order that depends on the width and on the cache's size, so each is tried."""
        if not self.exact or model.kernels.same_bits:
            return self.costs
        if sequence.capacity not in self._by_capacity:
            kinds = {
                layer.mixer.spec: state for layer, state in zip(model.weights.layers, sequence.states, strict=True)
            }
            found = set(self.costs)
            with mx.stream(model.kernels.stream):
                for spec, state in kinds.items():
                    start = min(sequence.length, sequence.capacity - max(found))
                    found = _same_attention(spec, state.fork(), model.kernels.cache_dtype, start, found)
            if len(found) < len(self.costs) and not self._told:
                self._told = True
                _log.info(
                    "At %d positions, only passes of %s tokens keep the same bits.", sequence.capacity, sorted(found)
                )
            self._by_capacity[sequence.capacity] = found
        return self._by_capacity[sequence.capacity]


def _same_attention(
    spec: AttentionSpec, state: State, dtype: mx.Dtype, start: int, widths: Collection[int]
) -> set[int]:
    """The queries are float32, because a float16 result would hide most changes of order."""
    random, most = np.random.default_rng(0), max(widths)
    q = mx.array(random.standard_normal((1, spec.heads, most, spec.head_size), np.float32) / 16)
    kv = mx.array(random.standard_normal((2, spec.kv_heads, most, spec.head_size), np.float32)).astype(dtype)

    def attend(first: int, count: int) -> np.ndarray:
        rows = slice(first, first + count)
        at = Batch(mx.zeros(count, mx.uint32), (count,), positions_of((start + first,), (count,)))  # As when compiled.
        found = state.attend(q[:, :, rows], kv[:, :, rows], at)
        mx.eval(found)
        return np.array(found)

    try:
        singles = np.concatenate([attend(first, 1) for first in range(most)], axis=2)
        return {1} | {width for width in widths if np.array_equal(attend(0, width), singles[:, :, :width])}
    except RuntimeError:  # The GPU refused a launch.
        return {1}
