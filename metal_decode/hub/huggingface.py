"""Files of a Hugging Face repository: those already on disk, else downloaded into its shared cache."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from metal_decode.errors import Error, ModelError, SetupError, first_line
from metal_decode.formats.gguf import SHARD_SUFFIX
from metal_decode.hub import downloads
from metal_decode.hub.cache import require_space

_log = logging.getLogger(__name__)
_LM_STUDIO_FOLDERS = (".lmstudio/models", ".cache/lm-studio/models")
DEFAULT_TAGS = "Q4_K_M", "Q8_0"
_SAFETENSORS = "model.safetensors", "model.safetensors.index.json"
_QUANT = re.compile(r"(?:^|[-._/])((?:[IT]?Q\d|B?F16|F32|MXFP4)[A-Z0-9_]*)$", re.IGNORECASE)
# Files that lie beside a model: vision projectors, and drafters for speculation.
_COMPANION = re.compile(r"(?i:mmproj|(?:^|(?<=/))(?:mtp|draft)(?=[-_./]))|(?:mtp|eagle3|dflash|dspark|draft)(?=-)")


def _stem(name: str) -> str:
    return SHARD_SUFFIX.sub("", name).removesuffix(".gguf")


def _models(names: Iterable[str], repository: str, quant: str) -> list[str]:
    """A companion counts as a model only where the tag names it, or the repository is one of such files."""

    def wanted(name: str) -> bool:
        if not (match := _COMPANION.search(name)):
            return True
        word, title = match[0].lower(), repository.partition("/")[2].lower()
        return word in quant.lower() or (word in title if match.start() else title.startswith(word))

    return sorted(name for name in names if name.endswith(".gguf") and wanted(name))


def _ends_in(name: str, tag: str) -> bool:
    return bool(re.search(rf"(?:^|[-._/]){re.escape(_stem(tag))}$", _stem(name), re.IGNORECASE))


def _tagged(models: list[str], tag: str) -> list[str]:
    """Those that end in the tag, the shortest first: model-Q4_K_M before model-UD-Q4_K_M. Else those that hold it."""
    inside = re.compile(rf"(?:^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE)
    return sorted((name for name in models if _ends_in(name, tag)), key=len) or [*filter(inside.search, models)]


def _matching(names: Iterable[str], repository: str, quant: str | None) -> list[str]:
    """The files of one model: a single file, or shards. With no tag, llama.cpp's choice."""
    models = _models(names, repository, quant or "")
    if quant:
        found = _tagged(models, quant)
    else:
        models = [name for name in models if "imatrix" not in name.rpartition("/")[2]]
        found = next(filter(None, (_tagged(models, tag) for tag in DEFAULT_TAGS)), models)
    best = found[0] if found else ""
    if quant and (others := sorted({_stem(name) for name in found} - {_stem(best)})):
        _log.warning("%s matches %s too. Taking %s; give a whole name as the tag for another.", quant, others[0], best)
    return [name for name in found if _stem(name) == _stem(best) and len(name) == len(best)]


def _is_complete(names: list[str]) -> bool:
    shard = SHARD_SUFFIX.search(names[0]) if names else None
    return len(names) == (int(shard[2]) if shard else 1)


def _cache_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def _main_snapshot(repository: str) -> Path | None:
    """The cache's folder for the commit that the branch main had when the hub was last asked."""
    with suppress(OSError, ValueError):
        return _cache_folder(repository) / "snapshots" / (_cache_folder(repository) / "refs/main").read_text().strip()
    return None


def _folders(repository: str) -> list[Path]:
    """LM Studio's, then the snapshots of the Hugging Face cache: that of main first, and then the newest."""
    snapshots, main = filter(Path.is_dir, _cache_folder(repository).glob("snapshots/*")), _main_snapshot(repository)
    folders = [Path.home() / folder / repository for folder in _LM_STUDIO_FOLDERS]
    return folders + sorted(snapshots, key=lambda folder: (folder == main, folder.stat().st_mtime), reverse=True)


def _present(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*.gguf") if path.is_file()]


def find(repository: str, quant: str | None, surely: bool = False) -> Path | None:
    """The model's first file, if LM Studio or the Hugging Face cache holds all of it.

    `surely` leaves out one that only holds the tag: the repository may have another that ends in it.
    """
    for folder in _folders(repository):
        present = [name for name in _present(folder) if not surely or _ends_in(name, quant or DEFAULT_TAGS[0])]
        if _is_complete(names := _matching(present, repository, quant)):
            return folder / names[0]
    return None


def on_disk() -> Iterator[tuple[str, str, list[Path]]]:
    """Each GGUF model's name, who keeps it, and its files."""
    cached = (
        path.name.removeprefix("models--").replace("--", "/", 1)
        for path in Path(constants.HF_HUB_CACHE).glob("models--*")
    )
    studio = ("/".join(path.parts[-2:]) for folder in _LM_STUDIO_FOLDERS for path in (Path.home() / folder).glob("*/*"))
    for repository in sorted({*cached, *studio}):
        for index, folder in enumerate(_folders(repository)):
            present, keeper = _present(folder), "LM Studio" if index < len(_LM_STUDIO_FOLDERS) else "Hugging Face cache"
            for stem, group in groupby(sorted(_models(present, repository, ""), key=lambda n: (_stem(n), n)), _stem):
                names, short = list(group), _QUANT.search(stem)
                unique = short and len({_stem(name) for name in _tagged(present, short[1])}) == 1
                yield (
                    f"{repository}:{short[1] if short and unique else Path(stem).name}",
                    keeper,
                    [folder / n for n in names],
                )


def listing(repository: str, wanted: str) -> dict[str, int]:
    """The size of each file."""
    with _explained(repository, wanted):
        tree = huggingface_hub.HfApi().list_repo_tree(repository, recursive=True)
        return {entry.path: getattr(entry, "size", 0) for entry in tree}


def fetch(repository: str, quant: str) -> Path:
    """The model's first file, after downloading whatever of it is not on disk."""
    if path := find(repository, quant, surely=True):
        return path
    try:
        sizes = listing(repository, f"{repository}:{quant}")
    except SetupError:
        if path := _offline(repository, quant):
            return path
        raise
    names = _matching(sizes, repository, quant)
    if not names:
        offered = sorted(
            {match[1] for name in _models(sizes, repository, quant) if (match := _QUANT.search(_stem(name)))}
        )
        remedy = f"choose one of {', '.join(offered)}" if offered else "name a repository of GGUF files"
        raise ModelError(f"{repository} has no GGUF file of the quantization {quant}; {remedy}")
    return _download_all(repository, {name: sizes[name] for name in names})


def fetch_untagged(repository: str) -> Path | None:
    """llama.cpp's choice among its GGUF files. None where it has none, or is a safetensors model too."""
    if has_safetensors(repository):
        return None
    if path := find(repository, None, surely=True):
        return path
    try:
        sizes = listing(repository, repository)
    except SetupError:
        return _offline(repository, None)
    names = [] if sizes.keys() & set(_SAFETENSORS) and "config.json" in sizes else _matching(sizes, repository, None)
    return _download_all(repository, {name: sizes[name] for name in names}) if names else None


def _offline(repository: str, quant: str | None) -> Path | None:
    if path := find(repository, quant):
        _log.warning(
            "Hugging Face cannot be reached, so %s is taken from disk, though it may have a better match.", path.name
        )
    return path


def _download_all(repository: str, sizes: dict[str, int]) -> Path:
    for folder in _folders(repository):
        if all((folder / name).is_file() for name in sizes):
            return folder / next(iter(sizes))
    needed = sum(size for name, size in sizes.items() if not _cached(repository, name))
    require_space(Path(constants.HF_HUB_CACHE), needed, f"{next(iter(sizes))} of {repository}")
    first, *rest = sizes
    with _explained(repository, f"{first} of {repository}"):
        path = _download(repository, first)
        for name in rest:  # Every shard comes from the commit of the first.
            _download(repository, name, _commit_of(path, first))
    return path


def _commit_of(path: Path, name: str) -> str:
    return path.parents[name.count("/")].name


def _download(repository: str, name: str, commit: str | None = None) -> Path:
    """A file is ours unless its bytes were there already, under another name or revision."""
    before = {path.resolve() for path in _cache_folder(repository).rglob("*")}
    # In the store that repositories share, removing our entry would not free its bytes.
    shared, constants.HF_HUB_DISABLE_SHARED_BLOBS = getattr(constants, "HF_HUB_DISABLE_SHARED_BLOBS", False), True
    try:
        path = Path(huggingface_hub.hf_hub_download(repository, name, revision=commit))
    finally:
        constants.HF_HUB_DISABLE_SHARED_BLOBS = shared
    if path.resolve() not in before:
        downloads.remember(repository, path)
    return path


def has_safetensors(repository: str) -> bool:
    return any(_cached(repository, name) for name in _SAFETENSORS)


def source_commit(repository: str) -> str | None:
    """The one commit that a conversion reads: that of the cached weights, or else the hub's newest.

    None if the repository has no config.json.
    """
    if has_safetensors(repository) and (snapshot := _main_snapshot(repository)):
        return snapshot.name
    with _explained(repository, f"config.json of {repository}"), _unless_absent():
        return _commit_of(_download(repository, "config.json"), "config.json")
    return None


def download_if_there(repository: str, name: str, commit: str) -> Path | None:
    known = huggingface_hub.try_to_load_from_cache(repository, name, revision=commit)
    if known is not None:  # The cache also remembers which files there are not.
        return Path(known) if isinstance(known, str) else None
    with _explained(repository, f"{name} of {repository}"), _unless_absent():
        return _download(repository, name, commit)
    return None


def _cached(repository: str, name: str) -> Path | None:
    path = huggingface_hub.try_to_load_from_cache(repository, name)
    return Path(path) if isinstance(path, str) else None


@contextmanager
def _unless_absent() -> Iterator[None]:
    """A mirror may answer 404 without Hugging Face's error code, which the client reports as a network failure."""
    try:
        yield
    except errors.EntryNotFoundError as error:
        if 404 not in (_status(error), _status(error.__cause__)):
            raise


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@contextmanager
def _explained(repository: str, wanted: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except errors.GatedRepoError:
        raise ModelError(f"{repository} is gated; accept its terms on Hugging Face and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(f"Hugging Face has no repository {repository}; check the name, or set HF_TOKEN") from None
    except Exception as error:  # The client lets its HTTP library's errors through, and that library varies.
        if {_status(error), _status(error.__cause__)} & {401, 403}:
            raise SetupError(
                f"Hugging Face refused the access token for {wanted}; "
                "set HF_TOKEN to a valid token, or run `hf auth logout`"
            ) from None
        raise SetupError(
            f"{wanted} is not on disk, and downloading it failed ({first_line(error)}); "
            "check the network and the free disk space, or give the path of a local file"
        ) from None
