"""The architectures that the one forward pass runs. They differ only in the data below."""

from collections.abc import Iterator
from dataclasses import dataclass

from metal_decode.formats.checkpoint import Config

_BIASES = ("attn_q.bias", "attn_k.bias", "attn_v.bias")
_HEAD_NORMS = ("attn_q_norm.weight", "attn_k_norm.weight")


@dataclass(frozen=True)
class Architecture:
    rope_halves: bool
    required: tuple[str, ...] = ()  # A layer's tensors beyond those of `Config.tensor_shapes`.
    optional: tuple[str, ...] = ()
    rope_factors: bool = False  # Whether llama.cpp applies a `rope_freqs.weight`.


ARCHITECTURES = {
    "llama": Architecture(rope_halves=False, optional=_BIASES, rope_factors=True),
    "qwen2": Architecture(rope_halves=True, optional=_BIASES),
    "qwen3": Architecture(rope_halves=True, required=_HEAD_NORMS),
}


def expected_tensors(config: Config) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """The name and shape of every tensor that a model may hold, and whether it must."""
    architecture = ARCHITECTURES[config.architecture]
    for name, shape in config.tensor_shapes(with_output=True):
        yield name, shape, name != "output.weight"
    heads = dict(zip(_BIASES, (config.heads, config.kv_heads, config.kv_heads), strict=True))
    for layer in range(config.layers):
        for name in architecture.required + architecture.optional:
            shape = (heads.get(name, 1) * config.head_size,)
            yield f"blk.{layer}.{name}", shape, name in architecture.required
    if architecture.rope_factors:
        yield "rope_freqs.weight", (config.head_size // 2,), False
