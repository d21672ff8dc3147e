"""What a kernel set is: the operations of a layer, here in plain MLX and float32.

A set says how it loads and multiplies matrices, overrides what it can do faster, and inherits the rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from metal_decode.formats.checkpoint import Config, Tensor

# Matrices that read the same input, in whatever form the set that loaded them likes.
Matrices = Any
# (tokens, first position, each layer's cache) -> (logits, each layer's cache)
Forward = Callable[[mx.array, Any, list[mx.array]], tuple[mx.array, list[mx.array]]]


@dataclass(frozen=True)
class AttentionWeights:
    norm: mx.array
    qkv: Matrices
    bias: mx.array | None = None  # For Q, K and V, end to end.
    q_norm: mx.array | None = None
    k_norm: mx.array | None = None


@dataclass(frozen=True)
class Positions:
    """Where the tokens of one pass sit, with what every layer would otherwise derive from that."""

    start: Any  # An int; in a compiled step, an array of shape (1,).
    count: int
    mask: mx.array | None = None  # In a compiled step: the cache's filled positions.
    rotation: mx.array | None = None  # Cosines, then sines: (2, count, head_size / 2).


class Kernels(ABC):
    name: str
    device = "cpu"  # Or "gpu".
    threads = 1  # CPU threads that compute; on a GPU, the one that orchestrates.
    cache_dtype = mx.float32
    holds_weights = True  # Whether all the matrices must fit in memory at once.
    holds_scores = True  # Whether attention may hold all the scores of a pass at once.
    reads_file = False  # Whether they go on reading the model's file after it is loaded.
    prefill_tokens = 512  # The most that one pass takes.
    # The error allowed against `reference`: of one operation, relative to the size of its result;
    # and of a whole model, as the mean KL divergence of its predictions.
    tolerance = 1e-4
    kl_limit = 1e-3

    def __init__(self, config: Config) -> None:
        self.config = config
        self.frequencies = mx.array(config.rope_frequencies)

    @property
    def detail(self) -> str:
        """Whatever else a record should say about how this set runs."""
        return ""

    @property
    def stream(self) -> mx.Device:
        return mx.Device(mx.gpu if self.device == "gpu" and mx.metal.is_available() else mx.cpu)

    @abstractmethod
    def load(self, *tensors: Tensor) -> Matrices:
        """Prepare matrices of one width, whose outputs will lie side by side."""

    @abstractmethod
    def embed(self, tokens: mx.array, table: Matrices) -> mx.array:
        """(count,) uint32 -> (count, width)"""

    def multiply(self, x: mx.array, matrices: Matrices) -> mx.array:
        """(count, width) -> (count, rows). A set that overrides every operation below needs none."""
        raise NotImplementedError

    def loaded_bytes(self, *tensors: Tensor) -> int:
        """The size of what `load` makes of these tensors."""
        return sum(tensor.data.size for tensor in tensors)

    def scratch_bytes(self, count: int, *tensors: Tensor) -> int:
        """What multiplying `count` tokens by these takes, beyond the products."""
        return 0

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        """Those that `load` rounds to 8 bits, for want of a kernel for their type."""
        return []

    def busy_ns(self) -> int | None:
        """The time spent inside kernels so far, where the set can tell."""
        return None

    def compile(self, forward: Forward) -> Forward:
        """The form of a one-token pass that costs the host least, for one capacity of the cache."""
        return forward

    def positions(self, start: Any, count: int, capacity: int) -> Positions:
        return Positions(start, count, rotation=self.rotation(start, count))

    def project(self, x: mx.array, norm: mx.array, matrices: Matrices) -> mx.array:
        return self.multiply(self.rms_norm(x, norm), matrices).astype(mx.float32)

    def project_add(self, x: mx.array, matrices: Matrices, residual: mx.array) -> mx.array:
        return residual + self.multiply(x, matrices)

    def swiglu(self, x: mx.array, norm: mx.array, gate_up: Matrices) -> mx.array:
        both, half = self.multiply(self.rms_norm(x, norm), gate_up), self.config.ffn_width
        gate, up = both[:, :half].astype(mx.float32), both[:, half:].astype(mx.float32)
        return gate * mx.sigmoid(gate) * up

    def attention(
        self, x: mx.array, weights: AttentionWeights, cache: mx.array, at: Positions
    ) -> tuple[mx.array, mx.array]:
        """Return the heads, (count, heads * head_size), and the cache that now holds these tokens.

        A cache is (2, kv_heads, capacity, head_size): keys, then values. The one passed in is used up.
        """
        q, kv = self.qkv(x, weights, at)
        heads, cache = self.attend(q, kv, cache, at)
        return heads.transpose(0, 2, 1, 3).reshape(at.count, -1), cache

    def qkv(self, x: mx.array, weights: AttentionWeights, at: Positions) -> tuple[mx.array, mx.array]:
        """Queries, (1, heads, count, head_size), and keys with values, (2, kv_heads, count, head_size)."""
        heads, kv_heads = self.config.heads, self.config.kv_heads
        qkv = self.multiply(self.rms_norm(x, weights.norm), weights.qkv)
        if weights.bias is not None:
            qkv = qkv + weights.bias
        qkv = qkv.reshape(1, at.count, -1, self.config.head_size).transpose(0, 2, 1, 3)
        qk, v = qkv[:, : heads + kv_heads], qkv[:, heads + kv_heads :]
        if weights.q_norm is not None and weights.k_norm is not None:
            q, k = self.rms_norm(qk[:, :heads], weights.q_norm), self.rms_norm(qk[:, heads:], weights.k_norm)
            qk = mx.concatenate([q, k], axis=1)
        qk = self.rope(qk, at).astype(self.cache_dtype)
        return qk[:, :heads], mx.concatenate([qk[:, heads:], v.astype(self.cache_dtype)])

    def attend(self, q: mx.array, kv: mx.array, cache: mx.array, at: Positions) -> tuple[mx.array, mx.array]:
        end = at.start + at.count
        cache[:, :, at.start : end] = kv
        keys, values = cache[0, :, None, :end], cache[1, :, None, :end]
        # Consecutive query heads share a KV head.
        grouped = q.reshape(self.config.kv_heads, -1, at.count, self.config.head_size)
        scores = grouped @ keys.swapaxes(-1, -2) * self.config.head_size**-0.5
        scores = mx.where(mx.arange(end) <= mx.arange(at.start, end)[:, None], scores, -mx.inf)
        weights = mx.exp(scores - scores.max(axis=-1, keepdims=True))
        return (weights / weights.sum(axis=-1, keepdims=True) @ values).reshape(q.shape), cache

    def rms_norm(self, x: mx.array, weight: mx.array) -> mx.array:
        return x * mx.rsqrt(mx.square(x).mean(axis=-1, keepdims=True) + self.config.norm_epsilon) * weight

    def rotation(self, start: Any, count: int) -> mx.array:
        angles = (start + mx.arange(count))[:, None].astype(mx.float32) * self.frequencies
        return mx.stack([mx.cos(angles), mx.sin(angles)])

    def rope(self, x: mx.array, at: Positions) -> mx.array:
        """Turn each pair within each head of (1, heads, count, head_size) by its position's angle."""
        assert at.rotation is not None
        cos, sin = at.rotation
        halves = self.config.rope_halves
        a, b = mx.split(x, 2, axis=-1) if halves else (x[..., 0::2], x[..., 1::2])
        return mx.stack([a * cos - b * sin, a * sin + b * cos], axis=-2 if halves else -1).reshape(x.shape)
