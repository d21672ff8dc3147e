import getpass
import json
import os
import plistlib
import statistics
from types import SimpleNamespace

import mlx.core as mx
import pytest

from metal_decode import engine
from metal_decode.bench import macos, runner
from metal_decode.engine.select_kernels import KernelSelection
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.model import Model
from metal_decode.profiler import doctor
from metal_decode.results import parsing
from metal_decode.results.render import render
from metal_decode.runtime import timer
from tests.sets import FACTORIES
from tests.support import cli, cli_json, refusal, validate


def test_the_record_holds_raw_steps_and_what_follows_from_them(mixed, tmp_path):
    record = cli_json("bench", mixed, "-n", "5", "-r", "3", "-p", "9", "-d", "0,20", "-o", tmp_path / "r.json")
    validate(record)
    assert json.loads((tmp_path / "r.json").read_text()) == record
    assert [(a["mode"], a["depth"]) for a in record["arms"]] == [(m, d) for d in (0, 20) for m in ("sync", "pipelined")]
    for arm in record["arms"]:
        totals = [step["build_ns"] + step["submit_ns"] + step["wait_ns"] for step in arm["steps"]]
        assert [sum(totals[at : at + 5]) for at in (0, 5, 10)] == arm["samples_ns"]
        assert arm["ms_per_token"] == pytest.approx(statistics.mean(totals) / 1e6)
        assert arm["gb_per_s"] == pytest.approx(record["model"]["weight_bytes_per_token"] / statistics.mean(totals))
        assert arm["step_cov"] == pytest.approx(statistics.stdev(totals) / statistics.mean(totals))
        assert arm["step_p50_ms"] == pytest.approx(statistics.median(totals) / 1e6)
        assert min(arm["device_ms"], arm["orchestration_ms"], arm["peak_memory_bytes"]) > 0
        assert [check["passed"] for check in arm["checks"]] == [True] * 9
        assert len(arm["prefill_samples_ns"]) == (3 if arm["mode"] == "sync" else 0)
    assert str(mixed.parent) not in json.dumps(record)
    assert f"/{getpass.getuser()}" not in json.dumps(record)


@pytest.mark.parametrize("mode", ["sync", "pipelined"])
def test_n_tokens_are_timed_over_n_steps_at_the_asked_depth(tiny, monkeypatch, mode):
    """With a clock that only a forward pass moves."""
    now, positions, forward = [0], [], Model.__call__

    def counted(self, feed, **options):
        now[0] += 1_000_000
        positions.append(feed[0].length)
        return forward(self, feed, **options)

    monkeypatch.setattr(Model, "__call__", counted)
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter_ns=lambda: now[0], thread_time_ns=lambda: 0))
    (arm,) = cli_json("bench", tiny, "-n", "7", "-r", "2", "-d", "30", "--mode", mode)["arms"]
    assert arm["samples_ns"] == [7_000_000] * 2
    assert min(positions[-7:]) >= 30


def test_the_table_names_cpu_time_as_such(native, tiny):
    table = cli("bench", tiny, "-n", "2", "-r", "2").stdout
    for word in ("ms/token", "GB/s", "GMAC/s", "p99", "orchestration", "CPU kernels ms", "Thread-count asymmetry"):
        assert word in table
    assert "GPU ms" not in table


def test_nothing_is_timed_on_kernels_that_fail_their_check(tiny, monkeypatch):
    monkeypatch.setattr(MlxKernels, "rope", lambda self, x, rope, at: x)
    assert "nothing was timed" in refusal("bench", tiny, "--kernels", "mlx")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["-n", "0"], "nothing to time"),
        (["-r", "0"], "-r is 0; it must be at least 1"),
        (["--width", "0"], "--width is 0; it must be at least 1"),
        (["--width", "2", "--mode", "pipelined"], "only the sync mode"),
        (["-t", "0"], "thread count is 0"),
        (["-d", "60"], "needs 94 positions at depth 60, and the model's context holds 64"),
        (["-p", "65"], "needs 65 positions"),
    ],
)
def test_an_impossible_workload_gives_both_numbers(tiny, options, named):
    assert named in refusal("bench", tiny, *options)


def test_a_record_is_not_overwritten_unasked(tiny, tmp_path):
    path = tmp_path / "record.json"
    path.write_text("precious")
    assert "--force" in refusal("bench", tiny, "-o", path)
    assert path.read_text() == "precious"
    cli("bench", tiny, "-n", "1", "-r", "1", "-o", path, "--force")
    validate(json.loads(path.read_text()))


def client(pid, *times):
    return {"IOUserClientCreator": f"pid {pid}, Python", "AppUsage": [{"accumulatedGPUTime": t} for t in times]}


@pytest.mark.parametrize(
    ("clients", "expected"),
    [
        ([client(os.getpid(), 5, 7), client(os.getpid()), client(os.getpid(), 1), client(f"{os.getpid()}1", 99)], 13),
        ([client(1, 99), {"IOObjectClass": "other"}], None),
        (b"", None),
        (b"<?xml version='1.0'?><plist><array>", None),
    ],
)
def test_the_gpu_counter_sums_this_processs_clients(monkeypatch, clients, expected):
    """The listing is made up, after public descriptions of ioreg's."""
    listing = clients if isinstance(clients, bytes) else plistlib.dumps([{"IORegistryEntryChildren": clients}])
    monkeypatch.setattr(macos, "output_of", lambda *command: listing)
    assert macos.gpu_time_ns() == expected


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([b"Now drawing from 'AC Power'\n", b" lowpowermode         0\n powermode 2\n", b"com.apple.x 0\n"], []),
        (
            [b"Now drawing from 'Battery Power'\n", b" sleep 1\n lowpowermode         1\n", b"com.apple.x 2\n"],
            ["battery", "low_power", "thermal"],
        ),
        ([b""] * 3, []),
    ],
)
def test_a_macs_power_state_gets_its_warnings(monkeypatch, answers, expected):
    monkeypatch.setattr(macos, "output_of", lambda *command: answers.pop(0))
    assert [notice.code for notice in macos.power_notices()] == expected


@pytest.mark.parametrize(
    ("chip", "cores", "peak"), [("Apple M1 Max", 10, 400), ("Apple M4 Max", 14, 410), ("AMD EPYC", 2, None)]
)
def test_peak_bandwidth_is_given_only_for_a_known_chip(chip, cores, peak):
    assert macos.peak_gb_per_s(chip, cores) == peak


@pytest.mark.slow
def test_doctor_checks_and_times_each_kernel(request, monkeypatch):
    if not mx.metal.is_available():
        request.getfixturevalue("native")
    report = cli_json("doctor")
    assert report["passed"]
    assert report["host"]["read_gb_per_s"] > 0
    assert all("q8_0 KV cache" in str(kernels["checks"]) for kernels in report["kernels"])
    assert [len(kernels["speeds"]) for kernels in report["kernels"]] in ([8], [8, 8, 8])
    assert all(speed["gb_per_s"] > 0 for kernels in report["kernels"] for speed in kernels["speeds"])


@pytest.mark.slow
@pytest.mark.metal
def test_doctor_on_a_mac_reports_what_the_compiler_said_and_goes_on(gpu, monkeypatch):
    monkeypatch.setattr("metal_decode.kernels.metal.source._text", lambda name: "not_metal();\n")
    monkeypatch.setattr(doctor, "_CASES", (("norm_linear", "Q6_K", ((259, 256),)),))
    report = cli_json("doctor", status=1)
    metal, stock, normal_form = report["kernels"]
    assert "matvec form: normal" in normal_form["detail"]
    assert (stock["kv_cache_copies"] >= 0, bool(report["gpu_timestamps"])) == (True, True)
    assert "error:" in metal["error"]
    assert (stock["name"], stock["error"], stock["speeds"][0]["check"]["passed"]) == ("mlx", None, True)


def test_passes_of_each_width_are_timed_on_every_kernel_set(tiny, kernel_set, monkeypatch):
    """With a clock on which a pass costs 1 ms, and 1 more for each token."""
    now, passes, forward = [0], [], Model.__call__

    def counted(self, feed, **options):
        logits = forward(self, feed, **options)
        now[0] += 1_000_000 * (1 + len(feed[1]))
        passes.append((feed[0].length, len(feed[1]), logits.shape[0]))
        return logits

    monkeypatch.setattr(Model, "__call__", counted)
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter_ns=lambda: now[0], thread_time_ns=lambda: 0))
    for module in (engine, runner):
        monkeypatch.setattr(module, "select_kernels", lambda *given: KernelSelection(FACTORIES[kernel_set]()))
    record = cli_json(
        "bench", tiny, "-n", "4", "-r", "2", "-d", "9", "--width", "1,3", "--width", "8", "--mode", "sync"
    )
    assert [(a["width"], a["n_gen"], a["ms_per_token"]) for a in record["arms"]] == [
        (1, 4, 2),
        (3, 6, 4 / 3),
        (8, 8, 9 / 8),
    ]
    assert record["arms"][2]["gb_per_s"] == pytest.approx(record["model"]["weight_bytes_per_token"] / 9e6)
    assert {(15, 3, 3), (17, 8, 8)} <= set(passes)
    table = render(parsing.parse(json.dumps(record), "it").records, "md")
    assert "| metal-decode, width 8, depth 9 | 9.000 | 4.50 (4.50 to 4.50) |" in table
