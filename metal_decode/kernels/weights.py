"""A checkpoint's tensors, grouped as the operations take them and loaded by a kernel set."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from metal_decode import progress
from metal_decode.formats.checkpoint import Checkpoint, Tensor
from metal_decode.formats.mapping import MappedFile
from metal_decode.kernels.base import AttentionWeights, Kernels, Matrices

_QKV = ("attn_q", "attn_k", "attn_v")
_GROUPS = (_QKV, ("attn_output",), ("ffn_gate", "ffn_up"), ("ffn_down",))


@dataclass(frozen=True)
class Layer:
    attention: AttentionWeights
    attn_output: Matrices
    ffn_norm: mx.array
    ffn_gate_up: Matrices
    ffn_down: Matrices


@dataclass(frozen=True)
class Weights:
    token_embd: Matrices
    layers: list[Layer]
    output_norm: mx.array
    output: Matrices
    files: tuple[MappedFile, ...]  # Those that the kernels read in place.


def layer_groups(checkpoint: Checkpoint, layer: int) -> list[tuple[Tensor, ...]]:
    """A layer's matrices, with those that read the same input together."""
    return [tuple(checkpoint.tensors[f"blk.{layer}.{name}.weight"] for name in names) for names in _GROUPS]


def step_groups(checkpoint: Checkpoint) -> Iterator[tuple[Tensor, ...]]:
    """Every group of matrices that a step multiplies by."""
    for layer in range(checkpoint.config.layers):
        yield from layer_groups(checkpoint, layer)
    yield (checkpoint.output,)


def all_groups(checkpoint: Checkpoint) -> list[tuple[Tensor, ...]]:
    table = checkpoint.tensors["token_embd.weight"]
    return [*step_groups(checkpoint), *([] if table is checkpoint.output else [(table,)])]


def vector(tensor: Tensor) -> mx.array:
    return mx.array(tensor.dequantize())


def load_layer(checkpoint: Checkpoint, layer: int, load: Callable[..., Matrices]) -> Layer:
    def find(name: str) -> Tensor | None:
        return checkpoint.tensors.get(f"blk.{layer}.{name}")

    groups = layer_groups(checkpoint, layer)
    qkv, attn_output, gate_up, down = (load(*group) for group in groups)
    biases = [find(f"{name}.bias") for name in _QKV]
    filled = [b.dequantize() if b else np.zeros(w.shape[0], np.float32) for b, w in zip(biases, groups[0], strict=True)]
    q_norm, k_norm = find("attn_q_norm.weight"), find("attn_k_norm.weight")
    attention = AttentionWeights(
        norm=vector(checkpoint.tensors[f"blk.{layer}.attn_norm.weight"]),
        qkv=qkv,
        bias=mx.array(np.concatenate(filled)) if any(biases) else None,
        q_norm=vector(q_norm) if q_norm else None,
        k_norm=vector(k_norm) if k_norm else None,
    )
    return Layer(attention, attn_output, vector(checkpoint.tensors[f"blk.{layer}.ffn_norm.weight"]), gate_up, down)


def load_weights(checkpoint: Checkpoint, kernels: Kernels) -> Weights:
    with progress.task(f"Loading {checkpoint.name}", len(all_groups(checkpoint))) as advance:

        def load(*tensors: Tensor) -> Matrices:
            matrices = kernels.load(*tensors)
            advance(1)
            return matrices

        table, output = checkpoint.tensors["token_embd.weight"], load(checkpoint.output)
        weights = Weights(
            token_embd=output if table is checkpoint.output else load(table),
            layers=[load_layer(checkpoint, layer, load) for layer in range(checkpoint.config.layers)],
            output_norm=vector(checkpoint.tensors["output_norm.weight"]),
            output=output,
            files=checkpoint.files if kernels.reads_file else (),
        )
    mx.clear_cache()  # Repacking's scratch buffers.
    return weights
