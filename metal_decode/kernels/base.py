"""What a kernel set is, and the default form of each operation.

The defaults use only `Matrix` and `State`, so they run any layer on any set. A set says how it keeps matrices, and
overrides an operation for the layers that it can fuse.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple, Self, TypeAlias, cast

import mlx.core as mx
import numpy as np

from metal_decode.formats import layers
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.layers import Activation, AttentionSpec, Rope
from metal_decode.kernels import delta
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.state import KvCache, Recurrent, State

Norm: TypeAlias = layers.Norm[mx.array]
Attention: TypeAlias = layers.Attention[Matrix, mx.array]
DeltaNet: TypeAlias = layers.DeltaNet[Matrix, mx.array]
End: TypeAlias = layers.End[Matrix, mx.array]
Router: TypeAlias = layers.Router[Matrix, mx.array]
Ffn: TypeAlias = layers.Ffn[Matrix, mx.array]
Layer: TypeAlias = layers.Layer[Matrix, mx.array]

# What goes into the residual stream can pass float16's 65,504. Dividing the input by this and
# multiplying the output by it moves that limit to 4 million, and in float32 changes nothing.
_HEADROOM = 64.0


class Route(NamedTuple):
    experts: mx.array  # (count, used) uint32
    weights: mx.array  # (count, used)


class Heads(NamedTuple):
    """As `KvCache.attend` takes them."""

    q: mx.array
    kv: mx.array | None
    gate: mx.array | None = None  # (count, out_width)


@cache
def _periods(rope: Rope) -> mx.array:
    return mx.array(1 / np.maximum(np.array(rope.frequencies, np.float32), np.float32(1e-30)))


def turned(x: mx.array, rope: Rope, offset: int | mx.array) -> mx.array:
    size, periods = 2 * len(rope.frequencies), _periods(rope)
    x = mx.fast.rope(x, size, traditional=not rope.halves, base=None, scale=1.0, offset=offset, freqs=periods)
    return x if rope.gain == 1 else x * mx.array([rope.gain] * size + [1.0] * (x.shape[-1] - size))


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

    def state(self, mixer: Attention | DeltaNet) -> State:
        if isinstance(mixer, layers.DeltaNet):
            return Recurrent(mixer.spec, partial(self.recur, mixer))
        return self.cache(mixer.spec)

    def cache(self, spec: AttentionSpec) -> KvCache:
        return KvCache(spec, self.cache_dtype, self.ring(spec))

    def ring(self, spec: AttentionSpec) -> int | None:
        """The most positions that a cache keeps: its window, and room for a pass."""
        return spec.window and spec.window + self.prefill_tokens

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

    def clocked(self, run: Callable[[], object], matrices: Sequence[Matrix | None]) -> list[tuple[int, int]] | None:
        """When each kernel of `run` started and ended, by `perf_counter_ns`. Without such clocks, nothing is run.

        Each is asked for by the matrix that it reads. Those that read none are attention, the delta net and the cap.
        """
        return None

    # The operations of the forward pass. `x` is (count, width).

    def mix_add(
        self, x: mx.array, mixer: Attention | DeltaNet, end: End, states: Sequence[State], at: Batch
    ) -> mx.array:
        return self.join(self.mix(x, mixer, states, at), end, x)

    def join(self, x: mx.array, end: End, residual: mx.array, route: Route | None = None) -> mx.array:
        """With a route, `x` is (count, used, width)."""
        if route:
            each = end.matrix.chosen(x / _HEADROOM, route.experts).astype(mx.float32) * _HEADROOM
            each = each if end.bias is None else each + end.bias[route.experts]
            branch = (each * route.weights[:, :, None]).sum(axis=1)
        elif end.bias is None and end.norm is None:
            return self.project_add(x, end.matrix, residual)
        else:
            branch = self.multiply(x, end.matrix)
            branch = branch if end.bias is None else branch + end.bias
        return residual + (self.norm(branch, end.norm) if end.norm else branch)

    def feed(self, x: mx.array, ffn: Ffn, residual: mx.array) -> mx.array:
        route = self.route(x, ffn.router) if ffn.router else None
        hidden = self.glu(x, ffn, route)
        if ffn.share is not None:
            hidden = hidden * mx.sigmoid(self.project(x, ffn.share, ffn.norm))
        return self.join(hidden, ffn.down, residual, route)

    def project(self, x: mx.array, matrix: Matrix, norm: Norm) -> mx.array:
        return matrix(self.norm(x, norm)).astype(mx.float32)

    def multiply(self, x: mx.array, matrix: Matrix) -> mx.array:
        return matrix(x / _HEADROOM).astype(mx.float32) * _HEADROOM

    def cap(self, logits: mx.array, limit: float) -> mx.array:
        return mx.tanh(logits / limit) * limit

    # Their parts.

    def mix(self, x: mx.array, mixer: Attention | DeltaNet, states: Sequence[State], at: Batch) -> mx.array:
        """(count, out_width). There is a state for each span, which now holds its tokens too."""
        spans = zip(states, at.each_span(), strict=True)
        if isinstance(mixer, layers.DeltaNet):
            both = self.project(x, mixer.qkv, mixer.norm)
            if len(states) == 1:
                return cast(Recurrent, states[0]).run(both)
            return mx.concatenate([cast(Recurrent, state).run(both[rows]) for state, (rows, _) in spans])
        q, kv, gate = self.qkv(x, mixer, at)
        if mixer.spec.temperature:
            q = (q * at.temperatures(*mixer.spec.temperature)).astype(q.dtype)
        found = [
            cast(KvCache, state).attend(q[:, :, rows], None if kv is None else kv[:, :, rows], span, mixer.sinks)
            for state, (rows, span) in spans
        ]
        heads = mx.concatenate(found, axis=2).transpose(0, 2, 1, 3).reshape(at.count, -1)
        return heads if gate is None else heads * mx.sigmoid(gate.astype(mx.float32))

    def project_add(self, x: mx.array, matrix: Matrix, residual: mx.array) -> mx.array:
        return residual + self.multiply(x, matrix)

    def route(self, x: mx.array, router: Router) -> Route:
        scores = self.project(x, router.matrix, router.norm)
        scores = scores if router.gain == 1 else scores * router.gain
        scores = scores if router.bias is None else scores + router.bias
        experts = mx.argsort(-scores, axis=1)[:, : router.used]
        weights = mx.softmax(mx.take_along_axis(scores, experts, axis=1), axis=1)
        return Route(experts, weights if router.scales is None else weights * router.scales[experts])

    def glu(self, x: mx.array, ffn: Ffn, route: Route | None = None) -> mx.array:
        """(count, hidden), or with a route (count, used, hidden)."""
        x = self.norm(x, ffn.norm)
        both = ffn.gate_up.chosen(x[:, None], route.experts) if route else ffn.gate_up(x)
        if ffn.bias is not None:
            both = both + (ffn.bias[route.experts] if route else ffn.bias)
        half = both.shape[-1] // 2
        return self.activate(both[..., :half].astype(mx.float32), both[..., half:].astype(mx.float32), ffn.activation)

    def activate(self, gate: mx.array, up: mx.array, activation: Activation) -> mx.array:
        if activation == "clipped":
            gate = mx.minimum(gate, 7.0)
            return gate * mx.sigmoid(1.702 * gate) * (mx.clip(up, -7.0, 7.0) + 1)
        # For GELU, 1 + tanh(z) is 2 sigmoid(2 z).
        return gate * mx.sigmoid(gate * (1.5957691 + 0.07135482 * gate * gate) if activation == "gelu" else gate) * up

    def recur(self, net: DeltaNet, rows: mx.array, before: Sequence[mx.array]) -> tuple[mx.array, list[mx.array]]:
        """See `state.Recur`. How its arrays are laid out is the set's own choice."""
        return delta.recur(net, rows, before)

    def qkv(self, x: mx.array, mixer: Attention, at: Batch) -> Heads:
        spec, rows = mixer.spec, mixer.qkv(self.norm(x, mixer.norm))
        rows = rows if mixer.bias is None else rows + mixer.bias
        gate = rows[:, -spec.out_width :] if spec.gated else None
        rows = rows.reshape(1, at.count, -1, spec.head_size).transpose(0, 2, 1, 3)
        heads, kv_heads = spec.heads, spec.kv_heads * (spec.projects != "q")
        qk, values_at = rows[:, : heads + kv_heads], heads + kv_heads * (spec.projects == "qkv")
        if mixer.q_norm:
            keys = [self.norm(qk[:, heads:], mixer.k_norm)] if mixer.k_norm else []
            qk = mx.concatenate([self.norm(qk[:, :heads], mixer.q_norm), *keys], axis=1)
        turned = [self.rope(qk[:, :, each], spec.rope, span) for each, span in at.each_span()]
        qk = mx.concatenate(turned, axis=2).astype(self.cache_dtype)
        if not kv_heads:
            return Heads(qk, None, gate)
        v = rows[:, values_at : values_at + kv_heads]
        if spec.value_epsilon:
            v = self.norm(v, layers.Norm(mx.ones(spec.head_size), spec.value_epsilon))
        return Heads(qk[:, :heads], mx.concatenate([qk[:, heads:], v.astype(self.cache_dtype)]), gate)

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        return mx.fast.rms_norm(x, norm.weight, norm.epsilon)

    def rope(self, x: mx.array, rope: Rope, at: Batch) -> mx.array:
        """Turn each pair within each head of one span, (1, heads, count, head_size), by its position's angle."""
        return turned(x, rope, at.starts[0] if at.starts else at.positions[:1])
