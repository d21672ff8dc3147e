"""What converting a Granite needs beyond a Llama: its scales and expert counts, and its fused gate and up matrices."""

import re
from typing import Any

import mlx.core as mx

# GGUF's keys, and their names in config.json. The defaults are those of transformers.
_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_EXPERTS = {
    "expert_count": ("num_local_experts", 8),
    "expert_used_count": ("num_experts_per_tok", 2),
    "expert_shared_feed_forward_length": ("shared_intermediate_size", 0),
}
_MLP_TENSOR = re.compile(r"model\.layers\.(\d+)\.(block_sparse_moe|shared_mlp)\.(input|output)_linear\.weight")


def simplified(hf: dict[str, Any]) -> dict[str, Any]:
    """Rewrite the config.json of a later Granite that has only attention with RoPE as `granite` or `granitemoe`."""
    has_only_attention = set(hf.get("layer_types") or ["mamba"]) <= {"attention", "full_attention"}
    if (
        hf.get("model_type") == "granitemoehybrid"
        and has_only_attention
        and hf.get("position_embedding_type") == "rope"
    ):
        if not hf.get("num_local_experts"):  # The shared expert is then the only MLP.
            return hf | {"model_type": "granite", "intermediate_size": hf["shared_intermediate_size"]}
        return hf | {"model_type": "granitemoe"}
    return hf | {"model_type": "granitemoe"} if hf.get("model_type") == "granitemoeshared" else hf


def metadata(architecture: str, hf: dict[str, Any]) -> dict[str, float | int]:
    """The keys that a Granite has under its architecture's prefix. Other families get none."""
    if not architecture.startswith("granite"):
        return {}
    keys: dict[str, float | int] = {key: float(hf.get(name, 1)) for key, name in _SCALES.items()}
    if architecture == "granitemoe":
        keys |= {key: int(hf.get(name, default)) for key, (name, default) in _EXPERTS.items()}
    return keys


def mlp_tensors(architecture: str, name: str, array: mx.array) -> dict[str, mx.array]:
    """If this is a tensor of Granite's experts or shared MLP, return its matrices by their GGUF names."""
    if not (match := _MLP_TENSOR.fullmatch(name)):
        return {}
    layer, mlp, side = match.groups()
    suffix = "_exps" if mlp == "block_sparse_moe" else "_shexp" if architecture == "granitemoe" else ""
    parts = zip(("gate", "up"), mx.split(array, 2, axis=-2), strict=True) if side == "input" else [("down", array)]
    return {f"blk.{layer}.ffn_{part}{suffix}.weight": matrix for part, matrix in parts}
