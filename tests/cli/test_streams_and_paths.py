"""Pipes, full disks and awkward paths: the exit status stays true, and trouble gets one line."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.records import arm, record, saved
from tests.support import cli, cli_json, finish, refusal


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.fixture
def gate(tmp_path):
    slow, base = (saved(tmp_path, record(arm([ms, ms + 0.1, ms])), f"{ms}.json") for ms in (20, 10))
    return "report", slow, "--baseline", base


@pytest.mark.slow
@pytest.mark.parametrize("closed", [("stdout",), ("stdout", "stderr")])
def test_a_failed_gate_or_verify_fails_into_a_closed_pipe(gate, tiny, tmp_path, closed_pipe, closed):
    (tmp_path / "trace").write_text("step=0 token=5\nstep=1 token=5\n")
    pipes = dict.fromkeys(closed, closed_pipe)
    assert finish(*gate, **pipes)[0] == 1
    assert finish("verify", tiny, "--trace", tmp_path / "trace", **pipes)[0] == 1
    assert finish(*gate[:2], **pipes)[0] == 0


def test_nan_is_no_tolerance_and_no_timeout(gate, tiny):
    assert "not a number" in cli(*gate, "--tolerance", "nan", status=2).stderr
    assert "not a number" in cli("compare", tiny, "--timeout", "nan", status=2).stderr


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_stdout_gets_one_line_and_the_record_is_still_saved(tiny, tmp_path):
    with Path("/dev/full").open("w") as full:
        for words in (["--help"], ["generate", tiny, "-p", "a"], ["bench", tiny, "-n", 1, "-o", tmp_path / "r"]):
            status, _, errors = finish(*words, stdout=full)
            assert (status, "No space left" in errors.splitlines()[-1]) == (1, True)
    assert (tmp_path / "r").exists()


@pytest.mark.slow
def test_a_closed_stdout_gets_one_line(tiny):
    script = '"$0" -m metal_decode inspect "$1" >&-'
    finished = subprocess.run(["sh", "-c", script, sys.executable, tiny], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr.count("\n"), "closed" in finished.stderr) == (1, 1, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["x" * 300, "loop", "loop/inside", "locked/inside"], ids=lambda name: name[:13])
def test_a_path_that_cannot_be_used_gets_one_line(gate, tmp_path, name):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "locked").mkdir(mode=0)
    for words in (["inspect"], ["report"], [*gate[:2], "-o"]):
        status, _, errors = finish(*words, tmp_path / name)
        assert (status, errors.count("\n"), errors.startswith("error: cannot ")) == (1, 1, True), errors
    (tmp_path / "locked").chmod(0o700)


def test_the_longest_name_can_be_written(gate, tmp_path):
    cli(*gate[:2], "-o", tmp_path / ("x" * 255))
    assert (tmp_path / ("x" * 255)).read_text().startswith("## ")


def test_an_endless_file_is_not_read_to_its_end(monkeypatch):
    monkeypatch.setattr("metal_decode.utils.files.MAX_TEXT_BYTES", 1 << 20)
    assert "past the limit of 1 MiB" in refusal("report", "/dev/zero")


@pytest.mark.slow
def test_a_read_only_cache_that_holds_the_model_works(tiny, empty_cache):
    from metal_decode.hub import generated

    generated.get_or_create("smollm2-Q8_0.gguf", 1, lambda path: shutil.copy(tiny, path))
    for path in [*empty_cache.rglob("*"), empty_cache]:
        path.chmod(0o555)
    status, output, errors = finish("compare", "smollm2", "-n", 2, "-r", 1, "--rounds", 1, "--peer", "metal-decode")
    assert (status, "ms/token" in output, "will not be saved" in errors) == (0, True, True), errors
    for path in [empty_cache, *empty_cache.rglob("*")]:
        path.chmod(0o755)


@pytest.mark.slow
@pytest.mark.parametrize(("piped", "warned"), [("The code is 4711.", True), ("", False)])
def test_piped_text_beside_a_prompt_gets_a_warning_and_stays_unread(tiny, piped, warned):
    reader, writer = os.pipe()
    os.write(writer, piped.encode())
    os.close(writer)
    assert ("-f -" in finish("generate", tiny, "-p", "a", "-n", 1, stdin=reader)[2]) == warned
    assert os.read(reader, 99) == piped.encode()
    os.close(reader)


def test_a_file_or_stdin_joins_the_prompt(tiny, tmp_path):
    (tmp_path / "text").write_text("the dog")
    expected = cli_json("tokenize", tiny, "sum up\n\nthe dog")
    for source in ("-", tmp_path / "text"):
        result = cli_json("generate", tiny, "-p", "sum up", "-f", source, "-n", 1, stdin="the dog")
        assert result["prompt_tokens"] == expected


def test_repeated_depths_accumulate(tiny):
    arms = cli_json("bench", tiny, "-n", 1, "-r", 1, "--mode", "sync", "-d", "4", "-d", "0,8")["arms"]
    assert [each["depth"] for each in arms] == [0, 4, 8]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["-p", "b"], "-p is given 2 times"),
        (["--top-k", "3"], "top-k, top-p, min-p and the seed have no effect"),
        (["--kernels", "reference", "-t", "2"], "thread count has no effect"),
    ],
)
def test_an_option_without_effect_gets_a_warning(tiny, options, named):
    assert named in cli("generate", tiny, "-p", "a", "-n", 1, *options).stderr
