"""Starts a server, waits until it answers, and always ends it."""

import asyncio
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import httpx2
import psutil

from metal_decode.bench import process
from metal_decode.bench.servers.client import Client, Endpoint, NotListening, ServerError, StillLoading
from metal_decode.bench.servers.target import Target
from metal_decode.errors import SetupError

_POLL_S, _GRACE_S = 0.1, 5
_WARM_UP = [{"role": "user", "content": "Count from one to twenty."}]
_WARM_UP_TOKENS = 8
_MAX_LOG_BYTES = 64 << 20
_MARK = "METAL_DECODE_SERVER_ID"  # Every process that a server starts inherits this variable.


@dataclass(frozen=True, kw_only=True)
class Launch:
    model: Path
    threads: int
    cache_type: str = "f16"
    timeout_s: float  # For the start, and for each request.
    model_names: Sequence[str] = ()  # The values of --server-model.


@dataclass
class Running:
    endpoint: Endpoint
    child: subprocess.Popen[str] | None = None
    log_file: IO[bytes] | None = None
    model: str = ""  # The name to ask for.
    is_ours: bool = False  # Whether it is a metal-decode server, of any release.
    counts_tokens: bool = False  # Whether its streams report `usage`.

    def client(self) -> Client:
        return Client(self.endpoint, self.model, self.is_ours)

    def log(self) -> str:
        if not self.log_file:
            return ""
        size = os.fstat(descriptor := self.log_file.fileno()).st_size
        return os.pread(descriptor, _MAX_LOG_BYTES, max(size - _MAX_LOG_BYTES, 0)).decode(errors="replace")

    def require_alive(self) -> None:
        if self.child and (status := self.child.poll()) is not None:
            last_line = "".join(self.log().strip().splitlines()[-1:])
            cause = process.Finished(status, "", "").failure + (f" ({last_line})" if last_line else "")
            remedy = "run its command by hand to see why" if status else "keep it in the foreground, or give its URL"
            raise ServerError(f"it {cause}; {remedy}")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _end(child: subprocess.Popen[str], mark: str) -> None:
    """Let the server clean up after SIGTERM. Then kill all that it started, even daemons that left its group."""
    with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
        os.killpg(child.pid, signal.SIGTERM)
        child.wait(_GRACE_S)
    for other in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if other.environ().get(_MARK) == mark:
                other.kill()


@contextmanager
def running(target: Target, launch: Launch, environment: Mapping[str, str] | None = None) -> Iterator[Running]:
    """Yield the server once it has answered a warm-up request."""
    with ExitStack() as cleanup:
        url = target.url or httpx2.URL(f"http://127.0.0.1:{_free_port()}/v1/")
        server = Running(Endpoint(url, target.key, launch.timeout_s))
        if not target.url:
            server.log_file = cleanup.enter_context(tempfile.TemporaryFile())
            argv = target.argv(launch.model, url.port or 0, launch.threads, launch.cache_type)
            streams = {"stdin": subprocess.DEVNULL, "stdout": server.log_file, "stderr": subprocess.STDOUT}
            variables = {**os.environ, **target.environment, **(environment or {})}
            variables[_MARK] = mark = secrets.token_hex()
            try:
                server.child = cleanup.enter_context(process.started(argv, env=variables, **streams))
            except SetupError as error:
                raise ServerError(str(error)) from None
            cleanup.callback(_end, server.child, mark)
        try:
            asyncio.run(_wait_until_ready(server, target, launch))
            yield server
        except ServerError:
            time.sleep(_POLL_S)  # A server's sockets close just before it exits.
            server.require_alive()
            raise


async def _wait_until_ready(server: Running, target: Target, launch: Launch) -> None:
    """Only a real answer shows that a server is ready: many listen, and list their models, before they load one."""
    deadline_s = time.monotonic() + launch.timeout_s
    async with server.client() as client:
        while True:
            try:
                cards = (await client.get("models")).get("data")
                cards = cards if isinstance(cards, list) else []
                listed = [str(card["id"]) for card in cards if isinstance(card, dict) and "id" in card]
                server.is_ours = any(
                    isinstance(card, dict) and card.get("owned_by") == "metal-decode" for card in cards
                )
                server.model = client.model = _model_name(listed, target, launch)
                server.counts_tokens = bool((await client.ask(_WARM_UP, _WARM_UP_TOKENS)).usage.completion_tokens)
                return
            except (NotListening, StillLoading) as error:
                server.require_alive()
                if target.url and isinstance(error, NotListening):
                    raise
                if time.monotonic() > deadline_s:
                    cause = f"it was not ready after {launch.timeout_s:g} s, as {str(error).rpartition('; ')[0]}"
                    raise ServerError(f"{cause}; if it is only slow, raise --timeout") from None
            await asyncio.sleep(_POLL_S)


def _model_name(listed: Sequence[str], target: Target, launch: Launch) -> str:
    """Choose the model to ask for. Ollama, LM Studio and mlx-lm list every model that they could load."""
    wanted = [*launch.model_names, *target.argv(launch.model, 0, 0), launch.model.name, launch.model.stem]
    if name := next((name for each in wanted for name in (each, f"{each}:latest") if name in listed), None):
        return name
    if (in_command := target.value_of("-m", "--model")) and "{model}" not in in_command:
        return in_command
    if len(listed) > 1 or (listed and target.url and launch.model_names):
        raise ServerError(f"it lists other models ({', '.join(listed)}); give one of those with --server-model")
    return [*listed, *launch.model_names, launch.model.name][0]
