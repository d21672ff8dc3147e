"""The proxy model for autotuning: as deep as the real model, but quick to load. Its logits mean nothing."""

from collections import defaultdict
from dataclasses import replace
from itertools import cycle

from metal_decode.formats import tensor_map as tensor_maps
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.tensor_map import LayerMap, TensorGroup, TensorMap

TOKENS = 256  # Per-layer embedding tables keep only this many rows, so token ids must be lower.

_LAYERS = 4  # Enough to overflow any Apple chip's last-level cache at 7B, and few enough to load twice.
_STACK_WEIGHTS = 1 << 26  # The weights kept of one tensor of MoE experts: about a 7B model's largest matrix.


def _role(layer: LayerMap) -> object:
    return layer.attention.spec, len(layer.mlp.branches), layer.gemma4 and layer.gemma4.is_last_kv_layer


def _repeated_layers(checkpoint: Checkpoint) -> tuple[LayerMap, ...]:
    layers, count = checkpoint.tensor_map.layers, min(len(checkpoint.tensor_map.layers), _LAYERS)
    # Each type and shape of matrix compiles its own kernel, so the proxy model must contain each for its check.
    kinds = {
        (_role(layer), index, *((t.type, t.shape) for t in checkpoint.tensors_of(group))): layer
        for layer in layers
        for index, group in enumerate(tensor_maps.matrices(layer))
    }
    spaced = (layers[index * len(layers) // count] for index in range(count))
    by_role = defaultdict(list)
    for layer in list(dict.fromkeys([*kinds.values(), *spaced]))[: max(count, len(set(kinds.values())))]:
        by_role[_role(layer)].append(layer)
    cycles = {role: cycle(samples) for role, samples in by_role.items()}
    return tuple(next(cycles[_role(layer)]) for layer in layers)


def _kept_sizes(tensor_map: TensorMap) -> dict[str, int]:
    """Map each tensor that is truncated to the number of experts or rows that it keeps."""
    kept = {ref.name: TOKENS for table in tensor_maps.embedding_tables(tensor_map)[1:] for ref in table.refs}
    for mlp in tensor_map.mlps:
        if router := mlp.router:
            _, n_rows, n_cols = mlp.down.matrix.refs[0].shape
            stacks = mlp.gate_up, mlp.bias, mlp.down.matrix, mlp.down.bias, router.matrix, router.bias, router.scales
            count = max(router.top_k, _STACK_WEIGHTS // (n_rows * n_cols))
            kept |= {ref.name: count for group in tensor_maps.groups(stacks) for ref in group.refs}
    return kept


def first_layers(proxy: Checkpoint) -> Checkpoint:
    """Return a proxy model's first few layers. They are enough to race two ways of running a long pass."""
    return replace(proxy, tensor_map=replace(proxy.tensor_map, layers=proxy.tensor_map.layers[:_LAYERS]))


def of(checkpoint: Checkpoint) -> Checkpoint:
    """Return a model that repeats a few of the checkpoint's layers, and keeps only some of their experts."""
    tensor_map, tensors = replace(checkpoint.tensor_map, layers=_repeated_layers(checkpoint)), dict(checkpoint.tensors)
    kept = _kept_sizes(tensor_map)

    def truncated(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return min(shape[0], kept.get(name, shape[0])), *shape[1:]

    for name in kept.keys() & tensors.keys():
        tensor, shape = tensors[name], truncated(name, tensors[name].shape)
        tensors[name] = replace(tensor, shape=shape, data=tensor.data[: tensor.data.size // tensor.shape[0] * shape[0]])

    def truncate_group(group: TensorGroup) -> TensorGroup:
        return replace(group, refs=tuple(replace(ref, shape=truncated(ref.name, ref.shape)) for ref in group.refs))

    tensor_map = tensor_maps.map_leaves(tensor_map, TensorGroup, truncate_group)
    return replace(checkpoint, tensor_map=tensor_map, tensors=tensors)
