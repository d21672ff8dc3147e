"""Microbenchmarks. An operation that is too short to time alone runs in a chain, where each waits for the last."""

import math
import time
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from metal_decode.formats import layers
from metal_decode.formats.checkpoint import Tensor
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.kv_cache import KVCache
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.ops import Attention, DeltaNet, Mlp, Norm, OutProj, Route, Router

SHORTEST_S = 0.05  # A GPU needs tens of milliseconds to raise its clocks, and each wait for it has a latency.
_REPEATS = 5
_MAX_COUNT = 1 << 14

ChainedOp = Callable[[mx.array], mx.array]


def seconds_each(prepare: Callable[[int], Callable[[], object]]) -> float:
    """Return the best time for one unit of work. `prepare(count)`, untimed, returns a function that does `count` units.

    The count doubles until a run lasts SHORTEST_S, and those runs are the warm-up.
    """

    def timed_s(count: int) -> float:
        run = prepare(count)
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    count = 1
    while True:
        if timed_s(count) >= SHORTEST_S or count >= _MAX_COUNT:
            best_s = min(timed_s(count) for _ in range(_REPEATS))
            if best_s >= SHORTEST_S or count >= _MAX_COUNT:  # The first run may only have been compiling.
                return best_s / count
        count *= 2


def through(links: Sequence[ChainedOp], x: mx.array) -> mx.array:
    for link in links:
        x = link(x)
    return x


def chain_s(links: list[ChainedOp], start: mx.array) -> float:
    """Time one run of all the links. Each link reads the previous one's output, so no two can overlap."""

    def prepare(repeats: int) -> Callable[[], object]:
        end = through(links * repeats, start)
        return lambda: mx.eval(end)

    return seconds_each(prepare)


def _shaped(last: mx.array, shape: tuple[int, ...], dtype: mx.Dtype = mx.float32) -> mx.array:
    """Make an input of this shape from the previous link's output. It is a view, if that output is large enough."""
    size = math.prod(shape)
    flat = last.reshape(-1) if last.size >= size else mx.tile(last.reshape(-1), -(-size // last.size))
    return flat[:size].reshape(shape).astype(dtype)


def _after(last: mx.array, x: mx.array) -> mx.array:
    """Make `x` depend on `last`. Otherwise, with an unfused residual add, one link's matmul could overlap the next."""
    return x + 0 * last.reshape(-1)[:1]


def out_proj_add(kernels: Kernels, x: mx.array, proj: OutProj, n_rows: int, route: Route | None = None) -> ChainedOp:
    fused = kernels.fuses_residual(proj.matrix) and proj.norm is None and (route is not None or proj.bias is None)
    shape = x.shape[0], n_rows
    return lambda last: kernels.out_proj_add(x if fused else _after(last, x), proj, _shaped(last, shape), route)


def linear(kernels: Kernels, x: mx.array, matrix: Matrix) -> ChainedOp:
    return lambda last: kernels.linear(_shaped(last, x.shape), matrix)


def norm_linear(kernels: Kernels, x: mx.array, matrix: Matrix, norm: Norm) -> ChainedOp:
    return lambda last: kernels.norm_linear(_shaped(last, x.shape), matrix, norm)


def glu(kernels: Kernels, x: mx.array, mlp: Mlp, route: Route | None = None) -> ChainedOp:
    return lambda last: kernels.glu(_shaped(last, x.shape), mlp, route)


def shared_expert_gate(kernels: Kernels, x: mx.array, matrix: Matrix, norm: Norm) -> ChainedOp:
    """`x` also stands in for the shared expert's hidden values."""
    return lambda last: kernels.shared_expert_gate(_shaped(last, x.shape), matrix, norm, x)


def route(kernels: Kernels, x: mx.array, router: Router) -> ChainedOp:
    return lambda last: kernels.route(_shaped(last, x.shape), router).weights


def attend(cache: KVCache, q: mx.array, kv: mx.array | None, batch: Batch, sinks: mx.array | None) -> ChainedOp:
    return lambda last: cache.attend(_shaped(last, q.shape, q.dtype), kv, batch, sinks)


def gated_delta_update(kernels: Kernels, rows: mx.array, net: DeltaNet, before: Sequence[mx.array]) -> ChainedOp:
    return lambda last: kernels.gated_delta_update(_after(last, rows), net, before)[0]


def qkv(kernels: Kernels, x: mx.array, attn: Attention, batch: Batch) -> ChainedOp:
    def run(last: mx.array) -> mx.array:
        q, kv, gate = kernels.qkv(_shaped(last, x.shape), attn, batch)
        # When the projections are unfused, `q` alone would leave the other outputs unevaluated.
        return mx.depends([q], [output for output in (kv, gate) if output is not None])[0]

    return run


def standalone_op(
    kernels: Kernels, name: str, x: mx.array, tensors: Sequence[Tensor], spec: layers.AttentionSpec | None
) -> ChainedOp:
    """Load the tensors, and return the named operation on them as a link of a chain, for inputs shaped like `x`."""
    matrix, norm = kernels.load(*tensors), layers.Norm(mx.array(np.ones(x.shape[1], np.float32)), 1e-5)
    if name == "linear_add":
        return out_proj_add(kernels, x, layers.OutProj(matrix), tensors[0].shape[0])
    if name == "norm_linear":
        return norm_linear(kernels, x, matrix, norm)
    if name == "swiglu":
        return glu(kernels, x, layers.Mlp(norm, matrix, layers.OutProj(matrix)))
    assert spec
    attn, batch = layers.Attention(spec, norm, matrix, o_proj=layers.OutProj(matrix)), Batch.of_positions(0, x.shape[0])
    state = kernels.cache(spec)
    state.reserve(batch.n_tokens)
    return lambda last: kernels.attention(_shaped(last, x.shape), attn, [state], batch)
