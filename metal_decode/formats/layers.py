"""The parts of a transformer. Geometry travels with each layer.

One structure serves twice. As a plan, its matrices (M) and vectors (V) name the file's tensors. As weights, they are
what a kernel set made of those. They have slots, because a step finds them all outside the CPU's caches.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

M = TypeVar("M", covariant=True)
V = TypeVar("V", covariant=True)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # Radians for each position, for each pair of a head.
    halves: bool  # Element i pairs with i + head_size / 2, and not with its neighbour.


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int  # Consecutive query heads share one.
    head_size: int
    scale: float  # Of the scores.
    rope: Rope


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
    head_norms: tuple[Norm[V], Norm[V]] | None = None  # Of each query and each key, before RoPE.


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Ffn(Generic[M, V]):
    norm: Norm[V]
    gate_up: M
    down: M


@dataclass(frozen=True, slots=True)
class Layer(Generic[M, V]):
    mixer: Attention[M, V]  # What lets a token see the earlier ones.
    mixer_out: M
    ffn: Ffn[M, V]


@dataclass(frozen=True)
class Network(Generic[M, V]):
    embed: M
    layers: tuple[Layer[M, V], ...]
    output_norm: Norm[V]
    output: M  # The same object as `embed`, where the two are tied.
    rope_factors: V | None = None  # Already in each layer's frequencies.
