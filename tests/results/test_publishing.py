"""Reports that a user of llama-bench can publish unedited: their words, the short form, charts and the CSV."""

import csv
import io
import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import metal_decode
from metal_decode.results import storage
from metal_decode.results.render import charts, render
from tests.records import HOST, OPENCHAT, arm, record, saved
from tests.support import ROOT, cli, refusal

PREFILL = {"n_prompt": 8, "prefill_samples_ns": [10**6, 2 * 10**6, 10**6], "depth": 512}
THREE = replace(
    record(
        arm([10, 10.1, 9.9], **PREFILL),
        arm([20, 26, 20], "llama-bench", label="slow", **PREFILL),
        arm([15, 15.3, 14.7], "llama-bench", label="quantized", cache_type="q8_0", **PREFILL),
        model=replace(OPENCHAT, name="oc", file="oc.Q4_K_S.gguf", parameters=7_241_748_480),
    ),
    host=replace(HOST, commit="c0ffee"),
)


def rows_of(*records):
    return list(csv.DictReader(io.StringIO(render(records, "csv"))))


def test_the_conclusion_comes_first_with_all_that_a_reader_would_quote():
    conclusion = render([THREE], "md").splitlines()[2]
    parts = ("oc (7.24 B, Q4_K_S) at depth 512", "10.00 ms/token, 406.6 GB/s, CoV 1.0%, GPU, 1 thread;", "8 threads")
    assert [part for part in parts if part not in conclusion] == []


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("a-IQ4_XS.gguf", "IQ4_XS"),
        ("q3_k_m-00001-of-00002.gguf", "Q3_K_M"),
        ("a.f16.gguf", "F16"),
        ("sha256-f16a", "Q4_K"),
    ],
)
def test_the_type_comes_from_the_files_name_or_its_tensors(file, expected):
    assert replace(OPENCHAT, file=file, tensor_types={"F32": 65, "Q4_K": 9, "Q6_K": 1}).quantization == expected


@pytest.mark.parametrize("form", ["md", "short", "terminal"])
def test_a_report_has_none_of_our_own_words(tiny, form):
    text = cli("bench", tiny, "-n", 2, "-p", 2, "-r", 4).stdout if form == "terminal" else render([THREE], form)
    assert re.findall(r"\b(?:arms?|sync|of read|peers?|thr)\b", text) == []


def test_a_run_on_a_cpu_says_nothing_of_a_gpu():
    assert "GPU" not in record(arm([9, 9], device="cpu")).thread_asymmetry


def test_the_short_report_has_llama_benchs_columns_and_each_verdict():
    lines = render([THREE], "short", title="My *Mac*").splitlines()
    assert len(lines) < 15 and lines[0].startswith(r"**My \*Mac\*.**")
    assert all(f"| {name} |" in lines[2] for name in ("params", "backend", "threads", "test", "t/s"))
    assert "| tg32 @ d512 | 100.00 ± 1.00 |" in lines[7] and "metal-decode is faster" in lines[8]
    assert "invalid: the cache type differs" in lines[9] and "Thread-count asymmetry" in lines[11]


def test_an_invalid_verdict_has_its_reason_beside_it():
    text = render([record(arm([10, 11]), arm([20, 21], "llama-bench", rounds=[], depth=5))], "md")
    assert "| invalid | the depth differs (0 against 5) |" in text


@pytest.mark.slow
def test_no_interval_runs_off_its_axis():
    wide = record(arm([10, 19]), arm([20, 21], "peer"))
    deep = record(arm([10, 19]), arm([30, 50], depth=9))
    for chart in (*charts.of_record(wide).leading, *charts.of_record(deep).leading, *charts.across([wide, THREE])):
        (axes,) = chart.draw(chart.title, width=3.9).axes
        points = [point for lines in axes.collections for segment in lines.get_segments() for point in segment]
        assert points and all(axes.viewLim.contains(*point) for point in points)


@pytest.mark.slow
def test_a_chart_is_saved_alone(tmp_path):
    path = saved(tmp_path, THREE)
    for _ in range(2):
        cli("report", path, "-o", tmp_path / "c.svg", "--chart", "prefill", "--title", "a < $b$")
    text = "".join(ElementTree.parse(tmp_path / "c.svg").getroot().itertext())
    assert "a < $b$" in text and "6,000" in text
    cli("report", path, path, "-o", tmp_path / "c.png")
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")
    assert "give --chart speedup or decode" in refusal("report", path, "-o", "svg", "--chart", "steps")


def test_a_csv_row_is_about_its_own_engine():
    ours, slow, _ = rows_of(THREE)
    assert (slow["metal_decode_verdict"], float(slow["metal_decode_speedup"])) == ("faster", pytest.approx(2.2))
    assert not {"verdict", "speedup"} & set(slow)
    assert [(row["commit"], row["warnings"]) for row in (ours, slow)] == [("c0ffee", ""), ("", "high_cov")]
    half_width = 4.303 * 0.01 / 3**0.5  # Student's t for two degrees of freedom.
    assert float(ours["tokens_per_s_high"]) == pytest.approx(100 * (1 + half_width), rel=1e-3)
    assert float(ours["prefill_tokens_per_s_low"]) < 6000 < float(ours["prefill_tokens_per_s_high"])


def test_the_docs_list_every_csv_column():
    section = (ROOT / "docs/results.md").read_text().partition("## The CSV report")[2]
    names = {re.sub(r"_(low|high)$", "", name) for name in rows_of(THREE)[0]}
    assert names - set(re.findall(r"`(\w+)`", section)) == set()


def test_report_reads_stdin_and_its_own_json(tmp_path):
    path = saved(tmp_path, THREE)
    assert cli("report", "-", stdin=cli("report", path, "--json").stdout).stdout == cli("report", path).stdout


def test_python_reports_records_and_files_alike(tmp_path):
    path, data = saved(tmp_path, THREE), storage.to_data(THREE)
    assert metal_decode.report(data, "short") == cli("report", path, "-o", "short").stdout
    assert metal_decode.report([path, data], title="T").startswith("# T\n\n## 2 runs")
    slower = json.loads(storage.to_json(record(arm([20, 20.1, 19.9]))))
    with pytest.raises(metal_decode.CheckError, match="slower"):
        metal_decode.report(slower, baseline=storage.to_data(record(arm([10, 10.1, 9.9]))), strict=True)
