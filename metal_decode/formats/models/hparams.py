"""What a file gives a family's module to plan from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.config import Config
from metal_decode.formats.metadata import Metadata

MAX_HEAD_DIM = 1024
EMBEDDING, OUTPUT, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


@dataclass(frozen=True)
class ModelHeader:
    config: Config
    keys: Metadata  # The architecture's own.
    names: Collection[str]  # Of the tensors. Only those that a file may or may not have are asked for.
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # Only RoPE's factors are read.


def head_dim(keys: Metadata, default: int, suffix: str = "") -> int:
    key = f"attention.key_length{suffix}"
    size = keys.integer(key, default, low=2, high=MAX_HEAD_DIM)
    if size % 2:
        raise keys.invalid(key, f"even for RoPE, not {size}")
    if keys.integer(f"attention.value_length{suffix}", size) != size:
        raise keys.invalid(f"attention.value_length{suffix}", f"the head size, {size}")
    return size


def read_config(architecture: str, keys: Metadata, tensors: Mapping[str, Tensor]) -> Config:
    n_cols, heads, blocks = map(keys.integer, ("embedding_length", "attention.head_count", "block_count"))
    if blocks > len(tensors):  # Before anything is made for so many.
        raise keys.invalid("block_count", f"far fewer than the {len(tensors)} tensors")
    only_experts = "expert_feed_forward_length" in keys and not any(keys.integers("feed_forward_length", 1, 0, low=0))
    return Config(
        architecture=architecture,
        hidden_size=n_cols,
        intermediate_size=keys.integers("expert_" * only_experts + "feed_forward_length", 1)[0],
        # The last blocks may only predict further tokens.
        layers=blocks - keys.integer("nextn_predict_layers", 0, low=0, high=blocks - 1),
        heads=heads,
        kv_heads=keys.integers("attention.head_count_kv", 1, heads)[0],
        head_dim=head_dim(keys, n_cols // heads),
        vocab_size=tensors[EMBEDDING].shape[0],
        context_length=keys.integer("context_length", high=2**31 - 1),
        norm_epsilon=keys.number("attention.layer_norm_rms_epsilon"),
        rope_base=keys.number("rope.freq_base", 10000.0),
    )
