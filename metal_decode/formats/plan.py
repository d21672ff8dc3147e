"""The tensor plan: which of a file's tensors fills each part of the network.

Validation, loading, the checks, the synthetic models and the bytes and MACs of a token all follow from it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TypeVar, cast

from metal_decode.formats.layers import AttentionSpec, Layer, Network

M = TypeVar("M")
V = TypeVar("V")


@dataclass(frozen=True)
class Slot:
    name: str
    shape: tuple[int, ...]
    optional: bool = False


@dataclass(frozen=True)
class Group:
    """Matrices that read the same input, or vectors. Their outputs lie side by side."""

    slots: tuple[Slot, ...]

    @classmethod
    def of(cls, *slots: tuple[str, tuple[int, ...]], optional: bool = False) -> "Group":
        return cls(tuple(Slot(name, shape, optional) for name, shape in slots))

    @property
    def is_matrix(self) -> bool:
        return len(self.slots[0].shape) == 2


Plan = Network[Group, Group]
LayerPlan = Layer[Group, Group]


def _replaced(part: object, make: Callable[[Group], object]) -> object:
    if isinstance(part, Group):
        return make(part)
    if isinstance(part, tuple):
        return tuple(_replaced(item, make) for item in part)
    if is_dataclass(part) and not isinstance(part, type | AttentionSpec):
        return replace(part, **{field.name: _replaced(getattr(part, field.name), make) for field in fields(part)})
    return part


def filled(plan: Plan, matrix: Callable[[Group], M], vector: Callable[[Group], V | None]) -> Network[M, V]:
    """The same network, with something made for each group. A group that stands twice is made once."""
    made: dict[Group, object] = {}

    def make(group: Group) -> object:
        if group not in made:
            made[group] = matrix(group) if group.is_matrix else vector(group)
        return made[group]

    return cast(Network[M, V], _replaced(plan, make))


def groups(part: object) -> list[Group]:
    """Those in a plan or a part of one: each once, in the order of the forward pass."""
    if isinstance(part, Group):
        return [part]
    if not isinstance(part, tuple) and (not is_dataclass(part) or isinstance(part, AttentionSpec)):
        return []
    found = {
        id(group): group
        for item in (part if isinstance(part, tuple) else (getattr(part, field.name) for field in fields(part)))
        for group in groups(item)
    }
    return list(found.values())


def matrices(part: Plan | LayerPlan) -> list[Group]:
    return [group for group in groups(part) if group.is_matrix]


def step_groups(plan: Plan) -> list[Group]:
    """Those that a step reads whole."""
    return [group for group in groups(plan) if group != plan.embed or group == plan.output]


def slots(plan: Plan) -> Iterator[Slot]:
    """In the order that llama.cpp's converter writes them: a layer's vectors come before its matrices."""
    inner = [group for layer in plan.layers for group in sorted(groups(layer), key=lambda group: group.is_matrix)]
    for group in dict.fromkeys([plan.embed, *inner, *groups(plan)]):
        yield from group.slots


def shapes(plan: Plan) -> dict[str, tuple[int, ...]]:
    """Of the tensors that a file must hold."""
    return {slot.name: slot.shape for slot in slots(plan) if not slot.optional}


def cache_bytes(plan: Plan, positions: int, item_bytes: int) -> int:
    specs = (layer.mixer.spec for layer in plan.layers)
    return sum(2 * spec.kv_heads * spec.head_size for spec in specs) * positions * item_bytes
