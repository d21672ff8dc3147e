"""A pipeline stage: its part of the forward pass, and what its rank reports about itself."""

import time
from collections.abc import Callable

import mlx.core as mx
import msgspec

from metal_decode.engine import Engine, memory
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.ops import Ops
from metal_decode.model.forward import Caches, embed, run_layers
from metal_decode.model.weights import Weights
from metal_decode.utils.diagnostics import Notice


def first_stage(ops: Ops, weights: Weights, batch: Batch, caches: Caches) -> mx.array:
    return _packed(run_layers(ops, weights.layers, embed(ops, weights, batch), batch, caches), batch)


def later_stage(ops: Ops, weights: Weights, batch: Batch, caches: Caches, packed: mx.array) -> mx.array:
    """Rank 0 applies `lm_head` to what the last stage returns."""
    x = packed
    if weights.per_layer_embeddings:
        hidden_size, size = weights.layers[0].attention.norm.weight.size, weights.per_layer_embeddings.norm.weight.size
        x = mx.contiguous(packed[:, :hidden_size])
        batch.per_layer_inputs.extend(packed[:, i : i + size] for i in range(hidden_size, packed.shape[1], size))
    return _packed(run_layers(ops, weights.layers, x, batch, caches), batch)


def _packed(x: mx.array, batch: Batch) -> mx.array:
    """Pack the next stage's input: the hidden states, then Gemma 4's inputs for each layer that has yet to run."""
    return mx.concatenate([x, *batch.per_layer_inputs], axis=1)


class StageInfo(msgspec.Struct):
    kernels: str
    device: str
    detail: str
    threads: int
    needed_bytes: int  # Memory needed with an empty KV cache.
    notices: tuple[Notice, ...]
    fuses_multiply_add: bool

    @classmethod
    def of(cls, loaded: Engine) -> "StageInfo":
        kernels = loaded.kernels
        needed_bytes = memory.needed_bytes(loaded.part or loaded.checkpoint, kernels, 0)
        return cls(
            kernels.name,
            kernels.device,
            loaded.detail,
            kernels.threads,
            needed_bytes,
            loaded.notices,
            kernels.fuses_multiply_add,
        )


def time_on_device(kernels: Kernels, build: Callable[[], mx.array]) -> tuple[mx.array, int]:
    """Evaluate `build()`, and return it with its device time: by the kernels' clock, or else the time of `mx.eval`."""
    before_ns, value = kernels.busy_ns(), build()
    start_ns = time.perf_counter_ns()
    mx.eval(value)
    if before_ns is None:
        return value, time.perf_counter_ns() - start_ns
    return value, (kernels.busy_ns() or 0) - before_ns
