"""The tensor plan: which of a file's tensors fills each part of the network.

Validation, loading, the checks, the synthetic models and the bytes and MACs of a token all follow from it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from fractions import Fraction
from itertools import dropwhile
from math import prod
from typing import TypeVar, cast

from metal_decode.formats.layers import AttentionSpec, DeltaSpec, Layer, Network, Spec

M = TypeVar("M")
V = TypeVar("V")


@dataclass(frozen=True)
class Rows:
    """Some rows of a tensor that holds several matrices: from `start` to `stop` in each `period`."""

    start: int
    stop: int
    period: int
    periods: int | None = None  # If it is given, only so many periods, at the start of the tensor, are used.


@dataclass(frozen=True)
class Slot:
    name: str
    shape: tuple[int, ...]  # In the file.
    optional: bool = False
    rows: Rows | None = None

    def fits(self, shape: tuple[int, ...]) -> bool:
        """To ggml, leading ones are no part of a shape."""
        return list(dropwhile((1).__eq__, shape)) == list(dropwhile((1).__eq__, self.shape))

    @property
    def height(self) -> int:
        """As a matrix, or each of a stack."""
        whole, rows = self.shape[-2], self.rows
        return (rows.periods or whole // rows.period) * (rows.stop - rows.start) if rows else whole


@dataclass(frozen=True)
class Group:
    """Matrices that read the same input, or vectors. Their outputs lie side by side."""

    slots: tuple[Slot, ...]
    is_matrix: bool = True

    @property
    def experts(self) -> int:
        """Of matrices."""
        return prod(self.slots[0].shape[:-2])


ABSENT = Group(())  # Another part of the network has it.
Plan = Network[Group, Group]
LayerPlan = Layer[Group, Group]


def mapped(part: object, make: Callable[[Group], object]) -> object:
    """A plan or a part of one, with what `make` gives in place of each group."""
    if isinstance(part, Group):
        return make(part)
    if isinstance(part, tuple):
        return tuple(mapped(item, make) for item in part)
    if is_dataclass(part) and not isinstance(part, type | Spec):
        return replace(part, **{field.name: mapped(getattr(part, field.name), make) for field in fields(part)})
    return part


def filled(plan: Plan, matrix: Callable[[Group], M], vector: Callable[[Group], V | None]) -> Network[M, V]:
    """The same network, with something made for each group. A group that stands twice is made once."""
    made: dict[Group, object] = {ABSENT: None}

    def make(group: Group) -> object:
        if group not in made:
            made[group] = matrix(group) if group.is_matrix else vector(group)
        return made[group]

    return cast(Network[M, V], mapped(plan, make))


def part_of(plan: Plan, layers: range) -> Plan:
    """A layer that borrows a cache must come with the layer that has it."""
    own = tuple(
        replace(layer, borrows=None if layer.borrows is None else layer.borrows - layers.start)
        for layer in plan.layers[layers.start : layers.stop]
    )
    if layers.start:
        tables = plan.layer_embeddings and replace(plan.layer_embeddings, table=ABSENT, projection=ABSENT)
        norm = replace(plan.output_norm, weight=ABSENT)
        plan = replace(plan, embed=ABSENT, layer_embeddings=tables, output_norm=norm, output=ABSENT)
    return replace(plan, layers=own, is_part=True)


def groups(part: object) -> list[Group]:
    """Those in a plan or a part of one: each once, in the order of the forward pass."""
    if isinstance(part, Group):
        return [part] if part.slots else []
    if not isinstance(part, tuple) and (not is_dataclass(part) or isinstance(part, Spec)):
        return []
    found = {
        id(group): group
        for item in (part if isinstance(part, tuple) else (getattr(part, field.name) for field in fields(part)))
        for group in groups(item)
    }
    return list(found.values())


def matrices(part: Plan | LayerPlan) -> list[Group]:
    return [group for group in groups(part) if group.is_matrix]


def step_shares(plan: Plan) -> dict[Group, Fraction]:
    """How much of each group a step reads: one row of a table, the chosen experts, and all of the rest."""
    shares = dict.fromkeys(groups(plan), Fraction(1))
    for table in tables(plan):
        shares[table] = Fraction(1, table.slots[0].height) + (table == plan.output)
    for ffn in (ffn for layer in plan.layers for ffn in layer.ffns):
        if ffn.router:
            stacks = groups((ffn.gate_up, ffn.bias, ffn.down.matrix, ffn.down.bias))
            shares |= dict.fromkeys(stacks, Fraction(ffn.router.used, ffn.gate_up.experts))
    return shares


def tables(plan: Plan) -> list[Group]:
    return [plan.embed, *([plan.layer_embeddings.table] if plan.layer_embeddings else [])]


def slots(plan: Plan) -> Iterator[Slot]:
    """In the order that llama.cpp's converter writes them: a layer's vectors come before its matrices."""
    inner = [group for layer in plan.layers for group in sorted(groups(layer), key=lambda group: group.is_matrix)]
    yield from {slot.name: slot for group in [plan.embed, *inner, *groups(plan)] for slot in group.slots}.values()


def shapes(plan: Plan) -> dict[str, tuple[int, ...]]:
    """Of the tensors that a file must hold."""
    return {slot.name: slot.shape for slot in slots(plan) if not slot.optional}


def state_bytes(spec: Spec, positions: int, item_bytes: int) -> int:
    """What a step reads of a layer's state. `item_bytes` is for keys and values; a delta net's are float32."""
    if isinstance(spec, DeltaSpec):
        return 4 * (spec.out_width * spec.head_size + (spec.taps - 1) * spec.channels)
    return 2 * spec.kv_heads * spec.head_size * min(positions, spec.window or positions) * item_bytes


def cache_bytes(plan: Plan, positions: int, item_bytes: int) -> int:
    """The same for all layers."""
    return sum(state_bytes(layer.mixer.spec, positions, item_bytes) for layer in plan.layers)


def bytes_per_position(plan: Plan, item_bytes: int) -> int:
    """How the caches grow, until their windows are full."""
    return sum(state_bytes(m.spec, 1, item_bytes) for m in plan.mixers if isinstance(m.spec, AttentionSpec))
