"""Run `metal-decode serve` in a subprocess, and send it requests."""

import http.client
import json
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

COMMAND = [sys.executable, "-m", "metal_decode"]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@dataclass(frozen=True)
class Served:
    port: int
    pid: int


def post(port: int, route: str, body: bytes | dict[str, Any]) -> closing[http.client.HTTPConnection]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    connection.request("POST", route, body if isinstance(body, bytes) else json.dumps(body))
    return closing(connection)


@contextmanager
def served(model: str, *options: str) -> Iterator[Served]:
    command = [*COMMAND, "serve", model, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            port = next(int(match[1]) for line in server.stderr if (match := re.search(r"127\.0\.0\.1:(\d+)", line)))
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield Served(port, server.pid)
        finally:
            server.send_signal(signal.SIGTERM)
            assert server.wait(30) == 0, "the server did not end cleanly"
