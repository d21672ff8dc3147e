"""The operations of one forward pass, each ready to be timed on the loaded weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from metal_decode import engine
from metal_decode.engine import microbench
from metal_decode.engine.recorder import OpCall, record_forward
from metal_decode.formats import tensor_map
from metal_decode.kernels.batch import Batch, positions_of
from metal_decode.kernels.kv_cache import KVCache, padded_kv_len
from metal_decode.kernels.matrix import Matrix
from metal_decode.kernels.ops import Route
from metal_decode.model import COMPILED_TOKENS
from metal_decode.model.sequence import TokenSequence

Kind = tuple[str, str]  # An operation's name, and the types of its tensors.


@dataclass(frozen=True)
class ProfiledOp:
    kind: Kind
    bytes: int  # The size of the weights that the operation reads, as stored in the file, or of the layer's state.
    start: mx.array  # An input for `link`.
    link: microbench.ChainedOp
    matrix: Matrix | None = None
    is_compiled: bool = True  # False for a lookup, which has nothing to fuse, and for a write to the KV cache.


def step_ops(
    loaded: engine.Engine, sequence: TokenSequence, n_tokens: int = 1, all_logits: bool = True
) -> Iterator[ProfiledOp]:
    """Yield the operations of the forward pass of `n_tokens` that would follow this sequence."""
    kernels, random, starts = loaded.kernels, np.random.default_rng(0), (sequence.length,)
    is_compiled = kernels.compiles and all_logits and n_tokens <= COMPILED_TOKENS
    positions, end = positions_of(starts, (n_tokens,)) if is_compiled else starts, sequence.length + n_tokens
    batch = Batch(mx.zeros(n_tokens, mx.uint32), (n_tokens,), positions, kv_lens=(padded_kv_len(end),))
    matrices = tensor_map.by_group(loaded.checkpoint.tensor_map, loaded.model.weights)

    def values(*shape: int) -> mx.array:
        return mx.array(random.standard_normal(shape, np.float32))

    def input_of(call: OpCall) -> mx.array:
        is_lm_head = call.name in ("output", "softcap")
        return values(1 if is_lm_head and not all_logits else n_tokens, *call.input_shape)

    def without_matrix(call: OpCall) -> ProfiledOp:
        x, (weights,) = input_of(call), call.with_matrices(lambda ref: matrices[ref.group])
        if call.op == "softcap":
            return ProfiledOp((call.name, ""), 0, x, lambda last: kernels.softcap(last, weights))
        spec, state, dtype = weights.spec, sequence.states[call.state_index], kernels.attention_dtype
        size = tensor_map.state_bytes(spec, end, kernels.cache_type.bytes_per_value)
        if not isinstance(state, KVCache):
            link = microbench.gated_delta_update(kernels, x, weights, state.arrays[:2])
            return ProfiledOp((call.name, "f32"), size, x, link)
        q = values(1, spec.heads, n_tokens, spec.head_dim).astype(dtype)
        kv = values(2, spec.kv_heads, n_tokens, spec.head_dim).astype(dtype) if spec.has_k else None
        link = microbench.attend(state, q, kv, batch, weights.sinks)
        return ProfiledOp((call.name, state.type.name), size, q, link, is_compiled=False)

    def with_matrix(call: OpCall) -> ProfiledOp:
        ref, weights = call.matrices[0], call.with_matrices(lambda ref: matrices[ref.group])
        kind = call.name, "+".join(dict.fromkeys(tensor.type for tensor in ref.tensors))
        x, matrix, route, n_experts = input_of(call), matrices[ref.group], None, 1
        if call.op == "embedding":
            size = n_tokens * ref.tensors[0].row_bytes
            return ProfiledOp(kind, size, x, lambda last: kernels.embedding(batch.tokens, matrix), matrix, False)
        if call.top_k:
            experts = np.array(
                [random.permutation(ref.group.experts)[: call.top_k] for _ in range(n_tokens)], np.uint32
            )
            route, n_experts = Route(mx.array(experts), values(n_tokens, call.top_k)), len(np.unique(experts))
        extra_args = {"qkv": (batch,), "glu": (route,), "out_proj_add": (ref.n_rows, route)}.get(call.op, ())
        size = sum(tensor.data.size // tensor.experts for tensor in ref.tensors) * n_experts
        return ProfiledOp(kind, size, x, getattr(microbench, call.op)(kernels, x, *weights, *extra_args), matrix)

    for call in record_forward(loaded.checkpoint):
        if call.op in ("attention", "gated_delta_update", "softcap"):  # `qkv` is timed apart from `attention`.
            yield without_matrix(call)
        elif call.op not in ("attention_block", "mlp_block"):
            yield with_matrix(call)
