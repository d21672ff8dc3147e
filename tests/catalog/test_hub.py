"""owner/repo:QUANT, against a stand-in for Hugging Face on 127.0.0.1."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from metal_decode.catalog import hub as catalog_hub
from tests.catalog.test_convert import write_source
from tests.models import write_gguf
from tests.support import start


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.requests.append(self.path)
        route, files = self.path.partition("?")[0], self.server.files
        if route == "/api/models/owner/repo/tree/main":
            entries = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            self.answer(200, json.dumps(entries).encode())
        elif (name := route.removeprefix("/owner/repo/resolve/main/")) in files:
            headers = {"ETag": f'"{hashlib.sha256(files[name]).hexdigest()}"', "X-Repo-Commit": "a" * 40}
            self.answer(200, files[name], headers, cut=self.server.cut)
        elif name != route:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": "a" * 40})
        else:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, headers=(), cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)
            if cut:
                self.server.began.set()
                self.server.released.wait(30)


@pytest.fixture
def hub(tmp_path, tiny):
    write_gguf(tmp_path / "m-Q8_0.gguf", kind="Q8_0", split_max_tensors=12)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
        server.files |= {"m.F16.gguf": tiny.read_bytes(), "m.BF16.gguf": b"", "mmproj-F16.gguf": b""}
        server.requests, server.cut, server.began, server.released = [], False, threading.Event(), threading.Event()
        server.environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def inspect(hub, *model, status=0, **variables):
    with start("inspect", *model, "--json", env=hub.environment | variables, text=True) as process:
        output, errors = process.communicate()
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return errors.splitlines()[-1] if status else json.loads(output)


def test_a_quant_downloads_once_and_then_needs_no_network(hub, tiny):
    path = Path(inspect(hub, "owner/repo:f16")["path"])
    assert (path.name, path.read_bytes()) == ("m.F16.gguf", tiny.read_bytes())
    hub.requests.clear()
    assert inspect(hub, "owner/repo:F16")["path"] == str(path)
    assert hub.requests == []


def test_every_shard_downloads_and_a_lost_one_comes_again(hub):
    first = Path(inspect(hub, "owner/repo:Q8_0")["path"])
    first.with_name("m-Q8_0-00002-of-00002.gguf").unlink()
    assert inspect(hub, "owner/repo:Q8_0")["tensor_types"] == {"Q8_0": 16, "F32": 5}


def test_a_killed_download_is_not_taken_for_a_whole_one(hub, tiny):
    hub.cut = True
    with start("inspect", "owner/repo:F16", env=hub.environment) as process:
        assert hub.began.wait(60)
        process.kill()
    hub.cut = False
    assert Path(inspect(hub, "owner/repo:F16")["path"]).read_bytes() == tiny.read_bytes()


def test_what_is_missing_is_named(hub):
    assert "choose one of BF16, F16, Q8_0" in inspect(hub, "owner/repo:Q4_K_M", status=1)
    assert "no repository owner/other" in inspect(hub, "owner/other:F16", status=1)
    assert "owner/repo:F16 is not on disk" in inspect(hub, "owner/repo:F16", status=1, HF_HUB_OFFLINE="1")


def test_with_no_model_named_it_is_model_path_then_lm_studios_openchat(hub, tiny, tmp_path):
    message = inspect(hub, status=1)
    assert all(name in message for name in ("smollm2", "openchat ", "openchat-shape"))
    held = tmp_path / ".lmstudio/models/TheBloke/openchat-3.5-1210-GGUF/openchat-3.5-1210.Q4_K_S.gguf"
    held.parent.mkdir(parents=True)
    shutil.copy(tiny, held)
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
    assert catalog_hub.find(f"acme/{repository}", "Q8_0") is None
    (folder / "tiny-instruct-MTP-Q8_0.gguf").touch()
    assert catalog_hub.find(f"acme/{repository}", "Q8_0").name == "tiny-instruct-MTP-Q8_0.gguf"
    assert catalog_hub.find(f"acme/{repository}", f"{beside}-Q8_0") == folder / f"{beside}-Q8_0.gguf"


def test_a_safetensors_repository_is_converted_once(hub, tmp_path, empty_cache):
    hub.environment["METAL_DECODE_CACHE"] = str(empty_cache)
    assert "owner/repo:QUANT" in inspect(hub, "owner/repo", status=1, HF_HOME=str(tmp_path / "other"))
    write_source(tmp_path / "source", shards=2)
    hub.files |= {path.name: path.read_bytes() for path in (tmp_path / "source").iterdir()}
    assert inspect(hub, "owner/repo")["tensor_types"] == {"Q8_0": 16, "F32": 5}
    hub.requests.clear()
    assert (inspect(hub, "owner/repo")["name"], hub.requests) == ("repo-Q8_0", [])
    assert "there is no file" in inspect(hub, "models/typo.gguf", status=1)
