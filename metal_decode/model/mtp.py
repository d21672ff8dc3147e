"""Qwen's multi-token prediction (MTP) block: one more transformer layer, with a KV cache of its own.

Its input at position p is made of token p and the hidden state at p - 1, and it predicts token p + 1.
"""

from collections.abc import Sequence
from typing import cast

import mlx.core as mx

from metal_decode.kernels.batch import Batch
from metal_decode.kernels.kv_cache import KVCache
from metal_decode.kernels.ops import Attention, Ops
from metal_decode.kernels.state import LayerState
from metal_decode.model.draft_head import DraftHead
from metal_decode.model.forward import Caches, embed, lm_head, run_layers


class MtpHead(DraftHead):
    def _input(self, ops: Ops, batch: Batch, hidden: mx.array) -> mx.array:
        nextn = self._nextn
        assert nextn.embed_norm and nextn.hidden_norm
        embedded = ops.rms_norm(embed(ops, self.weights, batch), nextn.embed_norm)
        return ops.linear(mx.concatenate([embedded, ops.rms_norm(hidden, nextn.hidden_norm)], axis=1), nextn.input_proj)

    def _catch_up(self, ops: Ops, previous: mx.array, batch: Batch, caches: Caches) -> None:
        """This replaces the keys and values that drafting wrote. Only those are needed, so the MLP is skipped."""
        attn = cast(Attention, self.weights.layers[0].attention)
        ops.attention(self._input(ops, batch, previous), attn, cast(Sequence[KVCache], caches[0]), batch)

    def step(
        self, ops: Ops, states: Sequence[LayerState], length: int, index: int, token: int, hidden: mx.array
    ) -> tuple[mx.array, mx.array]:
        batch = Batch(mx.array([token], mx.uint32), (1,), (length + index,))
        x = run_layers(ops, self.weights.layers, self._input(ops, batch, hidden), batch, [[states[-2]]])
        return lm_head(ops, self.weights, x), ops.rms_norm(x, self.weights.output_norm)
