"""The building blocks of the families' tensor maps: RMSNorm, attention, MLP and mixture of experts (MoE)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from metal_decode.formats.layers import (
    Attention,
    AttentionSpec,
    Layer,
    Mlp,
    MlpBlock,
    Network,
    Norm,
    OutProj,
    Rope,
    Router,
)
from metal_decode.formats.models.hparams import EMBEDDING, OUTPUT, ModelHeader
from metal_decode.formats.tensor_map import (
    AttentionMap,
    DeltaNetMap,
    LayerMap,
    MlpMap,
    OutProjMap,
    RouterMap,
    RowSlice,
    TensorGroup,
    TensorMap,
    TensorRef,
)

_MAX_EXPERTS = 4096


def attention_spec(header: ModelHeader, rope: Rope, kv_heads: int = 0, head_dim: int = 0) -> AttentionSpec:
    """Describe grouped-query attention (GQA). `kv_heads` and `head_dim` default to the header's."""
    config, key = header.config, "attention.head_count_kv"
    kv_heads, head_dim = kv_heads or header.keys.integer(key, config.kv_heads), head_dim or config.head_dim
    if config.heads % kv_heads:
        raise header.keys.invalid(key, f"a divisor of the {config.heads} heads")
    return AttentionSpec(config.heads, kv_heads, head_dim, float(1 / np.sqrt(np.float32(head_dim))), rope)


def windows(header: ModelHeader, period: int | None) -> list[int | None]:
    """Each layer's sliding window, or None. Unless the file lists them, every `period`th layer has full attention."""
    keys, count, key = header.keys, header.config.layers, "attention.sliding_window_pattern"
    window = keys.integer("attention.sliding_window", high=2**30)
    if keys.is_list(key):
        return [window if local else None for local in keys.integers(key, count, low=0)]
    period = keys.integer(key, period, low=0)
    return [None if period and index % period == period - 1 else window for index in range(count)]


@dataclass(frozen=True)
class LayerBuilder:
    """Builds weights from the tensors whose names start with `prefix`, such as "blk.0."."""

    header: ModelHeader
    prefix: str = ""

    def has(self, name: str) -> bool:
        return self.prefix + name in self.header.names

    def vector(self, name: str, *shape: int, optional: bool = False) -> TensorGroup:
        return TensorGroup((TensorRef(self.prefix + name, shape, optional),), is_matrix=False)

    def norm(self, name: str, size: int | None = None) -> Norm[TensorGroup]:
        config = self.header.config
        return Norm(self.vector(f"{name}.weight", size or config.hidden_size), config.norm_epsilon)

    def matrices(self, n_cols: int, row_counts: Mapping[str, int], *stack: int) -> TensorGroup:
        refs = (TensorRef(f"{self.prefix}{name}.weight", (*stack, rows, n_cols)) for name, rows in row_counts.items())
        return TensorGroup(tuple(refs))

    def fused(self, name: str, n_cols: int, row_counts: tuple[int, ...], *stack: int) -> TensorGroup:
        """Split one tensor into consecutive matrices with these row counts."""
        total = sum(row_counts)
        ref = TensorRef(f"{self.prefix}{name}.weight", (*stack, total, n_cols))
        bounds = pairwise(accumulate(row_counts, initial=0))
        return TensorGroup(tuple(replace(ref, rows=RowSlice(start, stop, total)) for start, stop in bounds))

    def biases(self, matrices: TensorGroup) -> TensorGroup:
        """The optional bias of each of these matrices."""
        refs = (TensorRef(ref.name.replace(".weight", ".bias"), ref.shape[:-1], optional=True) for ref in matrices.refs)
        return TensorGroup(tuple(dict.fromkeys(refs)), is_matrix=False)

    def out_proj(self, name: str, n_cols: int, *stack: int, biased: bool = False) -> OutProjMap:
        matrix = self.matrices(n_cols, {name: self.header.config.hidden_size}, *stack)
        return OutProj(matrix, self.biases(matrix) if biased else None)

    def attention(self, spec: AttentionSpec, qk_norm: bool = False, output_bias: bool = False) -> AttentionMap:
        """A layer with QK-norm has no Q, K or V biases."""
        n_cols = self.header.config.hidden_size
        norm, o_proj = self.norm("attn_norm"), self.out_proj("attn_output", spec.out_dim, biased=output_bias)
        if self.has("attn_qkv.weight") and spec.projections == "qkv" and not spec.gated:
            qkv = self.fused("attn_qkv", n_cols, spec.proj_dims)
        else:
            names = (f"attn_{name}" for name in spec.projections)
            qkv = self.matrices(n_cols, dict(zip(names, spec.proj_dims, strict=False)))
        if not qk_norm:
            return Attention(spec, norm, qkv, self.biases(qkv), o_proj=o_proj)
        q_norm, k_norm = (self.norm(f"attn_{n}_norm", spec.head_dim) if n in spec.projections else None for n in "qk")
        return Attention(spec, norm, qkv, None, q_norm, k_norm, o_proj=o_proj)

    def mlp(self, norm: str, size: int = 0, *stack: int, suffix: str = "", biased: bool = False) -> MlpMap:
        config = self.header.config
        size = size or self.header.keys.integer("feed_forward_length", config.intermediate_size)
        if stack and self.has("ffn_gate_up_exps.weight"):
            gate_up = self.fused("ffn_gate_up_exps", config.hidden_size, (size, size), *stack)
        else:
            gate_up = self.matrices(config.hidden_size, {f"ffn_gate{suffix}": size, f"ffn_up{suffix}": size}, *stack)
        down = self.out_proj(f"ffn_down{suffix}", size, *stack, biased=biased)
        return Mlp(self.norm(norm), gate_up, down, bias=self.biases(gate_up) if biased else None)

    def router(self, norm: Norm[TensorGroup]) -> RouterMap:
        n_experts = self.header.keys.integer("expert_count", high=_MAX_EXPERTS)
        top_k = self.header.keys.integer("expert_used_count", high=n_experts)
        return Router(norm, self.matrices(self.header.config.hidden_size, {"ffn_gate_inp": n_experts}), top_k)

    def experts(self, norm: str, size: int = 0, router: RouterMap | None = None, biased: bool = False) -> MlpMap:
        router = router or self.router(self.norm(norm))
        default_size = self.header.config.intermediate_size // router.top_k
        size = size or self.header.keys.integer("expert_feed_forward_length", default_size)
        stacks = self.mlp(norm, size, router.matrix.refs[0].n_rows, suffix="_exps", biased=biased)
        return replace(stacks, router=router)


def layer(attention: AttentionMap | DeltaNetMap, *mlps: MlpMap) -> LayerMap:
    return Layer(attention, MlpBlock(mlps))


def network(header: ModelHeader, build_layer: Callable[[LayerBuilder, int], LayerMap]) -> TensorMap:
    config = header.config
    shape = (config.vocab_size, config.hidden_size)
    embed = TensorGroup((TensorRef(EMBEDDING, shape),))
    layers = tuple(build_layer(LayerBuilder(header, f"blk.{index}."), index) for index in range(config.layers))
    lm_head = TensorGroup((TensorRef(OUTPUT, shape),)) if OUTPUT in header.names else embed
    mtp_layers = header.keys.integer("nextn_predict_layers", 0, low=0)  # Multi-token prediction: see draft_head.py.
    mtp_prefixes = tuple(f"blk.{config.layers + index}." for index in range(mtp_layers))
    skipped = frozenset(name for name in header.names if name.startswith(mtp_prefixes))
    return Network(embed, layers, LayerBuilder(header).norm("output_norm"), lm_head, skipped=skipped)
