"""What a GGUF keeps of a matrix outside its blocks: NVFP4's scales, and PrismML's Hadamard rotation."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from metal_decode.errors import UnsupportedError
from metal_decode.formats import tensor_map as tensor_maps
from metal_decode.formats.checkpoint import FLOAT_TYPES, Tensor, Transform
from metal_decode.formats.metadata import Metadata

_HADAMARD = "prism.hadamard"
_HADAMARD_FORM = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
_HADAMARD_KEYS = {*_HADAMARD_FORM, "version", "block_size", "sign_mode", "sign_widths", "sign_values"}
_NAME_LISTS = "weight_names", "inverse_weight_names"  # The second lists embedding tables, which are rotated alike.
_REQUANTIZED_BLOCK = 32


def _unsupported(metadata: Metadata, key: str) -> UnsupportedError:
    return UnsupportedError(
        f"{metadata.path} has rotated weights whose {_HADAMARD}.{key[:40]} is not supported; "
        "use a GGUF of this model without the rotation"
    )


def _signs(keys: Metadata) -> dict[int, np.ndarray] | None:
    """The signs for each width of matrix. None if the rotation has none."""
    if (mode := keys.text("sign_mode", "identity")) == "identity":
        return None
    widths = keys.ids("sign_widths", 2**31)
    values = np.array(keys.numbers("sign_values", sum(widths), 0) if "sign_values" in keys else [], np.float32)
    if mode != "explicit" or values.size != sum(widths) or (np.abs(values) != 1).any():
        raise _unsupported(keys, "sign_mode")
    return {width: values[end - width : end] for width, end in zip(widths, accumulate(widths), strict=True)}


def _rotations(metadata: Metadata, matrices: Mapping[str, Tensor], skipped: frozenset[str]) -> dict[str, Transform]:
    keys = metadata.within(_HADAMARD)
    if not (present := keys.names()):
        return {}
    for key in present - _HADAMARD_KEYS - set(_NAME_LISTS):
        if key != "gdn_v_grouped" or keys.flag(key):
            raise _unsupported(keys, key)
    size = keys.integer("block_size", low=2)
    known = {key: keys.text(key, "") == value for key, value in _HADAMARD_FORM.items()}
    for key, is_known in (
        known | {"version": keys.integer("version") == 1, "block_size": size.bit_count() == 1}
    ).items():
        if not is_known:
            raise _unsupported(keys, key)
    found, signs = {}, _signs(keys)
    for name in {name for key in _NAME_LISTS for name in keys.strings(key)} - skipped:
        width = matrices[name].shape[-1] if name in matrices else 1
        if width % max(size, _REQUANTIZED_BLOCK) or (signs is not None and width not in signs):
            raise _unsupported(keys, "weight_names")
        found[name] = Transform(matrices[name].type, np.ones(1, np.float32), size, signs[width] if signs else None)
    return found


def read(
    metadata: Metadata, tensor_map: tensor_maps.TensorMap, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Transform], set[str]]:
    """The transform of each matrix that has one, and the names of the tensors that hold the scales."""
    planned = {ref.name for ref in tensor_maps.tensor_refs(tensor_map)}
    names = (ref.name for group in tensor_maps.matrices(tensor_map) for ref in group.refs)
    matrices = {name: tensors[name] for name in names if name in tensors}
    found, consumed = _rotations(metadata, matrices, tensor_map.skipped), set()
    for name, matrix in matrices.items():
        stem = name.removesuffix(".weight")
        consumed.add(f"{stem}.input_scale")  # It is for quantizing activations to 4 bits, which we do not do.
        scale = tensors.get(f"{stem}.scale")
        if not scale or scale.name in planned:  # Gemma 4's router has tensors of such names.
            continue
        if (
            scale.type in FLOAT_TYPES
            and scale.size in (1, matrix.experts)
            and matrix.shape[-1] % _REQUANTIZED_BLOCK == 0
        ):
            scales = scale.dequantize().reshape(-1)
            found[name] = replace(found[name], scales=scales) if name in found else Transform(matrix.type, scales)
            consumed.add(scale.name)
    return found, consumed & tensors.keys()
