"""The Metal kernels for experts, delta nets and normed heads, at published sizes; and their first-run check."""

import io

import mlx.core as mx
import numpy as np
import pytest

from metal_decode import engine, hub
from metal_decode.engine.autotune import first_run, proxy_model, result_cache, search
from metal_decode.formats.layers import Attention, AttentionSpec, DeltaNet, DeltaNetSpec, Mlp, Norm, OutProj, Rope
from metal_decode.formats.synthetic import random_tensor
from metal_decode.kernels.metal import MetalKernels, launch, source
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.kernels.ops import Route
from metal_decode.kernels.reference import ReferenceKernels
from tests import families
from tests.first_runs import made_up_times, skip_type_checks
from tests.msl.dispatch import counting_loads
from tests.msl.graph import pass_graph
from tests.sets import batch_at, load_model, logits_of
from tests.support import relative_error

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("gpu")]
REAL_COMPILE = mx.compile


def normal(*shape, scale=1.0):
    return mx.array(np.random.default_rng(shape).standard_normal(shape, np.float32) * scale)


def both(compute):
    """What the Metal kernels give, and what `reference` does."""
    kernels = MetalKernels()
    kernels.attention_dtype = mx.float32
    with mx.stream(mx.cpu):
        expected = compute(ReferenceKernels())
    return compute(kernels), expected


ROUTE = Route(mx.array([[6, 0, 3], [2, 6, 5]], mx.uint32), normal(2, 3))


@pytest.mark.parametrize(
    ("kinds", "width", "activation"),
    [
        (("Q4_K",) * 2, 768, "silu"),
        (("MXFP4",) * 2, 96, "swiglu_oai"),
        (("IQ4_NL",) * 2, 704, "gelu"),
        (("Q3_K", "Q2_K"), 256, "silu"),
    ],
)
def test_the_chosen_experts_gate_and_up_take_their_own_biases(kinds, width, activation):
    stacks = [random_tensor(str(index), kind, (7, 11, width)) for index, kind in enumerate(kinds)]
    norm, x, bias = Norm(normal(width), 1e-5), normal(2, width), normal(7, 22, scale=6)
    assert (
        relative_error(*both(lambda ops: ops.glu(x, Mlp(norm, ops.load(*stacks), None, activation, bias, True), ROUTE)))
        < 1e-4
    )


@pytest.mark.parametrize(
    ("kind", "width", "normed"), [("Q6_K", 512, False), ("MXFP4", 2880, False), ("Q5_1", 704, True)]
)
def test_the_chosen_experts_are_weighed_and_added(kind, width, normed):
    stack, x, norm = (
        random_tensor("w", kind, (7, 11, width)),
        normal(2, 3, width),
        Norm(normal(11), 1e-5) if normed else None,
    )
    assert (
        relative_error(
            *both(lambda ops: ops.out_proj_add(x, OutProj(ops.load(stack), normal(7, 11), norm), normal(2, 11), ROUTE))
        )
        < 1e-4
    )


@pytest.mark.slow
@pytest.mark.usefixtures("emulated_gpu")
def test_only_the_chosen_experts_are_read_and_none_outside_the_stack():
    def weight_bytes(experts, chosen):
        kernels, stack = MetalKernels(), random_tensor("w", "Q4_K", (experts, 8, 256))
        route = Route(mx.array([chosen], mx.uint32), mx.ones((1, len(chosen))))
        with counting_loads() as loaded:
            kernels.out_proj_add(normal(1, len(chosen), 256), OutProj(kernels.load(stack)), normal(1, 8), route)
            kernels.glu(
                normal(1, 256), Mlp(Norm(normal(256), 0.0), kernels.load(stack, stack), None, router=True), route
            )
        return loaded["weights"] + loaded["gate"] + loaded["up"]

    assert weight_bytes(40, [39, 7]) == weight_bytes(2, [1, 99]) == 2 * weight_bytes(2, [0]) > 0


@pytest.mark.parametrize(("size", "counts"), [(128, (1, 2)), (40, (2, 9, 1))])
def test_the_delta_net_follows_reference_through_several_passes(size, counts):
    spec = DeltaNetSpec(key_heads=2, value_heads=4, head_dim=size, conv_kernel=4)
    rates, dt_bias = -mx.array([0.01, 0.3, 2.0, 50.0]), mx.array([0.0, 100.0, -100.0, -4.0])
    net = DeltaNet(
        spec, None, None, normal(spec.channels, 4, scale=0.1), rates, dt_bias, Norm(normal(size), 1e-3), None
    )

    def run(ops):
        state = ops.state(net)
        return mx.concatenate([state.run(normal(count, sum(spec.proj_dims))) for count in counts])

    assert relative_error(*both(run)) < 1e-4


@pytest.mark.parametrize(
    ("size", "pairs", "changes"),
    [
        (256, 32, {"gated": True}),
        (512, 256, {"projections": "qk", "value_epsilon": 1e-2}),
        (40, 20, {"projections": "q"}),
    ],
)
def test_qk_norm_and_rope_match_reference(size, pairs, changes):
    spec = AttentionSpec(
        4, 2, size, 1.0, Rope(tuple(np.geomspace(1, 1e-4, pairs).tolist()), True, attn_factor=1.3), **changes
    )
    tensors = [random_tensor(str(index), "Q8_0", (height, 32)) for index, height in enumerate(spec.proj_dims)]
    q_norm, k_norm = Norm(normal(size), 1e-2), Norm(normal(size) + 1, 1e-2) if "k" in spec.projections else None

    def run(ops):
        attn = Attention(spec, Norm(normal(32) / 8, 1e-5), ops.load(*tensors), None, q_norm, k_norm, o_proj=None)
        return mx.concatenate(
            [part.reshape(-1) for part in ops.qkv(normal(3, 32), attn, batch_at(77, 3)) if part is not None]
        )

    assert relative_error(*both(run)) < 1e-4


@pytest.mark.usefixtures("emulated_gpu")
@pytest.mark.parametrize(
    ("name", "kernels"),
    [("qwen35moe", {"gated_delta": 2, "expert_glu": 3, "qk_norm_rope": 1}), ("gemma4", {"qk_norm_rope": 4})],
)
def test_a_whole_step_is_one_graph_with_our_kernels_in_it(name, kernels, tmp_path):
    """A graph cannot be traced if routing asks the host for a value."""
    dispatches = pass_graph(load_model(families.write(name, tmp_path / "m.gguf", "Q8_0"), "metal")).dispatches()
    assert {kernel: dispatches[kernel] for kernel in kernels} == kernels


@pytest.mark.slow
def test_the_mlx_step_survives_the_real_compiler(tmp_path, monkeypatch):
    path, tokens = families.write("qwen35moe", tmp_path / "m.gguf"), list(range(260, 270))
    compiled = load_model(path, "mlx")
    monkeypatch.setattr(mx, "compile", REAL_COMPILE)
    assert relative_error(logits_of(compiled, tokens, steps=3), logits_of(load_model(path, "reference"), tokens)) < 2e-2


def quick_first_run(monkeypatch):
    made_up_times(monkeypatch)
    skip_type_checks(monkeypatch)
    monkeypatch.setattr(first_run, "OPTIONAL", first_run.LAYER_KERNELS)
    monkeypatch.setattr(first_run, "_PASSES", (1,))


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache", "emulated_gpu")
@pytest.mark.parametrize(
    ("kernel", "lost"),
    [
        (None, None),
        *{"expert_sum": "experts", "group_by_expert": "expert matmul", "top_k": "routing"}.items(),
        *((name, name) for name in ("shared_expert_gate", "gated_delta", "qk_norm_rope", "project_concat")),
    ],
)
def test_each_kernel_for_a_kind_of_layer_has_a_fallback_of_its_own(kernel, lost, tmp_path, monkeypatch):
    run = source.Library.run

    def faulty(self, name, *given):
        outputs = run(self, name, *given)
        return [*outputs[:-1], outputs[-1] * 0] if name == kernel else outputs

    monkeypatch.setattr(source.Library, "run", faulty)
    quick_first_run(monkeypatch)
    path = families.write("qwen35moe fused", tmp_path / "m.gguf", "Q8_0", {"expert_used_count": families.EXPERTS})
    loaded = engine.load(hub.open_checkpoint(path), "metal")
    assert (loaded.kernels.name, loaded.kernels.tuning.disabled) == ("metal", {lost} - {None})
    assert [f"without the {lost} kernel" in notice.message for notice in loaded.notices] == ([True] if lost else [])
    tokens = list(range(260, 265))
    assert relative_error(logits_of(loaded.model, tokens, 2), logits_of(load_model(path, "reference"), tokens)) < 2e-2


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache", "emulated_gpu")
def test_a_layer_kernel_that_is_wrong_only_in_a_long_pass_is_the_kernel_that_is_disabled(tmp_path, monkeypatch):
    run = source.Library.run

    def faulty(self, name, inputs, template, *rest):
        outputs = run(self, name, inputs, template, *rest)
        return [outputs[0] * 0] if name == "matmul" and template["INDEXED"] and len(outputs[0]) > 16 else outputs

    monkeypatch.setattr(source.Library, "run", faulty)
    quick_first_run(monkeypatch)
    monkeypatch.setattr(first_run, "OPTIONAL", ("experts", "expert matmul", "short matmul", "long matmul"))
    monkeypatch.setattr(first_run, "_PASSES", (17,))
    path = families.write("qwen3moe", tmp_path / "m.gguf", "Q8_0", {"expert_used_count": families.EXPERTS})
    result = first_run.load_or_tune(hub.open_checkpoint(path), retry_failure=False)
    assert (result.tuning.disabled, list(result.failed_kernels)) == ({"expert matmul"}, ["expert matmul"])


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4", "gemma4 with experts"])
def test_the_proxy_model_keeps_each_layers_role_and_only_some_experts(name, tmp_path, monkeypatch):
    monkeypatch.setattr(proxy_model, "_STACK_WEIGHTS", 3 * 32 * families.W)
    whole = hub.open_checkpoint(families.write(name, tmp_path / "m.gguf", "Q8_0"))
    some = proxy_model.of(whole)
    assert [(each.attention.spec, each.kv_source_layer) for each in some.tensor_map.layers] == [
        (each.attention.spec, each.kv_source_layer) for each in whole.tensor_map.layers
    ]
    assert {t.experts for group in some.matrices() for t in group} == {1, 1 if name == "gemma4" else 3}
    assert np.isfinite(logits_of(engine.Model.load(some, ReferenceKernels()), [1, proxy_model.TOKENS - 1])).all()


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache", "emulated_gpu")
def test_experts_that_failed_on_a_full_gpu_are_tried_again_and_need_no_working_fallback(tmp_path, monkeypatch):
    def full(*given):
        raise RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory")

    quick_first_run(monkeypatch)
    checkpoint = hub.open_checkpoint(families.write("qwen3moe", tmp_path / "m.gguf", "Q8_0"))
    with monkeypatch.context() as patch:
        patch.setattr(launch.Launcher, "expert_glu", full)
        assert list(first_run.load_or_tune(checkpoint, retry_failure=False).failed_kernels) == ["experts"]
    monkeypatch.setattr(mx, "gather_qmm", full)
    again = first_run.load_or_tune(checkpoint, retry_failure=False)
    assert (again.failure, again.failed_kernels) == (None, {})


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache", "emulated_gpu")
def test_the_expert_matmul_is_raced_with_each_experts_real_share_of_a_prompt_and_its_fallback_is_checked(
    tmp_path, monkeypatch
):
    quick_first_run(monkeypatch)
    monkeypatch.setattr(first_run, "OPTIONAL", ("experts", "expert matmul", "short matmul"))
    monkeypatch.setattr(proxy_model, "_STACK_WEIGHTS", 3 * 32 * families.W)
    monkeypatch.setattr(search, "pass_ms", lambda model, *_: 1.0 + ("expert matmul" not in model.kernels.detail))
    checkpoint = hub.open_checkpoint(families.write("qwen3moe", tmp_path / "m.gguf", "Q8_0"))
    result = first_run.load_or_tune(checkpoint, retry_failure=False)
    assert (result.tuning.disabled, result.failures) == ({"expert matmul"}, {})
    assert result.races["expert matmul"].n_tokens == 512 * 3 // families.EXPERTS

    result_cache.cache_file(checkpoint).unlink()
    gather_mm = mx.gather_mm
    monkeypatch.setattr(mx, "gather_mm", lambda *given, **how: -gather_mm(*given, **how))
    result = first_run.load_or_tune(checkpoint, retry_failure=False)
    assert "swiglu_exps" in result.failures["winners together"]
    assert result.tuning.uses("expert matmul")


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache", "emulated_gpu")
def test_routing_is_checked_with_all_the_models_experts_and_never_loses_to_a_fallback_that_rounds_by_width(
    tmp_path, monkeypatch
):
    quick_first_run(monkeypatch)
    monkeypatch.setattr(proxy_model, "_STACK_WEIGHTS", 3 * 32 * families.W)
    monkeypatch.setattr(search, "pass_ms", lambda model, *_: 1.0 + ("routing" not in model.kernels.detail))
    monkeypatch.setattr(first_run, "OPTIONAL", ("experts", "routing", "short matmul"))
    run, counts = source.Library.run, set()
    monkeypatch.setattr(
        source.Library,
        "run",
        lambda s, name, inputs, template, *rest: (
            counts.add((name, template.get("EXPERTS"))) or run(s, name, inputs, template, *rest)
        ),
    )
    result = first_run.load_or_tune(hub.open_checkpoint(families.write("qwen3moe", tmp_path / "m.gguf", "Q8_0")), False)
    assert ("top_k", families.EXPERTS) in counts
    assert result.races["routing"].fallback_ms[0] < result.races["routing"].kernel_ms[0]
    assert result.tuning.uses("routing")


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache", "emulated_gpu")
def test_a_fallback_that_is_faster_in_a_step_but_fails_in_a_wider_pass_leaves_our_kernel_on(tmp_path, monkeypatch):
    def refused(*given):
        raise RuntimeError("error: out of registers")

    quick_first_run(monkeypatch)
    monkeypatch.setattr(first_run, "OPTIONAL", ("experts", "routing", "short matmul"))
    monkeypatch.setattr(search, "pass_ms", lambda model, *_: 1.0 + ("routing" not in model.kernels.detail))
    monkeypatch.setattr(search, "batch_invariant_widths", refused)
    result = first_run.load_or_tune(hub.open_checkpoint(families.write("qwen3moe", tmp_path / "m.gguf", "Q8_0")), False)
    assert (result.tuning.uses("routing"), result.failed_kernels) == (True, {})


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache", "emulated_gpu")
def test_a_prefill_is_timed_as_if_the_proxy_model_had_all_the_experts(tmp_path, monkeypatch):
    """A pass costs 7 ms for each expert that is loaded, and 1 ms for each token."""
    quick_first_run(monkeypatch)
    monkeypatch.setattr(proxy_model, "_STACK_WEIGHTS", 3 * 32 * families.W)
    monkeypatch.setattr(search, "pass_ms", lambda model, width, vocab_size: 7.0 * 3 + width)
    result = first_run.load_or_tune(hub.open_checkpoint(families.write("qwen3moe", tmp_path / "m.gguf", "Q8_0")), False)
    expected = pytest.approx(7 * families.EXPERTS + 512, rel=1e-3)
    assert [result.costs[name].prefill_ms for name in ("metal", "mlx")] == [expected, expected]


def test_a_timed_pass_does_not_include_zeroing_the_recurrent_state(tmp_path, monkeypatch):
    model, graphs = load_model(families.write("qwen35", tmp_path / "m.gguf"), "mlx"), []

    def run(self, feed, **how):
        mx.export_to_dot(graph := io.StringIO(), *(array for state in feed[0].states for array in state.arrays))
        graphs.append(graph.getvalue())
        return mx.zeros(1)

    monkeypatch.setattr(engine.Model, "__call__", run)
    search.pass_ms(model, 1, 256)
    assert ["Full" in graph for graph in graphs] == [False] * 4


@pytest.mark.usefixtures("emulated_gpu")
def test_a_matmul_that_only_lost_its_race_returns_if_its_fallback_would_not_fit(tmp_path, monkeypatch):
    checkpoint = hub.open_checkpoint(families.write("qwen3moe", tmp_path / "m.gguf", "Q8_0"))
    lost = result_cache.TuningResult(Tuning(frozenset({"expert matmul"})), {"metal": result_cache.PassTimings()})
    monkeypatch.setattr(first_run, "load_or_tune", lambda *given, **how: lost)
    assert not engine.load(checkpoint, "metal", positions=512).kernels.tuning.uses("expert matmul")
    fitting = engine.memory.needed_bytes(checkpoint, MetalKernels(), 512)
    monkeypatch.setattr(engine.memory, "available_bytes", lambda kernels: fitting)
    assert engine.load(checkpoint, "metal", positions=512).kernels.tuning.uses("expert matmul")
