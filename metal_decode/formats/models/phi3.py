"""Phi-3 and Phi-4: fused QKV and gate/up matrices, RoPE on part of each head, and LongRoPE.

The sliding window is applied, as in transformers. llama.cpp ignores it.
"""

from dataclasses import replace

from metal_decode.formats.models import builder, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import ModelHeader
from metal_decode.formats.tensor_map import LayerMap, TensorMap


def build(header: ModelHeader) -> TensorMap:
    config = header.config
    rotary = rope.read(header, neox=True, factors=rope.LONG_ROPE)
    window = header.keys.integer("attention.sliding_window", 0, low=0, high=2**32)
    spec = builder.attention_spec(header, rotary)
    if 0 < window < config.context_length:
        spec = replace(spec, window=window)

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        gate_up = block.fused("ffn_up", config.hidden_size, (config.intermediate_size, config.intermediate_size))
        return builder.layer(block.attention(spec), replace(block.mlp("ffn_norm"), gate_up=gate_up))

    return replace(builder.network(header, layer), rope_factors=rope.factor_groups(rope.LONG_ROPE, rotary))
