"""What the machine gives us, how it is probed, and whether it was quiet."""

import os
import subprocess
import sys
from collections import namedtuple
from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest

from metal_decode import engine
from metal_decode.bench import host, load_monitor
from metal_decode.engine import microbench
from metal_decode.profiler import doctor
from metal_decode.utils import machine
from tests.support import ROOT, cli, cli_json, warning_codes

V1 = "4:memory:/a/b\n1:cpu,cpuacct:/a/b\n0::/\n"


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/\n", {"cpu.max": "300000 100000", "memory.max": "1000"}, (3, 1000)),
        ("0::/a/b\n", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "99"}, (2, 99)),
        (V1, {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, (1, 2**40)),
        (V1, {"cpu,cpuacct/a/cpu.cfs_quota_us": "400", "cpu,cpuacct/a/cpu.cfs_period_us": "100"}, (4, 2**40)),
        (
            V1,
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1", "memory/a/b/memory.limit_in_bytes": "7"},
            (8, 7),
        ),
    ],
)
def test_cores_and_memory_follow_either_version_of_cgroups(tmp_path, monkeypatch, membership, limits, expected):
    for name, text in (limits | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "cpus", lambda: list(range(16)))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(os, "sysconf", lambda name: 2**20)
    assert (machine.cores(), machine.memory_bytes()) == expected


@pytest.mark.real_probes
@pytest.mark.parametrize(
    ("threads", "ours_s", "all_s", "loaded"),
    [(16, 150, 152, False), (16, 150, 160, True), (0, 10, 20, False), (0, 10, 40, True)],
)
def test_load_is_what_others_used_during_a_turn(monkeypatch, threads, ours_s, all_s, loaded):
    """Ten seconds on sixteen cores. One busy core matters only where every core computes."""
    now, cpu = [0], namedtuple("Cpu", "user idle")
    monkeypatch.setattr(
        load_monitor, "time", SimpleNamespace(monotonic=lambda: 10 * now[0], sleep=lambda seconds: None)
    )
    monkeypatch.setattr(load_monitor, "os", SimpleNamespace(times=lambda: (0, 0, ours_s * now[0], 0, 99)))
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [cpu(all_s * now[0] / 16, 99)] * 16)
    monkeypatch.setattr(machine, "cpus", lambda: list(range(16)))
    monkeypatch.setattr(machine, "cores", lambda: 16)
    watcher, now[0] = load_monitor.LoadMonitor(threads), 1
    watcher.sample()
    assert ("loaded_host" in {notice.code for notice in watcher.notices}) == loaded


@pytest.mark.slow
@pytest.mark.real_probes
def test_a_comparison_beside_busy_programs_is_invalid(tiny):
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    try:
        record = cli_json("compare", tiny, "-n", "2", "-r", "1", "--rounds", "1", "--peer", "metal-decode")
    finally:
        for process in busy:
            process.kill(), process.wait()
    assert "loaded_host" in warning_codes(record)
    assert [pair["verdict"] for pair in record["comparisons"]] == ["invalid"]


def test_swapping_gets_its_warning(monkeypatch):
    swaps = iter(SimpleNamespace(sin=size, sout=0, used=size) for size in (0, 1 << 30))
    monkeypatch.setattr(psutil, "swap_memory", lambda: next(swaps))
    watcher = load_monitor.LoadMonitor(1)
    watcher.sample()
    assert "swapping" in {notice.code for notice in watcher.notices}


def test_memory_counters_that_fail_cost_no_measurement(tiny, monkeypatch):
    def fail():
        raise RuntimeError("host_statistics64(HOST_VM_INFO64) syscall failed")

    monkeypatch.setattr(psutil, "swap_memory", fail)
    monkeypatch.setattr(psutil, "virtual_memory", fail)
    assert cli_json("bench", tiny, "-n", "2", "-r", "1")["host"]["memory_bytes"] > 0


@pytest.mark.real_probes
def test_a_chain_is_built_off_the_clock_warmed_up_and_timed_for_50_ms(monkeypatch):
    """On a made-up GPU: a link costs 1 ms to run and 5 ms to build, and the first run compiles."""
    now, lengths = [0.0], []

    def link(length):
        now[0] += 0.005
        return length + 1

    def run(length):
        now[0] += 0.001 * length + (0 if lengths else 9)
        lengths.append(length)

    monkeypatch.setattr(microbench, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(microbench, "mx", SimpleNamespace(eval=run))
    assert microbench.chain_s([link] * 3, 0) == pytest.approx(0.003)
    assert min(lengths[-6:]) >= 50


@pytest.mark.slow
def test_each_of_doctors_links_reads_the_one_before_it(native, monkeypatch):
    def chain_s(links, start):
        first = links[0](start)
        assert not mx.array_equal(links[0](first), first)
        return 1.0

    monkeypatch.setattr(microbench, "chain_s", chain_s)
    assert cli_json("doctor")["kernels"][0]["error"] is None
    assert {case[0] for case in doctor._CASES} == {"attention", "linear_add", "swiglu", "norm_linear"}


def test_the_gpus_probe_reads_the_bytes_that_it_counts(monkeypatch):
    def chain_s(links, start):
        assert mx.allclose(links[0](links[0](start)), start), "a chain of any length stays finite"
        return start.size**2 * 4 / 123e9

    monkeypatch.setattr(microbench, "chain_s", chain_s)
    assert host.read_gb_per_s("gpu", 1) == pytest.approx(123)


def test_the_probe_comes_before_the_weights_and_its_failure_costs_only_its_figure(tiny, monkeypatch):
    events, load = [], engine.load

    def probe(device, threads):
        events.append("probe")
        raise MemoryError("no room")

    monkeypatch.setattr(host, "read_gb_per_s", probe)
    monkeypatch.setattr(engine, "load", lambda *given, **named: events.append("load") or load(*given, **named))
    result = cli("bench", tiny, "-n", "2", "-r", "1")
    assert events == ["probe", "load", "probe"]
    assert "ms/token" in result.stdout
    assert "could not be measured: no room" in result.stderr


def test_a_gpus_peak_leaves_out_the_checks(tiny, gpu, monkeypatch):
    checked = engine.Engine.self_test
    monkeypatch.setattr(engine.Engine, "self_test", lambda *given: mx.eval(mx.ones(50_000_000) + 1) or checked(*given))
    mx.clear_cache()
    before = mx.get_active_memory()
    (arm,) = cli_json("bench", tiny, "-n", "2", "-r", "1", "--mode", "sync")["arms"]
    assert 0 < arm["peak_memory_bytes"] - before < 100_000_000


def test_a_record_from_a_checkout_names_its_commit():
    if not (ROOT / ".git").exists():
        pytest.skip("this copy of the project is not a git checkout")
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert host.describe("cpu", 1).commit.removesuffix("-modified") == head[:12]
