"""A stand-in for Hugging Face on 127.0.0.1."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.models import write_gguf
from tests.support import start


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.requests.append(self.path)
        route, files = self.path.partition("?")[0].replace("a" * 40, "main"), self.server.files
        if route == "/api/models/owner/repo/tree/main":
            entries = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            self.answer(200, json.dumps(entries).encode())
        elif (name := route.removeprefix("/owner/repo/resolve/main/")) in files:
            headers = {"ETag": f'"{hashlib.sha256(files[name]).hexdigest()}"', "X-Repo-Commit": "a" * 40}
            self.answer(200, files[name], headers, cut=self.server.cut)
        elif name != route:
            self.answer(404, b"", self.server.absence)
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
        server.absence = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": "a" * 40}
        server.environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "OLLAMA_"))} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HOME": str(tmp_path),
            "METAL_DECODE_CACHE": str(tmp_path / "cache"),
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def run(hub, *words, status=0, **variables):
    """Its output, or the line of its error."""
    with start(*words, env=hub.environment | variables, text=True) as process:
        output, errors = process.communicate()
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return errors.splitlines()[-1] if status else output


def inspect(hub, *model, status=0, **variables):
    output = run(hub, "inspect", *model, "--json", status=status, **variables)
    return output if status else json.loads(output)
