"""Small model files that tests write, with the `gguf` package's writer and seeded weights."""

import string
import struct
import zlib
from dataclasses import replace
from functools import cache

import gguf
import mlx.core as mx
import numpy as np

from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.config import Config
from metal_decode.formats.models import tensor_map_of
from metal_decode.formats.synthetic import random_tensor
from metal_decode.hub import REPOSITORIES, convert, gguf_writer
from metal_decode.hub.convert_vocabulary import add_vocabulary
from metal_decode.hub.source import SafetensorsModel

SMOLLM2 = SafetensorsModel(REPOSITORIES["smollm2"])
_LETTERS = string.ascii_lowercase
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *_LETTERS]
TOKENS += [f"▁{letter}" for letter in _LETTERS] + ["th", "▁th", "▁the", "<|end_of_turn|>"]
TYPES = [2, 3, 3, *[6] * 256, *[1] * (len(TOKENS) - 260), 3]

TINY = Config(
    architecture="llama",
    hidden_size=64,
    intermediate_size=96,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=16,
    vocab_size=len(TOKENS),
    context_length=64,
    norm_epsilon=1e-5,
    rope_base=10000.0,
)
BLOCKY = replace(TINY, hidden_size=256, intermediate_size=512, head_dim=64)  # Wide enough for K-quants.
_BRANCH_ENDS = {"attn_output": (64, 64), "ffn_down": (64, 96)}


def _shapes(c):
    """As llama.cpp wants them, and not from our own plan."""
    q, kv, mlp = c.heads * c.head_dim, c.kv_heads * c.head_dim, c.intermediate_size
    layer = {f"{name}_norm.weight": (c.hidden_size,) for name in ("attn", "ffn")}
    layer |= {f"attn_{name}.weight": (rows, c.hidden_size) for name, rows in zip("qkv", (q, kv, kv), strict=True)}
    layer |= {
        "attn_output.weight": (c.hidden_size, q),
        "ffn_gate.weight": (mlp, c.hidden_size),
        "ffn_up.weight": (mlp, c.hidden_size),
    }
    layer |= {"ffn_down.weight": (c.hidden_size, mlp)}
    if c.architecture == "qwen2":
        layer |= {f"attn_{name}.bias": (rows,) for name, rows in zip("qkv", (q, kv, kv), strict=True)}
    if c.architecture == "qwen3":
        layer |= {f"attn_{name}_norm.weight": (c.head_dim,) for name in "qk"}
    blocks = {f"blk.{index}.{name}": shape for index in range(c.layers) for name, shape in layer.items()}
    table = (c.vocab_size, c.hidden_size)
    return {"token_embd.weight": table, **blocks, "output_norm.weight": (c.hidden_size,), "output.weight": table}


def write_gguf(path, config=TINY, kind="F32", keys=None, tensors=None, alignment=None, **writer_options):
    """`kind` is a type, or a function from a matrix's name to one. `keys` and `tensors` override; None removes."""
    a = config.architecture
    metadata = {
        f"{a}.context_length": config.context_length,
        f"{a}.embedding_length": config.hidden_size,
        f"{a}.block_count": config.layers,
        f"{a}.feed_forward_length": config.intermediate_size,
        f"{a}.attention.head_count": config.heads,
        f"{a}.attention.head_count_kv": config.kv_heads,
        f"{a}.attention.layer_norm_rms_epsilon": config.norm_epsilon,
        f"{a}.rope.freq_base": config.rope_base,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": TOKENS + [f"▁pad{i}" for i in range(config.vocab_size - len(TOKENS))],
        "tokenizer.ggml.token_type": TYPES + [1] * (config.vocab_size - len(TOKENS)),
        "tokenizer.ggml.scores": [-float(token) for token in range(config.vocab_size)],
    }
    if config.head_dim * config.heads != config.hidden_size:
        metadata |= {f"{a}.attention.{name}_length": config.head_dim for name in ("key", "value")}
    shapes = _shapes(config)
    type_of = kind if callable(kind) else lambda name: kind
    weights = {n: random_tensor(n, type_of(n) if len(s) == 2 else "F32", s) for n, s in shapes.items()}

    writer = gguf.GGUFWriter(path, a, **writer_options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in (metadata | (keys or {})).items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (weights | (tensors or {})).items():
        if isinstance(tensor, np.ndarray):
            writer.add_tensor(name, tensor.astype(np.float32))
        elif tensor is not None:
            data = tensor.data.reshape(*tensor.shape[:-1], -1)
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[tensor.type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llamas_spec(config, neox):
    return tensor_map_of(replace(config, architecture="qwen2" if neox else "llama")).layers[0].attention.spec


def scaled(name, shape, factor, kind="F32"):
    return Tensor.of(name, random_tensor(name, "F32", shape).dequantize() * factor, kind)


@cache
def random_blocks(name, kind, shape):
    """A matrix of any quantized type, with every bit in play: random blocks, less those of an odd size."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    random, target = np.random.default_rng(zlib.crc32(f"{name} {kind}".encode())), shape[1] ** -0.5
    blocks = random.integers(0, 256, (20_000, size), np.uint8)
    with np.errstate(all="ignore"):
        tried = Tensor(name, kind, (len(blocks), values), blocks.reshape(-1)).dequantize()
        spread = np.sqrt(np.square(tried, dtype=np.float64).mean(axis=1))
    usable = blocks[(spread > target / 2) & (spread < target * 2)]
    return Tensor(name, kind, shape, usable[random.integers(0, len(usable), shape[0] * shape[1] // values)].reshape(-1))


def write_endless(path, config=TINY, kind="F32"):
    """A long context, a chat template, and an end token that never wins."""
    output = np.random.default_rng(0).standard_normal((config.vocab_size, config.hidden_size))
    output[:259] = 0
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end_of_turn|>{% endfor %}assistant:"
    keys, tensors = {"tokenizer.chat_template": template}, {"output.weight": output}
    return write_gguf(path, replace(config, context_length=131072), kind, keys, tensors)


def write_llama2c(path, config, shared_classifier=True):
    """In the order of llama2.c's export.py."""
    c, random = config, np.random.default_rng(0)
    kv_width = c.kv_heads * c.head_dim

    def matrices(*shape):
        return random.standard_normal(shape) * shape[-1] ** -0.5

    def norms(*shape):
        return random.uniform(0.5, 1.5, shape)

    parts = [matrices(c.vocab_size, c.hidden_size), norms(c.layers, c.hidden_size)]
    parts += [matrices(c.layers, rows, c.hidden_size) for rows in (c.hidden_size, kv_width, kv_width, c.hidden_size)]
    parts += [norms(c.layers, c.hidden_size), matrices(c.layers, c.intermediate_size, c.hidden_size)]
    parts += [
        matrices(c.layers, c.hidden_size, c.intermediate_size),
        matrices(c.layers, c.intermediate_size, c.hidden_size),
        norms(c.hidden_size),
    ]
    parts += [np.zeros((c.context_length, c.head_dim))] + (
        [matrices(c.vocab_size, c.hidden_size)] if not shared_classifier else []
    )
    vocab = c.vocab_size if shared_classifier else -c.vocab_size
    header = struct.pack(
        "<7i", c.hidden_size, c.intermediate_size, c.layers, c.heads, c.kv_heads, vocab, c.context_length
    )
    path.write_bytes(header + b"".join(part.astype(np.float32).tobytes() for part in parts))
    return path


def write_padded_smollm2(path):
    """SmolLM2 in F32, zero-padded from width 576 to 768 so that llama-quantize can use K-quants on it.

    The norms and their epsilon are rescaled, which leaves the logits as they were.
    """
    source, weights = convert.read(SMOLLM2)
    shrink = source.hidden_size / 768
    config = replace(source, hidden_size=768, heads=12, kv_heads=4, norm_epsilon=source.norm_epsilon * shrink)
    weights["output.weight"] = weights["token_embd.weight"]

    def padded(name, kind, shape):
        values = np.array(weights[name].astype(mx.float32)) * (shrink**0.5 if len(shape) == 1 else 1)
        return Tensor.of(name, np.pad(values, [(0, new - old) for new, old in zip(shape, values.shape, strict=True)]))

    writer = gguf_writer.start(path, "SmolLM2-135M-Instruct, padded", config, gguf.LlamaFileType.ALL_F32)
    add_vocabulary(writer, SMOLLM2, config.vocab_size)
    gguf_writer.finish(writer, _shapes(config), lambda name: "F32", padded, "Padding")
    return path


def write_scripted(path, says, extra=(), keys=None):
    """A model that speaks these tokens after any prompt. `extra` are further control tokens."""
    tokens = [*TOKENS, *extra]
    config = replace(TINY, layers=1, vocab_size=len(tokens))
    embed, head = np.zeros((2, len(tokens), 64))
    embed[:, 0] = 1
    for step, text in enumerate(says):
        embed[tokens.index(text)], head[tokens.index(text), step] = np.eye(64)[step + 1], 2
    tensors = {"token_embd.weight": embed, "output.weight": head + 1e-6}
    tensors |= {f"blk.0.{name}.weight": scaled(name, shape, 1e-4) for name, shape in _BRANCH_ENDS.items()}
    words = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": TYPES + [3] * len(extra)}
    return write_gguf(path, config, keys=words | (keys or {}), tensors=tensors)
