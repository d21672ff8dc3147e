"""Lists the models on this machine, and removes those that metal-decode downloaded or generated."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from metal_decode import hub
from metal_decode.errors import InputError, SetupError
from metal_decode.hub import downloads, generated, huggingface, ollama, openchat
from metal_decode.utils import files

_GENERATED = "metal-decode"
_REMEDIES = {
    "Ollama": "use `ollama rm`",
    "LM Studio": "delete it in LM Studio",
    "Hugging Face cache": "use `hf cache rm`",
}


@dataclass(frozen=True)
class LocalModel:
    name: str  # What to pass as the MODEL argument.
    kept_by: str
    files: list[Path]  # The model file comes first.
    ours: list[Path]  # The files that metal-decode downloaded or generated.

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)


def entries() -> Iterator[LocalModel]:
    downloaded = downloads.ours()
    sources = {path: repository for path, repository in downloaded.items() if path.suffix != ".gguf"}
    for path, model in generated.list_entries().items():
        built_in = generated.entry_name(path).removesuffix(".gguf").removesuffix("-Q8_0")
        name = model or (built_in if built_in in hub.BUILT_IN else str(path))
        paths = [path, *(file for file, origin in sources.items() if origin == hub.REPOSITORIES.get(name, name))]
        sources = {file: origin for file, origin in sources.items() if file not in paths}
        yield LocalModel(name, _GENERATED, paths, paths)
    for repository in sorted(set(sources.values())):  # Downloaded, and never converted.
        paths = [path for path, origin in sources.items() if origin == repository]
        if any(path.suffix == ".safetensors" for path in paths):
            yield LocalModel(repository, "Hugging Face cache", paths, paths)
    for name, keeper, paths in huggingface.on_disk():
        yield LocalModel(name, keeper, paths, [path for path in paths if path.absolute() in downloaded])
    for name, blob in ollama.models().items():
        yield LocalModel(name, "Ollama", [blob], [])


def _matching_models(name: str, listed: list[LocalModel]) -> list[LocalModel]:
    """The listed models that a MODEL argument refers to. Unlike `hub.resolve`, this downloads and generates nothing."""
    exact = [entry for entry in listed if entry.name == name]
    if any(entry.ours for entry in exact):
        return exact
    path = files.expand_user(name)
    repo_and_tag = (openchat.REPOSITORY, openchat.QUANT) if name == "openchat" else hub.hub_name(name)
    if name not in hub.BUILT_IN and path.exists():
        wanted = hub.conversions(path) if path.is_dir() else [path]
    elif repo_and_tag:
        repository, tag = repo_and_tag
        converted = [] if tag else hub.conversions(repository)
        downloaded = huggingface.find(repository, tag, exact=bool(tag))
        wanted = converted or ([downloaded] if downloaded else [])
    else:
        wanted = []
    targets = {file.parent.resolve() / file.name for file in wanted}
    return exact + [entry for entry in listed if any(f.parent.resolve() / f.name in targets for f in entry.files)]


def remove(name: str) -> list[Path]:
    """Delete our files of a model, and any leftover scratch files. Return the deleted paths."""
    leftovers, models = generated.remove_leftovers(), _matching_models(name, list(entries()))
    if not (ours := [(entry, path) for entry in models for path in entry.ours]):
        keeper = models[0].kept_by if models else "Ollama" if ollama.holds(name) else None
        if keeper:
            raise InputError(f"metal-decode did not download {name}, so it leaves it alone; {_REMEDIES[keeper]}")
        raise InputError(f"{name} is no model that metal-decode made or downloaded; see `metal-decode models list`")
    try:
        for entry, path in ours:
            (generated.remove if entry.kept_by == _GENERATED and path == entry.files[0] else downloads.remove)(path)
    except OSError as error:
        raise SetupError(f"cannot remove {error.filename}: {error.strerror}; check its permissions") from None
    return leftovers + [path for _, path in ours]
