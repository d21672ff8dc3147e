from dataclasses import replace

import numpy as np
import pytest
from scipy import stats as scipy_stats

from metal_decode.bench.peers.base import Runner
from metal_decode.bench.workload import Measurement
from metal_decode.results import storage
from metal_decode.results.record import SplitStep
from metal_decode.results.render import render
from metal_decode.utils.diagnostics import Check
from tests.records import arm, interleaved, record
from tests.support import ROOT

OURS, THEIRS = [15.0, 15.3, 14.8, 15.1], [17.2, 17.3, 16.7, 17.4]


def codes(result):
    return {warning.code for warning in result.warnings}


def test_the_published_figures_follow_from_the_published_time():
    (summary,) = record(arm([17.086], "llama-bench")).arms
    assert summary.gmac_per_s == pytest.approx(416.1, abs=0.1)
    assert summary.gb_per_s == pytest.approx(238.0, abs=0.05)
    assert summary.peak_bandwidth_share == pytest.approx(0.595, abs=0.001)
    assert summary.read_bandwidth_share == pytest.approx(0.7, abs=0.001)


def test_rates_come_from_the_mean_time_and_cov_uses_n_minus_1():
    (summary,) = record(arm([10, 30])).arms
    assert summary.tokens_per_s == pytest.approx(50)
    assert summary.cov == pytest.approx(200**0.5 / 20)


@pytest.mark.parametrize("interleaved", [True, False])
def test_the_interval_equals_scipys(interleaved):
    peer = arm(THEIRS, "llama-bench", **({} if interleaved else {"rounds": []}))
    result = record(peer, arm(OURS))
    relative = THEIRS / np.mean(THEIRS), OURS / np.mean(OURS)
    ratio = np.mean(THEIRS) / np.mean(OURS)
    test = scipy_stats.ttest_rel(*relative) if interleaved else scipy_stats.ttest_ind(*relative, equal_var=False)
    (pair,) = result.comparisons
    assert (pair.arm, pair.peer, pair.verdict, pair.interleaved) == (0, 1, "faster", interleaved)
    assert pair.interval == pytest.approx(ratio * np.exp(test.confidence_interval()))
    assert ("not_interleaved" in codes(result)) != interleaved


def test_a_stall_counts_in_the_speed_up_as_it_does_in_the_table():
    result = record(arm([1] * 19 + [15]), arm([1.69] * 20, "llama-bench"))
    assert result.comparisons[0].speedup == pytest.approx(1.69 / 1.7)
    assert result.comparisons[0].verdict == "inconclusive"


def test_one_round_gives_no_verdict_however_many_repetitions():
    result = record(arm(OURS, rounds=[0] * 4), arm(THEIRS, "llama-bench", rounds=[0] * 4))
    assert (result.comparisons[0].verdict, result.comparisons[0].interval) == ("inconclusive", None)


def simulated_verdicts(advantage, runs_count):
    """Through the real round loop: a machine that warms steadily and wanders, and noise for each process."""
    random, verdicts = np.random.default_rng(0), []
    for _ in range(runs_count):
        level = np.cumsum(random.normal(random.normal(0, 0.01), 0.01, 12)).tolist()

        def simulated(engine, factor, level=level):
            def run(number):
                times = 17 * factor * np.exp(level.pop(0) + random.normal(0, 0.02) + random.normal(0, 0.02, 3))
                return Measurement([arm(times.tolist(), engine)])

            return Runner(engine, run)

        *_, last = interleaved([simulated("metal-decode", 1), simulated("peer", advantage)], rounds=6)
        verdicts.append(last.comparisons[0].verdict)
    return verdicts


@pytest.mark.slow
def test_equal_arms_seldom_get_a_winner():
    verdicts = simulated_verdicts(1.0, 1000)
    share = 1 - verdicts.count("inconclusive") / len(verdicts)
    assert f"{share:.1%} of 1,000 verdicts" in " ".join((ROOT / "docs/method.md").read_text().split())
    assert share <= 0.055


def test_a_real_advantage_is_found():
    assert simulated_verdicts(1.1, 100).count("faster") > 90


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        ({}, {"device": "cpu"}, "on the GPU and llama-bench on the CPU"),
        ({}, {"other_file": "other.gguf"}, "files differ"),
        ({}, {"n_gen": 16}, "token count differs"),
        ({}, {"depth": 512}, "depth differs"),
        ({}, {"cache_type": "q8_0"}, "cache type differs"),
        ({"width": 4}, {}, "width differs"),
        ({"mode": "pipelined"}, {}, "mode differs"),
        ({"device": "cpu", "threads": 2}, {"device": "cpu", "threads": 1}, "thread count differs"),
        ({"checks": [Check("swiglu", 0.5, 0.01, False)]}, {}, "correctness check"),
        ({"device": "cpu", "threads": 2}, {"device": "cpu", "threads": 1, "engine": "mlx-lm"}, "thread count differs"),
        ({"checks": []}, {}, "correctness check"),
        (
            {"device": "cpu", "threads": 8},
            {"device": "cpu", "missing_instructions": ["AVX2"]},
            "without this CPU's AVX2",
        ),
    ],
)
def test_an_unfair_pair_is_invalid_and_never_shown_as_a_win(ours, theirs, reason):
    result = record(arm(OURS, **ours), arm(THEIRS, **{"engine": "llama-bench"} | theirs))
    (pair,) = result.comparisons
    assert (pair.verdict, pair.speedup > 1) == ("invalid", True)
    for form in ("md", "csv"):
        text = render([result], form)
        assert reason in text
        assert "faster" not in text
        assert f"{pair.speedup:.4f}"[:5] not in text


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([17.0, 17.1, 16.9, 17.0, 17.1, 17.0], set()),
        ([17.0, 17.1, 19.0, 17.0, 17.1, 17.0], {"outliers"}),
        ([17.0, 17.3, 17.6, 18.0, 18.3, 18.6], {"drift"}),
        ([15.0, 19.0, 17.0, 17.0, 19.0, 15.0], {"high_cov"}),
    ],
)
def test_noise_gets_the_warning_that_fits(times, expected):
    assert codes(record(arm(times))) == expected


def test_the_statement_has_the_runs_thread_counts_and_the_controls_answer():
    control = arm([ms * 1.2 for ms in THEIRS], "llama-bench", threads=1, control=True)
    statement = record(arm(OURS), arm(THEIRS, "llama-bench", threads=6), control).thread_asymmetry
    for part in (
        "on 1 CPU thread;",
        "given 6 CPU threads",
        "not like for like",
        "1.200 times as fast",
        "more threads help",
    ):
        assert part in statement
    assert "unmeasured" in record(arm(OURS), arm(THEIRS, "llama-bench")).thread_asymmetry


def test_the_gaps_keys_remain_and_a_report_shows_our_own_split():
    ours = arm([15, 15], split_steps=[SplitStep(2_000_000, 14_000_000)] * 2)
    (pair,) = record(ours, arm([17, 17], "llama-bench")).comparisons
    assert (pair.device_gain_ms, pair.orchestration_gain_ms) == pytest.approx((3, -1))
    text = render([record(ours, arm([17, 17], "llama-bench"))], "md")
    assert (" gain" in text, "| faster | 14.000 | 2.000 |" in text) == (False, True)
    (pair,) = record(ours, replace(ours, control=True)).comparisons
    assert (pair.device_gain_ms, pair.orchestration_gain_ms) == (0, 0)


def test_a_device_time_above_the_whole_steps_is_not_clamped_and_the_table_names_its_source(tmp_path):
    steps = [SplitStep(-1_000_000, 16_000_000)] * 2
    whole = record(arm([15, 15], split_steps=steps, device_time_source="a sundial"), arm([17, 17], "llama-bench"))
    (pair,) = whole.comparisons
    assert (pair.device_gain_ms, pair.orchestration_gain_ms) == pytest.approx((1, 1))
    assert "Device time: a sundial." in render([whole], "md")
    (tmp_path / "record.json").write_text(storage.to_json(whole))
    assert storage.load([tmp_path / "record.json"])[0].arms[0].orchestration_ms == -1
