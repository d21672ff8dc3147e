"""Passes of several tokens on Metal: the same bits as single steps, for about one read of the weights."""

from dataclasses import replace
from itertools import cycle

import mlx.core as mx
import numpy as np
import pytest

from metal_decode.engine.autotune import search
from metal_decode.engine.selftest import SMALL
from metal_decode.formats.layers import Attention, Mlp, Norm
from metal_decode.formats.synthetic import random_checkpoint, random_tensor
from metal_decode.kernels import codebooks
from metal_decode.kernels.metal import MetalKernels, launch
from metal_decode.kernels.metal.attention import MetalKVCache
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.model import Model
from tests.models import TINY, llamas_spec
from tests.msl.dispatch import counting_loads
from tests.msl.graph import pass_graph
from tests.sets import batch_at, load_model

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("gpu")]
WIDTH = 1280  # Five K-quant blocks, so that some lanes take two.
# Types that differ only in where a codebook index lies would repeat the same test.
TYPES = [kind for kind in launch.TYPES if kind not in ("IQ1_S", "IQ2_XS", "IQ2_S", "IQ3_XXS")]
HEIGHTS = {"project": [11], "swiglu": [7, 7], "qkv": [18, 6, 6]}
X = np.random.default_rng(0).standard_normal((70, WIDTH), np.float32)


def operation(kernel, kind, *disabled):
    """A function of a first token and a count, with a row for each token."""
    kinds = cycle(kind.split("+"))
    tensors = [random_tensor(str(index), next(kinds), (rows, WIDTH)) for index, rows in enumerate(HEIGHTS[kernel])]
    kernels = MetalKernels(Tuning(frozenset(disabled)))
    kernels.attention_dtype = mx.float32  # Rounding to float16 would hide a last bit.
    matrix, norm = kernels.load(*tensors), Norm(mx.array(X[-1]), 1e-5)
    spec = llamas_spec(replace(SMALL, heads=3, kv_heads=1, head_dim=6), neox=True)

    def run(first, count):
        x = mx.array(X[first : first + count])
        if kernel == "project":
            return np.array(kernels.norm_linear(x, matrix, norm))
        if kernel == "swiglu":
            return np.array(kernels.glu(x, Mlp(norm, matrix, None)))
        parts = kernels.qkv(x, Attention(spec, norm, matrix, mx.array(X[-2, :30]), o_proj=None), batch_at(first, count))
        return np.concatenate([np.moveaxis(np.array(part), 2, 0).reshape(count, -1) for part in parts[:2]], axis=1)

    return run


@pytest.mark.slow(except_ids="Q4_K")
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("kernel", HEIGHTS)
def test_each_width_gives_the_bits_of_single_steps(kernel, kind):
    run = operation(kernel, kind)
    steps = np.concatenate([run(token, 1) for token in range(8)])
    for count in range(2, 9):
        assert np.array_equal(run(0, count), steps[:count]), count


@pytest.mark.slow
@pytest.mark.parametrize("kernel", HEIGHTS)
def test_no_choice_of_the_first_run_changes_a_matvecs_bits(kernel):
    expected = operation(kernel, "Q4_K")(0, 4)
    for disabled in ([f"wide {kernel}"], ["rms_norm"], [f"wide {kernel}", "rms_norm"], ["subnormal"]):
        assert np.array_equal(operation(kernel, "Q4_K", *disabled)(0, 4), expected), disabled


@pytest.mark.slow
def test_q_k_and_v_of_different_types_each_get_the_norm_that_their_single_steps_compute():
    run = operation("qkv", "Q4_K+Q8_0+Q6_K")
    assert np.array_equal(run(0, 8), np.concatenate([run(token, 1) for token in range(8)]))


@pytest.mark.usefixtures("emulated_gpu")
def test_a_wide_matvec_loads_no_norm_weights_in_its_loop():
    def norm_bytes(*disabled):
        with counting_loads() as loaded:
            operation("swiglu", "Q4_K", *disabled)(0, 4)
        return loaded["norm"]

    once_for_each_token = 4 * WIDTH * 4
    assert norm_bytes() < 1.5 * once_for_each_token < 4 * once_for_each_token < norm_bytes("rms_norm")


@pytest.mark.slow(except_ids="Q4_K")
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("kernel", HEIGHTS)
def test_four_tokens_load_the_weights_once_and_eight_twice(kernel, kind, emulated_gpu):
    def weight_bytes(count, *disabled):
        with counting_loads() as loaded:
            operation(kernel, kind, *disabled)(0, count)
        return sum(size for name, size in loaded.items() if "weights" in name or name in ("gate", "up"))

    one = weight_bytes(1)
    assert one >= sum(HEIGHTS[kernel]) * WIDTH // (5 if kind in codebooks.TYPES else 2)
    assert weight_bytes(4) <= one
    assert weight_bytes(8) <= 2 * one
    assert weight_bytes(4, f"wide {kernel}") == 4 * weight_bytes(4)


@pytest.mark.slow
def test_a_whole_wide_pass_is_compiled_and_gives_the_bits_of_single_steps(mixed, monkeypatch):
    model, compiled, compile_ = load_model(mixed, "metal"), [], mx.compile
    monkeypatch.setattr(mx, "compile", lambda function: compiled.append(function) or compile_(function))
    assert search.batch_invariant_widths(model, 300) == list(range(1, 9))
    assert len(compiled) == 8


def test_a_wide_pass_adds_only_its_norms_to_the_dispatches_of_a_step(mixed, emulated_gpu):
    step, wide = (pass_graph(load_model(mixed, "metal"), width).dispatches() for width in (1, 4))
    assert wide - step == {"rms_norm": 2 * 2 + 1}


@pytest.mark.slow
def test_the_check_of_batch_invariance_notices_attention_that_depends_on_the_width(monkeypatch):
    attend = MetalKVCache.attend

    def rounds_wide_passes_differently(self, q, kv, batch, sinks=None):
        return attend(self, q, kv, batch, sinks) * (1 + 2**-10 if batch.n_tokens > 2 else 1)

    monkeypatch.setattr(search, "WIDTHS", (1, 2, 3))
    monkeypatch.setattr(MetalKVCache, "attend", rounds_wide_passes_differently)
    model = Model.load(random_checkpoint(replace(TINY, layers=1), lambda name: "Q8_0"), MetalKernels())
    assert search.batch_invariant_widths(model, 300) == [1, 2]
