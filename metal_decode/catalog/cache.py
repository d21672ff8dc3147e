"""Files that we make once and keep, safely against other processes, kills and damage."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import filelock
import platformdirs

from metal_decode import files, progress
from metal_decode.errors import SetupError
from metal_decode.formats.checkpoint import Checkpoint

_log = logging.getLogger(__name__)


def place() -> Path:
    """For reading: it need not exist."""
    chosen = os.environ.get("METAL_DECODE_CACHE")
    return files.expanded(chosen) if chosen else platformdirs.user_cache_path("metal-decode")


def directory() -> Path:
    path = place()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(path, error) from None
    return path


def _unusable(path: Path, error: OSError) -> SetupError:
    return SetupError(f"cannot write in {path}: {error.strerror}; set METAL_DECODE_CACHE to a writable folder")


def lock(path: Path) -> filelock.AcquireReturnProxy:
    """Wait until no other process is working on this cache entry."""
    guard = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        with suppress(filelock.Timeout):
            return guard.acquire(timeout=1)
        _log.info("Waiting for another process to finish with %s", path.name)
        return guard.acquire()
    except OSError as error:
        raise _unusable(path.parent, error) from None


def read_note(path: Path) -> dict[str, object]:
    """A small JSON entry. A damaged one is as good as none."""
    try:
        note = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return note if isinstance(note, dict) else {}


def require_space(folder: Path, needed_bytes: int, what: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if needed_bytes > (free := shutil.disk_usage(existing).free):
        raise SetupError(
            f"{what} needs {needed_bytes / 1e9:.2f} GB and {folder} has {free / 1e9:.2f} GB free; free some space"
        )


def sha256(path: Path) -> str:
    """The file's digest, remembered for as long as the file is not touched."""
    stat = path.stat()
    stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]
    key = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
    with suppress(SetupError):  # With no cache to use, the digest only takes longer.
        note = read_note(directory() / "digests" / f"{key}.json")
        if note.get("stamp") == stamp and isinstance(known := note.get("sha256"), str):
            return known
    digest = hashlib.sha256()
    with path.open("rb") as file, progress.task(f"Hashing {path.name}", stat.st_size) as advance:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
            advance(len(chunk))
    with suppress(SetupError):
        note = {"stamp": stamp, "sha256": digest.hexdigest()}
        files.write_text(directory() / "digests" / f"{key}.json", json.dumps(note))
    return digest.hexdigest()


def digest(checkpoint: Checkpoint) -> str:
    """Shards get the digest of their digests, joined in order."""
    digests = [sha256(path) for path in checkpoint.paths]
    return hashlib.sha256("".join(digests).encode()).hexdigest() if digests[1:] else digests[0]


def _seal(path: Path) -> Path:
    return path.with_name(f".{path.name}.json")


def made_files() -> dict[Path, str | None]:
    """With the MODEL that each stands for, where that was noted."""
    seals = {path: read_note(_seal(path)) for path in sorted(place().glob("*.gguf")) if path.is_file()}
    return {
        path: str(seal["model"]) if seal.get("model") else None for path, seal in seals.items() if seal.get("sha256")
    }


def remove(path: Path) -> None:
    """One of `made_files`."""
    with lock(path):
        path.unlink(missing_ok=True)
        _seal(path).unlink(missing_ok=True)
        files.remove_leftovers(path)


def made(name: str, size_bytes: int, write: Callable[[Path], None], model: str | None = None) -> Path:
    """The cached file `name`. It is written first unless it is there, with the digest that it was made with."""
    path = directory() / name
    seal = _seal(path)

    def is_whole() -> bool:
        expected = read_note(seal).get("sha256")
        return bool(expected) and path.is_file() and sha256(path) == expected

    if is_whole():  # Before the lock, which a read-only cache cannot give.
        return path
    with lock(path):
        if is_whole():
            return path
        if path.exists():
            _log.warning("%s is damaged or unfinished, so it is being made again", path)
        files.remove_leftovers(path)
        require_space(path.parent, size_bytes, name)
        with files.replacing(path) as scratch:
            write(scratch)
        files.write_text(seal, json.dumps({"sha256": sha256(path), "model": model}))
    return path
