"""Llama, Mistral, Mixtral and SmolLM: GQA, RoPE on neighbouring pairs, and a SwiGLU MLP or MoE."""

from dataclasses import replace

from metal_decode.formats.layers import AttentionSpec
from metal_decode.formats.models import builder, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import ModelHeader
from metal_decode.formats.tensor_map import LayerMap, TensorMap


def attention_spec(header: ModelHeader, yarn: rope.Yarn | None = None) -> AttentionSpec:
    rotary_dim = rope.rotary_dim(header, header.config.head_dim)
    rotary = rope.read(header, rotary_dim, neox=False, factors=rope.factor_names(header), yarn=yarn)
    return builder.attention_spec(header, rotary)


def build(header: ModelHeader, spec: AttentionSpec | None = None) -> TensorMap:
    config, spec = header.config, spec or attention_spec(header)
    is_moe = header.keys.integer("expert_count", 0, low=0) > 0

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        mlp = block.experts("ffn_norm", config.intermediate_size) if is_moe else block.mlp("ffn_norm", biased=True)
        return builder.layer(block.attention(spec, output_bias=True), mlp)

    network = builder.network(header, layer)
    return replace(network, rope_factors=rope.factor_groups(rope.factor_names(header), spec.rope))
