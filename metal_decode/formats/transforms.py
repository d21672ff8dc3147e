"""Transforms that a GGUF stores outside a matrix's blocks: NVFP4's scales, and PrismML's Hadamard rotation."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from metal_decode.errors import UnsupportedError
from metal_decode.formats.checkpoint import FLOAT_TYPES, Tensor, Transform
from metal_decode.formats.metadata import Metadata
from metal_decode.formats.tensor_map import TensorMap, matrices, tensor_refs

_HADAMARD = "prism.hadamard"
_REQUIRED_VALUES = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
_HADAMARD_KEYS = {*_REQUIRED_VALUES, "version", "block_size", "sign_mode", "sign_widths", "sign_values"}
_NAME_LISTS = "weight_names", "inverse_weight_names"  # The second lists embedding tables, which are rotated alike.
_REQUANTIZED_BLOCK = 32


def _unsupported(metadata: Metadata, key: str) -> UnsupportedError:
    return UnsupportedError(
        f"{metadata.path} has rotated weights whose {_HADAMARD}.{key[:40]} is not supported; "
        "use a GGUF of this model without the rotation"
    )


def _signs(keys: Metadata) -> dict[int, np.ndarray] | None:
    """The sign vector for each number of columns, or None if the rotation has no signs."""
    if (mode := keys.text("sign_mode", "identity")) == "identity":
        return None
    lengths = keys.ids("sign_widths", 2**31)
    values = np.array(keys.numbers("sign_values", sum(lengths), 0) if "sign_values" in keys else [], np.float32)
    if mode != "explicit" or values.size != sum(lengths) or (np.abs(values) != 1).any():
        raise _unsupported(keys, "sign_mode")
    return {length: values[end - length : end] for length, end in zip(lengths, accumulate(lengths), strict=True)}


def _rotations(metadata: Metadata, weights: Mapping[str, Tensor], skipped: frozenset[str]) -> dict[str, Transform]:
    keys = metadata.within(_HADAMARD)
    if not (present := keys.names()):
        return {}
    for key in present - _HADAMARD_KEYS - set(_NAME_LISTS):
        if key != "gdn_v_grouped" or keys.flag(key):
            raise _unsupported(keys, key)
    size = keys.integer("block_size", low=2)
    supported = {key: keys.text(key, "") == value for key, value in _REQUIRED_VALUES.items()}
    supported |= {"version": keys.integer("version") == 1, "block_size": size.bit_count() == 1}
    for key, is_supported in supported.items():
        if not is_supported:
            raise _unsupported(keys, key)
    rotations, signs = {}, _signs(keys)
    for name in {name for key in _NAME_LISTS for name in keys.strings(key)} - skipped:
        n_cols = weights[name].shape[-1] if name in weights else 1
        if n_cols % max(size, _REQUANTIZED_BLOCK) or (signs is not None and n_cols not in signs):
            raise _unsupported(keys, "weight_names")
        rotations[name] = Transform(weights[name].type, np.ones(1, np.float32), size, signs[n_cols] if signs else None)
    return rotations


def read(
    metadata: Metadata, tensor_map: TensorMap, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Transform], set[str]]:
    """Return the transform of each matrix that has one, and the names of the tensors that hold the scales."""
    mapped = {ref.name for ref in tensor_refs(tensor_map)}
    names = (ref.name for group in matrices(tensor_map) for ref in group.refs)
    weights = {name: tensors[name] for name in names if name in tensors}
    transforms, scale_names = _rotations(metadata, weights, tensor_map.skipped), set()
    for name, matrix in weights.items():
        stem = name.removesuffix(".weight")
        scale_names.add(f"{stem}.input_scale")  # Ignored: it is for 4-bit activations, which we do not use.
        scale = tensors.get(f"{stem}.scale")
        if not scale or scale.name in mapped:  # Gemma 4's router has ordinary weights that end in ".scale".
            continue
        has_whole_blocks = matrix.shape[-1] % _REQUANTIZED_BLOCK == 0
        if scale.type in FLOAT_TYPES and scale.size in (1, matrix.experts) and has_whole_blocks:
            scales, rotation = scale.dequantize().reshape(-1), transforms.get(name)
            transforms[name] = replace(rotation, scales=scales) if rotation else Transform(matrix.type, scales)
            scale_names.add(scale.name)
    return transforms, scale_names & tensors.keys()
