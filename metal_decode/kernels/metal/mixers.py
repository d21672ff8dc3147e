"""The launches of the kernels that read no matrix."""

from collections.abc import Sequence

import mlx.core as mx

from metal_decode.kernels import delta
from metal_decode.kernels.base import Attention, DeltaNet, Heads
from metal_decode.kernels.metal.source import LANES, Library, Template, scalar

_COLUMNS = 4  # Simdgroups in a threadgroup of `recur`. It divides every head size.


def heads(library: Library, parts: Sequence[mx.array], mixer: Attention, rotation: mx.array, dtype: mx.Dtype) -> Heads:
    """`parts` are the projections, each on its own."""
    spec, count, q_norm = mixer.spec, parts[0].shape[0], mixer.q_norm
    assert q_norm
    own = parts[: len(spec.projects)]
    q, k, v = (own[min(index, len(own) - 1)] for index in range(3))
    total = spec.heads + 2 * spec.kv_heads * (spec.projects != "q")
    inputs = [scalar(count, whole=True), q, k, v, q_norm.weight, (mixer.k_norm or q_norm).weight]
    template: Template = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "SIZE": spec.head_size, "OUT": dtype}
    template |= {"PAIRS": len(spec.rope.frequencies), "NORMED_VALUES": bool(spec.value_epsilon)}
    (out,) = library.run(
        "heads",
        [*inputs, scalar(q_norm.epsilon), rotation],
        template,
        (LANES, total, count),
        (LANES, 1, 1),
        [(1, total, count, spec.head_size)],
        dtype,
    )
    kv = out[:, spec.heads :].reshape(2, spec.kv_heads, count, -1) if own[1:] else None
    return Heads(out[:, : spec.heads], kv, parts[-1] if spec.gated else None)


def recur(
    library: Library, net: DeltaNet, rows: mx.array, before: Sequence[mx.array]
) -> tuple[mx.array, list[mx.array]]:
    spec, count, (matrices, tail) = net.spec, rows.shape[0], before
    tokens, size = scalar(count, whole=True), spec.head_size
    sizes: Template = {"KEY_HEADS": spec.key_heads, "VALUE_HEADS": spec.value_heads, "SIZE": size}
    mixed, steps, tail = library.run(
        "convolve",
        [tokens, rows, tail, net.convolution, net.rates, net.rate_bias, scalar(net.out_norm.epsilon)],
        sizes | {"TAPS": spec.taps},
        (LANES, spec.channels // size, count),
        (LANES, 1, 1),
        [(count, spec.channels), (count, spec.value_heads, 2), tail.shape],
    )
    found, matrices = library.run(
        "recur",
        [tokens, mixed, steps, matrices],
        sizes,
        (LANES, size, spec.value_heads),
        (LANES, _COLUMNS, 1),
        [(count, spec.value_heads, size), matrices.shape],
    )
    return delta.gated(found, rows, net), [matrices, tail]
