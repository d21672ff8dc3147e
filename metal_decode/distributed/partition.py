"""Which layers each pipeline stage holds."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from metal_decode.errors import SetupError
from metal_decode.formats import tensor_map as tensor_maps
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.tensor_map import TensorGroup

_ON_RANK_0 = TensorGroup(())  # Replaces the tensors that only rank 0 loads. An empty group loads as None.


def split(checkpoint: Checkpoint, memory_bytes: Sequence[int]) -> list[range]:
    """Split the layers in proportion to each rank's memory. Rank 0 also holds the embeddings and the LM head."""
    tensor_map, ranks = checkpoint.tensor_map, len(memory_bytes)
    kv_sources = [layer.kv_source_layer for layer in tensor_map.layers if layer.kv_source_layer is not None]
    last_cut = min([len(tensor_map.layers) - 1, *kv_sources])
    if ranks > last_cut + 1:
        raise SetupError(f"{checkpoint.name} can be split over at most {last_cut + 1} ranks, not {ranks}; start fewer")

    def size(part: object) -> int:
        return sum(tensor.data.size for group in tensor_maps.groups(part) for tensor in checkpoint.tensors_of(group))

    bytes_before = list(accumulate(map(size, tensor_map.layers), initial=size(replace(tensor_map, layers=()))))
    cuts = [0]
    for rank in range(1, ranks):
        target_bytes = bytes_before[-1] * sum(memory_bytes[:rank]) / sum(memory_bytes)
        possible = range(cuts[-1] + 1, last_cut - (ranks - 1 - rank) + 1)
        cuts.append(min((abs(bytes_before[cut] - target_bytes), cut) for cut in possible)[1])
    return [range(*ends) for ends in pairwise([*cuts, len(tensor_map.layers)])]


def part_of(checkpoint: Checkpoint, rank: int, layers: range) -> Checkpoint:
    """Return what one rank loads. A layer that shares a KV cache must be on the same rank as its source layer."""
    full = checkpoint.tensor_map
    stage_layers = tuple(
        layer if layer.kv_source_layer is None else replace(layer, kv_source_layer=layer.kv_source_layer - layers.start)
        for layer in full.layers[layers.start : layers.stop]
    )
    part = replace(full, layers=stage_layers)
    if layers.start:
        if tables := full.per_layer_embeddings:
            tables = replace(tables, table=_ON_RANK_0, projection=_ON_RANK_0)
        norm = replace(full.output_norm, weight=_ON_RANK_0)
        part = replace(part, embed=_ON_RANK_0, per_layer_embeddings=tables, output_norm=norm, output=_ON_RANK_0)
    return replace(checkpoint, name=f"rank {rank}'s part of {checkpoint.name}", tensor_map=part)
