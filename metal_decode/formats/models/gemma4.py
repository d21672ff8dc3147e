"""Gemma 4: Gemma 3 with sizes that vary by layer, shared KV caches, per-layer embeddings, and optional MoE."""

from dataclasses import replace

from metal_decode.formats.layers import (
    AttentionSpec,
    Gemma4Extras,
    Layer,
    MlpBlock,
    Norm,
    PerLayerEmbeddings,
    PerLayerInput,
    Rope,
)
from metal_decode.formats.models import builder, gemma3, rope
from metal_decode.formats.models.builder import LayerBuilder
from metal_decode.formats.models.hparams import ROPE_FACTORS, ModelHeader, head_dim
from metal_decode.formats.tensor_map import LayerMap, MlpMap, TensorGroup, TensorMap

_SHARED_KV_KEY = "attention.shared_kv_layers"


def _mlps(block: LayerBuilder, dense_size: int) -> tuple[MlpMap, ...]:
    config, dense = block.header.config, block.mlp("ffn_norm", dense_size)
    if not block.has("ffn_gate_inp.weight"):
        return (gemma3.geglu(block, dense, "post_ffw_norm"),)
    router = block.router(Norm(block.vector("ffn_gate_inp.scale", config.hidden_size), config.norm_epsilon))
    scales = block.vector("ffn_down_exps.scale", router.matrix.refs[0].n_rows, optional=True)
    router = replace(router, logit_scale=config.hidden_size**-0.5, scales=scales)
    experts = block.experts("pre_ffw_norm_2", router=router)
    return gemma3.geglu(block, dense, "post_ffw_norm_1"), gemma3.geglu(block, experts, "post_ffw_norm_2")


def _per_layer_input(block: LayerBuilder, size: int) -> PerLayerInput[TensorGroup, TensorGroup]:
    gate = block.matrices(block.header.config.hidden_size, {"inp_gate": size})
    return PerLayerInput(gate, replace(block.out_proj("proj", size), norm=block.norm("post_norm")))


def _per_layer_embeddings(header: ModelHeader, size: int) -> PerLayerEmbeddings[TensorGroup, TensorGroup]:
    config, top = header.config, LayerBuilder(header)
    table = top.matrices(size * config.layers, {"per_layer_token_embd": config.vocab_size})
    projection = top.matrices(config.hidden_size, {"per_layer_model_proj": size * config.layers})
    return PerLayerEmbeddings(table, projection, top.norm("per_layer_proj_norm", size))


def full_rope(header: ModelHeader) -> Rope:
    return rope.read(header, neox=True, factors=(ROPE_FACTORS,))


def attention_specs(header: ModelHeader) -> list[AttentionSpec]:
    config, keys, windows = header.config, header.keys, builder.windows(header, period=None)
    sliding_dim = head_dim(keys, config.head_dim, "_swa")
    sliding_rope = gemma3.sliding_rope(header, rope.rotary_dim(header, sliding_dim, "rope.dimension_count_swa"))
    full, specs = (full_rope(header), config.head_dim), []
    for window, kv_heads in zip(
        windows, keys.integers("attention.head_count_kv", config.layers, config.kv_heads), strict=True
    ):
        rotary, dim = (sliding_rope, sliding_dim) if window else full
        spec = builder.attention_spec(header, rotary, kv_heads, dim)
        specs.append(replace(spec, scale=1.0, window=window, value_epsilon=config.norm_epsilon))
    return specs


def build(header: ModelHeader) -> TensorMap:
    config, keys, specs = header.config, header.keys, attention_specs(header)
    mlp_sizes = keys.integers("feed_forward_length", config.layers, config.intermediate_size)
    kv_layers = config.layers - keys.integer(_SHARED_KV_KEY, 0, low=0, high=max(config.layers - 2, 0))
    input_size = keys.integer("embedding_length_per_layer_input", 0, low=0)

    def layer(block: LayerBuilder, index: int) -> LayerMap:
        spec, kv_source = specs[index], None
        if index >= kv_layers:  # Of the last two layers with a KV cache, the first is sliding and the second is full.
            kv_source = kv_layers - 2 if spec.window else kv_layers - 1
            if (specs[kv_source].window, specs[kv_source].kv_heads) != (spec.window, spec.kv_heads):
                raise keys.invalid(_SHARED_KV_KEY, f"such that layer {index} can read the cache of {kv_source}")
            spec = replace(spec, projections="q")
        elif not (block.has("attn_v.weight") or block.has("attn_qkv.weight")):
            spec = replace(spec, projections="qk")
        mlps = _mlps(block, mlp_sizes[index])
        extras = Gemma4Extras(
            per_layer_input=_per_layer_input(block, input_size) if input_size else None,
            output_scale=block.vector("layer_output_scale.weight", 1, optional=True),
            is_last_kv_layer=index == kv_layers - 1 and kv_layers < config.layers,
        )
        mlp = MlpBlock(mlps, post_norm=block.norm("post_ffw_norm") if len(mlps) > 1 else None)
        return Layer(gemma3.attention(block, spec), mlp, extras, kv_source)

    network = gemma3.with_embed_scale_and_softcap(header, builder.network(header, layer), default_softcap=30.0)
    unused = {f"blk.{i}.attn_{name}.weight" for i in range(kv_layers, config.layers) for name in ("k", "v", "k_norm")}
    return replace(
        network,
        per_layer_embeddings=_per_layer_embeddings(header, input_size) if input_size else None,
        rope_factors=rope.factor_groups((ROPE_FACTORS,), full_rope(header)),
        skipped=network.skipped | unused,
    )
