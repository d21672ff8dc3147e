"""Running an arm's process so that none is ever left behind."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from metal_decode.errors import SetupError


@dataclass(frozen=True)
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def failure(self) -> str:
        how = f"was killed by signal {-self.status}" if self.status < 0 else f"exited with status {self.status}"
        last = self.stderr.strip().splitlines()[-1:]
        return f"{how} ({last[0][:300]})" if last else how


def run(command: Sequence[str], timeout_s: float, name: str | None = None, stdin: str = "") -> Finished:
    with _group() as group:
        return _run_in(group, command, timeout_s, name or Path(command[0]).name, stdin)


@contextmanager
def _group() -> Iterator[int]:
    """A process group that ends when we do, even by SIGKILL: its leader waits for our end of a pipe to close."""
    quiet = subprocess.DEVNULL
    script = ["/bin/sh", "-c", "read line; kill -s KILL 0"]
    with subprocess.Popen(script, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0) as leader:
        yield leader.pid


def _run_in(group: int, command: Sequence[str], timeout_s: float, name: str, stdin: str) -> Finished:
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            encoding="utf-8",
            errors="replace",
            process_group=group,
        )
    except OSError as error:
        raise SetupError(f"cannot run {command[0]}: {error.strerror}; build it again") from None
    with child:
        try:
            stdout, stderr = child.communicate(stdin, timeout_s)
        except subprocess.TimeoutExpired:
            raise SetupError(f"{name} did not finish in {timeout_s:g} s; if it is only slow, raise --timeout") from None
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies.
                os.killpg(group, signal.SIGKILL)
            child.wait()
    return Finished(child.returncode, stdout, stderr)
