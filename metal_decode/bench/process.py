"""Running an arm's process so that none is ever left behind."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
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


@contextmanager
def _ended_with_us(group: int) -> Iterator[None]:
    """Even if we get SIGKILL: a shell waits for our end of a pipe to close, and then ends the group."""
    script, quiet = ["/bin/sh", "-c", f"read line; kill -s KILL -- -{group}"], subprocess.DEVNULL
    with subprocess.Popen(script, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as shell:
        try:
            yield
        finally:
            shell.kill()


def run(
    command: Sequence[str],
    timeout_s: float,
    name: str | None = None,
    stdin: str = "",
    environment: Mapping[str, str] | None = None,
) -> Finished:
    name = name or Path(command[0]).name
    pipe = subprocess.PIPE
    try:
        # Its own session, so that it has no terminal, and whatever it starts can be ended with it.
        child = subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            encoding="utf-8",
            errors="replace",
            env=environment,
            start_new_session=True,
        )
    except OSError as error:
        raise SetupError(f"cannot run {command[0]}: {error.strerror}; build it again") from None
    with child:
        try:
            with _ended_with_us(child.pid):
                stdout, stderr = child.communicate(stdin, timeout_s)
        except subprocess.TimeoutExpired:
            raise SetupError(f"{name} did not finish in {timeout_s:g} s; if it is only slow, raise --timeout") from None
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies.
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    return Finished(child.returncode, stdout, stderr)
