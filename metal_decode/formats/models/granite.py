"""Granite and Granite MoE: Llama's layer, with scales on the embeddings, attention scores, residual adds and logits.

Granite adds r * f(x) to the residual stream x, where r is `residual_scale`. We keep x / r as the stream, so that f(x)
is added unscaled. Only RMSNorms read the stream, and rmsnorm(x, epsilon) equals rmsnorm(x / r, epsilon / r^2).
"""

from dataclasses import replace

from metal_decode.errors import UnsupportedError
from metal_decode.formats.models import llama
from metal_decode.formats.models.hparams import ModelHeader
from metal_decode.formats.tensor_map import TensorMap


def build(header: ModelHeader) -> TensorMap:
    keys, config = header.keys, header.config
    if not keys.flag("rope.scaling.finetuned", True):  # In Granite's files, llama.cpp uses this key to switch RoPE off.
        raise UnsupportedError(f"{keys.path} is a Granite without RoPE, which is not supported; use another model")
    residual_scale = keys.number("residual_scale", 0.0, low=0) or 1.0  # For each of these scales, 0 means unset.
    embed_scale = keys.number("embedding_scale", 0.0, low=0) or 1.0
    network = llama.build(
        replace(header, config=replace(config, norm_epsilon=config.norm_epsilon / residual_scale / residual_scale)),
        attention_scale=keys.number("attention.scale", 0.0, low=0),
        shared_expert_size=keys.integer("expert_shared_feed_forward_length", 0, low=0),
    )
    return replace(network, embed_scale=embed_scale / residual_scale, logit_scale=1 / keys.number("logit_scale"))
