"""The Metal source of our kernels, exactly as MLX would hand it to Apple's compiler. No GPU is needed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from unittest import mock

import mlx.core as mx

from metal_decode.engine import selftest
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.layers import Attention, AttentionSpec, Mlp, Norm, OutProj, Rope
from metal_decode.formats.synthetic import random_checkpoint, random_tensor
from metal_decode.kernels import apple, cache_type
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.metal import MetalKernels
from metal_decode.kernels.metal.attention import MetalKVCache
from metal_decode.kernels.metal.launch import TYPES, Launcher, QuantBlocks
from metal_decode.kernels.metal.matmul import matmul
from metal_decode.kernels.metal.tuning import LAYER_KERNELS, OPTIONAL, Tuning
from metal_decode.kernels.ops import Route
from metal_decode.model import Model
from tests.msl.graph import Graph, pass_graph, prefill_graph

MATVEC_KERNELS = ("project", "swiglu", "qkv", "expert_glu", "expert_sum")
FORMS = {"subnormal": Tuning(), "normal": Tuning(frozenset({"subnormal"}))}
WIDTHS = tuple(range(1, 9))

_N_ROWS, _N_COLS = 8, 14336  # Wide enough that no compiler unrolls the loop over a row's blocks.
# The query heads for each KV head, the head size and the window of published models.
_ATTENTION_SHAPES = ((4, 128, None), (1, 80, None), (1, 96, 2047), (8, 64, 128), (16, 128, None), (8, 512, None))


@dataclass(frozen=True)
class Matvec:
    kernel: str
    form: str
    type: str
    width: int
    source: str
    reads: int  # How many simdgroups read each weight. Every token of the pass chooses the same expert.


@cache
def _blocks(kind: str) -> QuantBlocks:
    return QuantBlocks.of(random_tensor("w", kind, (_N_ROWS, _N_COLS)))


def _call(kernel: str, launch: Launcher, blocks: QuantBlocks, width: int) -> Callable[[mx.array], object]:
    """`project` adds a residual and has no norm, as in a layer's output projections."""
    norm = Norm(mx.ones(_N_COLS), 1e-5)
    mlp, route = Mlp(norm, None, OutProj(None)), Route(mx.zeros((width, 1), mx.uint32), mx.ones((width, 1)))
    spec = AttentionSpec(1, 1, _N_ROWS, 1.0, Rope((1.0,) * (_N_ROWS // 2), neox=False))
    attn, rotation = Attention(spec, norm, None, o_proj=OutProj(None)), mx.ones((2, width, _N_ROWS // 2))
    experts, residual = replace(blocks, experts=8), mx.zeros((width, _N_ROWS))
    calls: dict[str, Callable[[mx.array], object]] = {
        "project": lambda x: launch.project(x, blocks, residual),
        "swiglu": lambda x: launch.swiglu(x, mlp, blocks, blocks),
        "qkv": lambda x: launch.qkv(x, attn, [blocks] * 3, rotation, mx.float16).q,
        "expert_glu": lambda x: launch.expert_glu(x, mlp, route.experts, experts, experts),
        "expert_sum": lambda x: launch.expert_sum(x[:, None], route, experts, None, residual),
    }
    return calls[kernel]


def matvecs(
    kernels: Sequence[str] = MATVEC_KERNELS, types: Sequence[str] = TYPES, widths: Sequence[int] = WIDTHS
) -> Iterator[Matvec]:
    launchers = {form: Launcher(tuning) for form, tuning in FORMS.items()}
    for kernel, kind, width, form in product(kernels, types, widths, FORMS):
        graph = Graph(_call(kernel, launchers[form], _blocks(kind), width), mx.zeros((width, _N_COLS)))
        ((source, grid, threadgroup),) = (rest for name, *rest in graph.kernels() if name == kernel)
        yield Matvec(kernel, form, kind, width, source, reads=grid[0] // threadgroup[0])


def _matmuls(launch: Launcher, x: mx.array, blocks: QuantBlocks, ids: mx.array) -> list[mx.array]:
    """The fused matmul, plain and with its two other forms together: on experts, and as a GLU with biases."""
    mlp = Mlp(Norm(x[0], 1e-5), None, OutProj(None), bias=x[0])
    return [matmul(launch, x, blocks), matmul(launch, x[:4], blocks, ids.reshape(4, 2), (mlp, blocks))]


def _model_sources(checkpoint: Checkpoint, tuning: Tuning) -> Iterator[tuple[str, str]]:
    """The kernels of a decode step, of wide passes and of a prefill."""
    with mock.patch.object(apple, "wire_memory"):  # There may be no GPU.
        model = Model.load(checkpoint, MetalKernels(tuning))
    for width in (1, 4, 8):
        yield from ((source, name) for name, source, *_ in pass_graph(model, width).kernels())
    if tuning.uses("expert matmul"):
        yield from ((source, name) for name, source, *_ in prefill_graph(model, 16).kernels())


def every_source() -> dict[str, str]:
    """Map each source to its kernel's name, for every tensor type and form, and for the shapes of published models."""
    sources = {matvec.source: matvec.kernel for matvec in matvecs(widths=(1, 4))}
    for checkpoint in (random_checkpoint(selftest.SMALL, selftest.mixed_type), selftest.hybrid()):
        for tuning in (Tuning(), Tuning(frozenset(OPTIONAL) - set(LAYER_KERNELS))):
            sources.update(_model_sources(checkpoint, tuning))
    launch = Launcher(Tuning())

    def others(x: mx.array, ids: mx.array) -> list[mx.array]:
        outputs = []
        floats = [QuantBlocks.of_floats(x.astype(dtype)) for dtype in (mx.float32, mx.float16)]
        for blocks in map(_blocks, TYPES):
            outputs += [*_matmuls(launch, x, blocks, ids), matmul(Launcher(FORMS["normal"]), x, blocks)]
            outputs += [launch.dequantize(ids, blocks, dtype) for dtype in (mx.float16, mx.float32)]
            outputs.append(launch.norm_project(x[:2], [blocks, _blocks("Q4_K"), *floats], Norm(x[0], 1e-5)))
        for (gqa, head_dim, window), kind in product(_ATTENTION_SHAPES, (cache_type.F16, cache_type.Q8_0)):
            if kind.is_quantized and head_dim % cache_type.GROUP:
                continue
            spec = AttentionSpec(gqa, 1, head_dim, 1.0, Rope((), False), window)
            cache = MetalKVCache(spec, kind, window, launch.library)
            cache.storage = kind.zeros(spec, 8)
            q, sinks = mx.zeros((1, gqa, 1, head_dim), mx.float16), x[0, :gqa] if window else None
            kv = mx.zeros((2, 1, 1, head_dim), mx.float16)
            outputs.append(cache.attend(q, kv, Batch(ids[:1], (1,), ids[:1].astype(mx.int32)), sinks))
        return outputs

    graph = Graph(others, mx.zeros((32, _N_COLS)), mx.zeros(8, mx.uint32))
    return sources | {source: name for name, source, *_ in graph.kernels()}
