"""A Mac's first-run check, on the emulated GPU. Each kernel really runs, and then gets a made-up time."""

import json
from contextlib import nullcontext
from dataclasses import replace

import mlx.core as mx
import pytest

from metal_decode import engine, hub
from metal_decode.engine import microbench
from metal_decode.engine.autotune import first_run, proxy_model, result_cache, search
from metal_decode.engine.selftest import SMALL, mixed_type
from metal_decode.formats.synthetic import random_checkpoint
from metal_decode.hub import openchat
from metal_decode.kernels.metal import MetalKernels, source
from metal_decode.model import Model
from tests.first_runs import made_up_times, skip_type_checks
from tests.models import TOKENS, write_gguf
from tests.msl import dispatch
from tests.sets import logits_of
from tests.support import relative_error

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("empty_cache", "emulated_gpu")]
TIMINGS = result_cache.PassTimings({1: 1.0}, [1], 1.0)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    config = replace(SMALL, layers=1, vocab_size=len(TOKENS))
    return hub.open_checkpoint(write_gguf(tmp_path_factory.mktemp("small") / "small.gguf", config, mixed_type))


@pytest.fixture(autouse=True)
def _short_checks(monkeypatch):
    """The emulator is slow, and the kernels' own tests reach every width and depth."""
    monkeypatch.setattr(first_run, "_PASSES", (9, 2, 1))
    monkeypatch.setattr("metal_decode.engine.selftest.attention._DEPTH", 3)
    monkeypatch.setattr(search, "_ATTENTION_DEPTHS", (9,))


@pytest.mark.slow
def test_each_kernel_is_raced_against_its_fallback_and_one_file_keeps_the_result(small, empty_cache, monkeypatch):
    """Wide `qkv`, the long matmul and our attention lose by 10%. The short matmul loses by 1%, which is noise."""
    pass_ms, attention_ms = search.pass_ms, search.attention_ms

    def timed_pass(model, width, vocab_size):
        if width < 9:
            pass_ms(model, width, vocab_size)
        losers = {4: ("wide qkv", 1.1), 32: ("short matmul", 1.01), 512: ("long matmul", 1.1)}
        loser, ms = losers.get(width, (None, 1.0))
        return ms if model.kernels.name == "metal" and model.kernels.tuning.uses(loser) else 1.0

    monkeypatch.setattr(search, "pass_ms", timed_pass)
    monkeypatch.setattr(search, "attention_ms", lambda m: attention_ms(m) and 1.1 - 0.1 * m.kernels.uses_mlx_attention)
    monkeypatch.setattr(microbench, "chain_s", lambda links, x: mx.eval(links[0](links[0](x))) or 1.0)
    monkeypatch.setattr(search, "_PASSES", 1)
    monkeypatch.setattr(search, "WIDTHS", (1, 2, 5))
    monkeypatch.setattr(first_run, "_ROUNDS", 1)
    result = first_run.load_or_tune(small, retry_failure=False)
    assert (result.failure, result.failures) == (None, {})
    assert result.tuning.disabled == {"wide qkv", "attention", "long matmul"}
    assert result.races["long matmul"] == result_cache.Race(512, [1.1], [1.0])
    assert "routing" not in result.races
    assert "swiglu Q4_K+Q4_K" in [check.name for check in result.checks["winners together"]]
    assert [list(costs.pass_ms) for costs in result.costs.values()] == [[1, 2, 5]] * 2
    assert result.costs["metal"].batch_invariant_widths == [1, 2, 5]

    (path,) = empty_cache.glob("trial-*.json")
    monkeypatch.setattr(first_run._FirstRun, "run", lambda self: "again")
    assert first_run.load_or_tune(small, retry_failure=False) == result
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tuning": {"disabled": ["no such kernel"]}}))
    assert first_run.load_or_tune(small, retry_failure=False) == "again"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lost", "how"),
    [*(("wide swiglu", how) for how in ("refused", "wrong", "crash")), ("attention", "wrong"), ("rms_norm", "wrong")],
)
def test_the_failure_of_an_optional_kernel_costs_only_that_kernel(small, empty_cache, monkeypatch, lost, how):
    run, path, left = source.Library.run, result_cache.cache_file(small), []

    def faulty(self, name, inputs, template, *rest):
        if (f"wide {name}" if template.get("TOKENS", 1) > 1 else name) != lost:
            return run(self, name, inputs, template, *rest)
        if how == "crash":
            left.append(path.read_bytes())
            raise KeyboardInterrupt
        if how == "refused":
            raise RuntimeError("Unable to build metal library\nprogram_source:9:9: error: out of registers")
        return [2 * output for output in run(self, name, inputs, template, *rest)]

    monkeypatch.setattr(source.Library, "run", faulty)
    made_up_times(monkeypatch)
    skip_type_checks(monkeypatch)
    monkeypatch.setattr(first_run, "OPTIONAL", (lost, "short matmul"))
    if how == "crash":
        with pytest.raises(KeyboardInterrupt):
            engine.load(small)
        path.write_bytes(left[0])  # As the end of the process would have left it.
        with pytest.raises(KeyboardInterrupt):  # The next run checks the kernels one at a time.
            engine.load(small)
        path.write_bytes(left[1])
    loaded = engine.load(small)
    assert (loaded.kernels.name, loaded.kernels.tuning.disabled) == ("metal", {lost})
    (notice,) = loaded.notices
    reasons = {"refused": "out of registers", "wrong": "failed their check", "crash": "process ended"}
    assert reasons[how] in notice.message
    assert list(empty_cache.glob("trial-*.json")) == [path]


@pytest.mark.slow
def test_a_gpu_that_flushes_subnormal_halves_gets_the_normal_form_and_the_same_logits(small, monkeypatch):
    expected = logits_of(Model.load(small, MetalKernels()), list(range(260, 266)), steps=2)
    monkeypatch.setattr(dispatch, "FLUSHES_SUBNORMAL_HALVES", True)
    made_up_times(monkeypatch)
    monkeypatch.setattr(first_run, "OPTIONAL", ("attention", "subnormal"))
    loaded = engine.load(small)
    assert loaded.kernels.tuning.disabled == {"subnormal"}
    assert "matvec form: normal" in loaded.description
    assert "subnormal" in loaded.notices[0].message
    assert relative_error(logits_of(loaded.model, list(range(260, 266)), steps=2), expected) < 1e-3


def test_a_wide_pass_is_timed_on_different_tokens_so_that_they_choose_different_experts(small, monkeypatch):
    passes, model = [], Model.load(small, MetalKernels())
    monkeypatch.setattr(Model, "__call__", lambda self, feed, **how: passes.append(feed[1]) or mx.zeros(1))
    search.pass_ms(model, 8, 256)
    assert min(len(set(tokens)) for tokens in passes) >= 7


def test_the_layers_that_are_checked_hold_every_kind_of_matrix():
    def type_of(name):
        return "Q8_0" if name == "blk.21.attn_k.weight" else openchat.matrix_type(name)

    whole = random_checkpoint(replace(SMALL, layers=32), type_of)
    kinds = [{tuple(t.type for t in group) for group in each.matrices()} for each in (whole, proxy_model.of(whole))]
    assert kinds[0] == kinds[1]
    assert (len(proxy_model.of(whole).tensor_map.layers), len(set(proxy_model.of(whole).tensor_map.layers))) == (32, 4)


@pytest.mark.slow
def test_a_fallback_or_an_mlx_pass_that_fails_leaves_metal_running(small, monkeypatch):
    def refused(*given):
        raise RuntimeError("error: out of registers")

    def pass_ms(model, width, vocab_size):
        is_ours = model.kernels.name == "metal" and not model.kernels.tuning.disabled
        return 1.0 if is_ours and width in (1, 4, 32, 512) else refused()

    skip_type_checks(monkeypatch)
    monkeypatch.setattr(search, "pass_ms", pass_ms)
    monkeypatch.setattr(search, "attention_ms", lambda model: refused() if model.kernels.uses_mlx_attention else 1.0)
    monkeypatch.setattr(search, "batch_invariant_widths", refused)
    loaded = engine.load(small)
    assert (loaded.kernels.name, loaded.kernels.tuning.disabled, loaded.notices) == ("metal", set(), ())


def test_a_second_process_waits_for_a_running_check_and_does_not_take_it_for_a_crash(small, monkeypatch):
    path, finished = result_cache.cache_file(small), result_cache.TuningResult(costs={"metal": TIMINGS})
    result_cache.write(path, result_cache.TuningResult(failures={first_run._TYPES: "the process ended"}))
    monkeypatch.setattr(first_run.disk, "lock", lambda path: result_cache.write(path, finished) or nullcontext())
    assert first_run.load_or_tune(small, retry_failure=False) == finished


def test_a_files_failure_outlasts_the_success_of_another_file_of_its_shape(small):
    failures = {first_run._file_stage(small): "a scale is not finite"}
    cached = result_cache.TuningResult(costs={"metal": TIMINGS}, failures=failures)
    result_cache.write(result_cache.cache_file(small), cached)
    assert first_run.load_or_tune(small, retry_failure=False).failure == "a scale is not finite"
