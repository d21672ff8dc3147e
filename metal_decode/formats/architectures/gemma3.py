"""Gemma 3: windows in five layers of six, a norm after each branch, and GELU."""

from dataclasses import replace

from metal_decode.formats.architectures import parts, rope
from metal_decode.formats.architectures.given import Given
from metal_decode.formats.layers import AttentionSpec, Ffn, Rope
from metal_decode.formats.plan import Group, LayerPlan, Plan

_LAYERS_OF_27B = 62  # Nothing else in its header says that it scales its scores differently.


def local_rope(given: Given, size: int) -> Rope:
    return rope.read(given, size, halves=True, base=given.keys.number("rope.freq_base_swa", 10000.0), scaled=False)


def gelu_then(block: parts.Block, ffn: Ffn[Group, Group], norm: str) -> Ffn[Group, Group]:
    return replace(ffn, activation="gelu", down=replace(ffn.down, norm=block.norm(norm)))


def layer(block: parts.Block, spec: AttentionSpec, *ffns: Ffn[Group, Group]) -> LayerPlan:
    plain = block.layer(block.attention(spec, head_norms=True), *ffns)
    return replace(plain, mixer_out=replace(plain.mixer_out, norm=block.norm("post_attention_norm")))


def finished(given: Given, network: Plan, cap: float) -> Plan:
    cap = given.keys.number("final_logit_softcapping", cap, low=0)
    return replace(network, embed_scale=given.config.width**0.5, cap=cap or None)


def plan(given: Given) -> Plan:
    config, size = given.config, rope.turned_size(given, given.config.head_size)
    has_window = given.keys.integer("attention.sliding_window", 0, low=0, high=2**30)
    windows = parts.windows(given, period=6) if has_window else [None] * config.layers
    whole = parts.attention_spec(given, rope.read(given, size, halves=True))
    if config.layers == _LAYERS_OF_27B:
        whole = replace(whole, scale=max(config.width // config.heads, 1) ** -0.5)
    local = replace(whole, rope=local_rope(given, size))

    def layer_of(block: parts.Block, index: int) -> LayerPlan:
        spec = replace(local, window=windows[index]) if windows[index] else whole
        return layer(block, spec, gelu_then(block, block.ffn("ffn_norm"), "post_ffw_norm"))

    return finished(given, parts.network(given, layer_of), cap=0.0)
