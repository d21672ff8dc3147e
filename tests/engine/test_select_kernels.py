"""Which kernels run, and why. The Mac's branches run on the emulated GPU, with its clock made up."""

import sys
from dataclasses import replace

import mlx.core as mx
import pytest

from metal_decode import engine, hub
from metal_decode.bench import macos
from metal_decode.engine.autotune import first_run, result_cache
from metal_decode.engine.autotune import search as racing
from metal_decode.engine.selftest import SMALL, mixed_type
from metal_decode.formats.synthetic import random_tensor
from metal_decode.formats.tensor_map import cache_bytes
from metal_decode.kernels import apple, gpu_timestamps
from metal_decode.kernels.metal import source
from tests.first_runs import made_up_times
from tests.models import TOKENS, write_gguf
from tests.msl import mac
from tests.support import cli, cli_json, refusal, warning_codes

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    config = replace(SMALL, layers=1, vocab_size=len(TOKENS))
    return write_gguf(tmp_path_factory.mktemp("small") / "small.gguf", config, mixed_type)


@pytest.fixture
def race(emulated_gpu, monkeypatch):
    """The milliseconds of each set's step and prefill, and the widths timed. test_autotune.py tests the rest."""
    times, timed = {"mlx": 20.0, "metal": 17.0, "mlx prefill": 1000.0, "metal prefill": 1000.0}, []

    def pass_ms(model, width, vocab_size):
        timed.append(width)
        return times[model.kernels.name + (" prefill" if width == 512 else "")]

    made_up_times(monkeypatch)
    monkeypatch.setattr(racing, "pass_ms", pass_ms)
    monkeypatch.setattr(first_run._FirstRun, "_check_types", lambda *given: None)
    monkeypatch.setattr(first_run, "OPTIONAL", ())
    monkeypatch.setattr(first_run, "_PASSES", (1,))
    return times, timed


def load(path, kernels="auto"):
    return engine.load(hub.open_checkpoint(path), kernels)


def another_kernel(monkeypatch, body):
    """In place of the `project` kernel."""
    real = source._text
    monkeypatch.setattr(source, "_text", lambda name: body if name == "project.metal" else real(name))


ZEROS = "for (int i = 0; i < N_ROWS; i++) out[threadgroup_position_in_grid.x * N_ROWS + i] = 0;"


@pytest.mark.slow
@pytest.mark.metal
def test_the_winner_is_remembered_and_gets_a_serial_pass(small, race, monkeypatch):
    loaded, timed = load(small), race[1]
    assert (loaded.kernels.name, loaded.notices) == ("metal", ())
    timed.clear()

    caps, submit, counter = [], mx.async_eval, iter(range(0, 10**9, 12_000_000))
    monkeypatch.setattr(
        mx, "async_eval", lambda a: caps.append(mx.config.get("MLX_MAX_OPS_PER_BUFFER", 0)) or submit(a)
    )
    monkeypatch.setattr(macos, "gpu_time_ns", lambda: next(counter))
    record = cli_json("bench", small, "-n", "2", "-r", "2", "--mode", "sync")
    (arm,) = record["arms"]
    assert timed == []
    assert (arm["device"], arm["kernels"], arm["threads"], record["host"]["peak_gb_per_s"]) == ("gpu", "metal", 1, 400)
    assert (len(arm["steps"]), len(arm["split_steps"])) == (4, 2)
    assert "upper bound" in arm["device_time_source"]
    assert "not used, because the emulator has no command buffers" in arm["device_time_source"]
    assert caps[-5:] == [0, *[2**30] * 4], "only the serial pass, with its warm-up, lifts the caps"
    assert arm["gpu_counter_ms"] == 2.0


@pytest.mark.slow
@pytest.mark.metal
def test_slower_metal_kernels_mean_mlx_unless_metal_is_forced(small, race):
    race[0]["mlx"] = 10.0
    record = cli_json("bench", small, "-n", "2", "-r", "1", "--mode", "pipelined")
    assert record["arms"][0]["kernels"] == "mlx"
    assert record["arms"][0]["gpu_counter_ms"] is None
    assert warning_codes(record) >= {"kernel_fallback", "requantized"}
    assert "metal is slower, at 17.00 ms a step against 10.00" in str(record["warnings"])
    assert load(small, "metal").kernels.name == "metal"
    quantized = engine.load(hub.open_checkpoint(small), cache_type="q8_0").kernels
    assert (quantized.name, quantized.cache_type.name, quantized.uses_mlx_attention) == ("metal", "q8_0", False)


@pytest.mark.slow
@pytest.mark.metal
@pytest.mark.parametrize(("times_ns", "source"), [([10**12, 7], "own timestamps, in"), ([5, None], "did not cover")])
def test_gpu_time_comes_from_timestamps_as_they_are_and_every_report_says_so(
    small, race, times_ns, source, tmp_path, monkeypatch
):
    class Timestamps:
        def measure(self, run, remaining=iter(times_ns)):  # noqa: B008
            return run(lambda: None), next(remaining)

    monkeypatch.setattr(gpu_timestamps, "unavailable", lambda: None)
    monkeypatch.setattr(gpu_timestamps, "GpuTimestamps", Timestamps)
    path = tmp_path / "record.json"
    (arm,) = cli_json("bench", small, "-n", "2", "-r", "1", "--mode", "sync", "-o", path)["arms"]
    assert ([step["device_ns"] for step in arm["split_steps"]] == times_ns) == (None not in times_ns)
    for form in ("md", "csv", "html"):
        cli("report", path, "-o", path.with_suffix(f".{form}"))
        assert source in path.with_suffix(f".{form}").read_text()


@pytest.mark.slow
@pytest.mark.metal
@pytest.mark.parametrize(("prefill_ms", "chosen"), [(1300.0, "metal"), (1500.0, "mlx")])
def test_a_slow_prefill_counts_against_a_fast_step(small, race, prefill_ms, chosen):
    """Over 128 tokens, metal's steps save 384 ms."""
    race[0]["metal prefill"] = prefill_ms
    assert load(small).kernels.name == chosen


@pytest.mark.metal
@pytest.mark.parametrize(
    ("body", "reason"),
    [("simd_total(1.0f);", "simd_total"), (ZEROS, "failed their check")],
    ids=["compile error", "wrong value"],
)
def test_a_broken_kernel_means_mlx_with_the_reason(small, gpu, monkeypatch, body, reason):
    another_kernel(monkeypatch, body)
    result = cli("generate", small, "-T", "1", "-n", "2")
    assert "mlx kernels" in result.stderr
    assert reason in result.stderr
    assert reason in refusal("generate", small, "-T", "1", "--kernels", "metal")


@pytest.mark.metal
def test_a_first_run_check_that_ends_the_process_is_not_repeated(small, gpu, monkeypatch):
    note, left = result_cache.cache_file(hub.open_checkpoint(small)), []

    def interrupted(*given):
        left.append(note.read_bytes())
        raise KeyboardInterrupt

    monkeypatch.setattr(first_run._FirstRun, "_check_types", interrupted)
    with pytest.raises(KeyboardInterrupt):
        load(small)
    assert not result_cache.read(note).failures, "Ctrl-C says nothing about the kernels"
    note.write_bytes(left[0])  # As a crash would have left it.
    assert "ended in the middle" in load(small).notices[0].message
    note.write_text("{damaged")
    with pytest.raises(KeyboardInterrupt):
        load(small)


def test_the_outcome_is_kept_by_chip_version_source_and_shape(small, mixed, emulated_gpu, monkeypatch):
    checkpoint = hub.open_checkpoint(small)
    paths = [result_cache.cache_file(checkpoint), result_cache.cache_file(hub.open_checkpoint(mixed))]
    for change in (
        lambda: monkeypatch.setattr(apple, "chip", lambda: "Apple M9"),
        lambda: monkeypatch.setattr(mx, "__version__", "9"),
        lambda: another_kernel(monkeypatch, ZEROS),
    ):
        change()
        paths.append(result_cache.cache_file(checkpoint))
    assert len(set(paths)) == 5


def test_a_float_model_runs_on_mlx_with_memory_wired(tiny, emulated_gpu, monkeypatch):
    limits = []
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    loaded = load(tiny)
    assert (loaded.kernels.name, loaded.kernels.device, limits) == ("mlx", "gpu", [mac.WORKING_SET_BYTES])
    assert "no tensor of a type" in loaded.notices[0].message


def test_auto_takes_cpu_on_linux_and_metal_is_refused(native, tiny):
    assert load(tiny).kernels.name == "cpu"
    assert "need an Apple GPU" in refusal("bench", tiny, "--kernels", "metal")


def test_without_the_compiled_kernels_a_run_says_that_it_is_slow_and_why(native, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, native.__name__, None)
    record = cli_json("bench", tiny, "-n", "2", "-r", "1")
    assert record["arms"][0]["kernels"] == "mlx"
    assert "slow path" in str(record["warnings"])
    assert "C++20 compiler" in refusal("bench", tiny, "--kernels", "cpu")


@pytest.mark.slow
@pytest.mark.metal
def test_a_damaged_file_or_a_full_gpu_does_not_turn_metal_off_for_others(small, race, tmp_path, monkeypatch):
    tensor = random_tensor("w", "Q4_K", (256, 256))
    tensor.data[:2] = 0, 0x7E  # A scale that is NaN.
    config = hub.describe(small).config
    damaged = write_gguf(tmp_path / "m.gguf", config, mixed_type, tensors={"blk.0.attn_output.weight": tensor})
    assert result_cache.cache_file(hub.describe(damaged)) == result_cache.cache_file(hub.describe(small))
    assert "not finite" in load(damaged).notices[0].message

    def full(*given):
        raise RuntimeError("[metal::malloc] Resource limit exceeded.")

    with monkeypatch.context() as patch:
        patch.setattr(racing, "pass_ms", full)
        assert "malloc" in load(small).notices[0].message
    assert load(small).kernels.name == "metal"


@pytest.mark.metal
def test_autotuning_runs_where_it_cannot_be_cached(small, race, monkeypatch):
    monkeypatch.setenv("METAL_DECODE_CACHE", str(small / "not a folder"))
    errors = cli("generate", small, "-T", "1", "-n", "1").stderr
    assert ("cannot be cached" in errors, "small: metal kernels" in errors) == (True, True)


def test_the_memory_check_counts_a_prefills_scratch_and_precedes_autotuning(small, emulated_gpu, monkeypatch):
    checkpoint = hub.open_checkpoint(small)
    resident = checkpoint.file_bytes + cache_bytes(checkpoint.tensor_map, 60, 2)
    monkeypatch.setattr(apple, "working_set_bytes", lambda: resident + 100_000)
    monkeypatch.setattr(first_run, "load_or_tune", lambda *given, **options: pytest.fail("the first-run check ran"))
    for kernels in ("auto", "metal"):
        assert "GPU may use" in refusal("bench", small, "-n", "1", "-p", "60", "--kernels", kernels)


def test_a_run_says_which_layers_were_not_fused(tmp_path, emulated_gpu, monkeypatch):
    monkeypatch.setattr(
        first_run,
        "load_or_tune",
        lambda *given, **options: first_run.TuningResult(costs={"metal": first_run.PassTimings({1: 1.0}, [1], 1.0)}),
    )
    config = replace(SMALL, architecture="qwen3", vocab_size=len(TOKENS))
    path = write_gguf(tmp_path / "m.gguf", config, lambda name: "F16" if name == "blk.0.ffn_up.weight" else "Q4_K")
    assert "; attention unfused in 2 of 2 layers; SwiGLU unfused in 1 of 2 layers)" in load(path).description
