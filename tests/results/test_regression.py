import csv
import io
import json
import math
from dataclasses import replace

import pytest
from scipy import stats

from metal_decode.results import storage
from metal_decode.results.regression import judge
from metal_decode.utils.diagnostics import Notice
from tests.records import HOST, OPENCHAT, arm, record, saved
from tests.support import cli, refusal

QUIET = [10, 10.02, 9.98, 10.01]


@pytest.fixture
def gate(tmp_path):
    def run(new, old, *options, status=0):
        paths = saved(tmp_path, record(arm(new))), saved(tmp_path, record(arm(old)), "old.json")
        return cli("report", paths[0], "--baseline", paths[1], *options, status=status)

    return run


def test_a_twofold_slowdown_in_two_noisy_rounds_passes_only_without_strict(gate):
    assert "cannot tell" in gate([16, 24], [8, 12]).stderr
    failed = gate([16, 24], [8, 12], "--strict", status=1)
    assert "may be more than 3.0% slower" in failed.stderr.splitlines()[-1]
    assert "Gate: cannot tell" in failed.stdout


@pytest.mark.parametrize(
    ("factor", "outcome", "status"), [(1.0, "passed", 0), (1.02, "passed", 0), (0.5, "passed", 0), (1.1, "slower", 1)]
)
def test_quiet_rounds_decide_and_every_format_has_the_outcome(gate, factor, outcome, status):
    def run(*options):
        return gate([ms * factor for ms in QUIET], QUIET, "--strict", *options, status=status).stdout

    found = json.loads(run("--json"))
    assert (found["gate"]["outcome"], found["gate"]["passed"], len(found["records"])) == (outcome, not status, 1)
    assert found["gate"]["changes"][0]["speedup"] == pytest.approx(1 / factor)
    assert all(f"Gate: {outcome}" in run("--format", form) for form in ("md", "html"))
    assert next(csv.DictReader(io.StringIO(run("--format", "csv"))))["gate_outcome"] == outcome


def test_the_smallest_slowdown_is_where_the_verdict_turns(gate):
    noisy = [10, 11, 9.5, 10.4, 9.1]

    def change(slowdown):
        new = [ms / (1 - slowdown) for ms in noisy]
        return json.loads(gate(new, noisy, "--json", "--tolerance", "1").stdout)["gate"]["changes"][0]

    smallest = change(0)["smallest_slowdown"]
    max_rollback = stats.ttest_ind(noisy, noisy, equal_var=False).confidence_interval().high
    assert smallest == pytest.approx(1 - math.exp(-max_rollback / 10))
    assert [change(smallest * share)["verdict"] for share in (0.99, 1.01)] == ["inconclusive", "slower"]


def test_strict_fails_on_work_that_the_baseline_lacks(tmp_path):
    new, old = saved(tmp_path, record(arm(QUIET), arm(QUIET, depth=9))), saved(tmp_path, record(arm(QUIET)), "old.json")
    cli("report", new, "--baseline", old)
    assert "at least one timing" in refusal("report", new, "--baseline", old, "--strict")


def test_another_install_is_judged_in_pairs(tmp_path):
    drift = [10, 14, 19, 12]
    old = arm(drift, control=True, build="abc", label="old")
    slower = saved(tmp_path, record(arm([1.1 * ms for ms in drift]), old))
    assert "Gate: slower" in cli("report", slower).stdout
    assert all(
        "significantly slower" in refusal("report", slower, *how) for how in (["--strict"], ["--tolerance", "0.05"])
    )
    cli("report", saved(tmp_path, record(arm(drift), old)), "--strict")
    unlike = saved(tmp_path, record(arm(drift, kernels="other"), old))
    assert "Gate: cannot tell" in cli("report", unlike, "--strict", status=1).stdout


def test_without_a_gate(tmp_path):
    path = saved(tmp_path, record(arm(QUIET)))
    assert json.loads(cli("report", path, "--json", "-o", tmp_path / "r.md").stdout)["gate"] is None
    assert (tmp_path / "r.md").exists()
    assert "nothing to judge" in refusal("report", path, "--strict")


def test_a_sweep_against_itself_pairs_each_arm_with_its_own(tmp_path):
    prefill = {"n_prompt": 4, "prefill_samples_ns": [9, 9, 9, 10]}
    slow = prefill | {"prefill_samples_ns": [19, 19, 19, 20], "n_gen": 16}
    path = saved(tmp_path, record(arm(QUIET), arm([2 * ms for ms in QUIET], **prefill), arm(QUIET, **slow)))
    changes = json.loads(cli("report", path, "--baseline", path, "--json").stdout)["gate"]["changes"]
    assert [change["speedup"] for change in changes] == [1] * 5


def test_strict_fails_on_work_that_only_the_baseline_has(tmp_path):
    new, old = saved(tmp_path, record(arm(QUIET))), saved(tmp_path, record(arm(QUIET), arm(QUIET, depth=9)), "old.json")
    assert "only in the baseline" in cli("report", new, "--baseline", old).stderr
    assert "at least one timing" in refusal("report", new, "--baseline", old, "--strict")


@pytest.mark.parametrize("factor", [0.5, 0.97, 0.99, 1.0, 1.01, 1.025])
def test_the_gate_passes_exactly_when_the_intervals_low_end_clears_the_tolerance(factor):
    noisy = [10, 10.2, 9.8, 10.18, 9.82]
    max_rollback = stats.ttest_ind(noisy, noisy, equal_var=False).confidence_interval().high / 10
    found = judge([record(arm([ms * factor for ms in noisy]))], [record(arm(noisy))], 0.03, strict=True)
    assert found.outcome == ("passed" if math.exp(-max_rollback) / factor >= 0.97 else "cannot tell")


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"host": replace(HOST, chip="older chip")}, "another chip"),
        ({"model": replace(OPENCHAT, sha256="b")}, "another file"),
        ({"model": replace(OPENCHAT, name="other")}, "another file"),
        ({"warnings": [Notice("loaded_host", "Busy.")]}, "loaded"),
        ({"warnings": [Notice("swapping", "Swapped.")]}, "swapped"),
        ({"warnings": [Notice("low_power", "Low.")]}, "Low Power Mode"),
        ({"arms": [arm(QUIET, kernels="reference")]}, "the reference kernels"),
        ({"warnings": [Notice("incomplete", "Only 1 of 2 rounds finished.")]}, "1 of 2 rounds"),
    ],
)
def test_the_gate_says_why_it_cannot_tell(tmp_path, side, changes, named):
    records = [record(arm(QUIET), model=replace(OPENCHAT, sha256="a"))] * 2
    records[side] = replace(records[side], **changes)
    new, old = (saved(tmp_path, each, f"{index}.json") for index, each in enumerate(records))
    assert named in refusal("report", new, "--baseline", old, "--strict")


def test_strict_fails_on_a_file_that_is_cut_off(tmp_path):
    twins = record(arm(QUIET), arm(QUIET, control=True, build="abc", label="old"))
    (tmp_path / "cut.json").write_text(storage.list_to_json([twins, twins])[:-200])
    assert "cut.json is cut off" in refusal("report", tmp_path / "cut.json", "--strict")


def test_strict_fails_on_a_model_that_has_no_old_install_beside_it(tmp_path):
    twins = record(arm(QUIET), arm(QUIET, control=True, build="abc", label="old"))
    (tmp_path / "both.json").write_text(storage.list_to_json([twins, record(arm(QUIET))]))
    assert "has no --peer metal-decode" in refusal("report", tmp_path / "both.json", "--strict")


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({"mean_kl": 5e-3, "peak_memory_bytes": 11 * 10**8}, "passed"),
        ({"mean_kl": 0.9}, "less accurate"),
        ({"mean_kl": 0.03, "kl_positions": 16}, "passed"),
        ({"peak_memory_bytes": 4 * 10**9}, "more memory"),
    ],
)
def test_the_gate_opens_the_report_and_also_judges_accuracy_and_memory(tmp_path, changes, outcome):
    old = arm(QUIET, mean_kl=2.7e-3, kl_positions=128, peak_memory_bytes=10**9)
    new_path = saved(tmp_path, replace(record(replace(old, **changes)), host=replace(HOST, commit="new123")))
    old_path = saved(tmp_path, replace(record(old), host=replace(HOST, commit="old456")), "old.json")
    text = cli("report", new_path, "--baseline", old_path, status=int(outcome != "passed")).stdout
    title, _, headline, *_ = text.splitlines()
    assert title == f"## Gate: {outcome}" and "new123" in headline and "old456" in headline
    twins = saved(tmp_path, record(replace(old, **changes), replace(old, control=True, build="abc")))
    assert json.loads(cli("report", twins, "--json").stdout)["gate"]["outcome"] == outcome


def test_a_baseline_of_other_work_is_told_by_the_one_setting_that_differs(tmp_path):
    new, old = saved(tmp_path, record(arm(QUIET))), saved(tmp_path, record(arm(QUIET, n_gen=16)), "old.json")
    assert "other work: -n is 32 here and 16 there;" in refusal("report", new, "--baseline", old)


def test_a_run_is_judged_only_against_the_baseline_of_its_own_cache_type(tmp_path):
    plain, quantized = record(arm(QUIET)), record(arm([ms / 2 for ms in QUIET], cache_type="q8_0"))
    new, faster, both = saved(tmp_path, plain), saved(tmp_path, quantized, "faster.json"), tmp_path / "both.json"
    both.write_text(json.dumps([storage.to_data(each) for each in (plain, quantized)]))
    assert "1.000x the baseline's speed" in cli("report", new, "--baseline", both).stderr
    assert "--cache-type is f16 here and q8_0 there" in refusal("report", new, "--baseline", faster)
