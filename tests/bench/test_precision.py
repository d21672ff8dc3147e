"""`compare --precision`: when it stops, that stopping early makes no false winners, and short turns."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from metal_decode.bench import rounds, runner, worker
from metal_decode.bench.peers.base import Runner
from metal_decode.bench.stopping import Schedule
from metal_decode.bench.workload import Measurement, Workload
from metal_decode.errors import SetupError
from metal_decode.results import comparison
from metal_decode.results.record import Comparison
from tests.records import arm, interleaved
from tests.support import ROOT, cli, cli_json, validate, warning_codes

QUICK = ("--peer", "metal-decode", "-n", "3", "-r", "2", "-t", "1")


@pytest.fixture
def clock(monkeypatch):
    """Each runner's turn takes 5 s, and a delay as long as it says."""
    now = SimpleNamespace(s=0.0)

    def sleep(seconds):
        now.s += seconds

    monkeypatch.setattr(rounds, "time", SimpleNamespace(monotonic=lambda: now.s, sleep=sleep))
    return now


def engines(clock, noise, advantage=1.0, **peer):
    def engine(name, factor, **changes):
        def run(number):
            clock.s += 5
            wobble = noise * (-1) ** number if name == "peer" else 0
            return Measurement([arm([17 * factor * (1 + wobble)], name, **changes)])

        return Runner(name, run)

    return [engine("metal-decode", 1), engine("peer", advantage, **peer)]


@pytest.mark.parametrize(
    ("noise", "max_time_s", "stopped", "n_rounds"),
    [(0.001, None, "precision reached", 6), (0.05, None, "precision reached", 14), (0.05, 95, "time up", 8)],
)
def test_it_runs_until_the_interval_is_narrow_or_the_time_is_up(clock, noise, max_time_s, stopped, n_rounds):
    """The differences are ±5%, so the half-width is t * 0.05 / sqrt(n - 1): 3.4% at 12 rounds and 3.0% at 14."""
    *earlier, last = interleaved(engines(clock, noise), precision=0.031, max_time_s=max_time_s)
    assert (last.precision.stopped, last.precision.rounds, last.precision.seconds) == (stopped, n_rounds, 10 * n_rounds)
    assert all("incomplete" in {w.code for w in record.warnings} for record in earlier)
    codes = {warning.code for warning in last.warnings}
    assert ("incomplete" in codes, "imprecise" in codes) == (False, stopped == "time up")


def test_it_does_not_go_on_for_a_pair_that_is_invalid(clock):
    assert interleaved(engines(clock, 0.3, device="cpu"), precision=0.03)[-1].precision.stopped == "no valid comparison"
    assert clock.s == 20


def test_a_delay_comes_between_turns_and_not_before_the_first(clock):
    interleaved(engines(clock, 0.0), rounds=2, delay_s=30)
    assert clock.s == 4 * 5 + 3 * 30


def simulated_verdict(random, offset_sd, advantage=1.0):
    """A machine that warms steadily and wanders, an offset for each process, and noise. A round takes 20 s."""
    level = np.cumsum(random.normal(random.normal(0, 0.003), 0.01, (30, 2)).ravel()).reshape(30, 2)
    level[1::2] = level[1::2, ::-1].copy()  # The order reverses each round.
    times = 17 * np.exp(level + random.normal(0, offset_sd, (30, 2)) + random.normal(0, 0.01, (30, 2))) * [1, advantage]
    for n_rounds in range(2, 31, 2):
        arms = [arm(times[:n_rounds, 0].tolist()), arm(times[:n_rounds, 1].tolist(), "peer")]
        estimate = comparison.speedup(*arms, "decode")
        verdict = comparison.verdict_of(estimate)
        pair = Comparison(arm=0, peer=1, speedup=estimate.value, interval=estimate.interval, verdict=verdict)
        so_far = SimpleNamespace(arms=arms, comparisons=[pair])
        if Schedule(precision=0.03).status(so_far, n_rounds, 20 * n_rounds, short_turns=False).stopped:
            break
    return verdict


@pytest.mark.slow
def test_stopping_early_names_a_winner_in_at_most_6_percent_of_equal_pairs():
    random, shares = np.random.default_rng(0), []
    for offset_sd in (0.01, 0.02, 0.035, 0.05):
        verdicts = [simulated_verdict(random, offset_sd) for _ in range(2000)]
        shares.append(1 - verdicts.count("inconclusive") / len(verdicts))
    assert max(shares) <= 0.06
    assert f"{min(shares):.1%} to {max(shares):.1%} of 2,000" in " ".join((ROOT / "docs/method.md").read_text().split())


def test_stopping_early_still_finds_a_real_advantage():
    random = np.random.default_rng(0)
    assert [simulated_verdict(random, 0.03, advantage=1.06) for _ in range(50)].count("faster") >= 47


ENGINE = """
import os, time
from metal_decode.bench import turns
from metal_decode.bench.workload import Measurement

def measure(checkpoint, workload):
    def note(what):
        with open(os.environ["TURNS"], "a") as log:
            print(workload.kernels, what, os.getpid(), file=log)

    for _ in range(workload.repetitions):
        turns.wait()
        note("start")
        if workload.kernels == "dies":
            os.kill(os.getpid(), 9)
        time.sleep(100 if workload.kernels == "hangs" else 0.1)
        note("end")
    return Measurement([])
"""


@pytest.fixture
def in_turns(tiny, tmp_path, monkeypatch):
    (tmp_path / "engine_in_turns.py").write_text(ENGINE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "log").touch()
    monkeypatch.setenv("TURNS", str(tmp_path / "log"))

    def run(timeout_s=60, **repetitions):
        workloads = {name: Workload(kernels=name, repetitions=n) for name, n in repetitions.items()}
        requests = [(name, worker.WorkerRequest("engine_in_turns", bytes(tiny), w)) for name, w in workloads.items()]
        return worker.run_in_turns(requests, timeout_s)

    return run, lambda: [line.split() for line in (tmp_path / "log").read_text().splitlines()]


@pytest.mark.slow
def test_loaded_engines_run_one_at_a_time_in_an_order_that_reverses(in_turns):
    run, log = in_turns
    assert len(run(a=3, b=4)) == 2
    assert [what for _, what, _ in log()] == ["start", "end"] * 7
    assert "".join(name for name, _, _ in log()[::2]) == "baabbab"
    assert len({pid for _, _, pid in log()}) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"), [("dies", "dies was killed by signal 9"), ("hangs", "hangs did not finish")]
)
def test_an_engine_that_dies_or_hangs_in_its_turn_is_named_and_no_process_is_left(in_turns, name, message):
    run, log = in_turns
    with pytest.raises(SetupError, match=message):
        run(timeout_s=6, **{name: 3, "a": 3})
    assert not any(psutil.pid_exists(int(pid)) for _, _, pid in log())


@pytest.mark.slow
def test_each_round_of_short_turns_has_new_processes_and_the_report_says_how_it_ended(native, tiny, tmp_path):
    path = tmp_path / "record.json"
    record = cli_json("compare", tiny, *QUICK, "-p", "4", "--precision", "0.00001", "--max-time", "1", "-o", path)
    validate(record)
    status = record["precision"]
    assert (status["rounds"], status["short_turns"], status["stopped"]) == (2, True, "time up")
    assert [(each["rounds"], len(each["steps"])) for each in record["arms"]] == [([0, 0, 1, 1], 12)] * 2
    assert record["command"][-4:] == ["--precision", "1e-05", "--max-time", "1"]
    assert "imprecise" in warning_codes(record)
    assert "2 rounds of short turns in" in cli("report", path).stdout


@pytest.mark.usefixtures("no_workers")
def test_engines_that_may_not_fit_together_run_one_after_another(native, tiny, monkeypatch):
    monkeypatch.setattr(runner.psutil, "virtual_memory", lambda: SimpleNamespace(available=500 << 20, total=8 << 30))
    result = cli("compare", tiny, *QUICK, "--max-time", "0.001", "--json")
    assert '"short_turns": false' in result.stdout
    assert "not in short turns: they may need 0.8 GB together, and 0.5 GB is free" in result.stderr


def test_a_number_of_rounds_and_a_precision_exclude_each_other(tiny):
    assert "leave out --rounds" in cli("compare", tiny, "--rounds", "4", "--precision", "0.03", status=2).stderr
