"""The KV cache of one layer for one sequence, and attention over it."""

import copy
from functools import partial
from typing import Self

import mlx.core as mx

from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels import apple
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.cache_type import CacheType
from metal_decode.kernels.state import SMALL_BATCH

_KV_PADDING = 256
# For a short pass, MLX's Metal attention puts a simdgroup for each query that shares a KV head in one threadgroup.
# An M1 or M2 may refuse more than 26 simdgroups. Past 32, MLX uses unfused operations, which round differently.
# So a wider pass is split over several calls.
_MAX_SIMDGROUPS = 24


def padded_kv_len(length: int) -> int:
    """Return how many keys MLX's attention reads, under a mask, in a compiled pass that ends at this length.

    A compiled pass cannot slice the cache by its position, so it is traced for a padded length, like llama.cpp's n_kv.
    MLX chooses its order of summation by the number of keys, so that number must not depend on the cache's capacity.
    """
    return length + -length % _KV_PADDING


class KVCache:
    """Keys, then values, in the layout of `cache_type`. At `ring_size` it stops growing and is a ring buffer."""

    def __init__(self, spec: AttentionSpec, cache_type: CacheType, ring_size: int | None = None) -> None:
        self.spec, self.ring_size, self.needs_snapshots = spec, ring_size, ring_size is not None
        self.type, self.storage = cache_type, cache_type.zeros(spec, 0)
        self._overwritten = 0  # How many of the earliest positions the ring buffer has overwritten.

    @property
    def arrays(self) -> list[mx.array]:
        return [self.storage]

    @arrays.setter
    def arrays(self, arrays: list[mx.array]) -> None:
        (self.storage,) = arrays

    def reserve(self, positions: int) -> None:
        if (n_new := min(positions, self.ring_size or positions) - self.storage.shape[2]) > 0:
            self.storage = mx.concatenate([self.storage, self.type.zeros(self.spec, n_new)], axis=2)
            # Grow one layer at a time and free its old buffer, so that memory never holds two whole KV caches.
            mx.eval(self.storage)
            mx.clear_cache()

    def begin(self, start: int, end: int, max_rollback: int) -> None:
        overwritten = max(self._overwritten, end - (self.ring_size or end))
        if overwritten > self._first_visible(start):
            raise ValueError("the pass would overwrite positions that it needs")
        self._overwritten = overwritten

    def _first_visible(self, position: int) -> int:
        return max(position + 1 - self.spec.window, 0) if self.spec.window else 0

    def can_rewind_to(self, length: int) -> bool:
        return length == 0 or self._overwritten <= self._first_visible(length)

    def rewind(self, length: int) -> None:
        if length == 0:  # Otherwise there is nothing to do: no token sees the positions after its own.
            self._overwritten = 0

    def fork(self, capacity: int | None = None) -> Self:
        forked = copy.copy(self)
        forked.storage = copy.copy(self.storage)  # MLX writes in place only to a buffer that nothing else holds.
        if capacity is not None and capacity < self.storage.shape[2]:
            forked.storage = mx.take(self.storage, mx.arange(capacity), axis=2)  # A slice would keep the buffer alive.
            mx.eval(forked.storage)
        return forked

    def attend(self, q: mx.array, kv: mx.array | None, batch: Batch, sinks: mx.array | None = None) -> mx.array:
        """Append one sequence's new keys and values, and return attention's output, in the shape of `q`.

        `q` is (1, heads, n_tokens, head_dim), and `kv` is (2, kv_heads, n_tokens, head_dim): keys, then values.
        """
        if kv is not None:
            self._write(self.type.encode(kv), batch)
        return self.type.rotate(self._attention(self.type.rotate(q), batch, sinks))

    def _write(self, rows: mx.array, batch: Batch) -> None:
        """Both branches update the cache in place, in one dispatch, if nothing else holds the array."""
        capacity = self.storage.shape[2]
        if batch.starts and (end := batch.starts[0] + batch.n_tokens) <= capacity:
            self.storage[:, :, batch.starts[0] : end] = rows
        else:
            indexes = batch.ring_indexes(capacity) if self.ring_size else batch.positions
            self.storage = mx.put_along_axis(self.storage, indexes.reshape(1, 1, -1, 1), rows, axis=2)

    def _attention(self, q: mx.array, batch: Batch, sinks: mx.array | None) -> mx.array:
        capacity, window = self.storage.shape[2], self.spec.window
        end = batch.starts[0] + batch.n_tokens if batch.starts else None
        n_keys = min(end or (batch.kv_lens or (capacity,))[0], capacity)
        # Slices are views. An integer index would be a gather, which copies.
        keys, values = (self.type.decode(self.storage[i : i + 1, :, :n_keys], q.dtype) for i in range(2))
        sinks = None if sinks is None else sinks.astype(q.dtype)
        attend = partial(mx.fast.scaled_dot_product_attention, scale=self.spec.scale, sinks=sinks)
        n_queries = max(_MAX_SIMDGROUPS * self.spec.kv_heads // self.spec.heads, 1)
        if n_queries < batch.n_tokens <= SMALL_BATCH and apple.has_gpu():
            rows = [slice(first, first + n_queries) for first in range(0, batch.n_tokens, n_queries)]
            mask = batch.mask(n_keys, window)
            return mx.concatenate([attend(q[:, :, part], keys, values, mask=mask[part]) for part in rows], axis=2)
        if n_keys == end and n_keys <= (window or n_keys):
            return attend(q, keys, values, mask="causal" if batch.n_tokens > 1 else None)
        return attend(q, keys, values, mask=batch.mask(n_keys, window))
