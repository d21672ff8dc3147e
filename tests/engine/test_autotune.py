"""A Mac's first contact, on the emulated GPU. Each entrant really runs, and then gets a made-up time."""

import json
from dataclasses import replace

import mlx.core as mx
import pytest

from metal_decode import engine, hub
from metal_decode.engine import microbench
from metal_decode.engine.autotune import first_run, proxy_model, search
from metal_decode.engine.selftest import SMALL, mixed_type
from metal_decode.formats.synthetic import random_checkpoint
from metal_decode.hub import openchat
from metal_decode.kernels.metal import launch
from metal_decode.kernels.metal.tuning import Launch, Tuning, kind_of
from metal_decode.kernels.mlx import MlxKernels
from tests.models import TOKENS, write_gguf

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("empty_cache", "emulated_gpu")]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    config = replace(SMALL, layers=1, vocab_size=len(TOKENS))
    return hub.open_checkpoint(write_gguf(tmp_path_factory.mktemp("small") / "small.gguf", config, mixed_type))


def made_up_s(case, kernels, count):
    """Q5_K likes one row, swiglu a separate norm, wide `qkv` is slow, and so are tiles of Q5_K."""
    way, five = kernels.tuning.of(case.kernel, *case.kinds), case.kinds[0].startswith("Q5_K")
    if count == 1:
        return (
            1 - (0.1 if five and way.rows == 1 else 0) - (0.1 if case.kernel == "swiglu" and not way.fused_norm else 0)
        )
    return 1 - (0.1 if five and not way.tiled else 0) - (0.1 if case.kernel == "qkv" and not way.wide_rows else 0)


@pytest.mark.slow
def test_each_kernel_is_tuned_on_its_own_and_each_width_is_recorded(small, monkeypatch):
    launch_s = search.launch_s
    monkeypatch.setattr(microbench, "chain_s", lambda links, x, haste: mx.eval(links[0](links[0](x))))
    monkeypatch.setattr(search, "launch_s", lambda *given: launch_s(*given) or made_up_s(*given))
    monkeypatch.setattr(search.time, "monotonic", lambda: 0)
    monkeypatch.setattr(search, "_PASSES", 1)
    monkeypatch.setattr(first_run, "_ROUNDS", 1)
    outcome = first_run.load_or_tune(small, retry_failure=False)
    assert (outcome.failure, outcome.failed_kernels, outcome.tuning.disabled) == (None, {}, set())
    assert outcome.tuning.of("project", "Q5_K:256x256") == Launch(1, 2, tiled=False)
    assert outcome.tuning.of("project", "Q4_K:256x256") == Launch(4, 2)
    assert outcome.tuning.of("swiglu", *["Q4_K:256x256"] * 2) == Launch(2, 1, fused_norm=False)
    assert outcome.tuning.of("qkv", "Q4_K:256x256", "Q4_K:128x256", "Q5_K:128x256") == Launch(2, 0)
    assert [list(costs.pass_ms) for costs in outcome.costs.values()] == [list(range(1, 9))] * 2
    assert outcome.costs["metal"].batch_invariant_widths == list(range(1, 9))

    monkeypatch.setattr(first_run, "_check_and_tune", lambda *given: "again")
    assert first_run.load_or_tune(small, retry_failure=False) == outcome
    note = json.loads(first_run.cache_file(small).read_text())
    next(iter(note["tuning"]["launches"].values()))["rows"] = 0
    first_run.cache_file(small).write_text(json.dumps(note))
    assert first_run.load_or_tune(small, retry_failure=False) == "again"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["refused", "wrong", "crash"])
def test_a_failure_of_a_wide_kernel_costs_only_that_kernel(small, monkeypatch, how):
    run, left = launch.Launcher._run, {}

    def faulty(self, name, inputs, template, share, *rest, **more):
        if name != "swiglu" or share.tokens == 1:
            return run(self, name, inputs, template, share, *rest, **more)
        if how == "crash":
            left.update({path: path.read_bytes() for path in first_run.cache_file(small).parent.glob("trial-*")})
            raise KeyboardInterrupt
        if how == "refused":
            raise RuntimeError("Unable to build metal library\nprogram_source:9:9: error: out of registers")
        return [2 * output for output in run(self, name, inputs, template, share, *rest)]

    monkeypatch.setattr(launch.Launcher, "_run", faulty)
    monkeypatch.setattr(search, "launch_s", lambda *given: 1.0)
    monkeypatch.setattr(search, "pass_ms", lambda *given: 1.0)
    monkeypatch.setattr(search, "batch_invariant_widths", lambda *given: [1])
    monkeypatch.setattr(first_run, "_check_types", lambda checkpoint, start: start)
    monkeypatch.setattr(first_run.selftest, "check_steps", lambda *given: first_run.selftest.Check("none", 0, 1, True))
    if how == "crash":
        with pytest.raises(KeyboardInterrupt):
            engine.load(small)
        for path, content in left.items():  # As the end of the process would have left them.
            path.write_bytes(content)
    loaded = engine.load(small)
    assert (loaded.kernels.name, loaded.kernels.tuning.disabled) == ("metal", {"wide swiglu"})
    (notice,) = loaded.notices
    assert {"refused": "out of registers", "wrong": "failed their check", "crash": "process ended"}[
        how
    ] in notice.message


def test_autotuning_stops_in_time_and_has_begun_with_the_most_bytes(small, monkeypatch):
    now = [0]
    monkeypatch.setattr(search.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(search, "launch_s", lambda *given: now.insert(0, 99) or 1.0)
    assert list(search.tune_steps(small, Tuning()).launches) == ["qkv Q4_K:256x256 Q4_K:128x256 Q5_K:128x256"]


def test_the_layers_that_are_checked_hold_every_kind_of_matrix():
    def type_of(name):
        return "Q8_0" if name == "blk.21.attn_k.weight" else openchat.matrix_type(name)

    whole = random_checkpoint(replace(SMALL, layers=32), type_of)
    kinds = [{tuple(map(kind_of, group)) for group in each.matrices()} for each in (whole, proxy_model.of(whole))]
    assert kinds[0] == kinds[1]
    assert (len(proxy_model.of(whole).tensor_map.layers), len(set(proxy_model.of(whole).tensor_map.layers))) == (32, 4)


def test_a_launch_that_fails_in_autotuning_or_an_mlx_pass_that_fails_leaves_metal_running(small, monkeypatch):
    def refused(*given):
        raise RuntimeError("error: out of registers")

    monkeypatch.setattr(search, "launch_s", refused)
    monkeypatch.setattr(
        search, "pass_ms", lambda model, width: 1.0 if (model.kernels.name, width) == ("metal", 1) else refused()
    )
    monkeypatch.setattr(search, "batch_invariant_widths", refused)
    monkeypatch.setattr(first_run, "_check_types", lambda checkpoint, start: start)
    monkeypatch.setattr(first_run, "OPTIONAL", ())
    loaded = engine.load(small)
    assert (loaded.kernels.name, loaded.kernels.tuning.launches) == ("metal", {})
    assert "without the tuned step kernel" in loaded.notices[0].message


def test_each_product_of_tuning_the_tile_kernel_waits_for_the_one_before(small):
    case, x = search.cases(small, fused=False)[0], mx.ones((9, 256))
    link = microbench.standalone_op(MlxKernels(), case.operation, x, case.groups[0], case.spec)
    last = link(x)
    last[0, 0] = mx.nan
    assert mx.isnan(link(last)).all()
