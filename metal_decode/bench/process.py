"""Runs a child process with a timeout, and makes sure that neither it nor its descendants outlive us."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metal_decode.errors import SetupError

_Environment = Mapping[str, str] | None


@dataclass(frozen=True)
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def failure(self) -> str:
        cause = f"was killed by signal {-self.status}" if self.status < 0 else f"exited with status {self.status}"
        lines = self.stderr.strip().splitlines()
        return f"{cause} ({lines[-1][:300]})" if lines else cause


@contextmanager
def _kill_if_we_die(group: int) -> Iterator[None]:
    """Kill the process group even if we get SIGKILL: a watchdog shell waits for our end of its stdin to close."""
    script, quiet = ["/bin/sh", "-c", f"read line; kill -s KILL -- -{group}"], subprocess.DEVNULL
    with subprocess.Popen(script, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as shell:
        try:
            yield
        finally:
            shell.kill()


@contextmanager
def started(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    """Start a child with these Popen options. When the block ends, it and all that it started are killed."""
    try:
        # In a new session the child has no terminal, and whatever it starts can be killed with it.
        child = subprocess.Popen(command, encoding="utf-8", errors="replace", start_new_session=True, **options)
    except OSError as error:
        raise SetupError(f"cannot run {command[0]}: {error.strerror}; build it again") from None
    with child:
        try:
            with _kill_if_we_die(child.pid):
                yield child
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies.
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def timed_out(name: str, timeout_s: float) -> SetupError:
    return SetupError(f"{name} did not finish in {timeout_s:g} s; if it is only slow, raise --timeout")


def run(
    command: Sequence[str], timeout_s: float, name: str | None = None, stdin: str = "", environment: _Environment = None
) -> Finished:
    pipe = subprocess.PIPE
    with started(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment) as child:
        try:
            stdout, stderr = child.communicate(stdin, timeout_s)
        except subprocess.TimeoutExpired:
            raise timed_out(name or Path(command[0]).name, timeout_s) from None
    return Finished(child.returncode, stdout, stderr)
