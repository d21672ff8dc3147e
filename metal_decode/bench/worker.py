"""Measures one Python engine in a fresh process: a WorkerRequest on stdin, a WorkerReply on the last line of stdout."""

import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec

from metal_decode import errors, hub
from metal_decode.bench import process
from metal_decode.bench.workload import Measurement, Workload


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
    argv = [sys.executable, "-P", "-m", __name__]  # -P keeps the working directory off the module path.
    finished = process.run(argv, timeout_s, name, msgspec.json.encode(request).decode())
    if finished.status:
        raise errors.SetupError(f"{name} {finished.failure}; check that it runs this model on its own")
    reply = msgspec.json.decode(finished.stdout.rstrip("\n").rpartition("\n")[2], type=WorkerReply)
    if reply.measurement is None:
        raise getattr(errors, reply.error_type)(reply.error)
    return reply.measurement


def _main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=WorkerRequest)
    try:
        checkpoint = hub.open_checkpoint(Path(os.fsdecode(request.path)))
        reply = WorkerReply(importlib.import_module(request.module).measure(checkpoint, request.workload))
    except errors.Error as error:
        reply = WorkerReply(error_type=type(error).__name__, error=str(error).encode(errors="replace").decode())
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(reply) + b"\n")


if __name__ == "__main__":
    _main()
