"""Launches the Metal kernels of attention that read no weight matrix: QK-norm with RoPE, and attention itself."""

import mlx.core as mx

from metal_decode.formats.layers import AttentionSpec
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.cache_type import GROUP, CacheType
from metal_decode.kernels.kv_cache import KVCache
from metal_decode.kernels.metal.source import LANES, Library, TemplateArgs, scalar
from metal_decode.kernels.ops import QKV, Attention
from metal_decode.kernels.state import SMALL_BATCH

_SPLITS = 64
# Limits on a thread's registers in attention.metal: the elements that it owns of one head and of all its query heads,
# and the scores that it holds at once.
_MAX_ELEMENTS, _MAX_QUERY_ELEMENTS, _MAX_SCORES = 8, 32, 16


def qk_norm_rope(library: Library, projected: mx.array, attn: Attention, rotation: mx.array, dtype: mx.Dtype) -> QKV:
    """`projected` is the output of `attn.qkv`."""
    spec, (n_tokens, stride), q_norm = attn.spec, projected.shape, attn.q_norm
    assert q_norm
    n_heads = spec.heads + 2 * spec.kv_heads if spec.has_k else spec.heads
    norms = q_norm.weight, (attn.k_norm or q_norm).weight, scalar(q_norm.epsilon)
    inputs = [scalar(n_tokens, integer=True), projected, *norms, rotation]
    template: TemplateArgs = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HEAD_DIM": spec.head_dim, "OUT": dtype}
    template |= {"PAIRS": len(spec.rope.frequencies), "NORM_VALUES": bool(spec.value_epsilon)}
    template |= {"STRIDE": stride, "V_START": sum(spec.proj_dims[: 2 if spec.has_v else 1])}
    grid, shape = (LANES, n_heads, n_tokens), (n_heads, n_tokens, spec.head_dim)
    (out,) = library.run("qk_norm_rope", inputs, template, grid, (LANES, 1, 1), [shape], dtype)
    q = out[: spec.heads].reshape(1, n_tokens, spec.heads, -1).swapaxes(1, 2)
    kv = out[spec.heads :].reshape(2, spec.kv_heads, n_tokens, -1) if spec.has_k else None
    return QKV(q, kv, projected[:, -spec.out_dim :] if spec.gated else None)


class MetalKVCache(KVCache):
    """A KV cache that our attention kernels read in a pass of up to 8 tokens. A longer pass uses MLX's attention."""

    def __init__(self, spec: AttentionSpec, cache_type: CacheType, ring_size: int | None, library: Library) -> None:
        super().__init__(spec, cache_type, ring_size)
        self._library = library

    def attend(self, q: mx.array, kv: mx.array | None, batch: Batch, sinks: mx.array | None = None) -> mx.array:
        if batch.n_tokens > SMALL_BATCH:
            return super().attend(q, kv, batch, sinks)
        # MLX copies an input that is not row-contiguous. So `qkv` writes Q token by token, and the whole cache goes in.
        by_token, rows = self._quantize(q.swapaxes(1, 2), kv) if self.type.is_quantized else (q.swapaxes(1, 2), kv)
        if rows is not None:
            self._write(rows, batch)
        return self._split_attention(by_token, batch, sinks, q.dtype).swapaxes(1, 2)

    def _quantize(self, q: mx.array, kv: mx.array | None) -> tuple[mx.array, mx.array | None]:
        """Return the rotated queries, and the keys and values as rows of the cache."""
        if kv is None:
            return self.type.rotate(q), None
        inputs = [scalar(q.size // GROUP, integer=True), q, kv]
        shapes = [q.shape, (*kv.shape[:-1], self.storage.shape[-1])]
        template: TemplateArgs = {"HEAD_DIM": self.spec.head_dim}
        grid, dtypes = (LANES, (q.size + kv.size) // GROUP, 1), [mx.float32, mx.int8]
        rotated, rows = self._library.run("kv_quantize", inputs, template, grid, (LANES, 1, 1), shapes, dtypes)
        return rotated, rows

    def _split_attention(self, q: mx.array, batch: Batch, sinks: mx.array | None, dtype: mx.Dtype) -> mx.array:
        """`q` and the result are (1, n_tokens, heads, head_dim)."""
        spec, n_tokens, run = self.spec, batch.n_tokens, self._library.run
        gqa = spec.heads // spec.kv_heads
        elements = min(-(-spec.head_dim // LANES), _MAX_ELEMENTS, max(_MAX_QUERY_ELEMENTS // gqa, 1))
        if self.type.is_quantized:  # A thread's elements must lie in one group.
            elements = 1 << elements.bit_length() - 1
        simdgroups = -(-spec.head_dim // (elements * LANES))
        tile = max(_MAX_SCORES // max(gqa, elements, 4), 1)
        shared: TemplateArgs = {"HEAD_DIM": spec.head_dim, "WINDOW": spec.window or 0, "SPLITS": _SPLITS}
        shared["QUANTIZED"] = self.type.is_quantized
        # Pass only the first position. MLX makes an array of under 8 elements `constant`, so with all the positions,
        # width 8 would compile a second kernel.
        start = batch.positions[:1]

        inputs = [q, self.storage, start, scalar(self.storage.shape[2], integer=True), scalar(spec.scale)]
        template = shared | {"KV_HEADS": spec.kv_heads, "GQA": gqa, "ROW": self.storage.shape[3]}
        template |= {"ELEMENTS": elements, "SIMDGROUPS": simdgroups, "TILE": tile}
        threads, shapes = simdgroups * LANES, [(n_tokens, spec.heads, _SPLITS, size) for size in (spec.head_dim, 2)]
        grid = threads * n_tokens, _SPLITS, spec.kv_heads
        splits = run("attention", inputs, template, grid, (threads, 1, 1), shapes)

        inputs = [*splits, start, start if sinks is None else sinks]
        template = shared | {"HEADS": spec.heads, "HAS_SINKS": sinks is not None, "OUT": dtype}
        grid, shape = (spec.head_dim, spec.heads, n_tokens), (1, n_tokens, spec.heads, spec.head_dim)
        return run("attention_merge", inputs, template, grid, (2 * LANES, 1, 1), [shape], dtype)[0]
