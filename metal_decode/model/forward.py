"""The forward pass. Every command runs this one, for every model family and on every kernel set.

`kernels/ops.py` has the arithmetic of each operation.
"""

from collections.abc import Sequence
from typing import TypeAlias

import mlx.core as mx

from metal_decode.kernels.batch import Batch
from metal_decode.kernels.ops import Layer, Ops
from metal_decode.kernels.state import LayerState
from metal_decode.model import gemma4
from metal_decode.model.weights import Weights

# caches[layer][sequence] is the KV cache or recurrent state that the layer uses for that sequence of the batch.
Caches: TypeAlias = Sequence[Sequence[LayerState]]


def forward(ops: Ops, weights: Weights, batch: Batch, caches: Caches) -> mx.array:
    """Return the logits of the tokens that need them: (n_outputs, vocab_size)."""
    x = embed(ops, weights, batch)
    x = run_layers(ops, weights.layers, x, batch, caches)
    return lm_head(ops, weights, batch.keep_outputs(x))


def embed(ops: Ops, weights: Weights, batch: Batch) -> mx.array:
    """Start the residual stream: (n_tokens, hidden_size), in float32."""
    x = ops.embedding(batch.tokens, weights.embed)
    if weights.embed_scale != 1:
        x = x * weights.embed_scale
    if weights.per_layer_embeddings:
        gemma4.embed_per_layer(ops, weights.per_layer_embeddings, x, batch)
    return x


def run_layers(ops: Ops, layers: Sequence[Layer], x: mx.array, batch: Batch, caches: Caches) -> mx.array:
    for layer, cache in zip(layers, caches, strict=True):
        x = ops.attention_block(x, layer.attention, cache, batch)  # x + Wo attend(rope(Wqkv rmsnorm(x)))
        x = ops.mlp_block(x, layer.mlp)  # x + Wdown (silu(Wgate h) * Wup h), where h = rmsnorm(x)
        if layer.gemma4:
            x = gemma4.finish_layer(ops, layer.gemma4, x, batch)
    return x


def lm_head(ops: Ops, weights: Weights, x: mx.array) -> mx.array:
    logits = ops.norm_linear(x, weights.output, weights.output_norm)  # Woutput rmsnorm(x)
    if weights.logit_scale != 1:
        logits = logits * weights.logit_scale
    return ops.softcap(logits, weights.logit_softcap) if weights.logit_softcap else logits
