"""Timing operations that are too short to time alone."""

import math
import time
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from metal_decode.formats import layers
from metal_decode.formats.checkpoint import Tensor
from metal_decode.kernels.base import Attention, DeltaNet, End, Ffn, Kernels, Norm, Route, Router
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.state import KvCache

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


def _shaped(last: mx.array, shape: tuple[int, ...], dtype: mx.Dtype = mx.float32) -> mx.array:
    """An input from the last link's output: a view of it, where it is large enough."""
    size = math.prod(shape)
    flat = last.reshape(-1) if last.size >= size else mx.tile(last.reshape(-1), -(-size // last.size))
    return flat[:size].reshape(shape).astype(dtype)


def _after(last: mx.array, x: mx.array) -> mx.array:
    """`x`, once `last` is ready. Unfused, a residual would chain only the sums, and not the products."""
    return x + 0 * last.reshape(-1)[:1]


def join(kernels: Kernels, x: mx.array, end: End, height: int, route: Route | None = None) -> Link:
    within = kernels.adds_within(end.matrix) and end.norm is None and (route is not None or end.bias is None)
    return lambda last: kernels.join(x if within else _after(last, x), end, _shaped(last, (x.shape[0], height)), route)


def multiply(kernels: Kernels, x: mx.array, matrix: Matrix) -> Link:
    return lambda last: kernels.multiply(_shaped(last, x.shape), matrix)


def project(kernels: Kernels, x: mx.array, matrix: Matrix, norm: Norm) -> Link:
    return lambda last: kernels.project(_shaped(last, x.shape), matrix, norm)


def glu(kernels: Kernels, x: mx.array, ffn: Ffn, route: Route | None = None) -> Link:
    return lambda last: kernels.glu(_shaped(last, x.shape), ffn, route)


def route(kernels: Kernels, x: mx.array, router: Router) -> Link:
    return lambda last: kernels.route(_shaped(last, x.shape), router).weights


def attend(cache: KvCache, q: mx.array, kv: mx.array | None, at: Batch, sinks: mx.array | None) -> Link:
    return lambda last: cache.attend(_shaped(last, q.shape, q.dtype), kv, at, sinks)


def recur(kernels: Kernels, rows: mx.array, net: DeltaNet, before: Sequence[mx.array]) -> Link:
    return lambda last: kernels.recur(net, _after(last, rows), before)[0]


def qkv(kernels: Kernels, x: mx.array, mixer: Attention, at: Batch) -> Link:
    def run(last: mx.array) -> mx.array:
        q, *rest = kernels.qkv(_shaped(last, x.shape), mixer, at)
        assert q is not None
        others = [each for each in rest if each is not None]
        return mx.depends([q], others)[0]  # Or, unfused, those would not be finished.

    return run


def link(
    kernels: Kernels, name: str, x: mx.array, tensors: Sequence[Tensor], spec: layers.AttentionSpec | None
) -> Link:
    """An operation on these matrices and inputs like `x`, which depends on what the same operation gave before."""
    matrix, norm = kernels.load(*tensors), layers.Norm(mx.array(np.ones(x.shape[1], np.float32)), 1e-5)
    if name == "multiply":
        return lambda last: matrix(_after(last, x))
    if name == "project_add":
        return join(kernels, x, layers.End(matrix), tensors[0].shape[0])
    if name == "project":
        return project(kernels, x, matrix, norm)
    if name == "swiglu":
        return glu(kernels, x, layers.Ffn(norm, matrix, layers.End(matrix)))
    assert spec
    mixer, at = layers.Attention(spec, norm, matrix, None), Batch.of_positions(0, x.shape[0])
    if name == "qkv":
        return qkv(kernels, x, mixer, at)
    state = kernels.state(mixer)
    state.reserve(at.count)
    return lambda last: kernels.mix(_shaped(last, x.shape), mixer, [state], at)
