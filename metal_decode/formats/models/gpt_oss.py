"""gpt-oss: a sliding window in every other layer, attention sinks, biases everywhere, and MoE with a clamped SwiGLU."""

from dataclasses import replace

from metal_decode.formats.models import builder, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import ModelHeader
from metal_decode.formats.tensor_map import LayerMap, TensorMap


def build(header: ModelHeader) -> TensorMap:
    config, windows = header.config, builder.windows(header, period=2)
    sliding_base = header.keys.number("rope.freq_base_swa", config.rope_base)
    full, sliding = (rope.read(header, neox=True, base=base) for base in (config.rope_base, sliding_base))

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        spec = replace(builder.attention_spec(header, sliding if windows[index] else full), window=windows[index])
        attn = replace(block.attention(spec, output_bias=True), sinks=block.vector("attn_sinks.weight", spec.heads))
        router = block.router(block.norm("post_attention_norm"))
        router = replace(router, bias=block.biases(router.matrix))
        experts = block.experts("post_attention_norm", router=router, biased=True)
        return builder.layer(attn, replace(experts, activation="swiglu_oai"))

    return builder.network(header, layer)
