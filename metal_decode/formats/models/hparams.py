"""The hyperparameters and tensor names from which a family builds its tensor map."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.config import Config
from metal_decode.formats.metadata import Metadata

MAX_HEAD_DIM = 1024
_MAX_BLOCKS = 1024
EMBEDDING, OUTPUT, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


@dataclass(frozen=True)
class ModelHeader:
    config: Config
    keys: Metadata  # The metadata under the architecture's prefix, such as "llama.".
    names: Collection[str]  # The file's tensor names. Only optional tensors are looked up here.
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # Used only to read RoPE's frequency factors.


def head_dim(keys: Metadata, default: int, suffix: str = "") -> int:
    key = f"attention.key_length{suffix}"
    size = keys.integer(key, default, low=2, high=MAX_HEAD_DIM)
    if size % 2:
        raise keys.invalid(key, f"even for RoPE, not {size}")
    if keys.integer(f"attention.value_length{suffix}", size) != size:
        raise keys.invalid(f"attention.value_length{suffix}", f"the head size, {size}")
    return size


def read_config(architecture: str, keys: Metadata, tensors: Mapping[str, Tensor], has_trunk: bool = True) -> Config:
    """Without `has_trunk`, the file may hold only a draft head. If all its blocks are the head's, they are `layers`."""
    hidden_size, heads, blocks = map(keys.integer, ("embedding_length", "attention.head_count", "block_count"))
    if blocks > (len(tensors) if has_trunk else _MAX_BLOCKS):  # Refuse an absurd count before anything is allocated.
        raise keys.invalid("block_count", f"far fewer than the {len(tensors)} tensors")
    head_blocks = keys.integer("nextn_predict_layers", 0, low=0, high=blocks - 1 if has_trunk else blocks)
    only_experts = "expert_feed_forward_length" in keys and not any(keys.integers("feed_forward_length", 1, 0, low=0))
    mlp_size_key = "expert_feed_forward_length" if only_experts else "feed_forward_length"
    return Config(
        architecture=architecture,
        hidden_size=hidden_size,
        intermediate_size=keys.integers(mlp_size_key, 1)[0],
        layers=blocks - head_blocks or blocks,
        heads=heads,
        kv_heads=keys.integers("attention.head_count_kv", 1, heads)[0],
        head_dim=head_dim(keys, hidden_size // heads),
        vocab_size=tensors[EMBEDDING].shape[0],
        context_length=keys.integer("context_length", high=2**31 - 1),
        norm_epsilon=keys.number("attention.layer_norm_rms_epsilon"),
        rope_base=keys.number("rope.freq_base", 10000.0),
    )
