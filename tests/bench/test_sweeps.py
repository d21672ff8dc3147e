"""Lists of settings, several models, each engine's accuracy, and another install as a peer."""

import json
import sys
from itertools import product

import pytest

from metal_decode.bench import runner
from metal_decode.errors import SetupError
from tests.fakes import calls_of, fake_llama_bench
from tests.support import ROOT, cli, cli_json, refusal, validate, warning_codes

QUICK = ("-n", "3", "-r", "2", "--rounds", "2")


@pytest.mark.slow
def test_a_sweep_is_one_record_with_an_arm_for_each_setting(native, tiny):
    options = ("-t", "1,2", "-n", "2", "-n", "3", "-p", "0,4", "-d", "0, 5", "--mode", "sync", "-r", "2")
    record = cli_json("bench", tiny, *options)
    validate(record)
    settings = [(a["threads"], a["n_gen"], a["n_prompt"], a["depth"]) for a in record["arms"]]
    assert settings == list(product((1, 2), (2, 3), (0, 4), (0, 5)))
    assert len({(a["label"], a["depth"]) for a in record["arms"] if "#" not in a["label"]}) == 16
    read = dict(record["host"]["read_by_threads"])
    assert all(a["read_bandwidth_share"] == pytest.approx(a["gb_per_s"] / read[a["threads"]]) for a in record["arms"])
    assert record["command"][3:13] == ["-n", "2,3", "-r", "2", "-p", "0,4", "-d", "0,5", "-t", "1,2"]


@pytest.mark.slow
def test_a_wide_pass_is_measured_in_steps_of_its_own_setting(native, tiny):
    text = cli("bench", tiny, "-t", "1,2", "-p", "3,4", "-n", "3", "--width", "1,2", "-r", "2").stdout
    assert ("#2" in text, text.count("width 2") > 2, "in single steps" in text) == (False, True, True)


def test_kernels_that_ignore_threads_run_once_and_say_so(tiny):
    record = cli_json("bench", tiny, "-t", "2,1", "-n", "2", "-r", "1", "--mode", "sync", "--kernels", "mlx")
    assert (len(record["arms"]), "ignored_option" in warning_codes(record)) == (1, True)


@pytest.mark.slow
@pytest.mark.usefixtures("no_workers")
def test_each_peer_meets_our_arm_of_the_same_setting(native, tiny, tmp_path):
    binary = fake_llama_bench(tmp_path, tiny)
    record = cli_json("compare", tiny, "-t", "1,2", "-n", "2,3", "-r", "1", "--rounds", "2", "--llama-bench", binary)
    pairs = [[record["arms"][pair[side]] for side in ("arm", "peer")] for pair in record["comparisons"]]
    assert [[(a["threads"], a["n_gen"]) for a in pair] for pair in pairs] == [[s, s] for s in product((1, 2), (2, 3))]
    assert "equal in each comparison" in record["thread_asymmetry"]


@pytest.mark.slow
@pytest.mark.usefixtures("gpu", "no_workers")
def test_on_a_gpu_a_sweep_of_threads_repeats_neither_our_arm_nor_the_control(tiny, tmp_path):
    binary = fake_llama_bench(tmp_path, tiny, gpu=True)
    record = cli_json("compare", tiny, "-n", "2", "-r", "1", "--rounds", "1", "-t", "4,8", "--llama-bench", binary)
    assert sorted(words[words.index("-t") + 1] for words in calls_of(binary)) == ["1", "4", "8"]
    assert len(record["arms"]) == 4


@pytest.mark.slow
@pytest.mark.usefixtures("no_workers")
@pytest.mark.parametrize("verb", [("bench", "-n", "2"), ("compare", *QUICK, "--peer", "metal-decode")], ids=str)
def test_several_models_give_a_list_that_report_reads(tiny, mixed, tmp_path, verb):
    records = cli_json(verb[0], tiny, mixed, *verb[1:], "-o", tmp_path / "both.json")
    assert [record["command"][2] for record in records] == ["tiny.gguf", "mixed.gguf"]
    assert json.loads((tmp_path / "both.json").read_text()) == records
    assert cli("report", tmp_path / "both.json").stdout.startswith("## 2 runs")


def test_a_bad_model_or_setting_is_refused_before_any_is_timed(tiny, monkeypatch):
    monkeypatch.setattr(runner.BenchmarkRun, "bench", None)
    assert "no file" in refusal("bench", tiny, "absent.gguf")
    assert "context holds" in refusal("bench", tiny, "-n", "2,999")
    assert "thread count is 0" in refusal("bench", tiny, "-t", "1,0")


@pytest.mark.slow
def test_a_failure_keeps_the_models_that_finished(tiny, mixed, tmp_path, monkeypatch):
    bench, calls = runner.BenchmarkRun.bench, []

    def once(run):
        calls.append(run)
        if len(calls) > 1:
            raise SetupError("it broke; mend it")
        yield from bench(run)

    monkeypatch.setattr(runner.BenchmarkRun, "bench", once)
    assert "1 of 2 models" in cli("bench", tiny, mixed, "-n", "2", "-o", tmp_path / "r.json", status=1).stderr
    assert len(json.loads((tmp_path / "r.json").read_text())) == 1
    calls.clear()
    assert len(cli_json("bench", tiny, mixed, "-n", "2", status=1)) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("no_workers")
def test_compare_shows_each_engines_accuracy_memory_and_build(native, mixed, tmp_path):
    record = cli_json("compare", mixed, *QUICK, "-t", "1", "--peer", "mlx-lm", "-o", tmp_path / "r.json")
    ours, repacked, native_format = record["arms"]
    assert ours["mean_kl"] == pytest.approx(cli_json("verify", mixed, "-n", "16")["parts"][1]["mean_kl"])
    assert 0 < 10 * repacked["mean_kl"] < native_format["mean_kl"], "quantizing again costs accuracy"
    assert all(arm["peak_memory_bytes"] and arm["kl_positions"] == 16 for arm in record["arms"])
    assert "| build | tokens/s | KL from reference | peak MB |" in cli("report", tmp_path / "r.json").stdout


@pytest.fixture
def other_python(tmp_path):
    """This install, behind a script that logs how it is called."""
    path = tmp_path / "other python"
    path.write_text(
        f'#!/bin/sh\necho "${{PYTHONPATH:-clean}} $*" >> "{tmp_path}/calls"\nexec "{sys.executable}" "$@"\n'
    )
    path.chmod(0o755)
    return path


@pytest.mark.slow
@pytest.mark.usefixtures("no_workers")
def test_another_install_runs_through_its_command_line(native, endless, other_python, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (prompts := tmp_path / "p.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}')
    work = ("--mode", "sync", "--mode", "speculative", "--prompts", prompts, "-t", "1", "-n", "3", "-r", "1")
    record = cli_json(
        "compare", endless, *work, "--rounds", "2", "--peer", "metal-decode", "--peer-python", other_python
    )
    validate(record)
    assert all(line.startswith("clean -P -m metal_decode ") for line in (tmp_path / "calls").read_text().splitlines())
    assert [(pair["arm"], pair["peer"], pair["reason"]) for pair in record["comparisons"]] == [
        (0, 2, None),
        (1, 3, None),
    ]
    assert [answer["prompt"] for answer in record["arms"][3]["answers"]] == [0, 1]
    assert record["arms"][2]["mean_kl"] == pytest.approx(record["arms"][0]["mean_kl"])
    assert str(tmp_path) not in json.dumps(record)


def test_the_first_releases_output_and_options_are_understood(tiny, tmp_path):
    """A shell script plays that release: it lists the long options of its `bench`, and prints the frozen record."""
    usage = "--n-gen --repetitions --n-prompt --depth --mode --kernels --threads --output --tokenizer --force --json"
    frozen = ROOT / "tests/results/schema1.json"
    verified = json.dumps({"parts": [{"name": "single steps", "mean_kl": 0.5, "positions": 16}]})
    script = f"""case "$*" in *--help) echo "{usage}";; *verify*) echo '{verified}';; *) cat "{frozen}";; esac"""
    (old := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
    old.chmod(0o755)
    words = ("compare", tiny, "-n", "2", "-r", "1", "--rounds", "1", "--peer", "metal-decode", "--peer-python", old)
    theirs = [arm for arm in cli_json(*words)["arms"] if arm["control"]]
    assert len(theirs) == len(json.loads(frozen.read_text())["arms"])
    assert "has no --width" in refusal(*words, "--width", "1,2")


def test_a_peer_python_that_is_no_install_is_refused(tiny, tmp_path):
    words = ("compare", tiny, "--peer", "metal-decode", "--peer-python")
    assert "is not a program" in refusal(*words, tmp_path)
    assert "does not run metal-decode" in refusal(*words, "false")
    assert "needs --peer metal-decode" in cli("compare", tiny, "--peer-python", sys.executable, status=2).stderr


@pytest.mark.slow
def test_a_second_prefill_repeats_only_the_first_arm(tiny):
    options = ("-p", "2,3", "-n", "2", "-r", "1", "--width", "2,4", "--mode", "pipelined", "--mode", "sync")
    arms = [(arm["mode"], arm["width"], arm["n_prompt"]) for arm in cli_json("bench", tiny, *options)["arms"]]
    assert arms == [("pipelined", 1, 2), ("sync", 2, 0), ("sync", 4, 0), ("pipelined", 1, 3)]


@pytest.mark.slow
@pytest.mark.usefixtures("no_workers")
def test_another_install_gets_the_tokenizer(native, stories, other_python):
    work = ("-t", "1", "-n", "4", "-r", "1", "--rounds", "1", "--peer", "metal-decode", "--peer-python", other_python)
    ours, theirs = cli_json("compare", *stories, *work)["arms"]
    assert theirs["mean_kl"] == pytest.approx(ours["mean_kl"], rel=0.05)
