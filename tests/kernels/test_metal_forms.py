"""The two forms of the Metal matvec: they give the same bits, and the normal form needs no subnormal halves."""

import mlx.core as mx
import numpy as np
import pytest

from metal_decode.formats.synthetic import random_tensor
from metal_decode.kernels import codebooks
from metal_decode.kernels.metal import MetalKernels, launch
from metal_decode.kernels.metal.tuning import Tuning
from tests.msl import dispatch
from tests.support import relative_error

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("gpu")]
each_type = pytest.mark.parametrize("kind", launch.TYPES)
X = np.random.default_rng(0).standard_normal((1, 1280), np.float32)
SCALE_OFFSETS = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "MXFP4": [], "IQ1_M": [54]}
SCALE_OFFSETS |= {kind: [0, 2] for kind in ("Q4_K", "Q5_K", "Q4_1", "Q5_1")}


def with_subnormal_scales(kind):
    """Trained K-quants often have such scales. The offsets are those of the halves in ggml's block structs."""
    tensor = random_tensor("w", kind, (5, 1280))
    blocks = tensor.data.reshape(5 * (5 if "_K" in kind or kind == "IQ4_XS" or kind in codebooks.TYPES else 40), -1)
    for offset in SCALE_OFFSETS.get(kind, [0]):
        blocks[:, offset + 1] &= 0x8F if kind == "IQ1_M" else 0x83  # Clear the exponent.
    if kind == "IQ1_M":  # Its half is spread over the top nibbles of four words.
        blocks[:, 53] &= 0x3F
    return tensor


def product(tensor, *disabled):
    return np.array(MetalKernels(Tuning(frozenset(disabled))).load(tensor)(mx.array(X)))


@each_type
def test_both_forms_give_the_same_bits(kind):
    for tensor in (random_tensor("w", kind, (5, 1280)), with_subnormal_scales(kind)):
        assert np.array_equal(product(tensor), product(tensor, "subnormal"))
        assert relative_error(product(tensor), X.astype(np.float64) @ tensor.dequantize().T) < 1e-5


@each_type
def test_on_a_gpu_that_flushes_subnormal_halves_only_the_subnormal_form_is_wrong(kind, emulated_gpu, monkeypatch):
    monkeypatch.setattr(dispatch, "FLUSHES_SUBNORMAL_HALVES", True)
    tensor = with_subnormal_scales(kind)
    expected = X.astype(np.float64) @ tensor.dequantize().T
    assert relative_error(product(tensor, "subnormal"), expected) < 1e-5
    assert relative_error(product(tensor), expected) > 1e-2
    rows = MetalKernels().load(tensor).embed(mx.arange(5, dtype=mx.uint32))
    assert relative_error(rows, tensor.dequantize()) < 1e-6


@pytest.mark.parametrize("kind", ["IQ4_NL", "IQ4_XS", "MXFP4"])
def test_a_type_with_a_table_gives_every_entry_exactly(kind):
    tensor = random_tensor("w", kind, (5, 1280))
    assert np.array_equal(MetalKernels().load(tensor).embed(mx.arange(5, dtype=mx.uint32)), tensor.dequantize())
