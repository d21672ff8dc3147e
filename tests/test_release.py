"""What is published: the README's figures, and the report that a Mac's owner sends."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from benchmarks import mac_report, tables
from metal_decode.engine.autotune.result_cache import PassTimings, Race, TuningResult
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.results import storage
from metal_decode.results.render import headline
from metal_decode.utils.diagnostics import Check
from tests.support import ROOT, validate

README = (ROOT / "README.md").read_text()
PLAIN = {
    "openchat's 7B shape, Q4_K_S, synthetic weights": ("openchat-shape", "openchat-shape-prefill"),
    "SmolLM2-1.7B, Q4_K_S": ("smollm2-1.7b", "smollm2-1.7b-prefill"),
    "SmolLM2-1.7B, IQ4_XS": ("smollm2-1.7b-IQ4_XS", "smollm2-1.7b-IQ4_XS"),
    "SmolLM2-1.7B, Q3_K_M": ("smollm2-1.7b-Q3_K_M", "smollm2-1.7b-Q3_K_M"),
    "Granite 3.1 1B-A400M, Q4_K_M": ("granite", "granite"),
    "SmolLM2-135M, Q8_0": ("smollm2", "smollm2"),
    "Qwen3-30B-A3B's shape, synthetic weights": ("qwen3moe-shape", "qwen3moe-shape"),
    "Qwen3.5-4B's shape, synthetic weights": ("qwen35-shape", "qwen35-shape"),
    "Gemma 4 E2B's shape, synthetic weights": ("gemma4-shape", "gemma4-shape"),
    "gpt-oss-20b's shape, synthetic weights": ("gpt-oss-shape", "gpt-oss-shape"),
}


def saved(name):
    return json.loads((ROOT / f"results/{name}.json").read_text())


def least(name, phase="decode", draft=None):
    """The least favourable comparison."""
    record = saved(name)
    pairs = [
        each
        for each in record["comparisons"]
        if (each["phase"], record["arms"][each["arm"]]["draft"]) == (phase, draft)
    ]
    assert {each["verdict"] for each in pairs} <= {"faster", "inconclusive", "slower"}
    return min(pairs, key=lambda each: each["speedup"])


def figure(value, interval):
    verdict = "faster" if interval[0] > 1 else "slower" if interval[1] < 1 else "inconclusive"
    return "{:.2f}x ({:.2f} to {:.2f}), {}".format(value, *interval, verdict)


def ratio(pair):
    return figure(pair["speedup"], pair["interval"])


def gain(gains):
    return figure(gains["speedup_over_plain"], gains["speedup_interval"])


def losses():
    records = [record for path in (ROOT / "results").glob("*.json") for record in storage.load([path])]
    worst = [headline.worst(record, phase) for record in records for phase in ("decode", "prefill")]
    assert len([pair for pair in worst if pair]) > 20
    return [figure(pair.speedup, pair.interval) for pair in worst if pair and pair.verdict == "slower"]


def figures():
    """Each as the README must have it."""
    for model, (decode, prefill) in PLAIN.items():
        yield f"| {model} | {ratio(least(decode))} | {ratio(least(prefill, 'prefill'))} |"
    for draft in ("lookup", "smollm2"):
        for name, prompts in (
            ("speculation-built-in", "Ours, model-written"),
            ("speculation-spec-bench", "Spec-Bench"),
        ):
            pair = least(name, draft=draft)
            arm = saved(name)["arms"][pair["arm"]]
            worst, *_, best = sorted(arm["categories"].items(), key=lambda each: each[1]["speedup_over_plain"])
            ends = " | ".join(f"{kind}: {gain(gains)}" for kind, gains in (worst, best))
            yield f"| {prompts} | {gain(arm)} | {ends} | {ratio(pair)} |"
    yield "exact arithmetic is " + f"{saved('smollm2-1.7b')['arms'][0]['mean_kl']:.1e}".replace("e-0", "e-")
    yield f"llama-cpp-python {saved('smollm2')['arms'][-1]['build'].split()[0]}"


def test_the_readmes_figures_are_the_records_with_every_loss_and_it_has_no_others():
    rest = README
    for figure in [*figures(), *losses()]:
        assert figure in rest
        rest = rest.replace(figure, "")
    assert re.findall(r"\d(?:x\b|e-\d|%(?! interval)| ms| tokens/s)", rest) == []


def test_the_performance_pages_tables_are_generated_from_the_records():
    page = tables.PAGE.read_text()
    assert tables.with_tables(page) == page
    assert "\n|" not in re.sub(r"<!-- table: \w+ -->\n(\|.*\n)+", "", page)


def test_every_link_in_the_docs_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                    page.name
                )


def test_every_ratio_in_the_docs_has_its_interval():
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        assert re.findall(r".*\dx\b(?! \([\d.]+ to [\d.]+\)).*", path.read_text()) == []


def test_the_published_records_are_of_committed_code():
    records = [record for path in (ROOT / "results").glob("*.json") for record in storage.load([path])]
    assert len(records) > 10
    assert [record.command for record in records if "modified" in record.host.commit] == []


@pytest.mark.slow
def test_mac_report_goes_on_past_failures_and_names_nobody(tiny, tmp_path):
    (home := tmp_path / "zoë.quill").mkdir()
    shutil.copy(tiny, model := home / "quillzoe's.gguf")
    script = """import sys
from benchmarks import mac_report
brief = "from metal_decode.profiler import doctor; doctor._STREAM_BYTES = 1; from metal_decode.cli import main; main()"
mac_report.COMMAND[1:] = ["-c", brief]
mac_report.report(mac_report.Path("out"), sys.argv[1:], ["-n", "2", "-p", "9"])"""
    env = {"HOME": str(home), "LOGNAME": "quillzoe", "PYTHONPATH": str(ROOT), "LLAMA_BENCH": str(home / "none")}
    command = [sys.executable, "-c", script, home / "gone.gguf", model]
    subprocess.run(command, cwd=tmp_path, env=os.environ | env, check=True, capture_output=True)
    texts = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert {"doctor.json", "2-verify.json", "2-profile.json", "2-compare-llama-bench.log", "report.md"} <= set(texts)
    assert re.findall(r"metal-decode (\w+).*: done", texts["summary.txt"])[:4] == [
        "doctor",
        "verify",
        "profile",
        "bench",
    ]
    assert "~/gone.gguf" in texts["1-verify.log"]
    assert [name for name, text in texts.items() if "quill" in text] == []
    validate(json.loads(texts["2-bench.json"]))


def test_mac_report_times_a_prefill_and_lists_each_check_and_race():
    arguments = dict(mac_report.steps(["m"], [], mac_report.Path("hybrid.gguf")))
    assert arguments["1-compare-llama-bench"][-2:] == arguments["0-bench"][-2:] == ["-p", "512"]
    assert "512" not in dict(mac_report.steps(["m"], ["--n-prompt=64"], None))["1-bench"]

    races = {"routing": Race(1, [2.0, 2.1], [3.0, 3.1]), "long matmul": Race(512, [9.0], [5.0])}
    checks = {"tensor types": [Check("a", 1e-4, 0.02, True), Check("b", 2e-6, 0.02, True)]}
    costs = {"metal": PassTimings({1: 1.0}, [1], 1.0)}
    result = TuningResult(Tuning(frozenset({"long matmul"})), costs, {"attention": "it is off"}, None, races, checks)
    assert list(mac_report.describe(result)) == [
        "tensor types: 2 checks passed, within 1.0e-04",
        "attention: FAILED: it is off",
        "routing, tokens: 1: 2.00 and 2.10 ms, its fallback 3.00 and 3.10 ms; kept",
        "long matmul, tokens: 512: 9.00 ms, its fallback 5.00 ms; replaced",
    ]
    assert [line.split("; ")[-1] for line in mac_report.describe(TuningResult(races=races))] == ["undecided"] * 2


def test_mac_report_keeps_a_chip_that_shares_the_users_name(monkeypatch):
    monkeypatch.setattr(mac_report, "private_words", lambda: ["max", "epyc"])
    given = {"chip": "AMD EPYC", "message": "max ran it on an Apple M1 Max"}
    assert mac_report.scrubbed(given) == given | {"message": "NAME ran it on an Apple M1 Max"}
