"""Read llama2.c's checkpoints (seven integers, then float32 weights) and its tokenizer.bin."""

import logging
import re
import struct
from pathlib import Path

import numpy as np
from gguf import TokenType

from metal_decode.errors import ModelError
from metal_decode.formats import tensor_map as tensor_maps
from metal_decode.formats.checkpoint import Checkpoint, Tensor, Vocabulary
from metal_decode.formats.config import Config
from metal_decode.formats.gguf_header import MAX_ARRAY_ITEMS, MAX_DIMENSION, MAX_NAME_BYTES
from metal_decode.formats.mmap import MappedFile, map_file, truncated
from metal_decode.formats.models import tensor_map_of
from metal_decode.formats.models.hparams import MAX_HEAD_DIM

_log = logging.getLogger(__name__)

MAX_LAYERS = 4096

# The file does not store these: llama2.c's run.c hard-codes them.
_NORM_EPSILON, _ROPE_BASE, _BOS, _EOS = 1e-5, 10000.0, 1, 2
_HEADER = struct.Struct("<7i")
_TOKEN = struct.Struct("<fi")
# The order of the weights in the file. Each kind is stored for all layers before the next kind starts.
_ORDER = (
    *("token_embd", "attn_norm", "attn_q", "attn_k", "attn_v", "attn_output"),
    *("ffn_norm", "ffn_gate", "ffn_down", "ffn_up", "output_norm", "rope", "output"),
)


def read_checkpoint(path: Path, mapping: MappedFile, tokenizer: Path | None) -> Checkpoint:
    config, shared_classifier = _config(path, mapping)
    if (min_bytes := 8 * config.layers * config.hidden_size**2) > len(mapping):  # Before we build a huge tensor map.
        raise truncated(path, len(mapping), f"at least {min_bytes:,}")
    tensor_map = tensor_map_of(config, tied=shared_classifier)
    stored = tensor_maps.shapes(tensor_map) | {"rope.unused": (config.context_length, config.head_dim)}
    shapes = sorted(stored.items(), key=lambda item: _ORDER.index(item[0].split(".")[-2]))
    data = np.frombuffer(mapping, np.uint8)
    tensors, offset = {}, _HEADER.size
    for name, shape in shapes:
        size = 4 * int(np.prod(shape))
        if name.endswith(".weight"):
            tensors[name] = Tensor(name, "F32", shape, data[offset : offset + size], (mapping, offset))
        offset += size
    if offset > (file_bytes := len(mapping)):
        raise truncated(path, file_bytes, offset)
    if offset < file_bytes:
        raise ModelError(f"{path} has {file_bytes:,} bytes where its llama2.c header gives {offset:,}; export it again")
    return Checkpoint(
        name=path.stem,
        files=(mapping,),
        config=config,
        tensor_map=tensor_map,
        tensors=tensors,
        vocabulary=_vocabulary(path, tokenizer, config.vocab_size),
        end_tokens=frozenset({_BOS}),  # llama2.c's training data starts each story with BOS, and has no EOS.
        format="llama2.c",
    )


def _config(path: Path, mapping: MappedFile) -> tuple[Config, bool]:
    if len(mapping) < _HEADER.size:
        raise truncated(path, len(mapping), f"at least {_HEADER.size}")
    sizes = _HEADER.unpack_from(mapping)
    hidden_size, intermediate_size, layers, heads, kv_heads, signed_vocab, context = sizes
    if not (
        all(0 < size <= MAX_DIMENSION for size in (*sizes[:5], abs(signed_vocab), context))
        and layers <= MAX_LAYERS
        and hidden_size % (2 * heads) == 0
        and hidden_size // heads <= MAX_HEAD_DIM
        and heads % kv_heads == 0
    ):
        start = "only zeros, as an unfinished download does" if not any(sizes) else repr(mapping[:8])
        raise ModelError(
            f"{path} is neither a GGUF nor a llama2.c checkpoint (it starts with {start}); "
            "check the path, or download it again"
        )
    config = Config(
        architecture="llama",
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=hidden_size // heads,
        vocab_size=abs(signed_vocab),
        context_length=context,
        norm_epsilon=_NORM_EPSILON,
        rope_base=_ROPE_BASE,
    )
    return config, signed_vocab > 0


def _vocabulary(checkpoint: Path, tokenizer: Path | None, size: int) -> Vocabulary | None:
    """Read `tokenizer`, which must match the model. Without one, use a matching tokenizer.bin beside the checkpoint."""
    if tokenizer is None:
        beside = checkpoint.with_name("tokenizer.bin")
        try:
            return _vocabulary(checkpoint, beside, size) if beside.exists() else None
        except ModelError as error:
            _log.warning("%s", error)
            return None  # Token ids still work. A request for text reports the missing tokenizer.
    vocabulary = read_tokenizer(tokenizer)
    if len(vocabulary.tokens) != size:
        raise ModelError(
            f"{tokenizer} has {len(vocabulary.tokens):,} tokens and {checkpoint} has {size:,}; "
            "give the model's own tokenizer with --tokenizer"
        )
    return vocabulary


def read_tokenizer(path: Path) -> Vocabulary:
    """Read a tokenizer.bin: the longest token's length, then each token's score, length and bytes."""
    mapping = map_file(path)
    tokens: list[str] = []
    scores: list[float] = []
    offset = 4
    while offset + _TOKEN.size <= len(mapping) and len(tokens) < MAX_ARRAY_ITEMS:
        score, length = _TOKEN.unpack_from(mapping, offset)
        if not 0 < length <= MAX_NAME_BYTES:
            break
        offset += _TOKEN.size + length
        tokens.append(mapping[offset - length : offset].decode(errors="replace").replace(" ", "▁"))
        scores.append(score)
    if offset != len(mapping) or len(tokens) <= _EOS:
        raise ModelError(f"{path} is truncated or is not a llama2.c tokenizer; give its tokenizer.bin")
    tokens[:3] = "<unk>", "<s>", "</s>"
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL]
    types += [TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", t) else TokenType.NORMAL for t in tokens[3:]]
    return Vocabulary("llama", tokens, types, scores, bos=_BOS, eos=_EOS)
