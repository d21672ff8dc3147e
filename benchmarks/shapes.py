"""Write GGUF files with the layer shapes of published models and seeded random weights, labelled synthetic.

    python -m benchmarks.shapes FOLDER

There is a file for each family, NAME-shape.gguf, and one for each tensor type, type-NAME.gguf.
Where layers are left out, the vocabulary shrinks in proportion, so that the LM head keeps its share of the time.
"""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import gguf
import numpy as np

from metal_decode.formats import synthetic, tensor_map
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.config import Config
from metal_decode.formats.gguf import SYNTHETIC_KEY
from metal_decode.formats.models import tensor_map_of
from metal_decode.hub import gguf_writer
from metal_decode.utils import files


@dataclass(frozen=True)
class Shape:
    config: Config
    keys: dict[str, object]
    tied: bool = False
    names: list[str] = field(default_factory=list)  # The optional tensors that this file has.
    only_type: str | None = None

    @property
    def tensor_map(self) -> tensor_map.TensorMap:
        return tensor_map_of(self.config, self.tied, self.keys, self.names)

    def type_of(self, name: str) -> str:
        """Return a tensor's type: `only_type`, the published types for gpt-oss, or else roughly Q4_K_M's mix."""
        if self.only_type:
            return self.only_type
        if self.config.architecture == "gpt-oss":
            return "MXFP4" if "_exps" in name else "Q8_0"
        layer = int(name.split(".")[1]) if name.startswith("blk.") else 0
        finer = any(part in name for part in ("attn_v", "attn_qkv", "ffn_down")) and layer % 2 == 0
        return "Q6_K" if finer or name == ("token_embd.weight" if self.tied else "output.weight") else "Q4_K"


def _config(architecture: str, *sizes: int) -> Config:
    hidden, intermediate, layers, heads, kv_heads, head_dim, vocab_size = sizes
    return Config(architecture, hidden, intermediate, layers, heads, kv_heads, head_dim, vocab_size, 32768, 1e-6, 1e6)


SHAPES = {
    # 12 of Qwen3-30B-A3B's 48 layers.
    "qwen3moe": Shape(
        _config("qwen3moe", 2048, 6144, 12, 32, 4, 128, 37984),
        {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768},
    ),
    # All of Qwen3.5-4B.
    "qwen35": Shape(
        _config("qwen35", 2560, 9216, 32, 16, 4, 256, 248320),
        {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 32}
        | {"ssm.inner_size": 4096, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]},
        tied=True,
    ),
    # All of Gemma 4 E2B.
    "gemma4": Shape(
        _config("gemma4", 1536, 6144, 35, 8, 1, 512, 262144),
        {"attention.sliding_window": 512, "attention.sliding_window_pattern": [True, True, True, True, False] * 7}
        | {"attention.shared_kv_layers": 20, "feed_forward_length": [6144] * 15 + [12288] * 20}
        | {"attention.key_length_swa": 256, "attention.value_length_swa": 256, "rope.dimension_count_swa": 256}
        | {"embedding_length_per_layer_input": 256},
        tied=True,
        names=[f"blk.{layer}.attn_v.weight" for layer in range(15)],
    ),
    # 6 of gpt-oss-20b's 24 layers.
    "gpt-oss": Shape(
        _config("gpt-oss", 2880, 2880, 6, 64, 8, 64, 50272),
        {
            "expert_count": 32,
            "expert_used_count": 4,
            "expert_feed_forward_length": 2880,
            "attention.sliding_window": 128,
        },
    ),
}
# 4 of Qwen3.5-35B-A3B's 40 layers. They use every Metal kernel that only some kinds of layer use.
QWEN35_MOE = Shape(
    _config("qwen35moe", 2048, 512, 4, 16, 2, 256, 24832),
    SHAPES["qwen35"].keys | {"expert_count": 256, "expert_used_count": 8, "expert_feed_forward_length": 512},
)
# 6 of SmolLM2-1.7B's 24 layers.
TYPE_SHAPES = {
    kind: Shape(_config("llama", 2048, 8192, 6, 32, 32, 64, 12288), {}, tied=True, only_type=kind)
    for kind in sorted(synthetic.TYPES - {"F32"})
}


def _tensor(shape: Shape, name: str, kind: str, size: tuple[int, ...]) -> Tensor:
    if name == "rope_freqs.weight":
        return Tensor.of(name, np.where(np.arange(size[0]) < size[0] // 4, 1.0, 1e30))
    if name.endswith("layer_output_scale.weight"):
        return Tensor.of(name, np.ones(1))
    # A tied embedding is also the LM head, so it gets that scale: otherwise a token's own logit would dominate.
    tensor = synthetic.random_tensor(name.replace("token_embd", "output") if shape.tied else name, kind, size)
    if shape.config.architecture == "gemma4" and "q_norm" in name:  # Gemma 4 does not scale attention scores.
        return Tensor.of(name, tensor.dequantize() * size[0] ** -0.5)
    return replace(tensor, name=name)


def write(name: str, shape: Shape, path: Path) -> None:
    writer = gguf_writer.start(path, f"{name} (random weights)", shape.config, gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_bool(SYNTHETIC_KEY, True)
    for key, value in shape.keys.items():
        writer.kv_data[0].pop(f"{shape.config.architecture}.{key}", None)
        kind = gguf.GGUFValueType.ARRAY if isinstance(value, list) else gguf.GGUFValueType.UINT32
        writer.add_key_value(f"{shape.config.architecture}.{key}", value, kind)
    gguf_writer.add_placeholder_vocabulary(writer, shape.config.vocab_size)
    types = synthetic.types_of(shape.tensor_map, shape.type_of)
    sizes = {ref.name: ref.shape for ref in tensor_map.tensor_refs(shape.tensor_map)}
    gguf_writer.finish(
        writer, sizes, lambda tensor: types.get(tensor, "F32"), lambda *args: _tensor(shape, *args), name
    )


if __name__ == "__main__":
    named = {f"{family}-shape": shape for family, shape in SHAPES.items()}
    for stem, each in (named | {f"type-{kind}": shape for kind, shape in TYPE_SHAPES.items()}).items():
        if not (target := Path(sys.argv[1], f"{stem}.gguf")).exists():
            with files.replacing(target) as scratch:
                write(stem, each, scratch)
