"""The fused matmul on Metal, for matrices and for experts, against `gguf.quants`' weights rounded to float16."""

import re
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from scipy.special import expit

from benchmarks import dispatches
from metal_decode.engine import selftest
from metal_decode.formats.layers import Mlp, Norm, OutProj
from metal_decode.formats.models import tensor_map_of
from metal_decode.formats.synthetic import random_checkpoint, random_tensor
from metal_decode.kernels.metal import MetalKernels, launch
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.kernels.ops import Route
from metal_decode.model.weights import load_weights
from tests.msl.dispatch import counting_loads
from tests.msl.graph import Graph
from tests.support import relative_error

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("gpu")]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def halves(tensor):
    return tensor.dequantize().astype(np.float16).astype(np.float64).reshape(tensor.shape)


@pytest.fixture
def no_dequantizing(monkeypatch):
    monkeypatch.delattr(launch.Launcher, "dequantize")


@pytest.mark.slow(except_ids="^Q4_K")
@pytest.mark.usefixtures("no_dequantizing")
@pytest.mark.parametrize("kind", launch.TYPES)
def test_each_type_is_multiplied_from_its_blocks(kind):
    tensor, x = random_tensor("w", kind, (69, 512)), normal(11, 512)
    assert relative_error(MetalKernels().load(tensor)(mx.array(x)), x @ halves(tensor).T) < 1e-5


@pytest.mark.usefixtures("no_dequantizing")
def test_a_tokens_product_has_the_same_bits_in_any_pass_and_either_form():
    tensor, x = random_tensor("w", "Q4_0", (70, 96)), normal(137, 96) * 1e6  # Too large for a half.
    whole = np.array(MetalKernels().linear(mx.array(x), MetalKernels().load(tensor)))
    assert relative_error(whole, x @ halves(tensor).T) < 1e-5
    matrix = MetalKernels(Tuning(frozenset({"subnormal"}))).load(tensor)
    for count in (9, 16, 17, 41, 64, 65):
        assert np.array_equal(matrix(mx.array(x[5 : 5 + count])), whole[5 : 5 + count]), count


@pytest.mark.usefixtures("no_dequantizing")
def test_gate_and_up_are_one_matmul_with_their_activation():
    kernels, x = MetalKernels(), normal(19, 256)
    gate, up = (random_tensor(name, "Q6_K", (45, 256)) for name in ("gate", "up"))
    mlp = Mlp(Norm(mx.ones(256), 0.0), kernels.load(gate, up), None)
    normed = x / np.sqrt(np.square(x, dtype=np.float64).mean(axis=1, keepdims=True))
    gated = normed @ halves(gate).T
    assert relative_error(kernels.glu(mx.array(x), mlp), gated * expit(gated) * (normed @ halves(up).T)) < 1e-5
    assert [name for name, *_ in Graph(lambda x: kernels.glu(x, mlp), mx.array(x)).kernels()] == ["matmul"]


ROUTES = {
    "even": np.random.default_rng(0).permuted(np.tile(np.arange(5), (40, 1)), axis=1)[:, :2],
    "one expert gets three tiles and two get nothing": np.array([[3, 1 + 3 * (i % 2)] for i in range(130)]),
    "whole tiles": np.array([[4, 0]] * 64),
    "an id outside the stack is the last expert": np.array([[99, 0]] * 9),
}


@pytest.mark.usefixtures("no_dequantizing")
@pytest.mark.parametrize("name", ROUTES)
def test_tokens_are_grouped_by_expert(name):
    kernels, chosen = MetalKernels(), ROUTES[name].clip(0, 4)
    gate, up = (random_tensor(each, "Q8_0", (5, 37, 64)) for each in ("gate", "up"))
    x, bias, weights = normal(len(chosen), 64), normal(5, 74), normal(*chosen.shape)
    route = Route(mx.array(ROUTES[name], mx.uint32), mx.array(weights))

    mlp = Mlp(Norm(mx.ones(64), 0.0), kernels.load(gate, up), None, bias=mx.array(bias), router=True)
    normed = x / np.sqrt(np.square(x, dtype=np.float64).mean(axis=1, keepdims=True))
    both = np.einsum("tc,tkrc->tkr", normed, np.concatenate([halves(gate), halves(up)], axis=1)[chosen]) + bias[chosen]
    expected = both[..., :37] * expit(both[..., :37]) * both[..., 37:]
    assert relative_error(kernels.glu(mx.array(x), mlp, route), expected) < 1e-5

    hidden, residual = normal(*chosen.shape, 64), normal(len(chosen), 37)
    got = kernels.out_proj_add(mx.array(hidden), OutProj(kernels.load(up)), mx.array(residual), route)
    assert relative_error(got, residual + np.einsum("tkc,tkrc,tk->tr", hidden, halves(up)[chosen], weights)) < 1e-5


@pytest.mark.parametrize(("count", "off"), [(64, "short matmul"), (65, "long matmul")])
@pytest.mark.parametrize("kind", ["Q4_K", "Q8_0"])
def test_without_the_matmul_the_matrix_is_dequantized_for_mlx(kind, count, off):
    tensor, x = random_tensor("w", kind, (37, 256)), normal(count, 256)
    matrix = MetalKernels(Tuning(frozenset({off}))).load(tensor)
    assert [name for name, *_ in Graph(matrix, mx.array(x)).kernels()] == ["dequantize"]
    assert relative_error(matrix(mx.array(x)), x @ tensor.dequantize().T) < 2e-3


@pytest.mark.usefixtures("emulated_gpu")
def test_the_loads_and_threadgroup_memory_are_what_the_kernels_comment_says():
    def loads(n_tokens, n_rows):
        with counting_loads() as loaded:
            MetalKernels().load(random_tensor("w", "Q8_0", (n_rows, 32)))(mx.array(normal(n_tokens, 32)))
        return loaded["weights"], loaded["x"]

    (weights, x), (more_weights, more_x) = loads(64, 64), loads(128, 128)
    assert 64 * 34 <= weights <= 64 * 40  # Each chunk loads its block's scale.
    assert (more_weights, x, more_x) == (4 * weights, 64 * 32 * 4, 4 * x)
    assert loads(16, 64) == (weights, x // 4)
    ((_, source, *_),) = Graph(MetalKernels().load(random_tensor("w", "Q8_0", (8, 32))), mx.zeros((9, 32))).kernels()
    assert sum(16 * int(a) * int(b) for a, b in re.findall(r"threadgroup \w+4 \w+\[(\d+) \* (\d+)", source)) == 12 << 10


@pytest.mark.slow
@pytest.mark.usefixtures("emulated_gpu")
@pytest.mark.parametrize(("name", "limit"), [("Qwen3-30B-A3B", 490), ("Qwen3.5-35B-A3B", 510)])
def test_a_step_with_experts_takes_few_dispatches_and_a_prefill_dequantizes_nothing(name, limit):
    """The prefill is traced, so it cannot wait for the GPU either."""
    counts = dispatches.count(dispatches.MODELS[name])
    assert counts["metal"] <= limit
    assert counts["prefill_dequantized_bytes"] == 0


@pytest.mark.usefixtures("emulated_gpu")
def test_the_count_of_dequantized_bytes_sees_the_fallback():
    counts = dispatches.count(dispatches.Shape(selftest.SMALL, {}), Tuning(frozenset({"long matmul"})))
    assert counts["prefill_dequantized_bytes"] == 2 * 2 * 256 * (5 * 256 + 2 * 128)


@pytest.mark.parametrize("off", [(), ("long matmul",)])
def test_the_self_test_reaches_every_kernel_of_a_long_prompt(off, monkeypatch):
    """With 64 experts, a short prompt takes the matvec kernels."""
    kernels, ran = MetalKernels(Tuning(frozenset(off))), set()
    keys = {"expert_count": 64, "expert_used_count": 2}
    config = replace(selftest.SMALL, layers=1)
    checkpoint = random_checkpoint(config, lambda name: "Q8_0", tensor_map=tensor_map_of(config, keys=keys))

    def record(name, inputs, template, grid, threadgroup, shapes, dtype=mx.float32):
        ran.add((name, template.get("OUT")))
        dtypes = dtype if isinstance(dtype, list) else [dtype] * len(shapes)
        return [mx.zeros(shape, own) for shape, own in zip(shapes, dtypes, strict=True)]

    monkeypatch.setattr(kernels._launch.library, "run", record)
    selftest.check_operations(checkpoint, kernels, load_weights(checkpoint, kernels))
    assert ("group_by_expert", None) in ran
    assert (("dequantize", mx.float16) in ran) == bool(off)
