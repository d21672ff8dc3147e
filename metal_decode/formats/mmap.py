"""Memory-map a model file, and identify common files that are not models."""

import mmap
import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from metal_decode.errors import ModelError
from metal_decode.utils import files

_CONVERT = "convert it with llama.cpp's convert_hf_to_gguf.py, or download a GGUF"


class MappedFile(mmap.mmap):
    """A model file, which another program may overwrite or replace while we use it."""

    path: Path
    stamp: list[int]  # `files.stamp` of the file when we opened it.
    _descriptor: int

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        with path.open("rb") as file:
            stamp = files.stamp(file.fileno(), with_ctime=True) or []
            mapping = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapping.path, mapping.stamp, mapping._descriptor = path.absolute(), stamp, os.dup(file.fileno())
        weakref.finalize(mapping, os.close, mapping._descriptor)
        return mapping

    def copy(self, offset: int, size: int) -> np.ndarray:
        """Read bytes with pread. Unlike the mapping, this survives a truncated file and keeps no pages resident."""
        data, done = np.empty(size, np.uint8), 0
        try:
            while done < size and (count := os.preadv(self._descriptor, [data[done:][: 1 << 30].data], offset + done)):
                done += count
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}; check the disk") from None
        self.require_intact()
        if done < size:
            raise self._changed()
        return data

    def require_intact(self) -> None:
        """Raise if the open file has been modified. Renaming or deleting it does not count."""
        if (files.stamp(self._descriptor) or [])[:2] != self.stamp[:2]:
            raise self._changed()

    def require_in_place(self) -> None:
        """Raise unless another process that opens the path would get the same bytes."""
        if files.stamp(self.path, with_ctime=True) != self.stamp:
            raise self._changed()

    def _changed(self) -> ModelError:
        return ModelError(f"{self.path} changed while it was in use; let whatever writes it finish, and run again")


def map_file(path: Path) -> MappedFile:
    """Map a regular, non-empty file for reading."""
    try:
        if path.is_dir():
            ggufs = sorted(path.glob("*.gguf"))
            remedy = f"give the file itself, such as {ggufs[0]}" if ggufs else "give a GGUF file"
            raise ModelError(f"{path} is a folder; {remedy}")
        if path.stat().st_size == 0 and path.is_file():
            raise ModelError(f"{path} is an empty file; download it again")
        if not path.is_file():
            raise ModelError(f"{path} is a pipe or a device; save the model to a file first")
        mapping = MappedFile.open(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; check the path") from None
    if sys.platform == "linux":
        with suppress(OSError):  # Only a hint, which kernels without huge pages refuse.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def truncated(path: Path, actual: int, expected: int | str) -> ModelError:
    expected = f"{expected:,}" if isinstance(expected, int) else expected
    return ModelError(f"{path} is truncated: {actual:,} bytes found, {expected} expected; download it again")


def describe_wrong_format(head: bytes) -> str | None:
    """If `head` starts a well-known format that we cannot load, return "what it is; remedy"."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the model; run `git lfs pull`"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "an HTML page, not a model; download the file itself (a /resolve/ link, not /blob/)"
    if head[4:9] == b"\0\0\0\0{":
        return "a safetensors file; give its folder, which also holds config.json"
    if head[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "in the old GGML format; download a GGUF of this model"
    if head[:4] == b"PK\x03\x04":
        return f"a zip archive or a PyTorch checkpoint; unpack it, {_CONVERT}"
    if head[:4] == b"24ka":
        return "a llama2.c export of version 1 or 2; export it again with --version 0"
    if text.startswith(b'{"') or text.split()[:1] == [b"{"]:
        return "a JSON file, not a model; give a GGUF file"
    return None
