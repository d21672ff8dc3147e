"""owner/repo, with and without a tag."""

import json
import os
import shutil
from pathlib import Path

import pytest

from metal_decode.hub import huggingface
from tests.hub.conftest import Hub, inspect
from tests.hub.test_convert import write_source
from tests.support import start


@pytest.mark.slow
def test_a_quant_downloads_once_and_then_needs_no_network(hub, tiny):
    path = Path(inspect(hub, "owner/repo:f16")["path"])
    assert (path.name, path.read_bytes()) == ("m.F16.gguf", tiny.read_bytes())
    hub.requests.clear()
    assert inspect(hub, "owner/repo:F16")["path"] == str(path)
    assert hub.requests == []


@pytest.mark.slow
def test_every_shard_downloads_and_a_lost_one_comes_again(hub):
    first = Path(inspect(hub, "owner/repo:Q8_0")["path"])
    first.with_name("m-Q8_0-00002-of-00002.gguf").unlink()
    assert inspect(hub, "owner/repo:Q8_0")["tensor_types"] == {"Q8_0": 16, "F32": 5}


@pytest.mark.slow
def test_a_killed_download_is_not_taken_for_a_whole_one(hub, tiny):
    hub.cut = True
    with start("inspect", "owner/repo:F16", env=hub.environment) as process:
        assert hub.began.wait(60)
        process.kill()
    hub.cut = False
    assert Path(inspect(hub, "owner/repo:F16")["path"]).read_bytes() == tiny.read_bytes()


@pytest.mark.slow
def test_what_is_missing_is_named(hub):
    assert "choose one of BF16, F16, Q8_0" in inspect(hub, "owner/repo:Q4_K_M", status=1)
    assert "no repository owner/other" in inspect(hub, "owner/other:F16", status=1)
    assert "owner/repo:F16 is not on disk" in inspect(hub, "owner/repo:F16", status=1, HF_HUB_OFFLINE="1")


@pytest.mark.slow
def test_with_no_model_named_it_is_model_path_then_lm_studios_openchat(hub, tiny, tmp_path):
    message = inspect(hub, status=1)
    assert all(name in message for name in ("smollm2", "openchat ", "openchat-shape"))
    held = tmp_path / ".lmstudio/models/TheBloke/openchat-3.5-1210-GGUF/openchat-3.5-1210.Q4_K_S.gguf"
    held.parent.mkdir(parents=True)
    shutil.copy(tiny, held)
    assert all(
        "the published openchat file has 4,140,385,376" in inspect(hub, *name, status=1) for name in ([], ["openchat"])
    )
    os.truncate(held, 4_140_385_376)
    assert inspect(hub, "openchat")["name"] == "openchat-3.5-1210.Q4_K_S", "its digest is not openchat's"
    assert inspect(hub)["path"] == inspect(hub, "openchat")["path"] == str(held)
    assert inspect(hub, MODEL_PATH=str(tiny))["path"] == str(tiny)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("repository", "beside"),
    [
        *(("tiny-GGUF", name) for name in ("mtp-t", "eagle3-t", "t-dflash", "draft-t", "MTP/t", "mmproj")),
        ("tiny-MTP-GGUF", "mtp-t"),
    ],
)
def test_a_drafter_is_not_taken_for_the_model(tmp_path, monkeypatch, repository, beside):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / ".lmstudio/models/acme" / repository
    (folder / "MTP").mkdir(parents=True)
    (folder / f"{beside}-Q8_0.gguf").touch()
    assert huggingface.find(f"acme/{repository}", "Q8_0") is None
    (folder / "tiny-instruct-MTP-Q8_0.gguf").touch()
    assert huggingface.find(f"acme/{repository}", "Q8_0").name == "tiny-instruct-MTP-Q8_0.gguf"
    assert huggingface.find(f"acme/{repository}", f"{beside}-Q8_0") == folder / f"{beside}-Q8_0.gguf"


@pytest.mark.slow
def test_a_safetensors_repository_is_converted_once(hub, tmp_path, empty_cache):
    hub.environment["METAL_DECODE_CACHE"] = str(empty_cache)
    held, hub.files = hub.files, {}
    assert "has no config.json" in inspect(hub, "owner/repo", status=1, HF_HOME=str(tmp_path / "other"))
    hub.files = held
    write_source(tmp_path / "source", shards=2)
    hub.files |= {path.name: path.read_bytes() for path in (tmp_path / "source").iterdir()}
    assert inspect(hub, "owner/repo")["tensor_types"] == {"Q8_0": 16, "F32": 5}
    hub.requests.clear()
    assert (inspect(hub, "owner/repo")["name"], hub.requests) == ("repo-Q8_0", [])
    assert "there is no file" in inspect(hub, "models/typo.gguf", status=1)


@pytest.mark.parametrize(
    ("tag", "names", "expected"),
    [
        (None, "a-F16 b-Q8_0 c-Q4_K_M", "c-Q4_K_M"),
        (None, "a-F16 b-Q8_0", "b-Q8_0"),
        (None, "imatrix mmproj-F16 t-IQ2_M t-Q6_K", "t-IQ2_M"),
        (None, "a-F16 t.q4_k_m.imat", "t.q4_k_m.imat"),
        ("q4_0", "t-Q4_0-qat t-Q8_0", "t-Q4_0-qat"),
        ("Q4_0", "t-Q4_0-qat t-Q4_0", "t-Q4_0"),
        ("F16", "t-BF16-big", None),
        ("Q4_K", "t-Q4_K_M", None),
        ("Q8_0", "t-Q8_0-x-00001-of-00002 t-Q8_0-x-00002-of-00002", "t-Q8_0-x-00001-of-00002"),
    ],
)
def test_a_name_resolves_as_in_llama_cpps_common_download(tmp_path, monkeypatch, tag, names, expected):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder := tmp_path / ".lmstudio/models/acme/tiny-GGUF").mkdir(parents=True)
    for name in names.split():
        (folder / f"{name}.gguf").touch()
    assert huggingface.find("acme/tiny-GGUF", tag) == (expected and folder / f"{expected}.gguf")


@pytest.mark.slow
def test_with_no_tag_the_hubs_best_comes_before_what_is_on_disk_unless_it_cannot_be_reached(hub, tiny):
    inspect(hub, "owner/repo:F16")
    assert inspect(hub, "owner/repo", HF_HUB_OFFLINE="1")["name"] == "m.F16"
    hub.files |= {"config.json": b"{}"}  # Many repositories of GGUF files have one.
    assert inspect(hub, "owner/repo")["name"] == "m-Q8_0"
    hub.files |= {"m-Q4_K_M.gguf": tiny.read_bytes()}
    assert inspect(hub, "hf.co/owner/repo")["name"] == "m-Q4_K_M"
    hub.requests.clear()
    assert (inspect(hub, "owner/repo")["name"], hub.requests) == ("m-Q4_K_M", [])


def put_in_cache(home, commit, files, is_main):
    (snapshot := home / "hf/hub/models--owner--repo/snapshots" / commit).mkdir(parents=True)
    for name, data in files.items():
        (snapshot / name).write_bytes(data)
    if is_main:
        (refs := snapshot.parent.parent / "refs").mkdir()
        (refs / "main").write_text(commit)
    return snapshot


@pytest.mark.slow
def test_the_cached_commit_of_main_comes_before_one_that_was_fetched_later(hub, tiny, tmp_path):
    main = put_in_cache(tmp_path, "b" * 40, {"m-Q4_K_M.gguf": tiny.read_bytes()}, is_main=True)
    os.utime(main, (1e9, 1e9))
    put_in_cache(tmp_path, "c" * 40, {"m-Q4_K_M.gguf": tiny.read_bytes()}, is_main=False)
    for name in ("owner/repo:Q4_K_M", "hf.co/owner/repo:latest"):
        assert Path(inspect(hub, name)["path"]).parent == main


@pytest.mark.slow
def test_a_conversion_takes_no_file_from_another_commit(hub, tmp_path):
    write_source(tmp_path / "source")
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "source").iterdir()}
    older = json.loads(hub.files["config.json"]) | {"max_position_embeddings": 32}
    put_in_cache(tmp_path, "b" * 40, {"config.json": json.dumps(older).encode()}, is_main=True)
    assert inspect(hub, "owner/repo")["context_length"] == 128


@pytest.mark.slow
def test_a_refused_token_is_named(hub, monkeypatch):
    monkeypatch.setattr(
        Hub,
        "do_GET",
        lambda self: self.answer(401, b"{}", {"X-Error-Message": "Invalid credentials in Authorization header"}),
    )
    assert "refused the access token" in inspect(hub, "owner/repo:F16", status=1)


@pytest.mark.slow
def test_a_mirrors_plain_404_means_that_a_file_is_absent(hub, tmp_path):
    write_source(tmp_path / "source")
    hub.files, hub.absence = {path.name: path.read_bytes() for path in (tmp_path / "source").iterdir()}, {}
    first = inspect(hub, "owner/repo")
    hub.requests.clear()
    assert (inspect(hub, "owner/repo"), hub.requests) == (first, [])
