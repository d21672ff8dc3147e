"""What the families build their plans from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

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


def attention_spec(
    header: ModelHeader, rope: Rope, kv_heads: int | None = None, size: int | None = None
) -> AttentionSpec:
    config, key = header.config, "attention.head_count_kv"
    kv_heads, size = kv_heads or header.keys.integer(key, config.kv_heads), size or config.head_dim
    if config.heads % kv_heads:
        raise header.keys.invalid(key, f"a divisor of the {config.heads} heads")
    return AttentionSpec(config.heads, kv_heads, size, float(1 / np.sqrt(np.float32(size))), rope)


def windows(header: ModelHeader, period: int | None) -> list[int | None]:
    """For each layer. Unless the file lists them, all have the window but the last of each period."""
    keys, count, key = header.keys, header.config.layers, "attention.sliding_window_pattern"
    window = keys.integer("attention.sliding_window", high=2**30)
    if keys.is_list(key):
        return [window if local else None for local in keys.integers(key, count, low=0)]
    period = keys.integer(key, period, low=0)
    return [None if period and index % period == period - 1 else window for index in range(count)]


@dataclass(frozen=True)
class LayerBuilder:
    """The tensors whose names start with one prefix."""

    header: ModelHeader
    prefix: str = ""

    def has(self, name: str) -> bool:
        return self.prefix + name in self.header.names

    def vector(self, name: str, *shape: int, optional: bool = False) -> TensorGroup:
        return TensorGroup((TensorRef(self.prefix + name, shape, optional),), is_matrix=False)

    def norm(self, name: str, size: int | None = None) -> Norm[TensorGroup]:
        return Norm(
            self.vector(f"{name}.weight", size or self.header.config.hidden_size), self.header.config.norm_epsilon
        )

    def matrices(self, n_cols: int, row_counts: Mapping[str, int], *stack: int) -> TensorGroup:
        return TensorGroup(
            tuple(TensorRef(f"{self.prefix}{name}.weight", (*stack, h, n_cols)) for name, h in row_counts.items())
        )

    def fused(self, name: str, n_cols: int, row_counts: tuple[int, ...], *stack: int) -> TensorGroup:
        """Several matrices in one tensor."""
        whole, ends = (
            TensorRef(f"{self.prefix}{name}.weight", (*stack, sum(row_counts), n_cols)),
            accumulate(row_counts),
        )
        rows = (RowSlice(end - n_rows, end, sum(row_counts)) for n_rows, end in zip(row_counts, ends, strict=True))
        return TensorGroup(tuple(replace(whole, rows=each) for each in rows))

    def biases(self, matrices: TensorGroup) -> TensorGroup:
        """Those that the file may have for them."""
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
            qkv = self.matrices(
                n_cols, {f"attn_{name}": h for name, h in zip(spec.projections, spec.proj_dims, strict=False)}
            )
        if not qk_norm:
            return Attention(spec, norm, qkv, self.biases(qkv), o_proj=o_proj)
        q_norm, k_norm = (self.norm(f"attn_{n}_norm", spec.head_dim) if n in spec.projections else None for n in "qk")
        return Attention(spec, norm, qkv, None, q_norm, k_norm, o_proj=o_proj)

    def mlp(self, norm: str, hidden: int = 0, *stack: int, suffix: str = "", biased: bool = False) -> MlpMap:
        config = self.header.config
        hidden = hidden or self.header.keys.integer("feed_forward_length", config.intermediate_size)
        if stack and self.has("ffn_gate_up_exps.weight"):
            gate_up = self.fused("ffn_gate_up_exps", config.hidden_size, (hidden, hidden), *stack)
        else:
            gate_up = self.matrices(
                config.hidden_size, {f"ffn_gate{suffix}": hidden, f"ffn_up{suffix}": hidden}, *stack
            )
        down = self.out_proj(f"ffn_down{suffix}", hidden, *stack, biased=biased)
        return Mlp(self.norm(norm), gate_up, down, bias=self.biases(gate_up) if biased else None)

    def router(self, norm: Norm[TensorGroup]) -> RouterMap:
        count = self.header.keys.integer("expert_count", high=_MAX_EXPERTS)
        used = self.header.keys.integer("expert_used_count", high=count)
        return Router(norm, self.matrices(self.header.config.hidden_size, {"ffn_gate_inp": count}), used)

    def experts(self, norm: str, hidden: int = 0, router: RouterMap | None = None, biased: bool = False) -> MlpMap:
        router, keys = router or self.router(self.norm(norm)), self.header.keys
        hidden = hidden or keys.integer(
            "expert_feed_forward_length", self.header.config.intermediate_size // router.top_k
        )
        stacks = self.mlp(norm, hidden, router.matrix.refs[0].n_rows, suffix="_exps", biased=biased)
        return replace(stacks, router=router)


def layer(attention: AttentionMap | DeltaNetMap, *mlps: MlpMap) -> LayerMap:
    return Layer(attention, MlpBlock(mlps))


def network(header: ModelHeader, layer_of: Callable[[LayerBuilder, int], LayerMap]) -> TensorMap:
    config = header.config
    embed, output = (
        TensorGroup((TensorRef(name, (config.vocab_size, config.hidden_size)),)) for name in (EMBEDDING, OUTPUT)
    )
    layers = tuple(layer_of(LayerBuilder(header, f"blk.{index}."), index) for index in range(config.layers))
    further = tuple(f"blk.{config.layers + i}." for i in range(header.keys.integer("nextn_predict_layers", 0, low=0)))
    skipped = frozenset(name for name in header.names if name.startswith(further))
    return Network(
        embed,
        layers,
        LayerBuilder(header).norm("output_norm"),
        output if OUTPUT in header.names else embed,
        skipped=skipped,
    )
