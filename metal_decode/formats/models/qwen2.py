"""Qwen 2: GQA with Q, K and V biases, NeoX-style RoPE, and a SwiGLU MLP."""

from metal_decode.formats.models import builder, rope
from metal_decode.formats.models.hparams import ModelHeader
from metal_decode.formats.tensor_map import TensorMap


def build(header: ModelHeader) -> TensorMap:
    spec = builder.attention_spec(header, rope.read(header, neox=True))
    return builder.network(header, lambda block, index: builder.layer(block.attention(spec), block.mlp("ffn_norm")))
