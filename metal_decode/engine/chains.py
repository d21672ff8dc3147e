"""Timing operations that are too short to time alone."""

import time
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from metal_decode.formats import layers
from metal_decode.formats.checkpoint import Tensor
from metal_decode.kernels.base import Attention, Ffn, Kernels, Norm
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.matrix import Matrix

SHORTEST_S = 0.05  # A GPU needs tens of milliseconds to raise its clocks, and each wait for it has a latency.
_TIMES = 5
_LONGEST = 1 << 14

Link = Callable[[mx.array], mx.array]


def seconds_each(prepare: Callable[[int], Callable[[], object]], haste: int = 1) -> float:
    """The best time for one unit of work. `prepare(count)` is off the clock, and returns what does so many.

    The count doubles until a run is long enough. Those runs are the warm-up. `haste` divides that length, for a
    device that is warm already.
    """

    def timed_s(count: int) -> float:
        run = prepare(count)
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    count, shortest_s = 1, SHORTEST_S / haste
    while True:
        if timed_s(count) >= shortest_s or count >= _LONGEST:
            best_s = min(timed_s(count) for _ in range(_TIMES))
            if best_s >= shortest_s or count >= _LONGEST:  # The first run may only have been compiling.
                return best_s / count
        count *= 2


def through(links: Sequence[Link], x: mx.array) -> mx.array:
    for link in links:
        x = link(x)
    return x


def chain_s(links: list[Link], start: mx.array, haste: int = 1) -> float:
    """The time for one turn through the links. Each reads the last one's output, so no two can overlap."""

    def prepare(turns: int) -> Callable[[], object]:
        end = through(links * turns, start)
        return lambda: mx.eval(end)

    return seconds_each(prepare, haste)


def _shaped(last: mx.array, shape: tuple[int, ...]) -> mx.array:
    """An input from the last link's output: a view of it, where it is large enough."""
    size = shape[0] * shape[1]
    flat = last.reshape(-1) if last.size >= size else mx.tile(last.reshape(-1), -(-size // last.size))
    return flat[:size].reshape(shape).astype(mx.float32)


def _after(last: mx.array, x: mx.array) -> mx.array:
    """`x`, once `last` is ready. Unfused, a residual would chain only the sums, and not the products."""
    return x + 0 * last[:1, :1]


def project_add(kernels: Kernels, x: mx.array, matrix: Matrix, height: int) -> Link:
    def run(last: mx.array) -> mx.array:
        own = x if kernels.adds_within(matrix) else _after(last, x)
        return kernels.project_add(own, matrix, _shaped(last, (x.shape[0], height)))

    return run


def project(kernels: Kernels, x: mx.array, matrix: Matrix, norm: Norm) -> Link:
    return lambda last: kernels.project(_shaped(last, x.shape), matrix, norm)


def glu(kernels: Kernels, x: mx.array, ffn: Ffn) -> Link:
    return lambda last: kernels.glu(_shaped(last, x.shape), ffn)


def qkv(kernels: Kernels, x: mx.array, mixer: Attention, at: Batch) -> Link:
    def run(last: mx.array) -> mx.array:
        q, kv = kernels.qkv(_shaped(last, x.shape), mixer, at)
        return mx.depends([q], kv)[0]  # Or, unfused, the keys and values would not be finished.

    return run


def link(kernels: Kernels, name: str, x: mx.array, tensors: Sequence[Tensor], spec: layers.AttentionSpec) -> Link:
    """An operation on these matrices and inputs like `x`, which depends on what the same operation gave before."""
    matrix, norm = kernels.load(*tensors), layers.Norm(mx.array(np.ones(x.shape[1], np.float32)), 1e-5)
    if name == "multiply":
        return lambda last: matrix(_after(last, x))
    if name == "project_add":
        return project_add(kernels, x, matrix, tensors[0].shape[0])
    if name == "project":
        return project(kernels, x, matrix, norm)
    if name == "swiglu":
        return glu(kernels, x, layers.Ffn(norm, matrix, matrix))
    mixer, at = layers.Attention(spec, norm, matrix, None), Batch.of_positions(0, x.shape[0])
    if name == "qkv":
        return qkv(kernels, x, mixer, at)
    state = kernels.state(spec)
    state.reserve(at.count)
    return lambda last: kernels.mix(_shaped(last, x.shape), mixer, [state], at)
