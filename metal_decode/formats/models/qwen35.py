"""Qwen 3.5 and later: Gated DeltaNet, with gated attention in every fourth layer, and a dense MLP or MoE."""

from dataclasses import replace

from metal_decode.formats.layers import AttentionSpec, DeltaNet, DeltaNetSpec, Network, NextN, Rope
from metal_decode.formats.models import builder, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import MAX_HEAD_DIM, ModelHeader
from metal_decode.formats.tensor_map import (
    AttentionMap,
    DeltaNetMap,
    LayerMap,
    RowSlice,
    TensorGroup,
    TensorMap,
    tensor_refs,
)

_MLP_NORM, _MTP_NORM = "post_attention_norm", "nextn.shared_head_norm"
_NO_ROTATION = 1e-30  # Too low to rotate anything, but not 0, so that its period is finite.


def _rope(header: ModelHeader) -> Rope:
    """Interleaved M-RoPE: pairs are assigned in turn to time, height and width, which in text are all the position."""
    rotary = rope.read(header, neox=True)
    sections = header.keys.integers("rope.dimension_sections", 4, low=0)
    if not (cycle := sum(sections)):
        raise header.keys.invalid("rope.dimension_sections", "above 0 somewhere")
    # A pair that belongs to none of those three sections does not rotate.
    kept = (f if j % cycle < 3 * sections[j % cycle % 3] else _NO_ROTATION for j, f in enumerate(rotary.frequencies))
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


def _gated_attention(block: LayerBuilder, spec: AttentionSpec) -> AttentionMap:
    """Each head's query is followed by its gate, in `attn_q` or at the start of a fused `attn_qkv`."""
    plain, dim = block.attention(spec, qk_norm=True), spec.head_dim
    n_cols, (q_dim, k_dim, v_dim, _) = block.header.config.hidden_size, spec.proj_dims
    if block.has("attn_qkv.weight"):
        q_and_gate, *kv = block.fused("attn_qkv", n_cols, (2 * q_dim, k_dim, v_dim)).refs
    else:
        q_and_gate, *kv = block.matrices(n_cols, {"attn_q": 2 * q_dim, "attn_k": k_dim, "attn_v": v_dim}).refs
    periods = spec.heads if q_and_gate.rows else None
    q, gate = (replace(q_and_gate, rows=RowSlice(start, start + dim, 2 * dim, periods)) for start in (0, dim))
    return replace(plain, qkv=TensorGroup((q, *kv, gate)))


def _attention_spec(header: ModelHeader) -> AttentionSpec:
    return replace(builder.attention_spec(header, _rope(header)), gated=True)


def _layer(block: LayerBuilder, attention: AttentionMap | DeltaNetMap) -> LayerMap:
    config = block.header.config
    if config.architecture != "qwen35moe":
        return builder.layer(attention, block.mlp(_MLP_NORM))
    shared_size = block.header.keys.integer("expert_shared_feed_forward_length", config.intermediate_size)
    gate = block.matrices(config.hidden_size, {"ffn_gate_inp_shexp": 1})
    shared_expert = replace(block.mlp(_MLP_NORM, shared_size, suffix="_shexp"), shared_expert_gate=gate)
    return builder.layer(attention, block.experts(_MLP_NORM), shared_expert)


def build(header: ModelHeader) -> TensorMap:
    config, keys = header.config, header.keys
    spec, delta_spec = _attention_spec(header), _delta_spec(header)
    if "attention.recurrent_layers" in keys:
        recurrent = keys.integers("attention.recurrent_layers", config.layers, low=0)
    else:
        recurrent = [(index + 1) % keys.integer("full_attention_interval", 4) for index in range(config.layers)]

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        return _layer(block, _delta_net(block, delta_spec) if recurrent[index] else _gated_attention(block, spec))

    return builder.network(header, layer)


def build_mtp(header: ModelHeader) -> TensorMap:
    """The MTP block, which follows the last layer. It uses the model's embedding, norm and LM head if it has none."""
    config, top = header.config, LayerBuilder(header)
    block, size = LayerBuilder(header, f"blk.{config.layers}."), config.hidden_size

    def table(own: str, shared: str) -> TensorGroup:
        source, name = (block, own) if block.has(f"{own}.weight") else (top, shared)
        return source.matrices(size, {name: config.vocab_size})

    network = Network(
        embed=table("nextn.embed_tokens", "token_embd"),
        layers=(_layer(block, _gated_attention(block, _attention_spec(header))),),
        output_norm=block.norm(_MTP_NORM) if block.has(f"{_MTP_NORM}.weight") else top.norm("output_norm"),
        output=table("nextn.shared_head_head", "output" if top.has("output.weight") else "token_embd"),
        nextn=NextN(
            block.matrices(2 * size, {"nextn.eh_proj": size}), block.norm("nextn.enorm"), block.norm("nextn.hnorm")
        ),
    )
    if network.output == network.embed:
        network = replace(network, output=network.embed)
    return replace(network, skipped=frozenset(header.names) - {ref.name for ref in tensor_refs(network)})
