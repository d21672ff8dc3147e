"""Seeded random weights for benchmarks and self-tests, scaled so that activations stay near 1."""

import zlib
from collections.abc import Callable
from math import prod

import gguf
import numpy as np

from metal_decode.formats.checkpoint import FLOAT_TYPES, Checkpoint, Tensor
from metal_decode.formats.config import Config
from metal_decode.formats.models import tensor_map_of
from metal_decode.formats.tensor_map import TensorMap, matrices, shapes

# `gguf.quants` quantizes these types slowly or not at all, so their blocks are random bytes with a chosen scale.
# Each has: the scale's byte offset, the values' standard deviation at scale 1, and the dmin / d that centres them on 0.
_RANDOM_BLOCKS = {
    **{"Q2_K": (80, 13.9, 1.5), "Q3_K": (108, 43.3, None), "Q4_K": (0, 258.0, 7.5), "Q5_K": (0, 527.0, 15.5)},
    **{"Q6_K": (208, 1366.0, None), "IQ4_NL": (0, 67.4, None), "IQ4_XS": (0, 1246.0, None), "MXFP4": (0, 5.85, None)},
    **{"IQ1_S": (0, 7.2, None), "IQ1_M": (48, 7.2, None), "IQ2_XXS": (0, 53.1, None), "IQ2_XS": (0, 55.7, None)},
    **{"IQ2_S": (0, 56.5, None), "IQ3_XXS": (0, 142.0, None), "IQ3_S": (0, 140.0, None)},
}
TYPES = frozenset({*FLOAT_TYPES, "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", *_RANDOM_BLOCKS})


def random_tensor(name: str, kind: str, shape: tuple[int, ...], seed: int = 0) -> Tensor:
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    std = 1.0 if name.endswith("token_embd.weight") else shape[-1] ** -0.5
    if len(shape) == 1:
        return Tensor.of(name, random.uniform(0.5, 1.5, shape) * (-0.1 if name.endswith("ssm_a") else 1), kind)
    if kind not in _RANDOM_BLOCKS:
        return Tensor.of(name, random.standard_normal(shape, np.float32) * std, kind)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    count = prod(shape) // block_values
    random_bits = random.bit_generator.random_raw(-(-count * block_bytes // 8))
    blocks = random_bits.view(np.uint8)[: count * block_bytes].reshape(count, block_bytes)
    scale_offset, unit_std, dmin_ratio = _RANDOM_BLOCKS[kind]
    scales = random.uniform(0.75, 1.25, (count, 1)) * std / unit_std
    if kind == "MXFP4":
        scale_bytes = np.rint(np.log2(scales) + 128).astype(np.uint8)
    elif kind == "IQ1_M":  # Its float16 scale is spread over the top nibbles of four uint16s.
        nibbles = scales.astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4, dtype=np.uint16) & 15
        scale_bytes = (blocks[:, scale_offset:].view(np.uint16) & 0xFFF | nibbles << 12).view(np.uint8)
    else:
        scale_bytes = (scales * ([1.0, dmin_ratio] if dmin_ratio else [1.0])).astype(np.float16).view(np.uint8)
    blocks[:, scale_offset : scale_offset + scale_bytes.shape[1]] = scale_bytes
    return Tensor(name, kind, shape, blocks.reshape(-1))


def types_of(tensor_map: TensorMap, type_of: Callable[[str], str]) -> dict[str, str]:
    """Choose each tensor's type: `type_of(name)` for a matrix, but F32 for vectors and routers, as in llama.cpp."""
    typed = {ref.name for group in matrices(tensor_map) for ref in group.refs if "ffn_gate_inp" not in ref.name}
    return {name: type_of(name) if name in typed else "F32" for name in shapes(tensor_map)}


def random_checkpoint(
    config: Config, type_of: Callable[[str], str], seed: int = 0, tensor_map: TensorMap | None = None
) -> Checkpoint:
    tensor_map = tensor_map or tensor_map_of(config)
    types = types_of(tensor_map, type_of)
    tensors = {name: random_tensor(name, types[name], shape, seed) for name, shape in shapes(tensor_map).items()}
    return Checkpoint("random", (), config, tensor_map, tensors, synthetic=True)
