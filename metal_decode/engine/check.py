"""Holds each operation of a kernel set to `reference`, on a model's own matrices."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from metal_decode.findings import Check
from metal_decode.formats.checkpoint import Checkpoint, Tensor
from metal_decode.formats.plan import Group, LayerPlan
from metal_decode.kernels import apple
from metal_decode.kernels.base import Attention, Ffn, Kernels, Layer, Norm
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.model.weights import Weights

# Token counts that take each path of every set: a long prompt, a short one, and one step.
PASSES = (13, 3, 1)
_SAMPLED_ROWS = 512

_Pair = tuple[np.ndarray, np.ndarray]  # What the set gave, and what `reference` did.


def measure(name: str, got: np.ndarray, expected: np.ndarray, tolerance: float) -> Check:
    """The largest error, relative to the largest expected value, so that one wrong row shows."""
    with np.errstate(all="ignore"):
        error = float(np.abs(got - expected).max() / max(np.abs(expected).max(), 1e-30))
    return Check(name, error if np.isfinite(error) else None, tolerance, passed=error <= tolerance)


def check_operations(
    checkpoint: Checkpoint, kernels: Kernels, weights: Weights, passes: tuple[int, ...] = PASSES
) -> list[Check]:
    """One check for each operation and each mix of types that it meets in this model."""
    with apple.exact_float32():
        return list(_Checker(checkpoint, kernels, passes).run(weights))


class _Checker:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, passes: tuple[int, ...]) -> None:
        self._checkpoint = checkpoint
        self._kernels = kernels
        self._reference = ReferenceKernels()
        self._passes = passes
        self._count = sum(passes)
        self._random = np.random.default_rng(0)

    def run(self, weights: Weights) -> Iterator[Check]:
        yield self._embed(weights)
        seen = set()
        for plan, layer in zip(self._checkpoint.plan.layers, weights.layers, strict=True):
            for operation, group, compute in self._operations(plan, layer):
                tensors = self._checkpoint.tensors_of(group)
                name = f"{operation} {'+'.join(tensor.type for tensor in tensors)}"
                if (kind := (name, layer.mixer.spec, tensors[0].shape)) not in seen:
                    seen.add(kind)
                    yield measure(name, *compute(tensors), self._kernels.tolerance)
        yield self._output(weights)

    def _operations(
        self, plan: LayerPlan, layer: Layer
    ) -> Iterator[tuple[str, Group, Callable[[tuple[Tensor, ...]], _Pair]]]:
        yield "attention", plan.mixer.qkv, lambda tensors: self._mix(layer.mixer, tensors)
        yield "attn_output", plan.mixer_out, lambda tensors: self._project_add(layer.mixer_out, tensors)
        yield "swiglu", plan.ffn.gate_up, lambda tensors: self._glu(layer.ffn, tensors)
        yield "ffn_down", plan.ffn.down, lambda tensors: self._project_add(layer.ffn.down, tensors)

    def _embed(self, weights: Weights) -> Check:
        (table,) = self._checkpoint.tensors_of(self._checkpoint.plan.embed)
        tokens = self._sample(table, self._count)
        got = self._in_passes(lambda rows: weights.embed.rows(mx.array(tokens[rows])))
        return measure(f"embed {table.type}", got, table.take(tokens).dequantize(), self._kernels.tolerance)

    def _output(self, weights: Weights) -> Check:
        (matrix,) = self._checkpoint.tensors_of(self._checkpoint.plan.output)
        x, norm, sample = self._to_norm(matrix), weights.output_norm, self._sample(matrix, _SAMPLED_ROWS)
        expected = self._exactly(lambda ops: ops.project(x, ops.load(matrix.take(sample)), norm))
        got = self._in_passes(lambda rows: self._kernels.project(x[rows], weights.output, norm))
        return measure(f"output {matrix.type}", got[:, sample], expected, self._kernels.tolerance)

    def _project_add(self, matrix: Matrix, tensors: tuple[Tensor, ...]) -> _Pair:
        x = mx.array(self._inputs(tensors[0]))
        product = self._exactly(lambda ops: ops.load(*tensors)(x))
        residual = np.roll(product, 1)  # Of the product's size, so that neither hides the other.
        got = self._in_passes(lambda rows: self._kernels.project_add(x[rows], matrix, mx.array(residual[rows])))
        return got, residual + product

    def _glu(self, ffn: Ffn, tensors: tuple[Tensor, ...]) -> _Pair:
        x, gentle = self._to_norm(tensors[0]), replace(ffn, norm=self._gentle(ffn.norm, tensors))
        expected = self._exactly(lambda ops: ops.glu(x, replace(gentle, gate_up=ops.load(*tensors))))
        return self._in_passes(lambda rows: self._kernels.glu(x[rows], gentle)), expected

    def _mix(self, mixer: Attention, tensors: tuple[Tensor, ...]) -> _Pair:
        x, gentle = self._to_norm(tensors[0]), replace(mixer, norm=self._gentle(mixer.norm, tensors[:2]))
        if mixer.bias is not None:
            gentle = replace(gentle, bias=self._near(0.0, mixer.bias.size))
        if mixer.head_norms:
            q_norm, k_norm = (replace(norm, weight=self._near(1.0, norm.weight.size)) for norm in mixer.head_norms)
            gentle = replace(gentle, head_norms=(q_norm, k_norm))

        def mixing(ops: Kernels, own: Attention) -> Callable[[slice], mx.array]:
            with mx.stream(ops.stream):
                state = ops.state(own.spec)
                state.reserve(self._count)
            return lambda rows: ops.mix(x[rows], own, [state], Batch.of_positions(rows.start, rows.stop - rows.start))

        expected = self._exactly(
            lambda ops: mixing(ops, replace(gentle, qkv=ops.load(*tensors)))(slice(0, self._count))
        )
        return self._in_passes(mixing(self._kernels, gentle)), expected

    def _gentle(self, norm: Norm, matrices: tuple[Tensor, ...]) -> Norm:
        """A norm that keeps the outputs of these matrices' strongest rows near 1.

        With a model's own, random inputs can give scores so sharp that softmax magnifies mere rounding.
        """
        rows = np.concatenate([matrix.take(self._sample(matrix, _SAMPLED_ROWS)).dequantize() for matrix in matrices])
        gain = float(np.sqrt(np.square(rows, dtype=np.float64).sum(axis=1).max()))
        return replace(norm, weight=mx.array(np.array(self._near(1.0, norm.weight.size)) / (gain or 1.0)))

    def _near(self, centre: float, size: int) -> mx.array:
        return mx.array(self._random.uniform(centre - 0.5, centre + 0.5, size).astype(np.float32))

    def _inputs(self, matrix: Tensor) -> np.ndarray:
        return self._random.standard_normal((self._count, matrix.shape[1]), np.float32)

    def _to_norm(self, matrix: Tensor) -> mx.array:
        """Tokens of several sizes: in a small one, the norm's epsilon matters."""
        return mx.array(self._inputs(matrix) * np.resize(np.array([1, 1e-3, 1e3], np.float32), (self._count, 1)))

    def _sample(self, matrix: Tensor, count: int) -> np.ndarray:
        """Row indexes, ending with the last row, which a ragged tile would miss."""
        return np.append(self._random.integers(0, matrix.shape[0], count - 1), matrix.shape[0] - 1).astype(np.uint32)

    def _exactly(self, compute: Callable[[Kernels], mx.array]) -> np.ndarray:
        with mx.stream(self._reference.stream):
            return np.array(compute(self._reference))

    def _in_passes(self, compute: Callable[[slice], mx.array]) -> np.ndarray:
        ends = np.cumsum(self._passes).tolist()
        with mx.stream(self._kernels.stream):
            parts = [compute(slice(end - count, end)) for count, end in zip(self._passes, ends, strict=True)]
            return np.concatenate([np.array(part.astype(mx.float32)) for part in parts])
