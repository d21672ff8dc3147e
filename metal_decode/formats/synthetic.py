"""Seeded random weights, for timing and for checks. They keep activations near one in size."""

import zlib
from collections.abc import Callable

import gguf
import numpy as np

from metal_decode.formats.architectures import plan_of
from metal_decode.formats.checkpoint import Checkpoint, Tensor
from metal_decode.formats.config import Config
from metal_decode.formats.plan import Plan, shapes

# For the types that `gguf.quants` cannot quantize: where a block keeps its float16 scale, the spread
# of its values at a scale of 1, and the ratio of the offset's scale that centres them on zero.
_K_QUANTS = {"Q4_K": (0, 258.0, 7.5), "Q5_K": (0, 527.0, 15.5), "Q6_K": (208, 1366.0, None)}


def random_tensor(name: str, kind: str, shape: tuple[int, ...], seed: int = 0) -> Tensor:
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if len(shape) == 1:
        return Tensor.of(name, random.uniform(0.5, 1.5, shape), kind)
    spread = 1.0 if name == "token_embd.weight" else shape[-1] ** -0.5
    if kind not in _K_QUANTS:
        return Tensor.of(name, random.standard_normal(shape, np.float32) * spread, kind)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    count = shape[0] * shape[1] // block_values
    words = random.bit_generator.random_raw(-(-count * block_bytes // 8))
    blocks = words.view(np.uint8)[: count * block_bytes].reshape(count, block_bytes)
    at, unit_spread, offset_ratio = _K_QUANTS[kind]
    scales = random.uniform(0.75, 1.25, (count, 1)) * spread / unit_spread
    fields = (scales * ([1.0, offset_ratio] if offset_ratio else [1.0])).astype(np.float16).view(np.uint8)
    blocks[:, at : at + fields.shape[1]] = fields
    return Tensor(name, kind, shape, blocks.reshape(-1))


def random_checkpoint(
    config: Config, type_of: Callable[[str], str], seed: int = 0, plan: Plan | None = None
) -> Checkpoint:
    """A whole model in memory. `type_of` gives each matrix's type from its name."""
    plan = plan or plan_of(config)
    tensors = {
        name: random_tensor(name, type_of(name) if len(shape) == 2 else "F32", shape, seed)
        for name, shape in shapes(plan).items()
    }
    return Checkpoint("random", (), config, plan, tensors, synthetic=True)
