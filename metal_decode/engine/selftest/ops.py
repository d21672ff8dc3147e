"""Checks each operation of a kernel set against `reference`, on a model's own matrices and on random inputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import mlx.core as mx
import numpy as np

from metal_decode.engine.recorder import MatrixRef, OpCall, record_forward
from metal_decode.formats.checkpoint import Checkpoint, Tensor
from metal_decode.formats.tensor_map import TensorGroup, by_group
from metal_decode.kernels import apple
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.ops import Attention, Norm, Ops, Route
from metal_decode.kernels.recurrent_state import RecurrentState
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.model.weights import Weights
from metal_decode.utils.diagnostics import Check

_SAMPLED_ROWS = 512
_BLOCK_OPS = ("attention_block", "mlp_block")

_GotAndExpected = tuple[np.ndarray, np.ndarray]
_OnTokens = Callable[[slice], mx.array]  # Runs an operation on some of the input tokens.


def measure(name: str, got: np.ndarray, expected: np.ndarray, tolerance: float) -> Check:
    """The error is max |got - expected| / max |expected|, so that even one wrong row shows."""
    with np.errstate(all="ignore"):
        error = float(np.abs(got - expected).max() / max(np.abs(expected).max(), 1e-30))
    return Check(name, error if np.isfinite(error) else None, tolerance, passed=error <= tolerance)


def check_operations(
    checkpoint: Checkpoint,
    kernels: Kernels,
    weights: Weights,
    passes: tuple[int, ...] = (),
    loaded: Checkpoint | None = None,
) -> list[Check]:
    """Check each operation once for each combination of tensor types and shapes that it meets in this model.

    If `weights` hold only a part of the model, `loaded` is that part, and only its operations are checked.
    """
    matrices = by_group((loaded or checkpoint).tensor_map, weights)
    calls = [call for call in record_forward(checkpoint) if all(ref.group in matrices for ref in call.matrices)]
    with apple.exact_float32():
        return list(_Checker(calls, kernels, matrices, passes or kernels.checked_passes(checkpoint.tensor_map)).run())


def check_routing(checkpoint: Checkpoint, kernels: Kernels) -> list[Check]:
    """Check the model's first router, if it has one. This loads no experts."""
    calls = [call for call in record_forward(checkpoint) if call.op == "route"][:1]
    matrices = {ref.group: kernels.load(*ref.tensors) for call in calls for ref in call.matrices}
    with apple.exact_float32():
        return list(_Checker(calls, kernels, matrices, kernels.checked_passes(checkpoint.tensor_map)).run())


class _Checker:
    def __init__(
        self, calls: list[OpCall], kernels: Kernels, matrices: dict[TensorGroup, Any], passes: tuple[int, ...]
    ) -> None:
        self._calls, self._kernels, self._matrices, self._passes = calls, kernels, matrices, passes
        self._reference = ReferenceKernels()
        self._n_tokens = sum(passes)
        self._random = np.random.default_rng(0)

    def run(self) -> Iterator[Check]:
        seen = set()
        for call in filter(self._needs_check, self._calls):
            refs = call.matrices if call.op in _BLOCK_OPS else call.matrices[:1]
            tensors = [tensor for ref in refs for tensor in ref.tensors]
            name = f"{call.name} {'+'.join(tensor.type for tensor in tensors)}"
            key = name, getattr(call.weights[0], "spec", None), *(tensor.shape for tensor in tensors)
            if key not in seen:
                seen.add(key)
                compare = self._fused_block if call.op in _BLOCK_OPS else getattr(self, f"_{call.op}")
                got, expected = compare(call, refs[0].tensors)
                yield measure(name, got, expected, self._kernels.tolerance)

    def _needs_check(self, call: OpCall) -> bool:
        if call.op in _BLOCK_OPS:  # The default block only calls other operations, which have their own checks.
            return getattr(getattr(self._kernels, call.op), "__func__", None) is not getattr(Ops, call.op)
        return call.op not in ("qkv", "softcap")  # The check of `attention` runs `qkv`, and `softcap` reads no tensor.

    # One method for each operation. Each returns what the kernel set computed, and what was expected.

    def _fused_block(self, call: OpCall, tensors: Sequence[Tensor]) -> _GotAndExpected:
        """Compare a fused block with the same set's separate operations, each of which is checked against `reference`.

        Comparing with `reference` directly would fail whenever rounding flips a near-tie between two experts.
        """

        def added(block: Callable[..., mx.array], x: mx.array) -> np.ndarray:
            if call.op == "mlp_block":
                (weights,) = self._for_kernels(call)
                return self._in_passes(lambda rows: block(x[rows], weights) - x[rows])
            layers = [self._for_kernels(other)[0] for other in self._sharing_a_cache(call)]
            run = self._over_one_cache(self._kernels, block, layers, x)
            return self._in_passes(lambda rows: run(rows) - x[rows])

        unfused, x = partial(getattr(Ops, call.op), self._kernels), self._inputs(call)
        # Give the residual the magnitude of the block's output, so that neither hides an error in the other.
        x = mx.array(np.array(x) * (np.abs(added(unfused, x)).mean() or np.float32(1)))
        return added(getattr(self._kernels, call.op), x), added(unfused, x)

    def _embedding(self, call: OpCall, tensors: Sequence[Tensor]) -> _GotAndExpected:
        tokens, (table,) = self._sample_rows(tensors[0], self._n_tokens), self._for_kernels(call)
        got = self._in_passes(lambda rows: self._kernels.embedding(mx.array(tokens[rows]), table))
        return got, tensors[0].take(tokens).dequantize()

    def _attention(self, call: OpCall, tensors: Sequence[Tensor]) -> _GotAndExpected:
        x, calls = self._inputs_to_norm(call), self._sharing_a_cache(call)
        conditioned = [replace(c, weights=(self._well_conditioned_attention(c),)) for c in calls]
        loaded, exact = ([convert(c)[0] for c in conditioned] for convert in (self._for_kernels, self._for_reference))
        expected = self._on_reference(self._over_one_cache(self._reference, self._reference.attention, exact, x))
        return self._in_passes(self._over_one_cache(self._kernels, self._kernels.attention, loaded, x)), expected

    def _gated_delta_update(self, call: OpCall, tensors: Sequence[Tensor]) -> _GotAndExpected:
        """The epsilon is raised, because the norm would magnify the rounding of a head whose output is near zero."""
        projected, (net,) = self._inputs(call), self._for_kernels(call)
        net = replace(net, out_norm=replace(net.out_norm, epsilon=1e-4))

        def on(kernels: Kernels) -> _OnTokens:
            with mx.stream(kernels.stream):
                state = cast(RecurrentState, kernels.state(net))
            return lambda rows: state.run(projected[rows])

        return self._in_passes(on(self._kernels)), self._on_reference(on(self._reference))

    def _route(self, call: OpCall, tensors: Sequence[Tensor]) -> _GotAndExpected:
        """Compare the routing weights of the experts that the set chose, since a near-tie may go either way."""
        x, (router,) = self._inputs_to_norm(call), call.weights
        norm = self._well_conditioned(router.norm, tensors, router.logit_scale)
        all_experts = replace(self._for_reference(call)[0], norm=norm, top_k=tensors[0].shape[0], scales=None)
        with mx.stream(self._reference.stream):
            order, probabilities = map(np.array, self._reference.route(x, all_experts))
        expected = np.take_along_axis(probabilities, order.argsort(axis=1), axis=1)
        expected /= probabilities[:, : router.top_k].sum(axis=1, keepdims=True)
        if router.scales is not None:
            expected *= np.array(router.scales)
        loaded = replace(self._for_kernels(call)[0], norm=norm)
        both = self._in_passes(lambda rows: mx.stack(list(self._kernels.route(x[rows], loaded)), axis=1))
        experts, weights = both[:, 0].astype(int).clip(0, expected.shape[1] - 1), both[:, 1]
        return weights, np.take_along_axis(expected, experts, axis=1)

    def _glu(self, call: OpCall, tensors: Sequence[Tensor]) -> _GotAndExpected:
        x, route = self._inputs_to_norm(call), self._random_route(call.top_k, tensors[0])
        norm = self._well_conditioned(call.weights[0].norm, tensors)
        loaded, exact = (replace(convert(call)[0], norm=norm) for convert in (self._for_kernels, self._for_reference))
        expected = self._on_reference(lambda rows: self._reference.glu(x, exact, route(rows)))
        return self._in_passes(lambda rows: self._kernels.glu(x[rows], loaded, route(rows))), expected

    def _shared_expert_gate(self, call: OpCall, tensors: Sequence[Tensor]) -> _GotAndExpected:
        x, hidden = self._inputs_to_norm(call), self._inputs(call)
        (loaded, norm), (exact, _) = self._for_kernels(call), self._for_reference(call)
        norm = self._well_conditioned(norm, tensors)
        expected = self._on_reference(lambda rows: self._reference.shared_expert_gate(x, exact, norm, hidden))
        op = self._kernels.shared_expert_gate
        return self._in_passes(lambda rows: op(x[rows], loaded, norm, hidden[rows])), expected

    def _out_proj_add(self, call: OpCall, tensors: Sequence[Tensor]) -> _GotAndExpected:
        h, route = self._inputs(call), self._random_route(call.top_k, tensors[0])
        (loaded,), (exact,) = self._for_kernels(call), self._for_reference(call)
        zeros = mx.zeros((self._n_tokens, tensors[0].shape[-2]))
        product = self._on_reference(lambda rows: self._reference.out_proj_add(h, exact, zeros, route(rows)))
        residual = np.roll(product, 1)  # The same magnitude as the product, so neither hides an error in the other.
        op = self._kernels.out_proj_add
        got = self._in_passes(lambda rows: op(h[rows], loaded, mx.array(residual[rows]), route(rows)))
        return got, residual + product

    def _norm_linear(self, call: OpCall, tensors: Sequence[Tensor]) -> _GotAndExpected:
        x, (matrix, norm) = self._inputs_to_norm(call), self._for_kernels(call)
        got = self._in_passes(lambda rows: self._kernels.norm_linear(x[rows], matrix, norm))
        if call.name == "output":  # Dequantizing the whole LM head would take seconds.
            sample = self._sample_rows(tensors[0], _SAMPLED_ROWS)
            got, tensors = got[:, sample], [tensors[0].take(sample)]
        exact = self._reference.load(*tensors)
        return got, self._on_reference(lambda rows: self._reference.norm_linear(x, exact, norm))

    def _linear(self, call: OpCall, tensors: Sequence[Tensor]) -> _GotAndExpected:
        h, (loaded,), (exact,) = self._inputs(call), self._for_kernels(call), self._for_reference(call)
        got = self._in_passes(lambda rows: self._kernels.linear(h[rows], loaded))
        return got, self._on_reference(lambda rows: exact(h))

    # Weights.

    def _for_kernels(self, call: OpCall) -> tuple[Any, ...]:
        return call.with_matrices(lambda ref: self._matrices[ref.group])

    def _for_reference(self, call: OpCall) -> tuple[Any, ...]:
        return call.with_matrices(lambda ref: self._reference.load(*ref.tensors))

    def _sharing_a_cache(self, call: OpCall) -> list[OpCall]:
        """Return the call, after the call that fills its KV cache if that belongs to another layer."""
        first = next(other for other in self._calls if (other.op, other.state_index) == (call.op, call.state_index))
        return [call] if first is call else [first, call]

    def _well_conditioned_attention(self, call: OpCall) -> Attention:
        attn: Attention = call.weights[0]
        spec = attn.spec
        score_scale = spec.scale * spec.head_dim**0.5 * spec.rope.attn_factor**2
        q_norm, k_norm = (
            norm and replace(norm, weight=self._near(1.0, spec.head_dim, score_scale**-0.5))
            for norm in (attn.q_norm, attn.k_norm)
        )
        return replace(
            attn,
            norm=self._well_conditioned(attn.norm, cast(MatrixRef, attn.qkv).tensors[:2], spec.rope.attn_factor),
            bias=None if attn.bias is None else self._near(0.0, attn.bias.size),
            q_norm=q_norm,
            k_norm=k_norm,
            sinks=None if attn.sinks is None else self._near(0.0, spec.heads),
        )

    def _well_conditioned(self, norm: Norm, matrices: Sequence[Tensor], later_scale: float = 1.0) -> Norm:
        """Return a norm whose weights keep the outputs of these matrices' largest rows near 1.

        With a model's own norm, random inputs can give scores so large that softmax magnifies mere rounding.
        """
        rows = np.concatenate([m.take(self._sample_rows(m, _SAMPLED_ROWS)).dequantize() for m in matrices])
        gain = later_scale * float(np.sqrt(np.square(rows, dtype=np.float64).sum(axis=1).max()))
        return replace(norm, weight=self._near(1.0, norm.weight.size, 1 / (gain or 1.0)))

    # Inputs.

    def _near(self, centre: float, size: int, factor: float = 1.0) -> mx.array:
        return mx.array((self._random.uniform(centre - 0.5, centre + 0.5, size) * factor).astype(np.float32))

    def _inputs(self, call: OpCall) -> mx.array:
        return mx.array(self._random.standard_normal((self._n_tokens, *call.input_shape), np.float32))

    def _inputs_to_norm(self, call: OpCall) -> mx.array:
        """The tokens have several magnitudes, because a norm's epsilon matters only to a small one."""
        magnitudes = np.resize(np.array([1, 1e-3, 1e3], np.float32), (self._n_tokens, 1))
        return mx.array(np.array(self._inputs(call)) * magnitudes)

    def _random_route(self, top_k: int | None, stack: Tensor) -> Callable[[slice], Route | None]:
        """Use only a few experts, including the first and the last, so that `reference` dequantizes little."""
        if not top_k:
            return lambda rows: None
        candidates = np.linspace(0, stack.experts - 1, min(top_k + 1, stack.experts)).astype(np.uint32)
        experts = self._random.permuted(np.tile(candidates, (self._n_tokens, 1)), axis=1)[:, :top_k]
        weights = self._random.uniform(0.5, 1.5, experts.shape).astype(np.float32)
        return lambda rows: Route(mx.array(experts[rows]), mx.array(weights[rows]))

    def _sample_rows(self, matrix: Tensor, count: int) -> np.ndarray:
        """Return random row indexes, and the last row, which a kernel that mishandles a partial tile would miss."""
        return np.append(self._random.integers(0, matrix.row_count, count - 1), matrix.row_count - 1).astype(np.uint32)

    # Running.

    def _over_one_cache(
        self, kernels: Kernels, op: Callable[..., mx.array], layers: Sequence[Attention], x: mx.array
    ) -> _OnTokens:
        """Run `op` for each layer on the first layer's new cache, and return the last layer's result."""
        with mx.stream(kernels.stream):
            state = kernels.state(layers[0])
            state.reserve(self._n_tokens)

        def run(rows: slice) -> mx.array:
            batch = Batch.of_positions(rows.start, rows.stop - rows.start)
            *_, last = (op(x[rows], attn, [state], batch) for attn in layers)
            return last

        return run

    def _on_reference(self, compute: _OnTokens) -> np.ndarray:
        with mx.stream(self._reference.stream):
            return np.array(compute(slice(0, self._n_tokens)))

    def _in_passes(self, compute: _OnTokens) -> np.ndarray:
        ends = np.cumsum(self._passes).tolist()
        with mx.stream(self._kernels.stream):
            parts = [compute(slice(end - count, end)) for count, end in zip(self._passes, ends, strict=True)]
            return np.concatenate([np.array(part.astype(mx.float32)) for part in parts])
