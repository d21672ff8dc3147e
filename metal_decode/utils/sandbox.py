"""Run untrusted chat templates and grammars in subprocesses, which have time and memory limits and may crash."""

import atexit
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import LifoQueue

import psutil

# docs/chat.md states these limits.
MAX_SECONDS = 3
MAX_CHARACTERS = 16 << 20
MAX_MEMORY_BYTES = 512 << 20
_POLL_S = 0.01
_WORKERS = 4  # Several workers keep one slow template or schema from blocking other requests.
_closed = threading.Event()


class _SandboxProcess:
    """A sandbox_worker.py process, started on first use and kept: a start costs as much as a hundred renders."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._forget)

    def ask(self, request: str) -> dict[str, str]:
        try:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                self._process = _start()
            reply = _exchange(self._process, request)
        except BaseException:
            self._stop()
            raise
        if "failed" in reply:
            self._stop()
        return reply

    def _forget(self) -> None:
        self._process = None

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()


def _start() -> subprocess.Popen[bytes]:
    script = Path(__file__).with_name("sandbox_worker.py")
    return subprocess.Popen(
        [sys.executable, "-P", script, str(MAX_SECONDS), str(MAX_CHARACTERS)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path[1:]))},
        start_new_session=True,  # Keep Ctrl-C from reaching the worker.
    )


def _exchange(process: subprocess.Popen[bytes], request: str) -> dict[str, str]:
    assert process.stdin and process.stdout
    # macOS enforces no limit on a process's memory, so we watch it.
    with suppress(BrokenPipeError, psutil.Error), selectors.DefaultSelector() as selector:
        process.stdin.write(request.encode() + b"\n")
        process.stdin.flush()
        selector.register(process.stdout, selectors.EVENT_READ)
        while not selector.select(_POLL_S):
            if psutil.Process(process.pid).memory_info().rss > MAX_MEMORY_BYTES:
                return {"failed": f"it took more than the limit of {MAX_MEMORY_BYTES >> 20} MiB of memory"}
    if (line := process.stdout.readline()).endswith(b"\n"):
        return dict(json.loads(line))
    if process.wait() == -signal.SIGALRM:
        return {"failed": f"it ran past the limit of {MAX_SECONDS} s"}
    return {"failed": f"its process ended with status {process.returncode}"}


@contextmanager
def closed() -> Iterator[None]:
    """Within the block, fail the jobs that are waiting for a worker, so that their threads end soon."""
    _closed.set()
    try:
        yield
    finally:
        _closed.clear()


_idle_workers: LifoQueue[_SandboxProcess]  # Last in, first out, so that spare workers may never need to start.


def _fill_pool() -> None:
    global _idle_workers
    _idle_workers = LifoQueue()
    for _ in range(_WORKERS):
        _idle_workers.put(_SandboxProcess())


def ask(request: str) -> dict[str, str]:
    """Send a JSON request to a worker. The reply holds "text", or the reason under "refused" or "failed"."""
    worker = _idle_workers.get()
    try:
        return {"failed": "the program is stopping"} if _closed.is_set() else worker.ask(request)
    finally:
        _idle_workers.put(worker)


_fill_pool()
os.register_at_fork(after_in_child=_fill_pool)
