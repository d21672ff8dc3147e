"""Checks attention on a model's real head sizes, deep in a KV cache, which a tiny model's decode steps never reach."""

import mlx.core as mx
import numpy as np

from metal_decode.engine.selftest.ops import measure
from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.kernels.state import SMALL_BATCH
from metal_decode.utils.diagnostics import Check

# At this depth, or this far past the end of a ring buffer, each split of attention.metal takes full and partial tiles.
_DEPTH = 1100
# Both sides get the same inputs, which the cache can hold. So only roundings to float16 differ, of at most 4.9e-4
# each: the output's, and with MLX's attention on a q8_0 cache also those of the rotated queries, keys and values.
_TOLERANCE = 2e-3


def check_attention(kernels: Kernels, spec: AttentionSpec, has_sinks: bool) -> Check:
    """Run a wide pass and a decode step on a KV cache of random values."""
    state, exact, random = kernels.cache(spec), ReferenceKernels().cache(spec), np.random.default_rng(0)
    depth, n_tokens = _DEPTH + (state.ring_size or 0), SMALL_BATCH + 1
    kv = random.standard_normal((2, spec.kv_heads, depth + n_tokens, spec.head_dim), np.float32)
    with mx.stream(mx.Device(mx.cpu)):
        kv = np.array(state.type.rotate(state.type.decode(state.type.encode(mx.array(kv)), mx.float32)), np.float16)
    # The scores have a standard deviation of 2, so that a few positions dominate and a wrong one shows.
    q = random.normal(0, 2 / (spec.scale * spec.head_dim**0.5), (1, spec.heads, n_tokens, spec.head_dim))
    q = q.astype(np.float16)
    sinks = mx.array(random.normal(8, 1, spec.heads).astype(np.float32)) if has_sinks else None

    with mx.stream(mx.Device(mx.cpu)):
        exact.storage = mx.array(kv.astype(np.float32))
        expected = np.array(exact.attend(mx.array(q, mx.float32), None, Batch.of_positions(depth, n_tokens), sinks))

    capacity = state.ring_size or depth + n_tokens
    kept, storage = np.arange(max(depth - capacity, 0), depth), np.zeros_like(kv[:, :, :capacity])
    storage[:, :, kept % capacity] = kv[:, :, kept]
    got = []
    with mx.stream(kernels.stream):
        state.storage = state.type.encode(mx.array(storage))
        for first, end in ((0, SMALL_BATCH), (SMALL_BATCH, n_tokens)):
            batch, new = Batch.of_positions(depth + first, end - first), kv[:, :, depth + first : depth + end]
            got.append(np.array(state.attend(mx.array(q[:, :, first:end]), mx.array(new), batch, sinks), np.float32))
    name = f"attention of {spec.heads} heads of {spec.head_dim} at depth {depth} of the {state.type.name} KV cache"
    return measure(name, np.concatenate(got, axis=2), expected, _TOLERANCE)
