"""Qwen 3.5 and later, dense or with experts: gated delta nets, and gated attention in every fourth layer."""

from dataclasses import replace

from metal_decode.formats.architectures import parts, rope
from metal_decode.formats.architectures.given import MAX_HEAD_SIZE, Given
from metal_decode.formats.layers import Attention, AttentionSpec, DeltaNet, DeltaSpec, Ffn, Layer, Rope
from metal_decode.formats.plan import Group, LayerPlan, Plan, Rows

_FFN_NORM = "post_attention_norm"
_STILL = 1e-30  # A frequency that never turns, and still has a period.


def _rope(given: Given) -> Rope:
    """Pairs are dealt in turn to time, height and width. In text all three are the position. Other pairs stay still."""
    turning = rope.read(given, halves=True)
    sections = given.keys.integers("rope.dimension_sections", 4, low=0)
    if not (cycle := sum(sections)):
        raise given.keys.invalid("rope.dimension_sections", "above 0 somewhere")
    kept = (f if j % cycle < 3 * sections[j % cycle % 3] else _STILL for j, f in enumerate(turning.frequencies))
    return replace(turning, frequencies=tuple(kept))


def _delta_spec(given: Given) -> DeltaSpec:
    keys = given.keys.within(f"{given.config.architecture}.ssm")
    spec = DeltaSpec(
        key_heads=keys.integer("group_count"),
        value_heads=keys.integer("time_step_rank"),
        head_size=keys.integer("state_size", high=MAX_HEAD_SIZE),
        taps=keys.integer("conv_kernel", low=2, high=16),
    )
    if spec.value_heads % spec.key_heads:
        raise keys.invalid("group_count", f"a divisor of the {spec.value_heads} value heads")
    if spec.head_size % 8:
        raise keys.invalid("state_size", "a multiple of 8")
    if keys.integer("inner_size") != spec.out_width:
        raise keys.invalid("inner_size", f"the value heads times the state size, {spec.out_width}")
    return spec


def _delta_net(block: parts.Block, spec: DeltaSpec) -> DeltaNet[Group, Group]:
    heights = dict(zip(("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"), spec.heights, strict=True))
    return DeltaNet(
        spec=spec,
        norm=block.norm("attn_norm"),
        qkv=block.matrices(block.given.config.width, heights),
        convolution=block.vector("ssm_conv1d.weight", spec.channels, spec.taps),
        rates=block.vector("ssm_a", spec.value_heads),
        rate_bias=block.vector("ssm_dt.bias", spec.value_heads),
        out_norm=block.norm("ssm_norm", spec.head_size),
    )


def _attention(block: parts.Block, spec: AttentionSpec) -> Attention[Group, Group]:
    """Each head's query is followed by its gate, in `attn_q` or at the start of a fused `attn_qkv`."""
    plain, size = block.attention(spec, head_norms=True), spec.head_size
    width, (queries, keys, values, _) = block.given.config.width, spec.heights
    if block.has("attn_qkv.weight"):
        both, *kv = block.fused("attn_qkv", width, (2 * queries, keys, values)).slots
    else:
        both, *kv = block.matrices(width, {"attn_q": 2 * queries, "attn_k": keys, "attn_v": values}).slots
    periods = spec.heads if both.rows else None
    q, gate = (replace(both, rows=Rows(start, start + size, 2 * size, periods)) for start in (0, size))
    return replace(plain, qkv=Group((q, *kv, gate)))


def _ffns(block: parts.Block) -> tuple[Ffn[Group, Group], ...]:
    config = block.given.config
    if config.architecture != "qwen35moe":
        return (block.ffn(_FFN_NORM),)
    hidden = block.given.keys.integer("expert_shared_feed_forward_length", config.ffn_width)
    share = block.matrices(config.width, {"ffn_gate_inp_shexp": 1})
    return block.experts(_FFN_NORM), replace(block.ffn(_FFN_NORM, hidden, suffix="_shexp"), share=share)


def plan(given: Given) -> Plan:
    keys, count = given.keys, given.config.layers
    attention, delta = replace(parts.attention_spec(given, _rope(given)), gated=True), _delta_spec(given)
    if "attention.recurrent_layers" in keys:
        recurrent = keys.integers("attention.recurrent_layers", count, low=0)
    else:
        recurrent = [(index + 1) % keys.integer("full_attention_interval", 4) for index in range(count)]

    def layer(block: parts.Block, index: int) -> LayerPlan:
        if recurrent[index]:
            return Layer(_delta_net(block, delta), block.end("ssm_out", delta.out_width), _ffns(block))
        return block.layer(_attention(block, attention), *_ffns(block))

    return parts.network(given, layer)
