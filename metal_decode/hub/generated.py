"""Model files that we generate once and cache, safe against concurrent processes, kills and damage.

A sidecar file, `.NAME.json`, holds the digest that each file was written with. A file that does not match its sidecar
may be the user's, so it is never replaced or deleted. Our copy then takes the name NAME.2, NAME.3 and so on.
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


def _sidecar(path: Path) -> Path:
    return path.with_name(f".{path.name}.json")


def _is_ours(path: Path) -> bool:
    expected = cache.read_json_entry(_sidecar(path)).get("sha256")
    return bool(expected) and path.is_file() and cache.sha256(path) == expected


def entry_name(path: Path) -> str:
    """The file's name without the number that `_free_path` may have added."""
    return re.sub(r"\.\d+$", "", path.stem) + path.suffix


def _candidates() -> list[Path]:
    return sorted(cache.root().glob("*.gguf"))


def find(name: str, version: int = 0) -> Path | None:
    """Our intact file for this entry, if it was written by this version of its generator or a later one."""
    for path in _candidates():
        if entry_name(path) == name and _is_ours(path):
            written_by = cache.read_json_entry(_sidecar(path)).get("version")
            return path if (written_by if isinstance(written_by, int) else 0) >= version else None
    return None


def list_entries(pattern: str = "*") -> dict[Path, str | None]:
    """Map each intact file of ours whose entry name matches the pattern to its MODEL argument, if one was recorded."""
    paths = (path for path in _candidates() if Path(entry_name(path)).match(pattern) and _is_ours(path))
    return {path: str(m) if (m := cache.read_json_entry(_sidecar(path)).get("model")) else None for path in paths}


def remove(path: Path) -> None:
    with cache.lock(path.with_name(entry_name(path))):
        if _is_ours(path):
            path.unlink()
            _sidecar(path).unlink()


def remove_leftovers() -> list[Path]:
    """Delete the scratch files of writers that were killed. A live writer holds its entry's lock."""
    removed = []
    for scratch in cache.root().glob(f".*{_SCRATCH_SUFFIX}"):
        entry = scratch.with_name(scratch.name[1:].removesuffix(_SCRATCH_SUFFIX))
        with suppress(OSError), cache.file_lock(entry).acquire(timeout=0):  # filelock's Timeout is an OSError.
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


def get_or_create(
    name: str, size_bytes: int, write: Callable[[Path], None], model: str | None = None, version: int = 0
) -> Path:
    """Return the cached file for the entry `name`. If it is missing or outdated, generate it with `write` first."""
    if path := find(name, version):  # Check before locking, because a read-only cache cannot be locked.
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
            digest = cache.hash_file(scratch, name)
            if outdated := find(name):
                outdated.unlink()
            path = outdated or _free_path(entry)
            # Write the sidecar first, so that a kill cannot leave a file of ours that looks like someone else's.
            files.write_text(_sidecar(path), json.dumps({"sha256": digest, "model": model, "version": version}))
            scratch.replace(path)
        cache.sha256(path, known=digest)
    return path
