"""Resolves a MODEL argument: a path, a built-in name, a Hugging Face repository, or a name in Ollama's store.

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
from metal_decode.hub.source import TEMPLATE_FOLDER, SafetensorsModel, is_safetensors_folder
from metal_decode.utils import files

_log = logging.getLogger(__name__)
_HUB_NAME = re.compile(r"(?:hf\.co/|huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_FILE_SUFFIXES = (".gguf", ".bin", ".safetensors")  # With one of these, owner/repo is a mistyped path.
_SOURCE_SUFFIXES = (".json", ".jinja", ".safetensors")
_CONVERTER_VERSION = 1  # Increment this when a fix changes what the converter writes.
REPOSITORIES = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
_NAMES = "smollm2 (145 MB), smollm2-1.7b, openchat (a 4.1 GB download) or openchat-shape (random weights, made here)"

Spec = str | os.PathLike[str] | None


def find_openchat() -> Path | None:
    from metal_decode.hub import huggingface

    return huggingface.find(openchat.REPOSITORY, openchat.QUANT, exact=True)


def _openchat() -> Path:
    from metal_decode.hub import huggingface

    path = huggingface.fetch(openchat.REPOSITORY, openchat.QUANT)
    assert path  # With a quantization, `fetch` raises instead of returning None.
    return openchat.require_published_size(path)


def _openchat_shape() -> Path:
    return generated.get_or_create("openchat-shape.gguf", openchat.FILE_BYTES, openchat.write_shape)


def _converted_stem(origin: Path | str) -> str:
    resolved = origin.resolve() if isinstance(origin, Path) else origin
    digest = hashlib.sha256(ascii(str(resolved)).encode()).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9._-]', '_', SafetensorsModel(origin).title)[:80]}-{digest}"


def conversions(origin: Path | str) -> list[Path]:
    """The cached GGUF conversions of a safetensors folder or repository."""
    return list(generated.list_entries(f"{_converted_stem(origin)}??????-Q8_0.gguf"))


def _cached_conversion(source: SafetensorsModel, name: str, model: str | None = None, version: int = 0) -> Path:
    def write(path: Path) -> None:
        from metal_decode.hub import convert

        _log.info("Converting %s to Q8_0, once", source.origin)
        convert.write(source, path)

    return generated.get_or_create(f"{name}-Q8_0.gguf", 0, write, model, version)


def _convert(origin: Path | str) -> Path:
    """Return a safetensors model as a Q8_0 GGUF. Convert it again if a folder's files or the converter have changed."""
    source, folder = SafetensorsModel(origin), isinstance(origin, Path) and origin.resolve()
    inputs = sorted(path for path in folder.iterdir() if path.suffix in _SOURCE_SUFFIXES) if folder else []
    inputs += sorted(folder.glob(f"{TEMPLATE_FOLDER}/*.jinja")) if folder else []
    stamps = [(path.name, *stamp[:2]) for path in inputs if (stamp := files.stamp(path))]
    name = _converted_stem(origin) + hashlib.sha256(ascii(stamps).encode()).hexdigest()[:6]
    if current := generated.find(f"{name}-Q8_0.gguf", _CONVERTER_VERSION):
        return current
    if (older := generated.find(f"{name}-Q8_0.gguf")) and not (source.has_local_weights() and source.is_complete()):
        _log.warning(
            "%s was converted without some of its tokenizer's settings, and its source files are not on disk. "
            "With the network up, run `metal-decode models rm` and `models pull` on it.",
            origin,
        )
        return older
    if not (is_complete := source.is_complete()):
        _log.warning("Hugging Face cannot be reached, so %s is converted from the files on disk, for now.", origin)
    converted = _cached_conversion(source, name, str(folder or origin), _CONVERTER_VERSION if is_complete else 0)
    for outdated in set(conversions(origin)) - {converted}:
        with suppress(OSError, SetupError):
            generated.remove(outdated)
    return converted


def _built_in_conversion(name: str) -> Path:
    return _cached_conversion(SafetensorsModel(REPOSITORIES[name]), name)


BUILT_IN: dict[str, Callable[[], Path]] = {"openchat": _openchat, "openchat-shape": _openchat_shape}
BUILT_IN |= {name: partial(_built_in_conversion, name) for name in REPOSITORIES}


def _model_name(spec: Spec) -> str | None:
    return os.environ.get("MODEL_PATH") or None if spec is None else os.fspath(spec)


def resolve(spec: Spec) -> Path:
    """Return the model's file, downloading or generating it if needed. None means $MODEL_PATH, or openchat on disk."""
    name = _model_name(spec)
    if name is None:
        if path := find_openchat():
            return openchat.require_published_size(path)
        raise ModelError(f"no model was named, and the openchat file is not on disk; give a path, or {_NAMES}")
    if name in BUILT_IN and not isinstance(spec, os.PathLike):
        return BUILT_IN[name]()
    path = files.expand_user(name)
    if name and _exists(path):
        return _convert(path) if path.is_dir() and is_safetensors_folder(path) else path
    if repo_and_tag := hub_name(name):
        return _from_hub(name, *repo_and_tag)
    if blob := ollama.find(name):
        return blob
    remedy = f"give a path, owner/repo[:QUANT], a model that Ollama holds, or {_NAMES}"
    raise ModelError(f"there is no file {name!r}; {remedy}")


def hub_name(name: str) -> tuple[str, str | None] | None:
    """Split owner/repo[:TAG] into repository and tag. Return None for other names, and for likely mistyped paths."""
    match, path = _HUB_NAME.fullmatch(name), files.expand_user(name)
    if match and (match[2] or not (path.parent.exists() or path.suffix in _FILE_SUFFIXES)):
        return match[1], None if (match[2] or "").lower() == "latest" else match[2]  # Ollama's tag for the default.
    return None


def _from_hub(name: str, repository: str, tag: str | None) -> Path:
    """Ollama's names also look like owner/repo. Prefer a local Hugging Face file, then Ollama's, then a download."""
    from metal_decode.hub import huggingface

    if not tag and conversions(repository):
        return _convert(repository)
    if ollama.holds(name) and not huggingface.find(repository, tag, exact=True) and (blob := ollama.find(name)):
        return blob
    return huggingface.fetch(repository, tag) or _convert(repository)


def _exists(path: Path) -> bool:
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    except OSError as error:
        raise ModelError(f"cannot read {str(path)[:300]}: {error.strerror}; check the path") from None
    return True


def describe(spec: Spec, tokenizer: Path | None = None) -> Checkpoint:
    """Read the model's header, without requiring that its tensors can be loaded."""
    checkpoint, name = formats.read_checkpoint(resolve(spec), tokenizer), _model_name(spec) or "openchat"
    if name in BUILT_IN and not isinstance(spec, os.PathLike):
        if name == "openchat" and cache.sha256(checkpoint.paths[0]) != openchat.SHA256:
            _log.warning("%s lacks openchat's published sha256, so it runs under its file's name.", checkpoint.paths[0])
            return checkpoint
        return replace(checkpoint, name=name if spec else checkpoint.name, known_as=name)
    path = files.expand_user(name)
    if path.is_dir():
        return replace(checkpoint, name=f"{SafetensorsModel(path).title}-Q8_0", known_as=SafetensorsModel(path).title)
    if _exists(path):
        return checkpoint
    file = checkpoint.paths[0]
    if file.name.startswith("sha256-"):  # One of Ollama's blobs.
        vocabulary = checkpoint.vocabulary and replace(checkpoint.vocabulary, modelfile=ollama.modelfile(name))
        return replace(checkpoint, name=name, known_as=name, vocabulary=vocabulary)
    is_converted = file.parent == cache.root().absolute()
    title = f"{path.name.partition(':')[0]}-Q8_0" if is_converted else checkpoint.name
    return replace(checkpoint, name=title, known_as=name)


def open_checkpoint(spec: Spec, tokenizer: Path | None = None) -> Checkpoint:
    """Read the model's header, and require that its tensors can be loaded."""
    checkpoint = describe(spec, tokenizer)
    checkpoint.require_readable()
    return checkpoint
