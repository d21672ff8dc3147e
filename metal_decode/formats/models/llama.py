"""Llama, Mistral, Mixtral and SmolLM: RoPE turns neighbours, by the file's factors where it has them."""

from dataclasses import replace

from metal_decode.formats.layers import AttentionSpec
from metal_decode.formats.models import builder, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import ModelHeader
from metal_decode.formats.tensor_map import (
    LayerMap,
    TensorMap,
)


def attention_spec(header: ModelHeader, yarn: rope.Yarn | None = None) -> AttentionSpec:
    size = rope.rotary_dim(header, header.config.head_dim)
    rotary = rope.read(header, size, neox=False, factors=rope.factor_names(header), yarn=yarn)
    return builder.attention_spec(header, rotary)


def build(header: ModelHeader, spec: AttentionSpec | None = None) -> TensorMap:
    spec = spec or attention_spec(header)
    has_experts = header.keys.integer("expert_count", 0, low=0)

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        mlp = (
            block.experts("ffn_norm", header.config.intermediate_size)
            if has_experts
            else block.mlp("ffn_norm", biased=True)
        )
        return builder.layer(block.attention(spec, output_bias=True), mlp)

    return replace(
        builder.network(header, layer), rope_factors=rope.factor_groups(rope.factor_names(header), spec.rope)
    )
