"""Gemma 4: Gemma 3, with geometry for each layer, shared caches, embeddings for each layer, and experts."""

from dataclasses import replace

from metal_decode.formats.layers import Gemma4Extras, Layer, MlpBlock, Norm, PerLayerEmbeddings, PerLayerInput
from metal_decode.formats.models import builder, gemma3, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import ROPE_FACTORS, ModelHeader, head_dim
from metal_decode.formats.tensor_map import (
    LayerMap,
    MlpMap,
    TensorGroup,
    TensorMap,
)


def _mlps(block: LayerBuilder, hidden: int) -> tuple[MlpMap, ...]:
    config, dense = block.header.config, block.mlp("ffn_norm", hidden)
    if not block.has("ffn_gate_inp.weight"):
        return (gemma3.gelu_then(block, dense, "post_ffw_norm"),)
    router = block.router(Norm(block.vector("ffn_gate_inp.scale", config.hidden_size), config.norm_epsilon))
    scales = block.vector("ffn_down_exps.scale", router.matrix.refs[0].n_rows, optional=True)
    experts = block.experts(
        "pre_ffw_norm_2", router=replace(router, logit_scale=config.hidden_size**-0.5, scales=scales)
    )
    return gemma3.gelu_then(block, dense, "post_ffw_norm_1"), gemma3.gelu_then(block, experts, "post_ffw_norm_2")


def _per_layer_input(block: LayerBuilder, size: int) -> PerLayerInput[TensorGroup, TensorGroup]:
    gate = block.matrices(block.header.config.hidden_size, {"inp_gate": size})
    return PerLayerInput(gate, replace(block.out_proj("proj", size), norm=block.norm("post_norm")))


def _embeddings(header: ModelHeader, size: int) -> PerLayerEmbeddings[TensorGroup, TensorGroup]:
    config, top = header.config, LayerBuilder(header)
    table = top.matrices(size * config.layers, {"per_layer_token_embd": config.vocab_size})
    projection = top.matrices(config.hidden_size, {"per_layer_model_proj": size * config.layers})
    return PerLayerEmbeddings(table, projection, top.norm("per_layer_proj_norm", size))


def build(header: ModelHeader) -> TensorMap:
    config, keys, windows = header.config, header.keys, builder.windows(header, period=None)
    kv_heads = keys.integers("attention.head_count_kv", config.layers, config.kv_heads)
    hidden = keys.integers("feed_forward_length", config.layers, config.intermediate_size)
    owners = config.layers - keys.integer("attention.shared_kv_layers", 0, low=0, high=max(config.layers - 2, 0))
    own_size = keys.integer("embedding_length_per_layer_input", 0, low=0)
    local_size = head_dim(keys, config.head_dim, "_swa")
    local = gemma3.local_rope(header, rope.rotary_dim(header, local_size, "rope.dimension_count_swa"))
    whole = rope.read(header, neox=True, factors=(ROPE_FACTORS,))

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        window, kv_source = windows[index], owners - 1 - bool(windows[index]) if index >= owners else None
        if kv_source is not None and (windows[kv_source], kv_heads[kv_source]) != (window, kv_heads[index]):
            raise keys.invalid(
                "attention.shared_kv_layers", f"such that layer {index} can read the cache of {kv_source}"
            )
        spec = replace(
            builder.attention_spec(header, local if window else whole, kv_heads[index], local_size if window else None),
            scale=1.0,
            window=window,
            projections="q"
            if kv_source is not None
            else "qkv"
            if block.has("attn_v.weight") or block.has("attn_qkv.weight")
            else "qk",
            value_epsilon=config.norm_epsilon,
        )
        mlps = _mlps(block, hidden[index])
        extras = Gemma4Extras(
            per_layer_input=_per_layer_input(block, own_size) if own_size else None,
            output_scale=block.vector("layer_output_scale.weight", 1, optional=True),
            is_last_kv_layer=index == owners - 1 and owners < config.layers,
        )
        mlp = MlpBlock(mlps, post_norm=block.norm("post_ffw_norm") if len(mlps) > 1 else None)
        return Layer(gemma3.attention(block, spec), mlp, extras, kv_source)

    network = gemma3.finished(header, builder.network(header, layer), cap=30.0)
    unread = {f"blk.{i}.attn_{name}.weight" for i in range(owners, config.layers) for name in ("k", "v", "k_norm")}
    return replace(
        network,
        per_layer_embeddings=_embeddings(header, own_size) if own_size else None,
        rope_factors=rope.factor_groups((ROPE_FACTORS,), whole),
        skipped=network.skipped | unread,
    )
