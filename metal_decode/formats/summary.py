"""Summarize the GGUF header of a model that we cannot run, for `inspect`."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from metal_decode.errors import ModelError
from metal_decode.formats import gguf
from metal_decode.formats.metadata import Metadata
from metal_decode.formats.mmap import map_file
from metal_decode.formats.models.hparams import EMBEDDING

_GGUF_KEYS = {
    "width": "embedding_length",
    "ffn_width": "feed_forward_length",
    "layers": "block_count",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
    "context_length": "context_length",
    "experts": "expert_count",
    "experts_used": "expert_used_count",
    "window": "attention.sliding_window",
}


def _or_none(read: Callable[..., object], key: str, **limits: int) -> object:
    with suppress(ModelError):
        return read(key, **limits)
    return None


def read(path: Path) -> dict[str, object]:
    """Return `inspect`'s fields. A value is None if the header lacks it or if it differs between layers."""
    headers, tensors = gguf.read_contents(path, map_file(path))
    metadata = Metadata.of(headers[0])
    keys = metadata.within(architecture := metadata.text("general.architecture"))
    return {
        "name": gguf.name_of(path),
        "synthetic": metadata.flag(gguf.SYNTHETIC_KEY, False),
        "architecture": architecture,
        "tensor_bytes": sum(tensor.data.size for tensor in tensors.values()),
        "parameters": sum(tensor.size for tensor in tensors.values()),
        "tensor_types": dict(Counter(tensor.type for tensor in tensors.values()).most_common()),
        "file_bytes": sum(len(header.mapping) for header in headers),
        **{name: _or_none(keys.integer, key, high=2**31) for name, key in _GGUF_KEYS.items()},
        "vocab_size": tensors[EMBEDDING].shape[0] if EMBEDDING in tensors else None,
        "norm_epsilon": _or_none(keys.number, "attention.layer_norm_rms_epsilon"),
        "rope_base": _or_none(keys.number, "rope.freq_base"),
        "tokenizer": _or_none(metadata.text, "tokenizer.ggml.model"),
        **dict.fromkeys(("weight_bytes_per_token", "macs_per_token", "kv_bytes_per_position", "end_tokens")),
        "path": str(headers[0].path.absolute()),
    }
