"""openchat-3.5-1210 Q4_K_S, the default model, and openchat-shape, which has the same tensors with random weights."""

from pathlib import Path

import gguf

from metal_decode.errors import ModelError
from metal_decode.formats.config import Config
from metal_decode.formats.gguf import SYNTHETIC_KEY
from metal_decode.formats.models import tensor_map_of
from metal_decode.formats.synthetic import random_tensor
from metal_decode.formats.tensor_map import shapes
from metal_decode.hub import gguf_writer

REPOSITORY, QUANT = "TheBloke/openchat-3.5-1210-GGUF", "Q4_K_S"
FILE_NAME = "openchat-3.5-1210.Q4_K_S.gguf"
FILE_BYTES = 4_140_385_376
SHA256 = "817d93618c6edd0b3a0aaf5bf07e851036d4fcfccb956e34d6bc97e107f81e3d"

CONFIG = Config(
    architecture="llama",
    hidden_size=4096,
    intermediate_size=14336,
    layers=32,
    heads=32,
    kv_heads=8,
    head_dim=128,
    vocab_size=32002,
    context_length=8192,
    norm_epsilon=1e-5,
    rope_base=10000.0,
)

_NOT_Q4_K = {
    "output.weight": "Q6_K",
    **{f"blk.{layer}.ffn_down.weight": "Q5_K" for layer in (0, 1, 2, 3)},
    **{f"blk.{layer}.attn_v.weight": "Q5_K" for layer in (0, 1, 2, 10)},
}

# (prompt, greedy continuation) as token ids, from llama.cpp on Metal. Published by brianbruggeman/proxima.
# fmt: off
KNOWN_ANSWERS = (
    (
        (1, 415, 5565, 302, 4843, 349),
        (2651, 354, 871, 6708, 3340, 28725, 5679, 28725, 304, 1524, 28723, 5465, 349, 264, 2990, 369, 659,
         750, 264, 4982, 302, 5679, 304, 1524, 354, 14997, 28725, 304, 378, 10352, 298, 347),
    ),
    (
        (1, 801, 16182, 266, 28127, 28732, 28711, 1329, 13),
        (2287, 513, 307, 5042, 28705, 28734, 28747, 13, 5390, 604, 345, 657, 24555, 2787, 28739, 13, 2287,
         16422, 307, 859, 28705, 28740, 28747, 13, 5390, 604, 28705, 28734, 13, 2287, 16422, 307),
    ),
)
# fmt: on


def require_published_size(path: Path) -> Path:
    if (size := path.stat().st_size) != FILE_BYTES:
        raise ModelError(
            f"{path} has {size:,} bytes, and the published openchat file has {FILE_BYTES:,}; "
            "move it away so that openchat can be downloaded, or give its path to run it under its own name"
        )
    return path


def matrix_type(name: str) -> str:
    return _NOT_Q4_K.get(name, "Q4_K")


def write_shape(path: Path) -> None:
    writer = gguf_writer.start(path, "openchat-shape (random weights)", CONFIG, gguf.LlamaFileType.MOSTLY_Q4_K_S)
    writer.add_bool(SYNTHETIC_KEY, True)
    gguf_writer.add_placeholder_vocabulary(writer, CONFIG.vocab_size)
    gguf_writer.finish(writer, shapes(tensor_map_of(CONFIG)), matrix_type, random_tensor, "Making openchat-shape")
