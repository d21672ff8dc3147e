import errno
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from metal_decode import hub
from metal_decode.errors import SetupError
from metal_decode.hub import cache, generated
from metal_decode.utils import files
from tests.support import cli_json, refusal, run_tool

pytestmark = pytest.mark.usefixtures("empty_cache")

MAKER = """
import sys, time
from metal_decode.hub import generated
def write(path):
    path.write_text("first half")
    print("writing", flush=True)
    time.sleep(float(sys.argv[1]))
    path.write_text("whole")
print(generated.get_or_create("entry.gguf", 5, write).read_text())
"""


def maker(seconds):
    return subprocess.Popen([sys.executable, "-c", MAKER, str(seconds)], stdout=subprocess.PIPE, text=True)


def make():
    return generated.get_or_create("entry.gguf", 5, lambda path: path.write_text("whole"))


@pytest.mark.slow
def test_two_processes_make_an_entry_once():
    outputs = sorted(process.communicate()[0] for process in [maker(1.5), maker(1.5)])
    assert outputs == ["whole\n", "writing\nwhole\n"]


def test_a_kill_leaves_nothing_that_looks_complete(empty_cache):
    with maker(60) as process:
        assert process.stdout.readline() == "writing\n"
        process.kill()
    assert not (empty_cache / "entry.gguf").exists()
    assert make().read_text() == "whole"
    assert not list(empty_cache.glob("*.partial"))


@pytest.mark.parametrize("damage", ["", "who", "whale", "whole and more"])
def test_a_file_that_is_not_as_we_wrote_it_is_neither_used_nor_replaced_nor_removed(damage):
    (changed := make()).write_text(damage)
    assert (make().name, make().read_text()) == ("entry.2.gguf", "whole")
    assert list(generated.list_entries()) == [make()]
    generated.remove(changed)
    assert changed.read_text() == damage


def test_a_killed_writers_scratch_file_is_removed_but_not_a_live_ones(empty_cache):
    with maker(60) as process:
        process.stdout.readline()
        assert generated.remove_leftovers() == []
        process.kill()
    assert len(generated.remove_leftovers()) == 1


def test_damaged_cache_files_do_no_harm(empty_cache):
    make()
    for note in empty_cache.rglob("*.json"):
        note.write_bytes(b"\xff[")
    assert make().read_text() == "whole"


def test_a_full_disk_gives_what_is_needed_and_what_there_is(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_500_000_000))
    message = refusal("inspect", "openchat-shape")
    assert "needs 4.14 GB" in message
    assert "1.50 GB free" in message


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(SetupError, match="No space"), files.replacing(path) as scratch:
        scratch.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("file", "old")]


def test_the_real_openchat_header_gives_the_published_figures(openchat_header):
    facts = cli_json("inspect", openchat_header)
    assert (facts["weight_bytes_per_token"], facts["macs_per_token"]) == (4_065_919_808, 7_110_402_048)
    assert (facts["synthetic"], facts["context_length"], facts["end_tokens"]) == (False, 8192, [2, 32000])
    assert facts["tensor_types"] == {"Q4_K": 217, "F32": 65, "Q5_K": 8, "Q6_K": 1}


@pytest.mark.slow
def test_openchat_shape_has_the_real_tensors_stays_finite_and_loads_in_llama_bench(native, openchat_header):
    facts = cli_json("inspect", "openchat-shape")
    try:
        assert (facts["weight_bytes_per_token"], facts["macs_per_token"]) == (4_065_919_808, 7_110_402_048)
        made, real = hub.describe(facts["path"]), hub.describe(openchat_header)
        assert made.synthetic, "even when it is given by its path"
        assert [(t.name, t.type, t.shape) for t in made.tensors.values()] == [
            (t.name, t.type, t.shape) for t in real.tensors.values()
        ]
        assert len(cli_json("generate", "openchat-shape", "-p", "hello", "-n", "4")["tokens"]) == 4
        options = ("-p", "0", "-n", "1", "-r", "1", "--no-warmup", "-o", "json")
        assert json.loads(run_tool("llama-bench", "-m", facts["path"], *options))[0]["model_size"] == 4_139_650_112
    finally:
        (cache.directory() / "openchat-shape.gguf").unlink()
