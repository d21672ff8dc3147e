"""What a MODEL argument means: a path, a built-in name, or owner/repo:QUANT on Hugging Face.

The modules that download and convert are slow to import, so each is imported where it is needed.
"""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from metal_decode import files, formats
from metal_decode.catalog import cache, openchat
from metal_decode.errors import ModelError
from metal_decode.formats.checkpoint import Checkpoint

_log = logging.getLogger(__name__)
_HUB_NAME = re.compile(r"(?:hf\.co/)?(\w[\w.-]*/\w[\w.-]*):([\w.-]+)")
_NAMES = "smollm2 (145 MB), openchat (a 4.1 GB download) or openchat-shape (4.1 GB of random weights, made here)"

Spec = str | os.PathLike[str] | None


def find_openchat() -> Path | None:
    from metal_decode.catalog import hub

    return hub.find(openchat.REPOSITORY, openchat.QUANT)


def _openchat() -> Path:
    from metal_decode.catalog import hub

    path = hub.fetch(openchat.REPOSITORY, openchat.QUANT)
    if cache.sha256(path) != openchat.SHA256:
        _log.warning("%s does not have the published sha256; if it misbehaves, delete it and run again", path)
    return path


def _openchat_shape() -> Path:
    return cache.made("openchat-shape.gguf", openchat.FILE_BYTES, openchat.write_shape)


def _smollm2() -> Path:
    def write(path: Path) -> None:
        from metal_decode.catalog import smollm2

        smollm2.write(path)

    return cache.made("smollm2-Q8_0.gguf", 145_000_000, write)


BUILT_IN = {"openchat": _openchat, "openchat-shape": _openchat_shape, "smollm2": _smollm2}


def _spelled(spec: Spec) -> str | None:
    return os.environ.get("MODEL_PATH") or None if spec is None else os.fspath(spec)


def resolve(spec: Spec) -> Path:
    """The model's file, downloaded or made if need be. None means $MODEL_PATH, else openchat on disk."""
    name = _spelled(spec)
    if name is None:
        if path := find_openchat():
            return path
        raise ModelError(f"no model was named, and the openchat file is not on disk; give a path, or {_NAMES}")
    if name in BUILT_IN and not isinstance(spec, os.PathLike):
        return BUILT_IN[name]()
    path = files.expanded(name)
    if name and _exists(path):
        return path
    if match := _HUB_NAME.fullmatch(name):
        from metal_decode.catalog import hub

        return hub.fetch(match[1], match[2])
    raise ModelError(f"there is no file {name!r}; give a path, owner/repo:QUANT, or {_NAMES}")


def _exists(path: Path) -> bool:
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    except OSError as error:
        raise ModelError(f"cannot read {str(path)[:300]}: {error.strerror}; check the path") from None
    return True


def describe(spec: Spec, tokenizer: Path | None = None) -> Checkpoint:
    """The model's header, whether or not its tensors can be read."""
    checkpoint, name = formats.read_checkpoint(resolve(spec), tokenizer), _spelled(spec) or "openchat"
    if name in BUILT_IN and not isinstance(spec, os.PathLike):
        return replace(checkpoint, name=name if spec else checkpoint.name, known_as=name)
    return replace(checkpoint, known_as=name) if _HUB_NAME.fullmatch(name) and not _exists(Path(name)) else checkpoint


def open_checkpoint(spec: Spec, tokenizer: Path | None = None) -> Checkpoint:
    """A model that is ready to load."""
    checkpoint = describe(spec, tokenizer)
    checkpoint.require_readable()
    return checkpoint
