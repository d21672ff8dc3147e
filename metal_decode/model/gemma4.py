"""What Gemma 4 adds to the forward pass: per-layer embeddings, a scale after each layer, and shared KV caches."""

import mlx.core as mx

from metal_decode.formats.layers import Gemma4Extras, PerLayerEmbeddings
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.ops import Ops


def embed_per_layer(ops: Ops, weights: PerLayerEmbeddings[Matrix, mx.array], x: mx.array, batch: Batch) -> None:
    """Fill `batch.per_layer_inputs` with one (n_tokens, size) array for each layer."""
    size = weights.norm.weight.size
    looked_up = ops.embedding(batch.tokens, weights.table).reshape(-1, size)
    projected = ops.rms_norm((ops.linear(x, weights.projection) * x.shape[1] ** -0.5).reshape(-1, size), weights.norm)
    inputs = ((looked_up * size**0.5 + projected) * 0.5**0.5).reshape(batch.n_tokens, -1)
    batch.per_layer_inputs.extend(inputs[:, start : start + size] for start in range(0, inputs.shape[1], size))


def finish_layer(ops: Ops, extras: Gemma4Extras[Matrix, mx.array], x: mx.array, batch: Batch) -> mx.array:
    if weights := extras.per_layer_input:
        hidden = ops.activate(ops.linear(x, weights.gate), batch.per_layer_inputs.popleft(), "gelu")
        x = ops.out_proj_add(hidden, weights.out, x)
    if extras.output_scale is not None:
        x = x * extras.output_scale
    # The later layers write no KV cache, so they can skip the tokens that need no logits.
    return batch.keep_outputs(x) if extras.is_last_kv_layer else x
