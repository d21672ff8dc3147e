"""The widths at which a forward pass may verify draft tokens."""

import logging
from collections.abc import Collection, Mapping

import mlx.core as mx
import numpy as np

from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch, positions_of
from metal_decode.kernels.kv_cache import padded_kv_len
from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence

_log = logging.getLogger(__name__)


class VerifyWidths:
    def __init__(self, costs: Mapping[int, float], exact: bool) -> None:
        """`costs` is each width's expected time in decode steps. `exact` allows only batch-invariant widths."""
        self.costs, self.exact = costs, exact
        self._by_kv_len: dict[int, Collection[int]] = {}
        self._logged = False

    def allowed(self, model: Model, sequence: TokenSequence) -> Collection[int]:
        """The order of MLX's attention's sums may depend on the width and the number of keys, so test each number."""
        if not self.exact or not model.kernels.uses_mlx_attention:
            return self.costs
        if (kv_len := padded_kv_len(sequence.length + 1)) not in self._by_kv_len:
            widths = set(self.costs)
            with mx.stream(model.kernels.stream):
                for spec in {m.spec for m in model.weights.stateful_attention if isinstance(m.spec, AttentionSpec)}:
                    widths = _batch_invariant_widths(model.kernels, spec, kv_len, widths)
            if len(widths) < len(self.costs) and not self._logged:
                self._logged = True
                _log.info("At %d positions, only widths %s are batch-invariant.", kv_len, sorted(widths))
            self._by_kv_len[kv_len] = widths
        return self._by_kv_len[kv_len]


def _batch_invariant_widths(kernels: Kernels, spec: AttentionSpec, capacity: int, widths: Collection[int]) -> set[int]:
    """Test attention at the end of a random KV cache. Use float32 too, since float16 hides most changes of order."""
    state, widest, keys = kernels.cache(spec), max(widths), mx.random.split(mx.random.key(0), 3)
    state.reserve(capacity)
    state.storage = state.type.encode(mx.random.normal((*state.storage.shape[:-1], spec.head_dim), key=keys[0]))
    kv = mx.random.normal((2, spec.kv_heads, widest, spec.head_dim), key=keys[1]).astype(kernels.attention_dtype)
    q = mx.random.normal((1, spec.heads, widest, spec.head_dim), key=keys[2])

    def attend(first: int, count: int) -> np.ndarray | None:
        rows, positions = slice(first, first + count), positions_of((capacity - widest + first,), (count,))
        batch, fork = Batch(mx.zeros(count, mx.uint32), (count,), positions), state.fork()  # As in a compiled pass.
        try:
            outs = [fork.attend(q[:, :, rows].astype(kind), kv[:, :, rows], batch) for kind in (mx.float32, kv.dtype)]
            mx.eval(outs)
        except RuntimeError:  # The GPU refused the launch.
            return None
        state.storage = fork.storage
        return np.concatenate([np.array(out) for out in outs])

    singles = [row for first in range(widest) if (row := attend(first, 1)) is not None]
    invariant = {1}
    for width in widths:
        rows = attend(0, width) if 1 < width <= len(singles) == widest else None
        if rows is not None and np.array_equal(rows, np.concatenate(singles[:width], axis=2)):
            invariant.add(width)
    return invariant
