"""`--peer-args`, `--peer-model` and `bench --rounds`; and the bandwidth probe between timings."""

import json

import pytest

from metal_decode import hub
from metal_decode.bench import host, worker
from metal_decode.results.render import render
from tests.fakes import calls_of, fake_llama_bench
from tests.records import arm, record
from tests.support import cli, cli_json, refusal, validate, warning_codes

pytestmark = pytest.mark.usefixtures("native", "no_workers")
QUICK = ("-n", "3", "-r", "2", "-t", "1", "--rounds", "2")


def test_our_second_arm_takes_other_kernels_and_gets_a_verdict_but_no_gate(tiny, tmp_path):
    path = tmp_path / "record.json"
    result = cli_json(
        "compare", tiny, *QUICK, "--peer", "metal-decode", "--peer-args", "--kernels reference", "-o", path
    )
    validate(result)
    assert [(each["label"], each["kernels"]) for each in result["arms"]] == [
        ("metal-decode", "cpu"),
        ("metal-decode with --kernels reference", "reference"),
    ]
    assert (result["comparisons"][0]["reason"], "peer_args" in warning_codes(result)) == (None, True)
    assert cli_json("report", path)["gate"] is None


def test_llama_benchs_arguments_replace_ours_and_name_no_folder_in_the_record(tiny, tmp_path):
    binary = fake_llama_bench(tmp_path / "bin", tiny, also='row["n_ubatch"] = int(given["--ubatch-size"])')
    words = f"--ubatch-size 64 -fa 1 --lora {tmp_path}/adapter"
    result = cli_json("compare", tiny, *QUICK, "--llama-bench", binary, "--peer-args", words)
    assert [call[-6:] for call in calls_of(binary)] == [words.split()] * 2
    assert ("-ub" in calls_of(binary)[0], calls_of(binary)[0].count("-fa")) == (False, 1)
    peer = result["arms"][1]
    assert (peer["other_settings"], peer["peer_args"]) == (["n_ubatch=64"], "--ubatch-size 64 -fa 1 --lora adapter")
    assert result["comparisons"][0]["reason"] is None
    assert str(tmp_path) not in json.dumps(result)


def test_arguments_do_not_excuse_fewer_threads_for_another_engine(tiny, tmp_path):
    binary = fake_llama_bench(tmp_path / "bin", tiny)
    result = cli_json("compare", tiny, *QUICK, "--llama-bench", binary, "--peer-args", "-t 2")
    assert "thread count differs" in result["comparisons"][0]["reason"]


@pytest.mark.parametrize(
    ("peer", "words", "message"),
    [
        ("llama-bench", "--n-gen 8", "compare sets llama-bench's -n itself"),
        ("llama-bench", "-ot 'open", "No closing quotation"),
        ("metal-decode", "-n 8", "give --kernels, --cache-type or -t"),
        ("metal-decode", "--kernels metal", "need an Apple GPU"),
    ],
)
def test_arguments_that_cannot_work_are_refused_before_any_round(tiny, peer, words, message, monkeypatch):
    monkeypatch.setattr(worker, "run", lambda *given: pytest.fail("a round ran"))
    assert message in refusal("compare", tiny, "--peer", peer, "--peer-args", words)


def test_two_files_race_each_with_its_own_bytes_and_the_report_says_what_the_ratio_is(tiny, mixed, tmp_path):
    result = cli_json("compare", tiny, *QUICK, "--peer-model", mixed, "-o", tmp_path / "record.json")
    validate(result)
    for each, path in zip(result["arms"], (tiny, mixed), strict=True):
        weight_bytes = hub.open_checkpoint(path).weight_bytes_per_token
        assert each["gb_per_s"] * each["ms_per_token"] * 1e6 == pytest.approx(weight_bytes)
    assert result["arms"][1]["kv_bytes_per_token"] != result["arms"][0]["kv_bytes_per_token"]
    assert (result["arms"][1]["label"], result["comparisons"][0]["reason"]) == ("metal-decode on mixed", None)
    report = cli("report", tmp_path / "record.json").stdout
    assert ("as a ratio of files, not of engines" in report, "Gate" in report) == (True, False)


def test_bench_in_rounds_gives_the_gate_processes_as_samples_and_one_process_is_named(tiny, tmp_path, monkeypatch):
    workers, run = [], worker.run
    monkeypatch.setattr(worker, "run", lambda *given: workers.append(given) or run(*given))
    in_rounds, alone = tmp_path / "rounds.json", tmp_path / "alone.json"
    result = cli_json("bench", tiny, *QUICK, "-o", in_rounds)
    assert ([each["rounds"] for each in result["arms"]], len(workers)) == ([[0, 0, 1, 1]] * 2, 2)
    assert (result["command"][1], result["command"][-2:]) == ("bench", ["--rounds", "2"])
    cli("bench", tiny, *QUICK[:-2], "-o", alone)
    for path in (in_rounds, alone):
        assert ("A record of one process" in cli("report", path, "--baseline", path).stdout) == (path == alone)


@pytest.mark.parametrize(
    ("command", "rates"), [(("compare", "--peer", "metal-decode", *QUICK[:-1], "3"), 3), (("bench",), 2)]
)
def test_the_bandwidth_is_the_mean_of_probes_between_the_timings(tiny, command, rates, monkeypatch):
    probes = iter([20.0, 22.0, 24.0])
    monkeypatch.setattr(host, "read_gb_per_s", lambda device, threads: next(probes))
    facts = cli_json(command[0], tiny, *command[1:])["host"]
    assert [rate for _, rate in facts["read_probes"]] == [20.0, 22.0, 24.0][:rates]
    assert facts["read_interval"][0] < facts["read_gb_per_s"] == 19 + rates < facts["read_interval"][1]


def test_a_share_above_the_bandwidth_is_shown_without_its_figure_or_a_guess_at_the_cause():
    """openchat's 4.07 GB in 11 ms is 370 GB/s: 109% of the 340 that were read, and 92% of the peak."""
    assert "| over 100% | 92% |" in render([record(arm([11, 11]))], "md")


def test_other_kernels_for_the_peer_get_the_users_threads_and_not_those_of_our_own_kernels(tiny):
    peer = "--peer", "metal-decode", "--peer-args", "--kernels cpu"
    result = cli_json("compare", tiny, *QUICK[:4], "--rounds", "1", "--kernels", "reference", "-t", "2", *peer)
    assert [(each["kernels"], each["threads"]) for each in result["arms"]] == [("reference", 1), ("cpu", 2)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("-t", "1,2", "--peer-args", "-t 1"), "give compare a single -t"),
        (("--mode", "speculative", "--precision", "0.03"), "give more --prompts"),
    ],
)
def test_options_that_cannot_be_combined_are_refused(tiny, words, message):
    assert message in refusal("compare", tiny, "--peer", "metal-decode", *words)


def test_our_own_sweep_takes_no_short_turns_beside_a_peer_that_cannot(tiny, tmp_path):
    binary = fake_llama_bench(tmp_path / "bin", tiny)
    result = cli_json("compare", tiny, "-n", "2,3", "-r", "1", "-t", "1", "--llama-bench", binary, "--max-time", "0.01")
    assert result["precision"]["short_turns"] is False
