"""Ollama's store, and the commands that show and manage what is on disk."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from metal_decode.hub import huggingface
from tests.hub.conftest import inspect, run
from tests.hub.test_convert import write_source
from tests.support import cli_json, refusal

LIBRARY = "registry.ollama.ai/library"


def put_in_ollama(store, place, model, *other_kinds, digest="0a1b"):
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": "sha256:ff"} for kind in other_kinds]
    if model:
        shutil.copy(model, store / "blobs" / f"sha256-{digest}")
        layers.append({"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"})
    (manifest := store / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    return store / "blobs" / f"sha256-{digest}"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.mark.parametrize(
    ("place", "name"),
    [
        (f"{LIBRARY}/tiny3.5/latest", "tiny3.5"),
        (f"{LIBRARY}/tiny/1b-q4_K_M", "Tiny:1b-Q4_K_M"),
        (f"{LIBRARY}/smollm2/latest", "smollm2:latest"),
        ("registry.ollama.ai/someone/tiny/latest", "someone/tiny"),
        ("registry.ollama.ai/someone/tiny/v2", "someone/tiny:v2"),
        ("hf.co/someone/tiny-GGUF/Q8_0", "hf.co/someone/tiny-GGUF:Q8_0"),
    ],
)
def test_a_model_in_ollamas_store_runs_by_its_name(store, tiny, place, name):
    blob = put_in_ollama(store, place, tiny, "license")
    assert [cli_json("inspect", name)[key] for key in ("name", "path")] == [name, str(blob)]
    assert (
        cli_json("generate", name, "-T", "1", "-n", "3")["tokens"]
        == cli_json("generate", tiny, "-T", "1", "-n", "3")["tokens"]
    )


def test_what_we_cannot_honour_of_an_ollama_model_is_said(store, tiny):
    put_in_ollama(store, f"{LIBRARY}/told/latest", tiny, "system")
    put_in_ollama(store, f"{LIBRARY}/tuned/latest", tiny, "adapter")
    put_in_ollama(store, f"{LIBRARY}/remote/cloud", None)
    put_in_ollama(store, f"{LIBRARY}/lost/latest", tiny, digest="0c").unlink()
    for name, said in {
        "told": "Modelfile of Ollama's told is missing or damaged",
        "tuned": "LoRA",
        "remote:cloud": "no GGUF",
        "lost": "ollama pull",
        "told:2b": "Ollama holds",
    }.items():
        assert said in refusal("inspect", name)


def listed(hub):
    return {
        each["name"]: (each["kept_by"], each["removable"]) for each in json.loads(run(hub, "models", "list", "--json"))
    }


def large_files(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 20_000)


@pytest.mark.slow
def test_what_we_pulled_is_listed_and_removed_whole(hub, tmp_path):
    assert listed(hub) == {}
    first = Path(run(hub, "models", "pull", "owner/repo:Q8_0").strip())
    assert first.name == "m-Q8_0-00001-of-00002.gguf"
    run(hub, "models", "pull", "owner/repo:F16")
    assert listed(hub) == {f"owner/repo:{tag}": ("Hugging Face cache", True) for tag in ("Q8_0", "F16")}
    assert "owner/repo:Q8_0" in run(hub, "models", "list")
    hub.requests.clear()
    assert run(hub, "models", "rm", "owner/repo:q8_0").count("Removed") == 2
    assert "no model that" in run(hub, "models", "rm", "owner/repo:Q8_0", status=1)
    assert list(listed(hub)) == ["owner/repo:F16"]
    run(hub, "models", "rm", "owner/repo")
    assert (large_files(tmp_path / "hf"), hub.requests) == ([], [])


@pytest.mark.slow
def test_rm_touches_nothing_that_another_program_put_there(hub, tiny, tmp_path):
    script = "import huggingface_hub as h; h.hf_hub_download('owner/repo', 'm.F16.gguf')"
    subprocess.run([sys.executable, "-c", script], env=hub.environment, check=True)
    hub.files["twin-F32.gguf"] = hub.files["m.F16.gguf"]  # The same blob.
    for tag in ("F16", "F32"):
        run(hub, "models", "pull", f"owner/repo:{tag}")
    put_in_ollama(tmp_path / ".ollama/models", f"{LIBRARY}/tiny/latest", tiny)
    (studio := tmp_path / ".lmstudio/models/acme/tiny/tiny-Q8_0.gguf").parent.mkdir(parents=True)
    (tmp_path / "cache").mkdir(exist_ok=True)
    mine = [shutil.copy(tiny, path) for path in (studio, tmp_path / "own.gguf", tmp_path / "cache/stray.gguf")]
    keepers = {"owner/repo:F16": "Hugging Face cache", "owner/repo:F32": "Hugging Face cache"}
    keepers |= {"acme/tiny:Q8_0": "LM Studio", "tiny:latest": "Ollama"}
    assert listed(hub) == {name: (keeper, False) for name, keeper in keepers.items()}
    before = large_files(tmp_path)
    for name in (*keepers, "tiny", *mine, tmp_path, ""):
        assert "metal-decode" in run(hub, "models", "rm", name, status=1)
    assert large_files(tmp_path) == before


@pytest.mark.slow
def test_a_conversion_goes_with_what_was_downloaded_for_it_and_never_with_a_folder(hub, tmp_path):
    write_source(folder := tmp_path / "source", shards=2)
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    for name in ("owner/repo", folder):
        assert run(hub, "models", "pull", name).strip() == inspect(hub, name)["path"]
    assert listed(hub) == dict.fromkeys(["owner/repo", str(folder)], ("metal-decode", True))
    for name in ("owner/repo", f"{folder}/"):
        run(hub, "models", "rm", name)
    assert listed(hub) == {}
    assert large_files(tmp_path / "hf") + large_files(tmp_path / "cache") == []
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == hub.files


@pytest.mark.slow
def test_a_file_that_only_holds_the_tag_is_neither_run_nor_removed_for_one_that_ends_in_it(hub, tiny):
    hub.files |= {"m-Q4_K_M.gguf": tiny.read_bytes(), "m-Q4_K_M-imat.gguf": tiny.read_bytes() + bytes(32)}
    run(hub, "models", "pull", "owner/repo:Q4_K_M-imat")
    assert inspect(hub, "owner/repo:Q4_K_M", HF_HUB_OFFLINE="1")["name"] == "m-Q4_K_M-imat"
    assert "no model that" in run(hub, "models", "rm", "owner/repo:Q4_K_M", status=1)
    assert inspect(hub, "owner/repo:Q4_K_M")["name"] == "m-Q4_K_M"


@pytest.mark.slow
def test_our_copy_is_removed_though_ollama_has_one_of_the_same_name(hub, tiny, tmp_path):
    run(hub, "models", "pull", "hf.co/owner/repo:F16")
    put_in_ollama(tmp_path / ".ollama/models", "hf.co/owner/repo/F16", tiny)
    run(hub, "models", "rm", "hf.co/owner/repo:F16")
    assert listed(hub) == {"hf.co/owner/repo:F16": ("Ollama", False)}


def test_a_download_stays_out_of_the_store_that_repositories_share(empty_cache, tmp_path, monkeypatch):
    from huggingface_hub.utils import _shared_blobs as shared

    seen = []
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download",
        lambda *given, **options: seen.append(shared.shared_blobs_enabled()) or tmp_path,
    )
    huggingface._download("owner/absent", "m.gguf")
    assert (seen, shared.shared_blobs_enabled()) == ([False], True)


@pytest.mark.slow
def test_damage_elsewhere_does_not_stop_the_list(hub, tiny, tmp_path):
    run(hub, "models", "pull", "owner/repo:F16")
    (tmp_path / "hf/hub/models--owner--repo/snapshots/gone").symlink_to("nowhere")
    put_in_ollama(tmp_path / ".ollama/models", f"{LIBRARY}/tiny/latest", tiny)
    (tmp_path / ".ollama/models/manifests" / LIBRARY / "tiny/latest").write_text("[" * 100_000)
    hub.environment["METAL_DECODE_CACHE"] = str(tiny / "not a folder")
    assert list(listed(hub)) == ["owner/repo:F16"]
