"""gpt-oss: a window in every other layer, sinks, biases everywhere, and experts with a clipped activation."""

from dataclasses import replace

from metal_decode.formats.models import builder, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import ModelHeader
from metal_decode.formats.tensor_map import (
    LayerMap,
    TensorMap,
)


def build(header: ModelHeader) -> TensorMap:
    config, windows = header.config, builder.windows(header, period=2)
    size, local_base = (
        rope.rotary_dim(header, config.head_dim),
        header.keys.number("rope.freq_base_swa", config.rope_base),
    )
    whole, local = (rope.read(header, size, neox=True, base=base) for base in (config.rope_base, local_base))

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        spec = replace(builder.attention_spec(header, local if windows[index] else whole), window=windows[index])
        attn = replace(block.attention(spec, output_bias=True), sinks=block.vector("attn_sinks.weight", spec.heads))
        router = block.router(block.norm("post_attention_norm"))
        router = replace(router, bias=block.biases(router.matrix))
        experts = block.experts("post_attention_norm", router=router, biased=True)
        return builder.layer(attn, replace(experts, activation="swiglu_oai"))

    return builder.network(header, layer)
