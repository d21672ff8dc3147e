"""The models in Ollama's store, by Ollama's names for them. The store is only read."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from metal_decode import files
from metal_decode.catalog.cache import read_note
from metal_decode.errors import ModelError

_log = logging.getLogger(__name__)
_DEFAULTS = "registry.ollama.ai", "library"  # The host and the owner that a name leaves out.
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # On Linux.
_NAME = re.compile(r"((?:\w[\w.:-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?")
_LAYER = "application/vnd.ollama.image."


def _manifests() -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Each one's store; and its host, owner, model and tag."""
    chosen = os.environ.get("OLLAMA_MODELS")
    for store in [files.expanded(chosen)] if chosen else [Path.home() / ".ollama/models", _SERVICE_STORE]:
        try:
            found = sorted(path for path in store.glob("manifests/*/*/*/[!.]*") if path.is_file())
        except OSError:  # The service's store may be closed to us.
            continue
        yield from ((store, path.parts[-4:]) for path in found)


def _layers(store: Path, parts: tuple[str, ...]) -> dict[str, Path]:
    """The blob of each kind of layer."""
    listed = read_note(store.joinpath("manifests", *parts)).get("layers")
    return {
        str(layer.get("mediaType")).removeprefix(_LAYER): store / "blobs" / f"sha256-{digest[1]}"
        for layer in (listed if isinstance(listed, list) else [])
        if isinstance(layer, dict) and (digest := re.fullmatch(r"sha256[:-]([0-9a-f]+)", str(layer.get("digest"))))
    }


def _short(parts: tuple[str, ...]) -> str:
    left_out = 2 if parts[:2] == _DEFAULTS else int(parts[0] == _DEFAULTS[0])
    return f"{'/'.join(parts[left_out:3])}:{parts[3]}"


def models() -> dict[str, Path]:
    """Those that are a GGUF."""
    blobs = ((parts, _layers(store, parts).get("model")) for store, parts in _manifests())
    return {_short(parts): blob for parts, blob in blobs if blob and blob.is_file()}


def _lookup(name: str) -> tuple[Path, tuple[str, ...]] | None:
    if not (match := _NAME.fullmatch(name.lower())):
        return None
    given = match[1].split("/")
    wanted = [*_DEFAULTS[: 3 - len(given)], *given, match[2] or "latest"]
    return next((found for found in _manifests() if [part.lower() for part in found[1]] == wanted), None)


def holds(name: str) -> bool:
    return _lookup(name) is not None


def find(name: str) -> Path | None:
    if not (found := _lookup(name)):
        return None
    layers = _layers(*found)
    if "model" not in layers:
        raise ModelError(f"Ollama's {name} holds no GGUF, or its manifest is damaged; choose or pull another tag")
    if "adapter" in layers:
        raise ModelError(f"Ollama's {name} has a LoRA adapter, which is not supported; merge it into the model")
    if not layers["model"].is_file():
        raise ModelError(f"Ollama's store lacks the weights of {name}; run `ollama pull {name}`")
    if layers.keys() & {"system", "template", "params", "messages"}:
        _log.warning("Only the GGUF of Ollama's %s is used: not its Modelfile's template, prompts or parameters.", name)
    return layers["model"]
