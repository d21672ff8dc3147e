"""The weights of a transformer, as a tree of dataclasses. Each layer carries its own shapes and constants.

The same tree is used twice. In a tensor map, its matrices (M) and vectors (V) name tensors of the file. In a loaded
model, they are the arrays that a kernel set made from those tensors.

`slots=True` speeds up attribute access, which is cache-cold in every decode step.
"""

from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

M = TypeVar("M", covariant=True)
V = TypeVar("V", covariant=True)

# With g = W_gate x and u = W_up x:
#   silu        silu(g) * u                       SwiGLU
#   gelu        gelu(g) * u                       GeGLU, with the tanh approximation
#   swiglu_oai  g * sigmoid(1.702 g) * (u + 1)    gpt-oss, with g and u clamped at 7
Activation = Literal["silu", "gelu", "swiglu_oai"]


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding (RoPE). It rotates the first 2 * len(frequencies) elements of each head."""

    frequencies: tuple[float, ...]  # Radians per position, for each pair of elements.
    neox: bool  # GPT-NeoX pairing: element i pairs with element i + len(frequencies). Otherwise neighbours pair.
    attn_factor: float = 1.0  # Multiplies the rotated elements, for YaRN and LongRoPE.
    position_offset: int = 0  # Added to each token's position.


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int  # Grouped-query attention (GQA): consecutive query heads share one KV head.
    head_dim: int
    scale: float  # Multiplies the attention scores.
    rope: Rope
    window: int | None = None  # Sliding-window attention: a token sees this many positions, its own included.
    # With "qk", the values are the keys before their norm and RoPE. With "q", the layer reads another layer's KV cache.
    projections: Literal["qkv", "qk", "q"] = "qkv"
    gated: bool = False  # Whether the sigmoid of a fourth projection multiplies attention's output.
    value_epsilon: float | None = None  # If set, each value head goes through an RMSNorm that has no weights.
    # (t, n): a query is multiplied by 1 + t * ln(1 + position // n), as in Llama 4.
    query_scale_by_position: tuple[float, int] | None = None

    @property
    def has_k(self) -> bool:
        return "k" in self.projections

    @property
    def has_v(self) -> bool:
        return "v" in self.projections

    @property
    def out_dim(self) -> int:
        return self.heads * self.head_dim

    @property
    def proj_dims(self) -> tuple[int, ...]:
        """The output size of each projection that the layer has, in the order Q, K, V, gate."""
        kv_dims = [self.kv_heads * self.head_dim for _ in self.projections[1:]]
        return (self.out_dim, *kv_dims, self.out_dim) if self.gated else (self.out_dim, *kv_dims)

    @property
    def is_plain_rope(self) -> bool:
        """Whether RoPE over the whole head is all that happens to Q, K and V, as in Llama."""
        rotates_whole_head = 2 * len(self.rope.frequencies) == self.head_dim
        return rotates_whole_head and self.has_v and not (self.gated or self.value_epsilon)


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int  # Value head h uses the query and key of head h % key_heads.
    head_dim: int
    conv_kernel: int  # The length of the causal convolution, in tokens.

    @property
    def out_dim(self) -> int:
        return self.value_heads * self.head_dim

    @property
    def channels(self) -> int:
        """The convolution's channels: Q, K and V, concatenated."""
        return 2 * self.key_heads * self.head_dim + self.out_dim

    @property
    def proj_dims(self) -> tuple[int, ...]:
        """The output size of each projection, in the order QKV, gate, beta, alpha."""
        return self.channels, self.out_dim, self.value_heads, self.value_heads


Spec = AttentionSpec | DeltaNetSpec


@dataclass(frozen=True, slots=True)
class Norm(Generic[V]):
    """An RMSNorm."""

    weight: V
    epsilon: float


@dataclass(frozen=True, slots=True, weakref_slot=True)
class OutProj(Generic[M, V]):
    """The projection whose output is added to the residual stream, such as `o_proj` or `down_proj`."""

    matrix: M
    bias: V | None = None
    norm: Norm[V] | None = None  # Gemma's post-norm, applied before the residual add.


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Attention(Generic[M, V]):
    spec: AttentionSpec
    norm: Norm[V]
    qkv: M
    bias: V | None = None  # The biases of Q, K and V, concatenated.
    q_norm: Norm[V] | None = None  # QK-norm: an RMSNorm of each head, before RoPE.
    k_norm: Norm[V] | None = None
    sinks: V | None = None  # Attention sinks: for each head, one more score in the softmax, which has no value.
    o_proj: OutProj[M, V] = field(kw_only=True)


@dataclass(frozen=True, slots=True, weakref_slot=True)
class DeltaNet(Generic[M, V]):
    """Gated DeltaNet, a kind of linear attention. Each head keeps a state matrix S, and for each token:

        S *= exp(ssm_a * softplus(alpha + dt_bias))
        S += sigmoid(beta) * k (v - k S)
        out = rmsnorm(q S / sqrt(head_dim)) * silu(gate)

    Before that, Q, K and V go through the convolution and SiLU, and each query and key is scaled to length 1.
    """

    spec: DeltaNetSpec
    norm: Norm[V]
    qkv: M
    convolution: V  # (channels, conv_kernel), with the latest token last.
    ssm_a: V
    dt_bias: V
    out_norm: Norm[V]
    o_proj: OutProj[M, V]


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Router(Generic[M, V]):
    """A mixture-of-experts (MoE) router. It picks the `top_k` experts, and weights them by a softmax over those."""

    norm: Norm[V]
    matrix: M
    top_k: int
    bias: V | None = None
    logit_scale: float = 1.0
    scales: V | None = None  # One for each expert. It multiplies that expert's routing weight.


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Mlp(Generic[M, V]):
    """A gated MLP, which llama.cpp calls an FFN. With a router, each matrix and bias has an entry for each expert."""

    norm: Norm[V]
    gate_up: M
    down: OutProj[M, V]
    activation: Activation = "silu"
    bias: V | None = None  # The biases of gate and up, concatenated.
    router: Router[M, V] | None = None
    shared_expert_gate: M | None = None  # A matrix of one row. The sigmoid of its output multiplies the MLP's output.


@dataclass(frozen=True, slots=True)
class MlpBlock(Generic[M, V]):
    """MLPs that read the same input, and whose outputs are summed. Some MoE models have a dense one and the experts."""

    branches: tuple[Mlp[M, V], ...]
    post_norm: Norm[V] | None = None  # Applied to the sum, before the residual add.


@dataclass(frozen=True, slots=True)
class PerLayerInput(Generic[M, V]):
    """Gemma 4 adds out(gelu(gate x) * e) to the residual stream, where e is the token's embedding for this layer."""

    gate: M
    out: OutProj[M, V]


@dataclass(frozen=True, slots=True)
class Gemma4Extras(Generic[M, V]):
    """What Gemma 4 does at the end of a layer."""

    per_layer_input: PerLayerInput[M, V] | None
    output_scale: V | None  # Multiplies the whole residual stream.
    is_last_kv_layer: bool  # Whether there are later layers, and all of them read an earlier layer's KV cache.


@dataclass(frozen=True, slots=True)
class Layer(Generic[M, V]):
    attention: Attention[M, V] | DeltaNet[M, V]
    mlp: MlpBlock[M, V]
    gemma4: Gemma4Extras[M, V] | None = None
    # The earlier layer whose KV cache this layer reads. Such layers come last, and have no cache of their own.
    # In a draft head, the index is negative, and counts back from the target's last KV cache.
    kv_source_layer: int | None = None


@dataclass(frozen=True)
class PerLayerEmbeddings(Generic[M, V]):
    """Gemma 4 gives a token an embedding of `size` values for each layer:

    (sqrt(size) * table[token] + rmsnorm(projection x / sqrt(hidden_size))) / sqrt(2)
    """

    table: M
    projection: M
    norm: Norm[V]


@dataclass(frozen=True)
class NextN(Generic[M, V]):
    """What makes a network a draft head. Its residual stream starts as input_proj [embedding; hidden state].

    The first hidden state is the target's. Each later one is the head's own normed output, through any `hidden_proj`.
    """

    input_proj: M
    embed_norm: Norm[V] | None = None
    hidden_norm: Norm[V] | None = None
    hidden_proj: M | None = None


@dataclass(frozen=True)
class Network(Generic[M, V]):
    embed: M
    layers: tuple[Layer[M, V], ...]
    output_norm: Norm[V]
    output: M  # The LM head. With tied embeddings, it is the same object as `embed`.
    embed_scale: float = 1.0
    per_layer_embeddings: PerLayerEmbeddings[M, V] | None = None
    logit_scale: float = 1.0  # Multiplies the logits.
    logit_softcap: float | None = None
    nextn: NextN[M, V] | None = None
    rope_factors: tuple[V, ...] = ()  # Listed only for validation: each layer's frequencies already include them.
    skipped: frozenset[str] = frozenset()  # Tensors of the file that the tree does not name, such as MTP blocks.

    @property
    def stateful_attention(self) -> list[Attention[M, V] | DeltaNet[M, V]]:
        """The attention of each layer that has a KV cache or a recurrent state of its own."""
        return [layer.attention for layer in self.layers if layer.kv_source_layer is None]

    @property
    def mlps(self) -> list[Mlp[M, V]]:
        return [mlp for layer in self.layers for mlp in layer.mlp.branches]

    @property
    def window(self) -> int | None:
        """The largest sliding window of any layer."""
        windows = (attn.spec.window or 0 for attn in self.stateful_attention if isinstance(attn, Attention))
        return max(windows, default=0) or None
