"""Gemma 4's assistant: a draft head of a few narrow layers, which have no K or V and read the target's KV caches."""

from dataclasses import replace

from metal_decode.formats.layers import Gemma4Extras, Layer, MlpBlock, NextN
from metal_decode.formats.models import builder, gemma3, gemma4, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import ROPE_FACTORS, ModelHeader
from metal_decode.formats.tensor_map import LayerMap, TensorGroup, TensorMap

ARCHITECTURE = "gemma4-assistant"


def build(header: ModelHeader) -> TensorMap:
    config, keys, specs = header.config, header.keys, gemma4.attention_specs(header)
    mlp_sizes = keys.integers("feed_forward_length", config.layers, config.intermediate_size)
    target_size, top = keys.integer("embedding_length_out"), LayerBuilder(header)
    if any(spec.window == 1 for spec in specs):
        raise keys.invalid("attention.sliding_window", "at least 2")

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        # The target has yet to run the latest token, so its caches end one position earlier. The layer runs at that
        # position: its query is rotated as if it were one later, and its window lacks the token's own place.
        spec = replace(specs[index], projections="q")
        spec = replace(spec, rope=replace(spec.rope, position_offset=1), window=spec.window and spec.window - 1)
        mlp = gemma3.geglu(block, block.mlp("ffn_norm", mlp_sizes[index]), "post_ffw_norm")
        extras: Gemma4Extras[TensorGroup, TensorGroup] = Gemma4Extras(
            None, block.vector("layer_output_scale.weight", 1), is_last_kv_layer=False
        )
        return Layer(gemma3.attention(block, spec), MlpBlock((mlp,)), extras, kv_source_layer=-2 if spec.window else -1)

    network = builder.network(header, layer)
    return replace(
        network,
        nextn=NextN(
            input_proj=top.matrices(2 * target_size, {"nextn.pre_projection": config.hidden_size}),
            hidden_proj=top.matrices(config.hidden_size, {"nextn.post_projection": target_size}),
        ),
        rope_factors=rope.factor_groups((ROPE_FACTORS,), gemma4.full_rope(header)),
        # These tensors let a small assistant score only some clusters of tokens. Like llama.cpp, we score them all.
        skipped=frozenset(name for name in header.names if name.startswith("masked_embd_")),
    )
