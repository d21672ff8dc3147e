import json
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from metal_decode import hub
from metal_decode.bench import host
from metal_decode.bench.peers.base import Runner
from metal_decode.bench.workload import Measurement, Workload
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.utils import machine
from tests import families
from tests.fakes import calls_of, fake_llama_bench
from tests.models import BLOCKY, write_gguf
from tests.records import arm, interleaved
from tests.sets import TOLERANCES, load_model, logits_of
from tests.support import assert_ended, cli, cli_json, refusal, relative_error, start, tool, validate, warning_codes

QUICK = ("-n", "3", "-r", "2", "--rounds", "2")


@pytest.mark.slow
def test_conda_forges_llama_bench_runs_end_to_end_and_is_invalid(native, mixed):
    tool("llama-bench")
    record = cli_json("compare", mixed, *QUICK, "-p", "8", "-d", "0,16", "-t", "1", "--flash-attention")
    validate(record)
    assert [(a["engine"], a["depth"], a["flash_attention"]) for a in record["arms"]] == [
        *(("metal-decode", depth, None) for depth in (0, 16)),
        *(("llama-bench", depth, flash) for flash in (False, True) for depth in (0, 16)),
    ]
    for each in record["arms"]:
        assert (each["rounds"], len(each["prefill_samples_ns"]), each["other_file"]) == ([0, 0, 1, 1], 4, None)
    assert len(record["comparisons"]) == 8
    assert warning_codes(record) >= {"unpinned", "no_gpu"}
    assert str(mixed.parent) not in json.dumps(record)
    if "AVX2" in host.vector_instructions():
        for pair in record["comparisons"]:
            assert pair["verdict"] == "invalid"
            assert pair["reason"].startswith("llama-bench was built without this CPU's AVX, AVX2")


def test_the_order_reverses_each_round():
    order = []
    runners = [Runner(n, lambda _, n=n: order.append(n) or Measurement([arm([1.0], n)])) for n in "abc"]
    records = interleaved(runners, rounds=3)
    assert "".join(order) == "abccbaabc"
    assert ["incomplete" in {w.code for w in record.warnings} for record in records] == [True, True, False]


@pytest.mark.slow
def test_several_builds_stand_side_by_side_and_require_pin_refuses_one(tiny, tmp_path):
    pin, other = fake_llama_bench(tmp_path / "a", tiny), fake_llama_bench(tmp_path / "b", tiny, "0123abc")
    options = ("--llama-bench", pin, "--llama-bench", other)
    labels = [each["label"] for each in cli_json("compare", tiny, *QUICK, *options)["arms"] if not each["control"]]
    assert labels[1:] == ["llama-bench b25346221", "llama-bench 0123abc (not the pinned build)"]
    assert "0123abc, not the pin" in refusal("compare", tiny, *options, "--require-pin")


@pytest.mark.slow
@pytest.mark.usefixtures("gpu", "no_workers")  # A fresh process would not see the emulated GPU.
def test_on_a_gpu_llama_bench_gets_8_threads_and_a_control_with_1(tiny, tmp_path, monkeypatch):
    binary = fake_llama_bench(tmp_path / "llama.cpp/build/bin", tiny, gpu=True)
    monkeypatch.setenv("LLAMA_CPP_CHECKOUT", str(tmp_path / "llama.cpp"))
    record = cli_json("compare", tiny, *QUICK, "--peer", "llama-bench", "--peer", "mlx-lm")
    assert [words[words.index("-t") + 1] for words in calls_of(binary)] == ["8", "1", "1", "8"]
    assert "times as fast on 8 threads as on 1" in record["thread_asymmetry"]
    assert [pair["reason"] for pair in record["comparisons"]] == [None] * 3


def test_a_missing_llama_bench_says_how_to_get_one(tiny, monkeypatch):
    monkeypatch.setenv("LLAMA_BENCH", "/nowhere/llama-bench")
    assert "set LLAMA_BENCH" in refusal("compare", tiny)


def finished_rounds(path):
    record = json.loads(path.read_text())
    validate(record)
    assert "incomplete" in warning_codes(record)
    return {number for each in record["arms"] for number in each["rounds"]}


def second_round_fails(tiny, tmp_path, hangs):
    binary = fake_llama_bench(tmp_path, tiny, fails_on=2, hangs=hangs)
    return "compare", tiny, *QUICK, "-t", "1", "--llama-bench", binary, "-o", tmp_path / "record.json"


@pytest.mark.slow
def test_a_crash_leaves_the_finished_rounds(tiny, tmp_path):
    assert "failed to load model" in refusal(*second_round_fails(tiny, tmp_path, hangs=False))
    assert finished_rounds(tmp_path / "record.json") == {0}


@pytest.mark.slow
@pytest.mark.usefixtures("no_workers")  # So that the time limit is the peer's alone.
def test_a_hang_leaves_the_finished_rounds_and_no_process(tiny, tmp_path):
    assert "did not finish in 3 s" in refusal(*second_round_fails(tiny, tmp_path, hangs=True), "--timeout", "3")
    assert finished_rounds(tmp_path / "record.json") == {0}
    assert_ended(tmp_path / "pids")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interruption_leaves_the_finished_rounds_and_no_process(tiny, tmp_path, number):
    with start(*second_round_fails(tiny, tmp_path, hangs=True)) as process:
        while not (tmp_path / "pids").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, b"Traceback" in errors) == (-number if number == signal.SIGKILL else 130, False)
    assert finished_rounds(tmp_path / "record.json") == {0}
    assert_ended(tmp_path / "pids")


@pytest.mark.slow
def test_mlx_lm_meets_our_pipelined_arm_and_our_twin_our_sync_arm(mixed):
    record = cli_json("compare", mixed, *QUICK, "-d", "4", "-t", "1", "--peer", "mlx-lm", "--peer", "metal-decode")
    pairs = [[record["arms"][c[side]] for side in ("arm", "peer")] for c in record["comparisons"]]
    assert [(ours["mode"], peer["engine"]) for ours, peer in pairs][:3] == [
        ("pipelined", "mlx-lm"),
        ("pipelined", "mlx-lm"),
        ("sync", "metal-decode"),
    ]
    assert {c["reason"] for c in record["comparisons"]} == {None}
    repacked, native = (each for each in record["arms"] if each["engine"] == "mlx-lm")
    assert native["label"].endswith("native 4-bit")
    # Four bits a weight, and a scale and a bias for each 64 of them.
    scale_bytes = 2 if native["device"] == "gpu" else 4
    expected = record["model"]["macs_per_token"] * (4 / 8 + 2 * scale_bytes / 64)
    assert native["streamed_bytes_per_token"] == pytest.approx(expected, rel=0.01)
    assert repacked["streamed_bytes_per_token"] > 1.1 * record["model"]["weight_bytes_per_token"]
    assert "more bytes a token than the file has" in str(record["warnings"])


@pytest.mark.parametrize(
    "changes",
    [
        {"tensors": {"output.weight": None}},
        {"tensors": {"rope_freqs.weight": np.linspace(1, 8, 32)}},
        {"config": replace(BLOCKY, architecture="qwen2")},
        {"config": replace(BLOCKY, architecture="qwen3")},
    ],
    ids=["tied", "RoPE factors", "qwen2", "qwen3"],
)
def test_mlx_lms_arm_computes_the_same_model(tmp_path, changes):
    from metal_decode.bench.peers.mlx_lm_arm import build_model

    path, tokens = write_gguf(tmp_path / "m.gguf", **{"config": BLOCKY, "kind": "Q4_K"} | changes), list(range(9))
    checkpoint = hub.open_checkpoint(path)
    theirs = build_model(checkpoint, MlxKernels())(mx.array([tokens]))[0]
    assert relative_error(theirs, logits_of(load_model(path, "reference"), tokens)) < TOLERANCES["mlx"]


@pytest.mark.llama_cpp_python
def test_llama_cpp_python_runs_with_and_without_flash_attention(mixed):
    record = cli_json("compare", mixed, *QUICK, "-p", "8", "-d", "8", "--peer", "llama-cpp-python")
    assert [each["flash_attention"] for each in record["arms"]] == [None, False, True]
    assert [pair["reason"] for pair in record["comparisons"]] == [None] * 4
    assert all(0 < each["mean_kl"] < 1e-2 and each["peak_memory_bytes"] for each in record["arms"])


@pytest.mark.llama_cpp_python
def test_llama_cpp_python_goes_back_to_its_depth_on_windows_and_recurrent_states(tmp_path):
    import llama_cpp

    from metal_decode.bench.peers.llama_cpp_arm import _Context

    for name in ("qwen35", "gpt-oss"):
        path = families.write(name, tmp_path / "m.gguf")
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        context, text = _Context(model, Workload(), 2048, False), list(range(260, 300)) * 25
        context.time_ns(0, text[:20], 20)
        context.save(20)
        context.time_ns(20, text, len(text))
        context.time_ns(20, [7], 1)
        assert relative_error(context.logits(-1), logits_of(load_model(path, "reference"), [*text[:20], 7])[-1]) < 1e-2


def test_the_mlx_lm_peer_refuses_a_family_that_it_would_not_build(tmp_path):
    for name, said in (("gemma3", "not gemma3"), ("mixtral", "takes dense")):
        assert said in refusal("compare", families.write(name, tmp_path / "m.gguf"), *QUICK, "--peer", "mlx-lm")


def test_mlx_lms_native_arm_is_the_same_model_quantized_again(tmp_path):
    from metal_decode.bench.peers.mlx_lm_arm import build_model, native_bits

    path, tokens = write_gguf(tmp_path / "m.gguf", BLOCKY, "Q8_0"), list(range(9))
    checkpoint = hub.open_checkpoint(path)
    assert native_bits(checkpoint) == 8
    theirs = build_model(checkpoint, MlxKernels(), 8)(mx.array([tokens]))[0]
    assert 0 < relative_error(theirs, logits_of(load_model(path, "reference"), tokens)) < 5e-2


def test_mlx_lm_frees_its_buffers_off_the_clock(tiny, monkeypatch):
    from metal_decode.bench.peers import mlx_lm_arm

    now = [0]
    monkeypatch.setattr(mx, "clear_cache", lambda: now.append(now[-1] + 1))
    monkeypatch.setattr(mlx_lm_arm, "time", SimpleNamespace(perf_counter_ns=lambda: now[-1]))
    (measured,) = mlx_lm_arm.measure(hub.open_checkpoint(tiny), Workload(n_gen=4, repetitions=2)).arms
    assert (measured.samples_ns, len(now) > 2) == ([0, 0], True)


@pytest.mark.slow
@pytest.mark.usefixtures("no_workers")
def test_more_threads_than_cores_is_no_win(native, tiny, tmp_path):
    binary, cores = fake_llama_bench(tmp_path, tiny), machine.cores()
    pairs = [
        cli_json("compare", tiny, *QUICK, "--llama-bench", binary, "-t", t)["comparisons"][0]
        for t in (cores, cores + 1)
    ]
    assert [pair["verdict"] == "invalid" for pair in pairs] == [False, True]
    assert f"exceed the machine's cores ({cores})" in pairs[1]["reason"]


@pytest.mark.usefixtures("no_workers")
def test_a_model_replaced_in_a_round_voids_that_round(tiny, tmp_path):
    path = shutil.copy(tiny, tmp_path / "m.gguf")
    twin = write_gguf(tmp_path / "twin.gguf", tensors={"output_norm.weight": np.ones(64)})
    swap = f"len((here / 'calls').read_text().splitlines()) == 2 and os.replace({str(twin)!r}, given['-m'])"
    binary = fake_llama_bench(tmp_path, path, also=swap)
    assert "changed while" in refusal("compare", path, *QUICK, "--llama-bench", binary, "-o", tmp_path / "r.json")
    assert finished_rounds(tmp_path / "r.json") == {0}


@pytest.mark.slow
@pytest.mark.usefixtures("no_workers")
@pytest.mark.parametrize("name", ["a,b/m,1.gguf", "mes modèles/été.gguf"])
def test_llama_bench_runs_a_model_whatever_its_path(tiny, tmp_path, name):
    (tmp_path / name).parent.mkdir()
    shutil.copy(tiny, tmp_path / name)
    record = cli_json("compare", tmp_path / name, *QUICK, "-t", "1", "--llama-bench", tool("llama-bench"))
    assert [(each["other_file"], each["other_settings"]) for each in record["arms"]] == [(None, [])] * 2


@pytest.mark.slow
@pytest.mark.usefixtures("no_workers")
def test_a_records_command_repeats_its_run(tiny, tmp_path, monkeypatch):
    held = tmp_path / ".lmstudio/models/owner/repo/m-F32.gguf"
    held.parent.mkdir(parents=True)
    shutil.copy(tiny, held)
    monkeypatch.setenv("HOME", str(tmp_path))
    binary = fake_llama_bench(tmp_path / "pin/bin", held)
    first = cli_json("compare", "owner/repo:F32", *QUICK, "--llama-bench", binary, "--timeout", "99")
    assert first["command"][2] == "owner/repo:F32"
    assert first["command"][-4:] == ["--llama-bench", "~/pin/bin/llama-bench", "--timeout", "99"]
    assert cli_json(*first["command"][1:])["command"] == first["command"]
    assert len(calls_of(binary)) >= 4


@pytest.mark.slow
@pytest.mark.usefixtures("no_workers")
def test_options_of_a_peer_that_does_not_run_get_a_warning(tiny):
    options = ("--llama-bench", "x", "--require-pin", "--flash-attention")
    errors = cli("compare", tiny, *QUICK, "--peer", "metal-decode", *options).stderr
    assert errors.count("has no effect without --peer llama-bench") == 3


@pytest.mark.slow
@pytest.mark.usefixtures("no_workers")
@pytest.mark.parametrize(
    "verb", [("bench", "-n", "2"), ("compare", *QUICK, "--peer", "metal-decode")], ids=lambda v: v[0]
)
def test_a_measurement_that_cannot_be_saved_is_still_printed(tiny, verb):
    if not Path("/dev/full").exists():
        pytest.skip("there is no /dev/full")
    result = cli(verb[0], tiny, *verb[1:], "--json", "-o", "/dev/full", status=1)
    assert "No space left" in result.stderr.splitlines()[-1]
    assert "incomplete" not in warning_codes(json.loads(result.stdout))


@pytest.mark.usefixtures("gpu")
def test_mlx_lms_peak_on_a_gpu_leaves_out_greater_depths(endless):
    from metal_decode.bench.peers import mlx_lm_arm

    work = Workload(n_gen=2, repetitions=1, depths=(600, 0))
    shallow, deep = mlx_lm_arm.measure(hub.open_checkpoint(endless), work).arms
    assert shallow.peak_memory_bytes < deep.peak_memory_bytes
