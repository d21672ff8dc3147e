"""Reading text as people save it, and writing results without destroying other work."""

import io
import json
import os
import threading

import pytest

from metal_decode.bench import decode
from metal_decode.cli.output_file import OutputFile
from metal_decode.errors import InputError
from metal_decode.utils import files
from tests.support import cli, cli_json, refusal, warning_codes

BRIEF = "-r", "1", "--mode", "sync", "--kernels", "reference"


@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_file_reads_the_same_however_it_was_saved(tiny, tmp_path, mark, encoding, newline):
    content = f"{mark}the café{newline}a dog{newline}".encode(encoding)
    (tmp_path / "text").write_bytes(content)
    expected = cli_json("tokenize", tiny, "the café\na dog\n")
    assert cli_json("tokenize", tiny, "-f", tmp_path / "text") == expected
    assert cli_json("tokenize", tiny, stdin=content) == expected
    long = "😀é\n" * 20_001  # Characters and line endings straddle the pieces.
    assert files.read_stream(io.BytesIO((mark + long.replace("\n", newline)).encode(encoding)), "it") == long


@pytest.mark.parametrize("data", ["Grüße aus München.".encode("latin-1"), "Привет, мир".encode("utf-16-le"), b"text\0"])
def test_bytes_that_could_be_misread_are_refused(data):
    with pytest.raises(InputError, match="save it as UTF-8"):
        files.read_stream(io.BytesIO(data), "it")


@pytest.mark.parametrize("was_empty", [False, True])
def test_two_runs_with_one_output_name_keep_both_results(tmp_path, was_empty):
    path = tmp_path / "out.json"
    if was_empty:
        path.touch()
    first, second = OutputFile(path, force=False), OutputFile(path, force=False)
    first.update("first, round 1")
    second.update("second, round 1")
    first.write("first, round 2")
    with pytest.raises(InputError, match=r"find this result in .*out-2\.json"):
        second.write("second, round 2")
    kept = {each.name: each.read_text() for each in tmp_path.iterdir()}
    assert kept == {"out.json": "first, round 2", "out-2.json": "second, round 2"}


def test_a_file_that_appears_during_a_benchmark_is_kept(tiny, tmp_path, monkeypatch):
    measure, path = decode.measure_by_arm, tmp_path / "out.json"
    monkeypatch.setattr(decode, "measure_by_arm", lambda *given: path.write_text("mine") and measure(*given))
    assert "out-2.json" in refusal("bench", tiny, "-n", "2", *BRIEF, "-o", path)
    assert (path.read_text(), len(json.loads((tmp_path / "out-2.json").read_text())["arms"])) == ("mine", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sweep", "finished"), [(("-n", "2,3"), [(2, 0)]), (("-n", "2", "-d", "0,1,3"), [(2, 0), (2, 1)])]
)
def test_an_interrupted_sweep_keeps_its_finished_arms(tiny, tmp_path, monkeypatch, sweep, finished):
    fill_to = decode._DepthBenchmark._fill_to

    def until_interrupted(benchmark, depth):
        if 3 in (benchmark._workload.n_gen, depth):
            raise KeyboardInterrupt
        fill_to(benchmark, depth)

    monkeypatch.setattr(decode._DepthBenchmark, "_fill_to", until_interrupted)
    cli("bench", tiny, *sweep, *BRIEF, "-o", tmp_path / "out.json", status=130)
    saved = json.loads((tmp_path / "out.json").read_text())
    for record in (saved, cli_json("bench", tiny, *sweep, *BRIEF, status=130)):
        assert [(arm["n_gen"], arm["depth"]) for arm in record["arms"]] == finished
        assert "incomplete" in warning_codes(record)


@pytest.mark.slow
def test_a_pipe_gets_one_record(tiny):
    reading, writing = os.pipe()
    got = []
    with open(reading) as pipe:  # noqa: PTH123
        (reader := threading.Thread(target=lambda: got.append(pipe.read()))).start()
        cli("bench", tiny, "-n", "2,3", *BRIEF, "-o", f"/dev/fd/{writing}")
        os.close(writing)
        reader.join()
    assert len(json.loads(got[0])["arms"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["md", "html", "csv"])
def test_a_report_is_replaced_only_until_it_is_edited(tiny, tmp_path, suffix):
    record, report = tmp_path / "record.json", tmp_path / f"report.{suffix}"
    cli("bench", tiny, "-n", "2", *BRIEF, "-o", record)
    for _ in range(2):
        cli("report", record, "-o", report)
    report.write_text(edited := report.read_text().replace("tiny", "mine"))
    assert "--force" in refusal("report", record, "-o", report)
    assert report.read_text() == edited


def test_a_thousands_comma_is_not_taken_for_a_list(tiny):
    assert "write 1000" in cli("bench", tiny, "-d", "1,000", status=2).stderr
