"""Gemma's logits from mlx-lm. llama.cpp's CPU takes GELU from a float16 table, which costs it more than 1e-3."""

import re

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from tests import families

_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    **{f"experts.switch_glu.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "down")},
    **{f"post_feedforward_layernorm{suffix}": f"post_ffw_norm{suffix}" for suffix in ("", "_1", "_2")},
    "self_attn.o_proj": "attn_output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
}
_COMMON = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
_COMMON |= {"vocab_size": families.VOCAB, "sliding_window": families.WINDOW, "intermediate_size": 32}
_THREE = {"model_type": "gemma3_text", "rope_theta": 100.0, "query_pre_attn_scalar": 16}
_FOUR = {"model_type": "gemma4_text", "global_head_dim": 32, "sliding_window_pattern": 2}
_FOUR["rope_parameters"] = {
    "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 100.0, "rope_type": "proportional"},
    "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"},
}
SETTINGS = {
    "gemma3": _THREE | {"sliding_window_pattern": 3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma3 27b": _THREE | {"head_dim": 8},
    "gemma4": _FOUR
    | {"num_key_value_heads": 1, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32}
    | {"vocab_size_per_layer_input": families.VOCAB},
    "gemma4 with experts": _FOUR
    | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "intermediate_size": 96, "attention_k_eq_v": True}
    | {"num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": families.EXPERTS, "top_k_experts": 2}
    | {"moe_intermediate_size": 32, "final_logit_softcapping": 3.0},
}


def logits(name, tokens):
    from mlx_lm.models import gemma3_text, gemma4_text

    settings = _COMMON | SETTINGS[name] | {"num_hidden_layers": len(families.FAMILIES[name][2])}
    is_three = settings["model_type"] == "gemma3_text"
    family, given = (
        gemma3_text if is_three else gemma4_text,
        {n: t.dequantize() for n, t in families.weights(name).items()},
    )
    for fused in [each for each in given if "gate_up" in each]:
        given[fused.replace("_up", "")], given[fused.replace("gate_", "")] = np.split(given[fused], 2, axis=1)

    def value(path):
        index, stem, suffix = re.fullmatch(r"model\.(?:layers\.(\d+)\.)?(.*?)(\.weight)?", path).groups("")
        own = given[(f"blk.{index}." if index else "") + _NAMES[stem] + suffix]
        return own - 1 if is_three and "norm" in stem else own  # llama.cpp's converter adds the 1.

    with mx.stream(mx.cpu):
        model = family.Model(family.ModelArgs.from_dict(settings))
        paths = [path for path, _ in tree_flatten(model.parameters())]
        model.load_weights([(p, mx.array(given["token_embd.weight"] if "lm_head" in p else value(p))) for p in paths])
        mx.disable_compile()  # On a CPU it runs g++.
        try:
            return np.array(model(mx.array([tokens]))[0])
        finally:
            mx.enable_compile()
