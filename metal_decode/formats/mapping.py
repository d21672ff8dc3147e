"""Opening a model file, and saying what it is when it is not a model."""

import mmap
import sys
from contextlib import suppress
from pathlib import Path

from metal_decode.errors import ModelError

_CONVERT = "convert it with llama.cpp's convert_hf_to_gguf.py, or download a GGUF"


def map_file(path: Path) -> mmap.mmap:
    """Map a regular, non-empty file for reading."""
    try:
        if path.is_dir():
            inside = sorted(path.glob("*.gguf"))
            remedy = f"give the file itself, such as {inside[0]}" if inside else "give a GGUF file"
            raise ModelError(f"{path} is a folder; {remedy}")
        if path.stat().st_size == 0 and path.is_file():
            raise ModelError(f"{path} is an empty file; download it again")
        if not path.is_file():
            raise ModelError(f"{path} is a pipe or a device; save the model to a file first")
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; check the path") from None
    if sys.platform == "linux":
        with suppress(OSError):  # Only a hint, which kernels without huge pages refuse.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def truncated(path: Path, found: int, expected: int | str) -> ModelError:
    wanted = f"{expected:,}" if isinstance(expected, int) else expected
    return ModelError(f"{path} is truncated: {found:,} bytes found, {wanted} expected; download it again")


def impostor(head: bytes) -> str | None:
    """What a file that starts with `head` is, and what to do, if it is a well-known wrong kind."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the model; run `git lfs pull`"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "an HTML page, not a model; download the file itself (a /resolve/ link, not /blob/)"
    if head[4:9] == b"\0\0\0\0{":
        return f"a safetensors file; {_CONVERT}"
    if head[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "in the old GGML format; download a GGUF of this model"
    if head[:4] == b"PK\x03\x04":
        return f"a zip archive or a PyTorch checkpoint; unpack it, {_CONVERT}"
    if head[:4] == b"24ka":
        return "a llama2.c export of version 1 or 2; export it again with --version 0"
    if text.startswith(b'{"') or text.split()[:1] == [b"{"]:
        return "a JSON file, not a model; give a GGUF file"
    return None
