"""The `reference` kernel set, which checks the others: plain float32, on weights that `gguf` dequantizes on demand.

It runs on the CPU everywhere, so that on a Mac it shares nothing with the GPU that it checks. Matrix
products go through NumPy, whose BLAS is about 50 times faster than MLX's CPU back end on Linux.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import mlx.core as mx
import numpy as np

from metal_decode.errors import InputError
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.layers import AttentionSpec, Rope
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.kv_cache import KVCache
from metal_decode.kernels.matrix import Matrix, concat
from metal_decode.kernels.ops import DeltaNet, Norm


def _matmul(x: np.ndarray, tensor: Tensor) -> np.ndarray:
    with np.errstate(all="ignore"):  # Non-finite values are reported once, at the logits.
        return np.concatenate([x @ band.dequantize().T for band in tensor.row_chunks()], axis=1)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


@dataclass(frozen=True)
class ReferenceMatrix:
    tensor: Tensor

    def __call__(self, x: mx.array) -> mx.array:
        return mx.array(_matmul(np.array(x), self.tensor))

    def embed(self, ids: mx.array) -> mx.array:
        return mx.array(self.tensor.take(np.array(ids)).dequantize())

    def gather_matmul(self, x: mx.array, experts: mx.array) -> mx.array:
        ids, (_, n_rows, n_cols) = np.array(experts), self.tensor.shape
        inputs = np.broadcast_to(np.array(x), (*ids.shape, n_cols))
        products = np.empty((*ids.shape, n_rows), np.float32)
        for expert in np.unique(ids).tolist():
            products[ids == expert] = _matmul(inputs[ids == expert], self.tensor.expert(expert))
        return mx.array(products)


class ReferenceKVCache(KVCache):
    """A KV cache that keeps every position, and applies a sliding window only as a mask."""

    def attend(self, q: mx.array, kv: mx.array | None, batch: Batch, sinks: mx.array | None = None) -> mx.array:
        assert batch.starts, "reference is never compiled"
        spec, start, end = self.spec, batch.starts[0], batch.starts[0] + batch.n_tokens
        if kv is not None:
            self.storage[:, :, start:end] = kv
        first = max(start - (spec.window or end), 0)
        keys, values = self.storage[0, :, None, first:end], self.storage[1, :, None, first:end]
        grouped = q.reshape(spec.kv_heads, -1, batch.n_tokens, spec.head_dim)
        distance = batch.positions[:, None] - mx.arange(first, end)
        visible = (distance >= 0) & (distance < (spec.window or end))
        scores = mx.where(visible, grouped @ keys.swapaxes(-1, -2) * spec.scale, -mx.inf)
        max_scores = scores.max(axis=-1, keepdims=True)
        weights = mx.exp(scores - max_scores)
        totals = weights.sum(axis=-1, keepdims=True)
        if sinks is not None:
            totals += mx.exp(sinks.reshape(spec.kv_heads, -1, 1, 1) - max_scores)
        return (weights / totals @ values).reshape(q.shape)


class ReferenceKernels(Kernels):
    """Overrides every operation that would use `mx.fast`, so that a fault in those kernels shows too."""

    name = "reference"
    keeps_weights_in_memory = False

    def load(self, *tensors: Tensor) -> Matrix:
        return concat([ReferenceMatrix(tensor) for tensor in tensors])

    def with_cache_type(self, name: str) -> Self:
        if name != "f16":
            raise InputError(
                f"the reference kernels are exact, so they have no {name} KV cache; "
                "leave out --cache-type, or choose other --kernels"
            )
        return self

    def swa_cache_size(self, spec: AttentionSpec) -> None:
        return None

    def cache(self, spec: AttentionSpec) -> ReferenceKVCache:
        return ReferenceKVCache(spec, self.cache_type)

    @np.errstate(all="ignore")
    def gated_delta_update(
        self, projected: mx.array, net: DeltaNet, before: Sequence[mx.array]
    ) -> tuple[mx.array, list[mx.array]]:
        spec, count, (matrices, tail) = net.spec, projected.shape[0], map(np.array, before)
        qkv, gate, beta, alpha = np.split(np.array(projected), list(accumulate(spec.proj_dims))[:-1], axis=1)
        inputs, taps = np.concatenate([tail, qkv]), np.array(net.convolution)
        qkv = sum((inputs[tap : tap + count] * taps[:, tap] for tap in range(spec.conv_kernel)), np.zeros_like(qkv))
        heads = (qkv * _sigmoid(qkv)).reshape(count, -1, spec.head_dim)
        unit = heads / np.sqrt(np.square(heads).sum(axis=2, keepdims=True) + net.out_norm.epsilon)
        key_head = np.arange(spec.value_heads) % spec.key_heads
        q, k = unit[:, key_head] * spec.head_dim**-0.5, unit[:, spec.key_heads + key_head]
        v = heads[:, 2 * spec.key_heads :]
        decay = np.exp(np.array(net.ssm_a) * np.logaddexp(0, alpha + np.array(net.dt_bias)))
        output = np.empty_like(v)
        for t in range(count):
            matrices = matrices * decay[t, :, None, None]
            delta = (v[t, :, None] - k[t, :, None] @ matrices) * _sigmoid(beta[t, :, None, None])
            matrices = matrices + k[t, :, :, None] * delta
            output[t] = (q[t, :, None] @ matrices)[:, 0]
        normed = self.rms_norm(mx.array(output), net.out_norm).reshape(count, -1)
        return normed * mx.array(gate * _sigmoid(gate)), [mx.array(matrices), mx.array(inputs[count:])]

    def rms_norm(self, x: mx.array, norm: Norm) -> mx.array:
        return x * mx.rsqrt(mx.square(x).mean(axis=-1, keepdims=True) + norm.epsilon) * norm.weight

    def rope(self, x: mx.array, rope: Rope, batch: Batch) -> mx.array:
        cos, sin = batch.rotation(rope)
        rotary, rest = mx.split(x, [2 * len(rope.frequencies)], axis=-1)
        a, b = mx.split(rotary, 2, axis=-1) if rope.neox else (rotary[..., 0::2], rotary[..., 1::2])
        rotated = mx.stack([a * cos - b * sin, a * sin + b * cos], axis=-2 if rope.neox else -1)
        return mx.concatenate([rotated.reshape(rotary.shape), rest], axis=-1)
