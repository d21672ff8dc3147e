"""The tensor plan: which of a file's tensors fills each part of the network.

Validation, loading, the checks, the synthetic models and the bytes and MACs of a token all follow from it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from fractions import Fraction
from functools import cache
from itertools import dropwhile
from math import prod
from typing import Any, TypeVar

from metal_decode.formats.layers import (
    Attention,
    AttentionSpec,
    DeltaNet,
    DeltaNetSpec,
    Layer,
    Mlp,
    Network,
    OutProj,
    Router,
    Spec,
)

M = TypeVar("M")
V = TypeVar("V")
Leaf = TypeVar("Leaf")


@dataclass(frozen=True)
class RowSlice:
    """Some rows of a tensor that holds several matrices: from `start` to `stop` in each `period`."""

    start: int
    stop: int
    period: int
    periods: int | None = None  # If it is given, only so many periods, at the start of the tensor, are used.


@dataclass(frozen=True)
class TensorRef:
    name: str
    shape: tuple[int, ...]  # In the file.
    optional: bool = False
    rows: RowSlice | None = None

    def fits(self, shape: tuple[int, ...]) -> bool:
        """To ggml, leading ones are no part of a shape."""
        return list(dropwhile((1).__eq__, shape)) == list(dropwhile((1).__eq__, self.shape))

    @property
    def n_rows(self) -> int:
        """As a matrix, or each of a stack."""
        whole, rows = self.shape[-2], self.rows
        return (rows.periods or whole // rows.period) * (rows.stop - rows.start) if rows else whole


@dataclass(frozen=True)
class TensorGroup:
    """Matrices that read the same input, or vectors. Their outputs lie side by side."""

    refs: tuple[TensorRef, ...]
    is_matrix: bool = True

    @property
    def experts(self) -> int:
        """Of matrices."""
        return prod(self.refs[0].shape[:-2])


TensorMap = Network[TensorGroup, TensorGroup]
LayerMap = Layer[TensorGroup, TensorGroup]
AttentionMap = Attention[TensorGroup, TensorGroup]
DeltaNetMap = DeltaNet[TensorGroup, TensorGroup]
MlpMap = Mlp[TensorGroup, TensorGroup]
OutProjMap = OutProj[TensorGroup, TensorGroup]
RouterMap = Router[TensorGroup, TensorGroup]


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


def matrices(part: TensorMap | LayerMap) -> list[TensorGroup]:
    return [group for group in groups(part) if group.is_matrix]


def step_shares(tensor_map: TensorMap) -> dict[TensorGroup, Fraction]:
    """How much of each group a step reads: one row of a table, the chosen experts, and all of the rest."""
    shares = dict.fromkeys(groups(tensor_map), Fraction(1))
    for table in tables(tensor_map):
        shares[table] = Fraction(1, table.refs[0].n_rows) + (table == tensor_map.output)
    for mlp in tensor_map.mlps:
        if mlp.router:
            stacks = groups((mlp.gate_up, mlp.bias, mlp.down.matrix, mlp.down.bias))
            shares |= dict.fromkeys(stacks, Fraction(mlp.router.top_k, mlp.gate_up.experts))
    return shares


def tables(tensor_map: TensorMap) -> list[TensorGroup]:
    return [tensor_map.embed, *([tensor_map.per_layer_embeddings.table] if tensor_map.per_layer_embeddings else [])]


def tensor_refs(tensor_map: TensorMap) -> Iterator[TensorRef]:
    """In the order that llama.cpp's converter writes them: a layer's vectors come before its matrices."""
    inner = [group for layer in tensor_map.layers for group in sorted(groups(layer), key=lambda group: group.is_matrix)]
    yield from {
        ref.name: ref for group in [tensor_map.embed, *inner, *groups(tensor_map)] for ref in group.refs
    }.values()


def shapes(tensor_map: TensorMap) -> dict[str, tuple[int, ...]]:
    """Of the tensors that a file must hold."""
    return {ref.name: ref.shape for ref in tensor_refs(tensor_map) if not ref.optional}


def state_bytes(spec: Spec, positions: int, item_bytes: int) -> int:
    """What a step reads of a layer's state. `item_bytes` is for keys and values; a delta net's are float32."""
    if isinstance(spec, DeltaNetSpec):
        return 4 * (spec.out_dim * spec.head_dim + (spec.conv_kernel - 1) * spec.channels)
    return 2 * spec.kv_heads * spec.head_dim * min(positions, spec.window or positions) * item_bytes


def cache_bytes(tensor_map: TensorMap, positions: int, item_bytes: int) -> int:
    """The same for all layers."""
    return sum(state_bytes(layer.attention.spec, positions, item_bytes) for layer in tensor_map.layers)


def bytes_per_position(tensor_map: TensorMap, item_bytes: int) -> int:
    """How the caches grow, until their windows are full."""
    return sum(
        state_bytes(m.spec, 1, item_bytes) for m in tensor_map.stateful_attention if isinstance(m.spec, AttentionSpec)
    )
