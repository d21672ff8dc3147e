"""A gated delta net's step from projections to results, in MLX's own operations."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx

from metal_decode.formats.layers import DeltaNet
from metal_decode.kernels.matrix import Matrix


def gated_norm(output: mx.array, projected: mx.array, net: DeltaNet[Matrix, mx.array]) -> mx.array:
    """The last step: (count, value_heads, head_size) -> (count, out_width)."""
    gate = projected[:, net.spec.channels : net.spec.channels + net.spec.out_dim]
    normed = mx.fast.rms_norm(output, net.out_norm.weight, net.out_norm.epsilon)
    return normed.reshape(gate.shape) * gate * mx.sigmoid(gate)


def gated_delta_update(
    projected: mx.array, net: DeltaNet[Matrix, mx.array], before: Sequence[mx.array]
) -> tuple[mx.array, list[mx.array]]:
    spec, count, (matrices, tail) = net.spec, projected.shape[0], before
    heads, size, ratio = spec.key_heads, spec.head_dim, spec.value_heads // spec.key_heads
    mixed, _, beta, alpha = mx.split(projected, list(accumulate(spec.proj_dims))[:-1], axis=1)
    inputs, taps = mx.concatenate([tail, mixed]), net.convolution.T
    mixed = sum(
        (inputs[i : i + count] * taps[i : i + 1] for i in range(1, spec.conv_kernel)), inputs[:count] * taps[:1]
    )
    mixed = (mixed * mx.sigmoid(mixed)).reshape(1, count, -1, size)
    unit = mx.fast.rms_norm(mixed[:, :, : 2 * heads], None, net.out_norm.epsilon / size) * size**-0.5
    decay = mx.exp(net.ssm_a * mx.logaddexp(alpha + net.dt_bias, 0))

    def regrouped(x: mx.array, first: int, *rest: int) -> mx.array:
        """MLX gives a key head to neighbouring value heads."""
        return x.reshape(count, first, spec.value_heads // first, -1).swapaxes(1, 2).reshape(1, count, -1, *rest)

    q, k, v = unit[:, :, :heads] * size**-0.5, unit[:, :, heads:], regrouped(mixed[:, :, 2 * heads :], ratio, size)
    rates = regrouped(decay, ratio), regrouped(mx.sigmoid(beta), ratio)
    output, matrices = mx.fast.gated_delta_update(q, k, v, *rates, matrices[None])
    tail = mx.contiguous(inputs[count:])  # A view would keep all of a long pass's inputs alive.
    (output,) = mx.depends([regrouped(output, heads, size)], [tail, matrices])
    return gated_norm(output.squeeze(0), projected, net), [matrices.squeeze(0), tail]
