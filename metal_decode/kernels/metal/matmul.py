"""Launches the fused matmul, which multiplies more than 8 tokens by a matrix or by a stack of experts."""

from typing import NamedTuple

import mlx.core as mx

from metal_decode.kernels.metal.launch import Launcher, QuantBlocks, activation_of
from metal_decode.kernels.metal.source import LANES, divide_up, scalar
from metal_decode.kernels.ops import Mlp

_TILE_ROWS = _TILE_TOKENS = 64  # As in matmul.metal and group_by_expert.metal.
_THREADS = 4 * LANES


class _Groups(NamedTuple):
    """The outputs of group_by_expert.metal."""

    order: mx.array
    tiles: mx.array


def _group_by_expert(launch: Launcher, experts: mx.array, n_experts: int) -> _Groups:
    inputs = [scalar(experts.size, integer=True), scalar(n_experts, integer=True), experts]
    grid, shapes = (LANES, n_experts, 1), [(experts.size,), (experts.size // _TILE_TOKENS + n_experts, 3)]
    run = launch.library.run
    return _Groups(*run("group_by_expert", inputs, {}, grid, (LANES, 1, 1), shapes, mx.uint32))


def matmul(
    launch: Launcher,
    x: mx.array,
    matrix: QuantBlocks,
    experts: mx.array | None = None,
    glu: tuple[Mlp, QuantBlocks] | None = None,
) -> mx.array:
    """Multiply `x` by the matrix, or by the `experts` that each token chose, as `Matrix.gather_matmul` does.

    `glu` is an MLP and its up projection. `matrix` is then the gate, and the result is the MLP's activation of both.
    """
    mlp, up = glu or (None, matrix)
    bias = mlp.bias if mlp else None
    row_tiles = divide_up(matrix.n_rows, _TILE_ROWS // 2 if glu else _TILE_ROWS)
    if experts is None:
        groups, input_uses, shape = _Groups(launch.absent, launch.absent), 1, x.shape[:1]
        grid = divide_up(x.shape[0], _TILE_TOKENS) * _THREADS, row_tiles, 1
    else:
        groups, shape = _group_by_expert(launch, experts, matrix.experts), experts.shape
        grid, input_uses = (row_tiles * _THREADS, groups.tiles.shape[0], 1), experts.size * matrix.n_cols // x.size
    template = matrix.template | {"INDEXED": experts is not None, "INPUT_USES": input_uses, "GLU": bool(glu)}
    template |= {"ACTIVATION": activation_of(mlp) if mlp else 0, "HAS_BIAS": bias is not None}
    template["SUBNORMAL"] = launch.tuning.uses("subnormal")
    inputs = [scalar(x.shape[0], integer=True), x.astype(mx.float32), matrix.data, up.data, launch.optional(bias)]
    shapes = [(*shape, matrix.n_rows)]
    return launch.library.run("matmul", [*inputs, *groups], template, grid, (_THREADS, 1, 1), shapes)[0]
