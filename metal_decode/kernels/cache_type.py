"""The formats of a KV cache: what a position takes, and how keys and values are written to it and read from it."""

from dataclasses import dataclass

import mlx.core as mx

from metal_decode.errors import InputError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.layers import AttentionSpec

GROUP = 32


@dataclass(frozen=True)
class CacheType:
    """A cache of floats. Its storage is (2, kv_heads, positions, row), with a row for each head's key or value."""

    name: str  # llama.cpp's name for the type.
    dtype: mx.Dtype
    bytes_per_value: float
    is_quantized = False

    def require_fit(self, checkpoint: Checkpoint) -> None:
        """Raise an InputError if this model cannot have such a cache."""

    def zeros(self, spec: AttentionSpec, positions: int) -> mx.array:
        row = int(spec.head_dim * self.bytes_per_value) // self.dtype.size
        return mx.zeros((2, spec.kv_heads, positions, row), self.dtype)

    def rotate(self, heads: mx.array) -> mx.array:
        """Rotate heads into the basis of the stored keys and values. Rotating twice restores them."""
        return heads

    def encode(self, heads: mx.array) -> mx.array:
        """Turn keys or values, (..., head_dim), into rows of the storage."""
        return heads.astype(self.dtype)

    def decode(self, rows: mx.array, dtype: mx.Dtype) -> mx.array:
        """Turn rows of the storage into rotated heads, for attention with queries of this dtype."""
        return rows


class _Q8_0(CacheType):
    """A row has an int8 for each value, and then a float16 for each group of 32: the group's largest magnitude.

    Each position is rounded alone, so its bits do not depend on the pass that wrote it. First, a Hadamard rotation of
    each group spreads its outliers. Queries get the same rotation, which leaves the scores unchanged.
    llama.cpp stores the magnitude / 127, which for small values is a subnormal float16 with few bits.
    """

    is_quantized = True

    def require_fit(self, checkpoint: Checkpoint) -> None:
        for spec in (layer.attention.spec for layer in checkpoint.tensor_map.layers):
            if isinstance(spec, AttentionSpec) and spec.head_dim % GROUP:
                raise InputError(
                    f"a q8_0 KV cache needs a head size that is a multiple of {GROUP}, and {checkpoint.name} has "
                    f"{spec.head_dim}; use --cache-type f16"
                )

    def rotate(self, heads: mx.array) -> mx.array:
        return _rotated_groups(heads).reshape(heads.shape).astype(heads.dtype)

    def encode(self, heads: mx.array) -> mx.array:
        groups = _rotated_groups(heads)
        largest = mx.abs(groups).max(axis=-1, keepdims=True).astype(mx.float16)
        integers = mx.clip(mx.round(groups * (127 / mx.maximum(largest.astype(mx.float32), 1e-30))), -127, 127)
        return mx.concatenate([integers.astype(mx.int8).reshape(heads.shape), largest.squeeze(-1).view(mx.int8)], -1)

    def decode(self, rows: mx.array, dtype: mx.Dtype) -> mx.array:
        head_dim = int(rows.shape[-1] / self.bytes_per_value)
        integers, largest = rows[..., :head_dim], rows[..., head_dim:].view(mx.float16)
        groups = mx.unflatten(integers, -1, (-1, GROUP)).astype(mx.float32)
        return (groups * (largest.astype(mx.float32) / 127)[..., None]).astype(dtype).reshape(integers.shape)


def _rotated_groups(heads: mx.array) -> mx.array:
    return mx.hadamard_transform(mx.unflatten(heads, -1, (-1, GROUP)).astype(mx.float32))


F32, F16 = CacheType("f32", mx.float32, 4), CacheType("f16", mx.float16, 2)
Q8_0 = _Q8_0("q8_0", mx.int8, (GROUP + 2) / GROUP)


def of_floats(dtype: mx.Dtype) -> CacheType:
    return F16 if dtype == mx.float16 else F32
