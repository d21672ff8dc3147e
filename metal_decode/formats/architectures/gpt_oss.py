"""gpt-oss: a window in every other layer, sinks, biases everywhere, and experts with a clipped activation."""

from dataclasses import replace

from metal_decode.formats.architectures import parts, rope
from metal_decode.formats.architectures.given import Given
from metal_decode.formats.plan import LayerPlan, Plan


def plan(given: Given) -> Plan:
    config, windows = given.config, parts.windows(given, period=2)
    size, local_base = (
        rope.turned_size(given, config.head_size),
        given.keys.number("rope.freq_base_swa", config.rope_base),
    )
    whole, local = (rope.read(given, size, halves=True, base=base) for base in (config.rope_base, local_base))

    def layer(block: parts.Block, index: int) -> LayerPlan:
        spec = replace(parts.attention_spec(given, local if windows[index] else whole), window=windows[index])
        mixer = replace(block.attention(spec), sinks=block.vector("attn_sinks.weight", spec.heads))
        router = block.router(block.norm("post_attention_norm"))
        router = replace(router, bias=block.biases(router.matrix))
        experts = block.experts("post_attention_norm", router=router, biased=True)
        return block.layer(mixer, replace(experts, activation="clipped"), biased=True)

    return parts.network(given, layer)
