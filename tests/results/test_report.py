import csv
import io
import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metal_decode.errors import InputError
from metal_decode.results import parsing, storage
from metal_decode.results.render import render
from metal_decode.utils.diagnostics import Notice
from tests.records import OPENCHAT, arm, record, saved
from tests.support import ROOT, cli, refusal, validate

FROZEN = Path(__file__).with_name("schema1.json")


def contained(old, new):
    if isinstance(old, dict):
        return all(contained(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(contained, old, new))
    return old == new


def test_a_record_of_the_first_release_opens_whole():
    (loaded,) = parsing.parse(FROZEN.read_text(), "frozen").records
    assert contained(json.loads(FROZEN.read_text()), json.loads(storage.to_json(loaded)))


@pytest.mark.parametrize("path", [FROZEN, *(ROOT / "results").glob("*.json")], ids=lambda path: path.name)
def test_kept_records_fit_the_schema_and_render(path):
    kept = json.loads(path.read_text())
    for each in kept if isinstance(kept, list) else [kept]:
        validate(each)
    assert "Thread-count asymmetry" in cli("report", path).stdout


def test_the_shipped_schema_is_current_and_can_fail():
    assert json.loads((ROOT / "metal_decode/results/record.schema.json").read_text()) == storage.json_schema()
    with pytest.raises(jsonschema.ValidationError):
        validate(json.loads(FROZEN.read_text()) | {"arms": [{"engine": "x"}]})


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda text: "", "is empty"),
        (lambda text: "[\n", "lone ["),
        (lambda text: text[: len(text) // 2], "cut off or damaged at line"),
        (lambda text: "| model | size |\n| llama | 1 |", "-o json"),
        (lambda text: '{"name": "package"}', "neither"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "schema 2"),
        (lambda text: text.replace('"samples_ns"', '"samples"'), "samples_ns"),
        (lambda text: re.sub(r'"samples_ns": \[\d+', '"samples_ns": [0', text), "positive times"),
    ],
)
def test_a_damaged_file_gets_its_cause(tmp_path, damage, named):
    (tmp_path / "result.json").write_text(damage(FROZEN.read_text()))
    assert named in refusal("report", tmp_path / "result.json")


def test_a_report_derives_its_figures_from_the_samples(tmp_path):
    data = storage.to_data(record(arm([9.0, 9.0])))
    data["arms"][0]["ms_per_token"] = 1.234
    assert "| 9.000 |" in cli("report", saved(tmp_path, data)).stdout


def test_metadata_stays_text_in_every_format(tmp_path):
    name = "=1+1 <script>x</script> | [a](b) $x^$ \x1b[31m"
    path = saved(tmp_path, record(arm([9.0, 9.1], label=name), model=replace(OPENCHAT, name=name)))
    markdown, page, sheet = (cli("report", path, "--format", form).stdout for form in ("md", "html", "csv"))
    assert not any("\x1b" in text for text in (markdown, page, sheet))
    assert "<script>" not in markdown + page
    assert r"\| \[a\](b)" in markdown
    assert next(csv.DictReader(io.StringIO(sheet)))["model"].startswith("'=1+1")


@pytest.mark.slow
def test_the_page_is_self_contained_and_has_each_kind_of_chart(tmp_path):
    cli("report", FROZEN, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    charts = ["".join(ElementTree.fromstring(svg).itertext()) for svg in re.findall(r"<svg.*?</svg>", page, re.DOTALL)]
    assert all(
        any(title in chart for chart in charts) for title in ("Decode speed", "depth: tokens already", "Each step")
    )
    assert not re.search(r'<script|<link|(src|href)="[^#]', page)


def test_a_report_replaces_a_report_but_not_a_record(tmp_path):
    path = saved(tmp_path, record(arm([9.0, 9.1])))
    before = path.read_bytes()
    assert "--force" in refusal("report", path, "-o", path)
    assert path.read_bytes() == before
    for _ in range(2):
        cli("report", path, "-o", tmp_path / "report.md")


@pytest.mark.parametrize(("times", "status"), [([11, 11.1, 10.9], 1), ([10.3, 9.9, 10.1], 0), ([9, 9.1, 8.9], 0)])
def test_only_a_significant_slowdown_fails_the_baseline(tmp_path, times, status):
    baseline = saved(tmp_path, record(arm([10, 10.1, 9.9])), "baseline.json")
    result = cli("report", saved(tmp_path, record(arm(times))), "--baseline", baseline, status=status)
    assert "the baseline's speed" in result.stderr


def test_a_baseline_of_other_work_is_refused(tmp_path):
    baseline = saved(tmp_path, record(arm([10, 10.1], depth=512)), "baseline.json")
    assert "same command" in refusal("report", saved(tmp_path, record(arm([10, 10.1]))), "--baseline", baseline)


def test_a_record_keeps_no_folder_names(monkeypatch):
    monkeypatch.setenv("HOME", "/Users/ada l")
    message = "read /Users/ada l/m/a.gguf and /mnt/ada/b.gguf at 3 GB/s"
    data = storage.to_data(replace(record(arm([9.0])), warnings=[Notice("x", message)]))
    assert data["warnings"][0]["message"] == "read a.gguf and b.gguf at 3 GB/s"


def numbers_in(value):
    for key, item in value.items() if isinstance(value, dict) else list(enumerate(value))[:2]:
        if isinstance(item, dict | list):
            yield from numbers_in(item)
        elif type(item) in (int, float):
            yield value, key


ABSURD = [0, -1, 1, 2**63 - 1, 10**400, 1e308, 1e-320, 1e-99, float("nan"), float("inf")]


@pytest.mark.slow
@given(data=st.data())
def test_any_edit_to_a_number_gives_a_report_or_one_line(tmp_path_factory, data):
    edited, path = json.loads(FROZEN.read_text()), tmp_path_factory.getbasetemp() / "edited.json"
    for holder, key in data.draw(st.lists(st.sampled_from(list(numbers_in(edited))), min_size=1, max_size=2)):
        holder[key] = data.draw(st.sampled_from(ABSURD))
    path.write_text(json.dumps(edited))
    try:
        text = render(storage.load([path]), "md")
    except InputError as error:
        assert "; " in str(error)
    else:
        assert not re.search(r"\b(nan|inf)\b", text)


@pytest.mark.parametrize("form", ["md", "html", "csv"])
def test_only_an_untouched_report_is_replaced_unasked(tmp_path, form):
    path, source = tmp_path / f"report.{form}", saved(tmp_path, record(arm([9.0, 9.1]), arm([9.0, 9.2], "peer")))
    for _ in range(2):
        cli("report", source, "-o", path)
    report = path.read_text()
    starts = {"md": "## Changelog\n\nMine.\n", "html": "<!doctype html>\n<p>Mine", "csv": "model,synthetic,mine\n"}
    for text in (starts[form], report + "\nMy own conclusions.\n"):
        path.write_text(text)
        assert "--force" in refusal("report", source, "-o", path)
        assert path.read_text() == text


@pytest.mark.parametrize(("name", "start", "warned"), [("r.pdf", "## ", True), ("r.HTM", "<!doc", False)])
def test_an_unknown_suffix_gets_a_warning(tmp_path, name, start, warned):
    result = cli("report", saved(tmp_path, record(arm([9.0]))), "-o", tmp_path / name)
    assert ((tmp_path / name).read_text().startswith(start), "--format" in result.stderr) == (True, warned)
