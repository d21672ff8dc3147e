"""Finds models in Ollama's store by their Ollama names. The store is never written to."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from metal_decode.errors import ModelError
from metal_decode.formats.checkpoint import Modelfile
from metal_decode.hub.cache import read_json_entry
from metal_decode.utils import files

_log = logging.getLogger(__name__)
_DEFAULTS = "registry.ollama.ai", "library"  # The host and the owner that a name leaves out.
_DEFAULT_HOST_V2 = "ollama.com"  # manifests-v2 has the default host under this name.
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # On Linux.
_NAME = re.compile(r"((?:\w[\w.:-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?")
_LAYER = "application/vnd.ollama.image."


def _canonical(parts: tuple[str, ...]) -> tuple[str, ...]:
    return (_DEFAULTS[0] if parts[0] == _DEFAULT_HOST_V2 else parts[0], *parts[1:])


def _manifests() -> dict[tuple[str, ...], Path]:
    """Each manifest, by its host, owner, model and tag. As in Ollama, manifests-v2 comes first."""
    override, manifests = os.environ.get("OLLAMA_MODELS"), dict[tuple[str, ...], Path]()
    for store in [files.expand_user(override)] if override else [Path.home() / ".ollama/models", _SERVICE_STORE]:
        for folder in ("manifests-v2", "manifests"):
            with suppress(OSError):  # The service's store may be unreadable.
                for path in sorted(filter(Path.is_file, store.glob(f"{folder}/*/*/*/[!.]*"))):
                    manifests.setdefault(_canonical(path.parts[-4:]), path)
    return manifests


def _blobs(store: Path, entries: object) -> Iterator[tuple[dict[str, Any], Path]]:
    """Each well-formed entry of a manifest's list, with the file that it refers to."""
    for entry in entries if isinstance(entries, list) else []:
        if isinstance(entry, dict) and (digest := re.fullmatch(r"sha256[:-]([0-9a-f]+)", str(entry.get("digest")))):
            yield entry, store / "blobs" / f"sha256-{digest[1]}"


def _layers(path: Path) -> dict[str, Path]:
    """Map each kind of layer to its blob. In a manifest list, prefer the GGUF for llama.cpp's runner to any other."""
    store, manifest = path.parents[4], read_json_entry(path)
    children = sorted(_blobs(store, manifest.get("manifests")), key=lambda child: child[0].get("runner") != "llamacpp")
    for candidate in (manifest, *(read_json_entry(blob) for _, blob in children)):
        blobs = _blobs(store, candidate.get("layers"))
        if "model" in (layers := {str(entry.get("mediaType")).removeprefix(_LAYER): blob for entry, blob in blobs}):
            return layers
    return {}


def _short_name(parts: tuple[str, ...]) -> str:
    left_out = 2 if parts[:2] == _DEFAULTS else 1 if parts[0] == _DEFAULTS[0] else 0
    return f"{'/'.join(parts[left_out:3])}:{parts[3]}"


def models() -> dict[str, Path]:
    """Map the name of each GGUF model in the store to its blob."""
    blobs = ((parts, _layers(path).get("model")) for parts, path in _manifests().items())
    return {_short_name(parts): blob for parts, blob in blobs if blob and blob.is_file()}


def _lookup(name: str) -> Path | None:
    if not (match := _NAME.fullmatch(name.lower())):
        return None
    name_parts = match[1].split("/")
    wanted = _canonical((*_DEFAULTS[: 3 - len(name_parts)], *name_parts, match[2] or "latest"))
    return next((path for parts, path in _manifests().items() if tuple(map(str.lower, parts)) == wanted), None)


def holds(name: str) -> bool:
    return _lookup(name) is not None


def find(name: str) -> Path | None:
    if not (manifest := _lookup(name)):
        return None
    layers = _layers(manifest)
    if "model" not in layers:
        raise ModelError(f"Ollama's {name} holds no GGUF, or its manifest is damaged; choose or pull another tag")
    if "adapter" in layers:
        raise ModelError(f"Ollama's {name} has a LoRA adapter, which is not supported; merge it into the model")
    if not layers["model"].is_file():
        raise ModelError(f"Ollama's store lacks the weights of {name}; run `ollama pull {name}`")
    return layers["model"]


def modelfile(name: str) -> Modelfile:
    """The SYSTEM, MESSAGE, TEMPLATE and stop strings of the model's Modelfile."""
    layers = _layers(manifest) if (manifest := _lookup(name)) else {}

    def text(kind: str) -> str:
        return layers[kind].read_text("utf-8") if kind in layers else ""

    try:
        parameters = dict(json.loads(text("params") or "{}"))
        parsed = Modelfile(
            system=text("system"),
            messages=tuple((str(m["role"]), str(m["content"])) for m in json.loads(text("messages") or "[]")),
            stops=tuple(map(str, parameters.pop("stop", None) or ())),
            template=text("template") or text("prompt"),
        )
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        remedy = "pull or create the model again"
        raise ModelError(f"a part of the Modelfile of Ollama's {name} is missing or damaged; {remedy}") from None
    if parameters:
        _log.warning("The Modelfile's %s are not applied; use metal-decode's options.", ", ".join(parameters)[:200])
    return parsed
