import csv
import io
import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

from metal_decode import catalog
from metal_decode.bench.workload import model_facts
from metal_decode.results import llama_bench, storage
from metal_decode.results.record import Notice
from tests.records import OPENCHAT, arm, record
from tests.support import ROOT, cli, data_file, refusal, validate

FROZEN = Path(__file__).with_name("schema1.json")


@pytest.fixture
def pin_rows():
    return json.loads(data_file("llama-bench/pin-b25346221-cpu.json").read_text())


def saved(folder, value, name="result.json"):
    path = folder / name
    if isinstance(value, list | dict):
        path.write_text(json.dumps(value, indent=2))
    else:
        storage.save(value, path)
    return path


def contained(old, new):
    if isinstance(old, dict):
        return all(contained(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(contained, old, new))
    return old == new


def test_a_record_of_the_first_release_opens_whole():
    (loaded,), _ = storage.parse(FROZEN.read_text(), "frozen")
    assert contained(json.loads(FROZEN.read_text()), json.loads(storage.to_json(loaded)))


@pytest.mark.parametrize("path", [FROZEN, *(ROOT / "results").glob("*.json")], ids=lambda path: path.name)
def test_kept_records_fit_the_schema_and_render(path):
    validate(json.loads(path.read_text()))
    assert "Thread-count asymmetry" in cli("report", path).stdout


def test_the_shipped_schema_is_current_and_can_fail():
    assert json.loads((ROOT / "metal_decode/results/record.schema.json").read_text()) == storage.json_schema()
    with pytest.raises(jsonschema.ValidationError):
        validate(json.loads(FROZEN.read_text()) | {"arms": [{"engine": "x"}]})


def test_the_pins_output_imports_from_its_raw_samples():
    (result,) = storage.load([data_file("llama-bench/pin-b25346221-cpu.json")])
    (imported,) = result.arms
    assert (imported.pinned, imported.device, imported.n_gen, imported.n_prompt) == (True, "cpu", 32, 512)
    assert imported.ms_per_token == pytest.approx(678740497 / 32e6)  # Its own avg_ns.
    assert imported.cov == pytest.approx(28904521 / 678740497)  # Its own stddev_ns.


def test_another_build_is_labelled_so():
    assert "3c585b3 (not the pin)" in cli("report", data_file("llama-bench/conda-9222-cpu.json")).stdout


@pytest.mark.parametrize("backends", ["Metal,BLAS", "MTL,BLAS", "BLAS,MTL"])
def test_a_macs_run_of_openchat_gets_its_bandwidth(pin_rows, tmp_path, backends, openchat_header):
    """There is no real sample from a Mac: this is a Linux one, edited."""
    facts = model_facts(catalog.describe(openchat_header))
    row = pin_rows[1] | {"backends": backends, "gpu_info": "Apple M1 Max", "samples_ns": [17_086_000 * 32]}
    row |= {"model_size": facts.tensor_bytes, "model_n_params": facts.parameters}
    (imported,) = storage.load([saved(tmp_path, [row])])[0].arms
    assert (imported.device, round(imported.gb_per_s, 1)) == ("gpu", 238.0)
    assert list(llama_bench.PER_TOKEN.values()) == [(facts.weight_bytes_per_token, facts.macs_per_token)]


FORMS = {
    "BOM": lambda rows: json.dumps(rows, indent=2).encode("utf-8-sig"),
    "UTF-16 and CRLF": lambda rows: json.dumps(rows, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "one line": lambda rows: json.dumps(rows).encode(),
    "one line, sorted": lambda rows: json.dumps(rows, sort_keys=True).encode(),
    "JSON Lines": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "log lines": lambda rows: f"ggml_init: [0] {{ok}}\n{json.dumps(rows, indent=2)}\n\nbuild: x (1)\n".encode(),
    "a table between rows": lambda rows: json.dumps(rows, indent=2).replace("  },", "  }| llama | 1 |\n,").encode(),
    "two runs": lambda rows: "\n".join(json.dumps([row], indent=2) for row in rows).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_llama_bench_output_reads_the_same_however_it_was_saved(pin_rows, tmp_path, form):
    (tmp_path / "saved").write_bytes(FORMS[form](pin_rows))
    assert storage.load([tmp_path / "saved"]) == storage.load([saved(tmp_path, pin_rows)])


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda text: "", "is empty"),
        (lambda text: "[\n", "lone ["),
        (lambda text: text[: len(text) // 2], "cut off or damaged at line"),
        (lambda text: f"[\n{text}", "cut off after a whole row"),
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


@pytest.mark.parametrize(("size", "verdict"), [(139189248, "faster (not interleaved)"), (1, "invalid")])
def test_run_sh_output_joins_a_bench_record(pin_rows, tmp_path, size, verdict):
    model = replace(OPENCHAT, file="smollm2-Q4_K_S.gguf", tensor_bytes=size, parameters=228898560)
    ours = saved(tmp_path, record(arm([9.0, 9.1, 9.2], device="cpu", threads=2, rounds=[]), model=model), "ours.json")
    assert verdict in cli("report", saved(tmp_path, pin_rows), ours).stdout


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"build_commit": "3c585b3"}, "was built without"),
        ({"backends": "Metal", "gpu_info": "Apple M1", "n_gpu_layers": 20}, "some layers or its cache on the CPU"),
        ({"backends": "Metal", "gpu_info": "Apple M1", "no_kv_offload": True}, "some layers or its cache on the CPU"),
        ({"cpu_info": "Raspberry Pi 4"}, "ran on Raspberry Pi 4, not test chip"),
    ],
)
def test_an_imported_run_that_was_handicapped_is_named(pin_rows, tmp_path, changes, named):
    ours = saved(tmp_path, record(arm([9.0, 9.1]), model=replace(OPENCHAT, layers=32)), "ours.json")
    assert named in cli("report", ours, saved(tmp_path, [pin_rows[1] | changes])).stdout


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


def test_the_page_is_self_contained_and_has_each_kind_of_chart(tmp_path):
    cli("report", FROZEN, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    charts = ["".join(ElementTree.fromstring(svg).itertext()) for svg in re.findall(r"<svg.*?</svg>", page, re.DOTALL)]
    assert all(any(title in chart for chart in charts) for title in ("Decode speed", "against depth", "Each step"))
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
