"""Reading text of a bounded size, and writing files so that nothing is lost."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from metal_decode.charsets import decode_pieces, decode_text
from metal_decode.errors import InputError, SetupError

MAX_TEXT_BYTES = 256 << 20
_PIECE_BYTES = 1 << 14


def expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises on an unknown ~user)


def read_stream(stream: BinaryIO, source: str) -> str:
    data = stream.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{source} is past the limit of {MAX_TEXT_BYTES >> 20} MiB for text; give a smaller file")
    return decode_text(data, source)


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
    """A text of any size, a little at a time."""
    return decode_pieces(iter(lambda: stream.read(_PIECE_BYTES), b""), source)


def read_pieces(path: Path) -> Iterator[str]:
    with _reading(path) as file:
        yield from stream_pieces(file, str(path))


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"cannot write {path}: {error.strerror or error}; free some space or choose another place"
        ) from None


def _scratch_prefix(path: Path) -> str:
    return f".{path.name[:48]}."  # The name itself may be as long as a name can be.


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block ends without an error."""
    path = Path(os.path.realpath(path))  # Write through a symlink, not over it.
    scratch = path.with_name(f"{_scratch_prefix(path)}{os.getpid()}.partial")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def remove_leftovers(path: Path) -> None:
    """Delete what killed writers of `path` left behind. The caller must be its only writer."""
    for scratch in path.parent.glob(f"{glob.escape(_scratch_prefix(path))}*.partial"):
        scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with _writing(path):
        if path.exists() and not path.is_file() and not path.is_dir():
            path.write_text(text, "utf-8", "replace")  # A pipe or a device, which must not be replaced.
            return
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8", "replace")
