"""Measures one Python engine in a fresh process: a WorkerRequest on stdin, a WorkerReply on the last line of stdout."""

import importlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from metal_decode import errors, hub
from metal_decode.bench import process, turns
from metal_decode.bench.workload import Measurement, Workload

_ARGV = (sys.executable, "-P", "-m", "metal_decode.bench.worker")  # -P keeps the working directory off the module path.
_SETTLE_S = 0.05  # After its turn, an engine's threads may spin for a while before they sleep.


@dataclass(frozen=True)
class WorkerRequest:
    module: str  # The name of a module with `measure(checkpoint, workload) -> Measurement`.
    path: bytes  # A path need not be UTF-8.
    workload: Workload


@dataclass(frozen=True)
class WorkerReply:
    measurement: Measurement | None = None
    error_type: str = ""
    error: str = ""


def run(name: str, request: WorkerRequest, timeout_s: float) -> Measurement:
    return _measurement(name, process.run(_ARGV, timeout_s, name, msgspec.json.encode(request).decode()))


def _measurement(name: str, finished: process.Finished) -> Measurement:
    if finished.status:
        raise errors.SetupError(f"{name} {finished.failure}; check that it runs this model on its own")
    reply = msgspec.json.decode(finished.stdout.rstrip("\n").rpartition("\n")[2], type=WorkerReply)
    if reply.measurement is None:
        raise getattr(errors, reply.error_type)(reply.error)
    return reply.measurement


class _TurnTaker:
    """A worker that computes only between `take_turn`'s start and its end."""

    def __init__(self, name: str, request: WorkerRequest, timeout_s: float, cleanup: ExitStack) -> None:
        self._name, self._timeout_s, self._left_s = name, timeout_s, timeout_s
        self.measurement: Measurement | None = None
        # Files and not pipes, because nothing reads a worker's output until it ends.
        stdin, stdout, stderr = (cleanup.enter_context(tempfile.TemporaryFile()) for _ in range(3))  # noqa: SIM115
        stdin.write(msgspec.json.encode(request))
        stdin.seek(0)
        self._outputs, (self._channel, theirs) = (stdout, stderr), socket.socketpair()
        cleanup.enter_context(self._channel)
        with theirs:
            streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr, "pass_fds": [theirs.fileno()]}
            self._child = cleanup.enter_context(process.started([*_ARGV, str(theirs.fileno())], **streams))

    def take_turn(self) -> None:
        time.sleep(_SETTLE_S)
        with suppress(ConnectionError):  # The worker has died, which `wait` reports.
            self._channel.sendall(b".")
        self.wait()

    def wait(self) -> None:
        """Wait until the worker asks for a turn, or ends."""
        start_s = time.monotonic()
        try:
            self._channel.settimeout(max(self._left_s, 1e-3))
            with suppress(ConnectionError):
                if self._channel.recv(1):
                    return
            status = self._child.wait(max(self._left_s, 1e-3))
        except (TimeoutError, subprocess.TimeoutExpired):
            raise process.timed_out(self._name, self._timeout_s) from None
        finally:
            self._left_s -= time.monotonic() - start_s
        stdout, stderr = (os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0) for file in self._outputs)
        finished = process.Finished(status, stdout.decode(errors="replace"), stderr.decode(errors="replace"))
        self.measurement = _measurement(self._name, finished)


def run_in_turns(requests: Sequence[tuple[str, WorkerRequest]], timeout_s: float) -> list[Measurement]:
    """Keep the workers loaded together, and let one run at a time: a repetition each, in an order that reverses.

    A worker's first turn loads its model. `timeout_s` limits the sum of a worker's own turns.
    """
    with ExitStack() as cleanup:
        workers = [_TurnTaker(name, request, timeout_s, cleanup) for name, request in requests]
        for worker in workers:
            worker.wait()
        order = workers
        while order := [worker for worker in order if worker.measurement is None]:
            for worker in order:
                worker.take_turn()
            order = order[::-1]
    return [worker.measurement for worker in workers if worker.measurement]


def _main() -> None:
    if sys.argv[1:]:
        turns.connect(int(sys.argv[1]))
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=WorkerRequest)
    try:
        module = importlib.import_module(request.module)
        turns.wait()
        checkpoint = hub.open_checkpoint(Path(os.fsdecode(request.path)))
        reply = WorkerReply(module.measure(checkpoint, request.workload))
    except errors.Error as error:
        reply = WorkerReply(error_type=type(error).__name__, error=str(error).encode(errors="replace").decode())
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(reply) + b"\n")


if __name__ == "__main__":
    _main()
