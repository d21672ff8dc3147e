"""Qwen 3: GQA with QK-norm, NeoX-style RoPE, and a SwiGLU MLP or MoE."""

from metal_decode.formats.models import builder, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import ModelHeader
from metal_decode.formats.tensor_map import LayerMap, TensorMap


def build(header: ModelHeader) -> TensorMap:
    spec = builder.attention_spec(header, rope.read(header, neox=True))

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        mlp = block.experts if header.config.architecture == "qwen3moe" else block.mlp
        return builder.layer(block.attention(spec, qk_norm=True), mlp("ffn_norm"))

    return builder.network(header, layer)
