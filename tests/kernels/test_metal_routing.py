"""The Metal kernels that choose and weight experts, and the one that runs several projections of one input."""

import mlx.core as mx
import numpy as np
import pytest
from scipy.special import expit, softmax

from metal_decode.engine.autotune import search
from metal_decode.formats.layers import Norm, OutProj, Router
from metal_decode.formats.synthetic import random_tensor
from metal_decode.kernels.metal import MetalKernels, routing
from metal_decode.kernels.metal.launch import Launcher
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.kernels.ops import Route
from tests import families
from tests.msl.graph import Graph
from tests.sets import load_model
from tests.support import relative_error

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("gpu")]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


X, NORM_WEIGHTS = normal(9, 512), normal(512)
NORM = Norm(mx.array(NORM_WEIGHTS), 1e-5)
NORMED = X / np.sqrt(np.square(X, dtype=np.float64).mean(axis=1, keepdims=True) + 1e-5) * NORM_WEIGHTS


@pytest.mark.parametrize(("kind", "n_experts", "top_k"), [("F32", 128, 8), ("F16", 37, 10), ("Q8_0", 3, 3)])
def test_routing_takes_two_dispatches_and_gives_the_same_bits_at_each_width(kind, n_experts, top_k):
    kernels, tensor = MetalKernels(), random_tensor("w", kind, (n_experts, 512))
    bias, scales = normal(n_experts), normal(1, n_experts)[0]
    router = Router(NORM, kernels.load(tensor), top_k, mx.array(bias), 0.5, mx.array(scales))
    logits = (NORMED @ tensor.dequantize().T * 0.5 + bias)[:8]
    experts = np.argsort(-logits)[:, :top_k]
    whole = kernels.route(mx.array(X[:8]), router)
    assert np.array_equal(whole.experts, experts)
    assert relative_error(whole.weights, softmax(np.take_along_axis(logits, experts, 1), 1) * scales[experts]) < 1e-5
    for count in (1, 2, 5):
        assert np.array_equal(kernels.route(mx.array(X[3 : 3 + count]), router).weights, whole.weights[3 : 3 + count])
        graph = Graph(lambda x: list(kernels.route(x, router)), mx.array(X[:count]))
        assert graph.dispatches() == {"project": 1, "top_k": 1}


def test_a_tie_goes_to_the_lower_expert_and_nan_logits_still_choose_experts_that_exist():
    logits = np.zeros((3, 70), np.float32)
    logits[1, [69, 33, 1]], logits[2] = 1e30, np.nan
    route = routing.top_k(Launcher(Tuning()), mx.array(logits), Router(NORM, None, 4))
    assert route.experts[:2].tolist() == [[0, 1, 2, 3], [1, 33, 69, 0]]
    assert np.array(route.weights[:2]) == pytest.approx(np.array([[1 / 4] * 4, [1 / 3] * 3 + [0]]))
    assert route.experts.max() < 70
    assert mx.isnan(route.weights[2]).all()


@pytest.mark.parametrize("kind", ["F32", "BF16"])
def test_the_shared_experts_gate_is_one_dispatch(kind):
    kernels, tensor, hidden = MetalKernels(), random_tensor("w", kind, (1, 512)), normal(9, 40)
    gate = kernels.load(tensor)
    graph = Graph(lambda x, h: kernels.shared_expert_gate(x, gate, NORM, h), mx.array(X), mx.array(hidden))
    assert graph.dispatches() == {"shared_expert_gate": 1}
    got = kernels.shared_expert_gate(mx.array(X), gate, NORM, mx.array(hidden))
    assert relative_error(got, hidden * expit(NORMED @ tensor.dequantize().T)) < 1e-5


@pytest.mark.parametrize("kinds", ["Q6_K Q4_K F32 F16", "Q4_K Q8_0 Q8_0", "IQ2_XXS IQ2_XXS"])
def test_projections_of_one_input_are_one_dispatch_with_the_bits_of_separate_ones(kinds):
    heights = zip(kinds.split(), (9, 5, 3, 6), strict=False)
    tensors = [random_tensor(str(n_rows), kind, (n_rows, 512)) for kind, n_rows in heights]

    def projection(*disabled):
        kernels = MetalKernels(Tuning(frozenset(disabled)))
        matrix = kernels.load(*tensors)
        return lambda x: kernels.norm_linear(x, matrix, NORM)

    wide = np.array(projection()(mx.array(X[:7])))
    assert relative_error(wide, NORMED[:7] @ np.concatenate([t.dequantize() for t in tensors]).T) < 1e-5
    assert np.array_equal(projection()(mx.array(X[6:7])), wide[6:])
    assert np.array_equal(projection("project_concat")(mx.array(X[6:7])), wide[6:])
    assert Graph(projection(), mx.array(X[:1])).dispatches() == {"project_concat": 1}


@pytest.mark.parametrize(("kind", "n_cols", "top_k"), [("Q4_K", 768, 8), ("Q5_K", 512, 6), ("MXFP4", 96, 4)])
def test_experts_that_share_a_simdgroup_each_get_their_own_input_weight_and_bias(kind, n_cols, top_k):
    kernels, stack = MetalKernels(), random_tensor("w", kind, (9, 5, n_cols))
    experts = np.random.default_rng(0).permuted(np.tile(np.arange(9), (2, 1)), axis=1)[:, :top_k]
    hidden, weights, bias = normal(2, top_k, n_cols), normal(2, top_k), normal(9, 5)
    route, proj = Route(mx.array(experts, mx.uint32), mx.array(weights)), OutProj(kernels.load(stack), mx.array(bias))
    by_expert = np.einsum("tkc,tkrc->tkr", hidden, stack.dequantize().reshape(stack.shape)[experts]) + bias[experts]
    got = kernels.out_proj_add(mx.array(hidden), proj, mx.zeros((2, 5)), route)
    assert relative_error(got, np.einsum("tkr,tk->tr", by_expert, weights)) < 1e-5


@pytest.mark.slow
def test_a_whole_model_with_experts_is_batch_invariant(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "WIDTHS", (1, 2, 5, 8))
    model = load_model(families.write("qwen35moe", tmp_path / "m.gguf", "Q8_0"), "metal")
    assert search.batch_invariant_widths(model, 300) == [1, 2, 5, 8]
