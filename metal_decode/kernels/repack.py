"""Repacks GGUF's quantized blocks for `mx.quantized_matmul`: weight = scale * integer + bias, in groups of 32.

Types whose scales cover 32 values keep their integers. The others are requantized to 8 bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import gguf
import mlx.core as mx
import numpy as np

from metal_decode.formats.checkpoint import FLOAT_TYPES, Tensor
from metal_decode.kernels.matrix import Matrix, concat
from metal_decode.kernels.state import SMALL_BATCH

GROUP = 32
_FLOAT16_MAX = float(np.finfo(np.float16).max)

_Unpacked = tuple[np.ndarray, np.ndarray, np.ndarray]  # (integers, one in each byte; scales; biases)


def _by_expert(multiply: Callable[..., mx.array], x: mx.array, experts: mx.array) -> mx.array:
    """Multiply each token by its experts. A large batch is sorted by expert first, so that each is read once."""
    if experts.shape[0] <= SMALL_BATCH:
        return multiply(x[:, :, None], rhs_indices=experts).squeeze(2)
    flat = experts.reshape(-1)
    order = mx.argsort(flat)
    inputs = x.reshape(-1, 1, x.shape[2])[order // (experts.shape[1] // x.shape[1])]
    products = multiply(inputs, rhs_indices=flat[order], sorted_indices=True)
    return products[mx.argsort(order)].reshape(*experts.shape, -1)


@dataclass(frozen=True)
class Dense:
    weight: mx.array

    def __call__(self, x: mx.array) -> mx.array:
        return x.astype(self.weight.dtype) @ self.weight.T

    def embed(self, ids: mx.array) -> mx.array:
        return self.weight[ids].astype(mx.float32)

    def gather_matmul(self, x: mx.array, experts: mx.array) -> mx.array:
        weight = self.weight.swapaxes(1, 2)
        return _by_expert(lambda rows, **kwargs: mx.gather_mm(rows, weight, **kwargs), x.astype(weight.dtype), experts)


@dataclass(frozen=True)
class Affine:
    weight: mx.array
    scales: mx.array
    biases: mx.array
    bits: int

    def __call__(self, x: mx.array) -> mx.array:
        x = x.astype(self.scales.dtype)
        return mx.quantized_matmul(x, self.weight, self.scales, self.biases, group_size=GROUP, bits=self.bits)

    def embed(self, ids: mx.array) -> mx.array:
        scales, biases = self.scales[ids].astype(mx.float32), self.biases[ids].astype(mx.float32)
        return mx.dequantize(self.weight[ids], scales, biases, group_size=GROUP, bits=self.bits)

    def gather_matmul(self, x: mx.array, experts: mx.array) -> mx.array:
        multiply = partial(mx.gather_qmm, group_size=GROUP, bits=self.bits)
        x, arrays = x.astype(self.scales.dtype), (self.weight, self.scales, self.biases)
        return _by_expert(lambda rows, **kwargs: multiply(rows, *arrays, **kwargs), x, experts)


def _read_half(blocks: np.ndarray, offset: int) -> np.ndarray:
    return blocks[:, offset : offset + 2].view(np.float16).astype(np.float32)


def _q8_0(blocks: np.ndarray) -> _Unpacked:
    scales = _read_half(blocks, 0)
    return blocks[:, 2:] ^ 0x80, scales, -128 * scales


def _nibbles(blocks: np.ndarray, bits: int, has_minimum: bool) -> _Unpacked:
    """Q4_0, Q4_1, Q5_0 and Q5_1."""
    scales = _read_half(blocks, 0)
    integers = np.concatenate([blocks[:, -16:] & 15, blocks[:, -16:] >> 4], axis=1)
    if bits == 5:
        integers |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
    return integers, scales, _read_half(blocks, 2) if has_minimum else -(1 << bits - 1) * scales


def _k_nibbles(blocks: np.ndarray, bits: int) -> _Unpacked:
    """Q4_K and Q5_K."""
    scales, minimums = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    packed = np.ascontiguousarray(blocks[:, -128:]).reshape(-1, 4, GROUP)
    integers = np.stack([packed & 15, packed >> 4], axis=2).reshape(-1, 8, GROUP)
    if bits == 5:
        integers |= (blocks[:, None, 16:48] >> np.arange(8, dtype=np.uint8)[:, None] & 1) << 4
    return integers, _read_half(blocks, 0) * scales, -_read_half(blocks, 2) * minimums


def _mxfp4(blocks: np.ndarray) -> _Unpacked:
    """MXFP4's values are multiples of 0.5 from -6 to 6, so doubled and offset by 12 they are 5-bit integers."""
    scales, table = gguf.quants.MXFP4.e8m0_to_fp32_half(blocks[:, :1]), np.array(gguf.quants.MXFP4.kvalues) + 12
    nibbles = np.concatenate([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], axis=1)
    return table.astype(np.uint8)[nibbles], scales, -12 * scales


_LOSSLESS: dict[str, tuple[int, Callable[[np.ndarray], _Unpacked]]] = {
    "Q8_0": (8, _q8_0),
    "Q4_0": (4, partial(_nibbles, bits=4, has_minimum=False)),
    "Q4_1": (4, partial(_nibbles, bits=4, has_minimum=True)),
    "Q5_0": (5, partial(_nibbles, bits=5, has_minimum=False)),
    "Q5_1": (5, partial(_nibbles, bits=5, has_minimum=True)),
    "Q4_K": (4, partial(_k_nibbles, bits=4)),
    "Q5_K": (5, partial(_k_nibbles, bits=5)),
    "MXFP4": (5, _mxfp4),
}


def is_requantized(tensor: Tensor) -> bool:
    return tensor.type not in _LOSSLESS and tensor.type not in FLOAT_TYPES


def bits_of(tensor: Tensor) -> int:
    """Bits in each repacked integer, or 0 for a matrix that stays dense."""
    return 0 if tensor.type in FLOAT_TYPES else _LOSSLESS[tensor.type][0] if tensor.type in _LOSSLESS else 8


def dtype_of(tensor: Tensor, preferred: mx.Dtype) -> mx.Dtype:
    return mx.float32 if tensor.type == "F32" else preferred


def repacked_bytes(tensor: Tensor, preferred: mx.Dtype) -> int:
    item_bytes, bits = dtype_of(tensor, preferred).size, bits_of(tensor)
    return tensor.size * bits // 8 + 2 * item_bytes * tensor.size // GROUP if bits else tensor.size * item_bytes


def _unpack(band: Tensor) -> _Unpacked:
    if band.type in _LOSSLESS:
        block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[band.type]][1]
        return _LOSSLESS[band.type][1](band.data.reshape(-1, block_bytes))
    groups = band.dequantize().reshape(-1, GROUP)
    low = groups.min(axis=1, keepdims=True)
    scales = (groups.max(axis=1, keepdims=True) - low) / 255
    return np.rint((groups - low) / np.maximum(scales, 1e-30)).astype(np.uint8), scales, low


def _pack(integers: np.ndarray, bits: int) -> np.ndarray:
    """Pack integers into consecutive fields of `bits` bits, lowest bit first."""
    integers = np.ascontiguousarray(integers).reshape(-1)
    if bits == 8:
        return integers
    if bits == 4:
        pairs = integers.view(np.uint16)
        return (pairs | pairs >> 4).astype(np.uint8)
    eights = integers.view(np.uint64)
    stream = np.zeros_like(eights)
    for i in range(8):
        stream |= (eights >> 8 * i & 0xFF) << bits * i
    return stream.view(np.uint8).reshape(-1, 8)[:, :bits].reshape(-1)


def _cast_if_fits(parts: Sequence[np.ndarray], dtype: mx.Dtype) -> list[mx.array]:
    """Convert to MLX arrays of `dtype`, or of float32 if a value would overflow `dtype`."""
    fits = dtype == mx.float32 or all(max(part.max(), -part.min()) <= _FLOAT16_MAX for part in parts)
    return [mx.array(part.astype("f2" if fits and dtype == mx.float16 else "f4")) for part in parts]


def repack(tensors: Sequence[Tensor], preferred: mx.Dtype) -> Affine | Dense:
    """Stack tensors that have the same `bits_of` and `dtype_of` into one matrix."""
    bits, dtype = bits_of(tensors[0]), dtype_of(tensors[0], preferred)
    band_arrays: list[list[mx.array]] = []
    # The integers are written in place, so that a large matrix is never in memory twice.
    weight = mx.zeros((sum(tensor.row_count for tensor in tensors), tensors[0].shape[-1] * bits // 32), mx.uint32)
    mx.eval(weight)
    packed, first_row = np.asarray(weight), 0
    for band in (band for tensor in tensors for band in tensor.row_chunks()):
        n_rows = band.shape[0]
        if bits:
            with np.errstate(all="ignore"):  # A damaged scale shows up later, as non-finite logits.
                integers, scales, biases = _unpack(band)
            packed[first_row : first_row + n_rows] = _pack(integers, bits).view(np.uint32).reshape(n_rows, -1)
            band_arrays.append(_cast_if_fits([scales.reshape(n_rows, -1), biases.reshape(n_rows, -1)], dtype))
        else:
            band_arrays.append(_cast_if_fits([band.dequantize()], dtype))
        first_row += n_rows
    # One band that needs float32 promotes the whole matrix.
    floats = [mx.concatenate(list(column)) for column in zip(*band_arrays, strict=True)]
    arrays = [a.reshape(*tensors[0].shape[:-2], -1, a.shape[1]) for a in ([weight, *floats] if bits else floats)]
    mx.eval(arrays)
    return Affine(arrays[0], arrays[1], arrays[2], bits) if bits else Dense(arrays[0])


def load(tensors: Sequence[Tensor], preferred: mx.Dtype) -> Matrix:
    """Stack consecutive tensors of one layout, so that they take one dispatch. MoE expert tensors stay separate."""
    if tensors[0].shape[2:]:
        return concat([repack([tensor], preferred) for tensor in tensors])
    runs = groupby(tensors, lambda tensor: (bits_of(tensor), str(dtype_of(tensor, preferred))))
    return concat([repack(list(run), preferred) for _, run in runs])
