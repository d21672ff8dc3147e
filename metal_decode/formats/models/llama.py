"""Llama, Mistral, Mixtral and SmolLM: GQA, RoPE on neighbouring pairs, and a SwiGLU MLP or MoE."""

from dataclasses import replace

from metal_decode.formats.models import builder, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import ROPE_FACTORS, ModelHeader
from metal_decode.formats.tensor_map import LayerMap, TensorMap


def build(
    header: ModelHeader,
    yarn: rope.Yarn | None = None,
    q_scale: tuple[float, int] | None = None,
    attention_scale: float = 0.0,
    shared_expert_size: int = 0,
) -> TensorMap:
    """The options are for the families that extend Llama. An `attention_scale` of 0 means 1 / sqrt(head_dim)."""
    factors = rope.LONG_ROPE if header.keys.text("rope.scaling.type", "") == "longrope" else (ROPE_FACTORS,)
    config, rotary = header.config, rope.read(header, neox=False, factors=factors, yarn=yarn)
    spec = builder.attention_spec(header, rotary)
    spec = replace(spec, scale=attention_scale or spec.scale, query_scale_by_position=q_scale)
    is_moe = header.keys.integer("expert_count", 0, low=0) > 0

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        mlps = [block.experts("ffn_norm", config.intermediate_size) if is_moe else block.mlp("ffn_norm", biased=True)]
        if is_moe and shared_expert_size:
            mlps.append(block.mlp("ffn_norm", shared_expert_size, suffix="_shexp"))
        return builder.layer(block.attention(spec, output_bias=True), *mlps)

    return replace(builder.network(header, layer), rope_factors=rope.factor_groups(factors, rotary))
