"""The forward pass. Every command, on every kernel set, runs this."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import mlx.core as mx

from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.state import State
from metal_decode.model.weights import Weights


def forward(
    ops: Kernels, weights: Weights, at: Batch, states: Iterable[Sequence[State]], every_position: bool = True
) -> mx.array:
    """Logits: a row for every token, or for each span's last. `states` has, for each layer, one for each span."""
    x = weights.embed.rows(at.tokens)  # The residual stream: (tokens, width), float32.
    for layer, state in zip(weights.layers, states, strict=True):
        # Norm, Q, K and V, RoPE, and causal attention over the cache: (tokens, heads * head_size).
        heads = ops.mix(x, layer.mixer, state, at)
        x = ops.project_add(heads, layer.mixer_out, x)
        # Norm, then silu(gate) * up: (tokens, ffn_width).
        hidden = ops.glu(x, layer.ffn)
        x = ops.project_add(hidden, layer.ffn.down, x)
    if not every_position:
        x = mx.concatenate([x[end - 1 : end] for end in accumulate(at.spans)])
    return ops.project(x, weights.output, weights.output_norm)
