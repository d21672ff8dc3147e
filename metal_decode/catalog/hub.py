"""Files of a Hugging Face repository: those already on disk, else downloaded into its shared cache."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from metal_decode.catalog.cache import require_space
from metal_decode.errors import Error, ModelError, SetupError, first_line
from metal_decode.formats.gguf import SHARD_SUFFIX

_log = logging.getLogger(__name__)
_LM_STUDIO_FOLDERS = (".lmstudio/models", ".cache/lm-studio/models")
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


def _matching(names: Iterable[str], repository: str, quant: str) -> list[str]:
    """The files of one model whose name ends in `quant`: a single file, or shards."""
    ending = re.compile(rf"(?:^|[-._/]){re.escape(_stem(quant))}$", re.IGNORECASE)
    found = [name for name in _models(names, repository, quant) if ending.search(_stem(name))]
    # The shortest name is the plain one: model-Q4_K_M before model-UD-Q4_K_M. A whole file comes before shards.
    best = min(found, key=len, default="")
    if others := sorted({_stem(name) for name in found} - {_stem(best)}):
        _log.warning("%s matches %s too. Taking %s; give a whole name as the tag for another.", quant, others[0], best)
    return [name for name in found if _stem(name) == _stem(best) and len(name) == len(best)]


def _is_complete(names: list[str]) -> bool:
    shard = SHARD_SUFFIX.search(names[0]) if names else None
    return len(names) == (int(shard[2]) if shard else 1)


def find(repository: str, quant: str) -> Path | None:
    """The model's first file, if LM Studio or the Hugging Face cache holds all of it."""
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    folders = [Path.home() / folder / repository for folder in _LM_STUDIO_FOLDERS]
    folders += sorted(snapshots.glob("*"), key=lambda folder: folder.stat().st_mtime, reverse=True)
    for folder in folders:
        present = (str(path.relative_to(folder)) for path in folder.rglob("*.gguf") if path.is_file())
        if _is_complete(names := _matching(present, repository, quant)):
            return folder / names[0]
    return None


def fetch(repository: str, quant: str) -> Path:
    """The model's first file, after downloading whatever of it is not on disk."""
    if path := find(repository, quant):
        return path
    with _explained(repository, f"{repository}:{quant}"):
        tree = huggingface_hub.HfApi().list_repo_tree(repository, recursive=True)
        sizes = {entry.path: getattr(entry, "size", 0) for entry in tree}
    names = _matching(sizes, repository, quant)
    if not names:
        offered = sorted(
            {match[1] for name in _models(sizes, repository, quant) if (match := _QUANT.search(_stem(name)))}
        )
        remedy = f"choose one of {', '.join(offered)}" if offered else "name a repository of GGUF files"
        raise ModelError(f"{repository} has no GGUF file of the quantization {quant}; {remedy}")
    needed = sum(sizes[name] for name in names if not _cached(repository, name))
    require_space(Path(constants.HF_HUB_CACHE), needed, f"{repository}:{quant}")
    paths = [download(repository, name) for name in names]
    return paths[0]


def download(repository: str, name: str) -> Path:
    if path := _cached(repository, name):
        return path
    with _explained(repository, f"{name} of {repository}"):
        return Path(huggingface_hub.hf_hub_download(repository, name))


def download_if_there(repository: str, name: str) -> Path | None:
    known = huggingface_hub.try_to_load_from_cache(repository, name)
    if known is not None:  # The cache also remembers which files there are not.
        return Path(known) if isinstance(known, str) else None
    with _explained(repository, f"{name} of {repository}"):
        try:
            return Path(huggingface_hub.hf_hub_download(repository, name))
        except errors.RemoteEntryNotFoundError:
            return None


def _cached(repository: str, name: str) -> Path | None:
    path = huggingface_hub.try_to_load_from_cache(repository, name)
    return Path(path) if isinstance(path, str) else None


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
        raise SetupError(
            f"{wanted} is not on disk, and downloading it failed ({first_line(error)}); "
            "check the network and the free disk space, or give the path of a local file"
        ) from None
