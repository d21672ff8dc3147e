"""Launches the Metal kernels that read no weight matrix: QK-norm with RoPE, and Gated DeltaNet."""

from collections.abc import Sequence

import mlx.core as mx

from metal_decode.kernels import gated_delta
from metal_decode.kernels.metal.source import LANES, Library, TemplateArgs, scalar
from metal_decode.kernels.ops import QKV, Attention, DeltaNet

_COLUMNS = 4  # Simdgroups in a threadgroup of gated_delta.metal, one for each column. It must divide `head_dim`.


def qk_norm_rope(
    library: Library, parts: Sequence[mx.array], attn: Attention, rotation: mx.array, dtype: mx.Dtype
) -> QKV:
    """`parts` has the output of each projection that the layer has, in the order Q, K, V, gate."""
    spec, n_tokens, q_norm = attn.spec, parts[0].shape[0], attn.q_norm
    assert q_norm
    q, k, v = (parts[min(index, len(spec.projections) - 1)] for index in range(3))
    n_heads = spec.heads + 2 * spec.kv_heads if spec.has_k else spec.heads
    norms = q_norm.weight, (attn.k_norm or q_norm).weight, scalar(q_norm.epsilon)
    inputs = [scalar(n_tokens, integer=True), q, k, v, *norms, rotation]
    template: TemplateArgs = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HEAD_DIM": spec.head_dim, "OUT": dtype}
    template |= {"PAIRS": len(spec.rope.frequencies), "NORM_VALUES": bool(spec.value_epsilon)}
    grid, shape = (LANES, n_heads, n_tokens), (1, n_heads, n_tokens, spec.head_dim)
    (out,) = library.run("qk_norm_rope", inputs, template, grid, (LANES, 1, 1), [shape], dtype)
    kv = out[:, spec.heads :].reshape(2, spec.kv_heads, n_tokens, -1) if spec.has_k else None
    return QKV(out[:, : spec.heads], kv, parts[-1] if spec.gated else None)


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
    return gated_delta.gated_norm(output, projected, net), [matrices, tail]
