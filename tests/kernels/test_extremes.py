"""Inputs far from middling size, against float64. The weights are chosen so that little is lost to rounding."""

import mlx.core as mx
import numpy as np
import pytest
from scipy.special import expit, softmax

from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.layers import Attention, AttentionSpec, Mlp, Norm, OutProj, Rope
from tests.sets import FACTORIES, batch_at

WIDTH = 256
each_path = pytest.mark.parametrize("count", [1, 3, 9, 65])


def diagonal(gain=1.0, rows=WIDTH):
    """Exact in Q8_0, where `gain` is a power of two."""
    return Tensor.of("w", np.eye(rows, WIDTH) * 127 / 128 * gain, "Q8_0")


def signs(count):
    """Exact in 8 bits, at any size."""
    return np.random.default_rng(count).choice(np.float32([-1, 1]), (count, WIDTH))


@each_path
@pytest.mark.parametrize("size", [0.0, 1e-4, 3e-3, 1e6])
def test_a_norm_keeps_its_epsilon_and_takes_any_size(kernel_set, count, size):
    kernels, x = FACTORIES[kernel_set](), signs(count) * size
    got = kernels.norm_linear(mx.array(x), kernels.load(diagonal()), Norm(mx.ones(WIDTH), 1e-5))
    assert np.array(got) == pytest.approx(x / np.sqrt(size**2 + 1e-5) * 127 / 128, rel=3e-3)


@each_path
@pytest.mark.parametrize("gain", [2.0**-6, 8, 16, 128])
def test_swiglu_is_right_far_along_both_tails(kernel_set, count, gain):
    kernels, x = FACTORIES[kernel_set](), signs(count)
    got = kernels.glu(mx.array(x), Mlp(Norm(mx.ones(WIDTH), 0.0), kernels.load(diagonal(gain), diagonal()), None))
    up = x.astype(np.float64) * 127 / 128
    assert np.array(got) == pytest.approx(up * gain * expit(up * gain) * up, rel=2e-2, abs=1e-30)


@each_path
@pytest.mark.parametrize("size", [2.0**-6, 1e5])
def test_a_product_takes_small_and_large_inputs(kernel_set, count, size):
    kernels, x = FACTORIES[kernel_set](), signs(count) * size
    got = kernels.out_proj_add(mx.array(x), OutProj(kernels.load(diagonal())), mx.array(x))
    assert np.array(got) == pytest.approx(x * 255 / 128, rel=2e-3)


@pytest.mark.parametrize("passes", [(300, 1), (290, 9, 2)])
@pytest.mark.parametrize(("scale", "head_norms"), [(0.02, False), (0.5, False), (8.0, False), (0.1, True)])
def test_attention_is_right_when_flat_when_sharp_and_when_long(kernel_set, passes, scale, head_norms):
    """Q, K and V are the input itself, with one head of 64, so each token's own key wins where scores are sharp."""
    kernels, x = FACTORIES[kernel_set](), signs(sum(passes))
    frequencies = np.float32(0.9 ** np.arange(32))
    spec = AttentionSpec(1, 1, 64, scale, Rope(tuple(frequencies.tolist()), neox=False))
    norms = (Norm(mx.ones(64), 3.0), Norm(mx.ones(64), 0.25)) if head_norms else None
    attn = Attention(
        spec,
        Norm(mx.ones(WIDTH), 0.0),
        kernels.load(*[diagonal(rows=64)] * 3),
        None,
        *(norms or ()),
        o_proj=OutProj(kernels.load(diagonal())),
    )
    state, ends = kernels.cache(spec), np.cumsum(passes).tolist()
    state.reserve(512)
    parts = [(mx.array(x[end - n : end]), batch_at(end - n, n)) for n, end in zip(passes, ends, strict=True)]
    got = np.concatenate([np.array(kernels.attention(part, attn, [state], at)) for part, at in parts])

    values = x[:, :64].astype(np.float64) * 127 / 128
    turned = values.view(np.complex128) * np.exp(1j * np.arange(len(x))[:, None] * frequencies)
    gain = (((127 / 128) ** 2 + 3.0) * ((127 / 128) ** 2 + 0.25)) ** -0.5 if head_norms else 1
    scores = np.where(np.tri(len(x)), (turned @ turned.conj().T).real * scale * gain, -np.inf)
    assert np.abs(got - softmax(scores, axis=1) @ values).max() < 3e-3
