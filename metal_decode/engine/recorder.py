"""Records the operations of one real `forward`. The self-test, the profiler and the autotuner all use this list."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from metal_decode.formats import tensor_map
from metal_decode.formats.checkpoint import Checkpoint, Tensor
from metal_decode.formats.tensor_map import TensorGroup
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.ops import Route
from metal_decode.kernels.state import LayerState
from metal_decode.model import caches_by_layer
from metal_decode.model.forward import forward
from metal_decode.model.weights import load_vector

# Methods of `Ops`. A composite operation is recorded, and then so is each operation that it calls.
_COMPOSITE_OPS = ("attention_block", "attention", "mlp_block")
_PRODUCT_OPS = ("embedding", "shared_expert_gate", "out_proj_add", "norm_linear", "linear")  # Named after their tensor.
_LEAF_OPS = (*_PRODUCT_OPS, "qkv", "gated_delta_update", "route", "glu", "softcap")


@dataclass(frozen=True, eq=False)
class MatrixRef:
    """Stands in for a matrix while recording. It reads no weights, and returns zeros of the right shape."""

    group: TensorGroup
    tensors: tuple[Tensor, ...]

    @property
    def n_rows(self) -> int:
        return sum(tensor.shape[-2] for tensor in self.tensors)

    def __call__(self, x: mx.array) -> mx.array:
        return mx.zeros((x.shape[0], self.n_rows))

    def embed(self, ids: mx.array) -> mx.array:
        return mx.zeros((ids.size, self.tensors[0].shape[-1]))

    def gather_matmul(self, x: mx.array, experts: mx.array) -> mx.array:
        return mx.zeros((*experts.shape, self.n_rows))


@dataclass(frozen=True, eq=False)
class OpCall:
    op: str  # The method of `Ops` that was called.
    input_shape: tuple[int, ...]  # For one token.
    weights: tuple[Any, ...]  # The arguments that came from the model, with a MatrixRef in place of each matrix.
    top_k: int | None  # Set if the call took a route, and so reads only that many experts.
    state_index: int  # Which of a sequence's states the latest attention block used.

    @property
    def matrices(self) -> list[MatrixRef]:
        """Every matrix in `weights`. A leaf operation reads only the first."""
        return tensor_map.leaves(self.weights, MatrixRef)

    @property
    def name(self) -> str:
        """The name that checks and profiles show. A plain matrix product has the name of its GGUF tensor."""
        if self.op == "glu":
            return "swiglu_exps" if self.top_k else "swiglu"
        if self.op not in _PRODUCT_OPS:
            return self.op
        tensor = self.matrices[0].tensors[0].name.split(".")[-2]
        if tensor == "token_embd":  # With tied embeddings, the LM head reads this tensor too.
            return "embed" if self.op == "embedding" else "output"
        return tensor

    def with_matrices(self, load: Callable[[MatrixRef], Matrix]) -> tuple[Any, ...]:
        """Return `weights` with real matrices, ready to pass to a kernel set."""
        return tensor_map.map_leaves(self.weights, MatrixRef, load)


class _Recorder(Kernels):
    """Runs the default operations, but never evaluates their lazy results."""

    name = "recorder"

    def __init__(self) -> None:
        self.calls: list[OpCall] = []
        self.states: list[LayerState] = []
        self._state_index, self._inside_leaf = 0, False
        for op in (*_COMPOSITE_OPS, *_LEAF_OPS):
            setattr(self, op, partial(self._call, op, getattr(self, op)))

    def load(self, *tensors: Tensor) -> Matrix:
        raise NotImplementedError("the recorder reads no matrices")

    def _call(self, op: str, run: Callable[..., object], x: mx.array, *arguments: Any) -> object:
        if self._inside_leaf:
            return run(x, *arguments)
        if op == "attention_block":
            _, (state,), _ = arguments
            self._state_index = self.states.index(state)
        weights = tuple(argument for argument in arguments if is_dataclass(argument) or isinstance(argument, float))
        top_k = next((argument.experts.shape[1] for argument in arguments if isinstance(argument, Route)), None)
        self.calls.append(OpCall(op, x.shape[1:], weights, top_k, self._state_index))
        self._inside_leaf = op in _LEAF_OPS
        result = run(x, *arguments)
        self._inside_leaf = False
        return result


def record_forward(checkpoint: Checkpoint) -> list[OpCall]:
    """List the operations of one decode step, in the order in which they are called."""
    recorder, vector = _Recorder(), partial(load_vector, checkpoint)
    weights = tensor_map.filled(checkpoint.tensor_map, lambda g: MatrixRef(g, checkpoint.tensors_of(g)), vector)
    with mx.stream(recorder.stream):
        recorder.states = [recorder.state(attn) for attn in weights.stateful_attention]
        for state in recorder.states:
            state.reserve(1)
        forward(recorder, weights, Batch.of_positions(0, 1), caches_by_layer(weights, [recorder.states]))
    return recorder.calls
