"""Models that we generate once and keep in the cache, safely against other processes, kills and damage.

Beside each file is a seal, `.NAME.json`, with the digest that the file was written with. A file that does not match
its seal may be the user's, so it is never replaced or deleted. Our copy then takes the name NAME.2, NAME.3 and so on.
"""

import json
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from metal_decode.hub import cache
from metal_decode.utils import files

_log = logging.getLogger(__name__)
_SCRATCH_SUFFIX = ".metal-decode.partial"


def _seal(path: Path) -> Path:
    return path.with_name(f".{path.name}.json")


def _is_ours(path: Path) -> bool:
    expected = cache.read_json_entry(_seal(path)).get("sha256")
    return bool(expected) and path.is_file() and cache.sha256(path) == expected


def entry_name(path: Path) -> str:
    """The name that was asked for, without the number that a copy has when that name was taken."""
    return re.sub(r"\.\d+$", "", path.stem) + path.suffix


def _candidates() -> list[Path]:
    return sorted(cache.place().glob("*.gguf"))


def find(name: str, version: int = 0) -> Path | None:
    """Our intact file for this entry, if it was written by this version of its generator or a later one."""
    for path in _candidates():
        if entry_name(path) == name and _is_ours(path):
            written_by = cache.read_json_entry(_seal(path)).get("version")
            return path if (written_by if isinstance(written_by, int) else 0) >= version else None
    return None


def listed(pattern: str = "*") -> dict[Path, str | None]:
    """Our intact files whose entry names match the pattern, with the MODEL of each where that was noted."""
    paths = (path for path in _candidates() if Path(entry_name(path)).match(pattern) and _is_ours(path))
    models = {path: cache.read_json_entry(_seal(path)).get("model") for path in paths}
    return {path: str(model) if model else None for path, model in models.items()}


def remove(path: Path) -> None:
    with cache.lock(path.with_name(entry_name(path))):
        if _is_ours(path):
            path.unlink()
            _seal(path).unlink()


def remove_leftovers() -> list[Path]:
    """Delete the scratch files of writers that were killed. A live writer holds its entry's lock."""
    removed = []
    for scratch in cache.place().glob(f".*{_SCRATCH_SUFFIX}"):
        entry = scratch.with_name(scratch.name[1:].removesuffix(_SCRATCH_SUFFIX))
        with suppress(OSError), cache.lock_of(entry).acquire(timeout=0):  # filelock's Timeout is an OSError.
            scratch.unlink()
            removed.append(scratch)
    return removed


def _free_path(entry: Path) -> Path:
    if not os.path.lexists(entry):
        return entry
    copies = (entry.with_stem(f"{entry.stem}.{number}") for number in count(2))
    path = next(copy for copy in copies if not os.path.lexists(copy))
    _log.warning("%s is damaged or is not the file that we wrote. It is left alone, and ours is %s.", entry, path.name)
    return path


def made(name: str, size_bytes: int, write: Callable[[Path], None], model: str | None = None, version: int = 0) -> Path:
    """The file of the entry `name`. `write` generates it, unless `find` finds it."""
    if path := find(name, version):  # Before the lock, which a read-only cache cannot give.
        return path
    entry = cache.directory() / name
    remove_leftovers()
    with cache.lock(entry):
        if path := find(name, version):
            return path
        cache.require_space(entry.parent, size_bytes, name)
        with files.scratch_beside(entry, f".{name}{_SCRATCH_SUFFIX}") as scratch:
            write(scratch)
            files.flush(scratch)
            digest = cache.hashed(scratch, name)
            if outdated := find(name):
                outdated.unlink()
            path = outdated or _free_path(entry)
            # The seal comes first, so that a kill cannot leave a file of ours that looks like someone else's.
            files.write_text(_seal(path), json.dumps({"sha256": digest, "model": model, "version": version}))
            scratch.replace(path)
        cache.sha256(path, known=digest)
    return path
