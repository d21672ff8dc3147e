"""Gated DeltaNet in plain MLX: the convolution, the recurrence and the gated RMSNorm."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx

from metal_decode.formats.layers import DeltaNet
from metal_decode.kernels.matrix import Matrix


def _gated_norm(output: mx.array, projected: mx.array, net: DeltaNet[Matrix, mx.array]) -> mx.array:
    """rmsnorm(output) * silu(gate): (n_tokens, value_heads, head_dim) -> (n_tokens, out_dim)."""
    gate = projected[:, net.spec.channels : net.spec.channels + net.spec.out_dim]
    normed = mx.fast.rms_norm(output, net.out_norm.weight, net.out_norm.epsilon)
    return normed.reshape(gate.shape) * gate * mx.sigmoid(gate)


def gated_delta_update(
    projected: mx.array, net: DeltaNet[Matrix, mx.array], before: Sequence[mx.array]
) -> tuple[mx.array, list[mx.array]]:
    spec, count, (matrices, tail) = net.spec, projected.shape[0], before
    heads, dim, ratio = spec.key_heads, spec.head_dim, spec.value_heads // spec.key_heads
    qkv, _, beta, alpha = mx.split(projected, list(accumulate(spec.proj_dims))[:-1], axis=1)
    inputs, taps = mx.concatenate([tail, qkv]), net.convolution.T
    qkv = sum((inputs[i : i + count] * taps[i : i + 1] for i in range(1, spec.conv_kernel)), inputs[:count] * taps[:1])
    qkv = (qkv * mx.sigmoid(qkv)).reshape(1, count, -1, dim)
    unit = mx.fast.rms_norm(qkv[:, :, : 2 * heads], None, net.out_norm.epsilon / dim) * dim**-0.5
    decay = mx.exp(net.ssm_a * mx.logaddexp(alpha + net.dt_bias, 0))

    def regrouped(x: mx.array, first: int, *rest: int) -> mx.array:
        """Reorder the value heads: in MLX neighbours share a key head, while in GGUF the key heads repeat in turn."""
        return x.reshape(count, first, spec.value_heads // first, -1).swapaxes(1, 2).reshape(1, count, -1, *rest)

    q, k, v = unit[:, :, :heads] * dim**-0.5, unit[:, :, heads:], regrouped(qkv[:, :, 2 * heads :], ratio, dim)
    rates = regrouped(decay, ratio), regrouped(mx.sigmoid(beta), ratio)
    output, matrices = mx.fast.gated_delta_update(q, k, v, *rates, matrices[None])
    tail = mx.contiguous(inputs[count:])  # A view would keep all the inputs of a prefill chunk alive.
    (output,) = mx.depends([regrouped(output, heads, dim)], [tail, matrices])
    return _gated_norm(output.squeeze(0), projected, net), [matrices.squeeze(0), tail]
