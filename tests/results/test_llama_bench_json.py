"""llama-bench's output: how it is read, which record it joins, and when it gets a verdict."""

import csv
import io
import json
from dataclasses import replace

import pytest

from metal_decode.results import llama_bench_json, storage
from metal_decode.results.assess import assess
from metal_decode.results.record import Host
from tests.records import OPENCHAT, arm, row, saved
from tests.support import cli, data_file, run_tool

MODEL = replace(OPENCHAT, file="m.gguf", tensor_bytes=1000, parameters=2000, layers=32)
ROWS = [row(n_prompt=512, n_gen=0), row()]
METAL = {"backends": "Metal,BLAS", "cpu_info": "Accelerate, Apple M1", "gpu_info": "Apple M1", "n_threads": 8}


def ours(folder, chip="test chip", name="ours.json", **changes):
    own = arm([9.0, 9.1, 9.2], **{"device": "cpu", "threads": 2, "rounds": []} | changes)
    return saved(folder, assess(MODEL, Host(chip=chip, cores=8), [own]), name)


def load(folder, rows, *records):
    return storage.load([*records, saved(folder, rows)])


def test_the_pins_output_imports_from_its_raw_samples():
    (result,) = storage.load([data_file("llama-bench/pin-b25346221-cpu.json")])
    (found,) = result.arms
    assert (found.pinned, found.device, found.n_gen, found.n_prompt, found.other_settings) == (True, "cpu", 32, 512, [])
    assert found.ms_per_token == pytest.approx(678740497 / 32e6)  # Its own avg_ns.
    assert found.cov == pytest.approx(28904521 / 678740497)  # Its own stddev_ns.


def test_llama_cpps_published_tables_are_read():
    records = storage.load([data_file("llama-bench/mac-m2-ultra.b7948.md")])
    first = records[0].arms[0]
    assert (records[0].model.name, first.device, first.threads) == ("gpt-oss 20B MXFP4 MoE", "gpu", 16)
    assert [(test.test, test.tokens_per_s) for test in first.printed] == [("pp2048", 2713.40), ("tg32", 129.97)]


def test_each_output_of_a_real_llama_bench_is_read_with_its_settings(tiny, tmp_path):
    for form in ("json", "jsonl", "csv", "md"):
        assert_read_with_its_settings(tiny, tmp_path, form)


def assert_read_with_its_settings(tiny, tmp_path, form):
    options = ("-p", "4", "-n", "2", "-r", "2", "-t", "1", "-ub", "2,512", "-o", form)
    (tmp_path / "out").write_text(run_tool("llama-bench", "-m", tiny, *options))
    (result,) = storage.load([tmp_path / "out"])
    assert [each.other_settings for each in result.arms] == [["n_ubatch=2"], []]
    assert [len(each.printed or each.samples_ns) for each in result.arms] == [2, 2]
    assert all("(not the pinned build)" in each.label for each in result.arms)


@pytest.mark.parametrize("backends", ["Metal,BLAS", "MTL,BLAS", "BLAS,MTL"])
def test_a_macs_run_of_openchat_gets_its_bandwidth(tmp_path, backends):
    changes = {"backends": backends, "samples_ns": [17_086_000 * 32]}
    changes |= {"model_size": 4_139_650_112, "model_n_params": 7_241_748_480}
    (found,) = load(tmp_path, [row(**METAL | changes)])[0].arms
    assert (found.device, round(found.gb_per_s, 1)) == ("gpu", 238.0)
    assert list(llama_bench_json.PER_TOKEN.values()) == [(OPENCHAT.weight_bytes_per_token, OPENCHAT.macs_per_token)]


@pytest.mark.parametrize(
    ("flags", "device"),
    [
        ({"metal": True}, "gpu"),
        ({"cuda": True}, "gpu"),
        ({"blas": True}, "cpu"),
        ({"metal": True, "n_gpu_layers": 0}, "cpu"),
    ],
)
def test_a_row_from_before_backends_says_where_it_ran(tmp_path, flags, device):
    old = row(**{"backends": None, "metal": False, "cuda": False, "rpc": "0"} | flags)
    (found,) = load(tmp_path, [old])[0].arms
    assert (found.device, found.other_settings) == (device, [])


def lines(rows):
    return "".join(json.dumps(each) + "\n" for each in rows)


FORMS = {
    "BOM": lambda rows: json.dumps(rows, indent=2).encode("utf-8-sig"),
    "UTF-16 and CRLF": lambda rows: json.dumps(rows, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "one line": lambda rows: json.dumps(rows).encode(),
    "one line, sorted": lambda rows: json.dumps(rows, sort_keys=True).encode(),
    "JSON Lines": lambda rows: lines(rows).encode(),
    "log lines": lambda rows: f"ggml_init: [0] {{ok}}\n{json.dumps(rows, indent=2)}\n\nbuild: x (1)\n".encode(),
    "a table between rows": lambda rows: json.dumps(rows, indent=2).replace("  },", "  }| llama | 1 |\n,").encode(),
    "JSON, then JSON Lines": lambda rows: (json.dumps(rows[:1], indent=2) + "\n" + lines(rows[1:])).encode(),
    "JSON Lines, then JSON": lambda rows: (lines(rows[:1]) + json.dumps(rows[1:], indent=2)).encode(),
    "joined with no newline": lambda rows: (json.dumps(rows[:1]) + json.dumps(rows[1:])).encode(),
    "joined, each with a BOM": lambda rows: b"".join(lines([each]).encode("utf-8-sig") for each in rows),
    "UTF-16 joined": lambda rows: b"".join(lines([each]).encode("utf-16") for each in rows),
    "UTF-32 with no BOM": lambda rows: lines(rows).encode("utf-32-be"),
    "a line of blanks": lambda rows: (" " * 1_000_000 + "x\n" + lines(rows) + " " * 1_000_000).encode(),
    "two runs": lambda rows: "\n".join(json.dumps([each], indent=2) for each in rows).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_llama_bench_output_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "saved").write_bytes(FORMS[form](ROWS))
    assert storage.load([tmp_path / "saved"]) == storage.load([saved(tmp_path, ROWS)])


@pytest.mark.parametrize("end", ["", "\nmain: error: failed to create context", ',\n  {\n    "build_commit": "b2'])
def test_the_finished_rows_of_a_failed_sweep_are_kept_with_a_warning(tmp_path, end):
    (tmp_path / "cut").write_text(json.dumps(ROWS, indent=2).removesuffix("\n]") + end)
    (result,) = storage.load([tmp_path / "cut"])
    assert result.arms == load(tmp_path, ROWS)[0].arms
    assert "incomplete" in {warning.code for warning in result.warnings}


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_csv_is_shown_beside_ours_with_no_verdict(tmp_path, delimiter):
    fields = row(samples_ns=None, samples_ts=None, avg_ts="50.25" if delimiter == "," else "50,25")
    cells = [int(value) if isinstance(value, bool) else value for value in fields.values()]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([fields, cells])
    (tmp_path / "out.csv").write_text(text.getvalue())
    (result,) = storage.load([ours(tmp_path), tmp_path / "out.csv"])
    assert (result.comparisons, result.arms[1].other_settings, result.arms[1].ms_per_token) == ([], [], None)
    for form in ("md", "html", "csv"):
        assert "50.25" in cli("report", ours(tmp_path), tmp_path / "out.csv", "--format", form).stdout


def test_a_pasted_table_is_shown_with_no_verdict(tmp_path):
    (tmp_path / "pasted").write_text(
        "Here is mine:\n\n> | model | size | params | backend | ngl | test | t/s |\n"
        "> | --- | --: | --: | - | - | - | - |\n"
        "> | llama 7B Q4_0 | 3.56 GiB | 6.74 B | CUDA | 99 | tg 128 @ d512 | 80.10 ± 0.40 |\n"
    )
    result = cli("report", ours(tmp_path), tmp_path / "pasted").stdout
    assert "| llama-bench, depth 512 | GPU | tg128 | 80.10 ± 0.40 |" in result
    assert "-o json" in result
    assert "speed-up" not in result


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({}, None),
        ({"flash_attn": True, "cpu_info": "OpenBLAS, test  chip"}, None),
        ({"devices": "auto", "no_host": False, "fit_target": 0}, None),
        ({"model_size": 1}, "files differ"),
        ({"build_commit": "3c585b3", "cpu_info": "AMD, test chip"}, "was built without"),
        ({"cpu_info": "test chip Max"}, "ran on test chip Max, not test chip"),
        ({"cpu_info": ""}, "ran on an unnamed machine"),
        ({"n_ubatch": 1}, "n_ubatch=1"),
        ({"n_batch": 1}, "n_batch=1"),
        ({"cpu_mask": "0x1", "cpu_strict": True}, "cpu_mask=0x1, cpu_strict=True"),
        ({"tensor_buft_overrides": "ffn=CPU"}, "ffn=CPU"),
        ({"poll": 0}, "poll=0"),
        ({"embeddings": True}, "embeddings"),
        ({"load_mode": "auto", "lazy_mode": "auto", "repack": True, "n_gpu_layers": -1, "flash_attn": -1}, None),
        ({"repack": False}, "repack=False"),
        ({"backends": "OPENVINO", "gpu_info": "test chip"}, "llama-bench on the GPU"),
        ({"lora": "b.gguf,../ada/a.gguf"}, "(lora=b.gguf,a.gguf)"),
        ({"backends": "RPC"}, "RPC back end"),
        ({"gpu_info": "192.0.2.1:50052"}, "RPC back end"),
        ({"lora": "/Users/ada l/a.gguf"}, "(lora=a.gguf)"),
        ({"not_invented_yet": 3}, "not_invented_yet=3"),
    ],
)
def test_a_row_is_comparable_only_if_all_that_it_records_is_known_to_be_fair(tmp_path, changes, named):
    (pair,) = load(tmp_path, [row(**changes)], ours(tmp_path))[0].comparisons
    assert (pair.verdict, pair.interleaved) == ("invalid" if named else "faster", False)
    assert (named or "") in (pair.reason or "")


@pytest.mark.parametrize(
    ("chip", "changes", "named"),
    [
        ("Apple M1", {}, None),
        ("Apple M1", {"gpu_info": "Apple M1 Max", "cpu_info": "Apple M1 Max"}, "ran on Apple M1 Max"),
        ("Apple M1 Max", {}, "ran on Apple M1, not"),
        ("Apple M1", {"n_gpu_layers": 20}, "some layers or its cache on the CPU"),
        ("Apple M1", {"no_kv_offload": True}, "some layers or its cache on the CPU"),
    ],
)
def test_a_gpu_row_needs_the_same_chip_and_all_of_the_model_on_it(tmp_path, chip, changes, named):
    (pair,) = load(tmp_path, [row(**METAL | changes)], ours(tmp_path, chip, device="gpu", threads=1))[0].comparisons
    assert pair.verdict == ("invalid" if named else "faster")
    assert (named or "") in (pair.reason or "")


def test_rows_that_differ_get_different_labels(tmp_path):
    rows = [row(), row(n_threads=1), row(n_ubatch=1), row(n_gen=8), row(type_k="q8_0"), row(n_gpu_layers=0), row()]
    labels = [each.label for each in load(tmp_path, rows)[0].arms]
    assert len(set(labels)) == len(rows)
    for label, part in zip(labels[1:], ("-t 1", "n_ubatch=1", "-n 8", "q8_0", "-ngl 0", "#2"), strict=True):
        assert part in label


def test_each_row_joins_the_record_with_its_own_thread_count(tmp_path):
    records = [ours(tmp_path, name=f"t{count}.json", threads=count) for count in (1, 2)]
    joined = load(tmp_path, [row(n_threads=2), row(n_threads=1)], *records)
    assert [[each.threads for each in record.arms] for record in joined] == [[1, 1], [2, 2]]
    assert [pair.verdict for record in joined for pair in record.comparisons] == ["faster"] * 2


@pytest.mark.parametrize("warning", ["asserts enabled", "debug build", "sanitizer enabled"])
def test_the_log_of_a_debug_build_gets_no_verdict(tmp_path, warning):
    (tmp_path / "log").write_text(f"warning: {warning}, performance may be affected\n{lines([row()])}")
    assert "debug build" in storage.load([ours(tmp_path), tmp_path / "log"])[0].comparisons[0].reason


@pytest.mark.parametrize(
    ("changes", "verdict"), [({}, "invalid"), ({"no_op_offload": 1}, "faster"), ({"devices": "none"}, "faster")]
)
def test_a_prefill_at_ngl_0_is_on_the_cpu_only_if_it_is_not_offloaded(tmp_path, changes, verdict):
    rows = [each | {"backends": "CUDA", "gpu_info": "a GPU", "n_gpu_layers": 0} | changes for each in ROWS]
    (result,) = load(tmp_path, rows, ours(tmp_path, n_prompt=512, prefill_samples_ns=[9, 9, 10]))
    assert {pair.phase: pair.verdict for pair in result.comparisons} == {"decode": "faster", "prefill": verdict}
