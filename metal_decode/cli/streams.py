"""The standard streams, any of which may be closed, full, or a broken pipe."""

import io
import os
import select
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO, TextIO

from metal_decode.errors import InputError, SetupError
from metal_decode.utils import files


def _silence(stream: TextIO) -> None:
    """Redirect a failed stream to /dev/null, so that Python's flush at exit does not fail too."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


class Stdout:
    """A stdout whose writes never raise, so that a command can still save its work and exit with the right status."""

    def __init__(self) -> None:
        self.is_open = True
        self._failure: str | None = None

    def write(self, text: str) -> None:
        if sys.stdout is None:
            self.is_open, self._failure = False, "it is closed"
        if not self.is_open:
            return
        try:
            sys.stdout.flush()
            data = memoryview(text.encode(errors="replace"))
            while data:  # Under `python -u`, a write may be partial.
                data = data[sys.stdout.buffer.write(data) :]
            sys.stdout.buffer.flush()
        except OSError as error:
            self.is_open = False
            self._failure = None if isinstance(error, BrokenPipeError) else error.strerror  # As with `| head`.
            _silence(sys.stdout)

    def require_written(self) -> None:
        if self._failure:
            raise SetupError(f"cannot write to stdout: {self._failure}; free some space, or send it elsewhere")


def write_error(text: str) -> None:
    if sys.stderr is not None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            _silence(sys.stderr)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def stdin_has_more() -> bool:
    """Return whether text is piped in, or may yet be, without reading any: that would break a `while read` loop."""
    import fcntl
    import termios

    if sys.stdin is None:
        return False
    try:
        descriptor = sys.stdin.fileno()
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return status.st_size > os.lseek(descriptor, 0, os.SEEK_CUR)
        if stat.S_ISCHR(status.st_mode):
            return False
        waiting = any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
        return waiting or (stat.S_ISFIFO(status.st_mode) and not select.select([descriptor], [], [], 0)[0])
    except io.UnsupportedOperation:  # stdin was replaced by an in-memory stream.
        return sys.stdin.readable() and bool(sys.stdin.read(1))
    except OSError:
        return False


def stdin_bytes() -> BinaryIO:
    if sys.stdin is None:
        raise InputError("stdin is closed; give -f a file")
    return sys.stdin.buffer


def text_pieces(file: Path) -> Iterator[str]:
    """Stream a file, or stdin for -. The first piece is read at once, so a wrong path fails before a model loads."""
    pieces = files.stream_pieces(stdin_bytes(), "stdin") if str(file) == "-" else files.read_pieces(file)
    return chain([next(pieces, "")], pieces)
