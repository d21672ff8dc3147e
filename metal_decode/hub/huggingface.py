"""Finds a Hugging Face repository's files on disk, or downloads them into the shared Hugging Face cache."""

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
_DEFAULT_TAGS = "Q4_K_M", "Q8_0"
_SAFETENSORS = "model.safetensors", "model.safetensors.index.json"
_QUANT = re.compile(r"(?:^|[-._/])((?:[IT]?Q\d|B?F16|F32|MXFP4)[A-Z0-9_]*)$", re.IGNORECASE)
# Companion files, which are published next to a model: vision projectors, and draft models for speculative decoding.
_COMPANION = re.compile(r"(?i:mmproj|(?:^|(?<=/))(?:mtp|draft)(?=[-_./]))|(?:mtp|eagle3|dflash|dspark|draft)(?=-)")


def _stem(name: str) -> str:
    return SHARD_SUFFIX.sub("", name).removesuffix(".gguf")


def _models(names: Iterable[str], repository: str, quant: str) -> list[str]:
    """The names of GGUF models. A companion file counts only if the tag or the repository's name asks for its kind."""

    def wanted(name: str) -> bool:
        if not (match := _COMPANION.search(name)):
            return True
        word, title = match[0].lower(), repository.partition("/")[2].lower()
        return word in quant.lower() or (word in title if match.start() else title.startswith(word))

    return sorted(name for name in names if name.endswith(".gguf") and wanted(name))


def _ends_in(name: str, tag: str) -> bool:
    return bool(re.search(rf"(?:^|[-._/]){re.escape(_stem(tag))}$", _stem(name), re.IGNORECASE))


def _tagged(models: list[str], tag: str) -> list[str]:
    """The names that end in the tag, shortest first (x-Q4_K_M before x-UD-Q4_K_M), or else those that contain it."""
    contains_tag = re.compile(rf"(?:^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE)
    return sorted((name for name in models if _ends_in(name, tag)), key=len) or [*filter(contains_tag.search, models)]


def _matching(names: Iterable[str], repository: str, quant: str | None) -> list[str]:
    """The files of one model: a single file, or shards. Without a tag, choose as llama.cpp does."""
    models = _models(names, repository, quant or "")
    if quant:
        matches = _tagged(models, quant)
    else:
        models = [name for name in models if "imatrix" not in name.rpartition("/")[2]]
        matches = next(filter(None, (_tagged(models, tag) for tag in _DEFAULT_TAGS)), models)
    best = matches[0] if matches else ""
    if quant and (others := sorted({_stem(name) for name in matches} - {_stem(best)})):
        _log.warning("%s matches %s too. Using %s; for another, give its full name as the tag.", quant, others[0], best)
    return [name for name in matches if _stem(name) == _stem(best) and len(name) == len(best)]


def _cache_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def _main_snapshot(repository: str) -> Path | None:
    """The snapshot folder of the last known commit of the branch main."""
    with suppress(OSError, ValueError):
        return _cache_folder(repository) / "snapshots" / (_cache_folder(repository) / "refs/main").read_text().strip()
    return None


def _folders(repository: str) -> list[Path]:
    """The folders to search, in order: LM Studio's, the snapshot of main, then the other snapshots, newest first."""
    snapshots, main = filter(Path.is_dir, _cache_folder(repository).glob("snapshots/*")), _main_snapshot(repository)
    folders = [Path.home() / folder / repository for folder in _LM_STUDIO_FOLDERS]
    return folders + sorted(snapshots, key=lambda folder: (folder == main, folder.stat().st_mtime), reverse=True)


def _gguf_names(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*.gguf") if path.is_file()]


def find(repository: str, quant: str | None, exact: bool = False) -> Path | None:
    """The model's first file, if LM Studio or the Hugging Face cache holds all of it.

    With `exact`, skip a name that only contains the tag, because the repository may have one that ends in it.
    """
    for folder in _folders(repository):
        present = [name for name in _gguf_names(folder) if not exact or _ends_in(name, quant or _DEFAULT_TAGS[0])]
        names = _matching(present, repository, quant)
        shard = SHARD_SUFFIX.search(names[0]) if names else None
        if len(names) == (int(shard[2]) if shard else 1):  # No shard is missing.
            return folder / names[0]
    return None


def on_disk() -> Iterator[tuple[str, str, list[Path]]]:
    """Yield (name, who keeps it, files) for each GGUF model in the Hugging Face cache or in LM Studio's folders."""
    cache_folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    cached = (path.name.removeprefix("models--").replace("--", "/", 1) for path in cache_folders)
    studio = ("/".join(path.parts[-2:]) for folder in _LM_STUDIO_FOLDERS for path in (Path.home() / folder).glob("*/*"))
    for repository in sorted({*cached, *studio}):
        for index, folder in enumerate(_folders(repository)):
            present = _gguf_names(folder)
            keeper = "LM Studio" if index < len(_LM_STUDIO_FOLDERS) else "Hugging Face cache"
            for stem, group in groupby(sorted(_models(present, repository, ""), key=lambda n: (_stem(n), n)), _stem):
                quant = _QUANT.search(stem)
                is_unique = quant and len({_stem(name) for name in _tagged(present, quant[1])}) == 1
                tag = quant[1] if quant and is_unique else Path(stem).name
                yield f"{repository}:{tag}", keeper, [folder / name for name in group]


def fetch(repository: str, quant: str | None) -> Path | None:
    """The model's first file, after downloading any of its files that are not on disk.

    Without `quant`, choose as llama.cpp does, and return None if the repository has no GGUF or also has safetensors.
    """
    if not quant and has_safetensors(repository):
        return None
    if path := find(repository, quant, exact=True):
        return path
    try:
        with _translate_errors(repository, f"{repository}:{quant}" if quant else repository):
            tree = huggingface_hub.HfApi().list_repo_tree(repository, recursive=True)
            sizes = {entry.path: getattr(entry, "size", 0) for entry in tree}
    except SetupError:
        if path := find(repository, quant):
            message = "Hugging Face cannot be reached. Using %s from disk, which may not be the best match."
            _log.warning(message, path.name)
        elif quant:
            raise
        return path
    if not quant and sizes.keys() & set(_SAFETENSORS) and "config.json" in sizes:
        return None
    if names := _matching(sizes, repository, quant):
        return _download_all(repository, {name: sizes[name] for name in names})
    if not quant:
        return None
    offered = sorted({match[1] for name in _models(sizes, repository, quant) if (match := _QUANT.search(_stem(name)))})
    remedy = f"choose one of {', '.join(offered)}" if offered else "name a repository of GGUF files"
    raise ModelError(f"{repository} has no GGUF file of the quantization {quant}; {remedy}")


def _download_all(repository: str, sizes: dict[str, int]) -> Path:
    first, *rest = sizes
    for folder in _folders(repository):
        if all((folder / name).is_file() for name in sizes):
            return folder / first
    needed = sum(size for name, size in sizes.items() if not _is_cached(repository, name))
    require_space(Path(constants.HF_HUB_CACHE), needed, f"{first} of {repository}")
    with _translate_errors(repository, f"{first} of {repository}"):
        path = _download(repository, first)
        for name in rest:  # Every shard comes from the commit of the first.
            _download(repository, name, path.parents[first.count("/")].name)
    return path


def _download(repository: str, name: str, commit: str | None = None) -> Path:
    """Download a file, and record it as ours unless its blob was already cached under another name or revision."""
    before = {path.resolve() for path in _cache_folder(repository).rglob("*")}
    # Avoid the blob store that repositories share: there, removing our file would not free its bytes.
    shared, constants.HF_HUB_DISABLE_SHARED_BLOBS = getattr(constants, "HF_HUB_DISABLE_SHARED_BLOBS", False), True
    try:
        path = Path(huggingface_hub.hf_hub_download(repository, name, revision=commit))
    finally:
        constants.HF_HUB_DISABLE_SHARED_BLOBS = shared
    if path.resolve() not in before:
        downloads.remember(repository, path)
    return path


def has_safetensors(repository: str) -> bool:
    return any(_is_cached(repository, name) for name in _SAFETENSORS)


def source_commit(repository: str) -> str | None:
    """The commit to convert: that of the cached weights, or else the newest. None if that has no config.json."""
    if has_safetensors(repository) and (snapshot := _main_snapshot(repository)):
        return snapshot.name
    config = _download_or_none(repository, "config.json")
    return config.parent.name if config else None


def download_if_exists(repository: str, name: str, commit: str) -> Path | None:
    known = huggingface_hub.try_to_load_from_cache(repository, name, revision=commit)
    if known is not None:  # The cache also records which files do not exist.
        return Path(known) if isinstance(known, str) else None
    return _download_or_none(repository, name, commit)


def _is_cached(repository: str, name: str) -> bool:
    return isinstance(huggingface_hub.try_to_load_from_cache(repository, name), str)


def _download_or_none(repository: str, name: str, commit: str | None = None) -> Path | None:
    with _translate_errors(repository, f"{name} of {repository}"):
        try:
            return _download(repository, name, commit)
        except errors.EntryNotFoundError as error:
            # A mirror's 404 may lack Hugging Face's error code, and the client then reports it as a network failure.
            if 404 not in _http_statuses(error):
                raise
    return None


def _http_statuses(error: BaseException) -> set[int | None]:
    return {getattr(getattr(e, "response", None), "status_code", None) for e in (error, error.__cause__)}


@contextmanager
def _translate_errors(repository: str, wanted: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except errors.GatedRepoError:
        raise ModelError(f"{repository} is gated; accept its terms on Hugging Face and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(f"Hugging Face has no repository {repository}; check the name, or set HF_TOKEN") from None
    except Exception as error:  # The client lets its HTTP library's errors through, and that library varies.
        if _http_statuses(error) & {401, 403}:
            remedy = "set HF_TOKEN to a valid token, or run `hf auth logout`"
            raise SetupError(f"Hugging Face refused the access token for {wanted}; {remedy}") from None
        remedy = "check the network and the free disk space, or give the path of a local file"
        cause = f"{wanted} is not on disk, and downloading it failed ({first_line(error)})"
        raise SetupError(f"{cause}; {remedy}") from None
