"""A model at its full depth that is quick to load, for a Mac's trial. Its logits mean nothing."""

from collections import defaultdict
from dataclasses import replace
from itertools import cycle
from typing import cast

from metal_decode.formats import plan as plans
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.plan import Group, LayerPlan, Plan
from metal_decode.kernels.metal.tuning import kind_of

TOKENS = 256  # Only ids below this have every embedding.

_LAYERS = 4  # Enough to overflow any Apple chip's last-level cache at 7B, and few enough to load twice.
_STACK_WEIGHTS = 1 << 26  # Likewise for the experts of one tensor: about a 7B model's largest matrix.


def _role(layer: LayerPlan) -> object:
    return layer.mixer.spec, len(layer.ffns)


def _repeating(checkpoint: Checkpoint) -> tuple[LayerPlan, ...]:
    layers, count = checkpoint.plan.layers, min(len(checkpoint.plan.layers), _LAYERS)
    # Each kind of matrix has its own launch, so each must be here to be checked.
    kinds = {
        (_role(layer), place, *map(kind_of, checkpoint.tensors_of(group))): layer
        for layer in layers
        for place, group in enumerate(plans.matrices(layer))
    }
    spaced = (layers[index * len(layers) // count] for index in range(count))
    by_role = defaultdict(list)
    for layer in list(dict.fromkeys([*kinds.values(), *spaced]))[: max(count, len(set(kinds.values())))]:
        by_role[_role(layer)].append(layer)
    turns = {role: cycle(some) for role, some in by_role.items()}
    return tuple(next(turns[_role(layer)]) for layer in layers)


def _entries(plan: Plan) -> dict[str, int]:
    """The tensors that are cut short, and how many experts or rows each keeps."""
    kept = {slot.name: TOKENS for table in plans.tables(plan)[1:] for slot in table.slots}
    for ffn in (ffn for layer in plan.layers for ffn in layer.ffns):
        if router := ffn.router:
            _, height, width = ffn.down.matrix.slots[0].shape
            stacks = ffn.gate_up, ffn.bias, ffn.down.matrix, ffn.down.bias, router.matrix, router.bias, router.scales
            count = max(router.used, _STACK_WEIGHTS // (height * width))
            kept |= {slot.name: count for group in plans.groups(stacks) for slot in group.slots}
    return kept


def of(checkpoint: Checkpoint) -> Checkpoint:
    """A few of its layers repeat, with some of their experts."""
    plan, tensors = replace(checkpoint.plan, layers=_repeating(checkpoint)), dict(checkpoint.tensors)
    kept = _entries(plan)

    def cut(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return min(shape[0], kept.get(name, shape[0])), *shape[1:]

    for name in kept.keys() & tensors.keys():
        tensor, shape = tensors[name], cut(name, tensors[name].shape)
        tensors[name] = replace(tensor, shape=shape, data=tensor.data[: tensor.data.size // tensor.shape[0] * shape[0]])

    def shortened(group: Group) -> Group:
        return replace(group, slots=tuple(replace(slot, shape=cut(slot.name, slot.shape)) for slot in group.slots))

    return replace(checkpoint, plan=cast(Plan, plans.mapped(plan, shortened)), tensors=tensors)
