"""What a MODEL argument means: a path, a built-in name, a repository on Hugging Face, or a name in Ollama's store.

The modules that download and convert are slow to import, so each is imported where it is needed.
"""

import hashlib
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from metal_decode import formats
from metal_decode.errors import ModelError, SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.hub import cache, generated, ollama, openchat
from metal_decode.hub.source import TEMPLATE_FOLDER, SafetensorsModel, is_source
from metal_decode.utils import files

_log = logging.getLogger(__name__)
_HUB_NAME = re.compile(r"(?:hf\.co/|huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_FILE_SUFFIXES = (".gguf", ".bin", ".safetensors")  # With one of these, owner/repo is a mistyped path.
_SOURCE_SUFFIXES = (".json", ".jinja", ".safetensors")
_CONVERTER_VERSION = 1  # Raise it when a fix changes what the converter writes.
REPOSITORIES = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
_NAMES = "smollm2 (145 MB), smollm2-1.7b, openchat (a 4.1 GB download) or openchat-shape (random weights, made here)"

Spec = str | os.PathLike[str] | None


def find_openchat() -> Path | None:
    from metal_decode.hub import huggingface

    return huggingface.find(openchat.REPOSITORY, openchat.QUANT, surely=True)


def _openchat() -> Path:
    from metal_decode.hub import huggingface

    return openchat.of_published_size(huggingface.fetch(openchat.REPOSITORY, openchat.QUANT))


def _openchat_shape() -> Path:
    return generated.made("openchat-shape.gguf", openchat.FILE_BYTES, openchat.write_shape)


def _converted_stem(place: Path | str) -> str:
    where = hashlib.sha256(ascii(str(place.resolve() if isinstance(place, Path) else place)).encode()).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9._-]', '_', SafetensorsModel(place).title)[:80]}-{where}"


def conversions(place: Path | str) -> list[Path]:
    """Those of a folder or a repository that are in the cache."""
    return list(generated.listed(f"{_converted_stem(place)}??????-Q8_0.gguf"))


def _conversion(source: SafetensorsModel, name: str, model: str | None = None, version: int = 0) -> Path:
    def write(path: Path) -> None:
        from metal_decode.hub import convert

        _log.info("Converting %s to Q8_0, once", source.place)
        convert.write(source, path)

    return generated.made(f"{name}-Q8_0.gguf", 0, write, model, version)


def _converted(place: Path | str) -> Path:
    """A safetensors model in Q8_0. It is converted again when a folder's files or the converter's output change."""
    source, folder = SafetensorsModel(place), isinstance(place, Path) and place.resolve()
    parts = sorted(path for path in folder.iterdir() if path.suffix in _SOURCE_SUFFIXES) if folder else []
    parts += sorted(folder.glob(f"{TEMPLATE_FOLDER}/*.jinja")) if folder else []
    stamps = [(path.name, *stamp[:2]) for path in parts if (stamp := files.stamp(path))]
    name = _converted_stem(place) + hashlib.sha256(ascii(stamps).encode()).hexdigest()[:6]
    if current := generated.find(f"{name}-Q8_0.gguf", _CONVERTER_VERSION):
        return current
    if (earlier := generated.find(f"{name}-Q8_0.gguf")) and not (source.has_weights() and source.is_complete()):
        _log.warning(
            "%s was converted without some of its tokenizer's settings, and its source files are not on disk. "
            "With the network up, run `metal-decode models rm` and `models pull` on it.",
            place,
        )
        return earlier
    if not (is_complete := source.is_complete()):
        _log.warning("Hugging Face cannot be reached, so %s is converted from the files on disk, for now.", place)
    made = _conversion(source, name, str(folder or place), _CONVERTER_VERSION if is_complete else 0)
    for outdated in set(conversions(place)) - {made}:
        with suppress(OSError, SetupError):
            generated.remove(outdated)
    return made


def _built_in_conversion(name: str) -> Path:
    return _conversion(SafetensorsModel(REPOSITORIES[name]), name)


BUILT_IN: dict[str, Callable[[], Path]] = {"openchat": _openchat, "openchat-shape": _openchat_shape}
BUILT_IN |= {name: partial(_built_in_conversion, name) for name in REPOSITORIES}


def _spelled(spec: Spec) -> str | None:
    return os.environ.get("MODEL_PATH") or None if spec is None else os.fspath(spec)


def resolve(spec: Spec) -> Path:
    """The model's file, downloaded or made if need be. None means $MODEL_PATH, else openchat on disk."""
    name = _spelled(spec)
    if name is None:
        if path := find_openchat():
            return openchat.of_published_size(path)
        raise ModelError(f"no model was named, and the openchat file is not on disk; give a path, or {_NAMES}")
    if name in BUILT_IN and not isinstance(spec, os.PathLike):
        return BUILT_IN[name]()
    path = files.expanded(name)
    if name and _exists(path):
        return _converted(path) if path.is_dir() and is_source(path) else path
    if named := hub_name(name):
        return _from_hub(name, *named)
    if blob := ollama.find(name):
        return blob
    raise ModelError(
        f"there is no file {name!r}; give a path, owner/repo[:QUANT], a model that Ollama holds, or {_NAMES}"
    )


def hub_name(name: str) -> tuple[str, str | None] | None:
    """The repository and the tag, if it is such a name and no mistyped path."""
    match, path = _HUB_NAME.fullmatch(name), files.expanded(name)
    if match and (match[2] or not (path.parent.exists() or path.suffix in _FILE_SUFFIXES)):
        return match[1], None if (match[2] or "").lower() == "latest" else match[2]  # Ollama's tag for the default.
    return None


def _from_hub(name: str, repository: str, tag: str | None) -> Path:
    """Ollama's names look the same. Its copy comes after our own, and before the network."""
    from metal_decode.hub import huggingface

    if not tag and conversions(repository):
        return _converted(repository)
    if ollama.holds(name) and not huggingface.find(repository, tag, surely=True) and (blob := ollama.find(name)):
        return blob
    return (
        huggingface.fetch(repository, tag) if tag else huggingface.fetch_untagged(repository) or _converted(repository)
    )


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
        if name == "openchat" and cache.sha256(checkpoint.paths[0]) != openchat.SHA256:
            _log.warning("%s lacks openchat's published sha256, so it runs under its file's name.", checkpoint.paths[0])
            return checkpoint
        return replace(checkpoint, name=name if spec else checkpoint.name, known_as=name)
    path = files.expanded(name)
    if path.is_dir():
        return replace(checkpoint, name=f"{SafetensorsModel(path).title}-Q8_0", known_as=SafetensorsModel(path).title)
    if _exists(path):
        return checkpoint
    file = checkpoint.paths[0]
    if file.name.startswith("sha256-"):  # One of Ollama's blobs.
        vocabulary = checkpoint.vocabulary and replace(checkpoint.vocabulary, modelfile=ollama.modelfile(name))
        return replace(checkpoint, name=name, known_as=name, vocabulary=vocabulary)
    is_converted = file.parent == cache.place().absolute()
    return replace(
        checkpoint, name=f"{path.name.partition(':')[0]}-Q8_0" if is_converted else checkpoint.name, known_as=name
    )


def open_checkpoint(spec: Spec, tokenizer: Path | None = None) -> Checkpoint:
    """A model that is ready to load."""
    checkpoint = describe(spec, tokenizer)
    checkpoint.require_readable()
    return checkpoint
