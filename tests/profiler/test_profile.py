import json
from itertools import pairwise
from pathlib import Path

import mlx.core as mx
import pytest

from metal_decode import engine, hub
from metal_decode.bench import process
from metal_decode.engine import microbench
from metal_decode.engine.select_kernels import KernelSelection
from metal_decode.formats.layers import OutProj
from metal_decode.formats.synthetic import random_tensor
from metal_decode.profiler import gputrace, ops, profile, timing
from metal_decode.utils.diagnostics import Step
from tests import families
from tests.sets import FACTORIES
from tests.support import cli, cli_json, refusal, warning_codes

CALLS = {
    ("embed", "Q4_K"): 1,
    ("qkv", "Q4_K+Q5_K"): 2,
    ("attn_output", "Q4_K"): 2,
    ("swiglu", "Q4_K"): 2,
    ("ffn_down", "Q5_K"): 2,
    ("output", "Q6_K"): 1,
    ("orchestration", None): 1,
}


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    for name, value in (("_SECONDS", 0), ("_WARM_UP", 1), ("_MIN_ROUNDS", 1)):
        monkeypatch.setattr(profile, name, value)


def on(name, monkeypatch):
    for module in (engine, profile):
        monkeypatch.setattr(module, "select_kernels", lambda *given, **named: KernelSelection(FACTORIES[name]()))


def test_every_fast_set_has_a_row_for_each_operation_and_type(mixed, fast_set, monkeypatch, tmp_path):
    on(fast_set, monkeypatch)
    monkeypatch.setattr(engine.Engine, "self_test", lambda *given: [])
    result = cli_json("profile", mixed, "-d", "9", "-o", tmp_path / "trace.json")
    rows = {(row["name"], row["type"]): row for row in result["operations"]}
    (cache,) = (kind for name, kind in rows if name == "attention")
    assert {kind: row["calls"] for kind, row in rows.items()} == CALLS | {("attention", cache): 2}
    assert sum(row["ms"] for row in rows.values()) + result["remainder_ms"] == pytest.approx(result["step_ms"])
    assert ("clocks" in result["method"]) == (fast_set == "cpu")
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {event["name"].split()[0] for event in events} == {name for name, _ in rows}
    assert all(event["dur"] >= 0 for event in events)
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in pairwise(events))


def test_the_rows_bytes_are_the_files_and_the_caches(native, mixed):
    result = cli_json("profile", mixed, "-d", "9")
    read = {row["name"]: row["gb_per_s"] * row["ms"] * 1e6 for row in result["operations"] if row["gb_per_s"]}
    assert read.pop("attention") == pytest.approx(2 * 2 * 2 * 64 * 10 * 2)  # Layers, K and V, heads, size, positions.
    norms = 5 * 256 * 4
    assert sum(read.values()) + norms == pytest.approx(cli_json("inspect", mixed)["weight_bytes_per_token"])
    assert result["checks"]


def test_the_step_is_timed_apart_from_the_rows_and_a_large_remainder_is_told(native, mixed, monkeypatch):
    monkeypatch.setattr(profile, "step", lambda *given: Step(0, 0, 10**12, 0))
    result = cli_json("profile", mixed)
    assert (result["step_ms"], result["remainder_ms"] > 0.99e6) == (1e6, True)
    assert "remainder" in warning_codes(result)
    assert "The remainder is +" in cli("profile", mixed).stdout


@pytest.mark.metal
def test_on_a_gpu_each_chain_is_one_command_buffer_whose_links_depend_on_each_other(mixed, emulated_gpu, monkeypatch):
    on("metal", monkeypatch)
    loaded, sequence = profile.at_depth(hub.open_checkpoint(mixed), "auto", None, 3)
    parts = list(ops.step_ops(loaded, sequence))
    for part in parts[1:]:
        assert not mx.array_equal(part.link(part.start), part.link(part.start[..., ::-1])), part.kind
    timed, caps, submit = timing.Chains(loaded, parts), [], mx.async_eval
    monkeypatch.setattr(
        mx, "async_eval", lambda a: caps.append(mx.config.get("MLX_MAX_OPS_PER_BUFFER", 0)) or submit(a)
    )
    assert caps == [] and len(timed.intervals(0)) == 8
    assert caps == [2**30] * 8


@pytest.mark.metal
def test_a_capture_holds_one_warm_step_and_replaces_another_only_when_whole(mixed, emulated_gpu, monkeypatch, tmp_path):
    on("mlx", monkeypatch)
    order, step, path = [], profile.step, tmp_path / "step.gputrace"

    def in_this_process(command, timeout_s, name, environment):
        assert environment["MTL_CAPTURE_ENABLED"] == "1"
        order.clear()
        gputrace._main(*command[4:])
        return process.Finished(0, "", "")

    monkeypatch.setattr(process, "run", in_this_process)
    monkeypatch.setattr(profile, "step", lambda *given: order.append("step") or step(*given))
    monkeypatch.setattr(mx.metal, "start_capture", lambda to: order.append("start") or Path(to).mkdir())
    monkeypatch.setattr(mx.metal, "stop_capture", lambda: order.append("stop"))
    cli("profile", mixed, "-o", path)
    assert order == ["step", "start", "step", "stop"]
    (path / "mine").touch()
    assert "--force" in refusal("profile", mixed, "-o", path)
    with monkeypatch.context() as patch:
        patch.setattr(process, "run", lambda *given, **how: process.Finished(1, "", "Capturing is not supported."))
        assert "not supported" in refusal("profile", mixed, "-o", path, "--force")
    assert (path / "mine").exists()
    cli("profile", mixed, "-o", path, "--force")
    assert list(tmp_path.rglob("*")) == [path]


def test_what_cannot_be_profiled_is_refused(tiny, tmp_path):
    assert "no profile" in refusal("profile", tiny, "--kernels", "reference")
    assert "context holds 64" in refusal("profile", tiny, "-d", "64")
    assert "at least 0" in refusal("profile", tiny, "-d", "-1")
    if not mx.metal.is_available():
        assert "needs an Apple GPU" in refusal("profile", tiny, "-o", tmp_path / "a.gputrace")


def test_an_unfused_product_waits_for_the_link_before_and_not_only_its_sum():
    kernels = FACTORIES["mlx"]()
    link = microbench.out_proj_add(
        kernels, mx.ones((1, 64)), OutProj(kernels.load(random_tensor("w", "Q8_0", (8, 64)))), 8
    )
    assert mx.isnan(link(mx.array([[mx.nan, *[0.0] * 7]]))).all()


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4"])
def test_every_kind_of_layer_has_its_rows_and_only_chosen_experts_count(fast_set, name, monkeypatch, tmp_path):
    on(fast_set, monkeypatch)
    monkeypatch.setattr(engine.Engine, "self_test", lambda *given: [])
    rows = cli_json("profile", families.write(name, tmp_path / "m.gguf", "Q8_0"), "-d", "9")["operations"]
    calls = {row["name"]: row["calls"] for row in rows}
    if name == "gemma4":
        assert [
            calls[each] for each in ("per_layer_token_embd", "per_layer_model_proj", "proj", "attention", "softcap")
        ] == [
            1,
            1,
            4,
            4,
            1,
        ]
    else:
        assert [calls[each] for each in ("gated_delta_update", "route", "swiglu_exps", "ffn_gate_inp_shexp")] == [
            2,
            3,
            3,
            3,
        ]
    if (name, fast_set) == ("qwen35moe", "cpu"):
        (down,) = (row for row in rows if row["name"] == "ffn_down_exps")
        assert down["gb_per_s"] * down["ms"] * 1e6 == pytest.approx(3 * 2 * 64 * 34)  # Layers, chosen, rows, bytes.


@pytest.mark.slow(except_ids="cpu")
@pytest.mark.parametrize("family", ["mixtral", "gpt-oss", "qwen35"])
@pytest.mark.parametrize("name", ["cpu", "mlx"])
def test_a_prefill_and_a_wide_pass_are_profiled_at_each_depth(tmp_path, monkeypatch, native, name, family):
    on(name, monkeypatch)
    monkeypatch.setattr(engine.Engine, "self_test", lambda *given: [])
    monkeypatch.setattr(type(FACTORIES[name]()), "prefill_chunk", 12)
    path, passes, step = families.write(family, tmp_path / "m.gguf"), [], profile.step

    def spy(loaded, sequence, tokens, all_logits):
        passes.append((sequence.length, len(tokens)))
        return step(loaded, sequence, tokens, all_logits)

    monkeypatch.setattr(profile, "step", spy)
    prefills, wide = cli_json("profile", path, "-p", 20, "-d", "0,5"), cli_json("profile", path, "--width", 4, "-d", 3)
    assert list(dict.fromkeys(passes)) == [(0, 12), (12, 8), (5, 12), (17, 8), (3, 4)]
    calls = [{op["name"]: op["calls"] for op in each["operations"]}["qkv"] for each in (*prefills, wide)]
    assert calls[0] == calls[1] == 2 * calls[2]


def test_a_profile_ends_with_its_floor_and_compares_with_a_baseline(native, mixed, tmp_path):
    old = cli_json("profile", mixed)
    size = cli_json("inspect", mixed)["weight_bytes_per_token"]
    assert old["floor_ms"] == pytest.approx(size / old["host"]["read_gb_per_s"] / 1e6, rel=0.02)
    next(op for op in old["operations"] if op["name"] == "swiglu")["ms"] += 1000
    (path := tmp_path / "old.json").write_text(json.dumps(old))
    conclusion = cli("profile", mixed, "--baseline", path).stdout.splitlines()[-1]
    assert "the floor for this decode step" in conclusion and "largest change is in swiglu (Q4_K), -" in conclusion
    assert "only a decode step at depth 0" in refusal("profile", mixed, "--baseline", path, "-d", 5)


@pytest.mark.slow
@pytest.mark.metal
@pytest.mark.parametrize("work", [("--width", 2), ("-p", 9)])
def test_the_metal_kernels_have_a_profile_of_several_tokens(mixed, emulated_gpu, monkeypatch, work):
    on("metal", monkeypatch)
    monkeypatch.setattr(engine.Engine, "self_test", lambda *given: [])
    rows = cli_json("profile", mixed, *work)["operations"]
    assert {(row["name"], row["type"]): row["calls"] for row in rows} == CALLS | {("attention", "f16"): 2}
