"""Llama, Mistral, Mixtral and SmolLM: GQA, RoPE on neighbouring pairs, and a SwiGLU MLP or MoE."""

from dataclasses import replace

from metal_decode.formats.models import builder, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import ROPE_FACTORS, ModelHeader
from metal_decode.formats.tensor_map import LayerMap, TensorMap


def build(header: ModelHeader, yarn: rope.Yarn | None = None, q_scale: tuple[float, int] | None = None) -> TensorMap:
    factors = rope.LONG_ROPE if header.keys.text("rope.scaling.type", "") == "longrope" else (ROPE_FACTORS,)
    config, rotary = header.config, rope.read(header, neox=False, factors=factors, yarn=yarn)
    spec = replace(builder.attention_spec(header, rotary), query_scale_by_position=q_scale)
    is_moe = header.keys.integer("expert_count", 0, low=0) > 0

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        mlp = block.experts("ffn_norm", config.intermediate_size) if is_moe else block.mlp("ffn_norm", biased=True)
        return builder.layer(block.attention(spec, output_bias=True), mlp)

    return replace(builder.network(header, layer), rope_factors=rope.factor_groups(factors, rotary))
