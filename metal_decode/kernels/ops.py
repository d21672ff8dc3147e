"""The operations of the forward pass in plain MLX, in data-flow order: attention (GQA, RoPE), MLP, MoE and RMSNorm.

These defaults use only `Matrix` and `LayerState`, so they run any layer on any kernel set. A kernel set overrides the
operations that it has fused kernels for. `x` is always the residual stream: (n_tokens, hidden_size), in float32.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeAlias, cast

import mlx.core as mx
import numpy as np

from metal_decode.formats import layers
from metal_decode.formats.layers import Activation, Rope
from metal_decode.kernels import gated_delta
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.kv_cache import KVCache
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.recurrent_state import RecurrentState
from metal_decode.kernels.state import LayerState

Norm: TypeAlias = layers.Norm[mx.array]
Attention: TypeAlias = layers.Attention[Matrix, mx.array]
DeltaNet: TypeAlias = layers.DeltaNet[Matrix, mx.array]
OutProj: TypeAlias = layers.OutProj[Matrix, mx.array]
Router: TypeAlias = layers.Router[Matrix, mx.array]
Mlp: TypeAlias = layers.Mlp[Matrix, mx.array]
MlpBlock: TypeAlias = layers.MlpBlock[Matrix, mx.array]
Layer: TypeAlias = layers.Layer[Matrix, mx.array]

# A value that is added to the residual stream can exceed float16's maximum of 65,504. Dividing a product's input by
# this and multiplying its output by it moves that limit to 4 million. In float32 it changes no bit.
_HEADROOM = 64.0


class QKV(NamedTuple):
    q: mx.array  # (1, heads, n_tokens, head_dim)
    kv: mx.array | None  # (2, kv_heads, n_tokens, head_dim), or None if the layer reads another layer's KV cache
    gate: mx.array | None = None  # (n_tokens, out_dim)


class Route(NamedTuple):
    experts: mx.array  # (n_tokens, top_k), uint32
    weights: mx.array  # (n_tokens, top_k)


class Ops:
    attention_dtype = mx.float32  # Of the queries, keys and values that `qkv` returns.

    def embedding(self, tokens: mx.array, table: Matrix) -> mx.array:
        """(n_tokens,) -> (n_tokens, hidden_size)"""
        return table.embed(tokens)

    # Attention. `states` has the layer's KV cache or recurrent state for each sequence of the batch.

    def attention_block(
        self, x: mx.array, attn: Attention | DeltaNet, states: Sequence[LayerState], batch: Batch
    ) -> mx.array:
        """x + Wo attend(rope(Wqkv rmsnorm(x)))"""
        if isinstance(attn, layers.DeltaNet):
            heads = self.delta_net(x, attn, cast(Sequence[RecurrentState], states), batch)
        else:
            heads = self.attention(x, attn, cast(Sequence[KVCache], states), batch)
        return self.out_proj_add(heads, attn.o_proj, x)

    def attention(self, x: mx.array, attn: Attention, caches: Sequence[KVCache], batch: Batch) -> mx.array:
        """Append the tokens to each KV cache, and return softmax(Q K^T) V: (n_tokens, out_dim)."""
        q, kv, gate = self.qkv(x, attn, batch)
        if attn.spec.query_scale_by_position:
            q = (q * batch.query_scales(*attn.spec.query_scale_by_position)).astype(q.dtype)
        outputs = [  # each (1, heads, query_len, head_dim)
            kv_cache.attend(q[:, :, rows], None if kv is None else kv[:, :, rows], seq, attn.sinks)
            for kv_cache, (rows, seq) in zip(caches, batch.each_sequence(), strict=True)
        ]
        heads = mx.concatenate(outputs, axis=2).transpose(0, 2, 1, 3).reshape(batch.n_tokens, -1)
        return heads if gate is None else heads * mx.sigmoid(gate.astype(mx.float32))

    def qkv(self, x: mx.array, attn: Attention, batch: Batch) -> QKV:
        """RMSNorm, the Q, K and V projections, QK-norm and RoPE."""
        spec = attn.spec
        projected = attn.qkv(self.rms_norm(x, attn.norm))  # (n_tokens, sum(proj_dims))
        if attn.bias is not None:
            projected = projected + attn.bias
        gate = projected[:, -spec.out_dim :] if spec.gated else None
        heads = projected.reshape(1, batch.n_tokens, -1, spec.head_dim).transpose(0, 2, 1, 3)

        # Q and K stay in one array, so that RoPE is one dispatch: (1, heads + kv_heads, n_tokens, head_dim).
        k_start = spec.heads
        k_end = k_start + spec.kv_heads if spec.has_k else k_start
        qk = heads[:, :k_end]
        if attn.q_norm:
            k = [self.rms_norm(qk[:, k_start:], attn.k_norm)] if attn.k_norm else []
            qk = mx.concatenate([self.rms_norm(qk[:, :k_start], attn.q_norm), *k], axis=1)
        rotated = [self.rope(qk[:, :, rows], spec.rope, seq) for rows, seq in batch.each_sequence()]
        qk = mx.concatenate(rotated, axis=2).astype(self.attention_dtype)
        if not spec.has_k:
            return QKV(qk, None, gate)

        v = heads[:, k_end : k_end + spec.kv_heads] if spec.has_v else heads[:, k_start:k_end]
        if spec.value_epsilon:
            v = self.rms_norm(v, layers.Norm(mx.ones(spec.head_dim), spec.value_epsilon))
        return QKV(qk[:, :k_start], mx.concatenate([qk[:, k_start:], v.astype(self.attention_dtype)]), gate)

    def rope(self, x: mx.array, rope: Rope, batch: Batch) -> mx.array:
        """Apply RoPE to the heads of one sequence: (1, heads, n_tokens, head_dim)."""
        return apply_rope(x, rope, batch.starts[0] if batch.starts else batch.positions[:1])

    def delta_net(self, x: mx.array, net: DeltaNet, states: Sequence[RecurrentState], batch: Batch) -> mx.array:
        """Advance each recurrent state by its tokens, and return the heads' outputs: (n_tokens, out_dim)."""
        projected = self.norm_linear(x, net.qkv, net.norm)  # (n_tokens, sum(proj_dims))
        if len(states) == 1:
            return states[0].run(projected)
        by_sequence = zip(states, batch.each_sequence(), strict=True)
        return mx.concatenate([state.run(projected[rows]) for state, (rows, _) in by_sequence])

    def gated_delta_update(
        self, projected: mx.array, net: DeltaNet, before: Sequence[mx.array]
    ) -> tuple[mx.array, list[mx.array]]:
        """Return the outputs and the next state's arrays. A kernel set may choose its own layout for those arrays."""
        return gated_delta.gated_delta_update(projected, net, before)

    # The MLP, dense or mixture-of-experts.

    def mlp_block(self, x: mx.array, block: MlpBlock) -> mx.array:
        """x + Wdown (silu(Wgate h) * Wup h), where h = rmsnorm(x)"""
        total = mx.zeros_like(x) if block.post_norm else x
        for mlp in block.branches:
            route = self.route(x, mlp.router) if mlp.router else None
            hidden = self.glu(x, mlp, route)
            if mlp.shared_expert_gate is not None:
                hidden = self.shared_expert_gate(x, mlp.shared_expert_gate, mlp.norm, hidden)
            total = self.out_proj_add(hidden, mlp.down, total, route)
        return x + self.rms_norm(total, block.post_norm) if block.post_norm else total

    def route(self, x: mx.array, router: Router) -> Route:
        logits = self.norm_linear(x, router.matrix, router.norm)  # (n_tokens, n_experts)
        if router.logit_scale != 1:
            logits = logits * router.logit_scale
        if router.bias is not None:
            logits = logits + router.bias
        experts = mx.argsort(-logits, axis=1)[:, : router.top_k]
        weights = mx.softmax(mx.take_along_axis(logits, experts, axis=1), axis=1)
        return Route(experts, weights if router.scales is None else weights * router.scales[experts])

    def glu(self, x: mx.array, mlp: Mlp, route: Route | None = None) -> mx.array:
        """Return (n_tokens, intermediate_size), or with a route (n_tokens, top_k, intermediate_size)."""
        h = self.rms_norm(x, mlp.norm)
        gate_up = mlp.gate_up.gather_matmul(h[:, None], route.experts) if route else mlp.gate_up(h)
        if mlp.bias is not None:
            gate_up = gate_up + (mlp.bias[route.experts] if route else mlp.bias)
        half = gate_up.shape[-1] // 2
        gate, up = gate_up[..., :half].astype(mx.float32), gate_up[..., half:].astype(mx.float32)
        return self.activate(gate, up, mlp.activation)

    def shared_expert_gate(self, x: mx.array, matrix: Matrix, norm: Norm, hidden: mx.array) -> mx.array:
        """hidden * sigmoid(w . rmsnorm(x)), where w is the matrix's one row."""
        return hidden * mx.sigmoid(self.norm_linear(x, matrix, norm))

    def activate(self, gate: mx.array, up: mx.array, activation: Activation) -> mx.array:
        if activation == "swiglu_oai":
            gate = mx.minimum(gate, 7.0)
            return gate * mx.sigmoid(1.702 * gate) * (mx.clip(up, -7.0, 7.0) + 1)
        if activation == "gelu":  # 1 + tanh(z) = 2 sigmoid(2 z)
            return gate * mx.sigmoid(gate * (1.5957691 + 0.07135482 * gate * gate)) * up
        return gate * mx.sigmoid(gate) * up

    # The output projection and residual add, which end both blocks.

    def out_proj_add(self, h: mx.array, proj: OutProj, residual: mx.array, route: Route | None = None) -> mx.array:
        """residual + W h. With a route, `h` is (n_tokens, top_k, n_cols), and the experts' outputs are summed."""
        if route:
            by_expert = self.gather_linear(h, proj.matrix, route.experts)
            if proj.bias is not None:
                by_expert = by_expert + proj.bias[route.experts]
            out = (by_expert * route.weights[:, :, None]).sum(axis=1)
        elif proj.bias is None and proj.norm is None:
            return self.linear_add(h, proj.matrix, residual)
        else:
            out = self.linear(h, proj.matrix)
            if proj.bias is not None:
                out = out + proj.bias
        return residual + (self.rms_norm(out, proj.norm) if proj.norm else out)

    # The LM head, and what the operations above are built from.

    def norm_linear(self, x: mx.array, matrix: Matrix, norm: Norm) -> mx.array:
        return matrix(self.rms_norm(x, norm)).astype(mx.float32)

    def softcap(self, logits: mx.array, limit: float) -> mx.array:
        return mx.tanh(logits / limit) * limit

    def linear_add(self, h: mx.array, matrix: Matrix, residual: mx.array) -> mx.array:
        return residual + self.linear(h, matrix)

    def linear(self, h: mx.array, matrix: Matrix) -> mx.array:
        return matrix(h / _HEADROOM).astype(mx.float32) * _HEADROOM

    def gather_linear(self, h: mx.array, matrix: Matrix, experts: mx.array) -> mx.array:
        return matrix.gather_matmul(h / _HEADROOM, experts).astype(mx.float32) * _HEADROOM

    def rms_norm(self, h: mx.array, norm: Norm) -> mx.array:
        return mx.fast.rms_norm(h, norm.weight, norm.epsilon)


def apply_rope(x: mx.array, rope: Rope, offset: int | mx.array) -> mx.array:
    dims, offset = 2 * len(rope.frequencies), offset + rope.position_offset if rope.position_offset else offset
    x = mx.fast.rope(x, dims, traditional=not rope.neox, base=None, scale=1.0, offset=offset, freqs=_periods(rope))
    return x if rope.attn_factor == 1 else x * mx.array([rope.attn_factor] * dims + [1.0] * (x.shape[-1] - dims))


@cache
def _periods(rope: Rope) -> mx.array:
    """`mx.fast.rope` takes the inverse of each frequency."""
    return mx.array(1 / np.maximum(np.array(rope.frequencies, np.float32), np.float32(1e-30)))
