"""The autotuner's measurements: each `metal` kernel's launches on a model's matrices, and whole forward passes."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np

from metal_decode.engine import microbench
from metal_decode.engine.recorder import record_forward
from metal_decode.formats.checkpoint import Checkpoint, Tensor
from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels.metal import MATVEC_TOKENS, MetalKernels, attention_kernel, launch
from metal_decode.kernels.metal.tuning import ROWS, WIDE_ROWS, Tuning, key, kind_of
from metal_decode.model import Model
from metal_decode.utils import progress

WIDTHS = tuple(range(1, MATVEC_TOKENS + 1))

_STREAM_BYTES = 128 << 20  # Each timing reads this much, to overflow any Apple chip's last-level cache.
_SHORTEN_BY = 5  # Chains of 10 ms are enough, since the GPU stays warm between them.
_MARGIN = 0.98  # A launch must take less than this fraction of the best time to win, so that noise does not decide.
_PASSES = 5
_WIDE_TOKENS, _TILE_TOKENS = 4, 32


@dataclass(frozen=True)
class TuningCase:
    """One kernel, and the model's matrices of one type and shape that it reads."""

    kernel: str
    operation: str
    spec: AttentionSpec | None
    groups: list[tuple[Tensor, ...]]

    @property
    def kinds(self) -> list[str]:
        return [kind_of(tensor) for tensor in self.groups[0]]


def _calls(checkpoint: Checkpoint, fused: bool) -> Iterator[tuple[str, str, AttentionSpec | None, tuple[Tensor, ...]]]:
    """Yield the Metal kernel, the operation, the attention spec and the tensors of each matrix product."""
    for call in record_forward(checkpoint):
        if call.op not in ("qkv", "route", "glu", "out_proj_add", "norm_linear", "linear"):
            continue
        tensors = call.matrices[0].tensors
        types = {tensor.type for tensor in tensors}
        can_fuse = fused and types <= set(launch.TYPES)
        if can_fuse and call.op == "qkv" and attention_kernel(call.weights[0]) == "qkv":
            yield "qkv", "qkv", call.weights[0].spec, tensors
        elif can_fuse and call.op == "glu" and len(types) == 1:
            yield "swiglu", "swiglu", None, tensors
        elif call.name != "output":
            yield from (("project", "linear_add" if fused else "linear", None, (tensor,)) for tensor in tensors)
        elif fused:  # A prefill runs the LM head on its last token only.
            yield "project", "norm_linear", None, tensors


def cases(checkpoint: Checkpoint, fused: bool = True) -> list[TuningCase]:
    """List the cases of a decode step, or of a prefill if not `fused`. The cases with the most bytes come first."""
    by_key: dict[str, TuningCase] = {}
    for kernel, operation, spec, group in _calls(checkpoint, fused):
        if group[0].type in launch.TYPES and not group[0].shape[2:]:  # MoE experts keep the default launches.
            case = by_key.setdefault(key(kernel, *map(kind_of, group)), TuningCase(kernel, operation, spec, []))
            case.groups.append(group)
    return sorted(by_key.values(), key=lambda case: -sum(t.data.size for group in case.groups for t in group))


def launch_s(case: TuningCase, kernels: MetalKernels, n_tokens: int) -> float:
    groups = case.groups[: -(-_STREAM_BYTES // sum(tensor.data.size for tensor in case.groups[0]))]
    x = mx.array(np.random.default_rng(0).standard_normal((n_tokens, groups[0][0].shape[1]), np.float32))
    links = [microbench.standalone_op(kernels, case.operation, x, group, case.spec) for group in groups]
    return microbench.chain_s(links, x, _SHORTEN_BY)


def _changes(case: TuningCase, n_tokens: int) -> list[dict[str, Any]]:
    """List the changes to a `Launch` that are worth timing on this many tokens."""
    if n_tokens > MATVEC_TOKENS:
        return [{"tiled": False}]
    if n_tokens > 1:
        return [{"wide_rows": rows} for rows in (*WIDE_ROWS[case.kernel], 0)]
    changes = [{"rows": rows} for rows in ROWS[case.kernel]]
    return changes if case.operation == "linear_add" else [*changes, {"fused_norm": False}]


def _tune_case(tuning: Tuning, case: TuningCase, n_tokens: int) -> Tuning:
    """Try each change on the best launch so far, and keep it if it is faster."""
    name, upload = key(case.kernel, *case.kinds), cache(launch.QuantBlocks.of)
    time_s = cache(lambda config: launch_s(case, MetalKernels(tuning.with_launch(name, config), upload), n_tokens))
    best = replace(tuning, disabled=frozenset()).of(case.kernel, *case.kinds)
    for change in _changes(case, n_tokens):
        if time_s(best) * _MARGIN > time_s(candidate := replace(best, **change)):
            best = candidate
    return tuning.with_launch(name, best)


def _tune(tuning: Tuning, title: str, to_tune: Sequence[TuningCase], n_tokens: int, seconds: float) -> Tuning:
    """Tune cases until the time is up. The remaining cases keep their launches."""
    deadline = time.monotonic() + seconds
    with progress.task(f"Tuning {title}", len(to_tune)) as advance:
        for case in to_tune:
            if time.monotonic() < deadline:
                tuning = _tune_case(tuning, case, n_tokens)
            advance(1)
    return tuning


def tune_steps(checkpoint: Checkpoint, tuning: Tuning) -> Tuning:
    return _tune(tuning, "each kernel's launches", cases(checkpoint), 1, seconds=15)


def tune_optional(checkpoint: Checkpoint, tuning: Tuning, name: str) -> Tuning:
    if name == "tile":
        return _tune(tuning, "the tile kernel", cases(checkpoint, fused=False), _TILE_TOKENS, seconds=5)
    matching = [case for case in cases(checkpoint) if name == f"wide {case.kernel}"]
    return _tune(tuning, f"the {name} kernel", matching, _WIDE_TOKENS, seconds=4)


def pass_ms(model: Model, width: int) -> float:
    """Return the median time of a forward pass. A median leaves out the first pass, which compiles."""
    sequence, times_ns = model.sequence(), []
    for _ in range(_PASSES):
        start_ns = time.perf_counter_ns()
        mx.eval(model((sequence, [0] * width), all_logits=True))
        times_ns.append(time.perf_counter_ns() - start_ns)
    return statistics.median(times_ns) / 1e6


def batch_invariant_widths(model: Model, vocab_size: int) -> list[int]:
    """Return the widths at which a pass, and a step after a rewind into it, match single steps bit for bit."""
    prompt, tokens = np.random.default_rng(0).integers(0, vocab_size, (2, max(WIDTHS))).tolist()
    sequence = model.sequence()
    mx.eval(model((sequence, prompt)))
    sequence.snapshot()
    steps = np.concatenate([np.array(model((sequence, [token]))) for token in tokens])

    def is_invariant(width: int) -> bool:
        sequence.rewind(len(prompt))
        batched = np.array(model((sequence, tokens[:width]), all_logits=True))
        sequence.rewind(len(prompt) + width - 1)
        after_rewind = np.array(model((sequence, tokens[width - 1 : width])))
        return np.array_equal(batched, steps[:width]) and np.array_equal(after_rewind, batched[-1:])

    return list(filter(is_invariant, WIDTHS))
