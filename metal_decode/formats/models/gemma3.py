"""Gemma 3: windows in five layers of six, a norm after each branch, and GELU."""

from dataclasses import replace

from metal_decode.formats.layers import AttentionSpec, Rope
from metal_decode.formats.models import builder, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import ModelHeader
from metal_decode.formats.tensor_map import (
    AttentionMap,
    LayerMap,
    MlpMap,
    TensorMap,
)

_LAYERS_OF_27B = 62  # Nothing else in its header says that it scales its scores differently.


def local_rope(header: ModelHeader, size: int) -> Rope:
    return rope.read(header, size, neox=True, base=header.keys.number("rope.freq_base_swa", 10000.0), scaled=False)


def gelu_then(block: LayerBuilder, mlp: MlpMap, norm: str) -> MlpMap:
    return replace(mlp, activation="gelu", down=replace(mlp.down, norm=block.norm(norm)))


def attention(block: LayerBuilder, spec: AttentionSpec) -> AttentionMap:
    attn = block.attention(spec, qk_norm=True)
    return replace(attn, o_proj=replace(attn.o_proj, norm=block.norm("post_attention_norm")))


def finished(header: ModelHeader, network: TensorMap, cap: float) -> TensorMap:
    cap = header.keys.number("final_logit_softcapping", cap, low=0)
    return replace(network, embed_scale=header.config.hidden_size**0.5, logit_softcap=cap or None)


def build(header: ModelHeader) -> TensorMap:
    config, size = header.config, rope.rotary_dim(header, header.config.head_dim)
    has_window = header.keys.integer("attention.sliding_window", 0, low=0, high=2**30)
    windows = builder.windows(header, period=6) if has_window else [None] * config.layers
    whole = builder.attention_spec(header, rope.read(header, size, neox=True))
    if config.layers == _LAYERS_OF_27B:
        whole = replace(whole, scale=max(config.hidden_size // config.heads, 1) ** -0.5)
    local = replace(whole, rope=local_rope(header, size))

    def layer_of(block: LayerBuilder, index: int) -> LayerMap:
        spec = replace(local, window=windows[index]) if windows[index] else whole
        return builder.layer(attention(block, spec), gelu_then(block, block.mlp("ffn_norm"), "post_ffw_norm"))

    return finished(header, builder.network(header, layer_of), cap=0.0)
