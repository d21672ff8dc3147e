"""What a layer remembers of one sequence. Only a state knows its own layout."""

import copy
from typing import Protocol, Self

import mlx.core as mx

from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels.batch import Batch


class State(Protocol):
    storage: mx.array  # Opaque to others. A compiled pass takes it in, and gives the next one back.

    def reserve(self, positions: int) -> None: ...

    def rewind(self, length: int) -> int:
        """Forget the later positions. Return the length that it could keep, which may be less."""

    def fork(self) -> Self:
        """A copy that no later write to either can reach."""

    def attend(self, q: mx.array, kv: mx.array, at: Batch) -> mx.array:
        """Remember one span's keys and values, and return what its queries find, in the shape of `q`.

        `q` is (1, heads, count, head_size), and `kv` is (2, kv_heads, count, head_size): keys, then values.
        """


class KvCache:
    """Keys, then values: (2, kv_heads, capacity, head_size)."""

    def __init__(self, spec: AttentionSpec, dtype: mx.Dtype) -> None:
        self.spec = spec
        self.storage = mx.zeros((2, spec.kv_heads, 0, spec.head_size), dtype)

    def reserve(self, positions: int) -> None:
        if (more := positions - self.storage.shape[2]) > 0:
            room = mx.zeros((*self.storage.shape[:2], more, *self.storage.shape[3:]), self.storage.dtype)
            self.storage = mx.concatenate([self.storage, room], axis=2)
            # A layer at a time, and without MLX keeping the old buffer: memory never holds two caches.
            mx.eval(self.storage)
            mx.clear_cache()

    def rewind(self, length: int) -> int:
        return length  # No token sees the positions after its own.

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.storage = copy.copy(self.storage)  # MLX writes in place only to a buffer that nothing else holds.
        return twin

    def attend(self, q: mx.array, kv: mx.array, at: Batch) -> mx.array:
        mask: mx.array | str | None
        if at.starts:
            end, mask = at.starts[0] + at.count, "causal" if at.count > 1 else None
            self.storage[:, :, at.starts[0] : end] = kv
        else:  # A compiled pass cannot slice by its position, so it masks the whole cache.
            end = self.storage.shape[2]
            mask = at.mask(end)
            self.storage = mx.slice_update(self.storage, kv, at.positions[:1], axes=(2,))
        # Slices are views. An integer index would be a gather, which copies.
        keys, values = self.storage[:1, :, :end], self.storage[1:, :, :end]
        return mx.fast.scaled_dot_product_attention(q, keys, values, scale=self.spec.scale, mask=mask)
