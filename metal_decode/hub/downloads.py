"""Tracks which files in the shared Hugging Face cache metal-decode downloaded, and may therefore delete."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from metal_decode.errors import SetupError
from metal_decode.hub import cache
from metal_decode.utils import files


def _entry_path(path: Path) -> Path:
    return cache.directory() / "downloads" / f"{hashlib.sha256(os.fsencode(path.absolute())).hexdigest()[:32]}.json"


def remember(repository: str, path: Path) -> None:
    with suppress(SetupError):  # Without a writable cache, `models rm` will leave this file alone.
        entry = {"repository": repository, "path": str(path.absolute()), "stamp": files.stamp(path)}
        files.write_text(_entry_path(path), json.dumps(entry))


def ours() -> dict[Path, str]:
    """Map each file that we downloaded to its repository. A file that has since been replaced is left out."""
    entries = map(cache.read_json_entry, sorted((cache.root() / "downloads").glob("*.json")))
    pairs = ((Path(str(e.get("path"))), e) for e in entries)
    return {path: str(e.get("repository")) for path, e in pairs if files.stamp(path) == e.get("stamp", ())}


def remove(path: Path) -> None:
    """Delete a snapshot's file, and its blob unless another snapshot file of the repository links to that blob."""
    snapshots = next((parent for parent in reversed(path.parents) if parent.parent.name.startswith("models--")), None)
    blob = Path(os.path.normpath(path.parent / path.readlink())) if path.is_symlink() else None
    path.unlink()
    if blob and snapshots and blob.parent == snapshots.parent / "blobs":
        target = blob.resolve()
        if not any(other.resolve() == target for other in snapshots.rglob("*")):
            blob.unlink(missing_ok=True)
    _entry_path(path).unlink(missing_ok=True)
