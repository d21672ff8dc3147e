"""Gemma 4's assistant. It reads the target's last two KV caches, and gives every draft token the same position."""

import copy
from collections.abc import Sequence
from typing import cast

import mlx.core as mx

from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.kv_cache import KVCache
from metal_decode.kernels.ops import Layer, Ops
from metal_decode.kernels.state import LayerState
from metal_decode.model.draft_head import DraftHead
from metal_decode.model.forward import Caches, lm_head, run_layers


def _borrowed(layer: Layer, target_states: Sequence[LayerState]) -> KVCache:
    """Return a view of the target's KV cache that has this layer's query heads and window."""
    view = copy.copy(cast(KVCache, target_states[cast(int, layer.kv_source_layer)]))
    view.spec = cast(AttentionSpec, layer.attention.spec)
    return view


class Gemma4Assistant(DraftHead):
    def _catch_up(self, ops: Ops, previous: mx.array, batch: Batch, caches: Caches) -> None:
        """The assistant has no KV cache of its own."""

    def step(
        self, ops: Ops, states: Sequence[LayerState], length: int, index: int, token: int, hidden: mx.array
    ) -> tuple[mx.array, mx.array]:
        weights, nextn = self.weights, self._nextn
        assert nextn.hidden_proj
        batch = Batch(mx.array([token], mx.uint32), (1,), (length - 1,))  # See formats/models/gemma4_assistant.py.
        embedded = ops.embedding(batch.tokens, self._target.embed) * self._target.embed_scale
        x = ops.linear(mx.concatenate([embedded, hidden], axis=1), nextn.input_proj)
        x = run_layers(ops, weights.layers, x, batch, [[_borrowed(layer, states[:-1])] for layer in weights.layers])
        return lm_head(ops, weights, x), ops.norm_linear(x, nextn.hidden_proj, weights.output_norm)
