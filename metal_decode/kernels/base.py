"""What a kernel set is, and the default form of each operation.

The defaults use only `Matrix` and `State`, so they run any layer on any set. A set says how it keeps matrices, and
overrides an operation for the layers that it can fuse.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal, Self, TypeAlias

import mlx.core as mx
import numpy as np

from metal_decode.formats import layers
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.layers import AttentionSpec, Rope
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.state import KvCache, State

Norm: TypeAlias = layers.Norm[mx.array]
Attention: TypeAlias = layers.Attention[Matrix, mx.array]
Ffn: TypeAlias = layers.Ffn[Matrix, mx.array]
Layer: TypeAlias = layers.Layer[Matrix, mx.array]

# What goes into the residual stream can pass float16's 65,504. Dividing the input by this and
# multiplying the output by it moves that limit to 4 million, and in float32 changes nothing.
_HEADROOM = 64.0


@cache
def _periods(rope: Rope) -> mx.array:
    return mx.array(1 / np.array(rope.frequencies, np.float32))


def turned(x: mx.array, rope: Rope, offset: int | mx.array) -> mx.array:
    size, periods = x.shape[-1], _periods(rope)
    return mx.fast.rope(x, size, traditional=not rope.halves, base=None, scale=1.0, offset=offset, freqs=periods)


class Kernels(ABC):
    name: str
    detail = ""  # Whatever else a record should say about how this set runs.
    device: Literal["cpu", "gpu"] = "cpu"
    threads = 1  # CPU threads that compute; on a GPU, the one that orchestrates.
    cache_dtype = mx.float32
    compiles = False  # Whether a step costs the host less under `mx.compile`.
    holds_weights = True  # Whether all the matrices must fit in memory at once.
    holds_scores = True  # Whether attention may hold all the scores of a pass at once.
    same_bits = False  # Whether a token's logits are the same whatever else is in its pass, however long that is.
    wide_pays = False  # Whether a few tokens are known to cost much less in one pass than in steps.
    prefill_tokens = 512  # The most that one pass takes.
    # The error allowed against `reference`: of one operation, relative to the size of its result;
    # and of a whole model, as the mean KL divergence of its predictions.
    tolerance = 1e-4
    kl_limit = 1e-3

    @classmethod
    def create(cls, threads: int | None) -> Self:
        """For this machine, or a SetupError."""
        return cls()

    @property
    def stream(self) -> mx.Device:
        return mx.Device(mx.gpu if self.device == "gpu" and mx.metal.is_available() else mx.cpu)

    @abstractmethod
    def load(self, *tensors: Tensor) -> Matrix:
        """One matrix from tensors of one width, with their rows end to end."""

    def state(self, spec: AttentionSpec) -> State:
        return KvCache(spec, self.cache_dtype)

    def loaded_bytes(self, *tensors: Tensor) -> int:
        """The size of what `load` makes of these tensors."""
        return sum(tensor.data.size for tensor in tensors)

    def scratch_bytes(self, count: int, *tensors: Tensor) -> int:
        """What multiplying `count` tokens by these takes, beyond the products."""
        return 0

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        """Those that `load` rounds to 8 bits, for want of a kernel for their type."""
        return []

    def unfused(self, layer: Layer) -> list[str]:
        """The operations of this layer that take the default, though the set fuses them elsewhere."""
        return []

    def adds_within(self, matrix: Matrix) -> bool:
        """Whether a step's `project_add` on this matrix is one kernel."""
        return False

    def busy_ns(self) -> int | None:
        """The time spent inside kernels so far, where the set can tell."""
        return None

    def clocked(self, run: Callable[[], object]) -> list[tuple[int, int]] | None:
        """When each kernel of `run` started and ended, by `perf_counter_ns`. Without such clocks, nothing is run.

        A layer has five: Q, K and V; attention; its output; the GLU; and the product after it.
        """
        return None

    # The four operations of the forward pass. `x` is (count, width).

    def project(self, x: mx.array, matrix: Matrix, norm: Norm) -> mx.array:
        return matrix(self.norm(x, norm)).astype(mx.float32)

    def project_add(self, x: mx.array, matrix: Matrix, residual: mx.array) -> mx.array:
        return residual + matrix(x / _HEADROOM).astype(mx.float32) * _HEADROOM

    def glu(self, x: mx.array, ffn: Ffn) -> mx.array:
        both = ffn.gate_up(self.norm(x, ffn.norm))
        half = both.shape[1] // 2
        gate, up = both[:, :half].astype(mx.float32), both[:, half:].astype(mx.float32)
        return gate * mx.sigmoid(gate) * up

    def mix(self, x: mx.array, mixer: Attention, states: Sequence[State], at: Batch) -> mx.array:
        """(count, heads * head_size). There is a state for each span, which now holds its tokens too."""
        q, kv = self.qkv(x, mixer, at)
        found = [
            state.attend(q[:, :, rows], kv[:, :, rows], span)
            for state, (rows, span) in zip(states, at.each_span(), strict=True)
        ]
        return mx.concatenate(found, axis=2).transpose(0, 2, 1, 3).reshape(at.count, -1)

    # Their parts.

    def qkv(self, x: mx.array, mixer: Attention, at: Batch) -> tuple[mx.array, mx.array]:
        """Queries, and keys with values, as `State.attend` takes them."""
        spec = mixer.spec
        qkv = mixer.qkv(self.norm(x, mixer.norm))
        if mixer.bias is not None:
            qkv = qkv + mixer.bias
        qkv = qkv.reshape(1, at.count, -1, spec.head_size).transpose(0, 2, 1, 3)
        qk, v = qkv[:, : spec.heads + spec.kv_heads], qkv[:, spec.heads + spec.kv_heads :]
        if mixer.head_norms:
            q_norm, k_norm = mixer.head_norms
            qk = mx.concatenate(
                [self.norm(qk[:, : spec.heads], q_norm), self.norm(qk[:, spec.heads :], k_norm)], axis=1
            )
        turned = [self.rope(qk[:, :, rows], spec.rope, span) for rows, span in at.each_span()]
        qk = mx.concatenate(turned, axis=2).astype(self.cache_dtype)
        return qk[:, : spec.heads], mx.concatenate([qk[:, spec.heads :], v.astype(self.cache_dtype)])

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        return mx.fast.rms_norm(x, norm.weight, norm.epsilon)

    def rope(self, x: mx.array, rope: Rope, at: Batch) -> mx.array:
        """Turn each pair within each head of one span, (1, heads, count, head_size), by its position's angle."""
        return turned(x, rope, at.starts[0] if at.starts else at.positions[:1])
