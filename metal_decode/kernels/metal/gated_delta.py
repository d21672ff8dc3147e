"""Launches the Metal kernels of a Gated DeltaNet."""

from collections.abc import Sequence

import mlx.core as mx

from metal_decode.kernels.metal.source import LANES, Library, TemplateArgs, scalar
from metal_decode.kernels.ops import DeltaNet

_COLUMNS = 4  # Simdgroups in a threadgroup of gated_delta.metal, one for each column. It must divide `head_dim`.


def gated_delta_update(
    library: Library, projected: mx.array, net: DeltaNet, before: Sequence[mx.array]
) -> tuple[mx.array, list[mx.array]]:
    spec, n_tokens, (matrices, tail) = net.spec, projected.shape[0], before
    token_count, dim = scalar(n_tokens, integer=True), spec.head_dim
    sizes: TemplateArgs = {"KEY_HEADS": spec.key_heads, "VALUE_HEADS": spec.value_heads, "HEAD_DIM": dim}

    inputs = [token_count, projected, tail, net.convolution, net.ssm_a, net.dt_bias, scalar(net.out_norm.epsilon)]
    template, grid = sizes | {"CONV_KERNEL": spec.conv_kernel}, (LANES, spec.channels // dim, n_tokens)
    shapes = [(n_tokens, spec.channels), (n_tokens, spec.value_heads, 2), tail.shape]
    conv_out, decay_and_beta, tail = library.run("ssm_conv", inputs, template, grid, (LANES, 1, 1), shapes)

    inputs = [token_count, conv_out, decay_and_beta, matrices]
    grid, shapes = (LANES, dim, spec.value_heads), [(n_tokens, spec.value_heads, dim), matrices.shape]
    output, matrices = library.run("gated_delta", inputs, sizes, grid, (LANES, _COLUMNS, 1), shapes)

    inputs = [output, projected, net.out_norm.weight, scalar(net.out_norm.epsilon)]
    grid, shapes = (LANES, spec.value_heads, n_tokens), [(n_tokens, spec.out_dim)]
    return library.run("gated_norm", inputs, sizes, grid, (LANES, 1, 1), shapes)[0], [matrices, tail]
