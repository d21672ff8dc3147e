"""Racing the `metal` kernels on a model's own matrices: each kernel on its own, and then whole passes against `mlx`."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import mlx.core as mx
import numpy as np

from metal_decode.engine import microbench
from metal_decode.engine.recorder import record_forward
from metal_decode.formats.checkpoint import Checkpoint, Tensor
from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels.metal import MATVEC_TOKENS, MetalKernels, attention_kernel, launch
from metal_decode.kernels.metal.tuning import ROWS, WIDE_ROWS, Launch, Tuning, key, kind_of
from metal_decode.model import Model
from metal_decode.utils import progress

WIDTHS = tuple(range(1, MATVEC_TOKENS + 1))

_STREAM_BYTES = 128 << 20  # Of one kind of matrix: enough to overflow any Apple chip's last-level cache.
_HASTE = 5  # Chains of 10 ms, since the GPU stays warm between them.
_MARGIN = 0.98  # What another launch must take of the best time so far, so that noise does not choose.
_PASSES = 5
_WIDE_TOKENS, _TILE_TOKENS = 4, 32


@dataclass(frozen=True)
class TuningCase:
    """One kernel, and the model's matrices of one kind."""

    kernel: str
    operation: str
    spec: AttentionSpec | None
    groups: list[tuple[Tensor, ...]]

    @property
    def kinds(self) -> list[str]:
        return [kind_of(tensor) for tensor in self.groups[0]]


_Heat = Callable[[TuningCase, Launch], list[Launch]]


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
    """What a step dispatches, or without `fused` a prompt. Those with the most bytes come first."""
    found: dict[str, TuningCase] = {}
    for kernel, operation, spec, group in _calls(checkpoint, fused):
        if group[0].type in launch.TYPES and not group[0].shape[2:]:
            found.setdefault(key(kernel, *map(kind_of, group)), TuningCase(kernel, operation, spec, [])).groups.append(
                group
            )
    return sorted(found.values(), key=lambda case: -sum(t.data.size for group in case.groups for t in group))


def launch_s(case: TuningCase, kernels: MetalKernels, count: int) -> float:
    some = case.groups[: -(-_STREAM_BYTES // sum(tensor.data.size for tensor in case.groups[0]))]
    x = mx.array(np.random.default_rng(0).standard_normal((count, some[0][0].shape[1]), np.float32))
    return microbench.chain_s(
        [microbench.standalone_op(kernels, case.operation, x, group, case.spec) for group in some], x, _HASTE
    )


def _rows(case: TuningCase, best: Launch) -> list[Launch]:
    return [replace(best, rows=rows) for rows in ROWS[case.kernel]]


def _norms(case: TuningCase, best: Launch) -> list[Launch]:
    return [] if case.operation == "linear_add" else [replace(best, fused_norm=False)]


def _wide_rows(case: TuningCase, best: Launch) -> list[Launch]:
    return [replace(best, wide_rows=rows) for rows in (*WIDE_ROWS[case.kernel], 0)]


def _tiles(case: TuningCase, best: Launch) -> list[Launch]:
    return [replace(best, tiled=False)]


def _tuned(
    tuning: Tuning, title: str, entrants: Sequence[TuningCase], count: int, heats: Sequence[_Heat], seconds: float
) -> Tuning:
    """In each heat, the best launch so far meets its variants. Cases that there is no time for keep the default."""
    deadline = time.monotonic() + seconds
    with progress.task(f"Racing {title}", len(entrants)) as advance:
        for case in entrants:
            if time.monotonic() < deadline:
                tuning = _tuned_case(tuning, case, count, heats)
            advance(1)
    return tuning


def _tuned_case(tuning: Tuning, case: TuningCase, count: int, heats: Sequence[_Heat]) -> Tuning:
    name, upload = key(case.kernel, *case.kinds), cache(launch.QuantBlocks.of)
    timed = cache(lambda way: launch_s(case, MetalKernels(tuning.with_launch(name, way), upload), count))
    best = replace(tuning, disabled=frozenset()).of(case.kernel, *case.kinds)
    for heat in heats:
        for way in heat(case, best):
            if timed(best) * _MARGIN > timed(way):
                best = way
    return tuning.with_launch(name, best)


def tune_steps(checkpoint: Checkpoint, tuning: Tuning) -> Tuning:
    return _tuned(tuning, "each kernel's launches", cases(checkpoint), 1, [_rows, _norms], seconds=15)


def tune_optional(checkpoint: Checkpoint, tuning: Tuning, name: str) -> Tuning:
    if name == "tile":
        return _tuned(tuning, "tiles against MLX's matmul", cases(checkpoint, False), _TILE_TOKENS, [_tiles], seconds=5)
    own = [case for case in cases(checkpoint) if name == f"wide {case.kernel}"]
    return _tuned(tuning, f"the {name} kernel", own, _WIDE_TOKENS, [_wide_rows], seconds=4)


def pass_ms(model: Model, width: int) -> float:
    """The median, which leaves out the first pass's compiling."""
    sequence, times_ns = model.sequence(), []
    for _ in range(_PASSES):
        start_ns = time.perf_counter_ns()
        mx.eval(model((sequence, [0] * width), all_logits=True))
        times_ns.append(time.perf_counter_ns() - start_ns)
    return statistics.median(times_ns) / 1e6


def batch_invariant_widths(model: Model, vocab_size: int) -> list[int]:
    """The widths at which a pass, and a step after part of it was taken back, gave the bits of single steps."""
    before, tokens = np.random.default_rng(0).integers(0, vocab_size, (2, max(WIDTHS))).tolist()
    sequence = model.sequence()
    mx.eval(model((sequence, before)))
    sequence.snapshot()
    steps = np.concatenate([np.array(model((sequence, [token]))) for token in tokens])
    found = []
    for width in WIDTHS:
        sequence.rewind(len(before))
        wide = np.array(model((sequence, tokens[:width]), all_logits=True))
        sequence.rewind(len(before) + width - 1)
        again = np.array(model((sequence, tokens[width - 1 : width])))
        if np.array_equal(wide, steps[:width]) and np.array_equal(again, wide[-1:]):
            found.append(width)
    return found
