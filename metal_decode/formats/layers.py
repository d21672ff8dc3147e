"""The parts of a transformer. Geometry travels with each layer.

One structure serves twice. As a plan, its matrices (M) and vectors (V) name the file's tensors. As weights, they are
what a kernel set made of those. They have slots, because a step finds them all outside the CPU's caches.
"""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

M = TypeVar("M", covariant=True)
V = TypeVar("V", covariant=True)

# Of a gate g and an up u: silu(g) u; gelu(g) u, by tanh; and gpt-oss's g sigmoid(1.702 g) (u + 1), both clipped at 7.
Activation = Literal["silu", "gelu", "clipped"]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # Radians for each position, for each pair. The rest of a head does not turn.
    halves: bool  # Element i pairs with i + the number of pairs, and not with its neighbour.
    gain: float = 1.0  # Of the part that turns.


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int  # Consecutive query heads share one.
    head_size: int
    scale: float  # Of the scores.
    rope: Rope
    window: int | None = None  # A token sees so many positions, its own included.
    projects: Literal["qkv", "qk", "q"] = "qkv"  # Without V, values start as the raw keys. Without K, it writes none.
    gated: bool = False  # A last projection, through a sigmoid, multiplies the result.
    value_epsilon: float | None = None  # Of a norm of each value, which has no weights.
    temperature: tuple[float, int] | None = None  # (t, n): queries grow by t ln(1 + position // n).

    @property
    def out_width(self) -> int:
        return self.heads * self.head_size

    @property
    def heights(self) -> tuple[int, ...]:
        """Of its projections."""
        kv = [self.kv_heads * self.head_size] * (len(self.projects) - 1)
        return self.out_width, *kv, *[self.out_width] * self.gated

    @property
    def is_llamas(self) -> bool:
        """Whether RoPE over the whole head is all that happens to Q, K and V."""
        whole = 2 * len(self.rope.frequencies) == self.head_size
        return whole and self.projects == "qkv" and not (self.gated or self.value_epsilon)


@dataclass(frozen=True)
class DeltaSpec:
    key_heads: int
    value_heads: int  # Head h takes the queries and keys of h mod key_heads.
    head_size: int
    taps: int  # Of the convolution.

    @property
    def out_width(self) -> int:
        return self.value_heads * self.head_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.head_size + self.out_width

    @property
    def heights(self) -> tuple[int, ...]:
        """Of its projections: Q, K and V; the gate; beta; alpha."""
        return self.channels, self.out_width, self.value_heads, self.value_heads


Spec = AttentionSpec | DeltaSpec


@dataclass(frozen=True, slots=True)
class Norm(Generic[V]):
    weight: V
    epsilon: float


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Attention(Generic[M, V]):
    spec: AttentionSpec
    norm: Norm[V]
    qkv: M
    bias: V | None = None  # For Q, K and V, end to end.
    q_norm: Norm[V] | None = None  # Of each head, before RoPE.
    k_norm: Norm[V] | None = None
    sinks: V | None = None  # For each head, one more score in the softmax, with no value.


@dataclass(frozen=True, slots=True, weakref_slot=True)
class DeltaNet(Generic[M, V]):
    """Gated linear attention. A head remembers a matrix S, and for each token:

        S *= exp(rates softplus(alpha + rate_bias))
        S += sigmoid(beta) k (v - k S)
        out = norm(q S / sqrt(head_size)) silu(gate)

    Before that Q, K and V pass the convolution and SiLU, and each query and key is scaled to length 1.
    """

    spec: DeltaSpec
    norm: Norm[V]
    qkv: M
    convolution: V  # (channels, taps), the latest token last.
    rates: V
    rate_bias: V
    out_norm: Norm[V]


@dataclass(frozen=True, slots=True, weakref_slot=True)
class End(Generic[M, V]):
    """How a branch comes back to the residual stream."""

    matrix: M
    bias: V | None = None
    norm: Norm[V] | None = None


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Router(Generic[M, V]):
    """It chooses the experts with the highest scores, and weighs them by a softmax over those."""

    norm: Norm[V]
    matrix: M
    used: int
    bias: V | None = None
    gain: float = 1.0  # Of the scores.
    scales: V | None = None  # Of each expert's weight.


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Ffn(Generic[M, V]):
    norm: Norm[V]
    gate_up: M
    down: End[M, V]
    activation: Activation = "silu"
    bias: V | None = None  # For gate and up, end to end.
    router: Router[M, V] | None = None  # With one, the matrices and biases are stacks, with an entry for each expert.
    share: M | None = None  # One row, which through a sigmoid weighs the result: a shared expert has it.


@dataclass(frozen=True, slots=True)
class Inlet(Generic[M, V]):
    """It lets in a layer's own embedding e: out(gelu(gate x) e)."""

    gate: M
    out: End[M, V]


@dataclass(frozen=True, slots=True)
class Layer(Generic[M, V]):
    mixer: Attention[M, V] | DeltaNet[M, V]  # What lets a token see the earlier ones.
    mixer_out: End[M, V]
    ffns: tuple[Ffn[M, V], ...]  # Side by side.
    ffns_norm: Norm[V] | None = None  # Of their sum.
    inlet: Inlet[M, V] | None = None
    scale: V | None = None  # Of the whole stream, at the end.
    borrows: int | None = None  # The layer whose cache it reads. Such layers come last, and have no state.


@dataclass(frozen=True)
class LayerEmbeddings(Generic[M, V]):
    """For each layer: (sqrt(size) table[token] + norm(projection x / sqrt(width))) / sqrt(2)."""

    table: M
    projection: M
    norm: Norm[V]


@dataclass(frozen=True)
class Network(Generic[M, V]):
    embed: M
    layers: tuple[Layer[M, V], ...]
    output_norm: Norm[V]
    output: M  # The same object as `embed`, where the two are tied.
    embed_scale: float = 1.0
    layer_embeddings: LayerEmbeddings[M, V] | None = None
    cap: float | None = None  # Logits become cap tanh(logits / cap).
    rope_factors: tuple[V, ...] = ()  # Already in each layer's frequencies.
    is_part: bool = False  # Some of the layers. Only the part that has the first also has the tables and the output.
    skipped: frozenset[str] = frozenset()  # Tensors that fill no slot: MTP blocks, and the scales of matrices.

    @property
    def mixers(self) -> list[Attention[M, V] | DeltaNet[M, V]]:
        """Those that have a state."""
        return [layer.mixer for layer in self.layers if layer.borrows is None]

    @property
    def window(self) -> int | None:
        return max((m.spec.window or 0 for m in self.mixers if isinstance(m, Attention)), default=0) or None
