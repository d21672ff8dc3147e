"""Size-limited text reading, and atomic file writes."""

import codecs
import io
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from metal_decode.errors import InputError, SetupError

MAX_TEXT_BYTES = 256 << 20
_PIECE_BYTES = 1 << 14


def expand_user(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown ~user)


def read_stream(stream: BinaryIO, source: str) -> str:
    data = stream.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{source} is past the limit of {MAX_TEXT_BYTES >> 20} MiB for text; give a smaller file")
    return "".join(stream_pieces(io.BytesIO(data), source))


@contextmanager
def _reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None


def read_text(path: Path) -> str:
    with _reading(path) as file:
        return read_stream(file, str(path))


def stream_pieces(stream: BinaryIO, source: str) -> Iterator[str]:
    """Decode a text of any size, a little at a time. Every line ending becomes a line feed."""
    first, newlines = stream.read(_PIECE_BYTES), io.IncrementalNewlineDecoder(None, translate=True)
    pieces = chain([first], iter(lambda: stream.read(_PIECE_BYTES), b""))
    try:
        for text in codecs.iterdecode(pieces, json.detect_encoding(first)):
            if "\0" in text:  # UTF-16 without a BOM can be valid UTF-8.
                raise UnicodeError
            yield newlines.decode(text)
    except UnicodeError:
        raise InputError(f"{source} is not UTF-8 text, or UTF-16 text with a BOM; save it as UTF-8") from None
    yield newlines.decode("", final=True)


def read_pieces(path: Path) -> Iterator[str]:
    with _reading(path) as file:
        yield from stream_pieces(file, str(path))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError into a SetupError that names `path`."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise SetupError(f"cannot write {path}: {reason}; free some space or choose another place") from None


@contextmanager
def scratch_beside(path: Path, name: str | None = None) -> Iterator[Path]:
    """Yield a scratch path in the folder of `path`, and delete the scratch file when the block ends."""
    scratch = path.with_name(name or f".{path.name[:48]}.{secrets.token_hex(4)}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
        finally:
            scratch.unlink(missing_ok=True)


def flush(path: Path) -> None:
    with path.open("rb") as written:
        os.fsync(written.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that atomically replaces `path`, but only if the block ends without an error."""
    path = Path(os.path.realpath(path))  # Write through a symlink, not over it.
    with scratch_beside(path) as scratch:
        yield scratch
        flush(scratch)
        scratch.replace(path)


def write_text(path: Path, text: str) -> None:
    """Atomically write one of the package's own files. For a file that the user names, use `cli.output_file`."""
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8", "replace")


def stamp(file: Path | int, with_ctime: bool = False) -> list[int] | None:
    """Return a value that changes when the file (path or descriptor) is edited or replaced, or None if it is absent.

    The value starts with the size and the mtime. `with_ctime` also notices an edit that restores the mtime, but then
    a rename counts as a change too.
    """
    try:
        status = os.stat(file)  # noqa: PTH116 (a descriptor has no Path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, *([status.st_ctime_ns] if with_ctime else []), status.st_ino]
