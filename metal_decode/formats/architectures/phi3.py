"""Phi-3 and Phi-4: fused matrices, RoPE on part of a head, and LongRoPE.

The sliding window is applied, as in transformers. llama.cpp ignores it.
"""

from dataclasses import replace

from metal_decode.formats.architectures import parts, rope
from metal_decode.formats.architectures.given import Given
from metal_decode.formats.plan import LayerPlan, Plan


def plan(given: Given) -> Plan:
    config = given.config
    turning = rope.read(given, halves=True, factors=rope.LONG_ROPE)
    window = given.keys.integer("attention.sliding_window", 0, low=0, high=2**32)
    spec = replace(parts.attention_spec(given, turning), window=window if 0 < window < config.context_length else None)

    def layer(block: parts.Block, index: int) -> LayerPlan:
        gate_up = block.fused("ffn_up", config.width, (config.ffn_width, config.ffn_width))
        return block.layer(block.attention(spec), replace(block.ffn("ffn_norm"), gate_up=gate_up))

    return replace(parts.network(given, layer), rope_factors=rope.factor_groups(rope.LONG_ROPE, turning))
