"""The models on this machine, and removing those that are ours."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from metal_decode import hub
from metal_decode.errors import InputError, SetupError
from metal_decode.hub import downloads, generated, huggingface, ollama, openchat
from metal_decode.utils import files

MADE = "metal-decode"
_REMEDIES = {
    "Ollama": "use `ollama rm`",
    "LM Studio": "delete it in LM Studio",
    "Hugging Face cache": "use `hf cache rm`",
}


@dataclass(frozen=True)
class LocalModel:
    name: str  # As a MODEL.
    kept_by: str
    files: list[Path]  # The model's first.
    ours: list[Path]  # Those of them that we made or downloaded.

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)


def entries() -> Iterator[LocalModel]:
    downloaded = downloads.ours()
    sources = {path: repository for path, repository in downloaded.items() if path.suffix != ".gguf"}
    for path, model in generated.listed().items():
        built_in = generated.entry_name(path).removesuffix(".gguf").removesuffix("-Q8_0")
        name = model or (built_in if built_in in hub.BUILT_IN else str(path))
        own = [path, *(each for each, origin in sources.items() if origin == hub.REPOSITORIES.get(name, name))]
        sources = {each: origin for each, origin in sources.items() if each not in own}
        yield LocalModel(name, MADE, own, own)
    for repository in sorted(set(sources.values())):  # Downloaded, and never converted.
        own = [path for path, origin in sources.items() if origin == repository]
        if any(path.suffix == ".safetensors" for path in own):
            yield LocalModel(repository, "Hugging Face cache", own, own)
    for name, keeper, paths in huggingface.on_disk():
        yield LocalModel(name, keeper, paths, [path for path in paths if path.absolute() in downloaded])
    for name, blob in ollama.models().items():
        yield LocalModel(name, "Ollama", [blob], [])


def _named(name: str, listed: list[LocalModel]) -> list[LocalModel]:
    """Nothing is downloaded or made to tell."""
    exact = [entry for entry in listed if entry.name == name]
    if any(entry.ours for entry in exact):
        return exact
    path, named = files.expanded(name), hub.hub_name(name)
    if name == "openchat":
        named = openchat.REPOSITORY, openchat.QUANT
    if name not in hub.BUILT_IN and path.exists():
        wanted = hub.conversions(path) if path.is_dir() else [path]
    elif named:
        converted, found = (
            [] if named[1] else hub.conversions(named[0]),
            huggingface.find(*named, surely=bool(named[1])),
        )
        wanted = converted or ([found] if found else [])
    else:
        wanted = []
    places = {each.parent.resolve() / each.name for each in wanted}
    return exact + [
        entry for entry in listed if any(each.parent.resolve() / each.name in places for each in entry.files)
    ]


def remove(name: str) -> list[Path]:
    """The files that are gone."""
    leftovers, found = generated.remove_leftovers(), _named(name, list(entries()))
    if not (own := [(entry, path) for entry in found for path in entry.ours]):
        keeper = found[0].kept_by if found else "Ollama" if ollama.holds(name) else None
        if keeper:
            raise InputError(f"metal-decode did not download {name}, so it leaves it alone; {_REMEDIES[keeper]}")
        raise InputError(f"{name} is no model that metal-decode made or downloaded; see `metal-decode models list`")
    try:
        for entry, path in own:
            (generated.remove if entry.kept_by == MADE and path == entry.files[0] else downloads.remove)(path)
    except OSError as error:
        raise SetupError(f"cannot remove {error.filename}: {error.strerror}; check its permissions") from None
    return leftovers + [path for _, path in own]
