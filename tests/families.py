"""Tiny files of each family, with keys and shapes as llama.cpp wants them, and not from our own plans."""

from dataclasses import replace

import numpy as np

from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.synthetic import random_tensor
from tests.models import TINY, TOKENS, write_gguf

W, VOCAB, WINDOW, EXPERTS = 64, len(TOKENS), 6, 5
ROUTED = {"expert_count": EXPERTS, "expert_used_count": 2}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}


def norms(*names, size=W):
    return {f"{name}.weight": (size,) for name in names}


def attention(size=16, kv_heads=2, projects="qkv", head_norms=False, q_rows=None):
    rows = {"q": q_rows or 4 * size, "k": kv_heads * size, "v": kv_heads * size}
    shapes = {f"attn_{name}.weight": (rows[name], W) for name in projects} | {"attn_output.weight": (W, 4 * size)}
    return shapes | norms("attn_norm") | norms(*(f"attn_{n}_norm" for n in projects[:2] if head_norms), size=size)


def mlp(hidden=96, *stack, suffix=""):
    shapes = {"gate": (*stack, hidden, W), "up": (*stack, hidden, W), "down": (*stack, W, hidden)}
    return {f"ffn_{name}{suffix}.weight": shape for name, shape in shapes.items()}


def experts(hidden=32, fused=False):
    shapes = mlp(hidden, EXPERTS, suffix="_exps") | {"ffn_gate_inp.weight": (EXPERTS, W)}
    if fused:
        del shapes["ffn_gate_exps.weight"], shapes["ffn_up_exps.weight"]
        shapes["ffn_gate_up_exps.weight"] = (EXPERTS, 2 * hidden, W)
    return shapes


def biased(shapes):
    return shapes | {name.replace("weight", "bias"): shape[:-1] for name, shape in shapes.items() if shape[1:]}


def llama(**keys):
    return "llama", keys, [attention() | norms("ffn_norm") | mlp()] * 2, {}


def qwen3(architecture, ffn, **keys):
    return architecture, keys, [attention(head_norms=True) | norms("ffn_norm") | ffn] * 2, {}


def qwen35(architecture="qwen35", ffn=None, further=0, **keys):
    own = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 6}
    own |= {"ssm.inner_size": 96, "rope.dimension_count": 8, "rope.dimension_sections": [2, 1, 1, 0]}
    own |= {"full_attention_interval": 2, "attention.key_length": 32, "attention.value_length": 32}
    delta = {"attn_qkv.weight": (160, W), "attn_gate.weight": (96, W), "ssm_conv1d.weight": (160, 4), "ssm_a": (6,)}
    delta |= {"ssm_dt.bias": (6,), "ssm_beta.weight": (6, W), "ssm_alpha.weight": (6, W), "ssm_out.weight": (W, 96)}
    delta |= norms("attn_norm") | norms("ssm_norm", size=16)
    gated, rest = attention(32, head_norms=True, q_rows=256), norms("post_attention_norm") | (ffn or mlp())
    predictor = gated | rest | {"nextn.eh_proj.weight": (W, 2 * W)} | norms("nextn.enorm", "nextn.hnorm")
    layers = [delta | rest, gated | rest, delta | rest, *[predictor] * further]
    return architecture, own | {"nextn_predict_layers": further or None} | keys, layers, {}


def qwen35moe(fused, gate_shape, further=0):
    ffn = experts(fused=fused) | mlp(64, suffix="_shexp") | {"ffn_gate_inp_shexp.weight": gate_shape}
    sizes = {"expert_feed_forward_length": 32, "expert_shared_feed_forward_length": 64, "feed_forward_length": None}
    return qwen35("qwen35moe", ffn, further, **ROUTED, **sizes)


GEMMA_NORMS = norms("ffn_norm", "post_attention_norm", "post_ffw_norm")


def gemma3(count=3, size=16, **keys):
    own = {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 3, "rope.freq_base": 100.0}
    own |= {"attention.key_length": size, "attention.value_length": size}
    return (
        "gemma3",
        own | keys,
        [attention(size, head_norms=True) | GEMMA_NORMS | mlp(32)] * count,
        {"output.weight": None},
    )


def gemma4(local, layers, shared=0, own_size=0, **keys):
    own = {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": local, "rope.freq_base": 100.0}
    own |= {"attention.shared_kv_layers": shared, "embedding_length_per_layer_input": own_size}
    for suffix, size in (("", 32), ("_swa", 16)):
        own |= {
            f"{name}{suffix}": size
            for name in ("attention.key_length", "attention.value_length", "rope.dimension_count")
        }
    tensors = {"output.weight": None, "rope_freqs.weight": np.array([1.0] * 4 + [1e30] * 12)}
    if own_size:
        inlet = {"inp_gate.weight": (own_size, W), "proj.weight": (W, own_size)} | norms("post_norm")
        layers, size = [layer | inlet for layer in layers], own_size * len(layers)
        tensors |= {"per_layer_token_embd.weight": (VOCAB, size), "per_layer_model_proj.weight": (size, W)}
        tensors |= norms("per_layer_proj_norm", size=own_size)
    return (
        "gemma4",
        own | keys,
        [layer | GEMMA_NORMS | {"layer_output_scale.weight": (1,)} for layer in layers],
        tensors,
    )


def gemma4_with_shared_caches(pairs=1):
    """One borrower has keys and values that are never read."""
    own = [attention(size, 1, head_norms=True) | mlp(32) for size in (16, 32) * pairs]
    borrowers = [attention(16, 1, "q", head_norms=True) | mlp(64), attention(32, 1, head_norms=True) | mlp(64)]
    keys = {"attention.head_count_kv": 1, "feed_forward_length": [32, 32] * pairs + [64, 64]}
    return gemma4([True, False] * (pairs + 1), own + borrowers, shared=2, own_size=32, **keys)


def gemma4_with_experts():
    ffn = mlp() | experts(fused=True) | norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    ffn |= {"ffn_gate_inp.scale": (W,), "ffn_down_exps.scale": (EXPERTS,)}
    layers = [attention(16, head_norms=True) | ffn, attention(32, 1, "qk", head_norms=True) | ffn]
    keys = {"attention.head_count_kv": [2, 1], "expert_feed_forward_length": 32, "final_logit_softcapping": 3.0}
    return gemma4([True, False], layers, **ROUTED, **keys)


def gpt_oss():
    layer = biased(attention() | experts()) | norms("post_attention_norm") | {"attn_sinks.weight": (4,)}
    keys = {"attention.sliding_window": WINDOW, "expert_feed_forward_length": 32, "rope.scaling.yarn_beta_fast": 2.0}
    past_the_clip = {
        f"blk.1.ffn_{n}_exps.bias": np.tile([9.0, 0, 0, (-9 if n == "up" else 0)], (EXPERTS, 8)) for n in ("gate", "up")
    }
    quiet = {"blk.1.ffn_down_exps.weight": random_tensor("down", "F32", (EXPERTS, W, 32)).dequantize() / 20}
    return "gpt-oss", ROUTED | YARN | keys, [layer] * 2, past_the_clip | quiet


def phi3(context):
    layer = {
        "attn_qkv.weight": (128, W),
        "attn_output.weight": (W, W),
        "ffn_up.weight": (192, W),
        "ffn_down.weight": (W, 96),
    }
    keys = {"rope.dimension_count": 12, "rope.scaling.original_context_length": context, "attention.sliding_window": 0}
    factors = {"rope_factors_long.weight": np.arange(2.0, 8), "rope_factors_short.weight": np.linspace(1, 1.5, 6)}
    return "phi3", keys | {"rope.scaling.attn_factor": 1.2}, [layer | norms("attn_norm", "ffn_norm")] * 2, factors


def mistral3():
    keys = {"rope.scaling.yarn_beta_fast": 1.0, "rope.scaling.yarn_beta_slow": 0.01, "attention.temperature_scale": 0.5}
    keys |= {"rope.scaling.yarn_log_multiplier": 0.5, "rope.scaling.original_context_length": 8}
    return "mistral3", YARN | keys, llama()[2], {}


def granite(architecture, ffn, **keys):
    """The epsilon is large enough that a wrongly scaled one shows."""
    scales = {"embedding_scale": 0.5, "attention.scale": 0.125, "residual_scale": 0.25, "logit_scale": 2.0}
    own = scales | {"attention.layer_norm_rms_epsilon": 0.01}
    return architecture, own | keys, [attention() | norms("ffn_norm") | ffn] * 2, {}


# Each is an architecture, its keys, each layer's shapes, and the shapes or values of other tensors.
FAMILIES = {
    "qwen3moe": qwen3("qwen3moe", experts(), **ROUTED, expert_feed_forward_length=32, feed_forward_length=None),
    "mixtral": ("llama", ROUTED, [attention() | norms("ffn_norm") | experts(96)] * 2, {}),
    "qwen35": qwen35(),
    "qwen35 with a predictor": qwen35(further=1),
    "qwen35 with still pairs": qwen35(**{"rope.dimension_sections": [4, 0, 0, 0]}),
    "qwen35moe": qwen35moe(fused=False, gate_shape=(W,)),
    "qwen35moe fused": qwen35moe(fused=True, gate_shape=(1, W)),
    "gemma3": gemma3(**{"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}),
    "gemma3 27b": gemma3(62, 8, **{"attention.sliding_window_pattern": None}),
    "gemma4": gemma4_with_shared_caches(),
    "gemma4 with experts": gemma4_with_experts(),
    "gpt-oss": gpt_oss(),
    "llama with yarn": llama(**YARN),
    "qwen3 with yarn": qwen3("qwen3", mlp(), **YARN),
    "granite": granite("granite", mlp()),
    "granitemoe": granite("granitemoe", experts(96), **ROUTED),
    "granitemoe shared": granite(
        "granitemoe", experts(96) | mlp(64, suffix="_shexp"), **ROUTED, expert_shared_feed_forward_length=64
    ),
    "mistral3": mistral3(),
    "phi3 long": phi3(128),
    "phi3 short": phi3(4096),
    "llama with every bias": ("llama", {}, [biased(attention() | mlp()) | norms("ffn_norm")] * 2, {}),
}
# With layers before those that lend their caches, so that it can be split.
OTHERS = {"deep gemma4": gemma4_with_shared_caches(pairs=2)}
OTHERS["qwen35moe with a predictor"] = qwen35moe(fused=False, gate_shape=(W,), further=1)
# One for each way through the kernels.
MAIN = [
    "qwen3moe",
    "qwen35",
    "qwen35moe fused",
    "gemma3",
    "gemma4",
    "gemma4 with experts",
    "gpt-oss",
    "mistral3",
    "phi3 long",
]
MAIN += ["llama with every bias", "granitemoe shared"]


def weights(name, kind="F32"):
    """`kind` is for the matrices that llama-quantize would quantize."""
    architecture, _, layers, others = (FAMILIES | OTHERS)[name]
    shapes = {"token_embd.weight": (VOCAB, W), "output.weight": (VOCAB, W)} | norms("output_norm") | others
    shapes |= {
        f"blk.{i}.{n}": shape
        for i, layer in enumerate(layers)
        for n, shape in layer.items()
        if f"blk.{i}.{n}" not in others
    }

    def make(name, shape):
        values = random_tensor(name, "F32", shape).dequantize() if isinstance(shape, tuple) else shape
        if name.endswith("shexp.weight") and "inp" in name:
            values = (values - values.mean()) / values.std() * W**-0.5
        if architecture.startswith("gemma"):  # Its embeddings are scaled up, and Gemma 4's scores are not scaled down.
            values = values / (8 if "token_embd" in name else 4 if "q_norm" in name and architecture == "gemma4" else 1)
        quantized = values.ndim > 1 and name.endswith("weight") and "gate_inp" not in name and "conv" not in name
        return Tensor.of(name, values, kind if quantized else "F32")

    return {name: make(name, shape) for name, shape in shapes.items() if shape is not None}


def write(name, path, kind="F32", keys=None, tensors=None, words=None):
    """`keys` are the architecture's own, and `words` any others."""
    architecture, own, layers, _ = (FAMILIES | OTHERS)[name]
    own = {"block_count": len(layers), "context_length": 4096} | own | (keys or {})
    if architecture == "gemma3":
        own["feed_forward_length"] = 32
    everything = {f"{architecture}.{key}": value for key, value in own.items()} | (words or {})
    config = replace(TINY, architecture=architecture, layers=0)
    return write_gguf(
        path, config, keys=everything, tensors={"output.weight": None} | weights(name, kind) | (tensors or {})
    )
