"""RoPE's frequencies and gain, with each kind of scaling as llama.cpp applies it."""

from dataclasses import dataclass

import numpy as np

from metal_decode.errors import ModelError, UnsupportedError
from metal_decode.formats.checkpoint import require_readable
from metal_decode.formats.layers import Rope
from metal_decode.formats.models.hparams import ROPE_FACTORS, ModelHeader
from metal_decode.formats.tensor_map import (
    TensorGroup,
    TensorRef,
)

_SCALINGS = ("none", "linear", "yarn", "longrope")
LONG_ROPE = "rope_factors_long.weight", "rope_factors_short.weight"


@dataclass(frozen=True)
class Yarn:
    """Pairs that turn more than `fast` times in the original context are left alone, and under `slow`, slowed."""

    fast: float = 32.0
    slow: float = 1.0
    log_multiplier: float = 0.0


def original_context(header: ModelHeader) -> int:
    return header.keys.integer("rope.scaling.original_context_length", 0, 0, 2**31 - 1) or header.config.context_length


def rotary_dim(header: ModelHeader, head_dim: int, key: str = "rope.dimension_count") -> int:
    size = header.keys.integer(key, head_dim, low=2, high=head_dim)
    if size % 2:
        raise header.keys.invalid(key, "even")
    return size


def factor_names(header: ModelHeader) -> tuple[str, ...]:
    """For a family that takes either kind."""
    return LONG_ROPE if header.keys.text("rope.scaling.type", "") == "longrope" else (ROPE_FACTORS,)


def factor_groups(names: tuple[str, ...], rope: Rope) -> tuple[TensorGroup, ...]:
    return tuple(
        TensorGroup((TensorRef(name, (len(rope.frequencies),), optional=True),), is_matrix=False) for name in names
    )


def read(
    header: ModelHeader,
    size: int | None = None,
    *,
    neox: bool,
    base: float | None = None,
    factors: tuple[str, ...] = (),
    scaled: bool = True,
    yarn: Yarn | None = None,
) -> Rope:
    """`size` elements of a head turn: by default, as many as the file says.

    `factors` names the tensors that may divide their frequencies.
    """
    size = size or rotary_dim(header, header.config.head_dim)
    keys, base = header.keys, np.float64(base or header.config.rope_base)
    scaling = keys.text("rope.scaling.type", "linear")
    if scaling not in _SCALINGS:
        raise UnsupportedError(
            f"{keys.path} uses the RoPE scaling {scaling[:40]}, which is not supported; "
            f"use a build of the model with one of {', '.join(_SCALINGS)}"
        )
    stated = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0.0, low=0), low=0)  # 0 is unset.
    factor = stated if stated and scaled and scaling != "none" else 1.0
    gain, divisors = keys.number("rope.scaling.attn_factor", 1.0), np.full(size // 2, factor)
    with np.errstate(all="ignore"):  # An absurd base shows up later, as non-finite logits.
        if scaling == "yarn" and factor != 1:
            yarn = yarn or Yarn()
            turns = np.array([yarn.fast, yarn.slow])
            first, last = size * np.log(original_context(header) / (2 * np.pi * turns)) / (2 * np.log(base))
            low, high = max(0, np.floor(first)), min(size - 1, np.ceil(last))
            slowed = np.clip((np.arange(size // 2) - low) / max(high - low, 1e-3), 0, 1)
            divisors = 1 / (1 - slowed + slowed / factor)
            growth = 0.1 * np.log(max(factor, 1))
            gain *= (1 + growth) / (1 + yarn.log_multiplier * growth)
        frequencies = base ** -(np.arange(0, size, 2) / size) / (divisors * _factors(header, factors, size // 2))
        return Rope(tuple(frequencies.astype(np.float32).tolist()), neox, float(gain))


def _factors(header: ModelHeader, names: tuple[str, ...], pairs: int) -> np.ndarray | float:
    """LongRoPE keeps one set throughout, so that a cache stays valid as it grows."""
    if names == LONG_ROPE and header.config.context_length <= original_context(header):
        names = names[1:]
    tensor = header.tensors.get(names[0]) if names else None
    if tensor is None or tensor.shape != (pairs,):  # The plan refuses any other.
        return 1.0
    require_readable(tensor)
    values = tensor.dequantize()
    if not (np.isfinite(values).all() and (values > 0).all()):
        raise ModelError(f"{header.keys.path}: {tensor.name} is not all positive; download it again")
    return values
