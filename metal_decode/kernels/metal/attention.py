"""The launches of the kernels that read no matrix."""

from collections.abc import Sequence

import mlx.core as mx

from metal_decode.kernels import gated_delta
from metal_decode.kernels.metal.source import LANES, Library, TemplateArgs, scalar
from metal_decode.kernels.ops import QKV, Attention, DeltaNet

_COLUMNS = 4  # Simdgroups in a threadgroup of `gated_delta_update`. It divides every head size.


def qk_norm_rope(
    library: Library, parts: Sequence[mx.array], attn: Attention, rotation: mx.array, dtype: mx.Dtype
) -> QKV:
    """`parts` are the projections, each on its own."""
    spec, count, q_norm = attn.spec, parts[0].shape[0], attn.q_norm
    assert q_norm
    own = parts[: len(spec.projections)]
    q, k, v = (own[min(index, len(own) - 1)] for index in range(3))
    total = spec.heads + 2 * spec.kv_heads * (spec.projections != "q")
    inputs = [scalar(count, whole=True), q, k, v, q_norm.weight, (attn.k_norm or q_norm).weight]
    template: TemplateArgs = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HEAD_DIM": spec.head_dim, "OUT": dtype}
    template |= {"PAIRS": len(spec.rope.frequencies), "NORM_VALUES": bool(spec.value_epsilon)}
    (out,) = library.run(
        "qk_norm_rope",
        [*inputs, scalar(q_norm.epsilon), rotation],
        template,
        (LANES, total, count),
        (LANES, 1, 1),
        [(1, total, count, spec.head_dim)],
        dtype,
    )
    kv = out[:, spec.heads :].reshape(2, spec.kv_heads, count, -1) if own[1:] else None
    return QKV(out[:, : spec.heads], kv, parts[-1] if spec.gated else None)


def gated_delta_update(
    library: Library, projected: mx.array, net: DeltaNet, before: Sequence[mx.array]
) -> tuple[mx.array, list[mx.array]]:
    spec, count, (matrices, tail) = net.spec, projected.shape[0], before
    tokens, size = scalar(count, whole=True), spec.head_dim
    sizes: TemplateArgs = {"KEY_HEADS": spec.key_heads, "VALUE_HEADS": spec.value_heads, "HEAD_DIM": size}
    mixed, steps, tail = library.run(
        "ssm_conv",
        [tokens, projected, tail, net.convolution, net.ssm_a, net.dt_bias, scalar(net.out_norm.epsilon)],
        sizes | {"CONV_KERNEL": spec.conv_kernel},
        (LANES, spec.channels // size, count),
        (LANES, 1, 1),
        [(count, spec.channels), (count, spec.value_heads, 2), tail.shape],
    )
    output, matrices = library.run(
        "gated_delta",
        [tokens, mixed, steps, matrices],
        sizes,
        (LANES, size, spec.value_heads),
        (LANES, _COLUMNS, 1),
        [(count, spec.value_heads, size), matrices.shape],
    )
    return gated_delta.gated_norm(output, projected, net), [matrices, tail]
