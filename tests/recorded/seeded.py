"""Seeded models, and what llama.cpp computes for them, so that tests can be held to it where it is not installed.

After changing a model here, record again, with llama.cpp's tools on the PATH:  python -m tests.recorded.seeded
"""

import json
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from metal_decode.formats.checkpoint import FLOAT_TYPES, READABLE_TYPES
from tests import families, oracles
from tests.models import BLOCKY, TINY, random_blocks, scaled, write_endless, write_gguf

LOGITS, GREEDY = Path(__file__).with_name("logits.npz"), Path(__file__).with_name("greedy.json")
_COLUMNS = 64

MIXED = {"attn_v": "Q5_K", "output": "Q6_K", "ffn_up": "Q8_0"}
VARIANTS = {
    "plain": {},
    "qwen2": {"config": replace(TINY, architecture="qwen2")},
    "qwen3": {"config": replace(TINY, architecture="qwen3", head_dim=32)},
    "quantized qwen2": {"config": replace(BLOCKY, architecture="qwen2"), "kind": "Q4_K"},
    "quantized qwen3": {"config": replace(BLOCKY, architecture="qwen3"), "kind": "Q4_K"},
    "llama with biases": {
        "tensors": {f"blk.0.attn_{n}.bias": np.linspace(-1, 1, s) for n, s in (("q", 64), ("v", 32))}
    },
    "four heads to a KV head": {"config": replace(TINY, heads=8, head_dim=8)},
    "no KV head count": {"config": replace(TINY, kv_heads=4), "keys": {"llama.attention.head_count_kv": None}},
    "explicit head size": {"config": replace(TINY, head_dim=32)},
    "tied embeddings": {"tensors": {"output.weight": None}},
    "llama 3 RoPE factors": {"tensors": {"rope_freqs.weight": np.array([1, 2, 4, 8, 8, 32, 32, 32])}},
    "linear scaling": {"keys": {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 8.0}},
    "old linear scaling": {"keys": {"llama.rope.scale_linear": 4.0}},
    "scaling turned off": {"keys": {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 8.0}},
    "another base and epsilon": {"config": replace(TINY, rope_base=100.0, norm_epsilon=0.1)},
    "no optional keys": {"keys": {"llama.rope.freq_base": None, "tokenizer.ggml.scores": None}},
    "mixed types": {"config": BLOCKY, "kind": lambda name: MIXED.get(name.split(".")[-2], "Q4_K")},
    "width 576": {"config": replace(TINY, hidden_size=576, heads=9, kv_heads=3, head_dim=64), "kind": "Q8_0"},
    "FFN 172": {"config": replace(TINY, intermediate_size=172), "kind": "F16"},
    "32,002 rows": {"config": replace(TINY, vocab_size=32002)},
    "BF16 weights past float16": {"tensors": {"blk.0.ffn_down.weight": scaled("w", (64, 96), 1e6, "BF16")}},
    "a residual past float16": {"tensors": {"blk.0.ffn_down.weight": scaled("w", (64, 96), 1e5, "Q8_0")}},
}
TYPES = sorted(READABLE_TYPES)
SHARP = "attention scores in the hundreds"
NAMES = [*VARIANTS, *TYPES, SHARP, *families.FAMILIES]


def write(name, folder):
    path = folder / "model.gguf"
    if name == SHARP:
        return write_gguf(path, tensors={"blk.0.attn_q.weight": scaled("q", (64, 64), 100)})
    if name in families.FAMILIES:
        return families.write(name, path)
    if name in VARIANTS:
        return write_gguf(path, **VARIANTS[name])
    config, mlp = (
        replace(BLOCKY, layers=1, intermediate_size=256),
        [f"blk.0.ffn_{part}.weight" for part in ("gate", "up", "down")],
    )
    if name in FLOAT_TYPES:
        return write_gguf(path, config, lambda tensor: name if tensor in mlp else "Q8_0")
    return write_gguf(path, config, "Q8_0", tensors={each: random_blocks(each, name, (256, 256)) for each in mlp})


def sampled(logits):
    """Evenly spaced columns, from the first to the last."""
    return logits[:, np.linspace(0, logits.shape[1] - 1, _COLUMNS).astype(int)]


@cache
def recorded(name):
    """The ids of oracles.TEXT, and llama.cpp's sampled logits at each."""
    with np.load(LOGITS) as arrays:
        return arrays["tokens"].tolist(), arrays[name]


def greedy_cases():
    """Prompts, and llama.cpp's greedy ids after them on the endless model."""
    return json.loads(GREEDY.read_text())


def compute_logits(name, folder):
    path = write(name, folder)
    tokens, logits = oracles.llama_cpp_logits(path if name in families.FAMILIES else oracles.as_f32(path))
    return tokens, sampled(logits)


def compute_greedy(folder):
    with oracles.llama_server(write_endless(folder / "endless.gguf")) as greedy:
        return [{"prompt": prompt, "tokens": greedy(prompt, 64)} for prompt in ([1], [1, 300, 270, 290, 265])]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = {name: compute_logits(name, Path(scratch)) for name in NAMES}
        GREEDY.write_text(json.dumps(compute_greedy(Path(scratch))) + "\n")
    np.savez_compressed(LOGITS, tokens=results[SHARP][0], **{name: logits for name, (_, logits) in results.items()})
