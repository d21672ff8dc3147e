"""Gemma 3: a sliding window in five layers of six, QK-norm, GeGLU, and an RMSNorm before each residual add."""

from dataclasses import replace

from metal_decode.formats.layers import AttentionSpec, Rope
from metal_decode.formats.models import builder, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import ModelHeader
from metal_decode.formats.tensor_map import AttentionMap, LayerMap, MlpMap, TensorMap

_LAYERS_OF_27B = 62  # The 27B model has its own attention scale, and only the layer count identifies it.


def sliding_rope(header: ModelHeader, rotary_dim: int | None = None) -> Rope:
    base = header.keys.number("rope.freq_base_swa", 10000.0)
    return rope.read(header, rotary_dim, neox=True, base=base, scaled=False)


def geglu(block: LayerBuilder, mlp: MlpMap, post_norm: str) -> MlpMap:
    return replace(mlp, activation="gelu", down=replace(mlp.down, norm=block.norm(post_norm)))


def attention(block: LayerBuilder, spec: AttentionSpec) -> AttentionMap:
    attn = block.attention(spec, qk_norm=True)
    return replace(attn, o_proj=replace(attn.o_proj, norm=block.norm("post_attention_norm")))


def with_embed_scale_and_softcap(header: ModelHeader, network: TensorMap, default_softcap: float) -> TensorMap:
    softcap = header.keys.number("final_logit_softcapping", default_softcap, low=0)
    return replace(network, embed_scale=header.config.hidden_size**0.5, logit_softcap=softcap or None)


def build(header: ModelHeader) -> TensorMap:
    config = header.config
    has_window = header.keys.integer("attention.sliding_window", 0, low=0, high=2**30)
    windows = builder.windows(header, period=6) if has_window else [None] * config.layers
    full = builder.attention_spec(header, rope.read(header, neox=True))
    if config.layers == _LAYERS_OF_27B:
        full = replace(full, scale=max(config.hidden_size // config.heads, 1) ** -0.5)
    sliding = replace(full, rope=sliding_rope(header))

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        spec = replace(sliding, window=windows[index]) if windows[index] else full
        return builder.layer(attention(block, spec), geglu(block, block.mlp("ffn_norm"), "post_ffw_norm"))

    return with_embed_scale_and_softcap(header, builder.network(header, layer), default_softcap=0.0)
