"""Seeded files with draft heads, and what llama.cpp computes with those heads.

After changing a model here, record again, with llama-cpp-python installed:  python -m tests.speculative.heads
"""

import ctypes
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from metal_decode.formats.synthetic import random_tensor
from tests import families
from tests.families import VOCAB, W
from tests.models import TINY, TOKENS, TYPES, write_gguf

RECORDED = Path(__file__).with_name("heads.json")
PROMPTS = [[1, *range(270, 270 + count)] for count in (3, 19)]  # One fits the sliding window, and one does not.
NARROW, STEPS = 32, 3
# llama-server refuses an answer that is not UTF-8, so no token is a byte.
WORDS = {
    "tokenizer.ggml.tokens": [f"w{index}" if 3 <= index < 259 and index != 13 else t for index, t in enumerate(TOKENS)],
    "tokenizer.ggml.token_type": [1 if 3 <= index < 259 and index != 13 else kind for index, kind in enumerate(TYPES)],
}


def _random(name, shape):
    return random_tensor(name, "F32", shape).dequantize()


def write_mtp(path, moe=False, kind="F32", alone=False, keys=None, tensors=None):
    """A Qwen 3.5 with an MTP block. With `alone`, the file lacks the other layers."""
    name = "qwen35moe with a predictor" if moe else "qwen35 with a predictor"
    trunk = [each for each in families.weights(name) if each.startswith(("blk.0.", "blk.1.", "blk.2."))]
    own = {"blk.3.nextn.shared_head_norm.weight": _random("head_norm", (W,))} | dict.fromkeys(trunk if alone else ())
    return families.write(name, path, kind, keys, own | (tensors or {}), WORDS)


def write_cycle(path, seed, noise=0.0):
    """A Qwen 3.5 that walks a cycle of 40 tokens from id 259, and whose MTP block is always right if it is wired right.

    Token i's embedding is basis vector i. The block's embedding half and its hidden half each prefer a decoy, and only
    their sum names the token that follows. `noise` scales the block's attention, which makes it err.
    """
    order, basis = np.random.default_rng(seed).permutation(40), np.eye(W)
    embed, output, join = np.tile(basis[-1], (VOCAB, 1)), np.full((VOCAB, W), 1e-6), np.zeros((W, 2 * W))
    for place, (token, following) in enumerate(zip(order, np.roll(order, -1), strict=True)):
        embed[259 + token], output[259 + following, token] = basis[token], 8
        join[token, token] = join[following, W + token] = 1
        join[40 + place % 11, token] = join[51 + place % 11, W + token] = 1.15
    output[299, 40:51] = output[300, 51:62] = 7.2
    tensors = {"token_embd.weight": embed, "output.weight": output, "blk.3.nextn.eh_proj.weight": join}
    for name, tensor in families.weights("qwen35 with a predictor").items():
        if name.endswith("norm.weight"):
            tensors[name] = np.ones(tensor.shape)
        elif name.endswith(("attn_output.weight", "ssm_out.weight", "ffn_down.weight")):
            tensors[name] = tensor.dequantize() * (noise if noise and name.startswith("blk.3.attn") else 1e-3)
    return write_mtp(path, tensors=tensors | {"blk.3.nextn.shared_head_norm.weight": np.ones(W)})


def write_assistant(path, keys=None, target_size=W):
    """The assistant of `families`' gemma4. It has half the target's query heads."""
    own = {"block_count": 3, "nextn_predict_layers": 3, "embedding_length_out": target_size, "rope.freq_base": 100.0}
    own |= {"attention.sliding_window": families.WINDOW, "attention.sliding_window_pattern": [True, True, False]}
    for suffix, size in (("", 32), ("_swa", 16)):
        own |= {
            f"{name}{suffix}": size
            for name in ("attention.key_length", "attention.value_length", "rope.dimension_count")
        }
    shapes = {"token_embd": (VOCAB, NARROW), "output_norm": (NARROW,)}
    shapes |= {"nextn.pre_projection": (NARROW, 2 * target_size), "nextn.post_projection": (target_size, NARROW)}
    for index, size in enumerate((16, 16, 32)):
        layer = {"attn_q": (2 * size, NARROW), "attn_output": (NARROW, 2 * size), "attn_q_norm": (size,)}
        layer |= {
            "ffn_gate": (96, NARROW),
            "ffn_up": (96, NARROW),
            "ffn_down": (NARROW, 96),
            "layer_output_scale": (1,),
        }
        layer |= dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), (NARROW,))
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    tensors = {
        f"{name}.weight": _random(name, shape) / (4 if "q_norm" in name else 1) for name, shape in shapes.items()
    }
    tensors |= {"output.weight": None, "rope_freqs.weight": np.array([1.0] * 4 + [1e30] * 12)}
    config = replace(
        TINY, architecture="gemma4-assistant", layers=0, hidden_size=NARROW, heads=2, kv_heads=1, head_dim=16
    )
    keys = {f"gemma4-assistant.{key}": value for key, value in (own | (keys or {})).items()}
    return write_gguf(path, config, keys=keys, tensors=tensors)


def write_all(folder):
    """The target and the file of its head, by the kind of head."""
    gemma = families.write("gemma4", folder / "gemma.gguf"), write_assistant(folder / "assistant.gguf")
    return {"mtp": (write_mtp(folder / "qwen.gguf"),) * 2, "assistant": gemma}


def llama_cpp_drafts(target_path, head_path):
    """For each prompt: the target's next token and STEPS draft tokens, and every eighth of the head's logits."""
    import llama_cpp as llama

    def context(path, other=None):
        (loading := llama.llama_model_default_params()).load_mtp = True
        model = llama.llama_model_load_from_file(bytes(path), loading)
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_threads, params.flash_attn_type, params.type_k, params.type_v = 256, 1, 0, 0, 0
        if other:
            params.ctx_type, params.ctx_other = llama.LLAMA_CONTEXT_TYPE_MTP, other
        llama.llama_set_embeddings_nextn(made := llama.llama_init_from_model(model, params), True, bool(other))
        return made

    def run(ctx, tokens, start, hidden=None):
        batch = llama.llama_batch_ext_init(ctx)
        for position, token in enumerate(tokens, start):
            index = llama.llama_batch_ext_add_token(batch, 0, token)
            llama.llama_batch_ext_set_pos(batch, index, ctypes.byref(llama.llama_pos(position)))
            llama.llama_batch_ext_set_output_logits(batch, index, True)
            if hidden is not None:
                state = llama.llama_embd(hidden[index].ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, W)
                llama.llama_batch_ext_set_embd_state(batch, index, state)
        assert llama.llama_process(ctx, llama.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        rows = [np.ctypeslib.as_array(llama.llama_get_embeddings_nextn_ith(ctx, i), (W,)) for i in range(len(tokens))]
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(ctx, index), (VOCAB,)).copy(), np.array(rows)

    llama.llama_backend_init()
    is_mtp, results = target_path == head_path, []
    for prompt in PROMPTS:
        target = context(target_path)
        head, (logits, hidden) = context(head_path, target), run(target, prompt, 0)
        if is_mtp:
            run(head, prompt, 0, np.concatenate([np.zeros_like(hidden[:1]), hidden[:-1]]))
        results.append({"tokens": [int(logits.argmax())], "logits": []})
        for step in range(STEPS):
            logits, hidden = run(head, results[-1]["tokens"][-1:], len(prompt) + (step if is_mtp else 0), hidden[-1:])
            results[-1]["tokens"].append(int(logits.argmax()))
            results[-1]["logits"].append([round(float(value), 5) for value in logits[::8]])
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        drafts = {name: llama_cpp_drafts(*paths) for name, paths in write_all(Path(scratch)).items()}
    RECORDED.write_text(json.dumps(drafts) + "\n")
