"""Qwen 3.5 and later, dense or with experts: gated delta nets, and gated attention in every fourth layer."""

from dataclasses import replace

from metal_decode.formats.layers import AttentionSpec, DeltaNet, DeltaNetSpec, Rope
from metal_decode.formats.models import builder, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import MAX_HEAD_DIM, ModelHeader
from metal_decode.formats.tensor_map import (
    AttentionMap,
    DeltaNetMap,
    LayerMap,
    MlpMap,
    RowSlice,
    TensorGroup,
    TensorMap,
)

_FFN_NORM = "post_attention_norm"
_STILL = 1e-30  # A frequency that never turns, and still has a period.


def _rope(header: ModelHeader) -> Rope:
    """Pairs are dealt in turn to time, height and width. In text all three are the position. Other pairs stay still."""
    rotary = rope.read(header, neox=True)
    sections = header.keys.integers("rope.dimension_sections", 4, low=0)
    if not (cycle := sum(sections)):
        raise header.keys.invalid("rope.dimension_sections", "above 0 somewhere")
    kept = (f if j % cycle < 3 * sections[j % cycle % 3] else _STILL for j, f in enumerate(rotary.frequencies))
    return replace(rotary, frequencies=tuple(kept))


def _delta_spec(header: ModelHeader) -> DeltaNetSpec:
    keys = header.keys.within(f"{header.config.architecture}.ssm")
    spec = DeltaNetSpec(
        key_heads=keys.integer("group_count"),
        value_heads=keys.integer("time_step_rank"),
        head_dim=keys.integer("state_size", high=MAX_HEAD_DIM),
        conv_kernel=keys.integer("conv_kernel", low=2, high=16),
    )
    if spec.value_heads % spec.key_heads:
        raise keys.invalid("group_count", f"a divisor of the {spec.value_heads} value heads")
    if spec.head_dim % 8:
        raise keys.invalid("state_size", "a multiple of 8")
    if keys.integer("inner_size") != spec.out_dim:
        raise keys.invalid("inner_size", f"the value heads times the state size, {spec.out_dim}")
    return spec


def _delta_net(block: LayerBuilder, spec: DeltaNetSpec) -> DeltaNetMap:
    row_counts = dict(zip(("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"), spec.proj_dims, strict=True))
    return DeltaNet(
        spec=spec,
        norm=block.norm("attn_norm"),
        qkv=block.matrices(block.header.config.hidden_size, row_counts),
        convolution=block.vector("ssm_conv1d.weight", spec.channels, spec.conv_kernel),
        ssm_a=block.vector("ssm_a", spec.value_heads),
        dt_bias=block.vector("ssm_dt.bias", spec.value_heads),
        out_norm=block.norm("ssm_norm", spec.head_dim),
        o_proj=block.out_proj("ssm_out", spec.out_dim),
    )


def _attention(block: LayerBuilder, spec: AttentionSpec) -> AttentionMap:
    """Each head's query is followed by its gate, in `attn_q` or at the start of a fused `attn_qkv`."""
    plain, size = block.attention(spec, qk_norm=True), spec.head_dim
    n_cols, (queries, keys, values, _) = block.header.config.hidden_size, spec.proj_dims
    if block.has("attn_qkv.weight"):
        both, *kv = block.fused("attn_qkv", n_cols, (2 * queries, keys, values)).refs
    else:
        both, *kv = block.matrices(n_cols, {"attn_q": 2 * queries, "attn_k": keys, "attn_v": values}).refs
    periods = spec.heads if both.rows else None
    q, gate = (replace(both, rows=RowSlice(start, start + size, 2 * size, periods)) for start in (0, size))
    return replace(plain, qkv=TensorGroup((q, *kv, gate)))


def _mlps(block: LayerBuilder) -> tuple[MlpMap, ...]:
    config = block.header.config
    if config.architecture != "qwen35moe":
        return (block.mlp(_FFN_NORM),)
    hidden = block.header.keys.integer("expert_shared_feed_forward_length", config.intermediate_size)
    share = block.matrices(config.hidden_size, {"ffn_gate_inp_shexp": 1})
    return block.experts(_FFN_NORM), replace(block.mlp(_FFN_NORM, hidden, suffix="_shexp"), shared_expert_gate=share)


def build(header: ModelHeader) -> TensorMap:
    keys, count = header.keys, header.config.layers
    attention, delta = replace(builder.attention_spec(header, _rope(header)), gated=True), _delta_spec(header)
    if "attention.recurrent_layers" in keys:
        recurrent = keys.integers("attention.recurrent_layers", count, low=0)
    else:
        recurrent = [(index + 1) % keys.integer("full_attention_interval", 4) for index in range(count)]

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        if recurrent[index]:
            return builder.layer(_delta_net(block, delta), *_mlps(block))
        return builder.layer(_attention(block, attention), *_mlps(block))

    return builder.network(header, layer)
