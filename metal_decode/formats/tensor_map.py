"""The tensor map: which GGUF tensor fills which weight of the network.

Validation, loading, self-tests, synthetic models and the bytes and MACs per token are all derived from it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from fractions import Fraction
from functools import cache
from itertools import dropwhile
from math import prod
from typing import Any, TypeVar

from metal_decode.formats import layers
from metal_decode.formats.layers import AttentionSpec, DeltaNetSpec, Network, Spec

M = TypeVar("M")
V = TypeVar("V")
Leaf = TypeVar("Leaf")


@dataclass(frozen=True)
class RowSlice:
    """One matrix of a fused tensor: rows `start` to `stop` out of every `period` rows."""

    start: int
    stop: int
    period: int
    periods: int | None = None  # If set, only this many periods at the start of the tensor are used.


@dataclass(frozen=True)
class TensorRef:
    name: str
    shape: tuple[int, ...]  # The shape of the whole tensor in the file.
    optional: bool = False
    rows: RowSlice | None = None

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Compare shapes as ggml does, ignoring leading dimensions of 1."""
        return list(dropwhile((1).__eq__, shape)) == list(dropwhile((1).__eq__, self.shape))

    @property
    def n_rows(self) -> int:
        """The rows of the matrix, or of each expert in a stack."""
        total, rows = self.shape[-2], self.rows
        return (rows.periods or total // rows.period) * (rows.stop - rows.start) if rows else total


@dataclass(frozen=True)
class TensorGroup:
    """Matrices that read the same input and whose outputs are concatenated, or vectors that are concatenated."""

    refs: tuple[TensorRef, ...]
    is_matrix: bool = True

    @property
    def experts(self) -> int:
        """The number of experts in each of the group's matrices: 1 unless they are stacks."""
        return prod(self.refs[0].shape[:-2])


TensorMap = Network[TensorGroup, TensorGroup]
LayerMap = layers.Layer[TensorGroup, TensorGroup]
AttentionMap = layers.Attention[TensorGroup, TensorGroup]
DeltaNetMap = layers.DeltaNet[TensorGroup, TensorGroup]
MlpMap = layers.Mlp[TensorGroup, TensorGroup]
OutProjMap = layers.OutProj[TensorGroup, TensorGroup]
RouterMap = layers.Router[TensorGroup, TensorGroup]


def map_leaves(tree: object, kind: type[Leaf] | tuple[type[Leaf], ...], make: Callable[[Leaf], object]) -> Any:
    """Copy a tree of the dataclasses in layers.py, with `make(leaf)` in place of each leaf of that kind."""
    if isinstance(tree, kind):
        return make(tree)
    if isinstance(tree, tuple):
        return tuple(map_leaves(item, kind, make) for item in tree)
    if is_dataclass(tree) and not isinstance(tree, type | Spec):
        return replace(tree, **{f.name: map_leaves(getattr(tree, f.name), kind, make) for f in fields(tree)})
    return tree


def _children(tree: object) -> Iterable[object]:
    if is_dataclass(tree) and not isinstance(tree, Spec):
        return (getattr(tree, field.name) for field in fields(tree))
    return tree if isinstance(tree, tuple) else ()


def leaves(tree: object, kind: type[Leaf]) -> list[Leaf]:
    """List a tree's leaves of one kind, in the order of the forward pass."""
    return [tree] if isinstance(tree, kind) else [leaf for child in _children(tree) for leaf in leaves(child, kind)]


def filled(
    tensor_map: TensorMap, matrix: Callable[[TensorGroup], M], vector: Callable[[TensorGroup], V | None]
) -> Network[M, V]:
    """Replace each group with a matrix or a vector. A repeated group is made once, and an empty one becomes None."""

    @cache
    def make(group: TensorGroup) -> object:
        if not group.refs:
            return None
        return matrix(group) if group.is_matrix else vector(group)

    return map_leaves(tensor_map, TensorGroup, make)


def by_group(tree: object, loaded: object) -> dict[TensorGroup, Any]:
    """Pair each group of a tensor map with the matrix or vector that `filled` put in its place."""
    if isinstance(tree, TensorGroup):
        return {tree: loaded}
    pairs = zip(_children(tree), _children(loaded), strict=True)
    return {group: value for pair in pairs for group, value in by_group(*pair).items()}


def groups(tree: object) -> list[TensorGroup]:
    """List the groups of a tensor map, or of a subtree: each once, in the order of the forward pass."""
    return list({id(group): group for group in leaves(tree, TensorGroup) if group.refs}.values())


def matrices(tree: TensorMap | LayerMap) -> list[TensorGroup]:
    return [group for group in groups(tree) if group.is_matrix]


def read_per_step(tensor_map: TensorMap) -> dict[TensorGroup, Fraction]:
    """The fraction of each group that a decode step reads: one embedding row, the top-k experts, and all the rest."""
    fractions = dict.fromkeys(groups(tensor_map), Fraction(1))
    for table in embedding_tables(tensor_map):
        one_row = Fraction(1, table.refs[0].n_rows)
        fractions[table] = 1 + one_row if table == tensor_map.output else one_row
    for mlp in tensor_map.mlps:
        if mlp.router:
            stacks = groups((mlp.gate_up, mlp.bias, mlp.down.matrix, mlp.down.bias))
            fractions |= dict.fromkeys(stacks, Fraction(mlp.router.top_k, mlp.gate_up.experts))
    return fractions


def embedding_tables(tensor_map: TensorMap) -> list[TensorGroup]:
    per_layer = tensor_map.per_layer_embeddings
    return [tensor_map.embed, per_layer.table] if per_layer else [tensor_map.embed]


def tensor_refs(tensor_map: TensorMap) -> Iterator[TensorRef]:
    """Yield each tensor once, in the order of llama.cpp's converter: a layer's vectors before its matrices."""
    inner = [group for layer in tensor_map.layers for group in sorted(groups(layer), key=lambda group: group.is_matrix)]
    ordered = [tensor_map.embed, *inner, *groups(tensor_map)]
    yield from {ref.name: ref for group in ordered for ref in group.refs}.values()


def shapes(tensor_map: TensorMap) -> dict[str, tuple[int, ...]]:
    """The shape of each required tensor, by name."""
    return {ref.name: ref.shape for ref in tensor_refs(tensor_map) if not ref.optional}


def state_bytes(spec: Spec, positions: int, value_bytes: float) -> int:
    """The bytes that a decode step reads of a layer's KV cache (`value_bytes` a value) or recurrent state."""
    if isinstance(spec, DeltaNetSpec):
        return 4 * (spec.out_dim * spec.head_dim + (spec.conv_kernel - 1) * spec.channels)
    return 2 * spec.kv_heads * int(spec.head_dim * value_bytes) * min(positions, spec.window or positions)


def cache_bytes(tensor_map: TensorMap, positions: int, value_bytes: float) -> int:
    """The bytes that a decode step reads of all layers' KV caches and recurrent states."""
    return sum(state_bytes(layer.attention.spec, positions, value_bytes) for layer in tensor_map.layers)


def bytes_per_position(tensor_map: TensorMap, value_bytes: float) -> int:
    """The bytes that each token adds to the KV caches, until their sliding windows are full."""
    specs = (attention.spec for attention in tensor_map.stateful_attention)
    return sum(state_bytes(spec, 1, value_bytes) for spec in specs if isinstance(spec, AttentionSpec))
