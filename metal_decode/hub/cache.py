"""The cache folder: its locks, its small JSON notes, and the digests of model files."""

import hashlib
import json
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

import filelock
import platformdirs

from metal_decode.errors import SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.utils import files, progress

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


def lock_of(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path.with_name(f".{path.name}.lock"))


def lock(path: Path) -> filelock.AcquireReturnProxy:
    """Wait until no other process is working on this cache entry."""
    guard = lock_of(path)
    try:
        with suppress(filelock.Timeout):
            return guard.acquire(timeout=1)
        _log.info("Waiting for another process to finish with %s", path.name)
        return guard.acquire()
    except OSError as error:
        raise _unusable(path.parent, error) from None


def read_json_entry(path: Path) -> dict[str, object]:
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


def hashed(path: Path, title: str) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file, progress.task(f"Hashing {title}", path.stat().st_size) as advance:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
            advance(len(chunk))
    return digest.hexdigest()


def sha256(path: Path, known: str | None = None) -> str:
    """The file's digest, remembered for as long as the file is not touched. `known` saves hashing a new file."""
    stamp = files.stamp(path, with_ctime=True)
    cache_file = place() / "digests" / f"{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]}.json"
    note = read_json_entry(cache_file)
    if stamp and note.get("stamp") == stamp and isinstance(remembered := note.get("sha256"), str):
        return remembered
    digest = known or hashed(path, path.name)
    with suppress(SetupError):  # With no cache to use, the digest only takes longer.
        files.write_text(cache_file, json.dumps({"stamp": stamp, "sha256": digest}))
    return digest


def digest(checkpoint: Checkpoint) -> str:
    """Shards get the digest of their digests, joined in order."""
    digests = [sha256(path) for path in checkpoint.paths]
    return hashlib.sha256("".join(digests).encode()).hexdigest() if digests[1:] else digests[0]
