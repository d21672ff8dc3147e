"""RoPE's frequencies and attention factor, with linear, YaRN and LongRoPE scaling as llama.cpp applies them."""

from dataclasses import dataclass

import numpy as np

from metal_decode.errors import ModelError, UnsupportedError
from metal_decode.formats.checkpoint import require_readable
from metal_decode.formats.layers import Rope
from metal_decode.formats.models.hparams import ModelHeader
from metal_decode.formats.tensor_map import TensorGroup, TensorRef

_SCALINGS = ("none", "linear", "yarn", "longrope")
LONG_ROPE = "rope_factors_long.weight", "rope_factors_short.weight"


@dataclass(frozen=True)
class Yarn:
    beta_fast: float = 32.0  # A pair that rotates more times than this in the original context is not scaled.
    beta_slow: float = 1.0  # A pair that rotates fewer times than this is scaled by the whole factor.
    log_multiplier: float = 0.0


def original_context(header: ModelHeader) -> int:
    return header.keys.integer("rope.scaling.original_context_length", 0, 0, 2**31 - 1) or header.config.context_length


def rotary_dim(header: ModelHeader, head_dim: int, key: str = "rope.dimension_count") -> int:
    size = header.keys.integer(key, head_dim, low=2, high=head_dim)
    if size % 2:
        raise header.keys.invalid(key, "even")
    return size


def factor_groups(names: tuple[str, ...], rope: Rope) -> tuple[TensorGroup, ...]:
    shape = (len(rope.frequencies),)
    return tuple(TensorGroup((TensorRef(name, shape, optional=True),), is_matrix=False) for name in names)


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
    """Build RoPE for the first `size` elements of a head. `factors` names tensors that may divide the frequencies."""
    size = size or rotary_dim(header, header.config.head_dim)
    keys, base = header.keys, np.float64(base or header.config.rope_base)
    scaling = keys.text("rope.scaling.type", "linear")
    if scaling not in _SCALINGS:
        raise UnsupportedError(
            f"{keys.path} uses the RoPE scaling {scaling[:40]}, which is not supported; "
            f"use a build of the model with one of {', '.join(_SCALINGS)}"
        )
    file_factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0.0, low=0), low=0)  # 0 is unset.
    factor = file_factor if file_factor and scaled and scaling != "none" else 1.0
    attn_factor, divisors = keys.number("rope.scaling.attn_factor", 1.0), np.full(size // 2, factor)
    with np.errstate(all="ignore"):  # An absurd base shows up later, as non-finite logits.
        if scaling == "yarn" and factor != 1:
            yarn = yarn or Yarn()
            betas = np.array([yarn.beta_fast, yarn.beta_slow])
            first, last = size * np.log(original_context(header) / (2 * np.pi * betas)) / (2 * np.log(base))
            low, high = max(0, np.floor(first)), min(size - 1, np.ceil(last))
            ramp = np.clip((np.arange(size // 2) - low) / max(high - low, 1e-3), 0, 1)
            divisors = 1 / (1 - ramp + ramp / factor)
            growth = 0.1 * np.log(max(factor, 1))
            attn_factor *= (1 + growth) / (1 + yarn.log_multiplier * growth)
        frequencies = base ** -(np.arange(0, size, 2) / size) / (divisors * _factors(header, factors, size // 2))
        return Rope(tuple(frequencies.astype(np.float32).tolist()), neox, float(attn_factor))


def _factors(header: ModelHeader, names: tuple[str, ...], pairs: int) -> np.ndarray | float:
    """Read the frequency divisors. LongRoPE uses one set at every position, so that the KV cache stays valid."""
    if names == LONG_ROPE and header.config.context_length <= original_context(header):
        names = names[1:]
    tensor = header.tensors.get(names[0]) if names else None
    if tensor is None or tensor.shape != (pairs,):  # A wrong shape is reported when the tensor map is checked.
        return 1.0
    require_readable(tensor)
    values = tensor.dequantize()
    if not (np.isfinite(values).all() and (values > 0).all()):
        raise ModelError(f"{header.keys.path}: {tensor.name} is not all positive; download it again")
    return values
