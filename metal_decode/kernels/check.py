"""Holds each operation of a kernel set to `reference`, on a model's own matrices."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from metal_decode.formats.checkpoint import Checkpoint, Tensor
from metal_decode.kernels import apple
from metal_decode.kernels.base import AttentionWeights, Kernels
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.kernels.weights import Layer, Weights, layer_groups, load_layer
from metal_decode.results.record import Check

# Token counts that take each path of every set: a long prompt, a short one, and one step.
PASSES = (13, 3, 1)
_SAMPLED_ROWS = 512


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
        self._config = checkpoint.config
        self._kernels = kernels
        self._reference = ReferenceKernels(checkpoint.config)
        self._passes = passes
        self._random = np.random.default_rng(0)

    def run(self, weights: Weights) -> Iterator[Check]:
        yield self._embed(weights)
        seen = set()
        for index, layer in enumerate(weights.layers):
            exact = load_layer(self._checkpoint, index, self._reference.load)
            operations = (self._attention, self._attn_output, self._swiglu, self._ffn_down)
            for operation, group in zip(operations, layer_groups(self._checkpoint, index), strict=True):
                name = f"{operation.__name__.lstrip('_')} {'+'.join(tensor.type for tensor in group)}"
                if name not in seen:
                    seen.add(name)
                    yield measure(name, *operation(layer, exact), self._kernels.tolerance)
        yield self._output(weights)

    def _embed(self, weights: Weights) -> Check:
        table = self._checkpoint.tensors["token_embd.weight"]
        tokens = self._sample(table, sum(self._passes))
        got = self._in_passes(lambda rows: self._kernels.embed(mx.array(tokens[rows]), weights.token_embd))
        return measure(f"embed {table.type}", got, table.take(tokens).dequantize(), self._kernels.tolerance)

    def _output(self, weights: Weights) -> Check:
        matrix, x, norm = self._checkpoint.output, self._inputs(self._config.width), weights.output_norm
        sample = self._sample(matrix, _SAMPLED_ROWS)
        expected = self._exactly(lambda: self._reference.project(x, norm, (matrix.take(sample),)))
        got = self._in_passes(lambda rows: self._kernels.project(x[rows], norm, weights.output))
        return measure(f"output {matrix.type}", got[:, sample], expected, self._kernels.tolerance)

    def _attn_output(self, layer: Layer, exact: Layer) -> tuple[np.ndarray, np.ndarray]:
        return self._project_add(layer.attn_output, exact.attn_output)

    def _ffn_down(self, layer: Layer, exact: Layer) -> tuple[np.ndarray, np.ndarray]:
        return self._project_add(layer.ffn_down, exact.ffn_down)

    def _project_add(self, loaded: object, exact: tuple[Tensor, ...]) -> tuple[np.ndarray, np.ndarray]:
        x = self._inputs(exact[0].shape[1])
        product = self._exactly(lambda: self._reference.multiply(x, exact))
        residual = np.roll(product, 1)  # Of the product's size, so that neither hides the other.
        got = self._in_passes(lambda rows: self._kernels.project_add(x[rows], loaded, mx.array(residual[rows])))
        return got, residual + product

    def _swiglu(self, layer: Layer, exact: Layer) -> tuple[np.ndarray, np.ndarray]:
        x, norm = self._inputs(self._config.width), self._gentle_norm(exact.ffn_gate_up)
        expected = self._exactly(lambda: self._reference.swiglu(x, norm, exact.ffn_gate_up))
        return self._in_passes(lambda rows: self._kernels.swiglu(x[rows], norm, layer.ffn_gate_up)), expected

    def _attention(self, layer: Layer, exact: Layer) -> tuple[np.ndarray, np.ndarray]:
        config, kernels, count = self._config, self._kernels, sum(self._passes)
        x, own = self._inputs(config.width), exact.attention
        gentle = AttentionWeights(
            norm=self._gentle_norm(own.qkv[:2]),
            qkv=own.qkv,
            bias=None if own.bias is None else self._near(0.0, own.bias.size),
            q_norm=None if own.q_norm is None else self._near(1.0, config.head_size),
            k_norm=None if own.k_norm is None else self._near(1.0, config.head_size),
        )
        empty = (2, config.kv_heads, count, config.head_size)
        expected = self._exactly(
            lambda: self._reference.attention(x, gentle, mx.zeros(empty), self._reference.positions(0, count, count))[0]
        )
        loaded, cache = replace(gentle, qkv=layer.attention.qkv), mx.zeros(empty, kernels.cache_dtype)

        def attend(rows: slice) -> mx.array:
            nonlocal cache
            at = kernels.positions(rows.start, rows.stop - rows.start, count)
            heads, cache = kernels.attention(x[rows], loaded, cache, at)
            return heads

        return self._in_passes(attend), expected

    def _gentle_norm(self, matrices: tuple[Tensor, ...]) -> mx.array:
        """A norm weight that keeps the outputs of these matrices' strongest rows near 1.

        With a model's own, random inputs can give scores so sharp that softmax magnifies mere rounding.
        """
        rows = np.concatenate([matrix.take(self._sample(matrix, _SAMPLED_ROWS)).dequantize() for matrix in matrices])
        gain = float(np.sqrt(np.square(rows, dtype=np.float64).sum(axis=1).max()))
        return mx.array(np.array(self._near(1.0, self._config.width)) / (gain or 1.0))

    def _near(self, centre: float, size: int) -> mx.array:
        return mx.array(self._random.uniform(centre - 0.5, centre + 0.5, size).astype(np.float32))

    def _inputs(self, width: int) -> mx.array:
        return mx.array(self._random.standard_normal((sum(self._passes), width), np.float32))

    def _sample(self, matrix: Tensor, count: int) -> np.ndarray:
        """Row indexes, ending with the last row, which a ragged tile would miss."""
        return np.append(self._random.integers(0, matrix.shape[0], count - 1), matrix.shape[0] - 1).astype(np.uint32)

    def _exactly(self, compute: Callable[[], mx.array]) -> np.ndarray:
        with mx.stream(self._reference.stream):
            return np.array(compute())

    def _in_passes(self, compute: Callable[[slice], mx.array]) -> np.ndarray:
        ends = np.cumsum(self._passes).tolist()
        with mx.stream(self._kernels.stream):
            parts = [compute(slice(end - count, end)) for count, end in zip(self._passes, ends, strict=True)]
            return np.concatenate([np.array(part.astype(mx.float32)) for part in parts])
