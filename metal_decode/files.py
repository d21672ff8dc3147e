"""Reading text as people save it, and writing files so that nothing is lost."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from metal_decode.errors import InputError, SetupError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16's, which is a prefix of it.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 with no mark shows in the zero halves of its ASCII characters.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, -16 or -32, with or without a byte order mark, with any line ending."""
    try:
        text = data.decode(_encoding_of(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 or UTF-16 text (at byte {error.start}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.expanduser().read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block ends without an error."""
    path = path.resolve()  # Write through a symlink, not over it.
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(
            f"cannot write {path}: {error.strerror or error}; free some space or choose another place"
        ) from None


def remove_leftovers(path: Path) -> None:
    """Delete what killed writers of `path` left behind. The caller must be its only writer."""
    for scratch in path.parent.glob(f".{path.name}.*.partial"):
        scratch.unlink()


def write_text(path: Path, text: str) -> None:
    path = path.expanduser()
    if path.exists() and not path.is_file() and not path.is_dir():
        path.write_text(text, encoding="utf-8")  # A pipe or a device, which must not be replaced.
        return
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
