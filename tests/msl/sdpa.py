"""A model of MLX's Metal attention for up to 8 queries on a Max chip, with the order of sums that its source gives.

See `ScaledDotProductAttention::eval_gpu` and `sdpa_vector_2pass` in mlx/backend/metal/scaled_dot_product_attention.cpp.
"""

from functools import wraps

import mlx.core as mx
import numpy as np

from tests.msl import graph

_VECTOR_HEAD_DIMS = (64, 96, 128, 256)
_MAX_THREADS = 832  # The lowest limit that users have reported for this kernel on an M1 or M2, in MLX's issue 4018.


def _splits(n_keys, simdgroups):
    """Return how many splits the keys are dealt to, and whether each split's sum is rounded to the queries' dtype."""
    if n_keys < graph.TWO_PASS_KEYS:
        return 32, False
    if 32 * simdgroups > _MAX_THREADS:
        raise RuntimeError(f"Maximum threads per threadgroup is {_MAX_THREADS}")
    by_size = 64 if n_keys <= 1024 or simdgroups <= 4 else 128 if n_keys <= 8192 else 256
    return mx.config.get("MLX_SDPA_BLOCKS", 0) or by_size, True


def _in_order(terms):
    """Sum over the first axis from start to end, so that trailing zeros change nothing."""
    return np.cumsum(terms, axis=0, dtype=np.float32)[-1]


def _one_query(q, k, v, visible, sinks, splits, split_dtype):
    """q is (kv_heads, gqa, head_dim), and k and v are (n_keys, kv_heads, 1, head_dim)."""
    scores = np.where(visible[:, None, None], (k * q).sum(axis=-1), -np.inf)
    top = np.maximum(scores.max(axis=0), sinks)
    weights = np.exp(scores - top)[..., None]

    def by_split(terms):
        padded = np.pad(terms, [(0, -len(terms) % splits), (0, 0), (0, 0), (0, 0)])
        return _in_order(padded.reshape(-1, splits, *terms.shape[1:]))

    total = _in_order(by_split(weights)) + np.exp(sinks - top)[..., None]
    return _in_order(by_split(weights * v).astype(split_dtype)) / total


def as_on_a_max_chip(attention):
    """Wrap MLX's CPU attention, which then stands for every shape that Metal's vector kernels do not take."""

    @wraps(attention)
    def call(q, k, v, *, scale, mask=None, sinks=None):
        (_, heads, width, head_dim), (_, kv_heads, n_keys, _) = q.shape, k.shape
        gqa = heads // kv_heads
        if graph.is_tracing() or width > 8 or width * gqa > 32 or head_dim not in _VECTOR_HEAD_DIMS:
            return attention(q, k, v, scale=scale, mask=mask, sinks=sinks)
        visible = np.array(mask) if isinstance(mask, mx.array) else np.tri(width, n_keys, n_keys - width, bool)
        queries = np.array(q)
        keys, values = (np.array(array, np.float32)[0].swapaxes(0, 1)[:, :, None] for array in (k, v))
        sink_scores = np.float32(-np.inf) if sinks is None else np.array(sinks, np.float32).reshape(kv_heads, gqa)
        splits, is_rounded = _splits(n_keys, width * gqa)
        how = sink_scores, splits, queries.dtype if is_rounded else np.float32
        scaled = queries.reshape(kv_heads, gqa, width, head_dim).astype(np.float32) * np.float32(scale)
        with np.errstate(invalid="ignore"):
            rows = [_one_query(scaled[:, :, at], keys, values, visible[at], *how) for at in range(width)]
        return mx.array(np.stack(rows, axis=2).reshape(q.shape)).astype(q.dtype)

    return call
