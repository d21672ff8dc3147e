"""The on-disk cache folder: file locks, small JSON entries, and the SHA-256 digests of model files."""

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


def root() -> Path:
    """The cache folder's path, which may not exist. To write there, use `directory`, which creates it."""
    override = os.environ.get("METAL_DECODE_CACHE")
    return files.expand_user(override) if override else platformdirs.user_cache_path("metal-decode")


def directory() -> Path:
    path = root()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(path, error) from None
    return path


def _unusable(path: Path, error: OSError) -> SetupError:
    return SetupError(f"cannot write in {path}: {error.strerror}; set METAL_DECODE_CACHE to a writable folder")


def file_lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path.with_name(f".{path.name}.lock"))


def lock(path: Path) -> filelock.AcquireReturnProxy:
    """Wait until no other process is working on this cache entry."""
    entry_lock = file_lock(path)
    try:
        with suppress(filelock.Timeout):
            return entry_lock.acquire(timeout=1)
        _log.info("Waiting for another process to finish with %s", path.name)
        return entry_lock.acquire()
    except OSError as error:
        raise _unusable(path.parent, error) from None


def read_json_entry(path: Path) -> dict[str, object]:
    """Read a JSON object. A missing or damaged file gives an empty one."""
    try:
        entry = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return entry if isinstance(entry, dict) else {}


def require_space(folder: Path, needed_bytes: int, what: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if needed_bytes > (free := shutil.disk_usage(existing).free):
        cause = f"{what} needs {needed_bytes / 1e9:.2f} GB and {folder} has {free / 1e9:.2f} GB free"
        raise SetupError(f"{cause}; free some space")


def hash_file(path: Path, title: str) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file, progress.task(f"Hashing {title}", path.stat().st_size) as advance:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
            advance(len(chunk))
    return digest.hexdigest()


def sha256(path: Path, known: str | None = None) -> str:
    """The file's digest, cached until the file changes. Pass `known` to avoid hashing a file that was just written."""
    stamp = files.stamp(path, with_ctime=True)
    cache_file = root() / "digests" / f"{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]}.json"
    entry = read_json_entry(cache_file)
    if stamp and entry.get("stamp") == stamp and isinstance(cached := entry.get("sha256"), str):
        return cached
    digest = known or hash_file(path, path.name)
    with suppress(SetupError):  # Without a writable cache, the file is hashed again next time.
        files.write_text(cache_file, json.dumps({"stamp": stamp, "sha256": digest}))
    return digest


def digest(checkpoint: Checkpoint) -> str:
    """The model's digest. A sharded model's is the digest of its shards' digests, concatenated in order."""
    digests = [sha256(path) for path in checkpoint.paths]
    return hashlib.sha256("".join(digests).encode()).hexdigest() if digests[1:] else digests[0]
